"""One model from all rows, at once: no workspace, and no held-out rows."""

import contextlib
import functools
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lrpipe.model.design import Design, needs_of
from lrpipe.model.encoder import Tally
from lrpipe.model.fitted import Fitted
from lrpipe.numerics.arrays import Array
from lrpipe.numerics.block import Block, Layout
from lrpipe.numerics.moments import Moments
from lrpipe.numerics.sampling import FOLDS
from lrpipe.runtime import paths, progress
from lrpipe.runtime.engine import Engine
from lrpipe.runtime.errors import InputError
from lrpipe.runtime.settings import Settings
from lrpipe.solvers.passes import Rows, bundled, merge_groups, summarise_blocks
from lrpipe.sources.dataset import design_for, open_each
from lrpipe.sources.source import EncodedPart, Split
from lrpipe.stages.ingest import (
    FOLDED_COPIES,
    PLAIN_COPIES,
    moment_limit,
    part_maker,
    plan_memory,
    store_drops,
)
from lrpipe.stages.pool import SAMPLE_CELLS, SAMPLE_ROWS, TRAINING, Pool
from lrpipe.stages.shuffle import Shuffle
from lrpipe.stages.train import Training, train
from lrpipe.store.drop import StoredDrop


@dataclass(frozen=True, eq=False)
class Fit:
    model: Fitted
    tally: Tally
    sample: Block
    seconds: dict[str, float]


@dataclass(frozen=True, eq=False)
class Summary:
    folds: list[Moments]
    tally: Tally
    sample: list[Block]


def _summarise(layout: Layout, limit: int, folds: int, share: float, parts: Sequence[EncodedPart]) -> Summary:
    tally, sample = Tally(), []

    def sampled() -> Iterator[tuple[Block, Array | None]]:
        for part in parts:
            random = np.random.default_rng([part.first_row, part.rows])
            for block, groups in part.encoded(tally):
                chosen = random.choice(len(block), random.binomial(len(block), share), replace=False, shuffle=False)
                sample.append(block.take(np.sort(chosen)))
                yield block, groups

    if folds == 1:
        moments = [summarise_blocks(layout, limit, (block for block, _ in sampled()))]
    else:
        moments = [summarise_blocks(layout, limit, [])] * folds
        for block, groups in sampled():
            members = [np.flatnonzero(groups == k) for k in range(folds)]
            each = [summarise_blocks(layout, limit, [block.take(rows)] if len(rows) else []) for rows in members]
            moments = merge_groups(limit, [moments, each])
    return Summary(moments, tally, [Block.join(sample)] if sample else [])


def _merge(limit: int, many: list[Summary]) -> Summary:
    folds, blocks = (
        merge_groups(limit, [each.folds for each in many]),
        [b for each in many for b in each.sample],
    )
    return Summary(folds, Tally.sum(each.tally for each in many), [Block.join(blocks)] if blocks else [])


def summarise(design: Design, parts: Sequence[EncodedPart], settings: Settings, limit: int, engine: Engine) -> Training:
    """One pass over the parts gives their moments, by fold if the penalty is to be chosen, and a sample."""
    layout, folds = design.layout, FOLDS if settings.alpha == "auto" else 1
    rows = Rows(engine, layout, [parts])
    share = min(1.0, min(SAMPLE_ROWS[TRAINING], SAMPLE_CELLS // 4 // layout.width) / max(rows.count, 1))
    each = functools.partial(_summarise, layout, limit, folds, share)
    with progress.activity("Reading", rows.count):
        found = engine.reduce(each, bundled(parts, rows.task_rows), functools.partial(_merge, limit))
    return Training(design, found.folds, limit, rows, (found.sample or [Block.empty(layout)])[0], found.tally)


@contextlib.contextmanager
def stored(
    design: Design, drops: Sequence[Sequence[EncodedPart]], settings: Settings, limit: int, engine: Engine
) -> Iterator[Training]:
    """The rows shuffled into a temporary store, for solvers that read them many times."""
    folder = f"{paths.absolute(settings.scratch or tempfile.gettempdir())}/lrpipe-{secrets.token_hex(6)}"
    try:
        paths.make_private(folder)
        engine.check_visible([folder], "--scratch")
        layout = design.layout
        jobs = [
            Shuffle(f"drop {i + 1}", f"{folder}/{i}", f"{folder}/runs-{i}", layout, parts, limit, durable=False)
            for i, parts in enumerate(drops)
        ]
        kept, tallies = [], []
        for job, result in zip(jobs, store_drops(jobs, folder, engine)):
            if isinstance(result, InputError):
                raise result
            kept.append(StoredDrop(job.url, job.name, layout, result[0]))
            tallies.append(result[1])
        pool = Pool(engine, kept, np.ones(len(kept)), limit)
        sample = pool.sample(TRAINING).block
        yield Training(design, pool.moments()[:FOLDS], limit, pool.rows(TRAINING), sample, Tally.sum(tallies))
    finally:
        paths.remove(folder)


def fit_data(origins: Sequence[Any], settings: Settings, engine: Engine) -> Fit:
    seconds = dict.fromkeys(("ingest", "shuffle", "train"), 0.0)
    with contextlib.ExitStack() as stack:
        with progress.timed(seconds, "ingest"):
            design, levels = design_for(origins, settings)
            direct = settings.solver in ("auto", "exact")
            folded = not direct or settings.alpha == "auto"
            limit = moment_limit(settings, FOLDED_COPIES if folded else PLAIN_COPIES)
            plan_memory(engine, design, levels, limit, folded)
            direct &= levels <= limit or settings.solver == "exact"

            def drops(split: bool) -> list[Any]:
                use = part_maker(design, Split(settings.seed, 0.0) if split else None)
                return open_each(origins, [name for name, _ in needs_of(design.variables)], settings, use, engine)

            if direct:
                parts = [part for drop in drops(settings.alpha == "auto") for part in drop]
                training = summarise(design, parts, settings, limit, engine)
                direct = settings.solver == "exact" or all(fold.complete for fold in training.folds)
            if not direct:
                training = stack.enter_context(stored(design, drops(True), settings, limit, engine))
        with progress.timed(seconds, "train"):
            model = train(training, settings)
    assert training.sample is not None
    return Fit(model, training.tally, training.sample, seconds)
