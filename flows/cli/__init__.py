"""The `lrpipe` command. Commands import what they need when they run, so that help comes at once."""

import gc
import os
import signal
import sys

import click

from lrpipe import __version__
from lrpipe.errors import InputError, LrpipeError, is_transient, printable

from . import models, workspaces
from .display import start_display


class Ordered(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=Ordered,
    commands=[*workspaces.FIRST, *models.COMMANDS, *workspaces.LATER],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="\b\nExample:\n  lrpipe run trips/ --workspace ws --target tip\n  lrpipe predict ws new.csv --out tips.csv",
)
@click.version_option(__version__, message="lrpipe %(version)s")
def cli() -> None:
    """Linear regression on tables too big for memory, as a pipeline that retrains itself."""


class Terminated(KeyboardInterrupt):
    """SIGTERM, raised so that temporary files are removed on the way out."""


def _terminate(number: int, frame: object) -> None:
    raise Terminated


def _fail(message: str, status: int) -> int:
    click.echo("Error: " + "\n".join(map(printable, message.split("\n"))), err=True)
    return status


def _run() -> int:
    try:
        return int(cli.main(standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort as error:
        return 128 + (signal.SIGTERM if isinstance(error.__cause__, Terminated) else signal.SIGINT)
    except LrpipeError as error:
        return _fail(error.message, 2 if isinstance(error, InputError) else 1)
    except Exception as error:
        if not isinstance(error, OSError) and not is_transient(error) and type(error).__name__ != "NoCredentialsError":
            raise
        wrong_path = isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError | NotADirectoryError)
        message = f"{str(error).rstrip('.')}. Nothing stored was lost; put that right and run it again."
        return _fail(message, 2 if wrong_path else 1)


def main() -> None:
    signal.signal(signal.SIGTERM, _terminate)
    gc.set_threshold(200_000, 50, 100)  # imports make many objects and little garbage
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each task is one thread; a pool would only slow the start
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    start_display()
    status = _run()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # everything is closed by now, and unloading the libraries takes a good part of a second
