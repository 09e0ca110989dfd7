"""Puts the rows of one drop in a uniformly random order, out of core.

The first pass cuts the rows into runs and permutes each in memory. The second fills each pile of
chunks with a hypergeometric draw from every run and permutes that. Every order is equally likely.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from lrpipe.arrays import Array
from lrpipe.data.drop import Contents
from lrpipe.data.profile import Profile
from lrpipe.data.reducers import Reducer
from lrpipe.data.zarr_arrays import ZarrRows
from lrpipe.design.encoder import Tally
from lrpipe.design.expression import Expr
from lrpipe.kernels.sampling import GROUPS, deal, permutation, places_by_group
from lrpipe.linalg.block import Block
from lrpipe.linalg.labels import Labels
from lrpipe.readers.parts import Part

S = TypeVar("S")

RUN_BYTES = 20 << 20
PILE_CHUNKS = 3


@dataclass(frozen=True, eq=False)
class Run:
    """Rows by group, each group in random order. They are in a temporary store, or still in memory."""

    groups: Array  # (folds + 1,): the rows in each
    dtype: str
    labels: Labels
    rows: ZarrRows | Block

    def read(self, start: int, stop: int) -> Block:
        if isinstance(self.rows, Block):
            return self.rows.slice(start, stop)
        return self.rows.read_rows(start, stop, self.labels)


def _fits_float32(panel: Array) -> bool:
    with np.errstate(over="ignore"):
        return panel.itemsize == 4 or all(
            np.array_equal(rows.astype(np.float32), rows, equal_nan=True) for rows in (panel[:64], panel)
        )


def _permuted(blocks: list[Block], random: np.random.Generator) -> tuple[Block, Array]:
    """The rows by fold, and how many each fold has."""
    folds = np.concatenate([block.folds for block in blocks if block.folds is not None])
    dtype = "float32" if all(_fits_float32(panel) for block in blocks for panel in block.panels) else "float64"
    out = Block.blank(blocks[0].layout, len(folds), dtype, Labels.union([block.labels for block in blocks]))
    out.place(blocks, places_by_group(folds, random))
    return out, np.bincount(folds, minlength=GROUPS)


def first_pass(
    names: list[str], time: Expr | None, scratch: str, room: int, part: Part
) -> tuple[list[Run], Tally, Profile]:
    """Runs stay in memory while they fit `room`."""
    tally = Tally()
    profile = Profile.of(names, time)
    random = np.random.default_rng([part.salt, part.first_row])
    runs: list[Run] = []
    for blocks in _in_runs(part.blocks(tally, profile.observe)):
        run, counts = _permuted(blocks, random)
        blocks.clear()
        room -= run.nbytes
        url = f"{scratch}/{part.first_row}-{len(runs)}"
        rows = run if room >= 0 else ZarrRows.with_values(url, run).with_codes(run.codes)
        runs.append(Run(counts, run.values.dtype.name, run.labels, rows))
    return runs, tally, profile


def _in_runs(blocks: Iterable[Block]) -> Iterator[list[Block]]:
    held: list[Block] = []
    for block in blocks:
        held.append(block)
        if sum(each.nbytes for each in held) >= RUN_BYTES:
            yield held
            held = []
    if held:
        yield held


@dataclass(frozen=True, eq=False)
class Pile:
    first_chunk: int
    starts: Array  # (folds + 1, runs): where this pile's draw begins in each run
    counts: Array  # likewise, how many rows it takes


def draw_piles(runs: Sequence[Run], contents: Contents, salt: int) -> list[Pile]:
    edges = np.append(np.arange(0, contents.rows, PILE_CHUNKS * contents.chunk_rows), contents.rows)
    sizes = np.array([run.groups for run in runs])  # (runs, folds + 1)
    random = np.random.default_rng(salt)
    fold_bounds = itertools.pairwise(np.cumsum([0, *contents.groups]))
    wanted = [np.diff(np.clip(edges, low, high)) for low, high in fold_bounds]  # for each fold, (piles,)
    counts = np.stack([deal(sizes[:, fold], wanted[fold], random) for fold in range(GROUPS)], axis=1)
    starts = np.cumsum(counts, axis=0) - counts + (np.cumsum(sizes, axis=1) - sizes).T
    return [Pile(i * PILE_CHUNKS, *draw) for i, draw in enumerate(zip(starts, counts))]


def second_pass(rows: ZarrRows, runs: Sequence[Run], labels: Labels, salt: int, reducer: Reducer[S], pile: Pile) -> S:
    """Write one pile, and return the reducer's state of it."""
    fold_rows = pile.counts.sum(axis=1)
    bounds = np.cumsum([0, *fold_rows])
    if len(runs) == 1:  # one run is already in uniform order
        start = pile.first_chunk * rows.chunk_rows
        out = runs[0].read(start, start + bounds[-1])
    else:
        out = Block.blank(rows.layout, bounds[-1], rows.dtype, labels)
        random = np.random.default_rng([salt, pile.first_chunk, 1])
        for first, starts, counts in zip(bounds, pile.starts.tolist(), pile.counts.tolist()):
            draws = (run.read(at, at + count) for run, at, count in zip(runs, starts, counts) if count)
            out.place(draws, permutation(sum(counts), random) + np.int32(first))
    rows.values.write(pile.first_chunk, out.values)
    rows.codes.write(pile.first_chunk, out.codes)
    return reducer.of(replace(out, folds=np.repeat(np.arange(GROUPS, dtype=np.uint8), fold_rows)))
