"""How the training data wrote its numbers and times. A model reads later files the same way."""

import re
from datetime import timedelta

import msgspec

# Words for a missing value in any column but one of text.
MARKERS = [
    *("NA", "N/A", "n/a", "N/a", "na", "n.a.", "N.A.", "NaN", "nan", "NAN", "<NA>", "null", "NULL", "Null", "NaT"),
    *("None", "none", "?", "#N/A", "#NA", "-", "--", "–", "—", ".", "\\N"),
]
TRUE_WORDS = ("true", "yes", "t", "y", "1")
FALSE_WORDS = ("false", "no", "f", "n", "0")


class Convention(msgspec.Struct, frozen=True, omit_defaults=True):
    """One of two or three ways to write something, such as a decimal mark."""

    usual: str | None = None  # None if the data has not shown it
    exceptions: dict[str, str] = {}  # by column

    def of(self, column: str) -> str | None:
        return self.exceptions.get(column, self.usual)


class Notation(msgspec.Struct, frozen=True, omit_defaults=True):
    decimal: Convention = Convention()
    date_order: Convention = Convention()
    # The clock that `hour` and its like read: a zone's name, an offset such as +05:30, or "" if the times had none.
    # In format version 1 it is None: a typed column keeps its own zone, and text with an offset becomes UTC.
    zone: str | None = None
    composed: bool = False  # whether levels are put in Unicode's composed form; not so in format version 1
    currencies: dict[str, str] = {}  # by column
    durations: tuple[str, ...] = ()  # the columns that hold durations or times of day
    skipped_lines: tuple[int, ...] = ()  # those of training. In other files they go only if they hold no data

    def under(self, decimal: str | None, date_order: str | None) -> "Notation":
        """With the ways that options give in place of those that the data showed."""
        return msgspec.structs.replace(
            self,
            decimal=Convention(decimal) if decimal else self.decimal,
            date_order=Convention(date_order) if date_order else self.date_order,
        )


def fixed_offset(zone: str) -> timedelta | None:
    """The offset from UTC of a zone that is written as one."""
    match = re.fullmatch(r"([-+])([01]\d):?([0-5]\d)", zone)
    if match is None:
        return None
    size = timedelta(hours=int(match[2]), minutes=int(match[3]))
    return -size if match[1] == "-" else size
