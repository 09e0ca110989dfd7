"""One drop's stored rows: shuffled, grouped by fold with the held-out rows last, and never changed."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from lrpipe.arrays import Array, as_json, from_json, pack, unpack
from lrpipe.compute import progress, storage
from lrpipe.data.dataset import Folds
from lrpipe.data.profile import Period
from lrpipe.data.reducers import Reducer, S, accumulated
from lrpipe.data.zarr_arrays import DamagedChunk, ZarrRows
from lrpipe.design.encoder import Span, Tally
from lrpipe.errors import InputError, printable
from lrpipe.kernels.sampling import GROUPS
from lrpipe.linalg.block import Block, Layout
from lrpipe.linalg.labels import Labels
from lrpipe.linalg.moments import Moments
from lrpipe.linalg.splines import NO_SPLINES, Splines

COMPLETE = "drop.json"
NO_LABELS = Labels()


class Contents(msgspec.Struct, frozen=True):
    """What a drop's folder holds. Written last, so that its presence says the folder is whole."""

    groups: list[int]  # rows in each fold, then held out
    dtype: str
    chunk_rows: int
    dropped: dict[str, int] = {}
    missing: dict[str, int] = {}
    period: Period | None = None
    spans: dict[str, Span] = {}

    @property
    def rows(self) -> int:
        return sum(self.groups)

    @property
    def read(self) -> int:
        """With the rows that were dropped."""
        return self.rows + sum(self.dropped.values())

    @property
    def tally(self) -> Tally:
        return Tally(Counter(self.dropped), Counter(self.missing), spans=dict(self.spans))


class DamagedDrop(InputError):
    """Stored rows are not what was written."""


def pack_folds(folds: Folds) -> dict[str, Array]:
    return {name: array for fold, moments in folds.items() for name, array in moments.to_arrays(f"{fold}.").items()}


def unpack_folds(
    layout: Layout, arrays: dict[str, Array], folds: Sequence[int] = range(GROUPS), splines: Splines = NO_SPLINES
) -> dict[int, Moments]:
    stored = {
        fold: Moments.from_arrays(layout, arrays, f"{fold}.", splines) for fold in folds if f"{fold}.header" in arrays
    }
    return {fold: moments for fold, moments in stored.items() if moments.rows}


class StoredDrop:
    def __init__(
        self,
        url: str,
        name: str,
        layout: Layout,
        contents: Contents,
        durable: bool = True,
        labels: Labels | None = None,
    ) -> None:
        """`labels` are those of its codes, where its folder does not keep them."""
        self.url = url
        self.name = name
        self.key = url.rsplit("/", 1)[1]
        self.contents = contents
        self.rows = ZarrRows(url, layout, contents.rows, contents.dtype, contents.chunk_rows, durable)
        self._given_labels = labels
        self._labels = labels if layout.code_width else NO_LABELS

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_labels": self._given_labels}  # a worker reads them itself

    def seal(self, labels: Labels, folds: Folds, magnitudes: Mapping[str, float]) -> None:
        """Write everything besides the chunks, bring it all to disk, then mark the folder complete."""
        self.rows.create()
        storage.write(f"{self.url}/moments.msgpack", [pack(pack_folds(folds))])
        columns = {"labels": as_json(labels.to_lists()), "magnitudes": as_json(magnitudes)}
        storage.write(f"{self.url}/columns.msgpack", [pack(columns)])
        if self.rows.durable:
            storage.flush(self.url)
            storage.replace(f"{self.url}/{COMPLETE}", msgspec.json.encode(self.contents))

    @contextlib.contextmanager
    def _intact(self, file: str = "") -> Iterator[None]:
        try:
            yield
        except (DamagedChunk, FileNotFoundError, ValueError, KeyError) as error:
            what = f"{storage.shown(self.url)}/{file} is missing or has changed" if file else error
            workspace = storage.shown(self.url.rsplit("/", 2)[0])
            raise DamagedDrop(
                f"The stored rows of {printable(self.name)} are damaged: {what}. "
                f"To read its file again, run: lrpipe accept {workspace} {printable(self.name)}"
            ) from None

    def _arrays(self, file: str) -> dict[str, Array]:
        with self._intact(file):
            return unpack(storage.read(f"{self.url}/{file}"))

    @property
    def labels(self) -> Labels:
        if self._labels is None:
            self._labels = Labels.from_lists(from_json(self._arrays("columns.msgpack")["labels"]))
        return self._labels

    def moments(self, folds: Sequence[int] = range(GROUPS)) -> dict[int, Moments]:
        return unpack_folds(self.rows.layout, self._arrays("moments.msgpack"), folds)

    def magnitudes(self) -> dict[str, float]:
        """The mean of log10|x| of each numeric column that has one."""
        return dict(from_json(self._arrays("columns.msgpack")["magnitudes"]))

    def chunk(self, array: str, index: int) -> Array:
        """Of "values" or of "codes"."""
        with self._intact():
            return (self.rows.values if array == "values" else self.rows.codes).read(index)

    def block(self, index: int) -> Block:
        return Block(self.rows.layout, (self.chunk("values", index),), self.chunk("codes", index), self.labels)

    def sample(self, rows: int) -> Block:
        """Up to so many rows, evenly from its first chunk."""
        block = self.block(0)
        return block.take(np.linspace(0, len(block), min(rows, len(block)), endpoint=False).astype(int))

    def reduce(self, reducer: Reducer[S]) -> S:
        """A pass on this thread, over a drop that has rows."""
        return accumulated(reducer, (reducer.of(self.block(i)) for i in range(self.rows.values.chunks)))[0]

    def verify(self) -> None:
        import zarr

        self._arrays("moments.msgpack")
        self._arrays("columns.msgpack")
        for array in (array for array in (self.rows.values, self.rows.codes) if array.shape[1]):
            with self._intact(f"{array.url.rsplit('/', 1)[1]}/zarr.json"):
                if zarr.open_array(array.url, mode="r").shape != array.shape:
                    raise ValueError
            with self._intact():
                for index in range(array.chunks):
                    array.read(index, afresh=True)
        progress.advance(self.contents.rows)
