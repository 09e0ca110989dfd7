"""Progress and notes. The library reports here; whoever shows them installs a listener."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

log = logging.getLogger("lrpipe")


@dataclass
class Activity:
    """One pass over rows. `done` is for display only, so threads add to it without a lock."""

    label: str
    total: int | None
    done: int = 0
    detail: str = ""


class Cancelled(Exception):
    """Ends a thread's share of a graph that has already failed elsewhere."""


listeners: list[Callable[[Activity], contextlib.AbstractContextManager[object]]] = []  # entered while one lasts
_current: ContextVar[Activity | None] = ContextVar("activity", default=None)
_failed: ContextVar[threading.Event | None] = ContextVar("failed", default=None)
_noted: ContextVar[set[str] | None] = ContextVar("noted", default=None)


@contextlib.contextmanager
def _set(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def activity(label: str, total: int | None) -> Iterator[Activity]:
    """Count the rows read inside the block. An activity within another counts toward the outer one."""
    if (outer := _current.get()) is not None:
        yield outer
        return
    current = Activity(label, total)
    with _set(_current, current), contextlib.ExitStack() as shown:
        for listener in listeners:
            shown.enter_context(listener(current))
        yield current


def advance(rows: int) -> None:
    """Count rows as read. This is also where a long task learns that it may stop."""
    if (failed := _failed.get()) is not None and failed.is_set():
        raise Cancelled
    if (current := _current.get()) is not None:
        current.done += rows


@contextlib.contextmanager
def cancelling() -> Iterator[None]:
    """If the block fails, threads that it started stop at their next `advance`."""
    failed = threading.Event()
    try:
        with _set(_failed, failed):
            yield
    finally:
        failed.set()


def notes_once() -> contextlib.AbstractContextManager[None]:
    """Within the block no note is repeated, however often the rows are read."""
    return _set(_noted, set())


def note(message: str) -> None:
    if (noted := _noted.get()) is not None:
        if message in noted:
            return
        noted.add(message)
    log.info(message)


@contextlib.contextmanager
def timed(seconds: dict[str, float], stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[stage] = round(seconds.get(stage, 0.0) + time.perf_counter() - start, 4)


def warn(message: str) -> None:
    """A note that Python shows even when nobody has set up logging."""
    log.warning(message)
