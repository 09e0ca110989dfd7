"""The stages of an update between stored drops and a model that is ready to publish."""

import math
from collections import Counter
from dataclasses import dataclass

from lrpipe.compute import progress
from lrpipe.data.stored import TRAINING
from lrpipe.design.encoder import Tally
from lrpipe.fitting.curves import cross_validate, learning_curve
from lrpipe.fitting.scores import held_out_scores, mean_squared_error
from lrpipe.fitting.solvers.penalised import choose_penalty
from lrpipe.fitting.train import Training, choose_solver, train
from lrpipe.kernels.sampling import FOLDS, TEST
from lrpipe.linalg.moments import Moments, merge_moments
from lrpipe.model.fitted import Fitted
from lrpipe.model.record import CrossValidation, Curve, Scores
from lrpipe.workspace.cache import Checkpoint
from lrpipe.workspace.update import Update


@dataclass(frozen=True, eq=False)
class Trained:
    model: Fitted
    folds: list[Moments]
    share: float  # of the training rows that it learned from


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
        alpha = (
            choose_penalty(problem, training.folds, settings)[0]
            if settings.penalty.alpha == "auto"
            else settings.penalty.alpha
        )
        return learning_curve(update.pool, problem, training.folds, alpha, settings)


def train_model(update: Update, curve: Curve | None) -> Trained:
    most = update.settings.retraining.max_rows
    if most == "auto":
        most = curve.enough_rows if curve and curve.enough_rows != curve.sizes[-1] else None
    with progress.timed(update.seconds, "train"):
        share = update.pool.share_of(most) if most and most < update.pool.training_rows else 1.0
        training = training_of(update, share)
        return Trained(train(training, update.settings), list(training.folds), share)


def evaluate_model(
    update: Update, trained: Trained, curve: Curve | None
) -> tuple[Scores | None, CrossValidation | None]:
    model = trained.model
    with progress.timed(update.seconds, "evaluate"):
        scores = held_out_scores(model.linear, update.pool, update.totals)
        if all(fold.complete for fold in trained.folds) and len(model.predictor.theta) <= update.limit:
            pool, settings = update.pool, update.settings
            return scores, cross_validate(pool, trained.share, model.design, trained.folds, model.alpha, settings)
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
