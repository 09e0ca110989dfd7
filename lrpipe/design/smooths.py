"""Which terms are smoothed. A smooth's inputs are terms too, and those give its straight part."""

from collections.abc import Mapping, Sequence

from lrpipe.design.calls import CURVE_KNOTS
from lrpipe.design.design import FactorTerm, Smooth, Variable
from lrpipe.design.formula import Term
from lrpipe.design.scope import fold_name, type_of
from lrpipe.design.variables import SmoothCall
from lrpipe.errors import InputError, quoted, suggestion


def with_inputs(terms: Sequence[Term], calls: Mapping[Variable, SmoothCall]) -> tuple[list[Term], list[SmoothCall]]:
    """The terms with each smooth's inputs in its place, and those smooths."""
    plain: list[Term] = []
    found: list[SmoothCall] = []
    for term in terms:
        smooth = next((calls[variable] for variable in term if variable in calls), None)
        if smooth and len(term) > 1:
            raise InputError(
                f"--formula crosses {quoted(smooth.name)} with another term. For a curve in each level write "
                "s(x, by=g), and for a surface te(a, b)."
            )
        plain += [(variable,) for variable in (*smooth.inputs, smooth.by) if variable] if smooth else [term]
        found += filter(None, [smooth])
    _refuse_repeats(found)
    return list(dict.fromkeys(plain)), found


def _refuse_repeats(found: Sequence[SmoothCall]) -> None:
    seen: dict[tuple[frozenset[Variable], Variable | None], SmoothCall] = {}
    for call in found:
        if (first := seen.setdefault((frozenset(call.inputs), call.by), call)).knots != call.knots:
            raise InputError(f"--formula has both {quoted(first.name)} and {quoted(call.name)}. Keep one of them.")


def asked_for(names: Sequence[str], terms: Sequence[Term]) -> list[SmoothCall]:
    """Those that `--smooth` names."""
    alone = {fold_name(term[0].name): term[0] for term in terms if len(term) == 1}
    numbers = {
        name: variable
        for name, variable in alone.items()
        if not variable.categorical and not variable.whole and type_of(variable.expr) == "number"
    }
    is_all = list(names) == ["all"] and "all" not in numbers
    if is_all and not numbers:
        raise InputError("--smooth all finds no numeric feature to smooth. Leave it out.")
    for name in () if is_all else names:
        if fold_name(name) not in numbers:
            hint = suggestion(name, (variable.name for variable in numbers.values()))
            raise InputError(f"--smooth names {quoted(name)}, which is not a numeric feature. {hint}")
    chosen = numbers.values() if is_all else (numbers[fold_name(name)] for name in names)
    return [SmoothCall(f"s({each.name})", (each,), None, CURVE_KNOTS, is_all) for each in chosen]


def placed(
    calls: Sequence[SmoothCall], numbers: Sequence[Variable], factors: Sequence[FactorTerm]
) -> tuple[Smooth, ...]:
    """Curves by level are added to a common one. That, like one from `--smooth`, gives way to one in the formula."""
    places = {number.name: j for j, number in enumerate(numbers)}
    categories = {factor.name: f for f, factor in enumerate(factors)}
    smooths: dict[tuple[frozenset[int], int], Smooth] = {}
    for call in sorted(calls, key=lambda call: call.by is not None):
        inputs = tuple(places[variable.name] for variable in call.inputs)
        for factor in (-1, *([categories[call.by.name]] if call.by else ())):
            smooth = Smooth(call.name, inputs, call.knots, factor, call.optional)
            smooths.setdefault((frozenset(inputs), factor), smooth)
    return tuple(smooths.values())
