"""Turns a file's columns into the numbers, labels and times that a design needs."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from lrpipe.arrays import Array
from lrpipe.design.batch import BadRow, Batch, Levels, Need
from lrpipe.design.expression import LONG
from lrpipe.design.notation import MARKERS, Notation
from lrpipe.errors import AmbiguousInput, InputError, listed, quoted
from lrpipe.options.groups import Reading
from lrpipe.readers.arrow import instants_of, to_series, zone_of
from lrpipe.readers.cells import numbers, remedies, times, zones
from lrpipe.readers.cells.remedies import Failure
from lrpipe.readers.table import Raw
from lrpipe.readers.types.guesses import NO_GUESSES, Guesses

_ZERO_COPY = {pa.float32(), pa.float64(), pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.uint8()}


@dataclass(frozen=True)
class Converter:
    """How one file's cells are read."""

    sources: Mapping[Need, int | str]  # the position of a column, or the value of a Hive key
    reading: Reading
    notation: Notation
    decimals: Mapping[str, str | None] = field(default_factory=dict)  # by column; None if nothing has shown it
    date_orders: Mapping[str, str | None] = field(default_factory=dict)
    kept: Mapping[str, int | str] = field(default_factory=dict)
    typed: bool = False  # whether text in the file is known to be text
    points: bool = True  # whether 1.250 has decimals where no mark is known
    guesses: Guesses = NO_GUESSES

    @functools.cached_property
    def columns(self) -> dict[int, bool]:
        """For each position to read, whether only its values as floats matter."""
        spelled = {source for need, source in self.sources.items() if not self._is_plain_number(*need)}
        spelled.update(self.kept.values())
        return {i: i not in spelled for i in {*self.sources.values(), *spelled} if isinstance(i, int)}

    def _is_plain_number(self, name: str, kind: str) -> bool:
        if self.typed:
            return kind in ("number", "exact")
        decimal = self.decimals.get(name)
        has_points = decimal == "." or (decimal is None and self.points)
        return kind == "number" and has_points and name not in self.guesses.whole

    def convert(self, raw: Raw) -> Batch:
        batch = Batch(raw.rows, raw.place, bad=dict(raw.bad))
        batch.kept = {name: to_series(_column(raw, source)) for name, source in self.kept.items()}
        failures: list[Failure] = []
        for (name, kind), source in self.sources.items():
            column = _column(raw, source)
            if isinstance(column, pa.Array) and pa.types.is_nested(column.type):
                raise InputError(f"{raw.place(0)}, column {quoted(name)}: it holds lists or records. Leave it out.")
            try:
                if kind in ("text", "code"):
                    batch.texts[name] = self._levels(name, column, kind == "code")
                elif kind in ("time", "clock"):
                    batch.times[name, kind] = self._times(name, column, kind == "clock", failures)
                elif name not in batch.numbers:
                    batch.numbers[name] = self._numbers(name, column, raw, failures)
            except numbers.Ambiguous as error:
                self.guesses.doubt(name)
                value = quoted(to_series(column)[error.row])
                raise AmbiguousInput(f"{raw.place(error.row)}, column {quoted(name)}: {value} {error}") from None
            if kind == "exact" and (integers := _long_integers(column, batch.numbers[name])) is not None:
                batch.long_integers[name] = integers
        if failures or batch.bad:
            self._reject(raw, batch, failures)
        return batch

    def _reject(self, raw: Raw, batch: Batch, failures: list[Failure]) -> None:
        skipping = self.reading.bad_rows == "skip"
        for failure in failures:
            self.guesses.check_failures(failure.column, len(failure.rows), raw.rows)
            for row in failure.rows if skipping else failure.rows[: remedies.EXAMINED_ROWS]:
                batch.bad.setdefault(row, BadRow(raw.place(row), failure.reason(row), raw.text(row)))
        batch.bad = dict(sorted(batch.bad.items()))
        remedies.refuse_second_table(raw, batch.bad)
        if not skipping:
            row = min(batch.bad)
            raise InputError(f"{batch.bad[row].message}. {remedies.remedy(raw, row, failures, self.reading)}")

    def _numbers(self, name: str, column: Any, raw: Raw, failures: list[Failure]) -> Array:
        if isinstance(column, pa.Array) and column.type in _ZERO_COPY and not column.null_count:
            values: Array = np.from_dlpack(column)
        else:
            series = to_series(column)
            values = _as_floats(self._parsed(name, series, raw, failures) if series.dtype == pl.String else series)
        if self.reading.na_values:
            sentinels = pl.Series(self.reading.na_values).cast(pl.Float64, strict=False).drop_nulls().to_numpy()
            with np.errstate(over="ignore"):
                exact = sentinels.astype(np.result_type(values.dtype, np.float32))
            values = np.where(np.isin(values, exact), np.float32("nan"), values)
        return values

    def _parsed(self, name: str, column: pl.Series, raw: Raw, failures: list[Failure]) -> pl.Series:
        self.guesses.check_numbers(name, column)
        decimal = self.decimals.get(name)
        if (plain := numbers.parse_plain(column, decimal, self.points)) is not None:
            return plain
        cells = numbers.present(column, self.reading.na_values)
        if decimal is None and cells.str.contains("," if self.points else "[.,]").any():
            self.guesses.doubt(name)
        parsed = numbers.parse_numbers(cells, decimal, self.points)
        if len(rows := (cells.is_not_null() & parsed.is_null()).arg_true()):
            failures.append(Failure(name, False, cells, rows, decimal))
        signs = {*numbers.currencies(cells), *filter(None, [self.notation.currencies.get(name)])}
        if len(signs) > 1:
            place = f"{raw.place(0)} and on, column {quoted(name)}"
            found = listed(sorted(signs))
            raise InputError(f"{place}: the amounts are in several currencies ({found}). Convert them to one.")
        if signs and name not in self.notation.currencies:
            self.guesses.doubt(name)
        return parsed

    def _levels(self, name: str, column: Any, is_code: bool) -> Levels:
        if isinstance(column, pa.DictionaryArray):
            distinct = to_series(column.dictionary)
            codes = pl.Series(column.indices).cast(pl.Int32)
            if codes.null_count():
                codes = codes.fill_null(len(distinct))
                distinct = distinct.clone().extend_constant(None, 1)
            levels = Levels.tidy(codes.to_numpy(), distinct)
            is_text = distinct.dtype == pl.String
        else:
            series = to_series(column)
            levels = Levels.of(series)
            is_text = series.dtype == pl.String
        labels = levels.labels
        absent = Levels.of(pl.Series(self.reading.na_values)).labels.to_list() if self.reading.na_values else []
        if is_text and is_code:
            absent += MARKERS
            if self.decimals.get(name) == ",":
                labels = labels.str.replace(r"^(-?[0-9]+),([0-9]+)$", "${1}.${2}")
            self.guesses.check_codes(name, labels, absent)
        elif is_text and self.notation.composed and labels.str.contains(r"[^\x00-\u02ff]").any():
            labels = labels.str.normalize("NFC")
        return levels.relabelled(labels.set(labels.is_in(absent), None) if absent else labels)

    def _times(self, name: str, column: Any, on_clock: bool, failures: list[Failure]) -> pl.Series:
        zone = self.notation.zone
        if (instants := instants_of(column)) is not None:
            return zones.of_typed(instants, zone_of(column), zone, on_clock)
        cells = numbers.present(to_series(column).cast(pl.String), (*self.reading.na_values, *times.ENDLESS))
        order = self.date_orders.get(name)
        if order is None and name in self.guesses.columns and times.order_votes(cells) and not self.reading.date_format:
            self.guesses.doubt(name)
        written = times.parse_times(cells, order, self.reading.date_format)
        self.guesses.check_offsets(name, written.offsets)
        if len(rows := (cells.is_not_null() & written.wall.is_null()).arg_true()):
            failures.append(Failure(name, True, cells, rows, order))
        return zones.of_text(written, zone, on_clock)


def _column(raw: Raw, source: int | str) -> Any:
    return raw.columns[source] if isinstance(source, int) else pl.repeat(source, raw.rows, eager=True)


def _long_integers(column: Any, values: Array) -> pl.Series | None:
    """The column with all its digits, if it holds only integers and floats cannot tell some of them apart."""
    if values.itemsize < 8 or not (np.fmax.reduce(values) >= LONG or np.fmin.reduce(values) <= -LONG):
        return None
    series = to_series(column)
    if series.dtype == pl.String:
        integers = numbers.parse_integers(series.str.strip_chars())
    elif series.dtype.is_integer() or (isinstance(series.dtype, pl.Decimal) and series.dtype.scale == 0):
        integers = series.cast(pl.Int128)
    else:
        return None
    missing = pl.Series(np.isnan(values))
    if (integers.is_null() & ~missing).any():
        return None
    return pl.select(pl.when(~missing).then(integers)).to_series()


def _as_floats(series: pl.Series) -> Array:
    """Times count in seconds: since 1970, since midnight, or as a duration."""
    if series.dtype.is_temporal():
        unit = pl.Duration("us") if series.dtype in (pl.Duration, pl.Time) else pl.Datetime("us")
        seconds: Array = series.cast(unit).to_physical().to_numpy() / 1e6
        return seconds
    series = series.cast(pl.Float32 if series.dtype in (pl.Float32, pl.Boolean) else pl.Float64)
    return (series.fill_null(np.nan) if series.null_count() else series).to_numpy()  # faster than leaving it to NumPy
