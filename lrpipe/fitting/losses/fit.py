"""The fit under the Huber or the quantile loss, with its standard errors."""

import functools
import math
from dataclasses import replace

import msgspec
import numpy as np

from lrpipe.arrays import Array
from lrpipe.data.dataset import Dataset
from lrpipe.design.family import Family, Huber, Terms
from lrpipe.errors import counted
from lrpipe.fitting.diagnostics import steps_without_each
from lrpipe.fitting.estimate import Estimate
from lrpipe.fitting.inference import Covariance, covariance_of, errors_of, inference_of, sandwich_root
from lrpipe.fitting.losses.huber import LEAST_SCALE, solve_huber
from lrpipe.fitting.losses.quantile import bandwidth, solve_quantile
from lrpipe.fitting.losses.search import Search, weighted_quantile
from lrpipe.fitting.predictor import make_predictor
from lrpipe.fitting.problem import Problem
from lrpipe.fitting.solvers.exact import factorise
from lrpipe.fitting.solvers.solver import Solution, Solver
from lrpipe.fitting.working import LEAST_INFORMATION, WorkingDataset
from lrpipe.linalg.block import Block
from lrpipe.linalg.linear import Linear

MANY_TIES = 0.02  # as a share of the rows
FEW_BEYOND = 5  # rows for each term


def _huber_terms(family: Huber, block: Block, predictor: Array) -> Terms:
    terms = family.terms(block.target, predictor)
    return terms._replace(information=np.maximum(terms.information, LEAST_INFORMATION))


def _solve(search: Search) -> tuple[WorkingDataset, Family]:
    problem = search.problem
    solver = search.solver
    earlier = problem.in_terms(solver.start.on(problem.basis), bool(solver.alpha)) if solver.start else None
    if problem.design.loss == "quantile":
        return solve_quantile(search, earlier), problem.design.family
    linear, scale = solve_huber(search, earlier)
    family = Huber(scale)
    return WorkingDataset(problem, search.dataset, linear, functools.partial(_huber_terms, family)), family


def optimum_of(problem: Problem, dataset: Dataset, solver: Solver) -> tuple[WorkingDataset, Family]:
    """The expansion at the optimum, and the loss with its scale."""
    return _solve(Search(problem, dataset, solver))


def best_constant(problem: Problem, residuals: Array, weights: Array) -> float:
    """For Huber's loss, the median will do."""
    share = problem.design.quantile if problem.design.loss == "quantile" else 0.5
    return weighted_quantile(residuals, weights, share * weights.sum()) if problem.design.intercept else 0.0


def fit_loss(problem: Problem, dataset: Dataset, solver: Solver) -> Estimate:
    search = Search(problem, dataset, solver)
    working, family = _solve(search)
    linear = problem.linear_at(working.linear.theta)
    predictor, origin = make_predictor(problem, linear)
    kept = search.factorisation.kept if search.factorisation else np.flatnonzero(problem.live)
    aliased = np.setdiff1d(np.arange(len(problem)), kept)
    solution = Solution(linear, working.total.squares, aliased, search.factorisation, alpha=solver.alpha)
    total = dataset.moments.target_squares(dataset.moments.target_mean)
    rows = search.rows
    estimate = Estimate(
        solution=solution,
        predictor=predictor,
        origin=origin,
        inference=None,
        r2=1 - working.total.squares / total if total > 0 else None,
        importance=_importance(search, family, working.linear, dataset.sample or rows),
        checks=[],
        deviance=working.total.deviance,
        null_predictor=best_constant(problem, rows.target.astype(np.float64) - rows.offset, rows.weights_or_ones()),
        scale=family.scale if isinstance(family, Huber) else None,
        expansion=working,
    )
    has_spread, checks = _review(search, family, working.linear)
    if not (solver.has_errors and has_spread and problem.moments.rows > len(kept)):
        return replace(estimate, checks=checks)
    own, own_solution, covariance = _covariance(search, solution, working)
    is_normal = isinstance(family, Huber) and not problem.design.cluster
    statistics = {"df_model": len(kept) - problem.design.intercept, "normal": is_normal, "aic": None, "bic": None}
    inference = inference_of(own, own_solution, covariance, origin, **statistics)
    return replace(estimate, inference=inference, checks=[*checks, *covariance.checks])


def _covariance(search: Search, solution: Solution, working: WorkingDataset) -> tuple[Problem, Solution, Covariance]:
    """And the problem and the solution in whose terms it is."""
    problem = search.problem
    design = problem.design
    options = search.solver.options
    total = working.total
    rows = problem.moments.rows
    rank = len(problem) - len(solution.aliased)
    information = total.moments.weight / total.weight
    variance = total.pearson / (rows - rank) / information
    is_classical = options.errors == "classical" and not design.cluster
    if is_classical and design.loss == "huber":  # Huber's first formula, with his correction for few rows
        correction = 1 + rank / rows * (1 - information) / information
        return (
            problem,
            solution,
            covariance_of(problem, solution, working, options, variance * correction**2 / information),
        )
    own = problem.with_moments(working.moments)
    factorisation = factorise(own, working)
    aliased = np.setdiff1d(np.arange(len(own)), factorisation.kept)
    at_optimum = Solution(problem.constant(0.0), total.deviance, aliased, factorisation, by_qr=search.is_rooted)
    if is_classical and not design.weights and not search.is_rooted:
        whitener = factorisation.whitener
        meat = whitener.T @ own.products(problem.moments, own.columns) @ whitener
        root = sandwich_root(whitener, meat * design.quantile * (1 - design.quantile))
        return own, at_optimum, Covariance("classical", root, rows - rank, np.zeros(len(own), bool), [])
    robust = msgspec.structs.replace(options, errors="robust")
    assert solution.factorisation is not None
    rough = errors_of(problem, solution.factorisation.whitener * math.sqrt(variance / information))
    return own, at_optimum, covariance_of(own, at_optimum, working, robust, variance, False, rough)


def _review(search: Search, family: Family, linear: Linear) -> tuple[bool, list[str]]:
    """Whether the residuals have the spread that standard errors need, and a line for each doubt."""
    problem = search.problem
    design = problem.design
    residuals = search.residuals(linear)
    ties = (np.count_nonzero(np.abs(residuals) <= 10 * LEAST_SCALE * search.resolution) - len(problem)) / len(residuals)
    if isinstance(family, Huber):
        if family.scale > 2 * LEAST_SCALE * search.resolution:
            return True, []
        return False, [
            "Half of the rows or more lie exactly on the fit, so Huber's scale is 0 and the rest are outliers."
        ]
    checks = []
    has_spread = bandwidth(design.quantile, problem.moments.rows, residuals) > search.resolution
    if ties > MANY_TIES or not has_spread:
        errors = (
            "Standard errors take it to be continuous, so they are rough"
            if has_spread
            else "There are no standard errors"
        )
        checks.append(
            f"{max(ties, 0):.0%} of the rows lie exactly on the fit, as {design.target.name} has ties. {errors}."
        )
    beyond = math.floor(problem.moments.rows * min(design.quantile, 1 - design.quantile))
    if beyond < FEW_BEYOND * len(problem) and design.quantile != 0.5:
        checks.append(
            f"Only about {counted(beyond, 'row')} can lie beyond this quantile, for {counted(len(problem), 'term')}, "
            "so the estimates and their errors are rough. Use more rows, or a --quantile nearer 0.5."
        )
    return has_spread, checks


def _importance(search: Search, family: Family, linear: Linear, sample: Block) -> dict[str, float]:
    """The rise in mean deviance on a sample when the other features stand in for one, as they do in least squares."""
    problem = search.problem
    sample = problem.basis.admit(sample)
    weights = sample.weights_or_ones()
    predictor = linear.predict(sample)
    before = family.terms(sample.target, predictor)
    own_constant = best_constant(problem, sample.target - predictor, weights)
    rises = {}
    for name, step in steps_without_each(problem, search.factorisation or problem.factorisation, linear):
        without = problem.moved(linear, step).predict(sample)
        without += best_constant(problem, sample.target - without, weights) - own_constant
        # The first-order part is 0 over all rows, and in a sample only noise.
        each = family.deviance(sample.target, without) - before.deviance + 2 * before.score * (without - predictor)
        rises[name] = max(0.0, float(weights @ each / weights.sum()))
    return dict(sorted(rises.items(), key=lambda item: -item[1]))
