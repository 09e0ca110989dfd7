"""The installed command: output, exit statuses, and the embedded Prefect server."""

import os
import pty
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import psutil
import pytest
from click.testing import CliRunner
from helpers import BIN, ROOT, assert_same, cli, cli_json, run, started, table, wait_for, write
from lrpipe_flows.cli import cli as group

import lrpipe
from lrpipe import errors

FIT_KEYS = {
    "rows",
    "rows_dropped",
    "solver",
    "coefficients",
    "std_errors",
    "aliased",
    "r2",
    "rmse",
    "alpha",
    "epochs",
    "seconds",
}


def test_help_imports_nothing_heavy():
    code = "import sys, lrpipe, lrpipe_flows.cli; print({'numpy', 'prefect', 'polars'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("command", group.commands)
def test_every_command_has_an_example_and_every_option_is_in_the_reference(command):
    text, reference = CliRunner().invoke(group, [command, "--help"]).output, (ROOT / "docs/commands.md").read_text()
    assert re.search(rf"Example:\n.*lrpipe {command}", text)
    assert [
        word for word in [f"lrpipe {command}", *re.findall(r"--[a-z][a-z\d-]+", text)] if word not in reference
    ] == []


def test_fit_predict_evaluate_and_export():
    path = write(table(), "rows.csv")
    Path("fit.toml").write_text('target = "y"\nfeatures = ["a"]\nwhere = "a > 0"\nno-intercept = true\n')
    result = cli_json("fit", path, "--config", "fit.toml", "--features", "a,g", "--out", "model.json")
    assert result.keys() >= FIT_KEYS
    assert_same(result["coefficients"], lrpipe.fit(path, formula="y ~ a + g - 1", where="a > 0"))
    cli("predict", "model.json", path, "--out", "out.csv", "--keep", "g", "--interval", "0.9")
    assert pd.read_csv("out.csv").shape == (600, 4)
    assert cli_json("evaluate", "model.json", path)["rmse"] == pytest.approx(result["rmse"])
    assert "a > 0" in cli("evaluate", "model.json", path).stderr
    assert cli("export", "model.json", "--to", "sql").stdout.strip() == lrpipe.load("model.json").to_sql()


def test_a_summary_fits_one_screen_is_quiet_and_shows_text_as_text():
    frame = table().assign(**{"[red]\x1b[2J": [f"\x1b]0;{i % 80}\x07" for i in range(600)]})
    done = cli("fit", write(frame, "rows.parquet"), "--target", "y", "--out", "model.json", env={"LINES": "24"})
    lines = done.stdout.splitlines()
    assert (
        len(lines) <= 24,
        lines[-1].startswith("Next:"),
        done.stderr.replace("\n", "")[:9] in ("", "Compiling"),
    ) == (True,) * 3
    whole = cli("summary", "model.json").stdout
    assert ("\x1b" in whole, whole.count("[red]\\x1b[2J[T.")) == (False, 79)


def test_a_terminal_shows_rows_per_second():
    write(table(400_000), "rows.parquet")
    ours, theirs = pty.openpty()
    command = [BIN / "lrpipe", "fit", "rows.parquet", "--target", "y", "--solver", "sgd", "--epochs", 100_000]
    with started(*command, "--scratch", "scratch", stderr=theirs, env={"TERM": "xterm"}) as process:
        seen = bytearray()
        wait_for(lambda: seen.extend(os.read(ours, 4096)) or re.search(rb"Training.*rows/s.*s left.*cost", seen))
        process.send_signal(signal.SIGTERM)
        assert (process.wait(), os.listdir("scratch")) == (143, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit absent.csv --target y", "absent.csv does not exist"),
        ("fit rows.csv --target why", 'rows.csv has no column "why"'),
        ("fit rows.csv", "--target or --formula"),
        ("fit rows.csv --target y --epochs many", '--epochs cannot be "many"'),
        ("predict rows.csv rows.csv --out out.csv", "rows.csv is not an lrpipe model"),
        ("retrain nowhere", "nowhere is not a workspace"),
        ("run absent --workspace ws --target y", "absent does not exist"),
        ("run s3://key:secret@bucket/a --workspace ws --target y", "through the environment"),
    ],
)
def test_bad_input_gets_one_short_line(arguments, message):
    write(table(), "rows.csv")
    done = cli(*arguments.split(), status=2)
    assert (message in done.stderr, done.stderr.count("\n"), done.stdout) == (True, 1, "")
    assert "secret" not in done.stderr
    assert os.listdir() == ["rows.csv"]


def test_a_missing_extra_gives_the_install_command():
    with pytest.raises(lrpipe.InputError, match=r'pip install "\.\[s3\]"'):
        errors.require("not_installed", "s3", "This")


def test_simultaneous_retrains_train_once_and_a_quarantine_exits_3():
    write(table(), "data/1.csv"), run(target="y", test_size=0), write(table(seed=1), "data/2.csv")
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: cli_json("retrain", "ws"), range(3)))
    assert sorted(result["status"] for result in results) == ["published", "unchanged", "unchanged"]
    assert {(result["version"], result["model"]["rows"]) for result in results} == {(2, 1200)}
    assert results[0]["model"].keys() >= FIT_KEYS
    assert set(results[0]["seconds"]) == {"ingest", "shuffle", "curves", "train", "evaluate", "report"}
    write(table(seed=2).eval("y = y * 100"), "data/3.csv")
    assert "lrpipe accept ws 3.csv" in cli("retrain", "ws", status=3).stdout
    assert "quarantined" in cli("status", "ws").stdout


def test_the_embedded_server_listens_on_loopback_and_goes_with_sigterm():
    write(table(100_000), "data/1.parquet")
    command = [
        BIN / "lrpipe",
        "run",
        "data",
        "--workspace",
        "ws",
        "--target",
        "y",
        "--solver",
        "sgd",
        "--epochs",
        10**6,
    ]
    with started(*command) as process:
        wait_for(Path("ws/cache/checkpoint.msgpack").exists)
        running = psutil.Process(process.pid)
        addresses = {end.ip for each in running.net_connections() for end in (each.laddr, each.raddr) if end}
        assert (addresses, running.children(recursive=True)) == ({"127.0.0.1"}, [])
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 143
        with pytest.raises(ProcessLookupError):
            os.killpg(process.pid, 0)
