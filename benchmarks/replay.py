"""Replays feeds drop by drop, with faults injected along the way: `python replay.py [FEED...]`.

It prints the two tables of docs/retraining.md. The taxi months need LRPIPE_REFERENCE_DATA. VERBOSE=1 lists each miss.
"""

import os
import shutil
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl
from feeds import FEEDS
from measure import row

TRIALS = 12  # points in each feed at which every fault is tried


def update(folder, data=None, **options):
    """The flow's own steps, without Prefect and the report's pictures."""
    from lrpipe_flows import pipeline

    with (
        mock.patch.object(pipeline, "step", lambda name, function: function),
        mock.patch("lrpipe.report.figures.pictures", lambda *arguments: []),
    ):
        return pipeline.update_workspace(f"{folder}/ws", data and [data], options)


def scaled(frame, column, factor, where=True):
    return frame.with_columns(pl.when(where).then(pl.col(column) * factor).otherwise(column).alias(column))


def broken_drops(feed, frame):
    """Each must be quarantined or held."""
    x, other, y = feed.feature, feed.other, feed.target
    yield "A feature is 0", scaled(frame, x, 0)
    yield "A feature is empty", frame.with_columns(pl.lit(None, pl.Float64).alias(x))
    yield "The target is constant", frame.with_columns(pl.col(y).median())
    yield "The target is shuffled", frame.with_columns(pl.col(y).shuffle(0))
    yield "Two columns are swapped", frame.rename({x: other, other: x})
    yield "The filter leaves 0.3%", frame.with_columns(feed.filtered(pl.int_range(pl.len()) % 300 > 0))
    yield "2% of the targets × 100", scaled(frame, y, 100, pl.int_range(pl.len()) % 50 == 0)
    yield (
        "1% of a feature is 999,999",
        frame.with_columns(pl.when(pl.int_range(pl.len()) % 100 == 0).then(999_999).otherwise(other).alias(other)),
    )
    yield "29 rows with the target × 100", scaled(frame.sample(29, seed=0), y, 100)
    yield "The target × 100", scaled(frame, y, 100)
    yield "A feature × 1.609", scaled(frame, x, 1.609)


def returning_rows(frame, last):
    """Files to write, given the next drop and the last one's path; and whether the next drop's rows are among them."""
    earlier = pl.read_parquet(last)
    yield "The last drop again, re-sorted", {"again.parquet": earlier.reverse()}, False
    yield "A longer export", {"export.parquet": pl.concat([earlier, frame], how="vertical_relaxed")}, True
    both = pl.concat([earlier, frame], how="vertical_relaxed").sample(fraction=1, shuffle=True, seed=0)
    parts = {f"part-{i}.parquet": both[i::3] for i in range(3)}
    yield "Compacted into new parts", parts | {last.name: None}, True


def attempt(folder, files):
    """The outcome of a retrain with these files changed, and the rows that are then learned. All is put back."""
    from lrpipe.workspace.folder import Workspace

    shutil.copytree(folder / "ws", folder / "saved", copy_function=os.link)
    saved = {name: (folder / "data" / name).read_bytes() for name in files if (folder / "data" / name).exists()}
    for name, frame in files.items():
        (folder / "data" / name).unlink() if frame is None else frame.write_parquet(folder / "data" / name)
    outcome = update(folder)
    rows = sum(drop.rows + sum(drop.stored.dropped.values()) for drop in Workspace(folder / "ws").read().accepted)
    for name in files:
        (folder / "data" / name).unlink(missing_ok=True)
    for name, content in saved.items():
        (folder / "data" / name).write_bytes(content)
    shutil.rmtree(folder / "ws")
    os.rename(folder / "saved", folder / "ws")
    return outcome, rows


def trials(feed, folder, frame, last, rows, rmse):
    """For each kind of fault, whether it was caught. `rows` have been read into accepted drops so far."""
    for kind, broken in broken_drops(feed, frame):
        outcome = attempt(folder, {"next.parquet": broken})[0]
        yield kind, bool(outcome.quarantined) or outcome.status == "held"
    earlier = pl.read_parquet(last)
    shifted = earlier.sample(max(len(earlier) // 10, 30), seed=0).with_columns(pl.col(feed.target) + 8 * rmse)
    grown = pl.concat([earlier, shifted], how="vertical_relaxed")
    yield "A file grows by 10%, with the target shifted", bool(attempt(folder, {last.name: grown})[0].quarantined)
    for kind, files, is_longer in returning_rows(frame, last):
        outcome, learned = attempt(folder, files)
        yield kind, learned == rows + is_longer * len(frame) or (learned == rows and bool(outcome.quarantined))


def replay(name):
    feed = FEEDS[name]()
    points = set(np.linspace(1, len(feed.drops) - 1, TRIALS).round().astype(int).tolist())
    tried = Counter()
    caught = Counter()
    alarms = []
    sizes = {}
    last = outcome = None
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "data").mkdir()
        for i, frame in enumerate(feed.drops):
            if feed.feature and i in points and last.name not in outcome.waiting and not outcome.held:
                rows = sum(size for drop, size in sizes.items() if drop not in outcome.waiting)
                for kind, is_caught in trials(feed, folder, frame, last, rows, outcome.model.rmse):
                    tried[kind] += 1
                    caught[kind] += is_caught
                    if not is_caught and os.environ.get("VERBOSE"):
                        print(f"{name}, drop {i}: missed: {kind}", file=sys.stderr)
            last = folder / "data" / f"{i:03}.parquet"
            frame.write_parquet(last)
            sizes[last.name] = len(frame)
            outcome = update(folder) if i else update(folder, str(folder / "data"), **feed.options)
            if outcome.quarantined or outcome.status == "held":
                alarms.append(i)
                if os.environ.get("VERBOSE"):
                    print(f"{name}, drop {i}: {outcome.quarantined or 'held'}", file=sys.stderr)
    is_current = outcome.status == "published" and last.name in [drop.name for drop in outcome.record.drops]
    false_alarms = sum(not any(0 <= i - change < 2 for change in feed.changes) for i in alarms)
    return name, len(feed.drops), false_alarms, len(outcome.waiting), is_current, tried, caught


if __name__ == "__main__":
    with ProcessPoolExecutor(2) as pool:
        results = list(pool.map(replay, sys.argv[1:] or FEEDS))
    row("Feed", "Drops", "False alarms", "Waiting at the end", "Ends on a current model"), row(*["---"] * 5)
    for name, drops, alarms, waiting, is_current, _, _ in results:
        row(name, drops, alarms, waiting, "Yes" if is_current else "No")
    print()
    row("Fault", "Tried", "Caught"), row(*["---"] * 3)
    tried, caught = (sum((result[i] for result in results), Counter()) for i in (5, 6))
    for kind, count in tried.items():
        row(kind, count, f"{caught[kind] / count:.1%}")
