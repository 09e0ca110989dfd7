"""Fits to some of the rows, for models whose moments do not give them: real ones to few rows, and one step for many."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lrpipe.arrays import Array
from lrpipe.data.dataset import Dataset
from lrpipe.design.family import Family
from lrpipe.fitting.families import fit as families
from lrpipe.fitting.families.separation import for_prediction
from lrpipe.fitting.families.steps import smoothed_step
from lrpipe.fitting.problem import Problem, problem_of
from lrpipe.fitting.solvers.penalised import penalised_step
from lrpipe.fitting.solvers.solver import Solver
from lrpipe.fitting.working import Expansion, Local, WorkingDataset, with_prior
from lrpipe.linalg.linear import Linear

REFITTED_ROWS = 20_000
REFITTED_ROWS_PER_TERM = 50
LEAST_CURVATURE = 0.7  # of a loss at a level's rows, as a share of the mean


def refitted_rows(terms: int) -> int:
    """Beyond so many rows, a fit to other rows is close enough that one Newton step reaches it."""
    return max(REFITTED_ROWS, REFITTED_ROWS_PER_TERM * terms)


def optimum_of(
    dataset: Dataset, solver: Solver, problem: Problem | None = None
) -> tuple[Linear, WorkingDataset, Family]:
    """The fit, its last expansion, and the family that scores it."""
    problem = problem or problem_of(dataset, solver.penalty, is_part=True)
    if dataset.design.loss == "squared":
        optimum = families.optimum_of(problem, dataset, solver)
        ordinary, theta = for_prediction(problem, optimum)
        return ordinary.linear_at(theta), optimum.last.working, dataset.design.family
    from lrpipe.fitting.losses import fit as losses  # which imports scipy.sparse

    working, family = losses.optimum_of(problem, dataset, solver)
    return problem.linear_at(working.linear.theta), working, family


class OneStep(NamedTuple):
    """Fits and scores by an expansion about the fit to all rows."""

    problem: Problem
    solver: Solver
    bias: Array  # (columns of the basis,): in the scores, for each unit of weight

    @classmethod
    def about(cls, problem: Problem, solver: Solver, whole: Expansion) -> "OneStep":
        """At a kink a row may have any score between two, so those of a quantile fit need not sum as they should."""
        bias = np.zeros(problem.basis.size)
        if problem.design.loss == "quantile":
            strengths = solver.alpha * problem.penalty_scales(solver.penalty.standardize) ** 2
            bias = whole.total.scores / whole.total.weight
            bias[problem.columns] -= strengths * whole.linear.theta[problem.columns]
            bias[problem.basis.target] = 0
        return cls(problem, solver, bias)

    def _local(self, rows: Dataset) -> Local:
        assert isinstance(rows, Expansion)
        local = rows.total
        if not self.bias.any():
            return local
        gram = local.moments.gram.copy()
        gram[self.problem.basis.target] -= local.weight * self.bias
        gram[:, self.problem.basis.target] -= local.weight * self.bias
        return local._replace(moments=replace(local.moments, gram=gram))

    def working(self, rows: Dataset) -> Problem:
        """A loss bends only at few rows. A rare level may have none of them, and its step would then be endless."""
        moments = self.problem.moments
        least = 0.0 if self.problem.design.loss == "squared" else LEAST_CURVATURE * moments.tally[:, 2] / moments.weight
        return self.problem.with_moments(with_prior(self._local(rows), least))

    def fit(self, rows: Dataset) -> list[Linear]:
        assert isinstance(rows, Expansion)
        working = self.working(rows)
        if working.basis.splines:
            step = smoothed_step(self.solver, rows, working).linear.theta
        elif self.solver.alpha:
            step = penalised_step(
                self.problem, self.solver.penalty, rows.linear, working, rows.total.weight
            ).linear.theta
        else:
            step = working.theta(working.factorisation.solve(working.right))
        return [replace(rows.linear, theta=rows.linear.theta + step * (np.arange(len(step)) != working.basis.target))]

    def mean_deviance(self, linear: Linear, rows: Dataset) -> float:
        assert isinstance(rows, Expansion)
        local = self._local(rows)
        return local.deviance_after(linear.theta - rows.linear.theta) / local.weight
