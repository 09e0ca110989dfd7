"""The workspace locked for one retrain, with the engine that does the work."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from lrpipe.compute import progress, storage
from lrpipe.compute.engine import Engine, start_engine
from lrpipe.compute.memory import column_limit
from lrpipe.data.pool import Pool, Totals
from lrpipe.data.stored import StoredDataset
from lrpipe.errors import InputError, LrpipeError, message_of
from lrpipe.kernels.sampling import GROUPS
from lrpipe.linalg.splines import NO_SPLINES, Splines
from lrpipe.options.conflicts import overlaid
from lrpipe.options.groups import BACKTEST_ONLY, Settings, flag
from lrpipe.options.parsing import given_options, make_settings
from lrpipe.workspace.folder import Published, Workspace
from lrpipe.workspace.manifest import Drop, Manifest, Version
from lrpipe.workspace.plan import Request

STAGES = ("ingest", "shuffle", "curves", "train", "evaluate", "report")


class Session(Struct, frozen=True):
    """What is fixed before the first step. No step hands anything to another through it."""

    workspace: Workspace
    engine: Engine
    request: Request
    settings: Settings
    before: Manifest
    live: Published | None
    seconds: dict[str, float]  # a stopwatch for each stage
    limit: int  # the most columns for which moments are complete

    def reference(self, manifest: Manifest) -> Published | None:
        """The version to compare with: the live one, unless a rollback has crossed a change of design."""
        if self.live and self.live.model.design.with_splines() == manifest.design:
            return self.live
        newest = self.intact(next((each for each in reversed(manifest.versions) if not each.held), None))
        return newest if newest and newest.model.design.with_splines() == manifest.design else None

    def intact(self, version: Version | None) -> Published | None:
        return _intact(self.workspace, version)

    def all_rows(self, manifest: Manifest, drop: Drop) -> StoredDataset:
        """Of one drop, the held-out ones too."""
        return StoredDataset(self.pool(manifest, {drop.content: 1.0}), range(GROUPS))

    def pool(
        self,
        manifest: Manifest,
        discounts: Mapping[str, float],
        cached: Totals | None = None,
        splines: Splines = NO_SPLINES,
    ) -> Pool:
        """Of the drops whose contents are the keys of `discounts`, in that order."""
        assert manifest.design is not None
        drops = {drop.content: drop for drop in manifest.drops}
        stored = [self.workspace.stored(manifest, drops[content]) for content in discounts]
        return Pool(
            manifest.design.with_splines(splines), self.engine, stored, self.limit, list(discounts.values()), cached
        )


def _intact(workspace: Workspace, version: Version | None) -> Published | None:
    try:
        return workspace.published(version) if version else None
    except InputError as error:  # a new version can be made without it
        progress.note(message_of(error))
        return None


@contextlib.contextmanager
def open_session(location: str, data: list[str] | None, options: dict[str, Any], **asked: Any) -> Iterator[Session]:
    """`data` is None for a retrain, and `asked` are further fields of the request.

    If the input turns out to be bad, the workspace is left as it was.
    """
    workspace = Workspace(location)
    entries = None if data is None else [storage.absolute(entry) for entry in data]
    given = given_options(options)
    for name in given.keys() & set(BACKTEST_ONLY):
        raise InputError(f"{flag(name)} belongs to `lrpipe backtest`. A workspace's periods are its drops.")
    if "scratch" in given:  # from a config file that `fit` shares
        progress.note(f"Only `lrpipe fit` uses --scratch. Temporary files go in {workspace.shown}.")
    if data is not None and not workspace.exists():
        make_settings(given)  # so that a slip makes no folder
    with workspace.writing(create=data is not None):
        found = workspace.read() if workspace.exists() else None
        # Options that name a target stand alone. Others are laid over what the workspace remembers.
        remembered = found.settings.options() if found and given.keys().isdisjoint({"target", "formula"}) else {}
        settings = make_settings(overlaid(remembered, given))
        request = Request(settings, entries, **asked)
        before = found or Manifest(data=entries or [], options=settings.options())
        with start_engine(settings.resources, under_prefect=True) as engine:
            if found is None:  # so that `retrain` can finish a first run that is killed
                workspace.commit(before)
            workspace.sweep(before, keep_finished=True)
            try:
                engine.check_visible([workspace.url], "--workspace")
                live = _intact(workspace, before.version(before.live))
                limit = column_limit(settings, folded=True)
                yield Session(workspace, engine, request, settings, before, live, dict.fromkeys(STAGES, 0.0), limit)
            except InputError:
                if found:
                    workspace.sweep(workspace.read(), keep_finished=not before.versions)
                else:
                    workspace.delete()
                raise
            except (OSError, LrpipeError):
                with contextlib.suppress(Exception):  # the storage may still be away
                    workspace.sweep(workspace.read(), keep_finished=True)
                raise
