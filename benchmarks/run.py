"""Prints the table of docs/benchmarks.md: `python run.py [JOB...]`. It needs about 85 GB of disk and 20 GB of memory.

The generated data is deleted at the end, unless LRPIPE_BENCH_FOLDER names a folder to keep it in.
"""

import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from measure import SCRATCH, WORK, alone, compare, dataset, in_r, lrpipe, ours, peer, row

Y = ("--target", "y")


def twenty_million():
    return f"{dataset('100M', '[01].*')}/[01].parquet"


def first_run(data, *options, workspace="ws", repeats=1):
    def clear():
        shutil.rmtree(WORK / workspace, ignore_errors=True)

    return lrpipe("run", data, "--workspace", workspace, *options, repeats=repeats, before=clear)


def removing(name):
    return lambda: (WORK / name).unlink(missing_ok=True)


def staged(result, *names):
    return replace(
        result, seconds=sum(seconds for name, seconds in result.stages.items() if name in names or not names)
    )


def exact():
    data = dataset("100M")
    job, mine = "`fit`, 100M × 20", lrpipe("fit", data, *Y)
    compare(job, mine, "pyarrow + NumPy Gram loop", peer("gram_loop", data, repeats=2), "2×, under 1 GB")
    compare(job, mine, "The same loop on a thread pool", peer("threaded_gram_loop", data, repeats=2))
    compare(job, mine, "DuckDB sums", peer("duckdb_sums", data), "4×")


def frameworks():
    data = dataset("100M")
    job, mine = "`fit`, 100M × 20", lrpipe("fit", data, *Y)
    compare(job, mine, "Spark `normal`", peer("spark", data), "30×")
    fifth = peer("dask_ml", twenty_million())  # all 100M rows would not fit its memory
    compare(job, mine, "dask-ml L-BFGS (20M rows × 5)", replace(fifth, seconds=5 * fifth.seconds), "20×", 1e-2)


def categories():
    data = dataset("558 levels")
    mine = lrpipe("fit", data, *Y)
    compare("`fit`, 20M rows, 558 levels", mine, "glum", peer("glum_categories", data), "8×, under 1 GB", 1e-3)


def many_features():
    data = dataset("1000 features")
    compare(
        "`fit`, 1M × 1,000", lrpipe("fit", data, *Y), "BLAS `syrk` + reading", peer("syrk_and_reading", data), "0.67×"
    )


def text():
    data = dataset("2GB csv")
    compare(
        "`fit`, 2 GB of CSV",
        lrpipe("fit", data, *Y),
        "Polars, parsing only",
        peer("polars_parse", data),
        "0.67×, under 1 GB",
    )


def estimator():
    data = f"{dataset('100M', '0.*')}/0.parquet"
    mine = ours("estimator", data)
    for library, name in {"sklearn": "scikit-learn Ridge", "glum": "glum"}.items():
        compare("Estimator, 5M × 20 in memory", mine, name, peer("in_memory", data, library), "3×")


def shuffle():
    data = twenty_million()
    theirs = peer("duckdb_shuffle", data, WORK / "shuffled.parquet")
    job, mine = "Ingest + shuffle, 20M × 20", ours("shuffle", data, WORK)
    compare(job, mine, "DuckDB `ORDER BY random()`", theirs, "4×")
    compare(job, mine, "Only writing as many bytes to disk", peer("write_and_flush", 20_000_000 * 21 * 4, WORK))


def curves():
    first_run(data := dataset("4M"), *Y, "--test-size", 0)
    compare("Learning curves, 4M × 20", ours("curves", "ws"), "scikit-learn", peer("learning_curve", data), "40×", 1e-4)


def predict():
    lrpipe("fit", data := twenty_million(), *Y, "--out", "model.json", repeats=1)
    mine = lrpipe("predict", "model.json", data, "--out", "ours.parquet", repeats=5, before=removing("ours.parquet"))
    theirs = peer("polars_predict", data, "model.json", "theirs.parquet", repeats=5, before=removing("theirs.parquet"))
    mine.output, theirs.output = (ours("some_predictions", name).output for name in ("ours.parquet", "theirs.parquet"))
    compare("`predict` to Parquet, 20M × 20", mine, "Polars expression", theirs, "0.67×")


def gradient():
    first_run(twenty_million(), *Y, "--test-size", 0)
    stored, epoch = dataset("20M zarr"), ours("sgd_epoch", "ws")
    compare(
        "Batch gradient, 20M × 20", ours("gradient", "ws"), "Dask array expression", peer("dask_gradient", stored), "5×"
    )
    compare("SGD epoch, 20M × 20", epoch, "scikit-learn `partial_fit`", peer("partial_fit_epoch", stored), "3×", 0.3)
    compare("SGD epoch, 20M × 20", epoch, "Vowpal Wabbit", peer("vowpal_wabbit_epoch", dataset("1M"), WORK), "20×")


def online():
    rows = f"{dataset('1M csv')}/0.csv"
    mine = lrpipe("online", "state.json", *Y, stdin=rows, before=removing("state.json"))
    compare("`online`, 1M × 20 piped", mine, "River, with its scaler", peer("river_stream", stdin=rows), "5×")
    compare(
        "`learn_one`, 100,000 calls",
        ours("learn_one", dataset("1M")),
        "River, bare",
        peer("river_learn_one", dataset("1M")),
        "1×",
    )


def wide():
    data = dataset("220,000 levels")
    mine = lrpipe("fit", data, *Y, "--categorical", "c0,c1", "--alpha", 1e-7, "--no-standardize", repeats=2)
    mine.output = {"answer": [*mine.answer[:8], mine.output["rmse"]]}
    compare(
        "Ridge, 10M rows, 220,000 levels",
        mine,
        "scikit-learn `sparse_cg`",
        peer("sparse_cg", data, 1e-7),
        "5×, under 1 GB",
        1e-5,
    )


def lasso():
    data = dataset("100 features")
    compare("Lasso path, 5 folds, 5M × 100", ours("lasso_path", data), "`LassoCV`", peer("lasso_cv", data), "10×", 1e-2)


def clustered():
    options = (dataset("roles"), *Y, "--exclude", "w,site")
    compare(
        "Clustered errors, 20M × 20",
        lrpipe("fit", *options, "--cluster", "site"),
        "The plain fit",
        lrpipe("fit", *options),
        "0.33×",
    )


def families():
    jobs = {
        "Logistic, 20M × 20": (f"{dataset('100M binomial', '[01].*')}/[01].parquet", "binomial"),
        "Poisson, 20M × 20": (dataset("20M poisson"), "poisson"),
        "Logistic, 20M rows, 557 levels": (dataset("levels binomial"), "binomial"),
        "Poisson, 20M rows, 557 levels": (dataset("levels poisson"), "poisson"),
    }
    for job, (data, family) in jobs.items():
        mine = lrpipe("fit", data, *Y, "--family", family)
        compare(job, mine, "glum", peer("glum_family", data, family), "4×, under 1 GB", 1e-2)
    data = dataset("100M binomial")
    squares = replace(lrpipe("fit", data, *Y), output={})
    compare("Logistic, 100M × 20", lrpipe("fit", data, *Y, "--family", "binomial"), "Least squares", squares, "0.25×")


def losses():
    data = f"{dataset('outliers')}/0.parquet"
    for loss, job, name in (("quantile", "median", "quantreg `pfn`"), ("huber", "huber", "MASS `rlm`")):
        mine = lrpipe("fit", data, *Y, "--loss", loss)
        compare(f"{job.capitalize()}, 10M × 20", mine, name, in_r(job, data), "5×, under 1 GB", 1e-4)


def smooths():
    data = f"{dataset('curves')}/0.parquet"
    mine = lrpipe("fit", data, *Y, "--smooth", "all")
    mine.output = {"answer": [mine.output["rmse"]]}
    compare("Four smooths, 10M rows", mine, "mgcv `bam(discrete=TRUE)`", in_r("smooths", data), "8×, under 1 GB", 1e-4)


def backtest():
    for name, rows, target in (("36 months", "100M", "0.67×, under 1 GB"), ("36 months in no order", "20M", "")):
        data = dataset(name)
        mine = lrpipe("backtest", data, *Y, "--time", "t")
        compare(f"`backtest`, {rows} × 20, {name}", mine, "One `fit`", lrpipe("fit", data, *Y), target)


def _absorbing(data, *options):
    """Its answer is the slopes, and then their errors."""
    result = lrpipe("fit", data, "--formula", "y ~ x1 + x2 | person + firm + year", "--cluster", "firm", *options)
    answer = [result.output[figure][name] for figure in ("coefficients", "std_errors") for name in ("x1", "x2")]
    return replace(result, output={"answer": answer})


def effects():
    for name, target in (("simple", "2×, under 1 GB"), ("difficult", "15×, under 1 GB")):
        data = f"{dataset(f'{name} panel')}/0.parquet"
        job, mine = f"Three effects, 10M rows, {name}", _absorbing(data)
        compare(job, mine, "fixest", in_r("effects", data), target, 1e-4)
    compare(job, mine, "pyfixest's LSMR", peer("pyfixest_lsmr", data), "5×", 1e-4)


def many_effects():
    for name in ("simple", "difficult"):
        result = _absorbing(dataset(f"100M {name} panel"), "--memory", "4GB")
        alone(f"Three effects, 100M rows, {name}", result, "Under 4 GB; time linear")


def family_retrain():
    first, added = _added("100M binomial", "1M binomial", "--family", "binomial")
    alone("Logistic `run`, 100M × 20", first, "Under 1 GB")
    alone(f"1M more rows, in {added.output['model']['passes']} passes", added, "2 passes")


def _added(source, new="1M", *options):
    """A first run on a dataset, and the retrain after one more drop of 1M rows."""
    shutil.rmtree(WORK / "drops", ignore_errors=True)
    shutil.copytree(dataset(source), WORK / "drops", copy_function=os.link)
    first = first_run("drops", *Y, *options)
    os.link(f"{dataset(new)}/0.parquet", WORK / "drops/new.parquet")
    return first, lrpipe("retrain", "ws", repeats=1)


def retrain():
    (first, added), (_, ten), (_, thousand) = _added("100M"), _added("10 drops"), _added("1000 drops")
    alone("`run`, 100M × 20", first, "Under 1 GB")
    alone("Its report", staged(first, "report"), "1.5 s")
    first.output["model"] = ten.output["model"] = {}  # these learn other rows, so there are no answers to compare
    compare("1M more rows on 100M, stage time", staged(added), "The first run", staged(first), "20×")
    modelling = ("ingest", "shuffle", "curves", "train", "evaluate")
    compare("The same, without the report", staged(added, *modelling), "The first run", staged(first, *modelling))
    compare("1M more rows on 1,000 drops", staged(thousand), "On 10 drops", staged(ten), "0.5×")


def checks():
    for rows, history, source in (("1M", "10 drops", "1M"), ("10M", "10 drops", "10M"), ("1M", "1000 drops", "1M")):
        shutil.rmtree(WORK / "drops", ignore_errors=True)
        shutil.copytree(dataset(history), WORK / "drops", copy_function=os.link)
        first_run("drops", *Y)
        os.link(f"{dataset(source, '0.*')}/0.parquet", WORK / "drops/new.parquet")
        mine = ours("checks", "ws")
        plain = replace(mine, seconds=mine.output["plain"])
        compare(f"Ingest and check of {rows} rows, after {history}", mine, "With no sketch or check", plain, "0.87×")


def budget():
    for rows, files in {"10M": "0.parquet", "100M": "*.parquet"}.items():
        result = first_run(f"{dataset('100M', files)}/{files}", *Y, "--memory", "768MB")
        alone(f"`run --memory 768MB`, {rows} × 20, stage time", staged(result), "Under 768 MB; time linear")


def workers():
    data = f"{dataset('1000 features')}/[0-3].parquet"
    compare(
        "Two workers, 400,000 × 1,000",
        ours("on_workers", data, 2),
        "One worker",
        ours("on_workers", data, 1),
        "1.7×",
        0,
    )


def small():
    data = dataset("50 rows")
    alone("`--help`", lrpipe("--help", repeats=5), "0.3 s")
    alone("`fit`, 50 rows", lrpipe("fit", data, *Y, repeats=5), "1.2 s")
    alone(
        "The same, first call", lrpipe("fit", data, *Y, repeats=1, env={"NUMBA_CACHE_DIR": str(WORK / "none")}), "5 s"
    )
    whole = first_run(data, *Y, repeats=3)
    alone("`run`, 50 rows", whole)
    alone("Of that, the embedded Prefect server and flow", ours("prefect_overhead"), "4 s")


def _evict(folder):
    for path in Path(folder).iterdir():
        with open(path) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def shapes():
    """Inputs that nothing was tuned to, through each interface."""
    interactions = ("--formula", "y ~ x0 * x1 + x2 * c3 + I(x3 ** 2) + c2 * c3")
    cases = {
        name: (dataset(name), Y) for name in ("3 features", "100 features", "float64", "2000 files", "one row group")
    }
    looped = set(cases)
    cases |= {name: (dataset(name), Y) for name in ("1000 features", "gaps", "558 levels", "2GB csv")}
    cases |= {
        "interactions": (dataset("558 levels"), interactions),
        "weights": (dataset("roles"), (*Y, "--weights", "w")),
    }
    row("Shape", "`fit`", "Gram loop", "`run`", "`predict`", "`evaluate`"), row(*["---"] * 6)
    for name, (data, options) in cases.items():
        fitted = lrpipe("fit", data, *options, "--out", "model.json", repeats=2)
        results = [fitted, peer("gram_loop", data) if name in looped else None, first_run(data, *options)]
        results += [
            lrpipe(*command, repeats=1)
            for command in (("predict", "model.json", data, "--out", "out.parquet"), ("evaluate", "model.json", data))
        ]
        row(name, *(f"{each.seconds:.1f} s, {each.megabytes:.0f} MB" if each else "" for each in results))
    data = dataset("one row group")
    cold = [
        lrpipe("fit", data, *Y, repeats=1, before=lambda: _evict(data)),
        peer("gram_loop", data, before=lambda: _evict(data)),
    ]
    row("one row group, from a cold cache", *(f"{each.seconds:.1f} s" for each in cold), "", "", "")
    row(
        "`lrpipe.fit` on a Polars table, float64", f"{ours('from_polars', dataset('float64')).seconds:.1f} s", *[""] * 4
    )


JOBS = [exact, frameworks, categories, many_features, text, estimator, shuffle, curves, predict, gradient]
JOBS += [online, wide, lasso, clustered, families, losses, smooths, backtest, retrain, family_retrain]
JOBS += [effects, many_effects, checks, budget, workers, small, shapes]

if __name__ == "__main__":
    row("Job", "lrpipe", "Beside", "Its time", "Ratio", "Target"), row(*["---"] * 6)
    try:
        for job in [{job.__name__: job for job in JOBS}[name] for name in sys.argv[1:]] or JOBS:
            WORK.mkdir(parents=True, exist_ok=True)
            job()
            shutil.rmtree(WORK)
    finally:
        shutil.rmtree(WORK if "LRPIPE_BENCH_FOLDER" in os.environ else SCRATCH, ignore_errors=True)
