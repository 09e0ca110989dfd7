"""Absorbed effects: the mergeable sums that a fit needs of them, and their values in a prediction."""

import functools
import io
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from lrpipe.arrays import Array
from lrpipe.linalg.basis import Basis
from lrpipe.linalg.block import Block
from lrpipe.linalg.keyed import Groups, Keyed, KeyIndex

REPEATS = 3  # rows for each possible cell, from which equal cells are worth summing
_indexing = threading.Lock()


@dataclass(frozen=True, eq=False)
class Cells:
    """Combinations of levels, as one block has them. They may repeat."""

    keys: tuple[Array, ...]  # for each effect (cells,), in the narrowest type that holds them
    weights: Array  # (cells,), or empty for all ones
    discount: float = 1.0

    @classmethod
    def of(cls, groups: Sequence[Groups], weights: Array) -> "Cells":
        codes = [each.codes for each in groups]
        sizes = [len(each.keys) for each in groups]
        if REPEATS * math.prod(sizes) < len(codes[0]):
            sums = np.bincount(np.ravel_multi_index(codes, sizes), weights if len(weights) else None)
            codes = list(np.unravel_index(np.flatnonzero(sums), sizes))
            weights = sums[sums != 0].astype(np.float64)
        narrow = (each.keys.astype(np.min_scalar_type(each.keys.max(initial=0))) for each in groups)
        return cls(tuple(keys.take(own) for keys, own in zip(narrow, codes)), weights)

    def __len__(self) -> int:
        return len(self.keys[0])

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (*self.keys, self.weights))

    def weights_or_ones(self) -> Array:
        return self.weights * self.discount if len(self.weights) else np.full(len(self), self.discount)


@dataclass(frozen=True, eq=False)
class LevelSums:
    """What moments have besides, if the rows have absorbed effects."""

    levels: tuple[Keyed, ...]  # for each effect: Σ weight × row over the basis, and then the count of rows
    cells: list[Cells]  # none for a single effect

    @classmethod
    def of(cls, block: Block, basis: Basis, weights: Array) -> "LevelSums":
        groups = [Groups.of(block, column) for column in block.layout.effects]
        factors = weights if len(weights) else np.ones(len(block))
        levels = (Keyed(g.keys, basis.sums_by_code(block, g.codes, len(g.keys), factors), g.labels) for g in groups)
        return cls(tuple(levels), [Cells.of(groups, weights)] if len(groups) > 1 and len(block) else [])

    def moved(self, own: Basis, basis: Basis) -> "LevelSums":
        """From its `own` basis to another, which has all the columns that its rows use."""
        columns = np.append(own.columns_in(basis), basis.size)
        is_same = np.array_equal(columns, np.arange(basis.size + 1))
        if is_same and np.array_equal(own.shift, basis.shift):
            return self
        levels = []
        for each in self.levels:
            sums = each.sums.copy()
            own.move_shift(basis.shift, sums.T)
            if not is_same:
                placed = np.zeros((len(sums), basis.size + 1))
                placed[:, columns[columns >= 0]] = sums[:, columns >= 0]
                sums = placed
            levels.append(replace(each, sums=sums))
        return replace(self, levels=tuple(levels))

    def scaled(self, discount: float) -> "LevelSums":
        factors = np.append(np.full(self.levels[0].sums.shape[1] - 1, discount), 1)
        levels = tuple(replace(each, sums=each.sums * factors) for each in self.levels)
        return LevelSums(levels, [replace(each, discount=each.discount * discount) for each in self.cells])

    @staticmethod
    def sum(many: Sequence["LevelSums"]) -> "LevelSums":
        """Of those that share a basis."""
        levels = tuple(Keyed.sum(own) for own in zip(*(each.levels for each in many)))
        return LevelSums(levels, [cells for each in many for cells in each.cells])

    def to_arrays(self, prefix: str) -> dict[str, Any]:
        arrays: dict[str, Array] = {}
        for e, each in enumerate(self.levels):
            arrays |= {f"{prefix}{e}.keys": each.keys, f"{prefix}{e}.sums": each.sums}
            if each.labels is not None:
                arrays[f"{prefix}{e}.labels"] = np.frombuffer(each.labels.to_frame().write_ipc(None).getbuffer(), "u1")
            if self.cells:
                arrays[f"{prefix}{e}.cells"] = np.concatenate([cells.keys[e] for cells in self.cells])
        is_plain = all(not len(cells.weights) and cells.discount == 1 for cells in self.cells)
        weights = np.empty(0) if is_plain else np.concatenate([cells.weights_or_ones() for cells in self.cells])
        return arrays | {f"{prefix}weights": weights}

    @classmethod
    def from_arrays(cls, effects: int, arrays: dict[str, Array], prefix: str) -> "LevelSums":
        levels = []
        for name in (f"{prefix}{e}" for e in range(effects)):
            labels = pl.read_ipc(arrays[f"{name}.labels"].tobytes()).to_series() if f"{name}.labels" in arrays else None
            levels.append(Keyed(arrays[f"{name}.keys"], arrays[f"{name}.sums"], labels))
        keys = tuple(arrays[name] for e in range(effects) if (name := f"{prefix}{e}.cells") in arrays)
        return cls(tuple(levels), [Cells(keys, arrays[f"{prefix}weights"])] if keys else [])


@dataclass(frozen=True, eq=False)
class Effect:
    """One absorbed effect. Its values average 0 over the training rows, and a new level gets that."""

    keys: Array  # (levels,)
    values: Array  # (levels,)
    rows: Array  # (levels,)
    labels: pl.Series | None  # as in `Keyed`

    @property
    def index(self) -> KeyIndex:
        with _indexing:  # so that threads build it once
            return self._index

    @functools.cached_property
    def _index(self) -> KeyIndex:
        return KeyIndex(self.keys)

    def places(self, block: Block, column: int) -> Array:
        """(rows,): each one's level, or -1."""
        keys = block.labels.keys(column)
        codes = block.codes[:, column]
        return self.index.places(keys[codes]) if len(keys) > len(codes) else self.index.places(keys).take(codes)

    def at(self, places: Array) -> Array:
        return np.where(places >= 0, self.values.take(places), 0.0) if len(self.keys) else np.zeros(len(places))

    @property
    def levels(self) -> pl.Series:
        numbers = pl.Series(self.keys).cast(pl.String)
        return numbers if self.labels is None else self.labels.fill_null(numbers)

    def to_bytes(self) -> bytes:
        """A compressed Arrow file."""
        columns = {"key": self.keys, "estimate": self.values, "rows": self.rows}
        frame = pl.DataFrame(columns | ({} if self.labels is None else {"label": self.labels}))
        return frame.write_ipc(None, compression="zstd").getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Effect":
        frame = pl.read_ipc(io.BytesIO(content))
        keys = frame["key"].cast(pl.UInt64).to_numpy(writable=True)
        return cls(
            keys, frame["estimate"].to_numpy(), frame["rows"].to_numpy(), frame.get_column("label", default=None)
        )


def added_squares(effects: Sequence[Effect], sums: LevelSums, theta: Array) -> float:
    """What the effects add to the weighted sum of (row · theta)² over the rows of `sums`."""
    total = 0.0
    for effect, levels in zip(effects, sums.levels):
        values = effect.at(effect.index.places(levels.keys))
        total += 2 * values @ (levels.sums[:, :-1] @ theta) + (0 if sums.cells else values**2 @ levels.sums[:, 0])
    for cells in sums.cells:
        values = np.sum([effect.at(effect.index.places(keys)) for effect, keys in zip(effects, cells.keys)], axis=0)
        total += values**2 @ cells.weights_or_ones()
    return float(total)
