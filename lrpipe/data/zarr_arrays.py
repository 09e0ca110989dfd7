"""The one format of rows on disk: a Zarr group of `values` and `codes`, whose chunks are raw rows and a CRC-32C.

zarr-python creates the arrays, and xarray opens them. The chunk files are written and read here
directly, which lets a pass map them without a copy.
"""

import functools
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from lrpipe.arrays import Array, checksum
from lrpipe.compute import storage
from lrpipe.linalg.block import Block, Layout
from lrpipe.linalg.labels import Labels


class DamagedChunk(Exception):
    """Says which file is missing or has changed."""


@dataclass(frozen=True)
class ZarrArray:
    url: str
    shape: tuple[int, int]  # rows, columns
    dtype: str
    chunk_rows: int
    durable: bool  # False in a temporary store, which need never reach the disk

    @property
    def chunks(self) -> int:
        return -(-self.shape[0] // self.chunk_rows) if self.shape[1] else 0

    def _chunk_url(self, index: int) -> str:
        return f"{self.url}/c.{index}.0"

    def write(self, first_chunk: int, rows: Array) -> None:
        """Store rows that begin at a chunk's start. Zarr pads the last chunk to full size."""
        for index, start in enumerate(range(0, len(rows) if rows.size else 0, self.chunk_rows), first_chunk):
            chunk = rows[start : start + self.chunk_rows]
            if len(chunk) < self.chunk_rows:
                chunk = np.pad(chunk, ((0, self.chunk_rows - len(chunk)), (0, 0)))
            content = chunk.reshape(-1).view(np.uint8)
            storage.write(self._chunk_url(index), [content.data, checksum(content)], to_keep=self.durable)

    def read(self, index: int, afresh: bool = False) -> Array:
        """One chunk, checked. A local file is not checked twice by one process unless it has changed."""
        rows, columns = self.shape
        count = min(self.chunk_rows, rows - index * self.chunk_rows)
        if not columns:
            return np.empty((count, 0), self.dtype)
        url = self._chunk_url(index)
        try:
            content = np.frombuffer(storage.view(url), np.uint8)
            checked = [] if afresh or storage.is_remote(url) else _checked(url, os.stat(url).st_ctime_ns)
        except FileNotFoundError:
            raise DamagedChunk(f"{storage.shown(url)} is missing") from None
        if len(content) != self.chunk_rows * columns * np.dtype(self.dtype).itemsize + 4:
            raise DamagedChunk(f"{storage.shown(url)} has the wrong size")
        if not checked and checksum(content[:-4]) != content[-4:].tobytes():
            raise DamagedChunk(f"{storage.shown(url)} fails its checksum")
        checked[:] = [True]
        return content[:-4].view(self.dtype).reshape(-1, columns)[:count]

    def read_rows(self, start: int, stop: int) -> Array:
        """Some rows of the first chunk, unchecked: the shuffle takes a few from each of many temporary arrays."""
        row_bytes = self.shape[1] * np.dtype(self.dtype).itemsize
        content = storage.read(self._chunk_url(0), start * row_bytes, stop * row_bytes) if row_bytes else b""
        return np.frombuffer(content, self.dtype).reshape(stop - start, self.shape[1])


@functools.lru_cache(maxsize=50_000)
def _checked(url: str, changed: int) -> list[bool]:
    """A cell that remembers whether this state of the file has passed."""
    return []


@dataclass(frozen=True)
class ZarrRows:
    """`values` is (rows, layout.width), with NaN where missing. `codes` is (rows, layout.code_width)."""

    url: str
    layout: Layout
    rows: int
    dtype: str
    chunk_rows: int
    durable: bool = False

    @classmethod
    def with_values(cls, url: str, block: Block) -> "ZarrRows":
        """A temporary store of one chunk, which still lacks its codes."""
        values = block.by_row()
        stored = cls(url, block.layout, len(block), values.dtype.name, len(block))
        stored.values.write(0, values)
        return stored

    def with_codes(self, codes: Array) -> "ZarrRows":
        """Complete such a store."""
        self.codes.write(0, codes)
        self.create()
        return self

    @property
    def values(self) -> ZarrArray:
        return self._array("values", self.layout.width, self.dtype)

    @property
    def codes(self) -> ZarrArray:
        return self._array("codes", self.layout.code_width, "int32")

    def _array(self, name: str, columns: int, dtype: str) -> ZarrArray:
        return ZarrArray(f"{self.url}/{name}", (self.rows, columns), dtype, self.chunk_rows, self.durable)

    def create(self) -> None:
        """Write what makes the chunks a Zarr group."""
        for name, content in _metadata(self.rows, self.layout, self.dtype, self.chunk_rows).items():
            storage.write(f"{self.url}/{name}", [content])

    def read_rows(self, start: int, stop: int, labels: Labels) -> Block:
        return Block(self.layout, (self.values.read_rows(start, stop),), self.codes.read_rows(start, stop), labels)


@functools.lru_cache(maxsize=8)
def _metadata(rows: int, layout: Layout, dtype: str, chunk_rows: int) -> dict[str, bytes]:
    """By file name. zarr-python creates the group in memory, since our storage knows how to make it durable."""
    import zarr
    from zarr.codecs import Crc32cCodec

    files: dict[str, Any] = {}
    arrays = {"values": (layout.width, dtype, "column"), "codes": (layout.code_width, "int32", "factor")}
    for name, (columns, kind, dimension) in arrays.items():
        if columns:
            zarr.create_array(
                files,
                name=name,
                shape=(rows, columns),
                chunks=(chunk_rows, columns),
                dtype=kind,
                compressors=Crc32cCodec(),
                chunk_key_encoding={"name": "default", "separator": "."},
                dimension_names=("row", dimension),
                zarr_format=3,
            )
    return {name: content.to_bytes() for name, content in files.items()}
