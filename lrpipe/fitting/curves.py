"""Learning curves: cross-validation on growing prefixes of the shuffled rows."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lrpipe.compute import progress
from lrpipe.data.dataset import Dataset
from lrpipe.data.stored import StoredDataset
from lrpipe.fitting.families.null import null_constant
from lrpipe.fitting.families.start import damped_fit
from lrpipe.fitting.families.steps import point_at
from lrpipe.fitting.problem import Problem, problem_of
from lrpipe.fitting.refits import OneStep, optimum_of, refitted_rows
from lrpipe.fitting.scores import mean_deviance
from lrpipe.fitting.solve import solve
from lrpipe.fitting.solvers.full_batch import descend
from lrpipe.fitting.solvers.objective import Tolerance
from lrpipe.fitting.solvers.solver import Solver
from lrpipe.fitting.train import resolve
from lrpipe.fitting.validation import FoldCosts, cross_validate, needs_roots, refit
from lrpipe.fitting.working import Expansion, Local, WorkingDataset
from lrpipe.kernels.sampling import FOLDS
from lrpipe.linalg.linear import Linear
from lrpipe.model.record import Curve
from lrpipe.options.groups import Penalty, Settings, Solving

SIZES = 12
WIDE_SIZES = 6
MET = 0.05  # the curves have met when they are this close, as a share of the cross-validation cost
ENOUGH = 0.001  # enough rows bring the cross-validation cost this close to its last value
WIDE_TOLERANCE = Tolerance(estimate=1e-5, bound=1e-3)


def curve_shares(rows: int, terms: int, count: int) -> list[float]:
    """Geometric shares of the rows, from about twice the terms."""
    fitted = rows * (FOLDS - 1) / FOLDS
    smallest = min(max(2 * terms, 20), 0.6 * fitted) if terms < 0.6 * fitted else 0.1 * fitted
    return [*np.geomspace(smallest / fitted, 1, count)[:-1].tolist(), 1.0]


def _from_moments(dataset: StoredDataset, terms: int, penalty: Penalty) -> Iterator[FoldCosts | None]:
    """Each size adds the rows between it and the last, so no row is read twice. The last size reads none."""
    solver = Solver(Solving(solver="exact"), penalty)
    rooted = needs_roots(dataset, penalty)
    whole = dataset.summary(rooted)
    if dataset.design.splines:
        solver = solver.keeping(solve(problem_of(whole, penalty), whole, solver))
    prefix = whole.select([])
    done = 0.0
    for share in curve_shares(dataset.rows, terms, SIZES):
        prefix = prefix.plus(dataset.between(done, share).summary(rooted).folds) if share < 1 else whole
        done = share
        yield cross_validate(prefix, whole, lambda others: refit(solver, others), whole.folds)


def _by_expansion(dataset: StoredDataset, terms: int, penalty: Penalty) -> Iterator[FoldCosts | None]:
    """For another family or loss: real fits to the small sizes, and then one step from the fit to all rows."""
    solver = Solver(Solving(solver="exact"), penalty)
    problem = problem_of(dataset, penalty)
    _, whole, family = optimum_of(dataset, solver)
    ridge = np.zeros(len(problem))
    if dataset.design.splines and (smoothed := point_at(problem, solver, whole).solution).smoothing:
        solver = solver.keeping(smoothed)
        ridge = smoothed.smoothing.ridge
    one_step = OneStep.about(problem, solver, whole)
    pilot = dataset.pilot(min(dataset.rows, refitted_rows(terms)))
    # The pilot's folds stand in for the whole ones, less their own luck.
    luck: dict[Dataset, float] = {}
    for fold in pilot.folds:
        few = pilot.select([fold])
        luck[few] = one_step.mean_deviance(whole.linear, whole.select([fold])) - mean_deviance(
            whole.linear, few, family
        )

    def fit(others: Dataset) -> list[Linear]:
        """Few rows are often separated, and their exact fit says nothing about more."""
        if family.link == "identity" or penalty.applies:
            return refit(solver, others)
        null = problem.constant(null_constant(problem, pilot))
        return [damped_fit(problem, others.pilot(others.moments.rows), null, ridge / others.moments.weight)]

    def score(linear: Linear, rows: Dataset) -> float:
        return mean_deviance(linear, rows, family) + luck.get(rows, 0.0)

    parts: dict[int, Local] = {}
    done = 0.0
    for share in curve_shares(dataset.rows, 2 * terms, SIZES):
        if (rows := dataset.between(0, share)).rows <= refitted_rows(terms):
            yield cross_validate(rows.pilot(rows.rows), pilot, fit, pilot.folds, score) if rows.rows else None
            continue
        if share < 1:
            further = WorkingDataset(problem, dataset.between(done, share), whole.linear, whole.terms_of).parts
            parts |= {fold: Local.sum([parts[fold], each]) if fold in parts else each for fold, each in further.items()}
            done = share
        prefix = Expansion(dataset, whole.linear, dict(parts)) if share < 1 else whole
        yield cross_validate(prefix, whole, one_step.fit, whole.folds, one_step.mean_deviance)


def _from_rows(dataset: StoredDataset, terms: int, penalty: Penalty) -> Iterator[FoldCosts | None]:
    """Too wide for moments: conjugate gradient on each prefix, validated on the last fold only."""
    solver = Solver(Solving(solver="cg", epochs=50), penalty)

    def fit(others: Dataset) -> list[Linear]:
        nonlocal solver
        if others.design.is_least_squares:
            problem = Problem(others.design, others.moments, penalty.applies)
            models = [descend(problem, others, solver, WIDE_TOLERANCE).linear]
        else:
            models = refit(solver, others)
        solver = replace(solver, start=models[0] if models else None)
        return models

    for share in curve_shares(dataset.rows, terms, WIDE_SIZES):
        prefix = dataset.select(range(FOLDS - 1)).between(0, share)
        yield cross_validate(prefix, dataset, fit, dataset.folds.keys() & {FOLDS - 1})


def learning_curve(dataset: StoredDataset, settings: Settings) -> Curve | None:
    """None if there are too few rows to validate on."""
    problem = problem_of(dataset, settings.penalty)
    penalty = resolve(problem, dataset, settings, with_path=False)[0].penalty
    costs_by_size = _from_moments if dataset.design.is_least_squares else _by_expansion
    costs_by_size = costs_by_size if problem.moments.complete else _from_rows
    with progress.activity("Learning curves", None):
        points = {round(costs.rows.mean()): costs for costs in costs_by_size(dataset, len(problem), penalty) if costs}
    if not points:
        return None
    sizes = list(points)
    training = np.array([costs.training.mean() for costs in points.values()])
    validation = np.array([costs.validation.mean() for costs in points.values()])
    rounding = 1e-10 * problem.spreads[problem.basis.target] ** 2 * dataset.design.family.is_squared
    met = validation[-1] - training[-1] <= MET * validation[-1] + rounding
    last_short = np.flatnonzero(validation > validation[-1] * (1 + ENOUGH) + rounding).max(initial=-1)
    return Curve(
        sizes=sizes,
        train_cost=training.tolist(),
        cv_cost=validation.tolist(),
        cv_spread=[float(costs.spread[0]) for costs in points.values()],
        verdict="plateau" if met else "more-data-helps",
        enough_rows=sizes[last_short + 1] if met else None,
        rows=dataset.rows,
    )
