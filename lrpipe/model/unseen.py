"""The effects of combinations of levels that training never saw.

They must not depend on how an interaction is coded, or on the order of its variables. So the total
effect of each cell that was seen, over all the factors that the interaction covers, is fitted by
one effect for each level. An unseen cell gets the sum of its levels' effects in place of that total.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np
import polars as pl

from lrpipe.arrays import Array
from lrpipe.design.design import ABSENT, JOINER, Design, FactorTerm
from lrpipe.linalg.labels import factorise
from lrpipe.linalg.linear import Linear
from lrpipe.linalg.moments import Moments

SWEEPS = 200


class Margins(msgspec.Struct, frozen=True):
    """What one factor falls back on."""

    constant: float
    effects: list[dict[str, float]] = []  # for each category of an interaction, by level; 0 for a new one
    multiplier: float = 1.0  # the mean of the number that multiplies the factor, for rows that lack it


def covered(design: Design, factor: FactorTerm) -> list[int]:
    """The positions of the factors that have some of this one's categories, and the same numbers."""

    def names(term: FactorTerm, categorical: bool) -> set[str]:
        return {variable.name for variable in term.variables if variable.categorical == categorical}

    return [
        f
        for f, other in enumerate(design.factors)
        if names(other, True) < names(factor, True) and names(other, False) == names(factor, False)
    ]


def _cells(factor: FactorTerm, labels: pl.Series) -> dict[str, pl.Series]:
    """The levels in these labels, by category."""
    if len(factor.variables) == 1:
        return {factor.name: labels}
    parts = labels.str.split(JOINER)
    return {variable.name: parts.list.get(i) for i, variable in enumerate(factor.categories)}


def _lacks_number(factor: FactorTerm, labels: pl.Series) -> Array:
    lacking: Array = labels.str.ends_with(JOINER + ABSENT).to_numpy() & (factor.multiplier is not None)
    return lacking


@dataclass(frozen=True, eq=False)
class Fallback:
    """Gives a factor's effects for labels that `linear` lacks."""

    design: Design
    linear: Linear
    stored: Sequence[Margins] | Moments  # the margins, or the moments to fit them to when they are first needed

    @cached_property
    def margins(self) -> Sequence[Margins]:
        if isinstance(self.stored, Moments):
            return [self._fit(f, self.stored) for f in range(len(self.design.factors))]
        return self.stored

    def __call__(self, f: int, labels: pl.Series) -> Array:
        factor = self.design.factors[f]
        slopes = self._effects(f, _cells(factor, labels))
        return np.where(_lacks_number(factor, labels), slopes * self.margins[f].multiplier, slopes)

    def _known(self, f: int, cells: dict[str, pl.Series]) -> Array:
        """The fitted effects of these cells; NaN where there is none."""
        factor = self.design.factors[f]
        basis = self.linear.basis
        parts = [pl.lit(cells[variable.name]) for variable in factor.categories]
        labels = pl.select(
            pl.concat_str([*parts, pl.lit("")][: len(parts) + (factor.multiplier is not None)], separator=JOINER)
        )
        fitted = self.linear.theta[basis.levels(f)]
        return labels.to_series().replace_strict(basis.labels.lists[f], fitted, default=np.nan).to_numpy()

    def _effects(self, f: int, cells: dict[str, pl.Series]) -> Array:
        factor = self.design.factors[f]
        margins = self.margins[f]
        known = self._known(f, cells)
        additive = np.full(len(known), margins.constant)
        for variable, effects in zip(factor.categories, margins.effects):
            additive += cells[variable.name].replace_strict(effects, default=0.0, return_dtype=pl.Float64).to_numpy()
        for other in covered(self.design, factor):
            additive -= self._effects(other, cells)
        return np.where(np.isnan(known), additive, known)

    def _fit(self, f: int, moments: Moments) -> Margins:
        factor = self.design.factors[f]
        basis = moments.basis
        labels = basis.labels.lists[f]
        rows, sums, _ = moments.tally[basis.starts[f] - basis.dense :][: len(labels)].T  # each (levels,)
        lacking = _lacks_number(factor, labels)
        seen = (rows > 0) & ~lacking
        if not seen.any():
            return Margins(0.0)
        multiplier = 1.0 if factor.multiplier is None else sums[seen].sum() / (moments.weight - sums[lacking].sum())
        cells = _cells(factor, labels.filter(seen))
        totals = np.nansum([self._known(other, cells) for other in [f, *covered(self.design, factor)]], axis=0)
        constant = float(np.average(totals, weights=rows[seen]))
        effects = _additive_fit(cells, totals - constant, rows[seen]) if len(cells) > 1 else []
        return Margins(constant, effects, float(multiplier))


def _additive_fit(cells: dict[str, pl.Series], totals: Array, rows: Array) -> list[dict[str, float]]:
    """Weighted least squares by backfitting. Where one category is nested in another, the coarser takes all it can."""
    coded = {name: factorise(levels) for name, levels in cells.items()}
    effects = {name: np.zeros(len(levels)) for name, (_, levels) in coded.items()}
    residuals = totals.copy()
    for _ in range(SWEEPS):
        largest = 0.0
        for name in sorted(coded, key=lambda name: (len(effects[name]), name)):
            codes = coded[name][0]
            step = np.bincount(codes, rows * residuals) / np.bincount(codes, rows)
            effects[name] += step
            residuals -= step[codes]
            largest = max(largest, np.abs(step).max())
        if largest <= 1e-14 * np.abs(totals).max():
            break
    return [dict(zip(levels.to_list(), effects[name].tolist())) for name, (_, levels) in coded.items()]
