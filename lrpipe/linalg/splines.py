"""The columns that smooths add to a basis. Rows hold only their inputs.

Kernels sum over B-splines, which are sparse. The columns are mixtures of those in which the penalty is a ridge,
and which leave out the constant and the line, since the basis has those already.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from lrpipe.arrays import Array
from lrpipe.errors import InputError
from lrpipe.kernels import strips as kernels
from lrpipe.kernels.strips import WIDTH
from lrpipe.linalg.block import Block
from lrpipe.linalg.piecewise import Piecewise, b_splines

SLICE_CELLS = 65_536  # of strips: so many stay in the cache between two kernels


class Margin(msgspec.Struct, frozen=True, dict=True):
    """Cubic B-splines of one number."""

    number: int  # its place among the values
    knots: tuple[float, ...]
    fill: float  # stands for a missing value
    centre: float  # the mean, with values beyond the knots taken at them
    shapes: tuple[tuple[float, ...], ...]  # (B-splines, shapes): the constant, the line, and then the bends
    roughness: tuple[float, ...]  # of each shape

    def __post_init__(self) -> None:
        sizes = {len(self.shapes), len(self.roughness), *map(len, self.shapes)}
        if sizes != {self.size} or len(self.knots) < 2 or not (np.diff(self.knots) > 0).all():
            raise ValueError("the knots do not fit the shapes")

    @property
    def size(self) -> int:
        return len(self.knots) + 2

    @functools.cached_property
    def functions(self) -> Piecewise:
        return b_splines(np.array(self.knots), 3)

    @functools.cached_property
    def _table(self) -> Array:
        firsts = np.clip(np.arange(-1, len(self.knots)), 0, len(self.knots) - 2)
        return np.array([piece.T[first : first + WIDTH] for piece, first in zip(self.functions.coefficients, firsts)])

    def fill_strip(self, block: Block, firsts: Array, values: Array) -> None:
        cells = np.array(block.column(self.number), np.float64)
        kernels.fill_strip(cells, self.fill, self.functions.breaks, self._table, firsts, values)


class Spline(msgspec.Struct, frozen=True, omit_defaults=True, dict=True):
    """A curve; a surface; or, for each of some levels of a factor, a curve that is added to the common one."""

    name: str
    margins: tuple[Margin, ...]
    factor: int = -1
    levels: tuple[str, ...] = ()

    @property
    def strips(self) -> int:
        return 1 if len(self.margins) == 1 else WIDTH

    @property
    def curves(self) -> int:
        return len(self.levels) if self.factor >= 0 else 1

    @functools.cached_property
    def _kept(self) -> Array:
        """For each product of shapes, whether it is a column."""
        orders = sum(np.meshgrid(*(np.arange(margin.size) for margin in self.margins), indexing="ij"))
        return np.ravel(orders) > (0 if self.factor >= 0 else 1)

    @functools.cached_property
    def mixture(self) -> Array:
        """(B-splines, columns) of one curve."""
        products = functools.reduce(np.kron, (np.array(margin.shapes) for margin in self.margins))
        return products[:, self._kept]

    @property
    def size(self) -> int:
        return self.curves * int(self._kept.sum())

    @property
    def span(self) -> int:
        """How many B-splines it has. Other levels than its own share one more curve, which has no columns."""
        return len(self.mixture) * (self.curves + (self.factor >= 0))

    @property
    def penalties(self) -> Array:
        """(penalties, size): one for the bends along each margin, and one for what they leave free."""
        grids = np.meshgrid(*(margin.roughness for margin in self.margins), indexing="ij")
        bends = np.array([grid.ravel()[self._kept] for grid in grids])
        is_free = ~bends.any(axis=0)
        return np.tile(np.vstack([bends, is_free]) if is_free.any() else bends, self.curves)

    def fill_strips(self, block: Block, firsts: Array, values: Array) -> None:
        if len(self.margins) == 1:
            self.margins[0].fill_strip(block, firsts[0], values[0])
        else:
            own = Strips.blank(2, len(block))
            for margin, *strip in zip(self.margins, *own):
                margin.fill_strip(block, *strip)
            kernels.cross_strips(*own, self.margins[1].size, firsts, values)

    def curve_starts(self, block: Block) -> Array:
        """(labels + 1,): the first B-spline of each level's curve."""
        others = len(self.levels)
        curves = block.labels.lists[self.factor].replace_strict(self.levels, range(others), default=others)
        return np.append(curves.to_numpy(), others).astype(np.int32) * len(self.mixture)


class Strips(NamedTuple):
    firsts: Array  # (strips, rows)
    values: Array  # (strips, rows, 4)

    @classmethod
    def blank(cls, strips: int, rows: int) -> "Strips":
        return cls(np.empty((strips, rows), np.int32), np.empty((strips, rows, WIDTH)))


class Splines(msgspec.Struct, frozen=True, dict=True):
    """All those of one model."""

    each: tuple[Spline, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.each)

    @functools.cached_property
    def key(self) -> str:
        """A hash for what is cached under them."""
        return xxhash.xxh64_hexdigest(msgspec.json.encode(self)) if self else ""

    @functools.cached_property
    def starts(self) -> list[int]:
        """The first column of each, and then the size."""
        return [0, *itertools.accumulate(spline.size for spline in self.each)]

    @functools.cached_property
    def _spans(self) -> list[int]:
        return [0, *itertools.accumulate(spline.span for spline in self.each)]

    @property
    def size(self) -> int:
        return self.starts[-1]

    @property
    def span(self) -> int:
        return self._spans[-1]

    @functools.cached_property
    def penalties(self) -> Array:
        """(penalties, size): the ridge on each column that each brings at a strength of 1."""
        ends = zip(self.each, itertools.pairwise(self.starts))
        return np.vstack([np.pad(each.penalties, ((0, 0), (start, self.size - stop))) for each, (start, stop) in ends])

    @property
    def centres(self) -> dict[int, float]:
        """By the place of each input."""
        return {margin.number: margin.centre for spline in self.each for margin in spline.margins}

    @property
    def usual_squares(self) -> Array:
        """(size,): about the mean square of each column over rows between the knots, since shapes have length 1."""
        return np.repeat([1 / (len(each.mixture) * each.curves) for each in self.each], np.diff(self.starts))

    def mixed(self, sums: Array) -> Array:
        """From sums over the B-splines, (span, any), to those over the columns."""
        parts = []
        for spline, start in zip(self.each, self._spans):
            own = sums[start : start + spline.curves * len(spline.mixture)]
            parts.append((spline.mixture.T @ own.reshape(spline.curves, -1, sums.shape[1])).reshape(spline.size, -1))
        return np.vstack(parts)

    def unmixed(self, theta: Array) -> list[Array]:
        """For each spline (curves, B-splines): the coefficients that give the same function as those of the columns."""
        parts = np.split(theta, self.starts[1:-1])
        return [own.reshape(spline.curves, -1) @ spline.mixture.T for spline, own in zip(self.each, parts)]

    def strips(self, block: Block) -> Iterator[tuple[slice, Strips]]:
        """A few rows at a time."""
        for spline in self.each:
            if spline.factor >= block.layout.factors or any(
                not 0 <= each.number < block.layout.features for each in spline.margins
            ):
                raise InputError("The model file is damaged: its smooths do not match its terms. Fit the model again.")
        counts = [0, *itertools.accumulate(spline.strips for spline in self.each)]
        curves = [spline.curve_starts(block) if spline.factor >= 0 else None for spline in self.each]
        step = max(4096, SLICE_CELLS // counts[-1])
        for start in range(0, len(block), step):
            rows = block.slice(start, start + step)
            strips = Strips.blank(counts[-1], len(rows))
            for spline, first, own, starts in zip(self.each, self._spans, itertools.pairwise(counts), curves):
                firsts, values = (each[slice(*own)] for each in strips)
                spline.fill_strips(rows, firsts, values)
                firsts += first if starts is None else first + starts[rows.codes[:, spline.factor]]
            yield slice(start, start + len(rows)), strips

    def along(self, number: int) -> Array:
        """(size,): true for the columns of the common curve along that number."""
        own = [spline.factor < 0 and [each.number for each in spline.margins] == [number] for spline in self.each]
        return np.repeat(np.array(own, bool), np.diff(self.starts))

    def add_effects(self, block: Block, theta: Array, out: Array) -> None:
        """Add each row's product with `theta` (size,) to `out` (rows,)."""
        coefficients = np.zeros(self.span)
        for start, own in zip(self._spans, self.unmixed(theta)):
            coefficients[start : start + own.size] = own.ravel()
        for rows, strips in self.strips(block):
            kernels.add_effects(*strips, coefficients, out[rows])

    def sums_by_code(self, block: Block, codes: Array, count: int, factors: Array) -> Array:
        """(count, size): Σ factor × row, over the rows that have each code."""
        sums = np.zeros((count, self.span))
        for rows, strips in self.strips(block):
            kernels.add_by_code(*strips, np.array(codes[rows], np.int32), factors[rows], sums)
        return self.mixed(sums.T).T

    def expand(self, block: Block) -> Array:
        """(rows, size)."""
        return self.sums_by_code(block, np.arange(len(block)), len(block), np.ones(len(block)))


NO_SPLINES = Splines()
