"""The normal equation, with further passes over the rows when it would lose digits."""

from dataclasses import dataclass, replace

import numpy as np

from lrpipe.arrays import Array
from lrpipe.data.dataset import Dataset
from lrpipe.data.reducers import Reducer, Root
from lrpipe.fitting.problem import EPSILON, Problem
from lrpipe.fitting.solvers.solver import Solution
from lrpipe.kernels import gradient as kernels
from lrpipe.linalg.basis import Basis
from lrpipe.linalg.block import Block, block_rows
from lrpipe.linalg.factorisation import Factorisation, cholesky, from_triangle
from lrpipe.linalg.linear import Linear, row_arguments
from lrpipe.linalg.moments import Moments, triangle

TOLERATED_ERROR = 1e-8
CHEAP_QR_FLOPS = 2e10
SMALL_ROWS = 132_000  # up to here, QR and refinement cost too little to go without
REFINEMENTS = 6


def _solve_from_moments(problem: Problem) -> Solution:
    """From the moments alone: by QR if they have a root, and else by Cholesky."""
    if problem.moments.root is not None:
        return _solve_by_qr(problem, problem.moments.root)
    factorisation = problem.factorisation
    linear = problem.linear(factorisation.solve(problem.right))
    return Solution(linear, linear.squared_error(problem.moments), _aliased(factorisation), factorisation)


def _aliased(factorisation: Factorisation) -> Array:
    return np.setdiff1d(np.arange(len(factorisation.norms)), factorisation.kept)


def _coefficient_error(problem: Problem, factorisation: Factorisation, terms: Array) -> float:
    """The relative error that the moments leave in the coefficients of these terms, whose factor is given."""
    squares = problem.moments.squares[problem.columns[terms[factorisation.kept]]]
    cancellation = np.max(squares / factorisation.norms[factorisation.kept] ** 2, initial=1)  # in centring a column
    return float(EPSILON * factorisation.condition**2 * cancellation)


def _residual_error(problem: Problem, solution: Solution) -> float:
    """The relative error that the moments leave in the residual sum."""
    size = float(np.abs(solution.linear.theta) @ np.sqrt(problem.moments.squares)) ** 2
    return EPSILON * size / max(solution.residual_squares, 1e-300)


def _plainly_dependent(problem: Problem, factorisation: Factorisation) -> bool:
    """Whether the aliased columns of an array cannot be powers, which spares a sum of columns the QR.

    Powers close in on each other by degrees, so the kept ones are ill-conditioned already, unless the
    offset of a number dwarfs its spread.
    """
    if not problem.design.precomputed or problem.basis.layout.weighted:
        return False
    varying = problem.columns[problem.spreads[problem.columns] > 0]
    return factorisation.condition < 100 and bool(
        (np.abs(problem.shifts[varying]) < 1e3 * problem.spreads[varying]).all()
    )


def needs_qr(problem: Problem, factorisation: Factorisation, terms: Array) -> bool:
    """Whether the Cholesky factor of these terms has lost too many digits, or perhaps a term."""
    cheap = problem.moments.rows * len(terms) ** 2 <= CHEAP_QR_FLOPS
    affordable = (problem.columns < problem.basis.dense) | cheap | problem.uneven
    # Moments cannot tell an aliased power from a merely ill-conditioned one.
    doubtful = problem.delicate & problem.live & affordable
    if doubtful[terms[_aliased(factorisation)]].any() and not _plainly_dependent(problem, factorisation):
        return True
    return _coefficient_error(problem, factorisation, terms) > (TOLERATED_ERROR if cheap else 1e-4)


def is_ill_conditioned(problem: Problem) -> bool:
    """Whether its complete moments need a root to give the model that `solve_exact` gives."""
    is_plain = not problem.basis.splines and not problem.design.absorbed
    return is_plain and needs_qr(problem, problem.factorisation, np.arange(len(problem)))


def solve_exact(problem: Problem, dataset: Dataset) -> Solution:
    solution = _solve_from_moments(problem)
    if not dataset.has_rows:
        return solution
    assert solution.factorisation is not None
    count = problem.moments.rows
    terms = np.arange(len(problem))
    one_block = count <= min(block_rows(problem.basis.layout.width), SMALL_ROWS)
    small = one_block and count * len(problem) ** 2 <= CHEAP_QR_FLOPS / 10
    if small or needs_qr(problem, solution.factorisation, terms):
        return _refine(problem, _solve_by_qr(problem, read_root(problem.moments, dataset)), dataset)
    error = max(_coefficient_error(problem, solution.factorisation, terms), _residual_error(problem, solution))
    return _refine(problem, solution, dataset) if error > TOLERATED_ERROR else solution


def factorise(problem: Problem, dataset: Dataset) -> Factorisation:
    """Of all terms, by a further pass if the moments have lost too many digits."""
    if not is_ill_conditioned(problem):
        return problem.factorisation
    return qr_factor(problem, read_root(problem.moments, dataset), np.arange(len(problem)))


def read_root(moments: Moments, dataset: Dataset) -> Array:
    """R with RᵀR = the Gram matrix of `moments`, by a pass over their rows."""
    return dataset.reduce("QR", Root(moments.basis if moments.complete else moments.basis.without_levels()))


def with_cholesky_root(moments: Moments) -> Moments:
    """For moments that have lost no digits, so that they can be merged with others that have a root."""
    if moments.root is not None:
        return moments
    gram = moments.gram
    target = moments.basis.target
    # The target goes last, by itself: what the others leave of it is the residual, however small.
    others = np.delete(np.arange(len(gram)), target)
    root = cholesky(gram[np.ix_(others, others)]).whitener.T @ gram[others]
    residual = np.zeros(len(gram))
    residual[target] = np.sqrt(max(gram[target, target] - root[:, target] @ root[:, target], 0))
    return replace(moments, root=np.vstack([root, residual]))


def _centred(problem: Problem, root: Array, columns: Array) -> Array:
    centred: Array = root[:, columns] - np.multiply.outer(root[:, 0], problem.centres[columns])
    return centred


def qr_factor(problem: Problem, root: Array, terms: Array) -> Factorisation:
    """The factor of these terms, from a root of the moments."""
    upper = _centred(problem, root, problem.columns[terms])
    norms = np.linalg.norm(upper, axis=0) * problem.live[terms]
    return from_triangle(upper, norms, problem.alias_thresholds[terms])


def _solve_by_qr(problem: Problem, root: Array) -> Solution:
    factorisation = qr_factor(problem, root, np.arange(len(problem)))
    kept = _centred(problem, root, problem.columns[factorisation.kept])
    target = _centred(problem, root, np.array([problem.basis.target]))
    # With the target as its last column, the triangle holds Qᵀy, and the condition number is never squared.
    count = len(factorisation.kept)
    upper = triangle([np.hstack([kept, target]), np.zeros((1, count + 1))])
    beta = np.zeros(len(problem))
    beta[factorisation.kept] = np.linalg.solve(upper[:count, :count], upper[:count, count])
    return Solution(
        problem.linear(beta), float(upper[count, count] ** 2), _aliased(factorisation), factorisation, by_qr=True
    )


@dataclass(frozen=True)
class PreciseGradient(Reducer[tuple[Array, float]]):
    """Σ weight × residual × row as (2, columns), the sums and their rounding errors; and Σ weight × residual²."""

    basis: Basis
    theta: Array

    def of(self, block: Block) -> tuple[Array, float]:
        self.basis.check_missing(block)
        sums = np.zeros((2, self.basis.size))
        return sums, kernels.precise_gradient(*row_arguments(self.basis, block), block.weights, self.theta, sums)

    def merge(self, states: list[tuple[Array, float]]) -> tuple[Array, float]:
        high, low = states[0][0]
        for sums, _ in states[1:]:
            high, carried = kernels.two_sum(high, sums[0])
            low = low + sums[1] + carried
        return np.array([high, low]), sum(squares for _, squares in states)


def _refine(problem: Problem, solution: Solution, dataset: Dataset) -> Solution:
    """Newton steps on residuals and gradients in double-double arithmetic."""
    factorisation = solution.factorisation
    theta = solution.linear.theta
    assert factorisation is not None
    # Each step leaves about this share of the error.
    contraction = 100 * EPSILON * factorisation.condition ** (1 if solution.by_qr else 2)
    for _ in range(REFINEMENTS):
        sums, squares = dataset.reduce("Refining", PreciseGradient(problem.basis, theta))
        gradient = problem.project(sums.sum(axis=0))
        step = -factorisation.solve(gradient)
        size = np.abs(theta[problem.columns]) @ factorisation.norms
        theta, correction = kernels.two_sum(theta, problem.lift(step))
        left = np.abs(step) @ factorisation.norms
        settled = left * contraction <= EPSILON * size / 100 and -(step @ gradient) <= squares / 1000
        if settled or left <= EPSILON * size:
            break
    linear = Linear.fitted(problem.moments, theta)
    return replace(
        solution, linear=linear, residual_squares=max(0.0, float(squares + step @ gradient)), correction=correction
    )
