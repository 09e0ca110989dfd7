"""Codes keep their meaning when they move between sets of labels."""

import pickle

import numpy as np
import pytest

from lrpipe.linalg.labels import Labels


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
