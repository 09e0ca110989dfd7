"""What fits the memory and the disk that there is."""

import math
import shutil

from lrpipe.compute import storage
from lrpipe.compute.engine import LIBRARY_BYTES, MB, PREFECT_BYTES, TASK_BYTES, Engine
from lrpipe.design.design import Design
from lrpipe.errors import LrpipeError
from lrpipe.linalg.block import block_rows
from lrpipe.options.groups import Settings
from lrpipe.options.parsing import parse_size

LEVEL_BYTES = 400  # in a task: the label, its hash tables and its sums
GRADIENT_COLUMNS = 800  # complete moments of this many fit the least memory that any job is given


def _copies(folded: bool) -> int:
    """Gram matrices that are alive at once."""
    return 28 if folded else 12


def moment_limit(settings: Settings, folded: bool) -> int:
    """The most columns for which complete moments are kept: as many as fit `--memory`.

    A gradient solver takes other steps with them than without, so its limit must not depend on the memory.
    """
    if settings.solving.solver not in ("auto", "exact") and settings.penalty.alpha != "auto":
        return GRADIENT_COLUMNS
    spare = max(0, parse_size(settings.resources.memory) - LIBRARY_BYTES - PREFECT_BYTES)
    return max(300, math.isqrt(spare // (8 * _copies(folded))))


def memory_for(columns: int, folded: bool) -> str:
    """The inverse of `moment_limit`."""
    return f"{math.ceil((8 * _copies(folded) * columns**2 + LIBRARY_BYTES + PREFECT_BYTES) / (100 * MB)) * 100}MB"


def plan_memory(engine: Engine, design: Design, levels: int, limit: int, folded: bool) -> None:
    """Refuse a job whose tasks cannot fit, and tell the engine what the moments add to each."""
    layout = design.layout
    side = layout.numeric + (levels if layout.numeric + levels <= limit else 0)
    blocks, moments = 3 * 8 * layout.width * block_rows(layout.width), 8 * (24 if folded else 6) * side**2
    engine.require(max(TASK_BYTES, blocks + moments), f"A model of {side:,} columns")
    # With folds, more results wait to be merged, and each fold has labels of its own.
    engine.model_bytes = 3 * (moments // 2 + LEVEL_BYTES * levels) if folded else moments + LEVEL_BYTES * levels


def check_disk(needed: int, folder: str) -> None:
    if not storage.is_remote(folder) and (needed := needed + 2 * MB) > (free := shutil.disk_usage(folder).free):
        raise LrpipeError(
            f"Storing the rows needs about {needed // MB:,} MB in {storage.shown(folder)}, "
            f"and {free // MB:,} MB are free. Free some space, or choose another disk."
        )
