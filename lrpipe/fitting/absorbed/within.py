"""The slopes: least squares on what the absorbed effects leave of the terms and the target."""

from dataclasses import dataclass, replace

import numpy as np

from lrpipe.arrays import Array
from lrpipe.compute import progress
from lrpipe.data.dataset import Dataset
from lrpipe.fitting.absorbed.panel import Panel, Singletons
from lrpipe.fitting.absorbed.projection import Projection, project
from lrpipe.fitting.problem import Problem
from lrpipe.fitting.solvers.solver import Solution
from lrpipe.linalg.absorbed import Effect
from lrpipe.linalg.factorisation import cholesky

EXPLAINED = 1e-5  # a term is aliased if the effects and earlier terms leave less than this share of its norm


@dataclass(frozen=True, eq=False)
class Within:
    problem: Problem  # whose moments have lost what the effects explain
    solution: Solution
    columns: Array  # of the basis: the terms but the intercept, and then the target
    projection: Projection  # of those, centred
    singletons: Singletons
    stand_ins: Array


def solve_within(problem: Problem, dataset: Dataset) -> Within:
    moments = problem.moments
    basis = problem.basis
    assert moments.absorbed is not None
    columns = np.append(problem.columns[1:], basis.target)
    centring = np.eye(basis.size + 1)[:, columns]
    centring[0] = -problem.centres[columns]
    centring *= np.append(problem.live[1:], True)
    products = problem.products(moments, columns)
    with progress.activity("Absorbing effects", None):
        panel = Panel.of(moments.absorbed)
        projection = project(panel, lambda sums: sums @ centring, products.diagonal(), dataset.engine.plan)
        singletons = panel.singletons(basis.target)

    # A term that is left as rounding must not seem to be a column of its own.
    left = (products - projection.explained)[:-1, :-1]
    kept = cholesky(left, np.sqrt(np.maximum(products.diagonal()[:-1], 0)) * problem.live[1:], EXPLAINED).kept
    gram = moments.gram.copy()
    gram[np.ix_(columns, columns)] -= projection.explained
    aliased = 1 + np.setdiff1d(np.arange(len(left)), kept)
    within = problem.without(aliased).with_moments(replace(moments, gram=gram, absorbed=None))
    beta = within.factorisation.solve(within.right)
    linear = problem.linear(beta)
    squares = linear.squared_error(within.moments)

    effects = []
    for levels, parts in zip(moments.absorbed.levels, projection.effects):
        values = parts @ np.append(-beta[1:], 1)
        values -= values @ levels.sums[:, 0] / problem.weight
        effects.append(Effect(levels.keys, values, levels.sums[:, -1].astype(np.int64), levels.labels))
    solution = Solution(replace(linear, effects=tuple(effects)), squares, aliased, within.factorisation)
    is_left = left.diagonal() > EXPLAINED**2 * products.diagonal()[:-1]
    return Within(within, solution, columns, projection, singletons, problem.columns[aliased[is_left[aliased - 1]]])
