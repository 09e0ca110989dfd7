"""A column's type and notation come from its declaration or from all its rows, whatever their order."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import assert_same, cli_json, command, command_json, in_duckdb, retrain, run, save, table, write

import lrpipe


def with_column(cells, seed=0):
    """The usual table with a column `k`, on which y does not depend."""
    return table(len(cells), seed).drop(columns="g").assign(k=list(cells))


def roles(model):
    design = model.fitted.design
    return {number.name for number in design.numeric}, {factor.name for factor in design.factors}, design.left_out


def test_one_leading_zero_among_quantities_changes_nothing():
    cells = np.random.default_rng(0).integers(1, 60, 3000).astype(str)
    cells[1500] = "07"
    frame = with_column(cells)
    result = command_json("fit", write(frame, "t.csv"), "--target", "y")
    assert_same(result["coefficients"], lrpipe.fit(frame.astype({"k": int}), target="y"))
    assert "leading zero in 1 cell" in result["checks"][0]


ZIPS = [f"{code:05}" for code in (2134, 7030, *range(10_001, 10_029))]
SORTED_COLUMNS = {
    "zip codes": ([code for code in ZIPS for _ in range(900)], "category"),
    "identifiers": ([f"u{i // 10:04}" if i > 21_000 else f"t{i // 100:04}" for i in range(41_000)], "left out"),
    "NA before SA": (["NA"] * 21_000 + ["SA"] * 3000, "category"),
    "no before yes": (["no"] * 21_000 + ["yes"] * 3000, "number"),
    "N before Y": (["N"] * 21_000 + ["Y"] * 3000, "number"),
    "digits before words": (["1"] * 21_000 + ["north", "south"] * 12_000, "category"),
    "a late third answer": (["no", "yes"] * 11_000 + ["None"] * 100, "category"),
    "empty at first": ([""] * 21_000 + ["east", "west"] * 100, "category"),
}


@pytest.mark.parametrize("name", SORTED_COLUMNS)
def test_row_order_never_changes_a_role(name):
    cells, role = SORTED_COLUMNS[name]
    frame = with_column(cells)
    first = command_json("fit", write(frame, "up.csv"), "--target", "y")
    assert ("k" in first["coefficients"], "k" in first["left_out"]) == (role == "number", role == "left out")
    for rows in (frame[::-1], frame.sample(frac=1, random_state=0)):
        assert_same(lrpipe.fit(write(rows, "other.csv"), target="y"), first["coefficients"], 1e-7)
    assert_same(run("up.csv", target="y", test_size=0), first["coefficients"], 1e-7)


def test_files_beyond_the_sampled_ones_count_too():
    for i in range(30):
        write(
            table(200, i)
            .assign(k=f"0{i}" if i in (1, 2) else 20 + i, late=1.5 * i)
            .iloc[:, : 5 + (i % 3 > 0 or i == 0)],
            f"data/{i}.csv",
        )
    with pytest.raises(lrpipe.InputError, match='3.csv has no column "late"'):
        lrpipe.fit("data", target="y")
    assert "k[T.02]" in lrpipe.fit("data", target="y", exclude="late").coefficients


def test_levels_that_add_up_over_files_leave_a_column_out():
    for i in range(12):
        write(with_column([f"f{i}-{j % 100}" for j in range(600)], i), f"data/{i}.parquet")
    assert lrpipe.fit("data", target="y").fitted.design.left_out == {"k": "over 1,000 levels"}
    assert run(target="y")["model"]["left_out"] == {"k": "over 1,000 levels"}


def test_a_declared_string_stays_one_though_null_at_first():
    frame = with_column([None] * 25_000 + ["1", "2", "3"] * 100)
    assert "k[T.2]" in command_json("fit", write(frame, "t.parquet"), "--target", "y")["coefficients"]


def test_a_type_made_up_for_an_empty_column_does_not_count():
    (
        write(with_column([np.nan] * 300), "data/1.parquet"),
        write(with_column(["east", "west"] * 150, 1), "data/2.parquet"),
    )
    assert "k[T.west]" in lrpipe.fit("data", target="y").coefficients


def test_compact_times_are_times():
    times = pd.date_range("2014-05-02", periods=600, freq="D")
    path = write(with_column(times.strftime("%Y%m%dT%H%M%S")), "t.csv")
    assert command_json("fit", path, "--target", "y")["left_out"] == {"k": "dates"}
    expected = lrpipe.fit(with_column(times.month), formula="y ~ k").coefficients["k"]
    assert command_json("fit", path, "--formula", "y ~ month(k)")["coefficients"]["month(k)"] == pytest.approx(expected)


def test_durations_and_times_of_day_count_in_seconds_in_every_format():
    spans = pd.to_timedelta(np.arange(600) * 1234 - 5000, "s")
    for cells in (spans, (pd.Timestamp("2024") + spans).time):
        frame = with_column(cells)
        assert_same(lrpipe.fit(write(frame, "t.csv"), formula="y ~ k"), lrpipe.fit(frame, formula="y ~ k"))
    assert lrpipe.fit("t.csv", formula="y ~ a", where="k < '12:00'").fitted.rows == sum(t.hour < 12 for t in cells)


def test_numbers_with_a_unit_never_become_levels_unasked():
    path = write(with_column([f"{i % 40 / 2} kg" for i in range(600)]), "t.csv")
    assert "numbers with a unit" in lrpipe.fit(path, target="y").fitted.design.left_out["k"]
    with pytest.raises(lrpipe.InputError, match='"k" holds numbers with a unit.*categorical="k"'):
        lrpipe.fit(path, formula="y ~ k")
    assert len(lrpipe.fit(path, formula="y ~ C(k)").coefficients) == 40


def test_a_json_key_may_first_appear_late():
    rows = table(30_000).to_dict("records")
    for i, row in enumerate(rows[25_000:]):
        row["late"] = i % 7
    save("\n".join(map(json.dumps, rows)), "t.jsonl")
    assert_same(
        command_json("fit", "t.jsonl", "--target", "y")["coefficients"], lrpipe.fit(pd.DataFrame(rows), target="y")
    )


def thousands(cells):
    return save("x;y\n" + "".join(f"{cell};{i}\n" for i, cell in enumerate(cells)), "t.csv")


def test_the_decimal_option_wins_and_an_odd_cell_is_an_error():
    cells = [f"1.{250 + i}" for i in range(300)]
    assert lrpipe.fit(thousands(cells), target="y", decimal=",").coefficients["x"] == pytest.approx(1)
    error = command("fit", thousands([*cells, "1.25"]), "--target", "y", "--decimal", ",", status=2).stderr
    assert 'line 302, column "x": "1.25"' in error and "--decimal" in error and "--bad-rows" not in error


def test_a_decimal_mark_shown_once_holds_for_all_files_and_for_predictions(caplog):
    save("x;y\n1.250;1250\n2.500;2500\n", "data/a.csv"), save("x;y\n0,5;0,5\n7;7\n", "data/b.csv")
    lrpipe.fit("data", target="y", out="model.json")
    model = lrpipe.load("model.json")
    assert model.coefficients["x"] == pytest.approx(1)
    assert model.predict(save("x;id\n3.125;a\n")) == pytest.approx([3125])
    assert model.predict(save("x,id\n3.125,a\n0.5,b\n")) == pytest.approx([3.125, 0.5])
    assert "read with decimal points, unlike the other data" in caplog.text
    with pytest.raises(lrpipe.InputError, match='"1.25" is not a number'):
        model.predict(thousands(["1.250"] * 300 + ["1.25"]))


def test_files_in_two_notations_settle_nothing_for_a_third():
    save("x;y\n0,5;1\n1,5;3\n", "data/a.csv"), save("x;y\n2.5;5\n3.5;7\n", "data/b.csv")
    assert lrpipe.fit("data", target="y").coefficients["x"] == pytest.approx(2)
    save("x;y\n1.250;9\n", "data/c.csv")
    with pytest.raises(lrpipe.InputError, match="c.csv, line 2.*decimal="):
        lrpipe.fit("data", target="y")


def test_a_date_order_shown_late_holds_from_the_first_row_and_in_later_drops():
    days = pd.Timestamp("2024-03-01") + pd.to_timedelta(np.arange(45_000) // 3000, "D")
    frame = pd.DataFrame({"t": days.strftime("%d/%m/%Y"), "y": days.day})
    write(frame, "data/march.csv")
    assert run(formula="y ~ day(t)")["model"]["coefficients"]["day(t)"] == pytest.approx(1)
    save("t,y\n02/04/2024,2\n03/04/2024,3\n", "data/april.csv")
    assert retrain()["drops"]["added"] == ["april.csv"]
    assert lrpipe.load("ws").predict("data/april.csv") == pytest.approx([2, 3])
    typed = lrpipe.fit(frame.assign(t=days), formula="y ~ day(t)")
    assert typed.predict("data")[:2] == pytest.approx([2, 3])


@pytest.mark.parametrize(("layout", "option"), [("%y-%m-%d", {"date_order": "ymd"}), ("%d%b%Y:%H.%M", {})])
def test_an_option_settles_odd_dates(layout, option):
    days = pd.date_range("2024-01-01", periods=40)
    path = write(pd.DataFrame({"t": days.strftime(layout), "y": days.day_of_year}), "t.csv")
    with pytest.raises(lrpipe.InputError, match="date_(order|format)"):
        lrpipe.fit(path, formula="y ~ dayofyear(t)")
    for options in ({"date_format": layout}, option or {"date_format": layout}):
        model = lrpipe.fit(path, formula="y ~ dayofyear(t)", **options)
        for found in (
            model.predict(path),
            model.predict({"t": list(days)}),
            in_duckdb(model, "read_csv('t.csv', all_varchar=true)"),
        ):
            np.testing.assert_allclose(found, days.day_of_year)


INSTANTS = pd.date_range("2024-02-20", periods=600, freq="97min", tz="America/New_York")
CLOCK_FORMULA = "y ~ hour(t) + C(weekday(t)) + I((t - '2024-03-01') / 86400)"


def test_one_zone_is_kept_in_the_model():
    frame = pd.DataFrame({"t": INSTANTS, "y": INSTANTS.hour + (INSTANTS.day_of_week == 6)})
    in_utc = frame.assign(t=INSTANTS.tz_convert("UTC"))
    forms = [
        write(frame, "local.parquet"),
        write(frame, "offsets.csv"),
        write(in_utc, "utc.parquet"),
        write(in_utc, "utc.csv"),
    ]
    forms.append(write(frame.assign(t=INSTANTS.tz_localize(None)), "wall.csv"))
    for training, options in [*((form, []) for form in forms[:2]), ("utc.csv", ["--timezone", "America/New_York"])]:
        assert (
            "clock of America/New_York"
            in command("fit", training, "--formula", CLOCK_FORMULA, "--out", "m.json", *options).stdout
        )
        model = lrpipe.load("m.json")
        for form in forms:
            np.testing.assert_allclose(model.predict(form), frame.y, atol=1e-8)
            np.testing.assert_allclose(in_duckdb(model, f"'{form}'"), frame.y, atol=1e-8)


def test_a_zone_that_shows_late_is_found(small_chunks):
    frame = pd.DataFrame({"t": INSTANTS, "y": INSTANTS.hour})
    assert lrpipe.fit(write(frame, "t.csv"), formula="y ~ hour(t)").fitted.design.notation.zone == "America/New_York"


def test_zones_that_differ_or_do_not_exist_are_refused():
    frame = pd.DataFrame({"t": INSTANTS, "y": INSTANTS.hour})
    write(frame, "data/a.parquet"), write(frame.assign(t=INSTANTS.tz_convert("Europe/Paris")), "data/b.parquet")
    with pytest.raises(lrpipe.InputError, match="several zones.*with timezone"):
        lrpipe.fit("data", formula="y ~ hour(t)")
    with pytest.raises(lrpipe.InputError, match='Did you mean "America/New_York"'):
        lrpipe.fit("data", formula="y ~ hour(t)", timezone="America/NewYork")
    with pytest.raises(lrpipe.InputError, match="^timezone has no effect"):
        lrpipe.fit(table(), target="y", timezone="UTC")


def test_fixed_offsets_and_endless_times_are_read():
    frame = table()
    seconds = np.arange(600) * 3600
    columns = {
        "india": pa.array(seconds, pa.timestamp("s", "+05:30")),
        "until": pa.array(np.where(seconds % 7, seconds * 10**6, 2**63 - 1), pa.timestamp("us")),
    }
    pq.write_table(pa.table(dict(frame) | columns), "t.parquet")
    expected = lrpipe.fit(frame, target="y")
    assert_same(cli_json("run", "t.parquet", "--workspace", "ws", "--target", "y", "--test-size", "0"), expected)
    model = lrpipe.fit("t.parquet", formula="y ~ hour(india) + year(until) + hour(until)")
    assert model.fitted.missing["hour(until)"] == 86
    hours = lrpipe.fit(pa.table({"t": columns["india"], "y": (np.arange(600) + 5) % 24}), formula="y ~ hour(t)")
    assert hours.fitted.rmse == pytest.approx(0, abs=1e-9)
    np.testing.assert_allclose(in_duckdb(model, "'t.parquet'"), model.predict("t.parquet"))


def test_a_stream_of_batches_gives_its_rows():
    frame = table()
    model = lrpipe.fit(pa.table(frame).to_reader(100), target="y", errors="robust")
    assert_same(model, lrpipe.fit(frame, target="y"))
    assert len(model.predict(pa.table(frame).to_reader(100))) == 600


def test_unnamed_columns_and_the_parts_of_a_target_are_listed():
    save(table().to_csv(), "t.csv")
    left_out = lrpipe.fit("t.csv", derive="z = y / b", target="z").fitted.design.left_out
    assert left_out == {"column 1": "no name", "y": "part of the target", "b": "part of the target"}


@pytest.mark.parametrize("spellings", [("yes", "Yes", "no"), ("Köln", "Ko\u0308ln", "Bonn"), ("0.50", "0.5", "1.50")])
@pytest.mark.parametrize("terms", ["C(k)", "0 + C(k)", "a:C(k)"])
def test_spellings_of_one_level_merge_in_any_order(spellings, terms):
    first, second, other = spellings
    frame = with_column([first, second, other] * 50)
    expected = lrpipe.fit(frame.replace(second, first), formula=f"y ~ {terms}").predict(frame.replace(second, first))
    write(frame[frame.k != second], "data/1.csv")
    write(frame[frame.k == second].astype({"k": float if "." in first else str}), "data/2.parquet")
    model = lrpipe.fit("data" if "." in first else frame, formula=f"y ~ {terms}")
    for found in (model.predict(frame), in_duckdb(model, frame)):
        np.testing.assert_allclose(found, expected)


def test_codes_that_differ_in_a_final_zero_stay_apart_with_a_check():
    fitted = lrpipe.fit(write(with_column(["1.1", "1.10", "1.2"] * 50), "t.csv"), formula="y ~ C(k)").fitted
    assert len(fitted.coefficients) == 3 and "one number written in two ways" in fitted.checks[0]


def test_an_unused_column_settles_notation_only_if_it_is_telling():
    prices = [f"1.{250 + i}" for i in range(100)]
    for notes, slope in ((["1"] * 99 + ["3,4"], 1000), ([f"{i},5" for i in range(100)], 1)):
        write(pd.DataFrame({"price": prices, "note": notes, "y": range(100)}), "t.csv")
        assert lrpipe.fit("t.csv", formula="y ~ price").coefficients["price"] == pytest.approx(slope)
    with pytest.raises(lrpipe.InputError, match="--date-order|date_order"):
        lrpipe.fit(save("t,version,y\n02/01/2023,13.1.2024,1\n03/01/2023,13.1.2024,2\n"), formula="y ~ month(t)")


def test_units_that_differ_between_files_or_cells_are_refused():
    save("x,y\n$1,2\n$2,3\n", "data/a.csv"), save("x,y\n¥100,2\n¥200,3\n", "data/b.csv")
    with pytest.raises(lrpipe.InputError, match="b.csv.*several currencies"):
        lrpipe.fit("data", target="y")
    with pytest.raises(lrpipe.InputError, match='"7" is not a number.*percentages'):
        lrpipe.fit(save("x,y\n6%,1\n7,2\n8%,4\n9%,5\n"), target="y")


def test_two_digit_years_that_may_be_last_centurys_get_a_check():
    path = save("born,y\n03/15/55,1\n04/20/70,2\n05/25/81,4\n")
    assert "read as 20xx" in lrpipe.fit(path, formula="y ~ year(born)").fitted.checks[0]


def test_slots_are_levels_and_times_of_day_have_hours():
    path = write(with_column(["08:00", "12:00", "18:30"] * 50), "t.csv")
    assert "k[T.12:00]" in lrpipe.fit(path, formula="y ~ k").coefficients
    for cells in (["08:00", "12:00", "18:30"], ["08:00:01", "12:00:00", "18:30:00"]):
        model = lrpipe.fit(write(pd.DataFrame({"k": cells, "y": [8, 12, 18]}), "t.csv"), formula="y ~ hour(k)")
        np.testing.assert_allclose([model.predict("t.csv"), in_duckdb(model, "'t.csv'")], [[8, 12, 18]] * 2)


def test_delta_encoded_text_is_read():
    pq.write_table(pa.table(table()), "t.parquet", use_dictionary=False, column_encoding={"g": "DELTA_BYTE_ARRAY"})
    assert_same(lrpipe.fit("t.parquet", target="y"), lrpipe.fit(table(), target="y"))
