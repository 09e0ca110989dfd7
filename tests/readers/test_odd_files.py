"""Whatever is passed over is listed, and an error's remedy fits its cause."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import assert_same, cli_json, command, command_json, retrain, run, save, stored, table, write

import lrpipe

FRAME = table(300)
CLEAN = FRAME.to_csv(index=False)
LINES = CLEAN.splitlines()


def with_lines(at, *lines):
    return save("\n".join([*LINES[:at], *lines, *LINES[at:]]) + "\n", "t.csv")


def refusal(path, **options):
    with pytest.raises(lrpipe.InputError) as caught:
        lrpipe.fit(path, **options or {"target": "y"})
    return str(caught.value)


@pytest.fixture(scope="module")
def clean():
    return lrpipe.fit(FRAME, target="y")


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("_delta_log/00000000000000000000.json", "Delta"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/x", "Hudi"),
    ],
)
def test_table_formats_are_refused_by_name(log, kind):
    folder = "lake/data" if kind == "Iceberg" else "lake"
    files = [write(table(seed=i), f"{folder}/day=1/{i}.parquet") for i in range(2)]
    save("{}", f"lake/{log}")
    assert f"{kind} table" in command("fit", "lake", "--target", "y", status=2).stderr
    for data in (".", f"{folder}/day=1", f"{folder}/*/*.parquet", files):
        assert f"{kind} table" in refusal(data)


def test_files_that_are_passed_over_are_listed():
    for name in ("a.csv", "#2.csv", "_2023/x.csv", "_SUCCESS"):
        save(CLEAN, f"data/{name}")
    save(gzip.compress(CLEAN.encode()), "data/_c.csv.gz")
    notes = command("fit", "data", "--target", "y").stderr
    assert "#2.csv, _2023/x.csv, _c.csv.gz, _SUCCESS" in notes


def test_the_same_file_counts_once(caplog):
    shutil.copy(save(CLEAN, "data/a.csv"), "data/b.csv")
    done = command("fit", "data", "data/a.csv", "--target", "y")
    assert "300 rows" in done.stdout and "b.csv (as a.csv)" in done.stderr and "second mention" in done.stderr
    model = lrpipe.fit("data", target="y")
    assert (model.evaluate("data").rows, len(model.predict("data"))) == (300, 600)
    save(CLEAN, "hive/k=1/a.csv"), save(CLEAN, "hive/k=2/a.csv")
    assert lrpipe.fit("hive", target="y").fitted.rows == 600


def test_the_first_visible_sheet_is_read_and_its_errors_are_as_in_csv(clean):
    book = openpyxl.Workbook()
    book.active.sheet_state = "hidden"
    for sheet, frame in ((book.active, table(seed=1)), (book.create_sheet("Data"), FRAME)):
        for row in [list(frame), *frame.values.tolist()]:
            sheet.append(row)
    book.active = 1
    book.save("t.xlsx")
    assert_same(command_json("fit", "t.xlsx", "--target", "y")["coefficients"], clean)
    book["Data"]["A5"] = "#REF!"
    book.save("t.xlsx")
    error = command("fit", "t.xlsx", "--target", "y", status=2).stderr
    assert 'line 5, column "a": "#REF!" is not a number' in error and "--na-values" in error
    assert lrpipe.fit("t.xlsx", target="y", na_values="#REF!").fitted.missing == {"a": 1}


@pytest.mark.parametrize("apart", [1, 100])
def test_two_stray_quotes_swallow_no_rows(apart):
    lines = LINES.copy()
    lines[50], lines[50 + apart] = '1,2,"east,3', '1,2,west",3'
    error = command("fit", save("\n".join(lines)), "--target", "y", "--bad-rows", "skip", status=2).stderr
    assert f"line 51: a quote opens here and closes in line {51 + apart}" in error


@pytest.mark.parametrize("lines", [["b,a,g,y"], ["", "u,v,w,z"], ["Second quarter", "u,v,w,z"], ["", "u,v", "1,2"]])
def test_a_second_table_is_never_merged(lines):
    for option in ("error", "skip"):
        error = refusal(with_lines(150, *lines), target="y", bad_rows=option)
        assert "second table" in error and "bad_rows" not in error
    assert "second table" in command("fit", "t.csv", "--target", "y", status=2).stderr


@pytest.mark.parametrize(
    ("at", "lines", "remedy", "options"),
    [
        (150, ["a,b,g,y"], "skip_lines=151", {"skip_lines": "151"}),
        (1, ["m,kg,,EUR"], "skip_lines=2", {"skip_lines": [2]}),
        (301, ["Source: a survey"], "skip_lines=302", {"skip_lines": 302}),
        (150, ["# checked up to here"], 'comment="#"', {"comment": "#"}),
        (150, ["#1,2,east,3"], 'comment="#"', {"comment": "#"}),
        (150, [".a,2,east,"], 'na_values=".a"', {"na_values": ".a"}),
        (150, ["withheld,2,east,"] * 30, 'na_values="withheld"', {"na_values": "withheld"}),
        (150, ["1,2,east"] * 30, "Check delimiter", {"bad_rows": "skip"}),
    ],
)
def test_the_remedy_fits_the_cause_and_works(at, lines, remedy, options, clean):
    error = refusal(with_lines(at, *lines))
    assert remedy in error and "bad_rows" not in error
    assert_same(lrpipe.fit("t.csv", target="y", **options), clean)


def test_rows_that_start_with_a_hash_can_be_rows():
    frame = FRAME[["g", "a", "y"]].replace("east", "#1")
    assert 'comment="none"' in refusal(write(frame, "t.csv"))
    assert lrpipe.fit("t.csv", target="y", comment="none").fitted.rows == 300


def test_a_comment_mark_inside_a_quoted_cell_is_text():
    frame = FRAME.replace("east", "far\n#east")
    assert_same(lrpipe.fit(write(frame, "t.csv"), target="y", comment="#"), lrpipe.fit(frame, target="y"))


def test_a_subtotal_is_named_but_a_firm_called_total_is_a_row():
    rows = [f"s{i},{i},{i * i}" for i in range(1, 9)]
    path = save("\n".join(["shop,x,y", *rows[:4], "North total,10,30", *rows[4:]]))
    assert "line 6 is the total of the rows above" in refusal(path, formula="y ~ x")
    assert (
        lrpipe.fit(save("\n".join(["shop,x,y", *rows[:4], "Total,3,7", *rows[4:]])), formula="y ~ x").fitted.rows == 9
    )


def test_lines_skipped_in_training_cost_a_clean_file_no_row():
    model = lrpipe.fit(with_lines(1, "m,kg,,EUR"), target="y", skip_lines=2)
    assert len(model.predict("t.csv")) == len(model.predict(save(CLEAN))) == 300


@pytest.mark.parametrize("options", [{}, {"delimiter": "space"}])
def test_aligned_columns(options, small_chunks):
    frame = table(2000).replace("north", "far north")
    text = frame.replace("far north", '"far north"').to_string(index=False)
    assert_same(lrpipe.fit(save(text), target="y", **options), lrpipe.fit(frame, target="y"))


def test_a_header_that_numpy_wrote():
    np.savetxt("t.csv", FRAME[["a", "y"]], delimiter=",", header="a,y")
    assert_same(lrpipe.fit("t.csv", target="y"), lrpipe.fit(FRAME[["a", "y"]], target="y"))


def test_a_first_cell_may_look_like_a_compressed_stream():
    frame = FRAME[["g", "a", "y"]].assign(g=lambda f: "x^" + f.g)
    assert_same(
        command_json("fit", write(frame, "t.csv"), "--target", "y")["coefficients"], lrpipe.fit(frame, target="y")
    )


def test_amounts_in_several_currencies_are_refused():
    assert "several currencies ($, €)" in refusal(save("x,y\n$1,2\n€2,3\n$4,5\n"))


def test_a_value_that_stands_for_missing_gets_a_check():
    frame = table(2000)
    assert lrpipe.fit(frame, target="y").fitted.checks == []
    frame.loc[frame.index % 50 < 9, ["a", "b"]] = -200
    checks = command_json("fit", write(frame, "t.csv"), "--target", "y")["checks"]
    assert [check[0] for check in checks if "exactly -200 in 18.0%" in check and "--na-values=-200" in check] == [
        "a",
        "b",
    ]


@pytest.mark.parametrize("dated", [True, False])
def test_daily_files_in_one_row_order_hold_out_different_rows(dated):
    random = np.random.default_rng(0)
    effects = 100 * random.standard_normal(200)
    for day in range(1, 29):
        promo = np.r_[0, random.integers(0, 2, 199)]
        frame = pd.DataFrame({"date": f"2024-02-{day:02}", "store": range(200), "promo": promo})
        frame["sales"] = effects + 5 * promo + np.r_[0, random.standard_normal(199)]
        write(frame if dated else frame.drop(columns="date"), f"data/{day}.csv")
    result = cli_json("run", "data", "--workspace", "ws", "--target", "sales", "--categorical", "store")
    assert len(result["model"]["coefficients"]) == 201 and result["test"]["r2"] > 0.999

    before = set(stored(held_out=True)[:, -1])
    with Path("data/7.csv").open("a") as file:
        file.write("2024-02-07," * dated + "3,0,0.5\n")
    shutil.move("data/9.csv", "data/renamed.csv")
    retrain(), run(missing="drop")
    assert set(stored(held_out=True)[:, -1]) - {0.5} == before
