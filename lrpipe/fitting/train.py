"""The one path from a data set to a fitted model, for `fit`, `run`, `retrain` and the estimator."""

import dataclasses
import math
import shlex
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from lrpipe.compute.memory import memory_for_moments
from lrpipe.data.dataset import Dataset
from lrpipe.design.encoder import SINGLETON
from lrpipe.design.family import Huber
from lrpipe.design.terms import NONE_KEPT
from lrpipe.errors import InputError
from lrpipe.fitting.absorbed.fit import fit_absorbed
from lrpipe.fitting.alpha import penalty_path
from lrpipe.fitting.baselines import baselines_of, commonest_levels, review_baselines
from lrpipe.fitting.diagnostics import importance_and_leak, review
from lrpipe.fitting.estimate import Estimate
from lrpipe.fitting.families.fit import fit_family
from lrpipe.fitting.importance import by_term, feature_importance
from lrpipe.fitting.inference import infer, total_squares
from lrpipe.fitting.noise import uneven_noise
from lrpipe.fitting.predictor import make_predictor, smearing_of
from lrpipe.fitting.problem import Problem, problem_of
from lrpipe.fitting.solve import solve
from lrpipe.fitting.solvers.smoothing import refuse_wild_inputs
from lrpipe.fitting.solvers.solver import Checkpoint, Solution, Solver
from lrpipe.fitting.working import Expansion
from lrpipe.linalg.linear import Linear
from lrpipe.model.fitted import Fitted, PenaltyPath
from lrpipe.options.conflicts import needing_complete_moments
from lrpipe.options.groups import RESOURCES, Settings


class Training(NamedTuple):
    model: Fitted
    expansion: Expansion | None  # of its deviance, which spares cross-validation a pass


def _needing_moments(problem: Problem, settings: Settings) -> str | None:
    return "absorbing effects" if problem.design.absorbed else needing_complete_moments(settings)


def _to_absorb(problem: Problem, settings: Settings) -> str:
    """The advice to absorb the widest plain category, where that would do."""
    design = problem.design
    plain = [(size, each) for size, each in zip(problem.basis.labels.sizes, design.factors) if len(each.variables) == 1]
    if not plain or not design.is_least_squares or design.smooths or settings.penalty.applies:
        return ""
    size, factor = max(plain, key=lambda pair: pair[0])
    name = factor.variables[0].expr.column or factor.name
    how = (
        f"move it behind a | in the formula, as in y ~ x | {name}"
        if settings.columns.formula
        else f"pass --absorb {shlex.quote(name)}"
    )
    return f"{factor.name} has {size:,} levels: {how}."


def _on_width(problem: Problem, settings: Settings) -> list[str]:
    is_unasked = not problem.moments.complete and settings.solving.solver == "auto"
    advice = _to_absorb(problem, settings) if is_unasked else ""
    return (
        [f"There are too many terms for standard errors. To get them, absorb a category (--absorb). {advice}"]
        if advice
        else []
    )


def resolve(
    problem: Problem, dataset: Dataset, settings: Settings, with_path: bool = True
) -> tuple[Solver, PenaltyPath | None]:
    """The solver, with a choice made for each "auto", and the path of a penalised fit from the moments."""
    solving = settings.solving
    penalty = settings.penalty
    if not problem.moments.complete and (option := _needing_moments(problem, settings)):
        memory = memory_for_moments(problem.basis.size, folded=len(dataset.folds) > 1)
        remedy = _to_absorb(problem, settings) or "Without it, cg fits them."
        raise InputError(f"With {len(problem):,} terms, {option} needs --memory {memory}. {remedy}")
    if solving.solver == "auto":
        solving = replace(solving, solver="exact" if problem.moments.complete else "cg")
    solver = Solver(solving, penalty, settings.splitting.seed, wants_errors=not settings.retraining.half_life)
    if penalty.alpha != "auto" and not (with_path and penalty.applies and solving.solver == "exact"):
        return solver, None
    alpha, path, nearest = penalty_path(problem, dataset, penalty)
    return dataclasses.replace(solver, penalty=replace(penalty, alpha=alpha), start=nearest), path


def train(
    dataset: Dataset,
    settings: Settings,
    earlier: Linear | None = None,
    checkpoint: Checkpoint | None = None,
    baselines: Mapping[str, str] = NONE_KEPT,
    bare: bool = False,
) -> Training:
    """`earlier` is the model that this one follows, from which an iterative solver may start.

    `baselines` are the levels to keep as such, by category. A `bare` model has no errors, importance or checks.
    """
    design = dataset.design
    problem = problem_of(dataset, settings.penalty, baselines)
    if design.splines:
        refuse_wild_inputs(problem)
    on_baselines = [] if bare else review_baselines(problem, settings, first_fit=earlier is None)
    solver, path = resolve(problem, dataset, settings, with_path=design.is_least_squares and not bare)
    solver = dataclasses.replace(solver, wants_errors=solver.wants_errors and not bare)
    if solver.name != "exact":
        solver = dataclasses.replace(solver, start=earlier or solver.start, checkpoint=checkpoint)
    elif not design.is_least_squares:
        solver = dataclasses.replace(solver, start=solver.start or earlier)
    if design.absorbed:
        estimate = fit_absorbed(problem, dataset, solver)
    elif design.is_least_squares:
        estimate = _least_squares(problem, dataset, solver, settings)
    elif design.loss == "squared":
        estimate = fit_family(problem, dataset, solver)
    else:
        from lrpipe.fitting.losses.fit import fit_loss  # which imports scipy.sparse

        estimate = fit_loss(problem, dataset, solver)

    solution = estimate.solution
    linear = solution.linear
    names = problem.terms.names
    coefficients = linear.theta[problem.columns] + 0.0  # the sum turns -0.0 into 0.0
    if design.intercept:
        coefficients[0] = linear.intercept(problem.reported_shifts[problem.basis.numbers], solution.correction)
    origin = estimate.origin
    checks = [
        *design.remarks,
        *estimate.checks,
        *([] if bare else review(problem, dataset.sample, settings)),
        *on_baselines,
    ]
    checks += _on_width(problem, settings)
    singletons = estimate.absorption.singletons if estimate.absorption else 0
    weight = estimate.absorption.weight if estimate.absorption else problem.weight
    listed = problem.terms.listed
    family = design.family if estimate.scale is None else Huber(estimate.scale)
    by_column = {} if bare else feature_importance(estimate.within or problem, dataset, solver, estimate, family)
    freedom = _smooth_freedom(problem, solution)
    streamed = solution.descent.epochs if solution.descent and solver.options.stochastic else 0
    # A retrain has its moments from earlier runs, and reads only a sample besides its passes.
    has_moments = earlier is not None and dataset.passes and not design.is_least_squares
    model = Fitted(
        coefficients={names[j]: value for j, value in zip(listed.tolist(), coefficients[listed].tolist())},
        aliased=[names[j] for j in np.intersect1d(solution.aliased, listed).astype(int)],
        rows=problem.moments.rows - singletons,
        weight=weight,
        dropped=dict(dataset.tally.dropped + Counter({SINGLETON: singletons})),
        absorption=estimate.absorption,
        missing=dict(dataset.tally.missing),
        solver=solver.name,
        alpha=solver.alpha,
        rmse=math.sqrt(solution.residual_squares / weight),
        condition=solution.factorisation.condition if solution.factorisation else None,
        passes=(0 if has_moments else 1) + dataset.passes + streamed,
        baselines=baselines_of(problem),
        checks=checks,
        descent=solution.descent,
        path=path,
        options=settings.options(without=RESOURCES),
        design=design,
        columns=np.flatnonzero(origin >= 0)[np.searchsorted(origin[origin >= 0], problem.columns[listed])].tolist(),
        predictor=estimate.predictor,
        inference=estimate.inference,
        r2=estimate.r2,
        importance=by_term(problem, estimate, by_column),
        feature_importance=by_column,
        smooths={name: sum(own.values()) for name, own in freedom.items()},
        smooth_freedom={column: each for own in freedom.values() for column, each in own.items()},
        strengths=solution.smoothing.strengths.tolist() if solution.smoothing else [],
        smearing=smearing_of(design, linear, dataset.sample),
        commonest={} if bare else commonest_levels(problem),
        spans={name: span[1:] for name, span in dataset.tally.spans.items()},
        uneven_noise=estimate.uneven_noise,
        deviance=estimate.deviance,
        null_deviance=estimate.null_deviance,
        dispersion=estimate.dispersion,
        null_predictor=estimate.null_predictor,
        scale=estimate.scale,
        separated=estimate.separated,
        certain=estimate.certain,
    )
    return Training(model, estimate.expansion)


def _smooth_freedom(problem: Problem, solution: Solution) -> dict[str, dict[int, float]]:
    """For each smooth, the effective degrees of freedom of each of its columns."""
    found: dict[str, dict[int, float]] = {spline.name: {} for spline in problem.basis.splines.each}
    if solution.smoothing:
        freedom = dict(zip(problem.columns.tolist(), solution.smoothing.freedom.tolist()))
        for group in (group for group in problem.terms.groups if group.is_smooth):
            found[group.name] |= {column: freedom[column] for column in group.columns.tolist()}
    return found


def _least_squares(problem: Problem, dataset: Dataset, solver: Solver, settings: Settings) -> Estimate:
    solution = solve(problem, dataset, solver)
    predictor, origin = make_predictor(problem, solution.linear)
    inference, doubts = infer(problem, solution, dataset, solver.options, origin) if solver.has_errors else (None, [])
    importance, leak = importance_and_leak(problem, solution, settings)
    sample = dataset.sample
    leading = [*(dataset.design.numeric[j].name for j in dataset.design.smoothed), *importance]
    noise = uneven_noise(dataset.design, solution.linear, sample, leading) if inference and sample else ""
    total = total_squares(problem, solution)
    return Estimate(
        solution=solution,
        predictor=predictor,
        origin=origin,
        inference=inference,
        r2=1 - solution.residual_squares / total if total > 0 else None,
        importance=importance,
        uneven_noise=noise,
        checks=[*doubts, *leak],
    )
