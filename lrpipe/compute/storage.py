"""Files on local disk or at fsspec URLs. Local paths never import fsspec."""

import contextlib
import functools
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
        return _created(self.path, _folder_mode(os.path.dirname(self.path))) if mode == "wb" else open(self.path, mode)

    def read(self, start: int, stop: int | None) -> bytes:
        with self.open("rb") as file:
            file.seek(start)
            return file.read(-1 if stop is None else stop - start)

    def write(self, parts: Sequence[Bytes], to_keep: bool) -> None:
        with self.open("wb") as file:
            file.writelines(parts)
            if to_keep and hasattr(os, "posix_fadvise"):  # starts the write-back, so that `flush` has less to wait for
                file.flush()
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    @contextlib.contextmanager
    def replacing(self, mode: int | None, drafts: str | None) -> Iterator[IO[bytes]]:
        if os.path.isdir(self.path):
            raise InputError(f"{shown(self.path)} is a folder. Name a file to write.")
        if self.exists() and not os.path.isfile(self.path):  # a device or a pipe must stay what it is
            with self.open("wb") as stream:
                yield stream
            return
        folder, name = os.path.split(self.path)
        mode = mode or _folder_mode(folder)
        os.makedirs(folder, exist_ok=True)
        if self.exists():
            mode &= os.stat(self.path).st_mode
        draft = f"{drafts or folder}/.{name}.{secrets.token_hex(4)}.tmp"
        try:
            with _created(draft, mode) as file, flushing(draft) if drafts else contextlib.nullcontext():
                yield file
            _sync(draft)
            os.replace(draft, self.path)
            _sync(folder)
        finally:
            remove(draft)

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
    def replacing(self, mode: int | None, drafts: str | None) -> Iterator[IO[bytes]]:
        upload = self.fs.open(self.path, "wb", autocommit=False)
        try:
            with upload:
                yield upload
            upload.commit()
        except BaseException:
            with contextlib.suppress(Exception):  # the store may be what failed
                upload.discard()
            raise

    def exists(self) -> bool:
        return bool(self.fs.exists(self.path))

    def children(self) -> list[str]:
        return [entry.rstrip("/").rsplit("/", 1)[-1] for entry in self.fs.ls(self.path, detail=False)]

    def remove(self) -> None:
        self.fs.rm(self.path, recursive=True)


def _created(path: str, mode: int) -> IO[bytes]:
    return open(path, "wb", opener=functools.partial(os.open, mode=mode & 0o666))


def _folder_mode(folder: str) -> int:
    """If the folder is not there, it is made, with no more permissions than its parent has."""
    if not os.path.isdir(folder):
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, _folder_mode(os.path.dirname(folder)))
    return os.stat(folder).st_mode & 0o777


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
    """Write a file that nothing refers to yet. It is no more readable than its folder. `flush` makes it durable."""
    _at(url).write(parts, to_keep)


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


def replacing(
    url: str, mode: int | None = None, drafts: str | None = None
) -> contextlib.AbstractContextManager[IO[bytes]]:
    """A file that takes the place of `url` whole and durably, or not at all.

    It allows no more than the old file did, nor than `mode`, which is by default its folder's.
    A large one is written in a temporary folder for `drafts`, on the same disk.
    """
    return _at(url).replacing(mode, drafts)


def replace(url: str, content: Bytes, mode: int | None = None) -> None:
    with replacing(url, mode) as file:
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
