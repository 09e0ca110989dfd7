"""Formulas mean what they mean in R, comparisons are made in a column's own type, and users choose baselines."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from helpers import assert_same, command, command_json, in_duckdb, retrain, run, table, write
from patsy import Treatment  # noqa: F401  (formulas name it)

import lrpipe

FRAME = table(400).assign(flag=lambda f: f.b > 500, z=lambda f: np.cos(f.index))
GRADES = ["low", "mid", "high"]


@pytest.mark.parametrize("terms", ["flag:a", "0 + flag", "I(a > 3):z", "flag * a", "flag:g"])
def test_booleans_code_as_in_r(terms):
    truth = smf.ols(f"y ~ {terms}", FRAME).fit()
    path = write(FRAME.assign(flag=np.where(FRAME.flag, "yes", "no")), "t.csv")
    result = command_json("fit", path, "--formula", f"y ~ {terms}", "--out", "m.json")
    assert result["r2"] == pytest.approx(truth.rsquared)
    for rows in (path, FRAME):
        np.testing.assert_allclose(lrpipe.load("m.json").predict(rows), truth.fittedvalues, atol=1e-9)


def test_a_plain_boolean_keeps_its_name():
    assert list(lrpipe.fit(FRAME, formula="y ~ flag * a").coefficients) == ["Intercept", "flag", "a", "flag:a"]


def test_a_name_is_removed_whatever_its_case_and_a_power_is_remarked_on():
    path = write(FRAME[["a", "z", "y"]], "t.csv")
    assert list(command_json("fit", path, "--formula", "y ~ . - Z")["coefficients"]) == ["Intercept", "a"]
    assert "I(a ** 2)" in command("fit", path, "--formula", "y ~ a + a^2").stdout
    assert list(lrpipe.fit(path, formula="y ~ a + A + I(a^2) + I(a**2)").coefficients) == [
        "Intercept",
        "a",
        "I(a ** 2)",
    ]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y - z ~ a", r"one target.*I\("),
        ("y ~ a - z", 'removes "z", which is not among'),
        ("y ~ a + y", "target .* after the ~ too"),
        ("y ~ a + 2", "constant"),
        ("y ~ a b", "lacks a \\+"),
        ("y ~ a +", "lacks a term"),
        ("y ~ log(a", "never closes"),
        ("y ~ a + (b | g)", "effects to absorb"),
        ("y ~ (a - 1) * g", "inside brackets"),
        ("y ~ C('g')", "names no column"),
        ("y ~ lgo(a)", 'Did you mean "log"'),
        ("y ~ C(g, Sum)", "not a known coding"),
        ("y ~ C(g, Treatment('nroth'))", 'Did you mean "north"'),
        ("y ~ C(g, levels=['south', 'east'])", "does not list north"),
    ],
)
def test_a_part_without_effect_is_an_error(formula, message):
    with pytest.raises(lrpipe.InputError, match=message):
        lrpipe.fit(FRAME, formula=formula)


@pytest.mark.parametrize(
    "term",
    [
        "C(g, Treatment('south'))",
        "C(g, Treatment(reference='south'))",
        "C(g, levels=['south', 'east', 'north'])",
        "factor(g, levels=c('south', 'east', 'north'))",
        "relevel(g, ref='south')",
        "relevel(as.factor(g), 'south')",
    ],
)
def test_a_chosen_baseline(term):
    truth = smf.ols("y ~ a * C(g, Treatment('south'))", FRAME).fit()
    model = lrpipe.fit(FRAME, formula=f"y ~ a * {term}")
    assert_same(model, {name.replace("C(g, Treatment('south'))", term): value for name, value in truth.params.items()})
    assert model.to_dict()["baselines"] == {term: "south"}
    assert f"Baselines: {term} = south" in model.summary()


@pytest.mark.parametrize("form", ["pandas", "unordered", "polars", "parquet", "polars parquet"])
def test_a_declared_order_gives_the_baseline_and_the_meaning_of_less(form):
    grades = pd.Categorical(np.take(GRADES, FRAME.index % 3), GRADES, ordered=form != "unordered")
    frame = FRAME.assign(g=grades)
    data = pl.from_pandas(frame).cast({"g": pl.String}).cast({"g": pl.Enum(GRADES)}) if "polars" in form else frame
    if "parquet" in form:
        data.write_parquet("t.parquet") if "polars" in form else write(data, "t.parquet")
        data = "t.parquet"
    model = lrpipe.fit(data, formula="y ~ g")
    assert list(model.coefficients) == ["Intercept", "g[T.mid]", "g[T.high]"]
    if form != "unordered":
        model = lrpipe.fit(data, formula="y ~ I(g >= 'mid')", where="g < 'high'")
        assert_same(model, lrpipe.fit(frame[frame.g < "high"], formula="y ~ I(g >= 'mid')"))
        assert model.fitted.rows == 267
        np.testing.assert_allclose(in_duckdb(model, frame.astype({"g": str})), model.predict(frame))


def test_a_rare_baseline_gets_a_check_with_a_common_one():
    frame = FRAME.copy()
    frame.loc[:1, "g"] = "arctic"
    [check] = command_json("fit", write(frame, "t.csv"), "--formula", "y ~ a + g")["checks"]
    assert "arctic, has only 2 rows" in check and f"C(g, Treatment('{frame.g.mode()[0]}'))" in check


def test_a_level_that_was_not_listed_does_not_stop_a_retrain():
    write(FRAME, "data/1.csv")
    run(formula="y ~ a + b + C(g, levels=['south', 'east', 'north'])")
    write(table(seed=1).replace("east", "west"), "data/2.csv")
    assert "does not list west" in retrain()["model"]["checks"][-1]


def kept(path, where):
    return command_json("fit", path, "--formula", "y ~ 1", "--where", where)["rows"]


def test_a_filter_compares_in_the_type_of_its_column():
    ids = 1582218195625938940 + np.arange(400)
    frame = FRAME.assign(x=np.float32(0.1) * (FRAME.index % 2), id=ids, day=20240101 + FRAME.index % 10)
    path = write(frame.astype({"x": "f4"}), "t.parquet")
    assert kept(path, "x == 0.1 and x <= 0.1") == 200
    assert kept(path, "day >= '2024-01-05'") == 240
    for data in (path, write(frame, "t.csv")):
        assert kept(data, f"id == {ids[1]} or id in [{ids[5]}] or id > {ids[-3]}") == 4
        model = lrpipe.fit(data, formula=f"y ~ C(id % 4) + I(id > {ids[200]})", where="id % 10 != 3")
        assert (model.fitted.rows, len(model.coefficients)) == (360, 5)
        np.testing.assert_allclose(in_duckdb(model, f"'{data}'"), model.predict(data))


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("t > 20240105", "a number where a time is needed"),
        ("t > 'soon'", "not a time"),
        ("a == 'east'", '"a", which is a number, with the text'),
        ("a != 'NA'", "isna"),
        ("g > 3", '"g", which is text, with a number'),
        ("g == 3", '"g", which is text, with a number'),
        ("flag == 2", "True or False"),
        ("'g' == 'east'", "two constants"),
        ("a + 1", "as true or false"),
        ("flag and b", '"b" as true or false'),
        ("a ^ 2 > 1", r"\*\*"),
    ],
)
def test_a_comparison_that_makes_no_sense_is_refused(where, message):
    with pytest.raises(lrpipe.InputError, match=message):
        lrpipe.fit(FRAME.assign(t=pd.Timestamp("2024")), formula="y ~ a", where=where)


def test_a_level_that_no_row_has_is_remarked_on():
    [check] = lrpipe.fit(FRAME, formula="y ~ a", where="g != 'North'").fitted.checks
    assert 'Did you mean "north"' in check


TIMES = pd.Timestamp("2024-02-20") + pd.to_timedelta(FRAME.index * 7, "h")
FUNCTIONS = {
    "log2(b)": np.log2(FRAME.b),
    "power(a, 3)": FRAME.a**3,
    "sin(a) + 2 * np.cos(a)": np.sin(FRAME.a) + 2 * np.cos(FRAME.a),
    "round(floor(a) + 0.5) + round(a, 1) + round(b, -1)": (FRAME.a // 1 + 0.5).round()
    + FRAME.a.round(1)
    + FRAME.b.round(-1),
    "floor(log10(power(10, floor(b / 100)))) + floor(log2(power(2, floor(b / 30))))": FRAME.b // 100 + FRAME.b // 30,
    "ceil(a)": np.ceil(FRAME.a),
    "minimum(a, 3) + 2 * maximum(a, z)": np.minimum(FRAME.a, 3) + 2 * np.maximum(FRAME.a, FRAME.z),
    "where(g == 'east', a, -b)": np.where(FRAME.g == "east", FRAME.a, -FRAME.b),
    "where(flag, g, 'other') == 'east'": FRAME.flag & (FRAME.g == "east"),
    "a.between(2, 4)": FRAME.a.between(2, 4),
    "day(t) + 100 * dayofyear(t)": TIMES.day + 100 * TIMES.day_of_year,
    "t - date(t)": 3600 * TIMES.hour,
    "date(t) == '2024-02-29'": TIMES.day_of_year == 60,
    "t >= '2024-03-01T05:00+05:00'": TIMES >= "2024-03-01",
}


@pytest.mark.parametrize("text", FUNCTIONS)
def test_functions_are_those_of_numpy_and_pandas(text):
    frame = FRAME.assign(t=TIMES, y=np.asarray(FUNCTIONS[text], float))
    model = lrpipe.fit(frame, derive=f"x = {text}", formula="y ~ x")
    assert model.coefficients == pytest.approx({"Intercept": 0, "x": 1}, abs=1e-9)
    np.testing.assert_allclose(in_duckdb(model, frame), frame.y, atol=1e-8)


def test_dates_are_the_same_levels_however_they_are_written():
    frame = FRAME.assign(t=TIMES.normalize())
    model = lrpipe.fit(write(frame.assign(t=frame.t.dt.strftime("%d.%m.%Y")), "t.csv"), formula="y ~ C(t)")
    assert "C(t)[T.2024-02-21]" in model.coefficients
    for found in (
        model.predict(frame),
        in_duckdb(model, frame),
        in_duckdb(model, "read_csv('t.csv', all_varchar=true)"),
    ):
        np.testing.assert_allclose(found, frame.groupby("t").y.transform("mean"))


@pytest.mark.parametrize("where", ["k % 49 == 0", "k / 100 <= 0.35", "k / 1000 % 0.1 < 0.05", "k / 1000 // 0.1 == 2"])
def test_division_is_exact(where):
    frame = pd.DataFrame({"k": range(1000), "y": range(1000)})
    expected = frame.eval(where, engine="python")
    assert lrpipe.fit(frame, formula="y ~ 1", where=where).fitted.rows == expected.sum()
    model = lrpipe.fit(frame, formula=f"y ~ I({where}) + C(round(k / 3000, 1))")
    assert "C(round(k / 3000, 1))[T.0.3]" in model.coefficients
    np.testing.assert_allclose(in_duckdb(model, frame), model.predict(frame))
