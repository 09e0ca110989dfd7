"""Batch gradient descent and conjugate gradient. Each step is one Dask sum over the chunks."""

from collections.abc import Iterator

import numpy as np

from lrpipe.arrays import Array
from lrpipe.compute import progress
from lrpipe.data.dataset import Dataset
from lrpipe.fitting.problem import Problem
from lrpipe.fitting.solvers.monitor import Monitor
from lrpipe.fitting.solvers.objective import Objective, Tolerance, Verdict
from lrpipe.fitting.solvers.solver import Solution, Solver, State

TOLERANCE = Tolerance(estimate=1e-10, bound=1e-6)
TEXTBOOK_STEPS = 1000
FLAT = 1e-15  # of the curvature that the preconditioner expects
RESTARTS = 4  # of conjugate gradient; after these, what is left of the true gradient is rounding


def descend(problem: Problem, dataset: Dataset, solver: Solver, tolerance: Tolerance = TOLERANCE) -> Solution:
    dataset.hold()
    objective = Objective(problem, dataset, solver)
    state, monitor = run_steps(objective, solver, tolerance)
    beta = state["beta"]
    cost = float(state["cost"])
    gradient = state["gradient"]
    if not solver.options.textbook:
        verdict = objective.verdict(cost, gradient, tolerance)
    elif cost > state["previous"] * (1 + 1e-6) + objective.floor:
        objective.diverged(cost)  # a stable rate never raises a quadratic cost
    else:
        verdict = judge(objective, beta, cost, gradient, tolerance)
    return objective.finish(beta, cost, verdict, int(state["steps"]), monitor)


def run_steps(objective: Objective, solver: Solver, tolerance: Tolerance) -> tuple[State, Monitor]:
    options = solver.options
    checkpoint = solver.checkpoint
    with progress.activity("Training", None) as activity:
        state = (checkpoint and checkpoint.load()) or _first_state(objective, objective.start(solver.start))
        monitor = Monitor(objective.problem.moments.rows, state if "monitor" in state else None)
        if options.textbook:
            states = _textbook_states(objective, state, tolerance)
        else:
            # Where the preconditioner is not the Hessian, plain steps zigzag, so `batch` takes momentum too.
            conjugate = solver.name == "cg" or not objective.problem.moments.complete
            most = options.epochs or _most_steps(objective)
            states = _preconditioned_states(objective, state, tolerance, most, conjugate)
        for after in states:
            if after["steps"] > state["steps"]:
                monitor.add_pass(float(state["cost"]))
            state = after
            objective.check(float(state["cost"]))
            activity.detail = f"step {state['steps']}, cost {float(state['cost']):.6g}"
            if checkpoint and checkpoint.due():
                checkpoint.save(state | monitor.state())
    monitor.add_pass(float(state["cost"]))
    return state, monitor


def judge(objective: Objective, beta: Array, cost: float, gradient: Array, tolerance: Tolerance) -> Verdict:
    """Whether coefficients that another method found have converged.

    Where the bound is too loose to say, conjugate gradient goes on from them. It either finds a cost
    that is lower by more than the tolerance, or proves where the optimum is.
    """
    verdict = objective.verdict(cost, gradient, tolerance)
    if verdict.converged or verdict.excess is not None or objective.estimate(cost, gradient) > tolerance.bound:
        return verdict
    for state in towards_optimum(objective, beta, cost, gradient, tolerance.bound / 100):
        if objective.share(cost - float(state["cost"]), cost) > tolerance.bound:
            return Verdict(False, None)
    return against_optimum(objective, cost, state, tolerance)


def against_optimum(objective: Objective, cost: float, optimum: State, tolerance: Tolerance) -> Verdict:
    """The verdict on a cost, given the last state of `towards_optimum`."""
    least = float(optimum["cost"])
    slack = objective.bound(least, optimum["gradient"])
    excess = max(0.0, objective.share(cost - least, cost))
    return Verdict(excess + slack * (1 + excess) <= tolerance.bound, excess if slack <= tolerance.bound else None)


def towards_optimum(objective: Objective, beta: Array, cost: float, gradient: Array, bound: float) -> Iterator[State]:
    """The states of conjugate gradient from this point on, until its excess cost is proved within `bound`."""
    state = {"beta": beta, "cost": np.array(cost), "gradient": gradient, "steps": np.array(0)}
    yield state
    yield from _preconditioned_states(objective, state, Tolerance(bound, bound), _most_steps(objective), True)


def _most_steps(objective: Objective) -> int:
    """Weakly linked categories take about as many steps as they have levels, which few rows can afford."""
    return int(np.clip(1e9 // objective.problem.moments.rows, 1000, 5000))


def _first_state(objective: Objective, beta: Array) -> State:
    return _evaluated(objective, beta) | {"steps": np.array(0), "previous": np.array(np.inf)}


def _textbook_states(objective: Objective, state: State, tolerance: Tolerance) -> Iterator[State]:
    epochs = objective.options.epochs
    while state["steps"] < (epochs or TEXTBOOK_STEPS):
        if not epochs and objective.estimate(float(state["cost"]), state["gradient"]) <= tolerance.estimate:
            return
        state = _textbook_step(objective, state) | {"steps": state["steps"] + 1, "previous": state["cost"]}
        yield state


def _preconditioned_states(
    objective: Objective, state: State, tolerance: Tolerance, most: int, conjugate: bool
) -> Iterator[State]:
    """The last state's cost and gradient come from the rows.

    Those of a conjugate step come from a recurrence, which drifts. So when they seem good enough they
    are computed anew, and the descent restarts if they are not.
    """
    while True:
        restarts = int(state.get("restarts", 0))
        done = state["steps"] >= most or restarts > RESTARTS
        done = done or objective.reached(float(state["cost"]), state["gradient"], tolerance)
        if not done and (step := (conjugate_step if conjugate else _newton_step)(objective, state)):
            state = state | step | {"steps": state["steps"] + 1}
        elif "direction" in state:
            state = _evaluated(objective, state["beta"]) | {"steps": state["steps"], "restarts": np.array(restarts + 1)}
        else:
            return
        yield state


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


def _newton_step(objective: Objective, state: State) -> State:
    """With complete moments one step reaches the optimum, so each further one counts as a restart."""
    beta = state["beta"] - objective.precondition(state["gradient"])
    return _evaluated(objective, beta) | {"restarts": np.array(state["steps"])}


def conjugate_step(objective: Objective, state: State) -> State | None:
    """None if the direction is so flat that its curvature is lost to rounding."""
    gradient = state["gradient"]
    steepest = -objective.precondition(gradient)
    descent = -(steepest @ gradient)
    direction = steepest + descent / state["descent"] * state["direction"] if "descent" in state else steepest
    bent = objective.curvature(direction)
    if not (curvature := direction @ bent) > FLAT * descent:
        return None
    length = descent / curvature
    return {
        "beta": state["beta"] + length * direction,
        "cost": np.maximum(state["cost"] - length * descent / 2, 0),
        "gradient": gradient + length * bent,
        "direction": direction,
        "descent": descent,
    }
