"""Kernels that read a block one cache-sized float64 tile at a time, for its moments or its predictions.

A tile has one row per dense column: ones, each number less its shift (0 where missing), then an
indicator for each number with gaps.
"""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from lrpipe.numerics.arrays import Array
from lrpipe.numerics.jit import cells_at, exact_kernel, helper, vector_kernel
from lrpipe.numerics.panels import Columns

TILE_ROWS = 128


@helper
def _subtract(cells: Array, centre: float, out: Array) -> None:
    for i in range(len(cells)):
        out[i] = np.float64(cells[i]) - centre


@helper
def _read(columns: Columns, j: int, start: int, count: int, centre: float, out: Array) -> None:
    """Cells of column j, less `centre`. Each branch compiles to a loop of its own, and the first two vectorise."""
    step, size = columns.places[j, 1], columns.places[j, 2]
    address = columns.places[j, 0] + start * step
    if step == 4 and size == 4:
        _subtract(cells_at(address, count, np.float32), centre, out)
    elif step == 8 and size == 8:
        _subtract(cells_at(address, count, np.float64), centre, out)
    elif size == 4:
        _subtract(as_strided(cells_at(address, 1, np.float32), (count,), (step,)), centre, out)
    else:
        _subtract(as_strided(cells_at(address, 1, np.float64), (count,), (step,)), centre, out)


@helper
def _load(columns: Columns, shift: Array, gaps: Array, start: int, count: int, tile: Array) -> None:
    numbers = len(shift)
    for i in range(count):
        tile[0, i] = 1.0
    for j in range(numbers):
        _read(columns, j, start, count, shift[j], tile[1 + j])
    for g in range(len(gaps)):
        row, indicator = tile[1 + gaps[g]], tile[1 + numbers + g]
        for i in range(count):
            missing = row[i] != row[i]
            indicator[i] = 1.0 if missing else 0.0
            row[i] = 0.0 if missing else row[i]


@helper
def _read_multipliers(columns: Columns, scale: int, start: int, count: int, out: Array) -> None:
    if scale >= 0:
        _read(columns, scale, start, count, 0.0, out)
    else:
        out[:count] = 1.0


@exact_kernel(20_000)
def predict(
    columns: Columns,
    codes: Array,
    shift: Array,
    indicators: Array,
    scales: Array,
    starts: Array,
    theta: Array,
    unseen: Array,
    out: Array,
) -> None:
    cells = np.empty(2 * TILE_ROWS)
    for start in range(0, columns.rows, len(cells)):
        sums = out[start : start + len(cells)]
        count = len(sums)
        sums[:] = theta[0]
        for j in range(len(shift) - 1):
            _read(columns, j, start, count, shift[j], cells)
            slope, if_missing = theta[1 + j], theta[indicators[j]] if indicators[j] >= 0 else 0.0
            for i in range(count):
                sums[i] += slope * cells[i] if cells[i] == cells[i] else if_missing
        for f in range(len(scales)):
            _read_multipliers(columns, scales[f], start, count, cells)
            for i in range(count):
                code = codes[start + i, f]
                sums[i] += (theta[starts[f] + code] if code >= 0 else unseen[f]) * cells[i]
        for i in range(count):
            sums[i] += shift[-1]


@exact_kernel(20_000)
def load_tile(columns: Columns, shift: Array, gaps: Array, start: int, count: int, tile: Array) -> None:
    _load(columns, shift, gaps, start, count, tile)


@vector_kernel
def narrow_gram(columns: Columns, shift: Array, gaps: Array, roots: Array, out: Array) -> None:
    """Add the upper triangle of the tiles' cross-products to `out`, whose side is a multiple of 3.

    `roots` are square roots of weights, or empty. Nine sums at a time fit the vector registers.
    """
    side = len(out)
    tile = np.zeros((side, TILE_ROWS))
    for start in range(0, columns.rows, TILE_ROWS):
        count = min(TILE_ROWS, columns.rows - start)
        _load(columns, shift, gaps, start, count, tile)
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
    columns: Columns,
    codes: Array,
    shift: Array,
    gaps: Array,
    weights: Array,
    scales: Array,
    starts: Array,
    tally: Array,
    cross: Array,
) -> None:
    """Add each row to the tally of its levels and, unless `cross` is empty, its dense columns to theirs.

    `starts` are the factors' first rows in both. A width of `cross` that is a multiple of 4 is fastest.
    """
    width = cross.shape[1] if len(cross) else 0
    tile, dense = np.zeros((width, TILE_ROWS)), np.zeros((TILE_ROWS, width))
    entries, weighted = np.empty(TILE_ROWS), np.empty(TILE_ROWS)
    for start in range(0, columns.rows, TILE_ROWS):
        count = min(TILE_ROWS, columns.rows - start)
        if width:
            _load(columns, shift, gaps, start, count, tile)
        for j in range(width):
            for i in range(count):
                dense[i, j] = tile[j, i]
        for f in range(len(scales)):
            levels, sums, rows = codes[start : start + count, f], tally[starts[f] :], cross[starts[f] :]
            own_weights = weights[start : start + count]
            _read_multipliers(columns, scales[f], start, count, entries)
            for i in range(count):
                weighted[i] = entries[i] * own_weights[i] if len(weights) else entries[i]
            for i in range(count):
                level, w = np.uint32(levels[i]), weighted[i]
                sums[level, 0] += 1.0
                sums[level, 1] += w
                sums[level, 2] += w * entries[i]
                for j in range(width):
                    rows[level, j] += w * dense[i, j]


@exact_kernel(20_000)
def add_pairs(codes: Array, first: int, second: int, products: Array, out: Array) -> None:
    """Add each row's product, or 1 if there are none, to the cell of its levels in two factors."""
    for i in range(len(codes)):
        out[np.uint64(codes[i, first]), np.uint64(codes[i, second])] += products[i] if len(products) else 1.0


@exact_kernel(50_000)
def add_at(square: Array, places: Array, out: Array) -> None:
    """Add a matrix to the rows and columns of `out` that `places` names."""
    for i in range(len(places)):
        row = out[places[i]]
        for j in range(len(places)):
            row[places[j]] += square[i, j]
