"""Shuffle, split, learning curves and evaluation."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import assert_same, retrain, run, snapshot, stored, table, write
from scipy import stats

import lrpipe
from lrpipe.compute import storage
from lrpipe.data.stored import StoredDataset
from lrpipe.design.terms import choose_terms
from lrpipe.fitting.curves import SIZES, curve_shares
from lrpipe.linalg.labels import Labels
from lrpipe.workspace.session import open_session


def numbered(rows, start=0):
    return pd.DataFrame({"x": np.sin(np.arange(start, start + rows)), "y": np.arange(start, start + rows)})


def test_sorted_rows_are_stored_once_each_in_uniform_order(small_chunks):
    write(numbered(30_000), "data/sorted.csv")
    run(target="y")
    order = np.concatenate([stored(), stored(held_out=True)])[:, -1]
    assert sorted(order) == list(range(30_000))
    cells = np.histogram2d(np.arange(30_000), order, 20)[0]
    assert 0.001 < stats.chi2_contingency(cells).pvalue < 0.999
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.02
    assert np.mean(np.diff(order) > 0) == pytest.approx(0.5, abs=0.01)
    run(workspace="other", target="y", seed=1)
    assert not np.array_equal(stored("other")[:50], stored()[:50])


def test_zarr_reads_what_was_stored(small_chunks):
    write(table(3001), "data/a.parquet")
    run(target="y", test_size=0)
    group = zarr.open_group(next(Path("ws/drops").iterdir()), mode="r")
    np.testing.assert_array_equal(group["values"][:], stored())
    assert group["codes"].shape == (3001, 1)


def test_float32_is_used_only_where_it_loses_nothing():
    write(table().round(0), "data/whole.csv"), write(table(seed=1), "data/fractions.csv")
    run(target="y")
    assert {zarr.open_array(drop / "values").dtype.name for drop in Path("ws/drops").iterdir()} == {
        "float32",
        "float64",
    }


def test_a_row_keeps_its_side_as_files_come_and_grow(small_chunks):
    write(numbered(4000), "data/a.csv")
    run(target="y")
    before = set(stored(held_out=True)[:, -1])
    assert len(before) == pytest.approx(400, abs=70)
    write(numbered(9000), "data/a.csv"), write(numbered(500, 9000), "data/b.csv")
    retrain()
    assert {y for y in stored(held_out=True)[:, -1] if y < 4000} == before
    write(numbered(4000), "other/renamed.parquet")
    run("other", "second", target="y")
    assert set(stored("second", held_out=True)[:, -1]) == before


def test_split_by_keeps_groups_on_one_side_across_drops():
    for i in range(2):
        frame = numbered(2000, 2000 * i)
        write(frame.assign(user=frame.y % 200), f"data/{i}.{['csv', 'parquet'][i]}")
    result = run(target="y", split_by="user", test_size=0.3)
    training, held_out = (set(stored(held_out=side)[:, -1] % 200) for side in (False, True))
    assert not training & held_out
    assert len(held_out) == pytest.approx(60, abs=20)
    assert list(result["model"]["coefficients"]) == ["Intercept", "x"]


def ols(rows):
    return np.linalg.lstsq(np.c_[np.ones(len(rows)), rows[:, :-1]], rows[:, -1])[0]


def residuals(theta, rows):
    return rows[:, -1] - theta[0] - rows[:, :-1] @ theta[1:]


def test_curves_equal_refits_on_the_same_rows(small_chunks):
    write(table(3000), "data/a.csv"), write(table(2000, 1), "data/b.csv")
    result = run(target="y", features="a,b")
    curve = result["learning_curve"]
    with open_session("ws", None, {}) as session:
        dataset = StoredDataset(session.pool(session.before, {drop.content: 1.0 for drop in session.before.drops}))

        def rows(fold, share):
            return dataset.select([fold]).between(0, share).arrays(Labels())[0].compute()

        terms = len(choose_terms(dataset.design, dataset.moments, False))
        for i, share in enumerate(curve_shares(dataset.rows, terms, SIZES)):
            costs = []
            for k in range(5):
                fitted = np.concatenate([rows(j, share) for j in range(5) if j != k])
                costs.append(
                    [len(fitted), *(np.mean(residuals(ols(fitted), r) ** 2) / 2 for r in (fitted, rows(k, 1)))]
                )
            size, training, validation = np.mean(costs, axis=0)
            assert (curve["sizes"][i], curve["train_cost"][i], curve["cv_cost"][i]) == pytest.approx(
                (round(size), training, validation)
            )
    assert len(curve["sizes"]) == 12
    assert result["cross_validation"]["rmse"] == pytest.approx(np.sqrt(2 * validation))


def gaussian(rows, features):
    random = np.random.default_rng(0)
    X = random.standard_normal((rows, features), np.float32)
    return pd.DataFrame(X).add_prefix("x").assign(y=X.sum(axis=1) + random.standard_normal(rows, np.float32))


def test_few_rows_and_many_features_want_more_data():
    write(gaussian(300, 100), "data/a.parquet")
    result = run(target="y", max_rows="auto")
    assert (result["learning_curve"]["verdict"], result["learning_curve"]["enough_rows"]) == ("more-data-helps", None)
    assert result["model"]["rows"] + result["test"]["rows"] == 300


def test_a_million_rows_reach_a_plateau_and_max_rows_acts_on_it():
    write(gaussian(1_000_000, 5), "data/a.parquet")
    result = run(target="y", max_rows="auto")
    assert result["learning_curve"]["verdict"] == "plateau"
    assert result["model"]["rows"] == result["learning_curve"]["enough_rows"] < 100_000
    assert result["test"]["rmse"] == pytest.approx(1, abs=0.01)
    assert run(max_rows=1234)["model"]["rows"] == 1234


@pytest.mark.parametrize("sampled", [False, True])
def test_scores_are_those_of_the_held_out_rows(sampled, monkeypatch):
    if sampled:
        monkeypatch.setattr("lrpipe.data.pool.SAMPLE_CELLS", 3000)
    write(table(20_000), "data/a.parquet")
    result = run(target="y", features="a,b")
    training, test = stored(), stored(held_out=True)
    errors, scores = residuals(ols(training), test), result["test"]
    np.testing.assert_allclose(list(result["model"]["coefficients"].values()), ols(training))
    assert scores.pop("mae") == pytest.approx(np.abs(errors).mean(), rel=0.05 if sampled else 1e-9)
    baseline = np.sqrt(np.mean((test[:, -1] - training[:, -1].mean()) ** 2))
    rmse = np.sqrt(np.mean(errors**2))
    assert scores == pytest.approx(
        {"rows": len(test), "rmse": rmse, "r2": 1 - rmse**2 / test[:, -1].var(), "baseline_rmse": baseline}
    )


@pytest.mark.parametrize("options", [{}, {"errors": "robust", "weights": "b"}, {"cluster": "g"}])
def test_run_with_nothing_held_out_equals_fit(options):
    write(table(), "data/a.csv"), write(table(seed=1), "data/b.parquet")
    result, model = run(target="y", test_size=0, **options), lrpipe.fit("data", target="y", **options)
    assert result["test"] is None
    assert_same(result, model)
    assert_same(result["model"]["std_errors"], model.std_errors)


def test_a_second_identical_run_redoes_nothing(monkeypatch):
    write(table(), "data/a.csv")
    first, before = run(target="y"), snapshot("ws")
    monkeypatch.setattr("lrpipe.readers.contents._hash_segment", None)
    second = run(target="y")
    assert (second["status"], second["version"], second["test"]) == ("unchanged", 1, first["test"])
    assert snapshot("ws") == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "b.csv is empty"),
        ("a,g,y\n1,north,2\n", 'b.csv has no column "b"'),
        ("a,b,g,y\n1,2,east,3\n1,12..5,east,3\n", 'b.csv, line 3, column "b": "12..5" is not a number'),
    ],
)
def test_bad_input_leaves_the_workspace_as_it_was(content, message):
    write(table(), "data/a.csv")
    run(target="y")
    before = snapshot("ws")
    Path("data/b.csv").write_text(content)
    with pytest.raises(lrpipe.InputError, match=message):
        run(target="y")
    assert snapshot("ws") == before
    with pytest.raises(lrpipe.InputError, match=message):
        run("data/b.csv", "new", target="y", features="a,b")
    assert not os.path.exists("new")


def test_a_folder_with_other_files_is_not_made_a_workspace():
    write(table(), "data/a.csv")
    with pytest.raises(lrpipe.InputError, match="holds other files"):
        run(workspace="data", target="y")
    assert os.listdir("data") == ["a.csv"]


def test_a_workspace_inside_its_data_is_not_data():
    write(table(), "data/a.csv")
    run(workspace="data/ws", target="y")
    assert retrain("data/ws")["status"] == "unchanged"
    assert lrpipe.fit("data", target="y").fitted.rows == 600


@pytest.mark.parametrize("rows", [4, 12])
def test_a_tiny_table_runs(rows):
    write(table(rows), "data/a.csv")
    result = run(target="y", features="a", pictures=True)
    assert result["model"]["rows"] + (result["test"] or {"rows": 0})["rows"] == rows


def test_scores_that_the_moments_do_not_hold_come_from_a_pass_over_several_blocks():
    for seed in range(3):
        write(table(100, seed).eval("y = 2 * a + 1"), f"data/{seed}.csv")
        result = retrain() if seed else run(formula="y ~ a", half_life=2)
    assert result["model"]["coefficients"] == pytest.approx({"Intercept": 1, "a": 2})
    assert result["test"]["rmse"] < 1e-9


def test_moments_that_had_to_be_read_again_are_read_once(monkeypatch):
    write(table(20_000).assign(g=lambda rows: rows.index % 830), "data/0.parquet")
    run(formula="y ~ a + C(g)", solver="cg")
    run(solver="exact")
    [old] = Path("ws/drops").iterdir()
    read = []
    view = storage.view
    monkeypatch.setattr(storage, "view", lambda url: read.append(url) or view(url))
    write(table(300, 1).assign(g=lambda rows: rows.index), "data/1.parquet")
    assert retrain()["model"]["rows"] > 15_000
    assert len([url for url in read if f"{old.name}/values" in url]) == 1  # for the sample that new drops must be like
