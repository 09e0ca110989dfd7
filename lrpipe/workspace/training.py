"""From a window of stored drops to learning curves, a model and its scores."""

import math
from collections import Counter

from msgspec import Struct

from lrpipe.compute import progress
from lrpipe.data.stored import StoredDataset
from lrpipe.design.encoder import Tally
from lrpipe.fitting.curves import learning_curve
from lrpipe.fitting.scores import held_out_scores
from lrpipe.fitting.train import train
from lrpipe.fitting.validation import validate
from lrpipe.model.fitted import Fitted
from lrpipe.model.record import CrossValidation, Curve, Scores
from lrpipe.options.groups import SHAPES_MODEL
from lrpipe.workspace.cache import Checkpoint
from lrpipe.workspace.plan import changed_options
from lrpipe.workspace.session import Session
from lrpipe.workspace.window import Window


class Trained(Struct, frozen=True):
    model: Fitted
    dataset: StoredDataset
    curve: Curve | None


class Evaluated(Struct, frozen=True):
    trained: Trained
    test: Scores | None
    cross_validation: CrossValidation | None


def draw_curves(session: Session, window: Window) -> Curve | None:
    """The live version's curves serve until the rows have doubled or halved, or the settings change."""
    dataset = StoredDataset(window.pool)
    reference = window.checked.reference
    if reference and not changed_options(session.before.settings, session.settings, SHAPES_MODEL):
        earlier = reference.record.curve
        if earlier and earlier.rows / 2 < dataset.rows < earlier.rows * 2:
            return earlier
    with progress.timed(session.seconds, "curves"):
        return learning_curve(dataset, session.settings)


def train_model(session: Session, window: Window, curve: Curve | None) -> Trained:
    manifest, reference = window.checked.manifest, window.checked.reference
    most = session.settings.retraining.max_rows
    if most == "auto":
        most = curve.enough_rows if curve and curve.enough_rows != curve.sizes[-1] else None
    with progress.timed(session.seconds, "train"):
        dataset = StoredDataset(window.pool).head(most) if most else StoredDataset(window.pool)
        # A drop of which no row is left is in no pool, but its rows count as dropped.
        counted = [drop.stored for drop in manifest.accepted if drop.content in window.discounts or not drop.rows]
        dataset.tally = Tally.sum(Tally(Counter(each.dropped), Counter(each.missing)) for each in counted if each)
        key = f"{window.inputs} {manifest.live} {session.limit}"
        checkpoint = Checkpoint(session.workspace.cache_url("checkpoint"), key)
        earlier = reference.model.linear if reference else None
        return Trained(train(dataset, session.settings, earlier, checkpoint), dataset, curve)


def evaluate_model(session: Session, trained: Trained) -> Evaluated:
    model, dataset, curve = trained.model, trained.dataset, trained.curve
    with progress.timed(session.seconds, "evaluate"):
        validation = validate(model, dataset)
        if not dataset.moments.complete and curve and curve.rows == model.rows:
            validation = CrossValidation(math.sqrt(2 * curve.cv_cost[-1]), None)
        return Evaluated(trained, held_out_scores(model.linear, dataset.pool), validation)
