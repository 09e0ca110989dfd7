"""Generates the benchmarks' data: `python datasets.py NAME FOLDER`. Parquet has pyarrow's default settings."""

import os
import sys

import numpy as np
import polars as pl
import pyarrow.parquet as pq

M = 1_000_000


def numeric(rows, features=20, seed=0, dtype="f4"):
    """Correlated features with offsets and scales of their own, and a noisy linear target."""
    random, fixed = np.random.default_rng(seed), np.random.default_rng(99)
    shared, y = random.standard_normal(rows, dtype), random.standard_normal(rows, dtype)
    columns = {}
    for j in range(features):
        x = random.standard_normal(rows, dtype) + shared / 2
        y += x * float(fixed.normal() * (j % 3 != 2) / np.sqrt(features))
        columns[f"x{j}"] = x * float(fixed.uniform(0.5, 20)) + float(fixed.uniform(-50, 50))
    return pl.DataFrame(columns | {"y": y})


def with_categories(rows, levels, seed=0):
    frame, random = numeric(rows, 8, seed), np.random.default_rng([seed, 1])
    for j, count in enumerate(levels):
        codes, effects = random.integers(0, count, rows), np.random.default_rng(j).standard_normal(count, "f4")
        labels = pl.Series([f"level {i:06}" for i in range(count)])
        frame = frame.with_columns(labels.gather(codes).alias(f"c{j}"), y=frame["y"] + effects[codes])
    return frame


def with_gaps(rows):
    frame, random = numeric(rows), np.random.default_rng(1)
    return frame.with_columns(frame[f"x{j}"].set(pl.Series(random.random(rows) < 0.3), None) for j in range(20))


def with_roles(rows):
    random = np.random.default_rng(2)
    return numeric(rows).with_columns(w=random.uniform(1, 2, rows).astype("f4"), site=random.integers(0, 10_000, rows))


def with_outcome(frame, family, seed):
    """Its target, halved, is the linear predictor of a new one."""
    random, mean = np.random.default_rng([seed, 2]), np.exp(frame["y"].to_numpy() / 2 - 0.5)
    draws = random.poisson(mean) if family == "poisson" else random.random(len(mean)) < mean / (1 + mean)
    return frame.with_columns(y=draws.astype("f4"))


def with_outliers(rows, seed=0):
    """One target in fifty is far too high."""
    frame, random = numeric(rows, seed=seed), np.random.default_rng([seed, 3])
    return frame.with_columns(
        y=frame["y"] + (random.random(rows) < 0.02) * 30 * random.standard_exponential(rows, "f4")
    )


def with_curves(rows, seed=0):
    """Four features, each with a curve of its own."""
    random = np.random.default_rng([seed, 4])
    a, b, c, d = random.random((4, rows), "f4")
    y = 2 * np.sin(np.pi * a) + np.exp(2 * b) + 2e10 * c**11 * (1 - c) ** 6 / 1e5 + np.sqrt(d)
    return pl.DataFrame({"a": a, "b": b, "c": c, "d": d, "y": y + 2 * random.standard_normal(rows, "f4")})


def with_times(rows, part, parts, in_order=True):
    """One of several parts of three years."""
    seconds = np.random.default_rng([part, 5]).uniform(0, 1095 * 86_400, rows)
    seconds = (part * 1095 * 86_400 + np.sort(seconds)) / parts if in_order else seconds
    return numeric(rows, seed=part).with_columns(t=np.datetime64("2021-01-01", "us") + seconds.astype("m8[s]"))


def panel(rows, part, parts, difficult):
    """One of several parts of a panel of ten years, with 23 people for each firm. A difficult one is barely linked."""
    random, index = np.random.default_rng([part, 6]), np.arange(part * rows, (part + 1) * rows)
    people = rows * parts // 10
    firms = people // 23
    levels = {"person": index // 10, "year": index % 10}
    levels["firm"] = index % firms if difficult else random.integers(0, firms, rows)
    effects = sum(
        np.random.default_rng(count).standard_normal(count)[codes]
        for count, codes in zip((people, 10, firms), levels.values())
    )
    x1 = random.standard_normal(rows) + effects / 2
    x2 = random.standard_normal(rows)
    y = x1 + x2 / 20 + effects + random.standard_normal(rows)
    return pl.DataFrame({name: codes.astype("i4") for name, codes in levels.items()} | {"x1": x1, "x2": x2, "y": y})


def files(count, make, **options):
    def write(folder):
        for i in range(count):
            pq.write_table(make(i).to_arrow(), f"{folder}/{i}.parquet", **options)

    return write


def text(make):
    return lambda folder: make().write_csv(f"{folder}/0.csv")


def zarr_arrays(folder):
    import zarr

    X = zarr.create_array(f"{folder}/X", shape=(20 * M, 20), chunks=(250_000, 20), dtype="f4", compressors=None)
    y = zarr.create_array(f"{folder}/y", shape=(20 * M,), chunks=(250_000,), dtype="f4", compressors=None)
    for i in range(2):
        rows = numeric(10 * M, seed=i).to_numpy()
        X[i * 10 * M : (i + 1) * 10 * M], y[i * 10 * M : (i + 1) * 10 * M] = rows[:, :-1], rows[:, -1]


DATASETS = {
    "100M": files(10, lambda i: numeric(10 * M, seed=i)),
    "1M": files(1, lambda i: numeric(M, seed=50)),
    "10M": files(1, lambda i: numeric(10 * M, seed=51)),
    "4M": files(1, lambda i: numeric(4 * M)),
    "10 drops": files(10, lambda i: numeric(M, seed=i)),
    "1000 drops": files(1000, lambda i: numeric(10_000, seed=i)),
    "2000 files": files(2000, lambda i: numeric(2000, seed=i)),
    "20M zarr": zarr_arrays,
    "558 levels": files(4, lambda i: with_categories(5 * M, (265, 262, 24, 7), i)),
    "220,000 levels": files(2, lambda i: with_categories(5 * M, (200_000, 20_000), i)),
    "3 features": files(2, lambda i: numeric(10 * M, 3, i)),
    "100 features": files(5, lambda i: numeric(M, 100, i)),
    "1000 features": files(10, lambda i: numeric(100_000, 1000, i)),
    "float64": files(1, lambda i: numeric(10 * M, dtype="f8")),
    "gaps": files(1, lambda i: with_gaps(10 * M)),
    "roles": files(2, lambda i: with_roles(10 * M)),
    "one row group": files(1, lambda i: numeric(20 * M), row_group_size=20 * M),
    "100M binomial": files(10, lambda i: with_outcome(numeric(10 * M, seed=i), "binomial", i)),
    "1M binomial": files(1, lambda i: with_outcome(numeric(M, seed=50), "binomial", 50)),
    "20M poisson": files(2, lambda i: with_outcome(numeric(10 * M, seed=i), "poisson", i)),
    "levels binomial": files(4, lambda i: with_outcome(with_categories(5 * M, (265, 261, 24, 7), i), "binomial", i)),
    "levels poisson": files(4, lambda i: with_outcome(with_categories(5 * M, (265, 261, 24, 7), i), "poisson", i)),
    "outliers": files(1, lambda i: with_outliers(10 * M)),
    "curves": files(1, lambda i: with_curves(10 * M)),
    "36 months": files(10, lambda i: with_times(10 * M, i, 10)),
    "36 months in no order": files(2, lambda i: with_times(10 * M, i, 2, in_order=False)),
    "simple panel": files(1, lambda i: panel(10 * M, i, 1, difficult=False)),
    "difficult panel": files(1, lambda i: panel(10 * M, i, 1, difficult=True)),
    "100M simple panel": files(10, lambda i: panel(10 * M, i, 10, difficult=False)),
    "100M difficult panel": files(10, lambda i: panel(10 * M, i, 10, difficult=True)),
    "50 rows": text(lambda: numeric(50, 3)),
    "2GB csv": text(lambda: numeric(9_600_000)),
    "1M csv": text(lambda: numeric(M)),
}

if __name__ == "__main__":
    name, folder = sys.argv[1:]
    os.makedirs(f"{folder}.partial", exist_ok=True)
    DATASETS[name](f"{folder}.partial")
    os.rename(f"{folder}.partial", folder)
    os.sync()
