"""What the searches for Huber's optimum and for a quantile share: the start, the passes and the penalty."""

import math
from typing import NamedTuple

import numpy as np

from lrpipe.arrays import Array
from lrpipe.compute.memory import reduced_bytes
from lrpipe.data.dataset import Dataset
from lrpipe.data.reducers import RandomRows
from lrpipe.fitting.losses.reduced import Coordinates, Kinks, Reduced, Squares
from lrpipe.fitting.losses.screening import REACH, Chances, Screen, leverages
from lrpipe.fitting.problem import Problem
from lrpipe.fitting.solvers.exact import factorise, is_ill_conditioned
from lrpipe.fitting.solvers.solver import Solver
from lrpipe.linalg.block import Block
from lrpipe.linalg.linear import Linear

KEPT_ROWS = 40_000
KEPT_ROWS_PER_TERM = 400
MOST_PASSES = 60
RESOLUTION = 1e-12  # of a residual, as a share of the target's size


class Reduction(NamedTuple):
    reduced: Reduced
    screen: Screen
    stands_for: Array  # (rows,): each kept row's weight, with that of the rows that it was sampled from
    is_sampled: Array  # (rows,), false for those that were sure to be kept
    within_median: float


class Search:
    def __init__(self, problem: Problem, dataset: Dataset, solver: Solver) -> None:
        self.problem = problem
        self.solver = solver
        self.kept_rows = max(KEPT_ROWS, KEPT_ROWS_PER_TERM * len(problem))
        rows = min(problem.moments.rows, self.kept_rows)
        dataset.engine.plan.require(reduced_bytes(rows, problem.basis.dense), f"--loss {problem.design.loss}")
        self.pilot = dataset.pilot(self.kept_rows)
        self.dataset = self.pilot if len(self.pilot.block) == problem.moments.rows else dataset
        self.is_direct = len(self.pilot.block) == problem.moments.rows <= self.kept_rows
        self.is_rooted = not solver.alpha and is_ill_conditioned(problem)
        self.factorisation = None if solver.alpha else factorise(problem, self.dataset)
        self.coordinates = Coordinates(problem, self.factorisation)
        self.metric = leverages(problem)
        self.rows = problem.basis.admit(self.pilot.block)
        self.resolution = RESOLUTION * (typical_size(self.rows.target, 0.0) or 1.0)

    def residuals(self, linear: Linear) -> Array:
        """Of the pilot's rows."""
        return -linear.residuals(self.rows)

    def first_rows(self) -> tuple[Linear, Reduced]:
        """A constant to start from, and the problem of a sample, or of all rows if they are few."""
        share = 1.0 if self.is_direct else min(1.0, self.kept_rows / len(self.rows))
        [rows] = RandomRows(share).of(self.rows)
        start = self.problem.constant(float(np.median(rows.target - rows.offset)) * self.problem.design.intercept)
        weights = rows.weights_or_ones()
        weights = weights if self.is_direct else weights * self.problem.weight / weights.sum()
        matrix = self.coordinates.matrix(rows)
        codes = self.problem.basis.admit(rows).codes
        no_pull = np.zeros(self.coordinates.size)
        return start, Reduced(
            matrix, -start.residuals(rows), weights, no_pull, None, codes, self.coordinates.lift(no_pull)
        )

    def first_move(self, is_warm: bool) -> float:
        """How far the predictions of a start are from those of the optimum, in typical residuals."""
        return 2 * math.sqrt(len(self.problem) / (self.problem.moments.rows if is_warm else self.kept_rows))

    def reduce(self, linear: Linear, kinks: Kinks, median: float, scale: float, move: float, seed: int) -> Reduction:
        """One pass. `move` is how far the predictions are expected to, and `scale` a typical residual."""
        problem = self.problem
        reach = REACH * move * math.sqrt(problem.moments.rows / len(problem))
        leverage = problem.basis.squared_norms(self.rows, self.metric) * self.rows.weights_or_ones()
        chances = Chances(kinks, median, scale, reach, np.empty(0))
        chances = chances.calibrated(
            self.residuals(linear), leverage, self.kept_rows / problem.moments.rows, len(problem)
        )
        screen = Screen(problem.moments.outline(), linear, self.metric, chances, self.is_rooted, seed)
        screened = self.dataset.reduce("Screening rows", screen)
        rows = Block.join(screened.blocks)
        kept = np.concatenate(screened.chances)
        stands_for = rows.weights / kept
        is_summed = (kinks.zones(rows.target) == 1) & (kept < 1)
        reduced = Reduced(
            matrix=self.coordinates.matrix(rows),
            residuals=rows.target.copy(),
            weights=stands_for * ~is_summed,
            pull=self.coordinates.project(screened.pull),
            inside=self.coordinates.squares(screened.inside[0]) if screened.inside else None,
            codes=problem.basis.admit(rows).codes,
            sums=screened.pull,
        )
        return Reduction(reduced, screen, stands_for, kept < 1, screened.within_median)

    def ridge(self, linear: Linear) -> Squares | None:
        """The penalty on the sum of the loss, as a function of the step from `linear`."""
        if not self.solver.alpha:
            return None
        problem = self.problem
        strengths = np.zeros(problem.basis.size)
        strengths[problem.columns] = problem.penalty_scales(self.solver.penalty.standardize) ** 2
        strengths *= self.solver.alpha * problem.weight
        project = self.coordinates.project
        return Squares(project(project(np.diag(strengths)).T), -project(strengths * linear.theta))

    def moved(self, linear: Linear, step: Array) -> tuple[Linear, float]:
        """And the root mean square of the move in the pilot's predictions."""
        reached = self.problem.moved(linear, self.coordinates.lift(step))
        return reached, float(np.sqrt(np.mean((reached.predict(self.rows) - linear.predict(self.rows)) ** 2)))


def typical_size(values: Array, resolution: float) -> float:
    """The median size of those that are not 0, or 0."""
    sizes = np.abs(values)
    sizes = sizes[sizes > resolution]
    return float(np.median(sizes)) if len(sizes) else 0.0


def weighted_quantile(values: Array, weights: Array, below: float) -> float:
    """The value that has `below` of the weight under it. Between two values, their mean."""
    order = np.argsort(values)
    rounding = 1e-13 * weights.sum()
    ends = np.searchsorted(np.cumsum(weights[order]), [below - rounding, below + rounding])
    return float(values[order[np.minimum(ends, len(order) - 1)]].mean())
