"""Commits an update, and says what came of it."""

from typing import Any, Literal

import msgspec

from lrpipe.model.fitted import Fitted, encode_stored
from lrpipe.model.record import Record
from lrpipe.workspace.folder import MODEL, RECORD, REPORT
from lrpipe.workspace.manifest import Version
from lrpipe.workspace.update import Update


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
        record, drops = self.record, {"added": self.added, "quarantined": list(self.quarantined)}
        overview: dict[str, Any] = msgspec.to_builtins(
            {
                "status": self.status,
                "version": record.version,
                "live_version": self.live,
                "model": self.model.overview() | {"seconds": self.seconds},
                "test": record.test,
                "cross_validation": record.cross_validation,
                "learning_curve": record.curve,
                "drops": drops | {"reasons": self.quarantined, "skipped": list(self.skipped)},
                "moved": record.moved,
                "report": self.report,
                "flow_run_id": self.flow_run_id,
                "seconds": self.seconds,
            }
        )
        return overview


def publish(update: Update, model: Fitted, record: Record, report: str) -> Outcome:
    files = {MODEL: encode_stored(model), RECORD: encode_stored(record), REPORT: report.encode()}
    folder, checksums = update.workspace.write_version(record.version, files)
    test_rmse = record.test.rmse if record.test else None
    version = Version(
        record.version, folder, record.created, model.rows, test_rmse, record.held, update.inputs, checksums
    )
    update.manifest.versions.append(version)
    if not record.held:
        update.manifest.live = version.number
    update.commit()
    return _outcome(update, "held" if record.held else "published", version, model, record)


def leave_unchanged(update: Update) -> Outcome:
    assert update.live is not None
    update.commit()
    return _outcome(update, "unchanged", update.workspace.live(update.manifest), *update.live)


def _outcome(
    update: Update,
    status: Literal["published", "unchanged", "held"],
    version: Version,
    model: Fitted,
    record: Record,
) -> Outcome:
    workspace, drops = update.workspace, (update.added, update.skipped, update.quarantined)
    live, report = workspace.live(update.manifest).number, workspace.version_url(version, REPORT)
    return Outcome(status, workspace.url, live, model, record, *drops, report, update.seconds)
