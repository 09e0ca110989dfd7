"""Tries each new drop against the recent ones, and tells a lasting change from a passing one."""

import functools
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from msgspec.structs import replace

from lrpipe.compute import progress
from lrpipe.design.encoder import NO_TARGET
from lrpipe.errors import counted, listed, printable, quoted
from lrpipe.fitting.scores import mean_deviance
from lrpipe.linalg.block import Block
from lrpipe.linalg.moments import Moments
from lrpipe.model.fitted import Fitted
from lrpipe.options.conflicts import needing_complete_moments
from lrpipe.workspace.faults import first_fault
from lrpipe.workspace.manifest import Drop, Manifest
from lrpipe.workspace.names import batch_of, feed_of
from lrpipe.workspace.overlaps import Overlaps
from lrpipe.workspace.sample import DropSample, Yardstick
from lrpipe.workspace.session import Session
from lrpipe.workspace.trial import Fault, Trial

RECENT_DROPS = 12
TELLING_ROWS = 30  # a smaller drop is nothing to measure others by
NEW_ROWS = 8192  # in the sample of a new drop
RECENT_ROWS = 2048  # in that of a recent one
SAMPLE_CELLS = 400_000
MONTH_SECONDS = 32 * 24 * 3600
WITNESSES = 3  # deliveries that must show a change before it is learned
IF_IT_LASTS = f" If {WITNESSES} drops show this, they are learned."


def delivery_of(drop: Drop) -> str:
    """The parts of one write are one witness."""
    return batch_of(drop.name) or drop.content


def quarantined(drop: Drop, fault: Fault) -> Drop:
    drop = replace(drop, state="quarantined", implausible=True, cause=fault.cause, reason=fault.reason)
    if fault.cause == "change":
        return replace(drop, reason=fault.reason + IF_IT_LASTS, witnesses=(delivery_of(drop),))
    return drop


class Judge:
    def __init__(self, session: Session, manifest: Manifest, overlaps: Overlaps) -> None:
        assert manifest.design is not None
        self._session = session
        self._manifest = manifest
        self._design = manifest.design
        self._overlaps = overlaps
        reference = session.reference(manifest)
        self._yardstick = Yardstick(reference) if reference else None
        self._recent = functools.lru_cache(2 * RECENT_DROPS)(
            lambda content: self._sample(self._drops[content], RECENT_ROWS)
        )
        self._drops: dict[str, Drop] = {}

    def _most_rows(self, rows: int) -> int:
        return max(100, min(rows, SAMPLE_CELLS * rows // NEW_ROWS // self._design.layout.width))

    def _sample(self, drop: Drop, rows: int) -> DropSample:
        stored = self._session.workspace.stored(self._manifest, drop)
        block = stored.sample(self._most_rows(rows)) if drop.rows else Block.empty(self._design.layout)
        return DropSample(block, drop.rows, stored.contents.dropped, stored.magnitudes(), self._yardstick)

    def _samples(self, drops: Sequence[Drop]) -> list[DropSample]:
        self._drops |= {drop.content: drop for drop in drops}
        return [self._recent(drop.content) for drop in drops]

    def new_rows(self, drop: Drop, earlier: Sequence[Drop]) -> DropSample | None:
        """Its rows that these drops lack. None if it only repeats theirs."""
        earlier = [each for each in earlier if each.rows]
        if not (drop.rows and earlier) or (share := self._overlaps.share_in(drop, earlier)) < 0.05:
            return self._sample(drop, NEW_ROWS)
        assert drop.stored is not None
        dropped = drop.stored.tally.dropped
        for each in earlier:
            dropped -= each.stored.tally.dropped if each.stored else dropped.copy()
        if share == 1 and not dropped:
            return None
        block = self._overlaps.sample(drop, self._overlaps.beyond(drop, earlier), self._most_rows(NEW_ROWS))
        return DropSample(block, max(len(block), round(drop.rows * (1 - share))), dropped, {}, self._yardstick)

    def scored(self, drop: Drop) -> tuple[Drop, Moments | None]:
        """With the live model's score on all its rows."""
        if not (self._yardstick and drop.rows):
            return drop, None
        dataset = self._session.all_rows(self._manifest.with_drops([drop]), drop)
        model = self._yardstick.model
        score = model.family.score(mean_deviance(model.linear, dataset, model.family))
        return replace(drop, arrival_score=score), dataset.moments

    def fault(
        self, drop: Drop, moments: Moments | None, new: DropSample, learned: Sequence[Drop], earlier: Sequence[Drop]
    ) -> Fault | None:
        """`new` are its rows that the `earlier` drops lack. Those are the ones that it repeats or replaces."""
        replaced = {each.content for each in earlier}
        recent = [each for each in learned if each.stored and each.content not in replaced]
        recent += [each for each in earlier if each.stored]
        telling = [each for each in recent if each.stored and each.stored.read >= TELLING_ROWS] or recent
        is_whole = new.rows == drop.rows
        whole = (moments, drop.arrival_score) if is_whole else (None, None)
        trial = Trial(self._design, new, self._samples(telling[-RECENT_DROPS:]), *whole)
        is_correction = len(recent) == 1 and bool(earlier) and earlier[0].arrival_score is None
        is_correction = is_correction and not self._overlaps.is_within(earlier[0], [drop])
        fault = self._doubled(drop, earlier) or self._postdated(drop, learned) or first_fault(trial, is_correction)
        if not fault and self._yardstick and moments:
            fault = self._too_wide(self._yardstick.model, moments)
            if not fault and (changes := list(_changes(self._yardstick.model, drop, moments))):
                progress.note(f"{printable(drop.name)}: {'; '.join(changes)}.")
        if fault and not is_whole:
            return Fault(fault.cause, f"In its {counted(new.rows, 'new row')}: {fault.reason}")
        return fault

    def _doubled(self, drop: Drop, earlier: Sequence[Drop]) -> Fault | None:
        """As when a job that appends has run twice."""
        if drop.period and all(each.period and each.period.last < drop.period.last for each in earlier):
            return None
        if earlier and (count := self._overlaps.doubled_rows(drop, earlier)):
            return Fault("broken", f"About {count:,} rows that it had before are now in it twice.")
        return None

    def _postdated(self, drop: Drop, learned: Sequence[Drop]) -> Fault | None:
        """Dated far in the future, it would keep its place in the window for as long."""
        middles = [each.period.middle for each in learned if each.period]
        time = self._design.time
        if not (time and time.expr.op == "epoch" and drop.period and middles):
            return None
        gap = max(max(middles) - min(middles), MONTH_SECONDS)
        if drop.period.middle <= max(datetime.now(UTC).timestamp(), max(middles) + gap):
            return None
        year = datetime.fromtimestamp(drop.period.middle, UTC).year
        return Fault("broken", f"{quoted(time.name)} lies in the future, in {year}. Check the clock that wrote it.")

    def _too_wide(self, model: Fitted, moments: Moments) -> Fault | None:
        """So many new levels that the settings could no longer be met, which would block every later drop."""
        settings = self._session.settings
        basis = model.linear.basis
        new = sum(int((found < 0).sum()) for found in moments.basis.labels.maps_to(basis.labels))
        option = needing_complete_moments(settings) or (
            "smooths" if model.smooths else "--absorb" if model.absorption else None
        )
        if new and option and basis.size + new > self._session.limit:
            within = f"{option} within --memory {settings.resources.memory}"
            return Fault("broken", f"It has {counted(new, 'new level')}, too many for {within}.")
        return None

    def testify(self, drop: Drop, new: DropSample, disputed: Sequence[Drop], learned: Sequence[Drop]) -> list[Drop]:
        """The `disputed` drops that this one bears on, with it as a witness or else with their case closed.

        A drop that does not show a change refutes it only within its own feed.
        """
        heard = []
        for other in disputed if self._yardstick and len(new.block) else ():
            theirs = self.new_rows(other, self._overlaps.related(other, learned))
            if not theirs or not len(theirs.block):
                continue
            is_as_noisy = drop.cause == "change" and max(new.rmse, theirs.rmse) < 1.5 * min(new.rmse, theirs.rmse)
            share = theirs.explains(new)
            if share > 0.2 or (is_as_noisy and share > -0.2):
                heard.append(replace(other, witnesses=tuple(dict.fromkeys((*other.witnesses, delivery_of(drop))))))
            elif feed_of(other.name) == feed_of(drop.name) and delivery_of(other) != delivery_of(drop):
                reason = (
                    f"{other.reason.removesuffix(IF_IT_LASTS)} {printable(drop.name)} came later and is not like it."
                )
                heard.append(replace(other, cause="unlike", reason=reason, witnesses=()))
        return heard


def _changes(model: Fitted, drop: Drop, moments: Moments) -> Iterator[str]:
    assert drop.stored is not None
    design = model.design
    predictor = model.predictor
    for j, variable in enumerate([*design.numeric, design.target]):
        if predictor.spread[1 + j] and moments.observed[j]:
            move = (moments.basis.shift[j] - predictor.centres[j]) / predictor.spread[1 + j]
            if abs(move) > 3:
                yield f"the mean of {variable.name} moved {move:+.1f} standard deviations"
    missing = drop.stored.missing
    rates = {name: (missing[name] / drop.rows, model.missing.get(name, 0) / model.rows) for name in missing}
    if unlabelled := drop.stored.dropped.get(NO_TARGET, 0):
        usual = model.dropped.get(NO_TARGET, 0) / model.rows
        rates[design.target.name] = unlabelled / (unlabelled + drop.rows), usual
    for name, (now, before) in rates.items():
        if now > before + 0.2:
            yield f"{name} is missing in {min(now, 1):.0%} of the rows, up from {before:.0%}"
    for f, found in enumerate(moments.basis.labels.maps_to(model.linear.basis.labels)):
        present = moments.tally[moments.basis.starts[f] - moments.basis.dense :][: len(found), 0] > 0  # (levels,)
        new = moments.basis.labels.lists[f].filter((found < 0) & present)
        if len(new):
            yield f"{design.factors[f].name} has {counted(len(new), 'new level')} ({listed(new, 3)})"
