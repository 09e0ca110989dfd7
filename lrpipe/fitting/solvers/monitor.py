"""The convergence monitor: recent costs, kept in bounded space."""

import numpy as np

from lrpipe.arrays import Array

POINTS = 1000


class Monitor:
    """Averages row costs over windows of `every` rows. When full, it keeps every other window."""

    def __init__(self, every: int, state: dict[str, Array] | None = None) -> None:
        self._every = every
        self._kept = state["monitor"] if state else np.empty((2, 0))  # rows seen, and the cost there
        counters: list[float] = state["counters"].tolist() if state else [0, 0, 1, np.nan]
        self.seen, self._partial, self._stride, self.latest = counters

    def state(self) -> dict[str, Array]:
        return {
            "monitor": self._kept,
            "counters": np.array([self.seen, self._partial, self._stride, self.latest]),
        }

    def add_rows(self, costs: Array) -> None:
        ends = np.arange(self._every - int(self.seen) % self._every, len(costs) + 1, self._every)
        sums = np.zeros(len(ends) + 1)
        starts = np.append(0, ends[ends < len(costs)])
        sums[: len(starts)] = np.add.reduceat(costs, starts)
        sums[0] += self._partial
        self._keep(self.seen + ends, sums[:-1] / self._every)
        self.seen = self.seen + len(costs)
        self._partial = sums[-1]

    def add_pass(self, cost: float) -> None:
        """One window whose mean is known: a whole pass of a batch solver."""
        self.seen += self._every
        self._keep(np.array([self.seen]), np.array([cost]))

    def _keep(self, at: Array, costs: Array) -> None:
        self.latest = costs[-1] if len(costs) else self.latest
        self._kept = np.hstack([self._kept, self._due(np.array([at, costs]))])
        while self._kept.shape[1] > POINTS:
            self._stride *= 2
            self._kept = self._due(self._kept)

    def _due(self, points: Array) -> Array:
        return points.compress((points[0] // self._every - 1) % self._stride == 0, axis=1)

    def points(self) -> tuple[list[int], list[float]]:
        return self._kept[0].astype(int).tolist(), self._kept[1].tolist()
