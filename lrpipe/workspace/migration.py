"""What workspaces of format version 1 need that those of version 2 do not."""

from typing import Any

from lrpipe.options.groups import Settings

# The options that a version's hash covered then, in their order and with their defaults.
_HASHED: dict[str, Any] = {
    "names": (),
    "delimiter": None,
    "encoding": None,
    "decimal": None,
    "date_order": None,
    "na_values": (),
    "sheet": None,
    "bad_rows": "error",
    "target": None,
    "features": (),
    "exclude": (),
    "categorical": (),
    "formula": None,
    "derive": (),
    "where": None,
    "weights": None,
    "missing": "impute",
    "intercept": True,
    "solver": "auto",
    "epochs": None,
    "batch_size": None,
    "learning_rate": None,
    "decay": None,
    "monitor_every": None,
    "alpha": 0.0,
    "l1_ratio": 0.0,
    "standardize": True,
    "errors": "classical",
    "cluster": None,
    "seed": 0,
    "test_size": 0.1,
    "split_by": None,
    "max_rows": None,
    "window": None,
    "half_life": None,
}


def hashed_options(settings: Settings, without: tuple[str, ...]) -> dict[str, Any]:
    return _HASHED | settings.options(without)
