"""Runs one contender in a process of its own, and records its time, peak memory and answer."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent.absolute()
SCRATCH = Path(os.environ.get("LRPIPE_BENCH_FOLDER", HERE / "scratch")).absolute()
WORK = SCRATCH / "work"
REPEAT_UNDER_SECONDS = 8


@dataclass
class Result:
    seconds: float
    megabytes: float
    output: dict

    @property
    def answer(self):
        """Slopes from `--json`, or whatever the contender calls its answer."""
        coefficients = self.output.get("model", self.output).get("coefficients")
        return list(coefficients.values())[1:] if coefficients else self.output.get("answer") or None

    @property
    def stages(self):
        return self.output["seconds"]


def dataset(name, files="**/*"):
    """The folder of a dataset, generated if need be, with `files` in the page cache."""
    folder = SCRATCH / re.sub(r"\W+", "-", name)
    if not folder.exists():
        subprocess.run([sys.executable, HERE / "datasets.py", name, folder], check=True)
    buffer = bytearray(1 << 20)
    for path in filter(Path.is_file, folder.glob(files)):
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return str(folder)


def _once(command, stdin, env):
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        feeder = subprocess.Popen(["cat", stdin], stdout=subprocess.PIPE) if stdin else None
        start = time.perf_counter()
        process = subprocess.Popen(command, stdin=feeder and feeder.stdout, stdout=out, stderr=err, cwd=WORK, env=env)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        out.seek(0), err.seek(0)
        if status:
            raise RuntimeError(f"{command} failed: {err.read().decode()[-2000:]}")
        last = out.read().strip().rsplit(b"\n", 1)[-1]
    output = json.loads(last) if last.startswith(b"{") else {}
    inner = output.get("seconds")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return Result(inner if isinstance(inner, float) else seconds, megabytes, output)


def measure(command, repeats, stdin=None, before=lambda: None, env=None):
    """The fastest of up to `repeats` runs. A contender that times itself is believed."""
    results = []
    while len(results) < repeats and not any(each.seconds > REPEAT_UNDER_SECONDS for each in results[1:]):
        before()
        results.append(_once(list(map(str, command)), stdin, os.environ | (env or {})))
        if results[-1].seconds > 4 * REPEAT_UNDER_SECONDS:
            break
    return min(results, key=lambda result: result.seconds)


def lrpipe(*arguments, repeats=3, **options):
    flags = [] if arguments[0] in ("online", "--help") else ["--json"]
    return measure([Path(sys.executable).parent / "lrpipe", *arguments, *flags], repeats, **options)


def ours(*arguments):
    return measure([sys.executable, HERE / "ours.py", *arguments], 1)


def peer(*arguments, repeats=1, **options):
    return measure([HERE.parent / ".venv-peers/bin/python", HERE / "peers.py", *arguments], repeats, **options)


def in_r(*arguments):
    return measure([os.environ.get("RSCRIPT", "Rscript"), HERE / "peers.R", *arguments], 1)


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def shown(result):
    return f"{result.seconds:.3g} s, {result.megabytes:,.0f} MB"


def alone(job, result, target=""):
    row(job, shown(result), "", "", "", target)


def compare(job, mine, name, theirs, target="", tolerance=1e-6):
    """One line of the table. Where both give answers, they must agree to `tolerance` of the largest."""
    if mine.answer is not None and theirs.answer is not None:
        a, b = (each if isinstance(each, list) else [each] for each in (mine.answer, theirs.answer))
        gap = max(abs(x - y) for x, y in zip(a, b)) / max(map(abs, b))
        if gap > tolerance:
            raise AssertionError(f"{job}: lrpipe and {name} differ by {gap:.1e}")
    row(job, shown(mine), name, shown(theirs), f"{theirs.seconds / mine.seconds:.3g}×", target)
