"""Rows from NumPy, Zarr or Dask arrays, a slice at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from lrpipe import limits
from lrpipe.arrays import Array
from lrpipe.compute import memory, progress
from lrpipe.design.batch import Batch
from lrpipe.design.design import Design
from lrpipe.design.encoder import NO_WEIGHT, Tally
from lrpipe.errors import InputError, quoted
from lrpipe.kernels.panels import panels_of
from lrpipe.kernels.sampling import groups_of
from lrpipe.linalg.block import Block, Layout, block_rows
from lrpipe.linalg.labels import Labels
from lrpipe.readers.parts import Split


def row_spans(matrix: Any) -> list[tuple[int, int]]:
    """Spans of a few blocks each, which do not cut through a chunk of a chunked array."""
    rows = matrix.shape[0]
    step = 3 * block_rows(matrix.shape[1] + 1)
    chunks = getattr(matrix, "chunks", [1])[0]
    ends = np.cumsum(chunks) if isinstance(chunks, tuple) else np.arange(0, rows, -(-step // chunks) * chunks)
    cuts = sorted({0, rows, *ends[np.unique(ends // step, return_index=True)[1]].tolist()})
    return list(pairwise(cuts))


def load_rows(array: Any, start: int, stop: int) -> Array:
    part = array[start:stop]
    return np.asarray(part.compute(scheduler="sync") if hasattr(part, "compute") else part)


def plain_block(layout: Layout, arrays: list[Array]) -> Block:
    """Features, then perhaps the target and weights. Kernels trust these shapes, and a Dask array's may be untrue."""
    shapes = [array.shape for array in arrays]
    rows = len(arrays[0])
    if shapes != [(rows, layout.features), *[(rows,)] * (len(arrays) - 1)]:
        raise InputError(
            f"Some rows came with shapes {shapes}, though X should have {layout.features} columns and all as many "
            "rows. For a Dask array, call compute_chunk_sizes()."
        )
    return Block(layout, panels_of(arrays), np.empty((len(arrays[0]), 0), np.int32), Labels())


@dataclass(frozen=True, eq=False)
class MatrixPart:
    design: Design
    arrays: tuple[Any, ...]  # features, target, and perhaps weights
    start: int
    stop: int
    first_row: int
    salt: int
    folded: bool

    @property
    def task_bytes(self) -> int:
        in_memory = isinstance(self.arrays[0], np.ndarray)
        return memory.array_bytes(0 if in_memory else self.rows * self.design.layout.width)

    @classmethod
    def cut(cls, design: Design, arrays: tuple[Any, ...], split: Split | None, before: int = 0) -> list["MatrixPart"]:
        """NumPy arrays are cut now, so that a task on a cluster carries only its own rows."""
        parts = []
        for start, stop in row_spans(arrays[0]):
            if all(isinstance(array, np.ndarray) for array in arrays):
                own = tuple(array[start:stop] for array in arrays)
                span = (0, stop - start)
            else:
                own = arrays
                span = (start, stop)
            parts.append(cls(design, own, *span, before + start, split.seed if split else 0, split is not None))
        return parts

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @property
    def single(self) -> bool:
        return all(array.dtype == np.float32 for array in self.arrays)

    @property
    def is_text(self) -> bool:
        return False

    def blocks(self, tally: Tally, observe: Callable[[Batch], None] = lambda batch: None) -> Iterator[Block]:
        layout = self.design.layout
        arrays = [load_rows(array, self.start, self.stop) for array in self.arrays]
        step = block_rows(layout.width)
        for start in range(0, self.rows, step):
            block = plain_block(layout, [array[start : start + step] for array in arrays])
            rows = np.arange(self.first_row + start, self.first_row + start + len(block))
            progress.advance(len(block))
            self._check(block, rows)
            if self.folded:
                block = replace(block, folds=groups_of(rows, self.salt, 0.0))
            if layout.weighted and block.extremes[0, layout.weight] == 0:
                block = block.take(np.flatnonzero(block.column(layout.weight)))
                tally.dropped[NO_WEIGHT] += len(rows) - len(block)
            if len(block):
                yield block

    def _check(self, block: Block, rows: Array) -> None:
        found = block.first_out_of_range()
        for j in range(len(self.design.numeric), block.layout.width):  # the target and the weight
            if block.extremes[2, j]:
                found = int(np.isnan(block.column(j)).argmax()), j
        if found:
            row, j = found
            names = [variable.name for variable in (*self.design.numeric, self.design.target)]
            raise InputError(
                f"Row {rows[row]}, column {quoted([*names, 'weight'][j])} is {block.column(j)[row]:g}. "
                f"Values must not be infinity or beyond ±{limits.MAGNITUDE:g}, the target must not be NaN, "
                "and weights must not be negative."
            )
        family = self.design.family
        if not self.design.is_least_squares and len(outside := np.flatnonzero(family.is_outside(block.target))):
            raise InputError(
                f"Row {rows[outside[0]]} of y is {block.target[outside[0]]:g}. "
                f"In the {self.design.family_name} family it must be {family.support}."
            )
