"""The slopes: least squares on what the absorbed effects leave of the terms and the target."""

from dataclasses import dataclass, replace

import numpy as np

from lrpipe.arrays import Array
from lrpipe.compute import progress
from lrpipe.data.dataset import Dataset
from lrpipe.data.reducers import Mapped
from lrpipe.fitting.absorbed.panel import Panel, Singletons
from lrpipe.fitting.absorbed.projection import project
from lrpipe.fitting.absorbed.rows import Demeaning, Products
from lrpipe.fitting.problem import Problem
from lrpipe.fitting.solvers.solver import Solution
from lrpipe.linalg.absorbed import Effect
from lrpipe.linalg.factorisation import ALIASED, cholesky

CANCELLED = 1e-3  # if so small a share of a column's norm is left, the sums have too few digits for it


@dataclass(frozen=True, eq=False)
class Within:
    problem: Problem  # whose moments have lost what the effects explain
    solution: Solution
    columns: Array  # of the basis: the terms but the intercept, and then the target
    demeaning: Demeaning  # of those
    steps: int
    converged: bool
    singletons: Singletons
    stand_ins: Array


def solve_within(problem: Problem, dataset: Dataset) -> Within:
    moments = problem.moments
    basis = problem.basis
    assert moments.absorbed is not None
    columns = np.append(problem.columns[1:], basis.target)
    is_live = np.append(problem.live[1:], True)
    centring = np.eye(basis.size + 1)[:, columns]
    centring[0] = -problem.centres[columns]
    centring *= is_live
    products = problem.products(moments, columns)
    with progress.activity("Absorbing effects", None):
        panel = Panel.of(moments.absorbed)
        projection = project(panel, lambda sums: sums @ centring, products.diagonal(), dataset.engine.plan)
        singletons = panel.singletons(basis.target)
    del panel
    effects = tuple(
        Effect(each.keys, np.empty(0), each.sums[:, -1].astype(np.int64), each.labels)
        for each in moments.absorbed.levels
    )
    demeaning = Demeaning(basis, centring[:-1], effects, projection.effects)

    norms = np.sqrt(np.maximum(products.diagonal(), 0)) * is_live
    left = products - projection.explained
    if dataset.has_rows and len(cholesky(left, norms, CANCELLED).kept) < len(cholesky(products, norms).kept):
        left = dataset.reduce("Refining", Mapped(demeaning, Products()))
    gram = moments.gram.copy()
    gram[np.ix_(columns, columns)] = left + (gram[np.ix_(columns, columns)] - products)
    # A term that is left as rounding must not seem to be a column of its own.
    aliased = 1 + np.setdiff1d(np.arange(len(left) - 1), cholesky(left[:-1, :-1], norms[:-1]).kept)
    within = problem.without(aliased).with_moments(replace(moments, gram=gram, absorbed=None))
    beta = within.factorisation.solve(within.right)
    linear = problem.linear(beta)
    contrast = np.append(-beta[1:], 1)

    fitted = []
    for effect, levels, parts in zip(effects, moments.absorbed.levels, projection.effects):
        values = parts @ contrast
        fitted.append(replace(effect, values=values - values @ levels.sums[:, 0] / problem.weight))
    squares = max(0.0, float(contrast @ left @ contrast))
    solution = Solution(replace(linear, effects=tuple(fitted)), squares, aliased, within.factorisation)
    is_left = left.diagonal() > (ALIASED * norms) ** 2
    stand_ins = problem.columns[aliased[is_left[aliased - 1]]]
    return Within(within, solution, columns, demeaning, projection.steps, projection.converged, singletons, stand_ins)
