"""Whether a local file is still being written. An object store shows a file only once it is whole."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence

import psutil

from lrpipe.compute import storage
from lrpipe.readers.files import File

QUIET_SECONDS = 3  # after its last change
RAGGED_SECONDS = 30  # if it ends in the middle of a line
OPEN_SECONDS = 600  # if a process on this machine has it open for writing
_LINE_FORMATS = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson")


def unsettled(files: Sequence[File], sizes: Mapping[str, int]) -> set[File]:
    """`sizes` are those at the last run, by name. A log that has grown by whole lines need not fall quiet."""
    busy = set()
    recent = []
    for file in (file for file in files if not storage.is_remote(file.url)):
        with contextlib.suppress(OSError):  # whoever reads the file reports that
            quiet = abs(time.time() - os.stat(file.url).st_ctime)
            has_lines = quiet < OPEN_SECONDS and file.name.lower().endswith(_LINE_FORMATS)
            is_ragged = has_lines and storage.read(file.url, max(file.size - 2, 0)).strip(b"\0")[-1:] not in (
                b"\n",
                b"\r",
            )
            if has_lines and not is_ragged and file.size > sizes.get(file.name, file.size):
                continue
            if quiet < (RAGGED_SECONDS if is_ragged else QUIET_SECONDS):
                busy.add(file)
            elif quiet < OPEN_SECONDS:
                recent.append(file)
    written = _open_for_writing() if recent else set()
    return busy | {file for file in recent if os.path.realpath(file.url) in written}


def _open_for_writing() -> set[str]:
    """In the processes that we may look into."""
    opened = (file for process in psutil.process_iter(["open_files"]) for file in process.info["open_files"] or ())
    return {file.path for file in opened if getattr(file, "mode", "r") != "r"}
