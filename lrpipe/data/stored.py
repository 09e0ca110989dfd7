"""A data set of stored rows: Dask arrays over the Zarr chunks of some drops."""

import functools
import itertools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from lrpipe.compute import progress, storage
from lrpipe.compute.memory import CHUNK_TASK_BYTES
from lrpipe.data.dask_arrays import LazyBlock, RowArrays, StoredBlock, in_blocks, lazy_blocks, reduce_blocks, state_of
from lrpipe.data.dataset import Dataset, Folds
from lrpipe.data.pool import HELD_OUT, TRAINING, Pool
from lrpipe.data.reducers import ByFold, MomentsOf, Reducer
from lrpipe.design.encoder import Tally
from lrpipe.linalg.block import Block
from lrpipe.linalg.labels import Labels

if TYPE_CHECKING:
    import dask.array as da

S = TypeVar("S")


class StoredDataset(Dataset):
    """The rows of some folds of a pool, between two shares of their stored order, which is random."""

    has_rows = True

    def __init__(self, pool: Pool, folds: Sequence[int] = TRAINING, start: float = 0.0, stop: float = 1.0) -> None:
        super().__init__(pool.design, pool.engine, pool.limit)
        self.pool = pool
        self._selected = tuple(folds)
        self._start = start
        self._stop = stop
        self.rows = int((pool.quotas(stop) - pool.quotas(start))[:, self._selected].sum())
        self.tally = Tally.sum(drop.contents.tally for drop in pool.drops)

    def select(self, folds: Collection[int]) -> "StoredDataset":
        return StoredDataset(self.pool, sorted(folds), self._start, self._stop)

    def between(self, start: float, stop: float) -> "StoredDataset":
        """The rows between two shares of these. Any leading share is a uniform sample."""
        length = self._stop - self._start
        return StoredDataset(self.pool, self._selected, self._start + start * length, self._start + stop * length)

    def head(self, rows: int) -> "StoredDataset":
        """A uniform sample of exactly so many rows, or all."""
        low = 0.0
        high = 1.0
        for _ in range(60 if rows < self.rows else 0):
            middle = (low + high) / 2
            if self.pool.quotas(middle)[:, self._selected].sum() < rows:
                low = middle
            else:
                high = middle
        return self.between(0.0, high)

    @property
    def folds(self) -> Folds:
        """Whole folds have their moments in the pool, unless those were stored under a smaller limit."""
        if self._folds is None:
            is_whole = (self._start, self._stop) == (0, 1)
            known = {fold: each for fold, each in self.pool.folds.items() if fold in self._selected} if is_whole else {}
            self._folds = known if is_whole and not self._could_be_complete(known) else self._read_folds()
        return self._folds

    def _could_be_complete(self, folds: Folds) -> bool:
        if all(each.complete for each in folds.values()) or max(each.used_size for each in folds.values()) > self.limit:
            return False
        labels = Labels.union([each.without_unused_levels().basis.labels for each in folds.values()])
        return sum(labels.sizes) + max(each.basis.dense for each in folds.values()) <= self.limit

    def _read_folds(self) -> Folds:
        folds = self.reduce("Moments", ByFold(MomentsOf(self.limit))) if self.rows else {}
        self.passes = 0
        return folds

    @property
    def sample(self) -> Block:
        return self._sample or self.pool.sample(HELD_OUT if self._selected == HELD_OUT else TRAINING).block

    def summarised_by(self, source: Dataset) -> "StoredDataset":
        """Take the moments, sample and tally of the data set that this one is a copy of."""
        self._folds = self.pool.folds = source.folds
        self._sample = source.sample
        self.tally = source.tally
        return self

    @functools.cached_property
    def _stored(self) -> list[StoredBlock]:
        return in_blocks(self.pool.slices(self._selected, self._start, self._stop), self.design.layout)

    @functools.cached_property
    def _blocks(self) -> "da.Array":
        return RowArrays(self._stored, self.design.layout).blocks()

    def reduce(self, label: str, reducer: Reducer[S]) -> S:
        self.passes += 1
        with progress.activity(label, self.rows):
            if not self._stored or (len(self._stored) == 1 and self._is_mapped):  # too little for a graph to repay
                state: S = state_of(
                    reducer, self._stored[0].block() if self._stored else Block.empty(self.design.layout)
                )
            else:
                state = reduce_blocks(self._blocks, reducer, self.engine, max(CHUNK_TASK_BYTES, reducer.task_bytes))
        return state

    @property
    def _is_mapped(self) -> bool:
        return self.engine.local and not storage.is_remote(self.pool.drops[0].url)

    def hold(self) -> None:
        """Keep the rows in memory or on the workers, if that helps and they fit."""
        if not self._is_mapped:
            self._blocks = self.engine.persist(self._blocks, self.rows * self.design.layout.row_bytes(8))

    @functools.cached_property
    def blocks_by_drop(self) -> list[list[LazyBlock]]:
        """For streaming in another order in each epoch."""
        stored = in_blocks(self.pool.slices(self._selected, self._start, self._stop), self.design.layout, joining=False)
        pairs = zip(stored, lazy_blocks(stored, self.design.layout))
        return [[lazy for _, lazy in own] for _, own in itertools.groupby(pairs, lambda pair: pair[0].slices[0].drop)]

    def arrays(self, labels: Labels) -> "tuple[da.Array, da.Array]":
        """For users: the features and the target as float64, and the factors' codes into `labels`."""
        import dask.array as da

        layout = self.design.layout
        if not self._stored:
            return da.empty((0, layout.numeric)), da.empty((0, layout.factors), dtype="int32")
        arrays = RowArrays(self._stored, layout)
        values = arrays.values[:, : layout.numeric].map_blocks(functools.partial(np.asarray, dtype="f8"), dtype="f8")
        return values, arrays.codes_into(labels)
