"""The normal equation, with further passes over the rows when it would lose digits."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lrpipe.arrays import Array
from lrpipe.compute.engine import TASK_BYTES
from lrpipe.data.reducers import Rows
from lrpipe.fitting.problem import EPSILON, Problem, Solution
from lrpipe.kernels import gradient as kernels
from lrpipe.linalg.basis import Basis
from lrpipe.linalg.block import Block, block_rows, slices
from lrpipe.linalg.factorisation import Factorisation, cholesky, from_triangle
from lrpipe.linalg.linear import Linear, row_arguments
from lrpipe.linalg.moments import Moments, triangle

TOLERATED_ERROR = 1e-8
CHEAP_QR_FLOPS = 2e10
SMALL_ROWS = 132_000  # up to here, QR and refinement cost too little to go without
REFINEMENTS = 6


def solve_normal(problem: Problem) -> Solution:
    """From the moments alone: by QR if they have a root, and else by Cholesky."""
    if problem.moments.root is not None:
        return _solve_by_qr(problem, problem.moments.root)
    factor = cholesky(problem.gram)
    linear = problem.linear(factor.solve(problem.right))
    return Solution(linear, linear.squared_error(problem.moments), _aliased(factor), factor)


def _aliased(factor: Factorisation) -> Array:
    return np.setdiff1d(np.arange(len(factor.norms)), factor.kept)


def _coefficient_error(problem: Problem, factor: Factorisation, terms: Array) -> float:
    """The relative error that the moments leave in the coefficients of these terms, whose factor is given."""
    squares = problem.moments.squares[problem.columns[terms[factor.kept]]]
    cancellation = np.max(squares / factor.norms[factor.kept] ** 2, initial=1)  # in centring a column
    return float(EPSILON * factor.condition**2 * cancellation)


def _residual_error(problem: Problem, solution: Solution) -> float:
    """The relative error that the moments leave in the residual sum."""
    size = float(np.abs(solution.linear.theta) @ np.sqrt(problem.moments.squares)) ** 2
    return EPSILON * size / max(solution.residual_squares, 1e-300)


def _plainly_dependent(problem: Problem, factor: Factorisation) -> bool:
    """Whether the aliased columns of an array cannot be powers, which spares a sum of columns the QR.

    Powers close in on each other by degrees, so the kept ones are ill-conditioned already, unless the
    offset of a number dwarfs its spread.
    """
    if not problem.precomputed or problem.basis.layout.weight >= 0:
        return False
    varying = problem.columns[problem.spreads[problem.columns] > 0]
    return factor.condition < 100 and bool((np.abs(problem.shifts[varying]) < 1e3 * problem.spreads[varying]).all())


def needs_qr(problem: Problem, factor: Factorisation, terms: Array) -> bool:
    """Whether the Cholesky factor of these terms has lost too many digits, or perhaps a term."""
    cheap = problem.moments.rows * len(terms) ** 2 <= CHEAP_QR_FLOPS
    affordable = (problem.columns < problem.basis.dense) | cheap | problem.uneven
    # Moments cannot tell an aliased power from a merely ill-conditioned one.
    doubtful = problem.delicate & problem.live & affordable
    if doubtful[terms[_aliased(factor)]].any() and not _plainly_dependent(problem, factor):
        return True
    return _coefficient_error(problem, factor, terms) > (TOLERATED_ERROR if cheap else 1e-4)


def is_ill_conditioned(problem: Problem) -> bool:
    """Whether its complete moments need a root to give the model that `solve_exact` gives."""
    return needs_qr(problem, cholesky(problem.gram), np.arange(len(problem)))


def solve_exact(problem: Problem, rows: Rows) -> Solution:
    solution = solve_normal(problem)
    assert solution.factorisation is not None
    count, terms = problem.moments.rows, np.arange(len(problem))
    one_block = count <= min(block_rows(problem.basis.layout.width), SMALL_ROWS)
    small = one_block and count * len(problem) ** 2 <= CHEAP_QR_FLOPS / 10
    if small or needs_qr(problem, solution.factorisation, terms):
        return _refine(problem, _solve_by_qr(problem, read_root(problem.moments, rows)), rows)
    error = max(_coefficient_error(problem, solution.factorisation, terms), _residual_error(problem, solution))
    return _refine(problem, solution, rows) if error > TOLERATED_ERROR else solution


def _triangle(basis: Basis, blocks: Iterator[Block]) -> Array:
    upper = np.zeros((1, basis.size))
    for block in slices(blocks, basis.size):
        upper = triangle([upper, basis.expand(block) * np.sqrt(block.weights_or_ones())[:, None]])
    return upper


def read_root(moments: Moments, rows: Rows) -> Array:
    """R with RᵀR = the Gram matrix of `moments`, by a tall-skinny QR factorisation of their rows."""
    basis = moments.basis if moments.complete else moments.basis.without_levels()
    return rows.reduce("QR", functools.partial(_triangle, basis), triangle, TASK_BYTES)


def with_root(moments: Moments, rows: Rows) -> Moments:
    return replace(moments, root=read_root(moments, rows)) if moments.rows else moments


def with_cholesky_root(moments: Moments) -> Moments:
    """For moments that have lost no digits, so that they can be merged with others that have a root."""
    if moments.root is not None:
        return moments
    gram, target = moments.gram, moments.basis.target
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
    factor = qr_factor(problem, root, np.arange(len(problem)))
    kept = _centred(problem, root, problem.columns[factor.kept])
    target = _centred(problem, root, np.array([problem.basis.target]))
    # With the target as its last column, the triangle holds Qᵀy, and the condition number is never squared.
    count = len(factor.kept)
    upper = triangle([np.hstack([kept, target]), np.zeros((1, count + 1))])
    beta = np.zeros(len(problem))
    beta[factor.kept] = np.linalg.solve(upper[:count, :count], upper[:count, count])
    return Solution(problem.linear(beta), float(upper[count, count] ** 2), _aliased(factor), factor, by_qr=True)


def _precise_sums(basis: Basis, theta: Array, blocks: Iterator[Block]) -> tuple[Array, float]:
    sums, squares = np.zeros((2, basis.size)), 0.0
    for block in blocks:
        basis.check_missing(block)
        squares += kernels.precise_gradient(*row_arguments(basis, block), block.weights, theta, sums)
    return sums, squares


def _merge_precise(results: list[tuple[Array, float]]) -> tuple[Array, float]:
    high, low = results[0][0]
    for sums, _ in results[1:]:
        high, carried = kernels.two_sum(high, sums[0])
        low = low + sums[1] + carried
    return np.array([high, low]), sum(squares for _, squares in results)


def _refine(problem: Problem, solution: Solution, rows: Rows) -> Solution:
    """Newton steps on residuals and gradients in double-double arithmetic."""
    factor, theta = solution.factorisation, solution.linear.theta
    assert factor is not None
    # Each step leaves about this share of the error.
    contraction = 100 * EPSILON * factor.condition ** (1 if solution.by_qr else 2)
    for _ in range(REFINEMENTS):
        sums, squares = rows.reduce("Refining", functools.partial(_precise_sums, problem.basis, theta), _merge_precise)
        gradient = problem.project(sums.sum(axis=0))
        step = -factor.solve(gradient)
        size = np.abs(theta[problem.columns]) @ factor.norms
        theta, correction = kernels.two_sum(theta, problem.lift(step))
        left = np.abs(step) @ factor.norms
        settled = left * contraction <= EPSILON * size / 100 and -(step @ gradient) <= squares / 1000
        if settled or left <= EPSILON * size:
            break
    linear = Linear.fitted(problem.moments, theta)
    return replace(
        solution, linear=linear, residual_squares=max(0.0, float(squares + step @ gradient)), correction=correction
    )
