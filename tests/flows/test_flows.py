"""The flows under Prefect's own engine, with the embedded server."""

import gc
import logging
import os

import prefect.context
import pytest
from helpers import run, table, write
from lrpipe_flows import pipeline
from lrpipe_flows.embedded_server import prefect_api
from prefect.utilities.collections import visit_collection

from lrpipe.data.drop import StoredDrop
from lrpipe.errors import InputError, StorageError
from lrpipe.workspace import listing
from lrpipe.workspace.folder import Workspace


@pytest.fixture(autouse=True)
def _two_drops(monkeypatch):
    monkeypatch.setattr(pipeline, "RETRY_SECONDS", [0, 0])
    monkeypatch.setattr("lrpipe.report.figures.pictures", lambda *arguments: [])
    write(table(), "data/1.csv")
    run(target="y")
    write(table(seed=1), "data/2.csv")


def process_settings():
    levels = [logging.getLogger(name).level for name in ("", "lrpipe", "prefect", "uvicorn")]
    collector = gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()
    return dict(os.environ), prefect.context.get_settings_context(), levels, collector


def test_the_embedded_server_leaves_no_setting_changed_and_can_start_again(monkeypatch):
    monkeypatch.setenv("no_proxy", "example.invalid")
    before = process_settings()
    for status in ("published", "unchanged"):
        with prefect_api():
            assert pipeline.retrain("ws")["status"] == status
        assert process_settings() == before


def test_only_transient_failures_are_tried_twice_more(monkeypatch, caplog):
    errors = []

    def failing(session):
        raise errors.pop()

    monkeypatch.setattr(listing, "list_files", failing)
    with prefect_api():
        for kind, attempts in (StorageError, 3), (InputError, 1):
            errors[:] = [kind("It failed.") for _ in range(9)]
            with pytest.raises(kind):
                pipeline.retrain("ws")
            assert 9 - len(errors) == attempts
    assert [record.message for record in caplog.records if record.name == "lrpipe"][-2:] == [
        "It failed. Trying again in 0 s."
    ] * 2


def test_a_lost_race_starts_from_a_fresh_manifest_and_keeps_finished_drops(monkeypatch):
    commit, seal = Workspace.commit, StoredDrop.seal
    sealed = []

    def losing(workspace, manifest):
        monkeypatch.setattr(Workspace, "commit", commit)
        theirs = workspace.read()
        theirs.options["gate"] = 7.0
        commit(workspace, theirs)
        raise StorageError("Another writer came first.")

    monkeypatch.setattr(Workspace, "commit", losing)
    monkeypatch.setattr(StoredDrop, "seal", lambda drop, *parts: sealed.append(drop.name) or seal(drop, *parts))
    with prefect_api():
        result = pipeline.retrain("ws")
    assert (result["version"], result["drops"]["added"], sealed) == (2, ["2.csv"], ["2.csv"])
    assert Workspace("ws").read().options["gate"] == 7


def test_prefect_finds_nothing_large_to_walk_through(monkeypatch):
    visited = []

    def step(name, function):
        def call(*arguments):
            result = function(*arguments)
            visit_collection([arguments, result], visited.append)
            return result

        return call

    write(table(3000, 2).assign(g=[f"g{i % 300}" for i in range(3000)]), "data/3.csv")
    monkeypatch.setattr(pipeline, "step", step)
    assert len(pipeline.update_workspace("ws", None, {}).model.coefficients) > 300
    assert 30 < len(visited) < 150
