"""The data set for a single fit: its source, or a temporary store if the solver needs many passes."""

import contextlib
import itertools
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence

from lrpipe.compute.engine import Engine
from lrpipe.compute.memory import column_limit, memory_for_moments
from lrpipe.compute.temporary import temporary_folder
from lrpipe.data.copying import copy_of
from lrpipe.data.dataset import Dataset, Recast
from lrpipe.data.drop import StoredDrop
from lrpipe.data.pool import Pool
from lrpipe.data.source import SourceDataset
from lrpipe.data.store import Shuffle, check_disk, store_drops, stored_bytes
from lrpipe.data.stored import StoredDataset
from lrpipe.design.design import Design
from lrpipe.design.encoder import Tally
from lrpipe.design.knots import splines_from
from lrpipe.errors import InputError
from lrpipe.linalg.block import block_rows
from lrpipe.options.groups import Settings
from lrpipe.readers.parts import Part, Split

Drops = Sequence[Sequence[Part]]
COPIED_ROWS = 1_000_000


def plan_memory(engine: Engine, design: Design, levels: int, limit: int, folded: bool) -> None:
    """`levels` is a guess at how many the factors have."""
    width = design.layout.width
    engine.plan.plan_model(design.layout.numeric, levels, width * block_rows(width), limit, folded)


def _repays_copy(design: Design, parts: Sequence[Part], settings: Settings, engine: Engine) -> bool:
    """Whether several passes would parse text again, and there is a place for a copy instead."""
    rows = sum(part.rows for part in parts if part.is_text)
    if design.is_one_pass or rows < COPIED_ROWS or not engine.local:
        return False
    scratch = settings.resources.scratch
    return bool(scratch) or 4 * stored_bytes(design.layout, parts) < shutil.disk_usage(tempfile.gettempdir()).free


@contextlib.contextmanager
def gathered(
    design: Design, levels: int, open_drops: Callable[[Split | None], Drops], settings: Settings, engine: Engine
) -> Iterator[Dataset]:
    solver = settings.solving.solver
    folded = settings.solving.stochastic or settings.penalty.alpha == "auto"
    limit = column_limit(settings, folded)
    plan_memory(engine, design, levels, limit, folded)
    drops = open_drops(Split(settings.splitting.seed, 0.0) if folded else None)
    parts = list(itertools.chain(*drops))
    needs_moments = solver == "exact" or bool(design.smooths or design.absorbed)
    is_exact = needs_moments or (solver == "auto" and levels <= limit)
    if is_exact and not _repays_copy(design, parts, settings, engine):
        source = SourceDataset(design, engine, parts, limit)
        source.summarise()
        if needs_moments or source.moments.complete:
            yield source
            return
    with temporary_folder(settings.resources.scratch) as folder:
        engine.check_visible([folder], "--scratch")
        if settings.solving.stochastic:
            yield _shuffled(design, drops, limit, engine, folder)
        else:
            check_disk(stored_bytes(design.layout, parts), folder)
            yield copy_of(SourceDataset(design, engine, parts, limit), folder)


def with_knots(dataset: Dataset) -> Dataset:
    """The same rows, with the splines of their smooths placed by a sample."""
    design = dataset.design
    if not design.smooths or not dataset.moments.rows:
        return dataset
    design = design.with_splines(splines_from(design, dataset.pilot().block))
    plan_splines(dataset.engine, design, dataset.moments.basis.size, dataset.limit, folded=False)
    recast = Recast(dataset.nearest(), design)
    recast.tally = dataset.tally
    recast.sample = dataset.sample
    return recast


def plan_splines(engine: Engine, design: Design, columns: int, limit: int, folded: bool) -> None:
    """`columns` are those of the basis without the splines."""
    columns += design.splines.size
    if columns > limit:
        raise InputError(
            f"With its smooths the model has {columns:,} columns, which needs --memory "
            f"{memory_for_moments(columns, folded)}. Raise it, or use fewer smooths, knots or levels."
        )
    plan_memory(engine, design, columns - design.layout.numeric, limit, folded)


def _shuffled(design: Design, drops: Drops, limit: int, engine: Engine, folder: str) -> StoredDataset:
    jobs = [
        Shuffle(f"drop {i + 1}", f"{folder}/{i}", f"{folder}/runs-{i}", design.layout, parts, limit, durable=False)
        for i, parts in enumerate(drops)
    ]
    stored = []
    tallies = []
    for job, result in zip(jobs, store_drops(jobs, folder, engine)):
        if isinstance(result, InputError):
            raise result
        stored.append(StoredDrop(job.url, job.name, design.layout, result[0]))
        tallies.append(result[1])
    dataset = StoredDataset(Pool(design, engine, stored, limit))
    dataset.tally = Tally.sum(tallies)
    return dataset
