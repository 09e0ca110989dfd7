"""Files as people really save them give the model of the clean file, or a message that names the cause."""

import csv
import gzip
import io
import zipfile
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from helpers import assert_same, save, table, write
from hypothesis import given
from hypothesis import strategies as st

import lrpipe
from lrpipe import limits

FRAME = table(1500).assign(b=lambda f: (f.b * 30).round(2), g=lambda f: f.g.replace("south", "süd"))
FRAME.loc[5::50, "a"] = np.nan
CLEAN = FRAME.to_csv(index=False)
HEADER, BODY = CLEAN.split("\n", 1)


def text(frame=FRAME, **options):
    return frame.to_csv(**{"index": False} | options)


def zipped(content):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("table.csv", content)
    return out.getvalue()


def arrow(save):
    out = io.BytesIO()
    save(pa.Table.from_pandas(FRAME), out)
    return out.getvalue()


def arrow_stream(data, out):
    with pa.ipc.new_stream(out, data.schema) as writer:
        writer.write_table(data, max_chunksize=400)


def workbook():
    book, out = openpyxl.Workbook(), io.BytesIO()
    rows = FRAME.astype(object).where(FRAME.notna(), None).values.tolist()
    for row in [["Quarterly figures"], [], list(FRAME), *rows, [], ["Total", 1e6, None, 5]]:
        book.active.append(row)
    book.save(out)
    return out.getvalue()


def grouped(thousands, decimal):
    return FRAME.assign(b=FRAME.b.map(lambda b: f"{b:,.2f}".translate({44: thousands, 46: decimal})))


FORMS = {
    "semicolons": text(sep=";"),
    "tabs": text(sep="\t"),
    "bars": text(sep="|"),
    "decimal commas": text(sep=";", decimal=","),
    "quoted decimal commas": text(decimal=","),
    "thousands": text(grouped(",", ".")),
    "German thousands": text(grouped(".", ","), sep=";", decimal=","),
    "French thousands": text(grouped("\u202f", ","), sep=";", decimal=","),
    "currency": text(FRAME.assign(b=FRAME.b.map("${:,.2f}".format))),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": text(sep="\t", lineterminator="\r\n").encode("utf-16"),
    "cp1252": CLEAN.encode("cp1252"),
    "CRLF": text(lineterminator="\r\n"),
    "CR": text(lineterminator="\r"),
    "no last line end": CLEAN.rstrip(),
    "all quoted": text(quoting=csv.QUOTE_ALL),
    "quoted newlines": text(FRAME.assign(note=[f'line one,\n"two" {i}\n' for i in range(1500)])),
    "stray quotes": HEADER + ",note\n" + "".join(f'{line},{i}" pipe\n' for i, line in enumerate(BODY.splitlines())),
    "title rows": "Sales, by region\ny\n\n" + CLEAN,
    "padded title rows": "Report,,,\n,,,\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n", 40) + ",,,\n,,,\n\n",
    "empty trailing columns": CLEAN.replace("\n", ",,\n"),
    "trailing comma in rows only": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "spaces": CLEAN.replace(",", " , "),
    "R's index": text(index=True, quoting=csv.QUOTE_NONNUMERIC, na_rep="NA"),
    "R's write.table": text(FRAME.rename(index=str), index=True, index_label=False, quoting=csv.QUOTE_NONNUMERIC),
    "Total row": CLEAN + "Total,123456,,789\n\n",
    **{f"missing as {word}": text(na_rep=word) for word in ("NA", "N/A", "NaN", "null", "?", "#N/A")},
    "gzip": gzip.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "zip": zipped(CLEAN),
    "JSON Lines": FRAME.to_json(orient="records", lines=True),
    "Parquet": arrow(lambda data, out: pq.write_table(data, out, row_group_size=400)),
    "Arrow file": arrow(pyarrow.feather.write_feather),
    "Arrow stream": arrow(arrow_stream),
    "xlsx": workbook(),
}


@pytest.fixture(scope="module")
def clean():
    return lrpipe.fit(FRAME, target="y")


@pytest.mark.parametrize("pieces", ["whole", "in pieces"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_model_and_predictions(form, pieces, clean, request):
    if pieces == "in pieces":
        request.getfixturevalue("small_chunks")
    assert_same(lrpipe.fit(save(FORMS[form]), target="y"), clean, 1e-11)
    np.testing.assert_allclose(clean.predict("table.dat"), clean.predict(FRAME), rtol=1e-12)


@given(
    st.sampled_from(",;\t|"),
    st.sampled_from(".,"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.lists(st.text('xz é,;|\t"\n', max_size=6), min_size=3, max_size=3),
    st.integers(0, 1000),
)
def test_random_tables_in_random_dialects(tmp_path_factory, sep, decimal, end, encoding, quoting, words, seed):
    frame = table(60, seed)
    frame["g"] = frame.g.map({level: f"{level}{word}!" for level, word in zip(["east", "north", "south"], words)})
    content = text(
        frame, sep=sep, decimal=decimal, lineterminator=end, quoting=csv.QUOTE_ALL if end == "\r" else quoting
    )
    path = save(content.encode(encoding), tmp_path_factory.mktemp("dialect") / "table.txt")
    assert_same(lrpipe.fit(path, target="y"), lrpipe.fit(frame, target="y"))


def test_skipped_lines_are_reported(caplog):
    lrpipe.fit(save("Report\n" + CLEAN + "Total,1,,2\n"), target="y")
    assert "skipped 1 line above the header" in caplog.text
    assert "line 1503: skipped a final Total row" in caplog.text


def test_total_can_be_a_category():
    frame = FRAME[["g", "a", "y"]].replace({FRAME.g.iloc[-1]: "Total"})
    assert lrpipe.fit(save(text(frame)), target="y").fitted.rows == 1500


def test_names_match_whatever_their_case_and_spacing(clean):
    save(CLEAN, "data/1.csv"), save(" A ,B,G, Y\n" + BODY, "data/2.csv")
    assert_same(lrpipe.fit("data", target="Y"), clean)
    with pytest.raises(lrpipe.InputError, match='no column "pirce". Did you mean "price"'):
        lrpipe.fit(save(CLEAN.replace("y", "price", 1)), target="pirce")


def test_a_file_without_a_header_needs_names(clean):
    with pytest.raises(lrpipe.InputError, match="no header.*with names"):
        lrpipe.fit(save(BODY), target="y")
    model = lrpipe.fit("table.dat", target="y", names="a,b,g,y")
    assert_same(model, clean)
    assert len(model.predict("table.dat")) == len(model.predict(save(text(FRAME[["g", "b", "a"]])))) == 1500


def test_other_code_pages_take_an_option():
    frame = FRAME.replace("süd", "юг")
    assert "g[T.юг]" in lrpipe.fit(save(text(frame).encode("cp1251")), target="y", encoding="cp1251").coefficients


def test_an_encoding_that_changes_late_is_named(small_chunks):
    with pytest.raises(lrpipe.InputError, match="line 1502, is not utf-8 text.*encoding="):
        lrpipe.fit(save(CLEAN.encode() + "1,2,süd,3\n".encode("cp1252")), target="y")


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_sentinels_are_missing_on_request(clean, name):
    assert_same(lrpipe.fit(write(FRAME.fillna({"a": -200}), name), target="y", na_values="-200"), clean)


def test_na_and_none_are_categories_in_text_and_codes_keep_their_zeros():
    frame = FRAME.assign(g=FRAME.g.map({"east": "NA", "north": "None", "süd": "EU"}), zip=["007", "120", "07"] * 500)
    terms = lrpipe.fit(save(text(frame)), target="y").coefficients
    assert {"g[T.NA]", "g[T.None]", "zip[T.07]", "zip[T.120]"} <= set(terms)


def test_one_and_one_point_zero_are_the_same_level():
    frame = FRAME.assign(g=FRAME.g.map({"east": 1, "north": 2, "süd": 10}))
    write(frame[:500], "data/1.csv"), write(frame[500:900].astype({"g": float}), "data/2.csv")
    write(frame[900:].astype({"g": float}), "data/3.parquet")
    model = lrpipe.fit("data", target="y", categorical="g")
    assert list(model.coefficients)[-2:] == ["g[T.2]", "g[T.10]"]
    assert_same(model, lrpipe.fit(frame, target="y", categorical="g"))


@pytest.mark.parametrize("words", [("true", "false"), ("TRUE", "FALSE"), ("Yes", "No"), ("Y", "N"), ("1", "0")])
def test_booleans(words):
    flag = FRAME.g == "north"
    found = lrpipe.fit(save(text(FRAME.assign(g=np.where(flag, *words)))), target="y")
    assert_same(found, lrpipe.fit(FRAME.assign(g=flag), target="y"))


TIMES = pd.Timestamp("2023-12-30 06:15") + pd.to_timedelta(np.arange(1500) * 47, "min")
TIME_FORMULA = "y ~ hour(t) + weekday(t) + month(t) + I((t - '2024-01-01') / 3600)"


@pytest.mark.parametrize(
    "layout",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y/%m/%d %H:%M",
        "%d.%m.%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d %b %Y %H:%M",
        "%B %d, %Y %H:%M",
    ],
)
def test_dates(layout):
    path = save(text(FRAME.assign(t=TIMES.strftime(layout))))
    assert lrpipe.fit(path, target="y").fitted.design.left_out == {"t": "dates"}
    by_hand = {
        "h": TIMES.hour,
        "d": TIMES.day_of_week,
        "m": TIMES.month,
        "e": (TIMES - pd.Timestamp("2024")).total_seconds() / 3600,
    }
    expected = lrpipe.fit(pd.DataFrame(by_hand).assign(y=FRAME.y), target="y").coefficients
    assert list(lrpipe.fit(path, formula=TIME_FORMULA).coefficients.values()) == pytest.approx(list(expected.values()))


def test_day_and_month_are_never_guessed():
    path = save("t,y\n01/02/2024,1\n03/04/2024,3\n05/06/2024,5\n")
    with pytest.raises(lrpipe.InputError, match='line 2, column "t": "01/02/2024".*date_order='):
        lrpipe.fit(path, formula="y ~ month(t)")
    for order, intercept in {"dmy": -1, "mdy": 0}.items():
        assert lrpipe.fit(path, formula="y ~ month(t)", date_order=order).coefficients["Intercept"] == pytest.approx(
            intercept
        )


@pytest.mark.parametrize(("cell", "thousands"), [("1,250", "."), ("1.250", ",")])
def test_decimals_and_thousands_are_never_guessed(cell, thousands):
    path = save(f"x;y\n{cell};1250\n750;750\n20;20\n")
    with pytest.raises(lrpipe.InputError, match=f'line 2, column "x": "{cell}".*decimal='):
        lrpipe.fit(path, target="y")
    assert lrpipe.fit(path, target="y", decimal=thousands).coefficients["x"] == pytest.approx(1)


def spoiled(line, content):
    lines = CLEAN.splitlines()
    lines[line - 1] = content
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize("line", [2, 1400])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,oops,east,3", ', column "b": "oops" is not a number'),
        ("1,yes,east,3", ', column "b": "yes" is not a number'),
        ("1,2,east", ": it has 3 fields, and the header has 4"),
        ("1,2,5,east,3", ": it has 5 fields"),
        ("1,2,5,east,", ": it has 5 fields"),
    ],
)
def test_a_bad_row_is_named_or_skipped(content, message, line, small_chunks, clean):
    path = save(spoiled(line, content), "t.csv")
    with pytest.raises(lrpipe.InputError, match=f"t.csv, line {line}{message}.*bad_rows=.skip"):
        lrpipe.fit(path, target="y")
    model = lrpipe.fit(path, target="y", bad_rows="skip")
    assert_same(model, lrpipe.fit(FRAME.drop(line - 2), target="y"))
    assert pd.read_csv("lrpipe-bad-rows.csv").text.tolist() == [content]
    predictions = clean.predict(path, bad_rows="skip")
    assert (len(predictions), np.flatnonzero(np.isnan(predictions)).tolist()) == (1500, [line - 2])


def test_an_open_quote_and_a_broken_json_line_are_named():
    with pytest.raises(lrpipe.InputError, match="line 700: a quote opens"):
        lrpipe.fit(save(spoiled(700, '1,2,"east,3')), target="y", bad_rows="skip")
    with pytest.raises(lrpipe.InputError, match="line 1501: it is not a JSON object"):
        lrpipe.fit(save(FORMS["JSON Lines"] + '{"a": 1,\n'), target="y")


@pytest.mark.parametrize("form", ["gzip", "zstd", "zip", "Parquet", "Arrow file", "xlsx"])
def test_a_file_cut_short_is_named(form):
    with pytest.raises(lrpipe.InputError, match="table.dat is damaged or incomplete"):
        lrpipe.fit(save(FORMS[form][:-200]), target="y")


def test_files_that_differ_in_order_extras_and_nulls():
    first, second, third = FRAME[:300].assign(a=None, g=None), FRAME[300:800], FRAME[800:]
    write(first.assign(extra=1.5), "data/1.parquet"), write(second[["y", "g", "b", "a"]], "data/2.csv")
    write(third.astype({"g": "category"}), "data/3.parquet")
    expected = FRAME.copy()
    expected.loc[:299, ["a", "g"]] = None
    assert_same(lrpipe.fit("data", target="y"), lrpipe.fit(expected, target="y"))


def test_hive_keys_are_columns(clean):
    FRAME.to_parquet("data", partition_cols=["g"])
    assert_same(lrpipe.fit("data", target="y"), clean)
    assert_same(lrpipe.fit("data/*/*.parquet", target="y"), clean)


def test_parquet_types():
    x = [1, 2, 4, 8]
    kinds = [
        pa.int8(),
        pa.uint16(),
        pa.uint64(),
        pa.float32(),
        pa.duration("s"),
        pa.time32("s"),
        pa.timestamp("s", "UTC"),
    ]
    columns = [pa.array(x, kind) for kind in kinds] + [
        pa.array(np.array(x, np.float16)),
        pa.array(x).dictionary_encode(),
    ]
    columns += [pa.array([Decimal(n) for n in x], kind(12, 2)) for kind in (pa.decimal128, pa.decimal256)]
    for column in columns:
        pq.write_table(pa.table({"x": column, "tags": [[1]] * 4, "y": x}), "t.parquet")
        assert_same(lrpipe.fit("t.parquet", target="y", features="x"), {"Intercept": 0, "x": 1})
    assert lrpipe.fit("t.parquet", target="y").fitted.design.left_out == {"tags": "nested values"}


def test_input_past_a_limit_is_refused(monkeypatch):
    with pytest.raises(lrpipe.InputError, match="line 1502: the line is over the limit"):
        lrpipe.fit(save(CLEAN + "1,2," + "x" * (limits.LINE_BYTES + 1) + ",3\n"), target="y")
    with pytest.raises(lrpipe.InputError, match="line 1: the line is over the limit"):
        lrpipe.fit(save(gzip.compress(b"x" * 50_000_000, 1)), target="y")
    with pytest.raises(lrpipe.InputError, match="30,001 columns, and the limit is 20,000"):
        lrpipe.fit(save("y," + ",".join(f"c{i}" for i in range(30_000)) + "\n"), target="y")
    with pytest.raises(lrpipe.InputError, match="expands to over 5,000 terms"):
        lrpipe.fit(FRAME, formula="y ~ " + " * ".join(f"I(a + {i})" for i in range(30)))
    with pytest.raises(lrpipe.InputError, match="over the limit"):
        lrpipe.fit(FRAME, target="y", derive=["d0 = a", *(f"d{i + 1} = d{i} * d{i}" for i in range(40))])
    monkeypatch.setattr(limits, "LEVELS", 100)
    with pytest.raises(lrpipe.InputError, match="over 100 levels"):
        lrpipe.fit(FRAME, target="y", categorical="b")


def test_a_parquet_file_decoded_a_few_columns_at_a_time(clean, monkeypatch):
    monkeypatch.setattr("lrpipe.readers.parquet.PAGE_BYTES", 10)
    monkeypatch.setattr("lrpipe.compute.memory.OPEN_PAGE_BYTES", 30)
    monkeypatch.setattr("lrpipe.readers.parquet.HUGE_GROUP_ROWS", 100)
    assert_same(lrpipe.fit(save(FORMS["Parquet"]), target="y"), clean)
    np.testing.assert_array_equal(clean.predict("table.dat"), clean.predict(FRAME))
