"""What workspaces of format version 1 need that those of version 2 do not."""

from typing import Any

from lrpipe.options.groups import Settings

# A version's hash then covered every one of these options, in this order. The list can never change.
_HASHED = """
    names delimiter encoding decimal date_order na_values sheet bad_rows
    target features exclude categorical formula derive where weights missing intercept
    solver epochs batch_size learning_rate decay monitor_every alpha l1_ratio standardize errors cluster
    seed test_size split_by max_rows window half_life
"""


def options_of_format_1(settings: Settings) -> dict[str, Any]:
    return {name: settings[name] for name in _HASHED.split()}
