"""The record of a version: what it has learned from, and what has changed since the one before."""

import datetime
import math
from typing import Any

import numpy as np

from lrpipe.data.pool import Sample
from lrpipe.model.fitted import Fitted
from lrpipe.model.record import CrossValidation, Curve, DropPoint, Move, Record, Scores
from lrpipe.options.groups import SHAPES_MODEL, flag
from lrpipe.workspace.update import Update

MOVES_KEPT = 20


def evaluation_sample(update: Update) -> Sample:
    """Held-out rows, or training rows if none are held out."""
    return next(sample for sample in reversed(update.totals.samples.values()) if len(sample.block))


def make_record(
    update: Update,
    model: Fitted,
    curve: Curve | None,
    scores: tuple[Scores | None, CrossValidation | None],
    gate: tuple[float, float] | None,
) -> Record:
    drops = _drop_points(update, model)
    before = {drop.content: drop.name for drop in update.live[1].drops} if update.live else {}
    rounding = 1e-6 * model.predictor.spread[model.linear.basis.target]
    return Record(
        version=len(update.manifest.versions) + 1,
        created=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        drops=drops,
        added=[drop.name for drop in drops if drop.content not in before],
        removed=[name for content, name in before.items() if content not in update.learned],
        test=scores[0],
        cross_validation=scores[1],
        curve=curve,
        previous=update.before.live if update.live else None,
        options=_changed_options(update),
        moved=_moves(update.live[0], model) if update.live else [],
        gate=gate,
        held=gate is not None and gate[1] > gate[0] * (1 + update.settings.retraining.gate) + rounding,
    )


def _drop_points(update: Update, model: Fitted) -> list[DropPoint]:
    sample, basis = evaluation_sample(update), model.linear.basis
    block, counts = sample.block, sample.counts.sum(axis=1)
    squares = np.bincount(sample.drop_of_rows(), model.linear.residuals(block) ** 2, len(counts))
    spreads = np.array(model.predictor.spread[1 : 1 + len(basis.shift)])
    sums = np.zeros((len(counts), len(spreads)))
    for i, rows in enumerate(np.split(block.values[:, : len(spreads)], np.cumsum(counts)[:-1])):
        seen = ~np.isnan(rows)
        sums[i] = rows.sum(axis=0, dtype=np.float64, where=seen) - seen.sum(axis=0) * basis.shift
    shifts = np.abs(sums / np.where(spreads > 0, spreads, np.inf)).max(axis=1)
    return [
        DropPoint(
            name=drop.name,
            rows=drop.stored.rows if drop.stored else 0,
            content=drop.content,
            rmse=math.sqrt(squares[i] / counts[i]) if counts[i] else None,
            arrival_rmse=drop.arrival_rmse,
            shift=float(shifts[i] / counts[i]) if counts[i] else None,
        )
        for i, (drop, _) in enumerate(update.learned.values())
    ]


def _changed_options(update: Update) -> dict[str, tuple[Any, Any]]:
    before = update.live[0].settings if update.live else update.settings
    pairs = {flag(name): (before[name], update.settings[name]) for name in SHAPES_MODEL}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _moves(old: Fitted, new: Fitted) -> list[Move]:
    """The terms whose change matters most to predictions."""
    before, after = (dict(zip(each.coefficients, each.centred_coefficients().tolist())) for each in (old, new))
    spreads = {
        name: each.predictor.spread[c] for each in (old, new) for name, c in zip(each.coefficients, each.columns)
    }
    sizes = {name: abs(after.get(name, 0) - before.get(name, 0)) * spread for name, spread in spreads.items()}
    names = sorted((name for name, size in sizes.items() if size > 1e-9 * new.rmse), key=lambda name: -sizes[name])
    return [Move(name, old.coefficients.get(name), new.coefficients.get(name)) for name in names[:MOVES_KEPT]]
