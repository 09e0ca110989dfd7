"""All that touches numba. It is imported when the first kernel needs compiling."""

import functools
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, event
from numba.extending import lower_builtin, register_jitable, type_callable

from lrpipe.compute import progress
from lrpipe.kernels.jit import float32_at, float64_at, helpers, lesser, prefetch


def compiled(function: Callable[..., Any], fastmath: set[str]) -> Any:
    while helpers:
        register_jitable(forceinline=True, _nrt=False)(helpers.pop())
    jit = functools.partial(numba.njit, nogil=True, error_model="numpy", fastmath=fastmath or False)
    try:
        return jit(cache=True)(function)
    except RuntimeError:  # no writable folder for the cache
        return jit(cache=False)(function)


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


class _Announcer(event.Listener):
    """numba tells its listeners of every compilation in the process, other libraries' too."""

    announced = False

    def on_start(self, started: Any) -> None:
        if not self.announced and str(started.data["dispatcher"].py_func.__module__).startswith("lrpipe."):
            self.announced = True
            progress.note("Compiling numerical kernels for this machine. Later runs reuse them.")

    def on_end(self, ended: object) -> None:
        """Nothing more to say."""


event.register("numba:compile", _Announcer())
