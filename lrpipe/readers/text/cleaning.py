"""Takes out of a text what the options say is no part of its table. Every line keeps its number."""

import re
from typing import NamedTuple

from lrpipe.design.scope import fold_name
from lrpipe.readers.table import Request
from lrpipe.readers.text.header import after_lines
from lrpipe.readers.text.slabs import Slab

_QUOTED_CELL = rb'(?<![^\n,;|\t ])"(?:[^"]|"")*+"'


class Cleaning(NamedTuple):
    lines: frozenset[int] = frozenset()  # to empty, by number
    comment: bytes = b""  # lines that start with this are emptied too
    blanks: bool = False  # whether runs of blanks separate the fields. Each becomes one tab

    @classmethod
    def of(cls, request: Request, head: bytes) -> "Cleaning":
        reading = request.reading
        usual = (line for line in request.usual_skips if _holds_no_data(head, line, request))
        comment = b"" if reading.comment in (None, "none") else str(reading.comment).encode()
        return cls(frozenset(reading.skip_lines or usual), comment, reading.delimiter == "space")

    def apply(self, slab: Slab) -> Slab:
        data = slab.data
        if any(line > slab.lines_before for line in self.lines):
            lines = data.split(b"\n")
            for line in self.lines:
                if 0 < line - slab.lines_before <= len(lines):
                    lines[line - slab.lines_before - 1] = b""
            data = b"\n".join(lines)
        if self.comment and self.comment in data:
            data = _outside_quotes(rb"(?m:^)" + re.escape(self.comment) + rb"[^\n]*", b"", data)
        if self.blanks:
            data = _outside_quotes(rb"(?m:^[ \t]+|[ \t]+(?=\r?$))", b"", data)
            data = _outside_quotes(rb"[ \t]+", b"\t", data)
        return slab._replace(data=data)


NO_CLEANING = Cleaning()


def _outside_quotes(pattern: bytes, replacement: bytes, data: bytes) -> bytes:
    if b'"' not in data:
        return re.sub(pattern, replacement, data)
    return re.sub(b"(%b)|%b" % (_QUOTED_CELL, pattern), lambda match: match[1] or replacement, data)


def _holds_no_data(head: bytes, line: int, request: Request) -> bool:
    """Whether a line has text, but neither a number nor the name of a wanted column."""
    if line > head.count(b"\n"):
        return False
    text = head[after_lines(head, line - 1) : after_lines(head, line)].decode(errors="replace")
    cells = {fold_name(cell.strip('" ')) for cell in re.split(r"[,;|\t\r\n]", text)} - {""}
    cells |= set(fold_name(text).split()) if len(cells) == 1 else set()
    has_number = any(re.fullmatch(r"\W*[0-9][0-9., ]*(e[-+]?[0-9]+)?\W*", cell) for cell in cells)
    return bool(cells) and not has_number and cells.isdisjoint(map(fold_name, request.wanted))
