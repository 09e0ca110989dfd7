"""Finds the data files that DATA stands for."""

import contextlib
import glob
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn
from urllib.parse import unquote

from natsort import natsort_keygen

from lrpipe.compute import progress, storage
from lrpipe.errors import InputError, listed, printable

BAD_ROWS_NAME = "lrpipe-bad-rows.csv"
WORKSPACE_MARK = "lrpipe-workspace.json"
name_order = natsort_keygen()

_NOT_DATA = re.compile(
    rf"^(\.|_(?!.*\.(csv|tsv|parquet)$)|~\$|#|(readme|license|licence|success|done|ready)(\.txt)?$|{BAD_ROWS_NAME}$)"
    r"|^(thumbs\.db|desktop\.ini|model\.json)$"
    r"|(~|\$folder\$|\._copying_|\.(tmp|temp|part|partial|filepart|crdownload|download|inprogress|swp|bak|lock))$"
    r"|\.(crc|md5|sha1|sha256|done|ok|ready|success|md|rst|html|pdf|png|jpg|py|ipynb|r|sh|sql|toml|ya?ml)$",
    re.IGNORECASE,
)
_TABLE_NAME = re.compile(
    r"\.(csv|tsv|txt|parquet|pq|jsonl|ndjson|arrow|feather|xlsx)(\.gz|\.zst|\.zip)?$", re.IGNORECASE
)
_TABLE_LOG = re.compile(r"/(?:(?P<Delta>_delta_log/)|(?P<Hudi>\.hoodie/)|(?P<Iceberg>metadata/[^/]*\.metadata\.json$))")


@dataclass(frozen=True)
class File:
    url: str
    name: str  # relative to DATA
    size: int
    stamp: str  # changes when the content does: times of change, or ETag

    @property
    def shown(self) -> str:
        return printable(self.name)

    @property
    def keys(self) -> dict[str, str]:
        """The columns that Hive-style folder names hold."""
        pairs = (folder.partition("=") for folder in self.name.split("/")[:-1] if "=" in folder)
        return {unquote(k): unquote(v).replace("__HIVE_DEFAULT_PARTITION__", "") for k, _, v in pairs}

    def unchanged(self) -> bool:
        try:
            return _describe(self.url) == (self.size, self.stamp)
        except FileNotFoundError:
            return False


def find_files(data: Sequence[str], required: bool = True, announce: bool = False) -> list[File]:
    """Files in natural name order. If `required`, every entry of `data` must hold one.

    With `announce`, a note lists what was passed over.
    """
    found: dict[str, tuple[int, str]] = {}
    roots: list[str] = []
    passed_over: set[str] = set()
    repeated: set[str] = set()
    for entry in map(storage.absolute, data):
        root, files, ignored = _expand(entry)
        if required and not files:
            absent = "matches no data file" if glob.has_magic(entry) else "does not exist"
            problem = "holds no data files" if storage.exists(entry) else absent
            hint = f" Passed over: {listed(sorted(ignored))}." if ignored else ""
            raise InputError(f"{printable(storage.shown(entry))} {problem}. Check the path.{hint}")
        roots.append(root)
        repeated |= files.keys() & found.keys()
        passed_over |= {f"{root}/{name}" for name in ignored}
        found |= files
    if len(found) > 1:
        _refuse_table_formats(roots)
    shared = _shared_folder(roots)
    if announce:
        _announce(
            *([url.removeprefix(shared).lstrip("/") for url in urls] for urls in (passed_over - found.keys(), repeated))
        )
    files_found = [File(url, url.removeprefix(shared).lstrip("/"), *facts) for url, facts in found.items()]
    return sorted(files_found, key=lambda file: (name_order(file.name), file.name))


def _shared_folder(roots: Sequence[str]) -> str:
    shared = posixpath.dirname(os.path.commonprefix([f"{root}/" for root in roots]))
    # Hive keys are columns even when a shell has expanded DATA to the files of one partition.
    while "=" in posixpath.basename(shared):
        shared = posixpath.dirname(shared)
    return shared


def _above_pattern(entry: str) -> str:
    return posixpath.dirname(re.split(r"[*?\[]", entry)[0])


def root_of(data: Sequence[str], names: Iterable[str]) -> str:
    """The folder that these names of DATA's files are relative to. The files need not be there any more."""
    files = {posixpath.basename(name) for name in names}

    def root(entry: str) -> str:
        if posixpath.basename(entry) in files:
            return posixpath.dirname(entry)
        return _above_pattern(entry) if glob.has_magic(entry) else entry

    return _shared_folder([root(entry) for entry in data])


def _announce(passed_over: list[str], repeated: list[str]) -> None:
    if passed_over:
        names = sorted(passed_over, key=lambda name: (not _TABLE_NAME.search(name), name_order(name)))
        progress.note(
            f"Left out, since their names are not those of data: {listed(names)}. To read one, name it as DATA."
        )
    if repeated:
        progress.note(f"Skipped the second mention of the same file: {listed(sorted(repeated))}.")


def _expand(entry: str) -> tuple[str, dict[str, tuple[int, str]], set[str]]:
    """The folder that names are relative to, the files, and the names of the files and folders passed over."""
    pattern = glob.has_magic(entry) and not storage.exists(entry)
    if not pattern and _is_file(entry):
        return posixpath.dirname(entry), {entry: _describe(entry)}, set()
    root = _above_pattern(entry) if pattern else entry
    listing = dict(_list_remote(entry, pattern) if storage.is_remote(entry) else _list_local(entry, pattern))
    for url in listing:
        if mark := _TABLE_LOG.search(url):
            _refuse_table(url[: mark.start()], str(mark.lastgroup))
    _refuse_table_formats([root])
    workspaces = tuple(url.removesuffix(WORKSPACE_MARK) for url in listing if url.endswith(f"/{WORKSPACE_MARK}"))
    files = {}
    ignored = set()
    for url, facts in listing.items():
        if not url.startswith(workspaces):
            if name := _ignored_part(url.removeprefix(root).strip("/")):
                ignored.add(name)
            else:
                files[url] = facts
    return root, files, ignored


def _ignored_part(name: str) -> str | None:
    """The name, or as much of it as makes it no data. A hidden folder stands for all but the tables in it."""
    *folders, last = name.split("/")
    for depth, folder in enumerate(folders, 1):
        if folder.startswith((".", "_")) and "=" not in folder:
            return name if _TABLE_NAME.search(last) else "/".join(folders[:depth]) + "/"
    return name if _NOT_DATA.search(last) else None


def _refuse_table_formats(roots: Sequence[str]) -> None:
    """A folder may be a partition of such a table, or its files may have been listed by a glob."""
    folders = set()
    for folder in set(roots):
        while "=" in posixpath.basename(folder):
            folder = posixpath.dirname(folder)
        folders.add(folder)
    for folder in sorted(folders):
        with contextlib.suppress(OSError):  # the folders above DATA need not be readable
            for name, kind in (("_delta_log", "Delta"), (".hoodie", "Hudi")):
                if not folder.startswith("http") and storage.exists(f"{folder}/{name}"):
                    _refuse_table(folder, kind)
            table, last = posixpath.split(folder)
            if last == "data" and any(
                name.endswith(".metadata.json") for name in storage.children(f"{table}/metadata")
            ):
                _refuse_table(table, "Iceberg")


def _refuse_table(folder: str, kind: str) -> NoReturn:
    raise InputError(
        f"{printable(storage.shown(folder))} is {'an' if kind == 'Iceberg' else 'a'} {kind} table, which is not read: "
        "its folder also keeps the files of deleted rows. Export its current rows to Parquet, and use those."
    )


def _is_file(url: str) -> bool:
    if storage.is_remote(url):
        fs, path = storage.filesystem(url)
        return bool(fs.isfile(path))
    if os.path.exists(url) and not os.path.isfile(url) and not os.path.isdir(url):
        raise InputError(f"{url} is a pipe or a device. Save the data to a file, or use `lrpipe online`.")
    return os.path.isfile(url)


def _list_local(entry: str, pattern: bool) -> Iterator[tuple[str, tuple[int, str]]]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.")

    for match in glob.glob(entry, recursive=True) if pattern else [entry]:
        tree = os.walk(match, onerror=refuse, followlinks=True) if os.path.isdir(match) else []
        for url in [match, *(f"{folder}/{name}" for folder, _, names in tree for name in names)]:
            if os.path.isfile(url):
                try:
                    yield url, _describe(url)
                except FileNotFoundError:  # renamed since the listing
                    continue


def _list_remote(entry: str, pattern: bool) -> Iterator[tuple[str, tuple[int, str]]]:
    fs, path = storage.filesystem(entry)
    scheme = entry.split("://")[0]
    for match, info in fs.glob(path, detail=True).items() if pattern else [(path, {"type": "directory"})]:
        for name, each in (fs.find(match, detail=True) if info["type"] == "directory" else {match: info}).items():
            if not name.endswith("/"):
                yield name if "://" in name else f"{scheme}://{name.lstrip('/')}", _facts(each)


def _describe(url: str) -> tuple[int, str]:
    if storage.is_remote(url):
        fs, path = storage.filesystem(url)
        return _facts(fs.info(path))
    status = os.stat(url)
    return status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}"  # no writer can set the second back


def _facts(info: dict[str, Any]) -> tuple[int, str]:
    stamps = (info.get(key) for key in ("ETag", "etag", "mtime", "LastModified", "created"))
    stamp = next(filter(None, stamps), "")
    # Some stores give a time as a number in a listing, and as a datetime for one file.
    return int(info["size"]), str(stamp.timestamp() if isinstance(stamp, datetime) else stamp).strip('"')
