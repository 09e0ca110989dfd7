"""Under `serve`, a file that is still being written waits for the next run."""

import time
from pathlib import Path

import pandas as pd
import pytest
from drops import assert_learned, rows, start
from helpers import retrain, write


@pytest.fixture
def seconds_later(monkeypatch):
    now = time.time

    def retrained(seconds):
        with monkeypatch.context() as patch:
            patch.setattr("lrpipe.readers.settling.time", type("Clock", (), {"time": lambda: now() + seconds}))
            return retrain(settle=True)["drops"]["added"]

    start()
    return retrained


def test_a_file_must_be_quiet_closed_and_end_with_its_line(seconds_later):
    text = rows(3).to_csv(index=False)
    with open("data/3.csv", "w") as file:
        print(text[: text.index("\n", 9000)], file=file, flush=True)
        assert seconds_later(0) == seconds_later(100) == []
    Path("data/3.csv").write_text(text[:-3])
    assert seconds_later(10) == []
    Path("data/3.csv").write_text(text[:-1])
    assert seconds_later(40) == ["3.csv"]


def test_a_rewrite_in_progress_leaves_its_drop_learned(seconds_later):
    write(rows(5)[:700], "data/1.csv")
    assert seconds_later(0) == []
    assert_learned(*map(rows, range(3)))
    assert seconds_later(5) == ["1.csv"]


def test_a_log_that_never_rests_is_learned_as_it_grows(seconds_later):
    write(pd.concat([rows(1), rows(5)]), "data/1.csv")
    assert seconds_later(0) == ["1.csv"]
