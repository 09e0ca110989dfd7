"""Delimited text and JSON Lines."""

import abc
import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import polars as pl

from lrpipe.compute import memory, progress
from lrpipe.compute.engine import Engine
from lrpipe.design.batch import BadRow
from lrpipe.design.notation import MARKERS
from lrpipe.design.scope import fold_name
from lrpipe.errors import InputError, counted
from lrpipe.readers.table import Declared, Piece, Raw, Request, tidy_names
from lrpipe.readers.text.cleaning import NO_CLEANING, Cleaning
from lrpipe.readers.text.header import Header, after_lines, find_header
from lrpipe.readers.text.records import Records, balanced_lines, check_records
from lrpipe.readers.text.slabs import SLAB_BYTES, Slab, Span, Text, undecodable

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
        return memory.text_bytes(SLAB_BYTES, cells)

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

    def __init__(self, text: Text, head: bytes, whole: bool, lines: int) -> None:
        """The rows begin after so many `lines`."""
        self.shown = text.file.shown
        self.notes = list[str]()
        self._text = text
        self._offset = after_lines(head, lines)
        self._head = Slab(head[self._offset :], lines, whole)
        self.elsewhere = ""
        if text.encoding not in ("utf-8", "utf-16"):
            self.notes.append(f"{self.shown}: read as {text.encoding}. --encoding sets another.")

    @abc.abstractmethod
    def _parser(self) -> Parse: ...

    def is_within(self, rows: int) -> bool:
        return self._head.last and self._head.data.count(b"\n") < rows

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
    marker: str  # the file's usual word for a missing number
    cleaning: Cleaning = NO_CLEANING
    comments_known: bool = True

    def __call__(self, slab: Slab, columns: Mapping[int, bool]) -> Raw:
        slab = self.cleaning.apply(slab)
        return self._unchecked(slab, columns) or self._checked(slab, columns)

    def _unchecked(self, slab: Slab, columns: Mapping[int, bool]) -> Raw | None:
        """The usual case, without looking at each record. A short row would leave a gap in the last column."""
        if not (lines := balanced_lines(slab, self.header)):
            return None
        width = self.header.columns
        records = functools.cache(lambda: check_records(slab, self.header, self.shown))
        try:
            frame = self._frame(slab.data, lines, width, {width - 1: False, **columns})
        except pl.exceptions.PolarsError:
            return None
        if frame[str(width - 1)].null_count() and records().regular is not slab.data:
            return None

        def place(row: int) -> str:
            return f"{self.shown}, line {slab.lines_before + row + 1}"

        return Raw(lines, {i: frame[str(i)] for i in columns}, place, lambda row: records().text(row), {}, records)

    def _checked(self, slab: Slab, columns: Mapping[int, bool]) -> Raw:
        records = check_records(slab, self.header, self.shown, self.comments_known)
        if records.ending:
            progress.note(f"{self.shown}, {records.ending}.")
        frame = self.frame(records, columns)

        def place(row: int) -> str:
            return f"{self.shown}, line {records.line(row)}"

        bad = {row: BadRow(place(row), reason, records.text(row)) for row, reason in records.problems.items()}
        return Raw(len(records.table), {i: frame[str(i)] for i in columns}, place, records.text, bad, lambda: records)

    def frame(self, records: Records, columns: Mapping[int, bool]) -> pl.DataFrame:
        with contextlib.suppress(pl.exceptions.PolarsError):
            return self._frame(records.regular, len(records.table), records.width, columns)
        try:
            records.slab.data.decode()
        except UnicodeDecodeError as error:
            line = records.slab.lines_before + records.slab.data.count(b"\n", 0, error.start) + 1
            raise undecodable(f"{self.shown}, line {line},", "utf-8") from None
        raise InputError(f"{self.shown}, from line {records.line(0)}: its quotes do not pair up. Save it again as CSV.")

    def _frame(self, data: bytes, rows: int, width: int, columns: Mapping[int, bool]) -> pl.DataFrame:
        """Numbers as numbers if they all parse. Otherwise all is text, where each cell can be mended or reported."""
        numeric = [str(i) for i, number in columns.items() if number]
        schema = dict.fromkeys(map(str, range(width)), pl.String) | dict.fromkeys(numeric, pl.Float64)
        if not rows or not columns:
            return pl.DataFrame(schema=schema)
        marked = numeric and self.marker[0].encode() in data  # looking out for the marker slows the parser by a tenth
        options: dict[str, Any] = {"null_values": dict.fromkeys(numeric, self.marker)} if marked else {}
        if data.startswith(b"x"):  # Polars takes "x^" for the start of a compressed stream
            options["skip_lines"] = 1
        try:
            frame = pl.read_csv(
                b"\n" + data if "skip_lines" in options else data,
                has_header=False,
                separator=self.header.delimiter,
                schema=schema,
                columns=sorted(columns),
                **options,
            )
            if len(frame) != rows:
                raise pl.exceptions.ComputeError
        except pl.exceptions.PolarsError:
            if not numeric:
                raise
            return self._frame(data, rows, width, dict.fromkeys(columns, False))
        return frame


class DelimitedTable(_TextTable):
    quoting = True

    def __init__(self, text: Text, head: bytes, whole: bool, request: Request) -> None:
        self._cleaning = Cleaning.of(request, head)
        self._header = self._find_header(head, request, text.file.shown)
        if len(self._header.names) == 1 and request.reading.delimiter is None:
            self._try_blanks(head, request, text.file.shown)
        super().__init__(text, head, whole, self._header.lines)
        self.names = self._header.names
        self.declared: list[Declared | None] = [None] * len(self.names)
        self.native = text.packing == "xlsx"
        self.points = self._header.delimiter != ";"
        self._comments_known = request.reading.comment is not None or self.native
        if self._header.skipped:
            self.notes.append(f"{self.shown}: skipped {counted(self._header.skipped, 'line')} above the header.")
        if unasked := sorted(self._cleaning.lines - set(request.reading.skip_lines)):
            self.notes.append(f"{self.shown}: skipped line {', '.join(map(str, unasked))}, as in training.")

    def _find_header(self, head: bytes, request: Request, shown: str) -> Header:
        reading = msgspec.structs.replace(request.reading, delimiter="\t") if self._cleaning.blanks else request.reading
        return find_header(self._cleaning.apply(Slab(head, 0, False)).data, request.wanted, reading, shown)

    def _try_blanks(self, head: bytes, request: Request, shown: str) -> None:
        """A header with no delimiter is one name, unless its words are the wanted names."""
        plain = self._cleaning
        self._cleaning = plain._replace(blanks=True)
        header = self._find_header(head, request, shown)
        wanted = set(map(fold_name, request.wanted))
        if wanted.intersection(map(fold_name, header.names)) and fold_name(self._header.names[0]) not in wanted:
            self._header = header
        else:
            self._cleaning = plain

    @functools.cached_property
    def _sampled(self) -> pl.DataFrame:
        records = check_records(self._cleaning.apply(self._head), self._header, self.shown)
        parser = DelimitedParser(self.shown, self._header, "")
        return parser.frame(records, dict.fromkeys(range(len(self.names)), False))

    def sample(self, rows: int, positions: Sequence[int]) -> list[pl.Series]:
        head = self._sampled.head(rows)
        return [head[str(i)] for i in positions]

    def _parser(self) -> Parse:
        cells = pl.concat(self._sampled.head(20 + 50_000 // max(len(self.names), 1)).get_columns())
        markers = cells.filter(cells.is_in(MARKERS)).mode().sort()
        marker = markers[0] if len(markers) else "NA"
        return DelimitedParser(self.shown, self._header, marker, self._cleaning, self._comments_known)


@dataclass(frozen=True)
class JsonParser:
    shown: str
    keys: list[str]
    cleaning: Cleaning = NO_CLEANING

    def __call__(self, slab: Slab, columns: Mapping[int, bool]) -> Raw:
        slab = self.cleaning.apply(slab)
        numbered = [(i, line) for i, line in enumerate(slab.data.split(b"\n"), slab.lines_before + 1) if line.strip()]
        schema = {self.keys[i]: pl.String for i in columns} or {"": pl.String}

        def place(row: int) -> str:
            return f"{self.shown}, line {numbered[row][0]}"

        def text(row: int) -> str:
            return numbered[row][1].decode(errors="replace").strip()

        try:
            frame = pl.read_ndjson(slab.data, schema=schema)
            bad = {}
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
    def text(value: object) -> str | None:
        return None if value is None else str(value).encode(errors="replace").decode()

    cells = {key: [text(each.get(key)) for each in objects] for key in keys}
    return pl.DataFrame(cells, schema=dict.fromkeys(keys, pl.String))


_KEYS = msgspec.json.Decoder(dict[str, msgspec.Raw])


def json_keys(data: bytes) -> dict[str, None]:
    """In order of first appearance."""
    try:
        objects: list[Any] = _KEYS.decode_lines(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        objects = [json_object(line) or {} for line in data.split(b"\n")]
    return dict.fromkeys(key for keys in dict.fromkeys(map(tuple, objects)) for key in keys)


class JsonTable(_TextTable):
    quoting = False
    native = True
    points = True

    def __init__(self, text: Text, head: bytes, whole: bool, request: Request) -> None:
        super().__init__(text, head, whole, 0)
        self._cleaning = Cleaning.of(request, head)
        head = self._cleaning.apply(self._head).data
        self._objects = [each for line in head.split(b"\n") if (each := json_object(line)) is not None]
        if not self._objects:
            raise InputError(f"{self.shown} is not JSON Lines. Write one JSON object on each line.")
        keys = json_keys(head)
        if not whole and (request.all_columns or not set(map(fold_name, request.wanted)) <= set(map(fold_name, keys))):
            for slab in text.slabs(0, 0, quoting=False):  # a key may first appear in any line
                keys |= json_keys(self._cleaning.apply(slab).data)
        self._keys = [key for key in keys if key == key.encode(errors="replace").decode()]
        self.names = tidy_names(self._keys, self.shown)
        nested = {key for each in self._objects for key, value in each.items() if isinstance(value, list | dict)}
        self.declared = [Declared("nested") if key in nested else None for key in self._keys]

    def sample(self, rows: int, positions: Sequence[int]) -> list[pl.Series]:
        frame = _as_text(self._objects[:rows], [self._keys[i] for i in positions])
        return frame.get_columns()

    def _parser(self) -> Parse:
        return JsonParser(self.shown, self._keys, self._cleaning)
