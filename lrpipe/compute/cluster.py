"""The engine on a Dask distributed cluster."""

import contextlib
import importlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from lrpipe.compute import storage
from lrpipe.compute.engine import Engine, single_threaded_blas
from lrpipe.errors import InputError, StorageError, require
from lrpipe.options.groups import Settings

T = TypeVar("T")
R = TypeVar("R")

CONNECT_SECONDS = 10


class ClusterEngine(Engine):
    local = False

    def __init__(self, settings: Settings, client: Any) -> None:
        super().__init__(settings)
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

    def hold(self, load: Callable[[T], T], items: Sequence[T], size: int, mapped: bool) -> Sequence[T]:
        # Results of tasks, unlike scattered data, are computed again if their worker dies.
        if size > 0.4 * self._worker_bytes:
            return items
        return list(self._client.map(load, list(items), pure=False))

    def room(self, task_bytes: int) -> int:
        return 0  # results would travel

    @contextlib.contextmanager
    def streaming(self, function: Callable[[T], R], items: Sequence[T], task_bytes: int) -> Iterator[Iterable[R]]:
        yield self.map(function, items)

    def _runner(self) -> Callable[[Any, Any], Any]:
        return _run_on_worker

    def _argument(self, item: object) -> object:
        from dask.task_spec import TaskRef

        return item if isinstance(item, TaskRef) else super()._argument(item)

    def _compute(self, graph: dict[Any, Any], key: Any, task_bytes: int) -> Any:
        from distributed import KilledWorker

        try:
            return self._client.get(graph, key)
        except KilledWorker as error:
            raise StorageError(f"Workers keep dying; check their memory and logs. {error}") from None


def _run_on_worker(function: Callable[[Any], Any], item: Any) -> Any:
    single_threaded_blas()  # left in force, since other tasks of this worker are running under it
    return function(item)


def _first_hidden(urls: list[str]) -> str | None:
    for url in urls:
        with contextlib.suppress(Exception):  # missing credentials and missing files mean the same here
            if storage.exists(url):
                continue
        return url
    return None


@contextlib.contextmanager
def connect(settings: Settings) -> Iterator[Engine | None]:
    require("distributed", "cluster", "--scheduler")
    import distributed

    if settings.resources.scheduler is None:
        try:
            active = distributed.default_client()
        except ValueError:
            active = None
        yield active and ClusterEngine(settings, active)
        return
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    try:
        client = distributed.Client(settings.resources.scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {settings.resources.scheduler} ({error}). "
            "Check the address and that `dask scheduler` is running."
        ) from None
    with client:
        yield ClusterEngine(settings, client)
