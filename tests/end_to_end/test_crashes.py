"""kill -9 at seeded moments, and a full disk. LRPIPE_CRASHES=50 runs the long version."""

import errno
import itertools
import os
import random
import shutil
import sys
from pathlib import Path

import pytest
from helpers import ROOT, retrain, run, started, table, write

import lrpipe
from lrpipe.compute import storage
from lrpipe.workspace import admin
from lrpipe.workspace.folder import Workspace

CRASHES = int(os.environ.get("LRPIPE_CRASHES", "4"))
# The process kills itself just before its nth change to the workspace, or never if there are fewer.
VICTIM = """
import os, signal, sys
import helpers
left = int(sys.argv[2])
def count(event, arguments):
    global left
    if event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir") or (event == "open" and arguments[1] == "w"):
        left -= 1
        if left == 0:
            os.kill(os.getpid(), signal.SIGKILL)
import lrpipe_flows.pipeline
sys.addaudithook(count)
helpers.run(target="y") if sys.argv[1] == "run" else helpers.retrain()
"""


def prepare(command):
    """A workspace that is about to change, and the coefficients that an unbroken run would give."""
    write(table(), "data/1.csv"), write(table(seed=1), "data/2.csv")
    if command == "retrain":
        run(target="y")
        write(table(seed=2), "data/2.csv"), write(table(seed=3), "data/3.csv")
        shutil.copytree("ws", "whole")
    return run(workspace="whole", target="y")["model"]["coefficients"]


def assert_recovers(command, expected):
    if command == "retrain":
        assert lrpipe.load("ws").fitted.rows > 0
    if Workspace("ws").exists():
        admin.verify(Workspace("ws"))
    assert run(target="y")["model"]["coefficients"] == expected
    for folder in ("drops", "versions", "scratch"):
        assert storage.children(f"ws/{folder}") == storage.children(f"whole/{folder}")
    assert not list(Path("ws").rglob("*.tmp"))


@pytest.mark.parametrize("seed", range(CRASHES))
def test_kill_9_loses_nothing(seed):
    command = ["run", "retrain"][seed % 2]
    expected, moment = prepare(command), random.Random(seed).randint(1, 67)
    with started(
        sys.executable, "-B", "-c", VICTIM, command, moment, env={"PYTHONPATH": str(ROOT / "tests")}
    ) as victim:
        assert victim.wait() == -9
    assert_recovers(command, expected)


@pytest.mark.parametrize("room", range(0, 19, 1 if CRASHES > 4 else 4))
@pytest.mark.parametrize("command", ["run", "retrain"])
def test_a_full_disk_loses_nothing(command, room, monkeypatch):
    expected, written = prepare(command), itertools.count()

    def filling(path, mode, **options):
        if mode == "wb" and next(written) >= room:
            Path(path).write_bytes(b"cut")
            raise OSError(errno.ENOSPC, "No space left on device")
        return open(path, mode, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(storage, "open", filling, raising=False)
        run(target="y") if command == "run" else retrain()
    assert_recovers(command, expected)
