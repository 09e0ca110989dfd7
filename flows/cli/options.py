"""Command-line options, made from the settings model."""

import os
import typing
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

import click
import msgspec

from lrpipe.options.groups import BACKTEST_ONLY, DEFAULTS, GROUP_OF, HINTS, flag

F = TypeVar("F", bound=Callable[..., Any])

TRAINING = tuple(name for name in GROUP_OF if name not in BACKTEST_ONLY)

as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
config = click.option("--config", metavar="FILE", help="A TOML file of options. Flags win.")


def _limit_threads(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    if value and value.isdigit() and int(value):
        os.environ.setdefault("POLARS_MAX_THREADS", value)  # Polars reads this once, when it is imported
    return value


def _option(name: str) -> Callable[[F], F]:
    kind, *metas = typing.get_args(HINTS[name])
    meta = metas[-1]
    if kind is bool:
        return click.option(flag(name), name, is_flag=True, flag_value=False, default=None, help=meta.description)
    text = meta.description + (f" Default: {DEFAULTS[name]}." if DEFAULTS[name] not in (None, ()) else "")
    extra: dict[str, Any] = {"metavar": meta.title}
    if not meta.title:
        literal = kind if typing.get_origin(kind) is Literal else typing.get_args(kind)[0]
        extra = {"type": click.Choice(typing.get_args(literal))}
    if name == "derive":
        extra |= {"multiple": True, "callback": lambda context, option, values: values or None}
    elif meta.title in ("A,B", "A,B|all", "N,M"):
        extra |= {"multiple": True, "callback": lambda context, option, values: ",".join(values) if values else None}
    elif name == "threads":
        extra["callback"] = _limit_threads
    return click.option(flag(name), name, help=text, **extra)


def settings_options(names: Iterable[str]) -> Callable[[F], F]:
    """An option that is not given arrives as None, so that a config file or the workspace can supply it."""

    def decorate(command: F) -> F:
        for name in reversed(list(names)):
            command = _option(name)(command)
        return command

    return decorate


def example(*lines: str) -> str:
    return "\b\nExample:\n" + "\n".join(f"  {line}" for line in lines)


def print_json(value: object) -> None:
    click.echo(msgspec.json.encode(value))
