"""A data set that reads its files or arrays again for every pass."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from lrpipe.compute import progress
from lrpipe.compute.engine import Engine, chained
from lrpipe.data.dataset import Dataset, pilot_rows
from lrpipe.data.reducers import Budget, ByFold, MomentsOf, RandomRows, Reducer, Together, accumulated
from lrpipe.design.design import Design
from lrpipe.design.encoder import Tally
from lrpipe.linalg.block import Block, block_rows
from lrpipe.readers.parts import Part, task_bytes_of

S = TypeVar("S")

SAMPLE_ROWS = 20_000
SAMPLE_CELLS = 1_100_000
TINY_CELLS = 50_000  # blocks under this are joined, so that they pay for one block's overhead
JOINED_BLOCKS = 64


class SourceDataset(Dataset):
    has_rows = True

    def __init__(self, design: Design, engine: Engine, parts: Sequence[Part], limit: int = 0) -> None:
        super().__init__(design, engine, limit)
        self._parts = parts
        self.estimated_rows = sum(part.rows for part in parts)

    @property
    def moments_of(self) -> MomentsOf:
        return replace(super().moments_of, budget=Budget(self.engine.plan, self.estimated_rows, folded=False))

    def summarise(self, *further: Reducer[Any]) -> tuple[Any, ...]:
        """The first pass, for the moments and a sample. It returns the states of any `further` reducers."""
        rows = min(SAMPLE_ROWS, SAMPLE_CELLS // self.design.layout.width)
        drawn = rows if self.design.is_one_pass else max(rows, pilot_rows(self.design))
        sampler = RandomRows(min(1.0, drawn / max(self.estimated_rows, 1)))
        folds, sample, *states = self.reduce("Reading", Together([ByFold(self.moments_of), sampler, *further]))
        self._folds = {fold: moments for fold, moments in folds.items() if moments.rows}
        self.sample = self.drawn = Block.concatenate(sample)
        if drawn > rows and len(self.drawn) > rows:
            self.sample = RandomRows(rows / len(self.drawn)).of(self.drawn)[0]
        self.passes = 0
        return tuple(states)

    def reduce(self, label: str, reducer: Reducer[S]) -> S:
        layout = self.design.layout
        tasks = _bundled(self._parts, 3 * block_rows(layout.width + layout.code_width))
        task_bytes = max(task_bytes_of(self._parts), reducer.task_bytes)
        with progress.activity(label, self.estimated_rows):
            states, self.tally = self.engine.reduce(
                functools.partial(_read, reducer), tasks, functools.partial(_merge, reducer), task_bytes
            )
        self.passes += 1
        return states[0] if states else reducer.of(Block.empty(layout))


def _read(reducer: Reducer[S], parts: list[Part]) -> tuple[list[S], Tally]:
    tally = Tally()
    blocks = _coalesced(block for part in parts for block in part.blocks(tally))
    return accumulated(reducer, map(reducer.of, blocks)), tally


def _merge(reducer: Reducer[S], results: list[tuple[list[S], Tally]]) -> tuple[list[S], Tally]:
    states = chained([own for own, _ in results])
    return [reducer.merge(states)] if states else [], Tally.sum(tally for _, tally in results)


def _bundled(parts: Sequence[Part], rows: int) -> list[list[Part]]:
    """Consecutive parts, grouped until they have so many rows."""
    groups: list[list[Part]] = [[]]
    for part in parts:
        if sum(each.rows for each in groups[-1]) >= rows or len(groups[-1]) >= JOINED_BLOCKS:
            groups.append([])
        groups[-1].append(part)
    return groups


def _coalesced(blocks: Iterable[Block]) -> Iterator[Block]:
    waiting: list[Block] = []
    for block in blocks:
        is_tiny = len(block) * block.layout.width < TINY_CELLS
        if waiting and (not is_tiny or len(waiting) == JOINED_BLOCKS or block.layout != waiting[0].layout):
            yield Block.concatenate(waiting)
            waiting = []
        if is_tiny:
            waiting.append(block)
        else:
            yield block
    if waiting:
        yield Block.concatenate(waiting)
