"""Data sets, the passes over them, and their rows in Zarr."""
