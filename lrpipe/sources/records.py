"""Checks the shape of every record before Polars sees it, since Polars pads short rows silently."""

import csv
import io
import re
from dataclasses import dataclass

import numpy as np

from lrpipe.numerics.arrays import Array
from lrpipe.numerics.jit import exact_kernel
from lrpipe.runtime import limits
from lrpipe.runtime.errors import InputError, counted
from lrpipe.sources.header import Header, split_fields
from lrpipe.sources.lines import Slab, counts_by_slice, positions, too_long

START, STOP, LINE, FIELDS, FILLED, STRAY = range(6)
_TOTAL = re.compile(r"(grand |overall )?totals?:?", re.IGNORECASE)


@exact_kernel(150_000)
def _scan(data: Array, ends: Array, delimiter: int, out: Array) -> int:
    """Describe each record in a row of `out` and count them. The count is negative if a quote stays open.

    FILLED counts the fields up to the last one that holds anything. STRAY marks a quote in mid-field.
    """
    count = start = begin = first_line = stray = 0
    fields, inside = 1, False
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
                    inside, previous = byte != 34, 256
                elif byte == delimiter:
                    fields, previous, padded = fields + 1, byte, False
                elif byte == 34:
                    inside = previous == delimiter or (previous == 256 and not padded)
                    stray |= padded or not inside
                elif byte != 13:
                    stray |= previous == 256
                    previous, padded = previous if byte == 32 else byte, True
        start = ends[line] + 1
        if not inside:
            end, filled = ends[line], fields
            while end > begin and (data[end - 1] == delimiter or data[end - 1] == 32 or data[end - 1] == 13):
                filled, end = filled - int(data[end - 1] == delimiter), end - 1
            row = out[count]
            row[START], row[STOP], row[LINE] = begin, start, first_line
            row[FIELDS], row[FILLED], row[STRAY] = fields, filled if end > begin else 0, stray
            count, begin, first_line, fields, stray = count + 1, start, line + 1, 1, 0
    out[count, LINE] = first_line
    return -count - 1 if inside else count


@dataclass
class Records:
    """The rows of a slab. `regular` holds them all with `width` fields; a bad row is empty there."""

    slab: Slab
    table: Array
    regular: bytes
    width: int
    problems: dict[int, str]
    total_line: int | None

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
    ends, delimiters = counts_by_slice(slab.data, b"\n" + header.delimiter.encode())
    balanced = ends.all() and slab.data.endswith(b"\n") and delimiters.sum() == ends.sum() * (header.columns - 1)
    return int(ends.sum()) if balanced else 0


def check_records(slab: Slab, header: Header, shown: str) -> Records:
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
    total_line = None
    if slab.last:
        end = _after_last_filled(every, count)
        if end and _is_total(data, every[end - 1], header.delimiter):
            total_line = slab.lines_before + int(every[end - 1, LINE]) + 1
            end = _after_last_filled(every, end - 1)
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
    return Records(slab, table, regular, width, problems, total_line)


def _after_last_filled(every: Array, stop: int) -> int:
    return int(np.flatnonzero(every[:stop, FILLED]).max(initial=-1)) + 1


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
    pieces, done = [], 0
    line = io.StringIO()
    writer = csv.writer(line, delimiter=delimiter, lineterminator="\n")
    for index in np.flatnonzero(odd):
        start, stop = every[index, START], every[index, STOP]
        pieces.append(data[done:start])
        done = stop
        if not blank[index]:
            fields = [] if wrong[index] else split_fields(data[start:stop].decode("latin-1"), delimiter)
            writer.writerow((fields + [""] * width)[:width])
            pieces.append(line.getvalue().encode("latin-1"))
            line.truncate(line.seek(0))
    return b"".join([*pieces, data[done:]])
