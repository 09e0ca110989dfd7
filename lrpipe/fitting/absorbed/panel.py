"""How the levels of several effects meet in the rows. The effect with the most levels groups them."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lrpipe.arrays import Array
from lrpipe.kernels import cells as kernels
from lrpipe.linalg.absorbed import LevelSums
from lrpipe.linalg.keyed import Keyed, KeyIndex


class Singletons(NamedTuple):
    """The rows that are alone in a level, or come to be once others are gone. Effects fit them exactly."""

    rows: int
    weight: float
    sum: float  # weighted, of the target as the basis has it
    squares: float
    levels: list[Array]  # for each effect, true for the levels that have no other rows


@dataclass(frozen=True, eq=False)
class Panel:
    """As `kernels.cells` takes it."""

    order: list[int]  # of the effects
    levels: list[Keyed]  # in that order
    others: Array
    starts: Array
    weights: Array

    @classmethod
    def of(cls, sums: LevelSums) -> "Panel":
        order = sorted(range(len(sums.levels)), key=lambda e: -len(sums.levels[e].keys))
        levels = [sums.levels[e] for e in order]
        if not sums.cells:
            count = len(levels[0].keys)
            return cls(order, levels, np.empty((count, 0), np.int32), np.arange(count + 1), np.empty(0))
        first, *indexes = (KeyIndex(each.keys) for each in levels)
        starts = np.zeros(len(levels[0].keys) + 1, np.int64)
        for cells in sums.cells:
            kernels.count_cells(first.places(cells.keys[order[0]]), starts[1:])
        starts = np.cumsum(starts)
        others = np.empty((starts[-1], len(indexes)), np.int32)
        is_weighted = any(len(cells.weights) or cells.discount != 1 for cells in sums.cells)
        panel = cls(order, levels, others, starts, np.empty(starts[-1] if is_weighted else 0))
        cursors = starts[:-1].copy()
        for cells in sums.cells:
            places = np.empty(len(cells), np.int64)
            kernels.place_cells(first.places(cells.keys[order[0]]), cursors, places)
            for column, (e, index, offset) in enumerate(zip(order[1:], indexes, panel.offsets)):
                others[places, column] = index.places(cells.keys[e]) + offset
            if is_weighted:
                panel.weights[places] = cells.weights_or_ones()
        return panel

    @property
    def offsets(self) -> list[int]:
        """The first level of each further effect, and then the count of all."""
        return [0, *itertools.accumulate(len(each.keys) for each in self.levels[1:])]

    @property
    def arguments(self) -> tuple[Array, Array, Array]:
        return self.others, self.starts, self.weights

    def by_effect(self, first: Array, further: Array) -> list[Array]:
        """Rows for its groups and for its other levels, cut up and in the design's order."""
        parts = [first, *np.split(further, self.offsets[1:])[:-1]]
        return [parts[self.order.index(e)] for e in range(len(parts))]

    def singletons(self, target: int) -> Singletons:
        """`target` is its column of the basis."""
        is_gone = np.zeros(sum(len(each.keys) for each in self.levels), bool)
        found = np.zeros(4)
        if any((each.sums[:, -1] == 1).any() for each in self.levels):
            tally = np.concatenate([each.sums[:, [-1, 0, target]] for each in self.levels])
            kernels.peel_singletons(self.others, self.starts, tally, found)
            is_gone = tally[:, 0] == 0
        rows, weight, total, squares = found.tolist()
        return Singletons(int(rows), weight, total, squares, self.by_effect(*np.split(is_gone, [len(self.starts) - 1])))
