"""Commits a retrain, and says what came of it."""

import contextlib
import shlex
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from lrpipe.compute import progress, storage
from lrpipe.data.pool import Totals
from lrpipe.errors import InputError, listed, printable
from lrpipe.model.fitted import Fitted, encode_stored
from lrpipe.model.record import Record
from lrpipe.workspace.cache import Cached
from lrpipe.workspace.folder import MODEL, RECORD, REPORT, Published
from lrpipe.workspace.history import released
from lrpipe.workspace.manifest import LEARNED, WAITING, Drop, Manifest, Version
from lrpipe.workspace.order import discounts_of
from lrpipe.workspace.plan import Plan
from lrpipe.workspace.session import Session
from lrpipe.workspace.window import Window, inputs_of


class Outcome(msgspec.Struct, frozen=True):
    """The result of `run` or `retrain`. If nothing changed, it describes the live version."""

    status: Literal["published", "unchanged", "held"]
    workspace: str
    live: int
    model: Fitted
    record: Record
    added: list[str]
    replaced: list[str]
    outside: list[str]  # added, but older than the window
    skipped: list[str]
    quarantined: dict[str, str]  # in this run, and why
    waiting: dict[str, str]  # all that are in quarantine or set aside, and why
    held: int | None  # a version that waits
    report: str
    seconds: dict[str, float]
    flow_run_id: str | None = None

    def overview(self) -> dict[str, Any]:
        """What `--json` prints."""
        drops = {
            "added": self.added,
            "replaced": self.replaced,
            "outside_window": self.outside,
            "skipped": self.skipped,
            "quarantined": list(self.quarantined),
            "waiting": list(self.waiting),
            "reasons": self.waiting,
        }
        overview = {
            "status": self.status,
            "version": self.record.version,
            "live_version": self.live,
            "model": self.model.overview() | {"seconds": self.seconds},
            "test": self.record.test,
            "cross_validation": self.record.cross_validation,
            "learning_curve": self.record.curve,
            "backtest": self.record.backtest and self.record.backtest.overview(),
            "drops": drops,
            "moved": self.record.moved,
            "report": self.report,
            "flow_run_id": self.flow_run_id,
            "seconds": self.seconds,
        }
        return dict(msgspec.to_builtins(overview))


def publish(session: Session, window: Window, model: Fitted, record: Record, report: str) -> Outcome:
    files = {MODEL: encode_stored(model), RECORD: encode_stored(record), REPORT: report.encode()}
    folder, checksums = session.workspace.write_version(record.version, files)
    score = record.test.score if record.test else None
    manifest = window.plan.manifest
    inputs = inputs_of(manifest, session.settings)
    version = Version(record.version, folder, record.created, model.rows, score, record.held, inputs, checksums)
    version = replace(version, score_name=model.family.score_name)
    live = manifest.live if record.held else version.number
    manifest = replace(manifest, versions=(*manifest.versions, version), live=live, settled=inputs)
    manifest = replace(manifest, baselines=manifest.baselines | model.baselines)
    # Enough is kept for a rollback by one version.
    manifest = released(manifest, [drop.content for drop in session.live.record.drops] if session.live else [])
    outcome = commit(session, window.plan, Published(model, record), manifest, window.totals)
    return replace(outcome, status="held" if record.held else "published")


def commit(
    session: Session, plan: Plan, shown: Published, manifest: Manifest | None = None, totals: Totals | None = None
) -> Outcome:
    """Make the plan's manifest the workspace's, or one made from it, and delete what that no longer refers to.

    `shown` is for the outcome.
    """
    workspace = session.workspace
    before = session.before
    once_learned = [drop.content for drop in before.drops if drop.state in (*LEARNED, "replaced")]
    manifest = manifest or released(plan.manifest, once_learned)
    forgotten = manifest.forgotten - before.forgotten
    for drop in (drop for drop in before.drops if drop.content in forgotten and drop.stored):
        workspace.sketch(before, drop)  # a drop of format version 1 has none yet
    if forgotten:
        storage.remove(workspace.cache_url("totals"))  # its samples hold rows of the forgotten drop
    if manifest != before:
        workspace.commit(manifest)
    if totals:  # after the commit, so that an interrupted run starts from the same cache
        with contextlib.suppress(OSError):
            Cached(workspace.cache_url("totals"), manifest.encoding + totals.splines.key).save(totals.to_arrays())
    storage.remove(workspace.cache_url("checkpoint"))
    workspace.sweep(manifest, before=before)
    if forgotten and session.request.forget:
        _name_versions_with(session, [drop for drop in before.drops if drop.content in forgotten])
    return _outcome(session, plan, manifest, shown)


def _name_versions_with(session: Session, forgotten: list[Drop]) -> None:
    workspace = session.workspace
    contents = {drop.content for drop in forgotten}
    contents |= {drop.content for drop in session.before.drops if contents.intersection(drop.successors)}
    names = {drop.name for drop in forgotten if drop.state in LEARNED}
    numbers = []
    for version in session.before.versions:
        with contextlib.suppress(InputError):  # a damaged version is reported by `verify`
            if any(drop.content in contents or drop.name in names for drop in workspace.record(version).drops):
                numbers.append(str(version.number))
    if numbers:
        progress.note(
            f"These versions have learned from it, and still hold its levels and ranges: {listed(numbers)}. "
            f"To delete all but the live one: lrpipe prune {shlex.quote(workspace.shown)} --keep-versions 1"
        )


def _outcome(session: Session, plan: Plan, manifest: Manifest, shown: Published) -> Outcome:
    was = {drop.content: drop.state for drop in session.before.drops}
    changed = [drop for drop in plan.manifest.drops if drop.state != was.get(drop.content)]
    added = [drop for drop in changed if drop.state == "accepted" and was.get(drop.content) != "pruned"]
    window = discounts_of(manifest, session.settings) if added else {}
    for name, original in plan.skipped.items():
        progress.note(f"Skipped {printable(name)}: it has the same content as {printable(original)}.")
    repeated = [drop for drop in plan.manifest.drops if drop.state == "repeated" and drop.content in plan.decided]
    for drop in repeated:
        progress.note(f"Skipped {printable(drop.name)}. {drop.reason}")
    version = manifest.version(shown.record.version)
    assert version is not None
    return Outcome(
        status="unchanged",
        workspace=session.workspace.url,
        live=session.workspace.live(manifest).number,
        model=shown.model,
        record=shown.record,
        added=[drop.name for drop in added],
        replaced=[drop.name for drop in changed if drop.state == "replaced" and was.get(drop.content) in LEARNED],
        outside=[drop.name for drop in added if drop.rows and drop.content not in window],
        skipped=[*plan.skipped, *(drop.name for drop in repeated)],
        quarantined={drop.name: drop.reason for drop in changed if drop.state in WAITING},
        waiting={drop.name: drop.reason for drop in manifest.waiting},
        held=manifest.held.number if manifest.held else None,
        report=session.workspace.version_url(version, REPORT),
        seconds=session.seconds,
    )
