"""Kernels that read a block one cache-sized float64 tile at a time, for its moments, predictions or shuffle.

A tile is (dense columns of the basis, rows). The kernels share a file because they share `_read`,
and numba's cache would not notice a change to it in another.
"""

import numpy as np

from lrpipe.arrays import Array
from lrpipe.kernels.jit import exact_kernel, float32_at, float64_at, helper, lesser, prefetch, vector_kernel
from lrpipe.kernels.panels import Columns, Expansion

TILE_ROWS = 256
ROWS_AHEAD = 12  # how far ahead a scatter asks for the memory that it will write


@helper
def _read(columns: Columns, j: int, start: int, count: int, centre: float, out: Array) -> None:
    """Cells of column j, less `centre`. The first two loops are special cases of the third that vectorise."""
    step = columns.places[j, 1]
    size = columns.places[j, 2]
    address = columns.places[j, 0] + start * step
    # Ask for the next tile now. Where rows are contiguous, each column asks for its share of them.
    ahead = address + TILE_ROWS * step + (0 if step == size else j * (count - 1) * size)
    for offset in range(0, count * size, 64):
        prefetch(int(ahead + offset))
    if step == size == 4:
        for i in range(count):
            out[i] = float32_at(address, 4 * i) - centre
    elif step == size == 8:
        for i in range(count):
            out[i] = float64_at(address, 8 * i) - centre
    else:
        for i in range(count):
            out[i] = (float32_at(address, step * i) if size == 4 else float64_at(address, step * i)) - centre


@helper
def _load(columns: Columns, basis: Expansion, start: int, count: int, tile: Array) -> None:
    """Expand rows into the dense columns of the basis."""
    for i in range(count):
        tile[0, i] = 1.0
    for j in range(len(basis.shift)):
        _read(columns, j, start, count, basis.shift[j], tile[1 + j])
    for j in basis.imputed:
        row = tile[1 + j]
        indicator = tile[basis.indicators[j]]
        for i in range(count):
            missing = row[i] != row[i]
            indicator[i] = 1.0 if missing else 0.0
            row[i] = 0.0 if missing else row[i]


load_tile = exact_kernel(20_000)(_load)


@helper
def _read_multipliers(columns: Columns, multiplier: int, start: int, count: int, out: Array) -> None:
    if multiplier >= 0:
        _read(columns, multiplier, start, count, 0.0, out)
    else:
        for i in range(count):
            out[i] = 1.0


@exact_kernel(20_000)
def predict(columns: Columns, codes: Array, basis: Expansion, theta: Array, unseen: Array, out: Array) -> None:
    """Fill `out` (rows,) from `theta` (size,). A code of -1 has its factor's effect in `unseen` (factors,)."""
    cells = np.empty(TILE_ROWS)
    for start in range(0, columns.rows, len(cells)):
        sums = out[start : start + len(cells)]
        count = len(sums)
        for i in range(count):
            sums[i] = theta[0]
        for j in range(basis.target):
            _read(columns, j, start, count, basis.shift[j], cells)
            slope = theta[1 + j]
            if_missing = theta[basis.indicators[j]] if basis.indicators[j] >= 0 else 0.0
            for i in range(count):
                sums[i] += slope * cells[i] if cells[i] == cells[i] else if_missing
        for f in range(len(basis.multipliers)):
            _read_multipliers(columns, basis.multipliers[f], start, count, cells)
            for i in range(count):
                code = codes[start + i, f]
                sums[i] += (theta[basis.starts[f] + code] if code >= 0 else unseen[f]) * cells[i]
        for i in range(count):
            sums[i] += basis.shift[basis.target]


@vector_kernel
def add_rows(columns: Columns, codes: Array, basis: Expansion, factors: Array, out: Array) -> None:
    """Add each row, times its one of `factors` (rows,), to `out` (size,): the transpose of `predict`."""
    tile = np.empty((basis.starts[0], TILE_ROWS))
    entries = np.empty(TILE_ROWS)
    for start in range(0, columns.rows, TILE_ROWS):
        own = factors[start : start + TILE_ROWS]
        _load(columns, basis, start, len(own), tile)
        for j in range(len(tile)):
            total = 0.0
            for i in range(len(own)):
                total += own[i] * tile[j, i]
            out[j] += total
        for f in range(len(basis.multipliers)):
            _read_multipliers(columns, basis.multipliers[f], start, len(own), entries)
            for i in range(len(own)):
                out[basis.starts[f] + codes[start + i, f]] += own[i] * entries[i]


@exact_kernel(20_000)
def add_rows_by_code(
    columns: Columns, codes: Array, basis: Expansion, groups: Array, factors: Array, out: Array
) -> None:
    """The same into the row of `out` (groups, size + 1) that each one's group names. The last column counts rows."""
    tile = np.empty((1 + len(basis.shift) + len(basis.imputed), TILE_ROWS))
    entries = np.empty(TILE_ROWS)
    for start in range(0, columns.rows, TILE_ROWS):
        own = factors[start : start + TILE_ROWS]
        _load(columns, basis, start, len(own), tile)
        for i in range(len(own)):
            group = np.uint32(groups[start + i])
            out[group, out.shape[1] - 1] += 1.0
            for j in range(len(tile)):
                out[group, j] += own[i] * tile[j, i]
        for f in range(len(basis.multipliers)):
            _read_multipliers(columns, basis.multipliers[f], start, len(own), entries)
            for i in range(len(own)):
                out[groups[start + i], basis.starts[f] + codes[start + i, f]] += own[i] * entries[i]


@exact_kernel(20_000)
def squared_norms(columns: Columns, codes: Array, basis: Expansion, metric: Array, out: Array) -> None:
    """Add to `out` (rows,) the squares of each row's entries, each times its one of `metric` (size,)."""
    tile = np.empty((basis.starts[0], TILE_ROWS))
    entries = np.empty(TILE_ROWS)
    for start in range(0, columns.rows, TILE_ROWS):
        sums = out[start : start + TILE_ROWS]
        _load(columns, basis, start, len(sums), tile)
        for j in range(len(tile)):
            scale = metric[j]
            for i in range(len(sums)):
                sums[i] += scale * tile[j, i] * tile[j, i]
        for f in range(len(basis.multipliers)):
            _read_multipliers(columns, basis.multipliers[f], start, len(sums), entries)
            for i in range(len(sums)):
                sums[i] += metric[basis.starts[f] + codes[start + i, f]] * entries[i] * entries[i]


@vector_kernel
def widen_extremes(columns: Columns, found: Array) -> None:
    """`found` (3, columns) has each column's minimum, maximum and count of missing values so far."""
    cells = np.empty(TILE_ROWS)
    for start in range(0, columns.rows, TILE_ROWS):
        count = min(TILE_ROWS, columns.rows - start)
        for j in range(found.shape[1]):
            _read(columns, j, start, count, 0.0, cells)
            missing = 0
            for i in range(count):
                missing += cells[i] != cells[i]
            found[2, j] += missing
            if missing == count:
                continue
            if missing:
                _fill_missing(cells, count)
            low = found[0, j]
            negated_high = -found[1, j]
            for i in range(count):
                low = lesser(low, cells[i])
                negated_high = lesser(negated_high, -cells[i])
            found[0, j] = low
            found[1, j] = -negated_high


@helper
def _fill_missing(cells: Array, count: int) -> None:
    """With a value that is there anyway, so that the extremes stay the same."""
    first = 0
    while cells[first] != cells[first]:
        first += 1
    present = cells[first]
    for i in range(count):
        cells[i] = cells[i] if cells[i] == cells[i] else present


@helper
def _prefetch_row(matrix: Array, row: int) -> None:
    size = matrix.strides[0]
    start = np.int64(matrix.ctypes.data) + row * size
    for offset in range(0, size + 63, 64):
        prefetch(int(start + min(offset, size - 1)))


@exact_kernel(20_000)
def scatter_columns(columns: Columns, places: Array, out: Array) -> None:
    """Copy the nth row to row `places[n]` of `out`."""
    tile = np.empty((out.shape[1], TILE_ROWS + 8))
    for start in range(0, columns.rows, TILE_ROWS):
        count = min(TILE_ROWS, columns.rows - start)
        for j in range(len(tile)):
            _read(columns, j, start, count, 0.0, tile[j])
        for i in range(count):
            _prefetch_row(out, int(places[min(start + i + ROWS_AHEAD, columns.rows - 1)]))
            row = np.uint32(places[start + i])
            for j in range(len(tile)):
                out[row, j] = tile[j, i]


@exact_kernel(20_000)
def scatter_rows(values: Array, places: Array, out: Array) -> None:
    """The same from a row-major matrix."""
    for i in range(len(values)):
        _prefetch_row(out, int(places[min(i + ROWS_AHEAD, len(values) - 1)]))
        row = np.uint32(places[i])
        for j in range(values.shape[1]):
            out[row, j] = values[i, j]


@vector_kernel
def narrow_gram(columns: Columns, basis: Expansion, roots: Array, out: Array) -> None:
    """Add the upper triangle of the tiles' cross-products to `out`, whose side is a multiple of 3.

    `roots` (rows,) are square roots of weights, or empty. Nine sums at a time fit the vector registers.
    """
    side = len(out)
    tile = np.zeros((side, TILE_ROWS))
    for start in range(0, columns.rows, TILE_ROWS):
        count = min(TILE_ROWS, columns.rows - start)
        _load(columns, basis, start, count, tile)
        if len(roots):
            own_roots = roots[start : start + count]
            for j in range(side):
                for i in range(count):
                    tile[j, i] *= own_roots[i]
        for a in range(0, side, 3):
            for b in range(a, side, 3):
                s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = 0.0
                for i in range(count):
                    a0, a1, a2 = tile[a, i], tile[a + 1, i], tile[a + 2, i]
                    b0, b1, b2 = tile[b, i], tile[b + 1, i], tile[b + 2, i]
                    s00, s01, s02 = s00 + a0 * b0, s01 + a0 * b1, s02 + a0 * b2
                    s10, s11, s12 = s10 + a1 * b0, s11 + a1 * b1, s12 + a1 * b2
                    s20, s21, s22 = s20 + a2 * b0, s21 + a2 * b1, s22 + a2 * b2
                for k, total in enumerate((s00, s01, s02, s10, s11, s12, s20, s21, s22)):
                    out[a + k // 3, b + k % 3] += total


@exact_kernel(20_000)
def add_levels(columns: Columns, codes: Array, basis: Expansion, weights: Array, tally: Array, cross: Array) -> None:
    """Add each row to the `tally` (levels, 3) of its levels, and its dense columns to theirs in `cross`.

    `cross` is (levels, dense or more), or empty to leave that out. A width that is a multiple of 4 is fastest.
    """
    width = cross.shape[1] if len(cross) else 0
    tile = np.zeros((width, TILE_ROWS))
    dense = np.zeros((TILE_ROWS, width))
    entries = np.empty(TILE_ROWS)
    weighted = np.empty(TILE_ROWS)
    for start in range(0, columns.rows, TILE_ROWS):
        count = min(TILE_ROWS, columns.rows - start)
        if width:
            _load(columns, basis, start, count, tile)
        for j in range(width):
            for i in range(count):
                dense[i, j] = tile[j, i]
        for f in range(len(basis.multipliers)):
            first = basis.starts[f] - basis.starts[0]
            sums = tally[first:]
            rows = cross[first:]
            levels = codes[start : start + count, f]
            own_weights = weights[start : start + count]
            _read_multipliers(columns, basis.multipliers[f], start, count, entries)
            for i in range(count):
                weighted[i] = entries[i] * own_weights[i] if len(weights) else entries[i]
            for i in range(count):
                level = np.uint32(levels[i])
                w = weighted[i]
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
