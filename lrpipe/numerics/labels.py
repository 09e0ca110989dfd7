"""The labels behind category codes, and how codes move from one set of labels to another."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from lrpipe.numerics.arrays import Array
from lrpipe.runtime import limits
from lrpipe.runtime.errors import InputError


def factorise(values: pl.Series) -> tuple[Array, pl.Series]:
    """A code for each value, and the distinct values in order of first appearance."""
    encoded = values.rechunk().to_arrow().dictionary_encode("encode")
    return np.from_dlpack(encoded.indices), pl.Series(encoded.dictionary)


class Labels:
    """One list of distinct labels for each column of codes."""

    def __init__(self, lists: Sequence[pl.Series] = ()) -> None:
        self.lists = tuple(lists)
        self.sizes = [len(labels) for labels in self.lists]
        if max(self.sizes, default=0) > limits.LEVELS:
            raise InputError(
                f"A categorical column has over {limits.LEVELS:,} levels, which is the limit. "
                "It is probably an identifier: leave it out."
            )
        self._maps: weakref.WeakKeyDictionary[Labels, list[Array]] = weakref.WeakKeyDictionary()

    @classmethod
    def from_lists(cls, lists: Sequence[Sequence[str]]) -> "Labels":
        return cls([pl.Series(labels, dtype=pl.String) for labels in lists])

    def to_lists(self) -> list[list[str]]:
        return [labels.to_list() for labels in self.lists]

    def __reduce__(self) -> tuple[Any, ...]:
        return Labels, (self.lists,)

    @classmethod
    def union(cls, many: Sequence["Labels"]) -> "Labels":
        distinct = list(dict.fromkeys(many))
        if len(distinct) == 1 or not distinct[0].lists:
            return distinct[0]
        columns = [factorise(pl.concat(lists)) for lists in zip(*(each.lists for each in distinct))]
        union = cls([labels for _, labels in columns])
        starts = np.cumsum([[0] * len(columns), *(each.sizes for each in distinct)], axis=0)
        for each, start, stop in zip(distinct, starts, starts[1:]):
            each._maps[union] = [codes[a:b].copy() for (codes, _), a, b in zip(columns, start, stop)]
        return union

    def maps_to(self, other: "Labels") -> list[Array]:
        """For each of the columns that `other` has, the code there of each label here, or -1."""
        if other not in self._maps:
            self._maps[other] = [_find(ours, theirs) for ours, theirs in zip(self.lists, other.lists)]
        return self._maps[other]


def _find(labels: pl.Series, among: pl.Series) -> Array:
    if labels is among:
        return np.arange(len(labels), dtype=np.int32)
    codes = factorise(pl.concat([among, labels]))[0][len(among) :]
    return np.where(codes < len(among), codes, np.int32(-1))
