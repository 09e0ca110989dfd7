"""Cross-validation, for a model's score, each point of a learning curve, and the choice of a penalty."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lrpipe.arrays import Array
from lrpipe.data.dataset import Dataset
from lrpipe.design.family import Family
from lrpipe.errors import Unlearnable
from lrpipe.fitting.problem import Problem, problem_of
from lrpipe.fitting.refits import OneStep, optimum_of, refitted_rows
from lrpipe.fitting.scores import mean_deviance
from lrpipe.fitting.solve import solve
from lrpipe.fitting.solvers.exact import is_ill_conditioned
from lrpipe.fitting.solvers.solver import Solver
from lrpipe.fitting.working import Expansion
from lrpipe.linalg.factorisation import ALIASED
from lrpipe.linalg.linear import Linear
from lrpipe.model.fitted import Fitted
from lrpipe.model.record import CrossValidation
from lrpipe.options.groups import Penalty, Solving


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
    training: Dataset,
    validation: Dataset,
    fit: Callable[[Dataset], Sequence[Linear]],
    folds: Iterable[int],
    score: Callable[[Linear, Dataset], float] | None = None,
) -> FoldCosts | None:
    """For each of `folds`, the costs on it of the models that `fit` makes from the other folds of `training`.

    `score` gives the mean deviance. The result is None if no fold has rows on both sides, and a model from `fit`.
    """
    score = score or mean_deviance
    rows = []
    own = []
    held_out = []
    for fold in folds:
        others = training.select(training.folds.keys() - {fold})
        if others.folds and (models := fit(others)):
            scored = validation.select([fold])
            rows.append(others.moments.rows)
            own.append(score(models[0], others) / 2)
            held_out.append([score(model, scored) / 2 for model in models])
    return FoldCosts(np.array(rows), np.array(own), np.array(held_out)) if rows else None


def refit(solver: Solver, dataset: Dataset) -> list[Linear]:
    """One model, or none if these rows allow none, as when they have no event."""
    if dataset.design.is_least_squares:
        return [solve(Problem(dataset.design, dataset.moments, bool(solver.alpha)), dataset, solver).linear]
    try:
        return [optimum_of(dataset, solver)[0]]
    except Unlearnable:
        return []


def needs_roots(dataset: Dataset, penalty: Penalty) -> bool:
    """Whether the whole fit takes a QR factorisation, so that the fits to its folds must too."""
    return not penalty.applies and is_ill_conditioned(Problem(dataset.design, dataset.moments, False))


def score_of(costs: Array, family: Family) -> CrossValidation:
    """From the cost on each fold."""
    scores = [family.score(2 * cost) for cost in costs.ravel().tolist()]
    spread = float(np.std(scores, ddof=1)) if len(scores) > 1 else None
    score = family.score(2 * float(costs.mean()))
    return CrossValidation(score if family.is_squared else None, spread, None if family.is_squared else score)


def validate(model: Fitted, dataset: Dataset, expansion: Expansion | None) -> CrossValidation | None:
    """The cross-validated score of the model that was fitted to `dataset`. None unless its moments are complete."""
    if not dataset.moments.complete:
        return None
    if model.absorption and model.rmse < ALIASED * model.predictor.spread[model.linear.basis.target]:
        return None  # sums by level have no digits left for such residuals
    solver = Solver(Solving(solver="exact"), model.penalty, strengths=np.array(model.strengths), keeps_strengths=True)
    if expansion is None:
        folds = dataset.summary(needs_roots(dataset, model.penalty))
        costs = cross_validate(folds, folds, functools.partial(refit, solver), folds.folds)
    elif model.rows <= refitted_rows(len(model.coefficients) + len(model.smooth_freedom)):
        folds = dataset.pilot(model.rows)
        fit = functools.partial(refit, replace(solver, start=model.linear))
        costs = cross_validate(folds, folds, fit, folds.folds, functools.partial(mean_deviance, family=model.family))
    else:
        one_step = OneStep.about(problem_of(dataset, model.penalty, model.baselines), solver, expansion)
        costs = cross_validate(expansion, expansion, one_step.fit, expansion.folds, one_step.mean_deviance)
    return costs and score_of(costs.validation, model.family)
