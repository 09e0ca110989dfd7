"""The stages of an update between stored drops and a model that is ready to publish."""

import datetime
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from lrpipe.model.encoder import Tally
from lrpipe.model.fitted import Fitted
from lrpipe.model.record import CrossValidation, Curve, DropPoint, Move, Record, Scores
from lrpipe.numerics.moments import Moments, merge_moments
from lrpipe.numerics.sampling import FOLDS, TEST
from lrpipe.runtime import progress
from lrpipe.runtime.settings import SHAPES_MODEL, flag
from lrpipe.solvers.penalised import choose_penalty
from lrpipe.stages.curves import cross_validate, learning_curve
from lrpipe.stages.evaluate import held_out_scores, mean_squared_error
from lrpipe.stages.pool import TRAINING, Sample
from lrpipe.stages.train import Training, choose_solver, train
from lrpipe.stages.update import Update
from lrpipe.store.cache import Checkpoint

MOVES_KEPT = 20


@dataclass(frozen=True, eq=False)
class Trained:
    model: Fitted
    folds: list[Moments]


def training_of(update: Update, share: float = 1.0) -> Training:
    pool, start = update.pool, update.reference[0].linear if update.reference else None
    folds = update.totals.groups[:FOLDS]
    if share < 1:
        folds = pool.read_moments(TRAINING, 0, share)
    checkpoint = Checkpoint(*update.cached("checkpoint", f"{update.inputs} {update.before.live} {update.limit}"))
    tally = Tally.sum(
        Tally(Counter(drop.stored.dropped), Counter(drop.stored.missing))
        for drop in update.manifest.accepted
        if drop.stored and (drop.content in update.learned or not drop.stored.rows)
    )
    rows, sample = pool.rows(TRAINING, 0, share), update.totals.samples[0].block
    return Training(update.design, folds, pool.limit, rows, sample, tally, start, checkpoint)


def draw_curves(update: Update) -> Curve | None:
    """The live version's curves serve until the rows have doubled or halved, or the settings change."""
    with progress.timed(update.seconds, "train"):
        update.totals  # noqa: B018  (merging the moments is part of training)
    earlier = update.reference[1].curve if update.reference and not update.resettled else None
    if earlier and earlier.rows / 2 < update.pool.training_rows < earlier.rows * 2:
        return earlier
    with progress.timed(update.seconds, "curves"):
        settings, training = update.settings, training_of(update)
        problem = training.problem(settings)
        choose_solver(problem, settings, True)
        alpha = choose_penalty(problem, training.folds, settings)[0] if settings.alpha == "auto" else settings.alpha
        return learning_curve(update.pool, problem, training.folds, alpha, settings)


def train_model(update: Update, curve: Curve | None) -> Trained:
    most = update.settings.max_rows
    if most == "auto":
        most = curve.enough_rows if curve and curve.enough_rows != curve.sizes[-1] else None
    with progress.timed(update.seconds, "train"):
        training = training_of(update, update.pool.share_of(most) if most and most < update.pool.training_rows else 1.0)
        return Trained(train(training, update.settings), list(training.folds))


def evaluate_model(
    update: Update, trained: Trained, curve: Curve | None
) -> tuple[Scores | None, CrossValidation | None]:
    model = trained.model
    with progress.timed(update.seconds, "evaluate"):
        scores = held_out_scores(model.linear, update.pool, update.totals)
        if all(fold.complete for fold in trained.folds) and len(model.predictor.theta) <= update.limit:
            return scores, cross_validate(model.design, trained.folds, model.alpha, update.settings)
        fresh = curve is not None and curve.rows == model.rows
        return scores, CrossValidation(math.sqrt(2 * curve.cv_cost[-1]), None) if curve and fresh else None


def compare_with_live(update: Update, model: Fitted) -> tuple[float, float] | None:
    """RMSE of the live and the new model on the held-out rows of the drops that both have learned.

    A model that has learned a poisoned drop would win on that drop's own rows, so those are left out.
    """
    if update.ungated or update.reference is None:
        return None
    live, record = update.reference
    shared = update.pool.only({f"{drop.content}-{update.manifest.encoding}" for drop in record.drops})
    if shared is None:
        return None
    with progress.timed(update.seconds, "evaluate"):
        groups = [TEST] if shared.counts[:, TEST].sum() >= 30 else [*TRAINING, TEST]
        every = shared.moments(update.earlier_totals)
        moments, rows = merge_moments([every[g] for g in groups], shared.limit), shared.rows(groups)
        before, after = (math.sqrt(mean_squared_error(each.linear, moments, rows)) for each in (live, model))
    return before, after


def evaluation_sample(update: Update) -> Sample:
    """Held-out rows, or training rows if none are held out."""
    return next(sample for sample in reversed(update.totals.samples) if len(sample.block))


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
        held=gate is not None and gate[1] > gate[0] * (1 + update.settings.gate) + rounding,
    )


def _drop_points(update: Update, model: Fitted) -> list[DropPoint]:
    sample, basis = evaluation_sample(update), model.linear.basis
    block, counts = sample.block, sample.counts.sum(axis=1)
    squares = np.bincount(sample.drop_of_rows(), (model.linear.predict(block) - block.target) ** 2, len(counts))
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
    pairs = {flag(name): (getattr(before, name), getattr(update.settings, name)) for name in SHAPES_MODEL}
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
