"""The fit of a family, or of a model with an offset: its estimates, its deviances and their errors."""

import functools
import math
from dataclasses import replace

import msgspec
import numpy as np

from lrpipe.data.dataset import Dataset
from lrpipe.fitting.diagnostics import importance_of
from lrpipe.fitting.estimate import Estimate
from lrpipe.fitting.families import start
from lrpipe.fitting.families.descent import descend_family
from lrpipe.fitting.families.newton import Newton, Optimum
from lrpipe.fitting.families.null import WithNullModel, null_constant
from lrpipe.fitting.families.separation import certain_columns, for_prediction, on_separation
from lrpipe.fitting.families.steps import point_at
from lrpipe.fitting.inference import covariance_of, inference_of
from lrpipe.fitting.predictor import make_predictor
from lrpipe.fitting.problem import Problem
from lrpipe.fitting.solvers.monitor import Monitor
from lrpipe.fitting.solvers.solver import Solver
from lrpipe.fitting.working import WorkingDataset, expected_terms
from lrpipe.linalg.linear import Linear
from lrpipe.model.fitted import Descent, Inference


def _starts(problem: Problem, dataset: Dataset, solver: Solver, constant: float) -> tuple[Linear, Linear]:
    """Where to begin, and a guess at the optimum in which no level is certain."""
    penalised = bool(solver.alpha)
    null = problem.constant(constant)
    certain = np.zeros(problem.basis.size) if penalised else start.certain_levels(problem, dataset)
    scales = problem.penalty_scales(solver.penalty.standardize)
    near = start.from_sample(problem, dataset, null, solver.alpha * scales**2)
    # The monitor of a gradient solver shows the whole way.
    fresh = start.adopted(problem, near if solver.name == "exact" else null, certain, penalised)
    if solver.start is None:
        return fresh, near
    return start.better_start(problem, dataset, start.adopted(problem, solver.start, certain, penalised), fresh), near


def optimum_of(problem: Problem, dataset: Dataset, solver: Solver) -> Optimum:
    """By Newton's method, for folds and learning curves."""
    rows = dataset.nearest()
    return Newton(problem, rows, solver).maximise(_starts(problem, rows, solver, null_constant(problem, rows))[0])


def _monitored(problem: Problem, optimum: Optimum) -> Descent:
    monitor = Monitor(problem.moments.rows)
    for cost in optimum.costs:
        monitor.add_pass(cost)
    return Descent(optimum.epochs, optimum.converged, None, *monitor.points())


def fit_family(problem: Problem, dataset: Dataset, solver: Solver) -> Estimate:
    rows = dataset.nearest()
    null = WithNullModel(rows, null_constant(problem, rows))
    first, near = _starts(problem, rows, solver, null.constant)
    if solver.options.stochastic or solver.options.textbook:
        optimum, descent = descend_family(problem, dataset, solver, first, near)
    else:
        rows.hold()
        optimum = Newton(problem, null, solver).maximise(first)
        descent = _monitored(problem, optimum)
    null_deviance, saturated = null.settle()
    solution = optimum.last.solution
    if optimum.separated.any() and problem.moments.complete:  # separated terms seem aliased in the working rows
        is_kept = np.isin(np.arange(len(problem)), problem.factorisation.kept)
        optimum = optimum._replace(separated=optimum.separated & is_kept)
    aliased = np.setdiff1d(solution.aliased, np.flatnonzero(optimum.separated))
    if solver.options.textbook:  # a given rate updates every column
        aliased = np.flatnonzero(~problem.live)
    ordinary, theta = for_prediction(problem, optimum)
    linear = ordinary.linear_at(theta)
    predictor, origin = make_predictor(ordinary, linear)
    separated = [problem.terms.names[j] for j in np.flatnonzero(optimum.separated)]
    squares = optimum.last.working.total.squares
    total = dataset.moments.target_squares(dataset.moments.target_mean)
    descended = None if solver.name == "exact" else descent
    estimate = Estimate(
        solution=replace(
            solution, linear=linear, residual_squares=squares, aliased=aliased, correction=None, descent=descended
        ),
        predictor=predictor,
        origin=origin,
        inference=None,
        r2=1 - squares / total if total > 0 else None,
        importance=_importance(problem, optimum) if problem.moments.complete else {},
        checks=on_separation(separated),
        deviance=optimum.deviance,
        null_deviance=null_deviance,
        null_predictor=null.constant,
        separated=separated,
        certain=np.flatnonzero((certain_columns(problem, optimum) | optimum.runaway)[origin] & (origin >= 0)).tolist(),
        expansion=optimum.last.working,
    )
    return _with_errors(estimate, problem, rows, solver, optimum, saturated) if solver.has_errors else estimate


def _with_errors(
    estimate: Estimate, problem: Problem, dataset: Dataset, solver: Solver, optimum: Optimum, saturated: float
) -> Estimate:
    design = dataset.design
    family = design.family
    last = optimum.last
    # As in statsmodels, classical errors take the expected information, and the others the observed one.
    if solver.options.errors == "classical" and not design.cluster and not family.is_canonical:
        expected = WorkingDataset(problem, dataset, optimum.linear, functools.partial(expected_terms, family))
        last = point_at(problem, solver.keeping(last.solution), expected)
    rows = problem.moments.rows
    rank = last.solution.rank if last.solution.smoothing else len(problem) - len(estimate.solution.aliased)
    dispersion = 1.0
    if family.has_dispersion:
        # The last step lowers a sum of squares by its decrement, which matters where the offset explains nearly all.
        pearson = optimum.deviance if family.is_squared else last.working.total.pearson
        certain = certain_columns(problem, optimum)  # whose rows show no noise
        freedom = rows - rank - float(np.maximum(start.level_rows(problem)[certain] - 1, 0).sum())
        dispersion = pearson / freedom if freedom > 0 else math.nan
    covariance = covariance_of(last.problem, last.solution, last.working, solver.options, dispersion, is_hc1=False)
    covariance = covariance._replace(unknown=covariance.unknown | optimum.separated)
    minus_twice = optimum.deviance - 2 * saturated
    inference = inference_of(
        last.problem,
        last.solution,
        covariance,
        estimate.origin,
        df_model=round(rank) - design.intercept,
        normal=not family.has_dispersion and not design.cluster,
        aic=None if math.isnan(minus_twice) else minus_twice + 2 * rank,
        bic=None if math.isnan(minus_twice) else minus_twice + math.log(rows) * rank,
    )
    inference = msgspec.structs.replace(inference, df_residual=round(rows - rank))
    return replace(
        estimate,
        inference=inference,
        dispersion=None if math.isnan(dispersion) else dispersion,
        checks=[*estimate.checks, *covariance.checks, *_on_overdispersion(problem, inference, optimum.deviance)],
    )


def _on_overdispersion(problem: Problem, inference: Inference, deviance: float) -> list[str]:
    design = problem.design
    freedom = inference.df_residual
    counts_events = design.family_name == "poisson" or (design.family_name == "binomial" and design.weights)
    if not counts_events or inference.kind != "classical" or deviance < 2 * freedom + 6 * math.sqrt(freedom) + 10:
        return []
    return [
        f"The deviance is {deviance / max(freedom, 1):,.1f} times its degrees of freedom. If the rows vary that "
        "much more than the family allows, the standard errors are too small. Pass --errors robust."
    ]


def _importance(problem: Problem, optimum: Optimum) -> dict[str, float]:
    """The rise in mean deviance without each feature, to second order."""
    working = optimum.last.problem
    factor = optimum.last.solution.factorisation or working.factorisation
    beta = optimum.linear.theta[problem.columns]
    if len(factor.kept) < len(beta):  # a penalty keeps aliased terms, and so does a certain baseline
        beta = factor.solve(working.gram @ beta)
    losses = importance_of(working, factor, beta)
    return {name: loss * working.weight / problem.weight for name, loss in losses.items()}
