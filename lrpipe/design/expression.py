"""Expressions as data, and their values. A model file holds these trees; nothing in one is ever run."""

import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from functools import cache, reduce
from typing import Any

import msgspec
import numpy as np
import polars as pl

from lrpipe.design.batch import Batch, Kind, Need
from lrpipe.linalg.piecewise import Piecewise

# An expression that is a column has one of these as its `op`, which says how the column is read.
COLUMN_OPS: dict[str, Kind] = {
    "number": "number",
    "boolean": "number",
    "exact": "exact",
    "text": "text",
    "code": "code",
    "time": "time",
    "clock": "clock",
}
CONSTANT_OPS = ("constant", "integer", "instant")  # the last two keep their value as text
COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
WHOLE_OPS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "//": operator.floordiv,
    "%": operator.mod,
}
LONG = 2**53  # from here on, float64 does not hold every integer


class Expr(msgspec.Struct, frozen=True, omit_defaults=True):
    """An operation on `args`; a column, whose `value` is its name; or a constant."""

    op: str
    args: tuple["Expr", ...] = ()
    value: str | float | None = None
    table: tuple[tuple[float, ...], ...] = ()  # of a piecewise polynomial: each piece's origin and coefficients

    def __post_init__(self) -> None:
        if self.op in OPERATIONS:
            _signature(self.op).bind(*self.args)
        elif self.op == "pieces":
            if len(self.args) != 1 or len(self.table) < 2 or len(set(map(len, self.table))) > 1:
                raise ValueError("the pieces do not fit together")
        elif self.op not in COLUMN_OPS and self.op not in CONSTANT_OPS and self.op != "pending":
            raise ValueError(f"unknown operation {self.op!r}")

    @property
    def column(self) -> str | None:
        return str(self.value) if self.op in COLUMN_OPS else None

    def walk(self) -> Iterator["Expr"]:
        yield self
        for argument in self.args:
            yield from argument.walk()

    def needs(self) -> list[Need]:
        return [(str(node.value), COLUMN_OPS[node.op]) for node in self.walk() if node.op in COLUMN_OPS]

    @property
    def is_pending(self) -> bool:
        """Whether some part of it waits for a summary of the rows."""
        return any(node.op == "pending" for node in self.walk())

    @property
    def piecewise(self) -> Piecewise:
        table = np.array(self.table)
        return Piecewise(table[1:, 0], table[:, 1:])

    @property
    def is_whole(self) -> bool:
        """Whether integer arithmetic gives its value, provided that its columns hold integers."""
        if self.op == "constant":
            return isinstance(self.value, float) and self.value.is_integer() and abs(self.value) < LONG
        if self.op in WHOLE_OPS:
            return all(argument.is_whole for argument in self.args)
        return self.op in ("exact", "integer")


@cache
def _signature(op: str) -> inspect.Signature:
    return inspect.signature(OPERATIONS[op])


def _defined(value: pl.Expr) -> pl.Expr:
    return pl.when(value.is_finite()).then(value)


def _by_numpy(function: Callable[..., Any]) -> Callable[..., pl.Expr]:
    """Polars multiplies by the reciprocal of a constant divisor: 7 / 10 is more than 0.7, and log10(1000) under 3."""

    def apply(operands: Sequence[pl.Series]) -> pl.Series:
        with np.errstate(all="ignore"):
            return pl.Series(function(*(operand.to_numpy() for operand in operands)))

    return lambda *operands: _defined(pl.map_batches(operands, apply, pl.Float64, is_elementwise=True))


def _seconds(microseconds: pl.Expr) -> pl.Expr:
    return _by_numpy(np.divide)(microseconds, pl.lit(1e6))


def _test(compare: Callable[[Any, Any], Any]) -> Callable[..., pl.Expr]:
    return lambda a, b: compare(a, b).cast(pl.Float64)


def _logic(combine: Callable[[Any, Any], Any]) -> Callable[..., pl.Expr]:
    return lambda *parts: reduce(combine, [part != 0 for part in parts]).cast(pl.Float64)


def _choice(condition: pl.Expr, a: pl.Expr, b: pl.Expr) -> pl.Expr:
    return pl.when(condition).then(a).when(~condition).then(b)


def _rank(label: pl.Expr, *order: pl.Expr) -> pl.Expr:
    return pl.coalesce(pl.when(label == level).then(float(rank)) for rank, level in enumerate(order))


# Truth values are the numbers 0 and 1. Whatever is undefined is null.
OPERATIONS: dict[str, Callable[..., pl.Expr]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _by_numpy(np.divide),
    "//": _by_numpy(np.floor_divide),
    "%": _by_numpy(np.remainder),
    "**": lambda a, b: _defined(a.pow(b)),
    **{op: _test(compare) for op, compare in COMPARISONS.items()},
    "and": _logic(operator.and_),
    "or": _logic(operator.or_),
    "not": lambda a: (a == 0).cast(pl.Float64),
    "isna": lambda a: a.is_null().cast(pl.Float64),
    "otherwise": lambda a, b: a.fill_null(b),
    "where": lambda condition, a, b: _choice(condition != 0, a, b),
    "rank": _rank,
    "^": lambda *parts: pl.lit(None),  # the encoder crosses the levels itself
    "log": lambda a: _defined(a.log()),
    "log2": _by_numpy(np.log2),
    "log10": _by_numpy(np.log10),
    "log1p": lambda a: _defined(a.log1p()),
    "exp": lambda a: _defined(a.exp()),
    "sqrt": lambda a: _defined(a.sqrt()),
    "sin": lambda a: _defined(a.sin()),
    "cos": lambda a: _defined(a.cos()),
    "abs": lambda a: a.abs(),
    "floor": lambda a: a.floor(),
    "ceil": lambda a: a.ceil(),
    "round": lambda a: a.round(0, "half_to_even"),
    "minimum": lambda a, b: _choice(a < b, a, b),
    "maximum": lambda a, b: _choice(a > b, a, b),
    "clip": lambda a, low, high: pl.when(a < low).then(low).when(a > high).then(high).otherwise(a),
    "hour": lambda t: t.dt.hour().cast(pl.Float64),
    "weekday": lambda t: (t.dt.weekday() - 1).cast(pl.Float64),
    "day": lambda t: t.dt.day().cast(pl.Float64),
    "dayofyear": lambda t: t.dt.ordinal_day().cast(pl.Float64),
    "month": lambda t: t.dt.month().cast(pl.Float64),
    "year": lambda t: t.dt.year().cast(pl.Float64),
    "date": lambda t: t.dt.truncate("1d"),
    "epoch": lambda t: _seconds(t.dt.epoch("us")),
    "elapsed": lambda a, b: _seconds(a.dt.epoch("us") - b.dt.epoch("us")),
    "wall": lambda t: t.dt.replace_time_zone(None),
}


class _Translator:
    """From trees to Polars, for one batch: its columns' types decide the precision of a comparison."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def value(self, expr: Expr) -> pl.Expr:
        if expr.op in COLUMN_OPS:
            return pl.col(f"{COLUMN_OPS[expr.op]} {expr.value}")  # the prefix also keeps ^name$ from being a pattern
        if expr.op == "constant":
            return pl.lit(expr.value, pl.String if isinstance(expr.value, str) else pl.Float64)
        if expr.op == "integer":
            return pl.lit(float(str(expr.value)), pl.Float64)
        if expr.op == "instant":
            return pl.lit(datetime.fromisoformat(str(expr.value)))
        if expr.op in WHOLE_OPS and self._is_long(expr):
            return self._integer(expr).cast(pl.Float64)
        if expr.op in COMPARISONS and self._is_long(expr):
            return OPERATIONS[expr.op](*map(self._integer, expr.args))
        arguments = [self.value(argument) for argument in expr.args]
        if expr.op == "pieces":
            return _by_numpy(expr.piecewise)(*arguments)
        if expr.op in COMPARISONS and self._is_float32(expr):
            arguments = [argument.cast(pl.Float32) for argument in arguments]
        return OPERATIONS[expr.op](*arguments)

    def _is_long(self, expr: Expr) -> bool:
        """Whether it works on whole numbers, of which some are too long for floats."""
        if not all(argument.is_whole for argument in expr.args):
            return False
        names = {name for name, _ in expr.needs()}
        short = names - self._batch.long_integers.keys()
        return short != names and all(_holds_integers(self._batch.numbers[name]) for name in short)

    def _integer(self, expr: Expr) -> pl.Expr:
        if expr.op in WHOLE_OPS:
            result: pl.Expr = WHOLE_OPS[expr.op](*map(self._integer, expr.args))
            return result
        if expr.op == "integer":
            return pl.lit(expr.value).cast(pl.Int128)
        if expr.column in self._batch.long_integers:
            return pl.col(f"long {expr.column}")
        return self.value(expr).cast(pl.Int128, strict=False)

    def _is_float32(self, expr: Expr) -> bool:
        needs = expr.needs()
        return all(kind == "exact" and self._batch.numbers[name].dtype == np.float32 for name, kind in needs)


def _holds_integers(values: np.ndarray[Any, Any]) -> bool:
    return not (values != np.floor(values))[np.isfinite(values)].any()


def evaluate(expressions: list[Expr], batch: Batch) -> dict[Expr, pl.Series]:
    if not expressions:
        return {}
    needs = {need for expr in expressions for need in expr.needs()}
    columns = {f"{kind} {name}": batch.series(name, kind) for name, kind in needs}
    columns |= {f"long {name}": values for name, values in batch.long_integers.items()}
    frame = pl.DataFrame(columns or {"rows": pl.zeros(batch.rows, eager=True)})
    translator = _Translator(batch)
    result = frame.with_columns(translator.value(expr).alias(str(i)) for i, expr in enumerate(expressions))
    return {expr: result[str(i)] for i, expr in enumerate(expressions)}
