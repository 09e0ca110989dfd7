"""The engine on a Dask distributed cluster."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from dask.task_spec import Task

from lrpipe.compute import blas, storage
from lrpipe.compute.engine import Engine, Graph
from lrpipe.errors import InputError, StorageError, require
from lrpipe.options.groups import Resources

T = TypeVar("T")
R = TypeVar("R")

CONNECT_SECONDS = 10


class ClusterEngine(Engine):
    local = False

    def __init__(self, resources: Resources, under_prefect: bool, client: Any) -> None:
        super().__init__(resources, under_prefect)
        self._client = client
        try:
            client.wait_for_workers(1, timeout=CONNECT_SECONDS)
        except TimeoutError:
            address = client.scheduler.address
            raise InputError(f"The scheduler has no workers. Start one: dask worker {address}") from None
        self._check_versions()
        workers = client.scheduler_info(n_workers=-1)["workers"].values()
        self.workers = len(workers)
        self._worker_bytes = sum(worker["memory_limit"] or 0 for worker in workers)

    def _check_versions(self) -> None:
        def installed() -> str | None:  # local, so that a worker without lrpipe can unpickle it
            try:
                return str(importlib.import_module("lrpipe").__version__)
            except ImportError:
                return None

        ours = installed()
        for worker, theirs in self._client.run(installed).items():
            if theirs != ours:
                has = f"has lrpipe {theirs}" if theirs else "does not have lrpipe"
                raise InputError(f"The worker at {worker} {has}. Install version {ours} there and restart it.")

    def check_visible(self, urls: Sequence[str], option: str) -> None:
        for worker, hidden in self._client.run(_first_hidden, list(urls)).items():
            if hidden:
                raise InputError(
                    f"The worker at {worker} cannot see {hidden}. For {option}, use a folder that every "
                    "host mounts at the same path, or a URL with its credentials in the workers' environment."
                )

    def persist(self, tasks: Sequence[Task], size: int) -> Sequence[Any]:
        if size > 0.4 * self._worker_bytes:
            return tasks
        # Results of tasks, unlike scattered data, are computed again if their worker dies.
        return list(self._client.get({task.key: task for task in tasks}, [task.key for task in tasks], sync=False))

    def room(self, task_bytes: int) -> int:
        return 0  # results would travel

    @contextlib.contextmanager
    def streaming(self, function: Callable[[T], R], items: Sequence[T], task_bytes: int) -> Iterator[Iterable[R]]:
        yield self.map(function, items)

    def task(self, function: Callable[[T], R]) -> Callable[[T], R]:
        return functools.partial(_run_on_worker, function)

    def compute(self, graph: Graph, keys: Any, task_bytes: int, tasks: int) -> Any:
        from distributed import KilledWorker

        try:
            return self._client.get(graph, keys)
        except KilledWorker:
            raise StorageError("Workers keep dying. Check their memory and their logs.") from None


def _run_on_worker(function: Callable[[T], R], item: T) -> R:
    with blas.single_threaded():
        return function(item)


def _first_hidden(urls: list[str]) -> str | None:
    for url in urls:
        with contextlib.suppress(Exception):  # missing credentials and missing files mean the same here
            if storage.exists(url):
                continue
        return url
    return None


@contextlib.contextmanager
def connect(resources: Resources, under_prefect: bool) -> Iterator[Engine]:
    require("distributed", "cluster", "--scheduler")
    import distributed

    if resources.scheduler is None:
        engine = Engine(resources, under_prefect)
        with contextlib.suppress(ValueError):  # Dask's configuration can outlive its client
            engine = ClusterEngine(resources, under_prefect, distributed.default_client())
        yield engine
        return
    try:
        client = distributed.Client(resources.scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, TypeError, ValueError, RuntimeError):
        raise InputError(
            f"Cannot reach a Dask scheduler at {resources.scheduler}. "
            "Check the address, its TLS settings, and that `dask scheduler` is running."
        ) from None
    with client:
        yield ClusterEngine(resources, under_prefect, client)
