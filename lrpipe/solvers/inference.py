"""Standard errors and the statistics of R's summary table. Conventions follow statsmodels."""

import math

import numpy as np

from lrpipe.model.fitted import Inference
from lrpipe.numerics.arrays import Array
from lrpipe.runtime.settings import Settings
from lrpipe.solvers.passes import Rows
from lrpipe.solvers.problem import Problem, Solution
from lrpipe.solvers.sandwich import cluster_meat, robust_meat


def has_constant(problem: Problem, solution: Solution) -> bool:
    """Whether the terms span a constant, as an intercept or a full set of levels does."""
    if problem.design.intercept or any(factor.scale is None for factor in problem.design.factors):
        return True
    if solution.factor is None or solution.alpha or len(solution.factor.norms) != len(problem):
        return False
    sums = problem.project(problem.moments.sums)
    return bool(problem.weight - sums @ solution.factor.solve(sums) < 1e-12 * problem.weight and _flat(problem))


def _flat(problem: Problem) -> bool:
    """False if a column only looks constant because its offset dwarfs its spread."""
    spreads = problem.spreads[problem.columns]
    return not ((spreads > 0) & (spreads < 1e-5 * np.abs(problem.shifts[problem.columns]))).any()


def total_squares(problem: Problem, solution: Solution) -> float:
    if has_constant(problem, solution):
        return float(problem.spreads[problem.basis.target] ** 2 * problem.weight)
    return problem.moments.target_squares(0.0)


def infer(problem: Problem, solution: Solution, rows: Rows | None, settings: Settings, origin: Array) -> Inference:
    """`origin` lays the covariance out as the predictor's columns."""
    assert solution.factor is not None
    count, rank, squares = problem.moments.rows, len(solution.factor.kept), solution.residual_squares
    constant = has_constant(problem, solution)
    df_model, df_residual = rank - constant, count - rank
    variance = squares / df_residual if df_residual else math.nan
    whitener, df_tests = solution.factor.whitener, df_residual
    total = total_squares(problem, solution)
    f_statistic = _ratio(total - squares, df_model * variance)
    if settings.cluster is None and settings.errors == "classical":
        root = whitener * math.sqrt(variance)
    else:
        assert rows is not None
        if settings.cluster:
            meat, clusters = cluster_meat(problem, solution, rows)
            meat, df_tests = meat * clusters / (clusters - 1) * (count - 1), clusters - 1
        else:
            meat = robust_meat(problem, solution, rows) * count
        values, vectors = np.linalg.eigh(meat)
        root = whitener @ (vectors * np.sqrt(np.maximum(values, 0) / (df_residual or math.nan)))
        f_statistic = _wald(problem, solution, root) if constant == problem.design.intercept else None

    errors, lifted = np.linalg.norm(root, axis=1), problem.lift(root)
    if problem.design.intercept:
        errors[0] = np.linalg.norm(lifted[0] - problem.shifts @ lifted)
    errors[solution.aliased] = math.nan
    deviance = None
    if squares > 0:
        deviance = count * (math.log(2 * math.pi * squares / count) + 1) - problem.moments.log_weights
    unexplained = _ratio(variance * (count - constant), total)
    return Inference(
        kind="clustered" if settings.cluster else settings.errors,
        std_errors=[None if math.isnan(error) else error for error in errors.tolist()],
        df_model=df_model,
        df_residual=df_residual,
        df_tests=df_tests,
        residual_sd=math.sqrt(variance) if df_residual else None,
        adjusted_r2=None if unexplained is None else 1 - unexplained,
        f_statistic=f_statistic,
        aic=None if deviance is None else deviance + 2 * rank,
        bic=None if deviance is None else deviance + math.log(count) * rank,
        root=(lifted[origin] * (origin >= 0)[:, None]).astype("<f8").tobytes(),
    )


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
