"""Huber and quantile regression."""
