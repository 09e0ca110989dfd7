"""The columns that options and expressions may name, and the type of each expression."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from lrpipe.arrays import Array
from lrpipe.design.expression import COMPARISONS, Expr
from lrpipe.errors import InputError, quoted, suggestion

Type = Literal["number", "boolean", "text", "time"]

_TESTS = (*COMPARISONS, "and", "or", "not", "isna", "otherwise")


class UnknownColumn(InputError):
    def __init__(self, source: str, name: str, known: list[str]) -> None:
        super().__init__(source, name, known)
        self.problem = f"{source} has no column {quoted(name)}."
        self.name = name
        self.known = known

    @property
    def message(self) -> str:
        return f"{self.problem} {suggestion(self.name, self.known)}"


@dataclass(frozen=True)
class Column:
    """What the data says about one column."""

    type: Type
    unsuitable: str = ""  # why it is no feature unless named
    doubt: str = ""  # why it is no feature unless named as a category
    remark: str = ""  # what a user should know if it is a feature
    code_like: bool = False
    level_count: int = 0  # an estimate, for planning memory
    levels: frozenset[str] | None = None  # all of them, where all rows were seen and they are few
    labels: tuple[str, ...] = ()  # the first few of them that were seen, sorted
    order: tuple[str, ...] = ()  # of its levels, if the data declares one
    ranked: bool = False  # whether that order is one of size, so that levels can be compared
    truths: tuple[str, str] | None = None  # how it spells false and true, if that is all it holds
    digits: bool = False  # text that is all numbers, such as codes with leading zeros
    binary: bool = False  # numbers that are all 0 or 1
    by_value: bool = False  # numbers whose final zeros mean nothing, unlike those of the codes 1.1 and 1.10
    seconds: bool = False  # durations or times of day


@dataclass(frozen=True, eq=False)
class Summary:
    """Of the values that a number has in all rows."""

    rows: float
    mean: float
    deviation: float  # the standard one
    low: float
    high: float
    sample: Array  # sorted


def pending(expr: Expr) -> Expr:
    """Stands for a term until there is a summary of its input."""
    return Expr("pending", (expr,))


def fold_name(name: str) -> str:
    """Names match whatever their letter case, spacing and encoding of accents."""
    return unicodedata.normalize("NFC", " ".join(name.split())).casefold()


def constant(value: float) -> Expr:
    return Expr("constant", value=float(value))


def type_of(expr: Expr) -> Type:
    if expr.op in ("time", "clock", "instant", "wall", "date"):
        return "time"
    if expr.op in ("text", "code") or (expr.op == "constant" and isinstance(expr.value, str)):
        return "text"
    if expr.op == "where":
        first, second = map(type_of, expr.args[1:])
        return first if first == second else "number"
    return "boolean" if expr.op == "boolean" or expr.op in _TESTS else "number"


def as_number(expr: Expr) -> Expr:
    """Text columns are read as numbers, so a cell that is none is reported with its place."""
    if expr.op == "text":
        return Expr("number", value=expr.value)
    if type_of(expr) == "text":
        what = quoted(expr.value) if expr.op == "constant" else "The result of where()"
        raise InputError(f"{what} is text where a number is needed. Put column names in `backticks`.")
    return Expr("epoch", (expr,)) if type_of(expr) == "time" else expr


def on_clock(time: Expr) -> Expr:
    return Expr("clock", value=time.value) if time.op == "time" else time


def as_category(expr: Expr) -> Expr:
    """A column of numbers is read as it is written, which keeps leading zeros and long identifiers."""
    if expr.op in ("number", "boolean"):
        return Expr("code", value=expr.value)
    return on_clock(expr)


class Scope:
    """The columns of the data, and derived ones."""

    def __init__(
        self, columns: Mapping[str, Column], source: str, summaries: Mapping[Expr, Summary] | None = None
    ) -> None:
        self.summaries = summaries or {}
        self.columns = {name: Expr(column.type, value=name) for name, column in columns.items()}
        self.remarks: list[str] = []  # on parts of the options that do less than they seem to
        self._facts = columns
        self._source = source

    def find(self, name: str) -> str | None:
        if name in self.columns:
            return name
        alike = [known for known in self.columns if fold_name(known) == fold_name(name)]
        return alike[0] if len(alike) == 1 else None

    def resolve(self, name: str) -> str:
        found = self.find(name)
        if found is None:
            raise UnknownColumn(self._source, name, list(self.columns))
        return found

    def __getitem__(self, name: str) -> Expr:
        return self.columns[self.resolve(name)]

    def facts(self, expr: Expr) -> Column:
        """Of a computed expression, only its type is known."""
        if expr.column is not None:
            return self._facts[expr.column]
        return Column(type_of(expr), truths=("False", "True") if type_of(expr) == "boolean" else None)
