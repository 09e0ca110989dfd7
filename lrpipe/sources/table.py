"""What every file format provides: names, a sample, and pieces that can be read side by side."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import polars as pl

from lrpipe.model.batch import BadRow
from lrpipe.runtime import limits
from lrpipe.runtime.engine import Engine
from lrpipe.runtime.errors import InputError

SAMPLE_ROWS = 20_000


@dataclass
class Raw:
    """Consecutive rows, with columns as the format gives them: Arrow arrays or Polars series."""

    rows: int
    columns: dict[int, Any]  # by position in the table
    place: Callable[[int], str]
    text: Callable[[int], str] = lambda row: ""  # the row as it was written
    bad: dict[int, BadRow] = field(default_factory=dict)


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
        """`columns` says for each wanted position whether it will be used only as a number."""


class Table(Protocol):
    shown: str  # its name in messages
    names: list[str]  # "" for a column without one
    typed: bool  # whether text in it is known to be text
    single: frozenset[int]  # columns that fit float32
    notes: list[str]

    def sample(self, rows: int) -> list[pl.Series | None]:
        """The first rows of every column; None for one of nested values."""

    def decimal(self) -> str | None:
        """The decimal mark that the file as a whole points to."""

    def pieces(self, engine: Engine) -> list[Piece]:
        """Finding them may itself take a pass over the file."""


def tidy_names(names: list[str], shown: str) -> list[str]:
    if len(names) > limits.COLUMNS:
        raise InputError(f"{shown} has {len(names):,} columns, and the limit is {limits.COLUMNS:,}.")
    return [" ".join(name.split()) for name in names]
