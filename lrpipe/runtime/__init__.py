"""What every layer needs: errors, settings, paths, progress and the Dask engine."""
