"""The workspace: Zarr arrays per drop, the manifest and model versions."""
