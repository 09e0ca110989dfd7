"""All that touches numba. It is imported when the first kernel needs compiling."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numba
from numba.core import caching, cgutils, event
from numba.core.runtime import rtsys
from numba.extending import intrinsic, overload, register_jitable

from lrpipe.numerics.jit import cells_at, helpers
from lrpipe.runtime import progress

F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F, fastmath: set[str]) -> F:
    while helpers:
        register_jitable(inline="always")(helpers.pop())
    dispatcher: Any = numba.njit(nogil=True, error_model="numpy", fastmath=fastmath or False)(function)
    with contextlib.suppress(RuntimeError):  # no writable folder for the cache
        dispatcher._cache = _QuickCache(function)
    kernel: F = dispatcher
    return kernel


class _QuickCache(caching.FunctionCache):
    """numba's own cache first imports all that compiling could need, which takes longer than the rest of its start."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)


@intrinsic
def _pointer(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return numba.types.voidptr(address), generate


overload(cells_at, strict=False)(
    lambda address, count, dtype: lambda address, count, dtype: numba.carray(_pointer(address), count, dtype)
)


@functools.cache
def _announce() -> None:
    progress.note("Compiling numerical kernels for this machine. Later runs reuse them.")


class _Announcer(event.Listener):
    def on_start(self, started: object) -> None:
        _announce()

    def on_end(self, ended: object) -> None:
        """Nothing more to say."""


event.register("numba:compile", _Announcer())
