"""Standard errors and the statistics of R's summary table. Conventions follow statsmodels."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from lrpipe.model.fitted import Inference
from lrpipe.numerics import rows as kernels
from lrpipe.numerics.arrays import Array
from lrpipe.numerics.block import Block, slices
from lrpipe.numerics.labels import Labels
from lrpipe.numerics.linear import Linear, row_arguments
from lrpipe.numerics.moments import moments_of
from lrpipe.runtime.engine import MB
from lrpipe.runtime.errors import InputError
from lrpipe.runtime.settings import Settings
from lrpipe.solvers.passes import Rows, accumulate
from lrpipe.solvers.problem import Problem, Solution

Scores = tuple[Labels, Array]  # clusters, and each one's sum of weight × residual × row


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
            meat, clusters = _cluster_meat(problem, solution, rows)
            meat, df_tests = meat * clusters / (clusters - 1) * (count - 1), clusters - 1
        else:
            meat = _robust_meat(problem, solution, rows) * count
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


def _residuals(linear: Linear, block: Block) -> Array:
    residuals: Array = linear.predict(block) - block.target
    return residuals


def _robust_products(problem: Problem, solution: Solution, blocks: Iterator[Block]) -> Array:
    assert solution.factor is not None
    whitener, size = solution.factor.whitener, problem.basis.size
    meat = np.zeros((whitener.shape[1],) * 2)
    if solution.by_qr:  # whiten each row first, since products of such columns have lost the digits
        for block in slices(blocks, size):
            scale = _residuals(solution.linear, block) * np.sqrt(block.weights_or_ones())
            scores = problem.expand(block)[:, :-1] @ whitener * scale[:, None]
            meat += scores.T @ scores
        return meat
    recoded = (block.recoded(problem.basis.labels) for block in blocks)
    squared = ((block, (_residuals(solution.linear, block) * block.weights_or_ones()) ** 2) for block in recoded)
    moments = accumulate((moments_of(block, size, weights) for block, weights in squared), size)
    if moments is not None:
        meat += whitener.T @ problem.products(moments.on(problem.basis), problem.columns) @ whitener
    return meat


def _robust_meat(problem: Problem, solution: Solution, rows: Rows) -> Array:
    """Σ (weight × residual)² z zᵀ over whitened rows z."""
    return rows.reduce("Robust errors", functools.partial(_robust_products, problem, solution), _sum)


def _sum(arrays: list[Array]) -> Array:
    return sum(arrays[1:], arrays[0])


def _cluster_scores(linear: Linear, budget: int, blocks: Iterator[Block]) -> list[Scores]:
    found: list[Scores] = []
    for block in blocks:
        clusters = Labels(block.labels.lists[-1:])
        block = block.recoded(linear.basis.labels)
        sums = _score_table(clusters, linear.basis.size, budget)
        weighted = _residuals(linear, block) * block.weights_or_ones()
        kernels.add_scores(*row_arguments(linear.basis, block), weighted, sums)
        found = _merge_scores(budget, [found, [(clusters, sums)]])
    return found


def _score_table(clusters: Labels, columns: int, budget: int) -> Array:
    """Zeros for every cluster and column, and a last column that counts rows."""
    if (needed := 8 * clusters.sizes[0] * (columns + 1)) > budget:
        raise InputError(
            f"--cluster has at least {clusters.sizes[0]:,} clusters, whose sums need about "
            f"{6 * needed // MB + 500:,} MB. Raise --memory, or pass --errors robust instead."
        )
    return np.zeros((clusters.sizes[0], columns + 1))


def _merge_scores(budget: int, results: list[list[Scores]]) -> list[Scores]:
    every = [scores for result in results for scores in result]
    if len(every) < 2:
        return every
    union = Labels.union([clusters for clusters, _ in every])
    total = _score_table(union, every[0][1].shape[1] - 1, budget)
    for clusters, sums in every:
        total[clusters.maps_to(union)[0]] += sums
    return [(union, total)]


def _cluster_meat(problem: Problem, solution: Solution, rows: Rows) -> tuple[Array, int]:
    assert solution.factor is not None
    budget = rows.engine.spare_bytes // 6
    each = functools.partial(_cluster_scores, solution.linear, budget)
    [(_, sums)] = rows.reduce("Clustered errors", each, functools.partial(_merge_scores, budget))
    clusters = int(np.count_nonzero(sums[:, -1]))
    if clusters < 2:
        raise InputError("--cluster needs at least two clusters, and its column has one value. Choose another.")
    scores = sums[:, :-1] @ problem.lift(solution.factor.whitener)
    return scores.T @ scores, clusters
