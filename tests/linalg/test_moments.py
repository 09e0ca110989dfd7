"""Moments, their merges and their changes of basis, against products of plain matrices."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from random_blocks import SEEDS, assert_close, gram_of, random_block

from lrpipe.arrays import pack, unpack
from lrpipe.linalg.block import Block, Layout
from lrpipe.linalg.labels import Labels
from lrpipe.linalg.linear import Linear
from lrpipe.linalg.moments import Moments, merge_moments, moments_of, triangle


@pytest.fixture(params=SEEDS)
def block(request):
    return random_block(request.param, 60)


def pieces(block):
    """They differ in their labels and indicators, and one is empty."""
    return [block.slice(*span).compacted() for span in ((0, 1), (1, 1), (1, 5), (5, 60))]


def test_a_merge_gives_the_moments_of_all_rows_about_their_means(block):
    merged = merge_moments([moments_of(piece, 100) for piece in pieces(block)], 100)
    assert_close(merged.gram, gram_of(merged.basis, block))
    np.testing.assert_allclose(merged.gram[0, merged.basis.numbers], 0, atol=1e-11)
    assert merged.rows == 60
    assert (merged.low[-1], merged.high[-1]) == (block.target.min(), block.target.max())
    assert_close(merged.target_mean, np.average(block.target, weights=block.weights_or_ones()))


def test_moments_over_the_limit_keep_the_sums_and_squares(block):
    merged = merge_moments([moments_of(piece, 1) for piece in pieces(block)], 1)
    gram = gram_of(merged.basis, block)
    assert merged.complete == (block.layout.factors == 0)
    assert_close([merged.sums, merged.squares], [gram[0], gram.diagonal()])


def test_roots_merge_like_products(block):
    def rooted(piece):
        moments = moments_of(piece, 100)
        rows = moments.basis.expand(piece) * np.sqrt(piece.weights_or_ones())[:, None]
        return replace(moments, root=triangle([rows]))

    merged = merge_moments([rooted(piece) for piece in pieces(block)], 100)
    assert_close(merged.root.T @ merged.root, merged.gram)


def test_moments_move_to_another_shift(block):
    moments = moments_of(block, 100)
    basis = replace(moments.basis, shift=moments.basis.shift + 3, imputed=np.arange(block.layout.features))
    assert_close(moments.on(basis).gram, gram_of(basis, block))


def test_a_discount_multiplies_every_weight(block):
    scaled = moments_of(block, 100).scaled(0.3)
    assert_close(scaled.gram, gram_of(scaled.basis, replace(block, discount=0.3)))
    assert scaled.tally[:, 0].sum() == len(block) * block.layout.factors


def test_stored_moments_come_back(block):
    moments = moments_of(block, 100)
    back = Moments.from_arrays(block.layout, unpack(bytes(pack(moments.to_arrays("m")))), "m")
    assert_close(back.gram, gram_of(back.basis, block))
    np.testing.assert_array_equal(back.tally, moments.tally)


def test_a_function_has_the_same_error_in_any_basis(block):
    moments = moments_of(block, 100)
    basis = replace(moments.basis, shift=moments.basis.shift - 2)
    theta = np.cos(np.arange(basis.size))
    squares = block.weights_or_ones() @ (basis.expand(block) @ theta) ** 2
    assert_close(Linear(basis, theta, np.zeros(block.layout.factors)).squared_error(moments), squares)


def test_a_far_origin_costs_no_digits():
    values = 1e12 + np.random.default_rng(0).normal(size=(60, 1))
    block = Block(Layout(0), (values,), np.empty((60, 0), np.int32), Labels())
    merged = merge_moments([moments_of(piece, 100) for piece in pieces(block)], 100)
    exact = sum((Fraction(value) - 10**12) ** 2 for value in values[:, 0])
    assert merged.target_squares(1e12) == pytest.approx(float(exact), rel=1e-13)
