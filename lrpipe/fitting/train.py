"""The one path from moments and rows to a fitted model, for `fit`, `run`, `retrain` and the estimator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lrpipe.compute.memory import memory_for
from lrpipe.data.reducers import Rows
from lrpipe.design.design import Design
from lrpipe.design.encoder import INCOMPLETE, Tally
from lrpipe.errors import InputError, counted, quoted
from lrpipe.fitting.baselines import baselines_of, review_baselines
from lrpipe.fitting.diagnostics import review
from lrpipe.fitting.inference import infer, total_squares
from lrpipe.fitting.noise import uneven_noise
from lrpipe.fitting.predictor import make_predictor
from lrpipe.fitting.problem import Problem, Solution
from lrpipe.fitting.solvers.exact import solve_exact, solve_normal
from lrpipe.fitting.solvers.full_batch import descend
from lrpipe.fitting.solvers.objective import Checkpoint, Objective
from lrpipe.fitting.solvers.penalised import choose_penalty, solve_penalised
from lrpipe.fitting.solvers.stochastic import descend_stochastic
from lrpipe.linalg.block import Block
from lrpipe.linalg.linear import Linear
from lrpipe.linalg.moments import Moments, merge_moments
from lrpipe.model.fitted import Fitted
from lrpipe.options.groups import RESOURCES, Settings


@dataclass(frozen=True, eq=False)
class Training:
    """What a fit learns from."""

    design: Design
    folds: Sequence[Moments]  # one, or five if a penalty is to be cross-validated
    limit: int
    rows: Rows | None  # None if they cannot be read again
    sample: Block | None = None
    tally: Tally = field(default_factory=Tally)
    start: Linear | None = None
    checkpoint: Checkpoint | None = None
    underdetermined: bool = False  # whether to accept fewer rows than terms, aliasing the last ones
    precomputed: bool = False  # as for `Problem`
    copied: bool = False  # whether `rows` are a temporary copy, so that their files are not read again

    def problem(self, settings: Settings) -> Problem:
        moments = merge_moments(self.folds, self.limit)
        if not moments.rows:
            raise InputError(f"No rows are left to learn from{self._losses()}")
        problem = Problem(self.design, moments, settings.penalty.applies, self.precomputed)
        if moments.rows < problem.live.sum() and not settings.penalty.applies and not self.underdetermined:
            raise InputError(
                f"There are {counted(moments.rows, 'row')} to learn from and {len(problem):,} terms{self._losses()} "
                "Use more rows or fewer features, or add a penalty with --alpha."
            )
        return problem

    def _losses(self) -> str:
        reasons = ", ".join(f"{count:,} with {reason}" for reason, count in self.tally.dropped.items())
        if not self.tally.dropped[INCOMPLETE]:
            return f" (dropped: {reasons})." if reasons else "."
        worst = self.tally.missing.most_common(1)[0][0]
        return f" (dropped: {reasons}). {quoted(worst)} is missing most often: exclude it, or pass --missing impute."


def needing_moments(settings: Settings) -> str | None:
    """An option that cannot do without complete moments, if there is one."""
    options = {
        "--solver exact": settings.solving.solver == "exact",
        "--alpha auto": settings.penalty.alpha == "auto",
        "--l1-ratio": settings.penalty.l1_ratio,
        "--errors robust": settings.solving.errors == "robust",
        "--cluster": settings.columns.cluster,
    }
    return next((option for option, given in options.items() if given), None)


def choose_solver(problem: Problem, settings: Settings, folded: bool) -> str:
    if not problem.moments.complete and (option := needing_moments(settings)):
        memory = memory_for(problem.basis.size, folded)
        raise InputError(f"With {len(problem):,} terms, {option} needs --memory {memory}. Without it, cg fits them.")
    return (
        settings.solving.solver if settings.solving.solver != "auto" else "exact" if problem.moments.complete else "cg"
    )


def solve(problem: Problem, training: Training, solver: str, settings: Settings) -> Solution:
    alpha, path, near = 0.0 if settings.penalty.alpha == "auto" else settings.penalty.alpha, None, None
    if settings.penalty.alpha == "auto" or (alpha and solver == "exact"):
        alpha, path, near = choose_penalty(problem, training.folds, settings)
    if solver == "exact" and alpha:
        return replace(solve_penalised(problem, alpha, settings, near), path=path)
    if training.rows is None:
        return solve_normal(problem)
    if solver == "exact":
        return solve_exact(problem, training.rows)
    objective = Objective(problem, training.rows, alpha, settings)
    start = objective.start(training.start)
    method = descend_stochastic if settings.solving.stochastic else descend
    return replace(method(objective, start, training.checkpoint, solver), path=path)


def train(training: Training, settings: Settings) -> Fitted:
    problem = training.problem(settings)
    solver = choose_solver(problem, settings, len(training.folds) > 1)
    on_baselines = review_baselines(problem, settings, first_fit=training.start is None)
    solution = solve(problem, training, solver, settings)
    moments, linear, names = problem.moments, solution.linear, problem.terms.names
    coefficients = linear.theta[problem.columns] + 0.0  # the sum turns -0.0 into 0.0
    if training.design.intercept:
        coefficients[0] = linear.intercept(solution.correction)
    classical = solver == "exact" and not solution.alpha and not settings.retraining.half_life
    predictor, origin = make_predictor(problem, linear)
    inference, doubts = infer(problem, solution, training.rows, settings, origin) if classical else (None, [])
    total = total_squares(problem, solution)
    importance, checks = review(problem, solution, training.sample, settings)
    noisy = inference and training.sample and uneven_noise(training.design, linear, training.sample, list(importance))
    stochastic_passes = solution.descent.epochs if solution.descent and settings.solving.stochastic else 0
    return Fitted(
        coefficients=dict(zip(names, coefficients.tolist())),
        aliased=[names[j] for j in solution.aliased],
        rows=moments.rows,
        dropped=dict(+training.tally.dropped),
        missing=dict(training.tally.missing),
        solver=solver,
        alpha=solution.alpha,
        r2=1 - solution.residual_squares / total if total > 0 else None,
        rmse=math.sqrt(solution.residual_squares / moments.weight),
        condition=solution.factorisation.condition if solution.factorisation else None,
        passes=1 + (training.rows.passes if training.rows else 0) + stochastic_passes,
        importance=importance,
        baselines=baselines_of(problem),
        uneven_noise=noisy or "",
        checks=[*training.design.remarks, *doubts, *checks, *on_baselines],
        inference=inference,
        descent=solution.descent,
        path=solution.path,
        options=settings.options(without=RESOURCES),
        design=training.design,
        columns=np.flatnonzero(origin >= 0)[np.searchsorted(origin[origin >= 0], problem.columns)].tolist(),
        predictor=predictor,
    )
