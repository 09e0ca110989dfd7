"""Turns a file's columns into the numbers, labels and times that a design needs."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from lrpipe.model.batch import BadRow, Batch, Levels, Need
from lrpipe.numerics.arrays import Array
from lrpipe.runtime.errors import AmbiguousInput, InputError, quoted
from lrpipe.runtime.settings import Reading
from lrpipe.sources import numbers, times
from lrpipe.sources.columnar import to_series
from lrpipe.sources.table import Raw


@dataclass(frozen=True)
class Converter:
    """How one file's cells are read."""

    sources: Mapping[Need, int | str]  # the position of a column, or the value of a Hive key
    reading: Reading
    decimal: str | None = "."
    date_order: str | None = None
    kept: Mapping[str, int | str] = field(default_factory=dict)

    @functools.cached_property
    def columns(self) -> dict[int, bool]:
        """For each position to read, whether it is used only as a number."""
        textual = {source for (_, kind), source in self.sources.items() if kind != "number"}
        textual.update(self.kept.values())
        return {
            source: source not in textual for source in {*self.sources.values(), *textual} if isinstance(source, int)
        }

    def convert(self, raw: Raw) -> Batch:
        batch = Batch(raw.rows, raw.place, bad=dict(raw.bad))
        batch.kept = {name: to_series(_column(raw, source)) for name, source in self.kept.items()}
        for (name, kind), source in self.sources.items():
            column = _column(raw, source)
            try:
                if kind == "number":
                    batch.numbers[name] = self._numbers(name, column, raw, batch)
                elif kind == "text":
                    batch.texts[name] = self._levels(name, column, raw)
                else:
                    batch.times[name] = self._times(name, _flat(name, column, raw), raw, batch)
            except numbers.Ambiguous as error:
                value = quoted(to_series(column)[error.row])
                raise AmbiguousInput(f"{raw.place(error.row)}, column {quoted(name)}: {value} {error}") from None
        if batch.bad and self.reading.bad_rows == "error":
            raise InputError(f"{batch.bad[min(batch.bad)].message}. Fix it, or pass --bad-rows skip.")
        batch.bad = dict(sorted(batch.bad.items()))
        return batch

    def _present(self, cells: pl.Series) -> pl.Series:
        cells = numbers.present(cells)
        return cells.replace(list(self.reading.na_values), [None] * len(self.reading.na_values))

    def _numbers(self, name: str, column: Any, raw: Raw, batch: Batch) -> Array:
        if isinstance(column, pa.Array) and column.type in _ZERO_COPY and not column.null_count:
            values: Array = np.from_dlpack(column)
        else:
            series = _flat(name, column, raw)
            if series.dtype == pl.String:
                cells = self._present(series)
                series = numbers.parse_numbers(cells, self.decimal)
                self._reject(name, cells, series, "a number", raw, batch)
            values = _as_floats(series)
        if self.reading.na_values:
            sentinels = pl.Series(self.reading.na_values).cast(pl.Float64, strict=False).drop_nulls().to_numpy()
            exact = sentinels.astype(np.result_type(values.dtype, np.float32))
            values = np.where(np.isin(values, exact), np.float32("nan"), values)
        return values

    def _levels(self, name: str, column: Any, raw: Raw) -> Levels:
        if isinstance(column, pa.DictionaryArray):
            distinct, codes = to_series(column.dictionary), pl.Series(column.indices).cast(pl.Int32)
            if codes.null_count():
                distinct, codes = distinct.clone().extend_constant(None, 1), codes.fill_null(len(distinct))
            levels = Levels.tidy(codes.to_numpy(), distinct)
        else:
            levels = Levels.of(_flat(name, column, raw))
        if not self.reading.na_values:
            return levels
        sentinels = Levels.of(pl.Series(self.reading.na_values)).labels
        return Levels.tidy(levels.codes, levels.labels.set(levels.labels.is_in(sentinels.to_list()), None))

    def _times(self, name: str, series: pl.Series, raw: Raw, batch: Batch) -> pl.Series:
        if series.dtype == pl.Date:
            return series.cast(pl.Datetime("us"))
        if series.dtype == pl.Datetime:
            return series
        cells = self._present(series.cast(pl.String))
        parsed = times.parse_times(cells, self.date_order)
        self._reject(name, cells, parsed, "a date or time", raw, batch)
        return parsed

    def _reject(self, name: str, cells: pl.Series, parsed: pl.Series, what: str, raw: Raw, batch: Batch) -> None:
        rows = (cells.is_not_null() & parsed.is_null()).arg_true()
        for row in rows if self.reading.bad_rows == "skip" else rows[:1]:
            reason = f"column {quoted(name)}: {quoted(cells[row])} is not {what}"
            batch.bad.setdefault(row, BadRow(raw.place(row), reason, raw.text(row)))


_ZERO_COPY = {pa.float32(), pa.float64(), pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.uint8()}


def _column(raw: Raw, source: int | str) -> Any:
    return raw.columns[source] if isinstance(source, int) else pl.repeat(source, raw.rows, eager=True)


def _flat(name: str, column: Any, raw: Raw) -> pl.Series:
    if isinstance(column, pa.Array) and pa.types.is_nested(column.type):
        raise InputError(f"{raw.place(0)}, column {quoted(name)}: it holds lists or records. Leave it out.")
    return to_series(column)


def _as_floats(series: pl.Series) -> Array:
    """Times count in seconds: since 1970, since midnight, or as a duration."""
    if series.dtype in (pl.Date, pl.Datetime):
        series = series.dt.epoch("us") / 1e6
    elif series.dtype == pl.Duration:
        series = series.dt.total_microseconds() / 1e6
    elif series.dtype == pl.Time:
        series = series.cast(pl.Int64) / 1e9
    series = series.cast(pl.Float32 if series.dtype in (pl.Float32, pl.Boolean) else pl.Float64)
    return (series.fill_null(np.nan) if series.null_count() else series).to_numpy()  # faster than leaving it to NumPy
