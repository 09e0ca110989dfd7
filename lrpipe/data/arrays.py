"""Stored rows as Dask arrays, for users' own computations."""

from collections.abc import Sequence

import dask.array as da
import numpy as np
from dask.task_spec import DataNode, Task
from dask.tokenize import tokenize

from lrpipe.arrays import Array
from lrpipe.data.drop import Slice, StoredDrop, joined
from lrpipe.linalg.labels import Labels


def _values(part: Slice, labels: Labels) -> Array:
    block = next(part.blocks())
    return block.values[:, : block.layout.numeric].astype(np.float64)


def _codes(part: Slice, labels: Labels) -> Array:
    return next(part.blocks()).recoded(labels).codes[:, : len(labels.lists)]


def as_dask_arrays(drops: Sequence[StoredDrop], groups: Sequence[int], labels: Labels) -> tuple[da.Array, da.Array]:
    parts = joined([part for drop in drops for group in groups for part in drop.slices(group)])
    parts = parts or [Slice(drops[0], 0, 0, 0, 1.0)]
    token, arrays = tokenize([drop.url for drop in drops], list(groups), labels.to_lists()), []
    for read, width, dtype in ((_values, drops[0].layout.numeric, "f8"), (_codes, len(labels.lists), "i4")):
        name = f"lrpipe{read.__name__}-{token}"
        graph = {(name, i, 0): Task((name, i, 0), read, DataNode(None, part), labels) for i, part in enumerate(parts)}
        arrays.append(da.Array(graph, name, (tuple(part.rows for part in parts), (width,)), dtype))
    return arrays[0], arrays[1]
