"""Where and within what limits work runs: the Dask engine, the memory plan, storage and progress."""
