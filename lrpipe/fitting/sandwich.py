"""The middle of the robust and the clustered covariance, by one pass over the rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lrpipe.arrays import Array
from lrpipe.compute.memory import TASK_BYTES, MemoryPlan
from lrpipe.data.dataset import Dataset
from lrpipe.data.reducers import MomentsOf, Reducer
from lrpipe.errors import InputError
from lrpipe.fitting.problem import Problem
from lrpipe.kernels import gradient as kernels
from lrpipe.linalg.block import Block, slices
from lrpipe.linalg.labels import Labels
from lrpipe.linalg.linear import Linear, row_arguments
from lrpipe.linalg.moments import Moments, moments_of


@dataclass(frozen=True)
class _ResidualMoments(MomentsOf):
    """With each row weighted by the square of its weighted residual."""

    linear: Linear | None = None

    def of(self, block: Block) -> Moments:
        assert self.linear is not None
        block = self.linear.basis.admit(block)
        weights = (self.linear.residuals(block) * block.weights_or_ones()) ** 2
        return moments_of(block, self.limit, weights, self.linear.basis.splines)


@dataclass(frozen=True)
class _WhitenedScores(Reducer[Array]):
    """For columns whose products have lost their digits: each row is whitened first."""

    problem: Problem
    linear: Linear
    whitener: Array  # (terms, rank)

    def of(self, block: Block) -> Array:
        meat = np.zeros((self.whitener.shape[1],) * 2)
        for rows in slices([block], self.problem.basis.size):
            weighted = self.linear.residuals(rows) * rows.weights_or_ones()
            scores = self.problem.expand(rows) @ self.whitener * weighted[:, None]
            meat += scores.T @ scores
        return meat

    def merge(self, states: list[Array]) -> Array:
        return sum(states[1:], states[0])


def robust_meat(problem: Problem, linear: Linear, whitener: Array, by_qr: bool, dataset: Dataset) -> Array:
    """(rank, rank): Σ (weight × residual)² z zᵀ over whitened rows z."""
    if by_qr:
        return dataset.reduce("Robust errors", _WhitenedScores(problem, linear, whitener))
    moments = dataset.reduce("Robust errors", _ResidualMoments(problem.basis.size, linear=linear))
    meat: Array = whitener.T @ problem.products(moments.on(problem.basis), problem.columns) @ whitener
    return meat


class _Scores(NamedTuple):
    clusters: Labels
    sums: Array  # (clusters, columns of the basis + 1): Σ weight × residual × row, and then the count of rows


@dataclass(frozen=True)
class _ClusterScores(Reducer[_Scores]):
    linear: Linear
    plan: MemoryPlan
    task_bytes = TASK_BYTES

    def _zeros(self, clusters: Labels) -> Array:
        shape = (clusters.sizes[0], self.linear.basis.size + 1)
        self.plan.require_cluster_sums(*shape)
        return np.zeros(shape)

    def of(self, block: Block) -> _Scores:
        clusters = block.cluster_labels
        self.linear.basis.check_missing(block)
        block.check_codes(block.labels.sizes)
        sums = self._zeros(clusters)
        weighted = self.linear.residuals(block) * block.weights_or_ones()
        kernels.add_scores(*row_arguments(self.linear.basis, block), weighted, sums)
        if splines := self.linear.basis.splines:
            codes = block.codes[:, block.layout.cluster]
            sums[:, self.linear.basis.bends] = splines.sums_by_code(block, codes, len(sums), weighted)
        used = sums[:, -1] > 0
        if 2 * used.sum() < len(used):  # as after a filter; with most in use, shared labels merge faster
            return _Scores(Labels([clusters.lists[0].filter(used)]), sums[used])
        return _Scores(clusters, sums)

    def merge(self, states: list[_Scores]) -> _Scores:
        union = Labels.union([state.clusters for state in states])
        total = self._zeros(union)
        for clusters, sums in states:
            total[clusters.maps_to(union)[0]] += sums
        return _Scores(union, total)


class Clustered(NamedTuple):
    meat: Array  # (rank, rank), in whitened terms
    clusters: int
    spans: Array  # (columns of the basis,): in how many clusters each has a score


def cluster_meat(problem: Problem, linear: Linear, whitener: Array, dataset: Dataset) -> Clustered:
    table = dataset.reduce("Clustered errors", _ClusterScores(linear, dataset.engine.plan)).sums
    sums = table[:, :-1]
    clusters = int(np.count_nonzero(table[:, -1]))
    if clusters < 2:
        raise InputError("--cluster needs at least two clusters, and its column has one value. Choose another.")
    scores = sums @ problem.lift(whitener)
    return Clustered(scores.T @ scores, clusters, np.count_nonzero(sums, axis=0))
