"""The steps of a retrain as Prefect tasks, and the graph that joins them. Dask runs the chunks inside each.

Prefect draws an edge where one task's result is another's argument. It walks through dataclasses and
collections to find them, but not through msgspec structs, so whatever is large travels in one.
"""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from prefect import State, Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import TaskRun

import lrpipe
from lrpipe.compute import progress
from lrpipe.errors import is_transient
from lrpipe.report.page import render_report
from lrpipe.workspace import gate, ingest, listing, plan, publish, quarantine, training, window
from lrpipe.workspace.folder import error_text
from lrpipe.workspace.session import open_session

P = ParamSpec("P")
R = TypeVar("R")

RETRY_SECONDS = [2.0, 10.0]


def _is_worth_retrying(task: Task[..., Any], run: TaskRun, state: State[Any]) -> bool:
    if not (isinstance(state.data, Exception) and is_transient(state.data)):
        return False
    progress.note(f"{error_text(state.data).rstrip('.')}. Trying again in {RETRY_SECONDS[run.run_count - 1]:g} s.")
    return True


def step(name: str, function: Callable[P, R], **options: Any) -> Task[P, R]:
    """Prefect neither hashes its arguments nor keeps its result: the manifest says what is done."""
    return Task(function, name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False, **options)


def _retried(name: str, function: Callable[P, R]) -> Task[P, R]:
    retries = len(RETRY_SECONDS)
    return step(
        name, function, retries=retries, retry_delay_seconds=RETRY_SECONDS, retry_condition_fn=_is_worth_retrying
    )


list_files = step("Find new files", listing.list_files)
make_plan = step("Plan", plan.plan)
shuffle = step("Ingest and shuffle", ingest.ingest)
check_drops = step("Check new drops", quarantine.check_drops)
merge_window = step("Merge moments", window.merge_window)
draw_curves = step("Learning curves", training.draw_curves)
train = step("Train", training.train_model)
evaluate = step("Evaluate", training.evaluate_model)
judge = step("Gate", gate.gate)
report = step("Report", render_report)
commit = step("Publish", publish.publish)


def _update_workspace(
    location: str, data: list[str] | None, options: dict[str, Any], accept: str | None = None, forget: str | None = None
) -> publish.Outcome:
    """Retried as a whole, since a lost race needs a fresh manifest. The drops that were finished are kept."""
    with open_session(location, data, options, accept, forget) as session:
        planned = make_plan(session.before, list_files(session), session.request)
        for note in planned.notes:
            progress.note(note)
        checked = check_drops(session, planned, shuffle(session, planned))
        if window.is_current(session, checked):
            return publish.leave_unchanged(session, checked)
        merged = merge_window(session, checked)
        trained = train(session, merged, draw_curves(session, merged))
        record = judge(session, merged, evaluate(session, trained))
        with progress.timed(session.seconds, "report"):
            page = report(trained.model, record, merged.sample.block)
        return commit(session, merged, trained.model, record, page)


def _predict(
    model: Any, data: Any, out: Any, keep: Sequence[str], interval: float | None, scheduler: str | None
) -> dict[str, Any]:
    return lrpipe.load(model).predict_to(data, out, keep, interval, scheduler=scheduler)


update_workspace = _retried("Update the workspace", _update_workspace)
predict = _retried("Predict", _predict)
