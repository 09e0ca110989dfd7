"""Smooths, the verdict on a model that is too simple, and backtests over drops."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from drops import arrives, rows, start
from helpers import assert_same, retrain, run, write

import lrpipe
from lrpipe.report import backtests, facts
from lrpipe.workspace.folder import Workspace


def bent(seed, count=1500, centre=5.0):
    frame = rows(seed, count)
    frame[["a", "y"]] += [centre - 5, 2 * (centre - 5)]
    return frame.assign(y=frame.y + 3 * np.sin(2 * frame.a))


def record():
    workspace = Workspace("ws")
    return workspace.record(workspace.live(workspace.read()))


def knots():
    return lrpipe.load("ws").fitted.design.splines


def test_a_retrain_reads_the_new_drop_and_equals_a_fit_with_the_same_knots(monkeypatch):
    write(bent(0), "data/0.csv"), write(bent(1), "data/1.csv")
    first = run(target="y", smooth="a", test_size=0)
    assert first["cross_validation"]["rmse"] == pytest.approx(first["model"]["rmse"], rel=0.02)
    assert lrpipe.stored_rows("ws")[0].shape == (3000, 3)
    before = knots()
    read = []
    monkeypatch.setattr("lrpipe.data.pool._read_folds", spy(read))
    assert arrives(bent(2), "2.csv")["status"] == "published"
    assert (read, knots()) == (["2.csv"], before)
    monkeypatch.setattr("lrpipe.data.gathering.splines_from", lambda design, sample: before)
    fresh = lrpipe.fit("data", target="y", smooth="a")
    assert lrpipe.load("ws").predict(bent(9)) == pytest.approx(fresh.predict(bent(9)), abs=1e-6)


def spy(names):
    from lrpipe.data.pool import _read_folds

    def reading(slices, *others):
        names.append(slices[0].drop.name)
        return _read_folds(slices, *others)

    return reading


def test_knots_are_renewed_from_the_stored_rows_when_the_data_has_moved(caplog):
    write(bent(0), "data/0.csv"), run(target="y", smooth="a")
    Path("data/0.csv").unlink()
    write(bent(1, centre=7.5), "data/1.csv")
    assert retrain(accept="1.csv")["status"] == "published"
    assert "moved past the knots of s(a)" in caplog.text
    assert knots().each[0].margins[0].knots[-1] > 9
    assert lrpipe.load("ws").evaluate(bent(2, centre=7.5)).rmse < 1.1


def test_a_broken_drop_is_stopped_under_a_family_with_smooths():
    counts = [
        bent(seed).assign(y=lambda each: np.random.default_rng(0).poisson(np.exp(np.sin(2 * each.a))))
        for seed in range(4)
    ]
    write(counts[0], "data/0.csv"), write(counts[1], "data/1.csv")
    first = run(formula="y ~ s(a, k=12) + b", family="poisson")
    assert first["test"]["deviance"] == pytest.approx(first["cross_validation"]["score"], rel=0.2)
    assert arrives(counts[2], "2.csv")["drops"]["added"] == ["2.csv"]
    assert '"a" has gone dead' in arrives(counts[3].assign(a=5.0), "3.csv")["drops"]["reasons"]["3.csv"]


def test_the_verdict_names_the_smooth_to_add_and_only_then():
    write(bent(0, 5000), "data/0.csv")
    assert run(target="y")["learning_curve"]["too_simple"] == ["s(a)"]
    assert "too simple" in facts.more_data(record().curve) and facts.more_data(record().curve).endswith("Add s(a).")
    assert run(target="y", smooth="a")["learning_curve"]["too_simple"] == []
    straight = rows(1, 5000)
    write(straight.assign(y=straight.y + straight.a**2 * np.random.default_rng(2).normal(size=5000)), "other/0.csv")
    assert run("other", "ws2", target="y")["learning_curve"]["too_simple"] == []


@pytest.mark.parametrize("options", [{}, {"window": 3}, {"half_life": 2}, {"loss": "quantile"}], ids=str)
def test_the_backtest_over_drops_equals_refits_however_they_arrived(options):
    drops = [rows(seed, 300, shift=seed / 2) for seed in range(5)]
    for i in (0, 1, 2):
        write(drops[i], f"data/{i}.csv")
    run(target="y", test_size=0, **options)
    arrives(drops[4], "4.csv")
    found = arrives(drops[3], "3.csv")["backtest"]
    first = 5 - options.get("window", 5)
    assert [period["period"] for period in found["periods"]] == [f"{i}.csv" for i in range(first + 1, 5)]
    for i, period in enumerate(found["periods"], first + 1):
        past = pd.concat(
            drops[j].assign(w=0.5 ** ((i - j) / options.get("half_life", np.inf))) for j in range(first, i)
        )
        model = lrpipe.fit(past, target="y", weights="w", loss=options.get("loss"))
        assert (period["rows"], period["rmse"]) == pytest.approx((300, model.evaluate(drops[i]).rmse), rel=1e-8)


def test_a_harder_future_is_pointed_out_and_half_life_auto_eases_it():
    drops = [rows(seed, shift=seed * 0.7) for seed in range(8)]
    for i, drop in enumerate(drops):
        write(drop, f"data/{i}.csv")
    plain = run(target="y", test_size=0)
    assert plain["backtest"]["harder"]
    assert "harder than a random hold-out" in " ".join(
        backtests.on_the_future(record(), lrpipe.load("ws").fitted.family, False)
    )
    chosen = run(half_life="auto")
    assert chosen["backtest"]["half_life"] == chosen["model"]["half_life"] == 0.5
    assert chosen["backtest"]["rmse"] < 0.7 * plain["backtest"]["rmse"]
    assert retrain()["status"] == "unchanged"
    assert_same(chosen, run(half_life=0.5))


def test_a_steady_feed_is_not_harder_and_one_drop_has_no_backtest():
    assert start(1)["backtest"] is None
    assert not start(6, test_size=0.1)["backtest"]["harder"]
