"""How well a model predicts labelled rows: held-out ones in a workspace, or any files."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from lrpipe.arrays import Array
from lrpipe.compute.engine import Engine
from lrpipe.data.dataset import Dataset
from lrpipe.data.pool import HELD_OUT, Pool
from lrpipe.data.reducers import Reducer, Together
from lrpipe.data.source import SourceDataset
from lrpipe.data.stored import StoredDataset
from lrpipe.design.design import Design, columns_of
from lrpipe.design.encoder import Tally, unseen_levels
from lrpipe.design.family import Binomial, Family, Huber, Quantile
from lrpipe.errors import InputError
from lrpipe.linalg.block import Block
from lrpipe.linalg.linear import Linear
from lrpipe.model.fitted import Fitted
from lrpipe.model.record import Scores
from lrpipe.options.groups import Reading
from lrpipe.readers.origins import all_parts
from lrpipe.readers.parts import SourcePart
from lrpipe.readers.source import Source
from lrpipe.readers.table import Request

RANK_BINS = 1 << 16
DIGITS = 8  # that a score from the moments must have, where a pass could give them


@dataclass(frozen=True)
class ErrorSums:
    """Weighted sums over rows. The target is taken relative to the training mean."""

    rows: int = 0
    unseen_rows: int = 0
    weight: float = 0.0
    deviance: float = 0.0
    squares: float = 0.0
    null_deviance: float = 0.0
    entropy: float = 0.0  # of targets that are shares
    absolute: float = 0.0
    mean: float = 0.0
    variation: float = 0.0  # Σ weight × (target - mean)²

    def __add__(self, other: "ErrorSums") -> "ErrorSums":
        weight = self.weight + other.weight
        step = other.mean - self.mean
        share = other.weight / weight if weight else 0.0
        return ErrorSums(
            self.rows + other.rows,
            self.unseen_rows + other.unseen_rows,
            weight,
            self.deviance + other.deviance,
            self.squares + other.squares,
            self.null_deviance + other.null_deviance,
            self.entropy + other.entropy,
            self.absolute + other.absolute,
            self.mean + step * share,
            self.variation + other.variation + step**2 * self.weight * share,
        )

    def scores(self, family: Family, baseline: float = 0.0) -> Scores:
        """`baseline` is the training mean, from the same origin as `mean`."""
        varies = self.variation > 1e-28 * self.weight * self.mean**2  # and not by rounding alone
        is_binomial = isinstance(family, Binomial)
        own = family.score(self.deviance / self.weight)
        return Scores(
            rows=self.rows,
            rmse=math.sqrt(self.squares / self.weight),
            mae=self.absolute / self.weight,
            r2=1 - self.squares / self.variation if varies else None,
            baseline_rmse=math.sqrt(self.variation / self.weight + (self.mean - baseline) ** 2),
            deviance=None if family.link == "identity" else own,
            log_loss=(self.deviance / 2 + self.entropy) / self.weight if is_binomial else None,
            brier=self.squares / self.weight if is_binomial else None,
            pinball=own if isinstance(family, Quantile) else None,
            huber=own if isinstance(family, Huber) else None,
            baseline=None if family.is_squared else family.score(self.null_deviance / self.weight),
        )


@dataclass(frozen=True)
class ErrorsOf(Reducer[ErrorSums]):
    linear: Linear
    family: Family
    null_predictor: float | None = None

    def of(self, block: Block, discounts: Array | float = 1.0) -> ErrorSums:
        if not len(block):
            return ErrorSums()
        weights = block.weights_or_ones() * discounts
        target = block.target.astype(np.float64)
        predictor = self.linear.predict(block)
        errors = target - self.family.mean(predictor)
        null_deviance = 0.0
        if self.null_predictor is not None:
            constant = np.full(len(block), self.null_predictor) + block.offset
            null_deviance = float(weights @ self.family.deviance(target, constant))
        centred = target - self.linear.basis.target_shift
        mean = float(weights @ centred / weights.sum())
        return ErrorSums(
            rows=len(block),
            unseen_rows=int(unseen_levels(block, self.linear.basis.labels).any(axis=1).sum()),
            weight=float(weights.sum()),
            deviance=float(weights @ self.family.deviance(target, predictor)),
            squares=float(weights @ errors**2),
            null_deviance=null_deviance,
            entropy=self.family.entropy(target, weights) if isinstance(self.family, Binomial) else 0.0,
            absolute=float(weights @ np.abs(errors)),
            mean=mean,
            variation=float(weights @ (centred - mean) ** 2),
        )

    def merge(self, states: list[ErrorSums]) -> ErrorSums:
        return sum(states, ErrorSums())


@dataclass(frozen=True)
class _Deviance(Reducer[float]):
    linear: Linear
    family: Family

    def of(self, block: Block) -> float:
        return float(block.weights_or_ones() @ self.family.deviance(block.target, self.linear.predict(block)))

    def merge(self, states: list[float]) -> float:
        return sum(states)


@dataclass(frozen=True)
class Ranks(Reducer[Array]):
    """(2, bins): the weight of failures and successes by linear predictor, in bins that widen away from its mean."""

    linear: Linear

    def of(self, block: Block) -> Array:
        centre = self.linear.theta[0]
        places = np.arctan(self.linear.predict(block) - centre) / np.pi + 0.5
        bins = (places * (RANK_BINS - 1)).astype(np.int64)
        weights = block.weights_or_ones()
        return np.array([np.bincount(bins, weights * share, RANK_BINS) for share in (1 - block.target, block.target)])

    def merge(self, states: list[Array]) -> Array:
        return sum(states[1:], states[0])


def area_under_curve(ranks: Array) -> float | None:
    """The chance that a success ranks above a failure. A tie counts half."""
    failures, successes = ranks
    pairs = failures.sum() * successes.sum()
    return float(successes @ (np.cumsum(failures) - failures / 2) / pairs) if pairs else None


def mean_deviance(linear: Linear, dataset: Dataset, family: Family | None = None) -> float:
    """From the moments where they hold it, else by a pass. Huber's `family` must be given, since it has a scale."""
    family = family or dataset.design.family
    deviance = family.deviance_from(dataset.moments, linear, DIGITS if dataset.has_rows else 0)
    if deviance is None:
        deviance = dataset.reduce("Evaluating", _Deviance(linear, family))
    return deviance / dataset.moments.weight


def _scores_by_pass(model: Fitted, dataset: Dataset) -> tuple[Scores | None, int]:
    """None without rows. Also how many of them have a level that the model lacks."""
    family = model.family
    ranking = [Ranks(model.linear)] if isinstance(family, Binomial) else []
    errors = ErrorsOf(model.linear, family, model.null_predictor)
    sums, *ranks = dataset.reduce("Evaluating", Together([errors, *ranking]))
    if not sums.rows:
        return None, 0
    baseline = 0.0 if model.design.is_least_squares else model.predictor.mean[model.linear.basis.target]
    auc = area_under_curve(*ranks) if ranks else None
    return msgspec.structs.replace(sums.scores(family, baseline), auc=auc), sums.unseen_rows


def held_out_scores(model: Fitted, pool: Pool) -> Scores | None:
    """Over all held-out rows. For least squares their moments serve, and the MAE is that of a sample."""
    dataset = StoredDataset(pool, HELD_OUT)
    if not dataset.rows:
        return None
    if not model.design.is_least_squares:
        return _scores_by_pass(model, dataset)[0]
    linear = model.linear
    sample = pool.sample(HELD_OUT)
    sampled = ErrorsOf(linear, model.family).of(sample.block, pool.discounts[sample.drop_of_rows()])
    if sampled.rows == dataset.rows:
        return sampled.scores(model.family)
    moments = dataset.moments
    return ErrorSums(
        rows=dataset.rows,
        weight=moments.weight,
        squares=mean_deviance(linear, dataset) * moments.weight,
        absolute=sampled.absolute / sampled.weight * moments.weight,
        mean=moments.target_mean - linear.basis.target_shift,
        variation=moments.target_squares(moments.target_mean),
    ).scores(model.family)


def _labelled_parts(design: Design, source: Source, engine: Engine) -> list[SourcePart]:
    if design.weights and not all(source.has(name) for name, _ in design.weights.expr.needs()):
        design = design.without("weights")
    return source.parts(engine, design)


def evaluate_data(model: Fitted, origins: Sequence[Any], reading: Reading, engine: Engine) -> tuple[Scores, Tally]:
    """Scores on the rows that the model's own filter keeps, weighted if the data has its weights."""
    design = model.design.without("cluster", "split_by", "time")
    request = Request.of(design, columns_of([design.target, *design.inputs]), reading)
    dataset = SourceDataset(
        design, engine, all_parts(origins, request, functools.partial(_labelled_parts, design), engine)
    )
    scores, unseen_rows = _scores_by_pass(model, dataset)
    if scores is None:
        reasons = "".join(f"; {count:,} with {reason}" for reason, count in dataset.tally.dropped.items())
        raise InputError(f"There are no rows to evaluate on{reasons}.")
    return scores, replace(dataset.tally, unseen=unseen_rows)
