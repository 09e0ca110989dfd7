"""Parquet files, a few row groups to a piece."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from lrpipe.compute import memory, storage
from lrpipe.compute.engine import Engine, read_ahead
from lrpipe.compute.temporary import temporary_folder
from lrpipe.linalg.block import block_rows
from lrpipe.readers.arrow import Columnar, arrow_file, as_raw, readable
from lrpipe.readers.files import File
from lrpipe.readers.table import Piece, Raw

PIECE_ROWS = 1_000_000
HUGE_GROUP_ROWS = 8_000_000
PAGE_BYTES = 1 << 20


@functools.lru_cache(maxsize=4)
def _footer(file: File) -> tuple[Any, Any]:
    import pyarrow.parquet as pq

    with readable(file.shown), arrow_file(file) as source:
        footer = pq.read_metadata(source)
        return footer, footer.schema.to_arrow_schema()


@dataclass(frozen=True)
class ParquetPiece:
    file: File
    groups: list[int]
    first_row: int
    rows: int
    page_bytes: int  # of a column's open page

    def task_bytes(self, columns: Mapping[int, bool]) -> int:
        return memory.parquet_bytes(min(self._batch_rows(columns), self.rows), len(columns), self.page_bytes)

    def _batch_rows(self, columns: Mapping[int, bool]) -> int:
        """Every batch of a category brings its whole dictionary, so those batches are longer, and equal."""
        rows = block_rows(len(columns))
        if all(columns.values()) or not self.rows:
            return rows
        return math.ceil(self.rows / max(1, round(self.rows / (2 * rows))))

    def _as_dictionaries(self, footer: Any, names: set[str]) -> list[str]:
        """Those of these columns that pyarrow can decode as dictionaries: all that are not delta-encoded."""
        leaves = [j for j in range(footer.num_columns if names else 0) if footer.schema.column(j).path in names]
        chunks = (footer.row_group(group).column(j) for group in self.groups for j in leaves)
        return sorted(names - {chunk.path_in_schema for chunk in chunks if "DELTA" in " ".join(chunk.encodings)})

    def read(self, columns: Mapping[int, bool], head: int | None = None) -> Iterator[Raw]:
        """With `head`, only that many rows are wanted."""
        import pyarrow.parquet as pq

        footer, schema = _footer(self.file)
        positions = sorted(columns)
        shown = self.file.shown
        names = schema.names
        step = head or self._batch_rows(columns)
        with readable(shown), arrow_file(self.file) as source:
            reader = pq.ParquetFile(
                source,
                metadata=footer,
                read_dictionary=self._as_dictionaries(footer, {names[i] for i in positions if not columns[i]}),
                pre_buffer=False,
                buffer_size=(1 << 20) if storage.is_remote(self.file.url) else 1 << 14,
                coerce_int96_timestamp_unit="us",
                page_checksum_verification=True,
            )
            decode = functools.partial(reader.iter_batches, step, use_threads=False)
            width = memory.OPEN_PAGE_BYTES // self.page_bytes
            sets = [[names[i] for i in positions[start : start + width]] for start in range(0, len(positions), width)]
            if len(sets) <= 1:
                batches = decode(self.groups, [names[i] for i in positions])
            elif head:
                batches = [_side_by_side([next(decode(self.groups, each)) for each in sets])] if self.groups else []
            else:
                batches = (b for group in self.groups for b in _by_sets(decode([group], each) for each in sets))
            if self.rows > HUGE_GROUP_ROWS:  # it cannot be split, so decode it ahead
                decoded = iter(batches)
                ahead = read_ahead(lambda _: next(decoded, None), itertools.count(), 1)
                batches = itertools.takewhile(lambda batch: batch is not None, ahead)
            yield from as_raw(batches, positions, shown, self.first_row)


def _side_by_side(batches: list[Any]) -> Any:
    columns = [column for batch in batches for column in batch.columns]
    return pa.RecordBatch.from_arrays(columns, [name for batch in batches for name in batch.schema.names])


def _by_sets(decoders: Iterator[Iterator[Any]]) -> Iterator[Any]:
    """Batches of more columns than can be decoded at once. Each set of them goes through a temporary file."""
    with temporary_folder() as folder, contextlib.ExitStack() as stack:
        streams = []
        for i, batches in enumerate(decoders):
            if (first := next(batches, None)) is None:
                return
            file = pa.output_stream(f"{folder}/{i}", buffer_size=1 << 20)
            with file, pa.ipc.new_stream(file, first.schema) as writer:
                for batch in itertools.chain([first], batches):
                    writer.write(batch)
            streams.append(pa.ipc.open_stream(stack.enter_context(pa.OSFile(f"{folder}/{i}"))))
        yield from map(_side_by_side, map(list, zip(*streams, strict=True)))


class ParquetTable(Columnar):
    def __init__(self, file: File) -> None:
        footer, schema = _footer(file)
        self._file = file
        groups = [footer.row_group(i) for i in range(footer.num_row_groups)]
        self._sizes = [group.num_rows for group in groups]
        largest = max((group.total_byte_size for group in groups), default=0)
        self._page_bytes = min(largest // max(footer.num_columns, 1) + 1, PAGE_BYTES)
        super().__init__(file.shown, schema, footer.num_rows)

    def _head(self, positions: list[int], rows: int) -> Iterator[Raw]:
        piece = ParquetPiece(self._file, list(range(len(self._sizes))), 0, 0, self._page_bytes)
        return piece.read(dict.fromkeys(positions, True), rows)

    def pieces(self, engine: Engine) -> list[Piece]:
        pieces: list[Piece] = []
        groups = []
        first = 0
        rows = 0
        for group, size in enumerate(self._sizes):
            groups.append(group)
            rows += size
            if rows >= min(PIECE_ROWS, 7 * block_rows(len(self.names))) or group == len(self._sizes) - 1:
                pieces.append(ParquetPiece(self._file, groups, first, rows, self._page_bytes))
                groups = []
                first = first + rows
                rows = 0
        return pieces
