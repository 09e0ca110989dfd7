"""The stages of an update between stored drops and a model that is ready to publish."""

import math
from collections import Counter
from dataclasses import dataclass

from lrpipe.compute import progress
from lrpipe.data.pool import HELD_OUT, TRAINING
from lrpipe.data.stored import StoredDataset
from lrpipe.design.encoder import Tally
from lrpipe.fitting.curves import learning_curve
from lrpipe.fitting.scores import held_out_scores, mean_deviance
from lrpipe.fitting.train import train
from lrpipe.fitting.validation import validate
from lrpipe.model.fitted import Fitted
from lrpipe.model.record import CrossValidation, Curve, Scores
from lrpipe.workspace.cache import Checkpoint
from lrpipe.workspace.update import Update


@dataclass(frozen=True, eq=False)
class Trained:
    model: Fitted
    dataset: StoredDataset


def draw_curves(update: Update) -> Curve | None:
    """The live version's curves serve until the rows have doubled or halved, or the settings change."""
    with progress.timed(update.seconds, "train"):
        update.totals  # noqa: B018  (merging the moments is part of training)
    dataset = StoredDataset(update.pool)
    earlier = update.reference[1].curve if update.reference and not update.resettled else None
    if earlier and earlier.rows / 2 < dataset.rows < earlier.rows * 2:
        return earlier
    with progress.timed(update.seconds, "curves"):
        return learning_curve(dataset, update.settings)


def train_model(update: Update, curve: Curve | None) -> Trained:
    most = update.settings.retraining.max_rows
    if most == "auto":
        most = curve.enough_rows if curve and curve.enough_rows != curve.sizes[-1] else None
    with progress.timed(update.seconds, "train"):
        dataset = StoredDataset(update.pool).head(most) if most else StoredDataset(update.pool)
        # A drop of which no row is left is in no pool, but its rows count as dropped.
        dataset.tally = Tally.sum(
            Tally(Counter(drop.stored.dropped), Counter(drop.stored.missing))
            for drop in update.manifest.accepted
            if drop.stored and (drop.content in update.learned or not drop.stored.rows)
        )
        checkpoint = Checkpoint(*update.cached("checkpoint", f"{update.inputs} {update.before.live} {update.limit}"))
        earlier = update.reference[0].linear if update.reference else None
        return Trained(train(dataset, update.settings, earlier, checkpoint), dataset)


def evaluate_model(
    update: Update, trained: Trained, curve: Curve | None
) -> tuple[Scores | None, CrossValidation | None]:
    model = trained.model
    with progress.timed(update.seconds, "evaluate"):
        validation = validate(model, trained.dataset)
        if not trained.dataset.moments.complete and curve and curve.rows == model.rows:
            validation = CrossValidation(math.sqrt(2 * curve.cv_cost[-1]), None)
        return held_out_scores(model.linear, update.pool), validation


def compare_with_live(update: Update, model: Fitted) -> tuple[float, float] | None:
    """RMSE of the live and the new model on the held-out rows of the drops that both have learned.

    A model that has learned a poisoned drop would win on that drop's own rows, so those are left out.
    """
    if update.ungated or update.reference is None:
        return None
    live, record = update.reference
    contents = {drop.content for drop in record.drops}
    shared = [pair for content, pair in update.learned.items() if content in contents]
    if not shared:
        return None
    with progress.timed(update.seconds, "evaluate"):
        pool = update.pool_of([drop for drop, _ in shared], [each for _, each in shared], update.earlier_totals)
        dataset = StoredDataset(pool, HELD_OUT)
        if dataset.rows < 30:
            dataset = StoredDataset(pool, (*TRAINING, *HELD_OUT))
        before, after = (math.sqrt(mean_deviance(each.linear, dataset)) for each in (live, model))
    return before, after
