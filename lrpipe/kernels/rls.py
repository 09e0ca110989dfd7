"""The online update: recursive least squares with forgetting, by square-root-free Givens rotations.

Rotations do not care about the scale of a feature, so nothing needs standardising. They cost the
square of the terms, so only the first `CAPACITY` terms get them; later ones take normalised steps.
In logistic and Poisson regression, each row enters as a working row of Newton's method.
"""

from typing import Any

import numpy as np

from lrpipe.arrays import Array
from lrpipe.kernels.jit import exact_kernel, helper
from lrpipe.kernels.likelihood import BINOMIAL, GAUSSIAN, POISSON, row_terms

CAPACITY = 96
LEVEL_CAPACITY = CAPACITY - 16  # levels leave room for numbers
PRIOR = 0.05  # a new column starts with this many rows' worth of belief in no effect
FAMILY_PRIOR = 0.25  # the same in a family, where the first rows are often separated
BINOMIAL_MEMORY = 4.0  # a yes or no says less than a number, so the default half-life is this much longer
DRIFT_SURPRISE = 3.5  # recent squared errors of this many times the noise mean that the world has changed

# Online states store the bytes of these two records, so the order of their fields is fixed.
CORE = np.dtype(
    [
        ("upper", float, (CAPACITY, CAPACITY)),  # a unit triangle: upper · coefficients = right
        ("pivot", float, CAPACITY),
        ("right", float, CAPACITY),
        ("fill", float, CAPACITY),  # a column's value in a row that lacks it
        ("squares", float, CAPACITY),
        ("first_square", float, CAPACITY),
        ("indicator", float, CAPACITY),  # the column that tells whether a number is missing, or 0
        ("is_number", float, CAPACITY),
        ("present", float, CAPACITY),  # this and `row` describe the current row
        ("row", float, CAPACITY),
        *((name, float) for name in ("size", "rows", "births", "noise", "surprise", "mse", "half_life", "target_mean")),
        ("kind", float),  # of its likelihood
        ("unused", float, CAPACITY - 9),
    ],
    align=True,
)
# `birth` counts from 1 in order of first use. `column` is 0 for a term outside the core.
_TERM_FIELDS = ("is_number", "birth", "column", "shift", "effect", "information", "low", "high")
TERM = np.dtype([(name, float) for name in _TERM_FIELDS], align=True)


@helper
def add_indicator(core: Any, column: int, when_missing: float) -> None:
    """A column that tells rows with this number from rows without. It is 0 for all earlier rows."""
    indicator = int(core["size"])
    if indicator < CAPACITY:
        core["size"] += 1
        core["indicator"][column] = indicator
        core["fill"][indicator] = core["row"][indicator] = when_missing


@helper
def add_term(core: Any, term: Any, value: float) -> None:
    column = int(core["size"])
    term["birth"] = core["births"] = core["births"] + 1
    term["low"] = term["high"] = value
    if column < (CAPACITY if term["is_number"] else LEVEL_CAPACITY):
        core["size"] += 1
        core["is_number"][column] = term["is_number"]
        term["column"] = column
        term["shift"] = value * term["is_number"]
        if term["is_number"] and core["rows"]:
            add_indicator(core, column, 0.0)


@helper
def _gather(values: Array, slots: Array, core: Any, terms: Array, learning: bool) -> float:
    """Lay a row out in the core, and return the effect of its terms outside it."""
    outside = 0.0
    for column in range(int(core["size"])):
        core["row"][column] = core["fill"][column]
        core["present"][column] = 0.0
    for slot, value in zip(slots, values):
        if slot < 0 or value != value or not (learning or terms[slot]["birth"]):
            continue
        term = terms[slot]
        if not term["birth"]:
            add_term(core, term, value)
        if learning:
            term["low"] = min(term["low"], value)
            term["high"] = max(term["high"], value)
        column = int(term["column"])
        if column:
            core["row"][column] = value - term["shift"]
            core["present"][column] = 1.0
            indicator = int(core["indicator"][column])
            if indicator:
                core["row"][indicator] = 1 - core["fill"][indicator]
        else:
            outside += term["effect"] * value
    return outside


@helper
def _age(core: Any) -> None:
    """Discount the past: slowly as a rule, and fast while errors stay far above their usual size."""
    for column in range(int(core["size"])):
        if core["is_number"][column] and not core["present"][column] and not core["indicator"][column]:
            add_indicator(core, column, 1.0)
    usual = max(1500.0, 100 * core["size"]) * (BINOMIAL_MEMORY if core["kind"] == BINOMIAL else 1.0)
    half_life = core["half_life"] if core["half_life"] else usual
    kept = 0.8 if core["surprise"] > DRIFT_SURPRISE else 1 / (1 + 0.693 / half_life)
    recent = max(1 / (core["rows"] + 1), 0.001)
    for column in range(int(core["size"])):
        square = core["row"][column] * core["row"][column]
        if square and not core["first_square"][column]:
            core["first_square"][column] = square
            core["pivot"][column] = (PRIOR if core["kind"] == GAUSSIAN else FAMILY_PRIOR) * square
        core["squares"][column] = core["squares"][column] * kept + square
        floor = 1e-12 * (core["squares"][column] + core["first_square"][column])  # keeps collinear columns calm
        core["pivot"][column] = max(core["pivot"][column] * kept, floor)
        core["fill"][column] += core["is_number"][column] * recent * (core["row"][column] - core["fill"][column])


@helper
def _rotate(core: Any, target: float, weight: float, learning: bool) -> tuple[float, float]:
    """The core's prediction, and the row's weight times the share of its error that the core could not absorb."""
    size = int(core["size"])
    prediction = 0.0
    for column in range(size):
        value = core["row"][column]
        if value == 0:
            continue
        rest = core["row"][column + 1 : size]
        upper = core["upper"][column, column + 1 : size]
        effect = core["right"][column]
        pivot = core["pivot"][column] + weight * value * value
        if learning and pivot > 0:
            kept = core["pivot"][column] / pivot
            gain = weight * value / pivot
            core["pivot"][column] = pivot
            core["right"][column] = kept * effect + gain * (target - prediction)
            weight *= kept
            for k in range(len(rest)):
                entry = rest[k]
                rest[k] = entry - value * upper[k]
                upper[k] = kept * upper[k] + gain * entry
        else:
            for k in range(len(rest)):
                rest[k] -= value * upper[k]
        prediction += value * effect
    return prediction, weight


@helper
def _spread(core: Any) -> tuple[float, float]:
    """The core's prediction and its variance. It takes `present` for scratch."""
    size = int(core["size"])
    row = core["present"]
    for column in range(size):
        row[column] = core["row"][column]
    prediction = variance = 0.0
    for column in range(size):
        value = row[column]
        if value != 0:
            for k in range(column + 1, size):
                row[k] -= value * core["upper"][column, k]
            prediction += value * core["right"][column]
            variance += value * value / max(core["pivot"][column], 1e-12 * value * value)
    return prediction, variance


@helper
def _working_row(kind: int, target: float, predictor: float, variance: float) -> tuple[float, float, float]:
    """Its target, weight and information, where the predictor will be after the update, so that none overshoots.

    A count's weight is the count, as in the gamma posterior of a rate. With the mean, a burst would linger.
    """
    after = predictor
    for _ in range(300):
        _, score, information, _, _ = row_terms(kind, 1.0, target, after)
        step = (predictor - after + variance * score) / (1 + variance * information)
        if abs(step) < 0.01:
            break
        after += min(max(step, -1.0), 1.0)
    information = max(information, 1e-6 * abs(score), 1e-100)
    weight = max(target, information / 1000) if kind == POISSON else information
    return after + score / weight, weight, information


@helper
def _step_outside(values: Array, slots: Array, terms: Array, error: float, weight: float) -> None:
    """`error` is weighted."""
    leverage = 0.0
    for slot, value in zip(slots, values):
        if slot >= 0 and not terms[slot]["column"] and abs(value) > 0:
            known = terms[slot]["information"]
            terms[slot]["information"] = 0.995 * known + value * value * (weight if known else 1 + weight)
            leverage += weight * value * value / terms[slot]["information"]
    for slot, value in zip(slots, values):
        if leverage and slot >= 0 and not terms[slot]["column"] and abs(value) > 0:
            terms[slot]["effect"] += error * value / terms[slot]["information"] / max(leverage, 1.0)


@exact_kernel(1500)
def predict_and_learn(values: Array, slots: Array, offsets: Array, core_cells: Array, term_cells: Array) -> float:
    """Take the rows of `values` (rows, entries + 1) in order, and return the last prediction.

    A row's prediction replaces its last cell, the target or NaN. `slots` (rows, entries) index `terms`, or are -1.
    `offsets` is (rows,), or empty.
    """
    core = core_cells.view(CORE)[0]
    terms = term_cells.view(TERM)  # numba is slower to take records as arguments
    kind = int(core["kind"])
    prediction = 0.0
    for i in range(len(values)):
        target = values[i, -1]
        learning = target == target
        outside = _gather(values[i], slots[i], core, terms, learning)
        outside += offsets[i] if len(offsets) else 0.0
        if learning:
            _age(core)
        working = target
        weight = information = 1.0
        if learning and kind != GAUSSIAN:
            predictor, variance = _spread(core)
            working, weight, information = _working_row(kind, target, predictor + outside, variance)
        predictor, unabsorbed = _rotate(core, working - outside, weight, learning)
        prediction = predictor = predictor + outside
        deviance = (target - predictor) ** 2
        if kind != GAUSSIAN:
            half, _, _, _, prediction = row_terms(kind, 1.0, target, predictor)
            deviance = 2 * half
        values[i, -1] = prediction
        if learning:
            error = target - prediction
            if core["size"] >= LEVEL_CAPACITY:
                _step_outside(values[i], slots[i], terms, (working - predictor) * unabsorbed, information)
            core["rows"] += 1
            core["target_mean"] += (target - core["target_mean"]) / core["rows"]
            usual = core["noise"] + (1e-20 * target * target + 1e-300 if kind == GAUSSIAN else 0.5)
            settled = core["rows"] > 30 + 2 * core["size"]
            square = min(unabsorbed / weight * deviance, 9 * usual if settled else np.inf)  # one outlier is no drift
            core["surprise"] += ((square / usual if settled else 1.0) - core["surprise"]) / 30
            core["noise"] += (square - core["noise"]) * max(1 / core["rows"], 0.002)
            core["mse"] += (error * error - core["mse"]) * max(2 / (core["rows"] + 1), 0.01)
    return prediction
