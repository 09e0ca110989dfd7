"""The one reader: a file or table opened, and its pieces as parts that yield encoded rows."""

import contextlib
import functools
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec
import numpy as np
import polars as pl

from lrpipe.model.batch import Batch
from lrpipe.model.design import Design, needs_of
from lrpipe.model.encoder import Encoder, Tally
from lrpipe.model.language import fold_name
from lrpipe.numerics.arrays import Array
from lrpipe.numerics.block import Block, Part
from lrpipe.numerics.sampling import groups_of, hash_text
from lrpipe.runtime import paths, progress
from lrpipe.runtime.engine import Engine
from lrpipe.runtime.errors import InputError, quoted, suggestion
from lrpipe.runtime.settings import Reading
from lrpipe.sources import numbers, times
from lrpipe.sources.cells import Converter
from lrpipe.sources.columnar import IpcTable, MemoryTable
from lrpipe.sources.files import File
from lrpipe.sources.lines import Text
from lrpipe.sources.parquet import ParquetTable
from lrpipe.sources.table import SAMPLE_ROWS, Piece, Table
from lrpipe.sources.text import DelimitedTable, JsonTable


def _open_table(file: File, wanted: Sequence[str], reading: Reading) -> Table:
    """The first bytes tell the format, whatever the extension."""
    try:
        magic = paths.read(file.url, 0, 8) if file.size else b""
    except PermissionError:
        raise InputError(f"{file.shown} cannot be read: permission denied.") from None
    if magic.startswith(b"PAR1"):
        return ParquetTable(file)
    if magic.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return IpcTable(file)
    if magic.startswith((b"\xd0\xcf\x11\xe0", b"BZh", b"\xfd7zXZ")):
        raise InputError(f"{file.shown} is .xls, bzip2 or xz, which are not read. Save it as CSV, gzip or .xlsx.")
    marks = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip"}
    packing = next((name for mark, name in marks.items() if magic.startswith(mark)), "")
    if packing == "zip" and _is_workbook(file):
        packing, reading = "xlsx", msgspec.structs.replace(reading, delimiter="\t")
    text, head, whole = Text.open(file, packing, reading)
    if head.lstrip().startswith((b'{"', b"{ ", b"{}", b"{\n", b"[{", b"[\n")):
        return JsonTable(text, head, whole)
    return DelimitedTable(text, head, whole, wanted, reading)


def _is_workbook(file: File) -> bool:
    with paths.open_reader(file.url) as stream, contextlib.suppress(zipfile.BadZipFile):
        return "xl/workbook.xml" in zipfile.ZipFile(stream).namelist()
    return False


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


class Source:
    """An opened file or in-memory table. `wanted` names help to find a text file's header."""

    def __init__(self, origin: File | Any, wanted: Sequence[str], reading: Reading) -> None:
        is_file = isinstance(origin, File)
        self.table = _open_table(origin, wanted, reading) if is_file else MemoryTable(origin)
        self.keys: dict[str, str] = origin.keys if is_file else {}
        self.reading = reading

    @functools.cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.table.names):
            positions.setdefault(fold_name(name), []).append(position)
        return positions

    def has(self, name: str) -> bool:
        return fold_name(name) in self._positions or fold_name(name) in map(fold_name, self.keys)

    def _locate(self, name: str) -> int | str:
        alike = self._positions.get(fold_name(name), [])
        found = [i for i in alike if self.table.names[i] == name] or alike
        if len(found) > 1:
            raise InputError(f"{self.table.shown} has {len(found)} columns named {quoted(name)}. Rename all but one.")
        if found:
            return found[0]
        for key, value in self.keys.items():
            if fold_name(key) == fold_name(name):
                return value
        raise InputError(f"{self.table.shown} has no column {quoted(name)}. {self.hint(name)}")

    def hint(self, name: str) -> str:
        names = [name for name in self.table.names if name]
        if not self.table.typed and 2 * numbers.looks_numeric(pl.Series(names, dtype=pl.String)).sum() > len(names):
            return "It seems to have no header: name its columns with --names."
        return suggestion(name, names)

    def parts(
        self,
        engine: Engine,
        design: Design,
        split: Split | None = None,
        keep: Sequence[str] = (),
        labelled: bool = True,
    ) -> list[SourcePart]:
        """The rows as `design` encodes them. Unless `labelled`, only the features are read."""
        needs = needs_of(design.variables if labelled else design.features)
        sources = {need: self._locate(need[0]) for need in needs}
        order: str | None = self.reading.date_order
        for (_, kind), source in sources.items():
            if kind == "time" and order is None and isinstance(source, int):
                cells = self.table.sample(SAMPLE_ROWS)[source]
                order = times.order_evidence(cells.cast(pl.String)) if cells is not None else None
        kept = {name: self._locate(name) for name in keep}
        converter = Converter(sources, self.reading, self.reading.decimal or self.table.decimal(), order, kept)
        salt = hash_text(self._first_row(design), split.seed) if split else 0
        single = all(i in self.table.single for i, number in converter.columns.items() if number)
        return [
            SourcePart(piece, converter, design, split, salt, self.table.typed, single)
            for piece in self.table.pieces(engine)
        ]

    def _first_row(self, design: Design) -> str:
        """The numbers of the first row, spelled the same in every format and column order.

        The target is left out, so that correcting it moves no row to another side.
        """
        ignored = {"", *(fold_name(name) for name, _ in design.target.expr.needs())}
        columns = zip(self.table.names, self.table.sample(1))
        cells = [
            column[0]
            for name, column in columns
            if fold_name(name) not in ignored and column is not None and len(column)
        ]
        spelled = []
        for cell in map(str, [*cells, *self.keys.values()]):
            with contextlib.suppress(ValueError):
                spelled.append(f"{float(cell.replace(',', '.')):.5g}")
        return " ".join(sorted(text for text in spelled if text != "nan"))
