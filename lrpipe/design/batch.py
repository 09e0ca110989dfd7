"""Typed columns, as sources hand them to the encoder."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from lrpipe.arrays import Array
from lrpipe.design.notation import FALSE_WORDS, TRUE_WORDS
from lrpipe.linalg.labels import factorise

# What a column can be read as:
#   number  floats
#   exact   the same, and also as integers where floats would lose digits
#   text    labels
#   code    labels of a column that is not text, where a word such as NA is no label
#   time    instants
#   clock   the same as the model's clock shows them
Kind = Literal["number", "exact", "text", "code", "time", "clock"]
Need = tuple[str, Kind]

MISSING = "(missing)"  # the level of a category that has no value
_RESPELLED = {"": MISSING, "true": "True", "TRUE": "True", "false": "False", "FALSE": "False"}
_UNTIDY = rf"^\s|\s$|\.0+$|^({'|'.join(_RESPELLED)})$"


class Levels(NamedTuple):
    codes: Array
    labels: pl.Series
    are_whole: bool = False  # whether they are known to come from integers, and so need no tidying

    @classmethod
    def of(cls, values: pl.Series) -> "Levels":
        return cls.tidy(*factorise(values))

    @classmethod
    def tidy(cls, codes: Array, distinct: pl.Series) -> "Levels":
        """Give every spelling of a value one label: 1, 1.0 and " 1" are the same level."""
        if distinct.dtype.is_float():
            distinct = distinct.fill_nan(None)
        raw = distinct.cast(pl.String)
        if raw.null_count():
            raw = raw.fill_null(MISSING)
        if distinct.dtype.is_integer():
            return cls(codes, raw, True)
        labels = raw
        if raw.str.contains(_UNTIDY).any():
            labels = raw.str.strip_chars().str.replace(r"^(-?(?:0|[1-9]\d*))\.0+$", "${1}").replace(_RESPELLED)
        # An Arrow dictionary may repeat a value. Only a short one is worth the check: long ones come from decoders.
        if not distinct.null_count() and labels.equals(raw) and (len(raw) > 10_000 or raw.n_unique() == len(raw)):
            return cls(codes, raw)
        merged, labels = factorise(labels)
        return cls(codes if len(labels) == len(raw) else merged.take(codes), labels)

    def relabelled(self, labels: pl.Series) -> "Levels":
        """With new labels in place of the old ones. Those that have become equal are merged."""
        if labels.equals(self.labels):
            return self
        merged, distinct = factorise(labels)
        return Levels.tidy(merged.take(self.codes), distinct)

    def with_truths(self, false: str, true: str) -> "Levels":
        """With every word for false and for true spelled as given."""
        spellings = dict.fromkeys(FALSE_WORDS, false) | dict.fromkeys(TRUE_WORDS, true)
        return self.relabelled(self.labels.str.to_lowercase().replace_strict(spellings, default=self.labels))

    def without_final_zeros(self) -> "Levels":
        """With 0.50 as 0.5."""
        if self.are_whole:
            return self
        return self.relabelled(self.labels.str.replace(r"^(-?[0-9]+\.[0-9]*[1-9])0+$", "${1}"))

    def text(self) -> pl.Series:
        return self.labels.replace(MISSING, None).gather(self.codes)

    def missing(self) -> Array | None:
        code = self.labels.index_of(MISSING)
        return None if code is None else self.codes == code


def label_of(value: object) -> str:
    """The label that a cell with this value gets."""
    return str(Levels.of(pl.Series([value])).labels.str.normalize("NFC")[0])


class BadRow(NamedTuple):
    place: str
    reason: str
    text: str

    @property
    def message(self) -> str:
        return self.place + (", " if self.reason.startswith("column") else ": ") + self.reason


@dataclass
class Batch:
    """Consecutive rows of one file."""

    rows: int
    place: Callable[[int], str]  # names the file and line of a row, for messages
    numbers: dict[str, Array] = field(default_factory=dict)  # NaN where missing
    long_integers: dict[str, pl.Series] = field(default_factory=dict)  # exact columns that floats cannot hold
    texts: dict[str, Levels] = field(default_factory=dict)
    times: dict[Need, pl.Series] = field(default_factory=dict)
    kept: dict[str, pl.Series] = field(default_factory=dict)  # passed through as they are
    bad: dict[int, BadRow] = field(default_factory=dict)  # rows to skip, by position

    def series(self, name: str, kind: Kind) -> pl.Series:
        if kind in ("number", "exact"):
            return pl.Series(self.numbers[name].astype(np.float64, copy=False), nan_to_null=True)
        if kind in ("text", "code"):
            return self.texts[name].text()
        return self.times[name, kind]
