"""Encoded rows, as every pass sees them."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lrpipe import limits
from lrpipe.arrays import Array
from lrpipe.errors import InputError
from lrpipe.kernels.panels import Columns, Panels, down_columns, extremes_of, joined, located, taken
from lrpipe.kernels.tiles import scatter_columns, scatter_rows, widen_extremes
from lrpipe.linalg.labels import Labels

BLOCK_CELLS = 2_800_000


def block_rows(columns: int) -> int:
    """Rows per block: enough to repay Python's overhead, in about 11 MB of float32."""
    rows = min(max(BLOCK_CELLS // max(columns, 1), 8192 if columns <= 2048 else 1024), 262_144)
    return rows // 1024 * 1024 + 80  # columns a power of two apart would share cache sets


class UnexpectedRows(InputError):
    """Rows do not fit the model that was made for them. Kernels check no index, so these must not reach one."""

    @classmethod
    def having(cls, what: str) -> "UnexpectedRows":
        return cls(f"Some rows have {what}, so the data changed while it was being read. Try again once it is still.")


class Layout(NamedTuple):
    """Where each role stands among a block's columns. Nothing else may assume a position.

    The values hold the features, the target, and then the weight, the factors' multipliers, the
    offset and the period if there are any. The codes hold the factors, the absorbed effects and the clusters.
    """

    features: int  # how many numeric terms there are
    multipliers: tuple[int, ...] = ()  # per factor, the column that multiplies its levels, or -1
    weight: int = -1  # the column of weights, or -1
    clustered: int = 0  # in how many ways
    offset: int = -1  # the column that is added to every prediction, or -1
    period: int = -1  # the column that a backtest cuts into periods, or -1
    absorbed: int = 0  # how many effects

    @classmethod
    def of(
        cls, features: int, multiplied: Sequence[bool], weighted: bool, clustered: int, offset: bool = False
    ) -> "Layout":
        """`multiplied` says for each factor whether a number multiplies it."""
        further = itertools.count(features + 1)
        weight = next(further) if weighted else -1
        multipliers = tuple(next(further) if each else -1 for each in multiplied)
        return cls(features, multipliers, weight, clustered, next(further) if offset else -1)

    @property
    def target(self) -> int:
        return self.features

    @property
    def numeric(self) -> int:
        """How many leading columns the moments cover: the features and the target."""
        return self.features + 1

    @property
    def factors(self) -> int:
        return len(self.multipliers)

    @property
    def cluster(self) -> int:
        """The first such column among the codes."""
        return self.factors + self.absorbed

    @property
    def effects(self) -> range:
        """The columns of the absorbed ones."""
        return range(self.factors, self.cluster)

    @property
    def weighted(self) -> bool:
        return self.weight >= 0

    @property
    def width(self) -> int:
        return max(self.target, self.weight, self.offset, self.period, *self.multipliers) + 1

    @property
    def code_width(self) -> int:
        return self.cluster + self.clustered

    def row_bytes(self, itemsize: int) -> int:
        return itemsize * self.width + 4 * self.code_width

    @property
    def multiplier_array(self) -> Array:
        return np.array(self.multipliers, dtype=np.int64)


@dataclass(frozen=True, eq=False)
class Block:
    layout: Layout
    panels: Panels  # (rows, layout.width) in all, NaN where missing
    codes: Array  # (rows, layout.code_width), int32; -1 is a level that `labels` lacks
    labels: Labels
    discount: float = 1.0  # multiplies every weight
    folds: Array | None = None  # (rows,): each row's fold, or the held-out group, where the rows are split

    def __len__(self) -> int:
        return len(self.codes)

    @functools.cached_property
    def values(self) -> Array:
        """As one matrix, which is a copy unless there is one panel."""
        return joined(self.panels)

    def by_row(self) -> Array:
        """As one row-major matrix."""
        self.check_shape(self.layout.width, 0)
        if len(self.panels) == 1:
            return np.ascontiguousarray(self.values)
        out = np.empty((len(self), self.layout.width), widest([self]))
        scatter_columns(self.columns, np.arange(len(self), dtype=np.int32), out)
        return out

    @property
    def columns(self) -> Columns:
        return located(self.panels)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.panels, self.codes))

    def column(self, position: int) -> Array:
        for panel in self.panels:
            if position < panel.shape[1]:
                return panel[:, position]
            position -= panel.shape[1]
        raise IndexError(position)

    @property
    def target(self) -> Array:
        return self.column(self.layout.target)

    @property
    def offset(self) -> Array | float:
        return self.column(self.layout.offset) if self.layout.offset >= 0 else 0.0

    def reweighted(self, target: Array, weights: Array) -> "Block":
        """The same features with this target and these weights, and no offset."""
        panels = []
        first = 0
        for panel in self.panels:
            at = self.layout.target - first
            first += panel.shape[1]
            panels += [panel[:, :at], target[:, None], panel[:, at + 1 :]] if 0 <= at < panel.shape[1] else [panel]
        layout = self.layout._replace(weight=first, offset=-1)
        kept = (panel for panel in panels if panel.shape[1])
        return replace(self, layout=layout, panels=(*kept, weights[:, None]), discount=1.0)

    @property
    def further_labels(self) -> Labels:
        """Those of the codes that follow the factors'."""
        return Labels(self.labels.lists[self.layout.factors :])

    @functools.cached_property
    def extremes(self) -> Array:
        """(3, layout.width): each column's minimum, maximum and count of missing values."""
        if len(self.panels) == 1:
            return extremes_of(self.values)
        columns = self.columns
        found = np.repeat([[np.inf], [-np.inf], [0]], len(columns.places), axis=1)
        widen_extremes(columns, found)  # one call, since many threads would queue for the GIL between NumPy's
        return found

    @functools.cached_property
    def _code_ranges(self) -> tuple[Array, Array]:
        """Each column's least code, or 0 if that is less, and its greatest, or -1."""
        return down_columns(np.minimum, self.codes, 0), down_columns(np.maximum, self.codes, -1)

    def check_shape(self, width: int, code_width: int) -> None:
        """Refuse unless there are this many columns of floats and of codes, or more, all of one length."""
        whole = all(len(panel) == len(self) and panel.dtype in (np.float32, np.float64) for panel in self.panels)
        if not whole or sum(panel.shape[1] for panel in self.panels) < width or self.codes.shape[1] < code_width:
            raise UnexpectedRows.having("other columns than the model")

    def check_codes(self, sizes: Sequence[int], least: int = 0) -> None:
        """Refuse unless the leading columns of codes lie from `least` to below their `sizes`."""
        if sizes:
            low, high = self._code_ranges
            if (low[: len(sizes)] < least).any() or (high[: len(sizes)] >= sizes).any():
                raise UnexpectedRows.having("a level that the first pass did not see")

    def first_out_of_range(self, among: Array | bool = True) -> tuple[int, int] | None:
        """The row and column of a value past the limit on magnitude, or of a negative weight."""
        low, high, _ = self.extremes
        floors = np.where(np.arange(len(low)) == self.layout.weight, 0, -limits.MAGNITUDE)
        for j in np.flatnonzero((low < floors) | (high > limits.MAGNITUDE)).tolist():
            column = self.column(j).astype(np.float64)
            if len(rows := np.flatnonzero(among & ((column < floors[j]) | (column > limits.MAGNITUDE)))):
                return int(rows[0]), j
        return None

    @functools.cached_property
    def weights(self) -> Array:
        """(rows,), or empty if every row has weight 1, which kernels take as their cue to skip them."""
        if self.layout.weighted:
            return self.column(self.layout.weight).astype(np.float64) * self.discount
        return np.full(0 if self.discount == 1 else len(self), self.discount)

    def weights_or_ones(self) -> Array:
        return self.weights if len(self.weights) else np.ones(len(self))

    def slice(self, start: int, stop: int) -> "Block":
        panels = tuple(panel[start:stop] for panel in self.panels)
        folds = None if self.folds is None else self.folds[start:stop]
        return replace(self, panels=panels, codes=self.codes[start:stop], folds=folds)

    def copy(self) -> "Block":
        """The same rows, no longer tied to a mapped file."""
        return replace(self, panels=(self.values.copy(),), codes=self.codes.copy())

    def take(self, rows: Array) -> "Block":
        codes = self.codes.take(rows, axis=0) if self.codes.size else np.empty((len(rows), self.codes.shape[1]), "i4")
        panels = tuple(taken(panel, rows) for panel in self.panels)
        return replace(self, panels=panels, codes=codes, folds=None if self.folds is None else self.folds[rows])

    def recoded(self, labels: Labels) -> "Block":
        """The same rows, with codes that point into `labels`."""
        if labels is self.labels or not labels.lists:
            return self
        codes = labels.recode(self.codes, self.labels)
        if len(labels.lists) < len(self.labels.lists):
            labels = self.labels.beginning_with(labels)
        return replace(self, codes=codes, labels=labels)

    def compacted(self) -> "Block":
        """The same rows as one panel, with only the labels that they use."""
        codes = np.empty_like(self.codes)
        lists = []
        for f, labels in enumerate(self.labels.lists):
            used, codes[:, f] = np.unique(self.codes[:, f], return_inverse=True)
            lists.append(labels.gather(used))
        return replace(self, panels=(self.values,), codes=codes, labels=Labels(lists))

    @staticmethod
    def join(blocks: Sequence["Block"]) -> "Block":
        """The rows of all the blocks. Their discounts and folds do not carry over."""
        labels = Labels.union([block.labels for block in blocks])
        codes = np.concatenate([block.recoded(labels).codes for block in blocks])
        return Block(blocks[0].layout, (np.concatenate([block.values for block in blocks]),), codes, labels)

    @staticmethod
    def concatenate(blocks: Sequence["Block"]) -> "Block":
        """As `join`, with their folds, and with their discounts as weights."""
        folds = [block.folds for block in blocks if block.folds is not None]
        whole = replace(Block.join(blocks), folds=np.concatenate(folds) if folds else None)
        if all(block.discount == 1 for block in blocks):
            return whole
        return whole.weighted(np.concatenate([block.weights_or_ones() for block in blocks]))

    def weighted(self, weights: Array) -> "Block":
        """With these weights in place of any of its own."""
        layout = self.layout._replace(weight=self.layout.width)
        return replace(self, layout=layout, panels=(*self.panels, weights[:, None]), discount=1.0)

    def place(self, blocks: Iterable["Block"], places: Array) -> None:
        """Fill this block: the nth row of `blocks` goes to `places[n]`."""
        done = 0
        for block in blocks:
            where = places[done : done + len(block)]
            done += len(block)
            block.check_shape(self.layout.width, self.layout.code_width)
            if len(where) < len(block) or block.layout != self.layout:
                raise UnexpectedRows.having("no place among those that were counted")
            if len(block.panels) == 1 and block.values.flags.c_contiguous:
                scatter_rows(block.values, where, self.values)
            else:
                scatter_columns(block.columns, where, self.values)
            if self.codes.size:
                scatter_rows(block.recoded(self.labels).codes, where, self.codes)

    @staticmethod
    def blank(layout: Layout, rows: int, dtype: str, labels: Labels) -> "Block":
        values = np.empty((rows, layout.width), dtype)
        return Block(layout, (values,), np.empty((rows, layout.code_width), "i4"), labels)

    @staticmethod
    def empty(layout: Layout) -> "Block":
        return Block.blank(layout, 0, "float32", Labels.from_lists([[]] * layout.code_width))


def widest(blocks: Iterable[Block]) -> str:
    """The type that holds the values of all the blocks."""
    return "float64" if any(panel.itemsize == 8 for block in blocks for panel in block.panels) else "float32"


def slices(blocks: Iterable[Block], columns: int) -> Iterator[Block]:
    """Blocks cut small enough to be expanded into plain matrices."""
    step = max(2 * columns, 200_000 // columns)
    return (block.slice(start, start + step) for block in blocks for start in range(0, len(block), step))
