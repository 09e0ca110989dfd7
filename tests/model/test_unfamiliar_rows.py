"""Predictions for rows unlike those of training say so, and agree however they are made."""

import numpy as np
import pandas as pd
import pytest
from helpers import cli, command, command_json, in_duckdb, save, table, write

import lrpipe


def test_a_first_blank_is_counted_and_said():
    lrpipe.fit(table(), target="y", out="m.json")
    new = table(10, 1)
    new.loc[:2, "a"], new.loc[2:3, "g"] = np.nan, None
    done = command("predict", "m.json", write(new, "new.csv"), "--out", "out.csv", "--json")
    assert '"imputed_rows":4' in done.stdout and '"unseen_level_rows":0' in done.stdout
    assert "4 rows had a missing value (g, a)" in done.stderr


def intervals(model, frame):
    model.save("m.json")
    notes = command("predict", "m.json", write(frame, "new.csv"), "--out", "out.csv", "--interval", "0.95").stderr
    return pd.read_csv("out.csv"), notes


def test_no_interval_is_given_where_it_would_not_hold():
    new = table(3000, 1).assign(idle=np.nan)
    new.loc[:99, "g"], new.loc[100:199, "a"] = "west", np.nan
    found, notes = intervals(lrpipe.fit(table().assign(idle=np.arange(600) % 7), target="y"), new)
    assert found.prediction.notna().all() and found.lower[:200].isna().all()
    assert new.y.between(found.lower, found.upper)[200:].mean() == pytest.approx(0.95, abs=0.02)
    assert (
        "100 rows got no interval, since nothing shows" in notes
        and "100 rows got no interval, since the error" in notes
    )


@pytest.mark.parametrize("growing", [False, True])
def test_robust_errors_give_intervals_only_for_even_noise(growing):
    frame = table(6000, noise=0)
    frame["y"] += np.random.default_rng(1).standard_normal(6000) * (frame.b / 300 if growing else 1)
    found, notes = intervals(lrpipe.fit(frame[:3000], target="y", errors="robust"), frame[3000:])
    if growing:
        assert found.lower.isna().all() and "the noise varies with b" in notes
        assert "too narrow" in intervals(lrpipe.fit(frame, target="y"), frame)[1]
    else:
        assert frame.y[3000:].reset_index(drop=True).between(found.lower, found.upper).mean() == pytest.approx(
            0.95, abs=0.02
        )


def crossed():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {name: random.choice(list(levels), 900) for name, levels in {"A": "pqr", "B": "uvw", "D": "mn"}.items()}
    )
    frame["x"] = random.normal(5, 1, 900)
    frame["y"] = 10 * (frame.A == "r") + 3 * (frame.B == "u") + (frame.D == "n") + frame.x
    return frame[(frame.A + frame.B != "ru") & (frame.A + frame.B != "pv")]


NEW = pd.DataFrame({"A": list("rpzrz"), "B": list("uvuzz"), "D": "m", "x": [5, 4, np.nan, 6, np.nan]})


@pytest.mark.parametrize(
    "formulas",
    [
        ["A:B", "B:A", "A * B", "0 + B:A", "C(A, Treatment('r')) * B", "B / A"],
        ["x:A:B + A", "A + x:B:A", "A + x + x:A + x:B + x:A:B"],
        ["A:B:D", "D:B:A", "B * D * A"],
    ],
)
def test_an_unseen_pair_does_not_depend_on_the_coding(formulas):
    models = [lrpipe.fit(crossed(), formula=f"y ~ {terms}") for terms in formulas]
    rows = NEW.dropna() if "x" in formulas[0] else NEW
    for model in models:
        np.testing.assert_allclose(model.predict(rows), models[0].predict(rows), rtol=1e-9)
        np.testing.assert_allclose(in_duckdb(model, NEW), model.predict(NEW), rtol=1e-9)


def test_an_unseen_pair_gets_the_effects_of_its_levels():
    for terms in ("A:B", "B:A"):
        command("fit", write(crossed(), "t.csv"), "--formula", f"y ~ {terms} + D + x", "--out", "m.json")
        assert lrpipe.load("m.json").predict(NEW[:2]) == pytest.approx([18, 4])


def test_a_new_level_without_its_number_gets_the_mean_of_both():
    model = lrpipe.fit(crossed(), formula="y ~ x:A")
    assert model.predict({"A": "z", "x": [None]}) == pytest.approx(model.predict({"A": "z", "x": [crossed().x.mean()]}))


def test_sql_reads_columns_as_predict_does():
    frame = table().assign(member=lambda f: np.where(f.a > 3, "yes", "no")).replace("east", "east\u00a0")
    frame.loc[::9, "b"] = -999
    command("fit", write(frame, "t.csv"), "--formula", "y ~ b + g + C(member)", "--na-values=-999", "--out", "m.json")
    model = lrpipe.load("m.json")
    assert command("export", "m.json", "--to", "sql").stdout.strip() == model.to_sql()
    for rows in (frame, "'t.csv'", "read_csv('t.csv', all_varchar=true)"):
        np.testing.assert_allclose(in_duckdb(model, rows), model.predict("t.csv"), rtol=1e-12)


def test_kept_codes_keep_their_spelling(small_chunks):
    lrpipe.fit(table(), formula="y ~ a", out="m.json")
    frame = table(3000).assign(code=["1.1"] * 2000 + ["1.10"] * 1000, price="12.50")
    command("predict", "m.json", write(frame, "t.csv"), "--keep", "code,price", "--out", "whole.parquet")
    lrpipe.load("m.json").predict_to("t.csv", "pieces.parquet", ["code", "price"])
    for found in map(pd.read_parquet, ("whole.parquet", "pieces.parquet")):
        assert (found.code.tolist(), found.price[0]) == (frame.code.tolist(), 12.5)


def test_the_baseline_of_an_online_state_is_the_mean():
    frame = table().assign(y=lambda f: f.y + 100)
    cli("online", "state.json", "--target", "y", stdin=frame.to_csv(index=False))
    scores = command_json("evaluate", "state.json", save(frame.to_csv(index=False)))
    assert scores["baseline_rmse"] == pytest.approx(frame.y.std(ddof=0))


def test_sql_takes_columns_as_duckdb_types_them():
    frame = table(60).assign(k=np.float32([0.1, 1e-5, 3e20] * 20), member=["yes", "no"] * 30)
    frame["span"] = pd.to_timedelta(frame.b.round() * 500, "s")
    model = lrpipe.fit(write(frame, "t.csv"), formula="y ~ member + span")
    np.testing.assert_allclose(in_duckdb(model, "'t.csv'"), model.predict(frame))
    with pytest.raises(Exception, match="Give span as an INTERVAL"):
        in_duckdb(model, f"'{write(frame, 't.parquet')}'")
    model = lrpipe.fit(frame, formula="y ~ C(k)")
    np.testing.assert_allclose(in_duckdb(model, frame), model.predict(frame))
