"""From a window of stored drops to learning curves and a model."""

from msgspec import Struct
from msgspec.structs import replace

from lrpipe.compute import progress
from lrpipe.data.stored import StoredDataset
from lrpipe.design.encoder import Tally
from lrpipe.fitting.bends import missing_smooths
from lrpipe.fitting.curves import learning_curve
from lrpipe.fitting.train import train
from lrpipe.fitting.working import Expansion
from lrpipe.model.fitted import Fitted
from lrpipe.model.record import Curve
from lrpipe.options.groups import SHAPES_MODEL
from lrpipe.workspace.cache import Checkpoint
from lrpipe.workspace.plan import changed_options
from lrpipe.workspace.session import Session
from lrpipe.workspace.window import Window, inputs_of


class Trained(Struct, frozen=True):
    model: Fitted
    expansion: Expansion | None
    dataset: StoredDataset
    curve: Curve | None


def draw_curves(session: Session, window: Window) -> Curve | None:
    """The live version's curves serve until the rows have doubled or halved, or the settings change."""
    dataset = StoredDataset(window.pool)
    earlier = window.reference.record.curve if window.reference else None
    same_options = not changed_options(session.before.settings, session.settings, SHAPES_MODEL)
    if earlier and same_options and earlier.rows / 2 < dataset.rows < earlier.rows * 2:
        return earlier
    with progress.timed(session.seconds, "curves"):
        return learning_curve(dataset, session.settings)


def train_model(session: Session, window: Window, curve: Curve | None) -> Trained:
    manifest = window.plan.manifest
    most = session.settings.retraining.max_rows
    if most == "auto":
        most = curve.enough_rows if curve and curve.enough_rows != curve.sizes[-1] else None
    with progress.timed(session.seconds, "train"):
        dataset = StoredDataset(window.pool).head(most) if most else StoredDataset(window.pool)
        # A drop of which no row is left is in no pool, but its rows count as dropped.
        counted = [drop.stored for drop in manifest.accepted if drop.content in window.discounts or not drop.rows]
        dataset.tally = Tally.sum(each.tally for each in counted if each)
        key = f"{inputs_of(manifest, session.settings)} {manifest.live} {session.limit}"
        checkpoint = Checkpoint(session.workspace.cache_url("checkpoint"), key)
        earlier = window.reference.model.linear if window.reference else None
        baselines = manifest.baselines or (_baselines_of(session.live.model) if session.live else {})
        model, expansion = train(dataset, session.settings, earlier, checkpoint, baselines)
        half_life = window.backtest.half_life if window.backtest else session.settings.retraining.half_life
        model = replace(model, half_life=None if half_life == "auto" else half_life)
        if curve and curve.verdict == "plateau":
            curve = replace(curve, too_simple=missing_smooths(model, dataset.sample))
        return Trained(model, expansion, dataset, curve)


def _baselines_of(model: Fitted) -> dict[str, str]:
    """A model of format version 1 does not name them: they are the levels that have no term."""
    basis = model.linear.basis
    terms = set(model.columns)
    return {
        factor.name: label
        for f, factor in enumerate(model.design.factors)
        for column, label in enumerate(model.predictor.labels[f], basis.starts[f])
        if len(factor.variables) == 1 and column not in terms
    }
