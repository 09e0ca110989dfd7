"""From the scale of a transformed target, such as log(price), back to its own units."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lrpipe.arrays import Array
from lrpipe.design.design import Design
from lrpipe.design.expression import Expr

Step = tuple[str, float]  # an operation of the inverse, and its constant
_RATES = {"log": 1.0, "log1p": 1.0, "log2": math.log(2), "log10": math.log(10)}
_STEPS: dict[str, Callable[[Array, float], Array]] = {
    "add": np.add,
    "multiply": np.multiply,
    "exp": lambda values, rate: np.exp(np.minimum(values * rate, 700)),
    "power": lambda values, exponent: np.maximum(values, 0) ** exponent,
}
NODES = 3  # of the Gauss rule: it is exact for the inverse of a root up to the fifth


class Smearing(NamedTuple):
    """A few residuals that stand for all, in the mean of the inverse (Duan, 1983)."""

    residuals: tuple[float, ...]
    weights: tuple[float, ...]


def _constant(expr: Expr) -> float | None:
    if expr.op == "/" and (above := _constant(expr.args[0])) and (below := _constant(expr.args[1])):
        return above / below
    return expr.value if expr.op == "constant" and isinstance(expr.value, float) else None


def _undone(expr: Expr) -> tuple[list[Step], Expr] | None:
    """The steps that undo its last operation, and what that applied to."""
    if expr.op in _RATES:
        return [("exp", _RATES[expr.op]), ("add", -float(expr.op == "log1p"))], expr.args[0]
    if expr.op == "sqrt":
        return [("power", 2.0)], expr.args[0]
    match expr.op, [_constant(argument) for argument in expr.args]:
        case "+", [None, float(c)] | [float(c), None]:
            steps = [("add", -c)]
        case "-", [None, float(c)]:
            steps = [("add", c)]
        case "-", [float(c), None]:
            steps = [("multiply", -1.0), ("add", c)]
        case "*", [None, float(c)] | [float(c), None] if c:
            steps = [("multiply", 1 / c)]
        case "/", [None, float(c)] if c:
            steps = [("multiply", c)]
        case "**", [None, float(c)] if 0 < c < 1:
            steps = [("power", 1 / c)]
        case _:
            return None
    return steps, next(argument for argument in expr.args if _constant(argument) is None)


class Inverse(NamedTuple):
    """Of logarithms, roots and arithmetic with constants."""

    steps: tuple[Step, ...]
    original: Expr  # what it gives back: a column, or what else cannot be undone

    def __call__(self, values: Array) -> Array:
        for name, constant in self.steps:
            values = _STEPS[name](values, constant)
        return values

    def smearing(self, residuals: Array, weights: Array) -> Smearing:
        """Under one logarithm, a single residual is exact. `weights` sum to 1."""
        bending = [i for i, (name, _) in enumerate(self.steps) if name in ("exp", "power")]
        if not bending or not residuals.any():
            return Smearing((0.0,), (1.0,))
        if [self.steps[i][0] for i in bending] != ["exp"]:
            return _gauss_rule(residuals, weights)
        rate = math.prod(constant for name, constant in self.steps[: bending[0] + 1] if name != "add")
        top = float(np.max(rate * residuals))
        return Smearing(((top + math.log(weights @ np.exp(rate * residuals - top))) / rate,), (1.0,))


def inverse_of(design: Design) -> Inverse | None:
    """None unless the target is such a function, and the model predicts it without a link."""
    steps: list[Step] = []
    target = design.target.expr
    while undone := _undone(target):
        steps += undone[0]
        target = undone[1]
    is_transformed = design.transformed or any(name in ("exp", "power") for name, _ in steps)
    return Inverse(tuple(steps), target) if steps and is_transformed and design.family_name == "gaussian" else None


class Retransformation(NamedTuple):
    inverse: Inverse
    smearing: Smearing

    def expected(self, predictions: Array) -> Array:
        means: Array = np.sum([weight * self.inverse(predictions + each) for each, weight in zip(*self.smearing)], 0)
        return means


def _gauss_rule(values: Array, weights: Array) -> Smearing:
    """By the method of Golub and Welsch."""
    powers = np.vander(values / np.abs(values).max(), NODES, increasing=True)
    basis = np.linalg.qr(powers * np.sqrt(weights)[:, None]).Q
    nodes, vectors = np.linalg.eigh(basis.T @ (values[:, None] * basis))
    return Smearing(tuple(nodes.tolist()), tuple((vectors[0] ** 2).tolist()))
