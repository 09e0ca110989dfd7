"""Passes over the rows, each a Dask map-reduce."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from lrpipe.compute import progress
from lrpipe.compute.engine import Engine
from lrpipe.linalg.block import Block, Layout
from lrpipe.linalg.labels import Labels
from lrpipe.linalg.moments import Moments, merge_moments, moments_of
from lrpipe.linalg.part import Bundle, Loaded, Part, bundled, task_bytes_of, task_rows

R = TypeVar("R")


class Rows:
    """Rows that can be read again. `strips` holds, for each drop, its parts in stored order."""

    def __init__(self, engine: Engine, layout: Layout, strips: Sequence[Sequence[Part]], mapped: bool = True) -> None:
        self.engine, self.layout, self.strips, self._mapped = engine, layout, strips, mapped
        parts = [part for strip in strips for part in strip]
        self.count, self.task_bytes = sum(part.rows for part in parts), task_bytes_of(parts)
        self.task_rows = task_rows(layout)
        self._tasks: Sequence[Part] = [Bundle(group) for group in bundled(parts, self.task_rows)]
        self.passes = 0

    def reduce(
        self, label: str, function: Callable[[Iterator[Block]], R], merge: Callable[[list[R]], R], least_bytes: int = 0
    ) -> R:
        """`least_bytes` is for a function that needs more memory than reading does."""
        self.passes += 1
        with progress.activity(label, self.count):
            each = functools.partial(_on_blocks, function)
            return self.engine.reduce(each, self._tasks, merge, max(self.task_bytes, least_bytes))

    def hold(self, labels: Labels) -> None:
        """Prepare for many passes: keep the rows in memory or on the workers, if that helps and they fit."""
        size = self.count * self.layout.row_bytes(8)
        self._tasks = self.engine.hold(functools.partial(_load, labels), self._tasks, size, self._mapped)

    def moments(self, limit: int) -> Moments:
        summarise = functools.partial(summarise_blocks, self.layout, limit)
        moments: Moments = self.reduce("Moments", summarise, functools.partial(merge_moments, limit=limit))
        return moments


def _on_blocks(function: Callable[[Iterator[Block]], R], part: Part) -> R:
    return function(part.blocks())


def _load(labels: Labels, part: Part) -> Part:
    return Loaded(tuple(block.recoded(labels).copy() for block in part.blocks()))


def coalesced(blocks: Iterable[Block]) -> Iterator[Block]:
    """The same rows, with runs of tiny blocks joined so that they pay for one block's overhead."""
    waiting: list[Block] = []
    for block in blocks:
        tiny = len(block) * block.layout.width < 50_000
        if waiting and (not tiny or block.discount != waiting[0].discount or len(waiting) == 40):
            yield replace(Block.join(waiting), discount=waiting[0].discount)
            waiting = []
        if tiny:
            waiting.append(block)
        else:
            yield block
    if waiting:
        yield replace(Block.join(waiting), discount=waiting[0].discount)


def summarise_blocks(layout: Layout, limit: int, blocks: Iterable[Block]) -> Moments:
    each = (moments_of(block, limit) for block in coalesced(filter(len, blocks)))
    return accumulate(each, limit) or _no_moments(layout)


@functools.lru_cache(maxsize=1)
def _no_moments(layout: Layout) -> Moments:
    """Shared, since even moments of no rows hold a whole Gram matrix."""
    return moments_of(Block.empty(layout), sys.maxsize)


def accumulate(many: Iterable[Moments], limit: int) -> Moments | None:
    """Merge a stream of moments a few at a time, so that memory stays bounded."""
    held: list[Moments] = []
    for each in many:
        held.append(each)
        if len(held) >= (2 if each.wide else 8):
            held = [merge_moments(held, limit)]
    return merge_moments(held, limit) if len(held) > 1 else held[0] if held else None


def add_up(results: list[tuple[Any, ...]]) -> tuple[Any, ...]:
    """Merge results that are tuples of sums."""
    return tuple(sum(parts[1:], parts[0]) for parts in zip(*results))


def merge_groups(limit: int, results: list[list[Moments]]) -> list[Moments]:
    """Merge lists of moments, one for each fold, position by position. A list may lack the last folds."""
    groups = (list(filter(None, group)) for group in itertools.zip_longest(*results))
    return [accumulate((each for each in group if each.rows), limit) or group[0] for group in groups]
