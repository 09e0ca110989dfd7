"""Each row counts once, however it comes back."""

import os
import shutil
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from drops import arrives, assert_learned, rows, start, states
from helpers import retrain, run, write

import lrpipe
from lrpipe.compute import storage

FORMS = {
    "1.csv.gz": lambda frame: frame,
    "sorted.csv": lambda frame: frame.sort_values("y")[["y", "b", "a"]],
    "1.parquet": lambda frame: frame.astype("f4"),
    "part.csv": lambda frame: frame[100:150],
}


@pytest.mark.parametrize("removed", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_a_learned_file_in_another_form_adds_nothing(name, removed):
    start()
    if removed:
        os.remove("data/1.csv")
    result = arrives(FORMS[name](rows(1)), name)
    assert (result["model"]["rows"], result["drops"]["waiting"]) == (3000, [])
    assert removed or (result["status"], result["drops"]["skipped"]) == ("unchanged", [name])
    assert retrain(accept=name)["model"]["rows"] == 3000


def test_predictions_written_into_the_data_add_nothing():
    start()
    lrpipe.load("ws").predict_to("data", "data/scored.csv", keep=["a", "b", "y"])
    assert retrain()["status"] == "unchanged"


@pytest.mark.parametrize("first_run", [False, True])
def test_a_longer_export_replaces_the_shorter(first_run, small_chunks):
    frames = [rows(i, 3000) for i in range(4)]
    for n in range(1, 5):
        write(pd.concat(frames[:n]).sample(frac=1, random_state=n), f"data/export-{n}.parquet")
        if n == 4 or not first_run:
            result = run(target="y", test_size=0)
    assert_learned(*frames)
    assert result["drops"]["replaced"] == ([] if first_run else ["export-3.parquet"])
    assert (retrain()["status"], len(os.listdir("ws/drops"))) == ("unchanged", 1 if first_run else 2)


def test_a_small_part_of_a_large_drop_is_known_and_a_few_further_rows_are_not_lost():
    large = rows(0, 300_000)
    write(large, "data/large.parquet")
    run(target="y", test_size=0)
    assert arrives(large[:400], "part.csv")["drops"]["skipped"] == ["part.csv"]
    assert arrives(pd.concat([large[5:], rows(1, 9)]), "moved.parquet")["drops"]["quarantined"] == ["moved.parquet"]


def test_exports_that_overlap_wait_and_say_why():
    start()
    result = arrives(pd.concat([rows(2)[900:], rows(3)[:900]]), "3.csv")
    assert "About 100 of its 1,000 rows are among the 1,000 of 2.csv" in result["drops"]["reasons"]["3.csv"]
    assert retrain(forget="2.csv")["drops"]["waiting"] == ["3.csv"]
    assert retrain(accept="3.csv")["model"]["rows"] == 3000


def partition(frame, day, **options):
    table = pa.table(frame.assign(day=day))
    pq.write_to_dataset(table, "data", ["day"], existing_data_behavior="delete_matching", **options)


@pytest.mark.parametrize("rewritten", [rows(1), rows(1).eval("y = y + 0.1"), rows(1)[:700], rows(9)])
def test_a_partition_that_pyarrow_rewrites_is_replaced(rewritten):
    partition(rows(0), 1), partition(rows(1), 2, max_rows_per_file=400, row_group_size=400)
    run(formula="y ~ a + b", test_size=0)
    partition(rewritten, 2)
    assert len(retrain()["drops"]["replaced"]) == 3
    assert_learned(rows(0), rewritten)


def spark(frame, parts):
    batch = uuid.UUID(int=len(frame) * parts, version=4)
    names = [f"data/part-{i:05}-{batch}-c000.snappy.parquet" for i in range(parts)]
    return [write(frame[i::parts], name) for i, name in enumerate(names)]


@pytest.mark.parametrize("order", ["at once", "written first", "one by one"])
def test_a_compaction_counts_each_row_once(order):
    olds = spark(rows(0), 5)
    run(target="y", test_size=0)
    everything = pd.concat([rows(0), rows(1)])
    news = spark(everything, 2)
    if order == "at once":
        [os.remove(name) for name in olds]
    if order == "one by one":
        os.rename(news[1], "later")
        assert len(retrain()["drops"]["waiting"]) == 1
        os.rename("later", news[1])
    assert retrain()["drops"]["waiting"] == []
    assert_learned(everything)


def test_parts_with_the_old_features_and_other_targets_are_unclear():
    olds = spark(rows(0), 1)
    run(target="y"), os.remove(olds[0]), spark(rows(0).eval("y = y + 0.1"), 2)
    assert all("with other targets" in reason for reason in retrain()["drops"]["reasons"].values())
    assert list(states().values()).count("quarantined") == 2


@pytest.mark.parametrize("name", ["{}.csv", "part-{0}-{0:032x}.parquet", "region=eu/batch-{}.csv"])
def test_a_file_that_leaves_an_inbox_stays_learned(name):
    for i in range(3):
        shutil.rmtree("data", ignore_errors=True)
        write(rows(i), f"data/{name.format(i)}")
        run(formula="y ~ a + b", test_size=0)
    assert_learned(*map(rows, range(3)))


def few_distinct(seed, count=3000):
    random = np.random.default_rng(seed)
    a = random.integers(0, 8, count)
    return pd.DataFrame({"a": a, "y": a + random.integers(0, 4, count)})


def panel(seed, rate):
    """One row a day for each store, which never repeats within a day."""
    return pd.DataFrame({"size": np.linspace(1, 2, 300), "y": np.random.default_rng(seed).poisson(rate, 300)})


HONEST = {"few": few_distinct, "counts": lambda i: panel(i, 3), "rare": lambda i: panel(i, 0.05)}


@pytest.mark.parametrize("kind", HONEST)
def test_honest_tables_that_overlap_by_chance_are_learned(kind):
    frames = [HONEST[kind](i) for i in range(9)]
    for i, frame in enumerate(frames):
        write(frame, f"data/{i}.csv")
        if i > 5:
            run(target="y", test_size=0)
    assert_learned(*frames)
    assert arrives(frames[2][::-1], "again.csv")["drops"]["skipped"] == ["again.csv"]


def test_rows_of_other_times_are_other_rows():
    write(rows(0).assign(t="2024-01-01"), "data/1.csv")
    run(target="y", time="t", test_size=0)
    assert arrives(rows(0).assign(t="2024-01-02"), "2.csv")["model"]["rows"] == 2000


def test_an_archived_file_takes_over_when_the_current_one_starts_afresh():
    write(rows(0), "data/current.csv")
    run(target="y", test_size=0)
    arrives(rows(0), "january.parquet"), arrives(rows(1), "current.csv")
    assert_learned(rows(0), rows(1))
    arrives(rows(1), "backup.parquet")
    assert "old copy" in arrives(rows(1).eval("y = y + 0.1"), "current.csv")["drops"]["reasons"]["backup.parquet"]


def test_a_file_that_goes_back_to_its_earlier_content_is_learned_so():
    start(), arrives(rows(5), "1.csv"), arrives(rows(1), "1.csv")
    assert_learned(*map(rows, range(3)))


@pytest.mark.parametrize("data", ["{}", "{}/sales.csv", "{}/*.csv"])
def test_namesakes_under_another_data_both_stay(data):
    for year in (2023, 2024):
        write(rows(year), f"{year}/sales.csv")
        run(data.format(year), target="y", test_size=0)
    assert_learned(rows(2023), rows(2024))
    assert states() == {"../2023/sales.csv": "accepted", "sales.csv": "accepted"}
    retrain(forget="2023/sales.csv")
    assert_learned(rows(2024))


def test_data_that_has_moved_is_the_same_data():
    start(), os.rename("data", "moved"), write(rows(5), "moved/1.csv")
    run("moved")
    assert_learned(rows(0), rows(5), rows(2))


def test_a_rewrite_that_keeps_size_and_time_is_seen():
    start()
    path = Path("data/1.csv")
    before = path.stat()
    path.write_text(path.read_text().replace("7", "8"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert retrain()["drops"]["replaced"] == ["1.csv"]


def denying(call):
    def attempt(url, *arguments):
        if url.endswith("3.csv"):
            raise PermissionError
        return call(url, *arguments)

    return attempt


@pytest.mark.parametrize("denied", [["read"], ["read", "open_reader"]], ids=["after hashing", "from the start"])
def test_a_file_that_may_be_read_again_is(denied, monkeypatch):
    start()
    with monkeypatch.context() as patch:
        for name in denied:
            patch.setattr(storage, name, denying(getattr(storage, name)))
        assert "permission denied" in arrives(rows(3), "3.csv")["drops"]["reasons"]["3.csv"]
        assert retrain()["drops"]["quarantined"] == []
    assert retrain()["drops"]["added"] == ["3.csv"]
    assert set(states().values()) == {"accepted"}


def test_a_forgotten_file_stays_out_as_it_grows_or_comes_in_another_form(caplog):
    start(), arrives(rows(3), "3.csv"), retrain(forget="1.csv")
    assert "still hold its levels and ranges: 1, 2." in caplog.text
    assert arrives(pd.concat([rows(1), rows(9, 1)]), "1.csv")["status"] == "unchanged"
    assert states()["1.csv"] == "forgotten"
    assert "forgotten" in arrives(rows(1)[::-1], "other.parquet")["drops"]["reasons"]["other.parquet"]
    assert len(os.listdir("ws/drops")) == 3
    run(seed=3)
    assert "1.csv" in arrives(pd.concat([rows(1), rows(9, 200)]), "1.csv")["drops"]["waiting"]
    assert arrives(rows(1).eval("y = y + 0.1"), "1.csv")["drops"]["added"] == ["1.csv"]


def test_a_daily_copy_under_one_name_takes_no_rows_away():
    for i in range(3):
        write(rows(i), "data/latest.csv"), write(rows(i), f"data/2024-0{i + 1}.csv")
        run(target="y", test_size=0), os.remove(f"data/2024-0{i + 1}.csv"), retrain()
    assert_learned(*map(rows, range(3)))


def test_an_inbox_may_use_a_name_again_once_the_file_has_left():
    for i in range(3):
        write(rows(i), "data/today.csv"), run(target="y", test_size=0, window=2), os.remove("data/today.csv"), retrain()
    assert_learned(rows(1), rows(2))
    assert "other targets" in arrives(rows(2).eval("y = y + 0.1"), "today.csv")["drops"]["reasons"]["today.csv"]


@pytest.mark.parametrize("name", ["1_corrected.csv", "1 v2.parquet"])
def test_a_revision_under_a_longer_name_is_unclear(name):
    start()
    assert "features of 1.csv" in arrives(rows(1).eval("y = y + 0.1"), name)["drops"]["reasons"][name]
    retrain(forget="1.csv"), retrain(accept=name)
    assert_learned(rows(0), rows(1).eval("y = y + 0.1"), rows(2))


@pytest.mark.parametrize("key", ["day", "store"])
def test_a_corrected_part_waits_until_the_old_one_has_gone(key):
    old = write(rows(0), f"data/{key}=1/{'a' * 32}-0.parquet")
    run(formula="y ~ a + b", test_size=0)
    corrected = rows(0).eval("y = y + 0.1")
    assert len(arrives(corrected, f"{key}=1/{'b' * 32}-0.parquet")["drops"]["waiting"]) == 1
    os.remove(old)
    retrain()
    assert_learned(corrected)


def test_a_panel_that_is_appended_to_its_partitions_needs_one_accept():
    def append(day):
        for store in (1, 2):
            frame = rows(store).assign(y=lambda frame: frame.y + np.random.default_rng(day).normal(0, 0.1, 1000))
            write(frame, f"data/store={store}/{str(day) * 32}-0.parquet")
        return run(formula="y ~ a + b", test_size=0)

    append(1)
    first, _ = append(2)["drops"]["waiting"]
    retrain(accept=first)
    result = append(3)
    assert (result["model"]["rows"], result["drops"]["waiting"]) == (6000, [])


def test_rows_dealt_out_anew_among_many_parts_count_once():
    everything = rows(0, 20_000)
    olds = spark(everything, 60)
    run(target="y", test_size=0)
    for name in olds:
        os.remove(name)
    spark(everything.sample(frac=1, random_state=0), 59)
    assert retrain()["drops"]["waiting"] == []
    assert_learned(everything)


def test_a_longer_export_may_correct_a_few_rows():
    start(1)
    longer = pd.concat([rows(0), rows(1)], ignore_index=True)
    longer.loc[5, "y"] += 1
    assert arrives(longer, "longer.csv")["drops"]["replaced"] == ["0.csv"]


def test_a_file_that_gains_a_copy_of_its_rows_waits():
    start()
    assert "1,000 rows that it had before" in arrives(pd.concat([rows(1)] * 2), "1.csv")["drops"]["reasons"]["1.csv"]


def test_a_copy_of_a_few_rows_replaces_no_large_drop():
    start(), arrives(rows(3, 5), "3.csv"), shutil.copy("data/3.csv", "data/1.csv")
    assert retrain()["model"]["rows"] == 3005
