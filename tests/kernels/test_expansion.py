"""Every kernel expands a row as `Basis.expand` does, whether it is interpreted or compiled."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from random_blocks import SEEDS, assert_close, by_column, gram_of, random_block

from lrpipe.kernels import gradient, sgd, tiles
from lrpipe.kernels.jit import Kernel
from lrpipe.linalg.basis import Basis
from lrpipe.linalg.block import Block, Layout
from lrpipe.linalg.labels import Labels
from lrpipe.linalg.linear import Linear, row_arguments
from lrpipe.linalg.moments import moments_of


@pytest.fixture(params=["interpreted", "compiled"])
def _both_ways(request, monkeypatch):
    for kernel in [*vars(tiles).values(), *vars(gradient).values()]:
        if isinstance(kernel, Kernel) and not kernel._fastmath:
            monkeypatch.setattr(kernel, "_allowance", np.inf if request.param == "interpreted" else 0)
            if request.param == "interpreted":
                monkeypatch.setattr(kernel, "compiled", None)


both_ways = pytest.mark.usefixtures("_both_ways")
seeded = pytest.mark.parametrize("seed", SEEDS)


def case(seed, rows=300):
    """A block, its basis, its expanded rows, and coefficients with -1 for the target."""
    block = random_block(seed, rows)
    basis = moments_of(block, 100).basis
    theta = np.random.default_rng(seed).normal(size=basis.size)
    theta[basis.target] = -1
    return block, basis, basis.expand(block), theta


def test_a_row_is_shifted_imputed_indicated_and_multiplied():
    layout = Layout.of(2, [False, True], weighted=True, clustered=False)
    labels = Labels.from_lists([["a", "b"], ["u", "v"]])
    basis = Basis(layout, np.array([1.0, 10, 100]), np.array([1]), labels)
    values = np.array([[3, np.nan, 105, 9, 7], [0, 14, 90, 9, -2]])
    rows = basis.expand(Block(layout, (values,), np.array([[0, 1], [1, 0]], np.int32), labels))
    assert rows.tolist() == [[1, 2, 0, 5, 1, 1, 0, 0, 7], [1, -1, 4, -10, 0, 0, 1, -2, 0]]
    assert (basis.target, basis.target_shift) == (3, 100)


@both_ways
@seeded
def test_moments_are_the_products_of_expanded_rows(seed):
    block = random_block(seed)
    moments = moments_of(block, 100)
    assert_close(moments.gram, gram_of(moments.basis, block))


@seeded
def test_the_register_kernel_gives_the_same_products(seed):
    block = random_block(seed, 4500)
    moments = moments_of(by_column(block), 100)
    assert_close(moments.gram, gram_of(moments.basis, block))


@both_ways
@seeded
def test_residuals_are_expanded_rows_times_theta(seed):
    block, basis, rows, theta = case(seed)
    linear = Linear(basis, theta, np.zeros(basis.layout.factors))
    assert_close(linear.residuals(block), rows @ theta)


def test_rows_to_predict_may_lack_the_weight_that_stands_before_the_multipliers():
    block, basis, rows, theta = case(5)
    layout = Layout.of(block.layout.features, [True, False, True], weighted=False, clustered=False)
    unweighted = replace(block, layout=layout, panels=(np.delete(block.values, block.layout.weight, axis=1),))
    assert_close(Linear(basis, theta, np.zeros(3)).residuals(unweighted), rows @ theta)


@seeded
def test_the_gradient_sums_expanded_rows(seed):
    block, basis, rows, theta = case(seed, gradient.STRIP_ROWS + 50)
    weighted = rows @ theta * block.weights_or_ones()
    sums = np.zeros(basis.size)
    squares = gradient.gradient(*row_arguments(basis, block), basis.imputed, block.weights, theta, sums)
    assert_close(sums, weighted @ rows)
    assert_close(squares, weighted @ rows @ theta)


@both_ways
@seeded
def test_the_precise_gradient_has_twice_the_digits(seed):
    block, basis, rows, theta = case(seed, 25)
    sums = np.zeros((2, basis.size))
    squares = gradient.precise_gradient(*row_arguments(basis, block), block.weights, theta, sums)
    exact = np.vectorize(lambda number: Fraction(float(number)), otypes=[object])
    unshifted = replace(basis, shift=0 * basis.shift).expand(block)
    rows = exact(unshifted)
    rows[:, basis.numbers] -= exact(basis.shift * ~np.isnan(block.values[:, : len(basis.shift)]))
    weighted = rows @ exact(theta) * exact(block.weights_or_ones())
    assert np.abs(exact(sums).sum(axis=0) - weighted @ rows).max() < 1e-25
    assert_close(squares, float(weighted @ rows @ exact(theta)))


@both_ways
@pytest.mark.parametrize("seed", [seed for seed in SEEDS if random_block(seed).layout.clustered])
def test_scores_sum_expanded_rows_by_cluster(seed):
    block, basis, rows, theta = case(seed)
    codes = np.array(block.codes[:, block.layout.cluster])
    members = np.eye(block.labels.sizes[-1])[codes].T
    sums = basis.sums_by_code(block, codes, len(members), rows @ theta)
    expected = members @ np.column_stack([rows * (rows @ theta)[:, None], np.ones(len(rows))])
    np.testing.assert_allclose(sums, expected, rtol=1e-9, atol=1e-9 * np.abs(expected).max())


@seeded
def test_rows_for_stochastic_descent_are_the_dense_columns(seed):
    block, basis, rows, _ = case(seed)
    scaling = np.arange(1.0, 1 + len(basis.shift))
    cells = np.empty((len(block), basis.dense))
    sgd.shifted_rows(block.values, basis.shift, basis.imputed, scaling, cells)
    rows[:, basis.numbers] *= scaling
    assert_close(cells, rows[:, : basis.dense])


@both_ways
@pytest.mark.parametrize("arrange", [by_column, Block.copy])
def test_a_scatter_puts_each_row_in_its_place(arrange):
    block = random_block(11)
    places = np.random.default_rng(0).permutation(len(block)).astype(np.int32)
    out = Block.blank(block.layout, len(block), "float64", block.labels)
    out.place([arrange(block.slice(0, 20)), arrange(block.slice(20, 300))], places)
    np.testing.assert_array_equal(out.values[places], block.values)
    np.testing.assert_array_equal(out.codes[places], block.codes)


@seeded
@pytest.mark.parametrize("arrange", [by_column, Block.copy])
def test_extremes_pass_over_missing_values(seed, arrange):
    block = random_block(seed)
    block.values[: tiles.TILE_ROWS + 1, 0] = np.nan
    expected = [np.nanmin(block.values, 0), np.nanmax(block.values, 0), np.isnan(block.values).sum(0)]
    np.testing.assert_array_equal(arrange(block).extremes, expected)
