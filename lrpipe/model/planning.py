"""From the user's options and a look at the data to a design."""

import re
from dataclasses import dataclass

from lrpipe.model.batch import Kind
from lrpipe.model.design import Design, FactorTerm, Variable, product
from lrpipe.model.formula import Term, choose_contrasts, parse_formula
from lrpipe.model.language import Parser, Scope, as_category, as_number, kind_of
from lrpipe.runtime.errors import InputError, quoted
from lrpipe.runtime.settings import Settings


@dataclass(frozen=True)
class ColumnGuess:
    """What a sample says about one column."""

    kind: Kind
    unsuitable: str = ""  # why it is no feature unless named
    code_like: bool = False
    levels: int = 0


def named_columns(settings: Settings) -> list[str]:
    """Words that the header line should hold, if the options name them as columns."""
    texts = [settings.formula or "", *(text.partition("=")[2] for text in settings.derive)]
    words = [a or b for text in texts for a, b in re.findall(r"`([^`]+)`|(\b[^\W\d][\w.]*+(?!\())", text)]
    return [*filter(None, [settings.target]), *settings.features, *words]


def plan_design(settings: Settings, columns: dict[str, ColumnGuess], source: str) -> Design:
    scope = Scope({name: guess.kind for name, guess in columns.items()}, source)
    for definition in settings.derive:
        scope.derive(definition)
    roles = {name: _role(scope, settings, name) for name in ("weights", "cluster", "split_by")}
    categorical = {scope.resolve(name) for name in settings.categorical}
    taken = {scope.resolve(name) for name in settings.exclude}
    taken |= {scope.resolve(role.name) for role in roles.values() if role} - categorical
    left_out = {
        name: guess.unsuitable
        for name, guess in columns.items()
        if guess.unsuitable and name not in categorical | taken and scope[name].column == name
    }
    others = [name for name in scope.columns if name not in taken and name not in left_out]

    if settings.formula:
        target, terms, intercept = parse_formula(settings.formula, scope, others, categorical)
        by_default = bool(re.search(r"[~+(]\s*\.\s*($|[-+):*])", settings.formula))
        if settings.exclude and not by_default:
            raise InputError("--exclude only narrows the `.` of a formula. Take the column out of the formula instead.")
    else:
        target, terms = _listed_terms(settings, scope, others, categorical)
        intercept, by_default = True, not settings.features
    intercept = intercept and settings.intercept
    if not terms and not intercept:
        raise InputError("The model has no terms. Name some features, or keep the intercept.")

    numbers, factors = _place(terms, intercept)
    used = {name for term in [(target,), *terms] for variable in term for name, _ in variable.expr.needs()}
    if idle := [name for name in settings.categorical if not used & dict(scope[name].needs()).keys()]:
        raise InputError(f"--categorical names {quoted(idle[0])}, which is not among the features. Add it there.")
    where = settings.where and Variable(settings.where, as_number(Parser(scope, settings.where, "--where").parse()))
    return Design(
        target=target,
        numbers=numbers,
        factors=factors,
        intercept=intercept,
        missing=settings.missing,
        where=where or None,
        left_out={name: why for name, why in left_out.items() if by_default and name not in used},
        code_like=tuple(v.name for v in numbers if v.expr.column and columns[v.expr.column].code_like),
        weights=roles["weights"],
        cluster=roles["cluster"],
        split_by=roles["split_by"],
    )


def _role(scope: Scope, settings: Settings, option: str) -> Variable | None:
    if (name := getattr(settings, option)) is None:
        return None
    if option == "weights":
        return Variable(name, as_number(scope[name]))
    return Variable(name, as_category(scope[name]), categorical=True)


def _listed_terms(
    settings: Settings, scope: Scope, others: list[str], categorical: set[str]
) -> tuple[Variable, list[Term]]:
    if settings.target is None:
        raise InputError("Say which column to predict, with --target or --formula.")
    target = scope.resolve(settings.target)
    excluded = {scope.resolve(name) for name in settings.exclude}
    features = {scope.resolve(name): name for name in settings.features}
    if target in features or target in categorical:
        raise InputError(f"{quoted(target)} is the target, so it cannot be a feature too.")
    if not features:
        # What a derived target is made of would give the answer away.
        sources = {target, *(name for name, _ in scope[target].needs())}
        features = {name: name for name in others if name not in sources}
    terms: list[Term] = []
    for column, name in features.items():
        expr = scope[column]
        if column not in excluded:
            is_category = column in categorical or kind_of(expr) == "text"
            typed = as_category(expr) if is_category else as_number(expr)
            terms.append((Variable(name, typed, categorical=is_category),))
    return Variable(settings.target, as_number(scope[target])), terms


def _place(terms: list[Term], intercept: bool) -> tuple[tuple[Variable, ...], tuple[FactorTerm, ...]]:
    numbers, factors = [], []
    for position, term in enumerate(choose_contrasts(terms, intercept)):
        if any(variable.categorical for variable in term):
            factors.append(FactorTerm(term, position))
        else:
            name = ":".join(variable.name for variable in term)
            numbers.append(Variable(name, product([variable.expr for variable in term]), position))
    return tuple(numbers), tuple(factors)
