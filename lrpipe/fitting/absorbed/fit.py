"""The fit with absorbed effects, with its errors by fixest's rules."""

import functools
import math

import numpy as np

from lrpipe.arrays import Array
from lrpipe.data.dataset import Dataset
from lrpipe.data.reducers import Mapped, Together
from lrpipe.errors import Unlearnable, counted, listed
from lrpipe.fitting.absorbed.rows import Products, Scores
from lrpipe.fitting.absorbed.within import Within, solve_within
from lrpipe.fitting.clusters import ClusterSums, Nesting, combined, positive_root
from lrpipe.fitting.diagnostics import importance_of
from lrpipe.fitting.estimate import Estimate
from lrpipe.fitting.inference import Covariance, inference_of
from lrpipe.fitting.predictor import make_predictor
from lrpipe.fitting.problem import Problem
from lrpipe.fitting.solvers.solver import Solver
from lrpipe.kernels.keys import add_rows_at
from lrpipe.linalg.block import Block
from lrpipe.model.fitted import Absorption, Inference


def _sums_by_code(block: Block, codes: Array, count: int) -> Array:
    sums = np.zeros((count, block.values.shape[1]))
    add_rows_at(np.ascontiguousarray(block.values), codes, sums)
    return sums


def _covariance(within: Within, dataset: Dataset, solver: Solver, rows: int, levels: list[int]) -> Covariance:
    """Every effect costs its levels less one, unless it is nested in a cluster."""
    problem = within.problem
    design = problem.design
    factorisation = within.solution.factorisation
    assert factorisation is not None
    rank = len(factorisation.kept)
    freedom = rows - rank - sum(count - 1 for count in levels)
    classical = factorisation.whitener * math.sqrt(within.solution.residual_squares / freedom)
    unknown = np.zeros(len(problem), bool)
    if not design.cluster and solver.options.errors == "classical":
        return Covariance("classical", classical, freedom, unknown, [])
    bread = factorisation.whitener[1:] @ factorisation.whitener[1:].T
    scores = Scores(within.demeaning, within.singletons.levels, within.solution.linear.theta[within.columns])
    if design.cluster:
        sums = ClusterSums(_sums_by_code, dataset.engine.plan)
        ways, nested = dataset.reduce("Clustered errors", Mapped(scores, Together([sums, Nesting.among(design)])))
        meat, clusters = combined(ways, design.clusters, lambda table: table.T @ table)
        counted_levels = sum(count - 1 for e, count in enumerate(levels) if not Nesting.is_nested(nested, e))
        meat *= clusters / (clusters - 1) * (rows - 1) / (rows - rank - counted_levels)
        freedom = clusters - 1
    else:
        meat = dataset.reduce("Robust errors", Mapped(scores, Products())) * rows / freedom
    slopes, checks = positive_root(bread @ meat @ bread, len(design.clusters))
    root = np.pad(slopes, ((1, 0), (1, 0)))
    root[0, 0] = np.linalg.norm(classical[0])
    return Covariance("clustered" if design.cluster else "robust", root, freedom, unknown, checks)


def _inference(
    within: Within, dataset: Dataset, solver: Solver, origin: Array, absorption: Absorption, total: float
) -> tuple[Inference | None, list[str]]:
    problem = within.problem
    rows = problem.moments.rows - absorption.singletons
    levels = list(absorption.levels.values())
    rank = within.solution.rank + sum(count - 1 for count in levels)
    if rows <= rank:
        return None, ["The effects and the terms leave no degrees of freedom, so there are no standard errors."]
    covariance = _covariance(within, dataset, solver, rows, levels)
    variance = within.solution.residual_squares / (rows - rank)
    inference = inference_of(
        problem,
        within.solution,
        covariance,
        origin,
        df_residual=round(rows - rank),
        df_model=round(rank) - 1,
        residual_sd=math.sqrt(variance),
        adjusted_r2=1 - variance * (rows - 1) / total if total > 0 else None,
        aic=None,
        bic=None,
    )
    return inference, covariance.checks


def _checks(problem: Problem, within: Within) -> list[str]:
    checks = []
    if not within.converged:
        checks.append(
            f"The effects have not converged in {counted(within.steps, 'step')}, so the estimates are "
            "rough. Raise --memory, which makes room for a sparse factor, or absorb fewer effects."
        )
    explained = np.intersect1d(within.solution.aliased, problem.factorisation.kept)
    if len(explained):
        names = listed((problem.terms.names[j] for j in explained), 4)
        checks.append(f"The absorbed effects explain {names}, which leaves no slope to estimate. Leave that out.")
    return checks


def fit_absorbed(problem: Problem, dataset: Dataset, solver: Solver) -> Estimate:
    within = solve_within(problem, dataset)
    solution = within.solution
    alone = within.singletons
    if alone.rows == problem.moments.rows:
        raise Unlearnable(
            "Every row is alone in some absorbed level, so none is left to learn from. Absorb fewer effects."
        )
    target = problem.basis.target
    weight = problem.weight - alone.weight
    gram = problem.moments.gram
    total = gram[target, target] - alone.squares - (gram[0, target] - alone.sum) ** 2 / weight
    left = within.problem.products(within.problem.moments, np.array([target]))[0, 0]
    absorption = Absorption(
        levels={each.name: int((~gone).sum()) for each, gone in zip(problem.design.absorbed, alone.levels)},
        singletons=alone.rows,
        weight=weight,
        within_r2=float(1 - solution.residual_squares / left) if left > 1e-20 * total else None,
        converged=within.converged,
    )
    predictor, origin = make_predictor(problem, solution.linear)
    infer = functools.partial(_inference, within, dataset, solver, origin, absorption, float(total))
    inference, doubts = infer() if solver.has_errors else (None, [])
    assert solution.factorisation is not None
    return Estimate(
        solution=solution,
        predictor=predictor,
        origin=origin,
        inference=inference,
        r2=float(1 - solution.residual_squares / total) if total > 0 else None,
        importance=importance_of(within.problem, solution.factorisation, solution.linear.theta[problem.columns]),
        checks=[*_checks(problem, within), *doubts],
        absorption=absorption,
        within=within.problem,
        stand_ins=within.stand_ins,
    )
