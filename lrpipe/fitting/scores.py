"""How well a model predicts labelled rows: held-out ones in a workspace, or any files."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from lrpipe.arrays import Array
from lrpipe.compute.engine import Engine
from lrpipe.data.dataset import Dataset
from lrpipe.data.pool import HELD_OUT, Pool
from lrpipe.data.reducers import Reducer
from lrpipe.data.source import SourceDataset
from lrpipe.data.stored import StoredDataset
from lrpipe.design.design import Design, columns_of
from lrpipe.design.encoder import Tally, unseen_levels
from lrpipe.design.family import Binomial, Family
from lrpipe.design.retransformation import Retransformation
from lrpipe.errors import InputError
from lrpipe.fitting.ranks import EXACT_ROWS, Ranks
from lrpipe.linalg.block import Block
from lrpipe.linalg.linear import Linear
from lrpipe.linalg.moments import Moments
from lrpipe.model.fitted import Fitted
from lrpipe.model.sums import ErrorSums, Scores
from lrpipe.options.groups import Reading
from lrpipe.readers.origins import all_parts
from lrpipe.readers.parts import SourcePart
from lrpipe.readers.source import Source
from lrpipe.readers.table import Request

DIGITS = 8  # that a score from the moments must have, where a pass could give them


class Errors(NamedTuple):
    """A model's, on some rows."""

    sums: ErrorSums = ErrorSums()
    original: ErrorSums | None = None  # in the units of a transformed target
    ranks: Ranks | None = None

    @staticmethod
    def sum(many: Sequence["Errors"]) -> "Errors":
        originals = [each.original for each in many if each.original]
        ranks = [each.ranks for each in many if each.ranks is not None]
        return Errors(
            sum((each.sums for each in many), ErrorSums()),
            sum(originals, ErrorSums()) if originals else None,
            Ranks.joined(ranks) if ranks else None,
        )

    def scores(self, family: Family) -> Scores:
        auc = self.ranks.area if self.ranks else None
        return msgspec.structs.replace(
            self.sums.scores(family), auc=auc, original=self.original and self.original.plain
        )


def _plain_sums(target: Array, predictions: Array, weights: Array) -> ErrorSums:
    centred = target - target[0]
    mean = float(weights @ centred / weights.sum())
    return ErrorSums(
        rows=len(target),
        weight=float(weights.sum()),
        squares=float(weights @ (target - predictions) ** 2),
        absolute=float(weights @ np.abs(target - predictions)),
        mean=float(target[0]) + mean,
        variation=float(weights @ (centred - mean) ** 2),
    )


@dataclass(frozen=True, eq=False)
class ErrorsOf(Reducer[Errors]):
    linear: Linear
    family: Family
    training_mean: float
    null_predictor: float | None
    retransformation: Retransformation | None
    ranked_rows: int  # up to so many, the AUC is exact. 0 for none
    rank_centre: float  # a typical linear predictor

    @classmethod
    def model(cls, model: Fitted) -> "ErrorsOf":
        linear = model.linear
        mean = float(model.predictor.centres[linear.basis.layout.target])
        ranked = EXACT_ROWS * isinstance(model.family, Binomial)
        return cls(linear, model.family, mean, model.null_predictor, model.retransformation, ranked, linear.theta[0])

    def of(self, block: Block, discounts: Array | float = 1.0) -> Errors:
        if not len(block):
            return Errors()
        family = self.family
        weights = block.weights_or_ones() * discounts
        target = block.target.astype(np.float64)
        predictor = self.linear.predict(block)
        null_deviance = 0.0
        if self.null_predictor is not None:
            constant = np.full(len(block), self.null_predictor) + block.offset
            null_deviance = float(weights @ family.deviance(target, constant))
        sums = replace(
            _plain_sums(target, family.mean(predictor), weights),
            unseen_rows=int(unseen_levels(block, self.linear).any(axis=1).sum()),
            deviance=float(weights @ family.deviance(target, predictor)),
            null_deviance=null_deviance,
            entropy=family.entropy(target, weights) if isinstance(family, Binomial) else 0.0,
        )
        original = ranks = None
        if back := self.retransformation:
            with np.errstate(over="ignore"):
                original = _plain_sums(back.inverse(target), back.expected(predictor), weights)
        if self.ranked_rows:
            by_outcome = np.array([weights * (1 - target), weights * target])
            ranks = Ranks(predictor - self.rank_centre, by_outcome, self.ranked_rows).bounded()
        return Errors(self._with_null_squares(sums), original, ranks)

    def merge(self, states: list[Errors]) -> Errors:
        return Errors.sum(states)

    def _with_null_squares(self, sums: ErrorSums) -> ErrorSums:
        return replace(sums, null_squares=sums.variation + sums.weight * (sums.mean - self.training_mean) ** 2)

    def from_moments(self, moments: Moments, squares: float) -> ErrorSums:
        """For least squares, given the weighted sum of its squared errors on these rows."""
        mean = moments.target_mean
        variation = moments.target_squares(mean)
        sums = ErrorSums(
            moments.rows, 0, moments.weight, squares, squares, absolute=None, mean=mean, variation=variation
        )
        return self._with_null_squares(sums)


@dataclass(frozen=True)
class _Deviance(Reducer[float]):
    linear: Linear
    family: Family

    def of(self, block: Block) -> float:
        return float(block.weights_or_ones() @ self.family.deviance(block.target, self.linear.predict(block)))

    def merge(self, states: list[float]) -> float:
        return sum(states)


def mean_deviance(linear: Linear, dataset: Dataset, family: Family | None = None) -> float:
    """From the moments where they hold it, else by a pass. Huber's `family` must be given, since it has a scale."""
    family = family or dataset.design.family
    deviance = family.deviance_from(dataset.moments, linear, DIGITS if dataset.has_rows else 0)
    if deviance is None:
        deviance = dataset.reduce("Evaluating", _Deviance(linear, family))
    return deviance / dataset.moments.weight


def held_out_scores(model: Fitted, pool: Pool) -> Scores | None:
    """Over all held-out rows. For least squares their moments serve, and a sample gives what those lack."""
    dataset = StoredDataset(pool, HELD_OUT)
    if not dataset.rows:
        return None
    errors_of = ErrorsOf.model(model)
    if not model.design.is_least_squares:
        return dataset.reduce("Evaluating", errors_of).scores(model.family)
    sample = pool.sample(HELD_OUT)
    errors = errors_of.of(sample.block, pool.discounts[sample.drop_of_rows()])
    if errors.sums.rows < dataset.rows:
        moments = dataset.moments
        sums = errors_of.from_moments(moments, mean_deviance(model.linear, dataset) * moments.weight)
        errors = errors._replace(sums=replace(sums, absolute=(errors.sums.plain.mae or 0) * moments.weight))
    return errors.scores(model.family)


def _labelled_parts(design: Design, source: Source, engine: Engine) -> list[SourcePart]:
    if design.weights and not all(source.has(name) for name, _ in design.weights.expr.needs()):
        design = design.without("weights")
    return source.parts(engine, design)


def evaluate_data(model: Fitted, origins: Sequence[Any], reading: Reading, engine: Engine) -> tuple[Scores, Tally]:
    """Scores on the rows that the model's filter keeps, weighted if the data has its weights."""
    design = model.design.without("cluster", "split_by", "time")
    request = Request.of(design, columns_of([design.target, *design.inputs]), reading)
    dataset = SourceDataset(
        design, engine, all_parts(origins, request, functools.partial(_labelled_parts, design), engine)
    )
    errors = dataset.reduce("Evaluating", ErrorsOf.model(model))
    if not errors.sums.rows:
        reasons = "".join(f"; {count:,} with {reason}" for reason, count in dataset.tally.dropped.items())
        raise InputError(f"There are no rows to evaluate on{reasons}.")
    return errors.scores(model.family), replace(dataset.tally, unseen=errors.sums.unseen_rows)
