"""The manifest: the one file whose replacement commits a change to a workspace."""

from typing import Any, Literal

import msgspec

from lrpipe.data.drop import Contents
from lrpipe.design.design import Design
from lrpipe.options.groups import Settings
from lrpipe.readers.files import File

WORKSPACE_FORMAT = "lrpipe-workspace"
WORKSPACE_VERSION = 2


class Drop(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    content: str  # a hash of the file's bytes and Hive keys
    state: Literal["accepted", "quarantined", "forgotten"]
    reason: str = ""
    stored: Contents | None = None  # None if it could not be read, or was forgotten
    arrival_rmse: float | None = None  # of the model that was live when it came
    implausible: bool = False  # whether it failed the check on arrival, even if a user then accepted it
    first_row: str = ""  # a hash of what its file starts with; unknown for a drop of format version 1
    side_key: str = ""  # with the numbers in that row, it seeds the rows' sides and folds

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
    test_rmse: float | None
    held: bool
    inputs: str  # a hash of the drops and settings that it was made from
    checksums: dict[str, str]  # of the files in its folder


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

    @property
    def settings(self) -> Settings:
        return Settings.of(self.options)

    def version(self, number: int | None) -> Version | None:
        return next((version for version in self.versions if version.number == number), None)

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
    def forgotten(self) -> set[str]:
        """The contents that stay out."""
        return {drop.content for drop in self.drops if drop.state == "forgotten"}
