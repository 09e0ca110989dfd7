"""One change to a workspace. The stages work on its copy of the manifest, and one commit makes it real."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from lrpipe.compute import progress, storage
from lrpipe.compute.engine import Engine, start_engine
from lrpipe.compute.memory import column_limit
from lrpipe.data.pool import Pool, Totals
from lrpipe.design.design import Design
from lrpipe.errors import InputError, LrpipeError
from lrpipe.model.fitted import Fitted
from lrpipe.model.record import Record
from lrpipe.options.groups import RESOURCES, SHAPES_MODEL, SHAPES_ROWS, Settings
from lrpipe.options.parsing import given_options, make_settings
from lrpipe.readers.files import name_order
from lrpipe.workspace.cache import Cached
from lrpipe.workspace.folder import Workspace, checksum
from lrpipe.workspace.manifest import Drop, Manifest, Version
from lrpipe.workspace.migration import hashed_options

STAGES = ("ingest", "shuffle", "curves", "train", "evaluate", "report")


def digest(*values: object) -> str:
    return checksum(msgspec.json.encode(values))


def _changed(now: Settings, before: Settings, names: Sequence[str]) -> list[str]:
    return [name for name in names if now[name] != before[name]]


class Update:
    def __init__(
        self, workspace: Workspace, before: Manifest, manifest: Manifest, settings: Settings, engine: Engine
    ) -> None:
        self.workspace, self.before, self.manifest, self.engine = workspace, before, manifest, engine
        self.settings = settings
        self.limit = column_limit(self.settings, folded=True)
        self.seconds = dict.fromkeys(STAGES, 0.0)
        self.added: list[str] = []
        self.skipped: dict[str, str] = {}  # copies, and the drop that each repeats
        self.quarantined: dict[str, str] = {}  # new ones, and why
        self.trusted: dict[str, Drop] = {}  # accepted drops that must be read again, by content
        self.resettled = _changed(settings, before.settings, SHAPES_MODEL)
        self.ungated = bool(self.resettled)  # whether the user asked for this change, so that it skips the gate

    @property
    def design(self) -> Design:
        assert self.manifest.design is not None
        return self.manifest.design

    def _load(self, version: Version | None) -> tuple[Fitted, Record] | None:
        try:
            return (self.workspace.model(version), self.workspace.record(version)) if version else None
        except InputError as error:  # a new version can be made without it
            progress.note(str(error))
            return None

    @functools.cached_property
    def live(self) -> tuple[Fitted, Record] | None:
        return self._load(self.before.version(self.before.live))

    @functools.cached_property
    def reference(self) -> tuple[Fitted, Record] | None:
        """The version to compare with: the live one, unless a rollback has crossed a change of design."""
        newest = next((version for version in reversed(self.before.versions) if not version.held), None)
        if self.live and self.live[0].design == self.design:
            return self.live
        found = self._load(newest)
        return found if found and found[0].design == self.design else None

    @functools.cached_property
    def learned(self) -> dict[str, tuple[Drop, float]]:
        """The drops in the window, by content and in order of arrival, with their weights."""
        filled = [drop for drop in self.manifest.accepted if drop.stored and drop.stored.rows]
        newest = sorted(filled, key=lambda drop: name_order(drop.name), reverse=True)[: self.settings.retraining.window]
        ages = {drop.content: age for age, drop in enumerate(newest)}
        half_life = self.settings.retraining.half_life or np.inf
        return {d.content: (d, max(0.5 ** (ages[d.content] / half_life), 1e-200)) for d in filled if d.content in ages}

    @functools.cached_property
    def inputs(self) -> str:
        """A hash of all that the model depends on."""
        weights = sorted((content, weight) for content, (_, weight) in self.learned.items())
        return digest(self.manifest.encoding, hashed_options(self.settings, (*RESOURCES, "gate")), weights)

    @property
    def is_current(self) -> bool:
        """Whether the newest version already has these inputs. A rollback holds as long as it does."""
        if self.live is None or self.manifest.versions[-1].inputs != self.inputs:
            return False
        forgotten = {drop.content for drop in self.manifest.drops if drop.state == "forgotten"}
        return not (self.ungated and any(drop.content in forgotten for drop in self.live[1].drops))

    def pool_of(self, drops: Sequence[Drop], discounts: Sequence[float], earlier: Totals | None = None) -> Pool:
        stored = [self.workspace.stored(self.manifest, drop) for drop in drops]
        return Pool(self.design, self.engine, stored, self.limit, discounts, earlier)

    @functools.cached_property
    def pool(self) -> Pool:
        drops = self.learned or {d.content: (d, 1.0) for d in self.manifest.accepted}
        if not drops:
            raise InputError(f"That would leave {self.workspace.shown} no drop to learn from. Add a file first.")
        return self.pool_of(
            [drop for drop, _ in drops.values()], [each for _, each in drops.values()], self.earlier_totals
        )

    def cached(self, name: str, key: str = "") -> tuple[str, str]:
        return f"{self.workspace.url}/cache/{name}.msgpack", self.manifest.encoding + key

    @functools.cached_property
    def earlier_totals(self) -> Totals | None:
        arrays = Cached(*self.cached("totals")).load()
        return Totals.from_arrays(self.design.layout, arrays) if arrays else None

    @functools.cached_property
    def totals(self) -> Totals:
        return self.pool.totals()

    def commit(self) -> None:
        cache = Cached(*self.cached("totals"))
        released = frozenset(f"drops/{self.before.folder_of(drop)}" for drop in self.before.drops)
        if self.manifest != self.before:
            if any(drop.state == "forgotten" and drop not in self.before.drops for drop in self.manifest.drops):
                cache.remove()  # its samples hold rows of the forgotten drop
            self.workspace.commit(self.manifest)
            self.before = copy.deepcopy(self.manifest)
        if "totals" in vars(self):  # after the commit, so that an interrupted run starts from the same cache
            with contextlib.suppress(OSError):
                cache.save(self.totals.to_arrays())
        Cached(*self.cached("checkpoint")).remove()
        self.workspace.sweep(self.manifest, released=released)


def settings_for(remembered: Settings | None, options: Mapping[str, Any]) -> Settings:
    """Options that name a target stand alone. Others are laid over what the workspace remembers."""
    given = given_options(options)
    if remembered is None or "target" in given or "formula" in given:
        return make_settings(given)
    return make_settings(remembered.options() | given)


@contextlib.contextmanager
def updating(location: str, data: Sequence[str] | None, options: Mapping[str, Any]) -> Iterator[Update]:
    """Lock the workspace for an update. `data` is None for a retrain, which remembers no new option.

    If the input turns out to be bad, the workspace is left as it was.
    """
    workspace = Workspace(location)
    if "scratch" in given_options(options):  # from a config file that `fit` shares
        progress.note(f"Only `lrpipe fit` uses --scratch. Temporary files go in {workspace.shown}.")
    if data is not None and not workspace.exists():
        settings_for(None, options)
    with workspace.writing(create=data is not None):
        found = workspace.read() if workspace.exists() else None
        settings = settings_for(found.settings if found else None, options)
        before = found or Manifest(data=[storage.absolute(entry) for entry in data or ()], options=settings.options())
        manifest = copy.deepcopy(before)
        if data is not None:
            manifest.data = [storage.absolute(entry) for entry in data]
            manifest.options = settings.options()
        if changed := _changed(settings, before.settings, SHAPES_ROWS):
            manifest.encoding = ""
            manifest.design = manifest.design if set(changed) <= {"seed", "test_size", "bad_rows"} else None
        with start_engine(settings.resources, under_prefect=True) as engine:
            if found is None:  # so that `retrain` can finish a first run that is killed
                workspace.commit(before)
            workspace.sweep(before, keep_finished=True)
            update = Update(workspace, before, manifest, settings, engine)
            try:
                engine.check_visible([workspace.url], "--workspace")
                yield update
            except InputError:
                if found:
                    workspace.sweep(update.before, keep_finished=not before.versions)
                else:
                    workspace.delete()
                raise
            except (OSError, LrpipeError):
                with contextlib.suppress(Exception):  # the storage may still be away
                    workspace.sweep(workspace.read(), keep_finished=True)
                raise
