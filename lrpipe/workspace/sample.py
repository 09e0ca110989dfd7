"""A sample of a drop's rows, and how the live model fares on it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lrpipe.arrays import Array
from lrpipe.linalg.block import Block
from lrpipe.model.fitted import Fitted
from lrpipe.workspace.folder import Published

EFFECTS = 12  # the features with the largest effects are followed one by one, and the others as their sum
LEVEL_ROWS = 5  # for a level's mean to count
OUTLIERS = 0.05  # at each end of the residuals: what the user of a robust loss is taken to expect


class Regression(NamedTuple):
    """Of the target on some predictors, with the outer 1% of each pulled in."""

    slopes: Array  # (predictors,)
    errors: Array  # (predictors,): robust standard errors
    spreads: Array  # (predictors,): standard deviations
    noise: float  # that of the residuals
    explained: float  # the variance that the predictors account for


def winsorised(values: Array, tail: float = 0.01) -> Array:
    low, high = np.quantile(values, [tail, 1 - tail], axis=0, method="nearest")
    clipped: Array = np.clip(values, low, high)
    return clipped


def _regress(predictors: Array, target: Array) -> Regression | None:
    rows, count = predictors.shape
    if rows < max(15, 4 * count):
        return None
    x = winsorised(predictors)
    y = winsorised(target)
    x = x - x.mean(axis=0)
    y = y - y.mean()
    spreads = np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), 0)
    scales = np.where(spreads > 0, spreads, np.inf)
    standard = x / scales
    inverse = np.linalg.pinv(standard.T @ standard, 1e-10, hermitian=True)
    slopes = inverse @ (standard.T @ y)
    residuals = y - standard @ slopes
    noise = np.sqrt(residuals @ residuals / (rows - count - 1))
    errors = np.linalg.norm(standard @ inverse * residuals[:, None], axis=0) * np.sqrt(rows / (rows - count - 1))
    return Regression(slopes / scales, errors / scales, spreads, float(noise), float(y.var(ddof=1) - noise**2))


class Yardstick:
    """The live model, as new drops are measured against it. Its features are the numeric terms, then the factors."""

    def __init__(self, published: Published) -> None:
        model = self.model = published.model
        basis = model.linear.basis
        spreads = np.array(model.predictor.spread)
        by_column = np.zeros(basis.size)
        by_column[model.columns] = (model.centred_coefficients() * spreads[model.columns]) ** 2
        effects = (model.linear.theta * spreads) ** 2
        for j in model.design.smoothed:
            by_column[1 + j] = effects[1 + j] + effects[basis.bends] @ basis.splines.along(j)
        factors = [by_column[basis.levels(f)].sum() for f in range(basis.layout.factors)]
        self.variances = np.concatenate([by_column[1 : 1 + basis.layout.features], factors])  # of each one's effect
        self.leading: list[int] = np.argsort(-self.variances, kind="stable")[:EFFECTS].tolist()
        self.target_spread = float(spreads[basis.target])
        scores = [each.score for each in (published.record.test, published.record.cross_validation) if each]
        score = max(model.score, min(scores, default=0))  # one outlier inflates one score
        self.rmse = max(
            model.family.root_deviance(score), 1e-6 * (self.target_spread if model.family.is_squared else 1)
        )


@dataclass(frozen=True, eq=False)
class DropSample:
    block: Block
    rows: int  # that it stands for
    dropped: Mapping[str, int]  # further rows that were read, by reason
    magnitudes: Mapping[str, float]  # of the file's columns, where the sample is of a whole file
    yardstick: Yardstick | None  # None if no version has the workspace's present design

    @property
    def read(self) -> int:
        return self.rows + sum(self.dropped.values())

    @functools.cached_property
    def numbers(self) -> Array:
        """(rows, numeric terms + 1), with the target last."""
        return self.block.values[:, : self.block.layout.numeric].astype(np.float64)

    @property
    def target(self) -> Array:
        return self.numbers[:, -1]

    @property
    def _live(self) -> Fitted:
        assert self.yardstick is not None
        return self.yardstick.model

    @functools.cached_property
    def codes(self) -> Array:
        """(rows, factors), into the model's labels; -1 for a new level, or one without a finite estimate."""
        basis = self._live.linear.basis
        codes = self.block.recoded(basis.labels).codes[:, : self.block.layout.factors]
        return np.where(np.isin(codes + basis.starts[:-1], self._live.certain), -1, codes)

    @functools.cached_property
    def predictor(self) -> Array:
        return self._live.linear.predict(self.block)

    @functools.cached_property
    def predictions(self) -> Array:
        return self._live.family.mean(self.predictor)

    def _shift(self, rows: Array) -> float:
        """What the linear predictor of these rows lacks on average. Half a row more keeps that finite."""
        family = self._live.family
        if family.link == "identity":
            return float(self.residuals[rows].mean())
        highest = np.nextafter(family.bounds[1], 0)
        expected = min(float(self.predictions[rows].mean()), highest)
        usual = self._live.predictor.centres[-1]
        observed = (float(self.target[rows].sum()) + min(expected, usual) / 2) / (len(rows) + 0.5)
        return family.predictor(min(observed, highest)) - family.predictor(expected)

    @functools.cached_property
    def bias(self) -> float:
        """What the linear predictor lacks."""
        if self._live.family.link == "identity":
            return float(np.median(self.residuals))
        return self._shift(np.arange(len(self.block)))

    @functools.cached_property
    def slope(self) -> float:
        """How far the mean target moves with the linear predictor."""
        mean = float(self.target.mean())
        return {"identity": 1.0, "logit": mean * (1 - mean), "log": mean}[self._live.family.link]

    def effect(self, feature: int) -> Array:
        """A feature's share of each linear predictor."""
        linear = self._live.linear
        layout = self.block.layout
        if feature < layout.features:
            centred: Array = np.nan_to_num(self.numbers[:, feature] - linear.basis.shift[feature])
            line = centred * float(linear.theta[1 + feature])
            if (is_own := linear.basis.splines.along(feature)).any():
                linear.basis.splines.add_effects(self.block, linear.theta[linear.basis.bends] * is_own, line)
            return line
        f = feature - layout.features
        effects: Array = np.append(linear.theta[linear.basis.levels(f)], linear.unseen[f])[self.codes[:, f]]
        if layout.multipliers[f] >= 0:
            effects *= self.block.column(layout.multipliers[f])
        return effects

    @functools.cached_property
    def _effects(self) -> Array:
        """(rows, leading features + 1): their effects, and what the others add, in the target's unit."""
        assert self.yardstick is not None
        leading = self.yardstick.leading
        effects = np.array([self.effect(feature) for feature in leading]).reshape(len(leading), len(self.block)).T
        layout = self.block.layout
        has_others = len(leading) < layout.features + layout.factors + layout.absorbed
        others = (self.predictor - effects.sum(axis=1)) * has_others
        return np.column_stack([effects * self.slope, others * self.slope])

    @functools.cached_property
    def on_effects(self) -> Regression | None:
        """While nothing changes, each slope is 1."""
        return self._regressed_on(self._effects)

    @functools.cached_property
    def on_prediction(self) -> Regression | None:
        return self._regressed_on(self.predictions[:, None])

    @functools.cached_property
    def familiar(self) -> Array:
        """Rows that the model knows all about: no new level, no first gap, no constant that has begun to vary."""
        predictor = self._live.predictor
        first_gaps = np.isnan(self.numbers) & (self._live.linear.basis.indicators < 0)
        constant = np.flatnonzero(np.array(predictor.low[:-1]) == predictor.high[:-1])
        varying = np.abs(self.numbers[:, constant] - np.array(predictor.low)[constant]) > 0
        familiar: Array = (self.codes >= 0).all(axis=1) & ~first_gaps.any(axis=1) & ~varying.any(axis=1)
        return familiar & ~self._new_effects.any(axis=1)

    @functools.cached_property
    def _new_effects(self) -> Array:
        return self._live.linear.new_effects(self.block)

    @functools.cached_property
    def residuals(self) -> Array:
        """Target less prediction, for every row."""
        residuals: Array = self.target - self.predictions
        return residuals

    @functools.cached_property
    def _answerable(self) -> tuple[Array, Array]:
        """The positions of the rows whose residuals the model must answer for, and their linear predictors.

        What is unfamiliar about a row explains its error. So such rows count only among enough others with the
        same new levels and values, and less their common error. Those with gaps do not count.
        """
        corrected = self.predictor.copy()
        counted = self.familiar.copy()
        if len(odd := np.flatnonzero(~counted)):
            predictor = self._live.predictor
            is_new = np.hstack([self.codes[odd] < 0, self._new_effects[odd]])
            new_levels = np.where(is_new, self.block.codes[odd, : is_new.shape[1]], -1)
            once_constant = self.numbers[odd][:, np.array(predictor.low) == predictor.high]
            has_gaps = np.isnan(self.numbers[odd]).any(axis=1)
            marks = np.column_stack([new_levels, has_gaps, np.nan_to_num(once_constant)])
            kinds = np.unique(marks, axis=0, return_inverse=True)[1].ravel()
            counts = np.bincount(kinds)
            for rows in np.split(odd[np.argsort(kinds, kind="stable")], np.cumsum(counts)[:-1]):
                corrected[rows] += self._shift(rows) if len(rows) >= LEVEL_ROWS else 0.0
            counted[odd] = (counts[kinds] >= LEVEL_ROWS) & ~has_gaps
        return np.flatnonzero(counted), corrected[counted]

    @functools.cached_property
    def errors(self) -> Array:
        """Those rows' residuals, weighted. Their squares are their deviances."""
        rows, predictor = self._answerable
        family = self._live.family
        sizes = np.sqrt(np.maximum(family.deviance(self.target[rows], predictor), 0))
        residuals = np.copysign(sizes, self.target[rows] - family.mean(predictor))
        weights = self.block.weights_or_ones()
        weighted: Array = residuals * np.sqrt(weights / weights.mean())[rows]
        return weighted

    def _without_outliers(self, residuals: Array) -> Array:
        design = self._live.design
        tail = min(OUTLIERS, design.quantile / 2, (1 - design.quantile) / 2)  # more would decide an outer quantile
        return winsorised(residuals, tail) if design.loss != "squared" and len(residuals) else residuals

    def _regressed_on(self, predictors: Array) -> Regression | None:
        rows, predictor = self._answerable
        residuals = self._without_outliers(self.target[rows] - self._live.family.mean(predictor))
        return _regress(predictors[rows], self.predictions[rows] + residuals)

    @functools.cached_property
    def rmse(self) -> float:
        return root_mean_square(self.errors)

    @functools.cached_property
    def typical_rmse(self) -> float:
        """Which a few wild rows do not move."""
        return root_mean_square(winsorised(self._without_outliers(self.errors))) if len(self.errors) else 0.0

    @functools.cached_property
    def quantiles(self) -> Array:
        """(5, numbers): at 10, 25, 50, 75 and 90%. NaN for a column without values."""
        ordered = np.sort(self.numbers, axis=0)  # missing values sort last
        present = np.count_nonzero(~np.isnan(ordered), axis=0)
        return np.take_along_axis(ordered, np.outer([10, 25, 50, 75, 90], present) // 100, axis=0)

    def level_means(self, residuals: Array, factor: int) -> Array:
        """(levels + 1,): the mean of these residuals for each known level with enough rows, and 0 for the others."""
        size = self._live.linear.basis.labels.sizes[factor] + 1
        codes = self.codes[:, factor] % size
        counts = np.bincount(codes, minlength=size)
        means: Array = np.bincount(codes, residuals, size) / np.where(counts >= LEVEL_ROWS, counts, np.inf)
        means[-1] = 0
        return means

    def explains(self, other: "DropSample") -> float:
        """The share of the other's squared residuals that goes if the model is corrected by these rows."""
        columns = self._effects.shape[1] + 1 if self.on_effects else 1
        ours, theirs = (
            np.column_stack([np.ones(len(each.block)), each._effects])[:, :columns] for each in (self, other)
        )
        correction = np.linalg.lstsq(ours, self.residuals)[0]
        own = self.residuals - ours @ correction
        left = other.residuals - theirs @ correction
        for f in range(self.block.layout.factors):
            if 10 * self._live.linear.basis.labels.sizes[f] <= len(own):  # or the means would be mostly noise
                means = self.level_means(own, f)
                own = own - means[self.codes[:, f]]
                left = left - means[other.codes[:, f]]
        return float(1 - left @ left / max(other.residuals @ other.residuals, 1e-300))


def root_mean_square(values: Array) -> float:
    return float(np.sqrt(values @ values / max(len(values), 1)))
