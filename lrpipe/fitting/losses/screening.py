"""One pass that reduces all rows to a few. A row that stays on its side of the kinks adds only to sums.

So the rows near a kink are kept, and so are those of high leverage. The others are sampled, less often the further
off they are, and each sampled one stands for the rest where it changes sides.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lrpipe.arrays import Array
from lrpipe.data.reducers import Reducer, Root, random_for
from lrpipe.fitting.losses.reduced import Kinks
from lrpipe.fitting.problem import Problem
from lrpipe.linalg.block import Block
from lrpipe.linalg.linear import Linear
from lrpipe.linalg.moments import Moments, moments_like, summed

OCTAVES = 64  # of the distance to a kink, with a typical residual in the 48th
REACH = 4.0  # times the expected move of a row's prediction: chances fall off beyond it
LEAST_DECAY = 1 / 16
SLACK = 1e-6  # in a slope: less than this is rounding


def leverages(problem: Problem) -> Array:
    """The metric in which a row's squared norm is about its leverage, for a weight of 1."""
    metric = np.zeros(problem.basis.size)
    squares = problem.moments.squares
    is_used = (squares > 0) & (np.arange(len(metric)) != problem.basis.target)
    metric[is_used] = 1 / squares[is_used]
    return metric


@dataclass(frozen=True, eq=False)
class Chances:
    """Of each row to be kept. Rows are stratified by their side, and by the octave of their distance to a kink."""

    kinks: Kinks
    median: float  # of the absolute residuals, where the rows near that are needed too; else 0
    scale: float  # a typical residual
    reach: float  # for a row of leverage 1
    rates: Array  # (3 × OCTAVES,): the chance for each unit of leverage

    def _strata(self, residuals: Array) -> tuple[Array, Array]:
        kinks = self.kinks
        middle = (kinks.low + kinks.high) / 2 * kinks.width
        distances = np.abs(np.abs(residuals - middle) - (kinks.high - kinks.low) / 2 * kinks.width)
        if self.median:
            np.minimum(distances, np.abs(np.abs(residuals) - self.median), out=distances)
        exponents = (distances / self.scale).view(np.int64) >> 52
        octaves = np.clip(exponents - (1023 - 48), 0, OCTAVES - 1)
        return octaves * 3 + kinks.zones(residuals), distances

    def _unclipped(self, residuals: Array, leverage: Array) -> Array:
        strata, distances = self._strata(residuals)
        decay = np.clip(self.reach * np.sqrt(leverage) / (distances + 1e-300), LEAST_DECAY, 1)
        chances: Array = leverage * self.rates[strata] * decay
        return chances

    def of(self, residuals: Array, leverage: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.clip(self._unclipped(residuals, leverage), 1e-300, 1)

    def calibrated(self, residuals: Array, leverage: Array, share: float, terms: int) -> "Chances":
        """With rates that keep `share` of rows like these, and as many from each stratum."""
        counts = np.bincount(self._strata(residuals)[0], minlength=3 * OCTAVES).astype(np.float64)
        if counts[1::3].sum() <= 2 * terms:  # a fit to these rows passes through as many as it has terms
            counts[1::3] = 0
        rates = len(residuals) / np.maximum(counts, 1e-6)
        with np.errstate(over="ignore"):
            chances = np.sort(replace(self, rates=rates)._unclipped(residuals, leverage))
        wanted = max(share * len(chances), 2 * terms)
        sums = np.cumsum(chances)
        full = np.arange(len(chances))[::-1]
        # Scaled so that the nth just reaches 1, the chances sum to sums[n] / chances[n] + full[n].
        last = max(int(np.count_nonzero(sums / np.maximum(chances, 1e-300) + full >= wanted)) - 1, 0)
        return replace(self, rates=rates * (wanted - full[last]) / max(sums[last], 1e-100))


class Screened(NamedTuple):
    blocks: list[Block]  # the kept rows, with their residuals as their target
    chances: list[Array]
    pull: Array  # (columns of the basis,): Σ weight × slope × row outside the kinks, less what the kept rows stand for
    inside: list[Moments]  # of the rows between the kinks that are not sure to be kept: one, or none
    within_median: float  # their weight, likewise less what the kept rows stand for


@dataclass(frozen=True, eq=False)
class Screen(Reducer[Screened]):
    outline: Moments
    linear: Linear
    metric: Array
    chances: Chances
    is_rooted: bool
    seed: int

    def leverage(self, block: Block) -> Array:
        return self.linear.basis.squared_norms(block, self.metric) * block.weights_or_ones()

    def of(self, block: Block) -> Screened:
        basis = self.linear.basis
        block = basis.admit(block)
        kinks = self.chances.kinks
        residuals = -self.linear.residuals(block)
        weights = block.weights_or_ones()
        chances = self.chances.of(residuals, self.leverage(block))
        kept = np.flatnonzero(random_for(block, self.seed).random(len(block)) < chances)
        others = weights.copy()
        others[kept] *= 1 - 1 / chances[kept]
        is_inside = kinks.zones(residuals) == 1
        inside = []
        if (is_summed := is_inside & (chances < 1)).any():
            rows = block.reweighted(residuals, weights * is_summed)
            root = Root(basis).of(rows) if self.is_rooted else None
            inside.append(replace(moments_like(self.outline, rows, rows.weights), root=root))
        return Screened(
            blocks=[block.take(kept).reweighted(residuals[kept], weights[kept])],
            chances=[chances[kept]],
            pull=basis.sum_of_rows(block, others * kinks.slopes(residuals) * ~is_inside),
            inside=inside,
            within_median=float(others @ (np.abs(residuals) <= self.chances.median)) if self.chances.median else 0.0,
        )

    def merge(self, states: list[Screened]) -> Screened:
        inside = [each for state in states for each in state.inside]
        return Screened(
            [block for state in states for block in state.blocks],
            [chances for state in states for chances in state.chances],
            np.sum([state.pull for state in states], axis=0),
            [summed(inside)] if inside else [],
            sum(state.within_median for state in states),
        )


def has_crossed(kinks: Kinks, before: Array, after: Array) -> Array:
    """Which rows' slopes, at these residuals, are not what the sums take them for."""
    assumed = np.where(kinks.zones(before) == 1, after / kinks.width, kinks.slopes(before))
    crossed: Array = np.abs(kinks.slopes(after) - assumed) > SLACK
    return crossed


@dataclass(frozen=True, eq=False)
class Crossings(Reducer[int]):
    """How many rows `screen` has misjudged, if its step ends at `linear`. With none, that step is exact."""

    screen: Screen
    linear: Linear

    def of(self, block: Block) -> int:
        screen = self.screen
        block = screen.linear.basis.admit(block)
        before = -screen.linear.residuals(block)
        crossed = np.flatnonzero(has_crossed(screen.chances.kinks, before, -self.linear.residuals(block)))
        return int(np.count_nonzero(screen.chances.of(before[crossed], screen.leverage(block.take(crossed))) < 1))

    def merge(self, states: list[int]) -> int:
        return sum(states)
