"""Seeded random tables, formulas and filters, against statsmodels, pandas and DuckDB."""

import os
from itertools import pairwise

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from helpers import assert_same, in_duckdb, save

import lrpipe

MORE_SEEDS = int(os.environ.get("LRPIPE_FUZZ", 0)) // 25


def random_table(random, rows=160, gaps=False):
    frame = pd.DataFrame(
        {
            "x": random.normal(2, 3, rows).round(3),
            "z": random.uniform(1, 5000, rows).round(2),
            "n": random.integers(-3, 9, rows),
            "p": random.random(rows) < 0.4,
            "q": random.random(rows) < 0.6,
            "g": random.choice(["NA", "süd", "far, far east"], rows),
            "h": random.choice(["u", "v", "007"], rows),
            "t": pd.Timestamp("2024-01-10") + pd.to_timedelta(random.integers(0, 10**5, rows), "min"),
        }
    )
    frame["y"] = (frame.x * frame.p + (frame.g == "NA") + random.standard_normal(rows)).round(4)
    for column in ("x", "h", "t") if gaps else ():
        frame[column] = frame[column].mask(random.random(rows) < 0.1)
    return frame


def random_formula(random, variables):
    def interaction():
        return random.choice([":", "*", "/"], p=[0.5, 0.4, 0.1]).join(
            random.choice(variables, random.integers(1, 4), False)
        )

    return "y ~ " + " + ".join(interaction() for _ in range(random.integers(1, 4))) + random.choice(["", "", " - 1"])


WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "parquet": lambda frame, path: frame.to_parquet(path, index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, date_format="iso"),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
}


@pytest.mark.parametrize("seed", range(3 + MORE_SEEDS))
def test_format_order_and_cuts_change_no_model(seed, tmp_path):
    random = np.random.default_rng(seed)
    frame = random_table(random, gaps=True)
    formula = ["y ~ .", "y ~ x * p + g:q + C(n) + hour(t)", "y ~ . + C(date(t) > '2024-02-01') - z"][seed % 3]
    expected = lrpipe.fit(frame, formula=formula)
    assert_same(lrpipe.fit(pl.from_pandas(frame), formula=formula), expected)
    for kinds in [*([kind] for kind in WRITERS), list(WRITERS)]:
        rows = frame.sort_values(random.choice(list(frame))) if seed % 2 else frame.sample(frac=1, random_state=seed)
        edges = sorted({0, len(rows), *random.integers(1, len(rows), random.integers(0, 13))})
        (folder := tmp_path / "-".join(kinds)).mkdir()
        for i, (start, stop) in enumerate(pairwise(edges)):
            kind = random.choice(kinds)
            WRITERS[kind](rows[start:stop], folder / f"{i}.{kind}")
        model = lrpipe.fit(folder, formula=formula)
        assert_same(model, expected)
        np.testing.assert_allclose(model.predict(folder), expected.predict(rows), atol=1e-9)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(60))
def test_random_formulas_give_the_fit_and_rank_of_statsmodels(seed):
    random = np.random.default_rng(seed)
    frame = random_table(random, 400)
    frame = frame[(frame.g != "NA") | (frame.h != "u")] if seed % 2 else frame
    formula = random_formula(random, ["x", "np.log(z)", "p", "q", "I(n > 2)", "g", "h", "C(g, Treatment('süd'))"])
    model, truth = lrpipe.fit(frame, formula=formula), smf.ols(formula, frame).fit()
    np.testing.assert_allclose(model.predict(frame), truth.fittedvalues, atol=1e-7, err_msg=formula)
    assert model.fitted.inference.df_residual == truth.df_resid, formula


def random_filter(random, frame, depth=2):
    if depth and random.random() < 0.7:
        left, right = (random_filter(random, frame, depth - 1) for _ in range(2))
        return random.choice([f"({left}) and ({right})", f"({left}) | ({right})", f"~({left})", f"not ({left})"])
    column, op = (
        random.choice(["x", "s", "n", "id", "g", "t", "grade"]),
        random.choice(["==", "!=", "<", "<=", ">", ">="]),
    )
    op = op.replace("!=", ">").replace("==", "<") if column == "t" else op  # pandas takes these for `in`
    low, high = (
        repr(str(value)) if column in ("g", "t", "grade") else str(value)
        for value in sorted(random.choice(frame[column].dropna().array, 2))
    )
    tests = [
        f"{column} {op} {low}",
        f"{high} {op} {column}",
        f"{column}.isna()",
        "p",
        f"q {random.choice(['==', '!='])} True",
    ]
    if column not in ("s", "t"):  # pandas' `in` alone does not convert to the column's type
        tests.append(f"{column} {random.choice(['in', 'not in'])} [{low}, {high}]")
    if column in ("n", "id"):
        tests += [f"{column} % 3 {op} 1", f"{column}.between({low}, {high})", f"n * x {op} 2"]
    return random.choice(tests)


@pytest.mark.parametrize("seed", range(60))
def test_random_filters_keep_the_rows_that_pandas_keeps(seed):
    random = np.random.default_rng(seed)
    frame = random_table(random, gaps=True)
    frame["s"] = (frame.n / 10).astype("f4")
    frame["id"] = 2**62 + frame.n
    frame["grade"] = pd.Categorical.from_codes(frame.n % 3, ["low", "mid", "high"], ordered=True)
    where = random_filter(random, frame)
    kept = frame.query(where, engine="python")
    if kept.empty:
        with pytest.raises(lrpipe.InputError, match="No rows are left"):
            lrpipe.fit(frame, formula="y ~ 1", where=where)
    else:
        fitted = lrpipe.fit(frame, formula="y ~ 1", where=where).fitted
        assert (fitted.rows, fitted.coefficients["Intercept"]) == (len(kept), pytest.approx(kept.y.mean())), where


@pytest.mark.parametrize("seed", range(9 + MORE_SEEDS))
def test_sql_equals_predict_for_random_models_and_reading_options(seed):
    random = np.random.default_rng(seed)
    variables = ["x", "log(x)", "round(z, -2)", "p", "q", "g", "h", "C(n % 3)", "C(month(t))", "weekday(t)", "I(x > 1)"]
    decimal, marker = random.choice([".", ","]), random.choice(["", "-999", "n.d."])
    layout, dates = [("%Y-%m-%d %H:%M:%S", {}), ("%d.%m.%Y %H:%M", {}), ("%m/%d/%y %H:%M", {"date_order": "mdy"})][
        seed % 3
    ]
    options = {"na_values": marker or None, "missing": random.choice(["impute", "drop"]), **dates}

    def saved(frame, name):
        frame = frame.assign(p=np.where(frame.p, "Yes", "No"))
        return save(frame.to_csv(index=False, sep=";", decimal=decimal, na_rep=marker, date_format=layout), name)

    model = lrpipe.fit(
        saved(random_table(random, 500, True), "old.csv"), formula=random_formula(random, variables), **options
    )
    new = random_table(random, 60, True)
    new.loc[:5, "g"], new.loc[3:9, "z"] = "unheard of", np.nan
    expected = model.predict(saved(new, "new.csv"))
    for rows in (new, "read_csv('new.csv', all_varchar=true)"):
        np.testing.assert_allclose(
            in_duckdb(model, rows), expected, rtol=1e-9, atol=1e-9, err_msg=model.fitted.settings.columns.formula
        )
