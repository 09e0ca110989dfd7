"""A row's deviance and its derivatives, for Newton's method, stochastic descent and online learning alike.

numba's cache of their kernels does not notice a change here.
"""

import math

from lrpipe.arrays import Array
from lrpipe.kernels.jit import exact_kernel, helper

GAUSSIAN, BINOMIAL, POISSON, GAMMA, TWEEDIE = range(5)  # online states store these
LARGEST_PREDICTOR = 230.0  # exp of this is the limit on any value


@helper
def _exp(value: float) -> float:
    return math.exp(min(max(value, -LARGEST_PREDICTOR), LARGEST_PREDICTOR))


@helper
def _x_log_x(value: float) -> float:
    return value * math.log(value) if value > 0 and value != 1 else 0.0


@helper
def _binomial(target: float, predictor: float) -> tuple[float, float, float, float, float]:
    odds = _exp(-abs(predictor))
    rarer = odds / (1 + odds)  # the lesser of the two probabilities, which keeps its digits
    likelier = 1.0 if predictor > 0 else 0.0
    departure = (1 - 2 * likelier) * rarer
    half = (math.log(1 + odds) if odds > 1e-6 else odds * (1 - odds / 2)) + (likelier - target) * predictor
    if target * (1 - target) > 0:
        half += _x_log_x(target) + _x_log_x(1 - target)
    information = rarer * (1 - rarer)
    return half, (target - likelier) - departure, information, information, likelier + departure


@helper
def row_terms(kind: int, power: float, target: float, predictor: float) -> tuple[float, float, float, float, float]:
    """Half the deviance, the score, the observed and the expected information, and the mean."""
    if kind == GAUSSIAN:
        return (target - predictor) ** 2 / 2, target - predictor, 1.0, 1.0, predictor
    if kind == BINOMIAL:
        return _binomial(target, predictor)
    mean = _exp(predictor)
    if kind == POISSON:
        return _x_log_x(target) - target * (predictor + 1) + mean, target - mean, mean, mean, mean
    ratio = target / mean
    if kind == GAMMA:
        return ratio - 1 - (math.log(target) - predictor), ratio - 1, ratio, 1.0, mean
    a = 1 - power
    b = 2 - power
    expected = _exp(b * predictor)
    observed = ratio * expected
    half = target**b / (a * b) - observed / a + expected / b
    return half, observed - expected, b * expected - a * observed, expected, mean


@exact_kernel(20_000)
def fill_terms(target: Array, predictor: Array, kind: int, power: float, out: Array) -> None:
    """`out` is (5, rows), and begins with the whole deviance."""
    for i in range(len(target)):
        half, out[1, i], out[2, i], out[3, i], out[4, i] = row_terms(kind, power, target[i], predictor[i])
        out[0, i] = 2 * half
