"""Data with known answers, and ways to drive the product."""

import contextlib
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import lrpipe

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parent.parent
SOLVERS = ["exact", "batch", "cg", "sgd", "minibatch"]


def table(rows=600, seed=0, noise=1.0):
    """y = 5 + 2a - 0.03b + the effect of g, plus noise."""
    random = np.random.default_rng(seed)
    a, b = random.normal(3, 2, rows), random.uniform(100, 1000, rows)
    g = random.choice(["north", "east", "south"], rows)
    y = 5 + 2 * a - 0.03 * b + 4 * (g == "north") - 2 * (g == "south") + noise * random.standard_normal(rows)
    return pd.DataFrame({"a": a.round(4), "b": b.round(2), "g": g, "y": y.round(5)})


def write(frame, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    frame.to_parquet(path) if str(path).endswith(".parquet") else frame.to_csv(path, index=False)
    return str(path)


def save(content, name="table.dat"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def in_duckdb(model, table, zone="Asia/Tokyo"):
    """What the exported SQL gives on a data frame or a DuckDB table expression, in a session far from UTC."""
    import duckdb
    import pyarrow as pa

    with duckdb.connect() as session:
        session.execute(f"SET TimeZone = '{zone}'")
        rows = session.sql(f"FROM {table}") if isinstance(table, str) else session.from_arrow(pa.table(table))
        return np.array([value for (value,) in rows.select(model.to_sql()).fetchall()], float)


def assert_same(found, expected, rel=1e-9):
    """The same terms with the same coefficients. Takes models, results of a run, or mappings."""
    found, expected = (
        dict(each.coefficients if hasattr(each, "coefficients") else each.get("model", {}).get("coefficients", each))
        for each in (found, expected)
    )
    assert found == pytest.approx(expected, rel=rel, abs=rel * 1e-3 * max(map(abs, expected.values()))), (
        found,
        expected,
    )


def cli(*arguments, status=0, stdin=None, env=None):
    done = subprocess.run(
        [BIN / "lrpipe", *map(str, arguments)],
        input=stdin,
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def command(*arguments, status=0):
    """As `cli`, but inside this process, which saves a second. `make test-commands` starts the installed one."""
    if os.environ.get("LRPIPE_INSTALLED"):
        return cli(*arguments, status=status)
    from lrpipe_flows.cli import _run
    from lrpipe_flows.cli.display import Notes

    with (
        mock.patch("sys.argv", ["lrpipe", *map(str, arguments)]),
        mock.patch("lrpipe.compute.progress.log.handlers", [Notes()]),
        CliRunner().isolation() as streams,
    ):
        returned = _run()
        sys.stdout.flush()
        sys.stderr.flush()
        done = subprocess.CompletedProcess(arguments, returned, *(each.getvalue().decode() for each in streams[:2]))
    assert done.returncode == status, done.stderr
    return done


def _strict_json(text):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(text, parse_constant=refuse)


def cli_json(*arguments, **options):
    return _strict_json(cli(*arguments, "--json", **options).stdout)


def command_json(*arguments, **options):
    return _strict_json(command(*arguments, "--json", **options).stdout)


def _update(workspace, data, options, **asked):
    """The flows' own pipeline, with plain calls in place of Prefect tasks and without the pictures."""
    with mock.patch.object(logging.root, "handlers", []):  # Prefect's first import removes them, pytest's too
        from lrpipe_flows import pipeline

    with (
        mock.patch.object(pipeline, "step", lambda name, function: function),
        mock.patch("lrpipe.report.figures.pictures", lambda *arguments: [])
        if not options.pop("pictures", False)
        else contextlib.nullcontext(),
    ):
        return pipeline.update_workspace(str(workspace), data, options, **asked).overview()


def run(data="data", workspace="ws", **options):
    return _update(workspace, [str(data)], options)


def retrain(workspace="ws", accept=None, forget=None, settle=False, **options):
    return _update(workspace, None, options, accept=accept, forget=forget, settle=settle)


def stored(workspace="ws", held_out=False):
    return lrpipe.stored_rows(workspace, held_out)[0].compute()


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, seconds=120):
    """A generous bound that only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def started(*command, env=None, **options):
    """A process in a group of its own, which ends with the block."""
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
    process = subprocess.Popen(list(map(str, command)), env=os.environ | (env or {}), start_new_session=True, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
