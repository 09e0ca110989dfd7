"""The labels behind category codes, and how codes move from one set of labels to another."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from lrpipe import limits
from lrpipe.arrays import Array
from lrpipe.errors import InputError
from lrpipe.kernels.keys import fill_keys, number_in_order
from lrpipe.kernels.sampling import hash_text

MANY_VALUES = 100_000  # from so many integers, a table by value pays for loading its kernel
SPARSEST = 4  # entries of that table for each value


def factorise(values: pl.Series) -> tuple[Array, pl.Series]:
    """A code for each value, and the distinct values in order of first appearance."""
    if (
        len(values) >= MANY_VALUES
        and values.dtype.is_integer()
        and values.dtype != pl.Int128
        and not values.null_count()
    ):
        numbers = values.to_numpy()
        least = numbers.min()
        if (span := int(numbers.max()) - int(least)) < min(SPARSEST * len(values), np.iinfo(numbers.dtype).max):
            codes, firsts = np.empty(len(values), np.int32), np.empty(len(values), np.uint32)
            count = number_in_order((numbers - least).astype(np.uint32), np.zeros(span + 1, np.int32), codes, firsts)
            return codes, values.gather(firsts[:count])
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
        self._keys: dict[int, Array] = {}

    @classmethod
    def from_lists(cls, lists: Sequence[Sequence[str]]) -> "Labels":
        return cls([pl.Series(labels, dtype=pl.String) for labels in lists])

    def to_lists(self) -> list[list[str]]:
        return [labels.to_list() for labels in self.lists]

    @functools.cached_property
    def hashes(self) -> list[Array]:
        """Of each label's text. Unlike those of Polars, they are the same in every release."""
        return [np.fromiter(map(hash_text, labels), np.uint64, len(labels)) for labels in self.lists]

    def keys(self, column: int) -> Array:
        """(labels,): a 64-bit key for each, which is the same in every list and release."""
        if column not in self._keys:
            text = self.lists[column].rechunk().to_arrow(compat_level=pl.CompatLevel.oldest())
            _, offsets, content = text.buffers()
            keys = np.empty(len(text), np.uint64)
            fill_keys(np.frombuffer(offsets, np.int64)[text.offset :], np.frombuffer(content or b"", np.uint8), keys)
            self._keys[column] = keys
        return self._keys[column]

    def __reduce__(self) -> tuple[Any, ...]:
        return Labels, (self.lists,)

    @classmethod
    def union(cls, many: Sequence["Labels"]) -> "Labels":
        distinct = list(dict.fromkeys(many))
        if len(distinct) == 1 or not distinct[0].lists:
            return distinct[0]
        columns = [_united(lists) for lists in zip(*(each.lists for each in distinct))]
        union = cls([labels for _, labels in columns])
        for i, each in enumerate(distinct):
            each._maps[union] = [maps[i] for maps, _ in columns]
        return union

    def beginning_with(self, first: "Labels") -> "Labels":
        """With those lists in place of its leading ones."""
        labels = Labels([*first.lists, *self.lists[len(first.lists) :]])
        labels._keys = {column: keys for column, keys in list(self._keys.items()) if column >= len(first.lists)}
        return labels

    def recode(self, codes: Array, old: "Labels") -> Array:
        """Codes that point into `old`, made to point into these labels. Further columns stay as they are."""
        if old is self:
            return codes
        recoded = codes.copy()
        for column, mapping in enumerate(old.maps_to(self)):
            recoded[:, column] = np.append(mapping, np.int32(-1)).take(codes[:, column])  # -1 stays -1
        return recoded

    def maps_to(self, other: "Labels") -> list[Array]:
        """For each of the columns that `other` has, the code there of each label here, or -1."""
        if other not in self._maps:
            self._maps[other] = [_find(ours, theirs) for ours, theirs in zip(self.lists, other.lists)]
        return self._maps[other]


def _united(lists: Sequence[pl.Series]) -> tuple[list[Array], pl.Series]:
    """The labels of all the lists in order of first appearance, and where each list's stand among them."""
    longest = max(lists, key=len)
    if all(each.equals(longest.head(len(each))) for each in lists):  # as in the batches of one row group
        return [np.arange(len(each), dtype=np.int32) for each in lists], longest
    codes, labels = factorise(pl.concat(lists))
    return [part.copy() for part in np.split(codes, np.cumsum([len(each) for each in lists[:-1]]))], labels


def _find(labels: pl.Series, among: pl.Series) -> Array:
    if labels is among:
        return np.arange(len(labels), dtype=np.int32)
    codes = factorise(pl.concat([among, labels]))[0][len(among) :]
    return np.where(codes < len(among), codes, np.int32(-1))
