"""Rows by the period that their time falls in."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Generic

import numpy as np

from lrpipe import limits
from lrpipe.arrays import Array
from lrpipe.data.reducers import Reducer, S
from lrpipe.errors import InputError
from lrpipe.linalg.block import Block

DAY = 86_400
_UNITS = {"day": "D", "week": "D", "month": "M", "year": "Y"}
_FIRST_MONDAY = 4  # in days since 1970 began


@dataclass(frozen=True)
class Calendar:
    """A period is known by a number: its first day, or if the times are plain numbers, one of those."""

    every: str | None

    def periods(self, times: Array) -> Array:
        if self.every is None:
            return times
        days = np.floor(times / DAY).astype(np.int64)
        span = np.arange(days.min(), days.max() + 1)
        if len(span) < len(days):  # a look-up is faster than the calendar
            found: Array = self._first_days(span).take(days - span[0])
            return found
        return self._first_days(days)

    def _first_days(self, days: Array) -> Array:
        if self.every == "week":
            mondays: Array = days - (days - _FIRST_MONDAY) % 7
            return mondays
        return days.astype("M8[D]").astype(f"M8[{_UNITS[str(self.every)]}]").astype("M8[D]").astype(np.int64)

    def name(self, period: float) -> str:
        if self.every is None:
            return f"{period:.15g}"
        return str(np.datetime64(int(period), "D").astype(f"M8[{_UNITS[self.every]}]"))

    def split(self, block: Block) -> Iterator[tuple[float, Block]]:
        if not len(block):
            return
        first, last = self.periods(block.extremes[:2, block.layout.period]).tolist()
        if first == last:
            yield first, block
            return
        periods = self.periods(block.column(block.layout.period))
        if (periods[:-1] > periods[1:]).any():
            is_narrow = self.every and last - first < 1 << 16  # then NumPy sorts by radix
            order = np.argsort((periods - first).astype(np.uint16) if is_narrow else periods, kind="stable")
            periods, block = periods[order], block.take(order)
        starts = np.flatnonzero(np.append(True, periods[:-1] != periods[1:])).tolist()
        self.check_count(len(starts))
        for start, stop in itertools.pairwise([*starts, len(block)]):
            yield periods[start].item(), block.slice(start, stop)

    def check_count(self, count: int) -> None:
        if count > limits.PERIODS:
            remedy = "Choose a longer --every" if self.every else "Give a column of times, or one with fewer values"
            raise InputError(f"--time has over {limits.PERIODS:,} periods, which is the limit. {remedy}.")


@dataclass(frozen=True)
class ByPeriod(Reducer[dict[float, S]], Generic[S]):
    """A state for each period that has rows: from one reducer, or from its own if it has one."""

    calendar: Calendar
    each: Reducer[S] | Mapping[float, Reducer[S]]

    def _own(self, period: float) -> Reducer[S] | None:
        return self.each.get(period) if isinstance(self.each, Mapping) else self.each

    def of(self, block: Block) -> dict[float, S]:
        return {period: own.of(rows) for period, rows in self.calendar.split(block) if (own := self._own(period))}

    def merge(self, states: list[dict[float, S]]) -> dict[float, S]:
        found: dict[float, list[S]] = {}
        for period, state in itertools.chain.from_iterable(each.items() for each in states):
            found.setdefault(period, []).append(state)
        self.calendar.check_count(len(found))
        return {period: own.merge(many) for period, many in found.items() if (own := self._own(period))}


@dataclass(frozen=True)
class Discounted:
    """Keeps the rows of some periods, with their weights multiplied by those periods' discounts."""

    calendar: Calendar
    discounts: Mapping[float, float]  # in order

    def __call__(self, block: Block) -> Block:
        if not len(block):
            return block
        periods = self.calendar.periods(block.column(block.layout.period))
        known = np.array(list(self.discounts))
        kept = np.flatnonzero((known[0] <= periods) & (periods <= known[-1]))
        block = block if len(kept) == len(block) else block.take(kept)
        if set(self.discounts.values()) == {1}:
            return block
        discounts = np.array(list(self.discounts.values()))[np.searchsorted(known, periods[kept])]
        return block.weighted(block.weights_or_ones() * discounts)
