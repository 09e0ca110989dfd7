"""Time zones: between instants and the model's clock, and which clock the training data is on.

All series here are datetimes without a zone of their own. An instant is one in UTC.
"""

import zoneinfo
from collections.abc import Collection
from datetime import datetime, timedelta

import polars as pl

from lrpipe.design.notation import fixed_offset
from lrpipe.errors import InputError, quoted, suggestion
from lrpipe.readers.cells.times import Written

Sighting = tuple[datetime, timedelta]  # an instant, and the offset that it was written with

# Many zones share their rules. These are the names that people know them by.
_FAMILIAR = (
    *("America/New_York", "America/Chicago", "America/Denver", "America/Los_Angeles", "America/Halifax"),
    *("Europe/London", "Europe/Paris", "Europe/Athens", "Australia/Sydney", "Pacific/Auckland"),
)
_HOUR = timedelta(hours=1)


def is_known(zone: str) -> bool:
    if fixed_offset(zone) is not None:
        return True
    try:
        return bool(pl.Series(dtype=pl.Datetime("us", "UTC")).dt.convert_time_zone(zone).dtype.time_zone)  # type: ignore[attr-defined]
    except pl.exceptions.PolarsError:
        return False


def canonical(zone: str) -> str:
    """One name for each of the ways to write UTC."""
    is_utc = zone.upper() in ("UTC", "ETC/UTC", "Z", "GMT", "ETC/GMT") or fixed_offset(zone) == timedelta(0)
    return "UTC" if is_utc else zone


def given_zone(name: str) -> str:
    if not is_known(canonical(name)):
        hint = suggestion(name, sorted(zoneinfo.available_timezones(), key=lambda zone: zone not in _FAMILIAR), 3)
        raise InputError(f"--timezone {quoted(name)} is neither a zone's name nor an offset like +05:30. {hint}")
    return canonical(name)


def to_clock(instants: pl.Series, zone: str) -> pl.Series:
    if (offset := fixed_offset(zone)) is not None:
        return instants + offset
    return instants.dt.replace_time_zone("UTC").dt.convert_time_zone(zone).dt.replace_time_zone(None)


def to_instants(wall: pl.Series, zone: str) -> pl.Series:
    """A time that the clock showed twice is the later one, and one that it skipped counts on from before the jump."""
    if (offset := fixed_offset(zone)) is not None:
        return wall - offset

    def localised(times: pl.Series) -> pl.Series:
        zoned = times.dt.replace_time_zone(zone, ambiguous="latest", non_existent="null")
        return zoned.dt.convert_time_zone("UTC").dt.replace_time_zone(None)

    instants = localised(wall)
    return (
        instants if instants.null_count() == wall.null_count() else instants.fill_null(localised(wall - _HOUR) + _HOUR)
    )


def of_text(written: Written, zone: str | None, on_clock: bool) -> pl.Series:
    """Instants, or readings of the clock of `zone`. A time without an offset is on that clock already."""
    wall, offsets = written
    if offsets is None or zone == "":
        return wall if on_clock or not zone else to_instants(wall, zone)
    instants = wall - offsets
    if on_clock:
        return to_clock(instants, zone or "UTC").fill_null(wall)
    return instants.fill_null(to_instants(wall, zone or "UTC"))


def of_typed(times: pl.Series, own: str | None, zone: str | None, on_clock: bool) -> pl.Series:
    """The same for a column whose type names the zone `own`, or none."""
    if own is None:
        return of_text(Written(times, None), zone, on_clock)
    if zone is None:  # `Notation` says why this one series has a zone
        return times if fixed_offset(own) is not None else times.dt.replace_time_zone("UTC").dt.convert_time_zone(own)
    return to_clock(times, zone or own) if on_clock or not zone else times


def sightings(written: Written) -> set[Sighting]:
    """The first and the last instant of each day and offset, which is all that tells zones apart."""
    if written.offsets is None:
        return set()
    frame = pl.DataFrame({"instant": written.wall - written.offsets, "offset": written.offsets})
    frame = frame.filter(pl.col("instant").dt.year().is_between(1900, 2200))
    instant = pl.col("instant")
    days = frame.group_by("offset", day=instant.dt.date()).agg(first=instant.min(), last=instant.max())
    return {*days.select("first", "offset").rows(), *days.select("last", "offset").rows()}


def zone_showing(seen: Collection[Sighting]) -> str:
    """A zone on whose clock all these times read as they were written. Without one, it is UTC."""
    offsets = {offset for _, offset in seen}
    if len(offsets) == 1:
        minutes = offsets.pop() // timedelta(minutes=1)
        name = f"{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}"
        return canonical(name) if is_known(name) else "UTC"
    instants = pl.Series([instant for instant, _ in seen])
    walls = pl.Series([instant + offset for instant, offset in seen])
    zones = filter(is_known, (*_FAMILIAR, *sorted(zoneinfo.available_timezones())))
    return next((zone for zone in zones if to_clock(instants, zone).equals(walls)), "UTC")
