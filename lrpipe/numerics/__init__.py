"""Kernels, mergeable moments and factorisations. This layer knows only arrays."""
