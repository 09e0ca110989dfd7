"""Arrow IPC files and in-memory tables, and what they share with Parquet."""

import abc
import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl
import pyarrow as pa

from lrpipe.numerics.block import block_rows
from lrpipe.runtime import paths
from lrpipe.runtime.engine import MB, TASK_BYTES, Engine
from lrpipe.runtime.errors import InputError, printable
from lrpipe.sources.files import File
from lrpipe.sources.table import Piece, Raw, tidy_names


def to_series(array: Any) -> pl.Series:
    if isinstance(array, pl.Series):
        return array
    kind = array.type
    if pa.types.is_dictionary(kind):
        return to_series(array.dictionary).gather(pl.Series(array.indices))
    if pa.types.is_float16(kind):
        array = array.cast(pa.float32())
    elif pa.types.is_decimal(kind) and not pa.types.is_decimal128(kind):
        return pl.Series(array.cast(pa.string())).cast(pl.Float64)
    series = pl.Series(array)
    if series.dtype == pl.Binary:  # old writers store text without saying so
        return pl.Series([value and value.decode(errors="backslashreplace") for value in series], dtype=pl.String)
    return series.cast(pl.String) if series.dtype == pl.Null else series


def _is_flat(field: Any) -> bool:
    return not pa.types.is_nested(field.type) and not isinstance(field.type, pa.BaseExtensionType)


@contextlib.contextmanager
def readable(shown: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
            raise  # the storage failed, not the file
        reason = printable(str(error).split(": ")[-1].split("\n")[0][:120]).rstrip(". ")
        raise InputError(f"{shown} is damaged or incomplete ({reason}). Write or copy it again.") from None


def as_raw(batches: Iterable[Any], positions: list[int], shown: str, first_row: int) -> Iterator[Raw]:
    with readable(shown):
        for batch in batches:
            place = functools.partial(_place, shown, first_row)
            yield Raw(batch.num_rows, dict(zip(positions, batch.columns)), place)
            first_row += batch.num_rows


def _cut(batches: Iterable[Any]) -> Iterator[Any]:
    """The batches, a block at a time."""
    for batch in batches:
        step = block_rows(batch.num_columns)
        yield from (batch.slice(start, step) for start in range(0, len(batch), step))


def batch_bytes(rows: int, columns: int) -> int:
    """The memory for a batch, the one before it, and what encoding makes of them."""
    return 10 * MB + rows * (16 * columns + 40)


def _place(shown: str, first_row: int, row: int) -> str:
    return f"{shown}, row {first_row + row + 1}"


class Columnar(abc.ABC):
    typed = True

    def __init__(self, shown: str, schema: Any) -> None:
        self.shown, self.notes = shown, list[str]()
        self.names = tidy_names(["" if n.startswith("__index_level_") else n for n in schema.names], shown)
        self.single = frozenset(i for i, kind in enumerate(schema.types) if kind == pa.float32())
        self._flat = [i for i, field in enumerate(schema) if _is_flat(field)]

    def decimal(self) -> str | None:
        return "."

    @abc.abstractmethod
    def _head(self, positions: list[int], rows: int) -> Iterator[Raw]: ...

    def sample(self, rows: int) -> list[pl.Series | None]:
        raw = next(self._head(self._flat, rows), None)
        columns = raw.columns if raw else dict.fromkeys(self._flat, pl.Series(dtype=pl.String))
        return [to_series(columns[i][:rows]) if i in columns else None for i in range(len(self.names))]


def arrow_file(file: File) -> Any:
    return paths.open_reader(file.url) if paths.is_remote(file.url) else pa.OSFile(file.url)


@dataclass(frozen=True)
class IpcPiece:
    file: File
    rows: int
    first_row: int = 0

    def task_bytes(self, columns: Mapping[int, bool]) -> int:
        return TASK_BYTES

    def read(self, columns: Mapping[int, bool]) -> Iterator[Raw]:
        positions = sorted(columns)
        with _ipc(self.file) as (_, batches):
            yield from as_raw(_cut(batch.select(positions) for batch in batches), positions, self.file.shown, 0)


@contextlib.contextmanager
def _ipc(file: File) -> Iterator[tuple[Any, Iterable[Any]]]:
    with readable(file.shown), arrow_file(file) as source:
        if paths.read(file.url, 0, 6) == b"ARROW1":
            reader = pa.ipc.open_file(source)
            yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = pa.ipc.open_stream(source)
            yield reader.schema, reader


class IpcTable(Columnar):
    def __init__(self, file: File) -> None:
        with _ipc(file) as (schema, _):
            super().__init__(file.shown, schema)
        self._piece = IpcPiece(file, file.size // (6 * max(len(self.names), 1)))

    def _head(self, positions: list[int], rows: int) -> Iterator[Raw]:
        return self._piece.read(dict.fromkeys(positions, True))

    def pieces(self, engine: Engine) -> list[Piece]:
        return [self._piece]


@dataclass(frozen=True, eq=False)
class MemoryPiece:
    table: Any
    first_row: int

    @property
    def rows(self) -> int:
        return int(self.table.num_rows)

    def task_bytes(self, columns: Mapping[int, bool]) -> int:
        return batch_bytes(block_rows(len(columns)), len(columns))

    def read(self, columns: Mapping[int, bool]) -> Iterator[Raw]:
        positions = sorted(columns)
        return as_raw(_cut(self.table.select(positions).to_batches()), positions, MemoryTable.SHOWN, self.first_row)


def _as_arrow(table: Any) -> Any:
    if hasattr(table, "select_dtypes"):  # pandas, whose categories may be intervals or other objects
        table = table.copy(deep=False)
        for name in table.select_dtypes("category"):
            table[name] = table[name].cat.rename_categories(str)
        return pa.Table.from_pandas(table, preserve_index=False)
    if isinstance(table, dict | list):
        table = pl.DataFrame(table, strict=False)
    return table.to_arrow() if isinstance(table, pl.DataFrame) else pa.table(table)


class MemoryTable(Columnar):
    SHOWN = "The table"

    def __init__(self, table: Any) -> None:
        try:
            self._table = _as_arrow(table)
        except (pa.ArrowException, pl.exceptions.PolarsError, TypeError, ValueError) as error:
            reason = str(error).split("\n")[0][:150]
            raise InputError(f"Give paths, or a pandas, Polars or Arrow table. This one fails: {reason}") from None
        super().__init__(self.SHOWN, self._table.schema)

    def _head(self, positions: list[int], rows: int) -> Iterator[Raw]:
        return MemoryPiece(self._table.slice(0, rows).combine_chunks(), 0).read(dict.fromkeys(positions, True))

    def pieces(self, engine: Engine) -> list[Piece]:
        step = 4 * block_rows(len(self.names))
        return [MemoryPiece(self._table.slice(start, step), start) for start in range(0, len(self._table), step)]
