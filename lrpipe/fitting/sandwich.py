"""The middle of the robust and the clustered covariance, by one pass over the rows."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lrpipe.arrays import Array
from lrpipe.compute.engine import MB, TASK_BYTES
from lrpipe.data.reducers import Rows, accumulate
from lrpipe.errors import InputError
from lrpipe.fitting.problem import Problem, Solution
from lrpipe.kernels import gradient as kernels
from lrpipe.linalg.block import Block, slices
from lrpipe.linalg.labels import Labels
from lrpipe.linalg.linear import Linear, row_arguments
from lrpipe.linalg.moments import moments_of

Scores = tuple[Labels, Array]  # clusters, and each one's sum of weight × residual × row


class Clustered(NamedTuple):
    meat: Array  # (rank, rank), in whitened terms
    clusters: int
    spans: Array  # (columns of the basis,): in how many clusters each has a score


def _robust_products(problem: Problem, solution: Solution, blocks: Iterator[Block]) -> Array:
    assert solution.factorisation is not None
    whitener, size = solution.factorisation.whitener, problem.basis.size
    meat = np.zeros((whitener.shape[1],) * 2)
    if solution.by_qr:  # whiten each row first, since products of such columns have lost the digits
        for block in slices(blocks, size):
            scale = solution.linear.residuals(block) * np.sqrt(block.weights_or_ones())
            scores = problem.expand(block)[:, :-1] @ whitener * scale[:, None]
            meat += scores.T @ scores
        return meat
    recoded = map(problem.basis.admit, blocks)
    squared = ((block, (solution.linear.residuals(block) * block.weights_or_ones()) ** 2) for block in recoded)
    moments = accumulate((moments_of(block, size, weights) for block, weights in squared), size)
    if moments is not None:
        meat += whitener.T @ problem.products(moments.on(problem.basis), problem.columns) @ whitener
    return meat


def robust_meat(problem: Problem, solution: Solution, rows: Rows) -> Array:
    """Σ (weight × residual)² z zᵀ over whitened rows z."""
    return rows.reduce("Robust errors", functools.partial(_robust_products, problem, solution), _sum)


def _sum(arrays: list[Array]) -> Array:
    return sum(arrays[1:], arrays[0])


def _cluster_scores(linear: Linear, budget: int, blocks: Iterator[Block]) -> list[Scores]:
    found: list[Scores] = []
    for block in blocks:
        clusters = block.cluster_labels
        linear.basis.check_missing(block)
        block.check_codes(block.labels.sizes)
        sums = _score_table(clusters, linear.basis.size, budget)
        weighted = linear.residuals(block) * block.weights_or_ones()
        kernels.add_scores(*row_arguments(linear.basis, block), weighted, sums)
        used = sums[:, -1] > 0
        if 2 * used.sum() < len(used):  # as after a filter; with most in use, shared labels merge faster
            clusters, sums = Labels([clusters.lists[0].filter(used)]), sums[used]
        found = _merge_scores(budget, [found, [(clusters, sums)]])
    return found


def _score_table(clusters: Labels, columns: int, budget: int) -> Array:
    """Zeros for every cluster and column, and a last column that counts rows."""
    if (needed := 8 * clusters.sizes[0] * (columns + 1)) > budget:
        raise InputError(
            f"--cluster has at least {clusters.sizes[0]:,} clusters, whose sums need about "
            f"{6 * needed // MB + 500:,} MB. Raise --memory, or pass --errors robust instead."
        )
    return np.zeros((clusters.sizes[0], columns + 1))


def _merge_scores(budget: int, results: list[list[Scores]]) -> list[Scores]:
    every = [scores for result in results for scores in result]
    if len(every) < 2:
        return every
    union = Labels.union([clusters for clusters, _ in every])
    total = _score_table(union, every[0][1].shape[1] - 1, budget)
    for clusters, sums in every:
        total[clusters.maps_to(union)[0]] += sums
    return [(union, total)]


def cluster_meat(problem: Problem, solution: Solution, rows: Rows) -> Clustered:
    assert solution.factorisation is not None
    budget = rows.engine.spare_bytes // 6
    each = functools.partial(_cluster_scores, solution.linear, budget)
    [(_, sums)] = rows.reduce("Clustered errors", each, functools.partial(_merge_scores, budget), TASK_BYTES)
    clusters = int(np.count_nonzero(sums[:, -1]))
    if clusters < 2:
        raise InputError("--cluster needs at least two clusters, and its column has one value. Choose another.")
    scores = sums[:, :-1] @ problem.lift(solution.factorisation.whitener)
    return Clustered(scores.T @ scores, clusters, np.count_nonzero(sums[:, :-1], axis=0))
