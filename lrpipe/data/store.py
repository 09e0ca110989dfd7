"""From the parts of files to stored drops."""

import contextlib
import functools
import heapq
import math
import operator
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lrpipe import limits
from lrpipe.arrays import pack
from lrpipe.compute import memory, progress, storage
from lrpipe.compute.engine import Engine, Serial
from lrpipe.data.drop import Contents, StoredDrop
from lrpipe.data.profile import Period, Profile
from lrpipe.data.reducers import ByFold, MomentsOf, Reducer, Together
from lrpipe.data.shuffle import RUN_BYTES, Run, draw_piles, first_pass, second_pass
from lrpipe.data.sketch import SketchOf
from lrpipe.design.encoder import Tally
from lrpipe.design.expression import Expr
from lrpipe.errors import InputError, LrpipeError
from lrpipe.kernels.sampling import GROUPS
from lrpipe.linalg.block import Block, Layout
from lrpipe.linalg.labels import Labels
from lrpipe.readers.parts import Part, task_bytes_of

CHUNK_BYTES = 10 << 20  # a chunk is one task of a pass, and Dask takes a fifth of a millisecond for each
OWN_TASK_BYTES = 200 << 20  # a smaller drop is stored by one task

Stored = tuple[Contents, Tally]


def stored_bytes(layout: Layout, parts: Sequence[Part]) -> int:
    """An estimate, in float64 unless the file is known to hold float32."""
    return sum(part.rows * layout.row_bytes(4 if part.single else 8) for part in parts)


def check_disk(needed: int, folder: str) -> None:
    needed += 2 * memory.MB
    if not storage.is_remote(folder) and needed > (free := shutil.disk_usage(folder).free):
        raise LrpipeError(
            f"Storing the rows needs about {needed // memory.MB:,} MB in {storage.shown(folder)}, "
            f"and {free // memory.MB:,} MB are free. Free some space, or choose another disk."
        )


@dataclass(frozen=True)
class Shuffle:
    """The job of storing one drop at `url`."""

    name: str
    url: str
    scratch: str
    layout: Layout
    parts: Sequence[Part]
    limit: int
    profiled: Sequence[str] = ()  # the columns whose magnitudes to keep
    time: Expr | None = None
    sketch_url: str = ""  # where to keep a sketch of its rows, if anywhere
    durable: bool = True

    @property
    def size(self) -> int:
        return stored_bytes(self.layout, self.parts)

    @property
    def task_bytes(self) -> int:
        return memory.shuffle_bytes(task_bytes_of(self.parts), min(RUN_BYTES, self.size))

    def run(self, engine: Engine) -> Stored | InputError:
        try:
            return self._store(engine)
        except InputError as error:
            storage.remove(self.url)
            return error.with_traceback(None)
        finally:
            storage.remove(self.scratch)

    def _store(self, engine: Engine) -> Stored:
        layout = self.layout
        room = engine.room(self.task_bytes) // max(len(self.parts), 1)
        each = functools.partial(first_pass, list(self.profiled), self.time, self.scratch, room)
        passed = engine.map(each, self.parts, self.task_bytes)
        runs = [run for found, _, _ in passed for run in found]
        tally = Tally.sum(each for _, each, _ in passed)
        profiles = [profile for _, _, profile in passed]
        contents = self._contents(runs, tally, Profile.period(profiles))
        drop = StoredDrop(self.url, self.name, layout, contents, self.durable)
        labels = Labels.union([run.labels for run in runs] or [Block.empty(layout).labels])
        sketching: list[Reducer[Any]] = [SketchOf(contents.rows)] if self.sketch_url else []
        reducer = Together([ByFold(MomentsOf(self.limit)), *sketching])
        moments = {}
        if runs:
            salt = self.parts[0].salt
            write = functools.partial(second_pass, drop.rows, runs, labels, salt, reducer)
            piles = draw_piles(runs, contents, salt)
            with storage.flushing(self.url) if self.durable and len(piles) > 1 else contextlib.nullcontext():
                moments, *sketches = engine.reduce(write, piles, reducer.merge, self.task_bytes)
            for sketch in sketches:
                storage.write(self.sketch_url, [pack(sketch.to_arrays())])
        drop.seal(labels, moments, Profile.magnitudes(profiles))
        return contents, tally

    def _contents(self, runs: Sequence[Run], tally: Tally, period: Period | None) -> Contents:
        groups = sum((run.groups for run in runs), np.zeros(GROUPS, int))
        if (rows := int(groups.sum())) > limits.FILE_ROWS:
            raise InputError(f"{self.name} has over {limits.FILE_ROWS:,} rows, the limit for one file. Split it.")
        dtype = max((run.dtype for run in runs), default="float32")
        chunks = math.ceil(rows * self.layout.row_bytes(np.dtype(dtype).itemsize) / CHUNK_BYTES)
        chunk_rows = math.ceil(rows / chunks) if rows else 1
        return Contents(
            groups.tolist(), dtype, chunk_rows, dict(tally.dropped), dict(tally.missing), period, tally.spans
        )


def store_drops(jobs: Sequence[Shuffle], folder: str, engine: Engine) -> list[Stored | InputError]:
    """Drops are stored side by side, unless one is large and has parts for every thread. The bytes are the same."""
    task_bytes = max((job.task_bytes for job in jobs), default=1)
    threads = min(engine.plan.in_flight(task_bytes), len(jobs))
    beside = {i: job for i, job in enumerate(jobs) if job.size <= OWN_TASK_BYTES or len(job.parts) < threads}
    sizes = [job.size for job in jobs]
    scratch = max([*sizes, sum(heapq.nlargest(threads, (sizes[i] for i in beside)))])
    check_disk(sum(sizes) + scratch, folder)
    done = {}
    with progress.activity("Ingest and shuffle", sum(part.rows for job in jobs for part in job.parts)):
        if len(beside) > 1:
            run = operator.methodcaller("run", Serial(max(RUN_BYTES, engine.room(task_bytes) // threads)))
            done = dict(zip(beside, engine.map(run, list(beside.values()), task_bytes)))
        return [done.get(i) or job.run(engine) for i, job in enumerate(jobs)]
