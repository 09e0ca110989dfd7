"""Checks each new drop before it is learned. Real change is noted; an implausible drop is quarantined."""

import math
import statistics
from collections.abc import Iterator, Sequence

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
from lrpipe.model.record import Record
from lrpipe.options.conflicts import needing_complete_moments
from lrpipe.workspace.manifest import Drop
from lrpipe.workspace.plan import admit
from lrpipe.workspace.update import Update

MAGNITUDE_LIMIT = 1.0  # on the move of a column's mean log10|x|
ERROR_LIMIT = 3.0  # on the live model's RMSE, as a multiple of its usual one
RECENT_DROPS = 12
LEAST_ROWS = 30


def screen(update: Update, drops: Sequence[Drop]) -> None:
    manifest, first_run = update.manifest, not update.before.versions
    known = {drop.content for drop in update.before.accepted}
    with progress.timed(update.seconds, "ingest"):
        # Drops that were accepted before come first, since the others are compared with them.
        for drop in sorted(drops, key=lambda drop: drop.content not in update.trusted):
            if drop.stored and not first_run and drop.content not in known:
                drop = _checked(update, drop)
            admit(manifest, drop)
            if drop.state == "quarantined":
                update.quarantined[drop.name] = drop.reason
            elif drop.content not in known:
                update.added.append(drop.name)


def _checked(update: Update, drop: Drop) -> Drop:
    trusted = drop.content in update.trusted
    reason = "" if trusted else _rescaled(update, drop)
    pool = update.pool_of([drop], [1.0])
    if update.reference and pool.counts.any():
        model, record = update.reference
        dataset = StoredDataset(pool, range(GROUPS))
        moments = dataset.moments
        rmse = math.sqrt(mean_deviance(model.linear, dataset))
        drop = replace(drop, arrival_rmse=rmse)
        if not trusted and not reason:
            reason = _too_wide(update, model, moments) or _misfit(
                update, model, record, rmse, pool.sample(TRAINING).block
            )
        if not reason and (changes := list(_changes(model, drop, moments))):
            progress.note(f"{printable(drop.name)}: {'; '.join(changes)}.")
    return replace(drop, state="quarantined", reason=reason, implausible=True) if reason else drop


def _rescaled(update: Update, drop: Drop) -> str:
    """A column whose size is unlike both its recent median and the last drop's, as after a change of units."""
    workspace, manifest = update.workspace, update.manifest
    recent = [workspace.stored(manifest, each).magnitudes() for each in manifest.accepted[-RECENT_DROPS:]]
    for name, magnitude in workspace.stored(manifest, drop).magnitudes().items():
        if earlier := [each[name] for each in recent if name in each]:
            move = min(magnitude - statistics.median(earlier), magnitude - earlier[-1], key=abs)
            if abs(move) > MAGNITUDE_LIMIT:
                size = f"{10 ** abs(move):,.0f} times {'larger' if move > 0 else 'smaller'}"
                return f"The values of {quoted(name)} are about {size} than in earlier drops. Check their unit."
    return ""


def _too_wide(update: Update, model: Fitted, moments: Moments) -> str:
    """So many new levels that the settings could no longer be met, which would block every later drop."""
    basis = model.linear.basis
    new = sum(int((found < 0).sum()) for found in moments.basis.labels.maps_to(basis.labels))
    if new and basis.size + new > update.limit and (option := needing_complete_moments(update.settings)):
        return f"It has {counted(new, 'new level')}, too many for {option} within --memory {update.settings.resources.memory}."
    return ""


def _misfit(update: Update, model: Fitted, record: Record, rmse: float, sample: Block) -> str:
    """The backstop: far larger errors than usual, on rows of a kind that the model has seen."""
    basis = model.linear.basis
    known = [each.rmse for each in (record.test, record.cross_validation) if each]
    known += [drop.arrival_rmse or 0.0 for drop in update.before.accepted[-1:] if drop.implausible]
    usual = max(model.rmse, 1e-6 * model.predictor.spread[basis.target], *known)
    if rmse <= ERROR_LIMIT * usual:
        return ""
    # New levels, first gaps and aliased terms that begin to vary explain an error without any fault in the drop.
    codes = sample.recoded(basis.labels).codes[:, : len(basis.layout.multipliers)]
    familiar = (codes >= 0).all(axis=1) & ~np.isnan(sample.values[:, np.flatnonzero(basis.indicators < 0)]).any(axis=1)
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
    design, p = model.design, model.predictor
    for j, variable in enumerate([*design.numeric, design.target]):
        if (
            p.spread[1 + j]
            and moments.observed[j]
            and abs(z := (moments.basis.shift[j] - p.shift[j]) / p.spread[1 + j]) > 3
        ):
            yield f"the mean of {variable.name} moved {z:+.1f} standard deviations"
    rates = {
        name: (count / drop.stored.rows, model.missing.get(name, 0) / model.rows)
        for name, count in drop.stored.missing.items()
    }
    if unlabelled := drop.stored.dropped.get(NO_TARGET, 0):
        rates[design.target.name] = (
            unlabelled / (unlabelled + drop.stored.rows),
            model.dropped.get(NO_TARGET, 0) / model.rows,
        )
    for name, (now, before) in rates.items():
        if now > before + 0.2:
            yield f"{name} is missing in {min(now, 1):.0%} of the rows, up from {before:.0%}"
    for f, found in enumerate(moments.basis.labels.maps_to(model.linear.basis.labels)):
        present = moments.tally[moments.basis.starts[f] - moments.basis.dense :][: len(found), 0] > 0
        if len(new := moments.basis.labels.lists[f].filter((found < 0) & present)):
            yield f"{design.factors[f].name} has {counted(len(new), 'new level')} ({listed(new, 3)})"
