"""Checks the shape of every record before Polars sees it, since Polars pads short rows silently."""

import csv
import io
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lrpipe import limits
from lrpipe.arrays import Array
from lrpipe.errors import InputError, counted
from lrpipe.kernels.jit import exact_kernel
from lrpipe.readers.text.header import Header, split_fields
from lrpipe.readers.text.slabs import Slab, counts_by_slice, positions, too_long

START, STOP, LINE, FIELDS, FILLED, STRAY = range(6)
_TOTAL = re.compile(r"(grand |overall )?totals?:?", re.IGNORECASE)
_SUBTOTAL = re.compile(r"\b(sub-?)?totals?\b", re.IGNORECASE)
_CELL_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/?A")
EXAMINED_ROWS = 200
SUMMED_ROWS = 20_000


@exact_kernel(150_000)
def _scan(data: Array, ends: Array, delimiter: int, out: Array) -> int:
    """Describe each record in a row of `out` and count them. The count is negative if a quote stays open.

    FILLED counts the fields up to the last one that holds anything. STRAY marks a quote in mid-field.
    """
    count = start = begin = first_line = stray = 0
    fields = 1
    inside = False
    for line in range(len(ends)):
        text = data[start : ends[line]]
        delimiters = quotes = np.int32(0)
        for i in range(len(text)):
            delimiters = np.int32(delimiters + np.int32(text[i] == np.uint8(delimiter)))
            quotes = np.int32(quotes + np.int32(text[i] == np.uint8(34)))
        if quotes == 0 and not inside:
            fields += int(delimiters)
        else:
            previous = delimiter  # the last byte that was not a space; 256 after a closing quote
            padded = False
            for i in range(len(text)):
                byte = int(text[i])
                if inside:
                    inside = byte != 34
                    previous = 256
                elif byte == delimiter:
                    fields = fields + 1
                    previous = byte
                    padded = False
                elif byte == 34:
                    inside = previous == delimiter or (previous == 256 and not padded)
                    stray |= padded or not inside
                elif byte != 13:
                    stray |= previous == 256
                    previous = previous if byte == 32 else byte
                    padded = True
        start = ends[line] + 1
        if not inside:
            end = ends[line]
            filled = fields
            while end > begin and (data[end - 1] == delimiter or data[end - 1] == 32 or data[end - 1] == 13):
                filled = filled - int(data[end - 1] == delimiter)
                end = end - 1
            row = out[count]
            row[START] = begin
            row[STOP] = start
            row[LINE] = first_line
            row[FIELDS] = fields
            row[FILLED] = filled if end > begin else 0
            row[STRAY] = stray
            count = count + 1
            begin = start
            first_line = line + 1
            fields = 1
            stray = 0
    out[count, LINE] = first_line
    return -count - 1 if inside else count


@dataclass
class Records:
    """The rows of a slab. `regular` holds them all with `width` fields; a bad row is empty there."""

    slab: Slab
    header: Header
    table: Array
    regular: bytes
    width: int
    problems: dict[int, str]
    ending: str  # a note on the final lines that were skipped, if any

    @property
    def names(self) -> list[str]:
        return self.header.names

    @property
    def header_line(self) -> int:
        return self.header.lines

    def fields(self, row: int) -> list[str]:
        return split_fields(self.text(row), self.header.delimiter)

    def line(self, row: int) -> int:
        return self.slab.lines_before + int(self.table[row, LINE]) + 1

    def text(self, row: int) -> str:
        return _text(self.slab.data, self.table[row])


def _text(data: bytes, record: Array) -> str:
    return data[record[START] : record[STOP]].decode(errors="replace").rstrip("\r\n")


def balanced_lines(slab: Slab, header: Header) -> int:
    """The lines of a slab that has no quotes, no huge line and just enough delimiters in all. Otherwise 0.

    If none of them is short, none can be long, and `check_records` would find nothing.
    """
    if slab.last or header.columns < 2 or len(header.names) != header.columns or b'"' in slab.data:
        return 0
    if b"#" in slab.data or may_hold_total(slab.data):
        return 0
    ends, delimiters = counts_by_slice(slab.data, b"\n" + header.delimiter.encode())
    balanced = ends.all() and slab.data.endswith(b"\n") and delimiters.sum() == ends.sum() * (header.columns - 1)
    return int(ends.sum()) if balanced else 0


def check_records(slab: Slab, header: Header, shown: str, comments_known: bool = True) -> Records:
    """Unless `comments_known`, rows that may be comments are refused."""
    data = slab.data if slab.data.endswith(b"\n") else slab.data + b"\n"
    array = np.frombuffer(data, np.uint8)
    ends = positions(data, 10)
    every = np.empty((len(ends) + 1, 6), np.int32)
    count = _scan(array, ends, ord(header.delimiter), every)
    if count < 0:
        line = slab.lines_before + every[-count - 1, LINE] + 1
        raise InputError(f"{shown}, line {line}: a quote opens here and never closes. Close it, or double it.")
    every = every[:count]
    if len(long := np.flatnonzero(every[:, STOP] - every[:, START] > limits.LINE_BYTES)):
        raise too_long(shown, slab.lines_before + every[long[0], LINE] + 1)

    # A row of nothing but delimiters is a row of missing values, unless it only pads the end.
    blank = (every[:, FILLED] == 0) & (every[:, FIELDS] < max(len(header.names), 2))
    ending = ""
    if slab.last:
        end = _after_last_filled(every, count)
        if (total := _final_total(data, every[:end], header.delimiter)) is not None:
            notes = " and the notes under it" if total < end - 1 else ""
            ending = f"line {slab.lines_before + every[total, LINE] + 1}: skipped a final Total row{notes}"
            end = _after_last_filled(every, total)
        blank[end:] = True

    fits = np.isin(every[:, FIELDS], list(header.widths), kind="sort") & (every[:, FILLED] <= header.columns)
    wrong = ~fits & (every[:, FILLED] > 0) & ~blank
    width = int(every[fits.argmax(), FIELDS]) if fits.any() else len(header.names)
    odd = blank | wrong | (every[:, FIELDS] != width) | (every[:, STRAY] != 0)
    regular = _mend(data, every, odd, blank, wrong, width, header.delimiter)
    table = every[~blank] if blank.any() else every
    problems = {
        int(row): f"it has {counted(int(table[row, FIELDS]), 'field')}, and the header has {header.columns}"
        for row in np.flatnonzero(wrong[~blank])
    }
    records = Records(slab, header, table, regular, width, problems, ending)
    _refuse_swallowed_rows(records, data, ends, shown)
    if not comments_known:
        _refuse_comments(records, array, shown)
    if may_hold_total(data):
        _refuse_subtotals(records, data, shown)
    return records


def _refuse_swallowed_rows(records: Records, data: bytes, ends: Array, shown: str) -> None:
    """Two stray quotes make one cell of all that lies between them. Its lines then still look like rows."""
    table = records.table
    header = records.header
    spanning = np.flatnonzero(ends[table[:, LINE]] + 1 < table[:, STOP])
    if not len(spanning):
        return
    starts = table[spanning, START]
    stops = table[spanning, STOP]
    lines = np.searchsorted(ends, stops) - table[spanning, LINE]
    marks = positions(data, ord(header.delimiter))
    delimiters = np.searchsorted(marks, stops) - np.searchsorted(marks, starts)
    for row in spanning[delimiters >= 0.9 * lines * (header.columns - 1)][:EXAMINED_ROWS].tolist():
        rows = [line.split(header.delimiter) for line in records.text(row).split("\n") if line.strip()]
        full = [cells for cells in rows if len(cells) in header.widths]
        numeric = max((sum(_number(cell) is not None for cell in column) for column in zip(*full)), default=0)
        if len(rows) > 1 and numeric >= 0.9 * len(rows):
            line = records.line(row)
            last = line + records.text(row).count("\n")
            raise InputError(
                f"{shown}, line {line}: a quote opens here and closes in line {last}, "
                "which makes one cell of the rows between. Remove these stray quotes, or double them."
            )


def _refuse_comments(records: Records, array: Array, shown: str) -> None:
    """A row that starts with # may have been commented out. Where most rows do, that is how their first cells are."""
    marked = np.flatnonzero(array[records.table[:, START]] == ord("#"))
    for row in marked[:EXAMINED_ROWS].tolist() if 2 * len(marked) < len(records.table) else ():
        if row not in records.problems and not _CELL_ERROR.fullmatch(records.fields(row)[0]):
            raise InputError(
                f"{shown}, line {records.line(row)} starts with #. If such lines are comments, "
                "pass --comment '#'. If they are rows, pass --comment none."
            )


def _refuse_subtotals(records: Records, data: bytes, shown: str) -> None:
    """A row is no data if it is labelled as a total and holds the sum of the rows above it."""
    previous = 0
    for match in itertools.islice(re.finditer(rb"otal|OTAL", data), 5):
        row = int(np.searchsorted(records.table[:, STOP], match.start(), "right"))
        if row == len(records.table) or row < previous:
            continue
        cells = records.fields(row)
        if 2 <= row - previous <= SUMMED_ROWS and any(_SUBTOTAL.search(cell) for cell in cells):
            above = [records.fields(each) for each in range(previous, row)]
            if any(_is_sum(cell, column) for cell, column in zip(cells, zip(*above))):
                raise InputError(
                    f"{shown}, line {records.line(row)} is the total of the rows above it. "
                    "Remove the totals, or name their lines in --skip-lines."
                )
        previous = row + 1


def _is_sum(total: str, cells: Sequence[str]) -> bool:
    value = _number(total)
    terms = [term for term in map(_number, cells) if term]
    return value is not None and len(terms) > 1 and math.isclose(value, sum(terms), rel_tol=1e-4)


def _number(cell: str) -> float | None:
    try:
        return float(cell.strip('" ').replace(",", "."))
    except ValueError:
        return None


def may_hold_total(data: bytes) -> bool:
    """Looking for one byte is many times faster, and settles it for a table of numbers."""
    return (b"l" in data and b"otal" in data) or (b"L" in data and b"OTAL" in data)


def _after_last_filled(every: Array, stop: int) -> int:
    return int(np.flatnonzero(every[:stop, FILLED]).max(initial=-1)) + 1


def _final_total(data: bytes, every: Array, delimiter: str) -> int | None:
    """The record of a total that has nothing under it but notes."""
    for index in range(len(every) - 1, max(len(every) - 10, -1), -1):
        if _is_total(data, every[index], delimiter):
            return index
        if every[index, FILLED] > 1:
            break
    return None


def _is_total(data: bytes, record: Array, delimiter: str) -> bool:
    """A last row is a total if it is labelled so, unless earlier rows use that label as a category."""
    label = next((cell.strip() for cell in split_fields(_text(data, record), delimiter) if cell.strip()), "")
    if not _TOTAL.fullmatch(label):
        return False
    edge = re.escape(delimiter)
    return not re.search(rf'(?:^|[\n{edge}"]){label}[\r\n{edge}"]'.encode(), data[: record[START]])


def _mend(data: bytes, every: Array, odd: Array, blank: Array, wrong: Array, width: int, delimiter: str) -> bytes:
    if not odd.any():
        return data
    pieces = []
    done = 0
    line = io.StringIO()
    writer = csv.writer(line, delimiter=delimiter, lineterminator="\n")
    for index in np.flatnonzero(odd):
        start = every[index, START]
        stop = every[index, STOP]
        pieces.append(data[done:start])
        done = stop
        if not blank[index]:
            fields = [] if wrong[index] else split_fields(data[start:stop].decode("latin-1"), delimiter)
            writer.writerow((fields + [""] * width)[:width])
            pieces.append(line.getvalue().encode("latin-1"))
            line.truncate(line.seek(0))
    return b"".join([*pieces, data[done:]])
