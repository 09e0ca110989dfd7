"""What a drop's rows show before any filter: the magnitudes of its columns, which tell their units, and its times."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lrpipe.arrays import Array
from lrpipe.design.batch import Batch
from lrpipe.design.expression import Expr, evaluate

LEAST_VALUES = 30
SAMPLED_ROWS = 2048  # of each batch


class Period(NamedTuple):
    """The `--time` of some rows."""

    first: float
    middle: float  # about the median, which a few stray times do not move
    last: float


@dataclass
class Profile:
    names: list[str]
    sums: Array  # per column: non-zero values seen, and the sum of their log10|x|
    low: Array
    high: Array
    time: Expr | None
    periods: list[tuple[int, Period]] = field(default_factory=list)  # of each batch, with its rows

    @classmethod
    def of(cls, names: list[str], time: Expr | None) -> "Profile":
        return cls(names, np.zeros((2, len(names))), np.full(len(names), np.inf), np.full(len(names), -np.inf), time)

    def observe(self, batch: Batch) -> None:
        if self.time and len(times := evaluate([self.time], batch)[self.time].drop_nulls().to_numpy()):
            middle = np.median(times[:: (len(times) // SAMPLED_ROWS) | 1])
            self.periods.append((len(times), Period(float(times.min()), float(middle), float(times.max()))))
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
    def period(profiles: Sequence["Profile"]) -> Period | None:
        batches = [batch for each in profiles for batch in each.periods]
        if not batches:
            return None
        firsts, middles, lasts = np.array([period for _, period in batches]).T
        middle = np.quantile(middles, 0.5, weights=[rows for rows, _ in batches], method="inverted_cdf")
        return Period(float(firsts.min()), float(middle), float(lasts.max()))

    @staticmethod
    def magnitudes(profiles: Sequence["Profile"]) -> dict[str, float]:
        """The mean of log10|x|, for columns that vary and have enough non-zero values."""
        if not profiles:
            return {}
        counts, logs = np.sum([each.sums for each in profiles], axis=0)
        varies = np.min([each.low for each in profiles], axis=0) < np.max([each.high for each in profiles], axis=0)
        usable = np.flatnonzero(varies & (counts >= LEAST_VALUES))
        return {profiles[0].names[j]: float(logs[j] / counts[j]) for j in usable}
