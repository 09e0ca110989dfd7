"""The numba kernels, and the memory layout that they read."""
