"""Sides, folds and shuffles are seeded and uniform."""

import collections

import numpy as np

from lrpipe.kernels.sampling import FOLDS, TEST, deal, groups_of, permutation, places_by_group


def splitmix(key, salt):
    mixed = (key * 0x9E3779B97F4A7C15 + salt) % 2**64
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB % 2**64
    return mixed ^ mixed >> 31


def test_groups_come_from_splitmix64():
    hashes = [splitmix(key, 7) for key in range(17_000)]
    expected = [TEST if each >> 32 < 2**30 else (each % 2**32 * FOLDS) >> 32 for each in hashes]
    assert groups_of(np.arange(17_000), 7, 0.25).tolist() == expected


def test_a_larger_test_size_only_moves_rows_out_of_training():
    before, after = (groups_of(np.arange(5000), 1, size) for size in (0.1, 0.2))
    assert set(after[before != after]) == {TEST}


def test_every_permutation_is_as_likely():
    random = np.random.default_rng(0)
    counts = collections.Counter(tuple(permutation(3, random).tolist()) for _ in range(6000))
    assert len(counts) == 6 and all(900 < count < 1100 for count in counts.values())


def test_places_lay_the_groups_end_to_end():
    groups = groups_of(np.arange(500), 0, 0.1)
    places = places_by_group(groups, np.random.default_rng(0))
    assert sorted(places) == list(range(500))
    np.testing.assert_array_equal(groups[np.argsort(places)], np.sort(groups))


def test_a_deal_fills_each_quota_in_proportion_to_the_runs():
    sizes, quotas = np.array([10_000, 0, 30_000]), np.array([8000, 0, 32_000])
    drawn = deal(sizes, quotas, np.random.default_rng(0))
    assert (drawn.sum(axis=0).tolist(), drawn.sum(axis=1).tolist()) == (sizes.tolist(), quotas.tolist())
    np.testing.assert_allclose(drawn, np.outer(quotas, sizes) / 40_000, atol=120)
