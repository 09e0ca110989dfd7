"""The drops that a model learns from, taken together: their rows, moments and samples."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lrpipe.arrays import Array, as_json, from_json
from lrpipe.compute import storage
from lrpipe.compute.engine import Engine
from lrpipe.data.chunks import READING_BYTES
from lrpipe.data.drop import Slice, StoredDrop, joined, read_slices
from lrpipe.data.grouped import moments_by_group
from lrpipe.data.reducers import Rows, merge_groups
from lrpipe.kernels.sampling import FOLDS, GROUPS, TEST, hash_text
from lrpipe.linalg.block import Block, Layout
from lrpipe.linalg.labels import Labels
from lrpipe.linalg.moments import Moments

TRAINING = tuple(range(FOLDS))
SAMPLE_ROWS = {TRAINING: 20_000, (TEST,): 200_000}
SAMPLE_CELLS = 4_400_000


@dataclass(frozen=True, eq=False)
class Sample:
    """A uniform sample: the leading rows of some groups of every drop."""

    block: Block
    counts: Array  # drops × groups

    def drop_of_rows(self) -> Array:
        return np.repeat(np.arange(len(self.counts)), self.counts.sum(axis=1))

    def cut(self, counts: Array) -> Block:
        """The smaller sample with these counts."""
        starts = np.cumsum(self.counts) - self.counts.ravel()
        offsets = starts - (np.cumsum(counts) - counts.ravel())
        return self.block.take(np.arange(counts.sum()) + np.repeat(offsets, counts.ravel()))


@dataclass(frozen=True, eq=False)
class Totals:
    """All that a retrain needs to know about earlier drops."""

    keys: list[str]
    factors: Array
    groups: list[Moments]
    samples: list[Sample]  # of training rows, and of held-out rows

    def to_arrays(self) -> dict[str, Array]:
        arrays = {"keys": as_json(self.keys), "factors": self.factors}
        for group, moments in enumerate(self.groups):
            arrays |= moments.to_arrays(f"{group}.")
        for side, (block, counts) in enumerate((each.block, each.counts) for each in self.samples):
            named = {"values": block.values, "codes": block.codes, "labels": as_json(block.labels.to_lists())}
            arrays |= {f"{side}.{name}": array for name, array in (named | {"counts": counts}).items()}
        return arrays

    @classmethod
    def from_arrays(cls, layout: Layout, arrays: dict[str, Array]) -> "Totals":
        samples = []
        for side in range(2):
            values, codes, labels, counts = (arrays[f"{side}.{n}"] for n in ("values", "codes", "labels", "counts"))
            samples.append(Sample(Block(layout, (values,), codes, Labels.from_lists(from_json(labels))), counts))
        groups = [Moments.from_arrays(layout, arrays, f"{group}.") for group in range(GROUPS)]
        return cls(from_json(arrays["keys"]), arrays["factors"], groups, samples)


class Pool:
    """Drops in order of arrival. A drop's factor multiplies the weights of its rows."""

    def __init__(self, engine: Engine, drops: Sequence[StoredDrop], factors: Array, limit: int) -> None:
        self.engine, self.drops, self.factors, self.limit = engine, drops, factors, limit
        self.layout = drops[0].layout
        self.counts = np.array([drop.contents.groups for drop in drops])
        # A fixed dither for each drop and group keeps small ones in small samples.
        salts = np.array([hash_text(drop.key) / 2**64 for drop in drops])
        self._dither = (salts[:, None] + np.arange(GROUPS) * 0.6180339887498949) % 1

    @property
    def training_rows(self) -> int:
        return int(self.counts[:, :FOLDS].sum())

    def quotas(self, share: float) -> Array:
        """How many leading rows of each drop's groups make `share` of all. A larger share never takes fewer."""
        return np.asarray(np.minimum(self.counts, self.counts * share + self._dither), np.int64)

    def share_of(self, rows: int) -> float:
        """The share that takes exactly `rows` training rows."""
        low, high = 0.0, 1.0
        for _ in range(60):
            middle = (low + high) / 2
            low, high = (middle, high) if self.quotas(middle)[:, :FOLDS].sum() < rows else (low, middle)
        return high

    def _strips(self, groups: Sequence[int], start: float, stop: float, first: int = 0) -> list[list[Slice]]:
        spans = zip(self.drops, self.factors.tolist(), self.quotas(start).tolist(), self.quotas(stop).tolist())
        return [
            joined([each for g in groups for each in drop.slices(g, starts[g], stops[g], factor)])
            for drop, factor, starts, stops in list(spans)[first:]
        ]

    def rows(self, groups: Sequence[int], start: float = 0.0, stop: float = 1.0) -> Rows:
        """The rows of these groups between two shares of their stored order."""
        mapped = not storage.is_remote(self.drops[0].url)
        return Rows(self.engine, self.layout, self._strips(groups, start, stop), mapped)

    def read_moments(self, groups: Sequence[int], start: float = 0.0, stop: float = 1.0) -> list[Moments]:
        """For each of these groups, the moments of those rows, by reading them."""
        by_drop = list(zip(*(self._strips([group], start, stop) for group in groups)))
        return moments_by_group(by_drop, self.layout, self.limit, self.engine)

    def _reusable(self, earlier: Totals | None) -> Totals | None:
        """Earlier totals serve if their drops are the first of these, weighted in the same proportions."""
        if earlier is None or earlier.keys != [drop.key for drop in self.drops[: len(earlier.keys)]]:
            return None
        ours = self.factors[: len(earlier.keys)]
        return (
            earlier if np.allclose(ours, earlier.factors * ours.max() / earlier.factors.max(), 1e-12, 1e-300) else None
        )

    def moments(self, earlier: Totals | None = None) -> list[Moments]:
        """For each group. Only drops that `earlier` lacks are read."""
        earlier, merged = self._reusable(earlier), []
        if earlier:
            scale = self.factors[: len(earlier.keys)].max() / earlier.factors.max()
            merged.append([moments.scaled(scale) for moments in earlier.groups])
        merge = functools.partial(merge_groups, self.limit)
        if new := list(zip(self.drops, self.factors.tolist()))[len(earlier.keys) if earlier else 0 :]:
            # A tree keeps many drops' moments waiting, so wide ones go into one running total instead.
            tasks = [new] if len(new) == 1 or new[0][0].moments([0])[0].wide else [[each] for each in new]
            merged.append(self.engine.reduce(functools.partial(_total, self.limit), tasks, merge, READING_BYTES))
        groups = merge(merged)
        # Moments stored under a smaller limit may lack products that now fit.
        if all(each.complete for each in groups) or max(each.used_size for each in groups) > self.limit:
            return groups
        levels = sum(Labels.union([each.without_unused_levels().basis.labels for each in groups]).sizes)
        return self.read_moments(range(GROUPS)) if levels + groups[0].basis.dense <= self.limit else groups

    def sample(self, groups: tuple[int, ...], earlier: Sample | None = None) -> Sample:
        most = min(SAMPLE_ROWS[groups], SAMPLE_CELLS // (self.layout.width + self.layout.code_width))
        share = min(1.0, most / max(self.counts[:, groups].sum(), 1))
        counts, known = self.quotas(share)[:, groups], len(earlier.counts) if earlier else 0
        blocks = [earlier.cut(counts[:known])] if earlier else []
        strips = [strip for strip in self._strips(groups, 0.0, share, known) if strip]
        blocks += self.engine.map(_copy_rows, strips, READING_BYTES)
        return Sample(Block.join(blocks) if blocks else Block.empty(self.layout), counts)

    def totals(self, earlier: Totals | None = None) -> Totals:
        known: Sequence[Sample | None] = found.samples if (found := self._reusable(earlier)) else [None, None]
        samples = [self.sample(groups, each) for groups, each in zip(SAMPLE_ROWS, known)]
        return Totals([drop.key for drop in self.drops], self.factors, self.moments(earlier), samples)

    def only(self, keys: set[str]) -> "Pool | None":
        chosen = [i for i, drop in enumerate(self.drops) if drop.key in keys]
        return Pool(self.engine, [self.drops[i] for i in chosen], self.factors[chosen], self.limit) if chosen else None


def _total(limit: int, drops: list[tuple[StoredDrop, float]]) -> list[Moments]:
    weighted = ([moments.scaled(factor) for moments in drop.moments()] for drop, factor in drops)
    return functools.reduce(lambda total, each: merge_groups(limit, [total, each]), weighted)


def _copy_rows(strip: list[Slice]) -> Block:
    return Block.join(list(read_slices(strip)))
