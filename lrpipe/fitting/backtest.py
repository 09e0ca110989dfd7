"""Fits on the past, scored on the next period. A period is a stretch of time, or a workspace's drop."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from lrpipe.data.dataset import Dataset, Folds, scaled
from lrpipe.data.reducers import ByFold
from lrpipe.errors import Unlearnable
from lrpipe.fitting.scores import Errors, ErrorsOf
from lrpipe.fitting.train import train
from lrpipe.linalg.block import Block
from lrpipe.linalg.linear import Linear
from lrpipe.options.groups import Settings, discount_at

LEAST_PAST = 0.01  # as a share of the period's rows. Less is a few stray times

Discounts = dict[int, float]  # by period


class History(Protocol):
    """Periods, numbered from the oldest."""

    whole: Dataset
    rows: list[int]  # of each

    @property
    def needs_rows(self) -> bool:
        """Whether a fit takes more than moments."""

    def folds(self, discounts: Discounts) -> Folds:
        """The merged moments of these periods."""

    def past(self, discounts: Discounts) -> Dataset:
        """Their rows."""

    def sample(self, discounts: Discounts) -> Block | None:
        """Some of those, if the target is also to be scored in its own units."""

    def errors(self, models: Mapping[int, Sequence[ErrorsOf]]) -> dict[int, Sequence[Errors]]:
        """Of each model on its period."""


def _discounts_before(period: int, half_life: float | None, window: int | None) -> Discounts:
    first = max(0, period - (window or period))
    return {earlier: discount_at(period - 1 - earlier, half_life) for earlier in range(first, period)}


def _pasts(history: History, periods: Sequence[int], half_life: float | None, window: int | None) -> Iterator[Dataset]:
    """Each grows out of the one before, unless an old period has to leave: moments are never subtracted."""
    whole = history.whole
    folds: Folds = {}
    for before, period in zip([-1, *periods], periods):
        discounts = _discounts_before(period, half_life, window)
        if history.needs_rows:
            yield history.past(discounts)
            continue
        if folds and before == period - 1 and 0 in discounts:
            aged = scaled(folds, discount_at(1, half_life))
            folds = ByFold(whole.moments_of).merge([aged, dict(history.folds({before: 1.0}))])
        else:
            folds = history.folds(discounts)
        past = Dataset(whole.design, whole.engine, whole.limit, folds)
        past.sample = history.sample(discounts)
        yield past


def _models(
    history: History, periods: Sequence[int], settings: Settings, half_life: float | None
) -> dict[int, ErrorsOf]:
    """For those of the periods whose past allows a fit."""
    models = {}
    earlier: Linear | None = None
    for period, past in zip(periods, _pasts(history, periods, half_life, settings.retraining.window)):
        if past.moments.rows < max(2, LEAST_PAST * history.rows[period]):
            continue
        try:
            model = train(past, settings, earlier, bare=True).model
        except Unlearnable:
            continue
        earlier = model.linear
        models[period] = ErrorsOf.model(model)
    return models


def half_lives(periods: int) -> list[float | None]:
    """Those that `auto` tries: none, and then from about all periods down to half of one."""
    powers = range(int(math.log2(max(periods - 1, 1))), -2, -1)
    return [None, *(2.0**power for power in powers)] if periods > 2 else [None]


def backtest(history: History, periods: Sequence[int], settings: Settings) -> tuple[dict[int, Errors], float | None]:
    """The errors on those of the periods that have a past to learn from; and the half-life, chosen if it is "auto"."""
    given = settings.retraining.half_life
    tried = half_lives(len(history.rows)) if given == "auto" else [given]
    models = [_models(history, periods, settings, half_life) for half_life in tried]
    scored = [period for period in periods if all(period in each for each in models)]
    errors = history.errors({period: [each[period] for each in models] for period in scored})
    deviances = [sum(errors[period][i].sums.deviance for period in scored) for i in range(len(tried))]
    best = deviances.index(min(deviances))
    return {period: errors[period][best] for period in scored}, tried[best]
