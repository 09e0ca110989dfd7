"""Dates and times as people write them. Which of two numbers is the day is never guessed."""

from collections import Counter
from typing import NamedTuple

import polars as pl

from lrpipe.errors import InputError, quoted
from lrpipe.readers.cells.numbers import EITHER, Ambiguous

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*\.?"
_CLOCK = r"(?<clock>[0-9]{1,2}:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]+)?)?) ?(?<half>(?i:[ap]m))?"
_ZONE = r"(?:Z|UTC|[-+][0-9]{2}(?::?[0-9]{2})?)"
_FIELD = rf"[0-9]{{1,4}}|{_MONTH}"
_DATE = rf"(?<a>{_FIELD})[-/. ](?<b>{_FIELD})(?:st|nd|rd|th)?(?:[-/.]|,? )(?<c>[0-9]{{1,4}})"
_PARTS = rf"^(?:[A-Z][a-z]+day, |[A-Z][a-z]{{2}}, )?{_DATE}(?:(?:T|,? +){_CLOCK})?(?: ?{_ZONE})?$"
_WITH_ZONE = rf"^(?<time>.*(?:[0-9]:[0-9]{{2}}(?:\.[0-9]+)?|T[0-9]{{6}}|(?i:[ap]m))) ?(?<zone>{_ZONE})$"
_NUMERIC_DATE = r"^(?<a>[0-9]{1,2})(?<gap>[-/. ])(?<b>[0-9]{1,2})[-/. ](?<c>[0-9]{2,4})"
_COMPACT = r"^([0-9]{4})([0-9]{2})([0-9]{2})T([0-9]{2})([0-9]{2})([0-9]{2})"
_ISO_LAYOUTS = ("%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%dT%H:%M:%S%.f", "%Y-%m-%d")
_NAMES = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
ENDLESS = ("infinity", "-infinity")  # how databases write a time that never comes


class Written(NamedTuple):
    """Times as text gives them."""

    wall: pl.Series  # what the clock showed; null where a cell is no time
    offsets: pl.Series | None  # durations ahead of UTC, null where a cell has none; None if no cell has one


def looks_like_time(cells: pl.Series, layout: str | None = None) -> pl.Series:
    dated = cells.str.contains(_PARTS) & cells.str.contains(rf"\d{{4}}|^\d\d?[-/.]\d\d?[-/.]\d\d(\s|$)|{_MONTH}")
    dated &= ~cells.str.contains(r"^\d{3}\D|^\d+\D\d{3}|^\d{4}\D\d+\D\d{3}")
    dated |= cells.str.contains(rf"{_COMPACT}(\.[0-9]+)?{_ZONE}?$")
    return dated | _by_layout(_split_zone(cells)[0], layout).is_not_null() if layout else dated


def has_offsets(cells: pl.Series) -> bool:
    return bool(cells.str.contains(_WITH_ZONE).any())


def _numeric_dates(cells: pl.Series) -> pl.DataFrame:
    """For dates such as 01/02/24: `a`, `b`, `c`, and whether a two-digit year could be at either end."""
    parts = cells.str.extract_groups(_NUMERIC_DATE).struct.unnest()
    a, b, c = (pl.col(name).cast(pl.Int32) for name in "abc")
    could_start_with_year = (pl.col("a").str.len_bytes() == 2) & (pl.col("c").str.len_bytes() == 2)
    return parts.select(a, b, c, "gap", year_unclear=could_start_with_year & (b <= 12) & c.is_between(1, 31))


def order_votes(cells: pl.Series) -> Counter[str]:
    """How many cells can be read only as dmy, only as mdy, or in more than one way.

    A day over 12 settles nothing if it could be a year too: between dashes, or where the last
    number varies more than the first.
    """
    dates = _numeric_dates(cells).drop_nulls()
    a, b, c, gap, year_unclear = dates
    year_unclear &= (gap == "-") | (c.n_unique() > a.n_unique())
    day_first = (a > 12) & ~year_unclear
    month_first = b > 12
    counts = {"dmy": day_first, "mdy": month_first, EITHER: ~day_first & ~month_first}
    return +Counter({order: int(found.sum()) for order, found in counts.items()})


def parse_times(cells: pl.Series, order: str | None, layout: str | None = None) -> Written:
    """From trimmed cells. Where `layout` is given, the only other form that is read is the year-first one."""
    if layout is None and (quick := _by_iso(cells)) is not None:
        return Written(quick, None)
    cells, offsets = _split_zone(cells)
    if layout is None:
        quick = _by_iso(cells)
        return Written(_by_parts(cells, order) if quick is None else quick, offsets)
    wall = _by_layout(cells, layout)
    if wall.null_count() > cells.null_count() and not layout.startswith("%Y-"):
        iso = cells.set(~cells.str.contains(r"^[0-9]{4}-").fill_null(False), None)
        wall = wall.fill_null(_by_parts(iso, None))
    return Written(wall, offsets)


def _by_iso(cells: pl.Series) -> pl.Series | None:
    """The usual case, if all cells are in one ISO layout."""
    first = cells.drop_nulls().head(1)
    for layout in _ISO_LAYOUTS:
        if first.str.to_datetime(layout, strict=False).count() and cells.str.contains(r"^[0-9]{4}-").all():
            parsed = cells.str.to_datetime(layout, time_unit="us", strict=False)
            return parsed if parsed.null_count() == cells.null_count() else None
    return None


def _by_layout(cells: pl.Series, layout: str) -> pl.Series:
    chrono = layout.replace("%z", "").strip().removesuffix("Z").replace(".%f", "%.f")
    if not any(code in chrono for code in ("%d", "%e", "%j", "%D", "%F")):  # as strptime, take the first of the month
        cells = cells + "|1"
        chrono = chrono + "|%d"
    try:
        parsed = cells.str.to_datetime(chrono, time_unit="us", strict=False)
    except pl.exceptions.PolarsError:
        raise InputError(f"--date-format {quoted(layout)} is incomplete. Give %H with %M, and %I with %p.") from None
    return parsed.set((parsed.dt.year() < 1000).fill_null(False), None)  # %Y has taken a two-digit year


def _split_zone(cells: pl.Series) -> tuple[pl.Series, pl.Series | None]:
    time, zone = cells.str.extract_groups(_WITH_ZONE).struct.unnest()
    if not zone.count():
        return cells, None
    minutes = {text: _minutes_ahead(text) for text in zone.drop_nulls().unique()}
    offsets = zone.replace_strict(minutes, return_dtype=pl.Int64) * 60_000_000
    return time.fill_null(cells), offsets.cast(pl.Duration("us"))


def _minutes_ahead(zone: str) -> int:
    if zone in ("Z", "UTC"):
        return 0
    size = 60 * int(zone[1:3]) + int(zone[3:].lstrip(":") or 0)
    return -size if zone[0] == "-" else size


def _in_full(cells: pl.Series) -> pl.Series:
    """Compact forms, and months without a day, as ordinary dates."""
    cells = cells.str.replace(_COMPACT, "${1}-${2}-${3} ${4}:${5}:${6}")
    cells = cells.str.replace(r"^([0-9]{4})([0-9]{2})([0-9]{2})(\.0)?$", "${1}-${2}-${3}")
    cells = cells.str.replace(r"^([0-9]{4})[-/]([0-9]{2})$", "${1}-${2}-01")
    return cells.str.replace(rf"^([0-9]{{1,2}}|{_MONTH})[-/ ]([0-9]{{4}})$", "${2}-${1}-01")


def _by_parts(cells: pl.Series, order: str | None) -> pl.Series:
    parts = _in_full(cells).str.extract_groups(_PARTS).struct.unnest()
    a, b, c = (parts[name].cast(pl.Int32, strict=False) for name in "abc")
    numeric = a.is_not_null() & b.is_not_null()
    year_first = (parts["a"].str.len_chars() == 4) & a.is_not_null()
    if order == "ymd":
        year_first |= a.is_not_null() & (parts["c"].str.len_chars() <= 2)
    elif order is None:
        _refuse_unclear(cells)
    month_first = ~year_first & (a.is_null() | (numeric & (b > 12 if order in (None, "ymd") else order == "mdy")))
    named = parts["a"].zip_with(month_first, parts["b"])
    numbers = {name: i for i, name in enumerate(_NAMES, 1)}
    month = named.str.head(3).str.to_lowercase().replace_strict(numbers, default=named.cast(pl.Int32, strict=False))
    if order == "ymd":  # 01/02/2024 has its year last, and so an order that was not given
        month = month.set((numeric & ~year_first).fill_null(False), None)
    year = a.zip_with(year_first, c)
    year = year + (year < 69).cast(pl.Int32) * 100 + (year < 100).cast(pl.Int32) * 1900
    day = c.zip_with(year_first, b.zip_with(month_first, a))
    date = year.cast(pl.String) + "-" + month.cast(pl.String) + "-" + day.cast(pl.String)
    return date.str.to_datetime("%Y-%m-%d", time_unit="us", strict=False) + _since_midnight(parts)


def _refuse_unclear(cells: pl.Series) -> None:
    a, b, _, _, year_unclear = _numeric_dates(cells)
    unclear = year_unclear | ((a <= 12) & (b <= 12) & (a != b))
    if unclear.any():
        row = unclear.arg_true()[0]
        if year_unclear[row]:
            raise Ambiguous(row, "may have the day, month or year first. Pass --date-order dmy, mdy or ymd")
        raise Ambiguous(row, "may have the day or the month first. Pass --date-order dmy or mdy")


def _since_midnight(parts: pl.DataFrame) -> pl.Series:
    def field(pattern: str) -> pl.Expr:
        return pl.col("clock").str.extract(pattern).cast(pl.Float64).fill_null(0)

    hour = field(r"^(\d+)")
    minute = field(r":(\d+)")
    second = field(r":\d+:(.*)")
    half = pl.col("half").str.to_lowercase()
    hour = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + 12 * (half == "pm"))
    seconds = pl.when((hour < 25) & (minute < 60) & (second < 61)).then((hour * 60 + minute) * 60 + second)
    return parts.select((seconds * 1e6).round().cast(pl.Int64).cast(pl.Duration("us"))).to_series()
