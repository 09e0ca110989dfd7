"""Kernels for cubic B-splines. A row has only four that are not 0, side by side: a *strip*.

`firsts` (strips, rows) has the column at which each strip begins, and `values` (strips, rows, 4) its entries.
"""

import numpy as np

from lrpipe.arrays import Array
from lrpipe.kernels.jit import exact_kernel

WIDTH = 4


@exact_kernel(3000)
def fill_strip(cells: Array, fill: float, knots: Array, table: Array, firsts: Array, values: Array) -> None:
    """One strip, for `cells` (rows,). `table` (knots + 1, 4, powers) has its polynomials on each piece."""
    for i in range(len(cells)):
        x = cells[i] if cells[i] == cells[i] else fill
        piece = 0
        for k in range(len(knots)):
            piece += x >= knots[k]
        left = max(piece - 1, 0)
        firsts[i] = min(left, len(knots) - 2)
        t = x - knots[left]
        powers = table[np.uint32(piece)]
        for j in range(WIDTH):
            values[i, j] = ((powers[j, 3] * t + powers[j, 2]) * t + powers[j, 1]) * t + powers[j, 0]


@exact_kernel(3000)
def cross_strips(firsts: Array, values: Array, stride: int, out_firsts: Array, out_values: Array) -> None:
    """The four strips of the tensor product of two. The second margin has `stride` columns."""
    for j in range(WIDTH):
        for i in range(firsts.shape[1]):
            out_firsts[j, i] = (firsts[0, i] + j) * stride + firsts[1, i]
            for k in range(WIDTH):
                out_values[j, i, k] = values[0, i, j] * values[1, i, k]


@exact_kernel(3000)
def add_effects(firsts: Array, values: Array, coefficients: Array, out: Array) -> None:
    """Add each row's product with `coefficients` (columns,) to `out` (rows,)."""
    for s in range(len(firsts)):
        for i in range(len(out)):
            first = np.uint32(firsts[s, i])
            for j in range(WIDTH):
                out[i] += values[s, i, j] * coefficients[first + np.uint32(j)]


@exact_kernel(3000)
def add_by_code(firsts: Array, values: Array, codes: Array, factors: Array, out: Array) -> None:
    """Add each row, times its one of `factors` (rows,), to the row of `out` (codes, columns) that its code names."""
    for s in range(len(firsts)):
        for i in range(len(codes)):
            code = np.uint32(codes[i])
            first = np.uint32(firsts[s, i])
            for j in range(WIDTH):
                out[code, first + np.uint32(j)] += factors[i] * values[s, i, j]


@exact_kernel(1000)
def add_dense_products(firsts: Array, values: Array, dense: Array, out: Array) -> None:
    """Add each row's products with its one of `dense` (rows, width) to `out` (columns, width)."""
    for s in range(len(firsts)):
        for i in range(len(dense)):
            first = np.uint32(firsts[s, i])
            for j in range(WIDTH):
                value = values[s, i, j]
                row = first + np.uint32(j)
                for k in range(dense.shape[1]):
                    out[row, k] += value * dense[i, k]


@exact_kernel(1000)
def add_own_products(firsts: Array, values: Array, weights: Array, out: Array) -> None:
    """Add to `out` (columns, columns) a matrix which, with its transpose, sums to the weighted cross-products."""
    for a in range(len(firsts)):
        for b in range(a, len(firsts)):
            share = 0.5 if a == b else 1.0
            for i in range(len(weights)):
                weight = share * weights[i]
                top = np.uint32(firsts[a, i])
                left = np.uint32(firsts[b, i])
                b0, b1, b2, b3 = values[b, i, 0], values[b, i, 1], values[b, i, 2], values[b, i, 3]
                for j in range(WIDTH):
                    value = weight * values[a, i, j]
                    row = top + np.uint32(j)
                    out[row, left] += value * b0
                    out[row, left + np.uint32(1)] += value * b1
                    out[row, left + np.uint32(2)] += value * b2
                    out[row, left + np.uint32(3)] += value * b3
