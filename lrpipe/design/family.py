"""The family or loss of a model: how its linear predictor η becomes a prediction, and how an error is scored.

Every array here has one value for each row, before its weight. A model minimises its mean deviance.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lrpipe.arrays import Array
from lrpipe.kernels import likelihood
from lrpipe.kernels.likelihood import LARGEST_PREDICTOR
from lrpipe.linalg.linear import Linear
from lrpipe.linalg.moments import Moments
from lrpipe.options.groups import FamilyName

HUBER_THRESHOLD = 1.345  # in scales: it keeps 95% of the efficiency of least squares under normal noise


class Terms(NamedTuple):
    deviance: Array
    score: Array  # minus the derivative of half the deviance
    information: Array  # its second derivative
    expected: Array  # the mean of that, if the model is right; 1 for a loss
    mean: Array


class Family:
    """Least squares, and what another family or loss overrides."""

    kind = likelihood.GAUSSIAN
    power = 0.0
    link = "identity"
    support = "any number"
    bounds = (-math.inf, math.inf)  # of a target. No finite η predicts either
    has_dispersion = True
    is_canonical = True  # so that the observed information is the expected one
    score_name = "RMSE"

    @property
    def is_squared(self) -> bool:
        """Whether the deviance is the squared error."""
        return type(self) is Family

    def mean(self, predictor: Array) -> Array:
        return predictor

    def predictor(self, mean: float) -> float:
        return mean

    def is_outside(self, target: Array) -> Array:
        outside: Array = (target < self.bounds[0]) | (target > self.bounds[1])
        return outside

    def terms(self, target: Array, predictor: Array) -> Terms:
        out = np.empty((len(Terms._fields), len(target)))
        likelihood.fill_terms(np.ascontiguousarray(target, np.float64), predictor, self.kind, float(self.power), out)
        return Terms(*out)

    def deviance(self, target: Array, predictor: Array) -> Array:
        return (target - predictor) ** 2 if self.is_squared else self.terms(target, predictor).deviance

    def score(self, mean_deviance: float) -> float:
        """What `score_name` names."""
        return math.sqrt(mean_deviance) if self.is_squared else float(mean_deviance)

    def root_deviance(self, score: float) -> float:
        """The root of the mean deviance that has this score: the RMSE of least squares, and what stands for it."""
        return score if self.is_squared else math.sqrt(score / self.score(1.0))

    def saturated(self, target: Array, weights: Array) -> float:
        """The log-likelihood of predicting every target exactly; NaN if that depends on the dispersion."""
        return math.nan

    def deviance_from(self, moments: Moments, linear: Linear, digits: int) -> float | None:
        """The weighted sum of the deviance over the rows of `moments`, if they hold it to so many digits."""
        if not moments.complete or not self.is_squared or moments.basis.layout.offset >= 0:
            return None
        if linear.basis.splines and linear.basis.splines != moments.basis.splines:
            return None
        squares = linear.squared_error(moments)
        rounding = 1e-15 * (np.abs(linear.on(moments.basis)) @ np.sqrt(moments.squares)) ** 2 if digits else 0.0
        return squares if squares >= rounding * 10**digits else None


class Binomial(Family):
    """A target is the share of successes in as many trials as its weight."""

    kind = likelihood.BINOMIAL
    link = "logit"
    support = "from 0 to 1"
    bounds = (0.0, 1.0)
    has_dispersion = False
    score_name = "mean deviance"

    def mean(self, predictor: Array) -> Array:
        probabilities: Array = 1 / (1 + np.exp(-np.maximum(predictor, -LARGEST_PREDICTOR)))
        return probabilities

    def predictor(self, mean: float) -> float:
        return math.log(mean / (1 - mean))

    def entropy(self, target: Array, weights: Array) -> float:
        """What the weighted sum of the log loss has beyond half that of the deviance."""
        from scipy.special import entr

        shares = np.flatnonzero((target > 0) & (target < 1))
        return float(weights[shares] @ (entr(target[shares]) + entr(1 - target[shares])))

    def saturated(self, target: Array, weights: Array) -> float:
        from scipy.special import gammaln

        shares = (target > 0) & (target < 1)
        trials = weights[shares]
        share = target[shares]
        ways = gammaln(trials + 1) - gammaln(trials * share + 1) - gammaln(trials * (1 - share) + 1)
        return float(ways.sum()) - self.entropy(share, trials)


class Tweedie(Family):
    """The variance is the mean to a `power`: 1 for Poisson, 2 for gamma, or one between."""

    kind = likelihood.TWEEDIE
    link = "log"
    support = "0 or more"
    bounds = (0.0, math.inf)
    is_canonical = False
    score_name = "mean deviance"

    def __init__(self, power: float) -> None:
        self.power = power

    def mean(self, predictor: Array) -> Array:
        means: Array = np.exp(np.clip(predictor, -LARGEST_PREDICTOR, LARGEST_PREDICTOR))
        return means

    def predictor(self, mean: float) -> float:
        return math.log(mean)


class Poisson(Tweedie):
    kind = likelihood.POISSON
    has_dispersion = False
    is_canonical = True

    def saturated(self, target: Array, weights: Array) -> float:
        from scipy.special import gammaln, xlogy

        return float(weights @ (xlogy(target, target) - target - gammaln(target + 1)))


class Gamma(Tweedie):
    kind = likelihood.GAMMA
    support = "above 0"

    def is_outside(self, target: Array) -> Array:
        return target <= 0


class Loss(Family):
    """It grows only linearly with a large residual. Its deviance is twice the loss."""

    def score(self, mean_deviance: float) -> float:
        return float(mean_deviance) / 2


@dataclass(frozen=True)
class Huber(Loss):
    scale: float = math.nan  # known once the model is fitted
    score_name = "Huber loss"

    def terms(self, target: Array, predictor: Array) -> Terms:
        residuals = target - predictor
        threshold = HUBER_THRESHOLD * self.scale
        score = np.clip(residuals, -threshold, threshold)
        is_inside = (score == residuals).astype(np.float64)
        return Terms(score * (2 * residuals - score), score, is_inside, np.ones(len(target)), predictor)


@dataclass(frozen=True)
class Quantile(Loss):
    share: float  # of the rows that lie below the prediction
    score_name = "pinball loss"

    def terms(self, target: Array, predictor: Array) -> Terms:
        residuals = target - predictor
        score = self.share - (residuals < 0)
        return Terms(2 * score * residuals, score, np.zeros(len(target)), np.ones(len(target)), predictor)


def family_of(name: FamilyName, power: float) -> Family:
    families = {"binomial": Binomial(), "poisson": Poisson(1), "gamma": Gamma(2), "tweedie": Tweedie(power)}
    return families.get(name, Family())
