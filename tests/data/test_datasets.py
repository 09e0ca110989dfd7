"""Every kind of data set gives the same states for the same rows, and stored rows are Zarr under Dask."""

import glob
import weakref

import dask.array as da
import numpy as np
import pytest
import xarray
from helpers import run, stored, table, write

import lrpipe
from lrpipe.compute import storage
from lrpipe.compute.engine import start_engine
from lrpipe.data import dask_arrays
from lrpipe.data.gathering import gathered
from lrpipe.data.reducers import ByFold, MomentsOf, RandomRows, Root, Together
from lrpipe.fitting.solvers.objective import Gradient
from lrpipe.linalg.labels import Labels
from lrpipe.options.parsing import make_settings
from lrpipe.readers.origins import all_opened, origins_of, parts_by_origin

FRAME = table(4000)
FRAME.loc[::11, "a"] = np.nan


@pytest.fixture(params=["exact", "cg", "sgd"])
def dataset(request, small_chunks):
    """The source itself, its copy in Zarr, and its shuffled store, each split into folds."""
    write(FRAME[:2500], "data/1.csv"), write(FRAME[2500:], "data/2.parquet")
    design = lrpipe.fit(FRAME, target="y").fitted.design
    settings = make_settings({"solver": request.param, "alpha": "auto", "scratch": "scratch"})
    with start_engine(settings.resources) as engine:

        def open_drops(split):
            return all_opened(parts_by_origin(origins_of("data", engine), design, settings.reading, engine, split))

        with gathered(design, 3, open_drops, settings, engine) as found:
            yield found


def expanded(basis):
    """The rows of FRAME in a basis, by the definition of its columns."""
    numbers = FRAME[["a", "b", "y"]].to_numpy() - basis.shift
    levels = [FRAME.g.eq(label) for label in basis.labels.lists[0]]
    return np.column_stack([np.ones(len(FRAME)), np.nan_to_num(numbers), FRAME.a.isna(), *levels])


def test_moments_and_passes_are_those_of_the_rows(dataset):
    basis = dataset.moments.basis
    rows = expanded(basis)
    theta = np.linspace(-1, 1, basis.size)
    reducers = [Root(basis), Gradient(basis, theta), ByFold(MomentsOf(99)), RandomRows(0.25)]
    root, (gradient, squares), folds, sample = dataset.reduce("Testing", Together(reducers))
    for gram in (dataset.moments.gram, root.T @ root):
        np.testing.assert_allclose(gram, rows.T @ rows, rtol=1e-9, atol=1e-5)
    np.testing.assert_allclose([*gradient, squares], [*rows.T @ rows @ theta, np.sum((rows @ theta) ** 2)])
    assert {fold: each.rows for fold, each in folds.items()} == {k: each.rows for k, each in dataset.folds.items()}
    assert sum(map(len, sample)) == pytest.approx(1000, abs=120)
    assert (dataset.select([1, 3]).moments.rows, dataset.passes) == (folds[1].rows + folds[3].rows, 1)


def test_a_summary_with_roots_holds_the_same_moments(dataset):
    moments = dataset.summary(rooted=True).moments
    np.testing.assert_allclose(moments.root.T @ moments.root, moments.gram, atol=1e-5)


@pytest.mark.parametrize("dataset", ["cg", "sgd"], indirect=True)
@pytest.mark.filterwarnings("ignore:Object at .* is not recognized")
def test_xarray_opens_what_a_gradient_solver_reads(dataset):
    groups = [xarray.open_zarr(folder, consolidated=False) for folder in sorted(glob.glob("scratch/.lrpipe-*/*"))]
    assert {group["values"].dims for group in groups} == {("row", "column")}
    assert sum(group["codes"].sizes["row"] for group in groups) == len(FRAME)
    targets = np.concatenate([group["values"].isel(column=2).compute() for group in groups])
    values, _ = dataset.arrays(Labels())
    assert isinstance(values, da.Array) and values.npartitions > 1
    assert sorted(targets) == sorted(values[:, 2].compute()) == sorted(FRAME.y)


@pytest.mark.parametrize("dataset", ["sgd"], indirect=True)
def test_leading_shares_are_disjoint_and_discounts_weigh_drops(dataset):
    parts = [dataset.between(start, stop).arrays(Labels())[0][:, 2].compute() for start, stop in [(0, 0.3), (0.3, 1)]]
    assert sorted(np.concatenate(parts)) == sorted(FRAME.y)
    assert dataset.head(1234).moments.rows == 1234
    dataset.pool.discounts[0] = 0.5
    assert dataset.select(range(5)).reduce("Testing", MomentsOf(99)).weight == 0.5 * 2500 + 1500


@pytest.mark.parametrize("solver", ["batch", "cg", "sgd", "minibatch"])
def test_gradient_solvers_read_the_blocks_of_the_dask_arrays(solver, small_chunks, monkeypatch):
    """With the first feature doubled in `values` alone, the slope that the solver finds is halved."""
    original = dask_arrays.RowArrays.__init__

    def doubled(arrays, *arguments):
        original(arrays, *arguments)
        arrays.values = arrays.values * np.array([2.0, 1.0])

    monkeypatch.setattr(dask_arrays.RowArrays, "__init__", doubled)
    x = np.resize([-1.0, 1.0, 0.5, -0.5], 4000)
    rate = {} if solver == "cg" else {"learning_rate": 0.05}
    path = write(FRAME[["y"]].assign(x=x, y=3 * x), "t.csv")
    model = lrpipe.fit(path, target="y", solver=solver, epochs=60 if solver == "batch" else 2, **rate)
    assert model.coefficients["x"] == pytest.approx(1.5, rel=1e-3)


def test_a_block_of_short_slices_maps_one_chunk_after_another(monkeypatch):
    for seed in range(8):
        write(table(seed=seed), f"data/{seed}.csv")
    run(formula="y ~ a + b")
    mapped = weakref.WeakSet()
    most = []
    view = storage.view

    def counted(url):
        content = view(url)
        mapped.add(content.obj)
        most.append(len(mapped))
        return content

    monkeypatch.setattr(storage, "view", counted)
    assert len(stored()) > 3000
    assert len(most) >= 8 and max(most) <= 2
