"""A fit that says it has converged is at the optimum, at any width and any --memory."""

import numpy as np
import pandas as pd
import pytest
from helpers import command_json, run, write
from scipy import sparse
from scipy.sparse.linalg import spsolve

import lrpipe
from lrpipe.report.facts import convergence


def hidden_slope(spread=0.01, rows=30_000, levels=4000):
    """The levels all but determine x, and y depends only on the rest of it. Also the slope within levels."""
    random = np.random.default_rng(0)
    g, e = random.integers(0, levels, rows), random.normal(0, spread, rows)
    frame = pd.DataFrame(
        {"g": g, "x": random.normal(0, 100, levels)[g] + e, "y": e / spread + random.normal(size=rows)}
    )
    within = frame[["x", "y"]] - frame.groupby("g")[["x", "y"]].transform("mean")
    return frame, (within.x @ within.y) / (within.x @ within.x)


def movers(workers=6000, firms=600):
    """Five years of workers in a chain of firms, and the least mean squared error."""
    random = np.random.default_rng(0)
    moves = (random.random((workers, 5)) < 0.1) * random.choice([-1, 1], (workers, 5))
    firm = np.clip(random.integers(0, firms, (workers, 1)) + moves.cumsum(axis=1), 0, firms - 1).ravel()
    worker, x = np.repeat(np.arange(workers), 5), random.normal(size=5 * workers)
    y = x + random.normal(size=workers)[worker] + random.normal(size=firms).cumsum()[firm] + random.normal(size=len(x))
    dummies = (sparse.coo_array((np.ones(len(x)), (np.arange(len(x)), codes))) for codes in (worker, firm))
    X = sparse.hstack([x[:, None], *dummies], "csc")
    theta = spsolve((X.T @ X + 1e-10 * sparse.eye_array(X.shape[1])).tocsc(), X.T @ y)
    return pd.DataFrame({"worker": worker, "firm": firm, "x": x, "y": y}), np.mean((X @ theta - y) ** 2)


@pytest.mark.parametrize("solver", ["batch", "sgd", "minibatch"])
def test_a_slope_that_the_levels_hide_is_found(solver):
    frame, slope = hidden_slope()
    result = command_json("fit", write(frame, "a.parquet"), "--formula", "y ~ x + C(g)", "--solver", solver)
    assert result["converged"]
    assert result["coefficients"]["x"] == pytest.approx(slope, rel=1e-4)


@pytest.mark.parametrize("alpha", [0, 1e-18])
def test_conjugate_gradient_does_not_stop_at_a_small_gradient(alpha):
    frame, slope = hidden_slope(spread=0.0005)
    fitted = lrpipe.fit(frame, formula="y ~ x + C(g)", alpha=alpha).fitted
    assert (fitted.solver, fitted.descent.converged) == ("cg", True)
    assert fitted.coefficients["x"] == pytest.approx(slope, rel=1e-4)


def test_conjugate_gradient_is_not_misled_by_offsets_without_an_intercept():
    frame = hidden_slope()[0]
    frame["h"], frame["x"] = frame.index % 200, np.sin(frame.index)
    frame["y"] += frame.x + np.cos(frame.h)
    shifted = frame.assign(x=1e3 * frame.x + 1.7e9, y=frame.y + 1e6)
    fitted = lrpipe.fit(shifted, formula="y ~ 0 + x + C(g) + C(h)").fitted
    assert fitted.descent.converged
    assert fitted.rmse == pytest.approx(lrpipe.fit(frame, formula="y ~ x + C(g) + C(h)").fitted.rmse, rel=1e-6)


@pytest.mark.parametrize(("solver", "epochs"), [("sgd", 200), ("cg", 1), ("batch", 1)])
def test_given_epochs_that_stall_are_not_converged(solver, epochs):
    fitted = lrpipe.fit(hidden_slope()[0], formula="y ~ x + C(g)", solver=solver, epochs=epochs).fitted
    assert not fitted.descent.converged
    assert f"ran out of epochs after {epochs} and has not converged" in convergence(fitted)


def test_given_epochs_that_reach_the_optimum_are_converged():
    frame = hidden_slope(spread=100, levels=1000)[0]
    fitted = lrpipe.fit(frame, formula="y ~ x + C(g)", solver="sgd", epochs=100).fitted
    optimum = lrpipe.fit(frame, formula="y ~ x + C(g)", solver="cg").fitted.rmse ** 2
    assert fitted.descent.converged
    assert fitted.descent.excess_cost == pytest.approx(fitted.rmse**2 / optimum - 1, abs=1e-5)


@pytest.mark.parametrize(("solver", "tolerance"), [("batch", 1e-6), ("minibatch", 1e-3)])
def test_weakly_linked_categories_reach_the_optimum(solver, tolerance):
    frame, least = movers()
    formula = "y ~ x + C(worker) + C(firm)"
    result = command_json("fit", write(frame, "a.parquet"), "--formula", formula, "--solver", solver)
    assert result["converged"]
    assert result["rmse"] ** 2 == pytest.approx(least, rel=tolerance)


def test_wide_cross_validation_finds_the_hidden_slope():
    write(hidden_slope(spread=0.001, levels=1600)[0], "data/a.parquet")
    result = run(formula="y ~ x + C(g)")
    assert result["cross_validation"]["rmse"] == pytest.approx(1.04, abs=0.04)


def near_duplicates(distance):
    random = np.random.default_rng(0)
    X = np.repeat(random.normal(size=(2000, 3)), 4, axis=1) + distance * random.normal(size=(2000, 12))
    return pd.DataFrame(X).add_prefix("x").assign(y=X[:, ::4] @ [3, -2, 1] + random.normal(size=2000))


@pytest.mark.parametrize("distance", [1e-3, 1e-5, 1e-7, 0])
def test_the_lasso_settles_on_near_duplicates(distance, caplog):
    frame, alpha = near_duplicates(distance), 0.01
    model = lrpipe.fit(frame, target="y", alpha=alpha, l1_ratio=1, standardize=False)
    beta = np.array(list(model.coefficients.values())[1:])
    pull = frame.drop(columns="y").T @ (frame.y - model.predict(frame)) / len(frame)
    assert model.to_dict()["converged"]
    assert "settle" not in caplog.text
    assert np.abs(pull).max() <= alpha * (1 + 1e-7)  # with the next line, the conditions for an optimum
    np.testing.assert_allclose(pull[beta != 0], alpha * np.sign(beta[beta != 0]), rtol=1e-7)


def test_a_lasso_that_does_not_settle_is_not_converged(monkeypatch, caplog):
    monkeypatch.setattr("lrpipe.fitting.solvers.penalised.SWEEP_TOLERANCES", (1e-10,))
    model = lrpipe.fit(near_duplicates(1e-4), target="y", alpha=0.01, l1_ratio=1)
    assert not model.to_dict()["converged"]
    assert "did not settle" in caplog.text


def test_memory_does_not_change_sgd_on_hundreds_of_levels():
    write(hidden_slope(spread=100, rows=12_000, levels=600)[0], "a.parquet")
    arguments = ("fit", "a.parquet", "--formula", "y ~ x + C(g)", "--solver", "sgd", "--epochs", 2, "--memory")
    assert command_json(*arguments, "500MB")["coefficients"] == command_json(*arguments, "1GB")["coefficients"]


@pytest.mark.parametrize("solver", ["sgd", "minibatch"])
def test_memory_does_not_change_a_stochastic_solver_on_a_thousand_levels(solver):
    frame = hidden_slope(spread=100, rows=12_000, levels=1000)[0]
    fits = (lrpipe.fit(frame, formula="y ~ x + C(g)", solver=solver, memory=each) for each in ("640MB", "2GB"))
    assert next(fits).coefficients == next(fits).coefficients
