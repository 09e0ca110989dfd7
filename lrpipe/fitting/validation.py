"""Cross-validation, for a model's score, each point of a learning curve, and the choice of a penalty."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lrpipe.arrays import Array
from lrpipe.data.dataset import Dataset
from lrpipe.errors import InputError
from lrpipe.fitting.problem import Problem
from lrpipe.fitting.scores import mean_deviance
from lrpipe.fitting.solve import solve
from lrpipe.fitting.solvers.exact import is_ill_conditioned
from lrpipe.fitting.solvers.penalised import Quadratic
from lrpipe.fitting.solvers.solver import Solver
from lrpipe.linalg.linear import Linear
from lrpipe.model.fitted import Fitted, PenaltyPath
from lrpipe.model.record import CrossValidation
from lrpipe.options.groups import Penalty, Solving

SHOWN_TERMS = 12


class FoldCosts(NamedTuple):
    """A cost is half the mean deviance."""

    rows: Array  # (folds,): that each fit has learned from
    training: Array  # (folds,): of each fold's first model
    validation: Array  # (folds, models)

    @property
    def spread(self) -> Array:
        """(models,): the standard deviation over the folds; 0 for one fold."""
        spread: Array = self.validation.std(axis=0, ddof=int(len(self.validation) > 1))
        return spread


def cross_validate(
    training: Dataset, validation: Dataset, fit: Callable[[Dataset], Sequence[Linear]], folds: Iterable[int]
) -> FoldCosts | None:
    """For each of `folds`, the costs on it of the models that `fit` makes from the other folds of `training`.

    None if no fold has rows on both sides.
    """
    rows = []
    own = []
    held_out = []
    for fold in folds:
        others = training.select(training.folds.keys() - {fold})
        if others.folds:
            models = fit(others)
            scored = validation.select([fold])
            rows.append(others.moments.rows)
            own.append(mean_deviance(models[0], others) / 2)
            held_out.append([mean_deviance(model, scored) / 2 for model in models])
    return FoldCosts(np.array(rows), np.array(own), np.array(held_out)) if rows else None


def refit(solver: Solver, dataset: Dataset) -> list[Linear]:
    return [solve(Problem(dataset.design, dataset.moments, bool(solver.alpha)), dataset, solver).linear]


def needs_roots(dataset: Dataset, penalty: Penalty) -> bool:
    """Whether the whole fit takes a QR factorisation, so that the fits to its folds must too."""
    return not penalty.applies and is_ill_conditioned(Problem(dataset.design, dataset.moments, False))


def score_of(costs: FoldCosts) -> CrossValidation:
    rmses = np.sqrt(2 * costs.validation)
    return CrossValidation(math.sqrt(2 * costs.validation.mean()), float(rmses.std(ddof=1)) if len(rmses) > 1 else None)


def validate(model: Fitted, dataset: Dataset) -> CrossValidation | None:
    """The cross-validated score of the model that was fitted to `dataset`. None unless its moments are complete."""
    if not dataset.moments.complete:
        return None
    solver = Solver(Solving(solver="exact"), model.penalty)
    folds = dataset.summary(needs_roots(dataset, model.penalty))
    costs = cross_validate(folds, folds, lambda others: refit(solver, others), folds.folds)
    return costs and score_of(costs)


def penalty_path(problem: Problem, dataset: Dataset, penalty: Penalty) -> tuple[float, PenaltyPath, Linear]:
    """Alpha, cross-validated if it is "auto"; the whole path; and the model on it that is nearest to alpha's."""
    quadratic = Quadratic(problem, penalty)
    alphas = quadratic.grid()
    betas = quadratic.path(alphas)  # (terms, alphas)
    costs = _path_costs(dataset.summary(), penalty, alphas) if penalty.alpha == "auto" else None
    alpha = float(alphas[costs.validation.mean(axis=0).argmin()] if costs else penalty.alpha)
    effects = betas * problem.spreads[problem.columns, None]
    names = problem.terms.names
    leading = [j for j in np.argsort(-np.abs(effects).sum(axis=1))[:SHOWN_TERMS] if problem.columns[j]]
    path = PenaltyPath(
        alphas=alphas.tolist(),
        effects={names[j]: effects[j].tolist() for j in leading},
        nonzero=np.count_nonzero(betas, axis=0).tolist(),
        cv_cost=costs.validation.mean(axis=0).tolist() if costs else None,
        cv_spread=costs.spread.tolist() if costs else None,
    )
    return alpha, path, problem.linear(betas[:, np.abs(np.log(alphas / alpha)).argmin()])


def _path_costs(folds: Dataset, penalty: Penalty, alphas: Array) -> FoldCosts:
    def fit_path(others: Dataset) -> list[Linear]:
        problem = Problem(others.design, others.moments, True)
        return [problem.linear(beta) for beta in Quadratic(problem, penalty).path(alphas).T]

    costs = cross_validate(folds, folds, fit_path, folds.folds)
    if costs is None:
        raise InputError("--alpha auto needs rows in at least two folds. Give a number instead.")
    return costs
