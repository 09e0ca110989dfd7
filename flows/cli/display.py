"""Notes and progress bars, on standard error. Bars appear only on a terminal."""

import logging
import sys
import time
from contextlib import AbstractContextManager

from lrpipe.compute import progress
from lrpipe.errors import printable


class Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(record.getMessage()), file=sys.stderr, flush=True)


def _bar(activity: progress.Activity) -> AbstractContextManager[object]:
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    started = time.monotonic()

    def line() -> Table:
        elapsed = time.monotonic() - started
        done = activity.done
        total = activity.total if 0 < done <= (activity.total or 0) else None
        facts = [f"{done:,} rows", f"{done / max(elapsed, 1e-3):,.0f} rows/s"] if done else [f"{elapsed:.0f} s"]
        if total:
            facts.append(f"{elapsed * (total - done) / done:.0f} s left")
        text = Text("  ".join([*facts, activity.detail]), no_wrap=True)
        row = Table.grid(padding=(0, 1))
        row.add_row(Text(activity.label), ProgressBar(total, done, width=20), text)
        return row

    return Live(console=Console(stderr=True), transient=True, get_renderable=line)


def start_display() -> None:
    progress.log.addHandler(Notes())
    progress.log.setLevel(logging.INFO)
    progress.log.propagate = False
    if sys.stderr.isatty():
        progress.listeners.append(_bar)
