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
from typing import IO, Any

from lrpipe.errors import InputError, require

Bytes = bytes | memoryview

FLUSH_SECONDS = 0.1


def is_remote(url: str) -> bool:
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
        fs, path = fsspec.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot open {url}: {error}.") from None
    return fs, path


def open_reader(url: str) -> IO[bytes]:
    if not is_remote(url):
        return open(url, "rb")
    fs, path = filesystem(url)
    reader: IO[bytes] = fs.open(path, "rb", cache_type="none")
    return reader


def open_writer(url: str) -> IO[bytes]:
    if not is_remote(url):
        return open(url, "wb")
    fs, path = filesystem(url)
    writer: IO[bytes] = fs.open(path, "wb")
    return writer


def read(url: str, start: int = 0, stop: int | None = None) -> bytes:
    if is_remote(url):
        fs, path = filesystem(url)
        return bytes(fs.cat_file(path, start=start or None, end=stop))
    with open(url, "rb") as file:
        file.seek(start)
        return file.read(-1 if stop is None else stop - start)


def view(url: str) -> Bytes:
    """The content of one of our own immutable files, mapped where possible."""
    if is_remote(url) or not os.path.getsize(url):
        return read(url)
    with open(url, "rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def write(url: str, parts: Sequence[Bytes], to_keep: bool = False) -> None:
    """Write a file that nothing refers to yet. `flush` makes it durable."""
    if is_remote(url):
        fs, path = filesystem(url)
        fs.pipe_file(path, b"".join(parts))
        return
    os.makedirs(os.path.dirname(url), exist_ok=True)
    with open(url, "wb") as file:
        file.writelines(parts)
        if to_keep and hasattr(os, "posix_fadvise"):  # starts the write-back now, so that `flush` has less to wait for
            file.flush()
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def make_private(url: str) -> None:
    """Make a folder that only this user can read."""
    if is_remote(url):
        write(f"{url}/.folder", [b""])
    else:
        os.makedirs(url, mode=0o700)


def flush(path: str, deep: bool = True) -> None:
    """Bring a local file or folder to disk, and if `deep` all that is in it."""
    if is_remote(path) or not os.path.exists(path):
        return
    if deep and os.path.isdir(path):
        for name in os.listdir(path):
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


@contextlib.contextmanager
def replacing(url: str, large: bool = False) -> Iterator[IO[bytes]]:
    """A file that takes the place of `url` whole and durably, or not at all."""
    if is_remote(url):
        fs, path = filesystem(url)
        upload = fs.open(path, "wb", autocommit=False)
        try:
            with upload:
                yield upload
            upload.commit()
        except BaseException:
            with contextlib.suppress(Exception):  # the store may be what failed
                upload.discard()
            raise
        return
    if os.path.isdir(url):
        raise InputError(f"{shown(url)} is a folder. Name a file to write.")
    if os.path.exists(url) and not os.path.isfile(url):  # a device or a pipe must stay what it is
        with open(url, "wb") as stream:
            yield stream
        return
    draft = sibling(url, "tmp")
    os.makedirs(os.path.dirname(url), exist_ok=True)
    try:
        with open(draft, "wb") as file, flushing(draft) if large else contextlib.nullcontext():
            yield file
        _sync(draft)
        os.replace(draft, url)
        _sync(os.path.dirname(url))
    finally:
        remove(draft)


def replace(url: str, content: Bytes) -> None:
    with replacing(url) as file:
        file.write(content)


def exists(url: str) -> bool:
    if not is_remote(url):
        return os.path.exists(url)
    fs, path = filesystem(url)
    return bool(fs.exists(path))


def same(a: str, b: str) -> bool:
    return a == b or (os.path.exists(a) and os.path.exists(b) and os.path.samefile(a, b))


def children(url: str) -> list[str]:
    try:
        if not is_remote(url):
            return sorted(os.listdir(url))
        fs, path = filesystem(url)
        return sorted(entry.rstrip("/").rsplit("/", 1)[-1] for entry in fs.ls(path, detail=False))
    except FileNotFoundError:
        return []


def remove(url: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if is_remote(url):
            fs, path = filesystem(url)
            fs.rm(path, recursive=True)
        elif os.path.isdir(url):
            shutil.rmtree(url)
        else:
            os.unlink(url)
