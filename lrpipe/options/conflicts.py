"""What each solver supports, and so which options would have no effect."""

from collections.abc import Mapping
from typing import Any

from lrpipe.errors import InputError
from lrpipe.options.groups import Settings, flag

_RATES = ("epochs", "learning_rate", "decay")
_FROM_MOMENTS = ("l1_ratio", "errors", "cluster", "smooth")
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


def overlaid(remembered: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A remembered option goes when the one that it belongs to gets another value."""
    owners = {"power": "family", "quantile": "loss"}
    gone = {name for name, owner in owners.items() if owner in given and given[owner] != remembered.get(owner)}
    return {name: value for name, value in remembered.items() if name not in gone} | dict(given)


def refuse_conflicts(settings: Settings) -> None:
    """Refuse, by name, every option that the others would leave without effect."""
    given = settings.options().keys()
    penalised = settings.penalty.applies
    for name in given & {"l1_ratio", "standardize"} if not penalised else ():
        raise InputError(f"{flag(name)} needs a penalty. Add --alpha.")
    if "power" in given and settings.columns.family != "tweedie":
        raise InputError("--power needs --family tweedie.")
    if "quantile" in given and settings.columns.loss != "quantile":
        raise InputError("--quantile needs --loss quantile.")
    if settings.columns.loss != "squared" and (option := _beyond_losses(settings)):
        raise InputError(f"--loss {settings.columns.loss} does not go with {option}.")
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


def refuse_beside_smooths(settings: Settings) -> None:
    """For the smooths that only the formula shows, too."""
    if settings.solving.solver not in ("auto", "exact"):
        raise InputError(
            f"Smooths do not go with --solver {settings.solving.solver}. Leave it out, or use bs(x, df=6)."
        )
    if settings.penalty.applies:
        raise InputError("Smooths do not go with --alpha: they have a penalty of their own. Leave it out, or use bs().")


def refuse_beside_absorbed(settings: Settings, has_offset: bool, has_smooths: bool) -> None:
    columns = settings.columns
    as_category = "Make them categories in the formula instead, as in C(g)"
    others = {
        f"--family {columns.family}. {as_category}": columns.family != "gaussian",
        f"--loss {columns.loss}. {as_category}": columns.loss != "squared",
        f"--alpha. {as_category}": settings.penalty.applies,
        f"--solver {settings.solving.solver}. Leave it out": settings.solving.solver not in ("auto", "exact"),
        "--no-intercept, since they span a constant. Leave it out": not columns.intercept,
        "an offset. Take it off the target, as in I(y - z) ~ x": has_offset,
        "smooths. For a curve, write bs(x, df=6)": has_smooths,
    }
    for other in (other for other, is_given in others.items() if is_given):
        raise InputError(f"Absorbed effects do not go with {other}.")


def _beyond_losses(settings: Settings) -> str | None:
    """An option that the Huber and quantile losses cannot honour, with the remedy."""
    if settings.columns.family != "gaussian":
        return f"--family {settings.columns.family}, which has its own. Leave one of them out"
    if settings.solving.solver not in ("auto", "exact"):
        return f"--solver {settings.solving.solver}. Leave the solver out"
    if settings.penalty.alpha == "auto":
        return "--alpha auto. Give a number"
    return "--l1-ratio: its only penalty is ridge" if settings.penalty.l1_ratio else None


def needing_complete_moments(settings: Settings) -> str | None:
    """An option that cannot do without the products of all columns, if there is one."""
    if settings.solving.solver == "exact":
        return "--solver exact"
    if settings.retraining.half_life == "auto":
        return "--half-life auto"
    if settings.columns.loss != "squared":
        return f"--loss {settings.columns.loss}"
    return next((_as_given(name) for name in _FROM_MOMENTS if name in settings.options()), None)
