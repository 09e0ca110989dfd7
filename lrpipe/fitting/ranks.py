"""The area under the ROC curve, from mergeable weights of failures and successes by linear predictor."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lrpipe.arrays import Array

EXACT_ROWS = 1_000_000
_DROPPED_BITS = 11  # of a float32's 23, which leaves over three digits
_SMALLEST = np.float32(2.0**-40)
_LARGEST = np.float32(2.0**10)


class Ranks(NamedTuple):
    values: Array  # (any,): each less a typical one, so that rounding keeps what tells them apart
    weights: Array  # (2, any): of failures and of successes
    most: int  # beyond so many values, all are rounded
    is_rounded: bool = False

    def bounded(self) -> "Ranks":
        if len(self.values) <= self.most and not self.is_rounded:
            return self
        sizes = np.clip(np.abs(self.values), _SMALLEST, _LARGEST).astype(np.float32).view(np.int32) >> _DROPPED_BITS
        first = int(_SMALLEST.view(np.int32)) >> _DROPPED_BITS
        bins = 2 * (sizes - first) + (self.values < 0)
        weights = np.array([np.bincount(bins, each) for each in self.weights])
        used = np.flatnonzero(weights.any(axis=0))
        values = ((used // 2 + first).astype(np.int32) << _DROPPED_BITS).view(np.float32) * (1 - 2 * (used % 2))
        return Ranks(values, weights[:, used], self.most, True)

    @staticmethod
    def joined(many: Sequence["Ranks"]) -> "Ranks":
        values = np.concatenate([each.values for each in many])
        weights = np.hstack([each.weights for each in many])
        return Ranks(values, weights, many[0].most, any(each.is_rounded for each in many)).bounded()

    @property
    def area(self) -> float | None:
        """The chance that a success ranks above a failure. A tie counts half."""
        ties = np.unique(self.values, return_inverse=True)[1]
        failures, successes = (np.bincount(ties, each) for each in self.weights)
        pairs = failures.sum() * successes.sum()
        return float(successes @ (np.cumsum(failures) - failures / 2) / pairs) if pairs else None
