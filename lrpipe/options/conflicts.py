"""What each solver supports, and so which options would have no effect."""

import re

from lrpipe.errors import InputError
from lrpipe.options.groups import Settings, flag

_RATES = ("epochs", "learning_rate", "decay")
_FROM_MOMENTS = ("l1_ratio", "errors", "cluster")
# Of the options that only some solvers take, those that each one does.
SUPPORTED = {
    "auto": _FROM_MOMENTS,
    "exact": _FROM_MOMENTS,
    "batch": _RATES,
    "sgd": (*_RATES, "monitor_every"),
    "minibatch": (*_RATES, "monitor_every", "batch_size"),
    "cg": ("epochs",),
}


def _as_given(name: str) -> str:
    return "--errors robust" if name == "errors" else flag(name)


def refuse_conflicts(settings: Settings) -> None:
    """Refuse, by name, every option that the others would leave without effect."""
    given = settings.options().keys()
    penalised = settings.penalty.applies
    for name in given & {"l1_ratio", "standardize"} if not penalised else ():
        raise InputError(f"{flag(name)} needs a penalty. Add --alpha.")
    if "power" in given and settings.columns.family != "tweedie":
        raise InputError("--power needs --family tweedie.")
    option = needing_newton(settings)
    if option and settings.solving.solver not in ("auto", "exact"):
        raise InputError(f"{option} does not go with --solver {settings.solving.solver}. Leave the solver out.")
    if option and settings.penalty.alpha == "auto":
        raise InputError(f"{option} does not go with --alpha auto. Give a number.")
    for name in given:
        takers = [solver for solver, names in SUPPORTED.items() if name in names]
        if takers and settings.solving.solver not in takers:
            solvers = " or ".join(solver for solver in takers if solver != "auto")
            raise InputError(f"{_as_given(name)} needs --solver {solvers}.")
    for pair, message in _EXCLUSIVE.items():
        if given >= set(pair):
            raise InputError(message.format(*(_as_given(name) for name in pair)))


_EXCLUSIVE = {
    ("formula", "target"): "{} names the target itself. Leave out {}.",
    ("formula", "features"): "{} names the features itself. Leave out {}.",
    ("date_format", "date_order"): "{} gives the order itself. Leave out {}.",
    ("learning_rate", "decay"): "Give either {} or {}, not both.",
    **{(name, "alpha"): "{} does not go with {}: a penalised fit has no errors." for name in ("errors", "cluster")},
    **{(name, "half_life"): "{} does not go with {}, which has no standard errors." for name in ("errors", "cluster")},
}


def needing_newton(settings: Settings) -> str | None:
    """An option that takes the fit beyond least squares, if there is one."""
    columns = settings.columns
    if columns.family != "gaussian":
        return f"--family {columns.family}"
    if columns.offset:
        return "--offset"
    return "offset()" if re.search(r"(?<![\w.`])offset\s*\(", columns.formula or "") else None


def needing_complete_moments(settings: Settings) -> str | None:
    """An option that cannot do without the products of all columns, if there is one."""
    if settings.solving.solver == "exact":
        return "--solver exact"
    if settings.penalty.alpha == "auto":
        return "--alpha auto"
    return needing_newton(settings) or next(
        (_as_given(name) for name in _FROM_MOMENTS if name in settings.options()), None
    )
