"""Cyclic coordinate descent for the elastic net, on a Gram matrix."""

from lrpipe.arrays import Array
from lrpipe.kernels.jit import vector_kernel

MOST_SWEEPS = 2000


@vector_kernel
def coordinate_descent(gram: Array, right: Array, l1: float, l2: float, beta: Array, tolerance: float) -> bool:
    """Minimise βᵀGβ/2 - rightᵀβ + l1‖β‖₁ + l2‖β‖²/2 in place. True if no step exceeds the tolerance."""
    size = len(beta)
    slack = right.copy()  # (size,): right - Gβ
    for j in range(size):
        for k in range(size):
            slack[j] -= gram[j, k] * beta[k]
    for _ in range(MOST_SWEEPS):
        largest = 0.0
        for j in range(size):
            pull = slack[j] + gram[j, j] * beta[j]
            shrunk = (pull - l1 if pull > l1 else pull + l1 if pull < -l1 else 0.0) / (gram[j, j] + l2)
            change = shrunk - beta[j] if gram[j, j] > 0 else 0.0
            if change != 0:
                beta[j] = shrunk
                largest = max(largest, change * change * gram[j, j])
                for k in range(size):
                    slack[k] -= gram[j, k] * change
        if largest <= tolerance:
            return True
    return False
