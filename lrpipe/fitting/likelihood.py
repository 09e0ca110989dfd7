"""The fit of a family, or of a model with an offset: its estimates, its deviances and their errors."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lrpipe.arrays import Array
from lrpipe.data.dataset import Dataset
from lrpipe.data.reducers import Reducer
from lrpipe.design.family import Family
from lrpipe.errors import InputError, listed, quoted
from lrpipe.fitting.diagnostics import importance_of
from lrpipe.fitting.estimate import Estimate
from lrpipe.fitting.inference import covariance_of, inference_of
from lrpipe.fitting.predictor import make_predictor
from lrpipe.fitting.problem import Problem
from lrpipe.fitting.solvers.newton import Optimum, Point, Sums, WorkingDataset, constant_model, maximise
from lrpipe.fitting.solvers.solver import Solver
from lrpipe.linalg.block import Block
from lrpipe.linalg.factorisation import cholesky
from lrpipe.model.fitted import Inference

NULL_STEPS = 50
WIDEST_OFFSET = 50.0  # as a ratio of exposures, 5e21


@dataclass(frozen=True)
class _Null(Reducer[Array]):
    """For the model of a constant and the offset: the deviance, score and information; and the saturated likelihood."""

    family: Family
    constant: float

    def of(self, block: Block) -> Array:
        target = block.target.astype(np.float64)
        weights = block.weights_or_ones()
        predictor = np.full(len(block), self.constant) + block.offset
        terms = (self.family.deviance(target, predictor), *self.family.derivatives(target, predictor))
        return np.array([*(weights @ each for each in terms), self.family.saturated(target, weights)])

    def merge(self, states: list[Array]) -> Array:
        return sum(states[1:], states[0])


def _check_offset(name: str, offsets: Array) -> None:
    if np.ptp(offsets) > WIDEST_OFFSET:
        raise InputError(
            f"The offset {quoted(name)} runs from {offsets.min():.4g} to {offsets.max():.4g}, but is added to a "
            f"logarithm. If it is an exposure, write log({name})."
        )


def _null_model(problem: Problem, dataset: Dataset) -> tuple[float, float, float]:
    """Its constant, which is 0 without an intercept, and its deviance; and the saturated log-likelihood."""
    design = dataset.design
    family = design.family
    mean = problem.moments.target_mean
    target = problem.basis.layout.target
    if problem.moments.low[target] == problem.moments.high[target] and problem.moments.low[target] in family.bounds:
        what = "of one class" if design.family_name == "binomial" else f"{mean:g}"
        raise InputError(f"{quoted(design.target.name)} is {what} in every row, so there is nothing to learn from it.")
    constant = family.predictor(mean) if design.intercept else 0.0
    if design.offset and dataset.sample and family.link != "identity":
        _check_offset(design.offset.name, np.asarray(dataset.sample.offset))
    if design.intercept and design.offset and dataset.sample:
        constant -= float(np.mean(dataset.sample.offset))
    for _ in range(NULL_STEPS):
        deviance, score, information, saturated = dataset.reduce("Null model", _Null(family, constant)).tolist()
        step = score / information if design.intercept else 0.0
        if family.link == "identity" or abs(step) < 1e-4:
            break
        constant += max(-2.0, min(step, 2.0))
    return constant + step, max(0.0, deviance - step * score), saturated


def fit_family(problem: Problem, dataset: Dataset, solver: Solver) -> Estimate:
    constant, null_deviance, saturated = _null_model(problem, dataset)
    optimum = maximise(problem, solver.penalty, dataset, constant_model(problem, constant))
    ordinary = _without_certain_levels(problem, optimum) if optimum.separated.any() else problem
    linear = ordinary.linear_at(optimum.linear.theta)
    predictor, origin = make_predictor(ordinary, linear)
    separated = [problem.terms.names[j] for j in np.flatnonzero(optimum.separated)]
    squares = optimum.last.working.sums.squares
    total = problem.moments.target_squares(problem.moments.target_mean)
    estimate = Estimate(
        solution=replace(optimum.last.solution, linear=linear, residual_squares=squares, correction=None),
        predictor=predictor,
        origin=origin,
        inference=None,
        r2=1 - squares / total if total > 0 else None,
        importance=_importance(problem, optimum),
        checks=on_separation(separated),
        deviance=optimum.deviance,
        null_deviance=null_deviance,
        separated=separated,
    )
    return estimate if solver.alpha else _with_errors(estimate, problem, dataset, solver, optimum, saturated)


def _without_certain_levels(problem: Problem, optimum: Optimum) -> Problem:
    """A new level gets the mean effect of the known ones. Those of separated rows are arbitrary, and must not count."""
    moments = problem.moments
    working = optimum.last.working.moments
    tally = moments.tally.copy()
    is_certain = working.tally[:, 2] / working.weight < 1e-6 * tally[:, 2] / moments.weight
    tally[is_certain, 0] *= 1e-12
    for counts in np.split(tally[:, 0], np.cumsum(problem.basis.labels.sizes))[:-1]:
        counts *= moments.rows / counts.sum()
    return problem.with_moments(replace(moments, tally=tally))


def _with_errors(
    estimate: Estimate, problem: Problem, dataset: Dataset, solver: Solver, optimum: Optimum, saturated: float
) -> Estimate:
    design = dataset.design
    family = design.family
    last = optimum.last
    # As in statsmodels, classical errors take the expected information, and the others the observed one.
    if solver.options.errors == "classical" and not design.cluster and not family.is_canonical:
        expected = WorkingDataset(dataset, optimum.linear, expected=True)
        last = Point.at(problem, solver.penalty, optimum.linear, expected)
    assert last.solution.factorisation is not None
    rows = problem.moments.rows
    rank = len(last.solution.factorisation.kept)
    dispersion = 1.0
    if family.has_dispersion:
        dispersion = last.working.sums.pearson / (rows - rank) if rows > rank else math.nan
    covariance = covariance_of(last.problem, last.solution, last.working, solver.options, dispersion, is_hc1=False)
    covariance = covariance._replace(unknown=covariance.unknown | optimum.separated)
    minus_twice = optimum.deviance - 2 * saturated
    inference = inference_of(
        last.problem,
        last.solution,
        covariance,
        estimate.origin,
        df_model=rank - design.intercept,
        normal=not family.has_dispersion and not design.cluster,
        aic=None if math.isnan(minus_twice) else minus_twice + 2 * rank,
        bic=None if math.isnan(minus_twice) else minus_twice + math.log(rows) * rank,
    )
    return replace(
        estimate,
        inference=inference,
        dispersion=None if math.isnan(dispersion) else dispersion,
        checks=[*estimate.checks, *covariance.checks, *_on_overdispersion(problem, inference, last.working.sums)],
    )


def _on_overdispersion(problem: Problem, inference: Inference, sums: Sums) -> list[str]:
    design = problem.design
    freedom = inference.df_residual
    counts_events = design.family_name == "poisson" or (design.family_name == "binomial" and design.weights)
    if not counts_events or inference.kind != "classical" or sums.deviance < 2 * freedom + 6 * math.sqrt(freedom) + 10:
        return []
    return [
        f"The deviance is {sums.deviance / max(freedom, 1):,.1f} times its degrees of freedom. If the rows vary that "
        "much more than the family allows, the standard errors are too small. Pass --errors robust."
    ]


def _importance(problem: Problem, optimum: Optimum) -> dict[str, float]:
    """The rise in mean deviance without each feature, to second order."""
    working = optimum.last.problem
    beta = optimum.linear.theta[problem.columns]
    if (factor := optimum.last.solution.factorisation) is None:  # under a penalty, which keeps aliased terms
        factor = cholesky(working.gram)
        beta = factor.solve(working.gram @ beta)
    losses = importance_of(working, factor, beta)
    return {name: loss * working.weight / problem.weight for name, loss in losses.items()}


def on_separation(terms: list[str]) -> list[str]:
    if not terms:
        return []
    return [
        f"No finite estimate exists for {listed(terms, 4)}: they tell some rows' outcome with certainty (separation). "
        "Those rows are predicted as nearly certain, and the other estimates are as if they were left out. "
        "Merge rare levels, or look for a feature that leaks the target."
    ]
