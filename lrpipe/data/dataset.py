"""What every fit, fold, curve and score is computed on."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Generic, TypeVar

import numpy as np

from lrpipe.compute.engine import Engine
from lrpipe.data.reducers import ByFold, Mapped, MomentsOf, RandomRows, Reducer, Together, in_fold_order
from lrpipe.design.design import Design
from lrpipe.design.encoder import Tally
from lrpipe.linalg.block import Block
from lrpipe.linalg.moments import Moments, merge_moments

S = TypeVar("S")
T = TypeVar("T")
Folds = Mapping[int, Moments]  # for each fold that has rows

PILOT_ROWS = 300_000
PILOT_CELLS = 6_000_000


def pilot_rows(design: Design) -> int:
    return min(PILOT_ROWS, PILOT_CELLS // (design.layout.width + design.layout.code_width))


def scaled(folds: Folds, discount: float) -> dict[int, Moments]:
    return {fold: moments.scaled(discount) for fold, moments in folds.items()}


class Dataset:
    """Rows as a design encodes them, known by their moments. This base has nothing more, and so allows no pass.

    `SourceDataset` reads files or arrays again for each pass, and `StoredDataset` is Dask arrays over Zarr.
    """

    has_rows = False
    is_in_memory = False
    passes = 0  # over the rows, besides the one for the moments
    sample: Block | None = None  # some of its rows, drawn uniformly
    drawn: Block | None = None  # the same for `pilot`, once there are any

    def __init__(self, design: Design, engine: Engine, limit: int, folds: Folds | None = None) -> None:
        self.design = design
        self.engine = engine
        self.limit = limit  # the most columns for which the moments are complete
        self.tally = Tally()
        self._folds = folds

    @property
    def folds(self) -> Folds:
        assert self._folds is not None
        return self._folds

    @property
    def moments_of(self) -> MomentsOf:
        return MomentsOf(self.limit, self.design.splines)

    @functools.cached_property
    def moments(self) -> Moments:
        """Of all its folds together."""
        folds = list(self.folds.values()) or [self.moments_of.of(Block.empty(self.design.layout))]
        return folds[0] if len(folds) == 1 and folds[0].is_centred else merge_moments(folds, self.limit)

    def reduce(self, label: str, reducer: Reducer[S]) -> S:
        """One pass. `label` says to the user what it is for."""
        raise TypeError("only the moments of these rows are known")

    def pilot(self, rows: int = 0) -> "InMemoryDataset":
        """A uniform sample on which a fit of many passes begins: about `rows` rows, or `pilot_rows` if that is more."""
        total = self.moments.rows
        wanted = min(total, max(rows, pilot_rows(self.design)))
        if self.drawn is None or len(self.drawn) < (total if wanted == total else wanted / 2):
            self.drawn = Block.concatenate(self._draw(wanted / total))
        return InMemoryDataset(self, self.drawn)

    def _draw(self, share: float) -> list[Block]:
        return self.reduce("Sampling", RandomRows(share))

    def nearest(self) -> "Dataset":
        """The same rows, in memory if its pilot has them all."""
        return self.pilot() if self.moments.rows <= pilot_rows(self.design) else self

    def hold(self) -> None:
        """Prepare for many passes."""

    def select(self, folds: Collection[int]) -> "Dataset":
        return self._known_by({fold: moments for fold, moments in self.folds.items() if fold in folds})

    def summary(self, rooted: bool = False) -> "Dataset":
        """Only its moments. If `rooted`, a pass adds their QR factors, which keep the digits that products lose."""
        return self._known_by(
            self.reduce("QR", ByFold(replace(self.moments_of, rooted=True))) if rooted else self.folds
        )

    def plus(self, folds: Folds) -> "Dataset":
        """The moments of its rows and of further ones."""
        return self._known_by(ByFold(self.moments_of).merge([dict(self.folds), dict(folds)]))

    def _known_by(self, folds: Folds) -> "Dataset":
        return Dataset(self.design, self.engine, self.limit, folds)


class InMemoryDataset(Dataset):
    """Some rows of another data set, as one block."""

    has_rows = True
    is_in_memory = True

    def __init__(self, of: Dataset, block: Block) -> None:
        super().__init__(of.design, of.engine, of.limit)
        self.block = self.drawn = in_fold_order(block)
        self._selections: dict[frozenset[int], InMemoryDataset] = {}

    @property
    def folds(self) -> Folds:
        if self._folds is None:
            self._folds = self.reduce("Moments", ByFold(self.moments_of)) if len(self.block) else {}
        return self._folds

    def reduce(self, label: str, reducer: Reducer[S]) -> S:
        return reducer.of(self.block)

    def nearest(self) -> "InMemoryDataset":
        return self

    def select(self, folds: Collection[int]) -> "InMemoryDataset":
        """As one fold. The same object serves again, with its moments."""
        if (key := frozenset(folds)) not in self._selections:
            own = np.zeros(len(self.block)) if self.block.folds is None else self.block.folds
            rows = self.block.take(np.flatnonzero(np.isin(own, list(key))))
            self._selections[key] = InMemoryDataset(self, replace(rows, folds=None))
        return self._selections[key]


class Recast(Dataset):
    """The rows of another data set under another design, or after a `transform` that filters or reweights them."""

    has_rows = True

    def __init__(
        self,
        rows: Dataset,
        design: Design,
        transform: Callable[[Block], Block] | None = None,
        folds: Folds | None = None,
    ) -> None:
        super().__init__(design, rows.engine, rows.limit, folds)
        self._rows = rows
        self._transform = transform
        self.tally = rows.tally
        if transform is None:
            self.sample = rows.sample
            self.drawn = rows.drawn

    @property
    def folds(self) -> Folds:
        if self._folds is None:
            self._folds = self.reduce("Moments", ByFold(self.moments_of))
        return self._folds

    def reduce(self, label: str, reducer: Reducer[S]) -> S:
        before = self._rows.passes
        state = self._rows.reduce(label, Mapped(self._transform, reducer) if self._transform else reducer)
        self.passes += self._rows.passes - before
        return state

    def select(self, folds: Collection[int]) -> "Recast":
        own = {fold: moments for fold, moments in self.folds.items() if fold in folds}
        return Recast(self._rows.select(folds), self.design, self._transform, own)


class Accompanied(Dataset, Generic[T]):
    """The same rows. The next pass over them also finds the `state` of another reducer."""

    has_rows = True
    state: T | None = None

    def __init__(self, rows: Dataset, companion: Reducer[T]) -> None:
        super().__init__(rows.design, rows.engine, rows.limit)
        self._rows = rows
        self._companion = companion

    def reduce(self, label: str, reducer: Reducer[S]) -> S:
        if self.state is not None:
            return self._rows.reduce(label, reducer)
        own: S
        own, self.state = self._rows.reduce(label, Together([reducer, self._companion]))
        return own
