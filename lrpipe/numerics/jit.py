"""numba kernels that are compiled on demand.

Importing numba and loading a kernel takes longer than a whole small fit. A kernel that promises
the same bits either way is therefore interpreted until it has done enough work to repay that.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from lrpipe.runtime import progress

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

_lock = threading.Lock()
_helpers: list[Callable[..., Any]] = []


class Kernel(Generic[P, R]):
    def __init__(self, function: Callable[P, R], interpreted_cells: int, fastmath: set[str]) -> None:
        self._function = function
        self._allowance = interpreted_cells
        self._fastmath = fastmath
        self.compiled: Callable[P, R] | None = None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if self.compiled is None:
            self._allowance -= max(1, getattr(args[0], "size", 0))
            if self._allowance >= 0:
                with np.errstate(all="ignore"):
                    return self._function(*args, **kwargs)
            with _lock:
                self.compiled = self.compiled or self._compile()
        return self.compiled(*args, **kwargs)

    def _compile(self) -> Callable[P, R]:
        import numba
        from numba.extending import register_jitable

        _announce_compiling()
        while _helpers:
            register_jitable(inline="always")(_helpers.pop())
        options = {"nogil": True, "error_model": "numpy", "fastmath": self._fastmath or False}
        jit: Any = numba.njit
        try:
            compiled: Callable[P, R] = jit(cache=True, **options)(self._function)
        except RuntimeError:  # no writable folder for the cache
            compiled = jit(**options)(self._function)
        return compiled


def exact_kernel(interpreted_cells: int) -> Callable[[Callable[P, R]], Kernel[P, R]]:
    """A kernel in strict IEEE arithmetic, interpreted for this many cells of its first argument."""
    return lambda function: Kernel(function, interpreted_cells, set())


def vector_kernel(function: Callable[P, R]) -> Kernel[P, R]:
    """A kernel whose sums may be reordered and fused. It always runs compiled."""
    return Kernel(function, 0, {"reassoc", "contract"})


def helper(function: F) -> F:
    """A function that kernels call. Keep it in their file: numba's cache watches only that one."""
    _helpers.append(function)
    return function


@functools.cache
def _announce_compiling() -> None:
    from numba.core import event

    @functools.cache
    def announce() -> None:
        progress.note("Compiling numerical kernels for this machine. Later runs reuse them.")

    class Announcer(event.Listener):
        def on_start(self, started: object) -> None:
            announce()

        def on_end(self, ended: object) -> None:
            """Nothing more to say."""

    event.register("numba:compile", Announcer())
