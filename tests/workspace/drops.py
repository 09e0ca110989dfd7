"""Drops of y = 10 + 2a - 3b + N(0, 1), and what a workspace has made of them."""

import numpy as np
import pandas as pd
from helpers import assert_same, retrain, run, write

import lrpipe
from lrpipe.workspace import admin
from lrpipe.workspace.folder import Workspace


def rows(seed, count=1000, shift=0.0):
    random = np.random.default_rng(seed)
    a, b = random.normal(5, 1, count), random.normal(2, 1, count)
    return pd.DataFrame({"a": a, "b": b, "y": 10 + shift + 2 * a - 3 * b + random.standard_normal(count)}).round(5)


def start(count=3, **options):
    for i in range(count):
        write(rows(i), f"data/{i}.csv")
    return run(**{"target": "y", "test_size": 0} | options)


def arrives(frame, name):
    write(frame, f"data/{name}")
    return retrain()


def states():
    return {drop["name"]: drop["state"] for drop in admin.status(Workspace("ws"))["drops"]}


def assert_learned(*frames, **options):
    """The live model is the fit to exactly these rows."""
    expected = lrpipe.fit(pd.concat(frames), **options or {"target": "y"})
    assert lrpipe.load("ws").fitted.rows == expected.fitted.rows
    assert_same(lrpipe.load("ws"), expected)
