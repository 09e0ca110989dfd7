"""Batch gradient descent and conjugate gradient. Each step is one Dask sum over the chunks."""

import numpy as np

from lrpipe.numerics.arrays import Array
from lrpipe.runtime import progress
from lrpipe.solvers.monitor import Monitor
from lrpipe.solvers.objective import Checkpoint, Objective, State
from lrpipe.solvers.problem import Solution

MOST_STEPS = 1000
TOLERANCE = 1e-10  # where to stop, as a share of the optimal cost
CLOSE_ENOUGH = 1e-6  # what counts as converged when the epochs run out first


def descend(
    objective: Objective,
    start: Array,
    checkpoint: Checkpoint | None,
    solver: str,
    tolerance: float = TOLERANCE,
) -> Solution:
    settings, rows = objective.settings, objective.rows
    step = _textbook_step if settings.textbook else _conjugate_step if solver == "cg" else _spectral_step
    most = settings.epochs or MOST_STEPS
    rows.hold(objective.problem.basis.labels)
    with progress.activity("Training", None) as activity:
        if (state := checkpoint.load() if checkpoint else None) is None:
            state = _evaluated(objective, start) | {"steps": np.array(0), "previous": np.array(np.inf)}
        monitor = Monitor(objective.problem.moments.rows, state if "monitor" in state else None)
        while state["steps"] < most:
            cost = float(state["cost"])
            objective.check(cost)
            every_step = settings.textbook and settings.epochs
            if not every_step and objective.excess(cost, state["gradient"]) <= tolerance:
                break
            monitor.add_pass(cost)
            activity.detail = f"step {state['steps'] + 1}, cost {cost:.6g}"
            state |= step(objective, state) | {"steps": state["steps"] + 1, "previous": state["cost"]}
            if checkpoint and checkpoint.due():
                checkpoint.save(state | monitor.state())
        if settings.textbook and state["cost"] > state["previous"] * (1 + 1e-6) + objective.floor:
            objective.diverged(float(state["cost"]))  # a stable rate never raises a quadratic cost
        monitor.add_pass(float(state["cost"]))
        return objective.finish(
            state["beta"], float(state["cost"]), state["gradient"], int(state["steps"]), CLOSE_ENOUGH, monitor
        )


def _evaluated(objective: Objective, beta: Array) -> State:
    cost, gradient = objective.from_rows(beta)
    return {"beta": beta, "cost": np.array(cost), "gradient": gradient}


def _textbook_step(objective: Objective, state: State) -> State:
    """θ ← θ - rate × gradient in the textbook's coordinates, where indicators are not centred."""
    offsets, scales = objective.textbook_units
    gradient = state["gradient"] + offsets * state["gradient"][0]
    step = objective.rates(state["steps"][None])[0] * scales**2 * gradient
    step[0] += offsets @ step
    return _evaluated(objective, state["beta"] - step)


def _spectral_step(objective: Objective, state: State) -> State:
    """A preconditioned step, as long as the curvature along the last one suggests (Barzilai-Borwein)."""
    complete = objective.problem.moments.complete
    length = state.get("length", 1.0 if complete else 1 / (1 + len(objective.problem.design.factors)))
    direction = -objective.precondition(state["gradient"])
    after = _evaluated(objective, state["beta"] + length * direction)
    bend = direction @ (after["gradient"] - state["gradient"])
    return after | {"length": np.array(-length * (direction @ state["gradient"]) / bend if bend > 0 else length)}


def _conjugate_step(objective: Objective, state: State) -> State:
    gradient = state["gradient"]
    steepest = -objective.precondition(gradient)
    descent = -(steepest @ gradient)
    direction = steepest + descent / state["descent"] * state["direction"] if "descent" in state else steepest
    bent = objective.curvature(direction)
    length = descent / (direction @ bent)
    return {
        "beta": state["beta"] + length * direction,
        "cost": np.maximum(state["cost"] - length * descent / 2, 0),
        "gradient": gradient + length * bent,
        "direction": direction,
        "descent": descent,
    }
