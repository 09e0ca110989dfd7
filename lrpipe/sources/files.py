"""Finds the data files that DATA stands for."""

import glob
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from natsort import natsort_keygen

from lrpipe.runtime import paths
from lrpipe.runtime.errors import InputError, printable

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


@dataclass(frozen=True)
class File:
    url: str
    name: str  # relative to DATA
    size: int
    stamp: str  # changes when the content does: modification time, or ETag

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


def find_files(data: Sequence[str], required: bool = True) -> list[File]:
    """Files in natural name order. If `required`, every entry of `data` must hold one."""
    found: dict[str, tuple[int, str]] = {}
    roots = []
    for entry in map(paths.absolute, data):
        root, files = _expand(entry)
        if required and not files:
            absent = "matches no data file" if glob.has_magic(entry) else "does not exist"
            problem = "holds no data files" if paths.exists(entry) else absent
            raise InputError(f"{printable(paths.shown(entry))} {problem}. Check the path.")
        roots.append(root)
        found |= files
    shared = posixpath.dirname(os.path.commonprefix([f"{root}/" for root in roots]))
    # Hive keys are columns even when a shell has expanded DATA to the files of one partition.
    while "=" in posixpath.basename(shared):
        shared = posixpath.dirname(shared)
    listed = [File(url, url.removeprefix(shared).lstrip("/"), *facts) for url, facts in found.items()]
    return sorted(listed, key=lambda file: (name_order(file.name), file.name))


def _expand(entry: str) -> tuple[str, dict[str, tuple[int, str]]]:
    """The folder that names are relative to, and the files."""
    pattern = glob.has_magic(entry) and not paths.exists(entry)
    if not pattern and _is_file(entry):
        return posixpath.dirname(entry), {entry: _describe(entry)}
    root = posixpath.dirname(re.split(r"[*?\[]", entry)[0]) if pattern else entry
    files = dict(_list_remote(entry, pattern) if paths.is_remote(entry) else _list_local(entry, pattern))
    workspaces = tuple(url.removesuffix(WORKSPACE_MARK) for url in files if url.endswith(f"/{WORKSPACE_MARK}"))
    return root, {
        url: facts
        for url, facts in files.items()
        if not url.startswith(workspaces) and not _is_ignored(url.removeprefix(root).strip("/"))
    }


def _is_ignored(name: str) -> bool:
    *folders, last = name.split("/")
    return bool(_NOT_DATA.search(last)) or any(f.startswith((".", "_")) and "=" not in f for f in folders)


def _is_file(url: str) -> bool:
    if paths.is_remote(url):
        fs, path = paths.filesystem(url)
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
    fs, path = paths.filesystem(entry)
    scheme = entry.split("://")[0]
    for match, info in fs.glob(path, detail=True).items() if pattern else [(path, {"type": "directory"})]:
        for name, each in (fs.find(match, detail=True) if info["type"] == "directory" else {match: info}).items():
            if not name.endswith("/"):
                yield name if "://" in name else f"{scheme}://{name.lstrip('/')}", _facts(each)


def _describe(url: str) -> tuple[int, str]:
    if paths.is_remote(url):
        fs, path = paths.filesystem(url)
        return _facts(fs.info(path))
    status = os.stat(url)
    return status.st_size, str(status.st_mtime_ns)


def _facts(info: dict[str, Any]) -> tuple[int, str]:
    stamps = (info.get(key) for key in ("ETag", "etag", "mtime", "LastModified", "created"))
    return int(info["size"]), str(next(filter(None, stamps), "")).strip('"')
