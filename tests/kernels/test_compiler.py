"""Compiling on demand."""

import numba
import pytest

from lrpipe.kernels import compiler


def without_a_file(module):
    """numba finds no folder for the cache of such a function."""
    names = {"__name__": module}
    exec("def double(x): return 2 * x", names)
    return names["double"]


def test_a_kernel_runs_where_it_cannot_be_cached():
    function = without_a_file("builtins")
    with pytest.raises(RuntimeError, match="cannot cache"):
        numba.njit(cache=True)(function)
    assert compiler.compiled(function, set())(4) == 8


@pytest.mark.parametrize(("module", "announced"), [("builtins", False), ("lrpipe.kernels", True)])
def test_only_our_own_kernels_are_announced(module, announced):
    with numba.core.event.install_listener("numba:compile", compiler._Announcer()) as listener:
        numba.njit(without_a_file(module))(4)
    assert listener.announced == announced
