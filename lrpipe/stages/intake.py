"""Reads and stores the files that have arrived. One that cannot be read does not hold up the others."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from lrpipe.model.design import needs_of
from lrpipe.runtime import progress
from lrpipe.runtime.errors import InputError
from lrpipe.runtime.settings import SHAPES_ROWS
from lrpipe.sources.dataset import design_for, open_each
from lrpipe.sources.source import Split
from lrpipe.stages.discover import Arrival
from lrpipe.stages.ingest import part_maker, plan_memory, store_drops
from lrpipe.stages.output import write_bad_rows
from lrpipe.stages.shuffle import Shuffle
from lrpipe.stages.update import Update, digest
from lrpipe.store.drop import Contents
from lrpipe.store.manifest import Drop


def take_in(update: Update, arrivals: Sequence[Arrival], attended: bool) -> list[Drop]:
    """The new drops, not yet checked. If someone is `attended` and no file can be read, that is an error."""
    if not arrivals:
        return []
    with progress.timed(update.seconds, "ingest"):
        _plan(update, arrivals)
        drops = [Drop(file.name, content, "accepted") for file, content in arrivals]
        results: dict[Drop, Contents | InputError | None] = {
            drop: update.workspace.finished(update.manifest, drop) for drop in drops
        }
        results |= _store(update, {drop: file for drop, (file, _) in zip(drops, arrivals) if results[drop] is None})
    taken, errors = [], []
    for (file, content), (drop, result) in zip(arrivals, results.items()):
        if not file.unchanged():
            update.workspace.unfinish(update.manifest, drop)
            del update.manifest.files[file.name]
            result = InputError(f"{file.shown} changed while it was being read. It waits for the next run.")
            progress.note(str(result))
        elif isinstance(result, InputError):
            taken.append(replace(drop, state="quarantined", reason=str(result)))
        else:
            taken.append(replace(drop, stored=result))
        if isinstance(result, InputError):
            if content in update.trusted:
                raise result
            errors.append(result)
    readable = any(drop.stored for drop in taken)
    if not readable and (not update.manifest.accepted or (attended and taken)):
        raise errors[0]
    return taken


def _plan(update: Update, arrivals: Sequence[Arrival]) -> None:
    manifest, levels = update.manifest, 0
    if manifest.design is None:
        manifest.design, levels = design_for([file for file, _ in arrivals], update.settings)
        manifest.encoding = digest(manifest.design, update.settings.subset(SHAPES_ROWS))[:8]
    elif update.live:
        levels = sum(map(len, update.live[0].predictor.labels))
    plan_memory(update.engine, manifest.design, levels, update.limit)


def _store(update: Update, files: dict[Drop, Any]) -> dict[Drop, Contents | InputError]:
    design, settings, workspace = update.design, update.settings, update.workspace
    use = part_maker(design, Split(settings.seed, settings.test_size))
    wanted = [name for name, _ in needs_of(design.variables)]
    profiled = [name for name, kind in needs_of([design.target, *design.features]) if kind == "number"]
    results: dict[Drop, Contents | InputError] = {}
    jobs = {}
    for drop, parts in zip(files, open_each(list(files.values()), wanted, settings, use, update.engine, tolerant=True)):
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
