"""The pieces of a source as parts, which yield encoded rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from lrpipe.arrays import Array
from lrpipe.compute import memory, progress
from lrpipe.design.batch import Batch
from lrpipe.design.design import Design
from lrpipe.design.encoder import Encoder, Tally
from lrpipe.kernels.sampling import groups_of, hash_text
from lrpipe.linalg.block import Block
from lrpipe.readers.cells.converter import Converter
from lrpipe.readers.table import Piece
from lrpipe.readers.text.tables import TextPiece


@dataclass(frozen=True)
class Split:
    """How rows get their side and fold."""

    seed: int
    test_size: float


class FirstRow(NamedTuple):
    """What a file's first row holds, spelled the same in every format and column order."""

    numbers: str = ""
    dates: str = ""

    @property
    def digest(self) -> str:
        return f"{hash_text(f'{self.numbers};{self.dates}'):016x}"


def side_key(first_row: FirstRow, name: str, taken: set[str]) -> str:
    """What sets a file's sides and folds apart from other files', besides the numbers in its first row.

    That is the row's dates, so that the sides outlast a renaming. Where another file in `taken`
    starts with the same row, it is the name too.
    """
    key = f"{first_row.dates};{name}" if first_row.digest in taken else first_row.dates
    taken.add(first_row.digest)
    return key and f"{hash_text(key):016x}"


class Part(Protocol):
    """One task's share of a source. It can be read any number of times, and pickled."""

    @property
    def rows(self) -> int:
        """How many rows it has, or an estimate."""

    @property
    def first_row(self) -> int: ...

    @property
    def task_bytes(self) -> int:
        """About how much memory a pass over it takes."""

    @property
    def salt(self) -> int:
        """Seeds every random choice about the drop that it belongs to."""

    @property
    def single(self) -> bool:
        """Whether its numbers are known to fit float32."""

    @property
    def is_text(self) -> bool:
        """Whether it takes far longer to read again than a copy of its rows would."""

    def blocks(self, tally: Tally, observe: Callable[[Batch], None] = ...) -> Iterator[Block]:
        """The rows to learn from, with their folds if there is a split. The others are counted in `tally`."""


def task_bytes_of(parts: Iterable[Part]) -> int:
    return max((part.task_bytes for part in parts), default=1)


@dataclass(frozen=True, eq=False)
class SourcePart:
    piece: Piece
    converter: Converter
    design: Design
    split: Split | None
    opening: FirstRow  # of its file
    single: bool
    side_key: str = ""

    @property
    def salt(self) -> int:
        return hash_text(self.opening.numbers + self.side_key, self.split.seed) if self.split else 0

    @property
    def rows(self) -> int:
        return self.piece.rows

    @property
    def first_row(self) -> int:
        return self.piece.first_row

    @property
    def task_bytes(self) -> int:
        return self.piece.task_bytes(self.converter.columns) + memory.expression_bytes(self.rows, self.design.computed)

    @property
    def is_text(self) -> bool:
        return isinstance(self.piece, TextPiece)

    def batches(self) -> Iterator[Batch]:
        for raw in self.piece.read(self.converter.columns):
            if raw.rows:
                yield self.converter.convert(raw)
                progress.advance(raw.rows)

    def blocks(self, tally: Tally, observe: Callable[[Batch], None] = lambda batch: None) -> Iterator[Block]:
        first = self.first_row
        for batch in self.batches():
            observe(batch)
            self.converter.guesses.keep_levels(batch.texts, tally)
            encoder = Encoder(self.design, batch)
            usable = encoder.usable(tally)
            block = encoder.block
            if self.split:
                block = replace(block, folds=self._folds(self.split, encoder, first))
            first += batch.rows
            if usable is None or len(usable):
                yield block if usable is None else block.take(usable)

    def _folds(self, split: Split, encoder: Encoder, first: int) -> Array:
        if self.design.split_by is None:
            return groups_of(np.arange(first, first + len(encoder.block)), self.salt, split.test_size)
        levels = encoder.levels(self.design.split_by)
        keys = np.array([hash_text(label, split.seed) for label in levels.labels], np.uint64)
        folds: Array = groups_of(keys, 0, split.test_size)[levels.codes]
        return folds


def keyed(parts: Sequence[SourcePart], key: str) -> list[SourcePart]:
    return [replace(part, side_key=key) for part in parts]
