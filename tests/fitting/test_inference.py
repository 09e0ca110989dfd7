"""Coefficients, errors and intervals against statsmodels; penalties against scikit-learn."""

import msgspec
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from helpers import assert_same, run, table, write
from sklearn.linear_model import ElasticNet, Ridge

import lrpipe


@pytest.fixture
def frame():
    frame, random = table(900), np.random.default_rng(1)
    frame["y"] += random.standard_normal(900) * frame.a.abs()
    frame["w"], frame["site"] = random.uniform(0.2, 3, 900), random.integers(0, 40, 900)
    frame["h"], frame["k"] = random.choice(["u", "v"], 900), random.choice([2, 10, 7], 900)
    write(frame[:200], "data/1.csv"), write(frame[200:650], "data/2.parquet"), write(frame[650:], "data/3.csv")
    return frame


@pytest.mark.parametrize("copies", [1, 160], ids=["by QR", "by moments"])
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("errors", ["classical", "robust", "clustered"])
def test_summary_and_intervals_match_statsmodels(frame, errors, weights, copies):
    if copies > 1:
        frame = pd.concat([frame] * copies, ignore_index=True)
        write(frame[900:], "data/4.parquet")
    ours, theirs = {
        "classical": ({}, {}),
        "robust": ({"errors": "robust"}, {"cov_type": "HC1"}),
        "clustered": ({"cluster": "site"}, {"cov_type": "cluster", "cov_kwds": {"groups": frame.site}}),
    }[errors]
    model = lrpipe.fit("data", formula="y ~ a + b + g", weights=weights, **ours)
    truth = smf.wls("y ~ a + b + g", frame, weights=frame.w if weights else 1.0).fit(use_t=True, **theirs)
    found = model.table().to_pandas().set_index("term").loc[truth.params.index]
    expected = [truth.params, truth.bse, truth.tvalues, *truth.conf_int().T.values]
    np.testing.assert_allclose(found[["estimate", "std_error", "t", "lower", "upper"]].T, expected, rtol=1e-9)
    np.testing.assert_allclose(found.p, truth.pvalues, rtol=1e-6, atol=1e-300)
    result = model.to_dict()
    np.testing.assert_allclose(
        [result[name] for name in ("r2", "adjusted_r2", "f_statistic", "aic", "bic")],
        [truth.rsquared, truth.rsquared_adj, truth.fvalue, truth.aic, truth.bic],
        rtol=1e-9,
    )
    interval = truth.get_prediction(frame[:50]).summary_frame(0.1)[["mean", "obs_ci_lower", "obs_ci_upper"]]
    if errors != "classical":  # this noise grows with a, so an interval of one width would be wrong
        assert model.predict_interval(frame[:50], 0.9)["lower"].null_count() == 50
        model = lrpipe.Model(msgspec.structs.replace(model.fitted, uneven_noise=""))
    np.testing.assert_allclose(model.predict_interval(frame[:50], 0.9), interval, rtol=1e-8)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ a * b",
        "y ~ a * g",
        "y ~ a:g",
        "y ~ g * h",
        "y ~ g:h",
        "y ~ g:h - 1",
        "y ~ g + h + a - 1",
        "y ~ a + b - 1",
        "y ~ g * h * a",
        "y ~ C(k) + I(a ** 2) + I(a / b)",
        "y ~ (a + b + g) ** 2",
        "y ~ g / a",
        "np.log(b) ~ np.sqrt(w) + np.log1p(site) + abs(a) + np.clip(y, -5, 5)",
    ],
)
def test_formulas_match_statsmodels(frame, formula):
    model, truth = lrpipe.fit("data", formula=formula), smf.ols(formula, frame).fit()
    assert_same(model, truth.params.to_dict())
    assert_same(model.std_errors, truth.bse.to_dict())
    assert (model.fitted.r2, model.fitted.inference.aic) == pytest.approx((truth.rsquared, truth.aic))
    assert model.fitted.inference.f_statistic == pytest.approx(truth.fvalue)
    np.testing.assert_allclose(model.predict(frame), truth.fittedvalues, rtol=1e-8, atol=1e-9)


def test_missing_values_get_the_mean_and_an_indicator(frame):
    frame.loc[frame.index % 7 == 0, "a"], frame.loc[frame.index % 11 == 0, "g"] = np.nan, None
    frame.loc[:4, "y"] = np.nan
    write(frame[:5], "gaps/0.csv"), write(frame[5:300], "gaps/1.csv"), write(frame[300:], "gaps/2.parquet")
    model = lrpipe.fit("gaps", target="y", features="a,g")
    known = frame.dropna(subset="y")
    filled = known.assign(a=known.a.fillna(known.a.mean()), gap=known.a.isna() * 1.0, g=known.g.fillna("zz"))
    truth = smf.ols("y ~ a + gap + g", filled).fit()
    assert_same(model, truth.params.rename({"gap": "a[missing]", "g[T.zz]": "g[T.(missing)]"}).to_dict())
    assert model.fitted.dropped == {"no target": 5}
    dropped = lrpipe.fit("gaps", target="y", features="a,g", missing="drop")
    assert_same(dropped, smf.ols("y ~ a + g", frame).fit().params.to_dict())
    with pytest.raises(lrpipe.InputError, match=r'1.csv, line 8, column "g": the value is missing'):
        lrpipe.fit("gaps/1.csv", target="y", features="g", missing="error")


def test_importance_is_the_loss_from_dropping_a_feature(frame):
    full = smf.ols("y ~ a + b + g", frame).fit().ssr
    expected = {name: (smf.ols(f"y ~ a + b + g - {name}", frame).fit().ssr - full) / 900 for name in "abg"}
    assert lrpipe.fit(frame, formula="y ~ a + b + g").fitted.importance == pytest.approx(expected)


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize(("alpha", "l1_ratio"), [(0.3, 1.0), (0.01, 1.0), (0.2, 0.5), (2.0, 0.0)])
def test_penalties_match_elastic_net(frame, alpha, l1_ratio, standardize):
    options = {"alpha": alpha, "l1_ratio": l1_ratio, "standardize": standardize}
    model = lrpipe.fit("data", target="y", features="a,b,k,g", weights="w", **options)
    X = pd.get_dummies(frame[["a", "b", "k", "g"]], dtype=float).to_numpy()
    scale = np.sqrt(np.cov(X.T, aweights=frame.w, ddof=0).diagonal()) if standardize else 1
    peer = (
        ElasticNet(alpha=alpha, l1_ratio=l1_ratio, tol=1e-14, max_iter=10**6)
        if l1_ratio
        else Ridge(alpha * frame.w.sum())
    )
    peer.fit(X / scale, frame.y, sample_weight=frame.w)
    assert list(model.coefficients) == ["Intercept", "a", "b", "k", "g[east]", "g[north]", "g[south]"]
    np.testing.assert_allclose(list(model.coefficients.values()), [peer.intercept_, *peer.coef_ / scale], atol=1e-7)
    assert model.std_errors is None


def test_alpha_auto_finds_the_sparse_truth_in_one_pass():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.standard_normal((200, 60))).add_prefix("x")
    frame["y"] = 3 * frame.x0 - 2 * frame.x1 + random.standard_normal(200)
    fitted = lrpipe.fit(write(frame, "data/a.parquet"), target="y", alpha="auto", l1_ratio=1).fitted
    assert (fitted.passes, len(fitted.path.alphas)) == (1, 100)
    assert fitted.alpha == fitted.path.alphas[np.argmin(fitted.path.cv_cost)]
    assert fitted.coefficients["x0"] == pytest.approx(3, abs=0.4)
    assert sum(value != 0 for value in fitted.coefficients.values()) < 25
    assert_same(run(target="y", alpha="auto", l1_ratio=1, test_size=0), fitted)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"solver": "sgd", "alpha": 1, "l1_ratio": 0.5}, "l1_ratio"),
        ({"solver": "cg", "errors": "robust"}, 'errors="robust"'),
        ({"alpha": 1, "cluster": "g"}, "^cluster"),
        ({"epochs": 3}, "^epochs"),
        ({"solver": "sgd", "batch_size": 4}, "batch_size"),
        ({"solver": "cg", "learning_rate": 0.1}, "learning_rate"),
        ({"l1_ratio": 1}, "l1_ratio"),
        ({"window": 3}, "^window"),
        ({"formula": "y ~ a"}, "Leave out target"),
        ({"alpha": -1}, "^alpha"),
        ({"alhpa": 1}, 'mean "alpha"'),
        ({"features": "a", "categorical": "b"}, "^categorical"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(options, named):
    with pytest.raises(lrpipe.InputError, match=named):
        lrpipe.fit(table(), target="y", **options)


def test_checks_are_silent_on_healthy_data_and_name_their_option():
    frame = table(3000, noise=0.01)
    assert lrpipe.fit(frame, target="y").fitted.checks == []
    frame = table(3000)
    frame["echo"], frame["row"], frame["store_id"] = frame.y + 0.01 * np.sin(frame.index), frame.index, frame.index % 9
    frame.loc[:1, "b"] = 1e7
    checks = " ".join(lrpipe.fit(frame, target="y").fitted.checks)
    for option in ("--exclude echo", "--where 'b <", "--exclude row", "--categorical store_id"):
        assert option in checks
