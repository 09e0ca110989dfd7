"""Factorisations that take columns in order and pass over those that earlier ones determine."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from lrpipe.arrays import Array
from lrpipe.linalg.moments import triangle

ALIASED = 1e-6  # a column is aliased if earlier ones leave less than this share of its norm
ALIASED_IF_COMPUTED = 1e-12  # for powers and products, which only QR can tell apart


@dataclass(frozen=True, eq=False)
class Factorisation:
    """`upper`ᵀ·`upper` is the Gram matrix of the kept columns, each divided by its norm."""

    kept: Array  # (rank,): their positions
    upper: Array  # (rank, rank)
    norms: Array  # (columns,)

    def solve(self, right: Array) -> Array:
        """Gram⁻¹ × right, with 0 for aliased columns."""
        out = np.zeros(len(right))
        if len(norms := self.norms[self.kept]):
            out[self.kept] = linalg.cho_solve((self.upper, False), right[self.kept] / norms, check_finite=False) / norms
        return out

    @cached_property
    def whitener(self) -> Array:
        """W (columns, rank) with W·Wᵀ = Gram⁻¹."""
        out = np.zeros((len(self.norms), len(self.kept)))
        if len(self.kept):
            out[self.kept] = linalg.lapack.dtrtri(self.upper)[0] / self.norms[self.kept, None]
        return out

    @cached_property
    def condition(self) -> float:
        """The 2-norm condition number of the kept, scaled columns."""
        if not len(self.kept):
            return 1.0
        return _norm(self.upper) * _norm(self.whitener[self.kept] * self.norms[self.kept, None])


def _norm(matrix: Array) -> float:
    vector = np.random.default_rng(0).standard_normal(len(matrix))
    for _ in range(20):
        vector = matrix.T @ (matrix @ (vector / np.linalg.norm(vector)))
    return float(np.sqrt(np.linalg.norm(vector)))


def cholesky(gram: Array, norms: Array | None = None, aliased: float = ALIASED) -> Factorisation:
    """`norms` are what the share `aliased` is one of, if the columns have already lost some of theirs."""
    norms = np.sqrt(np.maximum(gram.diagonal(), 0)) if norms is None else norms
    kept = np.flatnonzero(norms > 0)
    scaled = gram[np.ix_(kept, kept)] / np.multiply.outer(norms[kept], norms[kept])
    upper, failed = linalg.lapack.dpotrf(scaled)
    if not failed and (upper.diagonal() > aliased).all():
        return Factorisation(kept, upper, norms)
    upper = np.zeros_like(scaled)
    for j in range(len(kept)):
        row = scaled[j, j:] - upper[:j, j] @ upper[:j, j:]
        if row[0] > aliased**2:
            upper[j, j:] = row / np.sqrt(row[0])
    good = np.flatnonzero(upper.diagonal())
    return Factorisation(kept[good], upper[np.ix_(good, good)], norms)


def from_triangle(upper: Array, norms: Array, thresholds: Array) -> Factorisation:
    """The factorisation from any root of the Gram matrix. A column is aliased when its pivot is under its threshold."""
    kept = np.flatnonzero(norms > 0)
    square = triangle([upper[:, kept] / norms[kept], np.zeros((len(kept), len(kept)))])
    while len(small := np.flatnonzero(np.abs(square.diagonal()) <= thresholds[kept])):
        first = small[0]
        kept = np.delete(kept, first)
        square = np.delete(square, first, axis=1)
        square[first:-1, first:] = triangle([square[first:, first:]])
        square = square[:-1]
    return Factorisation(kept, square, norms)
