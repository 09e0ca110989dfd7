"""Series of drops for `replay.py`: real ones, and seeded ones with trends, seasons and level shifts."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl


@dataclass
class Feed:
    drops: list[pl.DataFrame]
    options: dict
    target: str
    feature: str | None  # one that matters; None to inject no faults
    other: str
    filtered: Callable[[pl.Expr], pl.Expr]  # makes --where false for these rows
    changes: Sequence[int] = ()  # where a lasting change begins. Its first two drops may rightly wait


def _overwritten(column, value):
    return lambda rows: pl.when(rows).then(value).otherwise(column).alias(column)


def flights(*keys):
    from lrpipe_flows.demo import OPTIONS, read_flights

    frame = read_flights().with_columns(pl.col("dep_delay", "arr_delay", "distance").cast(pl.Float64))
    drops = frame.sort(keys, maintain_order=True).partition_by(keys, maintain_order=True)
    options = OPTIONS | {"where": "air_time > 0"}
    return Feed(drops, options, "arr_delay", "dep_delay", "distance", _overwritten("air_time", 0))


def weak_flights(*keys):
    """A model that explains little, of a target whose spread follows the weather."""
    feed = flights(*keys)
    return replace(feed, options={"formula": "dep_delay ~ hour + carrier + origin"}, feature=None)


def taxi(every):
    """Durations, which the distance and the hour explain only in part. Some months have stray times, as they came."""
    start, end = pl.col("lpep_pickup_datetime"), pl.col("lpep_dropoff_datetime")
    drops = []
    for path in sorted(Path(os.environ["LRPIPE_REFERENCE_DATA"], "real/taxi").glob("*.parquet")):
        month = pl.read_parquet(path).with_columns(minutes=(end - start).dt.total_seconds() / 60)
        month = month.select("minutes", "trip_distance", "tip_amount", "PULocationID", start=start, end=end)
        drops += [month] if every == "month" else _days(month)
    options = {
        "formula": "minutes ~ trip_distance + tip_amount + C(hour(start)) + C(PULocationID)",
        "where": "60 < end - start < 7200 and 0 <= trip_distance < 100",
    }
    late = _overwritten("end", pl.col("end") + pl.duration(hours=5))
    return Feed(drops, options, "minutes", "trip_distance", "tip_amount", late)


def _days(month):
    start = pl.col("start")
    day = start.clip(start.quantile(0.001), start.quantile(0.999)).dt.date()
    return month.with_columns(day=day).sort("day", maintain_order=True).partition_by("day", include_key=False)


def seeded(seed, trend=0.0, season=0.0, shift=0.0, slope=0.0, noise=1.0, **options):
    """y = 10 + 2a - 3b + N(0, 1) over 36 drops. A shift, slope or noise sets in at drop 15, and stays."""
    random = np.random.default_rng(seed)
    drops = []
    for t in range(36):
        rows = int(random.integers(300, 3000))
        a, b = random.gamma(4, 1, rows), random.normal(20, 1, rows)
        level = 10 + trend * t + season * np.sin(2 * np.pi * t / 12) + shift * (t >= 15)
        y = level + (2 + slope * (t >= 15)) * a - 3 * b + random.normal(0, noise if t >= 15 else 1, rows)
        drops.append(pl.DataFrame({"a": a, "b": b, "valid": np.ones(rows), "y": y}))
    options |= {"formula": "y ~ a + b", "where": "valid > 0"}
    changes = [15] if shift or slope or noise != 1 else []
    return Feed(drops, options, "y", "a", "b", _overwritten("valid", 0), changes)


SEEDED = {
    "Steady": {},
    "Trend of 0.3 σ a drop": {"trend": 0.3},
    "Trend of 1 σ a drop, `--half-life 3`": {"trend": 1, "half_life": 3},
    "Season of ± 2 σ": {"season": 2},
    "Season of ± 5 σ, with a trend": {"season": 5, "trend": 0.2},
    "Shift of 2 σ": {"shift": 2},
    "Shift of 4 σ": {"shift": 4},
    "Shift of 4 σ, `--window 6`": {"shift": 4, "window": 6},
    "Shift of 20 σ, `--window 3`": {"shift": 20, "window": 3},
    "A slope doubles": {"slope": 2},
    "The noise quadruples": {"noise": 4},
}
FEEDS = {
    "Flights by day": functools.partial(flights, "month", "day"),
    "Flights by day, a weak model": functools.partial(weak_flights, "month", "day"),
    "Flights by month, a weak model": functools.partial(weak_flights, "month"),
    "Flights by month": functools.partial(flights, "month"),
    **{
        f"Taxi by {every}": functools.partial(taxi, every)
        for every in ("day", "month")
        if "LRPIPE_REFERENCE_DATA" in os.environ
    },
    **{name: functools.partial(seeded, seed, **options) for seed, (name, options) in enumerate(SEEDED.items())},
}
