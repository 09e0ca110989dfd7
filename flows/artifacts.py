"""What a flow tells Prefect: logs, artifacts, events and its final state."""

import contextlib
import logging
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact, create_table_artifact
from prefect.events import emit_event
from prefect.runtime import flow_run
from prefect.states import Completed

from lrpipe.compute import progress
from lrpipe.errors import listed, printable
from lrpipe.report.terminal import outcome_summary
from lrpipe.workspace.folder import checksum
from lrpipe.workspace.publish import Outcome


def workspace_key(url: str) -> str:
    """A name for a workspace in the few characters that Prefect allows, with a hash to keep it unique."""
    name = re.sub("[^a-z0-9]+", "-", url.rsplit("/", 1)[-1].lower()).strip("-")[:40]
    return f"{name or 'workspace'}-{checksum(url.encode())[:6]}"


def resource(url: str) -> dict[str, str]:
    return {"prefect.resource.id": f"lrpipe.workspace.{workspace_key(url)}", "prefect.resource.name": url}


@contextlib.contextmanager
def notes_logged() -> Iterator[None]:
    """Copy the library's notes into the flow run's log."""
    logger = get_run_logger()
    level = progress.log.level

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            logger.log(record.levelno, "%s", record.getMessage())

    handler = Forward()
    progress.log.addHandler(handler)
    progress.log.setLevel(logging.INFO)
    try:
        yield
    finally:
        progress.log.removeHandler(handler)
        progress.log.setLevel(level)


def announce(outcome: Outcome) -> Any:
    """The flow's final state, whose result is what `--json` prints and a `summary` for people."""
    outcome = msgspec.structs.replace(outcome, flow_run_id=flow_run.id)
    record = outcome.record
    key = workspace_key(outcome.workspace)
    summary = outcome_summary(outcome)
    for name, reason in outcome.quarantined.items():
        emit_event("lrpipe.drop.quarantined", resource(outcome.workspace), payload={"drop": name, "reason": reason})
    if outcome.status != "unchanged":
        emit_event(f"lrpipe.model.{outcome.status}", resource(outcome.workspace), payload={"version": record.version})
        # An indented block shows every character as itself, whatever a column is named.
        block = "\n".join(f"    {line}" for line in summary.split("\n"))
        create_markdown_artifact(block, f"{key}-summary", f"Summary of version {record.version}")
        metrics = {"version": record.version, "training rows": outcome.model.rows, "training rmse": outcome.model.rmse}
        scores = msgspec.to_builtins(record.test or {})
        scores |= {f"original {name}": value for name, value in scores.pop("original", {}).items()}
        metrics |= {f"test {name}": value for name, value in scores.items()}
        table = [{"metric": name, "value": value} for name, value in metrics.items()]
        create_table_artifact(table, f"{key}-metrics", f"Metrics of version {record.version}")
    name = "Held" if outcome.status == "held" else "Quarantined" if outcome.quarantined else "Completed"
    message = f"Version {outcome.live} is live."
    if outcome.quarantined:
        message += f" Quarantined: {listed(outcome.quarantined)}."
    if earlier := [name for name in outcome.waiting if name not in outcome.quarantined]:
        message += f" Still waiting: {listed(earlier)}."
    return Completed(name=name, message=message, data=outcome.overview() | {"summary": summary})


def announce_predictions(counts: dict[str, Any]) -> dict[str, Any]:
    table = [{"metric": name, "value": printable(str(value))} for name, value in counts.items()]
    create_table_artifact(table, f"{workspace_key(counts['out'])}-predictions", "Predictions written")
    return counts
