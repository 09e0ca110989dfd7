"""A family by stochastic descent, or by the textbook's batch update."""

import math

import numpy as np

from lrpipe.arrays import Array
from lrpipe.data.dataset import Dataset
from lrpipe.data.reducers import Reducer
from lrpipe.design.family import Family
from lrpipe.fitting.families.newton import Newton, Optimum
from lrpipe.fitting.families.steps import point_at
from lrpipe.fitting.problem import Problem
from lrpipe.fitting.solvers import full_batch, stochastic
from lrpipe.fitting.solvers.monitor import Monitor
from lrpipe.fitting.solvers.objective import Objective
from lrpipe.fitting.solvers.solver import Solver
from lrpipe.fitting.working import WorkingDataset
from lrpipe.linalg.block import Block
from lrpipe.linalg.linear import Linear
from lrpipe.model.fitted import Descent


class _Gradient(Reducer[tuple[Array, float]]):
    """That of half the deviance, of shape (columns of the basis,), and the deviance."""

    def __init__(self, family: Family, linear: Linear) -> None:
        self._family = family
        self._linear = linear

    def of(self, block: Block) -> tuple[Array, float]:
        basis = self._linear.basis
        block = basis.admit(block)
        weights = block.weights_or_ones()
        terms = self._family.terms(block.target, self._linear.predict(block))
        with np.errstate(over="ignore", invalid="ignore"):
            return basis.sum_of_rows(block, -weights * terms.score), float(weights @ terms.deviance)

    def merge(self, states: list[tuple[Array, float]]) -> tuple[Array, float]:
        sums, deviances = zip(*states)
        return sum(sums[1:], sums[0]), sum(deviances)


class FamilyObjective(Objective):
    """Half the mean deviance, plus the ridge penalty. The working rows near the optimum give its curvature.

    Without a given rate, costs are divided by the mean information, which makes that curvature about 1.
    """

    def __init__(
        self, problem: Problem, dataset: Dataset, solver: Solver, working: WorkingDataset, start: Linear
    ) -> None:
        total = working.total
        if solver.options.textbook:
            super().__init__(problem, dataset, solver)
        else:
            super().__init__(problem.with_moments(working.moments), working, solver, scaled_as=problem)
        self.dataset = dataset
        self.family = problem.design.family
        self.unit = self.problem.weight / problem.weight
        self._information = total.moments.weight / self.problem.weight
        self._start = start
        if self.family.link != "identity":  # the variance of a working residual, which is large for rare events
            self.noise = max(
                1.0, (total.pearson or total.moments.rows) / total.moments.rows * total.weight / total.moments.weight
            )
        self.baseline = self.from_rows(self.start(None))[0]
        self.floor = max(1e-10 * total.deviance / self.problem.weight, 1e-300)
        self.baseline = max(self.baseline, total.deviance / self.problem.weight / 2)

    def _sums(self, theta: Array) -> tuple[Array, float]:
        linear = Linear(self.problem.basis, theta, np.zeros(self.problem.basis.layout.factors))
        return self.dataset.reduce("Gradient", _Gradient(self.family, linear))

    def at(self, beta: Array) -> tuple[float, Array]:
        return self.from_rows(beta)

    def precondition(self, gradient: Array) -> Array:
        return super().precondition(gradient) / self._information

    def start(self, earlier: Linear | None) -> Array:
        return super().start(None) if self.options.textbook else self.problem.beta(self._start.theta)


def descend_family(
    problem: Problem, dataset: Dataset, solver: Solver, start: Linear, near: Linear
) -> tuple[Optimum, Descent]:
    """`near` is a guess at the optimum. A Newton step from where the descent ends shows how far that is from it."""
    options = solver.options
    objective = FamilyObjective(problem, dataset, solver, WorkingDataset(problem, dataset, near), start)
    if options.stochastic:
        beta, cost, _, state = stochastic.run_epochs(objective, solver)
        monitor = Monitor(1, state)
        epochs = int(state["epoch"])
    else:
        state, monitor = full_batch.run_steps(objective, solver, full_batch.TOLERANCE)
        beta, cost, epochs = state["beta"], float(state["cost"]), int(state["steps"])
    objective.check(cost, 1.5)
    bound = (stochastic.TOLERANCE if options.stochastic else full_batch.TOLERANCE).bound
    linear = Linear.fitted(problem.moments, objective.problem.theta(beta))
    newton = Newton(problem, dataset, solver)
    point = point_at(problem, solver, WorkingDataset(problem, dataset, linear))
    above = point.decrement / (2 * problem.weight)
    least = newton.cost(point.working) - above
    excess = above / least if least > 0 else math.inf
    if excess > bound and not (options.epochs or options.textbook):
        optimum = newton.maximise(linear)
        return optimum, Descent(epochs, optimum.converged, None, *monitor.points(), optimum.epochs)
    separated = newton.certain_terms(point)
    optimum = Optimum(linear, point, point.working.total.deviance, separated, [], epochs, excess <= bound)
    return optimum, Descent(epochs, optimum.converged, excess if excess < 1 else None, *monitor.points())
