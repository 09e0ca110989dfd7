"""A Prefect server in a thread of this process, for when none is configured. It cannot outlive us."""

import contextlib
import os
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import prefect.context
from prefect.settings import get_current_settings

from lrpipe.errors import InputError, LrpipeError

HOST = "127.0.0.1"


def configured_api() -> str | None:
    return get_current_settings().api.url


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
        "SERVER_UI_STATIC_DIRECTORY": str(database.parent / "ui"),
    }
    os.environ.update({f"PREFECT_{name}": value for name, value in settings.items()})
    os.environ["no_proxy"] = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), HOST]))
    prefect.context.refresh_global_settings_context()


def _create_tables(database: Path) -> None:
    """For a database that serves one run: Prefect's migrations would take seconds to reach the same tables."""
    from prefect.server.database.orm_models import Base
    from sqlalchemy import create_engine
    from sqlalchemy.schema import CreateIndex, CreateTable

    with create_engine(f"sqlite:///{database}").begin() as connection:
        connection.exec_driver_sql("PRAGMA synchronous = OFF")
        for table in Base.metadata.tables.values():
            connection.execute(CreateTable(table))
            for index in (index for index in table.indexes if index.unique):
                connection.execute(CreateIndex(index, if_not_exists=True))


@contextlib.contextmanager
def running_server(database: Path, port: int, password: str, full: bool) -> Iterator[str]:
    """Serve on loopback behind `password`. Only a `full` server has the UI, schedules and automations."""
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    port = listener.getsockname()[1]
    _configure(database, port, password, full)
    import uvicorn
    from prefect.server.api.server import create_app

    if not full:
        _create_tables(database)
    # Background services belong to the lifespan. One run needs none, and they take a second to start.
    app = create_app(ephemeral=not full, final=True)
    config = uvicorn.Config(app, log_config=None, access_log=False, lifespan="on" if full else "off")
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True, name="Prefect server")
    thread.start()
    while not server.started:
        if not thread.is_alive():
            raise LrpipeError(f"The Prefect server did not start. Remove {database} and try again.")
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
    """The configured server, or else an embedded one that keeps no history."""
    with contextlib.ExitStack() as stack:
        if configured_api():
            check_reachable()
            stack.callback(drain)
        else:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="lrpipe-", ignore_cleanup_errors=True))
            stack.enter_context(
                running_server(Path(folder, "prefect.db"), 0, f"lrpipe:{secrets.token_urlsafe()}", full=False)
            )
        yield
