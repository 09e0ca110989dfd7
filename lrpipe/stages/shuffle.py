"""Stores one drop in a uniformly random order, out of core.

The first pass cuts the rows into runs and permutes each in memory. The second fills each pile of
chunks with a hypergeometric draw from every run and permutes that. Every order is equally likely.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from lrpipe.model.encoder import Tally
from lrpipe.numerics.arrays import Array
from lrpipe.numerics.block import Block, Layout, widest
from lrpipe.numerics.labels import Labels
from lrpipe.numerics.moments import Moments
from lrpipe.numerics.sampling import GROUPS, deal, permutation, places_by_group
from lrpipe.runtime import limits, paths
from lrpipe.runtime.engine import Engine
from lrpipe.runtime.errors import InputError
from lrpipe.solvers.passes import merge_groups, summarise_blocks
from lrpipe.sources.source import EncodedPart
from lrpipe.stages.profile import Profile
from lrpipe.store.chunks import CHUNK_BYTES
from lrpipe.store.drop import Contents, StoredDrop

RUN_BYTES = 20 << 20
PILE_CHUNKS = 8


@dataclass(frozen=True, eq=False)
class Run:
    """Rows by group, each group in random order. They are in a scratch file, or still in memory."""

    groups: Array
    dtype: str
    labels: Labels
    source: str | Block

    def read(self, layout: Layout, start: int, stop: int) -> Block:
        if isinstance(self.source, Block):
            return self.source.slice(start, stop)
        row, code_row = layout.width * np.dtype(self.dtype).itemsize, layout.code_width * 4
        values = np.frombuffer(paths.read(self.source, start * row, stop * row), self.dtype)
        offset = int(self.groups.sum()) * row
        codes = paths.read(self.source, offset + start * code_row, offset + stop * code_row) if code_row else b""
        shape = (stop - start, layout.code_width)
        return Block(
            layout, (values.reshape(stop - start, -1),), np.frombuffer(codes, "i4").reshape(shape), self.labels
        )


def _narrowed(block: Block) -> Block:
    """In float32 if that loses nothing."""
    if block.values.dtype == np.float32:
        return block
    with np.errstate(over="ignore"):
        for values in (block.values[:64], block.values):
            if not np.array_equal(narrow := values.astype(np.float32), values, equal_nan=True):
                return block
    return replace(block, panels=(narrow,))


def _permuted(held: list[tuple[Block, Array]], random: np.random.Generator) -> Run:
    blocks, groups = [block for block, _ in held], np.concatenate([groups for _, groups in held])
    dtype = widest(blocks)
    out = Block.blank(blocks[0].layout, len(groups), dtype, Labels.union([block.labels for block in blocks]))
    out.place(blocks, places_by_group(groups, random))
    return Run(np.bincount(groups, minlength=GROUPS), dtype, out.labels, out)


def _first_pass(names: list[str], scratch: str, alone: bool, part: EncodedPart) -> tuple[list[Run], Tally, Profile]:
    """A part that is `alone` and fits one run stays in memory."""
    tally, profile = Tally(), Profile.of(names)
    random = np.random.default_rng([part.salt, part.first_row])
    runs: list[Run] = []
    held: list[tuple[Block, Array]] = []

    def spill() -> None:
        run, url = _permuted(held, random), f"{scratch}/{part.first_row}-{len(runs)}"
        held.clear()
        assert isinstance(run.source, Block)
        paths.write(url, [array.reshape(-1).view(np.uint8).data for array in (run.source.values, run.source.codes)])
        runs.append(replace(run, source=url))

    for block, groups in part.encoded(tally, profile.observe):
        assert groups is not None
        held.append((_narrowed(block), groups))
        if sum(each.values.nbytes + each.codes.nbytes for each, _ in held) >= RUN_BYTES:
            spill()
    if held and alone and not runs:
        runs.append(_permuted(held, random))
    elif held:
        spill()
    return runs, tally, profile


@dataclass(frozen=True, eq=False)
class Pile:
    first_chunk: int
    starts: Array  # groups × runs: where this pile's draw begins in each run
    counts: Array  # likewise, how many rows it takes


def _piles(runs: Sequence[Run], contents: Contents, salt: int) -> list[Pile]:
    step = PILE_CHUNKS * contents.chunk_rows
    edges = np.append(np.arange(0, contents.rows, step), contents.rows)
    sizes, bounds = np.array([run.groups for run in runs]), np.cumsum([0, *contents.groups])
    random = np.random.default_rng(salt)
    hands = [np.diff(np.clip(edges, low, high)) for low, high in itertools.pairwise(bounds)]
    counts = np.stack([deal(sizes[:, group], hands[group], random) for group in range(GROUPS)], axis=1)
    starts = np.cumsum(counts, axis=0) - counts + (np.cumsum(sizes, axis=1) - sizes).T
    return [Pile(i * PILE_CHUNKS, *draw) for i, draw in enumerate(zip(starts, counts))]


def _second_pass(
    drop: StoredDrop, runs: Sequence[Run], labels: Labels, salt: int, limit: int, pile: Pile
) -> list[Moments]:
    """Write one pile, and return the moments of each group in it."""
    layout, bounds = drop.layout, np.cumsum([0, *pile.counts.sum(axis=1)])
    if len(runs) == 1:  # one run is already in uniform order
        start = pile.first_chunk * drop.contents.chunk_rows
        out = runs[0].read(layout, start, start + bounds[-1])
    else:
        out = Block.blank(layout, bounds[-1], drop.contents.dtype, labels)
        random = np.random.default_rng([salt, pile.first_chunk, 1])
        for first, starts, counts in zip(bounds, pile.starts.tolist(), pile.counts.tolist()):
            draws = (run.read(layout, at, at + count) for run, at, count in zip(runs, starts, counts) if count)
            out.place(draws, permutation(sum(counts), random) + np.int32(first))
    drop.values.write(pile.first_chunk, out.values)
    drop.codes.write(pile.first_chunk, out.codes)
    return [summarise_blocks(layout, limit, [out.slice(a, b)] if b > a else []) for a, b in itertools.pairwise(bounds)]


@dataclass(frozen=True)
class Shuffle:
    """The job of storing one drop at `url`."""

    name: str
    url: str
    scratch: str
    layout: Layout
    parts: Sequence[EncodedPart]
    limit: int
    profiled: Sequence[str] = ()  # the columns whose magnitudes to keep
    durable: bool = True

    @property
    def size(self) -> int:
        """About how many bytes the stored rows take, at most."""
        return sum(part.rows for part in self.parts) * (8 * self.layout.width + 4 * self.layout.code_width)

    def run(self, engine: Engine) -> tuple[Contents, Tally]:
        try:
            return self._store(engine)
        finally:
            paths.remove(self.scratch)

    def _store(self, engine: Engine) -> tuple[Contents, Tally]:
        layout, alone = self.layout, len(self.parts) == 1 and engine.local
        passed = engine.map(functools.partial(_first_pass, list(self.profiled), self.scratch, alone), self.parts)
        runs = [run for found, _, _ in passed for run in found]
        tally = Tally.sum(each for _, each, _ in passed)
        groups = sum((run.groups for run in runs), np.zeros(GROUPS, int))
        if (rows := int(groups.sum())) > limits.FILE_ROWS:
            raise InputError(f"{self.name} has over {limits.FILE_ROWS:,} rows, the limit for one file. Split it.")
        dtype = max((run.dtype for run in runs), default="float32")
        chunks = -(-rows * (layout.width * np.dtype(dtype).itemsize + 4 * layout.code_width) // CHUNK_BYTES)
        contents = Contents(groups.tolist(), dtype, -(-rows // chunks) if rows else 1)
        contents = msgspec.structs.replace(contents, dropped=dict(tally.dropped), missing=dict(tally.missing))
        drop = StoredDrop(self.url, self.name, layout, contents, self.durable)
        labels = Labels.union([run.labels for run in runs] or [Block.empty(layout).labels])
        moments = [summarise_blocks(layout, self.limit, [])] * GROUPS
        if runs:
            salt = self.parts[0].salt
            write = functools.partial(_second_pass, drop, runs, labels, salt, self.limit)
            moments = engine.reduce(write, _piles(runs, contents, salt), functools.partial(merge_groups, self.limit))
        drop.seal(labels, moments, Profile.magnitudes([profile for _, _, profile in passed]))
        return contents, tally
