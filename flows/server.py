"""A Prefect server in a thread of this process, for when none is configured. It cannot outlive us."""

import contextlib
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import prefect.context
from filelock import FileLock
from prefect.settings import get_current_settings

from lrpipe.runtime.errors import InputError, LrpipeError

HOST = "127.0.0.1"


def configured_api() -> str | None:
    return get_current_settings().api.url


def home() -> Path:
    folder = get_current_settings().home / "lrpipe"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def check_reachable() -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        problem = client.api_healthcheck()
    if problem:
        raise InputError(
            f"Cannot reach the Prefect server that PREFECT_API_URL names ({type(problem).__name__}). "
            "Start it, or unset PREFECT_API_URL to use the embedded one."
        )


def _configure(database: Path, port: int, password: str, full: bool) -> None:
    origin = f"http://{HOST}:{port}"
    settings = {
        "API_URL": f"{origin}/api",
        "API_AUTH_STRING": password,
        "SERVER_API_AUTH_STRING": password,
        "SERVER_CORS_ALLOWED_ORIGINS": origin,
        "SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{database}",
        "SERVER_DATABASE_TIMEOUT": "60",
        "API_BLOCKS_REGISTER_ON_START": "false",
        "CLIENT_SERVER_VERSION_CHECK_ENABLED": "false",
        "SERVER_UI_ENABLED": str(full),
        "SERVER_UI_API_URL": f"{origin}/api",
        "SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "SERVER_UI_STATIC_DIRECTORY": str(home() / "ui"),
    }
    os.environ.update({f"PREFECT_{name}": value for name, value in settings.items()})
    os.environ["no_proxy"] = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), HOST]))
    prefect.context.refresh_global_settings_context()


@contextlib.contextmanager
def running_server(name: str, port: int, password: str, full: bool) -> Iterator[str]:
    """Serve on loopback behind `password`. Only a `full` server has the UI, schedules and automations."""
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    port = listener.getsockname()[1]
    _configure(home() / f"{name}.db", port, password, full)
    import uvicorn
    from prefect.server.api.server import create_app

    with FileLock(home() / f"{name}.lock"):  # simultaneous first starts would race on the migration
        app = create_app(ephemeral=not full, final=True)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True, name="Prefect server")
        thread.start()
        while not server.started:
            if not thread.is_alive():
                raise LrpipeError(f"The Prefect server did not start. Remove {home() / name}.db and try again.")
            time.sleep(0.01)
    try:
        yield f"http://{HOST}:{port}"
    finally:
        drain()


def drain() -> None:
    """Send the logs and events that are still queued."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    for worker in (APILogWorker, EventsWorker):
        worker.drain_all(timeout=10)


@contextlib.contextmanager
def prefect_api() -> Iterator[None]:
    """The configured server, or else an embedded one."""
    with contextlib.ExitStack() as stack:
        if configured_api():
            check_reachable()
            stack.callback(drain)
        else:
            stack.enter_context(running_server("runs", 0, f"lrpipe:{secrets.token_urlsafe()}", full=False))
        yield
