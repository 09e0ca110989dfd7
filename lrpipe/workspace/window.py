"""The drops that a version learns from: their discounts, their merged moments, and whether any of it is new."""

from msgspec import Struct

from lrpipe.compute import progress
from lrpipe.data.gathering import plan_splines
from lrpipe.data.pool import TRAINING, Pool, Sample, Totals
from lrpipe.data.stored import StoredDataset
from lrpipe.design.knots import outgrown, splines_from
from lrpipe.errors import InputError, listed
from lrpipe.linalg.splines import NO_SPLINES
from lrpipe.model.record import Backtest, Record
from lrpipe.options.groups import SHAPES_MODEL, Settings
from lrpipe.workspace.backtest import Drops, best_backtest
from lrpipe.workspace.cache import Cached
from lrpipe.workspace.folder import Published, digest
from lrpipe.workspace.manifest import Manifest
from lrpipe.workspace.order import discounts_of
from lrpipe.workspace.plan import Plan
from lrpipe.workspace.session import Session

# Format 1 hashed all of these, in this order. So that its versions stay current, the list can never change.
_ALWAYS_HASHED = """
    names delimiter encoding decimal date_order na_values sheet bad_rows
    target features exclude categorical formula derive where weights missing intercept
    solver epochs batch_size learning_rate decay monitor_every alpha l1_ratio standardize errors cluster
    seed test_size split_by max_rows window half_life
"""


class Window(Struct, frozen=True):
    plan: Plan
    reference: Published | None  # the version to compare with
    discounts: dict[str, float]  # by content, in order of arrival
    pool: Pool
    totals: Totals
    cached: Totals | None  # the totals of the last retrain
    backtest: Backtest | None = None  # that has chosen the half-life

    @property
    def sample(self) -> Sample:
        """Held-out rows, or training rows if none are held out."""
        return next(sample for sample in reversed(self.totals.samples.values()) if len(sample.block))


def inputs_of(manifest: Manifest, settings: Settings) -> str:
    """A hash of all that the model depends on. A later option enters it only when it differs from its default."""
    options = {name: settings[name] for name in _ALWAYS_HASHED.split()}
    options |= {name: value for name, value in sorted(settings.options().items()) if name in SHAPES_MODEL}
    return digest(manifest.encoding, options, sorted(discounts_of(manifest, settings).items()))


def is_current(session: Session, plan: Plan, live: Record) -> bool:
    """Whether the inputs are those of the newest version, or of the last rollback."""
    manifest = plan.manifest
    if plan.gated and manifest.learned == session.before.learned:  # however another release has ordered them
        return True
    if (manifest.settled or manifest.versions[-1].inputs) != inputs_of(manifest, session.settings):
        return False
    return plan.gated or manifest.forgotten.isdisjoint(drop.content for drop in live.drops)


def merge_window(session: Session, plan: Plan) -> Window:
    manifest = plan.manifest
    if not manifest.accepted:
        raise InputError(f"That would leave {session.workspace.shown} no drop to learn from. Add a file first.")
    discounts = discounts_of(manifest, session.settings)
    if lost := [drop for drop in manifest.learned if drop.state == "pruned" and discounts.pop(drop.content, 0)]:
        progress.note(
            f"The window lacks {listed(drop.name for drop in lost)}: put the files back, or `lrpipe forget` them."
        )
    # If no drop has a row, training needs them all to say where the rows went.
    discounts = discounts or {drop.content: 1.0 for drop in manifest.accepted}
    assert manifest.design is not None
    with progress.timed(session.seconds, "train"):
        reference = session.reference(manifest)
        splines = reference.model.design.splines if reference else NO_SPLINES
        arrays = Cached(session.workspace.cache_url("totals"), manifest.encoding + splines.key).load()
        cached = Totals.from_arrays(manifest.design.layout, arrays, splines) if arrays else None
        pool = session.pool(manifest, discounts, cached, splines)
        if manifest.design.smooths:
            pool = _with_knots(session, manifest, discounts, pool)
        backtest = None
        if session.settings.retraining.half_life == "auto":
            backtest = best_backtest(session, Drops(session, manifest, discounts, pool, cached))
        if backtest and backtest.half_life:
            aged = discounts_of(manifest, session.settings.changed(half_life=backtest.half_life))
            discounts = {content: aged[content] for content in discounts}
            pool = session.pool(manifest, discounts, cached, pool.design.splines)
        return Window(plan, reference, discounts, pool, pool.totals(), cached, backtest)


def _with_knots(session: Session, manifest: Manifest, discounts: dict[str, float], pool: Pool) -> Pool:
    """Knots stay until the rows have outgrown them, since new ones take a pass over all stored rows."""
    design = pool.design
    sample = pool.sample(TRAINING).block
    plain = StoredDataset(session.pool(manifest, discounts))
    if not len(sample):
        return pool
    if names := outgrown(design, design.splines, sample):
        if design.splines:
            progress.note(f"The rows have moved past the knots of {listed(names)}, so all knots are placed anew.")
        pool = session.pool(manifest, discounts, splines=splines_from(design, plain.pilot().block))
        plan_splines(session.engine, pool.design, plain.moments.basis.size, session.limit, folded=True)
    elif design.splines and not StoredDataset(pool).moments.complete:
        plan_splines(session.engine, design, plain.moments.basis.size, session.limit, folded=True)
    return pool
