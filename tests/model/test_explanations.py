"""Tests, effects, importance and a target's own units, against statsmodels and refits."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from helpers import command, command_json, run, table, write
from scipy.special import expit
from sklearn import metrics

import lrpipe


def rows(count=500, seed=0):
    frame = table(count, seed)
    random = np.random.default_rng([seed, 1])
    frame = frame.assign(
        c=frame.a + random.normal(size=count), h=random.choice(list("uv"), count), site=frame.index % 30
    )
    return frame.assign(k=random.binomial(1, expit(frame.a - 3 + (frame.g == "north"))), w=random.uniform(1, 2, count))


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
@pytest.mark.parametrize("errors", ["classical", "robust", "clustered"])
def test_tests_and_the_covariance_are_statsmodels(errors, family):
    frame = rows()
    ours, theirs = {
        "classical": ({}, {}),
        "robust": ({"errors": "robust"}, {"cov_type": "HC1"}),
        "clustered": ({"cluster": "site"}, {"cov_type": "cluster", "cov_kwds": {"groups": frame.site}}),
    }[errors]
    formula = ("y" if family == "gaussian" else "k") + " ~ g + a + I(a ** 2) + c"
    model = lrpipe.fit(frame, formula=formula, family=family, **ours)
    if family == "gaussian":
        expected = smf.ols(formula, frame).fit(use_t=True, **theirs)
    else:
        glm = smf.glm(formula, frame, family=sm.families.Binomial())
        expected = glm.fit(glm.fit(tol=1e-14).params, use_t=errors == "clustered", **theirs)
    covariance = model.covariance().to_pandas().set_index("term")
    np.testing.assert_allclose(covariance, expected.cov_params().loc[covariance.index, covariance.index], rtol=1e-7)
    for text in ("a = c", "2 * g[T.north] - g[T.south] / 2 = 1 + Intercept", "I(a ** 2)"):
        test, truth = model.test(text.replace(" ** ", "**")), expected.t_test(text)
        assert [test.std_error, test.statistic] == pytest.approx([truth.sd.item(), truth.tvalue.item()], rel=1e-7)
        assert test.p == pytest.approx(truth.pvalue.item(), rel=1e-5)
    joint = {"g": "g[T.north] = g[T.south] = 0", "a": "a = 0, I(a ** 2) = 0", "a = c, c = 1, a = 1": "a = c, c = 1"}
    for text, same in joint.items():
        truth = expected.wald_test(same, scalar=True)
        assert [model.test(text).statistic, model.test(text).df] == pytest.approx([truth.statistic, 2], rel=1e-7)
        assert model.test(text).p == pytest.approx(truth.pvalue, rel=1e-4)


@pytest.mark.parametrize("formula", ["y ~ a + g + c", "y ~ a * g + g * h + a:c + c"])
def test_anova_is_of_type_two(formula):
    found = lrpipe.fit(rows(), formula=formula).anova().to_pandas().set_index("term")
    expected = sm.stats.anova_lm(smf.ols(formula, rows()).fit(), typ=2).loc[found.index]
    np.testing.assert_allclose(found, expected[["df", "F", "PR(>F)"]], rtol=1e-8)


def test_the_command_tests_and_explains():
    command("fit", write(rows().rename(columns={"c": "c, d"}), "rows.csv"), "--target", "y", "--out", "m.json")
    model = lrpipe.load("m.json")
    found = command_json("summary", "m.json", "--test", "a = `c, d`", "--anova", "--covariance", "--effect", "g")
    assert found["hypothesis"]["estimate"] == pytest.approx(found["coefficients"]["a"] - found["coefficients"]["c, d"])
    assert found["covariance"]["a"]["a"] == pytest.approx(found["std_errors"]["a"] ** 2)
    assert (found["anova"], found["effect"]) == (model.anova().to_dicts(), model.effect("g").to_dicts())
    text = command("summary", "m.json", "--test", "a = 2", "--test", "b = 0", "--anova", "--effect", "a", "--at", "b=5")
    assert "a = 2, b = 0: F " in text.stdout and "prediction" in text.stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("aa = b", 'Did you mean "a"'),
        ("a * b = 1", "not linear"),
        ("a = a", "restricts no term"),
        ("a = 1, a = 2", "contradict"),
        ("twice = 0", "no standard error"),
        ("g[T.east] = 0", "no term of the model"),
        ("__import__('os')", "no term of the model"),
    ],
)
def test_a_hypothesis_that_cannot_be_tested_is_refused(text, message):
    with pytest.raises(lrpipe.InputError, match=message):
        lrpipe.fit(rows().eval("twice = 2 * a"), formula="y ~ a + b + g + twice").test(text)


REDUCED = {
    "a + I(a ** 2) + b * g": {"a": "b * g", "b": "a + I(a ** 2) + g", "g": "a + I(a ** 2) + b"},
    "0 + g + h + a": {"g": "h + a", "h": "g + a"},
    "a + twice + c": {"a": "twice + c", "c": "a"},
    "a:g + a:h + b": {"g": "a:h + b"},
}


@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"family": "binomial"}, {"loss": "quantile"}], ids=str)
@pytest.mark.parametrize("formula", REDUCED)
def test_importance_is_the_rise_in_a_refit_without_the_column(formula, options):
    frame = rows(300).eval("twice = 2 * a")
    target = "k" if "family" in options else "y"
    model = lrpipe.fit(frame, formula=f"{target} ~ {formula}", **options)
    for column, rest in REDUCED[formula].items():
        rise = lrpipe.fit(frame, formula=f"{target} ~ {rest}", **options).fitted.score - model.fitted.score
        assert model.to_dict()["feature_importance"][column] == pytest.approx(rise, rel=1e-7, abs=1e-9)


@pytest.mark.parametrize("options", [{"alpha": 0.3}, {"alpha": 0.1, "l1_ratio": 0.7}, {"solver": "cg"}], ids=str)
def test_importance_is_that_of_the_model_as_fitted_in_any_unit(options):
    frame = rows()[["a", "b", "c", "g", "y"]].assign(a=lambda each: each.a.where(each.index % 8 > 0))
    model = lrpipe.fit(frame, target="y", **options).fitted
    rises = {name: lrpipe.fit(frame, target="y", exclude=name, **options).fitted.rmse - model.rmse for name in "abcg"}
    assert model.feature_importance == pytest.approx(rises, rel=1e-6, abs=1e-9)
    rescaled = lrpipe.fit(frame.eval("b = b * 1e6"), target="y", **options)
    assert rescaled.fitted.feature_importance == pytest.approx(rises, rel=1e-6, abs=1e-9)


@pytest.mark.parametrize("strength", [0.3, 1, 20])
def test_a_familys_importance_on_many_rows_is_close_to_a_refit(strength, small_pilot):
    frame = rows(15_000)
    frame["k"] = np.random.default_rng(5).binomial(1, expit(strength * (frame.a - 3) + (frame.b - 500) / 300))
    model = lrpipe.fit(frame, formula="k ~ a + b", family="binomial").fitted
    others = {"a": "k ~ b", "b": "k ~ a"}
    rises = {
        name: lrpipe.fit(frame, formula=rest, family="binomial").fitted.score - model.score
        for name, rest in others.items()
    }
    assert model.feature_importance == pytest.approx(rises, rel=0.05)


def test_an_effect_is_the_prediction_with_the_others_held():
    frame = rows()
    formula = "y ~ log(b) + I(b ** 2) + b:a + a + b:g + g"
    model = lrpipe.fit(frame, formula=formula)
    expected = smf.ols(formula.replace("log", "np.log"), frame).fit()
    for at in ({}, {"g": "south", "a": 1}):
        effect = model.effect("b", at=at).to_pandas()
        held = effect.assign(**{"a": frame.a.mean(), "g": frame.g.mode()[0]} | at)
        truth = expected.get_prediction(held).summary_frame()[["mean", "mean_ci_lower", "mean_ci_upper"]]
        np.testing.assert_allclose(effect[["prediction", "lower", "upper"]], truth, rtol=1e-7)
        assert (effect.b.min(), effect.b.max()) == pytest.approx((frame.b.min(), frame.b.max()))
    assert model.effect("g")["g"].to_list() == ["east", "north", "south"]
    with pytest.raises(lrpipe.InputError, match='no level "west"'):
        model.effect("b", at={"g": "west"})


def test_effects_of_derived_columns_times_and_bins_in_a_workspace():
    frame = rows().assign(t=pd.date_range("2024-01-01", periods=500, freq="h"))
    write(frame, "data/1.csv")
    run(formula="k ~ log(ratio) + C(hour(t)) + cut(a, [-9, 3, 20])", derive="ratio = b / w", family="binomial")
    model = lrpipe.load("ws")
    assert set(model.fitted.feature_importance) == {"ratio", "t", "a"}
    assert model.effect("t")["C(hour(t))"].to_list() == [str(hour) for hour in range(24)]
    logits = model.effect("ratio", [100, 100 * np.e], scale="link")["prediction"]
    assert logits[1] - logits[0] == pytest.approx(model.coefficients["log(ratio)"])
    assert model.effect("a")["prediction"].n_unique() == 2 and model.effect("a")["upper"].max() < 1


@pytest.mark.parametrize(
    ("target", "inverse"),
    [
        ("log(p)", np.exp),
        ("log1p(p)", np.expm1),
        ("log10(p / 100 + 1)", lambda z: (10**z - 1) * 100),
        ("sqrt(p)", np.square),
        ("I(p ** (1 / 3))", lambda z: z**3),
    ],
)
def test_a_transformed_target_in_its_own_units(target, inverse):
    frame = rows().assign(p=lambda each: np.exp(5 + each.a / 20 + np.random.default_rng(3).normal(0, 0.3, 500)))
    model = lrpipe.fit(write(frame, "rows.csv"), formula=f"{target} ~ a", out="m.json")
    smeared = inverse(model.predict(frame)[:, None] + model.residuals(frame)).mean(axis=1)
    command("predict", "m.json", "rows.csv", "--scale", "original", "--interval", 0.9, "--residuals", "--out", "p.csv")
    found = pd.read_csv("p.csv")
    assert found.prediction.to_numpy() == pytest.approx(smeared, rel=1e-9)
    assert found.residual.to_numpy() == pytest.approx(frame.p - smeared, rel=1e-6)
    assert found.lower.to_numpy() == pytest.approx(inverse(model.predict_interval(frame, 0.9)["lower"].to_numpy()))
    scores = (metrics.root_mean_squared_error, metrics.mean_absolute_error, metrics.r2_score)
    original = command_json("evaluate", "m.json", "rows.csv")["original"]
    assert list(original.values()) == pytest.approx([score(frame.p, smeared) for score in scores])
    assert model.effect("a", frame.a[:3])["prediction"].to_numpy() == pytest.approx(smeared[:3])


def test_a_quantile_is_only_inverted_and_other_functions_are_refused():
    model = lrpipe.fit(rows(), formula="log(b) ~ a", loss="quantile")
    assert model.predict(rows(), scale="original") == pytest.approx(np.exp(model.predict(rows())))
    with pytest.raises(lrpipe.InputError, match="cannot undo"):
        lrpipe.fit(rows(), formula="I(1 / b) ~ a").predict(rows(), scale="original")


def test_evaluate_takes_a_filter_in_place_of_the_models():
    frame = rows().assign(day=pd.date_range("2024-01-01", periods=500).strftime("%d.%m.%Y"))
    write(frame, "rows.csv")
    model = lrpipe.fit("rows.csv", formula="y ~ a + b", where="a < 3", derive="big = b > 500", out="m.json")
    kept = frame[366:].query("b > 500 and g != 'east'")
    found = command_json("evaluate", "m.json", "rows.csv", "--where", "day >= '2025-01-01' and big and g != 'east'")
    assert found["rows"] == len(kept)
    assert found["rmse"] == pytest.approx(metrics.root_mean_squared_error(kept.y, model.predict(kept)))
    assert model.evaluate(frame, where="True").rows == 500


def test_the_summary_folds_many_levels_and_keeps_the_small_terms():
    frame = rows(3000).assign(zone=lambda each: "z" + (each.index % 200).astype(str))
    frame["y"] += frame.index % 200
    model = lrpipe.fit(frame, formula="y ~ zone + c + a + g")
    terms = [line.split("  ")[0] for line in repr(model).split("\n")[3:9]]
    assert terms == ["Intercept", "zone (199 terms)", "c", "a", "g[T.north]", "g[T.south]"]
    assert "zone[T.z199]" in model.summary()
