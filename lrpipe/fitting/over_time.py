"""The backtest of some files or a table, by the periods of a column."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lrpipe.compute import progress
from lrpipe.compute.engine import Engine
from lrpipe.compute.memory import MemoryPlan, column_limit
from lrpipe.compute.temporary import clear_abandoned
from lrpipe.data.dataset import Dataset, Folds, Recast, pilot_rows, scaled
from lrpipe.data.gathering import gathered, plan_memory, with_knots
from lrpipe.data.periods import ByPeriod, Calendar, Discounted
from lrpipe.data.reducers import ByFold, RandomRows, Together
from lrpipe.data.source import SAMPLE_ROWS, SourceDataset
from lrpipe.data.summaries import with_design
from lrpipe.design.design import Design
from lrpipe.design.encoder import Tally
from lrpipe.design.retransformation import inverse_of
from lrpipe.errors import InputError, counted, listed, quoted
from lrpipe.fitting.backtest import Discounts, backtest
from lrpipe.fitting.from_sources import open_drops
from lrpipe.fitting.problem import problem_of
from lrpipe.fitting.ranks import EXACT_ROWS
from lrpipe.fitting.scores import Errors, ErrorsOf
from lrpipe.fitting.validation import needs_roots
from lrpipe.linalg.block import Block
from lrpipe.linalg.moments import Moments, merge_moments
from lrpipe.model.record import Backtest, Period
from lrpipe.options.groups import Settings
from lrpipe.readers.contents import Unchanged
from lrpipe.readers.files import File
from lrpipe.readers.parts import Split
from lrpipe.readers.types.planner import Proposal

State = dict[float, dict[int, Moments]]


@dataclass(frozen=True)
class _PeriodMoments(ByPeriod[dict[int, Moments]]):
    plan: MemoryPlan

    def merge(self, states: list[State]) -> State:
        merged = super().merge(states)
        size = sum(moments.gram.nbytes for folds in merged.values() for moments in folds.values())
        self.plan.require(3 * size, f"Keeping the moments of {len(merged):,} periods or more")
        return merged


class _Periods:
    """A `History` of the rows of one data set."""

    def __init__(self, rows: Dataset, calendar: Calendar, settings: Settings) -> None:
        self._rows = rows
        self._calendar = calendar
        plan = rows.engine.plan
        reducer = _PeriodMoments(calendar, ByFold(rows.moments_of), plan)
        share = min(1.0, SAMPLE_ROWS / max(rows.estimated_rows, 1)) if isinstance(rows, SourceDataset) else 0.0
        self._moments, sampled = rows.reduce("Reading", Together([reducer, RandomRows(share)]))
        self._sample = rows.sample or Block.concatenate(sampled)
        self.periods = sorted(self._moments)
        self.rows = [sum(each.rows for each in self._moments[period].values()) for period in self.periods]
        self.whole = Dataset(
            rows.design, rows.engine, rows.limit, self.folds(dict.fromkeys(range(len(self.rows)), 1.0))
        )
        self.whole.tally = rows.tally
        problem_of(self.whole, settings.penalty)
        self.needs_rows = not (rows.design.is_least_squares and self.whole.moments.complete)
        if not self.needs_rows and needs_roots(self.whole, settings.penalty):
            self._moments = rows.reduce(
                "QR", _PeriodMoments(calendar, ByFold(replace(rows.moments_of, rooted=True)), plan)
            )

    def folds(self, discounts: Discounts) -> Folds:
        states = [scaled(self._moments[self.periods[i]], discount) for i, discount in discounts.items()]
        return ByFold(self._rows.moments_of).merge(states)

    def _filter(self, discounts: Discounts) -> Discounted:
        return Discounted(self._calendar, {self.periods[i]: discount for i, discount in discounts.items()})

    def past(self, discounts: Discounts) -> Dataset:
        only = self._filter(discounts)
        past = Recast(self._rows, self._rows.design, only, self.folds(discounts))
        past.sample = only(self._sample)
        past.drawn = self._rows.drawn and only(self._rows.drawn)
        return past

    def sample(self, discounts: Discounts) -> Block | None:
        return self._filter(discounts)(self._sample) if inverse_of(self._rows.design) else None

    def errors(self, models: Mapping[int, Sequence[ErrorsOf]]) -> dict[int, Sequence[Errors]]:
        if not models:
            return {}
        if self.needs_rows or self._rows.is_in_memory or inverse_of(self._rows.design):
            return self._errors_by_pass(models)
        errors: dict[int, Sequence[Errors]] = {}
        for i, own in models.items():
            moments = merge_moments(list(self._moments[self.periods[i]].values()), self._rows.limit)
            errors[i] = [Errors(each.from_moments(moments, each.linear.squared_error(moments))) for each in own]
        return errors

    def _errors_by_pass(self, models: Mapping[int, Sequence[ErrorsOf]]) -> dict[int, Sequence[Errors]]:
        """All periods round their predictions alike, so that their ranks can be pooled."""
        last = models[max(models)]
        is_small = sum(self.rows) * len(last) <= 2 * EXACT_ROWS
        ranked = last[0].ranked_rows if is_small else min(last[0].ranked_rows, 1)
        alike = functools.partial(replace, ranked_rows=ranked, rank_centre=last[0].rank_centre)
        reducers = {self.periods[i]: Together([alike(each) for each in own]) for i, own in models.items()}
        found = self._rows.reduce("Evaluating", ByPeriod(self._calendar, reducers))
        return {i: found[self.periods[i]] for i in models}


def _rows_of(
    origins: Sequence[Any], proposal: Proposal, settings: Settings, engine: Engine, stack: contextlib.ExitStack
) -> Dataset:
    """Many rows of least squares are left unread, since the pass by period is all that they need."""
    design = proposal.design
    folded = settings.penalty.alpha == "auto"
    drops = open_drops(
        origins, proposal, settings.reading, engine, Split(settings.splitting.seed, 0.0) if folded else None
    )
    limit = column_limit(settings, folded)
    source = SourceDataset(design, engine, [part for parts in drops for part in parts], limit)
    if design.is_one_pass and source.estimated_rows > pilot_rows(design) and proposal.levels <= limit:
        plan_memory(engine, design, proposal.levels, limit, folded)
        return source
    dataset = with_knots(stack.enter_context(gathered(design, proposal.levels, lambda split: drops, settings, engine)))
    nearest = dataset.nearest() if dataset.moments.rows else dataset
    nearest.tally = dataset.tally
    nearest.sample = dataset.sample
    return nearest


def backtest_sources(origins: Sequence[Any], settings: Settings, engine: Engine) -> tuple[Backtest, Design, Tally]:
    clear_abandoned(settings.resources.scratch)
    with contextlib.ExitStack() as stack, Unchanged([origin for origin in origins if isinstance(origin, File)]):

        def gather(proposal: Proposal) -> tuple[_Periods, Calendar]:
            stack.close()  # the temporary store of a disproved proposal
            every = "month" if settings.columns.every == "auto" else settings.columns.every
            assert proposal.design.period is not None
            calendar = Calendar(every if proposal.design.period.expr.op == "epoch" else None)
            history = _Periods(_rows_of(origins, proposal, settings, engine, stack), calendar, settings)
            proposal.guesses.check_levels(history.whole.tally)
            return history, calendar

        history, calendar = with_design(origins, settings, engine, gather)
        names = [calendar.name(period) for period in history.periods]
        if len(names) < 2:
            remedy = "Choose a shorter --every" if calendar.every else "Give a column whose values differ"
            raise InputError(f"All rows of {quoted(settings.columns.time)} lie in one period, {names[0]}. {remedy}.")
        with progress.activity("Backtesting", None):
            errors, half_life = backtest(history, range(1, len(names)), settings)
    if not errors:
        raise InputError("No period has enough earlier rows to learn from. Use fewer features, or add --alpha.")
    if skipped := [name for i, name in enumerate(names) if i and i not in errors]:
        progress.note(f"Too little came before {counted(len(skipped), 'period')} to learn from: {listed(skipped, 4)}.")
    design = history.whole.design
    periods = [Period(names[i], each.scores(design.family), each.sums) for i, each in errors.items()]
    pooled = Errors.sum(list(errors.values())).scores(design.family)
    return Backtest(periods, pooled, half_life), design, history.whole.tally
