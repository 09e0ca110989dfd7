"""From a data set to coefficients: the one way, for whole fits, folds and learning curves."""

from collections.abc import Callable

from lrpipe.data.dataset import Dataset
from lrpipe.fitting.absorbed.within import solve_within
from lrpipe.fitting.problem import Problem
from lrpipe.fitting.solvers.exact import solve_exact
from lrpipe.fitting.solvers.full_batch import descend
from lrpipe.fitting.solvers.penalised import solve_penalised
from lrpipe.fitting.solvers.smoothing import solve_smooth
from lrpipe.fitting.solvers.solver import Solution, Solver
from lrpipe.fitting.solvers.stochastic import descend_stochastic


def _solve_directly(problem: Problem, dataset: Dataset, solver: Solver) -> Solution:
    if problem.design.absorbed:
        return solve_within(problem, dataset).solution
    if problem.basis.splines:
        return solve_smooth(problem, solver)
    return solve_penalised(problem, solver) if solver.alpha else solve_exact(problem, dataset)


METHODS: dict[str, Callable[[Problem, Dataset, Solver], Solution]] = {
    "exact": _solve_directly,
    "batch": descend,
    "cg": descend,
    "sgd": descend_stochastic,
    "minibatch": descend_stochastic,
}


def solve(problem: Problem, dataset: Dataset, solver: Solver) -> Solution:
    """`problem` is that of the data set's moments."""
    return METHODS[solver.name](problem, dataset, solver)
