"""Codes keep their meaning when they move between sets of labels."""

import pickle

import numpy as np
import polars as pl
import pytest

from lrpipe.linalg.labels import Labels, factorise


@pytest.mark.parametrize("lists", [["ab", "abc", ""], ["ba", "cb", "dca"]], ids=str)
def test_a_union_is_in_order_of_first_appearance(lists):
    many = [Labels.from_lists([list(letters)]) for letters in lists]
    union = Labels.union(many)
    assert union.to_lists() == [list(dict.fromkeys("".join(lists)))]
    for labels, letters in zip(many, lists):
        for target in (union, pickle.loads(pickle.dumps(union))):
            assert "".join(target.lists[0].gather(labels.maps_to(target)[0])) == letters


def test_recoding_marks_unknown_labels_and_leaves_further_columns():
    old = Labels.from_lists([["a", "b", "c"], ["x", "y"]])
    codes = np.array([[0, 1], [1, 0], [2, 1], [-1, 0]], np.int32)
    assert Labels.from_lists([["c", "a"]]).recode(codes, old).tolist() == [[1, 1], [-1, 0], [0, 1], [-1, 0]]


@pytest.mark.parametrize(("dtype", "low", "high"), [("i1", -128, 127), ("i4", -500, 90_000), ("u8", 2**63, 2**63 + 9)])
def test_many_integers_are_coded_in_order_of_first_appearance(dtype, low, high):
    values = np.random.default_rng(0).integers(low, high, 150_000, dtype, endpoint=True)
    codes, distinct = factorise(pl.Series(values))
    assert distinct.to_list() == list(dict.fromkeys(values.tolist()))
    np.testing.assert_array_equal(distinct.to_numpy()[codes], values)
