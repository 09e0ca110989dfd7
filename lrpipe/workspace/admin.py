"""Looking at a workspace, checking it, and choosing its live version. None of this trains."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from lrpipe.compute import progress
from lrpipe.errors import InputError, listed, message_of
from lrpipe.readers.files import name_order
from lrpipe.workspace.folder import REPORT, Workspace


def status(workspace: Workspace) -> dict[str, Any]:
    manifest = workspace.read()
    live = manifest.version(manifest.live)
    return {
        "workspace": workspace.url,
        "data": manifest.data,
        "settings": manifest.options,
        "live_version": manifest.live,
        "report": live and workspace.version_url(live, REPORT),
        "drops": [
            {
                "name": drop.name,
                "state": drop.state,
                "rows": drop.stored and drop.stored.rows,
                "arrival_rmse": drop.arrival_rmse,
                "reason": drop.reason or None,
            }
            for drop in sorted(manifest.drops, key=lambda drop: name_order(drop.name))
        ],
        "versions": [
            {
                "version": version.number,
                "state": "live" if version is live else "held" if version.held else "published",
                "created": version.created,
                "rows": version.rows,
                "test_rmse": version.test_rmse,
            }
            for version in manifest.versions
        ],
    }


def verify(workspace: Workspace) -> dict[str, int]:
    """Check every checksum. The error lists all that is damaged."""
    problems = []
    with workspace.writing():  # a writer may be deleting what its commit has released
        manifest = workspace.read()
        drops = [workspace.stored(manifest, drop) for drop in manifest.drops if drop.stored]
        checks: list[Callable[[], object]] = [drop.verify for drop in drops]
        checks += [partial(workspace.version_file, v, name) for v in manifest.versions for name in v.checksums]
        rows = sum(drop.rows for drop in manifest.drops)
        with progress.activity("Verifying", rows):
            for check in checks:
                try:
                    check()
                except InputError as error:
                    problems.append(message_of(error))
    if problems:
        raise InputError("\n".join(problems))
    return {"drops": len(drops), "rows": rows, "versions": len(manifest.versions)}


def rollback(workspace: Workspace, number: int | None) -> int:
    """Make a version live: by default the last one before the live one that was not held."""
    with workspace.writing():
        manifest = workspace.read()
        live = workspace.live(manifest).number
        if number is None:
            number = max((v.number for v in manifest.versions if v.number < live and not v.held), default=None)
            if number is None:
                raise InputError(f"Version {live} is the earliest, so there is nothing to roll back to.")
        if (version := manifest.version(number)) is None:
            raise InputError(f"There is no version {number}. {workspace.shown} has 1 to {len(manifest.versions)}.")
        drops = workspace.published(version).record.drops  # which refuses a damaged version
        if names := [drop.name for drop in drops if drop.content in manifest.forgotten]:
            progress.note(f"Version {number} has learned from {listed(names)}, which you have since had forgotten.")
        workspace.commit(replace(manifest, live=number))
    return number
