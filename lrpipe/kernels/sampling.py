"""Seeded choices: each row's hash, side and fold, and the two halves of an out-of-core shuffle."""

from typing import Any

import numpy as np
import xxhash

from lrpipe.arrays import Array
from lrpipe.kernels.jit import exact_kernel, helper

FOLDS = 5
TEST = FOLDS  # a row's group is its fold, or this if it is held out
GROUPS = FOLDS + 1


def hash_text(text: str, seed: int = 0) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace"), seed)


@helper
def _mixed(bits: np.uint64) -> np.uint64:
    """The SplitMix64 finaliser."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@helper
def _bits(value: float) -> np.uint64:
    """Of a number in float32, with one pattern for both zeros and one for every NaN."""
    single = np.float32(np.float32(value) + np.float32(0))
    return np.uint64(single.view(np.uint32) if single == single else np.uint32(0x7FC00000))


@exact_kernel(20_000)
def hash_rows(values: Array, keys: Array, target: int, out: Array) -> None:
    """`out` (2, rows) gets each row's hash, with and without its target. Its second row brings the codes' share.

    Stored sketches depend on this function.
    """
    for i in range(len(values)):
        total = out[1, i]
        for j in range(values.shape[1]):
            total += _bits(values[i, j]) * keys[j]
        out[0, i] = _mixed(total)
        out[1, i] = _mixed(total - _bits(values[i, target]) * keys[target])


def groups_of(keys: Array, salt: int, test_size: float) -> Array:
    """The group of each 64-bit key.

    Stored workspaces depend on this function. The side comes from the high half of the hash and
    the fold from the low half, so a change of `test_size` moves as few rows as it can.
    """
    groups = np.empty(len(keys), np.uint8)
    for start in range(0, len(keys), 16_384):  # slices keep the temporaries in the cache
        spread: Any = keys[start : start + 16_384].astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        mixed = _mixed(spread + np.uint64(salt))
        fold = ((mixed & np.uint64(0xFFFFFFFF)) * np.uint64(FOLDS)) >> np.uint64(32)
        groups[start : start + 16_384] = np.where(mixed >> np.uint64(32) < int(test_size * 2**32), TEST, fold)
    return groups


def permutation(count: int, random: np.random.Generator) -> Array:
    """A uniform permutation, several times faster than NumPy's own."""
    order = np.empty(count, np.int32)
    _fisher_yates(random.random(count), order)
    return order


@exact_kernel(50_000)
def _fisher_yates(uniform: Array, order: Array) -> None:
    for i in range(len(uniform)):
        j = int(uniform[i] * (i + 1))
        order[i] = order[j]
        order[j] = i


def places_by_group(groups: Array, random: np.random.Generator) -> Array:
    """Where each row goes when the groups are laid end to end, each in a uniformly random order."""
    places = np.empty(len(groups), np.int32)
    start = 0
    for group in range(GROUPS):
        members = np.flatnonzero(groups == group)
        places[members] = start + permutation(len(members), random)
        start += len(members)
    return places


def deal(sizes: Array, quotas: Array, random: np.random.Generator) -> Array:
    """(piles, runs): how many rows each pile draws from each run, when all are dealt uniformly to fill `quotas`."""
    drawn = np.zeros((len(quotas), len(sizes)), np.int64)
    left = sizes.astype(np.int64)
    for i in np.flatnonzero(quotas):
        drawn[i] = random.multivariate_hypergeometric(left, quotas[i])
        left -= drawn[i]
    return drawn
