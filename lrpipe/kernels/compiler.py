"""All that touches numba. It is imported when the first kernel needs compiling."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numba
from llvmlite import ir
from numba.core import caching, cgutils, event
from numba.core.runtime.nrt import rtsys
from numba.extending import lower_builtin, register_jitable, type_callable

from lrpipe.compute import progress
from lrpipe.kernels.jit import float32_at, float64_at, helpers, lesser, prefetch

F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F, fastmath: set[str]) -> F:
    while helpers:
        register_jitable(forceinline=True, _nrt=False)(helpers.pop())
    dispatcher: Any = numba.njit(nogil=True, error_model="numpy", fastmath=fastmath or False)(function)
    with contextlib.suppress(RuntimeError):  # no writable folder for the cache
        dispatcher._cache = _QuickCache(function)  # type: ignore[no-untyped-call]
    kernel: F = dispatcher
    return kernel


class _QuickCache(caching.FunctionCache):
    """numba's own cache first imports all that compiling could need, which takes longer than the rest of its start."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)  # type: ignore[no-untyped-call]


def _loader(kind: Any) -> Callable[..., Any]:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        byte = builder.gep(builder.inttoptr(arguments[0], cgutils.voidptr_t), [arguments[1]])
        cell = builder.load(builder.bitcast(byte, context.get_value_type(kind).as_pointer()), align=1)
        return context.cast(builder, cell, kind, numba.float64)

    return lower


def _lower_prefetch(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
    function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
    for_reading_into_l2_data_cache = map(cgutils.int32_t, (0, 2, 1))
    builder.call(function, [builder.inttoptr(arguments[0], cgutils.voidptr_t), *for_reading_into_l2_data_cache])


def _lower_lesser(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    double = ir.DoubleType()
    function = builder.module.declare_intrinsic("llvm.minnum", [double], ir.FunctionType(double, [double, double]))
    return builder.call(function, arguments, fastmath=("nnan", "nsz"))


def _define(function: Callable[..., Any], result: Any, lower: Callable[..., Any]) -> None:
    """Have kernels emit `lower`'s instructions where they call a function of one or two numbers."""
    type_callable(function)(lambda context: lambda first, second=None: result)
    lower_builtin(function, numba.types.VarArg(numba.types.Number))(lower)


_define(float32_at, numba.float64, _loader(numba.float32))
_define(float64_at, numba.float64, _loader(numba.float64))
_define(lesser, numba.float64, _lower_lesser)
_define(prefetch, numba.void, _lower_prefetch)


@functools.cache
def _announce() -> None:
    progress.note("Compiling numerical kernels for this machine. Later runs reuse them.")


class _Announcer(event.Listener):
    def on_start(self, started: object) -> None:
        _announce()

    def on_end(self, ended: object) -> None:
        """Nothing more to say."""


event.register("numba:compile", _Announcer())
