"""Data that breaks careless arithmetic, for every solver."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import SOLVERS, assert_same, run, table, write
from hypothesis import given
from hypothesis import strategies as st

import lrpipe
from lrpipe.linalg.block import block_rows

every_solver = pytest.mark.parametrize("solver", SOLVERS)


def tolerance(solver):
    return 1e-2 if solver in ("sgd", "minibatch") else 1e-8


@every_solver
def test_columns_of_very_different_scale(solver):
    random = np.random.default_rng(0)
    big, small = 1e7 * random.standard_normal(500), random.standard_normal(500)
    model = lrpipe.fit({"big": big, "small": small, "y": 1 + 2e-7 * big + 3 * small}, target="y", solver=solver)
    assert model.coefficients == pytest.approx({"Intercept": 1, "big": 2e-7, "small": 3}, rel=tolerance(solver))


@every_solver
def test_a_line_in_millisecond_timestamps(solver):
    x = 1_700_000_000_000 + np.arange(0, 20_000, 4)
    frame = pd.DataFrame({"x": x, "y": 7 + 0.5 * (x - x[0])})
    model = lrpipe.fit(frame, target="y", solver=solver, out="model.json")
    assert model.coefficients["x"] == pytest.approx(0.5, rel=1e-6)
    np.testing.assert_allclose(model.predict(frame), frame.y, atol=1e-2 if solver in ("sgd", "minibatch") else 1e-8)


def test_gaps_in_a_column_with_a_large_offset_cost_no_digits():
    x = 1.7e12 + np.arange(300_000.0)
    frame = pd.DataFrame({"x": np.where(np.arange(300_000) < 140_000, np.nan, x), "y": 0.5 * (x - x[0])})
    assert lrpipe.fit(frame, target="y").coefficients["x"] == pytest.approx(0.5, rel=1e-12)


@every_solver
def test_the_storage_type_does_not_matter(solver):
    frame = (table()[["a", "b", "y"]] * 100).round()
    fits = [lrpipe.fit(frame.astype(kind), target="y", solver=solver).coefficients for kind in ("f4", "f8", "i8")]
    assert fits[0] == fits[1] == fits[2]


@every_solver
def test_constant_duplicate_and_dummy_columns_are_aliased(solver):
    frame = table(1000)
    best = lrpipe.fit(frame, target="y").predict(frame)
    frame = frame.assign(flat=0.1, twin=frame.a).join(pd.get_dummies(frame.g)).drop(columns="g")
    for i, (start, stop) in enumerate([(0, 7), (7, 400), (400, 1000)]):
        write(frame[start:stop], f"data/{i}.parquet")
    model = lrpipe.fit("data", target="y", solver=solver)
    assert model.fitted.aliased == ["flat", "twin", "south"]
    assert [model.coefficients[name] for name in model.fitted.aliased] == [0, 0, 0]
    assert solver != "exact" or model.std_errors["twin"] is None
    np.testing.assert_allclose(model.predict(frame), best, atol=10 * tolerance(solver))


def test_a_float32_sum_of_columns_is_aliased_in_one_pass():
    frame = table(300_000)[["a", "b", "y"]].astype("f4")
    fitted = lrpipe.fit(frame.assign(total=frame.a + frame.b), target="y").fitted
    assert (fitted.aliased, fitted.passes) == (["total"], 1)


@every_solver
def test_a_constant_target(solver):
    model = lrpipe.fit(table().assign(y=0.3), target="y", solver=solver, out="model.json")
    assert list(model.coefficients.values()) == [0.3, 0, 0, 0, 0]
    assert json.loads(json.dumps(model.to_dict(), allow_nan=False))["r2"] is None
    assert "RMSE 0" in lrpipe.load("model.json").summary()


@every_solver
def test_an_offset_in_the_target_leaves_ridge_slopes_alone(solver):
    frame = table()
    plain, moved = (lrpipe.fit(frame.assign(y=frame.y + c), target="y", alpha=0.5, solver=solver) for c in (0, 1e6))
    assert_same(moved.coefficients | {"Intercept": 0}, plain.coefficients | {"Intercept": 0}, tolerance(solver))


@given(st.lists(st.integers(1, 399), max_size=6), st.randoms(use_true_random=False), st.integers(-8, 8))
def test_chunking_file_order_and_scaling_do_not_change_a_fit(tmp_path_factory, cuts, random, power):
    frame, folder = table(400), tmp_path_factory.mktemp("drops")
    frame.loc[::9, "a"] = np.nan
    expected = lrpipe.fit(frame, target="y").coefficients
    edges = sorted({0, 400, *cuts})
    for name, start, stop in zip(random.sample(range(100), len(edges)), edges, edges[1:]):
        write(frame[start:stop].assign(b=frame.b * 10.0**power), folder / f"{name}.parquet")
    found = lrpipe.fit(folder, target="y").coefficients
    assert_same(found | {"b": found["b"] * 10.0**power}, expected, 1e-11)


def test_one_row_more_than_a_block_takes_one_pass():
    frame = table(block_rows(3) + 1)
    model = lrpipe.fit(frame, target="y", features="a,b")
    expected = np.linalg.lstsq(np.c_[np.ones(len(frame)), frame.a, frame.b], frame.y)[0]
    np.testing.assert_allclose(list(model.coefficients.values()), expected, rtol=1e-11)
    assert model.fitted.passes == 1


def test_large_ill_conditioned_data_takes_further_passes_unasked():
    x = np.tile(np.arange(21.0), 8000)
    formula = "y ~ x + " + " + ".join(f"I(x ** {k})" for k in range(2, 10))
    fitted = lrpipe.fit({"x": x, "y": sum(x**k for k in range(10))}, formula=formula).fitted
    assert list(fitted.coefficients.values()) == pytest.approx([1] * 10, rel=1e-12)
    assert fitted.passes > 1


@every_solver
def test_too_few_complete_rows_gives_both_counts(solver):
    write(table(2)[["a", "b", "y"]], "data/1.csv"), write(table(9)[["a", "b", "y"]].assign(a=np.nan), "data/2.parquet")
    with pytest.raises(lrpipe.InputError, match='2 rows to learn from and 3 terms.*"a" is missing'):
        lrpipe.fit("data", target="y", missing="drop", solver=solver)


@pytest.mark.parametrize("value", [1e200, np.inf])
@pytest.mark.parametrize(("name", "place"), [("wild.csv", "line 19"), ("wild.parquet", "row 18")])
def test_a_wild_cell_is_named(value, name, place):
    frame = table()
    frame.loc[17, "b"] = value
    with pytest.raises(lrpipe.InputError, match=f'{name}, {place}, column "b"'):
        lrpipe.fit(write(frame, name), target="y")
    assert lrpipe.fit(name, target="y", where="b < 1e9").fitted.rows == 599


@every_solver
def test_threads_and_memory_never_change_a_bit(solver, small_chunks):
    for i in range(3):
        write(table(2500, i), f"data/{i}.csv")
    resources = [{"threads": 1, "memory": "700MB"}, {"threads": 5, "memory": "4GB"}]
    first, second = (run(workspace=f"ws{i}", target="y", solver=solver, **each) for i, each in enumerate(resources))
    for part in ("test", "learning_curve"):
        assert first[part] == second[part]
    assert first["model"]["coefficients"] == second["model"]["coefficients"]
    first, second = (lrpipe.fit("data", target="y", solver=solver, **each).coefficients for each in resources)
    assert first == second


def test_a_job_that_cannot_fit_is_refused_with_the_figure():
    with pytest.raises(lrpipe.InputError, match=r'Pass memory="\d+MB"'):
        lrpipe.fit(table(), target="y", memory="100MB")
