"""Kernels that apply coefficients to rows. Coefficients are a vector over a `Basis`."""

from typing import Any

import numpy as np

from lrpipe.arrays import Array
from lrpipe.kernels.jit import exact_kernel, helper, vector_kernel

STRIP_ROWS = 2048  # levels are looked up a strip at a time, so that their cache misses overlap


@vector_kernel
def gradient(
    values: Array,
    codes: Array,
    shift: Array,
    indicators: Array,
    scales: Array,
    starts: Array,
    gaps: Array,
    weights: Array,
    theta: Array,
    out: Array,
) -> float:
    """Add Σ w·r·row to `out` and return Σ w·r², where r = row · theta. `values` is row-major."""
    numbers, total, constant = len(shift), 0.0, 0.0
    row, sums, slopes = np.empty(numbers), np.zeros(numbers), theta[1 : 1 + numbers].copy()
    residuals = np.empty(STRIP_ROWS)
    for start in range(0, len(values), STRIP_ROWS):
        strip, levels = values[start : start + STRIP_ROWS], codes[start : start + STRIP_ROWS]
        residuals[:] = theta[0]
        for f in range(len(scales)):
            effects, scale = theta[starts[f] :], scales[f]
            for i in range(len(strip)):
                residuals[i] += effects[np.uint32(levels[i, f])] * (strip[i, scale] if scale >= 0 else 1.0)
        for i in range(len(strip)):
            residual = residuals[i]
            for j in range(numbers):
                value = np.float64(strip[i, j]) - shift[j]
                row[j] = value if value == value else 0.0
                residual += row[j] * slopes[j]
            for j in gaps:
                residual += theta[indicators[j]] if strip[i, j] != strip[i, j] else 0.0
            residuals[i] = weighted = residual * weights[start + i] if len(weights) else residual
            total += weighted * residual
            constant += weighted
            for j in range(numbers):
                sums[j] += weighted * row[j]
            for j in gaps:
                out[indicators[j]] += weighted if strip[i, j] != strip[i, j] else 0.0
        for f in range(len(scales)):
            by_level, scale = out[starts[f] :], scales[f]
            for i in range(len(strip)):
                by_level[np.uint32(levels[i, f])] += residuals[i] * (strip[i, scale] if scale >= 0 else 1.0)
    out[0] += constant
    for j in range(numbers):
        out[1 + j] += sums[j]
    return total


@exact_kernel(20_000)
def add_scores(
    values: Array,
    codes: Array,
    shift: Array,
    indicators: Array,
    scales: Array,
    starts: Array,
    weighted_residuals: Array,
    out: Array,
) -> None:
    """Add each row, times its weighted residual, to its cluster's row of `out`, whose last cell counts."""
    for i in range(len(values)):
        sums, weight = out[codes[i, len(scales)]], weighted_residuals[i]
        sums[0] += weight
        sums[-1] += 1.0
        for j in range(len(shift)):
            value = np.float64(values[i, j])
            if value == value:
                sums[1 + j] += weight * (value - shift[j])
            else:
                sums[indicators[j]] += weight
        for f in range(len(scales)):
            scale = np.float64(values[i, scales[f]]) if scales[f] >= 0 else 1.0
            sums[starts[f] + codes[i, f]] += weight * scale


@helper
def two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """a + b and its rounding error (Knuth)."""
    total = a + b
    shared = total - a
    return total, (a - (total - shared)) + (b - shared)


@helper
def _two_product(a: float, b: float) -> tuple[float, float]:
    """a × b and its rounding error (Dekker)."""
    product, big_a, big_b = a * b, a * 134217729.0, b * 134217729.0
    a_high, b_high = big_a - (big_a - a), big_b - (big_b - b)
    a_low, b_low = a - a_high, b - b_high
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


@exact_kernel(20_000)
def precise_gradient(
    values: Array,
    codes: Array,
    shift: Array,
    indicators: Array,
    scales: Array,
    starts: Array,
    weights: Array,
    theta: Array,
    out: Array,
) -> float:
    """As `gradient`, in double-double arithmetic: `out` has a row of sums and a row of their errors."""
    numbers, total = len(shift), 0.0
    entries = 1 + numbers + len(scales)
    column, high, low = np.zeros(entries, np.int64), np.ones(entries), np.zeros(entries)
    for i in range(len(values)):
        for j in range(numbers):
            value = np.float64(values[i, j])
            column[1 + j] = 1 + j if value == value else indicators[j]
            high[1 + j], low[1 + j] = two_sum(value, -shift[j]) if value == value else (1.0, 0.0)
        for f in range(len(scales)):
            column[1 + numbers + f] = starts[f] + codes[i, f]
            high[1 + numbers + f] = values[i, scales[f]] if scales[f] >= 0 else 1.0
        residual = rest = 0.0
        for e in range(entries):
            product, lost = _two_product(high[e], theta[column[e]])
            residual, carried = two_sum(residual, product)
            rest += carried + lost + low[e] * theta[column[e]]
        residual, rest = two_sum(residual, rest)
        weight = weights[i] if len(weights) else 1.0
        total += weight * residual * residual
        weighted, lost = _two_product(residual, weight)
        rest = rest * weight + lost
        for e in range(entries):
            product, lost = _two_product(high[e], weighted)
            out[0, column[e]], carried = two_sum(out[0, column[e]], product)
            out[1, column[e]] += carried + lost + high[e] * rest + low[e] * weighted
    return total
