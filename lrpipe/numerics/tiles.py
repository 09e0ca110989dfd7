"""Kernels that turn a block into moments, one cache-sized float64 tile at a time.

A tile has one row per dense column: ones, each number less its shift (0 where missing), then an
indicator for each number with gaps.
"""

import numpy as np

from lrpipe.numerics.arrays import Array
from lrpipe.numerics.jit import exact_kernel, helper, vector_kernel

TILE_ROWS = 128


@helper
def _load(values: Array, shift: Array, gaps: Array, start: int, count: int, tile: Array) -> None:
    numbers = len(shift)
    for i in range(count):
        tile[0, i] = 1.0
    for j in range(numbers):
        column, row, centre = values[start : start + count, j], tile[1 + j], shift[j]
        for i in range(count):
            row[i] = np.float64(column[i]) - centre
    for g in range(len(gaps)):
        row, indicator = tile[1 + gaps[g]], tile[1 + numbers + g]
        for i in range(count):
            missing = row[i] != row[i]
            indicator[i] = 1.0 if missing else 0.0
            row[i] = 0.0 if missing else row[i]


@exact_kernel(20_000)
def load_tile(values: Array, shift: Array, gaps: Array, start: int, count: int, tile: Array) -> None:
    _load(values, shift, gaps, start, count, tile)


@vector_kernel
def narrow_gram(values: Array, shift: Array, gaps: Array, roots: Array, out: Array) -> None:
    """Add the upper triangle of the tiles' cross-products to `out`, whose side is a multiple of 3.

    `roots` are square roots of weights, or empty. Nine sums at a time fit the vector registers.
    """
    side = len(out)
    tile = np.zeros((side, TILE_ROWS))
    for start in range(0, len(values), TILE_ROWS):
        count = min(TILE_ROWS, len(values) - start)
        _load(values, shift, gaps, start, count, tile)
        if len(roots):
            scale = roots[start : start + count]
            for j in range(side):
                for i in range(count):
                    tile[j, i] *= scale[i]
        for a in range(0, side, 3):
            a0, a1, a2 = tile[a], tile[a + 1], tile[a + 2]
            for b in range(a, side, 3):
                b0, b1, b2 = tile[b], tile[b + 1], tile[b + 2]
                s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = 0.0
                for i in range(count):
                    s00, s01, s02 = s00 + a0[i] * b0[i], s01 + a0[i] * b1[i], s02 + a0[i] * b2[i]
                    s10, s11, s12 = s10 + a1[i] * b0[i], s11 + a1[i] * b1[i], s12 + a1[i] * b2[i]
                    s20, s21, s22 = s20 + a2[i] * b0[i], s21 + a2[i] * b1[i], s22 + a2[i] * b2[i]
                for k, total in enumerate((s00, s01, s02, s10, s11, s12, s20, s21, s22)):
                    out[a + k // 3, b + k % 3] += total


@exact_kernel(20_000)
def add_levels(
    values: Array,
    codes: Array,
    shift: Array,
    gaps: Array,
    weights: Array,
    scales: Array,
    starts: Array,
    tally: Array,
    gram: Array,
) -> None:
    """Add each row to the tally of its levels and, unless `gram` is empty, to their rows of it.

    Only the lower triangle is filled. `starts` are the factors' first columns in `gram`.
    """
    numbers, first = len(shift), starts[0]
    dense = np.ones(first)
    for i in range(len(values)):
        weight = weights[i] if len(weights) else 1.0
        if len(gram):
            for j in range(numbers):
                dense[1 + j] = np.float64(values[i, j]) - shift[j]
            for g in range(len(gaps)):
                missing = dense[1 + gaps[g]] != dense[1 + gaps[g]]
                dense[1 + numbers + g] = 1.0 if missing else 0.0
                dense[1 + gaps[g]] = 0.0 if missing else dense[1 + gaps[g]]
        for f in range(len(scales)):
            column = starts[f] + codes[i, f]
            value = np.float64(values[i, scales[f]]) if scales[f] >= 0 else 1.0
            tally[column - first, 0] += 1.0
            tally[column - first, 1] += weight * value
            tally[column - first, 2] += weight * value * value
            if len(gram):
                row, weighted = gram[column], weight * value
                for j in range(first):
                    row[j] += weighted * dense[j]
                for e in range(f + 1):
                    other = np.float64(values[i, scales[e]]) if scales[e] >= 0 else 1.0
                    row[starts[e] + codes[i, e]] += weighted * other
