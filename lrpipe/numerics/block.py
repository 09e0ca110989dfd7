"""Encoded rows, as every pass sees them."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from lrpipe.numerics.arrays import Array
from lrpipe.numerics.labels import Labels
from lrpipe.numerics.sampling import scatter_rows

BLOCK_CELLS = 2_800_000


def block_rows(columns: int) -> int:
    """Rows per block: enough to repay Python's overhead, few enough to stay near the cache."""
    rows = int(np.clip(BLOCK_CELLS // max(columns, 1), 8192 if columns <= 2048 else 1024, 131_072))
    return rows // 1024 * 1024 + 80  # columns a power of two apart would share cache sets


class Layout(NamedTuple):
    """What the columns of a block mean.

    `values` holds the numeric terms, the target, and then columns that are not terms: the weight
    and the multipliers of factors. `codes` holds the factors, then the cluster if there is one.
    """

    numbers: int  # numeric terms and the target
    scales: tuple[int, ...] = ()  # per factor, the column that multiplies its levels, or -1
    weight: int = -1  # the column of weights, or -1
    clustered: bool = False

    @property
    def width(self) -> int:
        return max(self.numbers - 1, self.weight, *self.scales) + 1

    @property
    def code_width(self) -> int:
        return len(self.scales) + self.clustered

    @property
    def scale_array(self) -> Array:
        return np.array(self.scales, dtype=np.int64)


@dataclass(frozen=True, eq=False)
class Block:
    layout: Layout
    values: Array  # rows × layout.width, float32 or float64, NaN where missing
    codes: Array  # rows × layout.code_width, int32; -1 is a level that `labels` lacks
    labels: Labels
    factor: float = 1.0  # multiplies every weight

    def __len__(self) -> int:
        return len(self.values)

    @property
    def target(self) -> Array:
        return self.values[:, self.layout.numbers - 1]

    @functools.cached_property
    def extremes(self) -> Array:
        """Rows: each column's minimum, maximum and count of missing values."""
        values = self.values
        low, high = _down_columns(np.minimum, values, np.inf), _down_columns(np.fmax, values, -np.inf)
        missing = np.zeros(len(low))
        if len(gaps := np.flatnonzero(np.isnan(low))):
            low = _down_columns(np.fmin, values, np.inf)
            missing[gaps] = [np.count_nonzero(np.isnan(values[:, j])) for j in gaps]
        return np.array([low, high, missing], dtype=np.float64)

    @functools.cached_property
    def weights(self) -> Array:
        """Empty if every row has weight 1, which kernels take as their cue to skip them."""
        if self.layout.weight >= 0:
            return self.values[:, self.layout.weight].astype(np.float64) * self.factor
        return np.full(0 if self.factor == 1 else len(self), self.factor)

    def weights_or_ones(self) -> Array:
        return self.weights if len(self.weights) else np.ones(len(self))

    def slice(self, start: int, stop: int) -> "Block":
        return replace(self, values=self.values[start:stop], codes=self.codes[start:stop])

    def take(self, rows: Array) -> "Block":
        by_column = self.values.flags.f_contiguous
        values = self.values.T.take(rows, axis=1).T if by_column else self.values.take(rows, axis=0)
        codes = self.codes.take(rows, axis=0) if self.codes.size else np.empty((len(rows), self.codes.shape[1]), "i4")
        return replace(self, values=values, codes=codes)

    def recoded(self, labels: Labels) -> "Block":
        """The same rows, with codes that point into `labels`."""
        if labels is self.labels or not labels.lists:
            return self
        codes = self.codes.copy()
        for column, mapping in enumerate(self.labels.maps_to(labels)):
            codes[:, column] = mapping.take(self.codes[:, column])
        if len(labels.lists) < len(self.labels.lists):
            labels = Labels([*labels.lists, *self.labels.lists[len(labels.lists) :]])
        return replace(self, codes=codes, labels=labels)

    @staticmethod
    def join(blocks: Sequence["Block"]) -> "Block":
        """The rows of all the blocks. Their weight factors do not carry over."""
        labels = Labels.union([block.labels for block in blocks])
        codes = np.concatenate([block.recoded(labels).codes for block in blocks])
        return Block(blocks[0].layout, np.concatenate([block.values for block in blocks]), codes, labels)

    def place(self, blocks: Iterable["Block"], places: Array) -> None:
        """Fill this block: the nth row of `blocks` goes to `places[n]`."""
        done = 0
        for block in blocks:
            where, done = places[done : done + len(block)], done + len(block)
            scatter_rows(block.values, where, self.values)
            if self.codes.size:
                scatter_rows(block.recoded(self.labels).codes, where, self.codes)

    @staticmethod
    def blank(layout: Layout, rows: int, dtype: str, labels: Labels) -> "Block":
        return Block(layout, np.empty((rows, layout.width), dtype), np.empty((rows, layout.code_width), "i4"), labels)

    @staticmethod
    def empty(layout: Layout) -> "Block":
        return Block.blank(layout, 0, "float32", Labels.from_lists([[]] * layout.code_width))


def widest(blocks: Iterable[Block]) -> str:
    """The type that holds the values of all the blocks."""
    return "float64" if any(block.values.itemsize == 8 for block in blocks) else "float32"


def _down_columns(reduction: np.ufunc, values: Array, start: float) -> Array:
    whole, width = len(values) // 64 * 64, values.shape[1]
    if whole and not values.flags.f_contiguous:  # NumPy vectorises along rows, so make them long
        folded = reduction.reduce(values[:whole].reshape(-1, 64 * width), axis=0).reshape(64, width)
        values = np.concatenate([folded, values[whole:]])
    reduced: Array = reduction.reduce(values, axis=0, initial=start)
    return reduced


class Part(Protocol):
    """One task's share of the rows. It can be read any number of times, and pickled."""

    @property
    def rows(self) -> int:
        """How many rows it has, or an estimate."""

    def blocks(self) -> Iterator[Block]: ...


@dataclass(frozen=True, eq=False)
class Loaded:
    """A part that is already in memory."""

    held: tuple[Block, ...]

    @classmethod
    def of(cls, blocks: Iterable[Block]) -> "Loaded":
        return cls(tuple(blocks))

    @property
    def rows(self) -> int:
        return sum(map(len, self.held))

    def blocks(self) -> Iterator[Block]:
        return iter(self.held)
