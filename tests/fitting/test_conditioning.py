"""Terms that are nearly determined by others, by powers or by weights, are kept wherever a model is fitted."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from helpers import cli_json, command_json, run, table, write

import lrpipe
from lrpipe import LinearRegression

QUARTIC = "y ~ year + I(year ** 2) + I(year ** 3) + I(year ** 4)"


@pytest.fixture
def years():
    """A quartic with noise 0.1. `best` has the least-squares fit, from orthogonal polynomials."""
    random = np.random.default_rng(0)
    year = random.integers(1990, 2021, 4000).astype(float)
    t = (year - 2005) / 15
    y = 1 + t - 2 * t**2 + t**3 + 9 * t**4 + random.normal(0, 0.1, len(t))
    best = np.polynomial.Legendre.fit(year, y, 4)(year)
    return pd.DataFrame({"year": year, "y": y, "best": best, "g": random.integers(0, 900, len(t))})


def powers(frame):
    return frame.year.to_numpy()[:, None] ** np.arange(1, 5)


def test_folds_and_curves_fit_the_quartic(years):
    result = cli_json("run", write(years, "data/a.csv"), "--workspace", "ws", "--formula", QUARTIC)
    assert result["cross_validation"]["rmse"] == pytest.approx(0.1, rel=0.05)
    np.testing.assert_allclose(np.sqrt(2 * np.array(result["learning_curve"]["cv_cost"][-6:])), 0.1, rtol=0.06)


def test_folds_fit_the_quartic_over_faded_drops_and_fewer_rows(years):
    years.loc[::50, "year"] = years.loc[::50, "y"] = np.nan
    write(years[:2000], "data/a.csv"), write(years[2000:], "data/b.csv")
    result = run(formula=QUARTIC, half_life=1, max_rows=3000)
    assert result["cross_validation"]["rmse"] == pytest.approx(0.1, rel=0.05)


@pytest.mark.parametrize("solver", ["batch", "cg", "sgd", "minibatch"])
def test_gradient_solvers_fit_the_quartic(years, solver):
    model = lrpipe.fit(years, formula=QUARTIC, solver=solver)
    assert (model.fitted.aliased, model.fitted.descent.converged) == ([], True)
    np.testing.assert_allclose(model.predict(years), years.best, atol=0.01)


def test_wide_data_keeps_the_quartic(years):
    fitted = lrpipe.fit(years, formula=f"{QUARTIC} + C(g)", solver="cg").fitted
    assert fitted.aliased == []
    assert fitted.rmse == pytest.approx(0.1 * np.sqrt(1 - 900 / 4000), rel=0.05)


def test_a_ridge_too_slight_to_keep_a_power_says_so(years):
    fitted = lrpipe.fit(years, formula=QUARTIC, alpha=1e-15).fitted
    assert fitted.aliased == [term for term, value in fitted.coefficients.items() if value == 0] != []


def test_the_estimator_keeps_powers_and_aliases_a_true_duplicate(years):
    X = np.c_[powers(years), years.year / 3 + 1e6]
    model = LinearRegression().fit(X, years.y)
    assert model.model_.fitted.aliased == ["x4"]
    np.testing.assert_allclose(model.predict(X), years.best, atol=1e-5)


def test_the_estimator_keeps_the_square_of_a_large_number_and_takes_one_pass_for_a_sum():
    t = np.random.default_rng(0).normal(size=(140_000, 2))
    x = 3e6 + t[:, 0]
    model = LinearRegression().fit(np.c_[x, x**2], t[:, 0] ** 2)
    assert model.coef_[1] == pytest.approx(1, rel=1e-3)
    fitted = LinearRegression().fit(np.c_[t, t.sum(axis=1)], t[:, 0] ** 2).model_.fitted
    assert (fitted.aliased, fitted.passes) == (["x2"], 1)


@pytest.mark.parametrize("batches", ["shuffled", "one for each year", "after fit"])
def test_partial_fit_keeps_powers(years, batches):
    model, keys = LinearRegression(), years.year if batches == "one for each year" else years.index % 3
    for key, batch in years.groupby(keys):
        learn = model.fit if batches == "after fit" and key == 0 else model.partial_fit
        learn(powers(batch), batch.y)
    np.testing.assert_allclose(model.predict(powers(years)), years.best, atol=1e-5)


def lopsided(rows, levels):
    frame = table(rows)
    frame = frame[frame.g.isin(["east", "north", "south"][:levels])]
    return frame.assign(w=np.where(frame.g == "east", 1e-8, 1e8), away=(frame.g != "east") * 1.0)


def test_a_baseline_of_tiny_weight_aliases_no_level():
    frame = lopsided(600, 3)
    result = command_json("fit", write(frame, "a.csv"), "--formula", "y ~ g + a + b", "--weights", "w")
    # With a term for every level the columns are nearly orthogonal, so statsmodels keeps its digits.
    truth = smf.wls("y ~ 0 + g + a + b", frame, weights=frame.w).fit(method="qr")
    contrasts = np.eye(5)
    contrasts[1:3, 0] = -1
    expected = truth.t_test(contrasts)
    assert result["aliased"] == []
    np.testing.assert_allclose(list(result["coefficients"].values()), expected.effect, rtol=1e-6)
    np.testing.assert_allclose(list(result["std_errors"].values()), expected.sd, rtol=1e-6)


@pytest.mark.parametrize("rows", [600, 220_000])
@pytest.mark.parametrize(("formula", "levels"), [("y ~ a + g", 2), ("y ~ a + g", 3), ("y ~ a + away", 2)])
def test_tiny_weights_leave_the_mean_of_their_own_rows(formula, levels, rows):
    frame = lopsided(rows, levels)
    model, light = lrpipe.fit(frame, formula=formula, weights="w"), frame[frame.g == "east"]
    assert model.fitted.aliased == []
    assert model.predict(light).mean() == pytest.approx(light.y.mean(), rel=1e-6)


def test_the_size_of_the_weights_asks_for_no_further_pass():
    frame = table().assign(light=1.0, heavy=1e9)
    light, heavy = (lrpipe.fit(frame, formula="y ~ a + b", weights=w, solver="sgd") for w in ("light", "heavy"))
    assert heavy.to_dict()["passes"] == light.to_dict()["passes"]
