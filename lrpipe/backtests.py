"""The Python interface to backtests."""

from dataclasses import dataclass
from typing import Any

import msgspec
import polars as pl

from lrpipe.compute import progress
from lrpipe.compute.engine import start_engine
from lrpipe.design.design import Design
from lrpipe.errors import InputError, counted
from lrpipe.fitting.over_time import backtest_sources
from lrpipe.model import record
from lrpipe.model.output import note_bad_rows
from lrpipe.model.sums import Scores
from lrpipe.options.groups import NOT_IN_BACKTEST, Settings, flag
from lrpipe.options.parsing import given_options, make_settings
from lrpipe.readers.origins import origins_of
from lrpipe.report.terminal import backtest_summary


@dataclass(frozen=True, repr=False, eq=False)
class Backtest:
    """How the models of the past have scored on each next period."""

    _found: record.Backtest
    _design: Design
    _settings: Settings

    @property
    def periods(self) -> pl.DataFrame:
        """Each one's name, rows and scores."""
        return pl.DataFrame(self.to_dict()["periods"], infer_schema_length=None)

    @property
    def scores(self) -> Scores:
        """Over the rows of all those periods."""
        return self._found.pooled

    @property
    def half_life(self) -> float | None:
        return self._found.half_life

    def to_dict(self) -> dict[str, Any]:
        """What `lrpipe backtest --json` prints."""
        return dict(msgspec.to_builtins(self._found.overview()), target=self._design.target.name)

    def __repr__(self) -> str:
        return backtest_summary(self._found, self._design, self._settings)


def backtest(data: Any, **options: Any) -> Backtest:
    """For each period of the column `time`, fit all earlier ones and score that one.

    `data` and `options` are as for `fit`, with `every`, `window` and `half_life`.
    """
    given = given_options(options)
    for name in given.keys() & set(NOT_IN_BACKTEST):
        raise InputError(f"{flag(name)} does not go with a backtest, whose fits are exact and only predict.")
    if "time" not in given:
        raise InputError("Say which column orders the rows, with --time.")
    settings = make_settings({"every": "auto"} | given)
    with start_engine(settings.resources) as engine:
        origins = origins_of(data, engine, distinct=True)
        found, design, tally = backtest_sources(origins, settings, engine)
    note_bad_rows(tally, origins)
    for remark in design.remarks:
        progress.note(remark)
    for reason, count in tally.dropped.items():
        progress.note(f"Left out {counted(count, 'row')} with {reason}.")
    return Backtest(found, design, settings)
