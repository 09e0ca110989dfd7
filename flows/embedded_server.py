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
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import get_current_settings

from lrpipe.compute.temporary import temporary_folder
from lrpipe.errors import InputError, LrpipeError

HOST = "127.0.0.1"
DEFAULT_PORT = 4200
HISTORY_DAYS = 30  # of flow runs, with their logs and artifacts


@contextlib.contextmanager
def _configured(database: Path, origin: str, password: str, full: bool) -> Iterator[None]:
    """Through the environment, since the server's thread and a runner's processes must see the settings too."""
    settings = {
        "API_URL": f"{origin}/api",
        "API_AUTH_STRING": password,
        "SERVER_API_AUTH_STRING": password,
        "SERVER_CORS_ALLOWED_ORIGINS": origin,
        "SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{database}",
        "SERVER_DATABASE_TIMEOUT": "60",
        "SERVER_SERVICES_DB_VACUUM_ENABLED": "events,flow_runs",
        "SERVER_SERVICES_DB_VACUUM_RETENTION_PERIOD": str(HISTORY_DAYS * 24 * 3600),
        "API_BLOCKS_REGISTER_ON_START": "false",
        "CLIENT_SERVER_VERSION_CHECK_ENABLED": "false",
        "SERVER_UI_ENABLED": str(full),
        "SERVER_UI_API_URL": f"{origin}/api",
        "SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "SERVER_UI_STATIC_DIRECTORY": str(database.parent / "ui"),
    }
    variables = {f"PREFECT_{name}": value for name, value in settings.items()}
    variables["no_proxy"] = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), HOST]))
    replaced = {name: os.environ[name] for name in variables if name in os.environ}
    context = prefect.context.GLOBAL_SETTINGS_CONTEXT
    os.environ.update(variables)
    try:
        prefect.context.refresh_global_settings_context()
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(replaced)
        prefect.context.GLOBAL_SETTINGS_CONTEXT = context


def _create_tables(database: Path) -> None:
    """For a database that serves one run: Prefect's migrations would take seconds to reach the same tables."""
    from prefect.server.database import orm_models
    from sqlalchemy import create_engine, schema

    with create_engine(f"sqlite:///{database}").begin() as connection:
        connection.exec_driver_sql("PRAGMA synchronous = OFF")
        for table in orm_models.Base.metadata.tables.values():
            connection.execute(schema.CreateTable(table))
            for index in (index for index in table.indexes if index.unique):
                connection.execute(schema.CreateIndex(index, if_not_exists=True))


def _listen(port: int | None) -> socket.socket:
    """None means Prefect's usual port if that is free, and otherwise any."""
    try:
        return socket.create_server((HOST, DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listen(0)
        reason = os.strerror(error.errno or 0)
        raise InputError(f"Cannot listen on port {port}: {reason}. Choose another --port.") from None


@contextlib.contextmanager
def running(database: Path, port: int | None, password: str, full: bool) -> Iterator[str]:
    """Serve on loopback behind `password`. Only a `full` server has the UI, schedules and automations."""
    import uvicorn
    from prefect.server.api.server import create_app
    from prefect.server.database.dependencies import temporary_database_config

    listener = _listen(port)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    origin = f"http://{HOST}:{listener.getsockname()[1]}"
    # Prefect keeps to the first database that it opens, unless told to forget it.
    with _configured(database, origin, password, full), temporary_database_config(None):
        if not full:
            _create_tables(database)
        # Background services belong to the lifespan. One run needs none, and they take a second to start.
        app = create_app(ephemeral=not full)
        config = uvicorn.Config(app, log_config=None, access_log=False, lifespan="on" if full else "off")
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True, name="Prefect server")
        thread.start()
        while not server.started:
            if not thread.is_alive():
                raise LrpipeError(f"The Prefect server did not start. Remove {database} and try again.")
            time.sleep(0.01)
        try:
            yield origin
        finally:
            _drain()
            server.should_exit = True
            if full:  # its services must end before the settings do, or they would turn to another database
                thread.join(10)


def _drain() -> None:
    """Send the logs and events that are still queued."""
    for worker in (APILogWorker, EventsWorker):
        worker.drain_all(timeout=10)


@contextlib.contextmanager
def prefect_api() -> Iterator[None]:
    """The configured server, or else an embedded one that keeps no history."""
    with contextlib.ExitStack() as stack:
        if get_current_settings().api.url:
            problem = stack.enter_context(prefect.get_client(sync_client=True)).api_healthcheck()
            if problem:
                raise InputError(
                    f"Cannot reach the Prefect server that PREFECT_API_URL names ({type(problem).__name__}). "
                    "Start it, or unset PREFECT_API_URL to use the embedded one."
                )
            stack.callback(_drain)
        else:
            folder = stack.enter_context(temporary_folder())
            stack.enter_context(running(Path(folder, "prefect.db"), 0, f"lrpipe:{secrets.token_urlsafe()}", full=False))
        yield
