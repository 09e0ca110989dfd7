"""The families, against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from helpers import assert_same, command, command_json, in_duckdb, table, write
from scipy import special, stats
from sklearn import linear_model, metrics

import lrpipe

FAMILIES = {
    "gaussian": sm.families.Gaussian(),
    "binomial": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
    "tweedie": sm.families.Tweedie(var_power=1.3),
}


def outcomes(family, rows=3000, seed=0):
    random = np.random.default_rng(seed)
    frame = table(rows, seed).assign(w=random.integers(1, 5, rows), n=random.uniform(0.5, 2, rows))
    frame["site"] = random.integers(0, 40, rows)
    mean = frame.n * np.exp(-0.5 + 0.3 * frame.a - 0.001 * frame.b + 0.5 * (frame.g == "north"))
    draws = {
        "gaussian": np.log(mean) + random.standard_normal(rows),
        "binomial": random.binomial(frame.w, mean / (1 + mean)) / frame.w,
        "poisson": random.poisson(mean),
        "gamma": random.gamma(3, mean / 3),
        "tweedie": random.gamma(random.poisson(mean), 1.0),
    }
    return frame.assign(y=draws[family])


def reference_fit(formula, frame, family, covariance=(), **options):
    """statsmodels stops once the deviance does, and takes its errors from the step before. So it starts again."""
    model = smf.glm(formula, frame, family=FAMILIES[family], **options)
    fitted = model.fit()
    for _ in range(6):
        fitted = model.fit(start_params=fitted.params, **dict(covariance))
    return fitted


@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
@pytest.mark.parametrize("errors", ["classical", "robust", "clustered"])
@pytest.mark.parametrize("family", FAMILIES)
def test_coefficients_errors_and_deviance(family, errors):
    frame = outcomes(family)
    frame.loc[::9, "a"] = np.nan
    write(frame[:1000], "data/1.csv"), write(frame[1000:], "data/2.parquet")
    ours, theirs = {
        "classical": ({}, {}),
        "robust": ({"errors": "robust"}, {"cov_type": "HC1"}),
        "clustered": ({"cluster": "site"}, {"cov_type": "cluster", "cov_kwds": {"groups": frame.site}}),
    }[errors]
    power = 1.3 if family == "tweedie" else None
    model = lrpipe.fit(
        "data", formula="y ~ a + b * g + offset(log(n))", family=family, power=power, weights="w", **ours
    )
    mean = np.average(frame.a.dropna(), weights=frame.w[frame.a.notna()])
    filled = frame.assign(gap=frame.a.isna() * 1.0, a=frame.a.fillna(mean))
    expected = reference_fit("y ~ a + gap + b * g", filled, family, theirs, offset=np.log(frame.n), var_weights=frame.w)
    assert_same(model, expected.params.rename({"gap": "a[missing]"}), 1e-7)
    assert_same(model.std_errors, expected.bse.rename({"gap": "a[missing]"}), 1e-7)
    found = model.to_dict()
    assert (found["deviance"], found["dispersion"]) == pytest.approx((expected.deviance, expected.scale), rel=1e-7)
    assert found["null_deviance"] == pytest.approx(expected.null_deviance, rel=1e-7)
    aic = expected.aic if family == "poisson" else None
    if family == "binomial":  # as in R, the weights are trials
        aic = 2 * (len(expected.params) - stats.binom.logpmf((frame.y * frame.w).round(), frame.w, expected.mu).sum())
    assert found["aic"] == pytest.approx(aic)
    assert found["separated"] == []


@pytest.mark.parametrize("family", ["binomial", "poisson", "gamma"])
def test_predictions_intervals_scores_and_sql(family):
    frame, new = outcomes(family), outcomes(family, 500, 1)
    path = write(frame, "rows.csv")
    command("fit", path, "--formula", "y ~ a + g", "--family", family, "--offset", "log(n)", "--out", "model.json")
    model = lrpipe.load("model.json")
    fitted = reference_fit("y ~ a + g", frame, family, offset=np.log(frame.n))
    expected = fitted.get_prediction(new, offset=np.log(new.n)).summary_frame()
    bounds = expected[["mean", "mean_ci_lower", "mean_ci_upper"]]
    np.testing.assert_allclose(model.predict_interval(new), bounds, rtol=1e-4 if family == "gamma" else 1e-7)
    np.testing.assert_allclose(in_duckdb(model, new), expected["mean"])
    command("predict", "model.json", write(new, "new.csv"), "--out", "out.csv", "--scale", "link")
    np.testing.assert_allclose(pd.read_csv("out.csv").prediction, FAMILIES[family].link(expected["mean"]), atol=1e-7)
    deviance = FAMILIES[family].deviance(new.y, expected["mean"]) / len(new)
    assert command_json("evaluate", "model.json", "new.csv")["deviance"] == pytest.approx(deviance)
    assert np.isnan([*model.predict(new[:1].assign(n=np.nan)), *in_duckdb(model, new[:1].assign(n=np.nan))]).all()


@pytest.mark.parametrize("labels", [(0, 1), (False, True), ("no", "yes"), ("kept", "lost")])
def test_a_binomial_target_in_any_form(labels):
    frame = outcomes("binomial").assign(y=lambda rows: (rows.y > 0.5) * 1)
    path = write(frame.assign(y=np.array(labels)[frame.y]), "rows.csv")
    model = lrpipe.fit(path, formula="y ~ a + g", family="binomial", report="report.html")
    assert_same(model, reference_fit("y ~ a + g", frame, "binomial").params, 1e-8)
    assert ("y = lost" in model.summary()) == (labels[1] == "lost")
    chances = model.predict(path)
    scores = model.evaluate(path)
    assert (scores.log_loss, scores.brier) == pytest.approx(
        (metrics.log_loss(frame.y, chances), metrics.brier_score_loss(frame.y, chances))
    )
    assert scores.auc == pytest.approx(metrics.roc_auc_score(frame.y, chances), abs=1e-5)


@pytest.mark.parametrize("level", ["east", "south"], ids=["baseline", "another"])
@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_a_level_without_events_is_named_and_spoils_nothing(family, level):
    frame = outcomes(family)
    frame.loc[frame.g == level, "y"] = 0
    model = lrpipe.fit(frame, formula="y ~ a + b + g", family=family)
    others = frame[frame.g != level]
    expected = reference_fit("y ~ a + b + g", others, family)
    terms = {"east": ["Intercept", "g[T.north]", "g[T.south]"], "south": ["g[T.south]"]}[level]
    assert model.to_dict()["separated"] == terms == [name for name, error in model.std_errors.items() if error is None]
    for name in ("a", "b"):
        assert (model.coefficients[name], model.std_errors[name]) == pytest.approx(
            (expected.params[name], expected.bse[name])
        )
    np.testing.assert_allclose(model.predict(others), expected.fittedvalues, rtol=1e-6)
    assert 0 < model.predict(frame[frame.g == level]).max() < 1e-7
    alone = lrpipe.fit(others, formula="y ~ a + b + g", family=family)
    new = frame[:5].assign(g="new")
    np.testing.assert_allclose(model.predict(new), alone.predict(new), rtol=1e-6)


def test_the_slope_of_a_level_without_events_is_separated_too():
    frame = outcomes("binomial", 600).assign(y=lambda rows: rows.y * (rows.g != "south"))
    model = lrpipe.fit(frame, formula="y ~ a * g", family="binomial", errors="robust")
    assert model.to_dict()["separated"] == ["g[T.south]", "a:g[T.south]"]


@pytest.mark.parametrize("family", ["poisson", "tweedie"])
@pytest.mark.parametrize("rows", [10, 500])
def test_one_event_at_the_end_of_a_feature_is_separation(family, rows):
    frame = pd.DataFrame({"x": range(rows), "y": [0] * (rows - 1) + [5]})
    found = lrpipe.fit(frame, formula="y ~ x", family=family).to_dict()
    assert (found["separated"], found["aliased"]) == (["Intercept", "x"], [])


def test_an_aliased_term_takes_no_share_of_the_effect():
    frame = outcomes("gamma", 600).eval("twice = 2 * a").eval("h = g == 'north'")
    model = lrpipe.fit(frame, formula="y ~ a + twice + g + C(h)", family="gamma")
    expected = reference_fit("y ~ a + g", frame, "gamma").params.to_dict()
    assert model.coefficients == pytest.approx(expected | {"twice": 0, "C(h)[T.True]": 0}, rel=1e-7)


@pytest.mark.parametrize("family", ["poisson", "gamma", "tweedie"])
def test_the_targets_unit_moves_only_the_intercept(family):
    frames = outcomes(family, 600), outcomes(family, 600).eval("y = y * 1e15")
    small, large = (lrpipe.fit(frame, formula="y ~ a + g", family=family) for frame in frames)
    np.testing.assert_allclose(large.predict(frames[0]), 1e15 * small.predict(frames[0]), rtol=1e-9)
    assert large.evaluate(frames[1]).baseline_rmse == pytest.approx(frames[1].y.std(ddof=0))
    assert ("--errors robust" in " ".join(large.fitted.checks)) == (family == "poisson")


def test_an_exposure_without_its_logarithm_is_refused():
    with pytest.raises(lrpipe.InputError, match=r"write log\(days\)"):
        lrpipe.fit(outcomes("poisson").eval("days = n * 100"), formula="y ~ a", family="poisson", offset="days")


def test_na_among_two_labels_is_missing_and_one_label_has_no_r2():
    frame = table().assign(y=np.resize(["kept", "lost", "lost", "NA"], 600))
    model = lrpipe.fit(write(frame, "rows.csv"), formula="y ~ a", family="binomial")
    assert model.to_dict()["dropped"] == {"no target": 150}
    assert model.evaluate(frame[frame.y == "lost"]).r2 is None


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_a_penalised_logistic_fit(l1_ratio):
    frame = outcomes("binomial", 1000).assign(y=lambda rows: (rows.y > 0.5) & (rows.g != "south"))
    model = lrpipe.fit(
        frame, formula="y ~ a + b + n + g", family="binomial", weights="w", alpha=0.02, l1_ratio=l1_ratio
    )
    X = pd.get_dummies(frame[["a", "b", "n", "g"]]).to_numpy(float)
    spreads = np.sqrt(np.cov(X.T, aweights=frame.w, ddof=0).diagonal())
    X = (X - X.mean(axis=0)) / spreads
    exactly = {"solver": "saga", "tol": 1e-11, "max_iter": 10_000, "random_state": 0}
    expected = linear_model.LogisticRegression(C=1 / (0.02 * frame.w.sum()), l1_ratio=l1_ratio, **exactly)
    chances = expected.fit(X, frame.y, frame.w).predict_proba(X)[:, 1]
    found = np.array(list(model.coefficients.values())[1:])
    np.testing.assert_allclose(found * spreads, expected.coef_[0], atol=1e-7)
    np.testing.assert_array_equal(found == 0, expected.coef_[0] == 0)
    np.testing.assert_allclose(model.predict(frame), chances, atol=1e-7)
    deviance = 2 * metrics.log_loss(frame.y, chances, sample_weight=frame.w, normalize=False)
    assert model.to_dict()["deviance"] == pytest.approx(deviance)


@pytest.mark.parametrize(("family", "power"), [("poisson", 1), ("gamma", 2), ("tweedie", 1.5)])
def test_ridge_in_the_columns_own_units(family, power):
    frame = outcomes(family)
    model = lrpipe.fit(frame, formula="y ~ a + g", family=family, alpha=0.3, standardize=False, report="report.html")
    X = pd.get_dummies(frame[["a", "g"]])
    expected = linear_model.TweedieRegressor(power=power, alpha=0.3, solver="newton-cholesky", tol=1e-12).fit(
        X, frame.y
    )
    np.testing.assert_allclose(list(model.coefficients.values()), [expected.intercept_, *expected.coef_], atol=1e-8)


def test_complete_separation_is_named():
    frame = table().eval("y = a > 3")
    model = lrpipe.fit(frame, formula="y ~ a", family="binomial")
    assert model.to_dict()["separated"] == ["Intercept", "a"]
    np.testing.assert_allclose(model.predict(frame), frame.y, atol=1e-6)


def test_rare_events_large_counts_and_powers_of_a_year():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"year": random.integers(1990, 2020, 60_000), "x": random.standard_normal(60_000)})
    frame["t"] = (frame.year - 2005) / 10
    frame["rare"] = random.random(60_000) < 3e-4 * np.exp(frame.x)
    frame["count"] = random.poisson(1e7 * np.exp(frame.t - 0.3 * frame.t**3 + 2 * frame.x))
    model = lrpipe.fit(frame, formula="rare ~ x", family="binomial")
    assert_same(model, reference_fit("I(rare * 1) ~ x", frame, "binomial").params, 1e-7)
    model = lrpipe.fit(frame, formula="count ~ x + year + I(year ** 2) + I(year ** 3)", family="poisson")
    expected = reference_fit("count ~ x + t + I(t ** 2) + I(t ** 3)", frame, "poisson")
    np.testing.assert_allclose(model.predict(frame), expected.fittedvalues, rtol=1e-6)
    assert model.std_errors["x"] == pytest.approx(expected.bse["x"], rel=1e-6)


@pytest.mark.parametrize(
    ("family", "values", "message"),
    [
        ("binomial", [0, 1, 2], 'rows.csv, line 4, column "y": 2 is not from 0 to 1'),
        ("poisson", [0, 1, -1], "line 4.*-1 is not 0 or more"),
        ("gamma", [1, 2, 0], "line 4.*0 is not above 0"),
        ("binomial", ["a", "b", "c"], '"y" has a, b, c. Name the event'),
        ("poisson", [0], '"y" is 0 in every row'),
    ],
)
def test_a_target_outside_the_family_is_refused(family, values, message):
    with pytest.raises(lrpipe.InputError, match=message):
        lrpipe.fit(write(table().assign(y=np.resize(values, 600)), "rows.csv"), target="y", family=family)


def test_a_third_label_past_the_sample_is_refused():
    labels = [*np.resize(["kept", "lost"], 29_999), "moved"]
    with pytest.raises(lrpipe.InputError, match='row 30000, column "y": "moved" is a third label'):
        lrpipe.fit(write(table(30_000).assign(y=labels), "rows.parquet"), target="y", family="binomial")


@pytest.mark.parametrize(("family", "advice"), [("binomial", "--family binomial"), ("poisson", "--family poisson")])
def test_least_squares_offers_the_family(family, advice):
    frame = outcomes(family).assign(y=lambda rows: rows.y.round())
    assert advice in lrpipe.fit(frame, formula="y ~ a").fitted.checks[0]


@pytest.mark.parametrize("options", [{"loss": "huber"}, {"power": 1.2}, {"quantile": 0.2}])
def test_what_a_family_does_not_go_with_is_refused_by_name(options):
    with pytest.raises(lrpipe.InputError, match=next(iter(options))):
        lrpipe.fit(outcomes("poisson"), target="y", family="poisson", **options)


@pytest.mark.parametrize("family", ["binomial", "poisson", "tweedie"])
def test_more_rows_than_the_pilot_take_few_passes(family, small_pilot):
    frame = outcomes(family, 30_000)
    frame.loc[:2, "g"] = "absent"  # the baseline, which has no event
    frame.loc[3:6, "g"] = "rare"
    frame.loc[:6, "y"] = [0, 0, 0, 1, 0, 0, 1]
    options = {"formula": "y ~ a + b + g + offset(log(n))", "family": family, "weights": "w"}
    model = lrpipe.fit(write(frame, "rows.parquet"), power=1.3 if family == "tweedie" else None, **options)
    others = frame[3:]
    expected = reference_fit("y ~ a + b + g", others, family, offset=np.log(others.n), var_weights=others.w)
    np.testing.assert_allclose(model.predict(others), expected.fittedvalues, rtol=1e-8)
    found = model.to_dict()
    assert found["std_errors"]["a"] == pytest.approx(expected.bse["a"], rel=1e-4 if family == "tweedie" else 1e-7)
    assert found["deviance"] == pytest.approx(expected.deviance)
    assert (len(found["separated"]), found["aliased"], found["passes"] <= 8) == (5, [], True)


@pytest.mark.parametrize("solver", ["batch", "cg", "sgd", "minibatch"])
@pytest.mark.parametrize("family", FAMILIES)
def test_untuned_descent_comes_close_to_the_optimal_deviance(family, solver):
    frame = outcomes(family, 20_000)
    options = {"formula": "y ~ a + b + g + offset(log(n))", "family": family, "weights": "w"}
    exact, model = (lrpipe.fit(frame, solver=name, **options).fitted for name in ("exact", solver))
    assert model.deviance == pytest.approx(exact.deviance, rel=1e-10 if solver in ("batch", "cg") else 1e-3)
    assert (model.descent.converged, model.descent.finishing_steps) == (True, 0)
    last = np.mean(model.descent.monitor_cost[-1 if solver in ("batch", "cg") else -10 :])
    assert last == pytest.approx(exact.deviance / frame.w.sum() / 2, rel=0.1)


def test_a_given_rate_takes_the_textbooks_logistic_steps():
    frame = outcomes("binomial", 600).assign(y=lambda rows: (rows.y > 0.5) * 1.0)
    X = sm.add_constant(stats.zscore(frame[["a", "b"]].to_numpy()))
    theta = np.zeros(3)
    for _ in range(7):
        theta -= 0.5 * X.T @ (special.expit(X @ theta) - frame.y) / len(X)
    model = lrpipe.fit(frame, formula="y ~ a + b", family="binomial", solver="batch", learning_rate=0.5, epochs=7)
    np.testing.assert_allclose(model.predict(frame), special.expit(X @ theta))
    assert not model.to_dict()["converged"]


@pytest.mark.parametrize("alpha", [0, 1e-3])
def test_more_levels_than_the_moments_hold(alpha):
    frame = outcomes("poisson", 8000).assign(h=np.random.default_rng(0).integers(0, 850, 8000).astype(str))
    options = {"formula": "y ~ a + g + C(h)", "family": "poisson", "alpha": alpha}
    exact, wide = (lrpipe.fit(frame, solver=solver, **options) for solver in ("exact", "cg"))
    np.testing.assert_allclose(wide.predict(frame), exact.predict(frame), rtol=1e-3, atol=1e-9)
    assert wide.fitted.deviance == pytest.approx(exact.fitted.deviance, rel=1e-7)
    assert (wide.fitted.separated, wide.fitted.descent.converged) == (exact.fitted.separated, True)


@pytest.mark.parametrize("rows", [600, 30_000], ids=["refits", "expansions"])
def test_alpha_auto_is_about_as_good_as_the_best_on_new_rows(rows):
    random = np.random.default_rng(0)
    X = random.standard_normal((rows + 40_000, 30))
    frame = pd.DataFrame(X).add_prefix("x").assign(y=random.random(len(X)) < special.expit(X[:, 0] - X[:, 1] / 2))
    options = {"target": "y", "family": "binomial", "l1_ratio": 1}
    model = lrpipe.fit(frame[:rows], alpha="auto", **options)
    chosen = model.fitted.alpha
    same, *others = (lrpipe.fit(frame[:rows], alpha=chosen * factor, **options) for factor in (1, 0.05, 8))
    assert_same(model, same, 1e-7)
    assert model.evaluate(frame[rows:]).log_loss < min(each.evaluate(frame[rows:]).log_loss for each in others)


def test_a_separated_baseline_among_many_rare_levels(reference):
    frame = pd.read_parquet(reference / "real/taxi/green_tripdata_2023-01.parquet").query("fare_amount > 0")
    formula = "I(tip_amount > 0) ~ log(fare_amount) + C(PULocationID) + passenger_count"
    model = lrpipe.fit(frame, formula=formula, family="binomial")
    assert model.fitted.deviance == pytest.approx(82_713.14, abs=0.01)  # as statsmodels has it


def test_the_rows_of_a_separated_baseline_change_no_error_or_interval_of_the_others():
    frame = outcomes("tweedie", 900)
    frame.loc[frame.g == "east", "y"] = 0.0
    others = frame[frame.g != "east"]
    whole, part = (lrpipe.fit(rows, formula="y ~ a + g", family="tweedie") for rows in (frame, others))
    assert whole.std_errors["a"] == pytest.approx(part.std_errors["a"], rel=1e-6)
    assert whole.predict_interval(others).to_numpy() == pytest.approx(part.predict_interval(others).to_numpy(), 1e-3)
    assert whole.predict_interval(frame)["lower"].is_null().to_list() == list(frame.g == "east")
    claim = frame[frame.g == "east"][:1]
    assert whole.predict(claim) < 1e-4
    assert whole.evaluate(pd.concat([frame, claim.assign(y=1.0)])).deviance < 5 * whole.evaluate(frame).deviance


@pytest.mark.parametrize(("exact_rows", "tolerance"), [(10_000, 1e-12), (100, 5e-4)])
def test_the_auc_of_predictions_that_a_wild_value_has_pressed_together(exact_rows, tolerance, monkeypatch):
    monkeypatch.setattr("lrpipe.fitting.scores.EXACT_ROWS", exact_rows)
    frame = outcomes("poisson").assign(y=lambda rows: (rows.y > 0) * 1)
    frame.loc[:1, ["a", "y"]] = [[1e6, 0], [2e6, 1]]
    model = lrpipe.fit(frame, formula="y ~ a", family="binomial")
    assert model.evaluate(frame).auc == pytest.approx(
        metrics.roc_auc_score(frame.y, model.predict(frame)), abs=tolerance
    )
