"""Enters a selection in the manifest: the drops that are taken, and those that they make needless."""

from collections.abc import Sequence

from msgspec.structs import replace

from lrpipe.errors import listed, printable
from lrpipe.workspace.judge import quarantined
from lrpipe.workspace.manifest import SUPERSEDED, Drop, Manifest, State
from lrpipe.workspace.overlaps import Overlaps
from lrpipe.workspace.plan import Arrival, Plan
from lrpipe.workspace.selection import Selector
from lrpipe.workspace.trial import Fault


def admit(plan: Plan, passed: Sequence[Drop], overlaps: Overlaps) -> tuple[Plan, bool]:
    """Take what can be taken of these drops and of those that overlapped before. Says whether rows have left."""
    manifest = plan.manifest
    contents = {drop.content for drop in passed}
    unclear = [drop for drop in manifest.waiting if drop.cause == "overlap" and drop.content not in contents]
    candidates = [*(drop for drop in unclear if drop.stored), *passed]
    selection = Selector(plan, overlaps).select(candidates)
    olds = [old for old in manifest.learned if old.content in selection.replaced]
    by_content = {drop.content: drop for drop in candidates}
    repeats = [_superseded(by_content[content], "repeated", holders) for content, holders in selection.repeated.items()]
    waiting = [_overlapping(by_content[content], reason) for content, reason in selection.unclear.items()]
    waiting += [quarantined(by_content[content], Fault("broken", why)) for content, why in selection.revised.items()]
    names = {drop.name for drop in selection.taken if drop.content in plan.approved}
    pardoned = [drop for drop in manifest.drops if drop.state == "forgotten" and drop.name in names]
    manifest = manifest.with_drops([*repeats, *waiting]).without(pardoned)
    taken = [_accepted(drop, manifest.next_version) for drop in selection.taken]
    plan = replace(plan, manifest=without_namesakes(manifest.with_drops(taken, last=True), passed))
    have_rows_left = False
    for old in olds:
        successors = selection.replaced[old.content]
        is_whole = overlaps.is_extended(old, successors)
        is_guess = not is_whole and all(old.name != new.name for new in successors)
        replaced = replace(_superseded(old, "replaced", successors), kept=is_guess)
        plan = _rehoused(replace(plan, manifest=plan.manifest.with_drops([replaced])), replaced, is_whole, overlaps)
        have_rows_left |= not is_whole
    return plan, have_rows_left


def without_namesakes(manifest: Manifest, drops: Sequence[Drop]) -> Manifest:
    """What waited under the names of these drops is no longer in those files."""
    now = {drop.name: drop.content for drop in drops}
    stale = [each for each in manifest.waiting if now.get(each.name, each.content) != each.content]
    return manifest.with_drops(replace(each, state="replaced", successors=(now[each.name],)) for each in stale)


def _accepted(drop: Drop, version: int) -> Drop:
    return replace(drop, state="accepted", reason="", cause="", witnesses=(), successors=(), kept=False, since=version)


def _overlapping(drop: Drop, reason: str) -> Drop:
    return replace(drop, state="quarantined", cause="overlap", reason=reason, implausible=False)


def _superseded(drop: Drop, state: State, successors: Sequence[Drop]) -> Drop:
    names = listed((each.name for each in successors), 3)
    reason = f"Replaced by {names}." if state == "replaced" else f"Its rows are in {names}."
    return replace(drop, state=state, cause="", reason=reason, successors=tuple(each.content for each in successors))


def _rehoused(plan: Plan, old: Drop, is_whole: bool, overlaps: Overlaps) -> Plan:
    """Files that were passed over because `old` had their rows may now be the only ones that do."""
    manifest = plan.manifest
    arrivals = list(plan.arrivals)
    for drop in (drop for drop in plan.manifest.drops if drop.state in SUPERSEDED and old.content in drop.successors):
        holders = [each for each in manifest.learned if each.content in (*drop.successors, *old.successors)]
        file = plan.holders.get(drop.content)
        if is_whole or not file or overlaps.is_within(drop, holders):
            manifest = manifest.with_drops([_superseded(drop, drop.state, holders)])
        elif overlaps.features_return(drop, holders):
            reason = (
                f"It has the rows that {printable(old.name)} had before it was rewritten, so it may be an old copy."
            )
            manifest = manifest.with_drops([quarantined(drop, Fault("broken", reason))])
        else:
            arrivals.append(Arrival(file, Drop(file.name, drop.content, "accepted")))
    return replace(plan, manifest=manifest, arrivals=arrivals)
