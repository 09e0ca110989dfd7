"""Fits with smooths. Their strengths maximise the restricted likelihood (REML), which the moments give."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from lrpipe.arrays import Array
from lrpipe.errors import Unlearnable, quoted
from lrpipe.fitting.problem import Problem
from lrpipe.fitting.solvers.solver import Smoothing, Solution, Solver
from lrpipe.linalg.factorisation import cholesky

MOST_STEPS = 60
LONGEST_STEP = 5.0  # in the log of a strength
FLAT = 1e-6  # a slope of the criterion, which is about one in degrees of freedom
LEAST_RIDGE = 1e-11  # as a share of a column's sum of squares. Less is lost to rounding
MOST_RIDGE = 1e9
MOST_EXCESS = 3e9  # of a column's variance over what rows between the knots give


class _Criterion(NamedTuple):
    """Minus twice the restricted log-likelihood, by the logs of the strengths."""

    value: float
    gradient: Array
    hessian: Array


class _Likelihood:
    """The smooths' columns and the target, less what the other terms explain of them."""

    def __init__(self, problem: Problem, origin: Array, dispersion: float | None) -> None:
        bends = problem.bends
        others = slice(0, bends.start)
        gram = problem.products(problem.moments, problem.columns) * np.multiply.outer(problem.live, problem.live)
        whitener = cholesky(gram[others, others]).whitener
        shared = whitener.T @ gram[others, bends]
        explained = whitener.T @ problem.right[others]
        self.gram = gram[bends, bends] - shared.T @ shared
        right = problem.right[bends] - shared.T @ explained
        self.right = right + self.gram @ origin[bends]
        total = problem.products(problem.moments, np.array([problem.basis.target]))[0, 0]
        self._squares = total - explained @ explained + origin[bends] @ (right + self.right)
        self._rounding = 1e-13 * total + 1e-300
        self._freedom = max(problem.moments.rows - whitener.shape[1], 1)
        self._dispersion = dispersion
        self._penalties = problem.basis.splines.penalties
        squares = problem.weight * problem.basis.splines.usual_squares
        # Those at which each penalty weighs as much as the rows do.
        self.typical = (self._penalties > 0) @ squares / self._penalties.sum(axis=1)

    def at(self, logs: Array) -> _Criterion:
        parts = np.exp(logs)[:, None] * self._penalties  # (penalties, columns)
        ridge = parts.sum(axis=0)
        scales = np.sqrt(np.abs(self.gram.diagonal()) + ridge)
        upper, failed = linalg.lapack.dpotrf((self.gram + np.diag(ridge)) / np.multiply.outer(scales, scales))
        if failed:
            return _Criterion(np.inf, np.zeros(len(logs)), np.eye(len(logs)))
        root = linalg.lapack.dtrtri(upper)[0] / scales[:, None]
        inverse = root @ root.T
        beta = inverse @ self.right

        shares = parts / ridge
        value = 2 * np.log(upper.diagonal() * scales).sum() - np.log(ridge).sum()
        gradient = parts @ inverse.diagonal() - shares.sum(axis=1)
        hessian = np.diag(gradient) - parts @ inverse**2 @ parts.T + shares @ shares.T

        gain = float(beta @ self.right)
        pulls = parts * beta
        slopes = pulls @ beta
        bending = np.diag(slopes) - 2 * pulls @ inverse @ pulls.T
        if self._dispersion is not None:
            unit = self._dispersion
            return _Criterion(value - gain / unit, gradient + slopes / unit, hessian + bending / unit)
        left = max(self._squares - gain, 0) + self._rounding
        unit = left / self._freedom
        bending -= np.multiply.outer(slopes, slopes) / left
        return _Criterion(value + self._freedom * np.log(left), gradient + slopes / unit, hessian + bending / unit)


def _best_strengths(likelihood: _Likelihood, start: Array | None) -> Array:
    """By Newton's method, with the Hessian made positive."""
    low, high = (np.log(likelihood.typical * share) for share in (1e3 * LEAST_RIDGE, 1e3 * MOST_RIDGE))
    logs = np.clip(np.log(likelihood.typical / 100 if start is None else start), low, high)
    here = likelihood.at(logs)
    for _ in range(MOST_STEPS):
        is_held = np.where(here.gradient > 0, logs <= low, logs >= high)
        free = np.flatnonzero(~is_held & (np.abs(here.gradient) > FLAT / 10))
        if np.abs(here.gradient[free]).max(initial=0) <= FLAT:
            break
        values, vectors = np.linalg.eigh(here.hessian[np.ix_(free, free)])
        along = vectors.T @ here.gradient[free]
        step = np.zeros(len(logs))
        step[free] = -vectors @ (along / np.maximum(np.abs(values), np.abs(along) / LONGEST_STEP + 1e-300))
        # Towards a straight line the criterion flattens exponentially, and plain steps would stay of length 1.
        step[(np.abs(step - 1) < 0.05) & (np.abs(here.gradient) < 0.01)] = LONGEST_STEP
        for length in 0.5 ** np.arange(8):
            tried = np.clip(logs + length * step, low, high)
            if (there := likelihood.at(tried)).value < here.value:
                break
        else:
            break
        logs, here = tried, there
    strengths: Array = np.exp(logs)
    return strengths


def refuse_wild_inputs(problem: Problem) -> None:
    """The tails are linear, so the squares of one far value can leave no digits for all the other rows."""
    splines = problem.basis.splines
    excess = problem.spreads[problem.basis.bends] ** 2 / splines.usual_squares
    for spline, start in zip(splines.each, splines.starts):
        if excess[start : start + spline.size].max() > MOST_EXCESS:
            ends = [(m, end[m.number]) for m in spline.margins for end in (problem.moments.low, problem.moments.high)]
            margin, value = max(ends, key=lambda end: abs(end[1] - end[0].knots[0]) / np.ptp(end[0].knots))
            raise Unlearnable(
                f"{spline.name} cannot be fitted: {quoted(problem.design.numeric[margin.number].name)} reaches "
                f"{value:.8g}, while most rows lie from {margin.knots[0]:.6g} to {margin.knots[-1]:.6g}. Leave such "
                "rows out with --where, name a code for missing with --na-values, or smooth the logarithm."
            )


def solve_smooth(
    problem: Problem, solver: Solver, origin: Array | None = None, dispersion: float | None = None
) -> Solution:
    """For Newton's working rows, `origin` has the coefficients that they start from, and the solution is a step.

    Without a `dispersion`, the residuals give it.
    """
    origin = np.zeros(len(problem)) if origin is None else origin
    strengths = solver.strengths
    if strengths is None or not solver.keeps_strengths:
        strengths = _best_strengths(_Likelihood(problem, origin, dispersion), strengths)
    ridge = np.zeros(len(problem))
    ridge[problem.bends] = strengths @ problem.basis.splines.penalties
    factorisation = cholesky(problem.gram + np.diag(ridge))
    linear = problem.linear(factorisation.solve(problem.right - ridge * origin))
    freedom = np.zeros(len(problem))
    freedom[factorisation.kept] = 1 - (ridge * (factorisation.whitener**2).sum(axis=1))[factorisation.kept]
    aliased = np.setdiff1d(np.arange(problem.bends.start), factorisation.kept)
    smoothing = Smoothing(strengths, ridge, freedom)
    return Solution(linear, linear.squared_error(problem.moments), aliased, factorisation, smoothing=smoothing)
