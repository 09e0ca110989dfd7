"""The null model: a constant and the offset. Its sums ride along with the passes of the real fit."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from lrpipe.arrays import Array
from lrpipe.data.dataset import Accompanied, Dataset, InMemoryDataset
from lrpipe.data.reducers import Reducer
from lrpipe.design.family import Family
from lrpipe.errors import InputError, Unlearnable, quoted
from lrpipe.fitting.problem import Problem
from lrpipe.linalg.block import Block

S = TypeVar("S")
MOST_STEPS = 50
WIDEST_OFFSET = 50.0  # as a ratio of exposures, 5e21
LARGEST_COUNT = 10_000  # that is worth tallying


def _tallied(target: Array, weights: Array) -> tuple[Array, Array]:
    """Targets and weights with the same sums of any function of the target: few, if it is a small count."""
    if len(target) and target.min() >= 0 and target.max() <= LARGEST_COUNT:
        counts = target.astype(np.intp)
        if (counts == target).all():
            sums = np.bincount(counts, weights if len(weights) else None)
            return np.flatnonzero(sums).astype(np.float64), sums[sums > 0].astype(np.float64)
    return target.astype(np.float64), weights if len(weights) else np.ones(len(target))


@dataclass(frozen=True)
class _NullSums(Reducer[Array]):
    """The deviance, the score and the information; and the saturated log-likelihood."""

    family: Family
    constant: float

    def of(self, block: Block) -> Array:
        target, weights = _tallied(block.target, block.weights)
        saturated = self.family.saturated(target, weights)
        if block.layout.offset >= 0:
            target, weights = block.target, block.weights_or_ones()
        terms = self.family.terms(target, np.full(len(target), self.constant) + block.offset)
        return np.array([weights @ terms.deviance, weights @ terms.score, weights @ terms.information, saturated])

    def merge(self, states: list[Array]) -> Array:
        return sum(states[1:], states[0])


def _check_offset(name: str, offsets: Array) -> None:
    if np.ptp(offsets) > WIDEST_OFFSET:
        raise InputError(
            f"The offset {quoted(name)} runs from {offsets.min():.4g} to {offsets.max():.4g}, but is added to a "
            f"logarithm. If it is an exposure, write log({name})."
        )


def null_constant(problem: Problem, rows: Dataset) -> float:
    """Exact without an offset, and else an estimate. It refuses a target that is at a bound in every row."""
    design = problem.design
    family = design.family
    mean = problem.moments.target_mean
    low, high = (ends[problem.basis.layout.target] for ends in (problem.moments.low, problem.moments.high))
    if low == high and low in family.bounds:
        what = "of one class" if design.family_name == "binomial" else f"{low:g}"
        raise Unlearnable(f"{quoted(design.target.name)} is {what} in every row, so there is nothing to learn from it.")
    constant = family.predictor(mean)
    if design.offset:
        offsets = np.asarray(rows.pilot().block.offset, np.float64)
        if family.link != "identity":
            _check_offset(design.offset.name, offsets)
        constant -= (
            np.log(np.exp(offsets - offsets.max()).mean()) + offsets.max() if family.link == "log" else offsets.mean()
        )
    return float(constant) if design.intercept else 0.0


class WithNullModel(Dataset):
    """The same rows. Each pass over them also takes a Newton step of the null model, until that has settled."""

    has_rows = True

    def __init__(self, rows: Dataset, constant: float) -> None:
        super().__init__(rows.design, rows.engine, rows.limit)
        self._rows = rows
        self.constant = constant
        self._is_settled = False

    def pilot(self, rows: int = 0) -> InMemoryDataset:
        return self._rows.pilot(rows)

    def reduce(self, label: str, reducer: Reducer[S]) -> S:
        if self._is_settled:
            return self._rows.reduce(label, reducer)
        rows = Accompanied(self._rows, _NullSums(self.design.family, self.constant))
        state = rows.reduce(label, reducer)
        assert rows.state is not None
        self._step(rows.state)
        return state

    def _step(self, sums: Array) -> None:
        deviance, score, information, self._saturated = sums.tolist()
        step = score / information if self.design.intercept else 0.0
        self._is_settled = self.design.family.link == "identity" or abs(step) < 1e-4
        self.constant += step if self._is_settled else max(-2.0, min(step, 2.0))
        self._deviance = max(0.0, deviance - step * score)

    def settle(self) -> tuple[float, float]:
        """Its deviance, and the saturated log-likelihood."""
        for _ in range(MOST_STEPS):
            if not self._is_settled:
                self._step(self._rows.reduce("Null model", _NullSums(self.design.family, self.constant)))
        return self._deviance, self._saturated
