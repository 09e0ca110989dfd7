"""Expressions as data, and their values. A model file holds these trees; nothing in one is ever run."""

import operator
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import reduce
from typing import Any, cast

import msgspec
import polars as pl

from lrpipe.model.batch import Batch, Kind, Need

COLUMN_OPS = ("number", "text", "time")


class Expr(msgspec.Struct, frozen=True, omit_defaults=True):
    """An operation on `args`; a column, whose `op` is its kind and `value` its name; or a constant."""

    op: str
    args: tuple["Expr", ...] = ()
    value: str | float | None = None

    def __post_init__(self) -> None:
        if self.op not in OPERATIONS and self.op not in (*COLUMN_OPS, "constant", "instant"):
            raise ValueError(f"unknown operation {self.op!r}")

    @property
    def column(self) -> str | None:
        return str(self.value) if self.op in COLUMN_OPS else None

    def walk(self) -> Iterator["Expr"]:
        yield self
        for argument in self.args:
            yield from argument.walk()

    def needs(self) -> list[Need]:
        return [(str(node.value), cast(Kind, node.op)) for node in self.walk() if node.op in COLUMN_OPS]


def _defined(value: pl.Expr) -> pl.Expr:
    return pl.when(value.is_finite()).then(value)


def _test(compare: Callable[[Any, Any], Any]) -> Callable[..., pl.Expr]:
    return lambda a, b: compare(a, b).cast(pl.Float64)


def _logic(combine: Callable[[Any, Any], Any]) -> Callable[..., pl.Expr]:
    return lambda *parts: reduce(combine, [part != 0 for part in parts]).cast(pl.Float64)


# Truth values are the numbers 0 and 1. Whatever is undefined is null.
OPERATIONS: dict[str, Callable[..., pl.Expr]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda a, b: _defined(a / b),
    "//": lambda a, b: _defined((a / b).floor()),
    "%": lambda a, b: _defined(a % b),
    "**": lambda a, b: _defined(a.pow(b)),
    "==": _test(operator.eq),
    "!=": _test(operator.ne),
    "<": _test(operator.lt),
    "<=": _test(operator.le),
    ">": _test(operator.gt),
    ">=": _test(operator.ge),
    "and": _logic(operator.and_),
    "or": _logic(operator.or_),
    "not": lambda a: (a == 0).cast(pl.Float64),
    "isna": lambda a: a.is_null().cast(pl.Float64),
    "otherwise": lambda a, b: a.fill_null(b),
    "log": lambda a: _defined(a.log()),
    "log10": lambda a: _defined(a.log10()),
    "log1p": lambda a: _defined(a.log1p()),
    "exp": lambda a: _defined(a.exp()),
    "sqrt": lambda a: _defined(a.sqrt()),
    "abs": lambda a: a.abs(),
    "floor": lambda a: a.floor(),
    "clip": lambda a, low, high: a.clip(low, high),
    "hour": lambda t: t.dt.hour().cast(pl.Float64),
    "weekday": lambda t: (t.dt.weekday() - 1).cast(pl.Float64),
    "month": lambda t: t.dt.month().cast(pl.Float64),
    "year": lambda t: t.dt.year().cast(pl.Float64),
    "epoch": lambda t: t.dt.epoch("us") / 1e6,
    "elapsed": lambda a, b: (a.dt.epoch("us") - b.dt.epoch("us")) / 1e6,
    "wall": lambda t: t.dt.replace_time_zone(None),
}


def _to_polars(expr: Expr) -> pl.Expr:
    if expr.op in COLUMN_OPS:
        return pl.col(f"{expr.op} {expr.value}")  # the prefix also keeps ^name$ from being a pattern
    if expr.op == "constant":
        return pl.lit(expr.value, pl.String if isinstance(expr.value, str) else pl.Float64)
    if expr.op == "instant":
        return pl.lit(datetime.fromisoformat(str(expr.value)))
    return OPERATIONS[expr.op](*map(_to_polars, expr.args))


def evaluate(expressions: list[Expr], batch: Batch) -> dict[Expr, pl.Series]:
    if not expressions:
        return {}
    needs = {need for expr in expressions for need in expr.needs()}
    columns = {f"{kind} {name}": batch.series(name, kind) for name, kind in needs}
    frame = pl.DataFrame(columns or {"rows": pl.zeros(batch.rows, eager=True)})
    result = frame.with_columns(_to_polars(expr).alias(str(i)) for i, expr in enumerate(expressions))
    return {expr: result[str(i)] for i, expr in enumerate(expressions)}
