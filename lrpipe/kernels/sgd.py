"""Stochastic and minibatch gradient descent."""

import numpy as np

from lrpipe.arrays import Array
from lrpipe.kernels.jit import vector_kernel
from lrpipe.kernels.likelihood import GAUSSIAN, row_terms


@vector_kernel
def shifted_rows(values: Array, shift: Array, imputed: Array, scaling: Array, out: Array) -> None:
    """Fill the dense columns of `out` (rows, dense or more) with the basis's, each number times its `scaling`."""
    numbers = len(shift)
    for i in range(len(values)):
        row = out[i]
        row[0] = 1
        for j in range(numbers):
            value = (np.float64(values[i, j]) - shift[j]) * scaling[j]
            row[1 + j] = value if value == value else 0
        for g in range(len(imputed)):
            row[1 + numbers + g] = values[i, imputed[g]] != values[i, imputed[g]]


@vector_kernel
def stochastic_steps(
    dense: Array,  # (rows, width + 1)
    slots: Array,  # (rows, factors)
    entries: Array,  # (rows, factors)
    targets: Array,  # (rows,), or empty for least squares
    weights: Array,  # (rows,), or one for all
    kind: int,
    power: float,
    schedule: tuple[float, float, float],
    batch: int,
    implicit: float,
    ridge: Array,  # (size or fewer,)
    ridge_per_row: Array,  # (size,)
    theta: Array,  # (size,)
    stride: int,
    total: Array,  # (size,)
    costs: Array,  # (rows,)
) -> int:
    """One update of `theta` for each `batch` rows. Each row's cost before it goes to `costs`.

    The rate of update t, counted from this call, is schedule[0] / (schedule[1] + schedule[2] × t).

    A row is `dense` and `entries` at `slots` of theta. Their product with theta, less the last cell of `dense`,
    is the residual of least squares, or the linear predictor of another `kind`. With `implicit`
    1, each row's step is damped as if the gradient were taken after it, so that no row can overshoot.
    `ridge` shrinks the leading coefficients at every update; `ridge_per_row` shrinks a slot whenever
    it occurs. Every `stride` updates, if that is not 0, theta is added to `total`. Returns how often.
    """
    width = dense.shape[1] - 1
    added = 0
    until = stride
    pulls = np.empty(batch)
    for update in range(-(-len(dense) // batch)):
        start = update * batch
        rate = schedule[0] / (schedule[1] + schedule[2] * update)
        size = min(batch, len(dense) - start)
        step = rate / size
        for i in range(start, start + size):
            residual = norm = shrinkage = 0.0
            for j in range(width):
                value = np.float64(dense[i, j])
                residual += value * theta[j]
                norm += value * value
            residual -= dense[i, width]
            for f in range(slots.shape[1]):
                kept = 1 / (1 + step * ridge_per_row[slots[i, f]])
                residual += entries[i, f] * theta[slots[i, f]]
                shrinkage += entries[i, f] * theta[slots[i, f]] * (1 - kept)
                norm += entries[i, f] * entries[i, f] * kept
            weight = weights[i] if len(weights) > 1 else weights[0]
            cost = residual * residual / 2
            curvature = 1.0
            if kind != GAUSSIAN:
                cost, score, information, _, _ = row_terms(kind, power, targets[i], residual)
                residual = -score
                curvature = max(information, abs(score))  # so that no row moves its own predictor by more than 1
            costs[i] = weight * cost
            damping = 1 + implicit * step * weight * norm * curvature
            pulls[i - start] = (residual - curvature * shrinkage) * (step * weight / damping)
        for j in range(len(ridge)):
            theta[j] -= rate * ridge[j] * theta[j]
        for i in range(start, start + size):
            pull = pulls[i - start]
            for j in range(width):
                theta[j] -= pull * dense[i, j]
            for f in range(slots.shape[1]):
                slot = slots[i, f]
                theta[slot] = (theta[slot] - pull * entries[i, f]) / (1 + step * ridge_per_row[slot])
        until -= 1
        if until == 0:
            added += 1
            until = stride
            for j in range(len(theta)):
                total[j] += theta[j]
    return added
