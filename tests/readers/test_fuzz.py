"""Garbled formulas, expressions and files end in a result or in a short error of ours.

LRPIPE_FUZZ sets the number of seeds for each kind; `make test-fuzz` runs many.
"""

import json
import os
import random
import re

import pandas as pd
import pytest
from helpers import save, table

import lrpipe

SEEDS = range(int(os.environ.get("LRPIPE_FUZZ", 6)))
TRIES = 30  # for each seed

FRAME = table(40).assign(p=[True, False] * 20, t=pd.date_range("2024-01-05", periods=40, freq="31h"), id=2**60)
PLAIN_WORDS = r"""
    a b g p t y id A zz . 0 1 2 -1 0.5 1e400 1e100 99999999999999999999 True None np. _ é
    + - * / ** ^ : ~ % // == != < >= & | and or not in %in% , ( ) [ ] { } = ` ' " \ ; @ # !
    log( exp( I( C( Q( hour( date( round( where( clip( minimum( power( isna( factor( relevel( Treatment(
    'east' '2024-01-20' '0001-01-01T00:00+09:00' `a` levels= ref= .between( .isna()
"""
WORDS = [*PLAIN_WORDS.split(), "\0", "\n", " "]
FORMULAS = [
    "y ~ a * g + log( b ) - 1",
    "log( y ) ~ ( a + p ) ^ 2 + hour( t )",
    "y ~ C( g , Treatment( 'east' ) ) : a + .",
]
EXPRESSIONS = [
    "a > 1 and g in [ 'east' , 'south' ]",
    "where( p , a , b % 2 ) >= round( a , 1 )",
    "t - date( t ) < id // 2",
]
CELLS = [
    *(
        b",",
        b";",
        b"\t",
        b'"',
        b'""',
        b"\n",
        b"\r",
        b"\r\n",
        b"\0",
        b"\xff",
        b"\xef\xbb\xbf",
        b"#",
        b" ",
        b"x^",
        b"{",
        b"}",
    ),
    *(b"1,5", b"1.250", b"1e999", b"inf", b"NA", b"07", b"$", b"%", b"Total", b"yes", "٣".encode(), b"\\ud800", b"[1]"),
    *(b"01/02/03", b"9999-99-99", b"0000-01-01", b"+99:99", b"Z", b"T", b"25:61", b"1 days", b"9" * 50, b"a,b,g,y\n"),
]
OPTIONS = [
    *(
        {},
        {},
        {},
        {"bad_rows": "skip"},
        {"decimal": ","},
        {"comment": "#"},
        {"skip_lines": "1,3"},
        {"delimiter": "space"},
    ),
    *(
        {"date_format": "%Y-%m-%d %H"},
        {"date_format": "%y%j"},
        {"date_order": "ymd"},
        {"names": "a,b,g,y"},
        {"encoding": "utf-16"},
    ),
]
FOREIGN = re.compile(r"Error\b|Traceback|dtype|Series|polars|pyarrow|\x1b")


def ends_well(data, **options):
    try:
        model = lrpipe.fit(data, **options)
        json.dumps(model.to_dict())
        assert len(model.predict(data)) >= model.fitted.rows and model.summary() and model.to_sql()
    except lrpipe.InputError as error:
        assert len(str(error)) < 700 and not FOREIGN.search(str(error)), (str(error), options)
    except BaseException as error:
        error.add_note(f"with {options}")
        raise


def garbled(parts, pool, chance):
    parts = list(parts)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(parts) + 1)
        parts[at : at + chance.randint(0, 2)] = chance.choices(pool, k=chance.randint(0, 2))
    return parts


@pytest.mark.parametrize("seed", SEEDS)
def test_formulas(seed):
    chance = random.Random(seed)
    for _ in range(TRIES):
        ends_well(FRAME, formula=" ".join(garbled(chance.choice(FORMULAS).split(), WORDS, chance)))


@pytest.mark.parametrize("seed", SEEDS)
def test_expressions(seed):
    chance = random.Random(seed)
    for _ in range(TRIES):
        text = " ".join(garbled(chance.choice(EXPRESSIONS).split(), WORDS, chance))
        ends_well(FRAME, formula="y ~ a", where=text)
        ends_well(FRAME, formula="y ~ k", derive=f"k = {text}")


@pytest.mark.parametrize("seed", SEEDS)
def test_text_files(seed):
    chance = random.Random(seed)
    for _ in range(TRIES // 2):
        rows = FRAME[: chance.choice([1, 6, 40])]
        text = (
            rows.to_json(orient="records", lines=True, date_format="iso")
            if chance.random() < 0.2
            else rows.to_csv(index=False)
        )
        content = b"".join(garbled(re.findall(rb"[\w.]+|[^\w.]", text.encode()), CELLS, chance))
        ends_well(
            save(content),
            formula=chance.choice(["y ~ .", "y ~ a + hour(t)", "y ~ I(id % 2) + C(p)"]),
            **chance.choice(OPTIONS),
        )
