"""Stages as Prefect tasks, and which failures are worth another try."""

import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from prefect import task
from prefect.cache_policies import NO_CACHE

from lrpipe.compute import progress
from lrpipe.errors import is_transient

P = ParamSpec("P")
R = TypeVar("R")

RETRY_SECONDS = (2, 10)


def stage(name: str, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    """Run one stage as a task. Prefect neither sees its arguments nor caches it: the manifest says what is done."""
    results: list[R] = []

    @task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False)
    def run() -> None:
        results.append(function(*args, **kwargs))

    run()
    return results[0]


def with_retries(attempt: Callable[[], R]) -> R:
    """A new attempt reads the manifest afresh, and keeps the drops that the last one finished."""
    for delay in RETRY_SECONDS:
        try:
            return attempt()
        except Exception as error:
            if not is_transient(error):
                raise
            progress.note(f"{str(error).rstrip('.')}. Trying again in {delay} s.")
        time.sleep(delay)
    return attempt()
