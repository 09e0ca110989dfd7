"""The flows and their tasks. Registered deployments name this module. Dask runs the chunks inside each task.

Prefect draws an edge where one task's result is another's argument. It walks through dataclasses and
collections to find them, but not through msgspec structs or arrays, so whatever is large travels in those.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from prefect import State, Task, flow
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import TaskRun

import lrpipe
from lrpipe.compute import progress
from lrpipe.errors import is_transient, message_of
from lrpipe.report.page import render_report
from lrpipe.workspace import evaluation, ingest, listing, plan, publish, quarantine, training, window
from lrpipe.workspace.session import Session, open_session

from .artifacts import announce, announce_predictions, notes_logged

P = ParamSpec("P")
R = TypeVar("R")

RETRY_SECONDS = [2, 10]


def _is_transient(task: Task[..., Any], run: TaskRun, state: State[Any]) -> bool:
    if not (isinstance(state.data, Exception) and is_transient(state.data)):
        return False
    progress.note(f"{message_of(state.data).rstrip('.')}. Trying again in {RETRY_SECONDS[run.run_count - 1]} s.")
    return True


def step(name: str, function: Callable[P, R], **options: Any) -> Task[P, R]:
    """Prefect neither hashes its arguments nor keeps its result: the manifest says what is done."""
    return Task(function, name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False, **options)


def _retried(name: str, function: Callable[P, R]) -> Task[P, R]:
    return step(name, function, retries=2, retry_delay_seconds=RETRY_SECONDS, retry_condition_fn=_is_transient)


def _take_in(session: Session, planned: plan.Plan) -> plan.Plan:
    stored = step("Ingest and shuffle", ingest.ingest)(session, planned)
    return step("Check new drops", quarantine.check_drops)(session, stored)


def update_workspace(location: str, data: list[str] | None, options: dict[str, Any], **asked: Any) -> publish.Outcome:
    """Retried as a whole, since a lost race needs a fresh manifest. The drops that were finished are kept."""
    with open_session(location, data, options, **asked) as session:
        files = step("Find new files", listing.list_files)(session)
        planned = step("Plan", plan.plan)(session.before, files, session.request)
        checked = _take_in(session, planned)
        while checked.arrivals:  # files whose rows a rewritten drop no longer has
            checked = _take_in(session, checked)
        if session.live and window.is_current(session, checked, session.live.record):
            return publish.commit(session, checked, session.live)
        merged = step("Merge moments", window.merge_window)(session, checked)
        curve = step("Learning curves", training.draw_curves)(session, merged)
        trained = step("Train", training.train_model)(session, merged, curve)
        scored = step("Evaluate", evaluation.evaluate_model)(session, merged, trained)
        record = step("Gate", evaluation.gate)(session, merged, trained.model, scored)
        with progress.timed(session.seconds, "report"):
            report = step("Report", render_report)(trained.model, record, merged.sample.block)
        return step("Publish", publish.publish)(session, merged, trained.model, record, report)


@flow(name="train", flow_run_name="train {workspace}", persist_result=False)
def train(data: str | Path | list[str | Path], workspace: str | Path, **options: Any) -> Any:
    """Ingest, shuffle, draw learning curves, train, evaluate and publish. `options` are those of `lrpipe run`."""
    entries = [str(entry) for entry in (data if isinstance(data, list) else [data])]
    with notes_logged():
        return announce(_retried("Update the workspace", update_workspace)(str(workspace), entries, options))


@flow(name="retrain", flow_run_name="retrain {workspace}", persist_result=False)
def retrain(
    workspace: str | Path,
    accept: str | None = None,
    forget: str | None = None,
    memory: str | None = None,
    threads: int | None = None,
    scheduler: str | None = None,
    settle: bool = False,
) -> Any:
    """Check, learn, gate and publish whatever is new or changed.

    `accept` and `forget` name a drop. With `settle`, a file that seems to be still in writing waits for the next run.
    """
    update = _retried("Update the workspace", update_workspace)
    options = {"memory": memory, "threads": threads, "scheduler": scheduler}
    with notes_logged():
        return announce(update(str(workspace), None, options, accept=accept, forget=forget, settle=settle))


@flow(name="score", flow_run_name="score {out}", persist_result=False)
def score(
    model: str | Path,
    data: str | Path | list[str | Path],
    out: str | Path,
    keep: list[str] | None = None,
    interval: float | None = None,
    scheduler: str | None = None,
    scale: str | None = None,
) -> dict[str, Any]:
    """Write predictions for `data` with a model file or a workspace's live version."""

    def predict() -> dict[str, Any]:
        return lrpipe.load(model).predict_to(data, out, keep or (), interval, scheduler=scheduler, scale=scale)

    with notes_logged():
        return announce_predictions(_retried("Predict", predict)())
