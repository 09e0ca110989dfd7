"""The columns that moments and coefficients are expressed in."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from lrpipe.arrays import Array
from lrpipe.errors import InputError
from lrpipe.kernels import tiles
from lrpipe.kernels.panels import Expansion
from lrpipe.linalg.block import Block, Layout, UnexpectedRows
from lrpipe.linalg.labels import Labels
from lrpipe.linalg.splines import NO_SPLINES, Splines


@dataclass(frozen=True, eq=False)
class Basis:
    """In order: a constant, the numbers, an indicator for each that has missing values, the splines, all levels.

    A number enters less its shift, and as 0 where it is missing. With shifts at the means, that is
    mean imputation. `expand` is the definition, and kernels that take an `expansion` must agree with it.
    They leave out the splines, which have kernels of their own.
    """

    layout: Layout
    shift: Array  # (numbers,): the features and the target
    imputed: Array  # (indicators,): sorted positions of the numbers that have an indicator
    labels: Labels  # of the factors
    splines: Splines = NO_SPLINES

    def __post_init__(self) -> None:
        if len(self.imputed) and (np.diff(self.imputed, prepend=-1, append=self.layout.numeric) <= 0).any():
            raise InputError("The model file is damaged: its indicators do not match its numbers. Fit the model again.")

    @property
    def target(self) -> int:
        return 1 + self.layout.target

    @property
    def target_shift(self) -> float:
        return float(self.shift[self.layout.target])

    @property
    def numbers(self) -> slice:
        return slice(1, 1 + self.layout.numeric)

    @property
    def bends(self) -> slice:
        """The columns of the splines."""
        first = self.numbers.stop + len(self.imputed)
        return slice(first, first + self.splines.size)

    @property
    def dense(self) -> int:
        return int(self.bends.stop)

    @functools.cached_property
    def starts(self) -> Array:
        """(factors + 1,): the first column of each factor, and then the size."""
        return np.cumsum([self.dense, *self.labels.sizes], dtype=np.int64)

    @property
    def size(self) -> int:
        return self.dense + sum(self.labels.sizes)

    @functools.cached_property
    def indicators(self) -> Array:
        """(numbers,): the column of each one's indicator, or -1."""
        columns = np.full(self.layout.numeric, -1, dtype=np.int64)
        columns[self.imputed] = np.arange(self.numbers.stop, self.bends.start)
        return columns

    def levels(self, factor: int) -> slice:
        return slice(self.starts[factor], self.starts[factor + 1])

    def without_levels(self) -> "Basis":
        """The dense columns alone."""
        return replace(self, layout=self.layout._replace(multipliers=()), labels=Labels())

    def columns_in(self, other: "Basis") -> Array:
        """(size,): where each of these columns stands in `other`, or -1."""
        maps = self.labels.maps_to(other.labels)
        levels = [np.where(found < 0, -1, start + found) for start, found in zip(other.starts, maps)]
        bends = np.arange(other.bends.start, other.dense) if self.splines == other.splines else [-1] * self.splines.size
        return np.concatenate(
            [np.arange(self.numbers.stop), other.indicators[self.imputed], np.array(bends, int), *levels]
        )

    def move_shift(self, shift: Array, vectors: Array) -> None:
        """Change `vectors`, which has a row for each of its columns, to another shift in place."""
        # A number under the new shift is the old one plus `step` where it is observed.
        step = self.shift - shift
        if step.any():
            change = np.multiply(step[:, None], vectors[0], out=np.empty_like(vectors[self.numbers]))
            change[self.imputed] = step[self.imputed, None] * (vectors[0] - vectors[self.indicators[self.imputed]])
            vectors[self.numbers] += change

    def admit(self, block: Block, predicting: bool = False) -> Block:
        """The rows with codes that point into this basis, checked so that a kernel may index by them.

        Rows to predict may lack the target, and may have levels that the basis lacks.
        """
        layout = block.layout
        if (layout.numeric, layout.factors) != (len(self.shift), len(self.labels.lists)):
            raise UnexpectedRows.having("other columns than the model")
        width = max([layout.features, *(column + 1 for column in layout.multipliers)]) if predicting else layout.width
        block.check_shape(width, len(block.labels.lists))
        recoded = block.recoded(self.labels)
        recoded.check_codes(self.labels.sizes, -1 if predicting else 0)
        return recoded

    def check_missing(self, block: Block) -> None:
        """Refuse a missing number that has no indicator, for kernels that index by it."""
        if block.extremes[2, : len(self.shift)][self.indicators < 0].any():
            raise UnexpectedRows.having("a missing value that the first pass did not see")

    def expansion(self, layout: Layout) -> Expansion:
        """For rows in `layout`, which may lack the weight that this basis was made with."""
        return Expansion(self.shift, self.imputed, self.indicators, layout.multiplier_array, self.starts, layout.target)

    def sum_of_rows(self, block: Block, factors: Array) -> Array:
        """(size,): Σ factor × row."""
        sums = np.zeros(self.size)
        tiles.add_rows(block.columns, self.admit(block).codes, self.expansion(block.layout), factors, sums)
        return sums

    def sums_by_code(self, block: Block, codes: Array, count: int, factors: Array) -> Array:
        """(count, size + 1): that sum over the rows that have each code, and then how many they are."""
        sums = np.zeros((count, self.size + 1))
        if len(block):
            self.check_missing(block)
            tiles.add_rows_by_code(
                block.columns, self.admit(block).codes, self.expansion(block.layout), codes, factors, sums
            )
        if self.splines and len(block):
            sums[:, self.bends] = self.splines.sums_by_code(block, codes, count, factors)
        return sums

    def squared_norms(self, block: Block, metric: Array) -> Array:
        """(rows,): Σ metric × entry² over each row's columns."""
        norms = np.zeros(len(block))
        tiles.squared_norms(block.columns, self.admit(block).codes, self.expansion(block.layout), metric, norms)
        return norms

    def expand(self, block: Block) -> Array:
        """The rows as a matrix (rows, size). Only for small slices: it builds the one-hot columns."""
        out = np.zeros((len(block), self.size))
        numbers = block.values[:, : self.layout.numeric] - self.shift
        missing = np.isnan(numbers)
        out[:, 0] = 1
        out[:, self.numbers] = np.where(missing, 0, numbers)
        out[:, self.indicators[self.imputed]] = missing[:, self.imputed]
        if self.splines:
            out[:, self.bends] = self.splines.expand(block)
        codes = block.recoded(self.labels).codes
        for f, multiplier in enumerate(block.layout.multipliers[: self.layout.factors]):
            rows = np.flatnonzero(codes[:, f] >= 0)
            out[rows, self.starts[f] + codes[rows, f]] = block.values[rows, multiplier] if multiplier >= 0 else 1
        return out
