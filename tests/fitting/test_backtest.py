"""Backtests, against real refits."""

import numpy as np
import pandas as pd
import pytest
from helpers import command, command_json, table, write
from msgspec import to_builtins
from sklearn import metrics

import lrpipe


def over_time(rows=2400, drift=1.0, seed=0):
    """Half a year, in no order. A level and gaps first appear on the way."""
    random = np.random.default_rng([seed, 1])
    days = random.uniform(0, 182, rows)
    frame = table(rows, seed).assign(t=pd.Timestamp("2024-01-01") + pd.to_timedelta(days.round(2), "D"))
    frame = frame.assign(y=frame.y + drift * days / 30, w=random.uniform(1, 2, rows), month=frame.t.dt.month)
    frame.loc[(days > 100) & (frame.index % 9 == 0), "g"] = "west"
    frame.loc[(days > 70) & (frame.index % 11 == 0), "a"] = np.nan
    return frame.assign(k=(frame.y + random.normal(0, 8, rows) > 0) * 1, p=np.exp(frame.y / 20))


def refits(frame, periods, half_life=None, window=None, **options):
    codes = periods.rank(method="dense") - 1
    for code in range(1, int(codes.max()) + 1):
        past = frame[(codes < code) & (codes >= code - (window or code))]
        if half_life:
            past = past.assign(w=0.5 ** ((code - 1 - codes) / half_life) * (past.w if "weights" in options else 1))
        model = lrpipe.fit(past, **options | ({"weights": "w"} if half_life else {}))
        yield model, frame[codes == code].drop(columns=[] if "weights" in options else "w")


@pytest.mark.parametrize("rows", [2400, 12_000])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights": "w", "half_life": 1.5},
        {"window": 2, "alpha": 0.1, "l1_ratio": 0.5},
        {"formula": "log(p) ~ a * g + b"},
        {"formula": "y ~ b + I((b + 1e5) ** 2) + I((b + 1e5) ** 3)"},
        {"formula": "k ~ a + b + g", "family": "binomial", "half_life": 2},
        {"formula": "y ~ a + b", "loss": "huber"},
    ],
    ids=str,
)
def test_each_period_is_scored_as_a_real_refit_is(options, rows, small_pilot):
    frame = over_time(rows)
    options = {"formula": "y ~ a + b + g"} | options
    found = lrpipe.backtest(write(frame, "rows.parquet"), time="t", **options).to_dict()
    assert [period.pop("period") for period in found["periods"]] == [f"2024-0{month}" for month in range(2, 7)]
    is_exact = "1e5" not in options["formula"] and (rows < 5000 or not {"family", "loss"} & set(options))
    for period, (model, later) in zip(found["periods"], refits(frame, frame.month, **options)):
        expected = to_builtins(model.evaluate(later))
        assert period.pop("original", {}) == pytest.approx(expected.pop("original", {}), rel=1e-9)
        if "loss" in options and rows > 5000:  # the best constant is that of a sample
            assert period.pop("baseline") == pytest.approx(expected.pop("baseline"), rel=0.05)
        if rows > 5000 and not {"family", "loss"} & set(options) and "log" not in options["formula"]:
            assert period.pop("mae") is None and expected.pop("mae")
        assert period == pytest.approx(expected, rel=1e-9 if is_exact else 1e-6)


def test_the_pooled_scores_are_those_of_all_predictions():
    frame = over_time()
    for options in ({"formula": "y ~ a + b"}, {"formula": "k ~ a + b", "family": "binomial"}):
        pairs = [
            (later[options["formula"][0]], model.predict(later))
            for model, later in refits(frame, frame.month, **options)
        ]
        actual, predicted = (np.concatenate(each) for each in zip(*pairs))
        scores = lrpipe.backtest(frame, time="month", **options).scores
        assert (scores.rows, scores.r2) == pytest.approx((len(actual), metrics.r2_score(actual, predicted)), rel=1e-7)
        assert scores.auc is None or scores.auc == pytest.approx(metrics.roc_auc_score(actual, predicted))


@pytest.mark.parametrize(("every", "first"), [("day", "2024-01-02"), ("week", "2024-01-08"), ("month", "2024-02")])
def test_periods_follow_the_clock_of_the_data(every, first):
    frame = over_time().query("t < '2024-02-12'")
    frame["t"] = frame.t.dt.tz_localize("Asia/Tokyo")
    periods = lrpipe.backtest(frame, formula="y ~ b", time="t", every=every).periods
    counts = frame.groupby(frame.t.dt.tz_localize(None).dt.to_period(every[0].upper())).size()
    assert (periods["period"][0], periods["rows"].to_list()) == (first, counts.to_list()[1:])


def test_half_life_auto_takes_the_best_backtest():
    options = {"formula": "y ~ a + b + g", "time": "t"}
    scores = {
        each: lrpipe.backtest(over_time(), half_life=each, **options).scores.rmse for each in (None, 4, 2, 1, 0.5)
    }
    chosen = lrpipe.backtest(over_time(), half_life="auto", **options)
    assert (chosen.half_life, chosen.scores.rmse) == (0.5, pytest.approx(min(scores.values())))
    assert lrpipe.backtest(over_time(drift=0), half_life="auto", **options).half_life in (None, 4)


def test_smooths_and_a_chosen_penalty_are_fitted_anew_in_each_period():
    frame = over_time(drift=0).assign(y=lambda rows: rows.y + 5 * np.sin(rows.b / 80))
    line = lrpipe.backtest(frame, formula="y ~ a + b + g", time="t", alpha="auto").scores.rmse
    assert line == pytest.approx(lrpipe.backtest(frame, formula="y ~ a + b + g", time="t").scores.rmse, rel=0.01)
    assert lrpipe.backtest(frame, formula="y ~ a + s(b) + g", time="t").scores.rmse < line / 2


def test_the_command_passes_over_stray_and_missing_times():
    frame = over_time()
    frame.loc[:2, "t"] = [pd.Timestamp("2008-12-31"), pd.Timestamp("2009-01-01"), None]
    arguments = ("backtest", write(frame, "rows.csv"), "--formula", "y ~ b", "--time", "t")
    done = command(*arguments)
    assert "2009-01, 2024-01" in done.stderr and "1 row with no time" in done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines()[2:]] == [
        "Period",
        *(f"2024-0{m}" for m in range(2, 7)),
        "All",
    ]
    assert command_json(*arguments)["rows"] == (frame.t >= "2024-02-01").sum()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "with time"),
        ({"time": "t", "every": "year"}, "one period"),
        ({"time": "month", "every": "month"}, "holds numbers"),
        ({"time": "w"}, "over 5,000 periods"),
        ({"time": "t", "solver": "sgd"}, "solver does not go"),
    ],
)
def test_what_cannot_be_backtested_is_refused(options, message):
    with pytest.raises(lrpipe.InputError, match=message):
        lrpipe.backtest(over_time(6000), formula="y ~ b", **options)
