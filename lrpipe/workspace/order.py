"""The order of drops in time, and so which of them the window holds. Nothing here does I/O."""

import bisect
import itertools
import math
import re
from collections.abc import Container, Iterable, Sequence
from typing import Any

from lrpipe.errors import InputError, listed
from lrpipe.options.groups import Settings, discount_at
from lrpipe.readers.files import name_order
from lrpipe.workspace.manifest import Drop, Manifest
from lrpipe.workspace.names import DATE_ORDERS, Date, as_given, batch_of, dates_in


def discounts_of(manifest: Manifest, settings: Settings) -> dict[str, float]:
    """For each drop in the window, by content and in order of arrival, what its weights are multiplied by.

    A half-life that is still to be chosen counts as none.
    """
    filled = [drop for drop in manifest.learned if drop.rows or drop.state == "pruned"]
    window = settings.retraining.window
    half_life = None if settings.retraining.half_life == "auto" else settings.retraining.half_life
    if not half_life and len(filled) <= (window or len(filled)):
        return {drop.content: 1.0 for drop in filled}
    readings = []
    for ordered in _possible_orders(filled, manifest.drops, settings):
        ages = {drop.content: age for age, drop in enumerate(ordered[::-1][:window])}
        inside = [drop.content for drop in filled if drop.content in ages]
        readings.append({content: discount_at(ages[content], half_life) for content in inside})
    if any(reading != readings[0] for reading in readings):
        raise InputError(
            f"The dates in names like {listed(drop.name for drop in filled[-2:])} can be read in two ways, so it is "
            "unclear which drops are newest. Give `lrpipe run` --date-order dmy, mdy or ymd, or a column as --time."
        )
    return readings[0]


def in_order(manifest: Manifest, settings: Settings, contents: Container[str]) -> list[Drop]:
    """Those of the learned drops, oldest first. None, if their names leave the order open."""
    filled = [drop for drop in manifest.learned if drop.rows or drop.state == "pruned"]
    first, *others = _possible_orders(filled, manifest.drops, settings) if len(filled) > 1 else [filled]
    is_open = any(other != first for other in others)
    return [] if is_open else [drop for drop in first if drop.content in contents and drop.rows]


def _possible_orders(drops: list[Drop], known: Sequence[Drop], settings: Settings) -> list[list[Drop]]:
    """Oldest first: one order for each reading of the dates that the `known` names and their arrival leave open."""
    drops = sorted(drops, key=_by_name)
    if settings.columns.time:
        return [_sorted(drops, [drop.period and drop.period.middle for drop in drops])]
    names = [drop.name for drop in known]
    orders = [settings.reading.date_order] if settings.reading.date_order else DATE_ORDERS
    readings = [dict(zip(names, dates_in(names, order))) for order in orders]
    best = max(map(_plausibility, readings))
    possible = [_by_date(drops, reading) for reading in readings if _plausibility(reading) == best]
    as_arrived = [each for each in possible if all(a.since <= b.since for a, b in itertools.pairwise(each))]
    return as_arrived or possible


def _by_name(drop: Drop) -> tuple[Any, ...]:
    """Random identifiers have no order, so files of one folder that have them go by their arrival."""
    if batch_of(drop.name):
        return name_order(drop.name[: drop.name.rfind("/") + 1]), drop.since, name_order(drop.name)
    name = as_given(drop.name)
    return (
        name_order(re.sub(r"(\.[a-zA-Z]\w*)+$", "", name)),
        drop.since * (name != drop.name) or math.inf,
        name_order(name),
    )


def _plausibility(reading: dict[str, Date | None]) -> tuple[int, int]:
    """The right reading finds the most, and does not take days for years."""
    return sum(part > 0 for date in reading.values() for part in date or ()), -_years_spanned(reading.values())


def _years_spanned(dates: Iterable[Date | None]) -> int:
    years = [date[0] for date in dates if date and date[0]]
    return max(years, default=0) - min(years, default=0)


def _by_date(drops: list[Drop], reading: dict[str, Date | None]) -> list[Drop]:
    """A few numbers in a series look like dates by chance, so then the names keep their natural order."""
    dates = [reading[drop.name] for drop in drops]
    with_month = [date for date in dates if date and date[1]]
    is_patchy = None in dates and (2 * len(with_month) < len(dates) or _is_numbered(drops))
    if is_patchy or _years_spanned(dates) > max(20, 2 * len(dates)):
        return drops
    if with_month and not any(year for year, _, _ in with_month):
        first = _first_month({month for _, month, _ in with_month})
        dates = [date and (int(date[1] < first), *date[1:]) for date in dates]
    return _sorted(drops, dates)


def _is_numbered(drops: list[Drop]) -> bool:
    """Whether the names differ only in their digits."""
    return len({"".join(letter for letter in drop.name if not letter.isdigit()) for drop in drops}) == 1


def _first_month(months: set[int]) -> int:
    """Of months without a year, the one after the longest gap: so January follows November and December."""
    ordered = sorted(months)
    gaps = [(month - before) % 12 for before, month in zip([ordered[-1], *ordered], ordered)]
    return ordered[gaps.index(max(gaps))]


def _sorted(drops: list[Drop], times: Sequence[Any]) -> list[Drop]:
    """By time. A drop that has none follows those that had arrived before it."""
    timed = sorted((drop.since, time) for drop, time in zip(drops, times) if time is not None)
    latest = list(itertools.accumulate((time for _, time in timed), max))

    def key(pair: tuple[Drop, Any]) -> tuple[Any, ...]:
        drop, time = pair
        if time is not None:
            return 1, time, 0
        before = bisect.bisect_left(timed, (drop.since,))
        return (1, latest[before - 1], drop.since) if before else (0, drop.since)

    return [drop for drop, _ in sorted(zip(drops, times), key=key)]
