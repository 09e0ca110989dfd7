"""Text files as UTF-8 slabs that end where a record ends."""

import codecs
import contextlib
import functools
import gzip
import io
import itertools
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from lrpipe import limits
from lrpipe.arrays import Array
from lrpipe.compute import storage
from lrpipe.compute.engine import Engine
from lrpipe.errors import InputError, listed, quoted
from lrpipe.options.groups import Reading
from lrpipe.readers.files import File
from lrpipe.readers.text.sheets import read_sheet

SLAB_BYTES = 8 << 20
HEAD_BYTES = 1 << 20
SLICE_BYTES = 1 << 18
TAIL_BYTES = 1 << 16  # a shorter end joins the slab before it, so that a final Total row is seen as final


class Slab(NamedTuple):
    data: bytes
    lines_before: int
    last: bool


class Span(NamedTuple):
    """Bytes of a plain file that make one slab."""

    start: int
    stop: int
    lines_before: int
    lines: int


def too_long(shown: str, line: int) -> InputError:
    return InputError(
        f"{shown}, line {line}: the line is over the limit of {limits.LINE_BYTES >> 20} MB. "
        "Check that this is a table, and that every quote is closed."
    )


def undecodable(place: str, encoding: str) -> InputError:
    return InputError(f"{place} is not {encoding} text. Pass its encoding, such as --encoding cp1252.")


@dataclass(frozen=True)
class Text:
    """A file's text. A plain file can be read from any offset; others only from the start."""

    file: File
    packing: str  # "", gzip, zstd, zip or xlsx
    sheet: str | None
    encoding: str = "utf-8"
    plain: bool = False
    start: int = 0  # bytes of a byte-order mark

    @classmethod
    def open(cls, file: File, packing: str, reading: Reading) -> tuple["Text", bytes, bool]:
        """The text, its first lines in UTF-8, and whether those are all of it."""
        with cls(file, packing, reading.sheet)._bytes() as stream:
            head = stream.read(HEAD_BYTES)
        encoding = "utf-8" if packing == "xlsx" else _encoding(head, reading, file.shown)
        plain = not packing and encoding == "utf-8" and (b"\r" not in head.replace(b"\r\n", b"")[:-1])
        start = len(codecs.BOM_UTF8) if plain and head.startswith(codecs.BOM_UTF8) else 0
        text = cls(file, packing, reading.sheet, encoding, plain, start)
        with text._utf8(0) as read:
            head = read(HEAD_BYTES)
            while head.count(b"\n") < 3 and len(head) <= 3 * limits.LINE_BYTES and (more := read(HEAD_BYTES)):
                head += more
            whole = not read(1)
        if max(map(len, head.split(b"\n", 3)[:3])) > limits.LINE_BYTES:
            raise too_long(file.shown, min(head.count(b"\n"), 2) + 1)
        return text, head if whole else head[: _record_end(head, True)], whole

    @contextlib.contextmanager
    def _bytes(self) -> Iterator[IO[bytes]]:
        with contextlib.ExitStack() as stack:
            stream: Any = stack.enter_context(storage.open_reader(self.file.url))
            stream = io.BufferedReader(stream, SLAB_BYTES) if self.packing else stream
            try:
                if self.packing == "gzip":
                    stream = gzip.GzipFile(fileobj=stream)
                elif self.packing == "zstd":
                    stream = pa.CompressedInputStream(stream, "zstd")
                elif self.packing == "zip":
                    stream = self._member(zipfile.ZipFile(stream))
                elif self.packing == "xlsx":
                    stream = io.BytesIO(read_sheet(self.file, self.sheet).text)
                yield stream
            except (OSError, EOFError, zlib.error, zipfile.BadZipFile, RuntimeError) as error:
                if type(error) not in (OSError, gzip.BadGzipFile) and isinstance(error, OSError):
                    raise
                if getattr(error, "errno", None) or not self.packing:
                    raise
                raise InputError(
                    f"{self.file.shown} is damaged or incomplete, or needs a password. Copy it again."
                ) from None

    def _member(self, archive: zipfile.ZipFile) -> IO[bytes]:
        names = [n for n in archive.namelist() if not n.endswith("/") and not n.startswith(("__MACOSX", "."))]
        if len(names) != 1:
            raise InputError(f"{self.file.shown} holds {len(names)} files ({listed(names, 4)}). Unpack it first.")
        return archive.open(names[0])

    @contextlib.contextmanager
    def _utf8(self, offset: int) -> Iterator[Callable[[int], bytes]]:
        """A function that reads on from `offset` of the UTF-8 text."""
        with self._bytes() as stream:
            if self.plain:
                stream.seek(self.start + offset)
                yield stream.read
                return
            decoded = io.TextIOWrapper(stream, "utf-8-sig" if self.encoding == "utf-8" else self.encoding)
            try:
                while offset > 0 and (line := decoded.readline()):
                    offset -= len(line.encode())
                yield lambda size: decoded.read(size).encode()
            except UnicodeError:
                raise undecodable(self.file.shown, self.encoding) from None

    def slabs(self, offset: int, lines_before: int, quoting: bool) -> Iterator[Slab]:
        """Everything from `offset` on, in order."""
        with self._utf8(offset) as read:
            data = read(SLAB_BYTES)
            while len(more := read(SLAB_BYTES)) > TAIL_BYTES:
                end = _record_end(data, quoting)
                if len(data) - end > limits.LINE_BYTES:
                    raise too_long(self.file.shown, lines_before + data.count(b"\n", 0, end) + 1)
                yield Slab(data[:end], lines_before, False)
                lines_before = lines_before + data.count(b"\n", 0, end)
                data = data[end:] + more
            yield Slab(data + more, lines_before, True)

    def slab(self, span: Span) -> Slab:
        return Slab(storage.read(self.file.url, span.start, span.stop), span.lines_before, span.stop == self.file.size)

    def spans(self, offset: int, lines_before: int, quoting: bool, engine: Engine) -> list[Span]:
        """Cut a plain file into slabs. Counting quotes tells which line ends lie inside a field."""
        begin = self.start + offset
        size = self.file.size
        starts = list(range(begin, max(size - TAIL_BYTES, begin + 1), SLAB_BYTES))
        cuts = [(begin, lines_before)]
        inside = 0
        lines = lines_before
        counts = engine.map(functools.partial(self._count, quoting), starts, 3 * SLAB_BYTES)
        for start, (ends, quotes, first_ends) in zip(starts, counts):
            if start > begin and first_ends:
                position, index = first_ends.get(inside) or first_ends[1 - inside]
                inside ^= inside not in first_ends  # a stray quote, such as 5" for inches
                if start + position + 1 < size:
                    cuts.append((start + position + 1, lines + index + 1))
            elif not ends and size - start > limits.LINE_BYTES:
                raise too_long(self.file.shown, lines + 1)
            lines = lines + ends
            inside = (inside + quotes) % 2
        cuts.append((size, lines))
        return [Span(a, b, before, after - before) for (a, before), (b, after) in itertools.pairwise(cuts)]

    def _count(self, quoting: bool, start: int) -> tuple[int, int, dict[int, tuple[int, int]]]:
        """Line ends and quotes in one stretch, and its first line end after even and after odd quotes."""
        data = storage.read(self.file.url, start, min(start + SLAB_BYTES, self.file.size))
        if not quoting or b'"' not in data:
            ends = int(counts_by_slice(data, b"\n").sum())
            return ends, 0, {0: (data.index(b"\n"), 0)} if ends else {}
        places, odd, quotes = _line_ends(data)
        firsts = {parity: np.flatnonzero(odd == parity)[:1] for parity in (0, 1)}
        return len(places), quotes, {p: (int(places[i[0]]), int(i[0])) for p, i in firsts.items() if len(i)}


def _slices(data: bytes) -> Iterator[tuple[int, Array]]:
    """Going by slices keeps the bytes, and what comparing them gives, in the cache."""
    array = np.frombuffer(data, np.uint8)
    return ((start, array[start : start + SLICE_BYTES]) for start in range(0, len(array), SLICE_BYTES))


def counts_by_slice(data: bytes, wanted: bytes) -> Array:
    """How often each wanted byte occurs in each slice: bytes × slices."""
    counts = [[np.count_nonzero(cells == byte) for byte in wanted] for _, cells in _slices(data)]
    return np.array(counts, np.int64).reshape(-1, len(wanted)).T


def positions(data: bytes, byte: int) -> Array:
    found = [np.flatnonzero(cells == byte) + start for start, cells in _slices(data)]
    return np.concatenate(found) if found else np.empty(0, np.int64)


def _line_ends(data: bytes) -> tuple[Array, Array, int]:
    """Where lines end, whether an odd number of quotes precedes each end, and the number of quotes."""
    ends = positions(data, 10)
    quotes = positions(data, 34)
    return ends, np.searchsorted(quotes, ends) % 2, len(quotes)


def _record_end(data: bytes, quoting: bool) -> int:
    """The length of `data` up to its last line end outside quotes."""
    last = data.rfind(b"\n") + 1
    if not quoting or data.count(b'"', 0, last) % 2 == 0:
        return last
    ends, odd, _ = _line_ends(data)
    outside = ends[odd == 0]
    return int(outside[-1]) + 1 if len(outside) and last - outside[-1] < TAIL_BYTES else last


def _encoding(head: bytes, reading: Reading, shown: str) -> str:
    import charset_normalizer

    if reading.encoding:
        try:
            "".encode(reading.encoding)  # refuses codecs that are not for text, such as hex
            return codecs.lookup(reading.encoding).name.removesuffix("-sig")
        except (LookupError, ValueError):
            raise InputError(f"--encoding {quoted(reading.encoding)} is unknown. Try cp1252 or utf-16.") from None
    while len(head) > HEAD_BYTES - 1024 and not head[-2:].isascii():  # do not end inside a character
        head = head[:-2]
    # Windows code pages cannot be told apart on a table's few words, so only the Western one is tried.
    matches = charset_normalizer.from_bytes(
        head, cp_isolation=["ascii", "utf_8", "utf_16", "cp1252"], threshold=100, preemptive_behaviour=False
    )
    # On a few cells the library may like another reading better, but valid UTF-8 does not arise by chance.
    best = next((match for match in matches if "utf_8" in match.could_be_from_charset), matches.best())
    if best is None or "\0" in str(best):
        raise InputError(f"{shown} has zero bytes or is in no known encoding. If it is a text table, pass --encoding.")
    return codecs.lookup(best.encoding).name.replace("ascii", "utf-8")
