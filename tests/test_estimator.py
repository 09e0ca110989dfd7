import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import SOLVERS
from sklearn import linear_model
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils.estimator_checks import parametrize_with_checks

from lrpipe import LinearRegression, LogisticRegression

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(0, 1000, (3000, 4))
Y = 7 + X @ [1, -2, 0.5, 0] + RANDOM.standard_normal(3000)
W = RANDOM.uniform(0, 2, 3000)


def truth(weights=1.0):
    roots = np.sqrt(weights * np.ones(len(X)))
    return np.linalg.lstsq(np.c_[np.ones(len(X)), X] * roots[:, None], Y * roots)[0]


@parametrize_with_checks(
    [
        LinearRegression(),
        LinearRegression(solver="cg", alpha=0.01),
        LinearRegression(family="poisson"),
        LinearRegression(loss="huber"),
        LinearRegression(loss="quantile", quantile=0.6),
        LogisticRegression(),
    ]
)
@pytest.mark.filterwarnings("ignore:No finite estimate")
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    "wrap",
    [
        np.asarray,
        lambda a: pd.DataFrame(a) if a.ndim == 2 else pd.Series(a),
        lambda a: da.from_array(a, chunks=(700, 3)[: a.ndim]),
        lambda a: zarr.array(a, chunks=(700, 3)[: a.ndim]),
    ],
    ids=["NumPy", "pandas", "Dask", "Zarr"],
)
def test_every_solver_takes_every_kind_of_array(wrap, solver, monkeypatch):
    monkeypatch.setattr("lrpipe.readers.matrix.block_rows", lambda columns: 250)
    model = LinearRegression(solver=solver).fit(wrap(X), wrap(Y), sample_weight=wrap(W))
    expected, loose = truth(W), solver in ("sgd", "minibatch")
    np.testing.assert_allclose(model.coef_, expected[1:], atol=1e-3 if loose else 1e-10)
    np.testing.assert_allclose(model.predict(wrap(X)), expected[0] + X @ expected[1:], atol=0.2 if loose else 1e-7)


def test_partial_fit_is_exact():
    model = LinearRegression()
    for start, stop in [(0, 1), (1, 3), (3, 1000), (1000, 3000)]:
        model.partial_fit(X[start:stop], Y[start:stop], W[start:stop] if start else None)
    np.testing.assert_allclose([model.intercept_, *model.coef_], truth(np.r_[1, W[1:]]), rtol=1e-8)


def test_works_in_a_pipeline_and_a_grid_search():
    pipeline = make_pipeline(PolynomialFeatures(2), LinearRegression(l1_ratio=0.5))
    search = GridSearchCV(pipeline, {"linearregression__alpha": [0, 100.0]}, cv=3).fit(X, Y + X[:, 0] ** 2 / 100)
    assert search.best_params_ == {"linearregression__alpha": 0}
    assert search.best_score_ > 0.9999


EXACTLY = {"solver": "newton-cholesky", "tol": 1e-12}


@pytest.mark.parametrize("wrap", [np.asarray, da.from_array])
def test_logistic_regression(wrap):
    labels = np.where(np.random.default_rng(1).logistic(size=3000) < (Y + 250) / 500, "yes", "no")
    expected = linear_model.LogisticRegression(C=np.inf, **EXACTLY).fit(X, labels, W)
    found = LogisticRegression().fit(wrap(X), labels, W)
    np.testing.assert_allclose(found.coef_, expected.coef_, rtol=1e-7)
    np.testing.assert_allclose(found.predict_proba(wrap(X)), expected.predict_proba(X), rtol=1e-7)
    np.testing.assert_array_equal(found.predict(wrap(X)), expected.predict(X))


def test_a_family():
    counts = np.random.default_rng(1).poisson(np.exp(Y / 1000))
    expected = linear_model.TweedieRegressor(power=1.2, alpha=0, **EXACTLY).fit(X, counts, W)
    found = LinearRegression(family="tweedie", power=1.2).fit(X, counts, W)
    np.testing.assert_allclose(found.predict(da.from_array(X)), expected.predict(X), rtol=1e-7)
    assert not hasattr(found, "partial_fit")
    with pytest.raises(ValueError, match="of y is 0. In the gamma family it must be above 0"):
        LinearRegression(family="gamma").fit(X, counts)
