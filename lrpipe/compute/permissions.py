"""What we write on local disk is no more readable than the data that it came from."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

from lrpipe.compute import storage

ANYONE = 0o777


def mode_for(destination: str, sources: Iterable[str]) -> int:
    """The most that a file or folder at `destination` may allow, if it holds what these files do."""
    ours = Path(destination)
    group = _group_at(ours)
    files = [Path(url) for url in sources if not storage.is_remote(url) and os.access(url, os.R_OK)]
    # A folder that shuts people out protects its files, and protects ours too only if they are in it.
    folders = {folder for parent in {file.parent for file in files} for folder in (parent, *parent.parents)}
    mode = ANYONE
    for file in files:
        mode &= _granted(file.stat(), stat.S_IROTH, group)
    for folder in folders - set(ours.parents):
        mode &= _granted(folder.stat(), stat.S_IXOTH, group)
    return mode


def _granted(status: os.stat_result, right: int, group: int) -> int:
    """All bits of the owner, of `group` if that has the right, and of the others if they have it."""
    others = bool(status.st_mode & right)
    members = bool(status.st_mode & right << 3) if status.st_gid == group else others
    return stat.S_IRWXU | stat.S_IRWXG * members | stat.S_IRWXO * others


def _group_at(path: Path) -> int:
    """The group that a new file there gets."""
    status = next(each for each in (path, *path.parents) if each.is_dir()).stat()
    return status.st_gid if status.st_mode & stat.S_ISGID else os.getegid()


def restrict(folder: str, mode: int) -> bool:
    """Take from a folder and all in it what `mode` lacks, and say whether it had any. Later files follow the folder."""
    if storage.is_remote(folder) or not os.stat(folder).st_mode & ANYONE & ~mode:
        return False
    for path in [*Path(folder).rglob("*"), Path(folder)]:  # the folder last, so that an interrupted call is repeated
        path.chmod(path.stat().st_mode & (mode | ~ANYONE))
    return True
