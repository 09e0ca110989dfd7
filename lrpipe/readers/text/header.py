"""Finds the header of a delimited file: the line that names the wanted columns."""

import csv
import re
import statistics
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from lrpipe.design.scope import fold_name
from lrpipe.errors import InputError, counted
from lrpipe.options.groups import Reading
from lrpipe.readers.table import tidy_names

SEARCHED_LINES = 100
_DELIMITERS = "\t;|,"  # a comma is the likeliest to be part of a name, so it comes last
_FIELD_LIMIT = threading.Lock()  # the csv module has one limit for the whole process


@dataclass(frozen=True)
class Header:
    names: list[str]
    delimiter: str
    columns: int  # fields of the header, unnamed ones at its end included
    widths: frozenset[int]  # field counts that a row may have, given empty trailing columns
    lines: int  # lines before the first row
    skipped: int  # lines above the header that hold text


def split_fields(record: str, delimiter: str) -> list[str]:
    try:
        return _fields(record.rstrip("\r\n"), delimiter)
    except csv.Error:  # a line break outside quotes
        return _fields(record.replace("\r", " ").replace("\n", " "), delimiter)


def _fields(record: str, delimiter: str) -> list[str]:
    with _FIELD_LIMIT:
        usual = csv.field_size_limit(max(csv.field_size_limit(), len(record)))
        try:
            return next(csv.reader([record], delimiter=delimiter, skipinitialspace=delimiter != " "), [])
        finally:
            csv.field_size_limit(usual)


def find_header(head: bytes, wanted: Sequence[str], reading: Reading, shown: str) -> Header:
    raw = list(islice(_records(head), SEARCHED_LINES))
    records = [record.decode(errors="replace") for record in raw]
    uncommented = [_without_mark(record) for record in records]
    separators = re.escape(reading.delimiter or _DELIMITERS)
    cell = re.compile(rf'"(?:[^"]|"")*+"|[^{separators}\s][^{separators}]*')
    cells = [[fold_name(text.strip('"')) for text in cell.findall(record[:300_000])] for record in uncommented]
    filled = [i for i, line in enumerate(cells) if any(line)]
    if not filled:
        raise InputError(f"{shown} is empty. Remove it, or wait until it is written.")

    folded = {fold_name(name) for name in wanted or reading.names}
    scores = [len(folded.intersection(line)) for line in cells]
    candidates = [i for i in filled if scores[i] == max(scores)]
    widths = [len(cells[i]) for i in candidates]
    usual = max(widths) if max(scores) else statistics.median_high(widths)
    candidates = [i for i in candidates if len(cells[i]) > usual / 2]  # a title is narrower than the table
    line = min(candidates, key=lambda i: records[i].startswith("#"))  # a comment may list the columns too
    headless = bool(reading.names) and (not folded or max(scores) < len(folded))
    line = filled[0] if headless else line

    delimiter = reading.delimiter or _delimiter(records[line])
    names = list(reading.names) if headless else split_fields(uncommented[line], delimiter)
    body = line + (not headless)
    rows = [split_fields(records[i], delimiter) for i in filled if i >= body][:20]
    if headless and rows and len(rows[0]) < len(names):
        raise InputError(f"{shown} has {counted(len(rows[0]), 'column')}, but --names gives {len(names)}.")
    # Between commas, one field too many is more likely a decimal comma, so there the name must be in quotes.
    could_be_named = not headless and rows and (delimiter != "," or records[body].startswith('"'))
    if could_be_named and _has_row_names(rows, len(names)):
        names.insert(0, "")
    width = len(names)
    names = tidy_names(names, shown)
    while names and not names[-1]:
        names.pop()
    padded = statistics.mode(map(len, rows)) if rows else width
    return Header(
        names=names,
        delimiter=delimiter,
        columns=width,
        widths=frozenset({len(names), width, max(padded, len(names))}),
        lines=sum(record.rstrip(b"\n").count(b"\n") + 1 for record in raw[:body]),
        skipped=filled.index(line),
    )


def _without_mark(line: str) -> str:
    """NumPy writes its header as a comment. But a column may be named "# of rooms", so the name must be one word."""
    return line[2:] if re.match(rf"# \w+[{_DELIMITERS}]", line) else line


def after_lines(data: bytes, lines: int) -> int:
    """The offset at which so many lines end."""
    offset = 0
    for _ in range(lines):
        offset = data.find(b"\n", offset) + 1 or len(data)
    return offset


def _has_row_names(rows: list[list[str]], headings: int) -> bool:
    """R's write.table starts each row with a distinct name, and gives those no heading."""
    longer = all(len(row) == headings + 1 for row in rows) and any(row[-1] for row in rows)
    return longer and len({row[0] for row in rows}) == len(rows)


def _records(head: bytes) -> Iterator[bytes]:
    """Lines, joined where a quoted cell runs over several."""
    for match in re.finditer(rb'(?:(?<![^\n,;|\t])"(?:[^"]|"")*+"|[^\n])++\n?|\n', head):
        yield match[0]


def _delimiter(line: str) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    # Quoted names say nothing of the dialect, and the added comma settles a table of one column.
    return sniffer.sniff(re.sub(r"\"[^\"]*\"|['\"\r\n]", "", line[:20_000]) + ",", _DELIMITERS).delimiter
