"""Blocks in the shares that tasks take."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from lrpipe.linalg.block import Block, Layout, block_rows


class Part(Protocol):
    """One task's share of the rows. It can be read any number of times, and pickled."""

    @property
    def rows(self) -> int:
        """How many rows it has, or an estimate."""

    @property
    def task_bytes(self) -> int:
        """About how much memory a pass over it takes."""

    def blocks(self) -> Iterator[Block]: ...


def task_bytes_of(parts: Iterable[Part]) -> int:
    return max((part.task_bytes for part in parts), default=1)


@dataclass(frozen=True, eq=False)
class Loaded:
    """A part that is already in memory."""

    held: tuple[Block, ...]
    task_bytes = 1

    @property
    def rows(self) -> int:
        return sum(map(len, self.held))

    def blocks(self) -> Iterator[Block]:
        return iter(self.held)


@dataclass(frozen=True, eq=False)
class Bundle:
    """Small parts that share one task."""

    parts: Sequence[Part]

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def task_bytes(self) -> int:
        return task_bytes_of(self.parts)

    def blocks(self) -> Iterator[Block]:
        return (block for part in self.parts for block in part.blocks())


class Counted(Protocol):
    @property
    def rows(self) -> int: ...


P = TypeVar("P", bound=Counted)


def task_rows(layout: Layout) -> int:
    return 3 * block_rows(layout.width + layout.code_width)


def bundled(parts: Iterable[P], rows: int, most: int = 64) -> list[list[P]]:
    """Consecutive parts, grouped until they have `rows` rows."""
    groups: list[list[P]] = [[]]
    held = 0
    for part in parts:
        if held >= rows or len(groups[-1]) >= most:
            groups.append([])
            held = 0
        groups[-1].append(part)
        held += part.rows
    return groups
