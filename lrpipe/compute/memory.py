"""The memory plan: what each kind of task takes, and so what fits `--memory`.

These are estimates of peaks. They decide how many tasks run at once and which jobs are refused, but
never how rows are cut, so they change no result. A test holds them to the measured peak.
"""

import math

from lrpipe.errors import InputError
from lrpipe.options.groups import Settings
from lrpipe.options.parsing import parse_size

MB = 1_000_000
LIBRARY_BYTES = 300 * MB  # the interpreter with NumPy, numba, Polars and Arrow at work
PREFECT_BYTES = 180 * MB
TASK_BYTES = 150 * MB  # for a task that gives no estimate of its own
CHUNK_TASK_BYTES = 50 * MB  # for one that reads a chunk of stored rows
ABSORBING_BYTES = 130 * MB
ABSORBING_TASK_BYTES = 230 * MB  # for the tasks that read beside a large state
LEVEL_BYTES = 400  # in a task: the label, its hash tables and its sums
OPEN_PAGE_BYTES = 40 << 20  # the most that Parquet's decoder may have open, over all columns
GRADIENT_COLUMNS = 800  # complete moments of this many fit the least memory that any job is given


def batch_bytes(rows: int, columns: int) -> int:
    """A decoded batch, the one before it, and what encoding makes of them."""
    return 10 * MB + rows * (16 * columns + 40)


def parquet_bytes(rows: int, columns: int, page_bytes: int) -> int:
    """The decoder holds about three times its open pages."""
    return 3 * min(columns * page_bytes, OPEN_PAGE_BYTES) + batch_bytes(rows, columns)


def text_bytes(slab_bytes: int, cells: int) -> int:
    return 4 * slab_bytes + 40 * cells


def expression_bytes(rows: int, computed_columns: int) -> int:
    return 24 * computed_columns * min(rows, 500_000)


def array_bytes(loaded_cells: int) -> int:
    return 40 * MB + 16 * loaded_cells


def shuffle_bytes(reading_bytes: int, run_bytes: int) -> int:
    """A run is held twice while it is permuted."""
    return reading_bytes + 2 * run_bytes


def sgd_bytes(batch_rows: int, columns: int) -> int:
    return max(TASK_BYTES, 40 * batch_rows * columns)


def reduced_bytes(rows: int, dense_columns: int) -> int:
    """The rows that a Huber or quantile fit keeps: as a pilot, as found, whitened and weighted; and its vectors."""
    return rows * (40 * dense_columns + 300)


def _moment_bytes(columns: int, folded: bool) -> int:
    """The Gram matrices that are alive at once."""
    return 8 * (28 if folded else 12) * columns**2


def _absorbing_bytes(level_bytes: int, cell_bytes: int, folded: bool) -> int:
    """Cells are kept as they came, and once more in order. Sums by level are merged, and then solved for."""
    state = (4 if folded else 2) * cell_bytes + (8 if folded else 3) * level_bytes
    return state + ABSORBING_BYTES + min(state, ABSORBING_TASK_BYTES)


def memory_for_moments(columns: int, folded: bool) -> str:
    """The `--memory` at which complete moments of so many columns fit."""
    return f"{math.ceil((_moment_bytes(columns, folded) + LIBRARY_BYTES + PREFECT_BYTES) / (100 * MB)) * 100}MB"


def column_limit(settings: Settings, folded: bool) -> int:
    """The most columns for which complete moments are kept: as many as fit `--memory`.

    A gradient solver takes other steps with them than without, so its limit must not depend on the memory.
    """
    if settings.solving.solver not in ("auto", "exact") and settings.penalty.alpha != "auto":
        return GRADIENT_COLUMNS
    spare = max(0, parse_size(settings.resources.memory) - LIBRARY_BYTES - PREFECT_BYTES)
    return max(300, math.isqrt(spare // _moment_bytes(1, folded)))


class MemoryPlan:
    """The budget of one job."""

    def __init__(self, memory: str, threads: int, under_prefect: bool) -> None:
        self.memory = memory
        self.threads = threads
        self._fixed = LIBRARY_BYTES + (PREFECT_BYTES if under_prefect else 0)
        self._spare = parse_size(memory) - self._fixed
        self._model_bytes = 0  # what each task holds of the model, on top of its rows
        self.peak = self._fixed  # the most that it has allowed so far
        self.require(TASK_BYTES)

    def require(self, task_bytes: int, purpose: str = "This job", doubt: str = "") -> None:
        """Refuse unless one task of this size fits."""
        if task_bytes > self._spare:
            needed = math.ceil((self._fixed + task_bytes) / (10 * MB)) * 10
            raise InputError(
                f"{purpose} needs {doubt}{needed:,} MB, and --memory is {self.memory}. Pass --memory {needed}MB."
            )

    def plan_model(self, numeric: int, levels: int, block_cells: int, limit: int, folded: bool) -> None:
        """Refuse a model whose tasks cannot fit, and count its moments toward each later task."""
        side = numeric + (levels if numeric + levels <= limit else 0)
        moments = 8 * (24 if folded else 6) * side**2
        self.require(max(TASK_BYTES, 3 * 8 * block_cells + moments), f"A model of {side:,} columns")
        # With folds, more results wait to be merged, and each fold has labels of its own.
        self._model_bytes = 3 * (moments // 2 + LEVEL_BYTES * levels) if folded else moments + LEVEL_BYTES * levels

    def in_flight(self, task_bytes: int) -> int:
        """How many tasks of this size run at once."""
        count = max(1, min(self.threads, self._spare // (task_bytes + self._model_bytes)))
        self.admit(count, task_bytes)
        return count

    def admit(self, tasks: int, task_bytes: int) -> None:
        self.peak = max(self.peak, self._needed(tasks, task_bytes))

    def _needed(self, tasks: int, task_bytes: int) -> int:
        return self._fixed + tasks * (task_bytes + self._model_bytes)

    def memory_for_all_threads(self, task_bytes: int) -> str:
        return f"{math.ceil(self._needed(self.threads, task_bytes) / (1000 * MB))}GB"

    def room(self, task_bytes: int) -> int:
        """How much the results of such tasks may take in all, if they stay in memory."""
        busy = self._needed(self.in_flight(task_bytes), task_bytes)
        room = max(0, self._fixed + self._spare - busy) // 2
        self.peak = max(self.peak, busy + room)
        return room

    def can_hold(self, size: int) -> bool:
        """Whether rows of this size may stay in memory between passes."""
        return size <= self._spare // 2

    def require_cluster_sums(self, clusters: int, size: int) -> None:
        """`size` is that of one state. While states merge, they are there three times."""
        if 3 * size > self._spare:
            raise InputError(
                f"--cluster has at least {clusters:,} clusters, whose sums need about {3 * size // MB + 500:,} MB. "
                "Raise --memory, or pass --errors robust instead."
            )

    def require_absorbed(self, level_bytes: int, most_level_bytes: int, cell_bytes: int, folded: bool) -> None:
        """It is refused for the levels seen so far, with a figure that has room for the most that may come."""
        least, most = (_absorbing_bytes(each, cell_bytes, folded) for each in (level_bytes, most_level_bytes))
        if least > self._spare:
            doubt = f"at least {(self._fixed + least) // MB:,} MB and, if new levels keep coming, " * (most > least)
            self.require(most, "Absorbing these effects", doubt)

    @property
    def sparse_entries(self) -> int:
        """How many a sparse matrix and its factor may each have."""
        return self._spare // 100
