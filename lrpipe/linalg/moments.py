"""Mergeable float64 moments: all that a least-squares fit needs to know about some rows."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lrpipe.arrays import Array, as_json, from_json
from lrpipe.kernels import strips, tiles
from lrpipe.kernels.panels import joined
from lrpipe.linalg.absorbed import LevelSums
from lrpipe.linalg.basis import Basis
from lrpipe.linalg.block import Block, Layout, UnexpectedRows
from lrpipe.linalg.labels import Labels
from lrpipe.linalg.splines import NO_SPLINES, Splines

NARROW_COLUMNS = 128  # above this, BLAS beats the register kernel


@dataclass(frozen=True, eq=False)
class Moments:
    """Weighted cross-products of the columns of `basis`.

    With more columns than the caller's limit, `gram` covers only the dense ones and the levels
    keep just their `tally`. Such moments are not `complete`.

    Products square the condition number. Where that loses too much, `root` holds a matrix R with
    RᵀR = `gram`, from a QR factorisation of the rows. It merges like the rest, but is not stored.
    """

    basis: Basis
    rows: int
    gram: Array  # (basis.size, basis.size) if complete, else (basis.dense, basis.dense)
    tally: Array  # (levels, 3): rows, Σ weight × value, Σ weight × value²
    low: Array  # (numbers,): each one's minimum
    high: Array  # (numbers,): and maximum
    log_weights: float = 0.0
    root: Array | None = None  # (any, len(gram))
    absorbed: LevelSums | None = None  # if the rows have such effects, and the moments are complete

    @property
    def complete(self) -> bool:
        return len(self.gram) == self.basis.size

    @property
    def is_centred(self) -> bool:
        """Whether merging could only copy its sums by level: the shifts are the means, to rounding."""
        numbers = self.basis.numbers
        sizes = np.sqrt(self.gram.diagonal()[numbers] * self.weight)
        return self.absorbed is not None and bool((np.abs(self.gram[0, numbers]) <= 1e-13 * sizes).all())

    @property
    def wide(self) -> bool:
        """Whether only a few such moments should be in memory at once."""
        return len(self.gram) >= 300

    @property
    def weight(self) -> float:
        return float(self.gram[0, 0])

    @property
    def sums(self) -> Array:
        return np.concatenate([self.gram[0, : self.basis.dense], self.tally[:, 1]])

    @property
    def squares(self) -> Array:
        return np.concatenate([self.gram.diagonal()[: self.basis.dense], self.tally[:, 2]])

    @property
    def observed(self) -> Array:
        """(numbers,): the weight of the rows that have each."""
        indicators = self.basis.indicators
        weight = self.weight - np.where(indicators >= 0, self.gram[0, indicators], 0)
        return np.where(self.low <= self.high, weight, 0)

    @property
    def target_mean(self) -> float:
        return float(self.basis.target_shift + self.gram[0, self.basis.target] / self.weight)

    @property
    def used_size(self) -> int:
        """The columns of the basis, less the levels that no row has."""
        return self.basis.dense + int(np.count_nonzero(self.tally[:, 0]))

    def without_unused_levels(self) -> "Moments":
        basis = self.basis
        used = np.concatenate([np.ones(basis.dense, bool), self.tally[:, 0] > 0])  # (columns of the basis,)
        if used.all():
            return self
        labels = Labels([each.filter(used[basis.levels(f)]) for f, each in enumerate(basis.labels.lists)])
        gram = self.gram[np.ix_(used, used)] if self.complete else self.gram
        tally = self.tally[used[basis.dense :]]
        fewer = replace(basis, labels=labels)
        return replace(self, basis=fewer, gram=gram, tally=tally, root=None, absorbed=self._absorbed_on(fewer))

    def _absorbed_on(self, basis: Basis) -> LevelSums | None:
        return self.absorbed and self.absorbed.moved(self.basis, basis)

    def target_squares(self, about: float) -> float:
        """Σ weight × (target - about)²."""
        t = self.basis.target
        offset = self.basis.target_shift - about
        return max(0.0, float(self.gram[t, t] + 2 * offset * self.gram[0, t] + offset**2 * self.weight))

    def outline(self) -> "Moments":
        """All that `moments_like` needs, without the products, so that it is cheap to send to a worker."""
        return replace(self, gram=np.empty((len(self.gram), 0)), tally=np.empty((0, 3)), root=None, absorbed=None)

    def scaled(self, discount: float) -> "Moments":
        """The moments with every weight multiplied by `discount`."""
        if discount == 1:
            return self
        root = None if self.root is None else self.root * math.sqrt(discount)
        return replace(
            self,
            gram=self.gram * discount,
            tally=self.tally * [1, discount, discount],
            root=root,
            absorbed=self.absorbed and self.absorbed.scaled(discount),
        )

    def on(self, basis: Basis, complete: bool = True) -> "Moments":
        """The same moments in a basis that has all of these columns, and perhaps more."""
        gram, tally = _zeros(basis, complete and self.complete)
        self._add_to(basis, gram, tally)
        return replace(self, basis=basis, gram=gram, tally=tally, root=None, absorbed=self._absorbed_on(basis))

    def _root_on(self, basis: Basis) -> Array:
        assert self.root is not None
        moved = self.root.copy()
        self.basis.move_shift(basis.shift, moved.T)
        root = np.zeros((len(moved), basis.size))
        root[:, self.basis.columns_in(basis)] = moved
        return root

    def _add_to(self, basis: Basis, gram: Array, tally: Array) -> None:
        columns = self.basis.columns_in(basis)
        if (columns < 0).any():
            raise UnexpectedRows.having("a level or a missing value that the first pass did not see")
        tally[columns[self.basis.dense :] - basis.dense] += self.tally
        side = self.basis.size if len(gram) == basis.size else self.basis.dense
        moved = self.gram[:side, :side].copy()
        self.basis.move_shift(basis.shift, moved)
        self.basis.move_shift(basis.shift, moved.T)
        if np.array_equal(columns[:side], np.arange(side)):
            gram[:side, :side] += moved
        else:
            tiles.add_at(moved, columns[:side], gram)

    def to_arrays(self, prefix: str) -> dict[str, Any]:
        """For storage. Products of two levels are mostly zero, so only the others are kept."""
        dense = self.basis.dense
        pairs = np.triu(self.gram[dense:, dense:])
        cells = np.flatnonzero(pairs)
        header = (self.rows, self.log_weights, self.basis.imputed.tolist(), self.basis.labels.to_lists())
        pieces = (self.basis.shift, self.low, self.high, self.tally, self.gram[:dense], cells, pairs.flat[cells])
        numbers = np.concatenate([piece.ravel() for piece in pieces])
        absorbed = self.absorbed.to_arrays(f"{prefix}absorbed.") if self.absorbed else {}
        return {f"{prefix}header": as_json((*header, len(self.gram))), f"{prefix}numbers": numbers} | absorbed

    @staticmethod
    def from_arrays(layout: Layout, arrays: dict[str, Array], prefix: str, splines: Splines = NO_SPLINES) -> "Moments":
        rows, log_weights, imputed, lists, side = from_json(arrays[f"{prefix}header"])
        dense = 1 + layout.numeric + len(imputed) + splines.size
        sizes = [layout.numeric] * 3 + [3 * sum(map(len, lists)), dense * side]
        shift, low, high, tally, top, pairs = np.split(arrays[f"{prefix}numbers"], np.cumsum(sizes))
        gram = np.zeros((side, side))
        gram[:dense] = top.reshape(dense, side)
        gram[dense:, :dense] = gram[:dense, dense:].T
        cells, products = pairs.reshape(2, -1)
        i, j = np.divmod(cells.astype(np.int64), max(side - dense, 1))
        gram[dense + i, dense + j] = gram[dense + j, dense + i] = products
        basis = Basis(layout, shift, np.array(imputed, dtype=np.int64), Labels.from_lists(lists), splines)
        has_sums = f"{prefix}absorbed.weights" in arrays
        absorbed = LevelSums.from_arrays(layout.absorbed, arrays, f"{prefix}absorbed.") if has_sums else None
        return Moments(basis, rows, gram, tally.reshape(-1, 3), low, high, log_weights, absorbed=absorbed)


def _zeros(basis: Basis, complete: bool) -> tuple[Array, Array]:
    """The `gram` and `tally` of no rows."""
    side = basis.size if complete else basis.dense
    return np.zeros((side, side)), np.zeros((basis.size - basis.dense, 3))


def triangle(stacked: list[Array]) -> Array:
    """R of the QR factorisation of matrices stacked on each other: the merge of tall-skinny QR."""
    return np.asarray(np.linalg.qr(np.vstack(stacked), mode="r"))


def merge_moments(many: Sequence[Moments], limit: int) -> Moments:
    """The moments of all the rows, shifted to their means. Nothing is ever subtracted."""
    many = [each for each in many if each.rows] or many[:1]
    low = np.min([m.low for m in many], axis=0)
    high = np.max([m.high for m in many], axis=0)
    shifts = np.array([m.basis.shift for m in many])
    observed = np.array([m.observed for m in many])
    offsets = np.array([m.gram[0, m.basis.numbers] for m in many])  # these three are (len(many), numbers)
    anchor = shifts[observed.argmax(axis=0), np.arange(len(low))]
    total = observed.sum(axis=0)
    mean = anchor + ((shifts - anchor) * observed + offsets).sum(axis=0) / np.where(total > 0, total, 1)
    imputed = np.unique(np.concatenate([m.basis.imputed for m in many]))
    basis = replace(many[0].basis, shift=mean, imputed=imputed, labels=Labels.union([m.basis.labels for m in many]))
    gram, tally = _zeros(basis, basis.size <= limit and all(m.complete for m in many))
    for each in many:
        each._add_to(basis, gram, tally)
    rooted = len(gram) == basis.size and all(m.root is not None for m in many)
    root = triangle([m._root_on(basis) for m in many]) if rooted else None
    sums = [own for m in many if len(gram) == basis.size and (own := m._absorbed_on(basis))]
    absorbed = LevelSums.sum(sums) if len(sums) == len(many) else None
    log_weights = sum(m.log_weights for m in many)
    return Moments(basis, sum(m.rows for m in many), gram, tally, low, high, log_weights, root, absorbed)


def moments_of(block: Block, limit: int, weights: Array | None = None, splines: Splines = NO_SPLINES) -> Moments:
    """The moments of one block, under its own weights unless others are given.

    Labels outlast their rows, as after a filter. Those that no row uses do not count toward `limit`.
    """
    moments = _moments_of_all_labels(block, limit, weights, splines)
    if moments.used_size > limit:  # too wide anyway, and blocks that keep their shared labels merge faster
        return moments
    used = moments.without_unused_levels()
    return used if used.complete else _moments_of_all_labels(block.recoded(used.basis.labels), limit, weights, splines)


def _moments_of_all_labels(block: Block, limit: int, weights: Array | None, splines: Splines) -> Moments:
    layout = block.layout
    block.check_shape(layout.width, layout.code_width)
    block.check_codes(block.labels.sizes)
    weights = block.weights if weights is None else weights
    log_weights = float(np.log(block.column(layout.weight), dtype=np.float64).sum()) if layout.weighted else 0.0
    low, high, missing = block.extremes[:, : layout.numeric]
    labels = Labels(block.labels.lists[: layout.factors]) if layout.code_width > layout.factors else block.labels
    basis = Basis(layout, _centres(block, low, high), np.flatnonzero(missing), labels, splines)
    absorbed = LevelSums.of(block, basis, weights) if layout.absorbed and basis.size <= limit else None
    gram, tally = _products(block, basis, weights, basis.size <= limit)
    return Moments(basis, len(block), gram, tally, low, high, log_weights, absorbed=absorbed)


def moments_like(other: Moments, block: Block, weights: Array) -> Moments:
    """Of some of the rows of `other`, in its basis and with its extremes. Such moments merge by `summed`."""
    gram, tally = _products(other.basis.admit(block), other.basis, weights, other.complete)
    return Moments(other.basis, len(block), gram, tally, other.low, other.high)


def summed(many: Sequence[Moments]) -> Moments:
    """Of moments that share a basis."""
    first, *others = many
    roots = [each.root for each in many if each.root is not None]
    return replace(
        first,
        rows=sum(each.rows for each in many),
        gram=sum((each.gram for each in others), first.gram),
        tally=sum((each.tally for each in others), first.tally),
        root=triangle(roots) if roots else None,
    )


def _products(block: Block, basis: Basis, weights: Array, complete: bool) -> tuple[Array, Array]:
    """The `gram` and the `tally` of rows whose codes point into the basis."""
    gram, tally = _zeros(basis, complete)
    if block.layout.factors:
        _add_levels(block, basis, weights, gram, tally)
    plain = basis.bends.start
    gram[:plain, :plain] = _dense_gram(block, basis, weights)
    if basis.splines:
        _add_splines(block, basis, weights if len(weights) else np.ones(len(block)), gram)
    return gram, tally


def _add_splines(block: Block, basis: Basis, weights: Array, gram: Array) -> None:
    splines = basis.splines
    plain = basis.bends.start
    own = np.zeros((splines.span, splines.span))
    with_dense = np.zeros((splines.span, plain))
    with_levels = np.zeros((len(gram) - basis.dense, splines.span))
    for rows, strip in splines.strips(block):
        strips.add_own_products(*strip, weights[rows], own)
        tile = np.empty((plain, rows.stop - rows.start))
        tiles.load_tile(block.columns, basis.expansion(block.layout), rows.start, tile.shape[1], tile)
        strips.add_dense_products(*strip, np.ascontiguousarray((tile * weights[rows]).T), with_dense)
        for f, multiplier in enumerate(block.layout.multipliers if len(with_levels) else ()):
            factors = weights[rows] * (block.column(multiplier)[rows] if multiplier >= 0 else 1)
            codes = np.array(block.codes[rows, f])
            strips.add_by_code(*strip, codes, factors, with_levels[basis.starts[f] - basis.dense :])
    with_own = splines.mixed(own + own.T).T
    gram[basis.bends] = splines.mixed(np.hstack([with_dense, with_own, with_levels.T]))
    gram[:, basis.bends] = gram[basis.bends].T


def _add_levels(block: Block, basis: Basis, weights: Array, gram: Array, tally: Array) -> None:
    dense = basis.dense
    plain = basis.bends.start
    cross = np.zeros((len(gram) - dense, -(-plain // 4) * 4))
    tiles.add_levels(block.columns, block.codes, basis.expansion(block.layout), weights, tally, cross)
    if not len(cross):
        return
    gram[dense:, :plain] = cross[:, :plain]
    gram[:plain, dense:] = cross[:, :plain].T
    np.fill_diagonal(gram[dense:, dense:], tally[:, 2])
    for (e, first), (f, second) in itertools.combinations(enumerate(block.layout.multipliers), 2):
        products = weights
        for multiplier in (block.column(j) for j in (first, second) if j >= 0):
            products = products * multiplier if len(products) else multiplier.astype(np.float64)
        pairs = np.zeros((basis.labels.sizes[e], basis.labels.sizes[f]))
        tiles.add_pairs(block.codes, e, f, products, pairs)
        gram[basis.levels(e), basis.levels(f)] = pairs
        gram[basis.levels(f), basis.levels(e)] = pairs.T


def _centres(block: Block, low: Array, high: Array) -> Array:
    """A value near each number's mean, which is all that accuracy needs. Constants get their own."""
    step = 1 + len(block) // 256
    sample = joined(tuple(panel[::step] for panel in block.panels))[:, : len(low)].astype(np.float64)
    seen = ~np.isnan(sample)
    weights = seen * block.weights[::step, None] if block.layout.weighted else seen
    total = weights.sum(axis=0)
    mean = (np.where(seen, sample, 0) * weights).sum(axis=0) / np.where(total > 0, total, 1)
    return np.where(low <= high, np.minimum(np.maximum(mean, low), high), 0.0)


def _dense_gram(block: Block, basis: Basis, weights: Array) -> Array:
    """Of the columns before the splines."""
    rows = len(block)
    dense = basis.bends.start
    expansion = basis.expansion(block.layout)
    roots = np.sqrt(weights)
    if dense <= NARROW_COLUMNS and rows > 4096:
        out = np.zeros((-(-dense // 3) * 3,) * 2)
        tiles.narrow_gram(block.columns, expansion, roots, out)
        upper = np.triu(out[:dense, :dense])
        return upper + np.triu(upper, 1).T
    # Each product ends with a pass over the whole square, so wide tiles are long too.
    pieces = max(1, math.ceil(rows / (512 if dense < 256 else 2800)))
    gram = np.zeros((dense, dense))
    step = max(1, math.ceil(rows / pieces))
    tile = np.empty((dense, step // 16 * 16 + 24))  # the padding keeps rows off each other's cache sets
    for start in range(0, rows, step):
        count = min(step, rows - start)
        tiles.load_tile(block.columns, expansion, start, count, tile)
        filled = tile[:, :count]
        if len(roots):
            filled *= roots[start : start + count]
        gram += filled @ filled.T
    return gram
