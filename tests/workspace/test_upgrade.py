"""A release that adds an option leaves every workspace current."""

import shutil

import msgspec
import pytest
from helpers import ROOT, retrain, run, table, write

from lrpipe.options import groups
from lrpipe.options.groups import Settings
from lrpipe.workspace import ingest, plan, window
from lrpipe.workspace.manifest import Manifest


def add_option(monkeypatch):
    """`novel`, which shapes both the stored rows and the model, as declaring it in `Columns` would make it."""
    monkeypatch.setattr(groups.Columns, "novel", "default", raising=False)
    monkeypatch.setitem(groups.GROUP_OF, "novel", "columns")
    for module, name in (
        (plan, "SHAPES_ROWS"),
        (ingest, "SHAPES_ROWS"),
        (plan, "SHAPES_MODEL"),
        (window, "SHAPES_MODEL"),
    ):
        monkeypatch.setattr(module, name, (*getattr(module, name), "novel"))


def test_a_new_option_leaves_workspaces_of_both_formats_unchanged(monkeypatch):
    shutil.copytree(ROOT / "tests/formats/1/busy", ".", dirs_exist_ok=True)
    write(table(), "rows/1.csv")
    run("rows", target="y", alpha=0.5)
    add_option(monkeypatch)
    for workspace in ("workspace", "ws"):
        result = retrain(workspace)
        assert (result["status"], result["live_version"], result["drops"]["added"]) == ("unchanged", 1, [])


@pytest.mark.parametrize(("value", "same"), [("default", True), ("other", False)])
def test_a_new_option_counts_once_it_is_used(monkeypatch, value, same):
    manifest = Manifest(data=[], options={})
    before = window.inputs_of(manifest, Settings())
    add_option(monkeypatch)
    columns = msgspec.defstruct("Columns", [("novel", str, value)], bases=(groups.Columns,), kw_only=True)
    assert (window.inputs_of(manifest, Settings(columns=columns())) == before) == same
