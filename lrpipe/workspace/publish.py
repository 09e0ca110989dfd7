"""Commits a retrain, and says what came of it."""

import contextlib
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from lrpipe.compute import storage
from lrpipe.data.pool import Totals
from lrpipe.model.fitted import Fitted, encode_stored
from lrpipe.model.record import Record
from lrpipe.workspace.cache import Cached
from lrpipe.workspace.folder import MODEL, RECORD, REPORT, Published
from lrpipe.workspace.manifest import Version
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
    skipped: dict[str, str]
    quarantined: dict[str, str]
    report: str
    seconds: dict[str, float]
    flow_run_id: str | None = None

    def overview(self) -> dict[str, Any]:
        """What `--json` prints."""
        drops = {"added": self.added, "quarantined": list(self.quarantined)}
        overview = {
            "status": self.status,
            "version": self.record.version,
            "live_version": self.live,
            "model": self.model.overview() | {"seconds": self.seconds},
            "test": self.record.test,
            "cross_validation": self.record.cross_validation,
            "learning_curve": self.record.curve,
            "drops": drops | {"reasons": self.quarantined, "skipped": list(self.skipped)},
            "moved": self.record.moved,
            "report": self.report,
            "flow_run_id": self.flow_run_id,
            "seconds": self.seconds,
        }
        return dict(msgspec.to_builtins(overview))


def publish(session: Session, window: Window, model: Fitted, record: Record, report: str) -> Outcome:
    files = {MODEL: encode_stored(model), RECORD: encode_stored(record), REPORT: report.encode()}
    folder, checksums = session.workspace.write_version(record.version, files)
    rmse = record.test.rmse if record.test else None
    manifest = window.plan.manifest
    inputs = inputs_of(manifest, session.settings)
    version = Version(record.version, folder, record.created, model.rows, rmse, record.held, inputs, checksums)
    live = manifest.live if record.held else version.number
    manifest = replace(manifest, versions=(*manifest.versions, version), live=live)
    outcome = commit(session, replace(window.plan, manifest=manifest), Published(model, record), window.totals)
    return replace(outcome, status="held" if record.held else "published")


def commit(session: Session, plan: Plan, shown: Published, totals: Totals | None = None) -> Outcome:
    """Make the plan's manifest the workspace's, and delete what it no longer refers to. `shown` is for the outcome."""
    workspace = session.workspace
    before = session.before
    manifest = plan.manifest
    if manifest.forgotten - before.forgotten:
        storage.remove(workspace.cache_url("totals"))  # its samples hold rows of the forgotten drop
    if manifest != before:
        workspace.commit(manifest)
    if totals:  # after the commit, so that an interrupted run starts from the same cache
        with contextlib.suppress(OSError):
            Cached(workspace.cache_url("totals"), manifest.encoding).save(totals.to_arrays())
    storage.remove(workspace.cache_url("checkpoint"))
    workspace.sweep(manifest, released=frozenset(map(before.folder_of, before.drops)))
    live = workspace.live(manifest).number
    report = workspace.version_url(manifest.versions[shown.record.version - 1], REPORT)
    drops = plan.added, plan.skipped, plan.quarantined
    return Outcome("unchanged", workspace.url, live, shown.model, shown.record, *drops, report, session.seconds)
