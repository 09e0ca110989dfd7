"""A matrix held as panels: float arrays that stand side by side, wherever each lies in memory.

Decoders give one array for each column. Kernels read those where they are, since joining them
into one array would cost about as much as the arithmetic.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lrpipe.arrays import Array

Panels = tuple[Array, ...]

LEAST_ROWS_APART = 30_000  # shorter columns are cheaper to join than to handle one by one


class Columns(NamedTuple):
    """Panels as a kernel takes them. It holds only addresses, so the panels must outlive it."""

    rows: int
    size: int  # in cells
    places: Array  # (columns, 3): each one's address, the bytes between two cells, and the bytes of one


class Expansion(NamedTuple):
    """How a row expands into the columns of a basis, as a kernel takes it. Only `Basis` makes one."""

    shift: Array  # (numbers,)
    imputed: Array  # (indicators,): the number that each belongs to
    indicators: Array  # (numbers,): the column of each one's indicator, or -1
    multipliers: Array  # (factors,): which of the values multiplies each one's levels, or -1
    starts: Array  # (factors + 1,): the first column of each, and then the size
    target: int  # its place among the numbers


def panels_of(arrays: Sequence[Array]) -> Panels:
    """From vectors and matrices of any numbers, each in float32 if its type allows and otherwise in float64."""
    floats = [np.asarray(array, np.float32 if np.can_cast(array.dtype, np.float32) else np.float64) for array in arrays]
    panels = tuple(array[:, None] if array.ndim == 1 else array for array in floats)
    return panels if len(panels[0]) >= LEAST_ROWS_APART else (joined(panels),)


def joined(panels: Panels) -> Array:
    return panels[0] if len(panels) == 1 else np.concatenate([panel.T for panel in panels]).T


def taken(panel: Array, rows: Array) -> Array:
    if panel.shape[1] == 1:  # `take` would hand the GIL over even for a few rows
        picked: Array = panel[:, 0][rows]
        return picked[:, None]
    return panel.T.take(rows, axis=1).T if panel.flags.f_contiguous else panel.take(rows, axis=0)


def located(panels: Panels) -> Columns:
    places = []
    for panel in panels:
        address = panel.ctypes.data
        down, across = panel.strides
        places += [(address + j * across, down, panel.itemsize) for j in range(panel.shape[1])]
    return Columns(len(panels[0]), len(panels[0]) * len(places), np.array(places, np.int64))


def extremes_of(matrix: Array) -> Array:
    """(3, columns): each column's minimum, maximum and count of missing values."""
    low = down_columns(np.minimum, matrix, np.inf)
    high = down_columns(np.fmax, matrix, -np.inf)
    missing = np.zeros(len(low))
    if len(incomplete := np.flatnonzero(np.isnan(low))):
        low = down_columns(np.fmin, matrix, np.inf)
        missing[incomplete] = [np.count_nonzero(np.isnan(matrix[:, j])) for j in incomplete]
    return np.array([low, high, missing], dtype=np.float64)


def down_columns(reduction: np.ufunc, panel: Array, start: float) -> Array:
    whole = len(panel) // 64 * 64
    width = panel.shape[1]
    if whole and width > 1 and panel.flags.c_contiguous:  # NumPy vectorises along rows, so make them long
        folded = reduction.reduce(panel[:whole].reshape(-1, 64 * width), axis=0).reshape(64, width)
        panel = np.concatenate([folded, panel[whole:]])
    return np.asarray(reduction.reduce(panel, axis=0, initial=start))
