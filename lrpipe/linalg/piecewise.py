"""Piecewise polynomials, and B-splines in that form."""

from dataclasses import dataclass

import numpy as np

from lrpipe.arrays import Array


@dataclass(frozen=True, eq=False)
class Piecewise:
    """Piece i ends before break i. Its powers are those of x less the break before it, or less the first."""

    breaks: Array  # (breaks,)
    coefficients: Array  # (breaks + 1, powers, ...): further axes hold several functions

    def __call__(self, x: Array) -> Array:
        pieces = np.searchsorted(self.breaks, x, "right")
        steps = x - self.breaks[np.maximum(pieces - 1, 0)]
        steps = steps.reshape(-1, *[1] * (self.coefficients.ndim - 2))
        values: Array = 0 * steps
        for power in reversed(range(self.coefficients.shape[1])):
            values = values * steps + self.coefficients[pieces, power]
        return values

    def combined(self, weights: Array) -> "Piecewise":
        """The sum of its functions with these weights, or one such sum for each column of a matrix."""
        return Piecewise(self.breaks, self.coefficients @ weights)


def clamped(knots: Array, degree: int) -> Array:
    """With the outer two repeated, as B-splines need."""
    return np.pad(knots, degree, "edge")


def b_splines(knots: Array, degree: int) -> Piecewise:
    """All len(knots) + degree - 1 of them, by de Boor's recursion. Past the outer knots they go on as lines."""
    t = clamped(knots, degree)
    breaks = np.unique(knots)
    starts = breaks[:-1, None, None]
    inner = np.zeros((len(starts), degree + 1, len(t) - 1))
    inner[:, :1] = (t[:-1] <= starts) & (starts < t[1:])
    for order in range(1, degree + 1):
        spans = t[order:] - t[:-order]
        times_x = np.roll(inner, 1, axis=1) + inner * (starts - t[:-order])
        rising = times_x / np.where(spans > 0, spans, np.inf)
        inner = rising[..., :-1] + (inner - rising)[..., 1:]

    powers = np.arange(degree + 1)
    last = breaks[-1] - breaks[-2]
    tails = np.zeros((2, *inner.shape[1:]))
    tails[0, :2] = inner[0, :2]
    tails[1, 0] = last**powers @ inner[-1]
    tails[1, 1:2] = (powers * last ** (powers - 1.0)) @ inner[-1]
    return Piecewise(breaks, np.concatenate([tails[:1], inner, tails[1:]]))
