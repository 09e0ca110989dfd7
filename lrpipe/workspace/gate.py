"""Whether a new model may go live."""

import math

from lrpipe.compute import progress
from lrpipe.data.pool import HELD_OUT, TRAINING
from lrpipe.data.stored import StoredDataset
from lrpipe.fitting.scores import mean_deviance
from lrpipe.model.record import Record
from lrpipe.workspace.quarantine import LEAST_ROWS
from lrpipe.workspace.records import make_record
from lrpipe.workspace.session import Session
from lrpipe.workspace.training import Evaluated
from lrpipe.workspace.window import Window


def gate(session: Session, window: Window, evaluated: Evaluated) -> Record:
    """The new version's record, with the verdict of a comparison on the drops that the live model has learned too.

    A model that has learned a poisoned drop would win on that drop's own rows, so those are left out.
    """
    checked, reference = window.checked, window.checked.reference
    learned = {drop.content for drop in reference.record.drops} if reference else set()
    shared = {content: discount for content, discount in window.discounts.items() if content in learned}
    if not (checked.gated and reference and shared):
        return make_record(session, window, evaluated, rmses=None, held=False)
    model = evaluated.trained.model
    with progress.timed(session.seconds, "evaluate"):
        pool = session.pool(checked.manifest, shared, window.cached)
        dataset = StoredDataset(pool, HELD_OUT)
        if dataset.rows < LEAST_ROWS:
            dataset = StoredDataset(pool, (*TRAINING, *HELD_OUT))
        before, after = (math.sqrt(mean_deviance(each.linear, dataset)) for each in (reference.model, model))
    rounding = 1e-6 * model.predictor.spread[model.linear.basis.target]
    held = after > before * (1 + session.settings.retraining.gate) + rounding
    return make_record(session, window, evaluated, (before, after), held)
