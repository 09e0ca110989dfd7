"""The pinball loss in memory, by Mehrotra's predictor-corrector method on the dual: each row has a slope."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lrpipe.arrays import Array
from lrpipe.errors import Unlearnable
from lrpipe.fitting.losses.reduced import Reduced, Squares
from lrpipe.linalg.factorisation import cholesky

MOST_ITERATIONS = 500
GAP = 1e-13  # for each row, as a share of a typical residual
TO_BOUNDARY = 0.9995
DAMPING = 1e-11  # where the optimum is not unique, the equations become singular


class _Iterate(NamedTuple):
    """A point, or a direction. The last four are by row, and positive at a point."""

    step: Array
    above: Array  # the residual is this less `below`
    below: Array
    to_high: Array  # from the row's slope to its bounds. They sum to 1
    to_low: Array

    @property
    def gap(self) -> float:
        return float(self.above @ self.to_high + self.below @ self.to_low) / (2 * len(self.above))

    def plus(self, direction: "_Iterate", primal: float, dual: float) -> "_Iterate":
        lengths = (primal, primal, primal, dual, dual)
        return _Iterate(*(value + length * change for value, change, length in zip(self, direction, lengths)))

    def lengths(self, direction: "_Iterate", are_coupled: bool) -> tuple[float, float]:
        """How far the primal and the dual variables can go and stay positive."""
        falls = [max(-float((change / value).min()), TO_BOUNDARY) for value, change in zip(self[1:], direction[1:])]
        primal, dual = (TO_BOUNDARY / max(falls if are_coupled else pair) for pair in (falls[:2], falls[2:]))
        return primal, dual


def _centred(residuals: Array, coordinates: int, gap: float) -> _Iterate:
    """Every row at the same gap, however large its residual."""
    nearer = 2 * gap / (np.abs(residuals) + np.hypot(residuals, 2 * gap) + 2 * gap)
    to_high = np.where(residuals > 0, nearer, 1 - nearer)
    to_low = np.where(residuals > 0, 1 - nearer, nearer)
    return _Iterate(np.zeros(coordinates), gap / to_high, gap / to_low, to_high, to_low)


class Ties(NamedTuple):
    """Very stiff squares, along their own axes. Along the others they are exactly 0, and so drown nothing out."""

    axes: Array  # (coordinates, axes): a move along each
    inverse: Array
    stiffness: Array  # (axes,)
    right: Array  # (axes,)

    @classmethod
    def of(cls, squares: Squares, norms: Array, width: float) -> "Ties":
        """`norms` are those of the coordinates' columns over all rows."""
        shares, rotation = np.linalg.eigh(squares.gram / np.multiply.outer(norms, norms))
        axes = rotation / norms[:, None]
        factors = (shares > 1e-12) / width
        return cls(axes, rotation.T * norms, shares * factors, squares.right @ axes * factors)


def _newton(gram: Array, step: Array, ties: Ties | None) -> Callable[[Array], Array]:
    """The function from a downhill direction to the change in `step`."""
    if ties:
        gram = ties.axes.T @ gram @ ties.axes + np.diag(ties.stiffness)
    solve = cholesky(gram + DAMPING * np.diag(gram.diagonal())).solve
    if not ties:
        return solve
    pull = ties.right - ties.stiffness * (ties.inverse @ step)
    return lambda downhill: ties.axes @ solve(downhill @ ties.axes + pull)


def minimise_pinball(
    reduced: Reduced, share: float, ridge: Squares | None, ties: Ties | None, scale: float, distance: float
) -> Array:
    """The step. `scale` is a typical residual, and `distance` a guess at the step's size."""
    matrix = reduced.matrix
    weights = reduced.weights
    point = _centred(reduced.residuals, len(reduced.pull), distance)
    for _ in range(MOST_ITERATIONS):
        gap = point.gap
        if gap <= GAP * scale:
            return point.step
        high_ratio = point.above / point.to_high
        low_ratio = point.below / point.to_low
        give = 1 / (high_ratio + low_ratio)
        gram = matrix.gram(weights * give)
        downhill = matrix.transposed_times(weights * (share - point.to_high)) + reduced.pull
        if ridge:
            gram += ridge.gram
            downhill += ridge.downhill(point.step)
        solve = _newton(gram, point.step, ties)
        residuals = reduced.residuals - matrix.times(point.step)

        # First towards a gap of 0; then, with what that step would miss, towards a gap that it shows to be in reach.
        aims: tuple[Array | float, Array | float] = (0.0, 0.0)
        for is_corrected in (False, True):
            pushes = give * (residuals - aims[0] + aims[1])
            step = solve(downhill + matrix.transposed_times(weights * pushes))
            rises = pushes - give * matrix.times(step)
            above = aims[0] - point.above + high_ratio * rises
            below = aims[1] - point.below - low_ratio * rises
            direction = _Iterate(step, above, below, -rises, rises)
            reached = point.plus(direction, *point.lengths(direction, bool(ridge or ties)))
            if not is_corrected:
                aim = gap * min(1.0, reached.gap / gap) ** 3
                aims = (aim + above * rises) / point.to_high, (aim - below * rises) / point.to_low
        point = reached
    raise Unlearnable("The quantile fit does not converge. Look for wild values, or use fewer terms.")
