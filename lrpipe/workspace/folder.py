"""A workspace folder: reading its manifest and versions, and changing it one writer at a time."""

import contextlib
import os
import re
import secrets
import time
from collections.abc import Iterator, Mapping

import msgspec
import xxhash

from lrpipe.arrays import pack, unpack
from lrpipe.compute import progress, storage
from lrpipe.data.drop import COMPLETE, Contents, DamagedDrop, StoredDrop
from lrpipe.data.sketch import Sketch, SketchOf
from lrpipe.errors import InputError, StorageError
from lrpipe.model.fitted import MODEL_FORMAT, MODEL_VERSION, Fitted, decode_stored
from lrpipe.model.record import Record
from lrpipe.readers.files import WORKSPACE_MARK
from lrpipe.workspace.manifest import WORKSPACE_FORMAT, WORKSPACE_VERSION, Drop, Manifest, Version

MODEL = "model.json"
RECORD = "record.json"
REPORT = "report.html"
_SWEPT = ("drops", "sketches", "versions", "scratch")
_ABANDONED_SECONDS = 24 * 3600


def checksum(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)


def digest(*values: object) -> str:
    return checksum(msgspec.json.encode(values))


class Published(msgspec.Struct, frozen=True):
    model: Fitted
    record: Record


class Workspace:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.url = storage.absolute(location)
        self.shown = storage.shown(self.url)
        self._manifest_url = f"{self.url}/{WORKSPACE_MARK}"
        self._etag: str | None = None
        self._token = secrets.token_hex(3)
        self.scratch = f"{self.url}/scratch/{self._token}"

    def exists(self) -> bool:
        return storage.exists(self._manifest_url)

    def read(self) -> Manifest:
        try:
            if self.url.startswith("s3://"):  # before the content, so that a newer one can only fail the commit
                fs, path = storage.filesystem(self._manifest_url)
                self._etag = fs.info(path)["ETag"]
            content = storage.read(self._manifest_url)
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(
                f"{self.shown} is not a workspace. Make one with: lrpipe run DATA --workspace {self.shown}"
            ) from None
        return decode_stored(content, Manifest, WORKSPACE_FORMAT, WORKSPACE_VERSION, storage.shown(self._manifest_url))

    def commit(self, manifest: Manifest) -> None:
        """Replace the manifest. On S3 that succeeds only if it is still the one that was read."""
        content = msgspec.json.encode(manifest)
        if not self.url.startswith("s3://"):
            for folder in ("drops", "versions"):
                storage.flush(f"{self.url}/{folder}", deep=False)
            storage.replace(self._manifest_url, content)
            return
        fs, path = storage.filesystem(self._manifest_url)
        bucket, key, _ = fs.split_path(path)
        condition = {"IfMatch": self._etag} if self._etag else {"IfNoneMatch": "*"}
        try:
            self._etag = fs.call_s3("put_object", Bucket=bucket, Key=key, Body=content, **condition)["ETag"]
        except OSError as error:
            if not re.search("Precondition|ConditionalRequest", f"{error.__cause__} {error}"):
                raise
            if storage.read(self._manifest_url) != content:  # else a retry has met its own first attempt
                raise StorageError(f"Another writer changed {self.shown} first. Run the command again.") from None
            self.read()

    @contextlib.contextmanager
    def writing(self, create: bool = False) -> Iterator[None]:
        """Be the one writer. On local disk others wait; on S3 they work too, and all but one fail to commit."""
        if create and not self.exists():
            self._check_vacant()
        elif not self.exists():
            self.read()  # which says what to do
        if storage.is_remote(self.url):
            yield
            return
        from filelock import FileLock, Timeout

        lock = FileLock(f"{self.url}/.lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            progress.note(f"Another run is changing {self.shown}. Waiting for it to end.")
            lock.acquire()
        try:
            yield
        finally:
            if not self.exists():  # a first run that failed leaves nothing
                self.delete()
            lock.release()

    def _check_vacant(self) -> None:
        if storage.is_remote(self.url) and not self.url.startswith("s3://"):
            raise InputError(f"{self.url}: a workspace must be a folder or an s3:// URL, which can commit safely.")
        if os.path.isfile(self.url):
            raise InputError(f"{self.shown} is a file. Choose a new folder for the workspace.")
        if any(not name.startswith(".") for name in storage.children(self.url)) and not self.exists():
            raise InputError(f"{self.shown} holds other files. Choose a new or empty folder for the workspace.")

    def delete(self) -> None:
        """Take back a first run that has published nothing. On S3 the manifest stays: another run may build on it."""
        if storage.is_remote(self.url):
            self.sweep(self.read())
            return
        for name in (*_SWEPT, "cache", WORKSPACE_MARK, ".lock"):
            storage.remove(f"{self.url}/{name}")
        with contextlib.suppress(OSError):
            os.rmdir(self.url)

    def cache_url(self, name: str) -> str:
        return f"{self.url}/cache/{name}.msgpack"

    def drop_url(self, manifest: Manifest, drop: Drop) -> str:
        return f"{self.url}/{manifest.folder_of(drop)}"

    def stored(self, manifest: Manifest, drop: Drop) -> StoredDrop:
        assert manifest.design is not None and drop.stored is not None
        return StoredDrop(self.drop_url(manifest, drop), drop.name, manifest.design.layout, drop.stored)

    def sketch_url(self, manifest: Manifest, drop: Drop) -> str:
        return f"{self.url}/{manifest.sketch_of(drop)}"

    def sketch(self, manifest: Manifest, drop: Drop) -> Sketch | None:
        """It outlasts the drop's stored rows. While those are there, one that is missing is made from them."""
        url = self.sketch_url(manifest, drop)
        with contextlib.suppress(FileNotFoundError, ValueError):
            return Sketch.from_arrays(unpack(storage.read(url)))
        if drop.rows:
            with contextlib.suppress(DamagedDrop):  # that is reported where the rows are needed
                sketch = self.stored(manifest, drop).reduce(SketchOf(drop.rows))
                storage.write(url, [pack(sketch.to_arrays())])
                return sketch
        return None

    def finished(self, manifest: Manifest, drop: Drop) -> Contents | None:
        """The contents of a drop that an interrupted run has already stored."""
        try:
            return msgspec.json.decode(storage.read(f"{self.drop_url(manifest, drop)}/{COMPLETE}"), type=Contents)
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def unfinish(self, manifest: Manifest, drop: Drop) -> None:
        storage.remove(f"{self.drop_url(manifest, drop)}/{COMPLETE}")

    def write_version(self, number: int, files: Mapping[str, bytes]) -> tuple[str, dict[str, str]]:
        """Store a version's files under a name that no other writer uses. Returns it, and their checksums."""
        folder = f"{number}-{self._token}" if storage.is_remote(self.url) else str(number)
        for name, content in files.items():
            storage.write(f"{self.url}/versions/{folder}/{name}", [content])
        storage.flush(f"{self.url}/versions/{folder}")
        return folder, {name: checksum(content) for name, content in files.items()}

    def version_url(self, version: Version, name: str) -> str:
        return f"{self.url}/versions/{version.folder}/{name}"

    def version_file(self, version: Version, name: str) -> bytes:
        url = self.version_url(version, name)
        with contextlib.suppress(FileNotFoundError):
            content = storage.read(url)
            if checksum(content) == version.checksums[name]:
                return content
        raise InputError(
            f"{storage.shown(url)} is missing or has changed. Restore it, roll back to another version, "
            f"or make a new one with: lrpipe retrain {self.shown}"
        )

    def model(self, version: Version) -> Fitted:
        place = storage.shown(self.version_url(version, MODEL))
        return decode_stored(self.version_file(version, MODEL), Fitted, MODEL_FORMAT, MODEL_VERSION, place)

    def published(self, version: Version) -> Published:
        return Published(self.model(version), self.record(version))

    def record(self, version: Version) -> Record:
        return msgspec.json.decode(self.version_file(version, RECORD), type=Record)

    def live(self, manifest: Manifest) -> Version:
        if (version := manifest.version(manifest.live)) is None:
            raise InputError(f"{self.shown} has no model yet. Finish its first run: lrpipe retrain {self.shown}")
        return version

    def sweep(self, manifest: Manifest, keep_finished: bool = False, before: Manifest | None = None) -> None:
        """Remove what the manifest does not refer to, except finished drops that a resumed run may want.

        On S3 another writer may be at work, so only abandoned folders go,
        and after a commit those of its drops and of the manifest `before`.
        """
        released = _in_use(before) | set(map(manifest.folder_of, manifest.drops)) if before else set()
        found = [f"{kind}/{name}" for kind in _SWEPT for name in storage.children(f"{self.url}/{kind}")]
        for name in set(found) - _in_use(manifest):
            url = f"{self.url}/{name}"
            ours = name in released or name.endswith(self._token)
            if keep_finished and storage.exists(f"{url}/{COMPLETE}"):
                continue
            if ours or not storage.is_remote(url) or _is_abandoned(url):
                storage.remove(url)
        for folder in (self.url, f"{self.url}/cache"):
            for name in storage.children(folder):
                if re.fullmatch(r"\..+\.[0-9a-f]{8}\.tmp", name):
                    storage.remove(f"{folder}/{name}")


def _in_use(manifest: Manifest) -> set[str]:
    drops = {manifest.folder_of(drop) for drop in manifest.drops if drop.stored}
    sketches = {manifest.sketch_of(drop) for drop in manifest.drops}
    return drops | sketches | {f"versions/{version.folder}" for version in manifest.versions}


def _is_abandoned(url: str) -> bool:
    fs, path = storage.filesystem(url)
    written = (info["LastModified"].timestamp() for info in fs.find(path, detail=True).values())
    return bool(time.time() - max(written, default=0) > _ABANDONED_SECONDS)
