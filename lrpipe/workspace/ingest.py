"""Reads and stores the files that have arrived. One that cannot be read does not hold up the others."""

import functools
from collections.abc import Sequence

from msgspec.structs import replace

from lrpipe.compute import progress
from lrpipe.data.drop import Contents
from lrpipe.data.gathering import plan_memory
from lrpipe.data.store import Shuffle, store_drops
from lrpipe.design.design import needs_of
from lrpipe.design.encoder import Tally
from lrpipe.errors import InputError
from lrpipe.model.output import write_bad_rows
from lrpipe.options.groups import SHAPES_ROWS
from lrpipe.readers.files import File
from lrpipe.readers.origins import parts_by_origin
from lrpipe.readers.parts import FirstRow, Split, keyed, side_key
from lrpipe.readers.types.guesses import NO_GUESSES
from lrpipe.readers.types.planner import Plan, with_plan
from lrpipe.workspace.manifest import Drop
from lrpipe.workspace.plan import Arrival
from lrpipe.workspace.update import Update, digest

Result = tuple[Drop, Contents | InputError]


def take_in(update: Update, arrivals: Sequence[Arrival], attended: bool) -> list[Drop]:
    """The new drops, not yet checked. It is an error if none can be read and the run is `attended`."""
    if not arrivals:
        return []
    files = {update.trusted.get(content, Drop(file.name, content, "accepted")): file for file, content in arrivals}
    with progress.timed(update.seconds, "ingest"):
        results = _design_and_store(update, files)
    taken, errors = [], []
    for file, (drop, result) in zip(files.values(), results):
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


def _design_and_store(update: Update, files: dict[Drop, File]) -> list[Result]:
    if (design := update.manifest.design) is not None:
        levels = sum(map(len, update.live[0].predictor.labels)) if update.live else 0
        return _store(update, files, Plan(design, levels, NO_GUESSES))
    # Drops that are already accepted decide the design, and all must go on fitting it.
    accepted = [file for drop, file in files.items() if drop.content in update.trusted]
    if not accepted:
        return with_plan(
            list(files.values()), update.settings, update.engine, functools.partial(_redesign, update, files)
        )
    old = {drop: file for drop, file in files.items() if file in accepted}
    results = with_plan(accepted, update.settings, update.engine, functools.partial(_redesign, update, old), True)
    new = {drop: file for drop, file in files.items() if drop not in old}
    by_content = {result[0].content: result for result in results + (_design_and_store(update, new) if new else [])}
    return [by_content[drop.content] for drop in files]


def _redesign(update: Update, files: dict[Drop, File], plan: Plan) -> list[Result]:
    update.manifest.design = plan.design
    update.manifest.encoding = ""
    return _store(update, files, plan)


def _store(update: Update, files: dict[Drop, File], plan: Plan) -> list[Result]:
    design, settings, workspace, manifest = plan.design, update.settings, update.workspace, update.manifest
    manifest.encoding = (
        manifest.encoding
        or digest(design, {name: value for name, value in settings.options().items() if name in SHAPES_ROWS})[:8]
    )
    plan_memory(update.engine, design, plan.levels, update.limit, folded=True)
    split = Split(settings.splitting.seed, settings.splitting.test_size)
    profiled = list(
        dict.fromkeys(n for n, kind in needs_of([design.target, *design.features]) if kind in ("number", "exact"))
    )
    opened = parts_by_origin(list(files.values()), design, settings.reading, update.engine, split, plan.guesses)
    names = {drop.name for drop in files}
    taken = {drop.first_row for drop in [*manifest.drops, *update.trusted.values()] if drop.name not in names}
    drops, results, jobs = [], dict[Drop, Contents | InputError](), {}
    for drop, parts in zip(files, opened):
        if isinstance(parts, InputError):
            results[drop] = parts
        else:
            drop = _with_sides(update, drop, parts[0].opening if parts else FirstRow(), taken)
            # An interrupted run may have stored it, but what it saw of the levels is gone.
            if not (plan.guesses.counted or plan.guesses.plain) and (finished := workspace.finished(manifest, drop)):
                results[drop] = finished
            else:
                url, scratch = workspace.drop_url(manifest, drop), f"{workspace.scratch}/{drop.content}"
                workspace.unfinish(manifest, drop)
                jobs[drop] = Shuffle(
                    drop.name, url, scratch, design.layout, keyed(parts, drop.side_key), update.limit, profiled
                )
        drops.append(drop)
    stored = dict(zip(jobs, store_drops(list(jobs.values()), workspace.url, update.engine)))
    plan.guesses.check_levels(Tally.sum(each[1] for each in stored.values() if not isinstance(each, InputError)))
    for drop, result in stored.items():
        results[drop] = result if isinstance(result, InputError) else result[0]
        if not isinstance(result, InputError):
            write_bad_rows(result[1], f"{jobs[drop].url}/bad-rows.csv")
    return [(drop, results[drop]) for drop in drops]


def _with_sides(update: Update, drop: Drop, opening: FirstRow, taken: set[str]) -> Drop:
    """A file that has grown, or is read again, keeps its rows' sides. Any other gets sides of its own."""
    earlier = update.trusted.get(drop.content) or next(
        (each for each in update.before.drops if each.name == drop.name and each.stored), None
    )
    key = side_key(opening, drop.name, taken)
    if earlier and earlier.first_row in ("", opening.digest):
        key = earlier.side_key
    return replace(drop, first_row=opening.digest, side_key=key)
