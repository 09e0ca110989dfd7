"""Reads and stores the files that have arrived. One that cannot be read does not hold up the others."""

from collections.abc import Sequence

from msgspec.structs import replace

from lrpipe.model.design import needs_of
from lrpipe.runtime import progress
from lrpipe.runtime.errors import InputError
from lrpipe.runtime.settings import SHAPES_ROWS
from lrpipe.sources.dataset import design_for, parts_by_origin
from lrpipe.sources.files import File
from lrpipe.sources.parts import Split
from lrpipe.stages.budget import plan_memory
from lrpipe.stages.discover import Arrival
from lrpipe.stages.ingest import Shuffle, store_drops
from lrpipe.stages.output import write_bad_rows
from lrpipe.stages.update import Update, digest
from lrpipe.store.drop import Contents
from lrpipe.store.manifest import Drop


def take_in(update: Update, arrivals: Sequence[Arrival], attended: bool) -> list[Drop]:
    """The new drops, not yet checked. It is an error if none can be read and the run is `attended`."""
    if not arrivals:
        return []
    files = {update.trusted.get(content, Drop(file.name, content, "accepted")): file for file, content in arrivals}
    with progress.timed(update.seconds, "ingest"):
        _plan(update, files)
        finished = {drop: update.workspace.finished(update.manifest, drop) for drop in files}
        fresh = _store(update, {drop: file for drop, file in files.items() if finished[drop] is None})
    taken, errors = [], []
    for drop, file in files.items():
        result = finished[drop] or fresh[drop]
        if not file.unchanged():
            update.workspace.unfinish(update.manifest, drop)
            del update.manifest.files[file.name]
            errors.append(InputError(f"{file.shown} changed while it was being read. It waits for the next run."))
            progress.note(str(errors[-1]))
        elif isinstance(result, InputError):
            errors.append(result)
            taken.append(replace(drop, state="quarantined", reason=str(result)))
        else:
            taken.append(replace(drop, stored=result))
            continue
        if drop.content in update.trusted:
            raise errors[-1]
    if not any(drop.stored for drop in taken) and (not update.manifest.accepted or (attended and taken)):
        raise errors[0]
    return taken


def _plan(update: Update, files: dict[Drop, File]) -> None:
    manifest, levels = update.manifest, 0
    if manifest.design is None:  # drops that are already accepted decide, and all must go on fitting
        accepted = [file for drop, file in files.items() if drop.content in update.trusted]
        manifest.design, levels = design_for(accepted or list(files.values()), update.settings, bool(accepted))
    elif update.live:
        levels = sum(map(len, update.live[0].predictor.labels))
    manifest.encoding = manifest.encoding or digest(manifest.design, update.settings.subset(SHAPES_ROWS))[:8]
    plan_memory(update.engine, manifest.design, levels, update.limit, folded=True)


def _store(update: Update, files: dict[Drop, File]) -> dict[Drop, Contents | InputError]:
    design, settings, workspace = update.design, update.settings, update.workspace
    split = Split(settings.seed, settings.test_size)
    profiled = [name for name, kind in needs_of([design.target, *design.features]) if kind == "number"]
    results: dict[Drop, Contents | InputError] = {}
    jobs = {}
    for drop, parts in zip(files, parts_by_origin(list(files.values()), design, settings, update.engine, split)):
        if isinstance(parts, InputError):
            results[drop] = parts
        else:
            url, scratch = workspace.drop_url(update.manifest, drop), f"{workspace.scratch}/{drop.content}"
            jobs[drop] = Shuffle(drop.name, url, scratch, design.layout, parts, update.limit, profiled)
    for drop, result in zip(jobs, store_drops(list(jobs.values()), workspace.url, update.engine)):
        results[drop] = result if isinstance(result, InputError) else result[0]
        if not isinstance(result, InputError):
            write_bad_rows(result[1], f"{jobs[drop].url}/bad-rows.csv")
    return results
