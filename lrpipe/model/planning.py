"""From the user's options and what is known of the columns to a design."""

import re
from collections.abc import Mapping

from lrpipe.model.contrasts import choose_contrasts
from lrpipe.model.design import Design, FactorTerm, Variable, columns_of, product
from lrpipe.model.formula import Formula, Term, has_dot, parse_formula
from lrpipe.model.language import Parser, derive
from lrpipe.model.scope import Column, Scope, as_number, type_of
from lrpipe.model.variables import Variables, category
from lrpipe.runtime.errors import InputError, quoted
from lrpipe.runtime.settings import Settings

_NAMES = re.compile(r"""`([^`]+)`|\bQ\(\s*(?:'([^']*)'|"([^"]*)")|'[^']*'|"[^"]*"|(\b[^\W\d][\w.]*+)(\s*\()?""")


def _names_in(text: str) -> list[str]:
    """The words of an expression or formula that may be columns."""
    names = []
    for *in_quotes, word, called in _NAMES.findall(text):
        names += [*in_quotes, word.rpartition(".")[0] if called else word]  # x.isna() names x
    return list(filter(None, names))


def named_columns(settings: Settings) -> list[str]:
    """Words that the options may mean as columns."""
    texts = [settings.formula or "", settings.where or "", *(text.partition("=")[2] for text in settings.derive)]
    roles = filter(None, [settings.target, settings.weights, settings.cluster, settings.split_by])
    return [*roles, *settings.features, *settings.categorical, *(name for text in texts for name in _names_in(text))]


def takes_all_columns(settings: Settings) -> bool:
    """Whether every suitable column is a feature without being named."""
    return has_dot(settings.formula) if settings.formula else not settings.features


def plan_design(settings: Settings, columns: Mapping[str, Column], source: str) -> Design:
    scope = Scope(columns, source)
    for definition in settings.derive:
        derive(scope, definition)
    roles = {name: _role(scope, settings, name) for name in ("weights", "cluster", "split_by")}
    categorical = {scope.resolve(name) for name in settings.categorical}
    taken = {scope.resolve(name) for name in settings.exclude}
    taken |= {scope.resolve(role.name) for role in roles.values() if role} - categorical
    left_out = {
        name: column.unsuitable or column.doubt
        for name, column in columns.items()
        if (column.unsuitable or column.doubt) and name not in categorical | taken and scope[name].column == name
    }
    others = [name for name in scope.columns if name not in taken and name not in left_out]

    variables = Variables(scope, categorical)
    formula = _formula(settings, variables, others)
    intercept = formula.intercept and settings.intercept
    if not formula.terms and not intercept:
        raise InputError("The model has no terms. Name some features, or keep the intercept.")
    features = list(dict.fromkeys(variable for term in formula.terms for variable in term))
    _refuse_idle_and_doubtful(settings, scope, features, categorical)
    # Listed features are no formula: there, a yes/no column is 0 or 1 with or without an intercept.
    booleans = [v for v in features if settings.formula and not v.categorical and type_of(v.expr) == "boolean"]
    as_categories = {variable: category(variable.name, variable.expr, scope) for variable in booleans}
    numbers, factors = _place(choose_contrasts(formula.terms, intercept, as_categories))
    where = settings.where and Variable(settings.where, Parser(scope, settings.where, "--where").parse_condition())

    used = columns_of([formula.target, *features])
    left_out = {name: why for name, why in left_out.items() if name not in used}
    if formula.target.expr.column is None:
        sources = [name for name in columns_of([formula.target]) if name in others and name not in columns_of(features)]
        left_out |= dict.fromkeys(sources, "part of the target")
    remarks = [columns[v.expr.column].remark for v in features if v.expr.column and v.expr.column not in categorical]
    return Design(
        target=formula.target,
        numbers=numbers,
        factors=factors,
        intercept=intercept,
        missing=settings.missing,
        where=where or None,
        left_out=left_out if takes_all_columns(settings) else {},
        code_like=tuple(v.name for v in numbers if v.expr.column and columns[v.expr.column].code_like),
        remarks=tuple(dict.fromkeys(filter(None, [*scope.remarks, *remarks]))),
        weights=roles["weights"],
        cluster=roles["cluster"],
        split_by=roles["split_by"],
    )


def _role(scope: Scope, settings: Settings, option: str) -> Variable | None:
    if (name := getattr(settings, option)) is None:
        return None
    if option == "weights":
        return Variable(name, as_number(scope[name]))
    return category(name, scope[name], scope)


def _formula(settings: Settings, variables: Variables, others: list[str]) -> Formula:
    if settings.formula:
        if settings.exclude and not takes_all_columns(settings):
            raise InputError("--exclude only narrows the `.` of a formula. Take the column out of the formula instead.")
        return parse_formula(settings.formula, variables, others)
    if settings.target is None:
        raise InputError("Say which column to predict, with --target or --formula.")
    scope = variables.scope
    target = Variable(settings.target, as_number(scope[settings.target]))
    column = scope.resolve(settings.target)
    if column in map(scope.resolve, (*settings.features, *settings.categorical)):
        raise InputError(f"{quoted(column)} is the target, so it cannot be a feature too.")
    names = settings.features or [name for name in others if name not in variables.sources(target)]
    excluded = {scope.resolve(name) for name in settings.exclude}
    features = dict.fromkeys(variables.column(name) for name in names if scope.resolve(name) not in excluded)
    return Formula(target, [(feature,) for feature in features], True)


def _refuse_idle_and_doubtful(
    settings: Settings, scope: Scope, features: list[Variable], categorical: set[str]
) -> None:
    categories = [variable for variable in features if variable.categorical]
    for name in settings.categorical:
        if not set(columns_of(categories)) & dict(scope[name].needs()).keys():
            raise InputError(f"--categorical names {quoted(name)}, which is not among the features. Add it there.")
    for variable in categories:
        named = scope.find(variable.name)  # None for C(x), which settles the doubt too
        if named and named not in categorical and (doubt := scope.facts(variable.expr).doubt):
            raise InputError(
                f"Column {quoted(variable.name)} holds {doubt}. Leave only the numbers in its cells, "
                f"or to give each value an effect of its own, pass --categorical {quoted(variable.name)}."
            )


def _place(terms: list[Term]) -> tuple[tuple[Variable, ...], tuple[FactorTerm, ...]]:
    numbers, factors = [], []
    for position, term in enumerate(terms):
        if any(variable.categorical for variable in term):
            factors.append(FactorTerm(term, position))
        else:
            name = ":".join(variable.name for variable in term)
            numbers.append(Variable(name, product([variable.expr for variable in term]), position))
    return tuple(numbers), tuple(factors)
