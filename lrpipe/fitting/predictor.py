"""What a stored model needs in order to predict."""

import numpy as np
import polars as pl

from lrpipe.arrays import Array
from lrpipe.design.design import ABSENT, Design
from lrpipe.design.retransformation import Smearing, inverse_of
from lrpipe.fitting.problem import Problem
from lrpipe.linalg.block import Block
from lrpipe.linalg.linear import Linear
from lrpipe.model.fitted import Predictor
from lrpipe.model.unseen import Fallback


def smearing_of(design: Design, linear: Linear, sample: Block | None) -> Smearing | None:
    """None unless the target is transformed."""
    if not (inverse := inverse_of(design)) or not sample:
        return None
    weights = sample.weights_or_ones() / sample.weights_or_ones().sum()
    residuals = -linear.residuals(sample)
    if design.loss == "quantile":  # a quantile of the target is the inverse of the quantile
        residuals *= 0
    elif design.loss == "squared" and design.intercept:  # over all rows their mean is 0
        residuals -= weights @ residuals
    return inverse.smearing(residuals, weights)


def make_predictor(problem: Problem, linear: Linear) -> tuple[Predictor, Array]:
    """The predictor, and for each of its columns the column of the problem's basis, or -1.

    Where a number multiplies a category, each level that never lacked the number gets a further label for
    rows that do, with the level's slope times the number's mean.
    """
    moments = problem.moments
    basis = problem.basis
    margins = Fallback(problem.design, linear, moments).margins if problem.design.has_interactions else []
    labels = []
    theta = [linear.theta[: basis.dense]]
    origins = [np.arange(basis.dense)]
    for f, factor in enumerate(problem.design.factors):
        used = moments.tally[basis.starts[f] - basis.dense :][: basis.labels.sizes[f], 0] > 0
        columns = basis.starts[f] + np.flatnonzero(used)
        labels.append(basis.labels.lists[f].filter(used))
        theta.append(linear.theta[columns])
        origins.append(columns)
        if factor.multiplier is not None:
            lacking = labels[f] + ABSENT
            needed = (~labels[f].str.ends_with(ABSENT) & ~lacking.is_in(labels[f].to_list())).to_numpy()
            labels[f] = pl.concat([labels[f], lacking.filter(needed)])
            theta.append(linear.theta[columns[needed]] * margins[f].multiplier)
            origins.append(np.full(needed.sum(), -1))
    origin = np.concatenate(origins)
    seen = moments.low <= moments.high
    predictor = Predictor(
        shift=basis.shift.tolist(),
        imputed=basis.imputed.tolist(),
        labels=[each.to_list() for each in labels],
        theta=np.concatenate(theta).tolist(),
        unseen=linear.unseen.tolist(),
        low=np.where(seen, moments.low, 0).tolist(),
        high=np.where(seen, moments.high, 0).tolist(),
        mean=np.where(origin >= 0, problem.means[origin], 0).tolist(),
        spread=np.where(origin >= 0, problem.spreads[origin], 0).tolist(),
        margins=list(margins),
        effects=[effect.to_bytes() for effect in linear.effects],
    )
    return predictor, origin
