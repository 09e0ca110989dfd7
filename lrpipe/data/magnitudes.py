"""The order of magnitude of a drop's numeric columns, before any filter. It shows a change of units."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lrpipe.arrays import Array
from lrpipe.design.batch import Batch

LEAST_VALUES = 30
SAMPLED_ROWS = 2048  # of each batch


@dataclass
class Profile:
    names: list[str]
    sums: Array  # per column: non-zero values seen, and the sum of their log10|x|
    low: Array
    high: Array

    @classmethod
    def of(cls, names: list[str]) -> "Profile":
        return cls(names, np.zeros((2, len(names))), np.full(len(names), np.inf), np.full(len(names), -np.inf))

    def observe(self, batch: Batch) -> None:
        if not self.names:
            return
        step = (batch.rows // SAMPLED_ROWS) | 1
        sample = np.stack([batch.numbers[name][::step] for name in self.names], dtype=np.float64)
        counted = np.isfinite(sample) & (sample != 0)
        logs = np.log10(np.abs(sample), where=counted, out=np.zeros(sample.shape))
        self.sums += [step * counted.sum(axis=1), step * logs.sum(axis=1)]
        self.low = np.fmin(self.low, np.fmin.reduce(sample, axis=1))
        self.high = np.fmax(self.high, np.fmax.reduce(sample, axis=1))

    @staticmethod
    def magnitudes(profiles: Sequence["Profile"]) -> dict[str, float]:
        """The mean of log10|x|, for columns that vary and have enough non-zero values."""
        if not profiles:
            return {}
        counts, logs = np.sum([each.sums for each in profiles], axis=0)
        varies = np.min([each.low for each in profiles], axis=0) < np.max([each.high for each in profiles], axis=0)
        usable = np.flatnonzero(varies & (counts >= LEAST_VALUES))
        return {profiles[0].names[j]: float(logs[j] / counts[j]) for j in usable}
