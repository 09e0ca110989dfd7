"""Holds BLAS to one thread while our tasks run, so that results do not depend on the number of threads."""

import contextlib
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

# The count belongs to the process, so of jobs that overlap only the last to end restores it.
_lock = threading.Lock()
_jobs = 0
_limits = contextlib.ExitStack()


def _let_go(pools: ThreadpoolController) -> None:
    """threadpoolctl ignores other threads until the one that set a limit leaves a `with`. An idle one will do."""
    with pools.limit():
        pass


@contextlib.contextmanager
def single_threaded(pools: ThreadpoolController) -> Iterator[None]:
    """`pools` knows only the libraries that were loaded before it was made, and SciPy brings a BLAS of its own."""
    global _jobs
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
