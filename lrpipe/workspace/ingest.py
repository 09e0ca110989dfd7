"""Reads, shuffles and stores the files that have arrived. One that cannot be read does not hold up the others."""

from functools import partial

from msgspec.structs import replace

from lrpipe.compute import progress
from lrpipe.data.drop import Contents
from lrpipe.data.gathering import plan_memory
from lrpipe.data.store import Shuffle, store_drops
from lrpipe.data.summaries import with_design
from lrpipe.design.design import needs_of
from lrpipe.design.encoder import Tally
from lrpipe.errors import DeniedInput, InputError, message_of
from lrpipe.model.output import write_bad_rows
from lrpipe.options.groups import SHAPES_ROWS
from lrpipe.readers.origins import parts_by_origin
from lrpipe.readers.parts import FirstRow, Split, keyed, side_key
from lrpipe.readers.types import planner
from lrpipe.readers.types.guesses import NO_GUESSES
from lrpipe.workspace.folder import digest
from lrpipe.workspace.manifest import Drop, Manifest, Seen
from lrpipe.workspace.plan import Arrival, Plan
from lrpipe.workspace.session import Session

UNREAD = Seen(-1, "", "")  # so that the next run opens the file again
Results = dict[str, tuple[Drop, Contents | InputError]]  # by content


def ingest(session: Session, plan: Plan) -> Plan:
    """The plan with its design settled, and each arrival stored or else quarantined.

    An approved file that cannot be read is an error. So is having none that can, in `run` or with no other drop.
    """
    if not plan.arrivals:
        return plan
    with progress.timed(session.seconds, "ingest"):
        manifest, results = _design_and_store(session, plan, plan.arrivals)
    files = dict(manifest.files)
    arrivals = []
    errors = []
    for arrival in plan.arrivals:
        drop, result = results[arrival.drop.content]
        if not arrival.file.unchanged():
            session.workspace.unfinish(manifest, drop)
            files[arrival.file.name] = UNREAD
            result = InputError(f"{arrival.file.shown} changed while it was being read. It waits for the next run.")
            progress.note(message_of(result))
        elif isinstance(result, InputError):
            if isinstance(result, DeniedInput):
                files[arrival.file.name] = UNREAD
            arrivals.append(
                replace(arrival, drop=replace(drop, state="quarantined", reason=message_of(result), cause=""))
            )
        else:
            arrivals.append(replace(arrival, drop=replace(drop, stored=result, period=result.period)))
        if isinstance(result, InputError):
            if arrival.drop.content in plan.approved:
                raise result
            errors.append(result)
    known = {drop.content for drop in session.before.drops}
    attended = session.request.data is not None and any(each.drop.content not in known for each in arrivals)
    if len(errors) == len(plan.arrivals) and (not manifest.learned or attended):
        raise errors[0]
    return replace(plan, manifest=replace(manifest, files=files), arrivals=arrivals)


def _design_and_store(session: Session, plan: Plan, arrivals: list[Arrival]) -> tuple[Manifest, Results]:
    if plan.manifest.design is not None:
        levels = sum(map(len, session.live.model.predictor.labels)) if session.live else 0
        return _store(session, plan, arrivals, planner.Proposal(plan.manifest.design, levels, NO_GUESSES))
    # Drops that are already accepted decide the design, and all must go on fitting it.
    approved = [arrival for arrival in arrivals if arrival.drop.content in plan.approved]
    deciding = approved or arrivals
    files = [arrival.file for arrival in deciding]
    store = partial(_store, session, plan, deciding)
    manifest, results = with_design(files, session.settings, session.engine, store, unanimous=bool(approved))
    others = [arrival for arrival in arrivals if arrival.drop.content not in results]
    if others:
        results |= _design_and_store(session, replace(plan, manifest=manifest), others)[1]
    return manifest, results


def _store(
    session: Session, plan: Plan, arrivals: list[Arrival], proposal: planner.Proposal
) -> tuple[Manifest, Results]:
    workspace = session.workspace
    engine = session.engine
    settings = session.settings
    design = proposal.design
    guesses = proposal.guesses
    options = {name: value for name, value in settings.options().items() if name in SHAPES_ROWS}
    manifest = replace(plan.manifest, design=design, encoding=plan.manifest.encoding or digest(design, options)[:8])
    plan_memory(engine, design, proposal.levels, session.limit, folded=True)
    split = Split(settings.splitting.seed, settings.splitting.test_size)
    needs = needs_of([design.target, *design.features, *filter(None, [design.weights])])
    profiled = list(dict.fromkeys(name for name, kind in needs if kind in ("number", "exact")))
    opened = parts_by_origin([arrival.file for arrival in arrivals], design, settings.reading, engine, split, guesses)
    names = {arrival.drop.name for arrival in arrivals}
    known = [*manifest.drops, *(arrival.drop for arrival in plan.arrivals if arrival.drop.content in plan.approved)]
    first_rows = {drop.first_row for drop in known if drop.name not in names}
    results: Results = {}
    jobs = {}
    for arrival, parts in zip(arrivals, opened):
        if isinstance(parts, InputError):
            results[arrival.drop.content] = arrival.drop, parts
            continue
        opening = parts[0].opening if parts else FirstRow()
        drop = _with_sides(plan, arrival.drop, opening, first_rows)
        # An interrupted run may have stored it, but what it saw of the levels is gone.
        finished = None if guesses.counted or guesses.plain else workspace.finished(manifest, drop)
        if finished:
            results[drop.content] = drop, finished
            continue
        workspace.unfinish(manifest, drop)
        url = workspace.drop_url(manifest, drop)
        scratch = f"{workspace.scratch}/{drop.content}"
        parts = keyed(parts, drop.side_key)
        time = design.time.expr if design.time else None
        sketch_url = workspace.sketch_url(manifest, drop)
        jobs[drop] = Shuffle(drop.name, url, scratch, design.layout, parts, session.limit, profiled, time, sketch_url)
    tallies = {}
    for drop, stored in zip(jobs, store_drops(list(jobs.values()), workspace.url, engine)):
        results[drop.content] = drop, stored if isinstance(stored, InputError) else stored[0]
        if not isinstance(stored, InputError):
            tallies[jobs[drop].url] = stored[1]
    guesses.check_levels(Tally.sum(tallies.values()))
    for url, tally in tallies.items():
        write_bad_rows(tally, f"{url}/bad-rows.csv")
    return manifest, results


def _with_sides(plan: Plan, drop: Drop, opening: FirstRow, first_rows: set[str]) -> Drop:
    """A file that has grown, or is read again, keeps its rows' sides. Any other gets sides of its own."""
    namesakes = (each for each in plan.manifest.learned if each.name == drop.name)
    earlier = drop if drop.content in plan.approved else next(namesakes, None)
    key = side_key(opening, drop.name, first_rows)
    if earlier and earlier.first_row in ("", opening.digest):
        key = earlier.side_key
    return replace(drop, first_row=opening.digest, side_key=key)
