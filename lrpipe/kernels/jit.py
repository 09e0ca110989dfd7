"""numba kernels that are compiled on demand.

Importing numba and loading a kernel takes longer than a whole small fit. A kernel that promises
the same bits either way is therefore interpreted until it has done enough work to repay that.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

_lock = threading.Lock()
helpers: list[Callable[..., Any]] = []


class Kernel(Generic[P, R]):
    def __init__(self, function: Callable[P, R], interpreted_cells: int, fastmath: set[str]) -> None:
        self._function = function
        # Whoever asks numba to check bounds wants to test the compiled code.
        self._allowance = 0 if os.environ.get("NUMBA_BOUNDSCHECK") == "1" else interpreted_cells
        self._fastmath = fastmath
        self.compiled: Callable[P, R] | None = None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if self.compiled is None:
            self._allowance -= max(1, getattr(args[0], "size", 0))
            if self._allowance >= 0:
                with np.errstate(all="ignore"):
                    return self._function(*args, **kwargs)
            from lrpipe.kernels import compiler

            with _lock:
                self.compiled = self.compiled or compiler.compiled(self._function, self._fastmath)
        return self.compiled(*args, **kwargs)


def exact_kernel(interpreted_cells: int) -> Callable[[Callable[P, R]], Kernel[P, R]]:
    """A kernel in strict IEEE arithmetic, interpreted for this many cells of its first argument."""
    return lambda function: Kernel(function, interpreted_cells, set())


def vector_kernel(function: Callable[P, R]) -> Kernel[P, R]:
    """A kernel whose sums may be reordered and fused. It always runs compiled."""
    return Kernel(function, 0, {"reassoc", "contract"})


def helper(function: F) -> F:
    """A function that kernels call. Keep it in their file: numba's cache watches only that one."""
    helpers.append(function)
    return function


def float32_at(address: int, offset: int) -> float:
    """The number at an address. `compiler` has the compiled forms of this and the functions below."""
    return ctypes.c_float.from_address(int(address + offset)).value


def float64_at(address: int, offset: int) -> float:
    return ctypes.c_double.from_address(int(address + offset)).value


def prefetch(address: int) -> None:
    """Start to bring this address into the cache. It need not be valid."""


def lesser(a: float, b: float) -> float:
    """`min` of numbers that are not NaN. Knowing that lets the compiler vectorise a running minimum."""
    return min(a, b)
