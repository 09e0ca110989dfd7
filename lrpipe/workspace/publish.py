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
from lrpipe.workspace.manifest import Manifest, Version
from lrpipe.workspace.quarantine import Checked
from lrpipe.workspace.session import Session
from lrpipe.workspace.window import Window

Status = Literal["published", "unchanged", "held"]


class Outcome(msgspec.Struct, frozen=True):
    """The result of `run` or `retrain`. If nothing changed, it describes the live version."""

    status: Status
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
    version = Version(record.version, folder, record.created, model.rows, rmse, record.held, window.inputs, checksums)
    manifest = window.checked.manifest
    live = manifest.live if record.held else version.number
    manifest = replace(manifest, versions=(*manifest.versions, version), live=live)
    _commit(session, manifest, window.totals)
    checked = replace(window.checked, manifest=manifest)
    return _outcome(session, checked, "held" if record.held else "published", version, Published(model, record))


def leave_unchanged(session: Session, checked: Checked) -> Outcome:
    assert session.live is not None
    _commit(session, checked.manifest, None)
    return _outcome(session, checked, "unchanged", session.workspace.live(checked.manifest), session.live)


def _commit(session: Session, manifest: Manifest, totals: Totals | None) -> None:
    workspace, before = session.workspace, session.before
    if manifest.forgotten - before.forgotten:
        storage.remove(workspace.cache_url("totals"))  # its samples hold rows of the forgotten drop
    if manifest != before:
        workspace.commit(manifest)
    if totals:  # after the commit, so that an interrupted run starts from the same cache
        with contextlib.suppress(OSError):
            Cached(workspace.cache_url("totals"), manifest.encoding).save(totals.to_arrays())
    storage.remove(workspace.cache_url("checkpoint"))
    workspace.sweep(manifest, released=frozenset(map(before.folder_of, before.drops)))


def _outcome(session: Session, checked: Checked, status: Status, version: Version, shown: Published) -> Outcome:
    workspace = session.workspace
    live = workspace.live(checked.manifest).number
    report = workspace.version_url(version, REPORT)
    drops = checked.added, checked.skipped, checked.quarantined
    return Outcome(status, workspace.url, live, shown.model, shown.record, *drops, report, session.seconds)
