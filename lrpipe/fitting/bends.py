"""Along which features the residuals bend, so that a smooth would lower the error."""

import math
from collections.abc import Iterator

import numpy as np

from lrpipe.arrays import Array
from lrpipe.design.design import Variable
from lrpipe.linalg.block import Block
from lrpipe.model.fitted import Fitted

BINS = 20
ROWS_PER_BIN = 25
WORTHWHILE = 0.01  # of the residual variance
CLEARLY = 6.0  # standard deviations of the test statistic
MOST_NAMED = 5


def _candidates(model: Fitted) -> Iterator[tuple[int, Variable]]:
    design = model.design
    smoothed = {source for j in design.smoothed for source in design.sources(design.numeric[j].expr)}
    for j, number in enumerate(design.numeric):
        sources = design.sources(number.expr)
        if len(sources) == 1 and sources[0] not in smoothed and not number.whole and ":" not in number.name:
            yield j, number


def _line_through(values: Array, scores: Array, information: Array) -> Array:
    total = information.sum()
    centred = values - information @ values / total
    squares = information @ centred**2
    line: Array = scores.sum() / total + centred * (scores @ centred / squares if squares else 0)
    return line


def _gain(values: Array, scores: Array, information: Array) -> float:
    """What a constant for each bin of the values would take off the deviance, or 0 if that could be chance."""
    count = min(BINS, len(values) // ROWS_PER_BIN)
    if count < 3:
        return 0.0
    scores = scores - information * _line_through(values, scores, information)  # a penalty leaves a slope
    edges = np.unique(np.quantile(values, np.arange(1, count) / count))
    bins = np.searchsorted(edges, values)
    sums, squares, informations = (np.bincount(bins, each) for each in (scores, scores**2, information))
    used = (squares > 0) & (informations > 0) & (np.bincount(bins) >= ROWS_PER_BIN / 2)
    freedom = np.count_nonzero(used)
    # A bin without events has tiny scores that all agree, so the model's own variance sets a floor.
    variances = np.maximum(squares, informations * squares.sum() / informations.sum())[used]
    if freedom < 3 or np.sum(sums[used] ** 2 / variances) < freedom + CLEARLY * math.sqrt(2 * freedom):
        return 0.0
    return float(np.sum((sums[used] ** 2 - variances) / informations[used]))


def missing_smooths(model: Fitted, sample: Block) -> list[str]:
    """The terms to add, the most useful first."""
    terms = model.family.terms(sample.target, model.linear.predict(sample))
    weights = sample.weights_or_ones()
    scores = weights * terms.score
    information = weights * terms.expected
    total = float(weights @ (terms.deviance if model.design.loss == "squared" else terms.score**2))
    if model.rmse <= 1e-7 * model.predictor.spread[model.linear.basis.target]:
        return []
    takes_smooths = model.design.loss == "squared" and model.solver == "exact" and not (model.absorption or model.alpha)
    gains: dict[str, tuple[float, str]] = {}
    for j, number in _candidates(model):
        present = ~np.isnan(sample.column(j))
        gain = _gain(sample.column(j)[present], scores[present], information[present])
        name = number.name if number.name.isidentifier() or number.name.endswith(")") else f"`{number.name}`"
        if gain > WORTHWHILE * total:
            term = f"s({name})" if takes_smooths else f"bs({name}, df=6)"
            gains.setdefault(model.design.sources(number.expr)[0], (gain, term))
    return [term for _, term in sorted(gains.values(), reverse=True)[:MOST_NAMED]]
