"""lrpipe's Prefect flows: `train`, `retrain` and `score`."""

import os
from typing import TYPE_CHECKING, Any

# Prefect reads these when it is imported, and its telemetry is on unless both say otherwise.
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
os.environ.setdefault("DO_NOT_TRACK", "1")

__all__ = ["retrain", "score", "train"]

if TYPE_CHECKING:
    from .pipeline import retrain, score, train


def __getattr__(name: str) -> Any:
    """Import Prefect only for those who want a flow."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import pipeline

    return getattr(pipeline, name)
