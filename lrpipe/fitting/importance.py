"""How much a model's own score rises when it is fitted again without a column of the data."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import linalg

from lrpipe.arrays import Array
from lrpipe.data.dataset import Dataset, InMemoryDataset, pilot_rows
from lrpipe.design.family import Family
from lrpipe.design.features import by_source, features_of, joined
from lrpipe.errors import Unlearnable
from lrpipe.fitting.estimate import Estimate
from lrpipe.fitting.problem import Problem, problem_of
from lrpipe.fitting.refits import optimum_of
from lrpipe.fitting.scores import mean_deviance
from lrpipe.fitting.solvers.penalised import solve_penalised
from lrpipe.fitting.solvers.solver import Solver
from lrpipe.linalg.factorisation import cholesky
from lrpipe.linalg.linear import Linear
from lrpipe.options.groups import Solving

REFITTED_TERMS = 200
REFITTED_CELLS = {"squared": 1_000_000, "huber": 200_000, "quantile": 50_000}  # rows × columns, by loss
SLIGHT_MOVE = 0.03  # in η: up to here the deviance is quadratic
FAR_MOVE = 1.5  # from here on its curvature says little, as when a feature nearly separates the rows
STANDS_IN = 1e-5  # a column can take another's place if this share of its norm lies in that direction


class _Removal(NamedTuple):
    columns: Array  # of the basis
    rise: float  # of the weighted sum of squares
    step: Callable[[], Array]  # over the basis. It takes long to find for every column


class _Quadratic:
    """The penalised cost about its optimum. Under a lasso, each coefficient keeps its sign or stays 0."""

    def __init__(self, problem: Problem, estimate: Estimate, solver: Solver) -> None:
        solution = estimate.solution
        is_family = problem.design.loss == "squared" and estimate.expansion is not None
        own = problem.with_moments(estimate.expansion.moments) if is_family and estimate.expansion else problem
        self._beta = solution.linear.theta[problem.columns]
        scales = problem.penalty_scales(solver.penalty.standardize)
        strength = solver.alpha * problem.weight
        self._ridge = (
            solution.smoothing.ridge if solution.smoothing else strength * (1 - solver.penalty.l1_ratio) * scales**2
        )
        self._lasso = strength * solver.penalty.l1_ratio * scales * np.sign(self._beta)
        if solver.penalty.l1_ratio:
            own = own.without(np.flatnonzero((self._beta == 0) & (scales > 0)))
        self._own = own
        if solver.alpha or solution.factorisation is None:
            self._factor = cholesky(own.gram + np.diag(self._ridge * own.live))
        else:
            self._factor = solution.factorisation
        if not solver.alpha and self._beta[np.setdiff1d(np.arange(len(own)), self._factor.kept)].any():
            self._beta = self._factor.solve(own.gram @ self._beta)
        if solution.descent and problem.design.is_least_squares and not solver.penalty.l1_ratio:
            self._beta = self._factor.solve(own.right)
        self._kept = np.full(own.basis.size, -1)
        self._kept[own.columns[self._factor.kept]] = self._factor.kept
        spare = np.flatnonzero((self._kept < 0) & (own.spreads > 0))
        if estimate.stand_ins is not None:
            spare = estimate.stand_ins
        self._spare = spare[:0] if solver.alpha else spare[(spare != own.basis.target) & (spare != 0)]

    @functools.cached_property
    def _spare_directions(self) -> Array:
        """(rank, spare columns): baselines and aliased terms, of norm 1 in whitened terms."""
        own = self._own
        products = own.products(own.moments, np.concatenate([own.columns, self._spare]))
        norms = np.sqrt(np.maximum(products.diagonal()[len(own) :], 1e-300))
        directions: Array = self._factor.whitener.T @ products[: len(own), len(own) :] / norms
        return directions

    def without(self, columns: Array) -> _Removal:
        factor = self._factor
        terms = self._kept[columns]
        terms = terms[terms >= 0]
        move = np.zeros(len(factor.kept))
        if len(terms):
            lost, upper = np.linalg.qr((factor.whitener[terms] * factor.norms[terms, None]).T)
            along = linalg.solve_triangular(upper, self._beta[terms] * factor.norms[terms], trans="T")
            if (others := ~np.isin(self._spare, columns)).any():
                vectors, sizes, _ = np.linalg.svd(lost.T @ self._spare_directions[:, others], full_matrices=False)
                regained = vectors[:, sizes > STANDS_IN]
                along -= regained @ (regained.T @ along)
            move = -lost @ along
        rise = float(move @ move)
        if self._ridge.any() or self._lasso.any():
            step = factor.whitener @ move
            rise -= float(step @ (self._ridge * (2 * self._beta + step) + 2 * self._lasso))
        return _Removal(columns, rise, lambda: self._own.lift(factor.whitener @ move))


def _refitted(problem: Problem, dataset: Dataset, solver: Solver, columns: Array) -> Linear | None:
    """None if nothing would be left to fit."""
    design = problem.design
    # With one category gone, another may need its baseline.
    if not solver.alpha and (design.has_interactions or not design.intercept):
        problem = Problem(design, problem.moments, penalised=True)
    reduced = problem.without(np.flatnonzero(np.isin(problem.columns, columns)))
    if design.is_least_squares:
        return solve_penalised(reduced, solver).linear
    try:
        return optimum_of(dataset, solver, reduced)[0] if reduced.live.any() else None
    except Unlearnable:
        return None


def _recalibrated(family: Family, means: Array, predictor: Array, offset: Array | float, weights: Array) -> Array:
    """With the constant and the factor that bring its predictions nearest to `means`, by a few Newton steps."""
    columns = np.array([np.ones(len(means)), predictor - offset - np.mean(predictor - offset)])
    for _ in range(3):
        terms = family.terms(means, predictor)
        information = columns * (weights * terms.expected) @ columns.T
        step = np.linalg.lstsq(information, columns @ (weights * terms.score))[0] @ columns
        moved = predictor + step / max(1.0, float(np.abs(step).mean()))
        if not weights @ family.deviance(means, moved) < weights @ terms.deviance:
            break
        predictor = moved
    return predictor


def _on_sample(
    problem: Problem, solver: Solver, family: Family, linear: Linear, rows: InMemoryDataset
) -> Callable[[_Removal], float]:
    """The rise in mean deviance that a removal brings, where that is not quadratic."""
    sample = problem.basis.admit(rows.block)
    weights = sample.weights_or_ones() / sample.weights_or_ones().sum()
    predictor = linear.predict(sample)
    before = family.terms(sample.target, predictor)

    def excess(moved: Array) -> float:
        """The first-order part is 0 over all rows, and in a sample only noise."""
        each = family.deviance(sample.target, moved) - before.deviance + 2 * before.score * (moved - predictor)
        return max(0.0, float(weights @ each))

    def of_family(removal: _Removal) -> float:
        moved = problem.moved(linear, removal.step()).predict(sample)
        quadratic = float(weights @ (before.information * (moved - predictor) ** 2))
        move = math.sqrt(weights @ (moved - predictor) ** 2)
        if move < SLIGHT_MOVE or not quadratic:
            return removal.rise / problem.weight
        if move > FAR_MOVE and len(problem) <= REFITTED_TERMS:
            few = problem_of(rows, solver.penalty, is_part=True)
            columns = problem.basis.columns_in(few.basis)[removal.columns]
            if refitted := _refitted(few, rows, solver, columns):
                return excess(refitted.predict(sample))
        if problem.design.intercept:
            moved = _recalibrated(family, before.mean, moved, sample.offset, weights)
        return removal.rise / problem.weight * excess(moved) / quadratic

    def of_loss(removal: _Removal) -> float:
        from lrpipe.fitting.losses.fit import best_constant  # which imports scipy.sparse

        moved = problem.moved(linear, removal.step()).predict(sample)
        own, theirs = (best_constant(problem, sample.target - each, weights) for each in (predictor, moved))
        return excess(moved + theirs - own)

    return of_family if problem.design.loss == "squared" else of_loss


def feature_importance(
    problem: Problem, dataset: Dataset, solver: Solver, estimate: Estimate, family: Family
) -> dict[str, float]:
    """The most important column first. Empty unless the moments are complete."""
    design = problem.design
    if not problem.moments.complete:
        return {}
    weight = estimate.absorption.weight if estimate.absorption else problem.weight
    linear = estimate.solution.linear
    sources = by_source(features_of(design, problem.basis))
    quadratic = _Quadratic(problem, estimate, solver)
    rows = problem.moments.rows
    is_quadratic = family.is_squared and not solver.penalty.l1_ratio
    is_small = rows <= pilot_rows(design) and rows * len(sources) <= REFITTED_CELLS[design.loss]
    refits = not is_quadratic and len(problem) <= REFITTED_TERMS and (design.is_least_squares or is_small)
    dataset = dataset.nearest() if refits and not design.is_least_squares else dataset
    exact = replace(solver.keeping(estimate.solution), options=Solving(solver="exact"), start=None, checkpoint=None)
    exact = replace(exact, start=linear) if design.is_least_squares else exact
    own = (estimate.solution.residual_squares if estimate.deviance is None else estimate.deviance) / weight
    sample = dataset.sample or (None if family.is_squared else dataset.pilot().block)
    sampled = (
        _on_sample(problem, exact, family, linear, InMemoryDataset(dataset, sample))
        if sample and not family.is_squared
        else None
    )

    def rise(columns: Array) -> float:
        if not linear.theta[columns].any():
            return 0.0
        if refits and (refitted := _refitted(problem, dataset, exact, columns)):
            return mean_deviance(refitted, dataset.summary() if design.is_least_squares else dataset, family) - own
        removal = quadratic.without(columns)
        return sampled(removal) if sampled else removal.rise / weight

    rises = {name: _in_score(family, own, rise(columns)) for name, columns in sources.items()}
    return dict(sorted(rises.items(), key=lambda item: -item[1]))


def by_term(problem: Problem, estimate: Estimate, by_column: dict[str, float]) -> dict[str, float]:
    """A family's rises by term are of second order. Where a term is all that a column gives, the better one serves."""
    if problem.design.family.link == "identity":
        return estimate.importance
    features = joined(features_of(problem.design, problem.basis))
    uses = Counter(source for feature in features for source in feature.sources)
    alone = {each.name: each.sources[0] for each in features if len(each.sources) == uses[each.sources[0]] == 1}
    rises = {name: by_column.get(alone.get(name, ""), rise) for name, rise in estimate.importance.items()}
    return dict(sorted(rises.items(), key=lambda item: -item[1]))


def _in_score(family: Family, deviance: float, rise: float) -> float:
    if family.is_squared and rise:
        return rise / (math.sqrt(max(deviance + rise, 0)) + math.sqrt(deviance) or 1)
    return family.score(rise)
