"""Ridge, lasso and elastic net from the moments, for one alpha or a path of them."""

from typing import NamedTuple

import numpy as np

from lrpipe.arrays import Array
from lrpipe.fitting.problem import Problem
from lrpipe.fitting.solvers.solver import Solution, Solver
from lrpipe.kernels.coordinate_descent import coordinate_descent
from lrpipe.linalg.factorisation import cholesky
from lrpipe.linalg.linear import Linear
from lrpipe.model.fitted import Descent
from lrpipe.options.groups import Penalty

PATH_LENGTH = 100
SWEEP_TOLERANCES = (1e-10, 1e-14, 1e-18, *[1e-26] * 30)  # for each round of coordinate descent
DUALITY_GAP = 1e-9  # proves an optimum, as a share of its cost


class Optimum(NamedTuple):
    beta: Array  # (terms,)
    aliased: Array  # positions of terms
    proved: bool


class Quadratic:
    """The cost as a function of the penalised coefficients, in the units in which they are penalised."""

    def __init__(
        self, problem: Problem, penalty: Penalty, scaled_as: Problem | None = None, origin: Array | None = None
    ) -> None:
        """For working rows, `scaled_as` has their own weights, and `origin` the coefficients that they start from."""
        scales = (scaled_as or problem).penalty_scales(penalty.standardize)
        self.problem = problem
        self.l1_ratio = penalty.l1_ratio
        self.free = np.flatnonzero((scales > 0) & problem.live)
        self.scales = scales[self.free]
        self.gram = problem.gram_of(self.free) / np.multiply.outer(self.scales, self.scales * problem.weight)
        self.right = problem.right[self.free] / (self.scales * problem.weight)
        if origin is not None:
            self.right += self.gram @ (origin[self.free] * self.scales)
        self.variance = problem.moments.target_squares(problem.moments.target_mean) / problem.weight

    def grid(self) -> Array:
        """From a penalty that leaves nothing to one that hardly matters."""
        if self.l1_ratio:
            top = np.abs(self.right).max(initial=0) / self.l1_ratio or 1.0
            return np.geomspace(top, top * 1e-5 * self.l1_ratio, PATH_LENGTH)
        diagonal = self.gram.diagonal() if len(self.free) else np.ones(1)
        return np.geomspace(1e3 * diagonal.max(), 1e-7 * diagonal.min(), PATH_LENGTH)

    def path(self, alphas: Array) -> Array:
        """A column of coefficients over all terms for each alpha."""
        if self.l1_ratio:
            current = np.zeros(len(self.free))
            columns = np.array([self._descend(alpha, current, SWEEP_TOLERANCES[0]).copy() for alpha in alphas]).T
        else:
            values, vectors = np.linalg.eigh(self.gram)
            columns = vectors @ ((vectors.T @ self.right)[:, None] / np.add.outer(np.maximum(values, 0), alphas))
        betas = np.zeros((len(self.problem), len(alphas)))
        betas[self.free] = columns / self.scales[:, None]
        return betas

    def solve(self, alpha: float, start: Array | None = None) -> Optimum:
        aliased = np.flatnonzero(~self.problem.live)
        proved = True
        if self.l1_ratio:
            current = np.zeros(len(self.free)) if start is None else start[self.free] * self.scales
            found, proved = self._solve_lasso(alpha, current)
        else:
            factor = cholesky(self.gram + alpha * np.eye(len(self.free)))
            found = factor.solve(self.right)
            aliased = np.union1d(aliased, np.delete(self.free, factor.kept))  # a penalty may be too slight to help
        beta = np.zeros(len(self.problem))
        beta[self.free] = found / self.scales
        return Optimum(beta, aliased, proved)

    def _penalties(self, alpha: float) -> tuple[float, float]:
        return alpha * self.l1_ratio, alpha * (1 - self.l1_ratio)

    def _descend(self, alpha: float, beta: Array, tolerance: float) -> Array:
        """One round of coordinate descent, in place."""
        coordinate_descent(self.gram, self.right, *self._penalties(alpha), beta, tolerance * self.variance)
        return beta

    def _solve_lasso(self, alpha: float, beta: Array) -> tuple[Array, bool]:
        l1, l2 = self._penalties(alpha)
        for tolerance in SWEEP_TOLERANCES:
            self._descend(alpha, beta, tolerance)
            if (exact := self._on_support(beta, l1, l2)) is not None:
                return exact, True
            if tolerance == SWEEP_TOLERANCES[-1] and self._gap_is_closed(beta, l1, l2):
                return beta, True
            if tolerance != SWEEP_TOLERANCES[0]:
                self._shrink_support(beta, l1, l2)
        return beta, self._gap_is_closed(beta, l1, l2)

    def _shrink_support(self, beta: Array, l1: float, l2: float) -> None:
        """Newton steps in place, each cut short where a coefficient reaches zero and leaves the support.

        Coordinate descent takes for ever to move an effect between near-duplicates. This does it in one step.
        """
        while len(active := np.flatnonzero(beta)):
            current = beta[active]
            block = self.gram[np.ix_(active, active)] + l2 * np.eye(len(active))
            downhill = self.right[active] - block @ current - l1 * np.sign(current)
            step = cholesky(block + 1e-11 * np.diag(block.diagonal())).solve(downhill)  # damped, as it may be singular
            with np.errstate(divide="ignore"):
                reach = np.where(step * current < 0, -current / step, np.inf)
            beta[active] += min(reach.min(), 1) * step
            if reach.min() >= 1:
                return
            beta[active[reach.argmin()]] = 0

    def _gap_is_closed(self, beta: Array, l1: float, l2: float) -> bool:
        """Whether the duality gap proves `beta` optimal. The dual point is the residual, scaled to be feasible."""
        problem = self.problem
        pull = self.right - self.gram @ beta - l2 * beta
        target = problem.products(problem.moments, np.array([problem.basis.target]))[0, 0] / problem.weight
        squares = max(0.0, target - beta @ (self.right + pull))  # of the residuals, with the ridge's
        scale = l1 / max(np.abs(pull).max(initial=0), l1)
        penalty = l1 * np.abs(beta).sum()
        gap = (1 - scale) ** 2 * squares / 2 + penalty - scale * (beta @ pull)
        return bool(gap <= DUALITY_GAP * (squares / 2 + penalty) + 1e-14 * target)

    def _on_support(self, beta: Array, l1: float, l2: float) -> Array | None:
        """The exact optimum, if `beta` already has the right signs."""
        active = np.flatnonzero(beta)
        exact = np.zeros(len(beta))
        block = self.gram[np.ix_(active, active)] + l2 * np.eye(len(active))
        exact[active] = cholesky(block).solve(self.right[active] - l1 * np.sign(beta[active]))
        slack = np.abs(self.right - self.gram @ exact)[beta == 0]
        return exact if (np.sign(exact) == np.sign(beta)).all() and (slack <= l1 * (1 + 1e-9)).all() else None


def penalty_of(problem: Problem, penalty: Penalty, linear: Linear) -> float:
    scaled = linear.theta[problem.columns] * problem.penalty_scales(penalty.standardize)
    mixed = penalty.l1_ratio * np.abs(scaled).sum() + (1 - penalty.l1_ratio) * (scaled @ scaled) / 2
    return float(penalty.alpha) * float(mixed)


def penalised_step(problem: Problem, penalty: Penalty, linear: Linear, working: Problem, weight: float) -> Solution:
    """The fit to Newton's working rows at `linear`, with the penalty on where that step ends.

    `weight` is that of the rows themselves.
    """
    beta = linear.theta[problem.columns]
    quadratic = Quadratic(working, penalty, scaled_as=problem, origin=beta)
    free = quadratic.free
    found = quadratic.solve(float(penalty.alpha) * weight / working.weight, beta)
    step = np.zeros(len(problem))
    step[free] = found.beta[free] - beta[free]
    return Solution(working.linear(step), 0.0, found.aliased, alpha=float(penalty.alpha))


def solve_penalised(problem: Problem, solver: Solver) -> Solution:
    alpha = solver.alpha
    start = problem.beta(solver.start.theta) if solver.start else None
    beta, aliased, proved = Quadratic(problem, solver.penalty).solve(alpha, start)
    linear = problem.linear(beta)
    descent = None if proved else Descent(len(SWEEP_TOLERANCES), False, None, [], [])
    squares = linear.squared_error(problem.moments)
    return Solution(linear, squares, aliased, alpha=alpha, descent=descent)
