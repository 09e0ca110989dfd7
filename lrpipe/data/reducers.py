"""The one kind of pass: a state for each block of rows, and a way to merge states."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import xxhash

from lrpipe.arrays import Array
from lrpipe.compute.engine import chained
from lrpipe.compute.memory import TASK_BYTES, MemoryPlan
from lrpipe.linalg.absorbed import LevelSums
from lrpipe.linalg.basis import Basis
from lrpipe.linalg.block import Block, slices
from lrpipe.linalg.moments import Moments, merge_moments, moments_of, triangle
from lrpipe.linalg.splines import NO_SPLINES, Splines

S = TypeVar("S")
TELLING_ROWS = 100_000  # so many show how fast cells grow with the rows


class Reducer(Protocol[S]):
    """It must be picklable, and give the same state for the same block wherever it runs."""

    def of(self, block: Block) -> S: ...

    def merge(self, states: list[S]) -> S:
        """`states` are in the order of their rows."""

    @property
    def task_bytes(self) -> int:
        """What a task needs, where that is more than reading its rows does."""
        return 0


def accumulated(reducer: Reducer[S], states: Iterable[S]) -> list[S]:
    """A stream of states, merged two at a time so that memory stays bounded: one state, or none."""
    held: list[S] = []
    for state in states:
        held = [reducer.merge([*held, state])] if held else [state]
    return held


class Budget(NamedTuple):
    """Refuses absorbed effects that cannot fit the memory, as soon as some of the rows show that."""

    plan: MemoryPlan
    rows: int  # in all
    folded: bool

    def check(self, sums: LevelSums, rows: int) -> None:
        growth = max(1.0, self.rows / rows)
        cell_bytes = sum(each.nbytes for each in sums.cells) * (growth if rows >= TELLING_ROWS else 1)
        level_bytes = sum(each.nbytes for each in sums.levels)
        self.plan.require_absorbed(level_bytes, int(level_bytes * growth), int(cell_bytes), self.folded)


@dataclass(frozen=True)
class MomentsOf(Reducer[Moments]):
    limit: int  # the most columns whose products are all kept
    splines: Splines = NO_SPLINES
    rooted: bool = False  # whether to keep their QR factor too
    budget: Budget | None = None

    def of(self, block: Block) -> Moments:
        moments = self._checked(moments_of(block, self.limit, splines=self.splines))
        return replace(moments, root=Root(moments.basis).of(block)) if self.rooted else moments

    def merge(self, states: list[Moments]) -> Moments:
        return states[0] if len(states) == 1 else self._checked(merge_moments(states, self.limit))

    def _checked(self, moments: Moments) -> Moments:
        if self.budget and moments.absorbed and moments.rows:
            self.budget.check(moments.absorbed, moments.rows)
        return moments


@dataclass(frozen=True)
class Root(Reducer[Array]):
    """R, of shape (columns, columns), such that RᵀR is the weighted Gram matrix: a tall-skinny QR factorisation."""

    basis: Basis
    task_bytes = TASK_BYTES

    def of(self, block: Block) -> Array:
        upper = np.zeros((1, self.basis.size))
        for rows in slices([block], self.basis.size):
            upper = triangle([upper, self.basis.expand(rows) * np.sqrt(rows.weights_or_ones())[:, None]])
        return upper

    def merge(self, states: list[Array]) -> Array:
        return triangle(states)


def random_for(block: Block, *seeds: int) -> np.random.Generator:
    return np.random.default_rng([len(block), xxhash.xxh32_intdigest(block.target[:64].astype("f8").tobytes()), *seeds])


@dataclass(frozen=True)
class RandomRows(Reducer[list[Block]]):
    """Each row with probability `share`. The draw depends only on the block."""

    share: float

    def of(self, block: Block) -> list[Block]:
        random = random_for(block)
        chosen = random.choice(len(block), random.binomial(len(block), self.share), replace=False, shuffle=False)
        return [block.take(np.sort(chosen)).compacted()]

    def merge(self, states: list[list[Block]]) -> list[Block]:
        return chained(states)


@dataclass(frozen=True)
class ByFold(Reducer[dict[int, S]], Generic[S]):
    """A state for each fold that has rows. Rows that are not split are all in fold 0."""

    each: Reducer[S]

    def of(self, block: Block) -> dict[int, S]:
        if block.folds is None:
            return {0: self.each.of(block)}
        block = in_fold_order(block)
        assert block.folds is not None
        bounds = np.searchsorted(block.folds, np.arange(int(block.folds.max(initial=0)) + 2, dtype=np.uint8))
        spans = enumerate(itertools.pairwise(bounds))
        return {fold: self.each.of(block.slice(start, stop)) for fold, (start, stop) in spans if stop > start}

    def merge(self, states: list[dict[int, S]]) -> dict[int, S]:
        folds = sorted({fold for state in states for fold in state})
        return {fold: self.each.merge([state[fold] for state in states if fold in state]) for fold in folds}


def in_fold_order(block: Block) -> Block:
    if block.folds is None or (block.folds[:-1] <= block.folds[1:]).all():
        return block
    return block.take(np.argsort(block.folds, kind="stable"))


@dataclass(frozen=True)
class Mapped(Reducer[S]):
    """A reducer of rows that are first transformed."""

    transform: Callable[[Block], Block]
    each: Reducer[S]

    def of(self, block: Block) -> S:
        return self.each.of(self.transform(block))

    def merge(self, states: list[S]) -> S:
        return self.each.merge(states)

    @property
    def task_bytes(self) -> int:
        return self.each.task_bytes


@dataclass(frozen=True)
class Together(Reducer[tuple[Any, ...]]):
    """Several reducers in one pass."""

    reducers: Sequence[Reducer[Any]]

    def of(self, block: Block) -> tuple[Any, ...]:
        return tuple(reducer.of(block) for reducer in self.reducers)

    def merge(self, states: list[tuple[Any, ...]]) -> tuple[Any, ...]:
        return tuple(reducer.merge(list(own)) for reducer, own in zip(self.reducers, zip(*states)))

    @property
    def task_bytes(self) -> int:
        return max(reducer.task_bytes for reducer in self.reducers)
