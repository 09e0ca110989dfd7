"""The errors that users can act on, and the wording they share."""

import difflib
import errno
import importlib.util
from collections.abc import Iterable


class LrpipeError(Exception):
    """A failure with a known cause and remedy. The command line prints it without a traceback."""


class InputError(LrpipeError, ValueError):
    """The data or the options are wrong, so trying again will not help."""


class AmbiguousInput(InputError):
    """A value can be read in two ways. An option must say which, since skipping such rows would bias the fit."""


class StorageError(LrpipeError):
    """An object store or a cluster failed. Trying again may help."""


def is_transient(error: BaseException) -> bool:
    """Whether trying again could cure it: a lost connection or a lost race, but not a full disk or bad input."""
    if isinstance(error, OSError):
        return isinstance(error, ConnectionError | TimeoutError) or error.errno in (
            errno.EIO,
            errno.EBUSY,
            errno.ESTALE,
        )
    kinds = {kind.__name__ for kind in type(error).__mro__}
    return bool(kinds & {"StorageError", "ConnectionError", "HTTPClientError", "ClientPayloadError", "FSTimeoutError"})


def printable(text: str) -> str:
    """Spell out control characters, so that text from a file cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quoted(value: object, limit: int = 60) -> str:
    text = str(value)
    return '"' + printable(text if len(text) <= limit else text[:limit] + "…") + '"'


def listed(names: Iterable[str], limit: int = 8) -> str:
    every = list(names)
    more = f" and {len(every) - limit:,} more" if len(every) > limit else ""
    return ", ".join(printable(name[:80]) for name in every[:limit]) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def suggestion(name: str, known: Iterable[str], limit: int = 12) -> str:
    """A sentence that offers the nearest of the known names, or else lists them."""
    by_lower = {option.lower(): option for option in known}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1)
    if close:
        return f"Did you mean {quoted(by_lower[close[0]])}?"
    return f"There are: {listed(by_lower.values(), limit) or 'none'}."


def require(module: str, extra: str, purpose: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise InputError(
            f'{purpose} needs the {extra} extra. In lrpipe\'s source folder, run: pip install ".[{extra}]"'
        )
