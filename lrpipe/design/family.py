"""The family of a model: how its linear predictor η becomes a prediction, and how an error is scored.

Every array here has one value for each row, before its weight.
"""

import math
from dataclasses import dataclass

import numpy as np

from lrpipe.arrays import Array
from lrpipe.linalg.linear import Linear
from lrpipe.linalg.moments import Moments
from lrpipe.options.groups import FamilyName

LARGEST_PREDICTOR = 230.0  # exp of this is the limit on any value


class Family:
    """Least squares, and what another family overrides."""

    link = "identity"
    support = "any number"
    bounds = (-math.inf, math.inf)  # of a target. No finite η predicts either
    has_dispersion = True
    is_canonical = True  # so that the observed information is the expected one

    def mean(self, predictor: Array) -> Array:
        return predictor

    def predictor(self, mean: float) -> float:
        return mean

    def is_outside(self, target: Array) -> Array:
        outside: Array = (target < self.bounds[0]) | (target > self.bounds[1])
        return outside

    def deviance(self, target: Array, predictor: Array) -> Array:
        squares: Array = (target - predictor) ** 2
        return squares

    def derivatives(self, target: Array, predictor: Array) -> tuple[Array, Array]:
        """The score and the observed information: minus the first, and the second, derivative of half the deviance."""
        return target - predictor, np.ones(len(target))

    def information(self, predictor: Array) -> Array:
        """The expected one."""
        return self.derivatives(self.mean(predictor), predictor)[1]

    def saturated(self, target: Array, weights: Array) -> float:
        """The log-likelihood of predicting every target exactly; NaN if that depends on the dispersion."""
        return math.nan

    def deviance_from(self, moments: Moments, linear: Linear, digits: int) -> float | None:
        """The weighted sum of the deviance over the rows of `moments`, if they hold it to so many digits."""
        if not moments.complete or self.link != "identity" or moments.basis.layout.offset >= 0:
            return None
        squares = linear.squared_error(moments)
        rounding = 1e-15 * (np.abs(linear.on(moments.basis)) @ np.sqrt(moments.squares)) ** 2 if digits else 0.0
        return squares if squares >= rounding * 10**digits else None


def _x_log_x(values: Array) -> Array:
    products: Array = values * np.log(values, where=values > 0, out=np.zeros(len(values)))
    return products


class Binomial(Family):
    """A target is the share of successes in as many trials as its weight."""

    link = "logit"
    support = "from 0 to 1"
    bounds = (0.0, 1.0)
    has_dispersion = False

    def mean(self, predictor: Array) -> Array:
        probabilities: Array = 1 / (1 + np.exp(-np.maximum(predictor, -LARGEST_PREDICTOR)))
        return probabilities

    def predictor(self, mean: float) -> float:
        return math.log(mean / (1 - mean))

    def log_loss(self, target: Array, predictor: Array) -> Array:
        losses: Array = np.log1p(np.exp(-np.abs(predictor))) + (np.maximum(predictor, 0) - target * predictor)
        return losses

    def deviance(self, target: Array, predictor: Array) -> Array:
        halves = self.log_loss(target, predictor)
        shares = np.flatnonzero((target > 0) & (target < 1))
        halves[shares] += _x_log_x(target[shares]) + _x_log_x(1 - target[shares])
        return 2 * halves

    def derivatives(self, target: Array, predictor: Array) -> tuple[Array, Array]:
        rarer = self.mean(-np.abs(predictor))  # the lesser of the two probabilities, which keeps its digits
        return (target - (predictor > 0)) + np.copysign(rarer, np.where(predictor > 0, 1.0, -1.0)), rarer * (1 - rarer)

    def saturated(self, target: Array, weights: Array) -> float:
        from scipy.special import gammaln

        shares = (target > 0) & (target < 1)
        trials = weights[shares]
        share = target[shares]
        ways = gammaln(trials + 1) - gammaln(trials * share + 1) - gammaln(trials * (1 - share) + 1)
        return float(ways.sum() + trials @ (_x_log_x(share) + _x_log_x(1 - share)))


@dataclass(frozen=True)
class Tweedie(Family):
    """The variance is the mean to a `power`: 1 for Poisson, 2 for gamma, or one between."""

    power: float
    link = "log"
    support = "0 or more"
    bounds = (0.0, math.inf)
    is_canonical = False

    def mean(self, predictor: Array) -> Array:
        means: Array = np.exp(np.clip(predictor, -LARGEST_PREDICTOR, LARGEST_PREDICTOR))
        return means

    def predictor(self, mean: float) -> float:
        return math.log(mean)

    def deviance(self, target: Array, predictor: Array) -> Array:
        a = 1 - self.power
        b = 2 - self.power
        halves: Array = target**b / (a * b) - target * self.mean(a * predictor) / a + self.mean(b * predictor) / b
        return 2 * halves

    def derivatives(self, target: Array, predictor: Array) -> tuple[Array, Array]:
        observed = target * self.mean((1 - self.power) * predictor)
        expected = self.mean((2 - self.power) * predictor)
        return observed - expected, (self.power - 1) * observed + (2 - self.power) * expected


class Poisson(Tweedie):
    has_dispersion = False
    is_canonical = True

    def deviance(self, target: Array, predictor: Array) -> Array:
        halves: Array = _x_log_x(target) - target * (predictor + 1) + self.mean(predictor)
        return 2 * halves

    def derivatives(self, target: Array, predictor: Array) -> tuple[Array, Array]:
        means = self.mean(predictor)
        return target - means, means

    def saturated(self, target: Array, weights: Array) -> float:
        from scipy.special import gammaln

        return float(weights @ (_x_log_x(target) - target - gammaln(target + 1)))


class Gamma(Tweedie):
    support = "above 0"

    def is_outside(self, target: Array) -> Array:
        return target <= 0

    def deviance(self, target: Array, predictor: Array) -> Array:
        logs = np.log(target) - predictor
        halves: Array = self.mean(logs) - 1 - logs
        return 2 * halves


def family_of(name: FamilyName, power: float) -> Family:
    families = {"binomial": Binomial(), "poisson": Poisson(1), "gamma": Gamma(2), "tweedie": Tweedie(power)}
    return families.get(name, Family())
