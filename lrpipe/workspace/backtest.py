"""The backtest over a workspace's drops: each is scored by the model of those before it."""

import functools
import itertools
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

import msgspec

from lrpipe.data.dataset import Dataset, Folds
from lrpipe.data.pool import Pool, Totals
from lrpipe.data.stored import StoredDataset
from lrpipe.fitting.backtest import Discounts, backtest
from lrpipe.fitting.scores import Errors, ErrorsOf, mean_deviance
from lrpipe.fitting.validation import needs_roots
from lrpipe.kernels.sampling import GROUPS
from lrpipe.model.fitted import Fitted
from lrpipe.model.record import Backtest, Period, Record
from lrpipe.model.sums import ErrorSums
from lrpipe.options.groups import SHAPES_MODEL, Settings
from lrpipe.workspace.folder import Published, digest
from lrpipe.workspace.manifest import Manifest
from lrpipe.workspace.order import in_order
from lrpipe.workspace.plan import changed_options
from lrpipe.workspace.session import Session

PERIODS = 24  # the newest drops, which are scored
COSTLY_PERIODS = 3  # how many of those get a fit in one run, if that takes passes or large matrices
REFITTED_ROWS = 2_000_000  # that such a fit learns from, or so many for each term:
REFITTED_ROWS_PER_TERM = 2000
HARDER = 1.15  # as a ratio of root deviances
TELLING_ROWS = 100


class Drops:
    """A `History` of those in the window, in order of time. Fits learn from their training rows."""

    def __init__(
        self, session: Session, manifest: Manifest, contents: Container[str], pool: Pool, cached: Totals | None
    ) -> None:
        self._session = session
        self._manifest = manifest
        self._cached = cached
        self.drops = in_order(manifest, session.settings, contents)
        self.rows = [drop.rows for drop in self.drops]
        self.whole: Dataset = StoredDataset(pool)

    @functools.cached_property
    def needs_rows(self) -> bool:
        moments = self.whole.moments
        is_plain = self.whole.design.is_least_squares and moments.complete
        return not is_plain or (moments.rows > 0 and needs_roots(self.whole, self._session.settings.penalty))

    def _pool(self, discounts: Discounts) -> Pool:
        own = {self.drops[i].content: discount for i, discount in discounts.items()}
        as_arrived = {drop.content: own[drop.content] for drop in self._manifest.drops if drop.content in own}
        return self._session.pool(self._manifest, as_arrived, self._cached, self.whole.design.splines)

    def folds(self, discounts: Discounts) -> Folds:
        return StoredDataset(self._pool(discounts)).folds

    def past(self, discounts: Discounts) -> Dataset:
        most = max(REFITTED_ROWS, REFITTED_ROWS_PER_TERM * self.whole.moments.basis.size)
        return StoredDataset(self._pool(discounts)).head(most)

    def sample(self, discounts: Discounts) -> None:
        return None

    def errors(self, models: Mapping[int, Sequence[ErrorsOf]]) -> dict[int, Sequence[Errors]]:
        return {i: [self.errors_on(i, each) for each in own] for i, own in models.items()}

    def errors_on(self, i: int, model: ErrorsOf) -> Errors:
        """On all its rows, the held-out ones too."""
        rows = StoredDataset(self._pool({i: 1.0}), range(GROUPS))
        if rows.design.is_least_squares:
            return Errors(model.from_moments(rows.moments, mean_deviance(model.linear, rows) * rows.moments.weight))
        return rows.reduce("Backtesting", replace(model, ranked_rows=0, retransformation=None))

    @property
    def scored(self) -> range:
        return range(max(1, len(self.drops) - PERIODS), len(self.drops))

    @property
    def affordable(self) -> range:
        """The periods that may get a fit."""
        moments = self.whole.moments
        if not self.scored or not moments.complete:
            return range(0)
        return self.scored[-COSTLY_PERIODS:] if moments.wide or self.needs_rows else self.scored

    def keys(self) -> list[str]:
        """For each period, a hash of all that its scores depend on."""
        options = {name: value for name, value in self._session.settings.options().items() if name in SHAPES_MODEL}
        first = digest(self._manifest.encoding, options)
        return list(itertools.accumulate((drop.content for drop in self.drops), digest, initial=first))[1:]


def _refitting(settings: Settings, alpha: float | str) -> Settings:
    """Whichever solver trains the model, these fits are exact."""
    options = settings.options(without=settings.solving.__struct_fields__)
    return Settings.of(options | {"alpha": alpha})


def _summed(history: Drops, periods: dict[int, Period], half_life: float | None) -> Backtest | None:
    if not periods:
        return None
    ordered = [msgspec.structs.replace(periods[i], name=history.drops[i].name) for i in sorted(periods)]
    pooled = sum((period.sums for period in ordered), ErrorSums()).scores(history.whole.design.family)
    return Backtest(ordered, pooled, half_life)


def _as_periods(history: Drops, errors: Mapping[int, Errors]) -> dict[int, Period]:
    keys = history.keys()
    return {i: Period("", each.scores(history.whole.design.family), each.sums, keys[i]) for i, each in errors.items()}


def best_backtest(session: Session, history: Drops) -> Backtest | None:
    """Under the half-life that scores best."""
    settings = _refitting(session.settings, session.settings.penalty.alpha)
    errors, half_life = backtest(history, history.affordable, settings)
    return _summed(history, _as_periods(history, errors), half_life)


def extended_backtest(session: Session, history: Drops, reference: Published | None, model: Fitted) -> Backtest | None:
    """Earlier versions have scored most drops already, and the live model is the fit for the one that follows it."""
    keys = history.keys()
    earlier = reference.record.backtest.periods if reference and reference.record.backtest else []
    known = {period.key: period for period in earlier}
    periods = {i: known[keys[i]] for i in history.scored if keys[i] in known}
    errors = {}
    if reference and not changed_options(reference.model.settings, session.settings, SHAPES_MODEL):
        learned = {drop.content for drop in reference.record.drops}
        contents = [drop.content for drop in history.drops]
        following = 1 + max((i for i, content in enumerate(contents) if content in learned), default=len(contents))
        if following in history.scored and following not in periods and learned.issuperset(contents[:following]):
            errors[following] = history.errors_on(following, ErrorsOf.model(reference.model))
    missing = [i for i in history.affordable if i not in periods and i not in errors]
    refitted, half_life = backtest(history, missing, _refitting(session.settings, model.alpha))
    return _summed(history, periods | _as_periods(history, errors | refitted), half_life)


def judged(found: Backtest, record: Record, model: Fitted) -> Backtest:
    """With whether its later periods are clearly harder than random rows."""
    family = model.family
    usual = max(
        (family.root_deviance(each.score) for each in (record.test, record.cross_validation) if each), default=0
    )
    later = found.later
    pooled = sum((period.sums for period in later), ErrorSums())
    worse = sum(family.root_deviance(period.scores.score) > usual for period in later)
    is_clear = pooled.rows >= TELLING_ROWS and model.rows >= 20 * len(model.coefficients) and 2 * worse > len(later)
    rounding = 1e-6 * model.predictor.spread[model.linear.basis.target]
    is_harder = bool(usual and is_clear and (pooled.deviance / pooled.weight) ** 0.5 > HARDER * usual + rounding)
    return msgspec.structs.replace(found, is_harder=is_harder)
