"""Blocks of rows, their mergeable moments, and factorisations. This layer knows only arrays."""
