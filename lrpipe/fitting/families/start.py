"""Where the iterations of a family begin. A good start spares passes, and changes no result."""

import math

import numpy as np

from lrpipe.arrays import Array
from lrpipe.data.dataset import Dataset, InMemoryDataset
from lrpipe.fitting.problem import Problem
from lrpipe.fitting.solvers.objective import Gradient
from lrpipe.fitting.working import WorkingDataset
from lrpipe.linalg.factorisation import cholesky
from lrpipe.linalg.linear import Linear

DAMPED_STEPS = 25
ROWS_PER_TERM = 20  # for a sample's fit to help
CERTAIN = 40.0  # a level without events starts with the others' information, divided by exp of this
FAR = 15.0


def typical_effect(effects: Array, rows: Array) -> float:
    return float(np.quantile(effects, 0.5, weights=rows, method="inverted_cdf")) if rows.any() else 0.0


def level_rows(problem: Problem) -> Array:
    """(columns of the basis,): how many rows each level has."""
    return np.concatenate([np.zeros(problem.basis.dense), problem.moments.tally[:, 0]])


def damped_fit(problem: Problem, rows: InMemoryDataset, start: Linear, ridge: Array | float = 0.0) -> Linear:
    """The fit to some rows, with about one more row of belief in no effect: few rows may be separated.

    `ridge` is a further penalty on the mean cost, by term.
    """
    working = WorkingDataset(problem, rows, start)
    total = working.total
    unit = (
        total.deviance / total.moments.rows if problem.design.family.has_dispersion else total.weight / len(rows.block)
    )
    damping = problem.spreads[problem.columns] ** 2 * (problem.columns > 0) + 0.5 * (
        problem.columns >= problem.basis.dense
    )
    damping = damping * unit + ridge * total.weight
    best = start
    least = math.inf
    step = np.zeros(len(problem))
    for _ in range(DAMPED_STEPS):
        beta = working.linear.theta[problem.columns]
        cost = working.total.deviance + damping @ beta**2
        if cost < least:
            best = working.linear
            least = cost
            gram = problem.products(working.moments, problem.columns) + np.diag(damping)
            downhill = problem.project(working.total.scores) - damping * beta
            step = cholesky(gram * np.multiply.outer(problem.live, problem.live)).solve(downhill)
            if step @ downhill < min(1e-4, 0.1 * len(problem) / len(rows.block)) * cost:
                return problem.moved(best, problem.lift(step))
        else:
            step /= 2
        working = WorkingDataset(problem, rows, problem.moved(best, problem.lift(step)))
    return best


def from_sample(problem: Problem, dataset: Dataset, null: Linear, ridge: Array | float = 0.0) -> Linear:
    """The fit to the pilot, where that has rows enough."""
    if not problem.moments.complete or problem.design.family.link == "identity":
        return null
    pilot = dataset.pilot()
    return damped_fit(problem, pilot, null, ridge) if len(pilot.block) >= ROWS_PER_TERM * len(problem) else null


def certain_levels(problem: Problem, dataset: Dataset) -> Array:
    """(columns of the basis,): -1 for a level whose rows all have the least possible target, 1 for the greatest."""
    basis = problem.basis
    moments = problem.moments
    signs = np.zeros(basis.size)
    if not problem.plain_factors or problem.design.family.link == "identity" or moments.low[basis.layout.target] > 0:
        return signs
    target = np.eye(1, basis.size, basis.target)[0]
    sums = moments.gram[basis.target] if moments.complete else dataset.reduce("Counting", Gradient(basis, target))[0]
    for levels in problem.plain_factors:
        weights = moments.sums[levels]
        means = sums[levels] / np.where(weights > 0, weights, np.nan)
        signs[levels] -= means < 1e-12 * moments.target_mean
        signs[levels] += (means > 1 - 1e-12) & (problem.design.family.link == "logit")
    return signs


def adopted(problem: Problem, linear: Linear, certain: Array, penalised: bool) -> Linear:
    """Any model as a start. Levels that are `certain` go to where Newton's method would take them in as many steps."""
    theta = linear.on(problem.basis)
    rows = level_rows(problem) * (certain == 0)
    depth = CERTAIN / min(1.0, max(2 - problem.design.family.power, 0.2))
    for levels in problem.plain_factors if problem.design.family.link != "identity" else ():
        effects = theta[levels]
        typical = typical_effect(effects, rows[levels])
        is_reset = (np.abs(effects - typical) > FAR) | (certain[levels] != 0)  # it may have been certain before
        effects[is_reset] = typical + depth * certain[levels][is_reset]
    return problem.in_terms(theta, penalised)


def better_start(problem: Problem, dataset: Dataset, earlier: Linear, fresh: Linear) -> Linear:
    """The model before, unless it fits the pilot worse than chance explains."""
    if not problem.moments.complete:
        return earlier
    pilot = dataset.pilot()
    theirs, ours = (WorkingDataset(problem, pilot, each).total.deviance for each in (earlier, fresh))
    return earlier if theirs <= ours * (1.01 + 4 * len(problem) / len(pilot.block)) else fresh
