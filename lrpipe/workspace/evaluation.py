"""Judges a new model: its scores, what has changed since the live one, and whether it may go live."""

import datetime

import numpy as np
from msgspec.structs import replace

from lrpipe.compute import progress
from lrpipe.data.pool import HELD_OUT, TRAINING
from lrpipe.data.stored import StoredDataset
from lrpipe.fitting.scores import held_out_scores, mean_deviance
from lrpipe.fitting.validation import score_of, validate
from lrpipe.model.fitted import Fitted
from lrpipe.model.record import DropPoint, Move, Record
from lrpipe.options.groups import SHAPES_MODEL, flag
from lrpipe.workspace.backtest import Drops, extended_backtest, judged
from lrpipe.workspace.disputes import LEAST_ROWS, has_lasted
from lrpipe.workspace.judge import WITNESSES
from lrpipe.workspace.plan import SHRUNK, changed_options
from lrpipe.workspace.session import Session
from lrpipe.workspace.training import Trained
from lrpipe.workspace.window import Window

MOVES_KEPT = 20


def evaluate_model(session: Session, window: Window, trained: Trained) -> Record:
    model = trained.model
    curve = trained.curve
    with progress.timed(session.seconds, "evaluate"):
        validation = validate(model, trained.dataset, trained.expansion)
        if not trained.dataset.moments.complete and curve and curve.rows == model.rows:
            validation = score_of(np.array(curve.cv_cost[-1:]), model.family)
        test = held_out_scores(model, window.pool)
        backtest = window.backtest
        if session.settings.retraining.half_life != "auto":
            history = Drops(session, window.plan.manifest, window.discounts, window.pool, window.cached)
            backtest = extended_backtest(session, history, window.reference, model)
    live = session.live
    settings = session.settings
    drops = _drop_points(window, model)
    learned = {drop.content: drop.name for drop in live.record.drops} if live else {}
    old = live.model.settings if live else settings
    record = Record(
        version=session.before.next_version,
        created=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        drops=drops,
        added=[drop.name for drop in drops if drop.content not in learned],
        removed=[name for content, name in learned.items() if content not in window.discounts],
        test=test,
        cross_validation=validation,
        curve=curve,
        previous=session.before.live if live else None,
        options={flag(name): (old[name], settings[name]) for name in changed_options(old, settings, SHAPES_MODEL)},
        moved=_moves(live.model, model) if live else [],
        gate=None,
        held=False,
        accepted=[drop.content for drop in window.plan.manifest.learned],
    )
    return replace(record, backtest=backtest and judged(backtest, record, model))


def gate(session: Session, window: Window, model: Fitted, record: Record) -> Record:
    """`record` with the verdict of a comparison on the drops that the live model has learned too.

    A model that has learned a poisoned drop would win on that drop's own rows, so those are left out.
    """
    reference = window.reference
    learned = {drop.content for drop in reference.record.drops} if reference else set()
    shared = {content: discount for content, discount in window.discounts.items() if content in learned}
    if not (window.plan.gated and reference):
        return record
    manifest = window.plan.manifest
    known = set(reference.record.accepted or learned)
    new = [drop for drop in manifest.accepted if drop.content not in known and drop.rows]
    if model.rows < SHRUNK * reference.model.rows and not session.settings.retraining.max_rows and len(new) < WITNESSES:
        return replace(record, held=True, shrunk=reference.model.rows)
    if not shared:
        return record
    with progress.timed(session.seconds, "evaluate"):
        pool = session.pool(manifest, shared, window.cached, model.design.splines)
        dataset = StoredDataset(pool, HELD_OUT)
        if dataset.rows < LEAST_ROWS:
            dataset = StoredDataset(pool, (*TRAINING, *HELD_OUT))
        family = reference.model.family
        before, after = (family.score(mean_deviance(each.linear, dataset, family)) for each in (reference.model, model))
        rounding = 1e-6 * model.predictor.spread[model.linear.basis.target] if family.link == "identity" else 1e-12
        held = after > before * (1 + session.settings.retraining.gate) + rounding
        if held and has_lasted(session, manifest, new, model, reference.model):
            progress.note(f"The new model is worse on the earlier drops, but {WITNESSES} later ones side with it.")
            held = False
    return replace(record, gate=(before, after), held=held)


def _drop_points(window: Window, model: Fitted) -> list[DropPoint]:
    sample = window.sample
    centres = model.predictor.centres  # (numbers,)
    spreads = np.array(model.predictor.spread[1 : 1 + len(centres)])  # (numbers,)
    counts = sample.counts.sum(axis=1)  # (drops,)
    by_row = model.family.deviance(sample.block.target, model.linear.predict(sample.block))
    deviances = np.bincount(sample.drop_of_rows(), by_row, len(counts))  # (drops,)
    values = np.split(sample.block.values[:, : len(centres)], np.cumsum(counts)[:-1])  # each (rows, numbers)
    drops = [drop for drop in window.plan.manifest.drops if drop.content in window.discounts]
    points = []
    for drop, rows, deviance in zip(drops, values, deviances):
        seen = ~np.isnan(rows)
        sums = rows.sum(axis=0, dtype=np.float64, where=seen) - seen.sum(axis=0) * centres  # (numbers,)
        largest = np.abs(sums / np.where(spreads > 0, spreads, np.inf)).max()
        point = DropPoint(
            name=drop.name,
            rows=drop.rows,
            content=drop.content,
            score=model.family.score(deviance / len(rows)) if len(rows) else None,
            arrival_score=drop.arrival_score,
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
    rounding = 1e-9 * (new.rmse if new.family.link == "identity" else 1.0)
    names = sorted((name for name, size in sizes.items() if size > rounding), key=lambda name: -sizes[name])
    return [Move(name, old.coefficients.get(name), new.coefficients.get(name)) for name in names[:MOVES_KEPT]]
