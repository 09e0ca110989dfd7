"""One drop's stored rows: shuffled, grouped by fold with the held-out rows last, and never changed."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from lrpipe.arrays import Array, as_json, from_json, pack, unpack
from lrpipe.compute import progress, storage
from lrpipe.data.chunks import READING_BYTES, DamagedChunk, StoredArray
from lrpipe.errors import InputError, printable
from lrpipe.kernels.sampling import GROUPS
from lrpipe.linalg.block import Block, Layout
from lrpipe.linalg.labels import Labels
from lrpipe.linalg.moments import Moments

COMPLETE = "drop.json"


class Contents(msgspec.Struct, frozen=True):
    """What a drop's folder holds. Written last, so that its presence says the folder is whole."""

    groups: list[int]  # rows in each fold, then held out
    dtype: str
    chunk_rows: int
    dropped: dict[str, int] = {}
    missing: dict[str, int] = {}

    @property
    def rows(self) -> int:
        return sum(self.groups)


class DamagedDrop(InputError):
    """Stored rows are not what was written."""


class StoredDrop:
    def __init__(self, url: str, name: str, layout: Layout, contents: Contents, durable: bool = True) -> None:
        self.url, self.name, self.layout, self.contents = url, name, layout, contents
        self._durable = durable
        self.key = url.rsplit("/", 1)[1]
        rows, step = contents.rows, contents.chunk_rows
        self.values = StoredArray(f"{url}/values", rows, layout.width, contents.dtype, step, durable)
        self.codes = StoredArray(f"{url}/codes", rows, layout.code_width, "int32", step, durable)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredDrop, (self.url, self.name, self.layout, self.contents, self._durable)

    def seal(self, labels: Labels, moments: Sequence[Moments], magnitudes: Mapping[str, float]) -> None:
        """Write everything besides the chunks, bring it all to disk, then mark the folder complete."""
        self.values.write_metadata()
        self.codes.write_metadata()
        storage.write(f"{self.url}/zarr.json", [b'{"zarr_format":3,"node_type":"group"}'])
        arrays = {k: v for group, each in enumerate(moments) for k, v in each.to_arrays(f"{group}.").items()}
        storage.write(f"{self.url}/moments.msgpack", [pack(arrays)])
        columns = {"labels": as_json(labels.to_lists()), "magnitudes": as_json(magnitudes)}
        storage.write(f"{self.url}/columns.msgpack", [pack(columns)])
        if self._durable:
            storage.flush(self.url)
            storage.replace(f"{self.url}/{COMPLETE}", msgspec.json.encode(self.contents))

    @contextlib.contextmanager
    def _intact(self, file: str = "") -> Iterator[None]:
        try:
            yield
        except (DamagedChunk, FileNotFoundError, ValueError, KeyError) as error:
            what = f"{storage.shown(self.url)}/{file} is missing or has changed" if file else error
            workspace, name = storage.shown(self.url.rsplit("/", 2)[0]), printable(self.name)
            raise DamagedDrop(
                f"The stored rows of {name} are damaged: {what}. "
                f"To read its file again, run: lrpipe accept {workspace} {name}"
            ) from None

    def _arrays(self, file: str) -> dict[str, Array]:
        with self._intact(file):
            return unpack(storage.read(f"{self.url}/{file}"))

    @functools.cached_property
    def labels(self) -> Labels:
        if not self.layout.code_width:
            return NO_LABELS
        return Labels.from_lists(from_json(self._arrays("columns.msgpack")["labels"]))

    def moments(self, groups: Sequence[int] = range(GROUPS)) -> list[Moments]:
        arrays = self._arrays("moments.msgpack")
        return [Moments.from_arrays(self.layout, arrays, f"{group}.") for group in groups]

    def magnitudes(self) -> dict[str, float]:
        """The mean of log10|x| of each numeric column that has one."""
        return dict(from_json(self._arrays("columns.msgpack")["magnitudes"]))

    def chunk(self, index: int, factor: float = 1.0) -> Block:
        with self._intact():
            values, codes = self.values.read(index), self.codes.read(index)
        return Block(self.layout, (values,), codes, self.labels, factor)

    def verify(self) -> None:
        import zarr

        self._arrays("moments.msgpack")
        self._arrays("columns.msgpack")
        for array in (self.values, self.codes) if self.codes.columns else (self.values,):
            with self._intact(f"{array.url.rsplit('/', 1)[1]}/zarr.json"):
                if zarr.open_array(array.url, mode="r").shape != (array.rows, array.columns):
                    raise ValueError
            with self._intact():
                for index in range(array.chunks):
                    array.read(index, afresh=True)
        progress.advance(self.contents.rows)

    def slices(self, group: int, start: int = 0, stop: int | None = None, factor: float = 1.0) -> list["Slice"]:
        """Rows `start` to `stop` of a group, chunk by chunk. Any leading rows are a uniform sample of it."""
        offset, step = sum(self.contents.groups[:group]), self.contents.chunk_rows
        first, last = offset + start, offset + (self.contents.groups[group] if stop is None else stop)
        chunks = range(first // step, -(-last // step)) if last > first else ()
        return [Slice(self, i, max(first - i * step, 0), min(last - i * step, step), factor) for i in chunks]


NO_LABELS = Labels()


@dataclass(frozen=True, eq=False)
class Slice:
    """Rows of one chunk."""

    drop: StoredDrop
    chunk: int
    start: int
    stop: int
    factor: float
    task_bytes = READING_BYTES

    @property
    def rows(self) -> int:
        return self.stop - self.start

    def blocks(self) -> Iterator[Block]:
        return read_slices([self])


def read_slices(slices: Iterable[Slice]) -> Iterator[Block]:
    """A block for each slice. Neighbours in one chunk share its reading."""
    for (drop, index, factor), neighbours in itertools.groupby(
        slices, lambda each: (each.drop, each.chunk, each.factor)
    ):
        chunk = drop.chunk(index, factor)
        for each in neighbours:
            yield chunk.slice(each.start, each.stop)
            progress.advance(each.rows)


def joined(slices: Sequence[Slice]) -> list[Slice]:
    """Slices with neighbours in the same chunk made one, so that the chunk is read once."""
    out: list[Slice] = []
    for each in slices:
        if out and (out[-1].drop, out[-1].chunk, out[-1].stop) == (each.drop, each.chunk, each.start):
            each = Slice(each.drop, each.chunk, out.pop().start, each.stop, each.factor)
        out.append(each)
    return out
