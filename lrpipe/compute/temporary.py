"""Temporary folders. A lock shows that one is in use, so a later call can clear what a killed process has left."""

import contextlib
import os
import re
import secrets
import tempfile
from collections.abc import Iterator

from filelock import FileLock

from lrpipe.compute import storage

_NAME = re.compile(r"\.lrpipe-[0-9a-f]{12}")


@contextlib.contextmanager
def temporary_folder(parent: str | None = None, mode: int = 0o700) -> Iterator[str]:
    """A new folder in `parent`, or else in the system's, that goes when the block ends."""
    clear_abandoned(parent)
    folder = f"{_absolute(parent)}/.lrpipe-{secrets.token_hex(6)}"
    with contextlib.ExitStack() as stack:
        stack.callback(_remove, folder)
        if not storage.is_remote(folder):
            os.makedirs(folder, mode)
            stack.enter_context(FileLock(f"{folder}/.lock", mode=0o600))
        storage.write(f"{folder}/.locked", [])
        yield folder


def _remove(folder: str) -> None:
    with contextlib.suppress(OSError):  # a thread may still be writing there; a later call clears the rest
        storage.remove(folder)


def clear_abandoned(parent: str | None = None) -> None:
    parent = _absolute(parent)
    with contextlib.suppress(OSError):  # a folder that we may write to need not let us list it
        for name in () if storage.is_remote(parent) else filter(_NAME.fullmatch, os.listdir(parent)):
            _clear(f"{parent}/{name}")


def _clear(folder: str) -> None:
    with contextlib.suppress(OSError):  # it is in use, or another user's
        if os.path.exists(f"{folder}/.locked") and not os.path.islink(folder):
            with FileLock(f"{folder}/.lock", timeout=0, mode=0o600):
                storage.remove(folder)


def _absolute(parent: str | None) -> str:
    return storage.absolute(parent or tempfile.gettempdir())
