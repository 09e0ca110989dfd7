"""Results that save work and can always be made again: merged moments, samples and checkpoints."""

import time

import numpy as np

from lrpipe.arrays import Array, pack, unpack
from lrpipe.compute import progress, storage

CHECKPOINT_SECONDS = 2.0


class Cached:
    """One file of arrays. It counts as absent if it is damaged or was made under another `key`."""

    def __init__(self, url: str, key: str) -> None:
        self._url = url
        self._key = key

    def load(self) -> dict[str, Array] | None:
        try:
            arrays = unpack(storage.read(self._url))
            return arrays if arrays.pop("key") == self._key else None
        except (FileNotFoundError, ValueError):
            return None

    def save(self, arrays: dict[str, Array]) -> None:
        storage.replace(self._url, pack({"key": np.array(self._key), **arrays}))


class Checkpoint(Cached):
    """A solver's state, saved often enough to lose little and seldom enough to cost little."""

    def __init__(self, url: str, key: str) -> None:
        super().__init__(url, key)
        self._next = time.monotonic() + CHECKPOINT_SECONDS

    def load(self) -> dict[str, Array] | None:
        if (state := super().load()) is not None:
            progress.note("Resuming training from a checkpoint.")
        return state

    def due(self) -> bool:
        return time.monotonic() >= self._next

    def save(self, arrays: dict[str, Array]) -> None:
        started = time.monotonic()
        super().save(arrays)
        self._next = time.monotonic() + max(CHECKPOINT_SECONDS, 20 * (time.monotonic() - started))
