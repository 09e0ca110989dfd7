"""Drops as they come, change and go; the check on arrival; the gate; stored damage."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, assert_same, retrain, run, snapshot, stored, table, write
from lrpipe_flows.demo import OPTIONS

import lrpipe
from lrpipe.data.drop import StoredDrop
from lrpipe.workspace import admin, ingest
from lrpipe.workspace.folder import Workspace


def start(count=2, **options):
    for i in range(count):
        write(table(seed=i), f"data/{i}.csv")
    return run(**{"target": "y", "test_size": 0} | options)


def fit(*frames, **options):
    return lrpipe.fit(pd.concat(frames), target="y", **options)


def states():
    return {drop["name"]: drop["state"] for drop in admin.status(Workspace("ws"))["drops"]}


def test_twelve_months_of_flights_equal_a_fresh_run(flights):
    os.mkdir("data")
    for month in range(1, 13):
        flights.filter(month=month).write_parquet(f"data/2013-{month}.parquet")
        result = retrain() if month > 1 else run(**OPTIONS)
        assert (result["status"], result["drops"]["added"]) == ("published", [f"2013-{month}.parquet"])
    fresh = run(workspace="fresh", **OPTIONS)
    assert_same(result, fresh)
    assert result["test"]["rmse"] == pytest.approx(fresh["test"]["rmse"])
    december = flights.filter(month=12)
    december.with_columns(december["arr_delay"] * 100).write_parquet("data/2014-1.parquet")
    result = retrain()
    assert (result["status"], result["version"]) == ("unchanged", 12)
    assert '"arr_delay" are about' in result["drops"]["reasons"]["2014-1.parquet"]


def test_late_arrival_through_twelve_months_equals_a_fresh_fit(flights):
    os.mkdir("data")
    options = {"formula": "I(arr_delay > 15) ~ distance + hour + carrier + origin + dest", "family": "binomial"}
    for month in range(1, 13):
        flights.filter(month=month).write_parquet(f"data/2013-{month}.parquet")
        result = retrain() if month > 1 else run(test_size=0, **options)
        assert (result["status"], result["drops"]["added"]) == ("published", [f"2013-{month}.parquet"])
    assert result["model"]["baselines"]["dest"] == "ALB"  # January has no flight to ABQ
    fresh = lrpipe.fit("data", formula=options["formula"].replace("dest", "relevel(dest, 'ALB')"), family="binomial")
    theirs = {name.replace("relevel(dest, 'ALB')", "dest"): value for name, value in fresh.coefficients.items()}
    assert result["model"]["separated"] == ["dest[T.LEX]"]
    assert_same(*({**each, "dest[T.LEX]": 0} for each in (result["model"]["coefficients"], theirs)), 1e-7)


def test_a_retrain_reads_only_the_new_drop(monkeypatch):
    start(5, alpha=0.1)
    opened, arrays = set(), StoredDrop.moments
    monkeypatch.setattr(StoredDrop, "moments", lambda drop, *folds: opened.add(drop.name) or arrays(drop, *folds))
    write(table(seed=9), "data/9.csv")
    result = retrain()
    assert (opened, result["seconds"]["curves"]) == ({"9.csv"}, 0)
    write(table(4000, seed=10), "data/10.csv")
    assert retrain()["learning_curve"]["rows"] == 7600


def test_new_levels_types_and_column_orders_equal_a_fresh_fit():
    first = table().query("g != 'south'").round({"b": 0}).astype({"b": int})
    second = table(seed=1).query("g != 'north'")[["y", "g", "b", "a"]]
    second.loc[second.index[::5], "b"] = np.nan
    second.loc[second.g == "south", "y"] += 40
    write(first, "data/1.parquet"), run(target="y", test_size=0), write(second, "data/2.csv")
    assert_same(retrain(), fit(first, second))


@pytest.mark.parametrize("solver", ["batch", "cg", "sgd", "minibatch"])
def test_gradient_solvers_go_on_from_the_live_model(solver):
    start(solver=solver)
    write(table(seed=2), "data/2.csv")
    assert retrain()["model"]["rmse"] == pytest.approx(fit(*(table(seed=i) for i in range(3))).fitted.rmse, rel=5e-4)
    assert lrpipe.load("ws").fitted.descent.monitor_cost[0] < 0.7


def test_a_window_forgets_an_outlier_without_a_trace():
    frames = [table(seed=i) for i in range(5)]
    frames[0].loc[0, "b"] = 1e12
    for i, frame in enumerate(frames):
        write(frame, f"data/{i}.csv")
        result = retrain() if i else run(target="y", window=3, test_size=0)
        assert result["status"] == "published"
        assert_same(result, fit(*frames[max(0, i - 2) : i + 1]))


def test_a_window_counts_in_natural_order():
    for month in range(1, 13):
        write(table(50, month), f"data/2013-{month}.csv")
    assert_same(run(target="y", window=3, test_size=0), fit(*(table(50, month) for month in (10, 11, 12))))


@pytest.mark.parametrize("solver", ["exact", "batch"])
def test_half_life_weighs_older_drops_down(solver):
    start(half_life=2, solver=solver)
    write(table(seed=2), "data/2.csv")
    result = retrain()
    assert_same(result, fit(*(table(seed=i).assign(w=0.5 ** ((2 - i) / 2)) for i in range(3)), weights="w"), 1e-7)
    assert result["model"]["std_errors"] is None


def test_drops_are_known_by_content(caplog):
    start()
    shutil.copy("data/0.csv", "data/copy.csv")
    assert (retrain()["status"], "copy.csv: it has the same content as 0.csv" in caplog.text) == ("unchanged", True)
    os.remove("data/copy.csv"), os.remove("data/0.csv")
    assert retrain()["status"] == "unchanged"
    write(table(seed=5), "data/1.csv")
    assert_same(retrain(), fit(table(seed=0), table(seed=5)))
    write(table(seed=6), "data/1.csv"), retrain()
    assert len(os.listdir("ws/drops")) == 3  # with the rows that a rollback by one version needs


def test_a_rotated_file_keeps_its_rows():
    start(1)
    os.rename("data/0.csv", "data/old.csv"), write(table(seed=1), "data/0.csv")
    assert_same(retrain(), fit(table(seed=0), table(seed=1)))


def test_hidden_temporary_and_marker_files_are_ignored():
    start()
    for name in ("_SUCCESS", ".hidden.csv", "2.csv.tmp", "2.csv.part", "~$book.xlsx", "README.md", "2.csv.crc"):
        Path("data", name).write_text("junk")
    assert retrain()["drops"]["quarantined"] == []


def test_a_file_that_changes_while_being_read_waits(monkeypatch):
    start()
    write(table(seed=2), "data/2.csv")
    store = ingest.store_drops
    with monkeypatch.context() as patch:
        patch.setattr(ingest, "store_drops", lambda *call: (store(*call), write(table(700, 2), "data/2.csv"))[0])
        assert retrain()["status"] == "unchanged"
    assert retrain()["model"]["rows"] == 1900


def test_broken_drops_are_quarantined_while_the_others_go_on():
    start()
    write(table(seed=2), "data/good.csv"), write(table(seed=3).drop(columns="a"), "data/short.csv")
    write(table(seed=4).eval("b = b * 100"), "data/cents.csv"), write(table(seed=5).eval("y = -y"), "data/sign.csv")
    Path("data/cut.parquet").write_bytes(table().to_parquet()[:-100])
    files, result = snapshot("data"), retrain()
    assert result["drops"]["added"] == ["good.csv"]
    expected = {
        "cents.csv": '"b" are about',
        "cut.parquet": "damaged",
        "short.csv": 'no column "a"',
        "sign.csv": "RMSE",
    }
    assert {name: words for name, words in expected.items() if words in result["drops"]["reasons"][name]} == expected
    assert snapshot("data") == files
    assert retrain()["drops"]["quarantined"] == []
    write(table(seed=3), "data/short.csv")
    assert (retrain()["drops"]["added"], states()["short.csv"]) == (["short.csv"], "accepted")
    assert retrain(accept="cents.csv")["model"]["rows"] == 3000
    with pytest.raises(lrpipe.InputError, match="damaged"):
        retrain(accept="cut.parquet")


def test_a_broken_rewrite_leaves_the_old_rows_learned():
    first = start()
    Path("data/1.csv").write_text("")
    result = retrain()
    assert (result["status"], result["drops"]["quarantined"]) == ("unchanged", ["1.csv"])
    assert_same(run(alpha=0), first)


def test_the_first_run_accepts_every_readable_drop():
    write(table().eval("y = y * 100"), "data/cents.csv"), Path("data/empty.csv").touch()
    assert start()["drops"]["quarantined"] == ["empty.csv"]
    assert states()["cents.csv"] == "accepted"


def test_real_change_is_noted_and_learned(caplog):
    start()
    write(table(seed=2).eval("a = a + 10").eval("y = y + 20"), "data/2.csv")
    assert retrain()["drops"]["added"] == ["2.csv"]
    assert "the mean of a moved +5" in caplog.text


def test_forget_deletes_rows_and_keeps_the_content_out():
    start(3)
    assert_same(retrain(forget="1.csv"), fit(table(seed=0), table(seed=2)))
    trace = table(seed=1).y.to_numpy()[:1].tobytes()
    assert not any(trace in content for content in snapshot("ws").values())
    os.rename("data/1.csv", "data/again.csv")
    assert retrain()["status"] == "unchanged"
    assert retrain(accept="again.csv")["model"]["rows"] == 1800
    with pytest.raises(lrpipe.InputError, match='Did you mean "2.csv"'):
        retrain(forget="2.cvs")


def test_the_gate_holds_a_worse_model_until_it_is_made_live():
    first = start(test_size=0.2)
    write(table(5000, seed=2).eval("y = y + 2.2"), "data/2.csv")
    held = retrain()
    assert (held["status"], held["version"], held["live_version"]) == ("held", 2, 1)
    assert_same(lrpipe.load("ws"), first)
    assert retrain()["status"] == "unchanged"
    admin.rollback(Workspace("ws"), 2)
    assert_same(lrpipe.load("ws"), held)


def test_the_gate_is_a_setting():
    start(test_size=0.2, gate=5)
    write(table(5000, seed=2).eval("y = y + 2.2"), "data/2.csv")
    result = retrain()
    assert (result["status"], bool(result["moved"])) == ("published", True)


def test_changed_settings_reuse_or_reread_the_rows():
    start()
    folders = os.listdir("ws/drops")
    assert_same(run(alpha=100), fit(table(seed=0), table(seed=1), alpha=100))
    assert os.listdir("ws/drops") == folders
    assert_same(run(target="y", features="a", test_size=0), fit(table(seed=0), table(seed=1), features="a"))
    os.remove("data/0.csv")
    before = snapshot("ws")
    with pytest.raises(lrpipe.InputError, match="no longer has the files: 0.csv"):
        run(target="y")
    assert snapshot("ws") == before


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 100), flip])
@pytest.mark.parametrize("file", ["values/c.0.0", "codes/c.0.0", "moments.msgpack"])
def test_damage_names_the_drop_and_its_remedy_works(damage, file):
    first = start(1)
    damage(next(Path("ws/drops").iterdir()) / file)
    shutil.rmtree("ws/cache")
    for use in (lambda: admin.verify(Workspace("ws")), lambda: run(solver="sgd")):
        with pytest.raises(lrpipe.InputError, match="rows of 0.csv are damaged.*lrpipe accept ws 0.csv"):
            use()
    assert_same(retrain(accept="0.csv"), first)
    assert admin.verify(Workspace("ws"))["rows"] == 600


def test_too_little_disk_is_said_before_starting(monkeypatch):
    start()
    write(table(seed=2), "data/2.csv")
    before = snapshot("ws")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: type("Usage", (), {"free": 1000}))
    with pytest.raises(Exception, match=r"needs about \d+ MB"):
        retrain()
    assert snapshot("ws") == before


FORMATS = ROOT / "tests/formats/1"


def test_stored_formats_of_version_1_open():
    shutil.copytree(FORMATS, "old")
    rows, expected = ROOT / "data/sample.csv", json.loads((FORMATS / "expected.json").read_text())
    for name in ("workspace", "model.json", "online.json"):
        assert lrpipe.load(f"old/{name}").predict(rows)[:3] == pytest.approx(expected[name], rel=1e-12)
    assert admin.verify(Workspace("old/workspace"))["rows"] == 120
    write(pd.read_csv(rows)[120:], "data/later.csv")
    updated = run(workspace="old/workspace")
    write(pd.read_csv(rows)[:120], "data/first.csv")
    assert_same(updated, run(workspace="fresh", target="rent"))


def test_a_version_1_workspace_keeps_its_rollback_quarantine_and_sides():
    shutil.copytree(FORMATS / "busy", ".", dirs_exist_ok=True)  # the file of its first drop is gone
    expected, held_out = pd.read_csv("new.csv").expected, set(stored("workspace", True)[:, -1])
    result = retrain("workspace")
    assert (result["status"], result["live_version"]) == ("unchanged", 1)
    assert lrpipe.load("workspace").predict("new.csv") == pytest.approx(expected, rel=1e-12)
    assert [drop["state"] for drop in admin.status(Workspace("workspace"))["drops"]][2] == "quarantined"
    with open("data/2.csv", "a") as file:
        file.write("2024-02-27 10:00:00-05:00,1,no,east,1,6.54321\n")
    assert retrain("workspace")["drops"]["added"] == ["2.csv"]
    assert set(stored("workspace", True)[:, -1]) - {6.54321} == held_out
    assert json.loads(Path("workspace/lrpipe-workspace.json").read_text())["format_version"] == 2


@pytest.mark.parametrize("file", ["workspace/lrpipe-workspace.json", "model.json", "online.json"])
def test_a_newer_format_is_refused(file):
    shutil.copytree(FORMATS, "new")
    path = Path("new", file)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3, "settings": "changed"}))
    with pytest.raises(lrpipe.InputError, match="format version 3.*Upgrade lrpipe"):
        lrpipe.load(Path("new", file.split("/")[0]))


def test_new_options_let_no_quarantined_drop_in_and_keep_the_columns():
    first = start()
    write(table(seed=2).eval("y = -y"), "data/2.csv"), write(table(seed=3).drop(columns="a"), "data/00.csv"), retrain()
    shutil.copy("data/1.csv", "good.csv"), write(table(seed=1).eval("y = y * 100"), "data/1.csv"), retrain()
    with pytest.raises(lrpipe.InputError, match="no longer has the files: 1.csv"):
        run(seed=1)
    shutil.copy("good.csv", "data/1.csv")
    for options in ({"seed": 1}, {"where": "a > -100"}):
        assert_same(run(**options), first)
    assert retrain(accept="2.csv")["model"]["rows"] == 1800


def test_a_renamed_file_that_then_grows_counts_once():
    start(1)
    os.rename("data/0.csv", "data/renamed.csv")
    assert retrain()["drops"]["skipped"] == ["renamed.csv"]
    write(pd.concat([table(), table(10, 1)]), "data/renamed.csv")
    assert retrain()["model"]["rows"] == 610


def test_drops_are_still_checked_after_a_rollback_across_a_change_of_design():
    start(), run(features="a,b"), admin.rollback(Workspace("ws"), 1)
    write(table(seed=2).eval("y = -y"), "data/2.csv")
    assert retrain()["drops"]["quarantined"] == ["2.csv"]


def test_a_drop_too_wide_for_the_settings_does_not_block_the_others():
    start(errors="robust")
    (
        write(table(3000, 2).assign(g=[f"g{i % 1700}" for i in range(3000)]), "data/2.csv"),
        write(table(seed=3), "data/3.csv"),
    )
    assert retrain()["drops"]["added"] == ["3.csv"]
    assert len(retrain(accept="2.csv", memory="4GB")["model"]["coefficients"]) > 1700


def test_forget_takes_a_file_that_no_run_got_through():
    first = start(window=1)
    write(table(3, 2), "data/2.csv")
    assert_same(retrain(forget="data/2.csv"), first)


def test_forgetting_a_quarantined_rewrite_keeps_the_good_rows():
    first = start()
    write(table(seed=1).eval("y = y * 100"), "data/1.csv"), retrain()
    assert_same(retrain(forget="1.csv"), first)
    assert retrain(forget="1.csv")["model"]["rows"] == 600


def test_forget_reaches_a_model_that_was_rolled_back_to():
    start(), write(table(seed=2), "data/2.csv"), retrain(), admin.rollback(Workspace("ws"), 1)
    assert_same(retrain(forget="0.csv"), fit(table(seed=1)))


def test_a_lost_model_is_made_again_from_the_stored_rows():
    first = start()
    os.remove("ws/versions/1/model.json"), shutil.rmtree("data")
    assert_same(retrain(), first)


def test_a_drop_without_targets_is_counted():
    write(table(seed=5).assign(y=np.nan), "data/5.csv")
    assert start()["model"]["rows_dropped"] == 600
