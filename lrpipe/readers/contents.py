"""Files known by their bytes."""

import contextlib
from collections import Counter
from collections.abc import Hashable, Sequence

import xxhash

from lrpipe.compute import progress, storage
from lrpipe.compute.engine import Engine, read_ahead
from lrpipe.errors import InputError, counted, listed
from lrpipe.readers.files import File

UNREADABLE = "unreadable"  # in place of a hash
SEGMENT_BYTES = 256 << 20
READ_BYTES = 1 << 20
GLANCE_BYTES = 1 << 14
REMOTE_CHECKS = 16  # requests in flight when asking whether files have changed


def _hash_segment(segment: tuple[File, int]) -> str:
    file, start = segment
    hasher = xxhash.xxh3_128()
    step = READ_BYTES * (16 if storage.is_remote(file.url) else 1)
    try:
        with storage.open_reader(file.url) as stream:
            stream.seek(start)
            for _ in range(0, min(SEGMENT_BYTES, file.size - start), step):
                hasher.update(stream.read(step))
    except (FileNotFoundError, PermissionError):
        return UNREADABLE
    return hasher.hexdigest()


def segment_hashes(files: Sequence[File], engine: Engine) -> dict[File, list[str]]:
    hashes: dict[File, list[str]] = {}
    segments = [(file, start) for file in files for start in range(0, file.size or 1, SEGMENT_BYTES)]
    for (file, _), found in zip(segments, engine.map(_hash_segment, segments)):
        hashes.setdefault(file, []).append(found)
    return hashes


def _glance(file: File) -> int | str:
    """A hash of some bytes from the middle, which tells most files of one size apart."""
    try:
        return xxhash.xxh3_64_intdigest(
            storage.read(file.url, file.size // 2, min(file.size // 2 + GLANCE_BYTES, file.size))
        )
    except (FileNotFoundError, PermissionError):
        return file.url


def _sharing(keys: dict[File, Hashable]) -> list[File]:
    counts = Counter(keys.values())
    return [file for file, key in keys.items() if counts[key] > 1]


def without_copies(files: Sequence[File], engine: Engine) -> list[File]:
    """The first of each content. Only files that could be alike are read."""
    alike = _sharing({file: (file.size, *file.keys.items()) for file in files if file.size})
    alike = _sharing(dict(zip(alike, engine.map(_glance, alike))))
    originals: dict[Hashable, File] = {}
    copies = {}
    for file, hashes in segment_hashes(alike, engine).items():
        original = originals.setdefault((*hashes, *file.keys.items()), file)
        if original is not file and UNREADABLE not in hashes:
            copies[file] = original
    if copies:
        pairs = (f"{copy.name} (as {original.name})" for copy, original in copies.items())
        progress.note(f"Skipped {counted(len(copies), 'file')} with the same content as another: {listed(pairs)}.")
    return [file for file in files if file not in copies]


class Unchanged(contextlib.AbstractContextManager[None]):
    """Refuses, at the end of a `with` block, files that have changed since it was made.

    A change also takes the place of an error from the block, since it is then the likely cause.
    """

    def __init__(self, files: Sequence[File]) -> None:
        self._files = files

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            return
        files = self._files
        is_remote = any(storage.is_remote(file.url) for file in files)
        verdicts = read_ahead(File.unchanged, files, REMOTE_CHECKS) if is_remote else map(File.unchanged, files)
        for file, unchanged in zip(files, verdicts):
            if not unchanged:
                raise InputError(
                    f"{file.shown} changed while it was being read. Fit again once nothing is writing to it."
                ) from None
