"""Huber and quantile regression, against statsmodels, the linear programme and R."""

import numpy as np
import pandas as pd
import patsy
import pytest
import statsmodels.formula.api as smf
from helpers import assert_same, command_json, in_duckdb, table, write
from scipy import optimize, sparse
from sklearn import metrics

import lrpipe


def with_outliers(rows, seed=0):
    random = np.random.default_rng(seed)
    frame = table(rows, seed).assign(w=random.integers(1, 4, rows), site=random.integers(0, 40, rows))
    return frame.assign(y=frame.y + (random.random(rows) < 0.1) * 50 * random.exponential(size=rows))


def pinball(model, frame, share):
    return metrics.mean_pinball_loss(frame.y, model.predict(frame), alpha=share, sample_weight=frame.w)


def least_pinball(formula, frame, share):
    """By the dual of the linear programme."""
    y, X = (np.asarray(each) for each in patsy.dmatrices(formula, frame))
    bounds = np.outer(frame.w, [share - 1, share])
    found = optimize.linprog(-y[:, 0], A_eq=sparse.csr_array(X.T), b_eq=np.zeros(X.shape[1]), bounds=bounds)
    return -found.fun / frame.w.sum()


TARGETS = {
    "continuous": lambda frame: frame.y,
    "whole numbers": lambda frame: (frame.y / 5).round(),
    "mostly zero": lambda frame: (frame.y - frame.y.quantile(0.7)).clip(0),
    "often on one line": lambda frame: frame.y.where(frame.site < 15, 0.2 * frame.a + 1),
}


@pytest.mark.parametrize("rows", [400, 9000], ids=["in memory", "screened"])
@pytest.mark.parametrize("share", [0.5, 0.9])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("formula", ["y ~ a + b * g + h", "y ~ g + h"])
def test_a_quantiles_loss_is_the_linear_programmes(formula, target, share, rows, small_pilot):
    frame = with_outliers(rows).assign(y=TARGETS[target], h=np.repeat(list("abcde"), [1, 2, 7, 90, rows - 100]))
    write(frame[:150], "data/1.parquet"), write(frame[150:], "data/2.parquet")
    model = lrpipe.fit("data", formula=formula, loss="quantile", quantile=share, weights="w")
    least = least_pinball(formula, frame, share)
    assert (pinball(model, frame, share), model.fitted.score) == pytest.approx((least, least), rel=1e-9)


@pytest.mark.parametrize("rows", [400, 9000], ids=["in memory", "screened"])
def test_huber_is_statsmodels_rlm(rows, small_pilot):
    frame = with_outliers(rows).assign(h=np.repeat(list("abc"), [rows - 10, 1, 9]))
    frame.loc[::9, "a"] = np.nan
    model = lrpipe.fit(write(frame, "rows.csv"), formula="y ~ a + b * g + h", loss="huber")
    filled = frame.assign(gap=frame.a.isna() * 1.0, a=frame.a.fillna(frame.a.mean()))
    expected = smf.rlm("y ~ a + gap + b * g + h", filled).fit(conv="coefs", tol=1e-12, maxiter=500)
    assert_same(model, expected.params.rename({"gap": "a[missing]"}), 1e-7)
    assert_same(model.std_errors, expected.bse.rename({"gap": "a[missing]"}), 1e-6)
    assert model.to_dict()["scale"] == pytest.approx(expected.scale)


@pytest.mark.parametrize("rows", [400, 9000], ids=["in memory", "screened"])
def test_hubers_weights_count_rows_and_its_offset_moves_the_target(rows, small_pilot):
    frame = with_outliers(rows)
    model = lrpipe.fit(frame, formula="y ~ a + g + offset(b)", loss="huber", weights="w")
    repeated = frame.loc[frame.index.repeat(frame.w)]
    assert_same(model, smf.rlm("I(y - b) ~ a + g", repeated).fit(conv="coefs", tol=1e-12).params, 1e-7)


@pytest.mark.parametrize("loss", ["huber", "quantile"])
@pytest.mark.parametrize("rows", [300, 9000], ids=["in memory", "screened"])
def test_ridge_is_at_the_minimum_of_its_cost(loss, rows, small_pilot):
    frame = with_outliers(rows)
    model = lrpipe.fit(frame, formula="y ~ a + b + g", loss=loss, alpha=0.05)
    X = pd.get_dummies(frame[["a", "b", "g"]]).to_numpy(float)
    threshold = 1.345 * (model.fitted.scale or 0)

    def cost(beta):
        sizes = np.abs(frame.y.to_numpy() - beta[0] - X @ beta[1:])
        inside = np.minimum(sizes, threshold)
        losses = sizes / 2 if loss == "quantile" else inside * (sizes - inside / 2)
        return losses.mean() + 0.05 / 2 * np.sum((beta[1:] * X.std(axis=0)) ** 2)

    beta = np.array(list(model.coefficients.values()))
    nudges = 1e-5 * np.random.default_rng(0).standard_normal((200, len(beta))) / [1, *np.abs(X).mean(axis=0)]
    assert cost(beta) < min(cost(beta + nudge) for nudge in nudges)


@pytest.mark.parametrize("loss", ["huber", "quantile"])
def test_powers_of_a_year_an_aliased_term_and_one_absurd_target(loss, small_pilot):
    frame = with_outliers(9000).eval("year = 1980 + site").eval("t = site / 20 - 1").eval("twice = 2 * a")
    frame.loc[5, "y"] = 1e4
    plain = lrpipe.fit(frame, formula="y ~ a + t + I(t ** 2) + I(t ** 3)", loss=loss)
    frame.loc[5, "y"] = 1e12
    model = lrpipe.fit(frame, formula="y ~ a + twice + year + I(year ** 2) + I(year ** 3)", loss=loss)
    np.testing.assert_allclose(model.predict(frame), plain.predict(frame), atol=1e-5)
    assert (model.to_dict()["aliased"], model.std_errors["a"]) == (["twice"], pytest.approx(plain.std_errors["a"], 0.1))


@pytest.mark.parametrize("loss", ["huber", "quantile"])
@pytest.mark.parametrize("rows", [50, 9000], ids=["in memory", "screened"])
def test_a_perfect_fit_is_found_and_gets_no_errors(loss, rows, small_pilot):
    frame = table(rows).eval("y = 3 * a + 2")
    model = lrpipe.fit(frame, formula="y ~ a", loss=loss)
    assert (model.coefficients, model.std_errors) == (pytest.approx({"Intercept": 2, "a": 3}), None)
    assert "exactly on the fit" in model.fitted.checks[0]


@pytest.mark.parametrize("options", [{"loss": "quantile"}, {"loss": "huber", "errors": "robust"}], ids=str)
@pytest.mark.parametrize("clustered", [False, True])
def test_errors_match_the_spread_of_estimates_under_uneven_noise(options, clustered):
    random = np.random.default_rng(0)
    site = np.repeat(range(200), 5)
    fits = []
    for _ in range(50):
        x, noise = (random.standard_normal(1000)[site if clustered else ...] for _ in range(2))
        frame = pd.DataFrame({"x": x, "y": x + (0.3 + np.abs(x)) * (noise + random.normal(0, 0.3, 1000)), "site": site})
        chosen = {"loss": options["loss"], "cluster": "site"} if clustered else options
        fits.append(lrpipe.fit(frame, formula="y ~ x", **chosen))
    spread = np.sqrt(np.mean([(each.coefficients["x"] - 1) ** 2 for each in fits]))
    assert np.mean([each.std_errors["x"] for each in fits]) == pytest.approx(spread, rel=0.35)


def test_scores_intervals_sql_and_the_report():
    frame, new = with_outliers(600), with_outliers(300, 1).assign(w=1)
    options = ("--formula", "y ~ a + g", "--loss", "quantile", "--quantile", "0.8", "--report", "report.html")
    found = command_json("fit", write(frame, "rows.csv"), *options, "--out", "model.json")
    model = lrpipe.load("model.json")
    scores = command_json("evaluate", "model.json", write(new, "new.csv"))
    assert (found["loss"], scores["pinball"]) == ("quantile", pytest.approx(pinball(model, new, 0.8)))
    constant = np.full(len(new), frame.y.quantile(0.8, interpolation="midpoint"))
    assert scores["baseline"] == pytest.approx(metrics.mean_pinball_loss(new.y, constant, alpha=0.8))
    np.testing.assert_allclose(in_duckdb(model, new), model.predict(new))
    at_zero = np.asarray(model.predict_interval(new[:1].assign(a=0, g="east")))[0]
    assert at_zero[2] - at_zero[0] == pytest.approx(1.964 * model.std_errors["Intercept"], rel=1e-3)
    without = lrpipe.fit(frame, formula="y ~ g", loss="quantile", quantile=0.8)
    assert found["importance"]["a"] == pytest.approx(2 * (without.fitted.score - model.fitted.score), rel=0.2)


@pytest.mark.parametrize("options", [{"alpha": "auto"}, {"solver": "sgd"}, {"l1_ratio": 1, "alpha": 1}])
def test_what_a_loss_does_not_go_with_is_refused_by_name(options):
    with pytest.raises(lrpipe.InputError, match=f'loss="huber" does not go with {next(iter(options))}'):
        lrpipe.fit(table(), target="y", loss="huber", **options)


@pytest.mark.parametrize("rows", [60, 9000], ids=["in memory", "screened"])
def test_the_median_of_each_group_is_numpys(rows, small_pilot):
    frame = with_outliers(rows).assign(h=np.repeat(list("abc"), [2, 10, rows - 12]))
    model = lrpipe.fit(frame, formula="y ~ h", loss="quantile")
    np.testing.assert_allclose(model.predict(frame), frame.groupby("h").y.transform("median"), rtol=1e-9)


@pytest.mark.parametrize("options", [{"loss": "quantile"}, {"family": "poisson", "errors": "robust"}], ids=str)
def test_a_copy_of_long_text_gives_the_same_fit(options, small_pilot, monkeypatch):
    path = write(with_outliers(25_001).eval("y = abs(y)"), "rows.csv")
    reread = lrpipe.fit(path, formula="y ~ a + b", **options)
    monkeypatch.setattr("lrpipe.data.gathering.COPIED_ROWS", 0)
    copied = lrpipe.fit(path, formula="y ~ a + b", **options)
    assert_same(copied, reread, 1e-7)
    assert_same(copied.std_errors, reread.std_errors, 1e-6)


@pytest.mark.parametrize("rows", [300, 8000])
@pytest.mark.parametrize("loss", ["huber", "quantile"])
def test_the_size_of_a_fill_value_does_not_matter(loss, rows, small_pilot):
    frame = table(rows)
    fits = (frame.assign(y=frame.y.where(frame.index > 0, fill)) for fill in (1e5, 9.96921e36))
    assert_same(*(lrpipe.fit(each, formula="y ~ a + b", loss=loss) for each in fits), 1e-5)


def test_a_quantile_reaches_a_level_that_lies_very_far_off():
    frame = table(301).assign(y=lambda rows: rows.y + 1e12 * (rows.index < 5), g=lambda rows: rows.index < 5)
    found = lrpipe.fit(frame, formula="y ~ g", loss="quantile").predict(frame[:1])
    assert found == pytest.approx(frame.y[:5].median(), rel=1e-12)


def test_without_an_intercept_a_level_takes_the_middle_too():
    frame = pd.DataFrame({"g": list("aabb"), "y": [1, 3, 100, 200.0]})
    assert_same(lrpipe.fit(frame, formula="y ~ g - 1", loss="quantile"), {"g[a]": 2, "g[b]": 150})


def test_a_level_of_two_outliers_gets_no_robust_error_and_no_interval():
    frame = table(300)
    frame.loc[:1, ["g", "y"]] = [["rare", -500.0], ["rare", 500.0]]
    model = lrpipe.fit(frame, target="y", loss="huber", errors="robust")
    assert [name for name, error in model.std_errors.items() if error is None] == ["g[T.rare]"]
    assert model.predict_interval(frame[:3])["lower"].is_null().to_list() == [True, True, False]
