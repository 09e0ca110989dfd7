"""What we write is no more readable than the data that it came from."""

import os
from pathlib import Path

import pytest
from helpers import command, retrain, run, table, write

import lrpipe


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(*paths):
    """The rights of the group and of others, in and under these paths."""
    return {path.stat().st_mode & 0o077 for top in map(Path, paths) for path in [top, *top.rglob("*")]}


def write_everything():
    command("fit", "data", "--target", "y", "--out", "model.json", "--report", "report.html", "--bad-rows", "skip")
    command("predict", "model.json", "data", "--out", "out/predictions.csv", "--bad-rows", "skip")
    lrpipe.load("model.json").save("copy.json")
    lrpipe.OnlineRegressor(start=lrpipe.load("model.json")).save("state.json")
    run(target="y", bad_rows="skip", solver="sgd")
    return modes(
        "model.json", "report.html", "out/predictions.csv", "copy.json", "state.json", "lrpipe-bad-rows.csv", "ws"
    )


@pytest.mark.parametrize(
    ("path", "mode", "expected"),
    [
        ("data/1.csv", 0o600, {0}),
        ("data", 0o700, {0}),
        ("data/1.csv", 0o640, {0o40, 0o50}),
        ("data", 0o755, {0o44, 0o55}),
    ],
)
def test_outputs_follow_the_data(path, mode, expected):
    write(table().astype({"a": str}).replace({"a": {str(table().a[0]): "1..2"}}), "data/1.csv")
    os.chmod(path, mode)
    assert write_everything() == expected


def test_an_overwritten_output_stays_private():
    model = lrpipe.fit(write(table(), "rows.csv"), target="y")
    for name in ("out.csv", "model.json"):
        Path(name).touch(mode=0o600)
    model.predict_to("rows.csv", "out.csv"), model.save("model.json")
    assert modes("out.csv", "model.json") == {0}


def test_a_private_drop_closes_the_workspace(caplog):
    write(table(), "data/1.csv"), run(target="y")
    os.chmod(write(table(seed=1), "data/2.csv"), 0o600)
    retrain()
    assert (modes("ws"), "Fewer people" in caplog.text) == ({0}, True)
