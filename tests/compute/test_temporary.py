import os
import signal
from pathlib import Path

import pytest
from helpers import BIN, started, table, wait_for, write

import lrpipe
from lrpipe.compute.temporary import clear_abandoned, temporary_folder


def test_a_folder_in_use_is_left_alone():
    with temporary_folder("scratch") as folder:
        clear_abandoned("scratch")
        assert os.stat(folder).st_mode & 0o077 == 0
    assert os.listdir("scratch") == []


@pytest.mark.parametrize("job", ["fit", "predict"])
def test_the_next_call_clears_what_a_killed_one_left(job):
    path = write(table(1_000_000), "rows.parquet")
    lrpipe.fit(table(), target="y", out="model.json")
    commands = {
        "fit": ["fit", path, "--target", "y", "--solver", "sgd", "--epochs", 10**6, "--scratch", "left"],
        "predict": ["predict", "model.json", path, "--out", "left/out.csv", "--interval", 0.9],
    }
    with started(BIN / "lrpipe", *commands[job]) as process:
        wait_for(lambda: list(Path("left").glob(".*/.locked")))
        process.send_signal(signal.SIGKILL)
        process.wait()
    assert len(os.listdir("left")) == 1
    model = lrpipe.fit(table(), target="y", scratch="left" if job == "fit" else None)
    if job == "predict":
        model.predict_to(table(), "left/other.csv")
    assert set(os.listdir("left")) <= {"other.csv"}
