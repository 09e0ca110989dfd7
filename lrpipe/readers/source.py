"""The one reader: a file or table opened, and its columns matched to what a design needs."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Sequence

import polars as pl

from lrpipe.compute.engine import Engine
from lrpipe.design.batch import Need
from lrpipe.design.design import Design, needs_of
from lrpipe.design.notation import Convention
from lrpipe.design.scope import fold_name
from lrpipe.errors import InputError, quoted, suggestion
from lrpipe.readers.arrow import InMemory, MemoryTable
from lrpipe.readers.cells import numbers, times
from lrpipe.readers.cells.converter import Converter
from lrpipe.readers.files import File
from lrpipe.readers.formats import open_table
from lrpipe.readers.parts import FirstRow, SourcePart, Split
from lrpipe.readers.table import SAMPLE_ROWS, Declared, Request
from lrpipe.readers.types.conventions import Votes, leading, way_in_file
from lrpipe.readers.types.guesses import NO_GUESSES, Guesses, Heading

VOTING_CELLS = 50_000


class Source:
    """An opened file or in-memory table."""

    def __init__(self, origin: File | InMemory, request: Request) -> None:
        self.file = origin if isinstance(origin, File) else None
        self.table = open_table(origin, request) if isinstance(origin, File) else MemoryTable(origin)
        self.keys = self.file.keys if self.file else {}
        self.reading = request.reading

    @functools.cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.table.names):
            positions.setdefault(fold_name(name), []).append(position)
        return positions

    @functools.cached_property
    def _flat(self) -> list[int]:
        return [i for i, declared in enumerate(self.table.declared) if not declared or declared.type != "nested"]

    @property
    def declared(self) -> dict[str, Declared | None]:
        """For each named column, the Hive keys included."""
        own = {name: declared for name, declared in zip(self.table.names, self.table.declared) if name}
        return own | dict.fromkeys(self.key_cells())

    @property
    def heading(self) -> Heading:
        return frozenset((fold_name(name), declared) for name, declared in self.declared.items())

    def key_cells(self) -> dict[str, pl.Series]:
        return {name: pl.Series([value]) for name, value in self.keys.items() if fold_name(name) not in self._positions}

    def sample(self, rows: int) -> dict[str, pl.Series]:
        named = [i for i in self._flat if self.table.names[i]]
        return dict(zip((self.table.names[i] for i in named), self.table.sample(rows, named))) | self.key_cells()

    def unnamed(self) -> list[int]:
        """The positions of columns that hold something but have no name."""
        positions = [i for i in self._flat if not self.table.names[i]]
        return [i for i, cells in zip(positions, self.table.sample(100, positions)) if cells.count()]

    def has(self, name: str) -> bool:
        return fold_name(name) in self._positions or fold_name(name) in map(fold_name, self.keys)

    def require(self, name: str | None) -> None:
        if name is not None and not self.has(name):
            raise InputError(f"{self.table.shown} has no column {quoted(name)}. {self.hint(name, self.table.names)}")

    def _locate(self, name: str) -> int | str:
        self.require(name)
        alike = self._positions.get(fold_name(name), [])
        found = [i for i in alike if self.table.names[i] == name] or alike
        if len(found) > 1:
            raise InputError(f"{self.table.shown} has {len(found)} columns named {quoted(name)}. Rename all but one.")
        if found:
            return found[0]
        return next(value for key, value in self.keys.items() if fold_name(key) == fold_name(name))

    def hint(self, name: str, known: Iterable[str]) -> str:
        """What to do about a column that is not among the `known` ones."""
        names = pl.Series([name for name in self.table.names if name], dtype=pl.String)
        if not self.table.typed and 2 * numbers.looks_numeric(names).sum() > len(names):
            return f"It seems to have no header: name its columns with --names. {self.table.elsewhere}".strip()
        return f"{suggestion(name, filter(None, known))} {self.table.elsewhere}".strip()

    def parts(
        self,
        engine: Engine,
        design: Design,
        split: Split | None = None,
        keep: Sequence[str] = (),
        labelled: bool = True,
        guesses: Guesses = NO_GUESSES,
    ) -> list[SourcePart]:
        """The rows as `design` encodes them. Unless `labelled`, only the features are read."""
        guesses.check_heading(self.heading)
        sources = {need: self._locate(need[0]) for need in needs_of(design.variables if labelled else design.inputs)}
        converter = Converter(
            sources,
            self.reading,
            design.notation,
            decimals=self._decimals(sources, design.notation.decimal, guesses),
            date_orders=self._date_orders(sources, design.notation.date_order, guesses),
            kept={name: self._locate(name) for name in keep},
            typed=self.table.typed,
            points=self.table.points,
            guesses=guesses,
        )
        if design.notation.zone == "":
            self._note_zones(sources)
        first_row = self._first_row(design) if split else FirstRow()
        single = all(i in self.table.single for i, number in converter.columns.items() if number)
        return [SourcePart(piece, converter, design, split, first_row, single) for piece in self.table.pieces(engine)]

    def _written(self, sources: dict[Need, int | str], kinds: Sequence[str]) -> dict[str, int]:
        """The positions of the columns that are read as these kinds, and that the table holds as text."""
        located = {name: i for (name, kind), i in sources.items() if kind in kinds and isinstance(i, int)}
        return {name: i for name, i in located.items() if (self.table.declared[i] or Declared("text")).type == "text"}

    def _decimals(self, sources: dict[Need, int | str], settled: Convention, guesses: Guesses) -> dict[str, str | None]:
        written = self._written(sources, ("number", "exact", "code"))
        marks: dict[str, str | None] = {name: "." for name, _ in sources if name not in written}
        if self.table.native:
            for name, cells in zip(list(written), self.table.sample(SAMPLE_ROWS, list(written.values()))):
                if not cells.str.contains(",", literal=True).any():
                    marks[name] = "."
                    del written[name]
        if self.reading.decimal or not written:
            return marks | dict.fromkeys(written, self.reading.decimal)
        rows = 20 + VOTING_CELLS // len(self._flat)
        votes = self._votes(written.values(), rows, numbers.decimal_votes)
        if not leading(votes) and votes and not self.table.native:
            others = dict(zip(self._flat, self.table.sample(rows, self._flat)))
            telling = [i for i, cells in others.items() if numbers.is_telling(cells.drop_nulls().unique())]
            votes = self._votes({*written.values(), *telling}, rows, numbers.decimal_votes)
        return marks | self._ways(
            written, votes, lambda i: self._votes([i], rows, numbers.decimal_votes), settled, guesses
        )

    def _date_orders(
        self, sources: dict[Need, int | str], settled: Convention, guesses: Guesses
    ) -> dict[str, str | None]:
        written = self._written(sources, ("time", "clock"))
        orders: dict[str, str | None] = {name: self.reading.date_order or settled.of(name) for name, _ in sources}
        if self.reading.date_order or self.reading.date_format or not written:
            return orders
        votes = functools.partial(self._votes, rows=SAMPLE_ROWS, vote=times.order_votes)
        return orders | self._ways(written, votes(written.values()), lambda i: votes([i]), settled, guesses)

    def _votes(self, positions: Iterable[int], rows: int, vote: Callable[[pl.Series], Votes]) -> Votes:
        return vote(pl.concat(self.table.sample(rows, list(positions))).str.strip_chars())

    def _ways(
        self, columns: dict[str, int], whole: Votes, own: Callable[[int], Votes], settled: Convention, guesses: Guesses
    ) -> dict[str, str | None]:
        """How each column is written here, given the settled way, the file's votes and each column's own."""
        ways = {}
        for name, i in columns.items():
            ways[name] = way_in_file(name, settled, whole, functools.partial(own, i))
            if ways[name] != settled.of(name):
                guesses.doubt(name)
        if unusual := [name for name, way in ways.items() if settled.of(name) not in (None, way)]:
            way = {".": "decimal points", ",": "decimal commas", "dmy": "the day first", "mdy": "the month first"}
            self.table.notes.append(
                f"{self.table.shown}: read with {way[str(ways[unusual[0]])]}, unlike the other data."
            )
        return ways

    def _note_zones(self, sources: dict[Need, int | str]) -> None:
        written = self._written(sources, ("clock",))
        for (name, kind), i in sources.items():
            if kind == "clock" and isinstance(i, int):
                declared = self.table.declared[i]
                if (declared and declared.zone) or (
                    name in written and times.has_offsets(self.table.sample(9, [i])[0])
                ):
                    self.table.notes.append(
                        f"{self.table.shown}: {quoted(name)} has a time zone, and the model's times have none. "
                        "It is read as its own clock shows it."
                    )

    def _first_row(self, design: Design) -> FirstRow:
        """The target is left out, so that correcting it moves no row to another side."""
        ignored = {"", *(fold_name(name) for name, _ in design.target.expr.needs())}
        positions = [i for i in self._flat if fold_name(self.table.names[i]) not in ignored]
        columns = [column for column in self.table.sample(1, positions) if len(column) and column.count()]
        cells = [str(column.cast(pl.String)[0] if column.dtype == pl.Datetime else column[0]) for column in columns]
        cells += self.keys.values()
        spelled = []
        for cell in cells:
            with contextlib.suppress(ValueError):
                spelled.append(f"{float(cell.replace(',', '.')):.5g}")
        dated = [cell for cell in cells if re.match(r"[0-9]{1,4}[-/.][0-9]{1,2}[-/.][0-9]", cell)]
        fields = [" ".join(re.findall("[1-9][0-9]*", cell)) for cell in dated]
        return FirstRow(" ".join(sorted(text for text in spelled if text != "nan")), ",".join(sorted(fields)))
