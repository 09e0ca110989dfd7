"""The deviance to second order about some coefficients. That is a weighted least-squares problem, from one pass."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from lrpipe.arrays import Array
from lrpipe.data.dataset import Dataset
from lrpipe.data.reducers import ByFold, Mapped, Reducer
from lrpipe.design.family import Family, Terms
from lrpipe.fitting.problem import Problem
from lrpipe.linalg.block import Block
from lrpipe.linalg.linear import Linear
from lrpipe.linalg.moments import Moments, moments_like, summed

S = TypeVar("S")
TermsOf = Callable[[Block, Array], Terms]  # from rows and their linear predictor. No information may be 0
LEAST_INFORMATION = 1e-8


def observed_terms(family: Family, block: Block, predictor: Array) -> Terms:
    terms = family.terms(block.target, predictor)
    if family.link == "logit":  # a wrong and certain prediction would have an endless working residual
        np.maximum(terms.information, LEAST_INFORMATION * np.abs(terms.score), out=terms.information)
    return terms


def expected_terms(family: Family, block: Block, predictor: Array) -> Terms:
    terms = family.terms(block.target, predictor)
    return terms._replace(information=terms.expected)


def _working_rows(block: Block, terms: Terms) -> Block:
    """With the working residual as their target and the information as their weight. The product is the score."""
    weights = terms.information * block.weights if len(block.weights) else terms.information
    return block.reweighted(terms.score / terms.information, weights)


def _working_rows_at(linear: Linear, terms_of: TermsOf, block: Block) -> Block:
    return _working_rows(block, terms_of(block, linear.predict(block)))


class Local(NamedTuple):
    """What a pass finds about some rows. The sums are weighted."""

    moments: Moments  # of the working rows
    weight: float
    deviance: float
    pearson: float
    squares: float  # of the target less its prediction

    @staticmethod
    def sum(many: list["Local"]) -> "Local":
        moments, *sums = zip(*many)
        with np.errstate(over="ignore", invalid="ignore"):
            return Local(summed(moments), *map(sum, sums))

    @property
    def scores(self) -> Array:
        """(columns of the basis,): minus the gradient of half the deviance. The moments must be complete."""
        scores: Array = self.moments.gram[self.moments.basis.target]
        return scores

    def deviance_after(self, step: Array) -> float:
        return max(0.0, self.deviance - 2 * float(step @ self.scores) + float(step @ self.moments.gram @ step))


@dataclass(frozen=True)
class _LocalOf(Reducer[Local]):
    outline: Moments
    linear: Linear
    terms_of: TermsOf
    with_pearson: bool

    def of(self, block: Block) -> Local:
        block = self.outline.basis.admit(block)
        weights = block.weights

        def total(values: Array) -> float:
            return float(weights @ values if len(weights) else values.sum())

        with np.errstate(over="ignore", invalid="ignore"):  # a step that is too long is then halved
            terms = self.terms_of(block, self.linear.predict(block))
            working = _working_rows(block, terms)
            return Local(
                moments=moments_like(self.outline, working, working.column(working.layout.weight)),
                weight=float(weights.sum()) if len(weights) else len(block),
                deviance=total(terms.deviance),
                pearson=total(terms.score**2 / terms.expected) if self.with_pearson else 0.0,
                squares=total((block.target - terms.mean) ** 2),
            )

    def merge(self, states: list[Local]) -> Local:
        return Local.sum(states)


class Expansion(Dataset):
    """The working moments of each fold at `linear`, in its basis. The target there must have no shift."""

    def __init__(self, rows: Dataset, linear: Linear, parts: Mapping[int, Local]) -> None:
        super().__init__(rows.design, rows.engine, rows.limit, {fold: each.moments for fold, each in parts.items()})
        self.linear = linear
        self.parts = parts

    @functools.cached_property
    def total(self) -> Local:
        return Local.sum(list(self.parts.values()))

    @functools.cached_property
    def moments(self) -> Moments:
        return self.total.moments

    def select(self, folds: Collection[int]) -> "Expansion":
        return Expansion(self, self.linear, {fold: each for fold, each in self.parts.items() if fold in folds})


class WorkingDataset(Expansion):
    """Its rows are the working rows, so that its least-squares solution is Newton's step."""

    has_rows = True

    def __init__(self, problem: Problem, rows: Dataset, linear: Linear, terms_of: TermsOf | None = None) -> None:
        family = rows.design.family
        self.terms_of = terms_of or functools.partial(observed_terms, family)
        reducer = _LocalOf(problem.moments.outline(), linear, self.terms_of, family.has_dispersion)
        super().__init__(rows, linear, rows.reduce("Newton's method", ByFold(reducer)))
        self._rows = rows

    def reduce(self, label: str, reducer: Reducer[S]) -> S:
        return self._rows.reduce(
            label, Mapped(functools.partial(_working_rows_at, self.linear, self.terms_of), reducer)
        )


def with_prior(local: Local, least: Array | float = 0.0) -> Moments:
    """Its moments with half a row more of belief in each level's present effect, which bounds a rare level's step.

    `least` (levels,) is a floor for their information, as a share of that of all rows.
    """
    moments = local.moments
    levels = np.arange(moments.basis.dense, moments.basis.size)
    gram = moments.gram.copy()
    gram[levels, levels] = np.maximum(gram[levels, levels], least * moments.weight)
    gram[levels, levels] *= 1 + 0.5 / np.maximum(moments.tally[:, 0], 1)
    gram[levels, levels] += 0.1 * moments.weight / moments.rows
    return replace(moments, gram=gram)
