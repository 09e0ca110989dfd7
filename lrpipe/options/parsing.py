"""Settings from options as people write them: on the command line, in a config file, or as keywords."""

import os
import re
import tomllib
from collections.abc import Mapping
from typing import Any

import msgspec

from lrpipe.compute import storage
from lrpipe.errors import InputError, quoted, suggestion
from lrpipe.options.conflicts import refuse_conflicts
from lrpipe.options.groups import GROUP_OF, HINTS, Settings, flag

_COMMA_LISTS = ("names", "na_values", "skip_lines", "features", "exclude", "categorical", "smooth", "absorb", "decay")
_PATTERNS = {
    "delimiter": r"space|[\x01-\t\x0b\x0c\x0e-!#-\x7f]",
    "comment": r"none|[!#-~]",
    "date_format": r"(?=.*%[YyFD])([^%]|%[aAbBdDeFfHIjMmpRSTyYz%])+",
}
_ACCEPTED = {
    "delimiter": "one ASCII character, 'tab' or 'space'",
    "comment": "one ASCII character, or 'none'",
    "date_format": "a strptime format that has the year, such as '%d.%m.%y %H:%M'",
    "skip_lines": "line numbers from 1, such as 2,3",
    "decay": "two positive numbers, such as 5,200",
}
_NUMBERS_OR_AUTO = {"alpha": float, "max_rows": int, "half_life": float}


def parse_size(text: str) -> int:
    from dask.utils import parse_bytes

    if not re.fullmatch(r"\d+(\.\d+)? ?[KMGT]I?B?", text.strip().upper()):  # Dask would take a bare number for bytes
        raise InputError(f"--memory {quoted(text)} is not a size. Write it like 768MB or 4GB.")
    return parse_bytes(text.strip())


def given_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Options under their field names, laid over those of the `config` file if one is named."""
    given = {key.replace("-", "_"): value for key, value in options.items() if value is not None}
    for name in ("intercept", "standardize"):
        if f"no_{name}" in given:
            given[name] = not given.pop(f"no_{name}")
    if (config := given.pop("config", None)) is None:
        return given
    try:
        stored = tomllib.loads(storage.read(os.fspath(config)).decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the config file {config}: {error.strerror or 'it is not there'}.") from None
    except ValueError as error:
        line = re.search(r"at (line \d+)", str(error))
        place = f"{config}, {line[1]}," if line else config
        raise InputError(f'The config file {place} is not TOML. Write each option like target = "price".') from None
    stored.pop("config", None)
    return given_options(stored) | given


def make_settings(options: Mapping[str, Any]) -> Settings:
    """Settings from options as people write them: lists with commas, numbers as text."""
    given = given_options(options)
    for name in given.keys() - GROUP_OF.keys():
        raise InputError(f"There is no option {quoted(name)}. {suggestion(name, GROUP_OF)}")
    settings = Settings.of({name: _converted(name, value) for name, value in given.items()})
    if "memory" in given:
        parse_size(settings.resources.memory)
    refuse_conflicts(settings)
    return settings


def _converted(name: str, value: Any) -> Any:
    try:
        return msgspec.convert(_tidy(name, value), HINTS[name], strict=False)
    except ValueError:
        accepted = _ACCEPTED.get(name) or _in_words(msgspec.inspect.type_info(HINTS[name]))
        raise InputError(
            f"{flag(name).replace('--no-', '--')} cannot be {quoted(value)}. It takes {accepted}."
        ) from None


def _tidy(name: str, value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if name in _COMMA_LISTS:
        items = value if isinstance(value, list | tuple) else str(value).split(",")
        return [str(item).strip() for item in items if str(item).strip()]
    if name == "cluster" and isinstance(value, list | tuple):
        return ",".join(map(str, value)) or None
    if name == "derive" and isinstance(value, Mapping):
        return [f"`{column}` = {text}" for column, text in value.items()]
    if name == "derive" and isinstance(value, str):
        return [value]
    if name in _NUMBERS_OR_AUTO and isinstance(value, str) and value != "auto":
        return _NUMBERS_OR_AUTO[name](value)
    if name in ("target", "weights", "cluster", "split_by", "time") and isinstance(value, int):
        return str(value)
    if isinstance(value, str) and re.fullmatch(r"\.\d+", value) and _is_number(HINTS[name]):
        return float(value)
    if name == "delimiter" and value in ("tab", "\\t"):
        return "\t"
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if name in _PATTERNS and not re.fullmatch(_PATTERNS[name], str(value)):
        raise ValueError
    return value


def _is_number(hint: Any) -> bool:
    return _in_words(msgspec.inspect.type_info(hint)).startswith("a number")


def _in_words(kind: msgspec.inspect.Type) -> str:
    match kind:
        case msgspec.inspect.Metadata(type=inner):
            return _in_words(inner)
        case msgspec.inspect.UnionType(types=choices):
            return " or ".join(_in_words(each) for each in choices if each != msgspec.inspect.NoneType())
        case msgspec.inspect.LiteralType(values=words):
            return " or ".join(f"'{word}'" for word in words)
        case msgspec.inspect.IntType() | msgspec.inspect.FloatType():
            bounds = {"above": kind.gt, "from": kind.ge, "and below": kind.lt, "up to": kind.le}
            limits = [f"{word} {bound:,}" for word, bound in bounds.items() if bound is not None and bound < 1e300]
            return " ".join(["a whole number" if isinstance(kind, msgspec.inspect.IntType) else "a number", *limits])
        case msgspec.inspect.BoolType():
            return "true or false"
    return "text"
