"""Newton's method for a family. Each step is a weighted least-squares fit to the working residuals, from one pass."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from lrpipe.arrays import Array
from lrpipe.compute import progress
from lrpipe.data.dataset import Dataset, InMemoryDataset
from lrpipe.data.reducers import Mapped, MomentsOf, Reducer
from lrpipe.design.family import Family
from lrpipe.errors import InputError
from lrpipe.fitting.problem import Problem
from lrpipe.fitting.solvers.exact import is_ill_conditioned, solve_exact
from lrpipe.fitting.solvers.penalised import penalised_step, penalty_of
from lrpipe.fitting.solvers.solver import Solution
from lrpipe.linalg.block import Block
from lrpipe.linalg.factorisation import cholesky
from lrpipe.linalg.linear import Linear
from lrpipe.linalg.moments import Moments
from lrpipe.options.groups import Penalty

S = TypeVar("S")
MOST_STEPS = 100
MOST_HALVINGS = 30
SAMPLE_STEPS = 20
SETTLED = 1e-8  # the size of a last step in η. The standard errors are off by about as much
SETTLED_ON_MANY_ROWS = 1e-4  # which the step itself then takes to its square
MANY_ROWS = 1_000_000
LONGEST_STEP = 10.0  # of one term, in η
DECAY = 1.5  # with each step, separated rows lose e times their information, and their terms' variances gain as much
RUNAWAY = 0.5  # a term that moves η by this much when the deviance no longer falls has no finite estimate


class Sums(NamedTuple):
    """Weighted, over all rows."""

    deviance: float
    pearson: float
    squares: float  # of the target less its prediction


def working_rows(family: Family, linear: Linear, expected: bool, block: Block) -> Block:
    return _working(family, block, linear.predict(block), expected)[0]


def _working(family: Family, block: Block, predictor: Array, expected: bool) -> tuple[Block, Array]:
    """The rows with the working residual as their target and the information as their weight; and their scores."""
    scores, information = family.derivatives(block.target.astype(np.float64), predictor)
    information = family.information(predictor) if expected else information
    # A floor keeps a wrong and certain prediction from an endless residual. Their product stays the score.
    information = np.maximum(information, 1e-8 * np.abs(scores) + 1e-200) if family.link == "logit" else information
    return block.reweighted(scores / information, information * block.weights_or_ones()), scores


@dataclass(frozen=True)
class _Step(Reducer[tuple[Moments, Array]]):
    family: Family
    linear: Linear
    moments: MomentsOf
    expected: bool

    def of(self, block: Block) -> tuple[Moments, Array]:
        family = self.family
        predictor = self.linear.predict(block)
        target = block.target.astype(np.float64)
        with np.errstate(over="ignore", invalid="ignore"):  # a step that is too long is then halved
            working, scores = _working(family, block, predictor, self.expected)
            pearson = scores**2 / family.information(predictor) if family.has_dispersion else np.zeros(len(block))
            terms = (family.deviance(target, predictor), pearson, (target - family.mean(predictor)) ** 2)
            weights = block.weights_or_ones()
            return self.moments.of(working), np.array([weights @ each for each in terms])

    def merge(self, states: list[tuple[Moments, Array]]) -> tuple[Moments, Array]:
        with np.errstate(over="ignore", invalid="ignore"):
            return self.moments.merge([each for each, _ in states]), np.sum([sums for _, sums in states], axis=0)


class WorkingDataset(Dataset):
    """The least-squares problem whose solution is Newton's step from `linear`. It is in the basis of the rows."""

    has_rows = True

    def __init__(self, rows: Dataset, linear: Linear, expected: bool = False) -> None:
        family = rows.design.family
        moments, sums = rows.reduce("Newton's method", _Step(family, linear, MomentsOf(rows.limit), expected))
        basis = linear.basis
        shift = np.append(basis.shift[:-1], moments.basis.target_shift)
        with np.errstate(over="ignore", invalid="ignore"):
            moments = moments.on(replace(basis, layout=moments.basis.layout, shift=shift))
        super().__init__(rows.design, rows.engine, rows.limit)
        self.moments = moments
        self.sums = Sums(*sums.tolist())
        self._rows = rows
        self._transform = functools.partial(working_rows, family, linear, expected)

    @property
    def scores(self) -> Array:
        """(columns of the basis,): minus the gradient of half the deviance."""
        gram = self.moments.gram
        scores: Array = gram[:, self.moments.basis.target] + self.moments.basis.target_shift * gram[:, 0]
        return scores

    def reduce(self, label: str, reducer: Reducer[S]) -> S:
        return self._rows.reduce(label, Mapped(self._transform, reducer))


@dataclass(frozen=True, eq=False)
class Point:
    """Coefficients, and the step from them."""

    linear: Linear
    working: WorkingDataset
    problem: Problem  # of the working rows
    solution: Solution

    @classmethod
    def at(cls, problem: Problem, penalty: Penalty, linear: Linear, working: WorkingDataset) -> "Point":
        own = problem.with_moments(working.moments)
        if penalty.applies:
            return cls(linear, working, own, penalised_step(problem, penalty, linear, own))
        rows = working if is_ill_conditioned(own) else Dataset(working.design, working.engine, working.limit)
        return cls(linear, working, own, solve_exact(own, rows))

    @functools.cached_property
    def step(self) -> Array:
        """(columns of the basis,)."""
        found = self.solution.linear
        step = found.theta.copy()
        step[0] += found.basis.target_shift
        step[found.basis.target] = 0
        return step

    @functools.cached_property
    def decrement(self) -> float:
        """The step's squared length, by the information."""
        columns = np.delete(np.arange(len(self.step)), self.problem.basis.target)
        step = self.step[columns]
        return max(0.0, float(step @ self.problem.moments.gram[np.ix_(columns, columns)] @ step))

    @property
    def variances(self) -> Array:
        """(terms,), for a dispersion of 1; 0 for an aliased one."""
        assert self.solution.factorisation is not None
        variances: Array = (self.solution.factorisation.whitener**2).sum(axis=1)
        return variances

    @property
    def next_deviance(self) -> float:
        """After the step, to second order."""
        return max(0.0, self.working.sums.deviance - 2 * float(self.step @ self.working.scores) + self.decrement)


class Optimum(NamedTuple):
    linear: Linear
    last: Point  # from which the last step was taken
    deviance: float
    separated: Array  # (terms,), true for those without a finite estimate


def _reaches(problem: Problem) -> Array:
    """(columns of the basis,): how far η can move when each coefficient does by 1."""
    basis = problem.basis
    moments = problem.moments
    reaches = np.ones(basis.size)
    reaches[basis.numbers] = np.where(moments.low < moments.high, moments.high - moments.low, 0)
    rows, _, squares = moments.tally.T
    sizes = np.append(np.zeros(basis.dense), np.sqrt(squares * moments.rows / (np.maximum(rows, 1) * moments.weight)))
    for f, multiplier in enumerate(basis.layout.multipliers):
        if multiplier >= 0:
            reaches[basis.levels(f)] = sizes[basis.levels(f)]
    return reaches


def constant_model(problem: Problem, predictor: float) -> Linear:
    theta = np.zeros(problem.basis.size)
    theta[0] = predictor - problem.basis.target_shift
    theta[problem.basis.target] = -1
    return Linear.fitted(problem.moments, theta)


def _moved(problem: Problem, linear: Linear, step: Array) -> Linear:
    return Linear.fitted(problem.moments, linear.theta + step)


def _from_sample(problem: Problem, dataset: Dataset, start: Linear) -> Linear:
    """A start that spares passes. The sample may be separated where all rows are not, so its fit is damped."""
    sample = dataset.sample
    if sample is None or len(sample) < 20 * len(problem):
        return start
    rows = InMemoryDataset(dataset.design, dataset.engine, dataset.limit, sample)
    basis = problem.basis
    kept = np.isin(np.arange(len(problem)), cholesky(problem.gram).kept)  # an aliased term must stay at 0
    damping = problem.spreads[problem.columns] ** 2 * (problem.columns > 0) + 0.5 * (problem.columns >= basis.dense)
    damping *= problem.weight / problem.moments.rows
    best = start
    least = math.inf
    step = np.zeros(len(problem))
    for _ in range(SAMPLE_STEPS):
        linear = _moved(problem, best, problem.lift(step))
        working = WorkingDataset(rows, linear)
        beta = linear.theta[problem.columns]
        cost = working.sums.deviance + damping @ beta**2
        if abs(cost - least) < 1e-5 * cost:
            break
        if not cost < least:
            step /= 2
            continue
        best = linear
        least = cost
        gram = problem.products(working.moments, problem.columns) + np.diag(damping)
        step = cholesky(gram * np.multiply.outer(kept, kept)).solve(problem.project(working.scores) - damping * beta)
    return best


def maximise(problem: Problem, penalty: Penalty, dataset: Dataset, start: Linear) -> Optimum:
    """The maximum of the penalised likelihood, with a step halved until that rises."""
    reaches = _reaches(problem)
    settled = SETTLED if problem.moments.rows < MANY_ROWS else SETTLED_ON_MANY_ROWS
    is_linear = dataset.design.family.link == "identity"
    settled *= problem.spreads[problem.basis.target] if is_linear else 1.0
    with progress.activity("Training", None) as activity:
        linear = start if is_linear else _from_sample(problem, dataset, start)
        point = Point.at(problem, penalty, linear, WorkingDataset(dataset, linear))
        scale = point.working.sums.deviance
        was_flat = False
        previous = point
        for steps in range(1, MOST_STEPS + 1):
            deviance = point.working.sums.deviance
            activity.detail = f"step {steps}, deviance {deviance:.8g}"
            moves = np.abs(point.step) * reaches
            size = math.sqrt(point.decrement / point.problem.weight)
            is_flat = point.decrement <= 1e-10 * min(scale / problem.moments.rows * 100, deviance + scale * 1e-3)
            is_last = (size <= settled and moves.max() <= 100 * settled) or (is_flat and was_flat)
            if not is_last:
                length = 1.0 if is_linear else min(1.0, LONGEST_STEP / max(size, 1e-300))
                following = _next(problem, penalty, dataset, point, length)
                # Separation can leave so few rows with any information that a term seems aliased.
                is_last = len(following.solution.aliased) > len(point.solution.aliased)
                if is_last and point.decrement > 1e-4 * scale:
                    break
            if is_last:
                separated = (moves[problem.columns] > RUNAWAY) & (not is_linear and not penalty.applies)
                if separated.any():
                    separated |= point.variances > DECAY * previous.variances
                return Optimum(_moved(problem, point.linear, point.step), point, point.next_deviance, separated)
            was_flat = is_flat
            previous, point = point, following
    raise InputError("Newton's method does not converge. Look for wild values, or use fewer terms.")


def _next(problem: Problem, penalty: Penalty, dataset: Dataset, point: Point, length: float) -> Point:
    def cost(linear: Linear, working: WorkingDataset) -> float:
        return working.sums.deviance / (2 * problem.weight) + penalty_of(problem, penalty, linear)

    before = cost(point.linear, point.working)
    for _ in range(MOST_HALVINGS):
        linear = _moved(problem, point.linear, length * point.step)
        working = WorkingDataset(dataset, linear)
        if cost(linear, working) <= before * (1 + 1e-11) and np.isfinite(working.moments.gram).all():
            return Point.at(problem, penalty, linear, working)
        length /= 2
    raise InputError("Newton's method cannot lower the deviance. Look for wild values, or use fewer terms.")
