"""The pieces of a source as parts, which yield encoded rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from lrpipe.model.batch import Batch
from lrpipe.model.design import Design
from lrpipe.model.encoder import Encoder, Tally
from lrpipe.numerics.arrays import Array
from lrpipe.numerics.block import Block
from lrpipe.numerics.part import Part
from lrpipe.numerics.sampling import groups_of, hash_text
from lrpipe.runtime import progress
from lrpipe.sources.cells import Converter
from lrpipe.sources.table import Piece


@dataclass(frozen=True)
class Split:
    """How rows get their side and fold."""

    seed: int
    test_size: float


class EncodedPart(Part, Protocol):
    """A part that is read from its origin, counting what it drops."""

    @property
    def first_row(self) -> int: ...

    @property
    def salt(self) -> int:
        """Seeds every random choice about the drop that it belongs to."""

    @property
    def single(self) -> bool:
        """Whether its numbers are known to fit float32."""

    def encoded(self, tally: Tally, observe: Callable[[Batch], None] = ...) -> Iterator[tuple[Block, Array | None]]:
        """The rows to learn from and, if there is a split, the group of each."""


@dataclass(frozen=True, eq=False)
class SourcePart:
    piece: Piece
    converter: Converter
    design: Design
    split: Split | None = None
    salt: int = 0
    typed: bool = True  # whether text in the file is known to be text
    single: bool = False

    @property
    def rows(self) -> int:
        return self.piece.rows

    @property
    def first_row(self) -> int:
        return self.piece.first_row

    @property
    def task_bytes(self) -> int:
        return self.piece.task_bytes(self.converter.columns) + 24 * self.design.computed * min(self.rows, 500_000)

    def batches(self) -> Iterator[Batch]:
        for raw in self.piece.read(self.converter.columns):
            if raw.rows:
                yield self.converter.convert(raw)
                progress.advance(raw.rows)

    def encoded(
        self, tally: Tally, observe: Callable[[Batch], None] = lambda batch: None
    ) -> Iterator[tuple[Block, Array | None]]:
        first = self.first_row
        for batch in self.batches():
            observe(batch)
            encoder = Encoder(self.design, batch)
            rows, groups = encoder.usable(tally), self._groups(encoder, first, batch.rows)
            first += batch.rows
            if rows is None:
                yield encoder.block, groups
            elif len(rows):
                yield encoder.block.take(rows), None if groups is None else groups[rows]

    def _groups(self, encoder: Encoder, first: int, rows: int) -> Array | None:
        if self.split is None:
            return None
        if self.design.split_by is None:
            return groups_of(np.arange(first, first + rows), self.salt, self.split.test_size)
        levels = encoder.levels(self.design.split_by)
        keys = np.array([hash_text(label, self.split.seed) for label in levels.labels], np.uint64)
        return groups_of(keys, 0, self.split.test_size)[levels.codes]

    def blocks(self) -> Iterator[Block]:
        return (block for block, _ in self.encoded(Tally()))
