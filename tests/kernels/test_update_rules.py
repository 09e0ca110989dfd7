"""The iterative kernels against their textbook formulas."""

import numpy as np
import pytest

from lrpipe.kernels import rls
from lrpipe.kernels.coordinate_descent import coordinate_descent
from lrpipe.kernels.likelihood import GAUSSIAN
from lrpipe.kernels.sgd import stochastic_steps
from lrpipe.online.learner import Learner
from lrpipe.options.groups import Settings


def problem(rows=40):
    random = np.random.default_rng(0)
    X = random.normal(size=(rows, 4))
    return X, X @ [2, -1, 0, 0.01] + 0.1 * random.normal(size=rows)


@pytest.mark.parametrize(("l1", "l2"), [(0.0, 0.0), (0.0, 3.0), (5.0, 0.0), (5.0, 3.0)])
def test_coordinate_descent_meets_the_conditions_of_the_optimum(l1, l2):
    X, y = problem()
    beta = np.ones(4)
    assert coordinate_descent(X.T @ X, X.T @ y, l1, l2, beta, 1e-24)
    pull = X.T @ (y - X @ beta) - l2 * beta
    np.testing.assert_allclose(pull[beta != 0], l1 * np.sign(beta[beta != 0]), atol=1e-9)
    assert (np.abs(pull[beta == 0]) <= l1).all() and (beta == 0).any() == (l1 > 0)


def descend(X, y, weights, batch, implicit, ridge):
    """Two columns are dense and two are slots. Returns theta, its total over the updates, and the costs."""
    theta, total, costs = np.zeros(4), np.zeros(4), np.empty(len(y))
    rows = np.column_stack([X[:, :2], y]), np.tile([2, 3], (len(y), 1)), X[:, 2:].copy(), np.empty(0), weights
    stochastic_steps(
        *rows, GAUSSIAN, 0.0, (1.0, 20.0, 1.0), batch, implicit, ridge, np.zeros(4), theta, 1, total, costs
    )
    return theta, total, costs


@pytest.mark.parametrize("batch", [1, 7])
def test_explicit_steps_follow_the_gradient_of_each_batch(batch):
    X, y = problem()
    weights, ridge = np.linspace(0.5, 2, len(y)), np.full(4, 0.1)
    theta, total, costs = np.zeros(4), np.zeros(4), []
    for t, start in enumerate(range(0, len(y), batch)):
        rows = slice(start, start + batch)
        residuals = X[rows] @ theta - y[rows]
        costs.extend(weights[rows] * residuals**2 / 2)
        theta = theta - (weights[rows] * residuals @ X[rows] / len(residuals) + ridge * theta) / (20 + t)
        total += theta
    for found, expected in zip(descend(X, y, weights, batch, 0.0, ridge), (theta, total, costs)):
        np.testing.assert_allclose(found, expected, rtol=1e-10)


def test_an_implicit_step_takes_the_gradient_where_it_lands():
    X, y = problem()
    theta = np.zeros(4)
    for t, (row, target) in enumerate(zip(X, y)):
        theta = np.linalg.solve((20 + t) * np.eye(4) + np.outer(row, row), (20 + t) * theta + row * target)
    np.testing.assert_allclose(descend(X, y, np.ones(1), 1, 1.0, np.empty(0))[0], theta, rtol=1e-10)


def learn(kernel, X, y):
    learner = Learner(Settings.of({"half_life": 1e300}))
    slots = np.tile([learner.slot((str(j), None), True) for j in range(X.shape[1])], (len(y), 1))
    values = np.column_stack([X, y])
    kernel(values, slots, np.empty(0), learner.core_cells, learner.term_cells)
    return learner, values[:, -1]


def test_recursive_least_squares_predicts_as_a_ridge_fit_to_the_earlier_rows():
    X, y = problem()
    rows = np.column_stack([np.ones(len(y)), X - X[0]])
    prior = np.diag([1e-12, *rls.PRIOR * rows[1, 1:] ** 2])
    beta = np.linalg.solve(rows[:-1].T @ rows[:-1] + prior, rows[:-1].T @ y[:-1])
    assert learn(rls.predict_and_learn, X, y)[1][-1] == pytest.approx(rows[-1] @ beta, rel=1e-8)


def test_interpreted_and_compiled_updates_leave_the_same_bits():
    random = np.random.default_rng(0)
    X = np.where(random.random((8, 110)) < 0.1, np.nan, random.normal(size=(8, 110)))
    learn(rls.predict_and_learn, *problem(2000))  # enough rows to have it compiled
    kernels = rls.predict_and_learn._function, rls.predict_and_learn.compiled
    first, second = (learn(kernel, X, np.arange(8.0))[0] for kernel in kernels)
    assert first.terms["effect"].any()
    assert (
        first.core_cells.tobytes() + first.term_cells.tobytes()
        == second.core_cells.tobytes() + second.term_cells.tobytes()
    )


def test_the_records_keep_the_layout_of_stored_states():
    vectors = ["pivot", "right", "fill", "squares", "first_square", "indicator", "is_number", "present", "row"]
    scalars = ["size", "rows", "births", "noise", "surprise", "mse", "half_life", "target_mean"]
    cells = [rls.CORE.fields[name][1] // 8 for name in vectors + scalars]
    assert cells == [*range(96 * 96, 105 * 96, 96), *range(105 * 96, 105 * 96 + 8)]
    assert rls.CORE.itemsize == 106 * 96 * 8
    assert rls.TERM.names == ("is_number", "birth", "column", "shift", "effect", "information", "low", "high")
