"""Checks each new drop before it is learned. Real change is noted; an implausible drop is quarantined."""

import math
import statistics
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from lrpipe.compute import progress
from lrpipe.data.pool import TRAINING
from lrpipe.data.stored import StoredDataset
from lrpipe.design.encoder import NO_TARGET
from lrpipe.errors import counted, listed, printable, quoted
from lrpipe.fitting.scores import ErrorsOf, mean_deviance
from lrpipe.kernels.sampling import GROUPS
from lrpipe.linalg.block import Block
from lrpipe.linalg.moments import Moments
from lrpipe.model.fitted import Fitted
from lrpipe.options.conflicts import needing_complete_moments
from lrpipe.workspace.folder import Published, Workspace
from lrpipe.workspace.manifest import Drop, Manifest
from lrpipe.workspace.plan import Arrival, Plan, admit
from lrpipe.workspace.session import Session

MAGNITUDE_LIMIT = 1.0  # on the move of a column's mean log10|x|
ERROR_LIMIT = 3.0  # on the live model's RMSE, as a multiple of its usual one
RECENT_DROPS = 12
LEAST_ROWS = 30  # for an RMSE to count


def check_drops(session: Session, plan: Plan) -> Plan:
    """The plan with its stored arrivals in the manifest, as accepted or quarantined."""
    manifest = plan.manifest
    known = {drop.content for drop in session.before.accepted}
    added = list(plan.added)
    quarantined = {}
    # Approved drops come first, since the others are compared with them.
    for arrival in sorted(plan.arrivals, key=lambda arrival: not arrival.approved):
        drop = arrival.drop
        if drop.stored and manifest.versions and drop.content not in known:
            with progress.timed(session.seconds, "ingest"):
                drop = _judged(session, manifest, arrival)
        manifest = admit(manifest, drop)
        if drop.state == "quarantined":
            quarantined[drop.name] = drop.reason
        elif drop.content not in known:
            added.append(drop.name)
    return replace(plan, manifest=manifest, arrivals=[], added=added, quarantined=quarantined)


def _judged(session: Session, manifest: Manifest, arrival: Arrival) -> Drop:
    reference = session.reference(manifest)
    drop = arrival.drop
    reason = "" if arrival.approved else _rescaled(session.workspace, manifest, drop)
    if reference and drop.rows:
        model = reference.model
        pool = session.pool(admit(manifest, drop), {drop.content: 1.0})
        dataset = StoredDataset(pool, range(GROUPS))
        rmse = math.sqrt(mean_deviance(model.linear, dataset))
        drop = replace(drop, arrival_rmse=rmse)
        if not arrival.approved:
            reason = reason or _too_wide(session, model, dataset.moments)
            reason = reason or _misfit(session.before, reference, rmse, pool.sample(TRAINING).block)
        changes = [] if reason else list(_changes(model, drop, dataset.moments))
        if changes:
            progress.note(f"{printable(drop.name)}: {'; '.join(changes)}.")
    return replace(drop, state="quarantined", reason=reason, implausible=True) if reason else drop


def _rescaled(workspace: Workspace, manifest: Manifest, drop: Drop) -> str:
    """A column whose size is unlike both its recent median and the last drop's, as after a change of units."""
    recent = [workspace.stored(manifest, each).magnitudes() for each in manifest.accepted[-RECENT_DROPS:]]
    for name, magnitude in workspace.stored(manifest, drop).magnitudes().items():
        if earlier := [each[name] for each in recent if name in each]:
            move = min(magnitude - statistics.median(earlier), magnitude - earlier[-1], key=abs)
            if abs(move) > MAGNITUDE_LIMIT:
                size = f"{10 ** abs(move):,.0f} times {'larger' if move > 0 else 'smaller'}"
                return f"The values of {quoted(name)} are about {size} than in earlier drops. Check their unit."
    return ""


def _too_wide(session: Session, model: Fitted, moments: Moments) -> str:
    """So many new levels that the settings could no longer be met, which would block every later drop."""
    basis = model.linear.basis
    new = sum(int((found < 0).sum()) for found in moments.basis.labels.maps_to(basis.labels))
    option = needing_complete_moments(session.settings)
    if new and option and basis.size + new > session.limit:
        memory = session.settings.resources.memory
        return f"It has {counted(new, 'new level')}, too many for {option} within --memory {memory}."
    return ""


def _misfit(before: Manifest, reference: Published, rmse: float, sample: Block) -> str:
    """The backstop: far larger errors than usual, on rows of a kind that the model has seen."""
    model = reference.model
    record = reference.record
    basis = model.linear.basis
    known = [each.rmse for each in (record.test, record.cross_validation) if each]
    known += [drop.arrival_rmse or 0.0 for drop in before.accepted[-1:] if drop.implausible]
    usual = max(model.rmse, 1e-6 * model.predictor.spread[basis.target], *known)
    if rmse <= ERROR_LIMIT * usual:
        return ""
    # New levels, first missing values and aliased terms that begin to vary explain an error in a sound drop.
    codes = sample.recoded(basis.labels).codes[:, : len(basis.layout.multipliers)]  # (rows, factors)
    never_missing = sample.values[:, np.flatnonzero(basis.indicators < 0)]  # (rows, numbers without an indicator)
    familiar = (codes >= 0).all(axis=1) & ~np.isnan(never_missing).any(axis=1)  # (rows,)
    for j in np.flatnonzero(np.array(model.predictor.low[:-1]) == model.predictor.high[:-1]):
        familiar &= ~(np.abs(sample.values[:, j] - model.predictor.low[j]) > 0)
    if familiar.sum() < LEAST_ROWS:
        return ""
    if not familiar.all():
        rows = sample.take(np.flatnonzero(familiar))
        rmse = ErrorsOf(model.linear, model.design.family).of(rows).scores().rmse
    if rmse <= ERROR_LIMIT * usual:
        return ""
    return f"The live model's RMSE on it is {rmse:.4g}, against {usual:.4g} as a rule."


def _changes(model: Fitted, drop: Drop, moments: Moments) -> Iterator[str]:
    assert drop.stored is not None
    design = model.design
    predictor = model.predictor
    for j, variable in enumerate([*design.numeric, design.target]):
        if predictor.spread[1 + j] and moments.observed[j]:
            move = (moments.basis.shift[j] - predictor.shift[j]) / predictor.spread[1 + j]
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
