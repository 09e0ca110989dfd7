"""The peers, run in an environment of their own. Each imports only what it needs."""

import csv
import os
import sys
import time

import numpy as np
from inside import arrays, main, parquet_files, timed


def _solve(gram):
    """Slopes from the Gram matrix of [features, target, ones]."""
    centred = gram[:-1, :-1] - np.outer(gram[-1, :-1], gram[-1, :-1]) / gram[-1, -1]
    return {"answer": np.linalg.solve(centred[:-1, :-1], centred[:-1, -1])}


def _gram(batches):
    gram = 0
    for batch in batches:
        columns = np.empty((batch.num_columns + 1, batch.num_rows))
        for row, column in zip(columns, batch.columns):
            row[:] = np.from_dlpack(column)
        columns[-1] = 1
        gram = gram + columns @ columns.T
    return gram


def _batches(path, **options):
    import pyarrow.parquet as pq

    file = pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 18)
    return file.iter_batches(min(65_616, 8_000_000 // len(file.schema)), **options)


def gram_loop(data):
    return _solve(sum(_gram(_batches(path)) for path in parquet_files(data)))


def threaded_gram_loop(data):
    from concurrent.futures import ThreadPoolExecutor

    from threadpoolctl import threadpool_limits

    with threadpool_limits(1), ThreadPoolExecutor(os.cpu_count()) as pool:
        return _solve(sum(pool.map(lambda path: _gram(_batches(path, use_threads=False)), parquet_files(data))))


def duckdb_sums(data):
    import duckdb

    rows = duckdb.read_parquet(parquet_files(data))
    names = [f"{name}::double" for name in rows.columns] + ["1::double"]
    upper = np.triu_indices(len(names))
    gram = np.zeros((len(names),) * 2)
    gram[upper] = rows.aggregate(", ".join(f"sum({names[i]} * {names[j]})" for i, j in zip(*upper))).fetchall()[0]
    return _solve(gram + np.triu(gram, 1).T)


def dask_ml(data):
    import dask.dataframe as dd
    from dask_ml.linear_model import LinearRegression

    rows = dd.read_parquet(parquet_files(data), split_row_groups=True).to_dask_array(lengths=True).persist()
    mean, spread = rows[:, :-1].mean(axis=0, dtype="f8").compute(), rows[:, :-1].std(axis=0, dtype="f8").compute()
    model = LinearRegression(solver="lbfgs", C=1e12).fit((rows[:, :-1] - mean) / spread, rows[:, -1])
    return {"answer": model.coef_ / spread}


def spark(data):
    from pyspark.ml.feature import VectorAssembler
    from pyspark.ml.regression import LinearRegression
    from pyspark.sql import SparkSession

    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    builder = SparkSession.builder.master("local[*]").config("spark.ui.enabled", False)
    rows = builder.config("spark.driver.memory", "4g").getOrCreate().read.parquet(*parquet_files(data))
    rows = VectorAssembler(inputCols=rows.columns[:-1], outputCol="features").transform(rows)
    return {"answer": LinearRegression(labelCol="y", solver="normal").fit(rows).coefficients.toArray()}


def glum_categories(data):
    import pyarrow.parquet as pq
    from glum import GeneralizedLinearRegressor

    frame = pq.read_table(parquet_files(data), read_dictionary=["c0", "c1", "c2", "c3"]).to_pandas()
    y = frame.pop("y")
    return {"answer": GeneralizedLinearRegressor(alpha=0, drop_first=True).fit(frame, y).coef_[:8]}


def glum_family(data, family):
    """The slopes and their classical errors."""
    import pyarrow.parquet as pq
    from glum import GeneralizedLinearRegressor

    categories = [name for name in pq.read_schema(parquet_files(data)[0]).names if name.startswith("c")]
    frame = pq.read_table(parquet_files(data), read_dictionary=categories).to_pandas()
    y = frame.pop("y")
    model = GeneralizedLinearRegressor(family=family, alpha=0, drop_first=True, robust=False).fit(frame, y)
    return {"answer": model.coef_[:8], "errors": model.std_errors(frame, y)[:9]}


def syrk_and_reading(data):
    """The floor: decoding every file on all cores, plus one float64 syrk over as many rows."""
    from concurrent.futures import ThreadPoolExecutor

    start = time.perf_counter()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sizes = pool.map(lambda path: sum(map(len, _batches(path, use_threads=False))), parquet_files(data))
        rows, reading = sum(sizes), time.perf_counter() - start
    tile = np.random.default_rng(0).random((rows // 50, 1002))
    return {"seconds": reading + 50 * timed(lambda: (tile.T @ tile)[0, 0])["seconds"]}


def in_memory(data, library):
    from glum import GeneralizedLinearRegressor
    from sklearn.linear_model import Ridge

    X, y = (array[:5_000_000] for array in arrays(data))
    model = Ridge(1e-12, solver="cholesky") if library == "sklearn" else GeneralizedLinearRegressor(alpha=0)
    return timed(lambda: model.fit(X, y).coef_, 7)


def duckdb_shuffle(data, out):
    import duckdb

    def shuffle():
        duckdb.sql(f"COPY (FROM read_parquet({parquet_files(data)}) ORDER BY random()) TO '{out}'")
        with open(out) as file:
            os.fsync(file.fileno())

    return timed(shuffle, 2)


def write_and_flush(size, folder):
    chunk, best = np.random.default_rng(0).bytes(4 << 20), float("inf")
    for _ in range(3):
        start = time.perf_counter()
        with open(f"{folder}/bytes", "wb", buffering=0) as file:
            for _ in range(int(size) // len(chunk)):
                file.write(chunk)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # starts the write-back
            os.fsync(file.fileno())
        best = min(best, time.perf_counter() - start)
        os.remove(file.name)
    return {"seconds": best}


def learning_curve(data):
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import learning_curve

    X, y = arrays(data)
    options = {"train_sizes": np.geomspace(42 / (0.8 * len(y)), 1, 12), "scoring": "neg_mean_squared_error"}
    return timed(lambda: -learning_curve(Ridge(1e-12, solver="cholesky"), X, y, **options)[2][-1].mean() / 2)


def polars_predict(data, model, out):
    import json

    import polars as pl

    with open(model) as file:
        slopes = json.load(file)["coefficients"]
    terms = [slopes.pop("Intercept"), *(pl.col(name).cast(pl.Float64) * slope for name, slope in slopes.items())]
    pl.scan_parquet(parquet_files(data)).select(prediction=sum(terms)).sink_parquet(out, compression="uncompressed")
    return {}


def polars_parse(data):
    import polars as pl

    return timed(lambda: len(pl.read_csv(f"{data}/0.csv")), 2) | {"answer": None}


def dask_gradient(data):
    import dask.array as da

    X, y = da.from_zarr(f"{data}/X"), da.from_zarr(f"{data}/y")
    return timed(lambda: (X.T @ (X @ np.full(20, 0.01) - y)).compute() / len(y))


def partial_fit_epoch(data):
    import zarr
    from sklearn.linear_model import SGDRegressor

    X, y = zarr.open_array(f"{data}/X"), zarr.open_array(f"{data}/y")
    mean, spread, step = X[:250_000].mean(axis=0), X[:250_000].std(axis=0), X.chunks[0]

    def epoch():
        model = SGDRegressor(penalty=None)
        for start in np.random.default_rng(0).permutation(X.nchunks) * step:
            model.partial_fit((X[start : start + step] - mean) / spread, y[start : start + step])
        return model.coef_ / spread

    return timed(epoch)


def vowpal_wabbit_epoch(data, folder):
    """One pass from its cache over 1M rows, scaled to 20M."""
    import polars as pl
    from vowpalwabbit import Workspace

    frame = pl.read_parquet(parquet_files(data))
    features = [pl.format(f"{j}:{{}}", pl.col(f"x{j}")) for j in range(20)]
    lines = frame.select(pl.concat_str([pl.col("y"), pl.lit("|"), *features], separator=" "))
    lines.write_csv(f"{folder}/rows.vw", include_header=False)

    def epoch():
        Workspace(arg_list=["-d", f"{folder}/rows.vw", "--cache_file", f"{folder}/rows.cache", "--quiet"]).finish()

    epoch()
    return {"seconds": timed(epoch)["seconds"] * 20_000_000 / len(frame)}


def _river():
    from river import linear_model, preprocessing

    return preprocessing.StandardScaler() | linear_model.LinearRegression()


def river_stream():
    model = _river()
    for row in csv.DictReader(sys.stdin):
        x = {name: float(value) for name, value in row.items()}
        y = x.pop("y")
        print(model.predict_one(x))
        model.learn_one(x, y)
    return {}


def river_learn_one(data):
    """The bare regressor, on features that are already scaled."""
    from river import linear_model

    X, y = (array[:100_000] for array in arrays(data))
    examples = [{f"x{j}": value for j, value in enumerate(row)} for row in ((X - X.mean(0)) / X.std(0)).tolist()]
    model, pairs = linear_model.LinearRegression(), list(zip(examples, y.tolist()))
    return timed(lambda: any(model.learn_one(x, target) for x, target in pairs))


def sparse_cg(data, alpha):
    import pyarrow.parquet as pq
    from scipy import sparse
    from sklearn.linear_model import Ridge
    from sklearn.preprocessing import OneHotEncoder

    frame = pq.read_table(parquet_files(data), read_dictionary=["c0", "c1"]).to_pandas()
    levels = OneHotEncoder().fit_transform(np.column_stack([frame.pop(name).cat.codes for name in ("c0", "c1")]))
    y, numbers = frame.pop("y").to_numpy("f8"), frame.to_numpy("f8")
    spread = numbers.std(axis=0)  # scaled for its convergence; the penalty on these eight is negligible either way
    X = sparse.hstack([sparse.csr_array((numbers - numbers.mean(axis=0)) / spread), levels], "csr")
    model = Ridge(float(alpha) * len(y), solver="sparse_cg", tol=1e-5).fit(X, y)
    return {"answer": [*model.coef_[:8] / spread, np.sqrt(np.mean((model.predict(X) - y) ** 2))]}


def pyfixest_lsmr(data):
    import pandas as pd
    import pyfixest

    formula = "y ~ x1 + x2 | person + firm + year"
    options = {"vcov": {"CRV1": "firm"}, "demeaner": pyfixest.LsmrDemeaner(), "copy_data": False, "lean": True}
    fit = pyfixest.feols(formula, pd.read_parquet(data), **options)
    return {"answer": [*fit.coef(), *fit.se()]}


def lasso_cv(data):
    from sklearn.linear_model import LassoCV

    X, y = arrays(data)
    X -= X.mean(axis=0)
    X /= (spread := np.sqrt(np.einsum("ij,ij->j", X, X) / len(X)))
    return timed(lambda: LassoCV(alphas=100, eps=1e-5, cv=5, precompute=True).fit(X, y).coef_ / spread, 1)


main(globals())
