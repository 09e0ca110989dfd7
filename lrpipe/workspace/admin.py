"""Looking at a workspace, checking it, choosing its live version, and pruning it. None of this trains."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from lrpipe.compute import progress
from lrpipe.errors import InputError, listed, message_of
from lrpipe.model.record import Record
from lrpipe.options.groups import SHAPES_MODEL, flag
from lrpipe.readers.files import name_order
from lrpipe.workspace.folder import REPORT, Workspace
from lrpipe.workspace.history import as_of, pruned
from lrpipe.workspace.manifest import SUPERSEDED, Manifest
from lrpipe.workspace.plan import changed_options
from lrpipe.workspace.window import inputs_of


def status(workspace: Workspace) -> dict[str, Any]:
    manifest = workspace.read()
    live = manifest.version(manifest.live)
    learned = set()
    with contextlib.suppress(InputError):  # `verify` reports a damaged version
        learned = {drop.content for drop in workspace.record(live).drops} if live else set()
    shown = learned | {seen.content for seen in manifest.files.values()}
    # A replaced drop whose file has gone is kept only for a rollback.
    drops = [d for d in manifest.drops if d.state not in SUPERSEDED or d.kept or d.content in shown]
    score_name = manifest.design.family.score_name if manifest.design else "RMSE"
    return {
        "workspace": workspace.url,
        "score_name": score_name,
        "data": manifest.data,
        "settings": manifest.options,
        "live_version": manifest.live,
        "held_version": manifest.held and manifest.held.number,
        "report": live and workspace.version_url(live, REPORT),
        "drops": [
            {
                "name": drop.name,
                "state": drop.state,
                "live": drop.content in learned,
                "rows": drop.stored and drop.stored.rows,
                "arrival_score": drop.arrival_score,
                "arrival_rmse": drop.arrival_score if score_name == "RMSE" else None,
                "reason": drop.reason or None,
            }
            for drop in sorted(drops, key=lambda drop: (name_order(drop.name), drop.state not in SUPERSEDED))
        ],
        "versions": [
            {
                "version": version.number,
                "state": "live" if version is live else "held" if version.held else "published",
                "created": version.created,
                "rows": version.rows,
                "score_name": version.score_name,
                "test_score": version.test_score,
                "test_rmse": version.test_score if version.score_name == "RMSE" else None,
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
        rows = sum(drop.rows for drop in manifest.drops if drop.state not in SUPERSEDED)
        with progress.activity("Verifying", rows):
            for check in checks:
                try:
                    check()
                except InputError as error:
                    problems.append(message_of(error))
    if problems:
        raise InputError("\n".join(problems))
    return {
        "drops": sum(bool(drop.stored) and drop.state not in SUPERSEDED for drop in manifest.drops),
        "rows": rows,
        "versions": len(manifest.versions),
    }


def rollback(workspace: Workspace, number: int | None) -> dict[str, Any]:
    """Make a version live, with its drops: by default the one that was live before."""
    with workspace.writing():
        before = workspace.read()
        number = _previous(workspace, before) if number is None else number
        if (version := before.version(number)) is None:
            numbers = listed(str(each.number) for each in reversed(before.versions))
            raise InputError(f"There is no version {number}. {workspace.shown} has {numbers}.")
        published = workspace.published(version)  # which refuses a damaged version
        record = published.record
        if changed := changed_options(published.model.settings, before.settings, SHAPES_MODEL):
            progress.note(
                f"Version {number} was trained with another {listed(map(flag, changed))}. The next new version takes "
                "the workspace's present options, unless you pass the earlier ones to `lrpipe run`."
            )
        names = {drop.content: drop.name for drop in record.drops}
        manifest = as_of(before, number, _accepted_then(workspace, before, record), names)
        _note_losses(manifest, record)
        learned = {drop.content for drop in manifest.learned}
        if names_back := [drop.name for drop in before.waiting if drop.content in learned]:
            progress.note(f"Version {number} has learned from {listed(names_back)}, which no longer wait.")
        with contextlib.suppress(InputError):  # the next drop's run says so if the order of the drops is unclear
            manifest = replace(manifest, settled=inputs_of(manifest, manifest.settings))
        workspace.commit(manifest)
    return {"version": number, "set_aside": [drop.name for drop in manifest.drops if drop.state == "set aside"]}


def _previous(workspace: Workspace, manifest: Manifest) -> int:
    """The version that the live one took over from. Those in between were held or rolled back."""
    live = workspace.live(manifest)
    latest = live.number - 1
    with contextlib.suppress(InputError):  # damage may be why the user is rolling back
        latest = workspace.record(live).previous or latest
    if earlier := [each.number for each in manifest.versions if each.number <= latest and not each.held]:
        return latest if manifest.version(latest) and latest < live.number - 1 else earlier[-1]
    raise InputError(f"Version {live.number} is the earliest, so there is nothing to roll back to.")


def _accepted_then(workspace: Workspace, manifest: Manifest, record: Record) -> set[str]:
    """A record of format version 1 names only its window, so drops that were older still are taken to belong."""
    if record.accepted is not None:
        return set(record.accepted)
    later = [workspace.record(version) for version in manifest.versions if version.number > record.version]
    undone = {drop.content for each in later for drop in each.drops}
    older = {drop.content for drop in manifest.learned if not drop.since} - undone
    return older | {drop.content for drop in record.drops}


def _note_losses(manifest: Manifest, record: Record) -> None:
    if names := [drop.name for drop in record.drops if drop.content in manifest.forgotten]:
        progress.note(f"Version {record.version} has learned from {listed(names)}, which you have since had forgotten.")
    at_hand = {drop.content for drop in manifest.accepted} | {seen.content for seen in manifest.files.values()}
    at_hand |= manifest.forgotten
    if names := [drop.name for drop in record.drops if drop.content not in at_hand]:
        progress.note(
            f"The rows of {listed(names)} are no longer stored as they were then, so later versions lack them."
        )


def prune(workspace: Workspace, versions: int) -> dict[str, Any]:
    """Delete all but so many versions and the live one, and the stored rows that no new version would learn."""
    with workspace.writing():
        before = workspace.read()
        live = workspace.record(workspace.live(before))
        manifest = pruned(before, versions, [drop.content for drop in live.drops])
        stored = {drop.content for drop in manifest.drops if drop.stored}
        emptied = [drop for drop in before.drops if drop.stored and drop.content not in stored]
        for drop in emptied:
            workspace.sketch(before, drop)  # a drop of format version 1 has none yet
        if manifest != before:
            workspace.commit(manifest)
        workspace.sweep(manifest, before=before)
    deleted = [version.number for version in before.versions if not manifest.version(version.number)]
    return {"versions": deleted, "drops": [drop.name for drop in emptied], "rows": sum(drop.rows for drop in emptied)}
