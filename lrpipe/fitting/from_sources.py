"""One model from all rows, at once: no workspace, and no held-out rows."""

import contextlib
import functools
import itertools
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from lrpipe.compute import progress, storage
from lrpipe.compute.engine import Engine, read_ahead
from lrpipe.compute.memory import check_disk, moment_limit, plan_memory
from lrpipe.data.drop import StoredDrop
from lrpipe.data.source import summarise
from lrpipe.data.stored import TRAINING, Pool
from lrpipe.data.storing import Shuffle, store_drops, stored_bytes
from lrpipe.design.design import Design
from lrpipe.design.encoder import Tally
from lrpipe.errors import InputError
from lrpipe.fitting.train import Training, train
from lrpipe.kernels.sampling import FOLDS
from lrpipe.linalg.block import Block
from lrpipe.model.fitted import Fitted
from lrpipe.options.groups import Settings
from lrpipe.readers.files import File, find_files
from lrpipe.readers.origins import all_opened, parts_by_origin
from lrpipe.readers.parts import EncodedPart, SourcePart, Split, keyed, side_key
from lrpipe.readers.types.planner import Plan, with_plan

R = TypeVar("R")

REMOTE_CHECKS = 16  # requests in flight when asking whether files have changed

Drops = Sequence[Sequence[EncodedPart]]


@dataclass(frozen=True, eq=False)
class Fit:
    model: Fitted
    tally: Tally
    sample: Block
    seconds: dict[str, float]


@contextlib.contextmanager
def _temporary_folder(settings: Settings, engine: Engine) -> Iterator[str]:
    folder = f"{storage.absolute(settings.resources.scratch or tempfile.gettempdir())}/lrpipe-{secrets.token_hex(6)}"
    try:
        storage.make_private(folder)
        engine.check_visible([folder], "--scratch")
        yield folder
    finally:
        storage.remove(folder)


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
    folds = pool.moments()[:FOLDS]
    return Training(design, folds, limit, pool.rows(TRAINING), sample, Tally.sum(tallies), copied=True)


@contextlib.contextmanager
def gathered(
    design: Design, levels: int, open_drops: Callable[[Split | None], Drops], settings: Settings, engine: Engine
) -> Iterator[Training]:
    """The rows as the solver needs them: just their moments, or also a temporary copy, shuffled if need be.

    `levels` is a guess at how many there are.
    """
    folded = settings.solving.stochastic or settings.penalty.alpha == "auto"
    limit, folds = moment_limit(settings, folded), FOLDS if folded else 1
    plan_memory(engine, design, levels, limit, folded)
    drops = open_drops(Split(settings.splitting.seed, 0.0) if folded else None)
    parts = list(itertools.chain(*drops))
    if settings.solving.solver == "exact" or (settings.solving.solver == "auto" and levels <= limit):
        training = summarise(design, parts, folds, limit, engine)
        if settings.solving.solver == "exact" or all(fold.complete for fold in training.folds):
            yield training
            return
    with _temporary_folder(settings, engine) as folder:
        if settings.solving.stochastic:
            yield _shuffled(design, drops, limit, engine, folder)
        else:
            check_disk(stored_bytes(design.layout, parts), folder)
            yield summarise(design, parts, folds, limit, engine, spool=folder)


def _change_time(file: File) -> int | None:
    """Of a local file. Unlike the modification time, no writer can set it back."""
    with contextlib.suppress(OSError):
        return None if storage.is_remote(file.url) else os.stat(file.url).st_ctime_ns
    return None


def _as_asked(file: File) -> File:
    """The file with the stamp that asking for it gives. Some stores spell that otherwise in a listing."""
    if not storage.is_remote(file.url) or file.unchanged():
        return file
    return replace(file, stamp=find_files([file.url])[0].stamp)


def _for_each(function: Callable[[File], R], files: Sequence[File]) -> list[R]:
    remote = any(storage.is_remote(file.url) for file in files)
    return list(read_ahead(function, files, REMOTE_CHECKS) if remote else map(function, files))


class _Unchanged:
    """Refuses, at the end of a `with` block, files that have changed since it was made.

    A change also takes the place of an error from the block, since it is then the likely cause.
    """

    def __init__(self, origins: Sequence[Any]) -> None:
        self._files = _for_each(_as_asked, [origin for origin in origins if isinstance(origin, File)])
        self._change_times = [_change_time(file) for file in self._files]

    def __enter__(self) -> None:
        """The files were noted when this was made."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            return
        for file, unchanged, noted in zip(self._files, _for_each(File.unchanged, self._files), self._change_times):
            if not unchanged or _change_time(file) != noted:
                raise InputError(
                    f"{file.shown} changed while it was being read. Fit again once nothing is writing to it."
                ) from None


def _open_drops(origins: Sequence[Any], plan: Plan, settings: Settings, engine: Engine, split: Split | None) -> Drops:
    opened = all_opened(parts_by_origin(origins, plan.design, settings.reading, engine, split, plan.guesses))
    taken: set[str] = set()
    drops: list[list[SourcePart]] = []
    for origin, parts in zip(origins, opened):
        name = origin.name if isinstance(origin, File) else ""
        drops.append(keyed(parts, side_key(parts[0].opening, name, taken)) if parts else [])
    return drops


def fit_data(origins: Sequence[Any], settings: Settings, engine: Engine) -> Fit:
    seconds = dict.fromkeys(("ingest", "shuffle", "train"), 0.0)
    unchanged = _Unchanged(origins)
    with contextlib.ExitStack() as stack:

        def gather(plan: Plan) -> Training:
            open_drops = functools.partial(_open_drops, origins, plan, settings, engine)
            stack.close()  # the temporary store of a disproved plan
            training = stack.enter_context(gathered(plan.design, plan.levels, open_drops, settings, engine))
            plan.guesses.check_levels(training.tally)
            return training

        with progress.timed(seconds, "ingest"), unchanged:
            training = with_plan(origins, settings, engine, gather)
        with progress.timed(seconds, "train"), contextlib.nullcontext() if training.copied else unchanged:
            model = train(training, settings)
    assert training.sample is not None
    return Fit(model, training.tally, training.sample, seconds)
