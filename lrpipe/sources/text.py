"""Delimited text and JSON Lines."""

import abc
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from lrpipe.model.batch import BadRow
from lrpipe.runtime import progress
from lrpipe.runtime.engine import Engine
from lrpipe.runtime.errors import InputError, counted, printable
from lrpipe.runtime.settings import Reading
from lrpipe.sources import numbers
from lrpipe.sources.header import Header, find_header
from lrpipe.sources.lines import SLAB_BYTES, Slab, Span, Text, undecodable
from lrpipe.sources.records import Records, balanced_lines, check_records
from lrpipe.sources.table import Piece, Raw, tidy_names

Parse = Callable[[Slab, Mapping[int, bool]], Raw]


@dataclass(frozen=True)
class TextPiece:
    text: Text
    parse: Parse
    span: Span  # of a plain file; otherwise only where the rows begin
    first_row: int
    quoting: bool

    @property
    def rows(self) -> int:
        return self.span.lines

    def task_bytes(self, columns: Mapping[int, bool]) -> int:
        cells = self.rows * len(columns) if self.text.plain else SLAB_BYTES // 2
        return 4 * SLAB_BYTES + 40 * cells

    def read(self, columns: Mapping[int, bool]) -> Iterator[Raw]:
        if self.text.plain:
            yield self.parse(self.text.slab(self.span), columns)
        else:
            for slab in self.text.slabs(self.span.start, self.span.lines_before, self.quoting):
                yield self.parse(slab, columns)


class _TextTable(abc.ABC):
    typed = False
    single = frozenset[int]()
    quoting: bool

    def __init__(self, text: Text, head: bytes, whole: bool, offset: int, lines: int) -> None:
        self.shown, self.notes = text.file.shown, list[str]()
        self._text, self._offset = text, offset
        self._head = Slab(head[offset:], lines, whole)
        if text.encoding not in ("utf-8", "utf-16"):
            self.notes.append(f"{self.shown}: read as {text.encoding}. --encoding sets another.")

    @abc.abstractmethod
    def _parser(self) -> Parse: ...

    def pieces(self, engine: Engine) -> list[Piece]:
        data, before, whole = self._head
        lines = data.count(b"\n")
        if self._text.plain and not whole:
            spans = self._text.spans(self._offset, before, self.quoting, engine)
        else:
            size = self._text.file.size
            guess = lines if whole else 3 * size * lines // max(len(data), 1)
            spans = [Span(self._text.start + self._offset, size, before, guess)]
        parse = self._parser()
        return [TextPiece(self._text, parse, span, span.lines_before - before, self.quoting) for span in spans]


@dataclass(frozen=True)
class DelimitedParser:
    shown: str
    header: Header
    decimal: str | None
    marker: str  # the file's usual word for a missing number

    def __call__(self, slab: Slab, columns: Mapping[int, bool]) -> Raw:
        return self._unchecked(slab, columns) or self._checked(slab, columns)

    def _unchecked(self, slab: Slab, columns: Mapping[int, bool]) -> Raw | None:
        """The usual case, without looking at each record. A short row would leave a gap in the last column."""
        if not (lines := balanced_lines(slab, self.header)):
            return None
        width, records = self.header.columns, functools.cache(lambda: check_records(slab, self.header, self.shown))
        try:
            frame = self._frame(slab.data, lines, width, {width - 1: False, **columns})
        except pl.exceptions.PolarsError:
            return None
        if frame[str(width - 1)].null_count() and records().regular is not slab.data:
            return None

        def place(row: int) -> str:
            return f"{self.shown}, line {slab.lines_before + row + 1}"

        return Raw(lines, {i: frame[str(i)] for i in columns}, place, lambda row: records().text(row))

    def _checked(self, slab: Slab, columns: Mapping[int, bool]) -> Raw:
        records = check_records(slab, self.header, self.shown)
        if records.total_line:
            progress.note(f"{self.shown}, line {records.total_line}: skipped a final Total row.")
        frame = self.frame(records, columns)

        def place(row: int) -> str:
            return f"{self.shown}, line {records.line(row)}"

        bad = {row: BadRow(place(row), reason, records.text(row)) for row, reason in records.problems.items()}
        return Raw(len(records.table), {i: frame[str(i)] for i in columns}, place, records.text, bad)

    def frame(self, records: Records, columns: Mapping[int, bool]) -> pl.DataFrame:
        try:
            return self._frame(records.regular, len(records.table), records.width, columns)
        except pl.exceptions.PolarsError as error:
            reason = printable(str(error).split("\n")[0][:120])
        try:
            records.slab.data.decode()
        except UnicodeDecodeError as error:
            line = records.slab.lines_before + records.slab.data.count(b"\n", 0, error.start) + 1
            raise undecodable(f"{self.shown}, line {line},", "utf-8") from None
        raise InputError(f"{self.shown}, from line {records.line(0)}: {reason}. Save it again as CSV.")

    def _frame(self, data: bytes, rows: int, width: int, columns: Mapping[int, bool]) -> pl.DataFrame:
        """Numbers as numbers if they all parse. Otherwise all is text, where each cell can be mended or reported."""
        direct = self.decimal == "." or (self.decimal is None and self.header.delimiter != ";")
        numeric = [str(i) for i, number in columns.items() if number and direct]  # Polars knows only a decimal point
        schema = dict.fromkeys(map(str, range(width)), pl.String) | dict.fromkeys(numeric, pl.Float64)
        if not rows or not columns:
            return pl.DataFrame(schema=schema)
        marked = numeric and self.marker[0].encode() in data  # looking out for the marker slows the parser by a tenth
        options: dict[str, Any] = {"null_values": dict.fromkeys(numeric, self.marker)} if marked else {}
        try:
            frame = pl.read_csv(
                data,
                has_header=False,
                separator=self.header.delimiter,
                schema=schema,
                columns=sorted(columns),
                **options,
            )
            if len(frame) != rows:
                raise pl.exceptions.ComputeError("its quotes do not pair up")
        except pl.exceptions.PolarsError:
            if not numeric:
                raise
            return self._frame(data, rows, width, dict.fromkeys(columns, False))
        return frame


class DelimitedTable(_TextTable):
    quoting = True

    def __init__(self, text: Text, head: bytes, whole: bool, wanted: Sequence[str], reading: Reading) -> None:
        self._header = find_header(head, wanted, reading, text.file.shown)
        super().__init__(text, head, whole, self._header.offset, self._header.lines)
        self.names, self._reading = self._header.names, reading
        if self._header.skipped:
            self.notes.append(f"{self.shown}: skipped {counted(self._header.skipped, 'line')} above the header.")

    @functools.cached_property
    def _sampled(self) -> pl.DataFrame:
        records = check_records(self._head, self._header, self.shown)
        parser = DelimitedParser(self.shown, self._header, None, "")
        return parser.frame(records, dict.fromkeys(range(len(self.names)), False))

    def sample(self, rows: int) -> list[pl.Series | None]:
        return list(self._sampled.head(rows).get_columns()[: len(self.names)])

    @functools.cached_property
    def _cells(self) -> pl.Series:
        return pl.concat(self._sampled.head(20 + 50_000 // len(self.names)).get_columns())

    def decimal(self) -> str | None:
        if self._text.packing == "xlsx":
            return "."
        return self._reading.decimal or numbers.decimal_evidence(self._cells)

    def _parser(self) -> Parse:
        marker = self._cells.filter(self._cells.is_in(numbers.MARKERS)).mode().sort()
        return DelimitedParser(self.shown, self._header, self.decimal(), marker[0] if len(marker) else "NA")


@dataclass(frozen=True)
class JsonParser:
    shown: str
    keys: list[str]

    def __call__(self, slab: Slab, columns: Mapping[int, bool]) -> Raw:
        numbered = [(i, line) for i, line in enumerate(slab.data.split(b"\n"), slab.lines_before + 1) if line.strip()]
        schema = {self.keys[i]: pl.String for i in columns} or {"": pl.String}

        def place(row: int) -> str:
            return f"{self.shown}, line {numbered[row][0]}"

        def text(row: int) -> str:
            return numbered[row][1].decode(errors="replace").strip()

        try:
            frame, bad = pl.read_ndjson(slab.data, schema=schema), {}
            if len(frame) != len(numbered):
                raise pl.exceptions.ComputeError
        except pl.exceptions.PolarsError:  # Python's parser finds the broken lines, and takes NaN too
            objects = [json_object(line) for _, line in numbered]
            bad = {i: BadRow(place(i), "it is not a JSON object", text(i)) for i, o in enumerate(objects) if o is None}
            frame = _as_text([each or {} for each in objects], list(schema))
        return Raw(len(numbered), {i: frame[self.keys[i]] for i in columns}, place, text, bad)


def json_object(line: bytes) -> dict[str, Any] | None:
    try:
        parsed = json.loads(line, parse_constant=lambda word: None if word == "NaN" else word)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None


def _as_text(objects: list[dict[str, Any]], keys: list[str]) -> pl.DataFrame:
    cells = {key: [None if each.get(key) is None else str(each[key]) for each in objects] for key in keys}
    return pl.DataFrame(cells, schema=dict.fromkeys(keys, pl.String))


class JsonTable(_TextTable):
    quoting = False

    def __init__(self, text: Text, head: bytes, whole: bool) -> None:
        super().__init__(text, head, whole, 0, 0)
        self._objects = [each for line in head.split(b"\n") if (each := json_object(line)) is not None]
        if not self._objects:
            raise InputError(f"{self.shown} is not JSON Lines. Write one JSON object on each line.")
        self._keys = list(dict.fromkeys(key for each in self._objects for key in each))
        self.names = tidy_names(self._keys, self.shown)

    def sample(self, rows: int) -> list[pl.Series | None]:
        objects = self._objects[:rows]
        nested = {key for each in objects for key, value in each.items() if isinstance(value, list | dict)}
        return [None if column.name in nested else column for column in _as_text(objects, self._keys)]

    def decimal(self) -> str | None:
        return "."

    def _parser(self) -> Parse:
        return JsonParser(self.shown, self._keys)
