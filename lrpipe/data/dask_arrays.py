"""Stored rows as chunked Dask arrays."""

import functools
import itertools
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from dask.core import flatten
from dask.task_spec import DataNode, Task

from lrpipe.arrays import Array
from lrpipe.data.drop import StoredDrop
from lrpipe.linalg.block import Block, Layout
from lrpipe.linalg.labels import Labels

if TYPE_CHECKING:
    import dask.array as da

SHORT_CELLS = 200_000  # shorter slices are copied together, which costs less than a task for each
JOINED_CELLS = 1_000_000
JOINED_CHUNKS = 64


class Slice(NamedTuple):
    """Rows of one fold in one chunk."""

    drop: StoredDrop
    chunk: int
    start: int
    stop: int
    fold: int
    discount: float

    @property
    def rows(self) -> int:
        return self.stop - self.start


def slices_of(drop: StoredDrop, fold: int, start: int, stop: int, discount: float) -> Iterator[Slice]:
    """Rows `start` to `stop` of a fold. Any leading rows are a uniform sample of it."""
    step = drop.contents.chunk_rows
    first, last = (sum(drop.contents.groups[:fold]) + row for row in (start, stop))
    for chunk in range(first // step, -(-last // step)) if last > first else ():
        yield Slice(drop, chunk, max(first - chunk * step, 0), min(last - chunk * step, step), fold, discount)


@dataclass(frozen=True, eq=False)
class StoredBlock:
    """Where one block of the arrays lies: in one chunk, mapped as it is, or in a few short slices."""

    slices: Sequence[Slice]

    @property
    def rows(self) -> int:
        return sum(each.rows for each in self.slices)

    @functools.cached_property
    def labels(self) -> Labels:
        return Labels.union([each.drop.labels for each in self.slices])

    def read(self, array: str) -> Array:
        """Its "values", or its "codes" into `labels`."""
        is_joined = _chunk_of(self.slices[0]) != _chunk_of(self.slices[-1])
        pieces = []
        for (drop, index), neighbours in itertools.groupby(self.slices, _chunk_of):
            chunk = drop.chunk(array, index)
            for start, stop in _contiguous(neighbours):
                rows = chunk[start:stop].copy() if is_joined else chunk[start:stop]  # a view keeps its chunk in memory
                pieces.append(self.labels.recode(rows, drop.labels) if array == "codes" and rows.size else rows)
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def with_roles(self, values: Array, codes: Array) -> Block:
        first = self.slices[0]
        folds = np.repeat(np.array([each.fold for each in self.slices], np.uint8), [each.rows for each in self.slices])
        return Block(first.drop.rows.layout, (values,), codes, self.labels, first.discount, folds)

    def block(self) -> Block:
        return self.with_roles(self.read("values"), self.read("codes"))


def _chunk_of(rows: Slice) -> tuple[StoredDrop, int]:
    return rows.drop, rows.chunk


def _contiguous(slices: Iterator[Slice]) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    for each in slices:
        start = spans.pop()[0] if spans and spans[-1][1] == each.start else each.start
        spans.append((start, each.stop))
    return spans


def in_blocks(slices: Sequence[Slice], layout: Layout, joining: bool = True) -> list[StoredBlock]:
    """A block for each chunk. If `joining`, short neighbours with one discount share a block."""
    blocks: list[list[Slice]] = []
    cells = JOINED_CELLS  # in the last block, or this if it takes no more
    chunks = 0
    for _, neighbours in itertools.groupby(slices, _chunk_of):
        own = list(neighbours)
        size = sum(each.rows for each in own) * layout.width
        is_short = joining and size < SHORT_CELLS
        if is_short and cells < JOINED_CELLS and chunks < JOINED_CHUNKS and own[0].discount == blocks[-1][0].discount:
            blocks[-1] += own
        else:
            blocks.append(own)
            cells = chunks = 0
        cells += size if is_short else JOINED_CELLS
        chunks += 1
    return [StoredBlock(own) for own in blocks]


def _blockwise(function: Callable[..., Any], name: str, indices: str, *arrays: Any, **options: Any) -> "da.Array":
    import dask.array as da

    unique = f"{name}-{secrets.token_hex(6)}"
    result: da.Array = da.blockwise(function, indices, *arrays, name=unique, align_arrays=False, **options)
    return result


class RowArrays:
    """`values` (rows, width) and `codes` (rows, code width), with one block for each `StoredBlock`.

    A block of values keeps the float type that it is stored in, and its codes point into its own labels.
    """

    def __init__(self, stored: Sequence[StoredBlock], layout: Layout) -> None:
        import dask.array as da

        self._rows = tuple(block.rows for block in stored)
        self._stored = da.from_array(np.array(stored, object), chunks=1, name=False, inline_array=True)
        widest = max(each.drop.contents.dtype for block in stored for each in block.slices)
        self.values = self._array("values", layout.width, widest)
        self.codes = self._array("codes", layout.code_width, "int32")

    def _array(self, name: str, columns: int, dtype: str) -> "da.Array":
        shape = {"new_axes": {"j": columns}, "adjust_chunks": {"i": self._rows}, "meta": np.empty((0, 0), dtype)}
        return _blockwise(lambda stored: stored[0].read(name), name, "ij", self._stored, "i", **shape)

    def blocks(self) -> "da.Array":
        """Both with their roles named: an array of shape (blocks, 1, 1), of which each chunk is a `Block`."""
        arrays = (self._stored, "i", self.values, "ij", self.codes, "ik")
        shape = {"adjust_chunks": dict.fromkeys("ijk", 1), "meta": np.empty((0, 0, 0), object)}
        return _blockwise(lambda stored, *rows: stored[0].with_roles(*rows), "block", "ijk", *arrays, **shape)

    def codes_into(self, labels: Labels) -> "da.Array":
        """The codes of the factors, with -1 for a level that `labels` lacks."""
        factors = len(labels.lists)

        def recoded(stored: Array, codes: Array) -> Array:
            return labels.recode(codes, stored[0].labels)[:, :factors]

        shape = {"adjust_chunks": {"i": self._rows, "j": factors}, "meta": np.empty((0, 0), "int32")}
        return _blockwise(recoded, "levels", "ij", self._stored, "i", self.codes, "ij", **shape)


def block_tasks(stored: Sequence[StoredBlock], layout: Layout) -> list[Task]:
    """For each of `RowArrays.blocks`, one Dask task that needs no other, so that it can run in any order, anywhere."""
    from dask.blockwise import optimize_blockwise

    blocks = RowArrays(stored, layout).blocks()
    keys = list(flatten(blocks.__dask_keys__()))
    graph = dict(optimize_blockwise(blocks.dask, keys))
    tasks = [graph[key] for key in keys]
    return [task.substitute({key: DataNode(key, graph[key]) for key in task.dependencies}) for task in tasks]
