"""A problem that fits in memory and stands for all rows: some rows as they are, and sums for the others.

Its loss is ρ(r), whose derivative is r / width, clipped to two slopes. That is Huber's for slopes of ∓1, and the
pinball loss for a width of 0.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from lrpipe.arrays import Array
from lrpipe.fitting.problem import Problem
from lrpipe.linalg.block import Block, slices
from lrpipe.linalg.factorisation import Factorisation
from lrpipe.linalg.moments import Moments, triangle


class Kinks(NamedTuple):
    low: float  # the slope for a negative residual
    high: float
    width: float

    def slopes(self, residuals: Array) -> Array:
        slopes: Array = np.clip(residuals / self.width, self.low, self.high)
        return slopes

    def zones(self, residuals: Array) -> Array:
        """0 below the kinks, 1 between them, and 2 above."""
        zones: Array = (residuals > self.low * self.width).view(np.int8) + (residuals >= self.high * self.width)
        return zones


@dataclass(frozen=True, eq=False)
class Matrix:
    dense: Array  # (rows, dense coordinates)
    levels: sparse.csr_array  # (rows, other coordinates)

    def times(self, step: Array) -> Array:
        split = self.dense.shape[1]
        products: Array = self.dense @ step[:split]
        return products + self.levels @ step[split:] if self.levels.shape[1] else products

    def transposed_times(self, factors: Array) -> Array:
        return np.concatenate([factors @ self.dense, factors @ self.levels if self.levels.shape[1] else []])

    def gram(self, weights: Array) -> Array:
        roots = np.sqrt(weights)[:, None]
        dense = self.dense * roots
        if not self.levels.shape[1]:
            return np.asarray(dense.T @ dense)
        entries = self.levels.data * np.repeat(roots, np.diff(self.levels.indptr))
        levels = sparse.csr_array((entries, self.levels.indices, self.levels.indptr), self.levels.shape)
        cross = levels.T @ dense
        return np.block([[dense.T @ dense, cross.T], [cross, (levels.T @ levels).toarray()]])


class Coordinates:
    """Of a step: the dense terms whitened, so that their products keep their digits, and then the levels."""

    def __init__(self, problem: Problem, factorisation: Factorisation | None) -> None:
        """Without the terms' `factorisation`, as under a penalty, none is aliased."""
        basis = self.basis = problem.basis
        kept = factorisation.kept if factorisation else np.flatnonzero(problem.live)
        is_dense = problem.columns[kept] < basis.dense
        dense = kept[is_dense]
        whitener = np.zeros((len(problem), len(dense)))
        if factorisation and len(dense):
            whitener[dense] = np.linalg.inv(triangle([factorisation.upper[:, is_dense] * factorisation.norms[dense]]))
        else:
            whitener[dense] = np.diag(problem.gram.diagonal()[dense] ** -0.5)
        self.levels = problem.columns[kept[~is_dense]]
        self.dense = problem.lift(whitener * np.sqrt(problem.weight))[: basis.dense]  # (dense columns, coordinates)
        self.size = len(kept)
        rows, _, squares = problem.moments.tally[self.levels - basis.dense].T
        self._level_weights = rows * problem.weight / problem.moments.rows
        self._level_sizes = np.sqrt(squares / self._level_weights)
        self._weight = problem.weight
        self.norms = np.sqrt(np.concatenate([np.full(len(dense), problem.weight), squares]))

    def lift(self, step: Array) -> Array:
        """To the basis."""
        theta = np.zeros(self.basis.size)
        theta[: self.basis.dense] = self.dense @ step[: self.dense.shape[1]]
        theta[self.levels] = step[self.dense.shape[1] :]
        return theta

    def project(self, sums: Array) -> Array:
        """The transpose of `lift`, for a vector or for each column of a matrix."""
        return np.concatenate([self.dense.T @ sums[: self.basis.dense], sums[self.levels]])

    def squares(self, moments: Moments) -> "Squares":
        """Of rows whose target is their residual."""
        target = self.basis.target
        if moments.root is None:
            half = self.project(moments.gram)
            return Squares(self.project(half.T), half[:, target])
        root = self.project(moments.root.T)
        return Squares(root @ root.T, root @ moments.root[:, target])

    def matrix(self, block: Block) -> Matrix:
        basis = self.basis
        numbers = basis.without_levels()
        pieces = [numbers.expand(rows) @ self.dense for rows in slices([block], basis.dense)]
        factors = basis.layout.factors
        columns = basis.admit(block).codes[:, :factors] + basis.starts[:-1]
        entries = np.ones(columns.shape)
        for f, multiplier in enumerate(basis.layout.multipliers):
            entries[:, f] = block.column(multiplier) if multiplier >= 0 else 1.0
        starts = np.arange(len(block) + 1) * factors
        levels = sparse.csr_array((entries.ravel(), columns.ravel(), starts), (len(block), basis.size))
        return Matrix(np.concatenate([np.empty((0, self.dense.shape[1])), *pieces]), levels[:, self.levels])

    def axes(self) -> tuple[Matrix, Array]:
        """A row for each coordinate, of the size of its entries; and the weight of the real rows that have it."""
        split = self.dense.shape[1]
        levels = sparse.eye_array(self.size, len(self.levels), k=-split, format="csr") * self._level_sizes
        weights = np.concatenate([np.full(split, self._weight), self._level_weights])
        return Matrix(np.eye(self.size, split), sparse.csr_array(levels)), weights


class Squares(NamedTuple):
    """stepᵀ·gram·step / 2 - stepᵀ·right."""

    gram: Array
    right: Array

    def plus(self, other: "Squares") -> "Squares":
        return Squares(self.gram + other.gram, self.right + other.right)

    def downhill(self, step: Array) -> Array:
        downhill: Array = self.right - self.gram @ step
        return downhill


@dataclass(frozen=True, eq=False)
class Reduced:
    """The step minimises Σ weight × ρ(residual - row·step) - pull·step + `inside` / width, plus any penalty."""

    matrix: Matrix
    residuals: Array  # (rows,)
    weights: Array  # (rows,)
    pull: Array  # (coordinates,): from the other rows outside the kinks
    inside: Squares | None  # of the other rows between them
    codes: Array  # (rows, factors), into the basis's labels
    sums: Array  # `pull` over the columns of the basis

    def with_walls(self, coordinates: Coordinates, kinks: Kinks, distance: float) -> "Reduced":
        """A sample may leave the cost without a lower bound. These made-up rows change it only beyond `distance`."""
        axes, weights = coordinates.axes()
        dense = np.concatenate([self.matrix.dense, axes.dense, axes.dense])
        levels = sparse.vstack([self.matrix.levels, axes.levels, axes.levels], format="csr")
        return replace(
            self,
            matrix=Matrix(dense, levels),
            residuals=np.concatenate([self.residuals, np.repeat([distance, -distance], len(weights))]),
            weights=np.concatenate([self.weights, 2 * weights, 2 * weights]),
            pull=self.pull - axes.transposed_times(2 * weights * (kinks.low + kinks.high)),
        )
