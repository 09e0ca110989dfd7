"""Linear regression on tables too big for memory."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"
__all__ = [
    "Backtest",
    "InputError",
    "LinearRegression",
    "LogisticRegression",
    "Model",
    "OnlineRegressor",
    "backtest",
    "fit",
    "load",
    "stored_rows",
]

if TYPE_CHECKING:
    from lrpipe.api import Model, fit, load, stored_rows
    from lrpipe.backtests import Backtest, backtest
    from lrpipe.errors import InputError
    from lrpipe.estimator import LinearRegression, LogisticRegression
    from lrpipe.online.regressor import OnlineRegressor

_HOMES = {
    "Backtest": "backtests",
    "backtest": "backtests",
    "InputError": "errors",
    "LinearRegression": "estimator",
    "LogisticRegression": "estimator",
    "OnlineRegressor": "online.regressor",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `lrpipe --help` does not wait for NumPy."""
    if name not in __all__:
        raise AttributeError(f"module 'lrpipe' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lrpipe.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
