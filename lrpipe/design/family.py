"""The family of a model: how its linear predictor becomes a prediction, and how an error is scored."""

from typing import Protocol

import numpy as np

from lrpipe.arrays import Array
from lrpipe.linalg.linear import Linear
from lrpipe.linalg.moments import Moments


class Family(Protocol):
    def mean(self, linear_predictor: Array) -> Array:
        """The prediction for each row."""

    def deviance(self, target: Array, mean: Array) -> Array:
        """Each row's score, before its weight."""

    def deviance_from(self, moments: Moments, linear: Linear, digits: int) -> float | None:
        """The weighted sum of that over the rows of `moments`, if they hold it to so many digits."""


class Gaussian:
    """Least squares."""

    def mean(self, linear_predictor: Array) -> Array:
        return linear_predictor

    def deviance(self, target: Array, mean: Array) -> Array:
        squares: Array = (target - mean) ** 2
        return squares

    def deviance_from(self, moments: Moments, linear: Linear, digits: int) -> float | None:
        if not moments.complete:
            return None
        squares = linear.squared_error(moments)
        rounding = 1e-15 * (np.abs(linear.on(moments.basis)) @ np.sqrt(moments.squares)) ** 2 if digits else 0.0
        return squares if squares >= rounding * 10**digits else None
