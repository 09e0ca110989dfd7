"""The workspace locked for one retrain, with the engine that does the work."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct

from lrpipe.compute import progress, storage
from lrpipe.compute.engine import Engine, start_engine
from lrpipe.compute.memory import column_limit
from lrpipe.data.pool import Pool, Totals
from lrpipe.errors import InputError, LrpipeError
from lrpipe.options.groups import Settings
from lrpipe.options.parsing import given_options, make_settings
from lrpipe.workspace.folder import Published, Workspace
from lrpipe.workspace.manifest import Manifest
from lrpipe.workspace.plan import Request

STAGES = ("ingest", "shuffle", "curves", "train", "evaluate", "report")


class Session(Struct, frozen=True):
    """What is fixed before the first step. No step hands anything to another through it."""

    workspace: Workspace
    engine: Engine
    request: Request
    before: Manifest
    live: Published | None
    seconds: dict[str, float]  # a stopwatch for each stage

    @property
    def settings(self) -> Settings:
        return self.request.settings

    @property
    def limit(self) -> int:
        return column_limit(self.settings, folded=True)

    def pool(self, manifest: Manifest, discounts: Mapping[str, float], cached: Totals | None = None) -> Pool:
        """Of the drops whose contents are the keys of `discounts`, in that order."""
        assert manifest.design is not None
        drops = {drop.content: drop for drop in manifest.drops}
        stored = [self.workspace.stored(manifest, drops[content]) for content in discounts]
        return Pool(manifest.design, self.engine, stored, self.limit, list(discounts.values()), cached)


def _settings(remembered: Manifest | None, given: dict[str, Any]) -> Settings:
    """Options that name a target stand alone. Others are laid over what the workspace remembers."""
    if remembered is None or "target" in given or "formula" in given:
        return make_settings(given)
    return make_settings(remembered.settings.options() | given)


@contextlib.contextmanager
def open_session(
    location: str,
    data: Sequence[str] | None,
    options: Mapping[str, Any],
    accept: str | None = None,
    forget: str | None = None,
) -> Iterator[Session]:
    """`data` is None for a retrain. If the input turns out to be bad, the workspace is left as it was."""
    workspace = Workspace(location)
    entries = None if data is None else [storage.absolute(entry) for entry in data]
    given = given_options(options)
    if "scratch" in given:  # from a config file that `fit` shares
        progress.note(f"Only `lrpipe fit` uses --scratch. Temporary files go in {workspace.shown}.")
    if data is not None and not workspace.exists():
        make_settings(given)  # so that a slip makes no folder
    with workspace.writing(create=data is not None):
        found = workspace.read() if workspace.exists() else None
        request = Request(_settings(found, given), entries, accept, forget)
        before = found or Manifest(data=entries or [], options=request.settings.options())
        with start_engine(request.settings.resources, under_prefect=True) as engine:
            if found is None:  # so that `retrain` can finish a first run that is killed
                workspace.commit(before)
            workspace.sweep(before, keep_finished=True)
            try:
                engine.check_visible([workspace.url], "--workspace")
                live = workspace.published(before.version(before.live))
                yield Session(workspace, engine, request, before, live, dict.fromkeys(STAGES, 0.0))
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
