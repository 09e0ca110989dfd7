"""Kernels over *cells*: the combinations of absorbed levels that rows have, grouped by their first effect.

The cells of that effect's level g are `starts[g]` to `starts[g + 1]`. `others` (cells, further effects) has their other
levels, numbered through all effects. `weights` is (cells,), or empty for all ones.
"""

import numpy as np

from lrpipe.arrays import Array
from lrpipe.kernels.jit import exact_kernel


@exact_kernel(3000)
def count_cells(groups: Array, counts: Array) -> None:
    for group in groups:
        counts[group] += 1


@exact_kernel(3000)
def place_cells(groups: Array, cursors: Array, out: Array) -> None:
    """Give each cell the next free place of its group."""
    for i in range(len(groups)):
        out[i] = cursors[groups[i]]
        cursors[groups[i]] += 1


@exact_kernel(1000)
def add_group_values(others: Array, starts: Array, weights: Array, values: Array, out: Array) -> None:
    """Add to `out` (levels, columns) the weighted `values` (groups, columns) of each level's cells."""
    for g in range(len(starts) - 1):
        for c in range(starts[g], starts[g + 1]):
            weight = weights[c] if len(weights) else 1.0
            for e in range(others.shape[1]):
                level = np.uint32(others[c, e])
                for j in range(values.shape[1]):
                    out[level, j] += weight * values[g, j]


@exact_kernel(1000)
def add_level_values(others: Array, starts: Array, weights: Array, values: Array, out: Array) -> None:
    """The transpose: from `values` (levels, columns) to `out` (groups, columns)."""
    for g in range(len(starts) - 1):
        for c in range(starts[g], starts[g + 1]):
            weight = weights[c] if len(weights) else 1.0
            for e in range(others.shape[1]):
                level = np.uint32(others[c, e])
                for j in range(values.shape[1]):
                    out[g, j] += weight * values[level, j]


@exact_kernel(1000)
def add_within(others: Array, starts: Array, weights: Array, values: Array, out: Array) -> None:
    """Sum `values` (levels, 4) in each cell, take off its group's mean, and add that to its levels in `out`."""
    sums = np.empty((np.diff(starts).max(), 4))
    for g in range(len(starts) - 1):
        cells = range(np.uint64(starts[g]), np.uint64(starts[g + 1]))
        total = m0 = m1 = m2 = m3 = 0.0
        for i, c in enumerate(cells):
            s0 = s1 = s2 = s3 = 0.0
            for e in range(others.shape[1]):
                level = np.uint32(others[c, e])
                s0, s1 = s0 + values[level, 0], s1 + values[level, 1]
                s2, s3 = s2 + values[level, 2], s3 + values[level, 3]
            sums[i, 0], sums[i, 1], sums[i, 2], sums[i, 3] = s0, s1, s2, s3
            weight = weights[c] if len(weights) else 1.0
            total += weight
            m0, m1, m2, m3 = m0 + weight * s0, m1 + weight * s1, m2 + weight * s2, m3 + weight * s3
        m0, m1, m2, m3 = m0 / total, m1 / total, m2 / total, m3 / total
        for i, c in enumerate(cells):
            weight = weights[c] if len(weights) else 1.0
            s0, s1 = weight * (sums[i, 0] - m0), weight * (sums[i, 1] - m1)
            s2, s3 = weight * (sums[i, 2] - m2), weight * (sums[i, 3] - m3)
            for e in range(others.shape[1]):
                level = np.uint32(others[c, e])
                out[level, 0] += s0
                out[level, 1] += s1
                out[level, 2] += s2
                out[level, 3] += s3


@exact_kernel(3000)
def fill_diagonal(others: Array, starts: Array, weights: Array, out: Array) -> None:
    """That of the matrix which `add_within` applies. It is exactly 0 for a level that shares no group."""
    own = np.zeros(len(out))
    for g in range(len(starts) - 1):
        total = 0.0
        for c in range(starts[g], starts[g + 1]):
            weight = weights[c] if len(weights) else 1.0
            total += weight
            for e in range(others.shape[1]):
                own[others[c, e]] += weight
        for c in range(starts[g], starts[g + 1]):
            for e in range(others.shape[1]):
                level = others[c, e]
                out[level] += own[level] * (total - own[level]) / total
                own[level] = 0.0


@exact_kernel(3000)
def peel_singletons(others: Array, starts: Array, tally: Array, out: Array) -> None:
    """Take out each row that is alone in a level, until none is.

    `tally` (groups + levels, 3) has each one's rows, weight and weighted sum of the target, and loses those rows.
    `out` gets their count, their weight, and the weighted sums of their target and its square.
    """
    groups = len(starts) - 1
    places = np.zeros(len(tally), np.int64)  # the sum of a level's cells, which is the cell once there is only one
    for g in range(groups):
        for c in range(starts[g], starts[g + 1]):
            places[g] += c
            for e in range(others.shape[1]):
                places[groups + others[c, e]] += c
    waiting = np.empty(len(tally), np.int32)
    count = 0
    for level in range(len(tally)):
        waiting[count] = level
        count += tally[level, 0] == 1
    while count:
        count -= 1
        rows, weight, total = tally[waiting[count], 0], tally[waiting[count], 1], tally[waiting[count], 2]
        if rows != 1:
            continue
        cell = places[waiting[count]]
        out[0] += 1
        out[1] += weight
        out[2] += total
        out[3] += total * total / weight if weight > 0 else 0.0
        for e in range(-1, others.shape[1]):
            level = groups + int(others[cell, e]) if e >= 0 else int(np.searchsorted(starts, cell, "right")) - 1
            tally[level, 0] -= 1
            tally[level, 1] -= weight
            tally[level, 2] -= total
            places[level] -= cell
            if tally[level, 0] == 1:
                waiting[count] = level
                count += 1
