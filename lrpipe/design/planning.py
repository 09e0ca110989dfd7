"""From the user's options and what is known of the columns to a design."""

import functools
import re
from collections.abc import Mapping, Sequence

from lrpipe.design import smooths
from lrpipe.design.comparison import as_time
from lrpipe.design.contrasts import choose_contrasts
from lrpipe.design.design import Design, FactorTerm, Variable, columns_of, product
from lrpipe.design.expression import Expr
from lrpipe.design.formula import Formula, Term, has_dot, parse_formula
from lrpipe.design.grouping import absorbed_of, clusters_of
from lrpipe.design.language import Parser, derive
from lrpipe.design.scope import Column, Scope, Summary, as_number, constant, on_clock, type_of
from lrpipe.design.variables import Variables, category
from lrpipe.errors import InputError, listed, quoted
from lrpipe.options.groups import Columns

_NAMES = re.compile(r"""`([^`]+)`|\bQ\(\s*(?:'([^']*)'|"([^"]*)")|'[^']*'|"[^"]*"|(\b[^\W\d][\w.]*+)(\s*\()?""")


def _names_in(text: str) -> list[str]:
    """The words of an expression or formula that may be columns."""
    names = []
    for *in_quotes, word, called in _NAMES.findall(text):
        names += [*in_quotes, word.rpartition(".")[0] if called else word]  # x.isna() names x
    return list(filter(None, names))


def named_columns(roles: Columns) -> list[str]:
    """Words that the options may mean as columns."""
    texts = [
        roles.formula or "",
        roles.where or "",
        roles.offset or "",
        *(text.partition("=")[2] for text in roles.derive),
    ]
    special = filter(None, [roles.target, roles.weights, roles.cluster, roles.split_by, roles.time])
    listed = [name.strip() for text in (roles.cluster or "", *roles.absorb) for name in re.split("[,^]", text)]
    return [
        *special,
        *filter(None, listed),
        *roles.features,
        *roles.categorical,
        *(name for text in texts for name in _names_in(text)),
    ]


def takes_all_columns(roles: Columns) -> bool:
    """Whether every suitable column is a feature without being named."""
    return has_dot(roles.formula) if roles.formula else not roles.features


def plan_design(
    roles: Columns,
    columns: Mapping[str, Column],
    source: str,
    summaries: Mapping[Expr, Summary] | None = None,
    has_date_format: bool = False,
) -> Design:
    """Until it has all the `summaries` that its terms need, some are `pending`."""
    scope = Scope(columns, source, summaries)
    for definition in roles.derive:
        derive(scope, definition)
    special = {name: _role(scope, roles, name) for name in ("weights", "split_by")}
    categorical = {scope.resolve(name) for name in roles.categorical}
    taken = {scope.resolve(name) for name in roles.exclude}
    variables = Variables(scope, categorical)
    clusters = clusters_of(roles, scope)
    absorbed = absorbed_of(roles, variables)
    grouping = [part for each in (*filter(None, special.values()), *clusters) for part in each.parts or [each]]
    taken |= {scope.resolve(each.name) for each in grouping} - categorical
    taken |= {name for each in absorbed if not each.parts and (name := scope.find(each.name))}
    taken |= {name for each in absorbed for part in each.parts if (name := scope.find(part.name))}
    offsets = (
        [Variable(roles.offset, as_number(Parser(scope, roles.offset, "--offset").parse()))] if roles.offset else []
    )
    taken |= set(columns_of(offsets)) - {scope.resolve(name) for name in roles.features}
    left_out = {
        name: column.unsuitable or column.doubt
        for name, column in columns.items()
        if (column.unsuitable or column.doubt) and name not in categorical | taken and scope[name].column == name
    }
    others = [name for name in scope.columns if name not in taken and name not in left_out]

    formula = _formula(roles, variables, others)
    intercept = (formula.intercept and roles.intercept) or bool(absorbed)  # effects span a constant
    if not formula.terms and not intercept:
        raise InputError("The model has no terms. Name some features, or keep the intercept.")
    terms, smoothed = smooths.with_inputs(formula.terms, variables.smooths)
    smoothed += smooths.asked_for(roles.smooth, terms)
    if smoothed and roles.loss != "squared":
        raise InputError(f"--loss {roles.loss} does not go with smooths. For a curve, write bs(x, df=6) in a formula.")
    features = list(dict.fromkeys(variable for term in terms for variable in term))
    if any(
        variable.expr == formula.target.expr
        for variable in features
        if variable in {v for s in smoothed for v in s.inputs}
    ):
        raise InputError(f"--formula smooths its target {quoted(formula.target.name)}. Take it out after the ~.")
    _refuse_idle_and_doubtful(roles, scope, features, categorical, absorbed)
    # Listed features are no formula: there, a yes/no column is 0 or 1 with or without an intercept.
    booleans = [v for v in features if roles.formula and not v.categorical and type_of(v.expr) == "boolean"]
    as_categories = {variable: category(variable.name, variable.expr, scope) for variable in booleans}
    numbers, factors = _place(choose_contrasts(terms, intercept, as_categories))
    if smoothed and not intercept and all(factor.multiplier is not None for factor in factors):
        raise InputError(
            "A smooth averages 0, so it needs an intercept, or a category in its place. Keep the intercept."
        )
    where = roles.where and Variable(roles.where, Parser(scope, roles.where, "--where").parse_condition())
    if where and where.expr.is_pending:
        raise InputError("--where cannot use scale or center, which depend on the rows that it keeps. Use numbers.")

    used = columns_of([formula.target, *features, *absorbed])
    left_out = {name: why for name, why in left_out.items() if name not in used}
    if formula.target.expr.column is None:
        sources = [name for name in columns_of([formula.target]) if name in others and name not in columns_of(features)]
        left_out |= dict.fromkeys(sources, "part of the target")
    remarks = [columns[name].remark for name in columns_of(features) if name not in categorical]
    target, event = _as_event(scope, formula.target) if roles.family == "binomial" else (formula.target, None)
    is_dated = has_date_format and roles.every not in (None, "auto")
    time = _time(scope, roles.time, is_dated) if roles.time else None
    return Design(
        target=target,
        event=event,
        family_name=roles.family,
        power=roles.power,
        loss=roles.loss,
        quantile=roles.quantile,
        offset=_summed([*offsets, *formula.offsets]),
        numeric=numbers,
        factors=factors,
        smooths=smooths.placed(smoothed, numbers, factors),
        derived=_derived(scope, [*features, *offsets]),
        intercept=intercept,
        missing=roles.missing,
        where=where or None,
        left_out=left_out if takes_all_columns(roles) else {},
        code_like=tuple(v.name for v in numbers if v.expr.column and columns[v.expr.column].code_like),
        remarks=tuple(dict.fromkeys(filter(None, [*scope.remarks, *remarks]))),
        weights=special["weights"],
        cluster=clusters[0] if clusters else None,
        more_clusters=tuple(clusters[1:]),
        absorbed=absorbed,
        split_by=special["split_by"],
        time=None if roles.every else time,
        period=_period(time, roles.every) if time and roles.every else None,
    )


def _derived(scope: Scope, variables: list[Variable]) -> dict[str, Expr]:
    """The derived columns that these are made of."""
    computed = {name: expr for name, expr in scope.columns.items() if expr.column is None}
    nodes = {node for variable in variables for node in variable.expr.walk()} if computed else set()
    return {name: expr for name, expr in computed.items() if expr in nodes}


def _summed(offsets: list[Variable]) -> Variable | None:
    if not offsets:
        return None
    total = functools.reduce(lambda a, b: Expr("+", (a, b)), (offset.expr for offset in offsets))
    return Variable(" + ".join(offset.name for offset in offsets), total)


def _as_event(scope: Scope, target: Variable) -> tuple[Variable, str | None]:
    """A column of two labels as 0 and 1. As in R, the second is the event. Any other label becomes 2, an error."""
    facts = scope.facts(target.expr)
    if facts.type != "text" or facts.digits or facts.truths:
        return target, None
    labels = [label for label in facts.order if label in facts.labels] or facts.labels
    if len(labels) != 2:
        raise InputError(
            f"--family binomial needs a target with two labels, and {quoted(target.name)} has "
            f"{listed(labels) or 'one, or very many'}. Name the event with a formula like \"I(y == 'a') ~ .\", "
            "which also goes with a --where that leaves two."
        )
    first, second = (
        Expr("==", (Expr("text", value=target.expr.column), Expr("constant", value=each))) for each in labels
    )
    expr = Expr("where", (second, constant(1), Expr("where", (first, constant(0), constant(2)))))
    return Variable(target.name, expr), labels[1]


def _role(scope: Scope, roles: Columns, option: str) -> Variable | None:
    if (name := getattr(roles, option)) is None:
        return None
    if option == "weights":
        return Variable(name, as_number(scope[name]))
    return category(name, scope[name], scope)


def _time(scope: Scope, name: str, is_dated: bool) -> Variable:
    """Text is read as times, so that a cell that is none is reported with its place. So are digits, if `is_dated`."""
    expr = scope[name]
    is_written = (expr.op == "text" and not scope.facts(expr).digits) or (is_dated and expr.column is not None)
    return Variable(name, as_number(as_time(expr) if is_written else expr))


def _period(time: Variable, every: str) -> Variable:
    if time.expr.op == "epoch":
        return Variable(time.name, Expr("epoch", (Expr("wall", (on_clock(time.expr.args[0]),)),)))
    if every != "auto":
        raise InputError(
            f"--every needs times, and {quoted(time.name)} holds numbers. Leave it out, so that each value is a "
            "period. If they are dates such as 20240131, pass --date-format %Y%m%d."
        )
    return time


def _formula(roles: Columns, variables: Variables, others: list[str]) -> Formula:
    if roles.formula:
        if roles.exclude and not takes_all_columns(roles):
            raise InputError("--exclude only narrows the `.` of a formula. Take the column out of the formula instead.")
        return parse_formula(roles.formula, variables, others)
    if roles.target is None:
        raise InputError("Say which column to predict, with --target or --formula.")
    scope = variables.scope
    target = Variable(roles.target, as_number(scope[roles.target]))
    column = scope.resolve(roles.target)
    if column in map(scope.resolve, (*roles.features, *roles.categorical)):
        raise InputError(f"{quoted(column)} is the target, so it cannot be a feature too.")
    names = roles.features or [name for name in others if name not in variables.sources(target)]
    excluded = {scope.resolve(name) for name in roles.exclude}
    features = dict.fromkeys(variables.column(name) for name in names if scope.resolve(name) not in excluded)
    return Formula(target, [(feature,) for feature in features], True)


def _refuse_idle_and_doubtful(
    roles: Columns, scope: Scope, features: list[Variable], categorical: set[str], absorbed: Sequence[Variable]
) -> None:
    categories = [variable for variable in features if variable.categorical]
    for name in roles.categorical:
        if not set(columns_of([*categories, *absorbed])) & dict(scope[name].needs()).keys():
            raise InputError(f"--categorical names {quoted(name)}, which is not among the features. Add it there.")
    for variable in categories:
        named = scope.find(variable.name)  # None for C(x), which settles the doubt too
        if named and named not in categorical and (doubt := scope.facts(variable.expr).doubt):
            raise InputError(
                f"Column {quoted(variable.name)} holds {doubt}. Leave only the numbers in its cells, "
                f"or to give each value an effect of its own, pass --categorical {quoted(variable.name)}."
            )


def _place(terms: list[Term]) -> tuple[tuple[Variable, ...], tuple[FactorTerm, ...]]:
    numbers = []
    factors = []
    for position, term in enumerate(terms):
        if any(variable.categorical for variable in term):
            factors.append(FactorTerm(term, position))
        else:
            name = ":".join(variable.name for variable in term)
            whole = ":".join(v.whole or v.name for v in term) if any(v.whole for v in term) else ""
            numbers.append(Variable(name, product([variable.expr for variable in term]), position, whole=whole))
    return tuple(numbers), tuple(factors)
