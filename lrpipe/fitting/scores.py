"""How well a model predicts labelled rows: held-out ones in a workspace, or any files."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lrpipe.arrays import Array
from lrpipe.compute import progress
from lrpipe.compute.engine import Engine
from lrpipe.data.reducers import Rows
from lrpipe.data.stored import Pool, Totals
from lrpipe.design.design import Design, columns_of
from lrpipe.design.encoder import Tally, unseen_levels
from lrpipe.errors import InputError
from lrpipe.kernels.sampling import TEST
from lrpipe.linalg.block import Block
from lrpipe.linalg.linear import Linear
from lrpipe.linalg.moments import Moments
from lrpipe.linalg.part import task_bytes_of
from lrpipe.model.fitted import Fitted
from lrpipe.model.record import Scores
from lrpipe.options.groups import Reading
from lrpipe.readers.origins import all_parts
from lrpipe.readers.parts import SourcePart
from lrpipe.readers.source import Source
from lrpipe.readers.table import Request


@dataclass(frozen=True)
class Errors:
    """Weighted sums over rows. The target is taken relative to the training mean."""

    rows: int = 0
    weight: float = 0.0
    squares: float = 0.0
    absolute: float = 0.0
    mean: float = 0.0
    variation: float = 0.0  # Σ weight × (target - mean)²

    @classmethod
    def of(cls, linear: Linear, block: Block, weights: Array) -> "Errors":
        residuals = linear.residuals(block)
        target, weight = block.target - linear.basis.shift[-1:], float(weights.sum())
        mean = float(weights @ target / weight)
        sums = (weights @ residuals**2, weights @ np.abs(residuals), mean, weights @ (target - mean) ** 2)
        return cls(len(block), weight, *map(float, sums))

    def __add__(self, other: "Errors") -> "Errors":
        weight, step = self.weight + other.weight, other.mean - self.mean
        share = other.weight / weight if weight else 0.0
        return Errors(
            self.rows + other.rows,
            weight,
            self.squares + other.squares,
            self.absolute + other.absolute,
            self.mean + step * share,
            self.variation + other.variation + step**2 * self.weight * share,
        )

    def scores(self) -> Scores:
        return Scores(
            rows=self.rows,
            rmse=math.sqrt(self.squares / self.weight),
            mae=self.absolute / self.weight,
            r2=1 - self.squares / self.variation if self.variation > 0 else None,
            baseline_rmse=math.sqrt(self.variation / self.weight + self.mean**2),
        )


def _errors(linear: Linear, blocks: Iterable[Block]) -> Errors:
    return _sum([Errors.of(linear, block, block.weights_or_ones()) for block in blocks])


def _sum(many: list[Errors]) -> Errors:
    return sum(many, Errors())


def mean_squared_error(linear: Linear, moments: Moments, rows: Rows) -> float:
    """From the moments where they hold it to eight digits, else by a pass over their rows."""
    if moments.complete:
        squares = linear.squared_error(moments)
        if squares > 1e-7 * (np.abs(linear.on(moments.basis)) @ np.sqrt(moments.squares)) ** 2:
            return squares / moments.weight
    errors = rows.reduce("Evaluating", functools.partial(_errors, linear), _sum)
    return errors.squares / errors.weight


def held_out_scores(linear: Linear, pool: Pool, totals: Totals) -> Scores | None:
    """RMSE and R² over all held-out rows; MAE over their sample."""
    moments, sample = totals.groups[TEST], totals.samples[1]
    if not moments.rows:
        return None
    sampled = Errors.of(linear, sample.block, sample.block.weights_or_ones() * pool.factors[sample.drop_of_rows()])
    if sampled.rows == moments.rows:
        return sampled.scores()
    squares = mean_squared_error(linear, moments, pool.rows([TEST])) * moments.weight
    absolute = sampled.absolute / sampled.weight * moments.weight
    offset = moments.target_mean - linear.basis.shift[-1]
    variation = moments.target_squares(moments.target_mean)
    return Errors(moments.rows, moments.weight, squares, absolute, float(offset), variation).scores()


def _labelled_parts(design: Design, source: Source, engine: Engine) -> list[SourcePart]:
    if design.weights and not all(source.has(name) for name, _ in design.weights.expr.needs()):
        design = design.without("weights")
    return source.parts(engine, design)


def _evaluate_part(linear: Linear, part: SourcePart) -> tuple[Errors, Tally]:
    tally = Tally()
    errors = Errors()
    for block, _ in part.encoded(tally):
        errors += Errors.of(linear, block, block.weights_or_ones())
        tally.unseen += int(unseen_levels(block, linear.basis.labels).any(axis=1).sum())
    return errors, tally


def evaluate_data(model: Fitted, origins: Sequence[Any], reading: Reading, engine: Engine) -> tuple[Scores, Tally]:
    """Scores on the rows that the model's own filter keeps, weighted if the data has its weights."""
    design = model.design.without("cluster", "split_by")
    wanted = columns_of([design.target, *design.features])
    parts = all_parts(origins, Request.of(design, wanted, reading), functools.partial(_labelled_parts, design), engine)
    with progress.activity("Evaluating", sum(part.rows for part in parts)):
        results = engine.map(functools.partial(_evaluate_part, model.linear), parts, task_bytes_of(parts))
    errors, tally = _sum([each for each, _ in results]), Tally.sum(each for _, each in results)
    if not errors.rows:
        reasons = "".join(f"; {count:,} with {reason}" for reason, count in tally.dropped.items())
        raise InputError(f"There are no rows to evaluate on{reasons}.")
    return errors.scores(), tally
