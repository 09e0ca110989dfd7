"""Newton's method for a family: which steps are taken, when they end, and which terms have no finite estimate."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lrpipe.arrays import Array
from lrpipe.compute import progress
from lrpipe.data.dataset import Dataset, pilot_rows
from lrpipe.errors import Unlearnable
from lrpipe.fitting.families.start import ROWS_PER_TERM, level_rows, typical_effect
from lrpipe.fitting.families.steps import Point, point_at
from lrpipe.fitting.problem import Problem
from lrpipe.fitting.solvers.penalised import penalty_of
from lrpipe.fitting.solvers.solver import Smoothing, Solver
from lrpipe.fitting.working import WorkingDataset
from lrpipe.linalg.linear import Linear

MOST_STEPS = 100
MOST_HALVINGS = 30
MOST_INNER_STEPS = 5000  # of conjugate gradient, in all
SMOOTHING_STEPS = 20  # the smoothing may go round in circles, so after these it stays
MANY_ROWS = 1_000_000
LONGEST_STEP = 10.0  # in η, as a root mean square
LONGEST_LEVEL_STEP = 4.0
DECAY = 1.5  # with each step, separated rows lose e times their information, and their terms' variances gain as much
RUNAWAY = 0.5  # a term that moves η by this much when the deviance no longer falls has no finite estimate


class Optimum(NamedTuple):
    linear: Linear
    last: Point  # from which the last step was taken
    deviance: float
    separated: Array  # (terms,), true for those without a finite estimate
    costs: list[float]  # at each point, with the penalty
    epochs: int
    converged: bool
    runaway: Array | bool = False  # (columns of the basis,): those of the separated terms that were still moving


def _reaches(problem: Problem) -> Array:
    """(columns of the basis,): how far η can move when each coefficient does by 1."""
    basis = problem.basis
    moments = problem.moments
    reaches = np.ones(basis.size)
    reaches[basis.numbers] = np.where(moments.low < moments.high, moments.high - moments.low, 0)
    rows, _, squares = moments.tally.T
    sizes = np.append(np.zeros(basis.dense), np.sqrt(squares * moments.rows / (np.maximum(rows, 1) * moments.weight)))
    for f, multiplier in enumerate(basis.layout.multipliers):
        if multiplier >= 0:
            reaches[basis.levels(f)] = sizes[basis.levels(f)]
    return reaches


def _settled(problem: Problem) -> float:
    """The size of a last step in η. It is still taken, which leaves its square. Standard errors are off by it."""
    rows = problem.moments.rows
    size = 1e-8 if rows <= pilot_rows(problem.design) else 1e-7 if rows < MANY_ROWS else 1e-4
    return size * (problem.spreads[problem.basis.target] if problem.design.family.link == "identity" else 1.0)


def _without_estimate(problem: Problem, dead: Array) -> Array:
    """(terms,): the dead ones, and those that are measured from a dead baseline."""
    basis = problem.basis
    design = problem.design
    is_term = np.isin(np.arange(basis.size), problem.columns)
    unknown = dead.copy()
    for f, factor in enumerate(design.factors):
        if (dead & ~is_term)[basis.levels(f)].any() and len(factor.categories) == 1:
            unknown[basis.levels(f)] = True
            unknown[0] |= factor.multiplier is None
            unknown[[1 + j for j, number in enumerate(design.numeric) if number.expr == factor.multiplier]] = True
    return unknown[problem.columns]


@dataclass(frozen=True, eq=False)
class Newton:
    problem: Problem
    dataset: Dataset
    solver: Solver

    @property
    def _is_linear(self) -> bool:
        return self.problem.design.family.link == "identity"

    @property
    def _may_separate(self) -> bool:
        return not self._is_linear and not self.solver.alpha

    def certain_terms(self, point: Point) -> Array:
        """(terms,): those that are separated by levels with a certain outcome."""
        return _without_estimate(self.problem, point.dead & self._may_separate)

    def cost(self, working: WorkingDataset, smoothing: Smoothing | None = None) -> float:
        penalty = penalty_of(self.problem, self.solver.penalty, working.linear)
        if smoothing:
            penalty += smoothing.ridge @ working.linear.theta[self.problem.columns] ** 2 / (2 * self.problem.weight)
        return working.total.deviance / (2 * self.problem.weight) + penalty

    def _scale(self, first: Point) -> float:
        """A deviance that counts as large: the first, or that of a 10% error if the start is already perfect."""
        family = self.problem.design.family
        mean = self.problem.moments.target_mean
        floor = (
            0.0 if self._is_linear else family.deviance(np.array([mean]), np.array([family.predictor(mean) + 0.1]))[0]
        )
        return max(first.working.total.deviance, float(floor) * self.problem.weight)

    def maximise(self, start: Linear) -> Optimum:
        """The maximum of the penalised likelihood, or as near as the solver's epochs come."""
        problem = self.problem
        reaches = _reaches(problem)
        settled = _settled(problem)
        left = self.solver.options.epochs or (MOST_STEPS if problem.moments.complete else MOST_INNER_STEPS)
        epochs = 0
        costs = []
        was_flat = False
        with progress.activity("Training", None) as activity:
            point = previous = point_at(problem, self.solver, WorkingDataset(problem, self.dataset, start), left)
            scale = self._scale(point)
            while True:
                deviance = point.working.total.deviance
                costs.append(self.cost(point.working))
                epochs += max(1, point.inner_steps)
                activity.detail = f"step {len(costs)}, deviance {deviance:.8g}"
                moves = np.abs(point.step) * reaches * ~point.dead
                size = math.sqrt(point.decrement / point.problem.weight)
                is_flat = point.decrement <= 1e-10 * min(scale / problem.moments.rows * 100, deviance + scale * 1e-3)
                is_last = (size <= settled and moves.max() <= 30 * settled and point.is_solved) or (
                    is_flat and was_flat
                )
                if is_last or epochs >= left:
                    break
                following = self._next(point, size, reaches, left - epochs, len(costs) >= SMOOTHING_STEPS)
                # Separation can leave so few rows with any information that a term seems aliased.
                if len(following.solution.aliased) > len(point.solution.aliased):
                    is_last = point.decrement <= 1e-4 * scale
                    break
                was_flat = is_flat
                previous, point = point, following
        if not is_last and self.solver.name == "exact":
            raise Unlearnable("Newton's method does not converge. Look for wild values, or use fewer terms.")
        separated = (moves[problem.columns] > RUNAWAY) & is_last & self._may_separate
        if separated.any() and point.solution.factorisation:
            separated |= point.variances > DECAY * previous.variances
        separated[problem.bends] = False
        runaway = np.isin(np.arange(problem.basis.size), problem.columns[separated])
        separated |= self.certain_terms(point)
        if is_last:
            linear = problem.moved(point.linear, point.step)
            return Optimum(linear, point, point.next_deviance, separated, costs, epochs, point.is_solved, runaway)
        working = self._lower(point, size, reaches)
        return Optimum(
            working.linear, point, working.total.deviance, separated, [*costs, self.cost(working)], epochs, False
        )

    def _next(self, point: Point, size: float, reaches: Array, most_steps: int, is_late: bool) -> Point:
        solver = self.solver
        if smoothing := point.solution.smoothing:
            solver = replace(solver, strengths=smoothing.strengths, keeps_strengths=solver.keeps_strengths or is_late)
        return point_at(self.problem, solver, self._lower(point, size, reaches), most_steps)

    def _lower(self, point: Point, size: float, reaches: Array) -> WorkingDataset:
        smoothing = point.solution.smoothing
        before = self.cost(point.working, smoothing)
        for linear in self._candidates(point, size, reaches):
            working = WorkingDataset(self.problem, self.dataset, linear)
            if self.cost(working, smoothing) <= before * (1 + 1e-11) and np.isfinite(working.moments.gram).all():
                return working
        raise Unlearnable("Newton's method cannot lower the deviance. Look for wild values, or use fewer terms.")

    def _candidates(self, point: Point, size: float, reaches: Array) -> Iterator[Linear]:
        """An improved step, if there is one; then the plain one, halved again and again."""
        problem = self.problem
        length = 1.0 if self._is_linear else min(1.0, LONGEST_STEP / max(size, 1e-300))
        if length == 1 and not self._is_linear:
            limited = self._limited(point.step)
            if (limited != point.step).any():
                yield problem.in_terms(point.linear.theta + limited, bool(self.solver.alpha))
            elif (correction := self._correction(point, reaches)) is not None:
                yield problem.moved(point.linear, point.step + correction)
        for halvings in range(MOST_HALVINGS):
            yield problem.moved(point.linear, length / 2**halvings * point.step)

    def _limited(self, step: Array) -> Array:
        """A rare level can overshoot by far, and the gain on all other rows would hide that."""
        limited = step.copy()
        rows = level_rows(self.problem)
        for levels in self.problem.plain_factors:
            typical = typical_effect(step[levels], rows[levels])
            limited[levels] = np.clip(step[levels], typical - LONGEST_LEVEL_STEP, typical + LONGEST_LEVEL_STEP)
        return limited

    def _correction(self, point: Point, reaches: Array) -> Array | None:
        """The next step, as the pilot foretells it from the error of the quadratic model there. It saves a pass."""
        problem = self.problem
        factorisation = point.solution.factorisation
        if factorisation is None or problem.moments.rows <= pilot_rows(problem.design):
            return None
        pilot = self.dataset.pilot()
        if len(pilot.block) < ROWS_PER_TERM * len(problem):
            return None
        ends = point.linear, problem.moved(point.linear, point.step)
        before, after = (WorkingDataset(problem, pilot, linear).total for linear in ends)
        error = (after.scores - before.scores + before.moments.gram @ point.step) * problem.weight / before.weight
        correction: Array = point.problem.lift(factorisation.solve(point.problem.project(error))) * ~point.dead
        is_slight = (np.abs(correction) * reaches).max() < (np.abs(point.step) * reaches * ~point.dead).max() / 2
        return correction if is_slight else None
