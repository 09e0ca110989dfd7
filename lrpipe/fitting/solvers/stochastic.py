"""Stochastic and mini-batch gradient descent over streamed buffers."""

import functools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lrpipe.arrays import Array
from lrpipe.compute import progress
from lrpipe.compute.engine import read_ahead
from lrpipe.compute.memory import sgd_bytes
from lrpipe.data.dataset import Dataset
from lrpipe.data.stored import StoredDataset
from lrpipe.design.family import Family
from lrpipe.fitting.problem import Problem
from lrpipe.fitting.solvers import full_batch
from lrpipe.fitting.solvers.coordinates import Coordinates, textbook_coordinates, whitened_coordinates
from lrpipe.fitting.solvers.epochs import Buffer, Tile, epoch_buffers
from lrpipe.fitting.solvers.monitor import Monitor
from lrpipe.fitting.solvers.objective import Objective, Tolerance
from lrpipe.fitting.solvers.solver import Solution, Solver, State
from lrpipe.kernels.sgd import stochastic_steps

TOLERANCE = Tolerance(estimate=2e-4, bound=1e-3)
TILE_CELLS = 600_000

Ready = tuple[
    Array, Array, Array, Array, Array, bool
]  # the kernel's rows, targets and weights; whether a buffer ends here


@dataclass(frozen=True, eq=False)
class Trainer:
    """The update rule. It holds no rows, so that it can travel to a worker."""

    coordinates: Coordinates
    batch: int
    rate: float  # constant, or C1 if `decay` is set
    decay: float | None
    implicit: bool
    mean_weight: float
    monitor_every: int
    stride: int  # updates between two points of the average
    family: Family
    unit: float  # of its costs

    @property
    def task_bytes(self) -> int:
        return sgd_bytes(self.batch, len(self.coordinates.dense))

    def _tiles(self, buffers: Sequence[Buffer], depth: int) -> Iterator[Ready]:
        """Buffers are read ahead on one thread, and their tiles shuffled and transformed ahead on others."""
        labels = self.coordinates.basis.labels
        step = max(1, TILE_CELLS // len(self.coordinates.dense) // self.batch) * self.batch

        def prepare(item: tuple[Tile, bool]) -> Ready:
            block, weights = item[0].mix()
            is_linear = self.family.is_squared
            targets = np.empty(0) if is_linear else block.target.astype(np.float64)
            return (
                *self.coordinates.rows(block, is_linear),
                targets,
                weights / self.mean_weight if len(weights) else np.array([1 / self.mean_weight]),
                item[1],
            )

        loaded = read_ahead(lambda buffer: buffer.tiles(labels, step), buffers, 1)
        return read_ahead(prepare, ((tile, tile is tiles[-1]) for tiles in loaded for tile in tiles), min(depth, 4))

    def train(self, state: State, buffers: Sequence[Buffer], average_after: int, depth: int) -> Iterator[State]:
        """The state after each buffer. Points enter the average once `average_after` rows are done."""
        c = self.coordinates
        monitor = Monitor(self.monitor_every, state)
        point = state["point"].copy()
        total = state["total"].copy()
        updates = int(state["updates"])
        averaged = float(state["averaged"])
        done = 0
        for dense, slots, entries, targets, weights, ends_buffer in self._tiles(buffers, depth):
            count = -(-len(dense) // self.batch)
            schedule = (self.rate, 1.0, 0.0) if self.decay is None else (self.rate, self.decay + updates, 1.0)
            stride = min(self.stride, count) if self.implicit and done >= average_after else 0
            costs = np.empty(len(dense))
            rule = (schedule, self.batch, float(self.implicit), c.ridge, c.ridge_per_row)
            rows = (dense, slots, entries, targets, weights, self.family.kind, float(self.family.power))
            averaged += stochastic_steps(*rows, *rule, point, stride, total, costs)
            updates = updates + count
            done = done + len(dense)
            with np.errstate(all="ignore"):
                monitor.add_rows(costs if self.unit == 1 else costs * self.unit)
            if ends_buffer:
                counters = {"updates": np.array(updates), "averaged": np.array(averaged)}
                yield state | monitor.state() | counters | {"point": point.copy(), "total": total.copy()}

    def train_share(self, state: State, average_after: int, share: Sequence[Buffer]) -> tuple[int, State]:
        *_, state = self.train(state, share, average_after, 1)
        return sum(buffer.rows for buffer in share), state


def _trainer(objective: Objective) -> Trainer:
    options = objective.options
    count = objective.problem.moments.rows
    batch = min(count, 1 if options.solver == "sgd" else options.batch_size or 10)
    if options.textbook:
        coordinates = textbook_coordinates(objective)
        rate, decay = options.decay or (options.learning_rate or 0.0, None)
    else:
        # Per row, the rate starts at 1/(4 × terms) and has halved after `horizon` rows.
        coordinates = whitened_coordinates(objective)
        horizon = max(count / 20, 50 * coordinates.size, 25 * batch)
        rate = max(horizon / (4 * max(coordinates.size, 1) * objective.noise), 12.5)
        horizon = max(horizon, 4 * rate * coordinates.size * objective.noise) if objective.noise > 1 else horizon
        decay = max(horizon / batch, 2 * rate)
    stride = max(1, min(count // 8, max(16, len(coordinates.level_scales) // 4)) // batch)
    mean_weight = objective.problem.weight / count
    every = options.monitor_every or 1000
    return Trainer(
        coordinates,
        batch,
        rate,
        decay,
        not options.textbook,
        mean_weight,
        every,
        stride,
        objective.family,
        objective.unit,
    )


def _average(results: list[tuple[int, State]]) -> State:
    """One state from those of several shares, each weighted by its rows."""
    weights = np.array([rows for rows, _ in results]) / sum(rows for rows, _ in results)
    names = ("point", "total", "averaged")
    return results[0][1] | {name: np.asarray(weights @ [state[name] for _, state in results]) for name in names}


def descend_stochastic(problem: Problem, dataset: Dataset, solver: Solver) -> Solution:
    objective = Objective(problem, dataset, solver)
    return _conclude(objective, *run_epochs(objective, solver))


def run_epochs(objective: Objective, solver: Solver) -> tuple[Array, float, Array, State]:
    """The coefficients at the end, their cost and gradient, and the last state."""
    problem = objective.problem
    dataset = objective.dataset
    assert isinstance(dataset, StoredDataset)
    options = solver.options
    checkpoint = solver.checkpoint
    engine = dataset.engine
    trainer = _trainer(objective)
    coordinates = trainer.coordinates
    engine.plan.require(trainer.task_bytes, "This --batch-size")
    most = options.epochs or int(np.clip(2e7 // problem.moments.rows, 20, 2000))
    point = (
        np.zeros(coordinates.size)
        if options.textbook
        else coordinates.from_theta(problem.theta(objective.start(solver.start)))
    )
    fresh = dict.fromkeys(("updates", "averaged", "epoch", "buffer"), np.array(0))
    fresh |= {"point": point, "total": np.zeros(len(point))} | Monitor(1).state()
    state = (checkpoint and checkpoint.load()) or fresh
    if engine.workers > 1:
        progress.note(f"On a cluster, {solver.name} trains on each worker's share and averages the models every epoch.")

    with progress.activity("Training", dataset.rows * most if options.epochs else None) as activity:
        while True:
            epoch = int(state["epoch"])
            # The average covers the second half of a given number of epochs, or else of a power of two.
            restart = epoch == most // 2 if options.epochs else epoch & (epoch - 1) == 0
            if restart and not state["buffer"]:
                state |= {"total": fresh["total"], "averaged": fresh["averaged"]}
            buffers = epoch_buffers(dataset, solver.seed, epoch, trainer.batch)
            for reached in _epoch(trainer, objective, state, buffers, dataset.rows // 2 if most == 1 else 0):
                state = reached
                latest = Monitor(1, reached).latest
                objective.check(np.nan_to_num(latest) / objective.unit if np.isfinite(state["point"]).all() else np.inf)
                activity.detail = f"epoch {epoch + 1}, cost {latest:.6g}"
                if checkpoint and checkpoint.due():
                    checkpoint.save(state)
            state |= {"epoch": np.array(epoch + 1), "buffer": np.array(0)}
            point = state["total"] / state["averaged"] if state["averaged"] else state["point"]
            beta = problem.beta(coordinates.to_theta(point))
            if epoch + 1 == most or (epoch and not options.epochs):
                cost, gradient = objective.at(beta)
                if epoch + 1 == most or objective.estimate(cost, gradient) <= TOLERANCE.estimate:
                    return beta, cost, gradient, state


def _conclude(objective: Objective, beta: Array, cost: float, gradient: Array, state: State) -> Solution:
    """Judge the last epoch's coefficients.

    Levels that stay codes are not whitened, so steps can stall far from the optimum. The proof on wide
    data finds that optimum, and it takes their place unless the epochs or the rate were given.
    """
    options = objective.options
    epochs = int(state["epoch"])
    monitor = Monitor(1, state)
    objective.check(cost, 1.5)
    verdict = objective.verdict(cost, gradient, TOLERANCE)
    if verdict.converged or options.epochs or options.textbook:
        return objective.finish(
            beta, cost, full_batch.judge(objective, beta, cost, gradient, TOLERANCE), epochs, monitor
        )
    [optimum] = deque(full_batch.towards_optimum(objective, beta, cost, gradient, TOLERANCE.bound / 100), maxlen=1)
    verdict = full_batch.against_optimum(objective, cost, optimum, TOLERANCE)
    if verdict.converged:
        return objective.finish(beta, cost, verdict, epochs, monitor)
    cost = float(optimum["cost"])
    verdict = objective.verdict(cost, optimum["gradient"], TOLERANCE)
    return objective.finish(optimum["beta"], cost, verdict, epochs, monitor, int(optimum["steps"]))


def _epoch(trainer: Trainer, objective: Objective, state: State, buffers: list[Buffer], after: int) -> Iterator[State]:
    """The states along what is left of one epoch."""
    engine = objective.dataset.engine
    first = int(state["buffer"])
    if engine.local:
        after -= sum(buffer.rows for buffer in buffers[:first])
        depth = engine.plan.in_flight(trainer.task_bytes)
        for done, reached in enumerate(trainer.train(state, buffers[first:], after, depth), first + 1):
            yield reached | {"buffer": np.array(done)}
    elif left := buffers[first:]:
        shares = [left[i :: engine.workers] for i in range(min(engine.workers, len(left)))]
        results = engine.map(functools.partial(trainer.train_share, state, after // len(shares)), shares)
        yield _average(results) | {"buffer": np.array(len(buffers))}
