"""Huber's estimate, with the scale from the median absolute residual, as statsmodels' RLM has it."""

import numpy as np

from lrpipe.arrays import Array
from lrpipe.design.family import HUBER_THRESHOLD
from lrpipe.errors import Unlearnable
from lrpipe.fitting.losses.reduced import Kinks, Reduced, Squares
from lrpipe.fitting.losses.search import MOST_PASSES, Search, weighted_quantile
from lrpipe.linalg.factorisation import cholesky
from lrpipe.linalg.linear import Linear

NORMAL_MEDIAN = 0.6744897501960817  # of the absolute value, for a standard deviation of 1
MOST_ITERATIONS = 500
SETTLED = 1e-10  # in scales, for an iteration in memory
SETTLED_PASS = 1e-4  # so short a step crosses no kink but at rows that are kept
LEAST_SCALE = 100.0  # in the resolution of a residual
DIVERGES = "The Huber fit does not converge. Look for wild values, or use fewer terms."


def _reweighted(
    search: Search, reduced: Reduced, squares: Squares, counts: Array, half: float, step: Array
) -> tuple[Array, float]:
    """The step and the scale, by iteratively reweighted least squares from `step`.

    The median absolute residual has `half` of the rows' `counts` below it.
    """
    matrix = reduced.matrix
    residuals = reduced.residuals - matrix.times(step)
    for _ in range(MOST_ITERATIONS):
        sizes = np.abs(residuals)
        scale = max(weighted_quantile(sizes, counts, half) / NORMAL_MEDIAN, LEAST_SCALE * search.resolution)
        threshold = HUBER_THRESHOLD * scale
        weights = reduced.weights * threshold / np.maximum(sizes, threshold)
        downhill = matrix.transposed_times(weights * residuals) + threshold * reduced.pull + squares.downhill(step)
        change = cholesky(matrix.gram(weights) + squares.gram).solve(downhill)
        moves = matrix.times(change)
        step = step + change
        residuals = reduced.residuals - matrix.times(step)  # anew, since a wild target makes the first steps huge
        if np.abs(moves).max() <= max(SETTLED * scale, search.resolution / 100):
            return step, scale
    if np.sqrt(counts @ moves**2 / counts.sum()) > 1e-5 * scale:  # else only rare levels creep on, over a flat loss
        raise Unlearnable(DIVERGES)
    return step, scale


def _squares(search: Search, linear: Linear, inside: Squares | None) -> Squares:
    size = search.coordinates.size
    total = search.ridge(linear) or Squares(np.zeros((size, size)), np.zeros(size))
    return total.plus(inside) if inside else total


def _from_sample(search: Search) -> tuple[Linear, float]:
    start, reduced = search.first_rows()
    squares = _squares(search, start, None)
    weights = reduced.weights
    downhill = reduced.matrix.transposed_times(weights * reduced.residuals) + squares.right
    least_squares = cholesky(reduced.matrix.gram(weights) + squares.gram).solve(downhill)
    step, scale = _reweighted(search, reduced, squares, weights, weights.sum() / 2, least_squares)
    return search.moved(start, step)[0], scale


def solve_huber(search: Search, earlier: Linear | None) -> tuple[Linear, float]:
    """The coefficients and the scale."""
    if earlier is None or search.is_direct:
        linear, scale = _from_sample(search)
    else:
        linear = earlier
        scale = max(float(np.median(np.abs(search.residuals(linear)))) / NORMAL_MEDIAN, LEAST_SCALE * search.resolution)
    if search.is_direct:
        return linear, scale
    move = search.first_move(earlier is not None) * scale
    for seed in range(MOST_PASSES):
        kinks = Kinks(-1.0, 1.0, HUBER_THRESHOLD * scale)
        found = search.reduce(linear, kinks, NORMAL_MEDIAN * scale, scale, move, seed)
        squares = _squares(search, linear, found.reduced.inside)
        half = search.problem.weight / 2 - found.within_median
        before = scale
        step, scale = _reweighted(search, found.reduced, squares, found.stands_for, half, np.zeros(len(squares.right)))
        linear, move = search.moved(linear, step)
        move += abs(scale - before)
        if move <= max(SETTLED_PASS * scale, search.resolution):
            return linear, scale
        move /= 8
    raise Unlearnable(DIVERGES)
