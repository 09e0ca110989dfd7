"""Standard errors and the statistics of R's summary table. Conventions follow statsmodels."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from lrpipe.arrays import Array
from lrpipe.data.dataset import Dataset
from lrpipe.errors import counted, listed
from lrpipe.fitting.clusters import positive_root
from lrpipe.fitting.problem import Problem
from lrpipe.fitting.sandwich import cluster_meat, robust_meat
from lrpipe.fitting.solvers.solver import Solution
from lrpipe.model.fitted import Inference
from lrpipe.options.groups import Solving

VANISHED = 1e-6  # a sandwich error under this share of the classical one is rounding
ENDLESS = 1e4  # one of so many times that rests on rows where the loss does not bend


def has_constant(problem: Problem, solution: Solution) -> bool:
    """Whether the terms span a constant, as an intercept or a full set of levels does."""
    if problem.design.intercept or any(factor.multiplier is None for factor in problem.design.factors):
        return True
    if (
        solution.factorisation is None
        or solution.alpha
        or solution.smoothing
        or len(solution.factorisation.norms) != len(problem)
    ):
        return False
    sums = problem.project(problem.moments.sums)
    return bool(problem.weight - sums @ solution.factorisation.solve(sums) < 1e-12 * problem.weight and _flat(problem))


def _flat(problem: Problem) -> bool:
    """False if a column only looks constant because its offset dwarfs its spread."""
    spreads = problem.spreads[problem.columns]
    return not ((spreads > 0) & (spreads < 1e-5 * np.abs(problem.shifts[problem.columns]))).any()


def total_squares(problem: Problem, solution: Solution) -> float:
    if has_constant(problem, solution):
        return float(problem.spreads[problem.basis.target] ** 2 * problem.weight)
    return problem.moments.target_squares(0.0)


class Covariance(NamedTuple):
    kind: Literal["classical", "robust", "clustered"]
    root: Array  # (terms, rank): the covariance is root·rootᵀ
    df_tests: int
    unknown: Array  # (terms,), true for those that get no standard error
    checks: list[str]  # a line for each doubt


def sandwich_root(whitener: Array, meat: Array) -> Array:
    values, vectors = np.linalg.eigh(meat)
    root: Array = whitener @ (vectors * np.sqrt(np.maximum(values, 0)))
    return root


def covariance_of(
    problem: Problem,
    solution: Solution,
    dataset: Dataset,
    options: Solving,
    variance: float,
    is_hc1: bool = True,
    yardstick: Array | None = None,
) -> Covariance:
    """`variance` is that of a residual of weight 1. Unless `is_hc1`, robust errors are not scaled by the rank.

    `yardstick` has rough errors, where the classical ones of this problem are none.
    """
    assert solution.factorisation is not None
    whitener = solution.factorisation.whitener
    count = problem.moments.rows
    df_residual = round(count - solution.rank)
    classical = whitener * math.sqrt(variance)
    unknown = np.zeros(len(problem), bool)
    if not problem.design.cluster and options.errors == "classical":
        return Covariance("classical", classical, df_residual, unknown, [])
    checks: list[str] = []
    df_tests = df_residual
    if problem.design.cluster:
        meat, clusters, spans = cluster_meat(problem, solution.linear, whitener, dataset)
        meat = meat * clusters / (clusters - 1) * (count - 1)
        df_tests = clusters - 1
        if solution.residual_squares > 0:
            unknown, checks = _within_clusters(problem, spans)
    else:
        meat = robust_meat(problem, solution.linear, whitener, solution.by_qr, dataset)
        meat = meat * (count if is_hc1 else df_residual)
    meat = meat / (df_residual or math.nan)
    if solution.smoothing:  # the doubt that the penalty stands for is no part of the rows' scores
        meat = meat + variance * whitener.T @ (solution.smoothing.ridge[:, None] * whitener)
    root = sandwich_root(whitener, meat) if df_residual else whitener * math.nan
    if len(problem.design.clusters) > 1 and df_residual:
        root, doubts = _repaired(problem, whitener @ meat @ whitener.T, root)
        checks += doubts
    if yardstick is not None:
        errors = errors_of(problem, root)
        unknown |= (errors < VANISHED * yardstick) | (errors > ENDLESS * yardstick)
    elif not problem.uneven:  # such weights make the classical errors no yardstick
        unknown |= errors_of(problem, root) < VANISHED * errors_of(problem, classical)
    unknown[solution.aliased] = unknown[problem.bends] = False
    if unknown.any():
        checks.insert(0, _unknown_errors(problem, unknown))
    return Covariance("clustered" if problem.design.cluster else "robust", root, df_tests, unknown, checks)


def _repaired(problem: Problem, covariance: Array, root: Array) -> tuple[Array, list[str]]:
    """The `root`, unless the covariance has none. Then it is repaired as it is reported, with the intercept at zero."""
    reported = np.eye(len(problem))
    if problem.design.intercept:
        reported[0] -= (problem.centres + problem.reported_shifts)[problem.columns]
    repaired, doubts = positive_root(reported @ covariance @ reported.T, len(problem.design.clusters))
    return np.linalg.solve(reported, repaired) if doubts else root, doubts


def inference_of(
    problem: Problem, solution: Solution, covariance: Covariance, origin: Array, **statistics: Any
) -> Inference:
    """`origin` lays the covariance out as the predictor."""
    assert solution.factorisation is not None
    errors = errors_of(problem, covariance.root)
    statistics.setdefault("df_residual", round(problem.moments.rows - solution.rank))
    errors[covariance.unknown] = errors[solution.aliased] = math.nan
    return Inference(
        kind=covariance.kind,
        std_errors=[None if math.isnan(error) else error for error in errors[problem.terms.listed].tolist()],
        df_tests=covariance.df_tests,
        root=(problem.lift(covariance.root)[origin] * (origin >= 0)[:, None]).astype("<f8").tobytes(),
        **statistics,
    )


def infer(
    problem: Problem, solution: Solution, dataset: Dataset, options: Solving, origin: Array
) -> tuple[Inference, list[str]]:
    """That of least squares, and a line for each doubt about its errors."""
    count = problem.moments.rows
    rank = solution.rank
    squares = solution.residual_squares
    constant = has_constant(problem, solution)
    variance = squares / (count - rank) if count > rank else math.nan
    total = total_squares(problem, solution)
    covariance = covariance_of(problem, solution, dataset, options, variance)
    f_statistic = _ratio(total - squares, (rank - constant) * variance)
    if covariance.kind != "classical":
        testable = constant == problem.design.intercept and not covariance.unknown[problem.columns != 0].any()
        f_statistic = _wald(problem, solution, covariance.root) if testable else None
    f_statistic = None if solution.smoothing else f_statistic
    deviance = None
    if squares > 0:
        deviance = count * (math.log(2 * math.pi * squares / count) + 1) - problem.moments.log_weights
    unexplained = _ratio(variance * (count - constant), total)
    inference = inference_of(
        problem,
        solution,
        covariance,
        origin,
        df_model=round(rank) - constant,
        residual_sd=math.sqrt(variance) if count > rank else None,
        adjusted_r2=None if unexplained is None else 1 - unexplained,
        f_statistic=f_statistic,
        aic=None if deviance is None else deviance + 2 * rank,
        bic=None if deviance is None else deviance + math.log(count) * rank,
    )
    return inference, covariance.checks


def errors_of(problem: Problem, root: Array) -> Array:
    """Each term's standard error under the covariance root·rootᵀ, with the intercept taken at zero."""
    errors: Array = np.linalg.norm(root, axis=1)
    if problem.design.intercept:
        lifted = problem.lift(root)
        errors[0] = np.linalg.norm(lifted[0] - problem.reported_shifts @ lifted)
    return errors


def _within_clusters(problem: Problem, spans: Array) -> tuple[Array, list[str]]:
    """The terms that the clusters cannot give an error, and a line for each factor whose errors they understate.

    The residuals of a level sum to zero. If it lies within one cluster, its own noise cancels from the scores.
    """
    basis = problem.basis
    design = problem.design
    unknown = np.zeros(basis.size, bool)
    checks = []
    for f, factor in enumerate(design.factors):
        columns = np.arange(basis.starts[f], basis.starts[f + 1])
        columns = columns[problem.moments.tally[columns - basis.dense, 0] > 0]
        confined = int(np.count_nonzero(spans[columns] <= 1))
        if confined == len(columns):
            unknown[columns] = True
            # The baseline level's effect is the intercept, and its slope is that of the number alone.
            unknown[0] |= factor.multiplier is None
            unknown[[1 + j for j, number in enumerate(design.numeric) if number.expr == factor.multiplier]] = True
        elif confined:
            checks.append(
                f"{factor.name} has {counted(confined, 'level')} found in only one cluster, so the standard errors "
                "of contrasts with those are too small. Merge rare levels."
            )
    return unknown[problem.columns], checks


def _unknown_errors(problem: Problem, unknown: Array) -> str:
    names = problem.terms.names
    terms = listed((names[j] for j in np.flatnonzero(unknown)), 3)
    if problem.design.cluster:
        clusters = listed(each.name for each in problem.design.clusters)
        return (
            f"No standard error for {terms}: each rests on single clusters of {clusters}, "
            "which cannot show its noise. To test these terms, pass --errors robust in place of --cluster."
        )
    cause = "fitted exactly" if problem.design.loss == "squared" else "fitted exactly, or all far off"
    return f"No robust standard error for {terms}: each rests on rows that are {cause}. Merge rare levels."


def _ratio(above: float, below: float) -> float | None:
    return float(above / below) if below > 0 else None


def _wald(problem: Problem, solution: Solution, root: Array) -> float | None:
    """F for all slopes being zero, under the covariance root·rootᵀ."""
    slopes = np.setdiff1d(np.flatnonzero(problem.columns != 0), solution.aliased)
    norms = np.linalg.norm(root[slopes], axis=1)
    if not len(slopes) or not (norms > 0).all():
        return None
    beta = solution.linear.theta[problem.columns[slopes]]
    whitened, _, rank, _ = np.linalg.lstsq(root[slopes] / norms[:, None], beta / norms, rcond=1e-7)
    return float(whitened @ whitened / rank) if rank == len(slopes) else None
