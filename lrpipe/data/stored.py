"""A data set of stored rows: Dask arrays over the Zarr chunks of some drops."""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from lrpipe.compute import progress, storage
from lrpipe.compute.memory import CHUNK_TASK_BYTES
from lrpipe.data.dask_arrays import RowArrays, StoredBlock, block_tasks, in_blocks
from lrpipe.data.dataset import Dataset, Folds
from lrpipe.data.pool import HELD_OUT, TRAINING, Pool
from lrpipe.data.reducers import ByFold, RandomRows, Reducer
from lrpipe.design.encoder import Tally
from lrpipe.linalg.block import Block
from lrpipe.linalg.labels import Labels

if TYPE_CHECKING:
    import dask.array as da

S = TypeVar("S")


class LazyBlock(NamedTuple):
    read: Callable[[], Block]
    rows: int


def _state_of(reducer: Reducer[S], block: Block) -> S:
    state = reducer.of(block)
    progress.advance(len(block))
    return state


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
        """Whole folds have their moments in the pool."""
        if self._folds is None and (self._start, self._stop) == (0, 1):
            self._folds = {fold: each for fold, each in self.pool.folds.items() if fold in self._selected}
        elif self._folds is None:
            self._folds = self.reduce("Moments", ByFold(self.moments_of)) if self.rows else {}
            self.passes = 0
        return self._folds

    @functools.cached_property
    def sample(self) -> Block:  # type: ignore[override]
        return self.pool.sample(HELD_OUT if self._selected == HELD_OUT else TRAINING).block

    def _draw(self, share: float) -> list[Block]:
        if not self.pool.is_shuffled:
            return super()._draw(share)
        return self.between(0.0, share).reduce("Sampling", RandomRows(1.0))

    @functools.cached_property
    def _stored(self) -> list[StoredBlock]:
        return in_blocks(self.pool.slices(self._selected, self._start, self._stop), self.design.layout)

    @functools.cached_property
    def _blocks(self) -> Sequence[Any]:
        return block_tasks(self._stored, self.design.layout)

    def reduce(self, label: str, reducer: Reducer[S]) -> S:
        """A block-wise reduction of the Dask arrays."""
        self.passes += 1
        state_of = functools.partial(_state_of, reducer)
        with progress.activity(label, self.rows):
            if not self._stored:
                return state_of(Block.empty(self.design.layout))
            if len(self._stored) == 1 and self._is_mapped:  # too little to repay importing dask.array
                return state_of(self._stored[0].block())
            task_bytes = max(CHUNK_TASK_BYTES, reducer.task_bytes)
            return self.engine.reduce_nodes(state_of, self._blocks, reducer.merge, task_bytes)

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
        pairs = zip(stored, block_tasks(stored, self.design.layout))
        by_drop = itertools.groupby(pairs, lambda pair: pair[0].slices[0].drop)
        return [[LazyBlock(task, block.rows) for block, task in own] for _, own in by_drop]

    def arrays(self, labels: Labels) -> "tuple[da.Array, da.Array]":
        """For users: the features and the target as float64, and the factors' codes into `labels`."""
        import dask.array as da

        layout = self.design.layout
        if not self._stored:
            return da.empty((0, layout.numeric)), da.empty((0, layout.factors), dtype="int32")
        arrays = RowArrays(self._stored, layout)
        values = arrays.values[:, : layout.numeric].map_blocks(functools.partial(np.asarray, dtype="f8"), dtype="f8")
        return values, arrays.codes_into(labels)
