"""Deployments of `retrain` for one workspace: on a schedule, and when a file arrives."""

import asyncio
import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterDeploymentId
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.schedules import CronSchedule
from prefect.client.schemas.sorting import FlowRunSort
from prefect.events import DeploymentEventTrigger, emit_event
from prefect.runner import Runner
from prefect.settings import get_current_settings
from prefect.types.entrypoint import EntrypointType
from tzlocal import get_localzone_name

from lrpipe.compute import progress
from lrpipe.errors import InputError, message_of, quoted
from lrpipe.readers.files import File, find_files
from lrpipe.readers.settling import unsettled
from lrpipe.workspace.folder import Workspace

from . import embedded_server
from .artifacts import resource, workspace_key
from .pipeline import retrain

ARRIVED = "lrpipe.files.arrived"
RESEND_SECONDS = 600
TRIGGER_SECONDS = 60  # for an event to become a run


def _deployment(url: str, kind: str, **when: Any) -> Any:
    return retrain.to_deployment(
        name=f"{workspace_key(url)}-{kind}",
        parameters={"workspace": url, "settle": True},
        entrypoint_type=EntrypointType.MODULE_PATH,
        **when,
    )


def _schedule(cron: str) -> CronSchedule:
    try:
        return CronSchedule(cron=cron, timezone=get_localzone_name())
    except ValueError:
        raise InputError(f"--cron {quoted(cron)} is not a cron expression. Every day at 6 is '0 6 * * *'.") from None


def _newest_run(deployment: UUID) -> FlowRun | None:
    ours = FlowRunFilter(deployment_id=FlowRunFilterDeploymentId(any_=[deployment]))
    with get_client(sync_client=True) as client:
        runs = client.read_flow_runs(flow_run_filter=ours, sort=FlowRunSort.EXPECTED_START_TIME_DESC, limit=1)
    return runs[0] if runs else None


def _run_once(workspace: Workspace, deployment: UUID, files: int) -> None:
    """Send the event that starts a run, and wait until that has ended. It takes whatever has settled by its start."""
    earlier = _newest_run(deployment)
    emit_event(ARRIVED, resource(workspace.url), payload={"files": files})
    sent = time.monotonic()
    while (waited := time.monotonic() - sent) < RESEND_SECONDS:
        time.sleep(1)
        run = _newest_run(deployment)
        is_ours = run is not None and (earlier is None or run.id != earlier.id)
        if (run and run.state and run.state.is_final()) if is_ours else waited > TRIGGER_SECONDS:
            return


def _watch(workspace: Workspace, deployment: UUID) -> None:
    """Start a run for files that the workspace has not seen, once they are whole.

    Comparing listings works on every file system and object store. If a run fails, its files start another later.
    """
    sent: dict[File, float] = {}
    while True:
        started = time.monotonic()
        try:
            manifest = workspace.read()
            sent = {file: at for file, at in sent.items() if started - at < RESEND_SECONDS}
            pending = [file for file in manifest.unseen(find_files(manifest.data, required=False)) if file not in sent]
            settled = set(pending) - unsettled(pending, {name: seen.size for name, seen in manifest.files.items()})
            pause = max(0.5, 10 * (time.monotonic() - started))
            if settled:
                sent |= dict.fromkeys(settled, started)
                _run_once(workspace, deployment, len(settled))
        except Exception as error:  # the folder may be away for a while; watching must go on
            progress.note(f"Cannot look for new files: {message_of(error)}")
            pause = 10
        time.sleep(pause)


@contextlib.contextmanager
def _own_server(url: str, port: int | None, say: Callable[[str], None]) -> Iterator[None]:
    """A full server, whose password and history outlast it."""
    home = get_current_settings().home / "lrpipe"
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    secret = home / "password"
    if not secret.exists():
        secret.touch(mode=0o600)
        secret.write_text(f"lrpipe:{secrets.token_urlsafe(18)}")
    database = home / f"{workspace_key(url)}.db"
    with embedded_server.running(database, port, secret.read_text().strip(), full=True) as address:
        say(f"Prefect UI: {address}\nIts password is in {secret}")
        yield


def serve(location: str, cron: str | None, watch: bool, port: int | None, say: Callable[[str], None]) -> None:
    """Runs until interrupted. Runs go one at a time, each in a process of its own."""
    workspace = Workspace(location)
    workspace.read()
    schedule = None if cron is None else _schedule(cron)
    configured = get_current_settings().api.url
    if configured and port is not None:
        raise InputError("--port is for a server that lrpipe starts, but PREFECT_API_URL names one already.")
    with embedded_server.prefect_api() if configured else _own_server(workspace.url, port, say):
        runner = Runner(name=f"lrpipe-{workspace_key(workspace.url)}", query_seconds=1, prefetch_seconds=1, limit=1)
        reasons = []
        if schedule:
            runner.add_deployment(_deployment(workspace.url, "schedule", schedules=[schedule]))
            reasons.append(f"on the schedule {cron}")
        if watch:
            match: Any = {"prefect.resource.id": resource(workspace.url)["prefect.resource.id"]}
            trigger = DeploymentEventTrigger(expect={ARRIVED}, match=match)
            deployment: Any = runner.add_deployment(_deployment(workspace.url, "arrival", triggers=[trigger]))
            threading.Thread(target=_watch, args=(workspace, deployment), daemon=True, name="watcher").start()
            reasons.insert(0, "when a file arrives")
        say(f"Serving {workspace.shown}: retraining {' and '.join(reasons)}. Stop with Ctrl-C.")
        asyncio.run(runner.start())
