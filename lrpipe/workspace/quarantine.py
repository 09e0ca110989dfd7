"""Decides what becomes of each new drop: it is learned, perhaps in place of others; it is a repeat; or it waits."""

from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from lrpipe.compute import progress
from lrpipe.errors import counted
from lrpipe.readers.files import name_order
from lrpipe.workspace.admission import admit
from lrpipe.workspace.disputes import blamed_for_hold
from lrpipe.workspace.hearing import Hearing
from lrpipe.workspace.history import restored
from lrpipe.workspace.judge import Judge, quarantined
from lrpipe.workspace.manifest import SUPERSEDED, Drop, Manifest
from lrpipe.workspace.order import discounts_of
from lrpipe.workspace.overlaps import Overlaps
from lrpipe.workspace.plan import Plan
from lrpipe.workspace.selection import Selector
from lrpipe.workspace.session import Session
from lrpipe.workspace.trial import Fault


def check_drops(session: Session, plan: Plan) -> Plan:
    """The plan with its arrivals in the manifest. It has new ones if a rewrite has left other files' rows unlearned."""
    arrived = [arrival.drop for arrival in plan.arrivals]
    manifest = plan.manifest.with_drops(arrived, last=True)
    undecided = {drop.content for drop in arrived} | (plan.approved - plan.decided)
    known = {drop.content for drop in session.before.learned}
    new = [drop for drop in manifest.accepted if drop.content in undecided and drop.content not in known]
    new.sort(key=lambda drop: (drop.content not in plan.approved, name_order(drop.name)))
    # Until a new drop is taken, it is in the manifest as quarantined with no reason.
    manifest = manifest.with_drops(replace(drop, state="quarantined") for drop in new)
    plan = replace(plan, manifest=manifest, arrivals=[], decided=plan.decided | undecided)
    may_clear_up = plan.vanished and any(drop.cause == "overlap" for drop in manifest.waiting)
    if not (new or may_clear_up or (session.request.forget and manifest.waiting)):
        return plan
    with progress.timed(session.seconds, "ingest"):
        plan = _decided(session, plan, new)
        if not plan.gated:
            return plan
        contents = {drop.content for drop in new}
        later = [drop for drop in plan.manifest.accepted if drop.content in contents]
        manifest = _taken_back(session, plan.manifest, blamed_for_hold(session, plan.manifest, later))
        return replace(plan, manifest=_taken_back(session, manifest, _starving(session, manifest, contents)))


def _decided(session: Session, plan: Plan, new: Sequence[Drop]) -> Plan:
    overlaps = _overlaps(session, plan)
    if not plan.manifest.versions:  # a first run has nothing to compare with
        return admit(plan, new, overlaps)[0]
    judge = Judge(session, plan.manifest, overlaps)

    def hearing_of(drops: Sequence[Drop]) -> Hearing:
        return Hearing(plan.manifest, judge, overlaps, Selector(plan, overlaps).rewritten(drops))

    hearing = hearing_of(new)
    hearing.hear(new, plan.approved)
    hearing.keep_out([drop for drop in plan.manifest.waiting if drop.cause == "overlap" and drop.stored])
    plan = replace(plan, manifest=hearing.manifest, gated=plan.gated and not hearing.has_found_lasting_change)
    plan, have_rows_left = admit(plan, hearing.passed, overlaps)
    doubtful = [drop for drop in plan.manifest.waiting if drop.cause in ("unlike", "change") and drop.stored]
    have_rows_left |= not plan.manifest.forgotten.isdisjoint(drop.content for drop in session.before.learned)
    if doubtful and have_rows_left:  # what they differed from may be gone
        hearing = hearing_of(doubtful)
        hearing.rehear(doubtful)
        plan = admit(plan, hearing.passed, overlaps)[0]
    return plan


def _overlaps(session: Session, plan: Plan) -> Overlaps:
    """Of the drops that may yet be taken, with each other and with all whose rows could come again."""
    drops = [drop for drop in plan.manifest.drops if drop.state not in SUPERSEDED or drop.content in plan.holders]
    candidates = {drop.content: drop for drop in drops if drop.state == "quarantined" and drop.stored}
    others = [drop for drop in drops if drop.content not in candidates]
    return Overlaps(session.workspace, plan.manifest, list(candidates.values()), others)


def _starving(session: Session, manifest: Manifest, new: Collection[str]) -> dict[str, Fault]:
    """The new drops in a window with too few rows for any model, so that there would be none for the gate to hold."""
    if not (session.live and session.settings.retraining.window):
        return {}
    live = session.live.model
    window = discounts_of(manifest, session.settings)
    rows = sum(sum(drop.stored.groups[:-1]) for drop in manifest.accepted if drop.stored and drop.content in window)
    if rows >= min(len(live.coefficients), live.rows / 10):
        return {}
    fault = Fault("short", f"With it, --window would hold {counted(rows, 'row')} in place of {live.rows:,}.")
    return {content: fault for content in new if content in window}


def _taken_back(session: Session, manifest: Manifest, faults: Mapping[str, Fault]) -> Manifest:
    """With these accepted drops in quarantine, and the live model's drops that they had replaced back in place."""
    if not (faults and session.live):
        return manifest
    learned = {drop.content for drop in session.live.record.drops}
    replaced = [drop for drop in manifest.drops if drop.state == "replaced" and drop.content in learned]
    manifest = manifest.with_drops(restored(drop) for drop in replaced if faults.keys() & drop.successors)
    return manifest.with_drops(
        quarantined(drop, faults[drop.content]) for drop in manifest.drops if drop.content in faults
    )
