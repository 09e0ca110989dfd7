"""The middle of the robust and the clustered covariance, by one pass over the rows."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lrpipe.arrays import Array
from lrpipe.data.dataset import Dataset
from lrpipe.data.reducers import MomentsOf, Reducer
from lrpipe.fitting.clusters import ClusterSums, combined
from lrpipe.fitting.problem import Problem
from lrpipe.linalg.block import Block, slices
from lrpipe.linalg.linear import Linear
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


def _scores_by_code(linear: Linear, block: Block, codes: Array, count: int) -> Array:
    return linear.basis.sums_by_code(block, codes, count, linear.residuals(block) * block.weights_or_ones())[:, :-1]


class Clustered(NamedTuple):
    meat: Array  # (rank, rank), in whitened terms
    clusters: int
    spans: Array  # (columns of the basis,): in how many clusters each has a score, at the least


def cluster_meat(problem: Problem, linear: Linear, whitener: Array, dataset: Dataset) -> Clustered:
    ways = dataset.reduce(
        "Clustered errors", ClusterSums(functools.partial(_scores_by_code, linear), dataset.engine.plan)
    )
    lifted = problem.lift(whitener)

    def meat_of(sums: Array) -> Array:
        scores = sums @ lifted
        meat: Array = scores.T @ scores
        return meat

    spans = np.min([np.count_nonzero(each.sums, axis=0) for each in ways.values()], axis=0)
    return Clustered(*combined(ways, problem.design.clusters, meat_of), spans)
