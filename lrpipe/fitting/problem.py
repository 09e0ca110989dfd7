"""A least-squares problem in term order, read off the moments."""

import copy
import functools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from lrpipe.arrays import Array
from lrpipe.data.dataset import Dataset
from lrpipe.design.design import Design
from lrpipe.design.encoder import INCOMPLETE, Tally
from lrpipe.design.terms import NONE_KEPT, choose_terms
from lrpipe.errors import Unlearnable, counted, quoted
from lrpipe.linalg.block import Block
from lrpipe.linalg.factorisation import ALIASED, ALIASED_IF_COMPUTED, Factorisation, cholesky
from lrpipe.linalg.linear import Linear
from lrpipe.linalg.moments import Moments
from lrpipe.model.unseen import Fallback
from lrpipe.options.groups import Penalty

EPSILON = float(np.finfo(np.float64).eps)
UNEVEN = 1e-4  # weights are uneven if one level's are on average under this share of another's


class Problem:
    """Each term's column is a column of the basis less its `centre`; so is the target.

    With an intercept the centres are the means, which keeps large offsets out of every solver.
    Without one they undo the basis's shifts. `beta` is a vector over terms, `theta` over the basis.
    """

    def __init__(
        self, design: Design, moments: Moments, penalised: bool, baselines: Mapping[str, str] = NONE_KEPT
    ) -> None:
        self.design = design
        self.terms = choose_terms(design, moments, penalised, baselines)
        self.columns = self.terms.columns
        self.bends = slice(len(self) - moments.basis.splines.size, len(self))  # the terms of the splines
        self._omitted = np.zeros(len(self), bool)
        self._measure(moments)

    def _measure(self, moments: Moments) -> None:
        design = self.design
        self.moments = moments
        basis = self.basis = moments.basis
        self.weight = moments.weight
        self.shifts = np.zeros(basis.size)
        self.shifts[1 : 1 + len(basis.shift)] = basis.shift
        self.means = moments.sums / self.weight
        squares = moments.squares / self.weight
        variance = squares - self.means**2
        noise = np.maximum(1e-13 * squares, (4 * EPSILON * self.shifts) ** 2)
        self.spreads = np.sqrt(np.where(variance > noise, variance, 0))
        for levels in self.plain_factors:
            shares = self.means[levels]
            if len(shares) and shares.max() > 1 - UNEVEN:  # 1 - share would cancel, so sum the other levels
                others = np.delete(shares, shares.argmax()).sum()
                self.spreads[levels.start + shares.argmax()] = np.sqrt(shares.max() * others)
        self.centres = self.means.copy() if design.intercept else -self.shifts
        self.centres[0] = 0
        # Constant columns carry nothing beyond the intercept; without one, only zeros carry nothing.
        live = self.spreads > 0 if design.intercept else (self.spreads > 0) | (self.means + self.shifts != 0)
        live[basis.bends] = True  # their penalty determines them
        self.live = (live[self.columns] | (self.columns == 0)) & ~self._omitted

    @property
    def reported_shifts(self) -> Array:
        """(columns of the basis,): the intercept is taken so far below the shifts, with smooths at their mean."""
        shifts = self.shifts.copy()
        if self.design.intercept:
            shifts[1 : len(self.basis.shift)] = self.design.intercept_distances(self.basis.shift[:-1])
        return shifts

    def without(self, terms: Array) -> "Problem":
        """The same terms, of which these are held at 0."""
        other = copy.copy(self)
        other._omitted = self._omitted | np.isin(np.arange(len(self)), terms)
        return other.with_moments(self.moments)

    def with_moments(self, moments: Moments) -> "Problem":
        """The same terms, over other moments of the same rows."""
        other = copy.copy(self)
        for name in ("uneven", "delicate", "gram", "right", "factorisation"):
            vars(other).pop(name, None)
        other._measure(moments)
        return other

    def __len__(self) -> int:
        return len(self.columns)

    @property
    def plain_factors(self) -> list[slice]:
        """The columns of each factor that no number multiplies."""
        return [self.basis.levels(f) for f, column in enumerate(self.basis.layout.multipliers) if column < 0]

    @functools.cached_property
    def uneven(self) -> bool:
        """Whether some levels weigh so little that the others only seem to determine a term."""
        for levels in self.plain_factors:
            rows, weights, _ = self.moments.tally[levels.start - self.basis.dense : levels.stop - self.basis.dense].T
            means = weights[rows > 0] / rows[rows > 0]
            if len(means) and means.min() < UNEVEN * means.max():
                return True
        return False

    @functools.cached_property
    def delicate(self) -> Array:
        """For each term, whether it can come very close to earlier ones and still be distinct from them."""
        basis = self.basis
        moments = self.moments
        numbers = slice(1, 1 + len(basis.shift))
        mean = basis.shift + self.means[numbers]
        # Only a number with two values, as a dummy has, reaches the greatest variance that its range allows.
        with np.errstate(invalid="ignore"):
            dummy = self.spreads[numbers] ** 2 >= (1 - 1e-9) * (mean - moments.low) * (moments.high - mean)
        by_column = np.zeros(basis.size, bool)
        by_column[numbers] = np.where(dummy, basis.layout.weighted, self.design.precomputed)
        by_column[basis.dense :] = self.uneven
        delicate: Array = self.terms.computed | by_column[self.columns]
        return delicate

    @property
    def alias_thresholds(self) -> Array:
        """For each term, the share of its norm that earlier ones must leave for QR to keep it."""
        spreads = self.spreads[self.columns]
        # A number far from zero was rounded on the scale of its offset.
        rounding = 4 * EPSILON * np.abs((self.shifts + self.centres)[self.columns]) / np.where(spreads, spreads, np.inf)
        return np.where(self.delicate, np.clip(rounding, ALIASED_IF_COMPUTED, ALIASED), ALIASED)

    def products(self, moments: Moments, columns: Array) -> Array:
        """Weighted cross-products of these centred columns, over moments in the same basis."""
        centre = self.centres[columns]
        sums = moments.gram[0, columns]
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
    def factorisation(self) -> Factorisation:
        return cholesky(self.gram)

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
        beta = self._unlifted(theta)
        if self.design.intercept:
            beta[0] -= self.centres[self.basis.target]
        return beta

    def _unlifted(self, theta: Array) -> Array:
        theta = theta.copy()
        for group in self.terms.groups:
            if group.baseline >= 0 and self.design.intercept:
                theta[group.columns] -= theta[group.baseline]
                theta[0] += theta[group.baseline]
        beta: Array = theta[self.columns] * self.live
        if self.design.intercept:
            beta[0] += self.centres[self.columns] @ beta
        return beta

    def project(self, sums: Array) -> Array:
        """The transpose of `lift`: from sums over the basis to sums over terms."""
        projected: Array = (sums[self.columns] - self.centres[self.columns] * sums[0]) * self.live
        return projected

    def linear(self, beta: Array) -> Linear:
        return self.linear_at(self.theta(beta))

    def linear_at(self, theta: Array) -> Linear:
        linear = Linear.fitted(self.moments, theta)
        if not self.design.has_interactions:
            return linear
        return replace(linear, fallback=Fallback(self.design, linear, self.moments))

    def constant(self, predictor: float) -> Linear:
        theta = np.zeros(self.basis.size)
        theta[0] = predictor - self.basis.target_shift
        theta[self.basis.target] = -1
        return Linear.fitted(self.moments, theta)

    def moved(self, linear: Linear, step: Array) -> Linear:
        return Linear.fitted(self.moments, linear.theta + step)

    def in_terms(self, theta: Array, penalised: bool) -> Linear:
        """About the same function, with no effect left on a baseline or on an aliased term."""
        beta = self._unlifted(theta)  # a wild target's mean would swamp the intercept
        if self.moments.complete and not penalised:
            aliased = beta.copy()
            aliased[self.factorisation.kept] = 0
            aliased[self.bends] = 0
            beta += self.factorisation.solve(self.gram @ aliased) - aliased
        theta = self.lift(beta)
        theta[0] += 0.0 if self.design.intercept else self.centres[self.basis.target]
        theta[self.basis.target] = -1
        return Linear.fitted(self.moments, theta)

    def expand(self, block: Block) -> Array:
        """A few rows as a plain matrix, (rows, terms)."""
        matrix: Array = self.basis.expand(block)[:, self.columns] - self.centres[self.columns]
        return matrix

    def penalty_scales(self, standardize: bool) -> Array:
        """What each coefficient is multiplied by before it is penalised: 0 for the intercept."""
        spreads = self.spreads[self.columns]
        return np.where(self.columns == 0, 0.0, np.where(spreads > 0, spreads if standardize else 1.0, 1.0))


def problem_of(
    dataset: Dataset, penalty: Penalty, baselines: Mapping[str, str] = NONE_KEPT, is_part: bool = False
) -> Problem:
    """Refuses a data set with too few rows, unless it `is_part` of one, as a fold is."""
    rows = dataset.moments.rows
    if not rows:
        raise Unlearnable(f"No rows are left to learn from{_losses(dataset.tally)}")
    moments = dataset.moments
    if not dataset.design.is_least_squares:  # its coefficients and its working rows then share one basis
        moments = moments.on(replace(moments.basis, shift=np.append(moments.basis.shift[:-1], 0.0)))
    problem = Problem(dataset.design, moments, penalty.applies, baselines)
    if rows < problem.live[: problem.bends.start].sum() and not (
        penalty.applies or dataset.design.underdetermined or is_part
    ):
        raise Unlearnable(
            f"There are {counted(rows, 'row')} to learn from and {problem.bends.start:,} terms{_losses(dataset.tally)} "
            "Use more rows or fewer features, or add a penalty with --alpha."
        )
    return problem


def _losses(tally: Tally) -> str:
    reasons = ", ".join(f"{count:,} with {reason}" for reason, count in tally.dropped.items())
    if not tally.dropped[INCOMPLETE]:
        return f" (dropped: {reasons})." if reasons else "."
    worst = tally.missing.most_common(1)[0][0]
    return f" (dropped: {reasons}). {quoted(worst)} is missing most often: exclude it, or pass --missing impute."
