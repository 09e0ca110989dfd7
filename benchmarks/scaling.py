"""How threads scale: `python scaling.py FOLDER`. It needs a machine with many cores, 15 GB of disk and no peers."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet as pq
from datasets import M, numeric, with_categories
from measure import row

import lrpipe

FIT = "import sys; from lrpipe_flows.cli import main; sys.argv[0] = 'lrpipe'; main()"
THREADS = [count for count in (1, 2, 4, 8, 16, 32) if count <= os.cpu_count()]


def generate(folder):
    def write(name, i, make):
        path = folder / name / str(i)
        path.parent.mkdir(parents=True, exist_ok=True)
        make().write_csv(f"{path}.csv") if name == "csv" else pq.write_table(make().to_arrow(), f"{path}.parquet")

    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(write, "numbers", i, lambda i=i: numeric(4 * M, seed=i)) for i in range(25)]
        levels = (265, 262, 24, 7)
        jobs += [pool.submit(write, "levels", i, lambda i=i: with_categories(4 * M, levels, i)) for i in range(20)]
        jobs += [pool.submit(write, "csv", i, lambda i=i: numeric(2 * M, seed=i)) for i in range(5)]
    for job in jobs:
        job.result()


def whole_process(*arguments):
    """The best of two runs, with its peak memory."""
    results = []
    for _ in range(2):
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-c", FIT, *map(str, arguments)], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert not status
        results.append((time.perf_counter() - start, usage.ru_maxrss * 1.024 / 1000))
    return "{:.1f} s, {:,.0f} MB".format(*min(results))


def estimator(X, y, **options):
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        lrpipe.LinearRegression(**options).fit(X, y)
        seconds.append(time.perf_counter() - start)
    return f"{min(seconds):.2f} s"


def main(folder):
    subprocess.run([sys.executable, __file__, "generate", folder], check=True)  # children inherit a parent's peak
    fit, model = ("--target", "y", "--json"), folder / "model.json"
    jobs = {
        "`fit`, 100M × 20": ("fit", folder / "numbers", *fit, "--out", model),
        "`fit`, 80M rows, 558 levels": ("fit", folder / "levels", *fit),
        "`fit`, 2 GB of CSV": ("fit", folder / "csv", *fit),
        "`predict`, 100M × 20": ("predict", model, folder / "numbers", "--out", folder / "out.parquet"),
    }
    row("Threads", *THREADS, "Default options"), row(*["---"] * (len(THREADS) + 2))
    for name, command in jobs.items():
        times = [whole_process(*command, "--threads", count, "--memory", "16GB") for count in THREADS]
        row(name, *times, whole_process(*command))
    rows = numeric(20 * M).to_numpy(order="c")
    X, y = rows[:, :-1].copy(), rows[:, -1].copy()
    row("Estimator, 20M × 20", *(estimator(X, y, threads=count) for count in THREADS), estimator(X, y))


if __name__ == "__main__":
    if sys.argv[1] == "generate":
        generate(Path(sys.argv[2]))
    else:
        scratch = Path(sys.argv[1]).absolute() / "lrpipe-scaling"
        try:
            main(scratch)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
