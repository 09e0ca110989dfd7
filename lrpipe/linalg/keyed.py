"""Rows of numbers by 64-bit key, for groups so many that their labels are slow to match."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from lrpipe.arrays import Array
from lrpipe.kernels import keys as kernels
from lrpipe.kernels.keys import HASHED
from lrpipe.linalg.block import Block
from lrpipe.linalg.labels import factorise

_MIXER = np.uint64(0xBF58476D1CE4E5B9)


class KeyIndex:
    """Finds keys among some distinct ones."""

    def __init__(self, keys: Array) -> None:
        self._keys = keys
        self._table = np.full(2 << (len(keys) * 3 // 4).bit_length(), -1, np.int32)
        kernels.fill_table(keys, self._table)

    def places(self, wanted: Array) -> Array:
        """-1 for those that it lacks."""
        out = np.empty(len(wanted), np.int32)
        kernels.look_up(wanted.astype(np.uint64, copy=False), self._keys, self._table, out)
        return out


class Groups(NamedTuple):
    """The rows of a block by their level in one column of codes, or in several."""

    keys: Array  # (groups,), distinct
    codes: Array  # (rows,), int32
    labels: pl.Series | None = None  # of one column, unless every key is its own label

    @classmethod
    def of(cls, block: Block, column: int) -> "Groups":
        codes = np.ascontiguousarray(block.codes[:, column])
        keys = block.labels.keys(column)
        labels = block.labels.lists[column]
        if len(keys) > len(codes):
            codes, distinct = factorise(pl.Series(codes))
            used = distinct.to_numpy()
        else:
            is_used = np.zeros(len(keys), bool)
            is_used[codes] = True
            used = np.flatnonzero(is_used)
            codes = codes if len(used) == len(keys) else (np.cumsum(is_used, dtype=np.int32) - 1).take(codes)
        keys = keys[used]
        return cls(keys, np.array(codes), labels.gather(used) if keys.max(initial=0) >= HASHED else None)

    def crossed(self, other: "Groups") -> "Groups":
        codes, pairs = factorise(pl.Series(self.codes.astype(np.int64) * len(other.keys) + other.codes))
        own, theirs = np.divmod(pairs.to_numpy(), max(len(other.keys), 1))
        mixed = self.keys[own] * _MIXER
        return Groups((mixed ^ mixed >> np.uint64(32)) * _MIXER + other.keys[theirs], np.array(codes))


def united(many: Sequence[Array]) -> tuple[Array, list[Array]]:
    """The distinct keys in order of first appearance, and the places among those of each array's."""
    codes, keys = factorise(pl.Series(np.concatenate(many)))
    return keys.to_numpy(writable=True), np.split(codes, np.cumsum([len(each) for each in many[:-1]]))


@dataclass(frozen=True, eq=False)
class Keyed:
    keys: Array  # (groups,), distinct
    sums: Array  # (groups, any)
    labels: pl.Series | None = None  # as in `Groups`; null for a key that is its own label

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.sums.nbytes + (0 if self.labels is None else int(self.labels.estimated_size()))

    @staticmethod
    def sum(many: Sequence["Keyed"]) -> "Keyed":
        if len(many) == 1:
            return many[0]
        keys, places = united([each.keys for each in many])
        sums = np.zeros((len(keys), many[0].sums.shape[1]))
        for each, own in zip(many, places):
            kernels.add_rows_at(each.sums, own, sums)
        labelled = [(each.labels, own) for each, own in zip(many, places) if each.labels is not None]
        if not labelled:
            return Keyed(keys, sums)
        labels = pl.concat([*(each for each, _ in labelled), pl.Series([None], dtype=pl.String)])
        sources = np.full(len(keys), len(labels) - 1)
        sources[np.concatenate([own for _, own in labelled])] = np.arange(len(labels) - 1)
        return Keyed(keys, sums, labels.gather(sources))
