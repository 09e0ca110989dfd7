"""The drops that a version learns from: their discounts, their merged moments, and whether any of it is new."""

from msgspec import Struct

from lrpipe.compute import progress
from lrpipe.data.pool import Pool, Sample, Totals
from lrpipe.errors import InputError, listed
from lrpipe.model.record import Record
from lrpipe.options.groups import SHAPES_MODEL, Settings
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
        arrays = Cached(session.workspace.cache_url("totals"), manifest.encoding).load()
        cached = Totals.from_arrays(manifest.design.layout, arrays) if arrays else None
        pool = session.pool(manifest, discounts, cached)
        return Window(plan, session.reference(manifest), discounts, pool, pool.totals(), cached)
