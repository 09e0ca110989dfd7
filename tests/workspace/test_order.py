"""The order of drops by the dates in their names."""

import pytest

from lrpipe.data.drop import Contents
from lrpipe.errors import InputError
from lrpipe.options.groups import Settings
from lrpipe.workspace.manifest import Drop, Manifest
from lrpipe.workspace.order import discounts_of

SERIES = [
    "30-01-2024.csv 31-01-2024.csv 01-02-2024.csv",
    "12-30-2023.csv 12-31-2023.csv 01-01-2024.csv",
    "sales_31.12.23.csv sales_01.01.24.csv sales_15.01.24.csv",
    "30012024.csv 31012024.csv 01022024.csv",
    "z20231231.csv a20240101.csv",
    "2013-9.csv 2013-10.csv 2014-1.csv",
    "11-2023.csv 12-2023.csv 01-2024.csv",
    "jan.csv feb.csv mar.csv apr.csv",
    "November.csv December.csv January.csv",
    "sales_Dec2023.csv sales_Jan2024.csv sales_Apr2024.csv",
    "2023/sales-december.csv 2024/sales-april.csv 2024/sales-august.csv",
    "Nov-23.csv Dec-23.csv Jan-24.csv",
    "31Jan2024.csv 1Feb2024.csv 10Feb2024.csv",
    "Q4-2023.csv Q1-2024.csv Q2-2024.csv",
    "w52_2023.csv w1_2024.csv w10_2024.csv",
    "region=us/year=2023/month=12/a.parquet region=eu/year=2024/month=1/a.parquet",
    "märz.csv mai.csv juli.csv",
    "history.csv 2024-01.csv 2024-02.csv",
    "batch_9.csv batch_1999.csv batch_2000.csv batch_2100.csv",
    "100131.csv 100132.csv 100201.csv 100299.csv",
    "decks_1.csv market_2.csv",
    "2024-01-31T2300.csv 2024-02-01T0100.csv 2024-02-01T0900.csv",
    "week51.csv week52.csv week1.csv",
    "4Q23.csv 1Q24.csv",
    "sales.csv sales(1).csv sales(2).csv",
    "../2023/sales.csv sales.csv",
]


def ordered(names, since=None, **options):
    since = since or [1] * len(names)
    drops = [Drop(name, name, "accepted", stored=Contents([1], "f8", 1), since=at) for name, at in zip(names, since)]
    manifest = Manifest(data=[], options={}, drops=tuple(reversed(drops)))
    discounts = discounts_of(manifest, Settings.of({"half_life": 1} | options))
    return sorted(discounts, key=discounts.get)


@pytest.mark.parametrize("series", SERIES)
def test_names_as_people_write_them(series):
    assert ordered(series.split()) == series.split()


def test_dates_that_read_two_ways_need_an_option_or_their_arrival():
    names = ["11-01-2024.csv", "12-01-2024.csv", "01-02-2024.csv"]
    with pytest.raises(InputError, match="two ways.*date_order"):
        ordered(names)
    assert ordered(names, date_order="dmy") == ordered(names, since=[1, 1, 2]) == names
    assert ordered(names, date_order="mdy") == [names[2], *names[:2]]


def test_names_without_a_date_go_by_their_arrival():
    parts = [f"part-0-{letter * 32}.parquet" for letter in "fa7"]
    assert ordered(parts, since=[1, 2, 3]) == parts
    names = ["2024-01.csv", "2024-02.csv", "current.csv"]
    assert ordered(names, since=[1, 1, 2]) == names
