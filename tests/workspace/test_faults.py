"""Broken drops wait for a person. A change that lasts is learned."""

import numpy as np
import pandas as pd
import pytest
from drops import arrives, assert_learned, rows, start, states
from helpers import retrain, run, write

import lrpipe

BROKEN = {
    "zero": (lambda f: f.assign(a=0), '"a" has gone dead: it is 0 in 100%'),
    "null": (lambda f: f.assign(b=np.nan), '"b" has gone dead: it is missing in 100%'),
    "constant target": (lambda f: f.assign(y=14), '"y" has gone dead: it is 14'),
    "no target": (lambda f: f.assign(y=np.nan), 'have no target ("y")'),
    "shuffled": (lambda f: f.assign(y=f.y.to_numpy()[::-1]), 'signal is lost: "y"'),
    "swapped": (lambda f: f.rename(columns={"a": "b", "b": "a"}), '"a" has values like those of "b"'),
    "filtered": (lambda f: f.assign(a=f.a.where(f.index < 3, -f.a - 50)), "Only 0.3% of its 1,000 rows"),
    "29 wild rows": (lambda f: f[:29].eval("y = y * 100"), '"y" are about'),
    "2 wild rows": (lambda f: f[:2].eval("y = y * 100"), '"y" has wild values'),
    "a sentinel": (lambda f: f.assign(b=f.b.where(f.index % 200 > 0, 999)), '"b" has wild values, as far as 999'),
    "many sentinels": (lambda f: f.assign(y=f.y.where(f.index % 10 > 0, -50)), '"y" has wild values, as far as -50'),
    "half zero": (lambda f: f.assign(a=f.a * (f.index % 2)), '"a" has gone dead: it is 0 in 50%'),
    "kilometres": (lambda f: f.eval("a = a * 1.609"), '"a" are about 1.6 times larger'),
    "pounds": (lambda f: f.eval("y = y * 2.2"), '"y" are about 2.'),
    "cents": (lambda f: f.eval("y = y * 100"), "Check their unit"),
}


@pytest.mark.parametrize("kind", BROKEN)
def test_a_broken_feed_waits_however_long_it_lasts(kind):
    broken, words = BROKEN[kind]
    start(where="a > -40")
    for i in (3, 4, 5):
        write(broken(rows(i)), f"data/{i}.csv")
    write(rows(6), "data/6.csv")
    drops = retrain()["drops"]
    assert (drops["added"], drops["waiting"]) == (["6.csv"], ["3.csv", "4.csv", "5.csv"])
    assert words in drops["reasons"]["3.csv"]
    assert_learned(*map(rows, (0, 1, 2, 6)))


@pytest.mark.parametrize("kind", ["null", "constant target", "filtered"])
def test_a_tiny_drop_switches_no_check_off(kind):
    start(where="a > -40"), arrives(rows(3, 1), "3.csv"), arrives(rows(4, 2).assign(a=-99), "4.csv")
    assert arrives(BROKEN[kind][0](rows(5)), "5.csv")["drops"]["quarantined"] == ["5.csv"]


def logged(seed):
    frame = rows(seed).eval("x = exp(a / 2)").eval("z = exp(y / 10)").assign(w=1 + seed)
    return frame.assign(g=np.resize(["p", "q"], 1000), h=np.resize(["r", "s", "t"], 1000))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda f: f.eval("x = x * 1.609"), '"x" are about 1.'),
        (lambda f: f.eval("z = z * 7.8"), '"z" are about 7.'),
        (lambda f: f.rename(columns={"g": "h", "h": "g"}), '"g" has the levels of "h"'),
        (lambda f: f.assign(w=f.w.where(f.index > 0, 1e9)), '"w" has wild values'),
    ],
)
def test_faults_under_logarithms_in_categories_and_in_weights(change, words):
    write(logged(0), "data/0.csv"), run(formula="log(z) ~ log(x) + b + g + h", weights="w")
    assert words in arrives(change(logged(1)), "1.csv")["drops"]["reasons"]["1.csv"]
    assert arrives(logged(1), "1.csv")["drops"]["waiting"] == []


def test_the_taxi_months_pass_and_their_broken_forms_do_not(reference):
    months = [pd.read_parquet(path) for path in sorted((reference / "real/taxi").glob("*.parquet"))]
    write(months[0], "data/1.parquet")
    minutes = "minutes = (lpep_dropoff_datetime - lpep_pickup_datetime) / 60"
    run(derive=minutes, formula="minutes ~ trip_distance + C(PULocationID)", where="1 < minutes < 120")
    assert arrives(months[1], "2.parquet")["status"] == "published"
    march = months[2]
    start_time = march.lpep_pickup_datetime
    late = march.lpep_dropoff_datetime + pd.to_timedelta(5 * (march.index % 300 > 0), "h")
    for changed, words in [
        ({"trip_distance": 0.0}, '"trip_distance" has gone dead'),
        ({"trip_distance": np.nan}, '"trip_distance" has gone dead'),
        ({"lpep_dropoff_datetime": start_time + pd.Timedelta(minutes=9)}, '"minutes" has gone dead'),
        ({"lpep_dropoff_datetime": late}, "Only 0.3%"),
    ]:
        assert words in arrives(march.assign(**changed), "3.parquet")["drops"]["reasons"]["3.parquet"]
    assert arrives(march, "3.parquet")["drops"]["waiting"] == []


def test_a_column_that_does_not_matter_or_is_one_value_a_day_may_be_constant():
    def day(seed, count, days):
        frame = rows(seed, count).assign(idle=rows(seed + 50, count).a, heat=np.resize(days, count))
        return frame.eval("y = y + heat / 2")

    write(day(0, 6000, np.linspace(0, 30, 60)), "data/history.csv")
    run(target="y")
    assert arrives(day(1, 200, [12.0]), "1.csv")["drops"]["added"] == ["1.csv"]
    assert arrives(day(2, 4000, np.arange(30.0)).assign(idle=0), "2.csv")["drops"]["added"] == ["2.csv"]


@pytest.mark.parametrize("name", ["0.csv", "longer.parquet"])
def test_the_new_rows_of_a_grown_file_are_judged_by_themselves(name, small_chunks):
    write(rows(0, 5000), "data/0.csv")
    run(target="y", test_size=0)
    grown = pd.concat([rows(0, 5000), rows(1, 2000, shift=5)])
    assert 'In its 2,000 new rows: "y" is +4.9' in arrives(grown, name)["drops"]["reasons"][name]
    assert arrives(pd.concat([grown, rows(2, 30_000)]), name)["drops"]["waiting"] == [name]
    assert_learned(rows(0, 5000))
    assert arrives(pd.concat([rows(0, 5000), rows(3)]), name)["drops"]["waiting"] == []
    assert_learned(rows(0, 5000), rows(3))


@pytest.mark.parametrize(("shift", "history"), [(2, 1), (2, 6), (4, 1), (4, 6), (30, 2)])
def test_a_lasting_shift_is_learned_by_its_third_drop(shift, history):
    start(history)
    shifted = [rows(10 + i, 2000, shift) for i in range(5)]
    for i, frame in enumerate(shifted):
        result = arrives(frame, f"1{i}.csv")
        if i >= 2:
            assert (result["status"], result["drops"]["waiting"]) == ("published", [])
            assert_learned(*map(rows, range(history)), *shifted[: i + 1])


@pytest.mark.parametrize("change", ["y = y - 4 * a", "y = y + 6 * sin(1000 * a)"], ids=["slope", "noise"])
def test_other_lasting_changes_are_learned_too(change):
    start()
    assert [arrives(rows(i).eval(change), f"{i}.csv")["status"] for i in (3, 4, 5, 6)][1:] == [
        "unchanged",
        "published",
        "published",
    ]
    assert set(states().values()) == {"accepted"}


def test_a_lasting_shift_in_one_growing_file_is_learned():
    start(1)
    frames = [rows(0), *(rows(i, shift=4) for i in (1, 2, 3))]
    assert [arrives(pd.concat(frames[:n]), "0.csv")["status"] for n in (2, 3, 4)][1:] == ["unchanged", "published"]
    assert_learned(*frames)
    assert states() == {"0.csv": "accepted"}


def test_a_shift_that_passes_is_not_learned_when_it_comes_again():
    start()
    for i in range(3, 9):
        result = arrives(rows(i, shift=5 * (i % 2)), f"{i}.csv")
    assert result["drops"]["waiting"] == ["3.csv", "5.csv", "7.csv"]
    assert "8.csv came later and is not like it" in result["drops"]["reasons"]["7.csv"]


def test_a_shift_in_one_of_two_feeds_is_learned():
    start()
    for i in range(3):
        write(rows(10 + i), f"data/north-{i}.csv")
        result = arrives(rows(20 + i, shift=5), f"south-{i}.csv")
    assert result["drops"]["waiting"] == []


def test_the_parts_of_one_write_are_one_witness():
    start()
    for i in range(4):
        write(rows(10 + i, shift=5), f"data/part-{i}-{'ab' * 16}.parquet")
    assert len(retrain()["drops"]["waiting"]) == 4


def test_a_drop_that_held_a_version_makes_way_for_good_ones():
    start(2)
    assert arrives(rows(2, 8000, shift=2.2), "2.csv")["status"] == "held"
    result = arrives(rows(3), "3.csv")
    assert (result["status"], result["drops"]["quarantined"]) == ("published", ["2.csv"])
    assert_learned(rows(0), rows(1), rows(3))
    arrives(rows(4)[["a"]], "junk.csv")
    assert retrain(forget="junk.csv")["drops"]["waiting"] == ["2.csv"]


def test_a_wild_drop_that_got_in_blocks_no_good_one():
    write(rows(9, 29).eval("y = y * 100"), "data/9.csv")
    start(1)
    assert [arrives(rows(i), f"{i}.csv")["status"] for i in (1, 2, 3)] == ["published"] * 3


@pytest.mark.parametrize("good_first", [False, True])
def test_a_first_drop_in_cents_can_be_corrected(good_first):
    write(rows(0).eval("y = y * 100"), "data/0.csv")
    run(target="y", test_size=0)
    if good_first:
        assert arrives(rows(1), "1.csv")["drops"]["quarantined"] == ["1.csv"]
    assert arrives(rows(0), "0.csv")["drops"]["replaced"] == ["0.csv"]
    arrives(rows(1), "1.csv")
    assert_learned(rows(0), rows(1))


def test_forgetting_a_first_drop_in_cents_lets_the_others_in():
    write(rows(0).eval("y = y * 100"), "data/0.csv")
    run(target="y", test_size=0), arrives(rows(1), "1.csv")
    assert retrain(forget="0.csv")["drops"]["added"] == ["1.csv"]
    assert_learned(rows(1))


def test_a_file_that_has_passed_a_check_may_not_turn_to_cents():
    start(1), arrives(pd.concat([rows(0), rows(1)]), "0.csv")
    assert arrives(rows(0).eval("y = y * 100"), "0.csv")["drops"]["quarantined"] == ["0.csv"]


@pytest.mark.parametrize(("count", "status"), [(2, "unchanged"), (3, "held"), (20, "held")])
def test_a_few_rows_do_not_take_the_place_of_a_window(count, status):
    start(window=1)
    assert arrives(rows(3, count), "3.csv")["status"] == status
    assert_learned(rows(2))
    assert arrives(rows(4), "4.csv")["status"] == "published"


@pytest.mark.parametrize("kept", [0, 300])
def test_a_file_that_is_cut_short_leaves_its_rows_learned(kept):
    start()
    assert "cut short" in arrives(rows(1)[:kept], "1.csv")["drops"]["reasons"]["1.csv"]
    arrives(rows(3), "3.csv")
    assert_learned(*map(rows, range(4)))
    assert retrain(accept="1.csv")["model"]["rows"] == 3000 + kept


def test_a_workspace_keeps_its_baselines():
    def zoned(seed, zones):
        return rows(seed).assign(zone=np.resize(zones, 1000))

    frames = [zoned(0, ["m", "n", "o"]), zoned(1, ["m", "n", "o"] * 400)]
    frames[1].loc[0, "zone"] = "a"
    write(frames[0], "data/0.csv")
    run(formula="y ~ a * zone + b", test_size=0)
    run(alpha=1), run(alpha=0)
    assert arrives(frames[1], "1.csv")["model"]["baselines"] == {"zone": "m"}
    fresh = lrpipe.fit("data", formula="y ~ a * zone + b")
    assert fresh.fitted.baselines == {"zone": "a"}
    np.testing.assert_allclose(lrpipe.load("ws").predict("data"), fresh.predict("data"), rtol=1e-9)
    assert run(formula="y ~ C(zone, Treatment('o'))")["model"]["baselines"] == {"C(zone, Treatment('o'))": "o"}


def test_a_sentinel_in_a_feature_without_a_slope_is_wild():
    def with_spare(seed):
        frame = rows(seed)
        return pd.concat([frame.assign(spare=1.0), frame.assign(spare=2.0)], ignore_index=True)

    write(with_spare(0), "data/0.csv")
    run(target="y", test_size=0)
    broken = with_spare(1)
    broken.loc[::100, "spare"] = 9999
    reason = arrives(broken, "1.csv")["drops"]["reasons"]["1.csv"]
    assert reason == '"spare" has wild values, as far as 9999, where training had 1 to 2.'
