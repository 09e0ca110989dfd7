"""Takes new drops through the check one by one: each passes, waits, or shows that a waiting one's change lasts."""

from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from lrpipe.compute import progress
from lrpipe.errors import counted, listed, printable
from lrpipe.workspace.admission import without_namesakes
from lrpipe.workspace.judge import TELLING_ROWS, WITNESSES, Judge, quarantined
from lrpipe.workspace.manifest import Drop, Manifest
from lrpipe.workspace.overlaps import Overlaps
from lrpipe.workspace.plan import SHRUNK
from lrpipe.workspace.selection import Successors
from lrpipe.workspace.trial import Fault

CUT = 0.5  # a file that keeps under this share of its rows, and has no others, has been cut short
STILL_IN_DOUBT = "It still has rows that were quarantined. Then: "


class Hearing:
    """`manifest` gains the verdicts on the drops that must wait. Those that pass are only listed."""

    def __init__(self, manifest: Manifest, judge: Judge, overlaps: Overlaps, rewritten: Successors) -> None:
        self.manifest = manifest
        self.passed: list[Drop] = []
        self.has_found_lasting_change = False
        self._judge = judge
        self._overlaps = overlaps
        self._learned = manifest.learned
        self._rewritten = rewritten

    def hear(self, new: Sequence[Drop], approved: Collection[str]) -> None:
        for drop in new:
            drop, moments = self._judge.scored(drop)
            if drop.content in approved:
                self.passed.append(drop)
                continue
            earlier = self._earlier(drop)
            if kept_out := self._kept_out(drop, earlier):
                self._update([kept_out])
                continue
            doubted = self._doubted_part(drop, earlier)
            sample = self._judge.new_rows(drop, [*earlier, *filter(None, [doubted])])
            fault = self._cut_short(drop, new)
            if sample and not fault:
                fault = self._judge.fault(drop, moments, sample, [*self._learned, *self.passed], earlier)
            drop = quarantined(drop, fault) if fault else drop
            heard = []
            if sample and drop.cause in ("", "change"):
                disputed = [each for each in self.manifest.waiting if each.cause == "change" and each.stored]
                heard = self._judge.testify(drop, sample, disputed, self._learned)
                self._update(heard)
            self._conclude(drop, [each for each in heard if each.cause == "change"], doubted)

    def keep_out(self, waiting: Sequence[Drop]) -> None:
        """Drops that overlapped learned rows must not come in just because those have been taken out."""
        self._update(filter(None, [self._kept_out(drop, self._earlier(drop)) for drop in waiting]))

    def rehear(self, waiting: Sequence[Drop]) -> None:
        """Against the drops that are learned now. Those that fail again stay as they are."""
        for drop in waiting:
            earlier = self._earlier(drop)
            if self._kept_out(drop, earlier):
                continue
            sample = self._judge.new_rows(drop, earlier)
            moments = self._judge.scored(drop)[1]
            if not (sample and self._judge.fault(drop, moments, sample, [*self._learned, *self.passed], earlier)):
                self.passed.append(drop)

    def _update(self, drops: Iterable[Drop]) -> None:
        self.manifest = self.manifest.with_drops(drops)

    def _conclude(self, drop: Drop, agreeing: list[Drop], doubted: Drop | None) -> None:
        """`agreeing` are the waiting drops whose change it has shown too."""
        witnesses = tuple(dict.fromkeys(name for each in (*agreeing, drop) for name in each.witnesses))
        if len(witnesses) >= WITNESSES and (not doubted or doubted.content in {each.content for each in agreeing}):
            names = listed(dict.fromkeys(each.name for each in (*agreeing, drop)), 4)
            progress.note(f"{WITNESSES} drops have shown the same change, so it is learned: {names}.")
            self.has_found_lasting_change = True
            self._update(replace(each, cause="", witnesses=()) for each in agreeing)
            self.passed += [*(each for each in agreeing if each.name != drop.name), drop]
            return
        if doubted:  # it has rows that are in doubt, whatever its new ones are like
            now = next(each for each in self.manifest.drops if each.content == doubted.content)
            reason = f"{STILL_IN_DOUBT}{now.reason.removeprefix(STILL_IN_DOUBT)}"
            drop = replace(drop, state="quarantined", implausible=True, cause=now.cause, reason=reason)
        if drop.state == "quarantined":
            self._update([replace(drop, witnesses=witnesses if drop.cause == "change" else ())])
            self.manifest = without_namesakes(self.manifest, [drop])
        else:
            self.passed.append(drop)

    def _rewritten_by(self, drop: Drop) -> list[Drop]:
        olds = (old for old in self._learned if old.content in self._rewritten)
        return [old for old in olds if any(new.content == drop.content for new in self._rewritten[old.content])]

    def _earlier(self, drop: Drop) -> list[Drop]:
        """The learned drops that it shares rows with, or is a later state of."""
        found = [*self._overlaps.related(drop, self._learned), *self._rewritten_by(drop)]
        return list({each.content: each for each in found}.values())

    def _suspects(self, drop: Drop, drops: Sequence[Drop]) -> list[Drop]:
        """Those whose rows it may have."""
        related = {each.content for each in self._overlaps.related(drop, drops)}
        others = [each for each in drops if each.content != drop.content]
        return [each for each in others if each.content in related or each.name == drop.name]

    def _returning(self, drop: Drop, other: Drop, earlier: Sequence[Drop]) -> tuple[float, float]:
        """Of the unlearned rows of each, the share that the other has too: the other's first."""
        theirs = self._overlaps.beyond(other, earlier)
        ours = self._overlaps.beyond(drop, earlier)
        return theirs.share_in(ours), ours.share_in(theirs)

    def _doubted_part(self, drop: Drop, earlier: Sequence[Drop]) -> Drop | None:
        """The largest quarantined drop whose rows it has, if it was those rows that failed the check."""
        failed = [each for each in self.manifest.waiting if each.implausible and each.rows and each.cause != "short"]
        within = [each for each in self._suspects(drop, failed) if self._returning(drop, each, earlier)[0] == 1]
        return max(within, key=lambda each: each.rows, default=None)

    def _kept_out(self, drop: Drop, earlier: Sequence[Drop]) -> Drop | None:
        """The drop as it waits or stays out, if it brings back rows that the user has taken out."""
        taken_out = [each for each in self.manifest.drops if each.state in ("set aside", "forgotten")]
        for other in self._suspects(drop, taken_out):
            if self._overlaps.is_sketched(other):
                theirs, ours = self._returning(drop, other, earlier)
                # Both may only have learned rows in common.
                is_shared = bool(self._overlaps.related(drop, [other])) and (not earlier or max(theirs, ours) >= 0.25)
                is_back = theirs == 1 or is_shared
            else:  # new options, or an earlier release, have left only its first row to know it by
                theirs = ours = float(other.first_row == drop.first_row)
                is_back = other.first_row in ("", drop.first_row)
            if not is_back:
                continue
            if other.state == "set aside":
                self.manifest = without_namesakes(self.manifest, [drop])
                return replace(drop, state="set aside", reason=other.reason)
            further = drop.rows - self._overlaps.rows(other)
            if other.name == drop.name and theirs == 1 and not earlier and 0 <= further < TELLING_ROWS:
                return replace(drop, state="repeated", reason="Its rows were forgotten, and it has hardly any others.")
            has = "has" if theirs else "may have"
            reason = f"It {has} rows of {printable(other.name)}, which was forgotten. Take those out of it."
            return replace(quarantined(drop, Fault("broken", reason)), stored=None if ours > 0.5 else drop.stored)
        return None

    def _cut_short(self, drop: Drop, new: Sequence[Drop]) -> Fault | None:
        """A rewrite that would take most of the learned rows away. Its fellow parts count with it."""
        olds = self._rewritten_by(drop)
        parts = (part for old in olds for part in (*self._rewritten[old.content], *self._overlaps.related(old, new)))
        now = sum({part.content: part.rows for part in parts}.values())
        before = sum(old.rows for old in olds)
        if before < 30 or now >= before * CUT or (now >= before * SHRUNK and not self._overlaps.is_within(drop, olds)):
            return None
        names = "it" if [old.name for old in olds] == [drop.name] else listed((old.name for old in olds), 3)
        return Fault("short", f"It seems to be cut short: it has {counted(now, 'row')}, where {names} had {before:,}.")
