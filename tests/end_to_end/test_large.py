"""Inputs long enough that compiled kernels read each column where it lies, and the engine's use of memory."""

import errno
import os
import threading
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from helpers import assert_same, cli, run, stored, table, wait_for, write

import lrpipe
from lrpipe.compute import storage
from lrpipe.compute.engine import Engine
from lrpipe.compute.memory import MB
from lrpipe.kernels.panels import LEAST_ROWS_APART
from lrpipe.options.groups import Resources

ROWS = 5 * LEAST_ROWS_APART + 7


def packed(X):
    """A view whose cells are not aligned."""
    records = np.zeros(len(X), [("flag", "u1"), ("cells", "f8", X.shape[1:])])
    records["cells"] = X
    return records["cells"]


LAYOUTS = {
    "rows": np.ascontiguousarray,
    "columns": np.asfortranarray,
    "float32 columns": lambda X: np.asfortranarray(X, "f4"),
    "backwards": lambda X: np.flip(np.flip(X).copy()),
    "every other": lambda X: np.repeat(X.astype("f4"), 2, axis=0)[::2],
    "unaligned": packed,
    "big-endian": lambda X: X.astype(">f8"),
    "long": lambda X: X.astype(np.longdouble),
    "integers": lambda X: X.astype(np.int16),
}


@pytest.mark.parametrize("lay_out", LAYOUTS.values(), ids=LAYOUTS)
def test_arrays_give_the_same_fit_however_they_lie_in_memory(lay_out):
    random = np.random.default_rng(0)
    X = random.integers(-500, 500, (ROWS, 4)).astype(float)
    y = X @ [1, -2, 3, 0] + random.integers(0, 50, ROWS)
    truth = np.linalg.lstsq(np.c_[np.ones(ROWS), X], y)[0]
    model = lrpipe.LinearRegression().fit(lay_out(X), lay_out(y), np.broadcast_to(2.0, ROWS))
    assert [model.intercept_, *model.coef_] == pytest.approx(truth, rel=1e-9)
    np.testing.assert_allclose(model.predict(lay_out(X)), truth[0] + X @ truth[1:], atol=1e-8)


def test_a_dask_array_that_misstates_its_shape_is_refused():
    X = np.random.default_rng(0).random((ROWS, 4))
    narrow = da.from_array(X).map_blocks(lambda rows: rows[:, :3], dtype="f8")
    model = lrpipe.LinearRegression().fit(X, X[:, 0])
    with pytest.raises(lrpipe.InputError, match="should have 4 columns"):
        model.predict(narrow).compute()
    with pytest.raises(lrpipe.InputError, match="should have 4 columns"):
        model.fit(narrow, X[:, 0])


def test_a_stray_carriage_return_in_a_row_that_needs_mending():
    Path("a.csv").write_bytes(b"x,g,y\n" + b"1,a,2\n2,b,5\n3,a,6\n" * 10 + b'4,5" \rb,7\n5,b,1\n')
    assert lrpipe.fit("a.csv", target="y", features="x", encoding="utf-8", bad_rows="skip").fitted.rows >= 31


@pytest.fixture
def mixed():
    frame, random = table(ROWS), np.random.default_rng(1)
    return frame.assign(
        a=frame.a.astype("f4").mask(random.random(ROWS) < 0.2),
        count=random.integers(0, 2**40, ROWS),
        small=random.integers(0, 9, ROWS).astype("i1"),
        w=random.integers(0, 3, ROWS),
    )


@pytest.mark.parametrize("solver", ["exact", "cg"])
def test_columns_of_mixed_types_fit_as_in_statsmodels(mixed, solver):
    formula, used = "y ~ a + I(count / 1e12) + small + g * b", mixed.query("w > 0 and small != 3").dropna()
    options = {"weights": "w", "where": "small != 3", "missing": "drop", "solver": solver}
    model = lrpipe.fit(write(mixed, "a.parquet"), formula=formula, **options)
    truth = smf.wls(formula, used.astype({"a": "f8"}), weights=used.w).fit()
    assert sorted(model.coefficients.values()) == pytest.approx(sorted(truth.params), rel=1e-7)
    np.testing.assert_allclose(model.predict(used), truth.fittedvalues, atol=1e-7)


def test_ranges_and_gaps_are_found_in_every_tile(mixed):
    mixed.loc[:999, "a"] = np.nan
    mixed.loc[ROWS - 1, "b"] = -5000
    model = lrpipe.fit(mixed, target="y", features="a,b,count").fitted
    numbers = mixed[["a", "b", "count", "y"]].astype("f8")
    assert (model.predictor.low, model.predictor.high) == (list(numbers.min()), list(numbers.max()))
    assert model.missing == {"a": mixed.a.isna().sum()}
    mixed.loc[ROWS - 2, "a"] = -np.inf
    with pytest.raises(lrpipe.InputError, match=f'row {ROWS - 1}, column "a": -inf'):
        lrpipe.fit(mixed, target="y")


def test_a_prediction_does_not_depend_on_the_rows_around_it(mixed):
    model = lrpipe.fit(mixed, formula="y ~ a + count + small + g * b")
    np.testing.assert_array_equal(model.predict(mixed)[:20], model.predict(mixed[:20]))


def test_mixed_columns_are_stored_exactly_whether_runs_wait_in_memory_or_on_disk(mixed, monkeypatch):
    monkeypatch.setattr("lrpipe.linalg.block.BLOCK_CELLS", 5 * LEAST_ROWS_APART + 10_000)
    monkeypatch.setattr("lrpipe.data.shuffle.RUN_BYTES", 1)
    write(mixed, "data/a.parquet")
    options = {"target": "y", "features": "a,b,count,small", "test_size": 0}
    run(**options)
    monkeypatch.setattr(Engine, "room", lambda engine, task_bytes: 0)
    run(workspace="tight", **options)
    np.testing.assert_array_equal(rows := stored(), stored("tight"))
    expected = mixed[["a", "b", "count", "small", "y"]].sort_values("count").to_numpy("f8")
    np.testing.assert_array_equal(rows[rows[:, 2].argsort()], expected)


@pytest.mark.parametrize("options", [{}, {"alpha": "auto"}])
def test_spooled_rows_keep_their_levels_across_files(options):
    for i in range(3):
        frame = table(400, i)
        write(frame.assign(g=frame.g + frame.index.map(lambda row, i=i: str(row % (i + 2)))), f"data/{i}.parquet")
    found = lrpipe.fit("data", target="y", solver="cg", scratch="scratch", **options)
    assert_same(found, lrpipe.fit("data", target="y", **options), 1e-7)
    assert os.listdir("scratch") == []


def test_a_bad_value_in_a_late_file_leaves_no_predictions():
    model = lrpipe.fit(table(), target="y")
    write(table(), "data/1.csv"), write(table().assign(a=[*[1] * 599, "x"]), "data/2.csv")
    with pytest.raises(lrpipe.InputError, match="2.csv, line 601"):
        model.predict_to("data", "out.parquet")
    assert os.listdir() == ["data"]


def test_kernels_are_compiled_once_and_then_loaded_from_the_cache():
    write(pd.DataFrame({"x": np.arange(ROWS) % 7, "y": np.sin(np.arange(ROWS))}), "a.parquet")
    first, second = (cli("fit", "a.parquet", "--target", "y", env={"NUMBA_CACHE_DIR": "cache"}) for _ in range(2))
    assert ("Compiling" in first.stderr, second.stderr, second.stdout) == (True, "", first.stdout)


def test_small_tasks_get_more_threads_than_large_ones_and_the_limit_is_named(monkeypatch, caplog):
    monkeypatch.setattr("lrpipe.compute.engine.ADVICE_SECONDS", 0)
    engine, together = Engine(Resources(threads=8)), threading.Barrier(8, timeout=60)
    assert sorted(engine.map(lambda _: together.wait(), range(8), 50 * MB)) == list(range(8))
    assert not caplog.text
    assert len(set(engine.map(lambda _: threading.get_ident(), range(40), 240 * MB))) <= 2
    assert "--memory 1GB left room for 2 of 8 threads. All need 3GB." in caplog.text


def test_a_write_that_fails_in_the_background_is_not_lost(monkeypatch):
    failures = []

    def failing_once(descriptor):
        if not failures:
            failures.append(descriptor)
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", failing_once)
    with pytest.raises(OSError, match="Input/output"), storage.replacing(storage.absolute("out"), drafts=os.getcwd()):
        wait_for(lambda: failures)
    assert os.listdir() == []


def test_run_says_that_it_does_not_use_a_scratch_folder(caplog):
    write(table(), "data/a.csv")
    run(target="y", scratch="elsewhere")
    assert "Only `lrpipe fit` uses --scratch" in caplog.text


@pytest.mark.parametrize("features", ["a", "a,b,g"])
@pytest.mark.parametrize("extra", [",7", ","])
def test_a_short_row_is_not_hidden_by_a_long_one(features, extra, small_chunks):
    lines = table(3000)[["y", "a", "b", "g"]].to_csv(index=False).splitlines()
    lines[1000], lines[1001] = lines[1000].rsplit(",", 1)[0], lines[1001] + extra
    Path("a.csv").write_text("\n".join(lines))
    with pytest.raises(lrpipe.InputError, match="line 1001: it has 3 fields"):
        lrpipe.fit("a.csv", target="y", features=features)
