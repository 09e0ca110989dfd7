"""Hashes of a drop's stored rows, which show whether the same rows have come before.

A hash depends on a row's values in float32 and on the text of its labels, so no format or order of rows changes it.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lrpipe.arrays import Array
from lrpipe.data.reducers import Reducer
from lrpipe.kernels.sampling import hash_rows, hash_text
from lrpipe.linalg.block import Block

LEAST_HASHES = 2048
SHARE = 64  # a large drop keeps one hash for this many rows
ALL = 2**64 - 1
TARGETS = 2048  # compared with each other, to see how coarse the target is


@dataclass(frozen=True, eq=False)
class Counts:
    """How many rows have each hash up to `limit`. That is a uniform sample, and of the same rows in every drop."""

    hashes: Array  # (distinct,), sorted
    counts: Array  # (distinct,)
    limit: int = ALL

    @classmethod
    def of(cls, hashes: Array, most: int, rows: int) -> "Counts":
        """The `most` least of these hashes, which are among those of so many rows."""
        limit = min(ALL, 2 * ALL * most // max(rows, 1))
        distinct, counts = np.unique(hashes[hashes <= np.uint64(limit)], return_counts=True)
        if 4 * len(distinct) < len(hashes) * limit / ALL and limit < ALL:  # few rows differ, so more hashes fit
            return cls.of(hashes, most, 0)
        return cls(distinct, counts, limit)._least(most)

    @classmethod
    def sum(cls, many: Sequence["Counts"], most: int) -> "Counts":
        limit = min(each.limit for each in many)
        many = [each.up_to(limit) for each in many]
        hashes, places = np.unique(np.concatenate([each.hashes for each in many]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([each.counts for each in many]), len(hashes))
        return cls(hashes, counts.astype(np.int64), limit)._least(most)

    def _least(self, most: int) -> "Counts":
        return self.up_to(int(self.hashes[most - 1])) if len(self.hashes) > most else self

    def up_to(self, limit: int) -> "Counts":
        stop = np.searchsorted(self.hashes, np.uint64(limit), "right")
        return Counts(self.hashes[:stop], self.counts[:stop], min(limit, self.limit))

    @property
    def rows(self) -> int:
        return int(self.counts.sum())

    def counts_of(self, hashes: Array) -> Array:
        """0 for a hash that it lacks."""
        if not len(self.hashes):
            return np.zeros(len(hashes), np.int64)
        places = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        return np.where(self.hashes[places] == hashes, self.counts[places], 0)

    def less(self, other: "Counts") -> "Counts":
        """The rows that `other` does not account for."""
        own = self.up_to(other.limit)
        left = own.counts - other.counts_of(own.hashes)
        return Counts(own.hashes[left > 0], left[left > 0], own.limit)

    def share_in(self, other: "Counts") -> float:
        """Of these rows, that `other` has too. It is 0 if the sample has none."""
        compared = self.up_to(other.limit).rows
        return 1 - self.less(other).rows / compared if compared else 0.0


@dataclass(frozen=True, eq=False)
class Sketch:
    rows: int
    whole: Counts  # of whole rows
    features: Counts  # of rows without their target
    total: int  # the sum of all rows' hashes, which tells whether two drops have exactly the same rows
    ties: float  # the chance that two rows have the same target

    def to_arrays(self) -> dict[str, Array]:
        arrays = {"rows": np.array(self.rows), "total": np.array(self.total, np.uint64), "ties": np.array(self.ties)}
        for name, each in (("whole", self.whole), ("features", self.features)):
            arrays[f"{name}.hashes"] = each.hashes
            arrays[f"{name}.counts"] = each.counts.astype(np.int32)
            arrays[f"{name}.limit"] = np.array(each.limit, np.uint64)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> "Sketch":
        def counts(name: str) -> Counts:
            return Counts(arrays[f"{name}.hashes"], arrays[f"{name}.counts"], int(arrays[f"{name}.limit"]))

        return cls(
            int(arrays["rows"]), counts("whole"), counts("features"), int(arrays["total"]), float(arrays["ties"])
        )


@functools.cache
def _keys(columns: int) -> Array:
    return np.array([hash_text(str(j)) | 1 for j in range(columns)], np.uint64)


def hashes_of(block: Block) -> Array:
    """(2, rows): the hash of each whole row, and of the row without its target."""
    layout = block.layout
    keys = _keys(layout.width + layout.code_width)
    out = np.zeros((2, len(block)), np.uint64)
    for f, labels in enumerate(block.labels.hashes):
        out[1] += (labels * keys[layout.width + f]).take(block.codes[:, f])
    hash_rows(block.by_row(), keys, layout.target, out)
    return out


@dataclass(frozen=True)
class SketchOf(Reducer[Sketch]):
    rows: int  # of the whole drop

    @property
    def _most(self) -> int:
        return max(LEAST_HASHES, self.rows // SHARE)

    def of(self, block: Block) -> Sketch:
        hashes = hashes_of(block)
        whole, features = (Counts.of(each, self._most, self.rows) for each in hashes)
        repeats = np.unique(block.target[:TARGETS], return_counts=True)[1]
        pairs = repeats.sum() * (repeats.sum() - 1)
        ties = (repeats @ (repeats - 1) + 1) / (pairs + 1)
        return Sketch(len(block), whole, features, int(hashes[0].sum()), float(ties))

    def merge(self, states: list[Sketch]) -> Sketch:
        return replace(
            states[0],
            rows=sum(each.rows for each in states),
            whole=Counts.sum([each.whole for each in states], self._most),
            features=Counts.sum([each.features for each in states], self._most),
            total=sum(each.total for each in states) & ALL,
        )


@dataclass(frozen=True)
class CountsOf(Reducer[Counts]):
    """Of whole rows, as in a sketch but with room for `most` hashes."""

    most: int
    rows: int

    def of(self, block: Block) -> Counts:
        return Counts.of(hashes_of(block)[0], self.most, self.rows)

    def merge(self, states: list[Counts]) -> Counts:
        return Counts.sum(states, self.most)


@dataclass(frozen=True)
class RowsOf(Reducer[Block]):
    """The rows that `wanted` counts, each no more often than it says."""

    wanted: Counts

    def of(self, block: Block) -> Block:
        hashes = hashes_of(block)[0]
        rows = np.flatnonzero(hashes <= np.uint64(self.wanted.limit))
        rows = rows[np.argsort(hashes[rows], kind="stable")]
        hashes = hashes[rows]
        earlier = np.arange(len(rows)) - np.searchsorted(hashes, hashes)  # rows with the same hash
        return block.take(rows[earlier < self.wanted.counts_of(hashes)]).compacted()

    def merge(self, states: list[Block]) -> Block:
        return self.of(Block.join(states))
