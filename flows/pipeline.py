"""The flows. Prefect orders a few coarse stages; Dask runs the chunks inside each."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from prefect import flow

import lrpipe
from lrpipe.compute import progress
from lrpipe.workspace import history, ingest, learn, plan, publish, quarantine
from lrpipe.workspace.update import Update, updating

from .signals import announce, notes_logged, scored
from .tasks import stage, with_retries

R = TypeVar("R")
T = TypeVar("T")


def run_stages(update: Update, attended: bool) -> publish.Outcome:
    arrivals = stage("Find new files", plan.discover, update, attended)
    if arrivals:
        drops = stage("Ingest and shuffle", ingest.take_in, update, arrivals, attended)
        stage("Check new drops", quarantine.screen, update, drops)
    if update.is_current:
        return publish.leave_unchanged(update)
    curve = stage("Learning curves", learn.draw_curves, update)
    trained = stage("Train", learn.train_model, update, curve)
    scores = stage("Evaluate", learn.evaluate_model, update, trained, curve)
    gate = stage("Gate", learn.compare_with_live, update, trained.model)
    record = history.make_record(update, trained.model, curve, scores, gate)
    with progress.timed(update.seconds, "report"):
        from lrpipe.report.page import render_report

        report = stage("Report", render_report, trained.model, record, history.evaluation_sample(update).block)
    return stage("Publish", publish.publish, update, trained.model, record, report)


def _retried(attempt: Callable[[], R], report: Callable[[R], T]) -> T:
    with notes_logged():
        return report(with_retries(attempt))


@flow(name="train", flow_run_name="train {workspace}", persist_result=False)
def train(data: str | Path | list[str | Path], workspace: str | Path, **options: Any) -> Any:
    """Ingest, shuffle, draw learning curves, train, evaluate and publish. `options` are those of `lrpipe run`."""
    entries = [str(entry) for entry in (data if isinstance(data, list) else [data])]

    def attempt() -> publish.Outcome:
        with updating(str(workspace), entries, options) as update:
            return run_stages(update, attended=True)

    return _retried(attempt, announce)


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

    def attempt() -> publish.Outcome:
        with updating(str(workspace), None, {"memory": memory, "threads": threads, "scheduler": scheduler}) as update:
            if accept is not None:
                plan.accept(update, accept)
            if forget is not None:
                plan.forget(update, forget)
            return run_stages(update, attended=False)

    return _retried(attempt, announce)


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

    def attempt() -> dict[str, Any]:
        predict = lrpipe.load(model).predict_to
        return stage("Predict", lambda: predict(data, out, keep or (), interval, scheduler=scheduler))

    return _retried(attempt, scored)
