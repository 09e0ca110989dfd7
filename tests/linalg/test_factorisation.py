"""Cholesky and QR against NumPy, with and without aliased columns."""

import numpy as np
import pytest

from lrpipe.linalg.factorisation import ALIASED, cholesky, from_triangle
from lrpipe.linalg.moments import triangle


@pytest.fixture(params=["cholesky", "qr"])
def factorise(request):
    if request.param == "cholesky":
        return lambda X: cholesky(X.T @ X)
    return lambda X: from_triangle(triangle([X[:9], X[9:]]), np.linalg.norm(X, axis=0), np.full(X.shape[1], ALIASED))


@pytest.fixture
def X():
    return (np.random.default_rng(0).normal(size=(50, 4)) + 2) * [1, 1e3, 1e-3, 1]


def test_it_solves_whitens_and_knows_its_condition(factorise, X):
    found, y = factorise(X), np.arange(50.0)
    np.testing.assert_allclose(found.solve(X.T @ y), np.linalg.lstsq(X, y)[0], rtol=1e-8)
    np.testing.assert_allclose((X @ found.whitener).T @ X @ found.whitener, np.eye(4), atol=1e-12)
    assert found.condition == pytest.approx(np.linalg.cond(X / np.linalg.norm(X, axis=0)), rel=0.02)


def test_columns_that_earlier_ones_determine_are_passed_over(factorise, X):
    wider = np.column_stack([X[:, :2], X[:, 0] - X[:, 1] / 1e3, np.zeros(50), X[:, 2:], 3 * X[:, 2]])
    found, y = factorise(wider), np.arange(50.0)
    assert found.kept.tolist() == [0, 1, 4, 5]
    expected = np.insert(np.linalg.lstsq(X, y)[0], [2, 2, 4], 0)
    np.testing.assert_allclose(found.solve(wider.T @ y), expected, rtol=1e-8)


def test_columns_of_zeros_have_no_coefficients():
    found = cholesky(np.zeros((2, 2)))
    assert (found.solve(np.ones(2)).tolist(), found.whitener.shape, found.condition) == ([0, 0], (2, 0), 1)
