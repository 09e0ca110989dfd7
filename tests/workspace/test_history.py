"""Rollback, prune, and what a run says is waiting."""

import os

import pandas as pd
import pytest
from drops import arrives, assert_learned, rows, start, states
from helpers import cli, command, command_json, retrain, run, write

from lrpipe.workspace import admin
from lrpipe.workspace.folder import Workspace


def rollback(version=None):
    return admin.rollback(Workspace("ws"), version)


def test_an_undone_drop_stays_out_until_it_is_accepted():
    start(2), arrives(rows(2), "2.csv")
    assert "lrpipe accept ws 2.csv" in command("rollback", "ws").stdout
    assert (retrain()["status"], retrain()["drops"]["waiting"]) == ("unchanged", ["2.csv"])
    arrives(rows(3), "3.csv"), arrives(pd.concat([rows(2), rows(4, 5)]), "2.csv"), arrives(rows(2)[::2], "half.csv")
    assert_learned(rows(0), rows(1), rows(3))
    retrain(accept="2.csv")
    assert_learned(*map(rows, range(4)), rows(4, 5))


def test_a_rollback_brings_back_what_was_replaced_and_can_be_undone():
    start(2), arrives(rows(5), "1.csv"), rollback(), rollback(2)
    assert (retrain()["status"], states()) == ("unchanged", {"0.csv": "accepted", "1.csv": "accepted"})
    rollback(1), arrives(rows(2), "2.csv")
    assert_learned(*map(rows, range(3)))
    retrain(accept="1.csv")
    assert_learned(rows(0), rows(5), rows(2))


def test_a_rollback_past_the_kept_rows_reads_the_file_again_or_says_what_is_lost(caplog):
    start(2), arrives(pd.concat([rows(0), rows(5)]), "longer.csv"), arrives(rows(6), "1.csv"), arrives(rows(7), "7.csv")
    rollback(1)
    assert "The rows of 1.csv are no longer stored" in caplog.text
    assert retrain()["status"] == "unchanged"
    arrives(rows(8), "8.csv")
    assert_learned(rows(0), rows(8))


def test_a_rollback_over_options_and_drops_stands():
    start(2), write(rows(2), "data/2.csv"), run(alpha=5), rollback()
    assert (retrain()["status"], retrain()["live_version"]) == ("unchanged", 1)


def test_an_idle_run_says_what_waits_and_how_to_settle_it():
    start(2), arrives(rows(2).assign(a=0), "a dead one.csv"), arrives(rows(3, 8000, shift=2.2), "3.csv")
    for text in (cli("retrain", "ws").stdout, command("status", "ws").stdout):
        assert '"a" has gone dead' in text
        assert "lrpipe accept ws 'a dead one.csv'" in text
        assert "lrpipe rollback ws 2" in text


def test_a_folder_or_glob_of_drops_is_settled_at_once():
    start()
    for i in range(3):
        write(rows(10 + i).assign(a=0), f"data/may/{i}.csv")
    retrain()
    assert len(retrain(accept="may/[01].csv")["drops"]["added"]) == 2
    assert retrain(forget="may")["model"]["rows"] == 3000


def test_prune_deletes_old_versions_and_rows_outside_the_window():
    start(window=2)
    for i in (3, 4, 5):
        arrives(rows(i), f"{i}.csv")
    deleted = command_json("prune", "ws", "--keep-versions", 2)
    assert deleted == {"versions": [1, 2], "drops": [f"{i}.csv" for i in range(4)], "rows": 4000}
    assert (sorted(os.listdir("ws/versions")), len(os.listdir("ws/drops"))) == (["3", "4"], 2)
    assert (retrain()["status"], admin.verify(Workspace("ws"))["rows"]) == ("unchanged", 2000)
    assert arrives(rows(0), "9.parquet")["drops"]["skipped"] == ["9.parquet"]
    os.remove("data/2.csv")
    assert run(window=5)["version"] == 5
    assert_learned(*map(rows, (1, 3, 4, 5)))


def test_prune_keeps_the_live_version_and_its_rows():
    start(2, window=2), arrives(rows(2), "2.csv"), arrives(rows(3), "3.csv"), rollback(1)
    assert command_json("prune", "ws", "--keep-versions", 1) == {"versions": [2], "drops": [], "rows": 0}
    assert "has 3, 1" in command("rollback", "ws", 2, status=2).stderr
    assert_learned(rows(0), rows(1))


@pytest.mark.parametrize("time", ["2024-0{}-15", "15.0{}.2024 10:00", "202{}"])
def test_the_window_follows_the_time_column(time):
    for name, month in {"c": 1, "a": 3, "b": 2}.items():
        frame = rows(month).assign(t=time.format(month))
        frame.loc[0, "t"] = time.format(9 - month)  # a stray one
        write(frame, f"data/{name}.csv")
    run(formula="y ~ a + b", time="t", window=2, test_size=0)
    assert_learned(rows(2), rows(3))
    result = arrives(rows(4).assign(t=time.format(1)), "z.csv")
    assert (result["status"], result["drops"]["outside_window"]) == ("unchanged", ["z.csv"])


def test_a_second_rollback_does_not_return_to_what_the_first_undid():
    start(2), arrives(rows(2), "2.csv"), rollback(), arrives(rows(3), "3.csv")
    assert rollback() == {"version": 1, "set_aside": ["2.csv", "3.csv"]}
    rollback(2), os.remove("data/2.csv")
    assert rollback(3)["set_aside"] == ["2.csv"]


def test_new_options_read_waiting_drops_again_and_leave_them_waiting():
    (
        start(2),
        arrives(rows(2), "2.csv"),
        rollback(),
        arrives(rows(3, shift=4), "3.csv"),
        arrives(rows(4, shift=4), "4.csv"),
    )
    assert run(seed=3)["drops"]["waiting"] == ["2.csv", "3.csv", "4.csv"]
    assert arrives(rows(5, shift=4), "5.csv")["drops"]["waiting"] == ["2.csv"]


def test_a_drop_from_the_future_does_not_take_the_window():
    write(rows(0).assign(t="2024-01-15"), "data/0.csv"), run(formula="y ~ a + b", time="t", window=1)
    assert "in 2173" in arrives(rows(1).assign(t="2173-02-15"), "1.csv")["drops"]["reasons"]["1.csv"]
