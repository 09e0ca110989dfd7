"""A least-squares problem in term order, read off the moments."""

import functools
from dataclasses import dataclass

import numpy as np

from lrpipe.model.design import Design
from lrpipe.model.fitted import Descent, PenaltyPath
from lrpipe.model.terms import choose_terms
from lrpipe.numerics.arrays import Array
from lrpipe.numerics.block import Block
from lrpipe.numerics.factor import Factor
from lrpipe.numerics.linear import Linear
from lrpipe.numerics.moments import Moments

EPSILON = float(np.finfo(np.float64).eps)


class Problem:
    """Each term's column is a column of the basis less its `centre`; so is the target.

    With an intercept the centres are the means, which keeps large offsets out of every solver.
    Without one they undo the basis's shifts. `beta` is a vector over terms, `theta` over the basis.
    """

    def __init__(self, design: Design, moments: Moments, penalised: bool) -> None:
        self.design, self.moments, self.basis = design, moments, moments.basis
        self.terms = choose_terms(design, moments, penalised)
        self.columns = self.terms.columns
        basis, self.weight = self.basis, moments.weight
        self.shifts = np.zeros(basis.size)
        self.shifts[1 : 1 + len(basis.shift)] = basis.shift
        self.means = moments.sums / self.weight
        squares = moments.squares / self.weight
        variance = squares - self.means**2
        noise = np.maximum(1e-13 * squares, (4 * EPSILON * self.shifts) ** 2)
        self.spreads = np.sqrt(np.where(variance > noise, variance, 0))
        self.centres = self.means.copy() if design.intercept else -self.shifts
        self.centres[0] = 0
        # Constant columns carry nothing beyond the intercept; without one, only zeros carry nothing.
        live = self.spreads > 0 if design.intercept else (self.spreads > 0) | (self.means + self.shifts != 0)
        self.live = live[self.columns] | (self.columns == 0)

    def __len__(self) -> int:
        return len(self.columns)

    def products(self, moments: Moments, columns: Array) -> Array:
        """Weighted cross-products of these centred columns, over moments in the same basis."""
        centre, sums = self.centres[columns], moments.gram[0, columns]
        cross = np.multiply.outer(sums - moments.weight * centre / 2, centre)
        products: Array = moments.gram[np.ix_(columns, columns)] - cross - cross.T
        return products

    def gram_of(self, terms: Array) -> Array:
        live = self.live[terms]
        gram: Array = self.products(self.moments, self.columns[terms]) * np.multiply.outer(live, live)
        return gram

    @functools.cached_property
    def gram(self) -> Array:
        return self.gram_of(np.arange(len(self)))

    @functools.cached_property
    def right(self) -> Array:
        """The right-hand side of the normal equation."""
        return -self.project(self.moments.gram @ self.theta(np.zeros(len(self))))

    def lift(self, beta: Array) -> Array:
        """The linear map from terms to the basis, for a vector or for each column of a matrix."""
        theta = np.zeros((self.basis.size, *beta.shape[1:]))
        theta[self.columns] = beta
        theta[0] -= self.centres[self.columns] @ beta
        return theta

    def theta(self, beta: Array) -> Array:
        theta = self.lift(beta)
        theta[0] += self.centres[self.basis.target]
        theta[self.basis.target] = -1
        return theta

    def beta(self, theta: Array) -> Array:
        """The inverse of `theta`. An effect of a baseline level moves into the intercept."""
        theta = theta.copy()
        for group in self.terms.groups:
            if group.baseline >= 0 and self.design.intercept:
                theta[group.columns] -= theta[group.baseline]
                theta[0] += theta[group.baseline]
        beta: Array = theta[self.columns] * self.live
        if self.design.intercept:
            beta[0] += self.centres[self.columns] @ beta - self.centres[self.basis.target]
        return beta

    def project(self, sums: Array) -> Array:
        """The transpose of `lift`: from sums over the basis to sums over terms."""
        projected: Array = (sums[self.columns] - self.centres[self.columns] * sums[0]) * self.live
        return projected

    def linear(self, beta: Array) -> Linear:
        return Linear.fitted(self.moments, self.theta(beta))

    def expand(self, block: Block) -> Array:
        """A few rows as the plain matrix [terms, target], weighted."""
        columns = np.append(self.columns, self.basis.target)
        matrix: Array = self.basis.expand(block)[:, columns] - self.centres[columns]
        return matrix * np.sqrt(block.weights_or_ones())[:, None]

    def penalty_scales(self, standardize: bool) -> Array:
        """What each coefficient is multiplied by before it is penalised: 0 for the intercept."""
        spreads = self.spreads[self.columns]
        return np.where(self.columns == 0, 0.0, np.where(spreads > 0, spreads if standardize else 1.0, 1.0))


@dataclass(frozen=True, eq=False)
class Solution:
    linear: Linear
    residual_squares: float
    aliased: Array  # positions of terms
    factor: Factor | None = None  # of the terms' Gram matrix, perhaps with a ridge
    correction: Array | None = None  # further digits of theta
    by_qr: bool = False
    alpha: float = 0.0
    path: PenaltyPath | None = None
    descent: Descent | None = None
