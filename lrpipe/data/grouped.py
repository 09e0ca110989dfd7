"""Moments of several groups of stored rows, such as the folds, in one pass."""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lrpipe.compute import progress
from lrpipe.compute.engine import Engine
from lrpipe.data.chunks import READING_BYTES
from lrpipe.data.drop import Slice, read_slices
from lrpipe.data.reducers import merge_groups, summarise_blocks
from lrpipe.linalg.block import Block, Layout
from lrpipe.linalg.moments import Moments
from lrpipe.linalg.part import bundled, task_rows


class Member(NamedTuple):
    group: int
    slice: Slice

    @property
    def rows(self) -> int:
        return self.slice.rows


def moments_by_group(
    by_drop: Sequence[Sequence[Sequence[Slice]]], layout: Layout, limit: int, engine: Engine
) -> list[Moments]:
    """`by_drop` has, for each drop and each group, the slices to read.

    The groups of a drop that is one chunk are read together, so that it is opened once. Those of
    larger drops come one group after another, so that few moments wait to be merged.
    """
    members = [Member(group, each) for drop in by_drop for group, strip in enumerate(drop) for each in strip]
    together = [member for member in members if member.slice.drop.values.chunks == 1]
    apart = sorted((member for member in members if member.slice.drop.values.chunks > 1), key=lambda m: m.group)
    groups, rows = len(by_drop[0]), task_rows(layout)
    tasks = [(task, True) for task in bundled(together, rows // 4, 64 * groups) if task]
    tasks += [(task, False) for task in bundled(apart, rows)]
    each, merge = functools.partial(_summarise, layout, limit, groups), functools.partial(merge_groups, limit)
    with progress.activity("Moments", sum(member.rows for member in members)):
        return engine.reduce(each, tasks, merge, READING_BYTES)


def _summarise(layout: Layout, limit: int, groups: int, task: tuple[list[Member], bool]) -> list[Moments]:
    members, interleaved = task
    group_of = operator.itemgetter(0)
    blocks: Iterable[tuple[int, Block]] = zip(map(group_of, members), read_slices(member.slice for member in members))
    if interleaved:
        blocks = sorted(((group, block.copy()) for group, block in blocks), key=group_of)
    moments = [summarise_blocks(layout, limit, [])] * groups
    for group, own in itertools.groupby(blocks, group_of):
        moments[group] = summarise_blocks(layout, limit, (block for _, block in own))
    return moments
