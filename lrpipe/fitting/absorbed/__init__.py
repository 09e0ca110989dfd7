"""Least squares with absorbed effects, from the sums by level."""
