"""Families and losses through `run` and `retrain`, each in its own score."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, command, retrain, run, write
from scipy.special import expit
from sklearn import metrics

import lrpipe
from lrpipe.data.stored import StoredDataset
from lrpipe.fitting import curves, validation
from lrpipe.workspace import admin, evaluation
from lrpipe.workspace.folder import Workspace

MODELS = {
    "binomial": {"family": "binomial"},
    "poisson": {"family": "poisson"},
    "gamma": {"family": "gamma"},
    "huber": {"loss": "huber"},
    "quantile": {"loss": "quantile", "quantile": 0.8},
}


def rows(model, seed, count=3000, slope=1.0, level=0.0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {"a": random.normal(3, 1, count), "b": random.random(count), "g": random.choice(list("pqr"), count)}
    )
    predictor = level - 0.5 + slope * (frame.a - 3) + frame.b + 0.5 * (frame.g == "q")
    outliers = (random.random(count) < 0.02) * random.exponential(50, count)
    draws = {
        "binomial": random.binomial(1, expit(predictor)),
        "poisson": random.poisson(np.exp(predictor)),
        "gamma": random.gamma(3, np.exp(predictor) / 3),
    }
    return frame.assign(y=draws.get(model, predictor + random.normal(0, 0.5, count) + outliers))


def start(model, drops=3, count=3000, **options):
    for i in range(drops):
        write(rows(model, i, count), f"data/{i}.parquet")
    return run(target="y", **MODELS[model], **options)


@pytest.mark.parametrize("model", MODELS)
def test_a_retrain_ends_at_a_fresh_fit(model, small_pilot):
    start(model, 2, test_size=0)
    write(rows(model, 9), "data/9.parquet")
    result = retrain(pictures=model in ("binomial", "quantile"))
    fresh = lrpipe.fit("data", target="y", **MODELS[model])
    assert_same(result, fresh, 1e-7)
    assert_same(result["model"]["std_errors"], fresh.std_errors, 1e-6 if model != "quantile" else 0.05)
    name = fresh.fitted.family.score_name
    assert f"Held-out {name}" in command("status", "ws").stdout
    assert f"Cross-validated {name}" in Path(result["report"]).read_text()


@pytest.mark.parametrize("model", ["binomial", "poisson"])
def test_a_retrain_on_a_few_more_rows_takes_two_passes(model, monkeypatch):
    monkeypatch.setattr("lrpipe.data.dataset.PILOT_ROWS", 50_000)
    start(model, 1, 100_000)
    write(rows(model, 9, 1000), "data/9.parquet")
    assert retrain()["model"]["passes"] == 2


@pytest.mark.parametrize("options", [{"half_life": 1}, {"alpha": 0.01, "l1_ratio": 0.5}, {"solver": "cg"}], ids=str)
def test_a_family_with_other_options_of_a_workspace(options, small_pilot):
    start("poisson", 1, test_size=0, **options)
    write(rows("poisson", 1), "data/1.parquet")
    both = pd.concat(
        [rows("poisson", 0).assign(w=0.5 if "half_life" in options else 1), rows("poisson", 1).assign(w=1)]
    )
    others = {name: value for name, value in options.items() if name != "half_life"}
    assert_same(retrain(), lrpipe.fit(both, target="y", family="poisson", weights="w", **others), 1e-7)


def test_a_level_that_gets_its_first_event_is_no_longer_separated(small_pilot):
    write(rows("binomial", 0, 6000).assign(y=lambda frame: frame.y * (frame.g != "p")), "data/0.parquet")
    assert run(target="y", family="binomial", test_size=0)["model"]["separated"]
    write(rows("binomial", 1, 30), "data/1.parquet")
    result = retrain(accept="1.parquet") if retrain()["drops"]["waiting"] else retrain()
    assert result["model"]["separated"] == []
    assert_same(result, lrpipe.fit("data", target="y", family="binomial"), 1e-7)


def stored_rows(dataset):
    block = dataset.pilot(dataset.rows).block
    labels = block.labels.lists[0].gather(block.codes[:, 0])
    return pd.DataFrame(block.values[:, :3], columns=["a", "b", "y"]).assign(g=labels.to_list(), fold=block.folds)


@pytest.mark.parametrize("count", [1000, 30_000], ids=["refits", "one step"])
@pytest.mark.parametrize("model", ["binomial", "gamma", "huber", "quantile"])
def test_scores_are_those_of_real_fits_to_the_folds(model, count, monkeypatch):
    seen = []
    monkeypatch.setattr(evaluation, "validate", lambda *given: seen.append(given[1]) or validation.validate(*given))
    monkeypatch.setattr(curves, "SIZES", 4)
    keep = {}
    scores = evaluation.held_out_scores
    monkeypatch.setattr(
        evaluation,
        "held_out_scores",
        lambda fitted, pool: (
            keep.update(training=stored_rows(seen[0]), test=stored_rows(StoredDataset(pool, [5])))
            or scores(fitted, pool)
        ),
    )
    result = start(model, 1, count)
    live = lrpipe.load("ws")
    threshold = 1.345 * (live.fitted.scale or 0)

    def score(fitted, frame):
        predicted = fitted.predict(frame)
        if model == "huber":
            inside = np.minimum(abs(frame.y - predicted), threshold)
            return np.mean(inside * (abs(frame.y - predicted) - inside / 2))
        if model == "quantile":
            return metrics.mean_pinball_loss(frame.y, predicted, alpha=0.8)
        return (
            metrics.mean_gamma_deviance(frame.y, predicted)
            if model == "gamma"
            else 2 * metrics.log_loss(frame.y, predicted)
        )

    frame = keep["training"]
    fits = [lrpipe.fit(frame[frame.fold != k], formula="y ~ a + b + g", **MODELS[model]) for k in range(5)]
    expected = np.mean([score(fitted, frame[frame.fold == k]) for k, fitted in enumerate(fits)])
    optimism = expected - live.fitted.score
    assert result["cross_validation"]["score"] == pytest.approx(
        expected, abs=abs(optimism) * (0.3 if count > 1000 else 1e-5)
    )
    cost = expected / 2 if "family" in MODELS[model] else expected
    assert result["learning_curve"]["cv_cost"][-1] == pytest.approx(cost, rel=2e-3)
    key = {"huber": "huber", "quantile": "pinball"}.get(model, "deviance")
    assert result["test"][key] == pytest.approx(score(live, keep["test"]))


FAULTS = {
    "dead target": (lambda frame: frame.assign(y=frame.y.min()), "gone dead"),
    "shuffled target": (lambda frame: frame.assign(y=frame.y.to_numpy()[::-1]), "signal is lost"),
    "dead feature": (lambda frame: frame.assign(a=3.0), "gone dead"),
    "another unit": (lambda frame: frame.assign(a=frame.a * 100), "Check their unit"),
}


@pytest.mark.parametrize("model", MODELS)
def test_faulty_drops_are_quarantined_and_honest_ones_are_not(model):
    start(model)
    for i, (fault, _) in enumerate(FAULTS.values()):
        write(fault(rows(model, 10 + i)), f"data/faulty {i}.parquet")
    write(rows(model, 20, level=0.3), "data/3.parquet"), write(rows(model, 21, 40), "data/4.parquet")
    drops = retrain()["drops"]
    assert drops["added"] == ["3.parquet", "4.parquet"]
    for i, (_, reason) in enumerate(FAULTS.values()):
        assert reason in drops["reasons"][f"faulty {i}.parquet"]


def test_rare_events_that_stop_or_flood_are_noticed():
    for i in range(3):
        write(rows("binomial", i, 20_000, level=-6), f"data/{i}.parquet")
    run(target="y", family="binomial")
    write(rows("binomial", 3, 20_000).assign(y=0), "data/3.parquet")
    (
        write(rows("binomial", 4, 20_000, level=-4), "data/4.parquet"),
        write(rows("binomial", 5, 100).assign(y=0), "data/5.parquet"),
    )
    assert retrain()["drops"]["quarantined"] == ["3.parquet", "4.parquet"]


def test_the_gate_compares_deviances():
    start("poisson", 1)
    write(rows("poisson", 2, 9000, level=0.5), "data/2.parquet")
    result = retrain()
    assert (result["status"], result["live_version"]) == ("held", 1)
    assert "its mean deviance is" in Path(result["report"]).read_text()


def test_a_target_outside_the_family_quarantines_its_drop():
    start("poisson", 1)
    write(rows("poisson", 1).eval("y = y - 1"), "data/1.parquet")
    assert "-1 is not 0 or more" in retrain()["drops"]["reasons"]["1.parquet"]


def test_a_claim_in_a_level_of_zeros_is_no_fault():
    drops = [rows("poisson", seed, 1000) for seed in range(3)]
    drops[0].loc[:2, ["g", "y"]] = ["rare", 0]
    drops[2].loc[:1, ["g", "y"]] = ["rare", 3]
    write(drops[0], "data/0.csv"), write(drops[1], "data/1.csv")
    assert run(target="y", family="tweedie", test_size=0)["model"]["separated"] == ["g[T.rare]"]
    write(drops[2], "data/2.csv")
    assert retrain()["drops"]["added"] == ["2.csv"]


def test_wild_rows_that_would_decide_an_outer_quantile_are_stopped():
    drops = [rows("gamma", seed, 1500) for seed in range(3)]
    write(drops[0], "data/0.csv"), write(drops[1], "data/1.csv"), run(target="y", loss="quantile", quantile=0.99)
    write(drops[2].assign(y=drops[2].y.where(drops[2].index % 25 > 0, 9999)), "data/2.csv")
    assert "9999" in retrain()["drops"]["reasons"]["2.csv"]


def test_rare_levels_do_not_inflate_a_quantiles_cross_validation(monkeypatch):
    monkeypatch.setattr("lrpipe.fitting.refits.REFITTED_ROWS", 100)
    monkeypatch.setattr("lrpipe.fitting.refits.REFITTED_ROWS_PER_TERM", 1)
    monkeypatch.setattr("lrpipe.workspace.training.learning_curve", lambda *arguments: None)
    frame = rows("gamma", 0, 5000)
    frame.loc[:199, "g"] = [f"rare {i % 30}" for i in range(200)]
    result = run(write(frame, "data/0.csv"), target="y", loss="quantile", quantile=0.9)
    assert 1 < result["cross_validation"]["score"] / lrpipe.load("ws").fitted.score < 1.1


def test_another_family_drops_the_options_and_scores_of_the_last_and_a_rollback_says_so():
    write(rows("gamma", 0, 400), "data/0.csv"), run(target="y", family="tweedie", power=1.2)
    write(rows("gamma", 1, 400), "data/1.csv"), retrain()
    assert run(family="gamma")["model"]["family"] == "gamma"
    assert [drop["arrival_score"] for drop in admin.status(Workspace("ws"))["drops"]] == [None, None]
    assert "another --family, --power" in command("rollback", "ws").stderr


def test_a_dead_offset_is_named():
    drops = [rows("poisson", seed, 500).assign(n=lambda frame: frame.b + 0.5) for seed in range(3)]
    write(drops[0], "data/0.csv"), write(drops[1], "data/1.csv")
    run(formula="y ~ a + offset(log(n))", family="poisson")
    write(drops[2].assign(n=1), "data/2.csv")
    assert '"log(n)" has gone dead' in retrain()["drops"]["reasons"]["2.csv"]
