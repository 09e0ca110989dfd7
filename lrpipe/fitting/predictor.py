"""What a stored model needs in order to predict."""

import numpy as np
import polars as pl

from lrpipe.arrays import Array
from lrpipe.design.design import ABSENT
from lrpipe.fitting.problem import Problem
from lrpipe.linalg.linear import Linear
from lrpipe.model.fitted import Predictor
from lrpipe.model.unseen import Fallback


def make_predictor(problem: Problem, linear: Linear) -> tuple[Predictor, Array]:
    """The predictor, and for each of its columns the column of the problem's basis, or -1.

    Where a number multiplies a category, each level that never lacked the number gets a twin for rows
    that do, with the level's slope times the number's mean.
    """
    moments, basis = problem.moments, problem.basis
    labels, unseen = list(basis.labels.lists), linear.unseen.copy()
    theta, origins = [linear.theta[: basis.dense]], [np.arange(basis.dense)]
    for f, scale in enumerate(basis.layout.multipliers):
        columns = np.arange(basis.starts[f], basis.starts[f + 1])
        rows, sums, _ = moments.tally[columns - basis.dense].T
        labels[f], columns, rows, sums = labels[f].filter(rows > 0), columns[rows > 0], rows[rows > 0], sums[rows > 0]
        theta.append(linear.theta[columns])
        origins.append(columns)
        if scale >= 0 and (present := ~labels[f].str.ends_with(ABSENT).to_numpy()).any():
            slopes, mean = theta[-1][present], sums[present].sum() / (moments.weight - sums[~present].sum())
            twins = labels[f].filter(present) + ABSENT
            needed = ~twins.is_in(labels[f].to_list()).to_numpy()
            labels[f] = pl.concat([labels[f], twins.filter(needed)])
            unseen[f] = np.average(slopes, weights=rows[present])
            theta.append(slopes[needed] * mean)
            origins.append(np.full(needed.sum(), -1))
    origin, seen = np.concatenate(origins), moments.low <= moments.high
    margins = Fallback(problem.design, linear, moments).margins if problem.design.has_interactions else []
    predictor = Predictor(
        shift=basis.shift.tolist(),
        imputed=basis.imputed.tolist(),
        labels=[each.to_list() for each in labels],
        theta=np.concatenate(theta).tolist(),
        unseen=unseen.tolist(),
        low=np.where(seen, moments.low, 0).tolist(),
        high=np.where(seen, moments.high, 0).tolist(),
        mean=np.where(origin >= 0, problem.means[origin], 0).tolist(),
        spread=np.where(origin >= 0, problem.spreads[origin], 0).tolist(),
        margins=list(margins),
    )
    return predictor, origin
