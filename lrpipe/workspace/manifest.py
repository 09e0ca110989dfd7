"""The manifest: the one file whose replacement commits a change to a workspace."""

from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from lrpipe.data.drop import Contents
from lrpipe.data.profile import Period
from lrpipe.design.design import Design
from lrpipe.options.groups import Settings
from lrpipe.readers.files import File

WORKSPACE_FORMAT = "lrpipe-workspace"
WORKSPACE_VERSION = 2


State = Literal[
    "accepted",
    "pruned",  # accepted, but its stored rows were deleted
    "quarantined",
    "set aside",  # by a rollback
    "replaced",  # by later drops
    "repeated",  # never learned, since other drops have all its rows
    "forgotten",
]
LEARNED = ("accepted", "pruned")
WAITING = ("quarantined", "set aside")
SUPERSEDED = ("replaced", "repeated")
Cause = Literal[
    "",
    "broken",  # only a person can let it in
    "short",  # likewise, but its rows are sound: only too many are missing
    "unlike",  # likewise, unless the drops that it differs from are taken out
    "change",  # it is let in if later drops show the same
    "overlap",  # it is let in once it completes, or no longer meets, the drops that it shares rows with
]


class Drop(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    content: str  # a hash of the file's bytes and Hive keys
    state: State
    reason: str = ""
    stored: Contents | None = None  # None if it could not be read, or its rows were deleted
    arrival_score: float | None = msgspec.field(
        default=None, name="arrival_rmse"
    )  # of the model that was live when it came
    implausible: bool = False  # whether it failed the check on arrival, even if a user then accepted it
    first_row: str = ""  # a hash of what its file starts with; unknown for a drop of format version 1
    side_key: str = ""  # with the numbers in that row, it seeds the rows' sides and folds
    since: int = 0  # the number of the next version when it was accepted; 0 in format version 1
    period: Period | None = None
    cause: Cause = ""  # of a quarantine
    witnesses: tuple[str, ...] = ()  # of a change: the deliveries that have shown it
    successors: tuple[str, ...] = ()  # by content, of a drop that is superseded or was before a rollback
    kept: bool = False  # whether it was replaced on evidence that may mislead, so that only `prune` deletes its rows

    @property
    def rows(self) -> int:
        return self.stored.rows if self.stored else 0


class Seen(msgspec.Struct, frozen=True, array_like=True):
    """A file as it was last read. While size and stamp stay the same, it is not opened."""

    size: int
    stamp: str
    content: str


class Version(msgspec.Struct, frozen=True):
    number: int
    folder: str
    created: str
    rows: int
    test_score: float | None = msgspec.field(name="test_rmse")
    held: bool
    inputs: str  # a hash of the drops and settings that it was made from
    checksums: dict[str, str]  # of the files in its folder
    score_name: str = "RMSE"


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: str = WORKSPACE_FORMAT
    format_version: int = WORKSPACE_VERSION
    data: list[str]
    options: dict[str, Any] = msgspec.field(name="settings")
    design: Design | None = None
    encoding: str = ""  # a hash of the design and of the settings that shape stored rows; "" until they are read
    drops: tuple[Drop, ...] = ()  # in order of arrival
    files: dict[str, Seen] = {}
    versions: tuple[Version, ...] = ()
    live: int | None = None
    settled: str = ""  # the inputs at the last new version or rollback. While they hold, there is nothing to do
    baselines: dict[str, str] = {}  # by category

    @property
    def settings(self) -> Settings:
        return Settings.of(self.options)

    def version(self, number: int | None) -> Version | None:
        return next((version for version in self.versions if version.number == number), None)

    @property
    def next_version(self) -> int:
        return self.versions[-1].number + 1 if self.versions else 1

    @property
    def held(self) -> Version | None:
        """The newest version, if the gate has held it and nobody has settled that since."""
        newest = self.versions[-1] if self.versions else None
        is_open = newest and newest.held and newest.number != self.live and self.settled in ("", newest.inputs)
        return newest if is_open else None

    def with_drops(self, drops: Iterable[Drop], last: bool = False) -> "Manifest":
        """With these in place of the ones that have their contents. Others go to the end, or if `last`, all do."""
        new = {drop.content: drop for drop in drops}
        old = {drop.content: drop for drop in self.drops if not (last and drop.content in new)}
        return msgspec.structs.replace(self, drops=tuple((old | new).values()))

    def without(self, drops: Iterable[Drop]) -> "Manifest":
        contents = {drop.content for drop in drops}
        return msgspec.structs.replace(self, drops=tuple(drop for drop in self.drops if drop.content not in contents))

    def sketch_of(self, drop: Drop) -> str:
        """It depends on the design, but not on how rows are split."""
        return f"sketches/{drop.content}-{self.design.digest if self.design else ''}"

    def folder_of(self, drop: Drop) -> str:
        return f"drops/{drop.content}-{self.encoding}"

    def unseen(self, files: list[File]) -> list[File]:
        """Those that are new, or whose size or stamp has changed."""
        seen = {name: (file.size, file.stamp) for name, file in self.files.items()}
        return [file for file in files if seen.get(file.name) != (file.size, file.stamp)]

    @property
    def accepted(self) -> list[Drop]:
        return [drop for drop in self.drops if drop.state == "accepted"]

    @property
    def learned(self) -> list[Drop]:
        return [drop for drop in self.drops if drop.state in LEARNED]

    @property
    def waiting(self) -> list[Drop]:
        return [drop for drop in self.drops if drop.state in WAITING]

    @property
    def forgotten(self) -> set[str]:
        """The contents that stay out."""
        return {drop.content for drop in self.drops if drop.state == "forgotten"}
