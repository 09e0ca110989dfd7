"""Sums of rows times their residuals.

`values` (rows, width) and `codes` (rows, code width) are a block's, and `weights` is (rows,), or empty for all ones.
"""

from typing import Any

import numpy as np

from lrpipe.arrays import Array
from lrpipe.kernels.jit import exact_kernel, helper, vector_kernel
from lrpipe.kernels.panels import Expansion

STRIP_ROWS = 2048  # levels are looked up a strip at a time, so that their cache misses overlap


@helper
def _number_term(basis: Expansion, j: int, cell: float) -> tuple[int, float, float]:
    """The column that a cell of number j goes to, its entry there, and the entry's rounding error."""
    if cell != cell:
        return basis.indicators[j], 1.0, 0.0
    entry, error = two_sum(np.float64(cell), -basis.shift[j])
    return 1 + j, entry, error


@helper
def _level_entry(values: Array, i: int, multiplier: int) -> float:
    return np.float64(values[i, multiplier]) if multiplier >= 0 else 1.0


@vector_kernel
def gradient(
    values: Array, codes: Array, basis: Expansion, imputed: Array, weights: Array, theta: Array, out: Array
) -> float:
    """Add Σ w·r·row to `out` (size,) and return Σ w·r², where r = row · theta. `values` is row-major."""
    numbers = len(basis.shift)
    slopes = theta[1 : 1 + numbers].copy()
    row = np.empty(numbers)
    sums = np.zeros(numbers)
    residuals = np.empty(STRIP_ROWS)
    squares = constant = 0.0
    for start in range(0, len(values), STRIP_ROWS):
        strip = values[start : start + STRIP_ROWS]
        levels = codes[start : start + STRIP_ROWS]
        residuals[:] = theta[0]
        for f, multiplier in enumerate(basis.multipliers):
            effects = theta[basis.starts[f] :]
            for i in range(len(strip)):
                residuals[i] += effects[np.uint32(levels[i, f])] * _level_entry(strip, i, multiplier)
        for i in range(len(strip)):
            residual = residuals[i]
            for j in range(numbers):  # not by `_number_term`, whose choice of a column would not vectorise
                value = np.float64(strip[i, j]) - basis.shift[j]
                row[j] = value if value == value else 0.0
                residual += row[j] * slopes[j]
            for j in imputed:
                residual += theta[basis.indicators[j]] if strip[i, j] != strip[i, j] else 0.0
            residuals[i] = weighted = residual * weights[start + i] if len(weights) else residual
            squares += weighted * residual
            constant += weighted
            for j in range(numbers):
                sums[j] += weighted * row[j]
            for j in imputed:
                out[basis.indicators[j]] += weighted if strip[i, j] != strip[i, j] else 0.0
        for f, multiplier in enumerate(basis.multipliers):
            by_level = out[basis.starts[f] :]
            for i in range(len(strip)):
                by_level[np.uint32(levels[i, f])] += residuals[i] * _level_entry(strip, i, multiplier)
    out[0] += constant
    for j in range(numbers):
        out[1 + j] += sums[j]
    return squares


@helper
def two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """a + b and its rounding error (Knuth)."""
    total = a + b
    shared = total - a
    return total, (a - (total - shared)) + (b - shared)


@helper
def _two_product(a: float, b: float) -> tuple[float, float]:
    """a × b and its rounding error (Dekker)."""
    product = a * b
    big_a = a * (2.0**27 + 1)
    big_b = b * (2.0**27 + 1)
    a_high = big_a - (big_a - a)
    b_high = big_b - (big_b - b)
    a_low = a - a_high
    b_low = b - b_high
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


@exact_kernel(20_000)
def precise_gradient(values: Array, codes: Array, basis: Expansion, weights: Array, theta: Array, out: Array) -> float:
    """As `gradient`, in double-double arithmetic: `out` (2, size) has the sums and their errors."""
    numbers = len(basis.shift)
    entries = 1 + numbers + len(basis.multipliers)
    column = np.zeros(entries, np.int64)
    high = np.ones(entries)
    low = np.zeros(entries)
    squares = 0.0
    for i in range(len(values)):
        for j in range(numbers):
            column[1 + j], high[1 + j], low[1 + j] = _number_term(basis, j, values[i, j])
        for f, multiplier in enumerate(basis.multipliers):
            column[1 + numbers + f] = basis.starts[f] + codes[i, f]
            high[1 + numbers + f] = _level_entry(values, i, multiplier)
        residual = rest = 0.0
        for e in range(entries):
            product, lost = _two_product(high[e], theta[column[e]])
            residual, carried = two_sum(residual, product)
            rest += carried + lost + low[e] * theta[column[e]]
        residual, rest = two_sum(residual, rest)
        weight = weights[i] if len(weights) else 1.0
        squares += weight * residual * residual
        weighted, lost = _two_product(residual, weight)
        rest = rest * weight + lost
        for e in range(entries):
            product, lost = _two_product(high[e], weighted)
            out[0, column[e]], carried = two_sum(out[0, column[e]], product)
            out[1, column[e]] += carried + lost + high[e] * rest + low[e] * weighted
    return squares
