"""What the cells of a column show. Evidence adds up, so the order of rows and files cannot matter to it."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from lrpipe import limits
from lrpipe.design.notation import MARKERS
from lrpipe.options.groups import Reading
from lrpipe.readers.cells import numbers, times, zones
from lrpipe.readers.table import Declared

# Each cell that holds a value is one of these.
NUMBER = "number"
TIME = "time"
DURATION = "duration"
QUANTITY = "quantity"
WORD = "word"

PADDED = r"^0[0-9]+$"
_QUANTITY = r"^[-+]?[0-9]+([.,][0-9]+)*( ?[a-zµ°²³/]{1,8}| [\p{L}/.]{1,8})$"


@dataclass
class Evidence:
    declared: set[Declared] = field(default_factory=set)  # by the files that say what it holds
    files: int = 0
    classes: Counter[str] = field(default_factory=Counter)  # cells, by what they hold
    # Distinct cells with their counts, until there are more than a category may have by default.
    numerals: Counter[str] = field(default_factory=Counter)
    words: Counter[str] = field(default_factory=Counter)
    markers: Counter[str] = field(default_factory=Counter)
    padded: Counter[int] = field(default_factory=Counter)  # digits with a leading zero, by their length
    unpadded: Counter[int] = field(default_factory=Counter)
    fractions: bool = False
    level_estimate: int = 0
    decimals: Counter[str] = field(default_factory=Counter)
    date_orders: Counter[str] = field(default_factory=Counter)
    sightings: set[zones.Sighting] = field(default_factory=set)
    currencies: set[str] = field(default_factory=set)

    @property
    def values(self) -> int:
        return self.classes.total()

    def add(self, other: "Evidence") -> None:
        self.declared |= other.declared
        self.files += other.files
        for name in ("classes", "markers", "padded", "unpadded", "decimals", "date_orders"):
            getattr(self, name).update(getattr(other, name))
        for ours, theirs in ((self.numerals, other.numerals), (self.words, other.words)):
            if len(ours) <= limits.DEFAULT_LEVELS:
                ours.update(theirs)
        self.fractions |= other.fractions
        self.level_estimate = max(self.level_estimate, other.level_estimate)
        self.sightings |= other.sightings
        self.currencies |= other.currencies


def evidence_of(column: pl.Series, reading: Reading) -> Evidence:
    if column.dtype == pl.String:
        return _of_text(column, reading)
    if not column.dtype.is_numeric():
        return Evidence(classes=Counter({TIME if column.dtype in (pl.Date, pl.Datetime) else NUMBER: column.count()}))
    floats = (column if column.dtype.is_float() else column.cast(pl.Float64)).to_numpy()  # NumPy's calls cost less
    floats = floats[~np.isnan(floats)]
    evidence = Evidence(classes=Counter({NUMBER: len(floats)}))
    evidence.fractions = bool((np.isinf(floats) | (floats != np.floor(floats))).any())
    if not evidence.fractions:
        values = column.drop_nulls().drop_nans()
        evidence.numerals = _distinct(values)
        evidence.level_estimate = _likely_levels(values)
    return evidence


def _of_text(column: pl.Series, reading: Reading) -> Evidence:
    cells = column.str.strip_chars().drop_nulls()
    cells = cells.filter(~cells.is_in(["", *reading.na_values]))
    is_marker = cells.is_in(MARKERS)
    evidence = Evidence(markers=_distinct(cells.filter(is_marker)))
    cells = cells.filter(~is_marker)
    numeric = cells.cast(pl.Float64, strict=False).is_not_null()
    if not numeric.all():
        numeric |= numbers.looks_numeric(cells)
        evidence.currencies = set(numbers.currencies(cells.filter(numeric)))
        _add_words(evidence, cells.filter(~numeric), reading)
    if numeric.any():
        _add_numbers(evidence, cells.filter(numeric))
    if not evidence.fractions:
        evidence.level_estimate = _likely_levels(cells)
    return evidence


def _add_numbers(evidence: Evidence, cells: pl.Series) -> None:
    evidence.classes[NUMBER] = len(cells)
    evidence.numerals = _distinct(cells)
    evidence.decimals = numbers.decimal_votes(cells)
    evidence.fractions = bool(evidence.decimals) and bool(cells.str.contains(r"[.,]0*[1-9]").any())
    digits = cells.filter(cells.str.contains(r"^[0-9]+$"))
    is_padded = digits.str.contains(PADDED)
    for lengths, found in ((evidence.padded, is_padded), (evidence.unpadded, ~is_padded)):
        lengths.update(dict(digits.filter(found).str.len_bytes().alias("length").value_counts().rows()))


def _add_words(evidence: Evidence, cells: pl.Series, reading: Reading) -> None:
    evidence.words = _distinct(cells)
    evidence.classes[WORD] = len(cells)
    cells = cells.filter(cells.str.contains("[0-9]"))
    if not len(cells):
        return
    is_time = times.looks_like_time(cells, reading.date_format)
    dated = cells.filter(is_time)
    others = cells.filter(~is_time)
    found = {TIME: is_time, DURATION: numbers.looks_like_duration(others), QUANTITY: others.str.contains(_QUANTITY)}
    for kind, flags in found.items():
        evidence.classes[kind] = int(flags.sum())
        evidence.classes[WORD] -= evidence.classes[kind]
    if len(dated):
        evidence.date_orders = times.order_votes(dated)
    if times.has_offsets(dated):
        # Either order of day and month gives dates that show a zone's rules, where it gives any.
        order = reading.date_order or ("mdy" if evidence.date_orders["mdy"] else "dmy")
        evidence.sightings = zones.sightings(times.parse_times(dated, order, reading.date_format))


def _distinct(cells: pl.Series) -> Counter[str]:
    counts = cells.alias("cell").value_counts().head(limits.DEFAULT_LEVELS + 1)
    return Counter(dict(zip(counts["cell"].cast(pl.String).to_list(), counts["count"].to_list())))


def _likely_levels(sample: pl.Series) -> int:
    """The levels in a sample, and if they are many, Chao's estimate of those that it has missed."""
    counts = sample.unique_counts().to_numpy()
    once = int((counts == 1).sum())
    twice = int((counts == 2).sum())
    return len(counts) + (once * (once - 1) // (2 * twice + 2) if len(counts) > limits.DEFAULT_LEVELS else 0)
