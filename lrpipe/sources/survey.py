"""Looks at samples of a few files to say what each column is."""

import re
from collections import defaultdict
from collections.abc import Sequence

import polars as pl

from lrpipe.model.language import fold_name
from lrpipe.model.planning import ColumnGuess
from lrpipe.sources import numbers, times
from lrpipe.sources.source import Source
from lrpipe.sources.table import SAMPLE_ROWS

DEFAULT_LEVELS = 1000
_CODE_NAME = re.compile(r"(?i:(^|[\W_])(id|code|zip|zipcode|postcode|key|type)$)|[a-zA-Z]I[Dd]$")
_TRUTHS = ({"true", "false", "yes", "no", "0", "1"}, {"t", "f"}, {"y", "n"})


# By column: its first cells, and whether text in them is known to be text.
Sample = dict[str, tuple[pl.Series | None, bool]]


def sample_of(source: Source, files: int) -> Sample:
    """One file's share of what is looked at."""
    table = source.table
    rows = min(SAMPLE_ROWS, 100 + 1_000_000 // (files * max(len(table.names), 1)))
    columns = {name: (column, table.typed) for name, column in zip(table.names, table.sample(rows))}
    return columns | {name: (pl.Series([value]), False) for name, value in source.keys.items() if name not in columns}


def survey(files: Sequence[Sample], na_values: Sequence[str], unanimous: bool) -> dict[str, ColumnGuess]:
    """A guess for each column, under its spelling in the first file that has it.

    To be a feature by default, a column must be in most files, or in all if `unanimous`.
    """
    spelling: dict[str, str] = {}
    samples: dict[str, list[tuple[pl.Series | None, bool]]] = defaultdict(list)
    for own in files:
        for name, sample in own.items():
            earlier = spelling.setdefault(fold_name(name), name)
            if name:  # names that differ only in case within one file stay apart
                samples[name if earlier in own else earlier].append(sample)
    guesses = {}
    for name, found in samples.items():
        guess = guess_column(name, found, na_values)
        if len(found) < len(files) if unanimous else 2 * len(found) <= len(files):
            guess = ColumnGuess(guess.kind, "not in every file")
        elif re.fullmatch(r"Unnamed: \d+", name):
            guess = ColumnGuess(guess.kind, "a row index")
        guesses[name] = guess
    return guesses


def guess_column(name: str, samples: list[tuple[pl.Series | None, bool]], na_values: Sequence[str]) -> ColumnGuess:
    filled = [(column, typed) for column, typed in samples if column is not None and column.count()]
    if any(column is None for column, _ in samples):
        return ColumnGuess("text", "nested values")
    if not filled:
        return ColumnGuess("number")
    first, typed = filled[0]
    if first.dtype in (pl.Date, pl.Datetime):
        return ColumnGuess("time", "dates")
    if first.dtype == pl.Time:
        return ColumnGuess("number", "times of day")
    if first.dtype != pl.String:
        return _numeric(name, first.drop_nulls())
    cells = pl.concat([column for column, _ in filled if column.dtype == pl.String])
    values = numbers.present(cells).drop_nulls()
    values = values.filter(~values.is_in(list(na_values))) if na_values else values
    if not typed and (guess := _written_number(name, values)):
        return guess
    if 2 * times.looks_like_time(values).sum() > len(values):
        return ColumnGuess("time", "dates")
    if 2 * values.str.contains(r"^\d\d?:\d\d(:\d\d)?$").sum() > len(values):
        return ColumnGuess("text", "times of day")
    levels = values.n_unique()
    if levels > DEFAULT_LEVELS:
        return ColumnGuess("text", f"over {DEFAULT_LEVELS:,} levels", levels=_likely_levels(values))
    mostly_distinct = levels > 10 and 2 * levels > len(values)
    return ColumnGuess("text", "mostly distinct values" if mostly_distinct else "", levels=levels)


def _written_number(name: str, values: pl.Series) -> ColumnGuess | None:
    """Numbers if most cells are, so that a stray word is an error and never makes categories."""
    if values.str.contains(r"^0\d+$").any() and 2 * values.str.contains(r"^\d+$").sum() > len(values):
        return None  # codes with leading zeros
    plain = values.cast(pl.Float64, strict=False).drop_nulls()
    if 2 * len(plain) >= len(values) or 2 * numbers.looks_numeric(values).sum() >= len(values):
        return _numeric(name, plain)
    words = set(values.str.to_lowercase().unique().head(7))
    return ColumnGuess("number") if words <= _TRUTHS[0] or words in _TRUTHS[1:] else None


def _numeric(name: str, values: pl.Series) -> ColumnGuess:
    if not values.dtype.is_numeric() or not (values.cast(pl.Float64) % 1 == 0).all():
        return ColumnGuess("number")
    levels = _likely_levels(values)
    return ColumnGuess("number", code_like=levels > 2 and bool(_CODE_NAME.search(name)), levels=levels)


def _likely_levels(sample: pl.Series) -> int:
    """The levels in a sample, and if they are many, Chao's estimate of those that it has missed."""
    counts = sample.unique_counts().to_numpy()
    once, twice = int((counts == 1).sum()), int((counts == 2).sum())
    return len(counts) + (once * (once - 1) // (2 * twice + 2) if len(counts) > DEFAULT_LEVELS else 0)
