"""Newton's step from one point: solved exactly, under a penalty, or by conjugate gradient."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from lrpipe.arrays import Array
from lrpipe.data.dataset import Dataset
from lrpipe.fitting.problem import Problem
from lrpipe.fitting.solvers import full_batch
from lrpipe.fitting.solvers.exact import CHEAP_QR_FLOPS, is_ill_conditioned, read_root, solve_exact
from lrpipe.fitting.solvers.objective import Objective
from lrpipe.fitting.solvers.penalised import penalised_step
from lrpipe.fitting.solvers.smoothing import solve_smooth
from lrpipe.fitting.solvers.solver import Solution, Solver
from lrpipe.fitting.working import Expansion, WorkingDataset
from lrpipe.linalg.linear import Linear

DEAD = 1e-14  # of the mean information


@dataclass(frozen=True, eq=False)
class Point:
    """Coefficients, and the step from them."""

    working: WorkingDataset
    problem: Problem  # of the working rows
    solution: Solution  # of that problem
    decrement: float  # the step's squared length, by the information
    next_deviance: float  # after the step, to second order
    dead: Array  # (columns of the basis,), true for those that only rows with a certain outcome have
    is_solved: bool = True  # False if conjugate gradient has stopped early
    inner_steps: int = 0  # of conjugate gradient

    @property
    def linear(self) -> Linear:
        return self.working.linear

    @functools.cached_property
    def step(self) -> Array:
        return step_of(self.solution)

    @property
    def variances(self) -> Array:
        """(terms,), for a dispersion of 1; 0 for an aliased one."""
        assert self.solution.factorisation is not None
        variances: Array = (self.solution.factorisation.whitener**2).sum(axis=1)
        return variances


def step_of(solution: Solution) -> Array:
    """(columns of the basis,)."""
    step = solution.linear.theta.copy()
    step[solution.linear.basis.target] = 0
    return step


def smoothed_step(solver: Solver, rows: Expansion, own: Problem) -> Solution:
    """`own` is the problem of the working rows. The smoothing is chosen for them, as if they were the data."""
    family = own.design.family
    dispersion = rows.total.pearson / max(own.moments.rows - own.bends.start, 1) if family.has_dispersion else 1.0
    return solve_smooth(own, solver, rows.linear.theta[own.columns], None if family.is_squared else dispersion or 1.0)


def _anchors(problem: Problem, dead: Array) -> list[int]:
    """Where a baseline is dead, nothing holds the other levels in place. So the commonest is held, by its term."""
    anchors = []
    first = 0
    for group in problem.terms.groups:
        is_free = problem.live[first : first + len(group.columns)] & ~dead[group.columns]
        if group.baseline >= 0 and dead[group.baseline] and is_free.any():
            anchors.append(first + int((problem.means[group.columns] * is_free).argmax()))
        first += len(group.columns)
    return anchors


def point_at(problem: Problem, solver: Solver, working: WorkingDataset, most_steps: int = 1000) -> Point:
    own = problem.with_moments(working.moments)
    dead = working.moments.squares / own.weight < DEAD * problem.moments.squares / problem.weight
    dead[problem.basis.target] = False
    if not problem.moments.complete:
        return _by_conjugate_gradient(problem, solver, working, own, dead, most_steps)
    if not solver.alpha and (anchors := _anchors(problem, dead)):
        own = own.without(np.array(anchors))
    if problem.basis.splines:
        dead[problem.basis.bends] = False
        solution = smoothed_step(solver, working, own)
    elif solver.alpha:
        solution = penalised_step(problem, solver.penalty, working.linear, own, problem.weight)
    else:
        # Separation makes the working rows ill-conditioned, though not in any term that gets an estimate.
        is_cheap = own.moments.rows * len(own) ** 2 <= CHEAP_QR_FLOPS / 10 and not dead.any()
        if (is_cheap or is_ill_conditioned(problem)) and is_ill_conditioned(own):
            own = own.with_moments(replace(own.moments, root=read_root(own.moments, working)))
        solution = solve_exact(own, Dataset(working.design, working.engine, working.limit))
    step = step_of(solution)
    root = own.moments.root
    decrement = max(0.0, float(step @ own.moments.gram @ step if root is None else np.sum((root @ step) ** 2)))
    deviance = working.total.deviance - 2 * float(step @ working.total.scores) + decrement
    return Point(working, own, solution, decrement, max(0.0, deviance), dead)


def _by_conjugate_gradient(
    problem: Problem, solver: Solver, working: WorkingDataset, own: Problem, dead: Array, most_steps: int
) -> Point:
    """Far from the optimum a rough step does as well, so the tolerance shrinks with the step."""
    objective = Objective(own, working, solver, scaled_as=problem)
    beta = working.linear.theta[problem.columns]
    start = np.zeros(len(own))
    start[0] -= own.centres[own.basis.target]  # which is 0 without an intercept
    gradient = objective.from_rows(start)[1] + objective.ridge * beta
    cost = float(working.total.deviance / own.weight + objective.ridge @ beta**2) / 2
    first = objective.estimate(cost, gradient)
    state = {"beta": start, "cost": np.array(cost), "gradient": gradient}
    steps = 0
    while not (is_solved := objective.reached(float(state["cost"]), state["gradient"], full_batch.TOLERANCE)):
        gain = 1 - float(state["cost"]) / cost
        is_enough = gain > 1e-8 and objective.estimate(cost, state["gradient"]) <= min(0.01, gain) * first
        if is_enough or steps == most_steps or not (following := full_batch.conjugate_step(objective, state)):
            break
        state = following
        steps += 1
    step = state["beta"] - start
    decrement = max(0.0, -float(step @ gradient)) * own.weight
    deviance = (2 * float(state["cost"]) - float(objective.ridge @ (beta + step) ** 2)) * own.weight
    linear = replace(working.linear, theta=own.theta(state["beta"]))
    solution = Solution(linear, 0.0, objective.aliased, alpha=solver.alpha)
    return Point(working, own, solution, decrement, max(0.0, deviance), dead, is_solved, steps)
