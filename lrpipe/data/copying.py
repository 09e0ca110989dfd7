"""A temporary copy of a source's rows in Zarr, in the order they came, for solvers that need many passes."""

import functools
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from lrpipe.compute import storage
from lrpipe.compute.engine import chained
from lrpipe.data.drop import Contents, StoredDrop
from lrpipe.data.pool import Pool
from lrpipe.data.reducers import Reducer, in_fold_order
from lrpipe.data.source import SourceDataset
from lrpipe.data.stored import StoredDataset
from lrpipe.data.zarr_arrays import ZarrRows
from lrpipe.kernels.sampling import GROUPS
from lrpipe.linalg.block import Block
from lrpipe.linalg.labels import Labels

Copied = tuple[ZarrRows, Contents]
NEIGHBOURS = 3  # blocks of one row group, which often have the same labels


@dataclass(frozen=True)
class _Copy(Reducer[list[Copied]]):
    """Stores each block by itself. Its own codes and labels wait beside it until all labels are known."""

    folder: str

    def of(self, block: Block) -> list[Copied]:
        if not len(block):
            return []
        block = in_fold_order(block)
        rows = ZarrRows.with_values(f"{self.folder}/{secrets.token_hex(8)}", block)
        replace(rows, url=f"{rows.url}/own").codes.write(0, block.codes)
        for f, labels in enumerate(block.labels.lists):
            storage.write(f"{rows.url}/own/labels-{f}", [labels.to_frame().write_ipc(None).getbuffer()])
        folds = np.bincount(block.folds if block.folds is not None else np.zeros(len(block), "u1"), minlength=GROUPS)
        return [(rows, Contents(folds.tolist(), rows.dtype, rows.chunk_rows))]

    def merge(self, states: list[list[Copied]]) -> list[Copied]:
        return chained(states)


class _FurtherLabels(Reducer[Labels]):
    """The moments keep the factors' labels, but not these."""

    def of(self, block: Block) -> Labels:
        return block.further_labels

    def merge(self, states: list[Labels]) -> Labels:
        return Labels.union(states)


def _share_codes(labels: Labels, neighbours: Sequence[ZarrRows]) -> None:
    """Complete these arrays, with codes that point into `labels`."""
    own = []
    for rows in neighbours:
        files = (storage.read(f"{rows.url}/own/labels-{f}") for f in range(rows.layout.code_width))
        own.append(Labels([pl.read_ipc(content).to_series() for content in files]))
    union = Labels.union(own)
    for rows, lists in zip(neighbours, own):
        codes = replace(rows, url=f"{rows.url}/own").codes.read(0)
        rows.with_codes(labels.recode(union.recode(codes, lists), union))


def copy_of(source: SourceDataset, folder: str) -> StoredDataset:
    """The copy is made in the source's first pass, and takes over the moments and the sample from it."""
    copied, clusters = source.summarise(_Copy(folder), _FurtherLabels())
    labels = source.moments.basis.labels
    if clusters.lists:
        labels = Labels([*labels.lists, *clusters.lists])
    stores = [rows for rows, _ in copied]
    tasks = [stores[i : i + NEIGHBOURS] for i in range(0, len(stores), NEIGHBOURS)]
    source.engine.map(functools.partial(_share_codes, labels), tasks)
    drops = [StoredDrop(rows.url, "a copy", rows.layout, contents, False, labels) for rows, contents in copied]
    copy = StoredDataset(Pool(source.design, source.engine, drops, source.limit, folds=source.folds))
    copy.sample = source.sample or copy.sample
    copy.drawn = source.drawn
    copy.tally = source.tally
    return copy
