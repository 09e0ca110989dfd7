"""Runs chunk-wise work as Dask graphs, on local threads or on a distributed cluster.

Every reduction has a fixed tree and BLAS runs on one thread per task, so the same parts give the
same bits wherever they run.
"""

import contextlib
import contextvars
import ctypes
import functools
import operator
import os
import secrets
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from threadpoolctl import ThreadpoolController

from lrpipe.compute import progress
from lrpipe.errors import InputError
from lrpipe.options.groups import Settings
from lrpipe.options.parsing import parse_size

T = TypeVar("T")
R = TypeVar("R")

MB = 1_000_000
LIBRARY_BYTES = 300 * MB  # the interpreter with NumPy, numba, Polars and Arrow at work
PREFECT_BYTES = 180 * MB
TASK_BYTES = 150 * MB  # for a task that gives no estimate of its own
FAN_IN = 4
ADVICE_SECONDS = 3.0  # a shorter pass is not worth a remark on --memory

# Once glibc has freed a block this large, it reuses smaller ones instead of faulting their pages in anew.
np.empty(31 << 20, np.uint8)


class Engine:
    """Local threads. `--threads` and `--memory` limit how many tasks are in flight."""

    workers = 1
    local = True

    def __init__(self, settings: Settings) -> None:
        self.memory = settings.resources.memory
        self._fixed = LIBRARY_BYTES + (PREFECT_BYTES if "prefect" in sys.modules else 0)
        self.spare_bytes = parse_size(settings.resources.memory) - self._fixed
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self.threads = settings.resources.threads or cores or 1
        self.model_bytes = 0  # what each task holds of the model, on top of its rows
        self._pools: dict[int, ThreadPoolExecutor] = {}
        self._advised = False
        self.require(TASK_BYTES)

    def require(self, task_bytes: int, purpose: str = "This job") -> None:
        """Refuse unless one task of this size fits."""
        if task_bytes > self.spare_bytes:
            needed = -(-(self._fixed + task_bytes) // (10 * MB)) * 10
            raise InputError(f"{purpose} needs {needed:,} MB, and --memory is {self.memory}. Pass --memory {needed}MB.")

    def in_flight(self, task_bytes: int) -> int:
        """How many tasks of this size run at once."""
        return max(1, min(self.threads, self.spare_bytes // (task_bytes + self.model_bytes)))

    def room(self, task_bytes: int) -> int:
        """How much the results of such tasks may take in all, if they stay in memory."""
        return max(0, self.spare_bytes - self.in_flight(task_bytes) * (task_bytes + self.model_bytes)) // 2

    def map(self, function: Callable[[T], R], items: Sequence[T], task_bytes: int = TASK_BYTES) -> list[R]:
        return self.reduce(lambda item: [function(item)], items, _chain, task_bytes) if items else []

    @contextlib.contextmanager
    def streaming(self, function: Callable[[T], R], items: Sequence[T], task_bytes: int) -> Iterator[Iterable[R]]:
        """As `map`, but each result can be used while later ones are still being made."""
        with self._threads(task_bytes, len(items)) as (pool, _):
            futures = [_in_context(pool)(function, item) for item in items]
            yield (future.result() for future in futures)

    def reduce(
        self,
        function: Callable[[T], R],
        items: Sequence[T],
        merge: Callable[[list[R]], R],
        task_bytes: int = TASK_BYTES,
    ) -> R:
        """Merge `function` of every item, neighbours first. There must be at least one item."""
        if len(items) == 1 and self.local:
            return function(items[0])
        from dask.task_spec import List, Task, TaskRef

        name = secrets.token_hex(6)
        graph: dict[Any, Any] = {}
        level: list[Any] = [(f"chunk-{name}", i) for i in range(len(items))]
        for key, item in zip(level, items):
            graph[key] = Task(key, self._runner(), function, self._argument(item))
        while len(level) > 1:
            groups = [level[i : i + FAN_IN] for i in range(0, len(level), FAN_IN)]
            level = [(f"merge-{name}", len(graph) + i) for i in range(len(groups))]
            for key, group in zip(level, groups):
                graph[key] = Task(key, self._runner(), merge, List(*map(TaskRef, group)))
        result: R = self._compute(graph, level[0], task_bytes)
        return result

    def _runner(self) -> Callable[[Any, Any], Any]:
        return operator.call

    def _argument(self, item: object) -> object:
        from dask.task_spec import DataNode

        return DataNode(None, item)

    def _compute(self, graph: dict[Any, Any], key: Any, task_bytes: int) -> Any:
        from dask.local import get_async

        with self._threads(task_bytes, len(graph) * (FAN_IN - 1) // FAN_IN) as (pool, count):
            return get_async(_in_context(pool), count, graph, key)

    @contextlib.contextmanager
    def _threads(self, task_bytes: int, tasks: int) -> Iterator[tuple[ThreadPoolExecutor, int]]:
        count, started = self.in_flight(task_bytes), time.monotonic()
        # The same threads serve again: allocators keep memory for each thread, even one that has ended.
        pool = self._pools.setdefault(count, ThreadPoolExecutor(count))
        try:
            with progress.cancelling():
                yield pool, count
        except BaseException:
            self._pools.pop(count, pool).shutdown(cancel_futures=True)  # no task may go on writing after the clean-up
            raise
        if time.monotonic() - started > 0.3:
            _release_memory()
        if time.monotonic() - started > ADVICE_SECONDS and count < min(self.threads, tasks) and not self._advised:
            needed = -(-(self._fixed + self.threads * (task_bytes + self.model_bytes)) // (1000 * MB))
            progress.note(
                f"--memory {self.memory} left room for {count} of {self.threads} threads. All need {needed}GB."
            )
            self._advised = True

    def hold(self, load: Callable[[T], T], items: Sequence[T], size: int, mapped: bool) -> Sequence[T]:
        """Items that are cheap to read again: loaded once if they fit and are not mapped files."""
        return items if mapped or size > self.spare_bytes // 2 else self.map(load, items)

    def check_visible(self, urls: Sequence[str], option: str) -> None:
        """Refuse paths that the workers cannot see. Threads see whatever this process sees."""


class Serial(Engine):
    """The same trees, one task after another: for work that is itself a task."""

    def __init__(self, room: int = 0) -> None:
        self.threads, self._room = 1, room

    def in_flight(self, task_bytes: int) -> int:
        return 1

    def room(self, task_bytes: int) -> int:
        return self._room

    def reduce(
        self, function: Callable[[T], R], items: Sequence[T], merge: Callable[[list[R]], R], task_bytes: int = 0
    ) -> R:
        span = next(FAN_IN**depth for depth in range(64) if FAN_IN**depth >= len(items))
        return _subtree(function, items, merge, span)


def _subtree(function: Callable[[T], R], items: Sequence[T], merge: Callable[[list[R]], R], span: int) -> R:
    if span == 1:
        return function(items[0])
    step = span // FAN_IN
    return merge([_subtree(function, items[i : i + step], merge, step) for i in range(0, len(items), step)])


def read_ahead(function: Callable[[T], R], items: Iterable[T], depth: int) -> Iterator[R]:
    """`function` of each item in order, computed on other threads at most `depth` items ahead."""
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(depth) as pool:
        for item in items:
            pending.append(_in_context(pool)(function, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _release_memory() -> None:
    """Hand back what the allocators keep, or the next stage's memory would come on top of this one's."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def single_threaded_blas() -> Callable[[], None]:
    """Hold BLAS to one thread. Any thread may call the result to undo that."""
    pools = _thread_pools("scipy.linalg" in sys.modules)
    # threadpoolctl ignores other threads until the one that set a limit leaves a `with`, which would undo it.
    # Leaving one that changes nothing lets go as well.
    limit = pools.limit(limits=1, user_api="blas")

    def let_go() -> None:
        with pools.limit():
            pass

    def restore() -> None:
        limit.restore_original_limits()
        let_go()

    let_go()
    return restore


class _SharedBlasLimit:
    """BLAS's thread count belongs to the process, so of engines that overlap only the last to end restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._engines = 0
        self._limits = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._limits.callback(single_threaded_blas())  # each time, since another BLAS may have been loaded
            self._engines += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._engines -= 1
            if not self._engines:
                self._limits.close()


_blas_limit = _SharedBlasLimit()


@functools.cache
def _thread_pools(with_scipy: bool) -> Any:
    """A controller knows the libraries that were loaded before it, and SciPy brings a BLAS of its own."""
    return ThreadpoolController()


def _in_context(pool: ThreadPoolExecutor) -> Callable[..., Future[Any]]:
    return lambda *call: pool.submit(functools.partial(contextvars.copy_context().run, *call))


def _chain(lists: list[list[R]]) -> list[R]:
    return [item for items in lists for item in items]


@contextlib.contextmanager
def start_engine(settings: Settings) -> Iterator[Engine]:
    """The cluster at `--scheduler`, else an active `distributed.Client`, else local threads.

    Import the solvers first if they are to be used: only a BLAS that is already loaded is held to one thread.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(_blas_limit)
        if settings.resources.scheduler or "distributed" in sys.modules:
            from lrpipe.compute.cluster import connect

            yield stack.enter_context(connect(settings)) or Engine(settings)
        else:
            yield Engine(settings)
