"""No rows, file or stored model can make a kernel index outside its arrays."""

import base64
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import threadpoolctl
from helpers import cli, command_json, table, write

import lrpipe
from lrpipe.fitting import from_sources
from lrpipe.kernels import tiles
from lrpipe.linalg.block import Block, Layout
from lrpipe.linalg.labels import Labels
from lrpipe.linalg.linear import Linear, row_arguments
from lrpipe.linalg.moments import moments_of

LAYOUT, LABELS = Layout(1, (-1,)), Labels.from_lists([["a", "b"]])


def block(codes=(0, 1, 1), width=2, labels=LABELS, rows=3):
    values = np.arange(float(rows * width)).reshape(rows, width)
    return Block(LAYOUT, (values,), np.array(codes, np.int32)[:, None], labels)


@pytest.mark.skipif(os.environ.get("NUMBA_BOUNDSCHECK") != "1", reason="for `make test-bounds`")
def test_kernels_are_compiled_with_bounds_checks():
    with pytest.raises(IndexError):
        tiles.add_pairs(np.array([[0, 1]], np.int32), 0, 1, np.empty(0), np.zeros((2, 2))[:, :1].copy())
    assert tiles.add_pairs.compiled


@pytest.mark.parametrize("bad", [{"codes": (0, 1, 2)}, {"codes": (0, -2, 1)}, {"width": 0}, {"rows": 2}], ids=str)
def test_a_malformed_block_reaches_no_kernel(bad):
    basis = moments_of(block(), 100).basis
    linear = Linear(basis, np.zeros(basis.size), np.zeros(1))
    for use in (lambda rows: moments_of(rows, 100), lambda rows: row_arguments(basis, rows), linear.predict):
        with pytest.raises(lrpipe.InputError, match="Some rows have"):
            use(block(**bad))


def test_a_new_level_can_be_predicted_but_not_learned():
    basis, rows = moments_of(block(), 100).basis, block(labels=Labels.from_lists([["a", "new"]]))
    linear = Linear(basis, np.array([0, 0, -1, 1.0, 2.0]), np.array([7.0]))
    twice = rows.recoded(Labels.from_lists([["b", "a"]]))
    np.testing.assert_allclose(linear.predict(twice) - basis.shift[-1], [1, 7, 7])
    with pytest.raises(lrpipe.InputError, match="a level that the first pass did not see"):
        row_arguments(basis, rows)


@pytest.mark.parametrize("options", [{}, {"errors": "robust"}, {"cluster": "site"}], ids=str)
@pytest.mark.parametrize("change", ["a new level", "a new gap", "other numbers", "the same size and time", "cut short"])
def test_a_file_rewritten_between_passes_is_named(change, options, monkeypatch):
    frame = table().assign(site=np.arange(600) % 30)
    write(frame, "data/still.csv")
    path, train = Path(write(frame, "data/moving.csv")), from_sources.train
    before = path.stat()

    def rewrite_and_train(*arguments):
        if change == "the same size and time":
            path.write_text(path.read_text().replace("3", "4"))
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        else:
            rewritten = {
                "a new level": frame.assign(g=frame.g.replace("east", "west")),
                "a new gap": frame.assign(a=frame.a.where(frame.index % 2 == 0)),
                "other numbers": frame.assign(y=frame.y + 1),
                "cut short": frame[:10],
            }
            write(rewritten[change], path)
        return train(*arguments)

    monkeypatch.setattr(from_sources, "train", rewrite_and_train)
    with pytest.raises(lrpipe.InputError, match="moving.csv changed while it was being read"):
        lrpipe.fit("data", formula="y ~ a + b + g", **options)


def test_a_remote_file_is_refused_only_if_it_changes(monkeypatch):
    url, train = "memory://moving/rows.csv", from_sources.train
    table().to_csv(url, index=False)
    assert lrpipe.fit("memory://moving", target="y").fitted.rows == 600
    monkeypatch.setattr(
        from_sources, "train", lambda *arguments: table(seed=1).to_csv(url, index=False) or train(*arguments)
    )
    with pytest.raises(lrpipe.InputError, match="rows.csv changed"):
        lrpipe.fit("memory://moving", target="y")


def test_a_file_may_change_once_its_rows_are_copied(monkeypatch):
    expected, train = lrpipe.fit(write(table(), "a.csv"), target="y", solver="cg"), from_sources.train
    monkeypatch.setattr(from_sources, "train", lambda *arguments: write(table(seed=1), "a.csv") and train(*arguments))
    assert lrpipe.fit("a.csv", target="y", solver="cg").coefficients == expected.coefficients


def test_an_array_that_gains_a_gap_between_passes_is_refused(monkeypatch):
    from lrpipe import estimator

    frame, train = table(), estimator.train
    X = frame[["a", "b"]].to_numpy(copy=True)

    def spoil_and_train(*arguments):
        X[5, 0] = np.nan
        return train(*arguments)

    monkeypatch.setattr(estimator, "train", spoil_and_train)
    with pytest.raises(lrpipe.InputError, match="a missing value that the first pass did not see"):
        lrpipe.LinearRegression().fit(X, frame.y)


@pytest.mark.parametrize("gap", [99, -1])
def test_an_edited_indicator_is_refused(gap):
    frame = table()
    lrpipe.fit(write(frame.assign(a=frame.a.where(frame.index > 5)), "a.csv"), target="y", out="model.json")
    stored = json.loads(Path("model.json").read_text())
    stored["predictor"]["gaps"] = [gap]
    Path("model.json").write_text(json.dumps(stored))
    with pytest.raises(lrpipe.InputError, match="damaged"):
        lrpipe.load("model.json").predict("a.csv")


@pytest.mark.parametrize("edit", ["a repeated key", "a byte more"])
def test_an_edited_online_state_is_refused(edit):
    cli("online", "state.json", "--target", "y", stdin=table(20).to_csv(index=False))
    stored = json.loads(Path("state.json").read_text())
    if edit == "a repeated key":
        stored["keys"].append(stored["keys"][0])
    else:
        stored["core"] = base64.b64encode(base64.b64decode(stored["core"]) + b"0").decode()
    Path("state.json").write_text(json.dumps(stored))
    with pytest.raises(lrpipe.InputError, match="damaged"):
        lrpipe.load("state.json")


def assert_clustered_errors(result, frame):
    X = sm.add_constant(pd.get_dummies(frame[["a", "g"]], columns=["g"], drop_first=True, dtype=float))
    truth = sm.OLS(frame.y, X).fit(method="qr", cov_type="cluster", cov_kwds={"groups": frame.c})
    np.testing.assert_allclose(list(result["std_errors"].values()), truth.bse, rtol=1e-7)


def clustered(g, clusters):
    random = np.random.default_rng(0)
    a, c = random.normal(size=len(g)), random.integers(0, clusters, len(g))
    return pd.DataFrame({"g": random.permutation(g), "c": c, "a": a, "y": a + np.sin(c) + random.normal(size=len(g))})


def test_more_clusters_than_levels_survive_a_temporary_copy():
    """So many levels occur once that the sample promises too many for the exact solver, and the rows are spooled."""
    frame = clustered(np.r_[np.arange(2000) % 20, np.arange(20, 1020)], 4000)
    result = command_json("fit", write(frame, "a.csv"), "--formula", "y ~ a + C(g)", "--cluster", "c")
    assert_clustered_errors(result, frame)


def test_a_cluster_in_each_file_survives_a_temporary_copy():
    frame = clustered(np.r_[np.arange(3000) % 20, np.arange(20, 20_000)], 130)
    for c, rows in frame.groupby("c"):
        write(rows, f"data/{c}.csv")
    result = command_json("fit", "data", "--formula", "y ~ a + C(g)", "--cluster", "c", "--where", "g < 20")
    assert_clustered_errors(result, frame[frame.g < 20])


def test_overlapping_fits_leave_the_threads_of_blas_as_they_were(monkeypatch):
    first_in, second_in, first_out = (threading.Event() for _ in range(3))
    train, during = from_sources.train, []

    def counts():
        return {each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"}

    def train_in_turn(*arguments):
        if first_in.is_set():
            second_in.set()
            first_out.wait(60)
            during.append(counts())
        else:
            first_in.set()
            second_in.wait(60)
        return train(*arguments)

    monkeypatch.setattr(from_sources, "train", train_in_turn)
    before = max(counts())
    with ThreadPoolExecutor(1) as host:  # a thread that ends leaves the limit to others
        host.submit(threadpoolctl.threadpool_limits, 2, "blas")
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(lrpipe.fit, table(), target="y")
        first_in.wait(60)
        second = pool.submit(lrpipe.fit, table(), target="y")
        first.result()
        first_out.set()
        second.result()
    after = counts()
    with ThreadPoolExecutor(1) as host:
        host.submit(threadpoolctl.threadpool_limits, before, "blas")
    assert (during, after) == ([{1}], {2})
