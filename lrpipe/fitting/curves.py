"""Learning curves and cross-validation, from moments of growing prefixes of the shuffled rows."""

import math
import sys
from collections.abc import Sequence

import numpy as np

from lrpipe.arrays import Array
from lrpipe.compute import progress
from lrpipe.data.reducers import merge_groups
from lrpipe.data.stored import TRAINING, Pool
from lrpipe.design.design import Design
from lrpipe.fitting.problem import Problem
from lrpipe.fitting.scores import mean_squared_error
from lrpipe.fitting.solvers.exact import is_ill_conditioned, solve_normal, with_root
from lrpipe.fitting.solvers.full_batch import descend
from lrpipe.fitting.solvers.objective import Objective, Tolerance
from lrpipe.fitting.solvers.penalised import solve_penalised
from lrpipe.kernels.sampling import FOLDS
from lrpipe.linalg.moments import Moments, merge_moments
from lrpipe.model.record import CrossValidation, Curve
from lrpipe.options.groups import DEFAULTS, Settings

SIZES, WIDE_SIZES = 12, 6
MET = 0.05  # the curves have met when they are this close, as a share of the cross-validation cost
ENOUGH = 0.001  # enough rows bring the cross-validation cost this close to its last value
WIDE_TOLERANCE = Tolerance(estimate=1e-5, bound=1e-3)

Point = tuple[int, Array, Array]  # training rows; the training and the validation cost of each fold


def _fold_costs(
    design: Design, prefixes: Sequence[Moments], folds: Sequence[Moments], alpha: float, settings: Settings
) -> Point | None:
    """Fit to the prefixes of all folds but one, and validate on the whole of that one."""
    results = []
    for k, fold in enumerate(folds):
        rest = [each for j, each in enumerate(prefixes) if j != k and each.rows]
        if rest and fold.rows:
            problem = Problem(design, merge_moments(rest, sys.maxsize), bool(alpha))
            solution = solve_penalised(problem, alpha, settings) if alpha else solve_normal(problem)
            costs = (solution.residual_squares / problem.weight, solution.linear.squared_error(fold) / fold.weight)
            results.append((problem.moments.rows, *costs))
    if not results:
        return None
    rows, training, validation = np.array(results).T
    return round(rows.mean()), training / 2, validation / 2


def _needs_roots(problem: Problem, alpha: float) -> bool:
    """Whether the model came from a QR factorisation, so that the fits to its folds must too."""
    return not alpha and is_ill_conditioned(problem)


def _with_roots(pool: Pool, folds: Sequence[Moments], start: float = 0.0, stop: float = 1.0) -> list[Moments]:
    """`folds` are the moments of the rows between these shares."""
    return [with_root(fold, pool.rows([k], start, stop)) for k, fold in enumerate(folds)]


def cross_validate(
    pool: Pool, share: float, design: Design, folds: Sequence[Moments], alpha: float, settings: Settings
) -> CrossValidation | None:
    """`folds` are the moments of the leading `share` of the pool's rows."""
    if _needs_roots(Problem(design, merge_moments(folds, sys.maxsize), bool(alpha)), alpha):
        folds = _with_roots(pool, folds, stop=share)
    point = _fold_costs(design, folds, folds, alpha, settings)
    return None if point is None else _summary(point[2])


def _summary(costs: Array) -> CrossValidation:
    spread = float(np.sqrt(2 * costs).std(ddof=1)) if len(costs) > 1 else None
    return CrossValidation(math.sqrt(2 * costs.mean()), spread)


def curve_shares(rows: int, terms: int, count: int) -> list[float]:
    """Geometric shares of the rows, from about twice the terms."""
    fitted = rows * (FOLDS - 1) / FOLDS
    smallest = min(max(2 * terms, 20), 0.6 * fitted) if terms < 0.6 * fitted else 0.1 * fitted
    return [*np.geomspace(smallest / fitted, 1, count)[:-1].tolist(), 1.0]


def _points_from_moments(
    pool: Pool, problem: Problem, folds: Sequence[Moments], alpha: float, settings: Settings
) -> list[Point | None]:
    """Each size adds the rows between it and the last. The last size is the folds themselves."""
    points, prefixes, done = [], list[Moments](), 0.0
    rooted = _needs_roots(problem, alpha)
    folds = _with_roots(pool, folds) if rooted else folds
    for share in curve_shares(pool.training_rows, len(problem), SIZES):
        if share < 1:
            added = pool.read_moments(TRAINING, done, share)
            added = _with_roots(pool, added, done, share) if rooted else added
            prefixes, done = merge_groups(pool.limit, [prefixes, added]), share
        points.append(_fold_costs(problem.design, prefixes if share < 1 else folds, folds, alpha, settings))
    return points


def _points_from_refits(
    pool: Pool, problem: Problem, folds: Sequence[Moments], alpha: float, settings: Settings
) -> list[Point | None]:
    """Too wide for moments: conjugate gradient on each prefix, validated on the last fold only."""
    points: list[Point | None] = []
    plain, linear = DEFAULTS.changed(solver="cg", epochs=50, standardize=settings.penalty.standardize), None
    for share in curve_shares(pool.training_rows, len(problem), WIDE_SIZES):
        rows = pool.rows(range(FOLDS - 1), 0, share)
        if rows.count and folds[-1].rows:
            prefix = Problem(problem.design, rows.moments(0), bool(alpha))
            objective = Objective(prefix, rows, alpha, plain)
            solution = descend(objective, objective.start(linear), None, "cg", WIDE_TOLERANCE)
            linear = solution.linear
            costs = (
                solution.residual_squares / prefix.weight,
                mean_squared_error(linear, folds[-1], pool.rows([FOLDS - 1])),
            )
            points.append((rows.count, np.array([costs[0] / 2]), np.array([costs[1] / 2])))
    return points


def learning_curve(
    pool: Pool, problem: Problem, folds: Sequence[Moments], alpha: float, settings: Settings
) -> Curve | None:
    """None if there are too few rows to validate on."""
    find = _points_from_moments if problem.moments.complete else _points_from_refits
    with progress.activity("Learning curves", None):
        points = list({point[0]: point for point in find(pool, problem, folds, alpha, settings) if point}.values())
    if not points:
        return None
    sizes = [size for size, _, _ in points]
    training, validation = np.array([(fitted.mean(), held.mean()) for _, fitted, held in points]).T
    rounding = 1e-10 * problem.spreads[problem.basis.target] ** 2
    met = validation[-1] - training[-1] <= MET * validation[-1] + rounding
    short = np.flatnonzero(validation > validation[-1] * (1 + ENOUGH) + rounding).max(initial=-1)
    return Curve(
        sizes=sizes,
        train_cost=training.tolist(),
        cv_cost=validation.tolist(),
        cv_spread=[float(point[2].std(ddof=1)) if len(point[2]) > 1 else 0.0 for point in points],
        verdict="plateau" if met else "more-data-helps",
        enough_rows=sizes[short + 1] if met else None,
        rows=pool.training_rows,
    )
