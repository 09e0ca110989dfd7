"""A model's scores on some rows, and the sums that they follow from."""

import math
from dataclasses import dataclass

import msgspec

from lrpipe.design.family import Binomial, Family, Huber, Quantile


class Original(msgspec.Struct, frozen=True):
    rmse: float
    mae: float | None
    r2: float | None


class Scores(msgspec.Struct, frozen=True, omit_defaults=True):
    rows: int
    rmse: float
    mae: float | None  # None in a backtest from the moments
    r2: float | None
    baseline_rmse: float  # of always predicting the training mean
    deviance: float | None = None  # the mean, in a family
    log_loss: float | None = None  # these three in the binomial one
    brier: float | None = None
    auc: float | None = None
    pinball: float | None = None  # these two are means, each under its own loss
    huber: float | None = None
    baseline: float | None = None  # the family's or the loss's own score, for the best constant in training
    original: Original | None = None  # in the own units of a transformed target

    @property
    def score(self) -> float:
        """The model's own."""
        return next(each for each in (self.deviance, self.pinball, self.huber, self.rmse) if each is not None)


@dataclass(frozen=True)
class ErrorSums:
    """Weighted sums over rows."""

    rows: int = 0
    unseen_rows: int = 0
    weight: float = 0.0
    deviance: float = 0.0
    squares: float = 0.0
    null_deviance: float = 0.0
    null_squares: float = 0.0  # about the training mean
    entropy: float = 0.0  # of targets that are shares
    absolute: float | None = 0.0  # None if only the moments of the rows are known
    mean: float = 0.0
    variation: float = 0.0  # Σ weight × (target - mean)²

    def __add__(self, other: "ErrorSums") -> "ErrorSums":
        weight = self.weight + other.weight
        step = other.mean - self.mean
        share = other.weight / weight if weight else 0.0
        return ErrorSums(
            self.rows + other.rows,
            self.unseen_rows + other.unseen_rows,
            weight,
            self.deviance + other.deviance,
            self.squares + other.squares,
            self.null_deviance + other.null_deviance,
            self.null_squares + other.null_squares,
            self.entropy + other.entropy,
            None if self.absolute is None or other.absolute is None else self.absolute + other.absolute,
            self.mean + step * share,
            self.variation + other.variation + step**2 * self.weight * share,
        )

    @property
    def plain(self) -> Original:
        varies = self.variation > 1e-30 * self.weight * self.mean**2  # and not by rounding alone
        return Original(
            rmse=math.sqrt(self.squares / self.weight),
            mae=None if self.absolute is None else self.absolute / self.weight,
            r2=1 - self.squares / self.variation if varies else None,
        )

    def scores(self, family: Family) -> Scores:
        is_binomial = isinstance(family, Binomial)
        own = family.score(self.deviance / self.weight)
        plain = self.plain
        return Scores(
            rows=self.rows,
            rmse=plain.rmse,
            mae=plain.mae,
            r2=plain.r2,
            baseline_rmse=math.sqrt(self.null_squares / self.weight),
            deviance=None if family.link == "identity" else own,
            log_loss=(self.deviance / 2 + self.entropy) / self.weight if is_binomial else None,
            brier=self.squares / self.weight if is_binomial else None,
            pinball=own if isinstance(family, Quantile) else None,
            huber=own if isinstance(family, Huber) else None,
            baseline=family.score(self.null_deviance / self.weight)
            if self.null_deviance and not family.is_squared
            else None,
        )
