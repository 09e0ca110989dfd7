"""The one reader: a file or table opened, and its columns matched to what a design needs."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import polars as pl

from lrpipe.model.design import Design, needs_of
from lrpipe.model.language import fold_name
from lrpipe.numerics.sampling import hash_text
from lrpipe.runtime.engine import Engine
from lrpipe.runtime.errors import InputError, quoted, suggestion
from lrpipe.runtime.settings import Reading
from lrpipe.sources import numbers, times
from lrpipe.sources.cells import Converter
from lrpipe.sources.columnar import MemoryTable
from lrpipe.sources.files import File
from lrpipe.sources.formats import open_table
from lrpipe.sources.parts import SourcePart, Split
from lrpipe.sources.table import SAMPLE_ROWS


class Source:
    """An opened file or in-memory table. `wanted` names help to find a text file's header."""

    def __init__(self, origin: File | Any, wanted: Sequence[str], reading: Reading) -> None:
        is_file = isinstance(origin, File)
        self.table = open_table(origin, wanted, reading) if is_file else MemoryTable(origin)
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
