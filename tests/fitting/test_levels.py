"""Levels that no row uses cost nothing, and those that the clusters cannot judge get no standard error."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from helpers import assert_same, command_json, run, stored, table, write

import lrpipe

FORMULA = "y ~ a + C(store)"


@pytest.fixture
def stores():
    random = np.random.default_rng(0)
    store, a = random.permutation(np.arange(60_000) % 5000), random.normal(size=60_000)
    return pd.DataFrame({"store": store, "a": a, "y": 2 * a + store % 7 + random.normal(size=60_000)})


@pytest.mark.parametrize("options", [(), ("--solver", "exact", "--memory", "500MB")], ids=str)
def test_a_filter_that_leaves_few_levels_gives_an_exact_fit(stores, options):
    result = command_json("fit", write(stores, "a.csv"), "--formula", FORMULA, "--where", "store < 20", *options)
    truth = smf.ols(FORMULA, stores[stores.store < 20]).fit()
    assert_same(result["coefficients"], truth.params.to_dict())
    assert_same(result["std_errors"], truth.bse.to_dict())


def test_a_run_counts_only_the_levels_that_its_filter_leaves(stores):
    for i, rows in stores.groupby(stores.store // 250):  # each file has few labels, but all have many
        write(rows, f"data/{i}.parquet")
    model = run(formula=FORMULA, where="store % 250 == 0", test_size=0)["model"]
    truth = smf.ols(FORMULA, stores[stores.store % 250 == 0]).fit()
    assert len(stored()) == 240
    assert_same(model["std_errors"], truth.bse.to_dict())


def test_levels_without_a_target_do_not_count(stores):
    frame = stores.assign(store=stores.store.astype(str).astype("category"), y=stores.y.where(stores.store < 10))
    truth = smf.ols(FORMULA, stores[stores.store < 10]).fit(cov_type="HC1")
    assert_same(lrpipe.fit(frame, formula=FORMULA, errors="robust").std_errors, truth.bse.to_dict())


def test_the_clusters_own_levels_get_no_standard_error():
    result = command_json("fit", write(table(), "a.csv"), "--formula", "y ~ g", "--cluster", "g")
    assert list(result["std_errors"].values()) == [None] * 3
    assert result["f_statistic"] is None
    assert "single clusters of g" in result["checks"][0]


def test_a_slope_beside_the_clusters_levels_keeps_its_error():
    frame = table().assign(site=np.arange(600) % 30)
    model = lrpipe.fit(frame, formula="y ~ a + C(site)", cluster="site")
    truth = smf.ols("y ~ a + C(site)", frame).fit(cov_type="cluster", cov_kwds={"groups": frame.site})
    known = {term: error for term, error in model.std_errors.items() if error is not None}
    assert known == pytest.approx({"a": truth.bse["a"]})
    assert "Check: No standard error" in model.summary()


def test_a_dummy_for_one_of_two_clusters_gets_no_standard_error():
    frame = table().assign(treated=np.arange(600) % 2, site=np.arange(600) % 2)
    assert lrpipe.fit(frame, formula="y ~ treated", cluster="site").std_errors["treated"] is None


def test_a_row_that_is_fitted_exactly_gives_no_robust_error():
    frame = table()
    frame.loc[0, "g"] = "alone"
    fitted = lrpipe.fit(frame, formula="y ~ g", errors="robust").fitted
    assert [term for term, error in fitted.std_errors.items() if error is None] == ["Intercept"]
    assert "fitted exactly" in fitted.checks[0]


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_alpha_auto_on_wide_data_comes_close_to_that_from_the_moments(family, monkeypatch):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"g": random.integers(0, 320, 3000), "x": random.normal(size=3000)})
    frame["y"] = random.poisson(np.exp(random.normal(0, 0.3, 320)[frame.g] + frame.x / 5))
    options = {"formula": "y ~ x + C(g)", "alpha": "auto", "family": family, "standardize": False}
    exact = lrpipe.fit(frame, **options).fitted
    monkeypatch.setattr("lrpipe.data.gathering.column_limit", lambda settings, folded: 100)
    wide = lrpipe.fit(frame, **options).fitted
    assert wide.solver == "cg" and 0.5 < wide.alpha / exact.alpha < 2
    assert min(wide.path.cv_cost) == pytest.approx(min(exact.path.cv_cost), rel=3e-3)
