"""One model from all rows, at once: no workspace, and no held-out rows."""

import contextlib
import itertools
import secrets
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lrpipe.model.design import Design
from lrpipe.model.encoder import Tally
from lrpipe.model.fitted import Fitted
from lrpipe.numerics.block import Block
from lrpipe.numerics.sampling import FOLDS
from lrpipe.runtime import paths, progress
from lrpipe.runtime.engine import Engine
from lrpipe.runtime.errors import InputError
from lrpipe.runtime.settings import Settings
from lrpipe.sources.dataset import all_opened, design_for, parts_by_origin
from lrpipe.sources.parts import EncodedPart, Split
from lrpipe.stages.budget import check_disk, moment_limit, plan_memory
from lrpipe.stages.ingest import Shuffle, store_drops, stored_bytes
from lrpipe.stages.pool import TRAINING, Pool
from lrpipe.stages.summary import summarise
from lrpipe.stages.train import Training, train
from lrpipe.store.drop import StoredDrop

Drops = Sequence[Sequence[EncodedPart]]


@dataclass(frozen=True, eq=False)
class Fit:
    model: Fitted
    tally: Tally
    sample: Block
    seconds: dict[str, float]


@contextlib.contextmanager
def _temporary_folder(settings: Settings, engine: Engine) -> Iterator[str]:
    folder = f"{paths.absolute(settings.scratch or tempfile.gettempdir())}/lrpipe-{secrets.token_hex(6)}"
    try:
        paths.make_private(folder)
        engine.check_visible([folder], "--scratch")
        yield folder
    finally:
        paths.remove(folder)


def _shuffled(design: Design, drops: Drops, limit: int, engine: Engine, folder: str) -> Training:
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
    return Training(design, pool.moments()[:FOLDS], limit, pool.rows(TRAINING), sample, Tally.sum(tallies))


@contextlib.contextmanager
def gathered(
    design: Design, levels: int, open_drops: Callable[[Split | None], Drops], settings: Settings, engine: Engine
) -> Iterator[Training]:
    """The rows as the solver needs them: just their moments, or also a temporary copy, shuffled if need be.

    `levels` is a guess at how many there are.
    """
    folded = settings.stochastic or settings.alpha == "auto"
    limit, folds = moment_limit(settings, folded), FOLDS if folded else 1
    plan_memory(engine, design, levels, limit, folded)
    drops = open_drops(Split(settings.seed, 0.0) if folded else None)
    parts = list(itertools.chain(*drops))
    if settings.solver == "exact" or (settings.solver == "auto" and levels <= limit):
        training = summarise(design, parts, folds, limit, engine)
        if settings.solver == "exact" or all(fold.complete for fold in training.folds):
            yield training
            return
    with _temporary_folder(settings, engine) as folder:
        if settings.stochastic:
            yield _shuffled(design, drops, limit, engine, folder)
        else:
            check_disk(stored_bytes(design.layout, parts), folder)
            yield summarise(design, parts, folds, limit, engine, spool=folder)


def fit_data(origins: Sequence[Any], settings: Settings, engine: Engine) -> Fit:
    seconds = dict.fromkeys(("ingest", "shuffle", "train"), 0.0)
    with contextlib.ExitStack() as stack:
        with progress.timed(seconds, "ingest"):
            design, levels = design_for(origins, settings)

            def open_drops(split: Split | None) -> Drops:
                return all_opened(parts_by_origin(origins, design, settings, engine, split))

            training = stack.enter_context(gathered(design, levels, open_drops, settings, engine))
        with progress.timed(seconds, "train"):
            model = train(training, settings)
    assert training.sample is not None
    return Fit(model, training.tally, training.sample, seconds)
