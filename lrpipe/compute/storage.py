"""Files on local disk or at fsspec URLs. Local paths never import fsspec."""

import contextlib
import mmap
import os
import re
import secrets
import shutil
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, Any, cast

from lrpipe.errors import InputError, require

Bytes = bytes | memoryview

FLUSH_SECONDS = 0.1


@dataclass(frozen=True)
class Local:
    """A file or folder on this machine."""

    path: str

    def open(self, mode: str) -> IO[bytes]:
        return open(self.path, mode)

    def read(self, start: int, stop: int | None) -> bytes:
        with self.open("rb") as file:
            file.seek(start)
            return file.read(-1 if stop is None else stop - start)

    def write(self, parts: Sequence[Bytes], to_keep: bool) -> None:
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        with self.open("wb") as file:
            file.writelines(parts)
            if to_keep and hasattr(os, "posix_fadvise"):  # starts the write-back, so that `flush` has less to wait for
                file.flush()
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    @contextlib.contextmanager
    def replacing(self, large: bool) -> Iterator[IO[bytes]]:
        if os.path.isdir(self.path):
            raise InputError(f"{shown(self.path)} is a folder. Name a file to write.")
        if self.exists() and not os.path.isfile(self.path):  # a device or a pipe must stay what it is
            with self.open("wb") as stream:
                yield stream
            return
        draft = sibling(self.path, "tmp")
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        try:
            with open(draft, "wb") as file, flushing(draft) if large else contextlib.nullcontext():
                yield file
            _sync(draft)
            os.replace(draft, self.path)
            _sync(os.path.dirname(self.path))
        finally:
            remove(draft)

    def make_private(self) -> None:
        os.makedirs(self.path, mode=0o700)

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def children(self) -> list[str]:
        return os.listdir(self.path)

    def remove(self) -> None:
        (shutil.rmtree if os.path.isdir(self.path) else os.unlink)(self.path)


@dataclass(frozen=True)
class Remote:
    """An object or a prefix in an fsspec file system. What is written there is durable at once."""

    fs: Any
    path: str

    def open(self, mode: str) -> IO[bytes]:
        return cast(IO[bytes], self.fs.open(self.path, mode, cache_type="none"))

    def read(self, start: int, stop: int | None) -> bytes:
        return bytes(self.fs.cat_file(self.path, start=start or None, end=stop))

    def write(self, parts: Sequence[Bytes], to_keep: bool) -> None:
        self.fs.pipe_file(self.path, b"".join(parts))

    @contextlib.contextmanager
    def replacing(self, large: bool) -> Iterator[IO[bytes]]:
        upload = self.fs.open(self.path, "wb", autocommit=False)
        try:
            with upload:
                yield upload
            upload.commit()
        except BaseException:
            with contextlib.suppress(Exception):  # the store may be what failed
                upload.discard()
            raise

    def make_private(self) -> None:
        self.fs.pipe_file(f"{self.path}/.folder", b"")

    def exists(self) -> bool:
        return bool(self.fs.exists(self.path))

    def children(self) -> list[str]:
        return [entry.rstrip("/").rsplit("/", 1)[-1] for entry in self.fs.ls(self.path, detail=False)]

    def remove(self) -> None:
        self.fs.rm(self.path, recursive=True)


def _at(url: str) -> Local | Remote:
    return Remote(*filesystem(url)) if is_remote(url) else Local(url)


def is_remote(url: str) -> bool:
    """Whether it is beyond the operating system, which cannot then map, lock, flush or `stat` it."""
    return "://" in url


def absolute(path: str | os.PathLike[str]) -> str:
    """A path that means the same from any folder. A URL that holds a secret is refused."""
    url = os.fspath(path).removeprefix("file://")
    if not is_remote(url):
        return os.path.abspath(os.path.expanduser(url))
    if re.search(r"://[^/]*:.*@|\?.*=", url):
        raise InputError(
            "A URL holds a password or a token, which would be stored and logged with it. "
            "Give credentials through the environment."
        )
    return url.rstrip("/")


def shown(url: str) -> str:
    """The short form for messages: relative, if it lies under the current folder."""
    return url.removeprefix(os.getcwd() + os.sep)


def filesystem(url: str) -> tuple[Any, str]:
    import fsspec

    options: dict[str, Any] = {}
    if url.startswith("s3://"):
        require("s3fs", "s3", "An s3:// URL")
        retries = {"max_attempts": 4, "mode": "standard"}
        options = {"use_listings_cache": False, "config_kwargs": {"retries": retries}}
    try:
        return cast(tuple[Any, str], fsspec.url_to_fs(url, **options))
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot open {url}: {error}.") from None


def open_reader(url: str) -> IO[bytes]:
    return _at(url).open("rb")


def open_writer(url: str) -> IO[bytes]:
    return _at(url).open("wb")


def read(url: str, start: int = 0, stop: int | None = None) -> bytes:
    return _at(url).read(start, stop)


def view(url: str) -> Bytes:
    """The content of one of our own immutable files, mapped where possible."""
    if is_remote(url) or not os.path.getsize(url):
        return read(url)
    with open(url, "rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def write(url: str, parts: Sequence[Bytes], to_keep: bool = False) -> None:
    """Write a file that nothing refers to yet. `flush` makes it durable."""
    _at(url).write(parts, to_keep)


def make_private(url: str) -> None:
    """Make a folder that only this user can read."""
    _at(url).make_private()


def flush(path: str, deep: bool = True) -> None:
    """Bring a local file or folder to disk, and if `deep` all that is in it."""
    if not is_remote(path) and os.path.exists(path):
        for name in os.listdir(path) if deep and os.path.isdir(path) else ():
            flush(f"{path}/{name}")
        _sync(path)


@contextlib.contextmanager
def flushing(path: str) -> Iterator[None]:
    """While a local file or folder is being written, another thread waits for the disk. `flush` is then quick."""
    done = threading.Event()

    def keep_up() -> None:
        seen: set[str] = set()
        while not is_remote(path) and not done.wait(FLUSH_SECONDS):
            new = {f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names} - seen
            for file in [path] if os.path.isfile(path) else new:
                _sync(file)
            seen |= new

    with ThreadPoolExecutor(1) as pool:
        flusher = pool.submit(keep_up)
        try:
            yield
        finally:
            done.set()
        flusher.result()  # a failed write is reported only once, and perhaps to that thread


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sibling(url: str, suffix: str) -> str:
    """An unused hidden name next to `url`."""
    folder, name = url.rsplit("/", 1)
    return f"{folder}/.{name}.{secrets.token_hex(4)}.{suffix}"


def replacing(url: str, large: bool = False) -> contextlib.AbstractContextManager[IO[bytes]]:
    """A file that takes the place of `url` whole and durably, or not at all."""
    return _at(url).replacing(large)


def replace(url: str, content: Bytes) -> None:
    with replacing(url) as file:
        file.write(content)


def exists(url: str) -> bool:
    return _at(url).exists()


def same(a: str, b: str) -> bool:
    return a == b or (os.path.exists(a) and os.path.exists(b) and os.path.samefile(a, b))


def children(url: str) -> list[str]:
    try:
        return sorted(_at(url).children())
    except FileNotFoundError:
        return []


def remove(url: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        _at(url).remove()
