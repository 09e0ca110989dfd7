"""Shared by `ours.py` and `peers.py`, which run one named function and print its result as JSON."""

import glob
import json
import sys
import time

import numpy as np


def parquet_files(pattern):
    return sorted(glob.glob(pattern if "[" in pattern or pattern.endswith(".parquet") else f"{pattern}/*.parquet"))


def arrays(pattern, dtype="f8"):
    import polars as pl

    frame = pl.read_parquet(parquet_files(pattern))
    return np.asarray(frame.drop("y").to_numpy(), dtype, order="C"), frame["y"].to_numpy().astype(dtype)


def timed(work, repeats=3):
    """The least time of a few calls, and the last one's result. A slow call is made only once."""
    best = float("inf")
    for _ in range(repeats):
        start = time.perf_counter()
        answer = work()
        best = min(best, time.perf_counter() - start)
        if best > 6:
            break
    return {"seconds": best, "answer": answer}


def main(functions):
    name, *arguments = sys.argv[1:]
    print(json.dumps(functions[name](*arguments), default=lambda value: np.asarray(value, float).tolist()))
