"""The normal equation, with further passes over the rows when it would lose digits."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lrpipe.numerics import rows as kernels
from lrpipe.numerics.arrays import Array
from lrpipe.numerics.basis import Basis
from lrpipe.numerics.block import Block, block_rows, slices
from lrpipe.numerics.factor import ALIASED, ALIASED_IF_COMPUTED, Factor, cholesky, from_triangle, triangle
from lrpipe.numerics.linear import Linear, row_arguments
from lrpipe.runtime.engine import TASK_BYTES
from lrpipe.solvers.passes import Rows
from lrpipe.solvers.problem import EPSILON, Problem, Solution

TOLERATED_ERROR = 1e-8
CHEAP_QR_FLOPS = 2e10
SMALL_ROWS = 132_000  # up to here, QR and refinement cost too little to go without
REFINEMENTS = 6


def solve_normal(problem: Problem) -> Solution:
    """From the moments alone."""
    factor = cholesky(problem.gram)
    linear = problem.linear(factor.solve(problem.right))
    return Solution(linear, linear.squared_error(problem.moments), _aliased(factor), factor)


def _aliased(factor: Factor) -> Array:
    return np.setdiff1d(np.arange(len(factor.norms)), factor.kept)


def estimated_error(problem: Problem, solution: Solution) -> tuple[float, float]:
    """The relative error that the moments leave in the coefficients, and in the residual sum."""
    assert solution.factor is not None
    size = float(np.abs(solution.linear.theta) @ np.sqrt(problem.moments.squares)) ** 2
    return EPSILON * solution.factor.condition**2, EPSILON * size / max(solution.residual_squares, 1e-300)


def solve_exact(problem: Problem, rows: Rows) -> Solution:
    solution = solve_normal(problem)
    error, residual_error = estimated_error(problem, solution)
    count = problem.moments.rows
    cheap = count * len(problem) ** 2 <= CHEAP_QR_FLOPS
    one_block = count <= min(block_rows(problem.basis.layout.width), SMALL_ROWS)
    small = one_block and count * len(problem) ** 2 <= CHEAP_QR_FLOPS / 10
    # Moments cannot tell an aliased power from a merely ill-conditioned one.
    doubtful = problem.terms.computed & problem.live & (cheap | (problem.columns < problem.basis.dense))
    if small or doubtful[solution.aliased].any() or error > (TOLERATED_ERROR if cheap else 1e-4):
        return _refine(problem, _solve_by_qr(problem, rows), rows)
    return _refine(problem, solution, rows) if max(error, residual_error) > TOLERATED_ERROR else solution


def _triangle(problem: Problem, blocks: Iterator[Block]) -> Array:
    upper = np.zeros((1, len(problem) + 1))
    for block in slices(blocks, problem.basis.size):
        upper = triangle([upper, problem.expand(block)])
    return upper


def _solve_by_qr(problem: Problem, rows: Rows) -> Solution:
    upper = rows.reduce("QR", functools.partial(_triangle, problem), triangle, TASK_BYTES)
    terms, target = upper[:, :-1], upper[:, -1]
    thresholds = np.where(problem.terms.computed, ALIASED_IF_COMPUTED, ALIASED)
    factor = from_triangle(terms, np.linalg.norm(terms, axis=0) * problem.live, thresholds)
    linear = problem.linear(factor.solve(terms.T @ target))
    return Solution(linear, 0.0, _aliased(factor), factor, by_qr=True)


def _precise_sums(basis: Basis, theta: Array, blocks: Iterator[Block]) -> tuple[Array, float]:
    sums, squares = np.zeros((2, basis.size)), 0.0
    for block in blocks:
        basis.check_gaps(block)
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
    factor, theta = solution.factor, solution.linear.theta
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
