"""Stored drops taken together, with the merged moments and samples that spare a retrain from reading them."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lrpipe.arrays import Array, as_json, from_json, pack, unpack
from lrpipe.compute import storage
from lrpipe.compute.engine import Engine, Serial
from lrpipe.compute.memory import CHUNK_TASK_BYTES
from lrpipe.data.dask_arrays import Slice, StoredBlock, block_tasks, in_blocks, slices_of
from lrpipe.data.dataset import Folds, scaled
from lrpipe.data.drop import StoredDrop, pack_folds, unpack_folds
from lrpipe.data.reducers import Budget, ByFold, MomentsOf, accumulated
from lrpipe.design.design import Design
from lrpipe.kernels.sampling import FOLDS, GROUPS, TEST, hash_text
from lrpipe.linalg.block import Block, Layout
from lrpipe.linalg.labels import Labels
from lrpipe.linalg.moments import Moments
from lrpipe.linalg.splines import Splines

TRAINING = tuple(range(FOLDS))
HELD_OUT = (TEST,)
SAMPLE_ROWS = {TRAINING: 20_000, HELD_OUT: 200_000}
SAMPLE_CELLS = 4_400_000
LARGE_DROP = 2_000_000  # rows: a pass over so many is worth all threads
GOLDEN_RATIO = 0.6180339887498949


@dataclass(frozen=True, eq=False)
class Sample:
    """A uniform sample: the leading rows of some folds of every drop."""

    block: Block
    counts: Array  # (drops, folds)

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
    discounts: Array  # (drops,)
    folds: Folds
    samples: dict[tuple[int, ...], Sample]  # of the training rows, and of the held-out ones
    splines: Splines  # that the moments have

    def to_arrays(self) -> dict[str, Array]:
        arrays = {"keys": as_json(self.keys), "factors": self.discounts} | pack_folds(self.folds)
        for side, sample in enumerate(self.samples.values()):
            arrays[f"{side}.values"] = sample.block.values
            arrays[f"{side}.codes"] = sample.block.codes
            arrays[f"{side}.labels"] = as_json(sample.block.labels.to_lists())
            arrays[f"{side}.counts"] = sample.counts
        return arrays

    @classmethod
    def from_arrays(cls, layout: Layout, arrays: dict[str, Array], splines: Splines) -> "Totals":
        samples = {}
        for side, folds in enumerate(SAMPLE_ROWS):
            labels = Labels.from_lists(from_json(arrays[f"{side}.labels"]))
            block = Block(layout, (arrays[f"{side}.values"],), arrays[f"{side}.codes"], labels)
            samples[folds] = Sample(block, arrays[f"{side}.counts"])
        return cls(
            from_json(arrays["keys"]),
            arrays["factors"],
            unpack_folds(layout, arrays, splines=splines),
            samples,
            splines,
        )


class Pool:
    """Drops in order of arrival. A drop's discount multiplies the weights of its rows."""

    def __init__(
        self,
        design: Design,
        engine: Engine,
        drops: Sequence[StoredDrop],
        limit: int,
        discounts: Sequence[float] | None = None,
        earlier: Totals | None = None,
        folds: Folds | None = None,
    ) -> None:
        """`earlier` serve if their drops are the first of these, discounted in the same proportions.

        `folds` are the moments of all the drops, where those are a plain copy and do not keep their own.
        """
        self.design = design
        self.engine = engine
        self.drops = drops
        self.limit = limit
        self.discounts = np.ones(len(drops)) if discounts is None else np.array(discounts)
        self.counts = np.array([drop.contents.groups for drop in drops]).reshape(-1, GROUPS)  # (drops, folds + 1)
        self._earlier = earlier if earlier and self._begins_with(earlier) else None
        self._samples: dict[tuple[int, ...], Sample] = {}
        self._folds = folds
        self.is_shuffled = folds is None
        # A fixed dither for each drop and fold keeps small ones in small samples.
        salts = np.array([hash_text(drop.key) / 2**64 for drop in drops])
        self._dither = (salts[:, None] + np.arange(GROUPS) * GOLDEN_RATIO) % 1

    def _begins_with(self, earlier: Totals) -> bool:
        if earlier.splines != self.design.splines or earlier.keys != [
            drop.key for drop in self.drops[: len(earlier.keys)]
        ]:
            return False
        ours = self.discounts[: len(earlier.keys)]
        return np.allclose(ours, earlier.discounts * ours.max() / earlier.discounts.max(), 1e-12, 1e-300)

    def quotas(self, share: float) -> Array:
        """(drops, folds + 1): how many leading rows make `share` of all. A larger share never takes fewer."""
        return np.asarray(np.minimum(self.counts, self.counts * share + self._dither), np.int64)

    def slices(self, folds: Sequence[int], start: float, stop: float, first_drop: int = 0) -> list[Slice]:
        """The rows of these folds between two shares of their stored order."""
        spans = zip(self.drops, self.discounts.tolist(), self.quotas(start).tolist(), self.quotas(stop).tolist())
        return [
            each
            for drop, discount, starts, stops in list(spans)[first_drop:]
            for fold in folds
            for each in slices_of(drop, fold, starts[fold], stops[fold], discount)
        ]

    @property
    def folds(self) -> Folds:
        """The moments that the drops have stored. Those stored under a smaller limit are made anew from the rows."""
        if self._folds is None:
            self._folds = self._merged_folds()
            if _could_be_complete(self._folds, self.limit):
                reducer = MomentsOf(self.limit, self.design.splines)
                self._folds = _read_folds(self.slices(range(GROUPS), 0, 1), reducer, self.engine)
        return self._folds

    def _merged_folds(self) -> Folds:
        """Only the drops that the earlier totals lack are read."""
        reducer = MomentsOf(
            self.limit, self.design.splines, budget=Budget(self.engine.plan, int(self.counts.sum()), True)
        )
        merge = ByFold(reducer).merge
        known = len(self._earlier.keys) if self._earlier else 0
        states = []
        if self._earlier:
            states.append(scaled(self._earlier.folds, self.discounts[:known].max() / self._earlier.discounts.max()))
        new = list(zip(self.drops, self.discounts.tolist()))[known:]
        if len(new) == 1 or (reducer.splines and new and self.counts[known:].sum() > LARGE_DROP * len(new)):
            states.append(_total(reducer, self.engine, new))
        elif new:
            # A tree keeps many drops' moments waiting, so wide ones go into one running total instead.
            in_turn = any(moments.wide for moments in _folds_of(new[0][0], reducer, self.engine).values())
            tasks = [new] if in_turn else [[each] for each in new]
            states.append(self.engine.reduce(functools.partial(_total, reducer, None), tasks, merge, CHUNK_TASK_BYTES))
        return merge(states)

    def sample(self, folds: tuple[int, ...]) -> Sample:
        """Of the `TRAINING` or the `HELD_OUT` rows."""
        if folds not in self._samples:
            layout = self.design.layout
            most = min(SAMPLE_ROWS[folds], SAMPLE_CELLS // (layout.width + layout.code_width))
            share = min(1.0, most / max(self.counts[:, folds].sum(), 1))
            counts = self.quotas(share)[:, folds]
            known = len(self._earlier.keys) if self._earlier else 0
            blocks = [self._earlier.samples[folds].cut(counts[:known])] if self._earlier else []
            blocks += self.engine.map(_copied, in_blocks(self.slices(folds, 0, share, known), layout), CHUNK_TASK_BYTES)
            self._samples[folds] = Sample(Block.join(blocks) if blocks else Block.empty(layout), counts)
        return self._samples[folds]

    def totals(self) -> Totals:
        samples = {folds: self.sample(folds) for folds in SAMPLE_ROWS}
        return Totals([drop.key for drop in self.drops], self.discounts, self.folds, samples, self.design.splines)


def _could_be_complete(folds: Folds, limit: int) -> bool:
    if all(each.complete for each in folds.values()) or max(each.used_size for each in folds.values()) > limit:
        return False
    labels = Labels.union([each.without_unused_levels().basis.labels for each in folds.values()])
    return sum(labels.sizes) + max(each.basis.dense for each in folds.values()) <= limit


def _read_folds(slices: Sequence[Slice], moments_of: MomentsOf, engine: Engine) -> dict[int, Moments]:
    reducer = ByFold(moments_of)
    layout = slices[0].drop.rows.layout
    return engine.reduce_nodes(
        reducer.of, block_tasks(in_blocks(slices, layout), layout), reducer.merge, CHUNK_TASK_BYTES
    )


def _folds_of(drop: StoredDrop, reducer: MomentsOf, engine: Engine) -> dict[int, Moments]:
    """Those with splines come from its stored rows, and are kept beside them until the knots change."""
    splines = reducer.splines
    if not splines or not drop.contents.rows:
        return drop.moments()
    url = f"{drop.url}/splines.msgpack"
    with contextlib.suppress(FileNotFoundError, ValueError):
        if (arrays := unpack(storage.read(url))).pop("key") == splines.key:
            return unpack_folds(drop.rows.layout, arrays, splines=splines)
    groups = enumerate(drop.contents.groups)
    folds = _read_folds(
        [each for fold, rows in groups for each in slices_of(drop, fold, 0, rows, 1.0)], reducer, engine
    )
    arrays = pack_folds(folds)
    storage.replace(url, pack({"key": np.array(splines.key), **arrays}))
    return unpack_folds(drop.rows.layout, arrays, splines=splines)


def _total(reducer: MomentsOf, engine: Engine | None, drops: list[tuple[StoredDrop, float]]) -> dict[int, Moments]:
    states = (scaled(_folds_of(drop, reducer, engine or Serial()), discount) for drop, discount in drops)
    return accumulated(ByFold(reducer), states)[0]


def _copied(stored: StoredBlock) -> Block:
    return stored.block().copy()
