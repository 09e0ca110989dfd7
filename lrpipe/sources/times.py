"""Dates and times as people write them. Which of two numbers is the day is never guessed."""

import polars as pl

from lrpipe.sources.numbers import Ambiguous

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*\.?"
_CLOCK = r"(?<clock>\d\d?:\d\d(?::\d\d(?:\.\d+)?)?) ?(?<half>(?i:[ap]m))? ?(?<zone>Z|UTC|[-+]\d\d(?::?\d\d)?)?"
_FIELD = rf"\d{{1,4}}|{_MONTH}"
_DATE = rf"(?<a>{_FIELD})[-/. ](?<b>{_FIELD})(?:st|nd|rd|th)?(?:[-/.]|,? )(?<c>\d{{1,4}})"
_PARTS = rf"^(?:[A-Z][a-z]+day, |[A-Z][a-z]{{2}}, )?{_DATE}(?:(?:T|,? +){_CLOCK})?$"
_NAMES = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]


def looks_like_time(cells: pl.Series) -> pl.Series:
    dated = cells.str.contains(_PARTS) & cells.str.contains(rf"\d{{4}}|^\d\d?[-/.]\d\d?[-/.]\d\d(\s|$)|{_MONTH}")
    return dated & ~cells.str.contains(r"^\d{3}\D|^\d+\D\d{3}|^\d{4}\D\d+\D\d{3}")


def order_evidence(cells: pl.Series) -> str | None:
    """dmy or mdy, if a day over 12 shows it."""
    parts = cells.str.extract_groups(r"^(\d\d?)[-/.](\d\d?)[-/.]\d\d").struct.unnest().cast(pl.Int32)
    day_first, month_first = (int((column > 12).sum()) for column in parts)
    return "dmy" if day_first > month_first else "mdy" if month_first > day_first else None


def parse_times(cells: pl.Series, order: str | None) -> pl.Series:
    """Datetimes from trimmed cells; null where a cell is none. Times with an offset become UTC."""
    for layout in ("%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%dT%H:%M:%S%.f"):
        if cells.str.contains(r"^\d{4}-").all():
            quick = cells.str.to_datetime(layout, time_unit="us", strict=False)
            if quick.null_count() == cells.null_count():
                return quick
    parts = (
        cells.str.replace(r"^(\d{4})(\d\d)(\d\d)(\.0)?$", "${1}-${2}-${3}").str.extract_groups(_PARTS).struct.unnest()
    )
    a, b, c = (parts[name].cast(pl.Int32, strict=False) for name in "abc")
    year_first = (parts["a"].str.len_chars() == 4) & a.is_not_null()
    order = order or order_evidence(cells)
    if order is None and (unclear := ~year_first & (a != b)).any():
        raise Ambiguous(unclear.arg_true()[0], "may have the day or the month first. Pass --date-order dmy or mdy")
    month_first = ~year_first & (a.is_null() | b.is_not_null() if order == "mdy" else a.is_null())
    named = parts["a"].zip_with(month_first, parts["b"])
    numbers = {name: i for i, name in enumerate(_NAMES, 1)}
    month = named.str.head(3).str.to_lowercase().replace_strict(numbers, default=named.cast(pl.Int32, strict=False))
    year, day = a.zip_with(year_first, c), c.zip_with(year_first, b.zip_with(month_first, a))
    year = year + (year < 69).cast(pl.Int32) * 100 + (year < 100).cast(pl.Int32) * 1900
    date = year.cast(pl.String) + "-" + month.cast(pl.String) + "-" + day.cast(pl.String)
    return date.str.to_datetime("%Y-%m-%d", time_unit="us", strict=False) + _since_midnight(parts)


def _since_midnight(parts: pl.DataFrame) -> pl.Series:
    def field(name: str, pattern: str) -> pl.Expr:
        return pl.col(name).str.extract(pattern).cast(pl.Float64).fill_null(0)

    hour, minute, second = field("clock", r"^(\d+)"), field("clock", r":(\d+)"), field("clock", r":\d+:(.*)")
    half = pl.col("half").str.to_lowercase()
    hour = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + 12 * (half == "pm"))
    sign = pl.when(pl.col("zone").str.starts_with("-")).then(-1).otherwise(1)
    offset = sign * (field("zone", r"(\d\d)") * 60 + field("zone", r"\d\d:?(\d\d)"))
    seconds = pl.when((hour < 25) & (minute < 60) & (second < 61)).then((hour * 60 + minute - offset) * 60 + second)
    return parts.select((seconds * 1e6).round().cast(pl.Int64).cast(pl.Duration("us"))).to_series()
