"""Decides what becomes of each new drop: it is learned, perhaps in place of others; it is a repeat; or it waits."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from lrpipe.compute import progress
from lrpipe.errors import counted, listed, printable
from lrpipe.readers.files import name_order
from lrpipe.workspace.disputes import blamed_for_hold
from lrpipe.workspace.faults import Fault
from lrpipe.workspace.history import restored
from lrpipe.workspace.judge import IF_IT_LASTS, WITNESSES, Judge, delivery_of
from lrpipe.workspace.manifest import LEARNED, SUPERSEDED, Drop, State
from lrpipe.workspace.order import discounts_of
from lrpipe.workspace.overlaps import Overlaps
from lrpipe.workspace.plan import Arrival, Plan
from lrpipe.workspace.selection import Selection, Selector
from lrpipe.workspace.session import Session

CUT = 0.5  # a file that keeps under this share of its rows, and has no others, has been cut short
SHRUNK = 0.1  # under this share, so has one with other rows


def check_drops(session: Session, plan: Plan) -> Plan:
    """The plan with its arrivals in the manifest. It has new ones if a rewrite has left other files' rows unlearned."""
    known = {drop.content for drop in session.before.learned}
    arrived = [arrival.drop for arrival in plan.arrivals]
    manifest = plan.manifest.with_drops(arrived, last=True)
    fresh = {drop.content for drop in arrived} | plan.approved - plan.decided
    new = [drop for drop in manifest.accepted if drop.content in fresh and drop.content not in known]
    plan = replace(plan, manifest=manifest, arrivals=[], decided=plan.decided | fresh)
    if not new and not (session.request.forget and manifest.waiting):
        return plan
    with progress.timed(session.seconds, "ingest"):
        return _Check(session, plan, new).run()


class _Check:
    """Until a new drop is taken, it is in the manifest as quarantined with no reason."""

    def __init__(self, session: Session, plan: Plan, new: list[Drop]) -> None:
        self._session = session
        self._plan = plan
        self._gated = plan.gated
        self._new = sorted(new, key=lambda drop: (drop.content not in plan.approved, name_order(drop.name)))
        self._manifest = plan.manifest.with_drops(replace(drop, state="quarantined") for drop in new)
        self._arrivals: list[Arrival] = []
        tried = [drop for drop in self._manifest.drops if drop.state == "quarantined" and drop.stored]
        others = [drop for drop in self._manifest.drops if drop.state in (*LEARNED, "set aside", "forgotten")]
        others += [drop for drop in self._manifest.drops if drop.state in SUPERSEDED and drop.content in plan.holders]
        others += [drop for drop in self._manifest.waiting if drop.state == "quarantined" and not drop.stored]
        self._overlaps = Overlaps(session.workspace, self._manifest, tried, others)
        self._judge = Judge(session, self._manifest, self._overlaps)

    def run(self) -> Plan:
        passed = self._tried(self._new)
        has_lost_rows = self._admit(passed) or self._session.request.forget is not None
        if has_lost_rows:  # the drops that some were found to differ from may be gone
            fresh = {drop.content for drop in passed}
            doubtful = [drop for drop in self._manifest.waiting if drop.cause in ("unlike", "change") and drop.stored]
            self._admit(self._retried([drop for drop in doubtful if drop.content not in fresh]))
        if self._gated:
            self._settle_hold(passed)
        self._refuse_starving_window()
        return replace(self._plan, manifest=self._manifest, arrivals=self._arrivals, gated=self._gated)

    def _update(self, drops: Iterable[Drop], last: bool = False) -> None:
        self._manifest = self._manifest.with_drops(drops, last)

    def _selector(self) -> Selector:
        return Selector(self._manifest.learned, self._overlaps, self._plan.holders, self._plan.approved)

    def _earlier(self, drop: Drop, rewritten: dict[str, list[Drop]]) -> list[Drop]:
        """The learned drops that it shares rows with, or is a later state of."""
        learned = self._manifest.learned
        related = {each.content for each in self._overlaps.related(drop, learned)}
        related |= {content for content, news in rewritten.items() if any(new.content == drop.content for new in news)}
        return [each for each in learned if each.content in related]

    def _tried(self, new: Sequence[Drop]) -> list[Drop]:
        """Those that pass, and the waiting ones whose change they show to last. A first run has no checks."""
        if not self._manifest.versions:
            return list(new)
        rewritten = self._selector().rewritten(new)
        passed: list[Drop] = []
        for drop in new:
            drop, moments = self._judge.scored(drop)
            if drop.content in self._plan.approved:
                passed.append(drop)
                continue
            earlier = self._earlier(drop, rewritten)
            if kept_out := self._kept_out(drop, earlier):
                self._update([kept_out])
                continue
            grown = self._grown_from(drop, earlier)
            sample = self._judge.new_rows(drop, [*earlier, *grown])
            fault = self._cut_short(drop, earlier, new)
            if sample and not fault:
                fault = self._judge.fault(drop, moments, sample, [*self._manifest.learned, *passed], earlier)
            drop = _quarantined(drop, fault) if fault else drop
            heard = []
            if sample and drop.cause in ("", "change"):
                disputed = [each for each in self._manifest.waiting if each.cause == "change" and each.stored]
                heard = self._judge.testify(drop, sample, disputed, self._manifest.learned)
                self._update(heard)
            passed += self._verdict(drop, heard, grown)
        return passed

    def _verdict(self, drop: Drop, heard: list[Drop], grown: list[Drop]) -> list[Drop]:
        """What may be learned, now that this drop has been tried and has testified."""
        agreeing = [each for each in heard if each.cause == "change"]
        witnesses = tuple(dict.fromkeys(name for each in (*agreeing, drop) for name in each.witnesses))
        if len(witnesses) >= WITNESSES and {each.content for each in grown} <= {each.content for each in agreeing}:
            names = listed(dict.fromkeys(each.name for each in (*agreeing, drop)), 4)
            progress.note(f"{WITNESSES} drops have shown the same change, so it is learned: {names}.")
            self._gated = False
            return [*(each for each in agreeing if each.name != drop.name), drop]
        if grown:  # it has the rows that are in doubt, whatever its new ones are like
            now = {each.content: each for each in self._manifest.drops}[grown[0].content]
            drop = replace(drop, state="quarantined", implausible=True, cause=now.cause, reason=now.reason)
        if drop.state != "quarantined":
            return [drop]
        self._update([replace(drop, witnesses=witnesses if drop.cause == "change" else ())])
        self._clear_namesakes(drop)
        return []

    def _retried(self, drops: Sequence[Drop]) -> list[Drop]:
        passed: list[Drop] = []
        for drop in drops:
            earlier = self._earlier(drop, self._selector().rewritten([drop]))
            sample = self._judge.new_rows(drop, earlier)
            moments = self._judge.scored(drop)[1]
            if not (sample and self._judge.fault(drop, moments, sample, [*self._manifest.learned, *passed], earlier)):
                passed.append(drop)
        return passed

    def _returning(self, drop: Drop, other: Drop, earlier: Sequence[Drop]) -> tuple[float, float]:
        """Of the unlearned rows of each, the share that the other has too: the other's first."""
        theirs = self._overlaps.beyond(other, earlier)
        ours = self._overlaps.beyond(drop, earlier)
        return theirs.share_in(ours), ours.share_in(theirs)

    def _suspects(self, drop: Drop, drops: Sequence[Drop]) -> list[Drop]:
        related = {each.content for each in self._overlaps.related(drop, drops)}
        return [
            each
            for each in drops
            if each.content != drop.content and (each.content in related or each.name == drop.name)
        ]

    def _grown_from(self, drop: Drop, earlier: Sequence[Drop]) -> list[Drop]:
        """The largest drop that failed the check and whose rows this one has, if any."""
        failed = [
            each for each in self._manifest.drops if each.state == "quarantined" and each.implausible and each.rows
        ]
        failed = [each for each in failed if each.cause != "short"]
        within = [each for each in self._suspects(drop, failed) if self._returning(drop, each, earlier)[0] == 1]
        return sorted(within, key=lambda each: -each.rows)[:1]

    def _kept_out(self, drop: Drop, earlier: Sequence[Drop]) -> Drop | None:
        """The drop as it waits or stays out, if it brings back rows that the user has taken out."""
        taken_out = [each for each in self._manifest.drops if each.state in ("set aside", "forgotten")]
        for other in self._suspects(drop, taken_out):
            if self._overlaps.is_sketched(other):
                theirs, ours = self._returning(drop, other, earlier)
                is_back = max(theirs, ours) >= 0.5 and (theirs == 1 or bool(self._overlaps.related(drop, [other])))
            else:  # new options, or an earlier release, have left only its first row to know it by
                theirs = float(other.first_row == drop.first_row)
                is_back = bool(theirs)
            if not is_back:
                continue
            if other.state == "forgotten" and other.name == drop.name and theirs == 1:
                progress.note(
                    f"{printable(drop.name)} has changed, but it still has the forgotten rows, so it stays out."
                )
                return Drop(drop.name, drop.content, "forgotten", first_row=drop.first_row)
            if other.state == "forgotten":
                reason = f"It has rows of {printable(other.name)}, which was forgotten."
                return replace(_quarantined(drop, Fault("broken", reason)), stored=None)
            if other.name == drop.name:
                self._update([replace(other, state="replaced", successors=(drop.content,))])
            return replace(drop, state="set aside", reason=other.reason)
        return None

    def _cut_short(self, drop: Drop, earlier: Sequence[Drop], new: Sequence[Drop]) -> Fault | None:
        """A rewrite that would take most of the learned rows away. Its fellow parts count with it."""
        rewritten = self._selector().rewritten(new) if earlier else {}
        olds = [old for old in earlier if any(each.content == drop.content for each in rewritten.get(old.content, ()))]
        parts = {
            each.content: each for old in olds for each in (*rewritten[old.content], *self._overlaps.related(old, new))
        }
        before = sum(old.rows for old in olds)
        now = sum(part.rows for part in parts.values())
        if before < 30 or now >= before * CUT or (now >= before * SHRUNK and not self._overlaps.is_within(drop, olds)):
            return None
        names = "it" if [old.name for old in olds] == [drop.name] else listed((old.name for old in olds), 3)
        return Fault("short", f"It seems to be cut short: it has {counted(now, 'row')}, where {names} had {before:,}.")

    def _clear_namesakes(self, drop: Drop) -> None:
        """What waited under its name is no longer in that file."""
        stale = [each for each in self._manifest.waiting if each.name == drop.name and each.content != drop.content]
        self._update(replace(each, state="replaced", successors=(drop.content,), reason="") for each in stale)

    def _admit(self, passed: Sequence[Drop]) -> bool:
        """Take what can be taken of these, and say whether that has cost learned rows."""
        contents = {drop.content for drop in passed}
        unclear = [drop for drop in self._manifest.waiting if drop.cause == "overlap" and drop.content not in contents]
        candidates = [*(drop for drop in unclear if drop.stored), *passed]
        selection = self._selector().select(candidates)
        for drop in candidates:
            if holders := selection.repeated.get(drop.content):
                self._update([_superseded(drop, "repeated", holders)])
            elif reason := selection.unclear.get(drop.content):
                self._update([replace(drop, state="quarantined", cause="overlap", reason=reason, implausible=False)])
        since = self._manifest.next_version
        self._update(
            (
                replace(drop, state="accepted", reason="", cause="", witnesses=(), since=since)
                for drop in selection.taken
            ),
            last=True,
        )
        for drop in candidates if self._manifest.waiting else ():
            self._clear_namesakes(drop)
        return self._replace(selection)

    def _replace(self, selection: Selection) -> bool:
        has_lost_rows = False
        for old in (old for old in self._manifest.learned if old.content in selection.replaced):
            successors = selection.replaced[old.content]
            is_whole = self._overlaps.is_within(old, successors)
            is_guess = not is_whole and all(old.name != new.name for new in successors)
            self._update([replace(_superseded(old, "replaced", successors), kept=is_guess)])
            self._rehouse(old, successors, is_whole)
            has_lost_rows |= not is_whole
        return has_lost_rows

    def _rehouse(self, old: Drop, successors: Sequence[Drop], is_whole: bool) -> None:
        """Files that were passed over because `old` had their rows may now be the only ones that do."""
        for drop in self._manifest.drops:
            if drop.state not in SUPERSEDED or old.content not in drop.successors:
                continue
            contents = {*drop.successors, *(new.content for new in successors)} - {old.content}
            holders = [each for each in self._manifest.learned if each.content in contents]
            file = self._plan.holders.get(drop.content)
            if is_whole or not file or self._overlaps.is_within(drop, holders):
                self._update([_superseded(drop, drop.state, holders)])
            elif self._overlaps.features_return(drop, successors):
                reason = (
                    f"It has the rows that {printable(old.name)} had before it was rewritten, so it may be an old copy."
                )
                self._update([_quarantined(drop, Fault("broken", reason))])
            else:
                self._arrivals.append(Arrival(file, Drop(file.name, drop.content, "accepted")))

    def _settle_hold(self, passed: Sequence[Drop]) -> None:
        accepted = {drop.content for drop in self._manifest.accepted}
        later = [drop for drop in passed if drop.content in accepted]
        if blamed := blamed_for_hold(self._session, self._manifest, later):
            self._take_back({drop.content: Fault("change", reason) for drop, reason in blamed})

    def _refuse_starving_window(self) -> None:
        """No model could be fitted, so there would be none for the gate to hold."""
        live = self._session.live
        if not (live and self._gated and self._session.settings.retraining.window):
            return
        window = discounts_of(self._manifest, self._session.settings)
        inside = [drop for drop in self._manifest.accepted if drop.content in window]
        training = sum(sum(drop.stored.groups[:-1]) for drop in inside if drop.stored)
        if training < min(len(live.model.coefficients), live.model.rows / 10):
            reason = f"With it, --window would hold {counted(training, 'row')} in place of {live.model.rows:,}."
            fresh = {drop.content for drop in self._new}
            self._take_back({drop.content: Fault("short", reason) for drop in inside if drop.content in fresh})

    def _take_back(self, faults: dict[str, Fault]) -> None:
        """Quarantine accepted drops that the live model has not learned, and restore what they had replaced."""
        learned = {drop.content for drop in self._session.live.record.drops} if self._session.live else set()
        for drop in self._manifest.drops:
            if drop.content in faults:
                self._update([_quarantined(drop, faults[drop.content])])
            elif drop.state == "replaced" and drop.content in learned and faults.keys() & drop.successors:
                self._update([restored(drop)])


def _quarantined(drop: Drop, fault: Fault) -> Drop:
    if fault.cause == "change":
        drop = replace(drop, witnesses=(delivery_of(drop),))
    reason = fault.reason + (IF_IT_LASTS if fault.cause == "change" else "")
    return replace(drop, state="quarantined", implausible=True, cause=fault.cause, reason=reason)


def _superseded(drop: Drop, state: State, successors: Sequence[Drop]) -> Drop:
    names = listed((each.name for each in successors), 3)
    reason = f"Replaced by {names}." if state == "replaced" else f"Its rows are in {names}."
    return replace(drop, state=state, cause="", reason=reason, successors=tuple(each.content for each in successors))
