"""The model as one SQL expression, in DuckDB's dialect."""

from lrpipe.model.batch import MISSING
from lrpipe.model.design import ABSENT, JOINER, FactorTerm
from lrpipe.model.expression import Expr
from lrpipe.model.fitted import Fitted
from lrpipe.model.language import kind_of

_REAL = "DOUBLE PRECISION"
_TEMPLATES = {
    **{op: f"({{0}} {op} {{1}})" for op in "+-*"},
    **{op: f"CAST({{0}} {op.replace('==', '=')} {{1}} AS INTEGER)" for op in ("==", "!=", "<", "<=", ">", ">=")},
    "/": f"(CAST({{0}} AS {_REAL}) / NULLIF({{1}}, 0))",
    "//": f"floor(CAST({{0}} AS {_REAL}) / NULLIF({{1}}, 0))",
    "%": f"({{0}} - {{1}} * floor(CAST({{0}} AS {_REAL}) / NULLIF({{1}}, 0)))",
    "**": "CASE WHEN {0} > 0 OR ({0} = 0 AND {1} >= 0) OR ({0} < 0 AND {1} = floor({1})) THEN power({0}, {1}) END",
    "not": "CAST({0} = 0 AS INTEGER)",
    "isna": "CAST({0} IS NULL AS INTEGER)",
    "otherwise": "COALESCE({0}, {1})",
    "log": "ln(CASE WHEN {0} > 0 THEN {0} END)",
    "log10": "log10(CASE WHEN {0} > 0 THEN {0} END)",
    "log1p": "ln(CASE WHEN {0} > -1 THEN 1 + {0} END)",
    "exp": "exp(CASE WHEN {0} < 709.78 THEN {0} END)",
    "sqrt": "sqrt(CASE WHEN {0} >= 0 THEN {0} END)",
    "abs": "abs({0})",
    "floor": "floor({0})",
    "clip": "CASE WHEN {0} < {1} THEN {1} WHEN {0} > {2} THEN {2} ELSE {0} END",
    **{part: f"EXTRACT({part} FROM {{0}})" for part in ("hour", "month", "year", "epoch")},
    "weekday": "(EXTRACT(isodow FROM {0}) - 1)",
    "elapsed": "EXTRACT(epoch FROM {0} - {1})",
    "wall": "{0}",
}


def _text(value: str) -> str:
    return "'" + value.replace("'", "''") + "'"


def _name(column: str) -> str:
    return '"' + column.replace('"', '""') + '"'


def _real(value: float) -> str:
    return f"{value:.17e}"  # with an exponent it is a double, not a decimal that could overflow


def _label(sql: str) -> str:
    """As `Levels.tidy` spells it."""
    trimmed = f"regexp_replace(CAST({sql} AS VARCHAR), '^\\s+|\\s+$', '', 'g')"
    whole = f"regexp_replace({trimmed}, '^(-?(0|[1-9][0-9]*))\\.0+$', '\\1')"
    cased = f"regexp_replace(regexp_replace({whole}, '^(true|TRUE)$', 'True'), '^(false|FALSE)$', 'False')"
    return f"NULLIF({cased}, '')"


def _expression(expr: Expr) -> str:
    if expr.op == "number":
        return f"NULLIF(CAST({_name(str(expr.value))} AS {_REAL}), CAST('NaN' AS {_REAL}))"
    if expr.op == "text":
        return _label(_name(str(expr.value)))
    if expr.op in ("time", "instant"):
        return f"CAST({(_name if expr.op == 'time' else _text)(str(expr.value))} AS TIMESTAMP)"
    if expr.op == "constant":
        return _text(expr.value) if isinstance(expr.value, str) else f"({_real(expr.value or 0)})"
    arguments = [_expression(argument) for argument in expr.args]
    if expr.op in ("and", "or"):
        return "CAST(" + f" {expr.op.upper()} ".join(f"{each} != 0" for each in arguments) + " AS INTEGER)"
    return _TEMPLATES[expr.op].format(*arguments)


def _category(expr: Expr) -> str:
    return _expression(expr) if kind_of(expr) == "text" else _label(_expression(expr))


def _factor(factor: FactorTerm, labels: list[str], effects: list[float], unseen: float) -> str:
    parts = [f"COALESCE({_category(v.expr)}, {_text(MISSING)})" for v in factor.categories]
    scale = ""
    if factor.scale is not None:
        parts.append(f"CASE WHEN {_expression(factor.scale)} IS NULL THEN '{ABSENT}' ELSE '' END")
        scale = f" * COALESCE({_expression(factor.scale)}, 1)"
    joiner = f" || chr({ord(JOINER)}) || "
    cases = "".join(
        f"\n    WHEN {joiner.join(map(_text, label.split(JOINER)))} THEN {_real(effect)}"
        for label, effect in zip(labels, effects)
    )
    return f"CASE {joiner.join(parts)}{cases}\n    ELSE {_real(unseen)} END{scale}"


def to_sql(model: Fitted) -> str:
    design, p, basis = model.design, model.predictor, model.linear.basis
    summands = [_real(p.theta[0])]
    for j, number in enumerate(design.numbers):
        if_missing = p.theta[basis.indicators[j]] if basis.indicators[j] >= 0 else 0.0
        centred = f"({_expression(number.expr)} - ({_real(p.shift[j])}))"
        summands.append(f"COALESCE({_real(p.theta[1 + j])} * {centred}, {_real(if_missing)})")
    for f, factor in enumerate(design.factors):
        summands.append(_factor(factor, p.labels[f], p.theta[basis.levels(f)], p.unseen[f]))
    summands.append(_real(p.shift[-1]))
    while len(summands) > 1:  # nested sums stay within the depth that databases allow an expression
        summands = ["(" + "\n  + ".join(summands[i : i + 50]) + ")" for i in range(0, len(summands), 50)]
    if design.missing == "impute" or not design.features:
        return summands[0]
    present = " AND ".join(dict.fromkeys(f"{_expression(v.expr)} IS NOT NULL" for v in design.features))
    return f"CASE WHEN {present} THEN {summands[0]} END"
