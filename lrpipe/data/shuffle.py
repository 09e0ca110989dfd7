"""Puts the rows of one drop in a uniformly random order, out of core.

The first pass cuts the rows into runs and permutes each in memory. The second fills each pile of
chunks with a hypergeometric draw from every run and permutes that. Every order is equally likely.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lrpipe.arrays import Array
from lrpipe.compute import storage
from lrpipe.data.drop import Contents, StoredDrop
from lrpipe.data.magnitudes import Profile
from lrpipe.data.reducers import summarise_blocks
from lrpipe.design.encoder import Tally
from lrpipe.kernels.sampling import GROUPS, deal, permutation, places_by_group
from lrpipe.linalg.block import Block, Layout
from lrpipe.linalg.labels import Labels
from lrpipe.linalg.moments import Moments
from lrpipe.readers.parts import EncodedPart

RUN_BYTES = 20 << 20
PILE_CHUNKS = 7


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
        values = np.frombuffer(storage.read(self.source, start * row, stop * row), self.dtype)
        offset = int(self.groups.sum()) * row
        codes = storage.read(self.source, offset + start * code_row, offset + stop * code_row) if code_row else b""
        shape = (stop - start, layout.code_width)
        return Block(
            layout, (values.reshape(stop - start, -1),), np.frombuffer(codes, "i4").reshape(shape), self.labels
        )


def _fits_float32(panel: Array) -> bool:
    with np.errstate(over="ignore"):
        return panel.itemsize == 4 or all(
            np.array_equal(rows.astype(np.float32), rows, equal_nan=True) for rows in (panel[:64], panel)
        )


def _permuted(held: list[tuple[Block, Array]], random: np.random.Generator) -> Run:
    blocks, groups = [block for block, _ in held], np.concatenate([groups for _, groups in held])
    dtype = "float32" if all(_fits_float32(panel) for block in blocks for panel in block.panels) else "float64"
    out = Block.blank(blocks[0].layout, len(groups), dtype, Labels.union([block.labels for block in blocks]))
    out.place(blocks, places_by_group(groups, random))
    return Run(np.bincount(groups, minlength=GROUPS), dtype, out.labels, out)


def first_pass(names: list[str], scratch: str, room: int, part: EncodedPart) -> tuple[list[Run], Tally, Profile]:
    """Runs stay in memory while they fit `room`."""
    tally, profile = Tally(), Profile.of(names)
    random = np.random.default_rng([part.salt, part.first_row])
    runs: list[Run] = []
    for held in _in_runs(part.encoded(tally, profile.observe)):
        run = _permuted(held, random)
        held.clear()
        assert isinstance(run.source, Block)
        if (room := room - run.source.nbytes) < 0:
            url = f"{scratch}/{part.first_row}-{len(runs)}"
            storage.write(
                url, [array.reshape(-1).view(np.uint8).data for array in (run.source.values, run.source.codes)]
            )
            run = replace(run, source=url)
        runs.append(run)
    return runs, tally, profile


def _in_runs(encoded: Iterable[tuple[Block, Array | None]]) -> Iterator[list[tuple[Block, Array]]]:
    held: list[tuple[Block, Array]] = []
    for block, groups in encoded:
        assert groups is not None
        held.append((block, groups))
        if sum(each.nbytes for each, _ in held) >= RUN_BYTES:
            yield held
            held = []
    if held:
        yield held


@dataclass(frozen=True, eq=False)
class Pile:
    first_chunk: int
    starts: Array  # groups × runs: where this pile's draw begins in each run
    counts: Array  # likewise, how many rows it takes


def deal_piles(runs: Sequence[Run], contents: Contents, salt: int) -> list[Pile]:
    step = PILE_CHUNKS * contents.chunk_rows
    edges = np.append(np.arange(0, contents.rows, step), contents.rows)
    sizes, bounds = np.array([run.groups for run in runs]), np.cumsum([0, *contents.groups])
    random = np.random.default_rng(salt)
    hands = [np.diff(np.clip(edges, low, high)) for low, high in itertools.pairwise(bounds)]
    counts = np.stack([deal(sizes[:, group], hands[group], random) for group in range(GROUPS)], axis=1)
    starts = np.cumsum(counts, axis=0) - counts + (np.cumsum(sizes, axis=1) - sizes).T
    return [Pile(i * PILE_CHUNKS, *draw) for i, draw in enumerate(zip(starts, counts))]


def second_pass(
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
    return [summarise_blocks(layout, limit, [out.slice(a, b)]) for a, b in itertools.pairwise(bounds)]
