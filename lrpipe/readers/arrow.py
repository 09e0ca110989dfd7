"""Arrow IPC files and in-memory tables, and what they share with Parquet."""

import abc
import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl
import pyarrow as pa

from lrpipe.compute import storage
from lrpipe.compute.engine import Engine
from lrpipe.compute.memory import TASK_BYTES, batch_bytes
from lrpipe.design.batch import Levels
from lrpipe.design.notation import fixed_offset
from lrpipe.errors import InputError, quoted
from lrpipe.linalg.block import block_rows
from lrpipe.readers.cells import zones
from lrpipe.readers.files import File
from lrpipe.readers.table import Declared, Piece, Raw, tidy_names

# Databases write "infinity" as the largest value of the type. Nothing real lies outside these years, 1 and 9999.
_EARLIEST_SECOND = -62_135_596_800
_LATEST_SECOND = 253_402_300_799
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def zone_of(array: Any) -> str | None:
    return array.type.tz if isinstance(array, pa.Array) and pa.types.is_timestamp(array.type) else None


def instants_of(array: Any) -> pl.Series | None:
    """A column of dates or times as datetimes without a zone, in UTC if it had one. None for any other column."""
    if isinstance(array, pl.Series):
        return instants_of(array.to_arrow()) if array.dtype in (pl.Date, pl.Datetime) else None
    if pa.types.is_dictionary(array.type):
        return instants_of(array.dictionary_decode()) if pa.types.is_temporal(array.type.value_type) else None
    if pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("s"), safe=False)
    if not pa.types.is_timestamp(array.type):
        return None
    ticks = pl.Series(array.view(pa.int64()))
    per_second = _PER_SECOND[array.type.unit]
    earliest = max(_EARLIEST_SECOND * per_second, 2 - 2**63)
    latest = min(_LATEST_SECOND * per_second, 2**63 - 2)
    if ticks.count() and not earliest <= ticks.min() <= ticks.max() <= latest:  # type: ignore[operator]
        ticks = ticks.set(~ticks.is_between(earliest, latest).fill_null(True), None)
    if per_second != 10**6:
        ticks = ticks // 1000 if per_second > 10**6 else ticks * (10**6 // per_second)
    return ticks.cast(pl.Datetime("us"))


def to_series(array: Any) -> pl.Series:
    if isinstance(array, pl.Series):
        return array
    kind = array.type
    if pa.types.is_dictionary(kind):
        return to_series(array.dictionary).gather(pl.Series(array.indices))
    if (instants := instants_of(array)) is not None:
        return _as_typed(array, instants)
    if isinstance(kind, pa.BaseExtensionType):
        return pl.Series([None if value is None else str(value) for value in array.to_pylist()], dtype=pl.String)
    if pa.types.is_float16(kind):
        array = array.cast(pa.float32())
    elif pa.types.is_decimal(kind) and not pa.types.is_decimal128(kind):
        return pl.Series(array.cast(pa.string())).cast(pl.Float64)
    series = pl.Series(array)
    if series.dtype == pl.Binary:  # old writers store text without saying so
        return pl.Series([value and value.decode(errors="backslashreplace") for value in series], dtype=pl.String)
    return series.cast(pl.String) if series.dtype == pl.Null else series


def _as_typed(array: Any, instants: pl.Series) -> pl.Series:
    """Times in their own type, less the endless ones. Polars has no fixed offsets, so such a zone becomes UTC."""
    if pa.types.is_date(array.type):
        return instants.cast(pl.Date)
    zone = zone_of(array)
    if zone and (fixed_offset(zone) is not None or not zones.is_known(zone)):
        zone = "UTC"
    if array.type.unit == "ns" and instants.null_count() == array.null_count:
        return pl.Series(array.view(pa.timestamp("ns", zone)))
    return instants.dt.replace_time_zone("UTC").dt.convert_time_zone(zone) if zone else instants


def _declared(kind: Any) -> Declared | None:
    if pa.types.is_dictionary(kind):
        return _declared(kind.value_type)
    if pa.types.is_null(kind):
        return None
    if pa.types.is_nested(kind) or pa.types.is_interval(kind):
        return Declared("nested")
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return Declared("time", zones.canonical(kind.tz) if getattr(kind, "tz", None) else None)
    if pa.types.is_temporal(kind):
        return Declared("duration" if pa.types.is_duration(kind) else "time of day")
    if pa.types.is_boolean(kind):
        return Declared("boolean")
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    return Declared("number" if is_number else "text")


@contextlib.contextmanager
def readable(shown: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
            raise  # the storage failed, not the file
        raise InputError(f"{shown} is damaged or incomplete. Write or copy it again.") from None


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


def _place(shown: str, first_row: int, row: int) -> str:
    return f"{shown}, row {first_row + row + 1}"


class Columnar(abc.ABC):
    typed = True
    native = True
    points = True
    elsewhere = ""

    def __init__(self, shown: str, schema: Any, rows: int | None, unranked: Collection[int] = ()) -> None:
        """`unranked` are the positions of categories whose order of levels counts, though it is none of size."""
        self.shown = shown
        self.notes = list[str]()
        self.names = tidy_names(["" if n.startswith("__index_level_") else n for n in schema.names], shown)
        self.single = frozenset(i for i, kind in enumerate(schema.types) if kind == pa.float32())
        self.declared = [_declared(kind) for kind in schema.types]
        self._rows = rows
        ranked = [i for i, kind in enumerate(schema.types) if pa.types.is_dictionary(kind) and kind.ordered]
        for i in [*ranked, *unranked]:
            if raw := next(self._head([i], 1), None):
                labels = Levels.of(to_series(raw.columns[i].dictionary)).labels.str.normalize("NFC")
                self.declared[i] = Declared("text", order=tuple(labels.unique(maintain_order=True)), ranked=i in ranked)

    @abc.abstractmethod
    def _head(self, positions: list[int], rows: int) -> Iterator[Raw]: ...

    def sample(self, rows: int, positions: Sequence[int]) -> list[pl.Series]:
        found: dict[int, list[pl.Series]] = {i: [] for i in positions}
        left = rows
        for raw in self._head(sorted(found), rows) if found else ():
            for i, pieces in found.items():
                pieces.append(to_series(raw.columns[i][:left]))
            left -= raw.rows
            if left <= 0:
                break
        return [pl.concat(found[i] or [pl.Series(dtype=pl.String)]) for i in positions]

    def is_within(self, rows: int) -> bool:
        return self._rows is not None and self._rows <= rows


def arrow_file(file: File) -> Any:
    return storage.open_reader(file.url) if storage.is_remote(file.url) else pa.OSFile(file.url)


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
        if storage.read(file.url, 0, 6) == b"ARROW1":
            reader = pa.ipc.open_file(source)
            yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = pa.ipc.open_stream(source)
            yield reader.schema, reader


class IpcTable(Columnar):
    def __init__(self, file: File) -> None:
        with _ipc(file) as (schema, _):
            self._piece = IpcPiece(file, file.size // (6 * max(len(schema), 1)))
        super().__init__(file.shown, schema, None)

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


@dataclass(frozen=True, eq=False)
class InMemory:
    """A user's table in Arrow's form. A stream can be read only once, so it is gathered here."""

    table: Any
    unranked: tuple[int, ...] = ()  # the positions of pandas' unordered categories

    @classmethod
    def of(cls, data: Any) -> "InMemory":
        try:
            if hasattr(data, "select_dtypes"):
                return cls._of_pandas(data)
            if isinstance(data, dict | list):
                data = pl.DataFrame(data, strict=False)
            return cls(data.to_arrow() if isinstance(data, pl.DataFrame) else pa.table(data))
        except InputError:
            raise
        except (pa.ArrowException, pl.exceptions.PolarsError, TypeError, ValueError):
            raise InputError(
                f"Give paths, or a pandas, Polars or Arrow table. This {type(data).__name__} cannot be read as one: "
                "its columns need distinct names, one length and one type each."
            ) from None

    @classmethod
    def _of_pandas(cls, frame: Any) -> "InMemory":
        columns = []
        unranked = []
        for i, (name, column) in enumerate(frame.items()):
            if column.dtype == "category":  # its levels may be intervals or other objects
                column = column.cat.rename_categories(str)
                unranked += [] if column.cat.ordered else [i]
            elif str(column.dtype).startswith("period"):
                column = column.dt.to_timestamp()
            try:
                columns.append(pa.array(column, from_pandas=True))
            except (pa.ArrowException, OverflowError, TypeError):
                raise InputError(
                    f"Column {quoted(name)} of the table holds values of several types. Convert it to one, or drop it."
                ) from None
        return cls(pa.Table.from_arrays(columns, list(map(str, frame.columns))), tuple(unranked))


class MemoryTable(Columnar):
    SHOWN = "The table"

    def __init__(self, origin: InMemory) -> None:
        self._table = origin.table
        super().__init__(self.SHOWN, self._table.schema, len(self._table), origin.unranked)

    def _head(self, positions: list[int], rows: int) -> Iterator[Raw]:
        return MemoryPiece(self._table.slice(0, rows), 0).read(dict.fromkeys(positions, True))

    def pieces(self, engine: Engine) -> list[Piece]:
        step = 4 * block_rows(len(self.names))
        return [MemoryPiece(self._table.slice(start, step), start) for start in range(0, len(self._table), step)]
