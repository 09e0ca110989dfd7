"""Runs a stream from a file descriptor until it ends or a signal stops it, saving as it goes."""

import contextlib
import os
import select
import signal
import time
from collections.abc import Iterator, Mapping
from typing import IO, Any

from filelock import FileLock, Timeout

from lrpipe import limits
from lrpipe.compute import progress, storage
from lrpipe.errors import InputError, quoted
from lrpipe.model.fitted import Fitted
from lrpipe.online.convert import learner_from
from lrpipe.online.learner import Learner
from lrpipe.online.stream import Stream
from lrpipe.options.groups import READING, flag
from lrpipe.options.parsing import given_options, make_settings

READ_BYTES = 4 << 20
POLL_SECONDS = 0.2


def _available(descriptor: int) -> bytes | None:
    """Whatever can be read without waiting long; None at the end of the input."""
    chunks = list[bytes]()
    size = 0
    while size < READ_BYTES and select.select([descriptor], [], [], 0.001 if chunks else POLL_SECONDS)[0]:
        if not (chunk := os.read(descriptor, READ_BYTES)):
            return b"".join(chunks) or None
        chunks.append(chunk)
        size += len(chunk)
        if len(chunk) < 4096:  # a slow writer is waiting for its answer
            break
    return b"".join(chunks)


def _stop_requests(stack: contextlib.ExitStack) -> list[int]:
    """Until `stack` closes, signals are only noted, so that the state is never saved in the middle of an update."""
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        previous = signal.signal(number, lambda number, _: received.append(number))
        stack.callback(signal.signal, number, previous)
    return received


def learn_stream(learner: Learner, state_url: str, descriptor: int, out: IO[bytes], save_seconds: float) -> int:
    """Returns the number of bad rows."""
    stream = Stream(learner)
    pending = b""
    overlong = False
    saved_rows = -1 if learner.rows else 0
    saved_at = time.monotonic()
    with contextlib.ExitStack() as stack:
        stop = _stop_requests(stack)
        try:
            while not stop and (data := _available(descriptor)) is not None:
                data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data
                if overlong:
                    _, ending, data = data.partition(b"\n")
                    overlong = not ending
                lines, newline, pending = (pending + data).rpartition(b"\n")
                out.writelines(stream.feed(lines + newline))
                if len(pending) > limits.LINE_BYTES:
                    out.write(stream.skip_line(f"it is over the limit of {limits.LINE_BYTES >> 20} MB"))
                    pending = b""
                    overlong = True
                out.flush()
                if learner.rows != saved_rows and time.monotonic() - saved_at >= save_seconds:
                    learner.save(state_url)
                    saved_rows = learner.rows
                    saved_at = time.monotonic()
            if pending and not stop:
                out.writelines(stream.feed(pending + b"\n"))
                out.flush()
        finally:
            if learner.rows != saved_rows:
                learner.save(state_url)
    return stream.bad_rows


@contextlib.contextmanager
def opened_state(url: str, start: Fitted | None, options: Mapping[str, Any]) -> Iterator[Learner]:
    """The state at `url`, locked against a second stream, or a new one. Options must agree with it."""
    given = given_options(options)
    settings = make_settings(options)
    with contextlib.ExitStack() as stack:
        if not storage.is_remote(url):
            folder, name = os.path.split(url)
            try:
                stack.enter_context(FileLock(f"{folder}/.{name}.lock", timeout=0))
            except Timeout:
                raise InputError(f"Another stream is learning {storage.shown(url)}. Stop it first.") from None
        if storage.exists(url):
            learner = Learner.decode(storage.read(url), storage.shown(url))
            if start:
                progress.note(f"{storage.shown(url)} exists, so it is resumed and --from is not needed.")
        elif start:
            learner = learner_from(start, settings.retraining.half_life)
        elif settings.columns.target:
            learner = Learner(settings)
        else:
            raise InputError("A new state needs --target, or --from with a trained model.")
        adjustable = {name: settings[name] for name in given if name in READING}
        if learner.settings.columns.target is None:  # a state saved from Python has not named it
            adjustable["target"] = settings.columns.target
        learner.settings = learner.settings.changed(**adjustable)
        for name in given:
            if (fixed := learner.settings[name]) != settings[name]:
                held = f"{flag(name)} {quoted(fixed)}"
                raise InputError(f"This state has {held}. Leave the option out, or use a new state.")
        if learner.settings.columns.target is None:
            raise InputError("This state does not name its target. Pass --target.")
        yield learner
