"""The coordinates in which stochastic descent works, and rows expressed in them."""

from dataclasses import dataclass

import numpy as np

from lrpipe.arrays import Array
from lrpipe.fitting.solvers.objective import Objective
from lrpipe.kernels.sgd import shifted_rows
from lrpipe.linalg.basis import Basis
from lrpipe.linalg.block import Block
from lrpipe.linalg.factorisation import cholesky

WHITENED_LEVELS_FLOPS = 2e10  # levels are whitened too while an epoch of that costs less


@dataclass(frozen=True, eq=False)
class Coordinates:
    """Dense coordinates, then one for each level that stays a code."""

    basis: Basis
    dense: Array  # leading columns of the basis × (dense coordinates, target)
    level_scales: Array  # of the basis's remaining columns; 0 for those without a coordinate
    ridge: Array
    ridge_per_row: Array
    number_scales: Array
    dtype: type

    @property
    def width(self) -> int:
        return int(self.dense.shape[1] - 1)

    @property
    def size(self) -> int:
        return self.width + len(self.level_scales)

    def rows(self, block: Block, with_target: bool) -> tuple[Array, Array, Array]:
        """The dense cells, slots and entries that the update kernel takes.

        The last cell is minus the linear predictor at the origin, plus the target if that is asked for.
        """
        basis = self.basis
        side = len(self.dense)
        block = basis.admit(block)
        cells: Array = (np.empty if side == basis.dense else np.zeros)((len(block), side), self.dtype)
        shifted_rows(block.values, basis.shift, basis.imputed, self.number_scales, cells)
        multipliers = np.array(basis.layout.multipliers, np.int64)
        columns = block.codes[:, : basis.layout.factors] + basis.starts[:-1]  # (rows, factors)
        entries = np.where(multipliers >= 0, block.values[:, multipliers], 1.0)
        if side > basis.dense:
            np.put_along_axis(cells, columns, entries, axis=1)
            columns = columns[:, :0]
            entries = entries[:, :0]
        unscaled = self.dense.copy()
        unscaled[1 : 1 + len(basis.shift)] /= self.number_scales[:, None]
        entries = np.ascontiguousarray(entries * self.level_scales[columns - side])
        unscaled[basis.target] *= with_target
        dense = cells @ unscaled.astype(self.dtype)
        if block.layout.offset >= 0:
            dense[:, -1] -= block.offset
        return dense, np.ascontiguousarray(columns - side + self.width), entries

    def to_theta(self, point: Array) -> Array:
        dense = self.dense[:, :-1] @ point[: self.width] - self.dense[:, -1]
        return np.concatenate([dense, point[self.width :] * self.level_scales])

    def from_theta(self, theta: Array) -> Array:
        side = len(self.dense)
        units = np.linalg.norm(self.dense[:, :-1], axis=1)
        units = np.where(units > 0, units, 1)
        wanted = (theta[:side] + self.dense[:, -1]) / units
        dense = np.linalg.lstsq(self.dense[:, :-1] / units[:, None], wanted)[0]
        return np.concatenate([dense, theta[side:] / np.where(self.level_scales > 0, self.level_scales, np.inf)])


def _dense_map(objective: Objective, terms: Array, matrix: Array, origin: Array, side: int) -> Array:
    """From a matrix over some terms to the basis, with the target less the prediction at `origin` last."""
    problem = objective.problem
    dense = np.zeros((side, matrix.shape[1] + 1))
    dense[problem.columns[terms], :-1] = matrix
    dense[0, :-1] -= problem.centres[problem.columns[terms]] @ matrix
    dense[:, -1] = -problem.theta(origin)[:side]
    return dense


def textbook_coordinates(objective: Objective) -> Coordinates:
    """Standardised numbers, and indicators as they are."""
    problem = objective.problem
    basis = objective.problem.basis
    offsets, scales = objective.textbook_units
    terms = np.flatnonzero(problem.columns < basis.dense)
    levels = np.flatnonzero(problem.columns >= basis.dense)
    matrix = np.diag(scales[terms])
    if problem.design.intercept:
        matrix[0] += offsets[terms] * scales[terms]
    dense = _dense_map(objective, terms, matrix, objective.start(None), basis.dense)
    level_scales, level_ridge = np.zeros((2, basis.size - basis.dense))
    level_scales[problem.columns[levels] - basis.dense] = scales[levels]
    level_ridge[problem.columns[levels] - basis.dense] = objective.ridge[levels]
    ridge = np.concatenate([objective.ridge[terms] * scales[terms] ** 2, level_ridge])
    eager = ridge if objective.alpha else ridge[:0]
    return Coordinates(basis, dense, level_scales, eager, np.zeros(len(ridge)), np.ones(len(basis.shift)), np.float64)


def whitened_coordinates(objective: Objective) -> Coordinates:
    """Coordinates in which the cost is round, so that one rate suits them all.

    Whitening makes rows dense. Where there are many levels they stay codes, scaled by their counts.
    """
    problem = objective.problem
    basis = objective.problem.basis
    moments = objective.problem.moments
    affordable = basis.size <= 64 or (basis.size <= 1024 and moments.rows * basis.size**2 <= WHITENED_LEVELS_FLOPS)
    side = basis.size if moments.complete and affordable else basis.dense
    terms = np.flatnonzero(problem.columns < side)
    factorisation = (
        objective.factorisation if len(terms) == len(objective.known) else cholesky(objective.hessian(terms))
    )
    whitener = factorisation.whitener
    ridge = np.empty(0)
    if objective.alpha:  # a rotation keeps the cost round and makes the penalty diagonal
        ridge, rotation = np.linalg.eigh(whitener.T @ (whitener * objective.ridge[terms, None]))
        whitener = whitener @ rotation
    dense = _dense_map(objective, terms, whitener, np.zeros(len(problem)), side)

    free, penalty = np.zeros((2, basis.size))
    free[problem.columns] = problem.live
    penalty[problem.columns] = objective.ridge
    free[problem.columns[np.delete(objective.known, objective.factorisation.kept)]] = 0
    if problem.design.intercept:  # a rare baseline is slow to learn through the intercept, so let it move too
        free[[group.baseline for group in problem.terms.groups if group.baseline >= 0]] = 1
    curvature = (moments.squares / problem.weight + penalty)[side:]
    level_scales = free[side:] / np.sqrt(np.where(curvature > 0, curvature, np.inf))
    occurrences = np.maximum(moments.tally[side - basis.dense :, 0], 1) / moments.rows
    per_row = np.concatenate([np.zeros(whitener.shape[1]), penalty[side:] * level_scales**2 / occurrences])

    spreads = problem.spreads[1 : 1 + len(basis.shift)]
    number_scales = 1 / np.where(spreads > 0, spreads, 1)
    single = (
        problem.design.is_least_squares
        and factorisation.condition < 1e3
        and 1e-12 < 1 / number_scales[basis.layout.target] < 1e12
        and max(basis.layout.multipliers, default=-1) < 0
    )
    return Coordinates(basis, dense, level_scales, ridge, per_row, number_scales, np.float32 if single else np.float64)
