"""What every fit, fold, curve and score is computed on."""

import functools
from collections.abc import Collection, Mapping
from typing import TypeVar

from lrpipe.compute.engine import Engine
from lrpipe.data.reducers import ByFold, MomentsOf, Reducer
from lrpipe.design.design import Design
from lrpipe.design.encoder import Tally
from lrpipe.linalg.block import Block
from lrpipe.linalg.moments import Moments, merge_moments

S = TypeVar("S")
Folds = Mapping[int, Moments]  # for each fold that has rows


class Dataset:
    """Rows as a design encodes them, known by their moments. This base has nothing more, and so allows no pass.

    `SourceDataset` reads files or arrays again for each pass, and `StoredDataset` is Dask arrays over Zarr.
    """

    has_rows = False
    passes = 0  # over the rows, besides the one for the moments
    sample: Block | None = None  # some of its rows, drawn uniformly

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

    @functools.cached_property
    def moments(self) -> Moments:
        """Of all its folds together."""
        folds = list(self.folds.values()) or [MomentsOf(self.limit).of(Block.empty(self.design.layout))]
        return merge_moments(folds, self.limit)

    def reduce(self, label: str, reducer: Reducer[S]) -> S:
        """One pass. `label` says to the user what it is for."""
        raise TypeError("only the moments of these rows are known")

    def hold(self) -> None:
        """Prepare for many passes."""

    def select(self, folds: Collection[int]) -> "Dataset":
        return self._known_by({fold: moments for fold, moments in self.folds.items() if fold in folds})

    def summary(self, rooted: bool = False) -> "Dataset":
        """Only its moments. If `rooted`, a pass adds their QR factors, which keep the digits that products lose."""
        return self._known_by(self.reduce("QR", ByFold(MomentsOf(self.limit, True))) if rooted else self.folds)

    def plus(self, folds: Folds) -> "Dataset":
        """The moments of its rows and of further ones."""
        return self._known_by(ByFold(MomentsOf(self.limit)).merge([dict(self.folds), dict(folds)]))

    def _known_by(self, folds: Folds) -> "Dataset":
        return Dataset(self.design, self.engine, self.limit, folds)


class InMemoryDataset(Dataset):
    """One block, such as a sample."""

    has_rows = True

    def __init__(self, design: Design, engine: Engine, limit: int, block: Block) -> None:
        super().__init__(design, engine, limit)
        self._block = block

    def reduce(self, label: str, reducer: Reducer[S]) -> S:
        return reducer.of(self._block)
