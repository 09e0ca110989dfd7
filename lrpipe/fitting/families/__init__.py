"""Generalised linear models, and least squares with an offset."""
