"""The errors that users can act on, and the wording they share."""

import difflib
import errno
import importlib.util
import json
import re
import shlex
from collections.abc import Iterable

_CHOICE = (
    r"(?:skip|error|impute|drop|auto|exact|batch|sgd|minibatch|cg|robust|classical|none|dmy|mdy|ymd"
    r"|gaussian|binomial|poisson|gamma|tweedie|squared|huber|quantile|original|link|day|week|month|year)\b"
)
_QUOTED = r'".*?"(?![^\s.,:;?)])'  # a file's text may hold quotes of its own
_WORD = r"[\w@%+=:,./-]*[\w@%+=/-]"  # what a shell needs no quotes for, less the punctuation after it
# A flag may be followed by its value, as in "pass --exclude id.", or by prose, as in "--exclude only narrows".
_FLAG = re.compile(
    rf"""(?<!\w){_QUOTED} | `.*?` | There\ are:\ .*?\.(?!\S)
    | \blrpipe\ (?:run|retrain|fit|predict|evaluate|status|accept|forget|rollback|serve)\ .*?(?:\.(?!\S)|$)
    | (?P<advice>(?:[Pp]ass|such\ as)\ )? (?<![^\s(]) --(?P<negated>no-)? (?P<name>[a-z][a-z0-9-]*+) (?![./]?\w)
      (?: \ (?P<choices>{_CHOICE}(?:(?:,|\ or)\ {_CHOICE})*)
        | [ =](?P<quoted>{_QUOTED})
        | [ =](?P<word>(?:'[^']*'|"'")+ | (?<==){_WORD} | (?=[a-z]*[\d_/]|[a-z]*\.\w|[A-Z]){_WORD} | [.,]
            | (?(advice)(?!instead\b){_WORD}(?=[.,]|$)|(?!))) )?""",
    re.VERBOSE | re.MULTILINE,
)


def _as_keyword(found: re.Match[str]) -> str:
    if not found["name"]:  # a file's text or a whole command
        return found[0]
    name = found["name"].replace("-", "_")
    value = "False" if found["negated"] else found["quoted"]
    if found["choices"]:
        value = re.sub(_CHOICE, r'"\g<0>"', found["choices"])
    elif word := found["word"]:
        is_number = re.fullmatch(r"-?[\d.]*\d", word) and name not in ("na_values", "categorical", "exclude")
        value = word if is_number else json.dumps("".join(shlex.split(word)), ensure_ascii=False)
    return (found["advice"] or "") + (f"{name}={value}" if value else name)


class LrpipeError(Exception):
    """A failure with a known cause and remedy. It is written with flags, and `str` turns those into keywords."""

    @property
    def message(self) -> str:
        """With its flags, as the command line prints it."""
        return super().__str__()

    def __str__(self) -> str:
        return _FLAG.sub(_as_keyword, self.message)


class InputError(LrpipeError, ValueError):
    """The data or the options are wrong, so trying again will not help."""


class AmbiguousInput(InputError):
    """A value can be read in two ways. An option must say which, since skipping such rows would bias the fit."""


class Unlearnable(InputError):
    """These rows have no optimum that can be found. A fold or a small sample of good rows may be such."""


class DeniedInput(InputError):
    """A file may not be read. That can change while the file does not."""


class StorageError(LrpipeError):
    """An object store or a cluster failed. Trying again may help."""


def message_of(error: Exception) -> str:
    """Any error as it is stored, or shown on the command line."""
    return error.message if isinstance(error, LrpipeError) else str(error)


def is_transient(error: BaseException) -> bool:
    """Whether trying again could cure it: a lost connection or a lost race, but not a full disk or bad input."""
    if isinstance(error, OSError):
        passing = (errno.EIO, errno.EBUSY, errno.ESTALE)
        return isinstance(error, ConnectionError | TimeoutError) or error.errno in passing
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
        remedy = f'In lrpipe\'s source folder, run: pip install ".[{extra}]"'
        raise InputError(f"{purpose} needs the {extra} extra. {remedy}")
