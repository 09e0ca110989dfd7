"""Zarr v3 arrays whose chunks are raw rows followed by a CRC-32C, and the one reader of those chunks.

Any Zarr library opens them. Reading the chunk files directly lets a pass map them without a copy.
"""

import functools
import os
from dataclasses import dataclass

import msgspec
import numpy as np

from lrpipe.arrays import Array, checksum
from lrpipe.compute import storage

CHUNK_BYTES = 4 << 20
READING_BYTES = 50_000_000  # the memory of a task that reads chunks


class DamagedChunk(Exception):
    """Says which file of a drop is missing or has changed."""


@dataclass(frozen=True)
class StoredArray:
    url: str
    rows: int
    columns: int
    dtype: str
    chunk_rows: int
    durable: bool  # False in a temporary store, which need never reach the disk

    @property
    def chunks(self) -> int:
        return -(-self.rows // self.chunk_rows) if self.columns else 0

    def _chunk_url(self, index: int) -> str:
        return f"{self.url}/c.{index}.0"

    def write_metadata(self) -> None:
        metadata = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [self.rows, self.columns],
            "data_type": self.dtype,
            "chunk_grid": {
                "name": "regular",
                "configuration": {"chunk_shape": [self.chunk_rows, self.columns]},
            },
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": 0,
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
        }
        if self.columns:
            storage.write(f"{self.url}/zarr.json", [msgspec.json.encode(metadata)])

    def write(self, first_chunk: int, rows: Array) -> None:
        """Store rows that begin at a chunk's start. Zarr pads the last chunk to full size."""
        for index, start in enumerate(range(0, len(rows) if self.columns else 0, self.chunk_rows), first_chunk):
            chunk = rows[start : start + self.chunk_rows]
            if len(chunk) < self.chunk_rows:
                chunk = np.pad(chunk, ((0, self.chunk_rows - len(chunk)), (0, 0)))
            content = chunk.reshape(-1).view(np.uint8)
            storage.write(self._chunk_url(index), [content.data, checksum(content)], to_keep=self.durable)

    def read(self, index: int, afresh: bool = False) -> Array:
        """One chunk, checked. A local file is not checked twice by one process unless it has changed."""
        count = min(self.chunk_rows, self.rows - index * self.chunk_rows)
        if not self.columns:
            return np.empty((count, 0), self.dtype)
        url = self._chunk_url(index)
        try:
            content = np.frombuffer(storage.view(url), np.uint8)
            checked = [] if afresh or storage.is_remote(url) else _checked(url, os.stat(url).st_ctime_ns)
        except FileNotFoundError:
            raise DamagedChunk(f"{storage.shown(url)} is missing") from None
        if len(content) != self.chunk_rows * self.columns * np.dtype(self.dtype).itemsize + 4:
            raise DamagedChunk(f"{storage.shown(url)} has the wrong size")
        if not checked and checksum(content[:-4]) != content[-4:].tobytes():
            raise DamagedChunk(f"{storage.shown(url)} fails its checksum")
        checked[:] = [True]
        return content[:-4].view(self.dtype).reshape(-1, self.columns)[:count]


@functools.lru_cache(maxsize=50_000)
def _checked(url: str, changed: int) -> list[bool]:
    """A cell that remembers whether this state of the file has passed."""
    return []
