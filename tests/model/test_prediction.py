"""Expressions, predictions, their files, and the SQL export."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import SOLVERS, assert_same, in_duckdb, table, write

import lrpipe


def trips(seed=0):
    frame = table(800, seed).rename(columns={"b": "fare paid"})
    frame["start"] = pd.Timestamp("2024-01-25") + pd.to_timedelta(frame.index * 1511, "s")
    frame["end"] = frame.start + pd.to_timedelta((frame["fare paid"] * 7).round(), "s")
    frame.loc[::17, "a"], frame.loc[::23, "g"] = np.nan, None
    return frame


@pytest.mark.parametrize(
    "where",
    [
        "1 < a < 4 and g == 'east'",
        "a > 3 & `fare paid` < 500 | g != 'north'",
        "not (a > 3) or g in ['east', 'south']",
        "g not in ('east', 'nowhere') and ~(a ** 2 % 3 > 1)",
        "start >= '2024-02-01' and a.notna()",
        "abs(-a) // 2 == 1",
    ],
)
def test_where_keeps_the_rows_that_pandas_keeps(where):
    frame = trips()
    kept = frame.query(where, engine="python")
    fitted = lrpipe.fit(frame, formula="y ~ 1", where=where).fitted
    assert (fitted.rows, fitted.coefficients["Intercept"]) == (len(kept), pytest.approx(kept.y.mean()))


@pytest.mark.parametrize("name", ["trips.csv", "trips.parquet"])
def test_a_duration_is_one_option_away_and_predict_never_filters(name):
    frame = trips()
    model = lrpipe.fit(
        write(frame, name), derive="minutes = (end - start) / 60", target="minutes", where="minutes < 90"
    )
    by_hand = frame.assign(minutes=(frame.end - frame.start).dt.total_seconds() / 60).query("minutes < 90")
    assert_same(model, lrpipe.fit(by_hand, target="minutes"))
    assert (len(model.predict(frame.drop(columns="end"))), model.evaluate(name).rows) == (800, len(by_hand))


def test_undefined_terms_are_missing_and_a_transformed_target_says_its_scale(caplog):
    frame = table().assign(b=lambda f: f.b.where(f.index >= 6, 0))
    model = lrpipe.fit(frame, formula="log(y + 40) ~ log(b)")
    assert (model.fitted.missing, "log(b)[missing]" in model.coefficients) == ({"log(b)": 6}, True)
    model.predict(frame)
    assert "on the scale of log(y + 40)" in caplog.text
    assert "on the scale of log(y + 40)" in model.summary()


@pytest.mark.parametrize("code", ["open('ran', 'w')", "__import__('os').mkdir('ran')", "a.__class__", "[a for a in b]"])
def test_expressions_never_run_as_python(code):
    for options in (
        {"formula": f"y ~ I({code})"},
        {"target": "y", "where": code},
        {"target": "y", "derive": f"z = {code}"},
    ):
        with pytest.raises(lrpipe.InputError):
            lrpipe.fit(table(), **options)
    assert os.listdir() == []


def test_an_edited_model_file_is_refused():
    lrpipe.fit(table(), formula="y ~ log(b) + g", out="model.json")
    content = json.loads(original := Path("model.json").read_text())
    Path("model.json").write_text(original.replace('"log"', '"eval"'))
    with pytest.raises(lrpipe.InputError, match="unknown operation"):
        lrpipe.load("model.json")
    content["predictor"]["theta"].pop()
    Path("model.json").write_text(json.dumps(content))
    with pytest.raises(lrpipe.InputError, match="damaged"):
        lrpipe.load("model.json").predict(table())


@pytest.mark.parametrize("missing", ["impute", "drop"])
@pytest.mark.parametrize(
    "formula",
    [
        "y ~ . ",
        "y ~ a * g + log(a) + sqrt(a) + log1p(a) + clip(a, 1, 4) + I(a ** 0.5 / (a - 3) % 2) + I(a > 2 or g == 'east')",
        "y ~ C(hour(start)) + C(weekday(start)):g + month(start) + I(end - start) + I(start > '2024-02-01') - 1",
    ],
)
def test_sql_equals_predict(formula, missing):
    model, new = lrpipe.fit(trips(), formula=formula, missing=missing), trips(1)
    new.loc[:9, "g"] = "unheard of"
    np.testing.assert_allclose(in_duckdb(model, new), model.predict(new), rtol=1e-9, atol=1e-9)


def test_sql_keeps_any_text_as_text():
    name, levels = 'x"); DROP TABLE t; --', {"east": "it's", "north": "a\\", "south": "{0}' OR 1=1 --\n."}
    frame = table().replace(levels).rename(columns={"g": name, "a": "^a{1}$"})
    model = lrpipe.fit(frame, target="y")
    np.testing.assert_allclose(in_duckdb(model, frame), model.predict(frame), rtol=1e-12)


@pytest.mark.parametrize("solver", SOLVERS)
def test_far_rows_agree_everywhere_and_are_counted(solver):
    model = lrpipe.fit(table(), target="y", features="a,b", solver=solver)
    far = pd.DataFrame({"a": [1e9, -1e6, 3.0], "b": [5e12, 0.0, 500.0]})
    c = model.coefficients
    for predictions in (model.predict(far), in_duckdb(model, far)):
        np.testing.assert_allclose(predictions, c["Intercept"] + c["a"] * far.a + c["b"] * far.b, rtol=1e-12)
    assert model.predict_to(far, "out.csv")["far_outside_rows"] == 2


def test_an_unseen_level_gets_the_row_weighted_mean_effect():
    frame = table()
    model = lrpipe.fit(frame, target="y", features="g")
    assert model.predict({"g": ["west"]}) == pytest.approx(frame.y.mean())
    assert model.predict_to({"g": ["west", "east"]}, "out.csv")["unseen_level_rows"] == 1


def test_every_kind_of_table_and_a_saved_model_predict_alike():
    frame = trips()
    model = lrpipe.fit(frame, target="y", out="model.json")
    for data in (pl.from_pandas(frame), pa.table(frame)):
        assert lrpipe.fit(data, target="y").coefficients == model.coefficients
        np.testing.assert_array_equal(lrpipe.load("model.json").predict(data), model.predict(frame))


@pytest.mark.parametrize("out", ["out.csv", "out.parquet"])
def test_output_has_one_row_for_each_input_row_in_order(out, small_chunks):
    frame = table(3000).assign(id=range(3000), zip="00501")
    write(frame[:2000], "data/9.csv"), write(frame[2000:], "data/10.parquet")
    model = lrpipe.fit(frame, target="y", features="a,g")
    model.predict_to("data", out, keep=["id", "zip", "a"], interval=0.95)
    found = pd.read_csv(out, dtype={"zip": str}) if out.endswith("csv") else pd.read_parquet(out)
    expected = pd.concat([frame[["id", "zip", "a"]], model.predict_interval(frame).to_pandas()], axis=1)
    pd.testing.assert_frame_equal(found, expected)
    assert sorted(os.listdir()) == ["data", out]


def test_text_stays_text_in_csv_output():
    frame = table(5).assign(**{"=name": ["=1+1", "@SUM(A1)", "-3.5", "+cmd", "plain"]})
    lrpipe.fit(table(), target="y").predict_to(frame, "out.csv", keep=["=name"])
    assert pd.read_csv("out.csv")["'=name"].tolist() == ["'=1+1", "'@SUM(A1)", "-3.5", "'+cmd", "plain"]


def test_a_failed_prediction_loses_nothing():
    model, path = lrpipe.fit(table(), target="y"), write(table(), "in.csv")
    Path("out.csv").write_text("earlier")
    with pytest.raises(lrpipe.InputError, match="is not a number"):
        model.predict_to(write(table().assign(a="one"), "bad.csv"), "out.csv")
    with pytest.raises(lrpipe.InputError, match="one of the inputs"):
        model.predict_to(path, path)
    with pytest.raises(lrpipe.InputError, match="gives no intervals"):
        lrpipe.fit(table(), target="y", alpha=1).predict_to(path, "out.csv", interval=0.9)
    assert (Path("out.csv").read_text(), sorted(os.listdir())) == ("earlier", ["bad.csv", "in.csv", "out.csv"])


def test_evaluate_matches_the_definitions():
    model, frame = lrpipe.fit(table(), target="y"), table(seed=1)
    errors, scores = frame.y - model.predict(frame), model.evaluate(frame)
    expected = (600, np.sqrt(np.mean(errors**2)), errors.abs().mean(), 1 - np.mean(errors**2) / frame.y.var(ddof=0))
    assert (scores.rows, scores.rmse, scores.mae, scores.r2) == pytest.approx(expected)


@pytest.mark.parametrize("formula", ["y ~ g + g:b", "y ~ g * b"])
def test_a_first_gap_in_an_interaction_gets_the_training_mean(formula):
    frame = table()
    model, levels = lrpipe.fit(frame, formula=formula), pd.DataFrame({"g": ["east", "south"]})
    expected = model.predict(levels.assign(b=frame.b.mean()))
    np.testing.assert_allclose(
        [model.predict(levels.assign(b=np.nan)), in_duckdb(model, levels.assign(b=np.nan))], [expected] * 2
    )


def test_a_level_that_the_filter_removed_is_unseen(caplog):
    frame = table()
    model = lrpipe.fit(frame, target="y", features="g", where="g != 'east'")
    assert model.predict({"g": "east"}) == pytest.approx(frame.query("g != 'east'").y.mean())
    model.evaluate(frame.replace("north", "North"))
    assert "rows had a level not seen in training" in caplog.text


def test_pandas_categories_are_levels():
    frame = table().assign(k=pd.Categorical([1, 2, 3] * 200), band=lambda f: pd.cut(f.b, [0, 500, 1000]))
    assert {"k[T.2]", "band[T.(500, 1000]]"} <= set(lrpipe.fit(frame, target="y").coefficients)


def test_evaluate_weighs_only_the_files_that_have_weights():
    frame = table(200).eval("w = 1 + index % 5")
    model = lrpipe.fit(frame, formula="y ~ a + b", weights="w")
    write(frame[:100], "rows/a.csv")
    write(frame[100:].drop(columns="w"), "rows/b.csv")
    weights = frame.w.where(frame.index < 100, 1)
    squares = np.average((frame.y - model.predict(frame)) ** 2, weights=weights)
    assert model.evaluate("rows").rmse == pytest.approx(np.sqrt(squares))
