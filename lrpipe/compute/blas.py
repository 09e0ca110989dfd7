"""Holds BLAS to one thread while our tasks run, so that results do not depend on the number of threads."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

# The count belongs to the process, so of jobs that overlap only the last to end restores it.
_lock = threading.Lock()
_jobs = 0
_limits = contextlib.ExitStack()


@functools.cache
def _pools(solving: bool) -> ThreadpoolController:
    """It knows only the libraries that are loaded, and the solvers use SciPy, which brings a BLAS of its own."""
    importlib.import_module("scipy.linalg" if solving else "numpy")
    return ThreadpoolController()


def _let_go(pools: ThreadpoolController) -> None:
    """threadpoolctl ignores other threads until the one that set a limit leaves a `with`. An idle one will do."""
    with pools.limit():
        pass


@contextlib.contextmanager
def single_threaded(solving: bool = True) -> Iterator[None]:
    global _jobs
    pools = _pools(solving)
    with _lock:
        _limits.callback(_let_go, pools)
        _limits.callback(pools.limit(limits=1, user_api="blas").restore_original_limits)
        _let_go(pools)
        _jobs += 1
    try:
        yield
    finally:
        with _lock:
            _jobs -= 1
            if not _jobs:
                _limits.close()
