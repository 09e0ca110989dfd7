"""What follows once some levels are known to have a certain outcome."""

import math
from dataclasses import replace

import numpy as np

from lrpipe.arrays import Array
from lrpipe.errors import listed
from lrpipe.fitting.families.newton import Optimum
from lrpipe.fitting.families.start import level_rows, typical_effect
from lrpipe.fitting.problem import Problem
from lrpipe.kernels.likelihood import TWEEDIE

SLIGHT = 1e-3  # of a usual row: what all the rows of a level of zeros are predicted to sum to, in Tweedie's family


def certain_columns(problem: Problem, optimum: Optimum) -> Array:
    """(columns of the basis,): true for those that only rows with a certain outcome have."""
    moments = problem.moments
    working = optimum.last.working.moments
    is_certain = working.tally[:, 2] / working.weight < 1e-6 * moments.tally[:, 2] / moments.weight
    return np.append(np.zeros(problem.basis.dense, bool), is_certain & optimum.separated.any())


def for_prediction(problem: Problem, optimum: Optimum) -> tuple[Problem, Array]:
    """The coefficients to predict with, and the problem that gives a new level its effect."""
    is_certain = certain_columns(problem, optimum)
    if not is_certain.any():
        return problem, optimum.linear.theta
    theta = optimum.linear.theta.copy()
    rows = level_rows(problem)
    # Tweedie's deviance grows as a power of 1 / mean, so one later claim at a mean of 1e-35 would drown all scores.
    if problem.design.family.kind == TWEEDIE:
        for levels in problem.plain_factors:
            own = is_certain[levels]
            floors = typical_effect(theta[levels], rows[levels] * ~own) + math.log(SLIGHT) - np.log(rows[levels][own])
            theta[levels][own] = np.maximum(theta[levels][own], floors)
        theta = problem.in_terms(theta, penalised=True).theta if problem.design.intercept else theta

    # A new level gets the mean effect of the known ones. Those of certain levels are arbitrary, and must not count.
    tally = problem.moments.tally.copy()
    tally[is_certain[problem.basis.dense :], 0] *= 1e-12
    for counts in np.split(tally[:, 0], np.cumsum(problem.basis.labels.sizes))[:-1]:
        counts *= problem.moments.rows / counts.sum()
    return problem.with_moments(replace(problem.moments, tally=tally)), theta


def on_separation(terms: list[str]) -> list[str]:
    if not terms:
        return []
    return [
        f"No finite estimate exists for {listed(terms, 4)}: they tell some rows' outcome with certainty (separation). "
        "Those rows are predicted as nearly certain, and the other estimates are as if they were left out. "
        "Merge rare levels, or look for a feature that leaks the target."
    ]
