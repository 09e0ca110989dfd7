"""Smooths, against known curves, a dense computation and boosted trees."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import command, command_json, in_duckdb, write
from scipy import optimize, special
from scipy.interpolate import BSpline

import lrpipe
from lrpipe.linalg.block import Block, Layout
from lrpipe.linalg.labels import Labels
from lrpipe.linalg.moments import moments_of
from lrpipe.linalg.piecewise import b_splines, clamped


def curve(x):
    return np.sin(2 * x) + 0.3 * x


def curved(rows=2000, seed=0, noise=0.3):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": random.uniform(0, 5, rows), "z": random.normal(size=rows)})
    frame = frame.assign(g=random.choice(list("pqr"), rows), w=random.uniform(1, 3, rows), site=frame.index % 50)
    return frame.assign(y=curve(frame.x) + frame.z + (frame.g == "q") + noise * random.standard_normal(rows))


@pytest.mark.parametrize("degree", [1, 2, 3])
def test_b_splines_are_scipys_and_go_on_as_lines(degree):
    knots = np.array([-1.0, 0.2, 0.2, 0.7, 3, 4])
    theirs = BSpline(clamped(knots, degree), np.eye(len(knots) + degree - 1), degree)
    inside = np.linspace(-1, 4, 77)
    ours = b_splines(knots, degree)
    np.testing.assert_allclose(ours(inside), theirs(inside), atol=1e-13)
    np.testing.assert_allclose(
        ours(np.array([-3.0, 9])), [theirs(-1) - 2 * theirs(-1, 1), theirs(4) + 5 * theirs(4, 1)], atol=1e-13
    )


def test_the_kernels_give_the_products_of_the_expanded_rows(monkeypatch):
    frame = curved(9000).assign(x=lambda rows: rows.x.where(rows.index % 7 > 0))
    basis = lrpipe.fit(frame, formula="y ~ te(x, z, k=5) + s(z, by=g, k=6) + w:C(site)").fitted.linear.basis
    layout = Layout.of(2, [False, True], weighted=True, clustered=False)
    codes = np.column_stack([frame.index % 4, frame.site]).astype(np.int32)
    labels = Labels.from_lists([["r", "new", "p", "q"], [str(site) for site in range(50)]])
    block = Block(layout, (frame[["x", "z", "y", "w", "w"]].to_numpy(),), codes, labels)
    monkeypatch.setattr("lrpipe.linalg.splines.SLICE_CELLS", 1)
    moments = moments_of(block, 1000, splines=basis.splines)
    rows = moments.basis.expand(block)
    np.testing.assert_allclose(moments.gram, rows.T @ (rows * block.weights[:, None]), atol=1e-8)
    surface = basis.splines.each[0]
    a, b = (each.functions(np.nan_to_num(block.column(each.number), nan=each.fill)) for each in surface.margins)
    expected = np.einsum("ij,ik->ijk", a, b).reshape(len(a), -1) @ surface.mixture
    np.testing.assert_allclose(rows[:, moments.basis.bends][:, : surface.size], expected, atol=1e-12)


@pytest.mark.parametrize("errors", ["classical", "robust"])
def test_the_fit_maximises_the_restricted_likelihood(errors):
    frame = curved(400)
    model = lrpipe.fit(frame, formula="y ~ s(x, k=12) + z", weights="w", errors=errors)
    [spline] = model.fitted.design.splines.each
    bends = spline.margins[0].functions(frame.x.to_numpy()) @ spline.mixture
    X = np.column_stack([np.ones(400), frame.z, frame.x, bends]) * np.sqrt(frame[["w"]].to_numpy())
    y = (frame.y * np.sqrt(frame.w)).to_numpy()

    def criterion(log):
        variance = np.eye(400) + X[:, 3:] / (np.exp(log) * spline.penalties[0]) @ X[:, 3:].T
        whitened = np.linalg.solve(np.linalg.cholesky(variance), np.column_stack([X[:, :3], y]))
        pivots = np.abs(np.linalg.qr(whitened, mode="r").diagonal())
        return np.linalg.slogdet(variance)[1] + 2 * np.log(pivots[:3]).sum() + 397 * 2 * np.log(pivots[3])

    strength = np.exp(optimize.minimize_scalar(criterion, bounds=(-8, 8), options={"xatol": 1e-7}).x)
    ridge = np.diag([0, 0, 0, *strength * spline.penalties[0]])
    inverse = np.linalg.inv(X.T @ X + ridge)
    beta = inverse @ X.T @ y
    freedom = np.trace(inverse @ X.T @ X)
    variance = np.sum((y - X @ beta) ** 2) / (400 - freedom)
    meat = X.T @ (X * (y - X @ beta)[:, None] ** 2) * 400 / round(400 - freedom) + variance * ridge
    covariance = variance * inverse if errors == "classical" else inverse @ meat @ inverse
    assert model.predict(frame) * np.sqrt(frame.w.to_numpy()) == pytest.approx(X @ beta, abs=1e-5)
    assert model.to_dict()["smooths"] == pytest.approx({"s(x, k=12)": freedom - 2}, rel=1e-5)
    assert list(model.coefficients) == ["Intercept", "z"]
    assert model.std_errors["z"] == pytest.approx(covariance[1, 1] ** 0.5, rel=1e-5)


def test_the_band_covers_a_known_curve():
    covered = []
    for seed in range(40):
        effect = lrpipe.fit(curved(500, seed), formula="y ~ s(x) + z + g").effect("x", at={"z": 0, "g": "p"})
        truth = curve(effect["x"].to_numpy())
        covered.append(np.mean((effect["lower"].to_numpy() < truth) & (truth < effect["upper"].to_numpy())))
    assert 0.93 < np.mean(covered) < 0.985


def test_a_line_stays_a_line_and_noise_is_seldom_significant():
    frames = (curved(300, seed) for seed in range(30))
    models = [lrpipe.fit(frame.assign(y=frame.y - curve(frame.x)), formula="y ~ s(x) + s(z) + g") for frame in frames]
    assert np.median([model.fitted.smooths["s(z)"] for model in models]) == pytest.approx(1, abs=0.01)
    assert sum(model.test("x").p < 0.05 for model in models) <= 4


def test_sorted_rows_in_many_files_fit_as_well(small_pilot):
    frame = curved(30_000).sort_values("x")
    for i in range(3):
        write(frame[i * 10_000 :][:10_000], f"data/{i}.parquet")
    model = lrpipe.fit("data", formula="y ~ s(x) + z + g", cluster="site")
    assert model.evaluate(curved(5000, 1)).rmse < 0.305
    assert model.fitted.design.splines.each[0].margins[0].knots == pytest.approx(np.linspace(0, 5, 30), abs=0.15)


@pytest.mark.parametrize("formula", ["s(x) + z", "te(x, z, k=6) + g", "s(x, by=g) + s(z)", "0 + s(log(x + 1)) + g"])
def test_gaps_new_levels_tails_the_saved_model_and_sql_agree(formula):
    frame = curved(600).assign(z=lambda rows: rows.z.where(rows.index % 9 > 0))
    lrpipe.fit(frame, formula=f"y ~ {formula}", out="model.json")
    model = lrpipe.load("model.json")
    new = curved(50, 1)
    new.loc[:2, ["x", "z", "g"]] = [[7, 0, "p"], [8, 0, "p"], [9, 0, "p"]]
    new.loc[3:6, ["x", "z", "g"]] = [[np.nan, 1, "q"], [1, np.nan, "q"], [1, 1, "new"], [np.nan, np.nan, None]]
    predicted = model.predict(new)
    assert np.isfinite(predicted).all()
    assert in_duckdb(model, new) == pytest.approx(predicted, rel=1e-9)
    assert "log" in formula or np.diff(predicted[:3], 2) == pytest.approx(0, abs=1e-9)


def test_a_surface_and_a_curve_for_each_level_find_what_one_curve_cannot():
    train, test = curved(3000), curved(1000, 1)
    for term, extra in {"te(x, z, k=8)": "z * sin(x)", "s(x, by=g) + z": "(g == 'r') * cos(2 * x)"}.items():
        rows, new = (each.assign(y=each.y + each.eval(extra, engine="python")) for each in (train, test))
        assert lrpipe.fit(rows, formula=f"y ~ {term} + g").evaluate(new).rmse < 0.32
        assert lrpipe.fit(rows, formula="y ~ s(x) + z + g").evaluate(new).rmse > 0.4


@pytest.mark.parametrize("rows", [3000, 20_000])
@pytest.mark.parametrize("family", ["binomial", "poisson", "gamma", "tweedie"])
def test_a_family_finds_the_curve(family, rows, small_pilot):
    frame = curved(rows)
    random = np.random.default_rng(1)
    mean = np.exp(curve(frame.x) - 1) * frame.w
    draws = {"binomial": random.binomial(1, special.expit(np.log(mean))), "gamma": random.gamma(2, mean / 2)}
    frame["y"] = draws.get(family, random.poisson(mean))
    model = lrpipe.fit(frame, target="y", features=["x"], smooth="all", family=family, offset="log(w)")
    effect = model.effect("x", scale="link").to_pandas()
    misses = (effect.prediction - curve(effect.x) + 1) / ((effect.upper - effect.lower) / 3.92)
    assert np.sqrt(np.mean(misses**2)) < 1.6
    assert (effect.upper - effect.lower).median() < 35 / np.sqrt(rows)
    assert model.evaluate(frame).deviance * rows == pytest.approx(model.fitted.deviance, rel=1e-6)


def test_smooth_all_passes_over_what_cannot_bend():
    frame = curved(500).assign(flag=lambda rows: rows.index % 2, same=4.0)[["x", "flag", "same", "g", "y"]]
    found = command_json("fit", write(frame, "rows.csv"), "--target", "y", "--smooth", "all")
    assert list(found["smooths"]) == ["s(x)"]
    assert list(found["coefficients"]) == ["Intercept", "flag", "same", "g[T.q]", "g[T.r]"]
    text = command("fit", "rows.csv", "--target", "y", "--smooth", "x,flag", "--report", "report.html").stdout
    assert "s(flag) has too few distinct values" in text and "Effective df" in text
    assert "Effect of x" in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formula": "y ~ s(g)"}, "needs a numeric column"),
        ({"formula": "y ~ s(x):g"}, r"s\(x, by=g\)"),
        ({"formula": "y ~ s(x, by=z)"}, "a category"),
        ({"formula": "y ~ s(x, k=2)"}, "from 3 to 200"),
        ({"formula": "y ~ s(x, bs='cc')"}, "takes k, by"),
        ({"formula": "y ~ s(y)"}, "its target"),
        ({"formula": "y ~ I(s(x) + 1)"}, "a term by itself"),
        ({"formula": "y ~ s(x, by=C(site), k=200)"}, "the limit is 4,000"),
        ({"formula": "y ~ s(x, by=C(site), k=60)"}, "needs memory="),
        ({"formula": "y ~ s(x)", "solver": "sgd"}, "sgd"),
        ({"formula": "y ~ s(x)", "alpha": 1}, "alpha"),
        ({"formula": "y ~ s(x)", "loss": "huber"}, "huber"),
        ({"target": "y", "smooth": "g"}, "not a numeric feature"),
    ],
)
def test_what_cannot_be_smoothed_is_refused_by_name(options, message):
    with pytest.raises(lrpipe.InputError, match=message):
        lrpipe.fit(curved(600), **options)


def split(frame):
    is_training = np.random.default_rng(0).random(len(frame)) < 0.8
    return frame[is_training], frame[~is_training]


def boosted_rmse(train, test, target):
    from sklearn.ensemble import HistGradientBoostingRegressor
    from threadpoolctl import threadpool_limits

    def features(rows):
        return rows.drop(columns=target).apply(
            lambda each: each if each.dtype.kind in "if" else each.astype("category")
        )

    with threadpool_limits(1):
        trees = HistGradientBoostingRegressor(random_state=0).fit(features(train), train[target])
        return np.sqrt(np.mean((trees.predict(features(test)) - test[target]) ** 2))


@pytest.mark.parametrize(("name", "share"), [("california", 0.5), ("diamonds", 0.8), ("flights", 1.0)])
def test_smooths_close_the_gap_to_boosted_trees(name, share, reference, flights):
    if name == "flights":
        frame = flights.select("dep_delay", "distance", "hour", "month", "carrier", "origin", y="arr_delay")
        frame = frame.drop_nulls().to_pandas()
    elif name == "diamonds":
        frame = pd.read_csv(reference / "real/diamonds.csv").rename(columns={"y": "width"})
        frame["y"] = np.log(frame.pop("price"))
    else:
        frame = pd.read_csv(reference / "real/california_housing.csv").rename(columns={"median_house_value": "y"})
    train, test = split(frame)
    trees = boosted_rmse(train, test, "y")
    line, smooth = (lrpipe.fit(train, target="y", smooth=each).evaluate(test).rmse for each in (None, "all"))
    assert line - smooth > max(0, share * (line - trees))
    if name == "california":
        surface = lrpipe.fit(train, formula="y ~ . + te(longitude, latitude)", smooth="all")
        assert surface.evaluate(test).rmse < 1.06 * trees


def test_a_far_value_leaves_the_curve_and_the_intercept_and_gets_a_check():
    frame = curved()
    clean = lrpipe.fit(frame, formula="y ~ s(x) + z")
    frame.loc[0, "x"] = 3e4
    model = lrpipe.fit(frame, formula="y ~ s(x) + z")
    inner = frame[frame.x.between(0.2, 4.5)]
    np.testing.assert_allclose(model.predict(inner), clean.predict(inner), atol=0.02)
    assert model.coefficients["Intercept"] == pytest.approx(clean.coefficients["Intercept"], abs=0.01)
    assert "flatten the end of its curve" in model.to_dict()["checks"][0]


@pytest.mark.parametrize("term", ["s(x)", "te(z, x, k=6)", "s(x, by=g)"])
@pytest.mark.parametrize("wild", [99999999, -1e12])
def test_a_value_that_would_swamp_the_sums_is_refused(term, wild):
    frame = curved()
    frame.loc[0, "x"] = wild
    with pytest.raises(lrpipe.InputError, match='"x" reaches .*with where'):
        lrpipe.fit(frame, formula=f"y ~ {term}")


def test_a_smooth_of_a_number_that_is_constant_so_far_adds_nothing_to_a_backtest():
    frame = curved().assign(month=lambda rows: 3 + rows.index % 4)
    periods = lrpipe.backtest(frame, formula="y ~ s(month) + z", time="month").periods
    line = lrpipe.fit(frame[frame.month == 3], formula="y ~ z")
    later = frame[frame.month == 4]
    assert periods["rmse"][0] == pytest.approx(np.sqrt(np.mean((later.y - line.predict(later)) ** 2)), rel=1e-5)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("te(x, z, w, k=4)", "too many columns"),
        ("s(x, z, w)", "too many columns"),
        ("s(x, 5, k=6)", "arguments that it does not take"),
        ("s(x, k=4) + s(x, k=9)", "Keep one"),
        ("s(x) - 1", "needs an intercept"),
    ],
)
def test_a_smooth_that_could_not_be_fitted_as_written_is_refused(terms, message):
    with pytest.raises(lrpipe.InputError, match=message):
        lrpipe.fit(curved(200), formula=f"y ~ {terms}")


def test_a_category_is_tested_beside_the_common_curve():
    frame = curved().assign(x=lambda rows: rows.x + 2 * (rows.g == "r"))
    frame["y"] = 2 * frame.x + frame.z
    tests = lrpipe.fit(frame, formula="y ~ s(x, by=g)").anova()
    plain = lrpipe.fit(frame, formula="y ~ x + g").anova()
    assert tests["p"][1] == pytest.approx(plain["p"][1], abs=0.1)


def test_the_test_of_a_smooth_leaves_out_its_missing_values_and_needs_enough_clusters():
    frame = curved().assign(y=lambda rows: rows.z + (rows.w > 2.5), x=lambda rows: rows.x.where(rows.w <= 2.5))
    assert lrpipe.fit(frame, formula="y ~ s(x)").anova()["p"][0] > 0.01
    assert lrpipe.fit(curved(), formula="y ~ s(x) + z", cluster="g").anova()["p"][0] is None


@pytest.mark.parametrize("other", ["poly(x, 2)", "bs(x, df=5)", "log(x)", "C(site) + site:z"])
def test_an_effect_is_the_prediction_for_one_typical_row(other):
    frame = curved().assign(site=lambda rows: np.minimum(rows.site, 4))
    model = lrpipe.fit(frame, formula=f"y ~ z + {other}")
    row = pd.DataFrame({"z": [1.0], "x": frame.x.mean(), "site": 4})
    assert model.effect("z", values=[1.0])["prediction"][0] == pytest.approx(model.predict(row)[0], rel=1e-9)
