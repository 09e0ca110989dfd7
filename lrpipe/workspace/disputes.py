"""When the gate holds a version, later drops say whether the world has changed or the held drops were at fault."""

from collections.abc import Sequence

from lrpipe.errors import listed
from lrpipe.fitting.scores import mean_deviance
from lrpipe.model.fitted import Fitted
from lrpipe.workspace.judge import WITNESSES, delivery_of
from lrpipe.workspace.manifest import Drop, Manifest
from lrpipe.workspace.session import Session
from lrpipe.workspace.trial import Fault

CLEARLY_BETTER = 0.9  # as a ratio of scores
LEAST_ROWS = 30  # for a score to count


def _ratio(session: Session, manifest: Manifest, drop: Drop, challenger: Fitted, live: Fitted) -> float:
    """Of the challenger's score on the drop to the live model's."""
    dataset = session.all_rows(manifest, drop)
    theirs, ours = (live.family.score(mean_deviance(each.linear, dataset, live.family)) for each in (challenger, live))
    return theirs / max(ours, 1e-150)


def has_lasted(session: Session, manifest: Manifest, new: Sequence[Drop], challenger: Fitted, live: Fitted) -> bool:
    """Whether enough of the drops that only the challenger has learned side with it."""
    siding = {delivery_of(drop) for drop in new if _ratio(session, manifest, drop, challenger, live) < 1}
    return len(siding) >= WITNESSES


def blamed_for_hold(session: Session, manifest: Manifest, later: Sequence[Drop]) -> dict[str, Fault]:
    """The drops that pulled the held version away, by content, if the later ones all side with the live version.

    Those are new to both models, so neither has an advantage on them.
    """
    version = session.before.held
    live = session.live
    later = [drop for drop in later if drop.rows]
    held = session.intact(version)
    if not (held and live and held.model.design.with_splines() == live.model.design.with_splines() == manifest.design):
        return {}
    if sum(drop.rows for drop in later) < LEAST_ROWS or held.record.shrunk:
        return {}
    if any(_ratio(session, manifest, drop, held.model, live.model) <= 1 for drop in later):
        return {}
    disputed = {drop.content for drop in held.record.drops} - {drop.content for drop in live.record.drops}
    suspects = [drop for drop in manifest.accepted if drop.content in disputed and drop.rows]
    ratios = [_ratio(session, manifest, drop, held.model, live.model) for drop in suspects]
    reason = f"It made version {held.record.version} worse, and {listed((d.name for d in later), 2)} bore that out."
    limit = max(CLEARLY_BETTER, min(ratios, default=0))
    return {drop.content: Fault("broken", reason) for drop, ratio in zip(suspects, ratios) if ratio <= limit}
