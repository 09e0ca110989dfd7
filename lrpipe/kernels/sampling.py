"""Seeded choices: each row's side and fold, and the two halves of an out-of-core shuffle."""

import numpy as np
import xxhash

from lrpipe.arrays import Array
from lrpipe.kernels.jit import exact_kernel

FOLDS = 5
TEST = FOLDS  # a row's group is its fold, or this if it is held out
GROUPS = FOLDS + 1


def hash_text(text: str, seed: int = 0) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace"), seed)


def groups_of(keys: Array, salt: int, test_size: float) -> Array:
    """The group of each 64-bit key, by the SplitMix64 finaliser.

    Stored workspaces depend on this function. The side comes from the high half of the hash and
    the fold from the low half, so a change of `test_size` moves as few rows as it can.
    """
    groups = np.empty(len(keys), np.uint8)
    for start in range(0, len(keys), 16_384):  # slices keep the temporaries in the cache
        mixed = keys[start : start + 16_384].astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(salt)
        for bits, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            mixed ^= mixed >> np.uint64(bits)
            mixed *= np.uint64(multiplier)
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
