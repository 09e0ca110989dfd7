"""Notes and progress bars, on standard error. Bars appear only on a terminal."""

import logging
import sys
import time
from typing import Any

from lrpipe.compute import progress
from lrpipe.errors import printable


class Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(record.getMessage()), file=sys.stderr, flush=True)


class Bars:
    def __init__(self) -> None:
        self._live: Any = None

    def show(self, activity: progress.Activity | None) -> None:
        from rich.console import Console
        from rich.live import Live

        if self._live:
            self._live.stop()
            self._live = None
        if activity:
            self._live = Live(console=Console(stderr=True), transient=True, get_renderable=lambda: _line(activity))
            self._live.start()


def _line(activity: progress.Activity) -> Any:
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    elapsed, done = time.monotonic() - activity.started, activity.done
    total = activity.total if done and activity.total and done <= activity.total else None
    facts = [f"{done:,} rows", f"{done / max(elapsed, 1e-3):,.0f} rows/s"] if done else [f"{elapsed:.0f} s"]
    if total:
        facts.append(f"{elapsed * (total - done) / done:.0f} s left")
    row = Table.grid(padding=(0, 1))
    row.add_row(
        Text(activity.label),
        ProgressBar(total, done, width=20),
        Text("  ".join([*facts, activity.detail]), no_wrap=True),
    )
    return row


def start_display() -> None:
    progress.log.addHandler(Notes())
    progress.log.setLevel(logging.INFO)
    progress.log.propagate = False
    if sys.stderr.isatty():
        progress.listeners.append(Bars())
