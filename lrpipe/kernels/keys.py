"""64-bit keys for labels, and a hash table of them. Stored models and drops depend on `fill_keys`."""

import numpy as np

from lrpipe.arrays import Array
from lrpipe.kernels.jit import exact_kernel, helper

HASHED = 1 << 63  # keys from here on are hashes, and smaller ones are their own label
_ODD = 0x9E3779B97F4A7C15
_MOST_DIGITS = 18
_NEIGHBOURS = 3  # keys that differ only in so many last bits have slots side by side


@exact_kernel(2000)
def fill_keys(offsets: Array, text: Array, out: Array) -> None:
    """Label i is the bytes of `text` from `offsets[i]`. If it is a plain whole number, that is its key."""
    for i in range(len(out)):
        start, stop = offsets[i], offsets[i + 1]
        is_number = 0 < stop - start <= _MOST_DIGITS and (stop - start == 1 or text[start] != ord("0"))
        key = np.uint64(0)
        for j in range(start, stop):
            is_number = is_number and ord("0") <= text[j] <= ord("9")
            key = key * np.uint64(10) + np.uint64(text[j]) - np.uint64(ord("0"))
        if not is_number:
            key = np.uint64(stop - start)
            for j in range(start, stop):
                key = (key ^ np.uint64(text[j])) * np.uint64(_ODD)
                key ^= key >> np.uint64(29)
            key = key * np.uint64(_ODD) | np.uint64(HASHED)
        out[i] = key


@helper
def _slot(table: Array, keys: Array, key: np.uint64) -> np.uint64:
    """That of this key, or the empty one where it belongs."""
    mask = np.uint64(len(table) - 1)
    mixed = (key >> np.uint64(_NEIGHBOURS)) * np.uint64(_ODD)
    slot = ((mixed >> np.uint64(32) << np.uint64(_NEIGHBOURS)) + key) & mask
    while table[slot] >= 0 and keys[table[slot]] != key:
        slot = (slot + np.uint64(2**_NEIGHBOURS + 1)) & mask
    return slot


@exact_kernel(2000)
def fill_table(keys: Array, table: Array) -> None:
    """`table` is all -1, and its length is a power of two above that of the distinct `keys`."""
    for i in range(len(keys)):
        table[_slot(table, keys, keys[i])] = i


@exact_kernel(2000)
def look_up(wanted: Array, keys: Array, table: Array, out: Array) -> None:
    """The place of each among `keys`, or -1."""
    for i in range(len(wanted)):
        out[i] = table[_slot(table, keys, wanted[i])]


@exact_kernel(2000)
def add_rows_at(rows: Array, places: Array, out: Array) -> None:
    for i in range(len(places)):
        for j in range(rows.shape[1]):
            out[places[i], j] += rows[i, j]


@exact_kernel(2000)
def subtract_rows_at(places: Array, rows: Array, out: Array) -> None:
    """Row i of `out` loses the row of `rows` at place i."""
    for i in range(len(places)):
        for j in range(rows.shape[1]):
            out[i, j] -= rows[places[i], j]


@exact_kernel(0)
def number_in_order(offsets: Array, table: Array, codes: Array, firsts: Array) -> int:
    """Number the distinct `offsets` into `table`, which is all 0, and count them. `firsts` gets their first rows."""
    count = 0
    for i in range(len(offsets)):
        if table[offsets[i]] == 0:
            firsts[count] = i
            count += 1
            table[offsets[i]] = count
        codes[i] = table[offsets[i]] - 1
    return count
