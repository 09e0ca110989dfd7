"""Runs Dask graphs on local threads, as many at once as the memory plan allows.

Every reduction has a fixed tree and BLAS runs on one thread per task, so the same rows give the
same bits wherever they run.
"""

import contextlib
import contextvars
import ctypes
import functools
import operator
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import dask
import pyarrow as pa
from dask.local import get_async, get_sync
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, List, Task, TaskRef

from lrpipe.compute import blas, progress
from lrpipe.compute.memory import CHUNK_TASK_BYTES, TASK_BYTES, MemoryPlan
from lrpipe.options.groups import Resources

T = TypeVar("T")
R = TypeVar("R")
Graph = dict[Any, Any]

FAN_IN = 4
ADVICE_SECONDS = 3.0  # a shorter pass is not worth a remark on --memory


class Engine:
    workers = 1
    local = True

    def __init__(self, resources: Resources, under_prefect: bool = False) -> None:
        self.plan = MemoryPlan(resources.memory, resources.threads or CPU_COUNT, under_prefect)
        self._pools: dict[int, ThreadPoolExecutor] = {}
        self._advised = False

    def room(self, task_bytes: int) -> int:
        """How much the results of such tasks may take in all, if they stay in memory."""
        return self.plan.room(task_bytes)

    def task(self, function: Callable[[T], R]) -> Callable[[T], R]:
        """The function as a graph must hold it."""
        return function

    def map(self, function: Callable[[T], R], items: Sequence[T], task_bytes: int = TASK_BYTES) -> list[R]:
        return self.reduce(lambda item: [function(item)], items, chained, task_bytes) if items else []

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
            self.plan.admit(1, task_bytes)
            return function(items[0])
        return self.reduce_nodes(function, [DataNode(None, item) for item in items], merge, task_bytes)

    def reduce_nodes(
        self, function: Callable[[Any], R], nodes: Sequence[Any], merge: Callable[[list[R]], R], task_bytes: int
    ) -> R:
        """The same over the values of Dask tasks. Each runs fused with its call of `function`."""
        name = secrets.token_hex(6)
        level: list[Any] = [(f"chunk-{name}", i) for i in range(len(nodes))]
        graph = {key: Task(key, self.task(function), node) for key, node in zip(level, nodes)}
        while len(level) > 1:
            groups = [level[i : i + FAN_IN] for i in range(0, len(level), FAN_IN)]
            level = [(f"merge-{name}", len(graph) + i) for i in range(len(groups))]
            for key, group in zip(level, groups):
                graph[key] = Task(key, self.task(merge), List(*map(TaskRef, group)))
        result: R = self.compute(graph, level[0], task_bytes, len(nodes))
        return result

    def compute(self, graph: Graph, keys: Any, task_bytes: int, tasks: int) -> Any:
        """The values of `keys`. So many `tasks` of the graph read rows."""
        with self._threads(task_bytes, tasks) as (pool, count):
            return get_async(_in_context(pool), count, graph, keys)

    def persist(self, tasks: Sequence[Task], size: int) -> Sequence[Any]:
        """Nodes with the same values that are cheap to read again: in memory, if their `size` fits."""
        if not self.plan.can_hold(size):
            return tasks
        return [DataNode(None, value) for value in self.map(operator.call, tasks, CHUNK_TASK_BYTES)]

    @contextlib.contextmanager
    def _threads(self, task_bytes: int, tasks: int) -> Iterator[tuple[ThreadPoolExecutor, int]]:
        plan = self.plan
        count = plan.in_flight(task_bytes)
        started = time.monotonic()
        # The same threads serve again: allocators keep memory for each thread, even one that has ended.
        pool = self._pools.setdefault(count, ThreadPoolExecutor(count))
        try:
            with progress.cancelling():
                yield pool, count
        except BaseException:
            self._pools.pop(count, pool).shutdown(cancel_futures=True)  # no task may go on writing after the clean-up
            raise
        seconds = time.monotonic() - started
        if seconds > 0.3:
            _release_memory()
        if seconds > ADVICE_SECONDS and count < min(plan.threads, tasks) and not self._advised:
            needed = plan.memory_for_all_threads(task_bytes)
            progress.note(f"--memory {plan.memory} left room for {count} of {plan.threads} threads. All need {needed}.")
            self._advised = True

    def check_visible(self, urls: Sequence[str], option: str) -> None:
        """Refuse paths that the workers cannot see. Threads see whatever this process sees."""


class Serial(Engine):
    """The same graphs, one task after another: for work that is itself a task."""

    def __init__(self, room: int = 0) -> None:
        super().__init__(Resources(threads=1))
        self._room = room

    def room(self, task_bytes: int) -> int:
        return self._room

    def compute(self, graph: Graph, keys: Any, task_bytes: int, tasks: int) -> Any:
        return get_sync(graph, keys)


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


def chained(lists: list[list[R]]) -> list[R]:
    return [item for items in lists for item in items]


def _release_memory() -> None:
    """Hand back what the allocators keep, or the next stage's memory would come on top of this one's."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _in_context(pool: ThreadPoolExecutor) -> Callable[..., Future[Any]]:
    return lambda *call: pool.submit(functools.partial(contextvars.copy_context().run, *call))


@functools.cache
def _warm_allocator() -> None:
    """Once glibc has freed a block this large, it reuses smaller ones instead of faulting them in anew."""
    bytes(31 << 20)


@contextlib.contextmanager
def start_engine(resources: Resources, under_prefect: bool = False, solving: bool = True) -> Iterator[Engine]:
    """The cluster at `--scheduler`, else Dask's default `distributed.Client`, else local threads.

    A job that is not `solving` is spared the import of SciPy.
    """
    _warm_allocator()
    with blas.single_threaded(solving):
        if resources.scheduler or dask.config.get("scheduler", None) in ("dask.distributed", "distributed"):
            from lrpipe.compute.cluster import connect

            with connect(resources, under_prefect) as engine:
                yield engine
        else:
            yield Engine(resources, under_prefect)
