"""What every file format provides: names, declared types, a sample, and pieces that can be read side by side."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import polars as pl

from lrpipe import limits
from lrpipe.compute.engine import Engine
from lrpipe.design.batch import BadRow
from lrpipe.design.design import Design
from lrpipe.errors import InputError
from lrpipe.options.groups import Reading

SAMPLE_ROWS = 20_000


@dataclass(frozen=True)
class Request:
    """How to open a table."""

    wanted: tuple[str, ...]  # names that help to find the header of a text file
    reading: Reading
    all_columns: bool = False  # whether columns that nobody has named matter too
    usual_skips: tuple[int, ...] = ()  # lines to ignore if they hold no data

    @classmethod
    def of(cls, design: Design, wanted: Sequence[str], reading: Reading) -> "Request":
        """For files that a trained model is used on."""
        return cls(tuple(wanted), reading, usual_skips=design.notation.skipped_lines)


class Declared(NamedTuple):
    """What a typed format says that a column holds."""

    type: Literal["number", "boolean", "text", "time", "time of day", "duration", "nested"]
    zone: str | None = None
    order: tuple[str, ...] = ()  # of a category's levels
    ranked: bool = False  # whether that is an order of size


class Lines(Protocol):
    """The rows of a delimited file as they were written."""

    @property
    def names(self) -> list[str]: ...

    @property
    def header_line(self) -> int: ...

    def line(self, row: int) -> int: ...

    def fields(self, row: int) -> list[str]: ...


@dataclass
class Raw:
    """Consecutive rows, with columns as the format gives them: Arrow arrays or Polars series."""

    rows: int
    columns: dict[int, Any]  # by position in the table
    place: Callable[[int], str]
    text: Callable[[int], str] = lambda row: ""  # the row as it was written
    bad: dict[int, BadRow] = field(default_factory=dict)
    lines: Callable[[], Lines] | None = None


class Piece(Protocol):
    @property
    def first_row(self) -> int:
        """The number of its first row in the file. Appending to the file does not change it."""

    @property
    def rows(self) -> int:
        """How many rows it has, or an estimate."""

    def task_bytes(self, columns: Mapping[int, bool]) -> int:
        """About how much memory it takes to read and encode these columns."""

    def read(self, columns: Mapping[int, bool]) -> Iterator[Raw]:
        """`columns` says for each wanted position whether only its values as floats matter."""


class Table(Protocol):
    shown: str  # its name in messages
    names: list[str]  # "" for a column without one
    declared: list[Declared | None]
    typed: bool  # whether text in it is known to be text
    native: bool  # whether a program wrote its numbers, with a decimal point whatever the language
    points: bool  # whether 1.250 has decimals where nothing shows otherwise
    single: frozenset[int]  # columns that fit float32
    notes: list[str]
    elsewhere: str  # where to look for a column that it lacks

    def sample(self, rows: int, positions: Sequence[int]) -> list[pl.Series]:
        """The first rows of these columns, none of which may be nested."""

    def is_within(self, rows: int) -> bool:
        """Whether a sample of so many rows is all of it."""

    def pieces(self, engine: Engine) -> list[Piece]:
        """Finding them may itself take a pass over the file."""


def tidy_names(names: list[str], shown: str) -> list[str]:
    if len(names) > limits.COLUMNS:
        raise InputError(f"{shown} has {len(names):,} columns, and the limit is {limits.COLUMNS:,}.")
    return [" ".join(name.split()) for name in names]
