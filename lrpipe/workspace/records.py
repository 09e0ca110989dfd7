"""The record of a version: what it has learned from, and what has changed since the one before."""

import datetime
import math

import numpy as np

from lrpipe.model.fitted import Fitted
from lrpipe.model.record import DropPoint, Move, Record
from lrpipe.options.groups import SHAPES_MODEL, flag
from lrpipe.workspace.plan import changed_options
from lrpipe.workspace.session import Session
from lrpipe.workspace.training import Evaluated
from lrpipe.workspace.window import Window

MOVES_KEPT = 20


def make_record(
    session: Session, window: Window, evaluated: Evaluated, rmses: tuple[float, float] | None, held: bool
) -> Record:
    """`rmses` are the live and the new model's at the gate."""
    live = session.live
    model = evaluated.trained.model
    drops = _drop_points(window, model)
    learned = {drop.content: drop.name for drop in live.record.drops} if live else {}
    old = live.model.settings if live else session.settings
    new = session.settings
    return Record(
        version=len(session.before.versions) + 1,
        created=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        drops=drops,
        added=[drop.name for drop in drops if drop.content not in learned],
        removed=[name for content, name in learned.items() if content not in window.discounts],
        test=evaluated.test,
        cross_validation=evaluated.cross_validation,
        curve=evaluated.trained.curve,
        previous=session.before.live if live else None,
        options={flag(name): (old[name], new[name]) for name in changed_options(old, new, SHAPES_MODEL)},
        moved=_moves(live.model, model) if live else [],
        gate=rmses,
        held=held,
    )


def _drop_points(window: Window, model: Fitted) -> list[DropPoint]:
    sample = window.sample
    centres = model.linear.basis.shift  # (numbers,)
    spreads = np.array(model.predictor.spread[1 : 1 + len(centres)])  # (numbers,)
    counts = sample.counts.sum(axis=1)  # (drops,)
    squares = np.bincount(sample.drop_of_rows(), model.linear.residuals(sample.block) ** 2, len(counts))  # (drops,)
    values = np.split(sample.block.values[:, : len(centres)], np.cumsum(counts)[:-1])  # each (rows, numbers)
    drops = [drop for drop in window.checked.manifest.drops if drop.content in window.discounts]
    points = []
    for drop, rows, square in zip(drops, values, squares):
        seen = ~np.isnan(rows)
        sums = rows.sum(axis=0, dtype=np.float64, where=seen) - seen.sum(axis=0) * centres  # (numbers,)
        largest = np.abs(sums / np.where(spreads > 0, spreads, np.inf)).max()
        point = DropPoint(
            name=drop.name,
            rows=drop.rows,
            content=drop.content,
            rmse=math.sqrt(square / len(rows)) if len(rows) else None,
            arrival_rmse=drop.arrival_rmse,
            shift=float(largest / len(rows)) if len(rows) else None,
        )
        points.append(point)
    return points


def _moves(old: Fitted, new: Fitted) -> list[Move]:
    """The terms whose change matters most to predictions."""
    before, after = (dict(zip(each.coefficients, each.centred_coefficients().tolist())) for each in (old, new))
    spreads = {
        name: each.predictor.spread[c] for each in (old, new) for name, c in zip(each.coefficients, each.columns)
    }
    sizes = {name: abs(after.get(name, 0) - before.get(name, 0)) * spread for name, spread in spreads.items()}
    names = sorted((name for name, size in sizes.items() if size > 1e-9 * new.rmse), key=lambda name: -sizes[name])
    return [Move(name, old.coefficients.get(name), new.coefficients.get(name)) for name in names[:MOVES_KEPT]]
