"""The flows. Registered deployments name this module, so they must stay in it."""

from pathlib import Path
from typing import Any

from prefect import flow

from . import tasks
from .artifacts import announce, announce_predictions, notes_logged


@flow(name="train", flow_run_name="train {workspace}", persist_result=False)
def train(data: str | Path | list[str | Path], workspace: str | Path, **options: Any) -> Any:
    """Ingest, shuffle, draw learning curves, train, evaluate and publish. `options` are those of `lrpipe run`."""
    entries = [str(entry) for entry in (data if isinstance(data, list) else [data])]
    with notes_logged():
        return announce(tasks.update_workspace(str(workspace), entries, options))


@flow(name="retrain", flow_run_name="retrain {workspace}", persist_result=False)
def retrain(
    workspace: str | Path,
    accept: str | None = None,
    forget: str | None = None,
    memory: str | None = None,
    threads: int | None = None,
    scheduler: str | None = None,
) -> Any:
    """Check, learn, gate and publish whatever is new or changed. `accept` and `forget` name a drop."""
    options = {"memory": memory, "threads": threads, "scheduler": scheduler}
    with notes_logged():
        return announce(tasks.update_workspace(str(workspace), None, options, accept, forget))


@flow(name="score", flow_run_name="score {out}", persist_result=False)
def score(
    model: str | Path,
    data: str | Path | list[str | Path],
    out: str | Path,
    keep: list[str] | None = None,
    interval: float | None = None,
    scheduler: str | None = None,
) -> dict[str, Any]:
    """Write predictions for `data` with a model file or a workspace's live version."""
    with notes_logged():
        return announce_predictions(tasks.predict(model, data, out, keep or (), interval, scheduler))
