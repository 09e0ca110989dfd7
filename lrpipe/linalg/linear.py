"""A linear function of encoded rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
import polars as pl

from lrpipe.arrays import Array
from lrpipe.kernels import tiles
from lrpipe.kernels.panels import Expansion
from lrpipe.linalg.absorbed import Effect, added_squares
from lrpipe.linalg.basis import Basis
from lrpipe.linalg.block import Block
from lrpipe.linalg.labels import Labels
from lrpipe.linalg.moments import Moments


def row_arguments(basis: Basis, block: Block) -> tuple[Array, Array, Expansion]:
    """The leading arguments of the gradient kernels, checked."""
    codes = basis.admit(block).codes
    return block.values, codes, basis.expansion(block.layout)


@dataclass(frozen=True, eq=False)
class Linear:
    """`theta` has -1 for the target, so that row · theta is prediction less target."""

    basis: Basis
    theta: Array  # (basis.size,)
    unseen: Array  # (factors,): the effect of a level that the basis lacks
    fallback: Callable[[int, pl.Series], Array] | None = None  # better such effects, from a factor and its labels
    effects: tuple[Effect, ...] = ()  # the absorbed ones

    @classmethod
    def fitted(cls, moments: Moments, theta: Array) -> "Linear":
        """Coefficients fitted to `moments`. Unseen levels get their factor's row-weighted mean effect."""
        basis = moments.basis
        counts = np.concatenate([np.zeros(basis.dense), moments.tally[:, 0]])
        levels = [basis.levels(f) for f in range(basis.layout.factors)]
        unseen = np.array([theta[each] @ counts[each] / moments.rows for each in levels])
        empty = basis.dense + np.flatnonzero(moments.tally[:, 0] == 0)
        theta = theta.copy()
        theta[empty] = np.repeat(unseen, basis.labels.sizes)[empty - basis.dense]
        return cls(basis, theta, unseen)

    def _knowing(self, labels: Labels) -> "Linear":
        """The same function, with the fallback's effects for those of these labels that the basis lacks."""
        basis = self.basis
        if self.fallback is None or labels is basis.labels:
            return self
        new = [each.filter(found < 0) for each, found in zip(labels.lists, labels.maps_to(basis.labels))]
        if not any(map(len, new)):
            return self
        theta = [self.theta[: basis.dense]]
        for f, each in enumerate(new):
            theta += [self.theta[basis.levels(f)], self.fallback(f, each)]
        known = Labels([pl.concat(pair) for pair in zip(basis.labels.lists, new)])
        return Linear(replace(basis, labels=known), np.concatenate(theta), self.unseen, effects=self.effects)

    def predict(self, block: Block) -> Array:
        out = np.empty(len(block))
        linear = self._knowing(block.labels)
        codes = linear.basis.admit(block, predicting=True).codes
        tiles.predict(block.columns, codes, linear.basis.expansion(block.layout), linear.theta, linear.unseen, out)
        if self.basis.splines:
            self.basis.splines.add_effects(block, self.theta[self.basis.bends], out)
        for effect, column in zip(self.effects, block.layout.effects):
            out += effect.at(effect.places(block, column))
        if block.layout.offset >= 0:
            out += block.offset
        return out

    def new_effects(self, block: Block) -> Array:
        """(rows, absorbed effects): true where a row's level has no value."""
        places = [effect.places(block, column) for effect, column in zip(self.effects, block.layout.effects)]
        return np.array(places, np.int32).reshape(len(places), len(block)).T < 0

    def residuals(self, block: Block) -> Array:
        """Prediction less target."""
        return np.asarray(self.predict(block) - block.target)

    def intercept(self, distances: Array, correction: Array | None = None) -> float:
        """The prediction where the numbers lie so far below their shifts, summed exactly.

        `correction` holds digits that theta has no room for.
        """
        shifts = [1.0, *-distances]
        vectors = [self.theta] if correction is None else [self.theta, correction]
        if not all(map(math.isfinite, self.theta[: len(shifts)])):
            return math.nan
        return float(sum(Fraction(a) * Fraction(b) for vector in vectors for a, b in zip(shifts, vector)))

    def on(self, basis: Basis) -> Array:
        """The same function as a vector over another basis. It loses its bends if that has other splines."""
        if (knowing := self._knowing(basis.labels)) is not self:
            return knowing.on(basis)
        theta = np.concatenate([np.zeros(basis.dense), np.repeat(self.unseen, basis.labels.sizes)])
        found = basis.columns_in(self.basis)
        theta[found >= 0] = self.theta[found[found >= 0]]
        moved = self.theta[basis.numbers] * (basis.shift - self.basis.shift)
        theta[0] += moved.sum()
        theta[basis.indicators[basis.imputed]] -= moved[basis.imputed]
        return theta

    def squared_error(self, moments: Moments) -> float:
        """Σ weight × residual² over the rows of complete moments."""
        theta = self.on(moments.basis)
        if self.effects:
            assert moments.absorbed is not None
            return max(0.0, float(theta @ moments.gram @ theta) + added_squares(self.effects, moments.absorbed, theta))
        if moments.root is not None:
            return float(np.sum((moments.root @ theta) ** 2))
        return max(0.0, float(theta @ moments.gram @ theta))
