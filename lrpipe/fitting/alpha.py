"""The path of a penalty, and the choice of its strength by cross-validation."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from lrpipe.arrays import Array
from lrpipe.data.dataset import Dataset
from lrpipe.errors import Unlearnable
from lrpipe.fitting.families.null import null_constant
from lrpipe.fitting.families.start import damped_fit
from lrpipe.fitting.problem import Problem
from lrpipe.fitting.refits import OneStep, refitted_rows
from lrpipe.fitting.solvers.full_batch import descend
from lrpipe.fitting.solvers.objective import Tolerance
from lrpipe.fitting.solvers.penalised import Quadratic
from lrpipe.fitting.solvers.solver import Solver
from lrpipe.fitting.validation import FoldCosts, cross_validate, refit
from lrpipe.fitting.working import Expansion, WorkingDataset
from lrpipe.linalg.linear import Linear
from lrpipe.model.fitted import PenaltyPath
from lrpipe.options.groups import Penalty, Solving

SHOWN_TERMS = 12
RISES = 4  # the path of real refits ends this many alphas past the best one
MOST_ROUNDS = 8
NEAR = 0.02  # in η: an expansion holds for a model this close to its centre
ONE_FOLD_ROWS = 500_000  # of wide data. With more, one fold is enough to validate on
STRIDE = 4.0
MOST_STRIDES = 8
SLIGHT = 1e-5  # a gain that is no reason to go on, as a share of the cost
ROUGH = Tolerance(estimate=1e-7, bound=1e-3)

Path = tuple[Array, Array, FoldCosts | None]  # the alphas; (terms, alphas): the coefficients; their costs


def penalty_path(problem: Problem, dataset: Dataset, penalty: Penalty) -> tuple[float, PenaltyPath, Linear | None]:
    """Alpha, cross-validated if it is "auto"; the whole path; and a model to start from."""
    if not problem.moments.complete:
        alphas, betas, costs = _by_descents(problem, dataset, penalty)
    elif problem.design.is_least_squares:
        alphas, betas, costs = _from_moments(problem, dataset, penalty)
    elif problem.moments.rows <= refitted_rows(len(problem)):
        alphas, betas, costs = _by_refits(problem, dataset.pilot(problem.moments.rows), penalty)
    else:
        alphas, betas, costs = _by_expansions(problem, dataset.nearest(), penalty)
    alpha = float(alphas[costs.validation.mean(axis=0).argmin()] if costs else penalty.alpha)
    effects = betas * problem.spreads[problem.columns, None]
    names = problem.terms.names
    leading = [j for j in np.argsort(-np.abs(effects).sum(axis=1))[:SHOWN_TERMS] if problem.columns[j]]
    path = PenaltyPath(
        alphas=alphas.tolist(),
        effects={names[j]: effects[j].tolist() for j in leading},
        nonzero=np.count_nonzero(betas[problem.columns > 0], axis=0).tolist(),
        cv_cost=costs.validation.mean(axis=0).tolist() if costs else None,
        cv_spread=costs.spread.tolist() if costs else None,
    )
    return alpha, path, problem.linear(betas[:, np.abs(np.log(alphas / alpha)).argmin()])


def _validated(
    rows: Dataset, fit: Callable[[Dataset], list[Linear]], one_step: OneStep | None = None, folds: Sequence[int] = ()
) -> FoldCosts:
    costs = cross_validate(rows, rows, fit, folds or rows.folds, one_step and one_step.mean_deviance)
    if costs is None:
        raise Unlearnable("--alpha auto needs rows in at least two folds. Give a number instead.")
    return costs


def _from_moments(problem: Problem, dataset: Dataset, penalty: Penalty) -> Path:
    quadratic = Quadratic(problem, penalty)
    alphas = quadratic.grid()

    def fit_path(others: Dataset) -> list[Linear]:
        own = Problem(others.design, others.moments, True)
        return [own.linear(beta) for beta in Quadratic(own, penalty).path(alphas).T]

    return alphas, quadratic.path(alphas), _validated(dataset.summary(), fit_path) if penalty.alpha == "auto" else None


def _grid(problem: Problem, pilot: Dataset, penalty: Penalty) -> tuple[Array, Linear]:
    """The alphas for a family, from its expansion about the null model; and that model."""
    null = problem.constant(null_constant(problem, pilot))
    working = WorkingDataset(problem, pilot, null)
    quadratic = Quadratic(problem.with_moments(working.moments), penalty, scaled_as=problem)
    return quadratic.grid() * working.moments.weight / working.total.weight, null


def _by_descents(problem: Problem, dataset: Dataset, penalty: Penalty) -> Path:
    """Too wide for moments: a ridge by conjugate gradient, at ever weaker penalties until they have stopped helping.

    The path has the coefficients of the last fold's fit.
    """
    folds = sorted(dataset.folds)[-1 if problem.moments.rows > ONE_FOLD_ROWS else 0 :]
    is_plain = problem.design.is_least_squares
    family = problem.design.family
    mean = np.array([problem.moments.target_mean])
    information = 1.0 if is_plain else family.terms(mean, np.array([family.predictor(mean[0])])).expected[0]
    levels = problem.live & (problem.columns >= problem.basis.dense)
    variances = (problem.spreads[problem.columns] / problem.penalty_scales(penalty.standardize).clip(1e-300))[
        levels
    ] ** 2
    models: dict[frozenset[int], Linear] = {}
    tried: dict[float, tuple[Array, FoldCosts]] = {}

    def fit(alpha: float, others: Dataset) -> list[Linear]:
        key = frozenset(others.folds)
        solver = Solver(
            Solving(solver="cg"), msgspec.structs.replace(penalty, alpha=alpha), start=models.pop(key, None)
        )
        found = (
            [descend(Problem(others.design, others.moments, True), others, solver, ROUGH).linear]
            if is_plain
            else refit(solver, others)
        )
        models.update((key, model) for model in found)
        return found

    def cost(alpha: float) -> float:
        costs = _validated(dataset, functools.partial(fit, alpha), folds=folds)
        tried[alpha] = problem.beta(list(models.values())[-1].on(problem.basis)), costs
        return float(costs.validation.mean())

    best = _lowest(cost, float(information * np.median(variances)) / 10)
    alphas = np.array(sorted(tried, reverse=True))
    validation = np.hstack([tried[alpha][1].validation for alpha in alphas])
    return alphas, np.array([tried[alpha][0] for alpha in alphas]).T, tried[best][1]._replace(validation=validation)


def _lowest(cost: Callable[[float], float], start: float) -> float:
    """It walks downhill in steps of `STRIDE`, and then tries half a step to each side."""
    costs = {0: cost(start)}
    for direction in (-2, 2):
        place = min(costs, key=costs.__getitem__)
        while place + direction not in costs and abs(place) < 2 * MOST_STRIDES:
            costs[place + direction] = cost(start * STRIDE ** ((place + direction) / 2))
            if costs[place + direction] > costs[place] * (1 - SLIGHT):
                break
            place += direction
    place = min(costs, key=costs.__getitem__)
    costs |= {
        near: cost(start * STRIDE ** (near / 2)) for near in (place - 1, place + 1) if min(costs) < near < max(costs)
    }
    return float(start * STRIDE ** (min(costs, key=costs.__getitem__) / 2))


def _by_refits(problem: Problem, rows: Dataset, penalty: Penalty) -> Path:
    """Each fit starts from that of the alpha before."""
    alphas = _grid(problem, rows, penalty)[0][::2]
    latest: dict[Dataset, list[Linear]] = {}

    def fit(solver: Solver, others: Dataset) -> list[Linear]:
        latest[others] = refit(replace(solver, start=next(iter(latest.get(others, ())), None)), others)
        return latest[others]

    betas = []
    costs: list[FoldCosts] = []
    for alpha in alphas.tolist():
        own = functools.partial(fit, Solver(Solving(solver="exact"), msgspec.structs.replace(penalty, alpha=alpha)))
        found = _validated(rows, own)
        if not (whole := own(rows)) or (costs and len(found.rows) != len(costs[0].rows)):
            break
        costs.append(found)
        betas.append(problem.beta(whole[0].on(problem.basis)))
        means = [each.validation.mean() for each in costs]
        if len(means) - 1 - np.argmin(means) >= RISES and means[-1] > 1.01 * min(means):
            break
    validation = np.hstack([each.validation for each in costs])
    return alphas[: len(costs)], np.array(betas).T, costs[0]._replace(validation=validation)


def _path_from(one_step: OneStep, alphas: Array, rows: Dataset) -> list[Linear]:
    assert isinstance(rows, Expansion)
    working = one_step.working(rows)
    beta = rows.linear.theta[working.columns]
    quadratic = Quadratic(working, one_step.solver.penalty, scaled_as=one_step.problem, origin=beta)
    is_free = np.isin(np.arange(len(beta)), quadratic.free)
    ends = quadratic.path(alphas * rows.total.weight / working.weight).T
    steps = (working.theta((end - beta) * is_free) for end in ends)
    return [
        replace(rows.linear, theta=rows.linear.theta + step * (np.arange(len(step)) != working.basis.target))
        for step in steps
    ]


def _by_expansions(problem: Problem, dataset: Dataset, penalty: Penalty) -> Path:
    """Each round validates the whole path on one expansion, and moves that to the best model, until it stays."""
    pilot = dataset.pilot()
    alphas, null = _grid(problem, pilot, penalty)
    linear = damped_fit(problem, pilot, null)
    one_step = OneStep(problem, Solver(Solving(solver="exact"), penalty), np.zeros(problem.basis.size))
    fit_path = functools.partial(_path_from, one_step, alphas)
    for _ in range(MOST_ROUNDS):
        whole = WorkingDataset(problem, dataset, linear)
        costs = _validated(whole, fit_path, one_step)
        models = fit_path(whole)
        linear = models[costs.validation.mean(axis=0).argmin()]
        step = linear.theta - whole.linear.theta
        if (
            problem.design.family.link == "identity"
            or step @ whole.moments.gram @ step <= NEAR**2 * whole.moments.weight
        ):
            break
    return alphas, np.array([problem.beta(model.theta) for model in models]).T, costs
