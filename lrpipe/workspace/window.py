"""The drops that a version learns from: their discounts, their merged moments, and whether any of it is new."""

import math

from msgspec import Struct

from lrpipe.compute import progress
from lrpipe.data.pool import Pool, Sample, Totals
from lrpipe.errors import InputError
from lrpipe.options.groups import SHAPES_MODEL, Settings
from lrpipe.readers.files import name_order
from lrpipe.workspace.cache import Cached
from lrpipe.workspace.folder import digest
from lrpipe.workspace.manifest import Manifest
from lrpipe.workspace.migration import options_of_format_1
from lrpipe.workspace.quarantine import Checked
from lrpipe.workspace.session import Session


class Window(Struct, frozen=True):
    checked: Checked
    discounts: dict[str, float]  # by content, in order of arrival
    inputs: str  # a hash of all that the model depends on
    pool: Pool
    totals: Totals
    cached: Totals | None  # the totals of the last retrain

    @property
    def sample(self) -> Sample:
        """Held-out rows, or training rows if none are held out."""
        return next(sample for sample in reversed(self.totals.samples.values()) if len(sample.block))


def _discounts(manifest: Manifest, settings: Settings) -> dict[str, float]:
    filled = [drop for drop in manifest.accepted if drop.rows]
    newest = sorted(filled, key=lambda drop: name_order(drop.name), reverse=True)[: settings.retraining.window]
    ages = {drop.content: age for age, drop in enumerate(newest)}
    half_life = settings.retraining.half_life or math.inf
    return {d.content: max(0.5 ** (ages[d.content] / half_life), 1e-200) for d in filled if d.content in ages}


def _hashes(manifest: Manifest, settings: Settings) -> tuple[str, str]:
    """Of a version's inputs, as written now and in format 1. A new option is in neither until it is used."""
    options = {name: value for name, value in sorted(settings.options().items()) if name in SHAPES_MODEL}
    discounts = sorted(_discounts(manifest, settings).items())
    old_options = options_of_format_1(settings) | options
    return digest(manifest.encoding, options, discounts), digest(manifest.encoding, old_options, discounts)


def is_current(session: Session, checked: Checked) -> bool:
    """Whether the newest version already has these inputs. A rollback holds as long as it does."""
    manifest = checked.manifest
    if session.live is None or manifest.versions[-1].inputs not in _hashes(manifest, session.settings):
        return False
    return checked.gated or manifest.forgotten.isdisjoint(drop.content for drop in session.live.record.drops)


def merge_window(session: Session, checked: Checked) -> Window:
    manifest = checked.manifest
    if not manifest.accepted:
        raise InputError(f"That would leave {session.workspace.shown} no drop to learn from. Add a file first.")
    # If no drop has a row, training needs them all to say where the rows went.
    discounts = _discounts(manifest, session.settings) or {drop.content: 1.0 for drop in manifest.accepted}
    assert manifest.design is not None
    with progress.timed(session.seconds, "train"):
        arrays = Cached(session.workspace.cache_url("totals"), manifest.encoding).load()
        cached = Totals.from_arrays(manifest.design.layout, arrays) if arrays else None
        pool = session.pool(manifest, discounts, cached)
        return Window(checked, discounts, _hashes(manifest, session.settings)[0], pool, pool.totals(), cached)
