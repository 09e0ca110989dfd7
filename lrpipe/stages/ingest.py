"""From opened files to stored drops, within the memory and the disk that there is."""

import functools
import math
import shutil
from collections.abc import Sequence

from lrpipe.model.design import Design
from lrpipe.model.encoder import Tally
from lrpipe.numerics.block import block_rows
from lrpipe.runtime import paths, progress
from lrpipe.runtime.engine import LIBRARY_BYTES, MB, PREFECT_BYTES, TASK_BYTES, Engine, Serial
from lrpipe.runtime.errors import InputError, LrpipeError
from lrpipe.runtime.settings import Settings, parse_size
from lrpipe.sources.source import Source, SourcePart, Split
from lrpipe.stages.shuffle import Shuffle
from lrpipe.store.drop import Contents

FOLDED_COPIES, PLAIN_COPIES = 28, 12  # Gram matrices alive at once, with and without folds
OWN_TASK_BYTES = 400 * MB  # a smaller drop is stored by one task

Stored = tuple[Contents, Tally]


def moment_limit(settings: Settings, copies: int) -> int:
    """The most columns for which complete moments fit `--memory`."""
    return max(300, math.isqrt(max(0, parse_size(settings.memory) - LIBRARY_BYTES - PREFECT_BYTES) // (8 * copies)))


def memory_for(columns: int, copies: int) -> str:
    return f"{math.ceil((8 * copies * columns**2 + LIBRARY_BYTES + PREFECT_BYTES) / (100 * MB)) * 100}MB"


def plan_memory(engine: Engine, design: Design, levels: int, limit: int, folded: bool) -> None:
    """Refuse a job whose tasks cannot fit, and limit how many run at once."""
    layout = design.layout
    side = layout.numbers + (levels if layout.numbers + levels <= limit else 0)
    blocks = 3 * 8 * layout.width * block_rows(layout.width)
    engine.plan(max(TASK_BYTES, blocks + 8 * (24 if folded else 6) * side**2), f"A model of {side:,} columns")


def _parts(design: Design, split: Split | None, source: Source, engine: Engine) -> list[SourcePart]:
    return source.parts(design, engine, split)


def part_maker(design: Design, split: Split | None) -> "functools.partial[list[SourcePart]]":
    return functools.partial(_parts, design, split)


def _attempt(engine: Engine, job: Shuffle) -> Stored | InputError:
    try:
        return job.run(engine)
    except InputError as error:
        paths.remove(job.url)
        return error.with_traceback(None)


def store_drops(jobs: Sequence[Shuffle], folder: str, engine: Engine) -> list[Stored | InputError]:
    """Small drops are stored side by side; a large one has the engine to itself. The bytes are the same."""
    _check_disk(jobs, folder)
    small = [i for i, job in enumerate(jobs) if job.size <= OWN_TASK_BYTES]
    small = small if len(small) > 1 else []
    with progress.activity("Ingest and shuffle", sum(part.rows for job in jobs for part in job.parts)):
        done = dict(zip(small, engine.map(functools.partial(_attempt, Serial()), [jobs[i] for i in small])))
        return [done.get(i) or _attempt(engine, job) for i, job in enumerate(jobs)]


def _check_disk(jobs: Sequence[Shuffle], folder: str) -> None:
    if paths.is_remote(folder) or not jobs:
        return
    # Float32 is assumed where a file stores it so. The largest drop also needs scratch space.
    sizes = [job.size // (2 if job.parts and job.parts[0].single else 1) for job in jobs]
    needed, free = sum(sizes) + max(sizes) + 2 * MB, shutil.disk_usage(folder).free
    if needed > free:
        raise LrpipeError(
            f"Storing the rows needs about {needed // MB:,} MB in {paths.shown(folder)}, "
            f"and {free // MB:,} MB are free. Free some space, or choose another disk."
        )
