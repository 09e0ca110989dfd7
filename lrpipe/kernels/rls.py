"""The online update: recursive least squares with forgetting, by square-root-free Givens rotations.

Rotations do not care about the scale of a feature, so nothing needs standardising. They cost the
square of the terms, so only the first `CAPACITY` terms get them; later ones take normalised steps.
"""

import numpy as np

from lrpipe.arrays import Array
from lrpipe.kernels.jit import exact_kernel, helper

CAPACITY = 96

# Rows of `core` after the unit upper triangle. Each has a cell for every rotated column.
PIVOT, TARGET, ABSENT, SQUARES, FIRST, COMPANION, TRACKED, PRESENT, WORK, HEAD = range(CAPACITY, CAPACITY + 10)
# Cells of the HEAD row.
SIZE, ROWS, BIRTHS, NOISE, SURPRISE, ERROR, HALF_LIFE, MEAN = range(8)
# Columns of `terms`. BIRTH counts from 1 in order of first use. COLUMN is 0 for a term outside `core`.
IS_NUMBER, BIRTH, COLUMN, SHIFT, EFFECT, INFORMATION, LOW, HIGH = range(8)

PRIOR = 0.05  # a new column starts with this many rows' worth of belief in no effect


def new_core(half_life: float) -> Array:
    core = np.zeros((HEAD + 1, CAPACITY))
    core[HEAD, SIZE], core[HEAD, HALF_LIFE], core[ABSENT, 0], core[FIRST, 0] = 1, half_life, 1, 1
    return core


@helper
def add_companion(core: Array, column: int, when_absent: float) -> None:
    """An indicator that tells rows with this number from rows without. It is 0 for all earlier rows."""
    companion = int(core[HEAD, SIZE])
    if companion < CAPACITY:
        core[HEAD, SIZE] += 1
        core[COMPANION, column], core[ABSENT, companion], core[WORK, companion] = (
            companion,
            when_absent,
            when_absent,
        )


@helper
def add_term(core: Array, term: Array, value: float) -> None:
    column = int(core[HEAD, SIZE])
    core[HEAD, BIRTHS] += 1
    term[BIRTH], term[LOW], term[HIGH] = core[HEAD, BIRTHS], value, value
    if column < (CAPACITY if term[IS_NUMBER] else CAPACITY - 16):  # levels leave room for numbers
        core[HEAD, SIZE] += 1
        term[COLUMN], term[SHIFT], core[TRACKED, column] = column, value * term[IS_NUMBER], term[IS_NUMBER]
        if term[IS_NUMBER] and core[HEAD, ROWS]:
            add_companion(core, column, 0.0)


@helper
def _gather(values: Array, slots: Array, core: Array, terms: Array, learning: bool) -> float:
    """Lay a row out in WORK, and return the effect of its terms outside the core."""
    work, outside = core[WORK], 0.0
    for column in range(int(core[HEAD, SIZE])):
        work[column], core[PRESENT, column] = core[ABSENT, column], 0.0
    for e in range(len(slots)):
        slot, value = slots[e], values[e]
        if slot < 0 or value != value or not (learning or terms[slot, BIRTH]):
            continue
        if not terms[slot, BIRTH]:
            add_term(core, terms[slot], value)
        if learning:
            terms[slot, LOW], terms[slot, HIGH] = min(terms[slot, LOW], value), max(terms[slot, HIGH], value)
        column = int(terms[slot, COLUMN])
        if column:
            work[column], core[PRESENT, column] = value - terms[slot, SHIFT], 1.0
            companion = int(core[COMPANION, column])
            if companion:
                work[companion] = 1 - core[ABSENT, companion]
        else:
            outside += terms[slot, EFFECT] * value
    return outside


@helper
def _age(core: Array) -> None:
    """Discount the past: slowly as a rule, and fast while errors stay far above their usual size."""
    head, work = core[HEAD], core[WORK]
    for column in range(int(head[SIZE])):
        if core[TRACKED, column] and not core[PRESENT, column] and not core[COMPANION, column]:
            add_companion(core, column, 1.0)
    half_life = head[HALF_LIFE] if head[HALF_LIFE] else max(1500.0, 100 * head[SIZE])
    kept = 0.8 if head[SURPRISE] > 3.5 else 1 / (1 + 0.693 / half_life)
    recent = max(1 / (head[ROWS] + 1), 0.001)
    for column in range(int(head[SIZE])):
        square = work[column] * work[column]
        if square and not core[FIRST, column]:
            core[FIRST, column], core[PIVOT, column] = square, PRIOR * square
        core[SQUARES, column] = core[SQUARES, column] * kept + square
        floor = 1e-12 * (core[SQUARES, column] + core[FIRST, column])  # keeps collinear columns calm
        core[PIVOT, column] = max(core[PIVOT, column] * kept, floor)
        core[ABSENT, column] += core[TRACKED, column] * recent * (work[column] - core[ABSENT, column])


@helper
def _rotate(core: Array, target: float, learning: bool) -> tuple[float, float]:
    """The core's prediction, and the share of the row's error that it could not have absorbed."""
    size, work = int(core[HEAD, SIZE]), core[WORK]
    prediction, weight = 0.0, 1.0
    for column in range(size):
        value = work[column]
        if value == 0:
            continue
        rest, row, effect = work[column + 1 : size], core[column, column + 1 : size], core[TARGET, column]
        pivot = core[PIVOT, column] + weight * value * value
        if learning and pivot > 0:
            kept, gain = core[PIVOT, column] / pivot, weight * value / pivot
            core[PIVOT, column], core[TARGET, column] = pivot, kept * effect + gain * (target - prediction)
            weight *= kept
            for k in range(len(rest)):
                rest[k], row[k] = rest[k] - value * row[k], kept * row[k] + gain * rest[k]
        else:
            for k in range(len(rest)):
                rest[k] -= value * row[k]
        prediction += value * effect
    return prediction, weight


@helper
def _step_outside(values: Array, slots: Array, terms: Array, error: float) -> None:
    leverage = 0.0
    for e in range(len(slots)):
        if slots[e] >= 0 and not terms[slots[e], COLUMN] and abs(values[e]) > 0:
            term, square = terms[slots[e]], values[e] * values[e]
            term[INFORMATION] = 0.995 * term[INFORMATION] + (square if term[INFORMATION] else 2 * square)
            leverage += square / term[INFORMATION]
    for e in range(len(slots) if leverage else 0):
        if slots[e] >= 0 and not terms[slots[e], COLUMN] and abs(values[e]) > 0:
            terms[slots[e], EFFECT] += error * values[e] / terms[slots[e], INFORMATION] / max(leverage, 1.0)


@exact_kernel(1500)
def predict_and_learn(values: Array, slots: Array, core: Array, terms: Array) -> float:
    """Take the rows in order. A row's last value is its target, or NaN, and is replaced by its prediction.

    Each other value belongs to the row of `terms` that `slots` names, if any. Returns the last prediction.
    """
    head, prediction = core[HEAD], 0.0
    for i in range(len(values)):
        target = values[i, -1]
        learning = target == target
        outside = _gather(values[i], slots[i], core, terms, learning)
        if learning:
            _age(core)
        prediction, weight = _rotate(core, target - outside, learning)
        values[i, -1] = prediction = prediction + outside
        if learning:
            error = target - prediction
            if head[SIZE] >= CAPACITY - 16:
                _step_outside(values[i], slots[i], terms, error * weight)
            head[ROWS] += 1
            head[MEAN] += (target - head[MEAN]) / head[ROWS]
            usual, square = head[NOISE] + 1e-20 * target * target + 1e-300, weight * error * error
            settled = head[ROWS] > 30 + 2 * head[SIZE]
            square = min(square, 9 * usual) if settled else square  # one outlier is no drift
            head[SURPRISE] += ((square / usual if settled else 1.0) - head[SURPRISE]) / 30
            head[NOISE] += (square - head[NOISE]) * max(1 / head[ROWS], 0.002)
            head[ERROR] += (error * error - head[ERROR]) * max(2 / (head[ROWS] + 1), 0.01)
    return prediction
