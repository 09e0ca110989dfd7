import os

import numpy as np
import pandas as pd
import pytest
from helpers import retrain, run, table, write
from scipy import sparse
from scipy.sparse.linalg import lsqr

import lrpipe
from lrpipe.fitting.solvers import epochs
from lrpipe.fitting.solvers.monitor import POINTS, Monitor
from lrpipe.workspace.cache import Checkpoint

GRADIENT = ["batch", "cg", "sgd", "minibatch"]


def textbook(X, y, numeric, orders, size, rate, alpha):
    mean, sd = X.mean(axis=0) * numeric, np.where(numeric, X.std(axis=0), 1)
    Z = np.c_[np.ones(len(X)), (X - mean) / sd]
    theta, t, ridge = np.zeros(Z.shape[1]), 0, alpha * np.r_[0, np.ones(X.shape[1])] * np.r_[1, X.std(axis=0) / sd] ** 2
    for order in orders:
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            theta = theta - rate(t) * (Z[rows].T @ (Z[rows] @ theta - y[rows]) / len(rows) + ridge * theta)
            t += 1
    return np.r_[theta[0] - theta[1:] @ (mean / sd), theta[1:] / sd]


@pytest.mark.parametrize("alpha", [0, 0.1])
@pytest.mark.parametrize("schedule", [{"learning_rate": 0.02}, {"decay": (3.0, 100.0)}])
@pytest.mark.parametrize(("solver", "size"), [("batch", 205), ("sgd", 1), ("minibatch", 10)])
def test_a_given_rate_gives_the_textbook_update(solver, size, schedule, alpha, monkeypatch):
    frame, orders, mix = table(205), [], epochs.Tile.mix
    frame.loc[::13, "a"] = np.nan

    def spy(tile):
        block, weights = mix(tile)
        orders.append(pd.Index(frame.y).get_indexer(block.target))
        return block, weights

    monkeypatch.setattr(epochs.Tile, "mix", spy)
    model = lrpipe.fit(frame, target="y", solver=solver, epochs=3, alpha=alpha, **schedule)
    levels = pd.get_dummies(frame.g, drop_first=not alpha, dtype=float)
    X = np.c_[frame.a.fillna(frame.a.mean()), frame.a.isna(), frame.b, levels]
    numeric = np.isin(np.arange(X.shape[1]), [0, 2])
    rate = (lambda t: 0.02) if "learning_rate" in schedule else (lambda t: 3 / (t + 100))
    expected = textbook(X, frame.y.to_numpy(), numeric, orders or [np.arange(205)] * 3, size, rate, alpha)
    np.testing.assert_allclose(list(model.coefficients.values()), expected, rtol=1e-10, atol=1e-12)
    assert model.fitted.descent.epochs == 3
    if solver != "batch":
        assert all(sorted(order) == list(range(205)) for order in orders)
        assert len({tuple(order) for order in orders}) == 3


@pytest.mark.parametrize("solver", GRADIENT)
@pytest.mark.parametrize("options", [{}, {"alpha": 50}, {"alpha": 0.01, "weights": "b"}, {"no_intercept": True}])
def test_defaults_converge_on_unscaled_features(solver, options):
    frame = table(2000)
    best, found = (lrpipe.fit(frame, target="y", solver=each, **options) for each in ("exact", solver))
    assert found.fitted.descent.converged
    assert np.abs(found.predict(frame) - best.predict(frame)).mean() < 0.03 * best.fitted.rmse


@pytest.mark.parametrize("solver", ["batch", "sgd", "minibatch"])
def test_a_rate_far_too_high_diverges_and_publishes_nothing(solver):
    write(table(), "data/a.csv")
    with pytest.raises(lrpipe.InputError, match="diverged.*Lower learning_rate"):
        run(target="y", solver=solver, learning_rate=50)
    assert not os.path.exists("ws")


def test_running_out_of_epochs_is_said_with_the_true_distance(caplog):
    frame = table()
    fitted = lrpipe.fit(frame, target="y", solver="batch", learning_rate=0.1, epochs=5).fitted
    optimum = lrpipe.fit(frame, target="y").fitted.rmse ** 2
    assert not fitted.descent.converged
    assert fitted.descent.excess_cost == pytest.approx(fitted.rmse**2 / optimum - 1)
    assert "ran out of epochs after 5" in caplog.text


@pytest.mark.parametrize("solver", ["sgd", "minibatch"])
def test_rows_sorted_by_target_fit_as_well(solver, small_chunks):
    frame = table(12_000, noise=5).sort_values("y")
    for i in range(12):
        write(frame[1000 * i : 1000 * i + 1000], f"data/{i}.parquet")
    assert lrpipe.fit("data", target="y", solver=solver, epochs=4).fitted.descent.excess_cost < 1e-3


def test_the_temporary_store_is_removed(tmp_path):
    lrpipe.fit(table(), target="y", solver="sgd", scratch="scratch")
    assert os.listdir("scratch") == []


def test_the_monitor_averages_costs_before_the_update_in_bounded_space():
    frame = table(500)
    descent = lrpipe.fit(
        frame, target="y", solver="sgd", learning_rate=1e-14, epochs=2, monitor_every=500
    ).fitted.descent
    assert descent.monitor_at == [500, 1000]
    assert descent.monitor_cost == pytest.approx([(frame.y**2).mean() / 2] * 2)
    monitor = Monitor(3)
    for start in range(0, 100_000, 1000):
        monitor.add_rows(np.arange(start, start + 1000.0))
    at, costs = monitor.points()
    assert POINTS / 2 <= len(at) <= POINTS
    assert costs == [end - 2 for end in at]


def wide(rows=30_000, levels=3000):
    random = np.random.default_rng(0)
    user, shop, x = random.integers(0, levels, rows), random.integers(0, 30, rows), random.uniform(0, 1000, rows)
    y = 0.01 * x + random.standard_normal(levels)[user] + shop / 10 + random.standard_normal(rows)
    return pd.DataFrame({"x": x, "user": user, "shop": shop, "y": y})


@pytest.mark.parametrize("alpha", [0, 1e-4])
@pytest.mark.parametrize(("solver", "tolerance"), [("auto", 1e-6), ("batch", 1e-6), ("sgd", 2e-3), ("minibatch", 2e-3)])
def test_wide_data_reaches_the_sparse_optimum(solver, tolerance, alpha):
    frame = wide()
    options = {"alpha": alpha, "standardize": False} if alpha else {}
    model = lrpipe.fit(frame, target="y", categorical="user,shop", solver=solver, **options)
    assert model.fitted.solver == solver.replace("auto", "cg")
    rows, ones = np.arange(len(frame)), np.ones(len(frame))
    X = sparse.hstack(
        [frame[["x"]] - frame.x.mean(), *(sparse.coo_array((ones, (rows, frame[c]))) for c in ("user", "shop"))]
    )
    free = sparse.hstack([X, 1e4 * ones[:, None]])  # so large a column is as good as unpenalised
    theta = lsqr(free, frame.y, damp=np.sqrt(alpha * len(frame)), atol=1e-14, btol=1e-14)[0]
    optimum = np.mean((free @ theta - frame.y) ** 2) + alpha * theta @ theta
    slopes = np.array(list(model.coefficients.values())[1:])
    assert np.mean((model.predict(frame) - frame.y) ** 2) + alpha * slopes @ slopes <= optimum * (1 + tolerance)


def test_a_wide_run_still_has_curves_and_scores():
    write(wide(), "data/a.parquet")
    result = run(target="y", categorical="user,shop", alpha=1e-4, standardize=False)
    assert (result["model"]["solver"], result["learning_curve"]["verdict"]) == ("cg", "more-data-helps")
    assert result["test"]["rmse"] == pytest.approx(1.05, abs=0.05)
    with pytest.raises(lrpipe.InputError, match=r'solver="exact" needs memory="\d+MB"'):
        run(solver="exact")


@pytest.mark.parametrize(
    "options",
    [{"solver": "sgd", "epochs": 3}, {"solver": "minibatch"}, {"solver": "batch", "learning_rate": 0.3, "epochs": 12}],
)
def test_interrupted_training_resumes_to_the_same_bits(options, small_chunks, monkeypatch, caplog):
    write(table(5000), "data/a.csv")
    unbroken, saves, save = run(workspace="whole", target="y", **options), [], Checkpoint.save

    def dying(checkpoint, state):
        save(checkpoint, state)
        saves.append(state)
        if len(saves) == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "due", lambda checkpoint: True)
    monkeypatch.setattr(Checkpoint, "save", dying)
    with pytest.raises(KeyboardInterrupt):
        run(target="y", **options)
    assert retrain()["model"]["coefficients"] == unbroken["model"]["coefficients"]
    assert lrpipe.load("ws").fitted.descent == lrpipe.load("whole").fitted.descent
    assert "Resuming training" in caplog.text
