"""Encoded rows in a temporary folder, in the order they came, for solvers that need many passes but no shuffle."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import polars as pl

from lrpipe.arrays import Array
from lrpipe.compute import progress, storage
from lrpipe.data.chunks import READING_BYTES, StoredArray
from lrpipe.linalg.block import Block, Layout
from lrpipe.linalg.labels import Labels


def _written(url: str, rows: Array) -> StoredArray:
    array = StoredArray(url, len(rows), rows.shape[1], rows.dtype.name, len(rows), durable=False)
    array.write(0, rows)
    return array


@dataclass(frozen=True, eq=False)
class Spooled:
    """One block. Its own labels wait on disk until those of all blocks are known."""

    url: str
    layout: Layout
    values: StoredArray
    codes: StoredArray
    labels: Labels | None = None  # those of all blocks, once the codes point into them
    task_bytes = READING_BYTES

    @classmethod
    def write(cls, url: str, block: Block) -> "Spooled":
        for f, labels in enumerate(block.labels.lists):
            storage.write(f"{url}/labels-{f}", [labels.to_frame().write_ipc(None).getbuffer()])
        return cls(url, block.layout, _written(f"{url}/values", block.by_row()), _written(f"{url}/codes", block.codes))

    @property
    def rows(self) -> int:
        return self.values.rows

    def _own_labels(self) -> Labels:
        files = (storage.read(f"{self.url}/labels-{f}") for f in range(self.layout.code_width))
        return Labels([pl.read_ipc(content).to_series() for content in files])

    def blocks(self) -> Iterator[Block]:
        assert self.labels is not None
        yield Block(self.layout, (self.values.read(0),), self.codes.read(0), self.labels)
        progress.advance(self.rows)


def with_shared_codes(labels: Labels, neighbours: Sequence[Spooled]) -> list[Spooled]:
    """Store the codes of these blocks again, pointing into `labels`. Neighbours often share their own labels."""
    own = [each._own_labels() for each in neighbours]
    union, recoded = Labels.union(own), []
    for each, lists in zip(neighbours, own):
        codes = labels.recode(union.recode(each.codes.read(0), lists), union)
        recoded.append(replace(each, codes=_written(f"{each.url}/shared-codes", codes)))
    return recoded
