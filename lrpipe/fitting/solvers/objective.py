"""What the gradient solvers share: the cost, its gradient, a preconditioner, and the verdict at the end."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

import numpy as np

from lrpipe.arrays import Array
from lrpipe.data.dataset import Dataset
from lrpipe.data.reducers import Reducer
from lrpipe.design.family import Family
from lrpipe.errors import InputError
from lrpipe.fitting.problem import Problem
from lrpipe.fitting.solvers.exact import needs_qr, qr_factor, read_root
from lrpipe.fitting.solvers.monitor import Monitor
from lrpipe.fitting.solvers.solver import Solution, Solver
from lrpipe.kernels import gradient as kernels
from lrpipe.linalg.basis import Basis
from lrpipe.linalg.block import Block
from lrpipe.linalg.factorisation import ALIASED, cholesky
from lrpipe.linalg.linear import Linear, row_arguments
from lrpipe.model.fitted import Descent


class Tolerance(NamedTuple):
    """Limits on the excess cost, as shares of the optimal cost."""

    estimate: float  # where a solver aims
    bound: float  # what must be proved for it to have converged


class Verdict(NamedTuple):
    converged: bool  # True only if that is proved
    excess: float | None  # as a share of the optimal cost, where that is known


@dataclass(frozen=True)
class Gradient(Reducer[tuple[Array, float]]):
    """Σ weight × residual × row, of shape (columns of the basis,), and Σ weight × residual²."""

    basis: Basis
    theta: Array

    def of(self, block: Block) -> tuple[Array, float]:
        sums = np.zeros(self.basis.size)
        arguments = row_arguments(self.basis, replace(block, panels=(block.by_row(),)))
        return sums, kernels.gradient(*arguments, self.basis.imputed, block.weights, self.theta, sums)

    def merge(self, states: list[tuple[Array, float]]) -> tuple[Array, float]:
        sums, squares = zip(*states)
        return sum(sums[1:], sums[0]), sum(squares)


class Objective:
    """Half the mean squared residual, plus the ridge penalty."""

    family = Family()
    unit = 1.0  # turns its costs into those that the monitor shows
    noise = 1.0  # how many times shorter than for least squares a stochastic step must be

    def __init__(self, problem: Problem, dataset: Dataset, solver: Solver, scaled_as: Problem | None = None) -> None:
        """`scaled_as` has the same rows with their own weights, where `problem` has working ones."""
        own = scaled_as or problem
        self.problem = problem
        self.dataset = dataset
        self.options = solver.options
        self.alpha = solver.alpha
        scales = own.penalty_scales(solver.penalty.standardize)
        self.ridge = self.alpha * scales**2 * (own.weight / problem.weight)  # (terms,)
        # Terms that the moments have all products of. The other levels are known only one factor at a time.
        self.known = np.flatnonzero(problem.columns < len(problem.moments.gram))
        self.factorisation = cholesky(self.hessian(self.known))
        of_sums = replace(self.factorisation, norms=self.factorisation.norms * np.sqrt(problem.weight))
        self.by_qr = not self.alpha and needs_qr(problem, of_sums, self.known)
        if self.by_qr:
            root = read_root(problem.moments, dataset) / np.sqrt(problem.weight)  # the cost is a mean
            self.factorisation = qr_factor(problem, root, self.known)
        self.baseline = problem.moments.target_squares(0.0) / (2 * problem.weight)  # the cost at θ = 0
        variance = problem.spreads[problem.basis.target] ** 2
        self.floor = max(1e-10 * variance, 1e-28 * self.baseline, 1e-300)  # below this, a cost is rounding

    def hessian(self, terms: Array) -> Array:
        live = self.problem.live[terms]
        hessian: Array = self.problem.gram_of(terms) / self.problem.weight + np.diag(self.ridge[terms] * live)
        return hessian

    def _sums(self, theta: Array) -> tuple[Array, float]:
        return self.dataset.reduce("Gradient", Gradient(self.problem.basis, theta))

    def _with_penalty(self, beta: Array, sums: Array, squares: float) -> tuple[float, Array]:
        weight = self.problem.weight
        cost = float(squares / weight + self.ridge @ beta**2) / 2
        return cost, self.problem.project(sums) / weight + self.ridge * beta

    def from_rows(self, beta: Array) -> tuple[float, Array]:
        """The cost and its gradient, by one pass."""
        return self._with_penalty(beta, *self._sums(self.problem.theta(beta)))

    def at(self, beta: Array) -> tuple[float, Array]:
        """The same, without a pass where the moments are complete and hold the digits."""
        if self.by_qr or not self.problem.moments.complete:
            return self.from_rows(beta)
        theta = self.problem.theta(beta)
        sums = self.problem.moments.gram @ theta
        return self._with_penalty(beta, sums, max(0.0, float(theta @ sums)))

    def curvature(self, direction: Array) -> Array:
        """Hessian × direction, by one pass."""
        return self._with_penalty(direction, *self._sums(self.problem.lift(direction)))[1]

    @functools.cached_property
    def _factor_blocks(self) -> list[tuple[slice, Array, Array]]:
        """Within one factor the Hessian is diagonal less a rank-one term, which inverts in closed form."""
        problem = self.problem
        blocks = []
        start = 0
        squares = problem.moments.squares / problem.weight
        for size in problem.terms.sizes:
            terms = slice(start, start + size)
            start = start + size
            columns = problem.columns[terms]
            if size and columns[0] >= len(problem.moments.gram):
                diagonal = squares[columns] + self.ridge[terms]
                inverse = problem.live[terms] / np.where(diagonal > 0, diagonal, 1)
                centre = problem.centres[columns]
                blocks.append((terms, inverse, inverse * centre / np.sqrt(max(1 - inverse @ centre**2, 1e-10))))
        return blocks

    def precondition(self, gradient: Array) -> Array:
        out = np.zeros(len(gradient))
        out[self.known] = self.factorisation.solve(gradient[self.known])
        for terms, inverse, update in self._factor_blocks:
            out[terms] = inverse * gradient[terms] + update * (update @ gradient[terms])
        return out

    @functools.cached_property
    def _least_curvature(self) -> float:
        """A lower bound on the eigenvalues of the preconditioned Hessian, in directions that are not aliased.

        With complete moments they are all 1. Otherwise, as in the exact solver, a combination of terms is
        aliased if under `ALIASED` of its norm is left. A ridge gives a better bound: let ρ be the greatest ratio
        of a level's mean square to its penalty, and F the factors. Then Cauchy-Schwarz gives
        preconditioner ≤ (2 + (2F + 1)ρ) × Hessian.
        """
        problem = self.problem
        if problem.moments.complete:
            return 1.0
        if not self.alpha:
            return ALIASED**2
        levels = problem.columns >= len(problem.moments.gram)
        squares = problem.moments.squares[problem.columns[levels]] / problem.weight
        with np.errstate(all="ignore"):
            ratio = float(np.max(squares / self.ridge[levels], initial=0))
        return max(ALIASED**2, 1 / (2 + (2 * len(problem.design.factors) + 1) * ratio))

    def share(self, above: float, cost: float) -> float:
        """By how much `cost` is above the optimum, as a share of that. No cost is below 0."""
        above = min(above, cost)
        return float(above / max(cost - above, self.floor))

    def estimate(self, cost: float, gradient: Array) -> float:
        """The excess cost if the preconditioner were the Hessian. Unless it is, this can be far too low."""
        return self.share(float(gradient @ self.precondition(gradient)) / 2, cost)

    def bound(self, cost: float, gradient: Array) -> float:
        """What the excess cost cannot exceed."""
        return self.share(float(gradient @ self.precondition(gradient)) / (2 * self._least_curvature), cost)

    def reached(self, cost: float, gradient: Array, tolerance: Tolerance) -> bool:
        above = float(gradient @ self.precondition(gradient)) / 2
        close = self.share(above, cost) <= tolerance.estimate
        return close and self.share(above / self._least_curvature, cost) <= tolerance.bound

    def verdict(self, cost: float, gradient: Array, tolerance: Tolerance) -> Verdict:
        """What the bound alone proves. The cost and the gradient must be true ones, not from a recurrence."""
        bound = self.bound(cost, gradient)
        return Verdict(bound <= tolerance.bound, bound if self.problem.moments.complete else None)

    def check(self, cost: float, limit: float = 1e12) -> None:
        if not cost <= limit * max(self.baseline, self.floor):
            self.diverged(cost)

    def diverged(self, cost: float) -> NoReturn:
        option = "--decay" if self.options.decay else "--learning-rate"
        remedy = f"Lower {option}, or leave it out" if self.options.textbook else "Use --solver exact or cg"
        grown = f"rose from {self.baseline:.3g} to {cost:.3g}" if np.isfinite(cost) else "overflowed"
        raise InputError(f"Training diverged: the cost {grown}, because the steps are too long. {remedy}.")

    @property
    def aliased(self) -> Array:
        dead = np.flatnonzero(~self.problem.live)
        # A given rate updates every column, so collinear ones share their effect and none is aliased.
        collinear = dead if self.options.textbook else np.delete(self.known, self.factorisation.kept)
        return np.union1d(dead, collinear).astype(np.int64)

    def finish(
        self, beta: Array, cost: float, verdict: Verdict, epochs: int, monitor: Monitor, finishing_steps: int = 0
    ) -> Solution:
        self.check(cost, 1.5)
        descent = Descent(epochs, *verdict, *monitor.points(), finishing_steps)
        return Solution(
            self.problem.linear(beta),
            max(0.0, 2 * cost - float(self.ridge @ beta**2)) * self.problem.weight,
            self.aliased,
            alpha=self.alpha,
            descent=descent,
        )

    def start(self, earlier: Linear | None) -> Array:
        """Coefficients to begin from: the textbook's zeros, a live model's, or the mean."""
        problem = self.problem
        if self.options.textbook:
            zero = np.zeros(problem.basis.size)
            zero[0] = -problem.basis.target_shift
            return problem.beta(zero)
        beta = np.zeros(len(problem))
        if earlier is not None:
            warm = problem.beta(earlier.on(problem.basis))
            warm[np.delete(self.known, self.factorisation.kept)] = 0
            beta = min(beta, warm, key=lambda candidate: self.at(candidate)[0])
        return beta

    def rates(self, updates: Array) -> Array:
        """The given rate at each of these update counts."""
        if self.options.decay:
            return self.options.decay[0] / (updates + self.options.decay[1])
        return np.full(len(updates), self.options.learning_rate)

    @functools.cached_property
    def textbook_units(self) -> tuple[Array, Array]:
        """Per term, the mean that the textbook leaves in, and its scale: it standardises only numbers."""
        problem = self.problem
        numeric = (problem.columns > 0) & (problem.columns < problem.basis.target)
        spreads = problem.spreads[problem.columns]
        offsets = np.where(numeric, 0, problem.centres[problem.columns])
        return offsets, problem.live / np.where(numeric & (spreads > 0), spreads, 1)
