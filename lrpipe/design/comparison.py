"""Comparisons. Each is made in the type of its column, and one that makes no sense is refused."""

import re
from datetime import UTC, datetime

from lrpipe import limits
from lrpipe.design.batch import label_of
from lrpipe.design.expression import LONG, WHOLE_OPS, Expr
from lrpipe.design.notation import FALSE_WORDS, MARKERS, TRUE_WORDS
from lrpipe.design.scope import Scope, as_number, constant, on_clock, type_of
from lrpipe.errors import listed, quoted, suggestion

_TIME_EXAMPLE = "Write a time as text, like '2024-01-31' or '2024-01-31 08:00'"


class Senseless(Exception):
    """Says what is wrong with an expression, as the rest of a sentence that begins with it."""


def number_literal(value: float) -> Expr:
    if not abs(value) <= limits.MAGNITUDE:
        raise Senseless(f"holds a number beyond ±{limits.MAGNITUDE:g}")
    if isinstance(value, int) and LONG <= abs(value) < 10**36:
        return Expr("integer", value=str(value))
    return constant(value)


def exactly(expr: Expr) -> Expr:
    """The same number, with its columns read in their own type."""
    if expr.op == "number":
        return Expr("exact", value=expr.value)
    if expr.op in (*WHOLE_OPS, "*", "/", "abs"):
        return Expr(expr.op, tuple(map(exactly, expr.args)))
    return expr


def as_time(expr: Expr) -> Expr:
    """A written time with an offset stays so, and one without is on the model's clock."""
    if type_of(expr) == "time":
        return expr
    if expr.column is not None and expr.op != "boolean":
        return Expr("time", value=expr.value)
    if not _is_text_literal(expr):
        raise Senseless(f"has a number where a time is needed. {_TIME_EXAMPLE}")
    try:
        written = datetime.fromisoformat(str(expr.value))
        return Expr("instant", value=(written.astimezone(UTC) if written.tzinfo else written).isoformat())
    except (ValueError, OverflowError):
        raise Senseless(f"holds {quoted(expr.value)}, which is not a time. {_TIME_EXAMPLE}") from None


def elapsed(later: Expr, earlier: Expr) -> Expr:
    """The seconds between two times. They are instants, unless one is only a reading of the clock."""
    times = (as_time(later), as_time(earlier))
    if not all(time.op == "time" or str(time.value).endswith("+00:00") for time in times):
        times = (on_clock(times[0]), on_clock(times[1]))
    return Expr("elapsed", times)


def compare(op: str, a: Expr, b: Expr, scope: Scope) -> Expr:
    if not a.needs() and not b.needs():
        raise Senseless("compares two constants. Write a column's name without quotes, or in `backticks`")
    if not a.needs():
        mirrored = op.translate(str.maketrans("<>", "><"))
        return compare(mirrored, b, a, scope)
    types = (type_of(a), type_of(b))
    if "time" in types or (types[0] == "number" and _is_date_literal(b)):
        return Expr(op, (elapsed(a, b), constant(0)))
    if types == ("text", "text"):
        return _compare_labels(op, a, b, scope)
    if types[0] == "text" and b.op in ("constant", "integer") and not scope.facts(a).digits and op in ("==", "!="):
        return _compare_with_level(op, a, b, scope)
    if _is_text_literal(b):
        b = _read_literal(str(b.value), a, scope)
    for side in (a, b):
        if type_of(side) == "text" and not scope.facts(side).digits:
            raise Senseless(f"compares {_described(side)} with a number. Compare it with a level in quotes")
    if types[0] == "boolean" and b.op == "constant" and op in ("==", "!=") and b.value not in (0, 1):
        raise Senseless(f"compares {_described(a)} with {b.value:g}. Compare it with True or False")
    return Expr(op, (exactly(as_number(a)), exactly(as_number(b))))


def _described(expr: Expr) -> str:
    what = {"number": "a number", "boolean": "a yes/no value", "text": "text", "time": "a time"}[type_of(expr)]
    return what if expr.column is None else f"{quoted(expr.column)}, which is {what},"


def _is_text_literal(expr: Expr) -> bool:
    return expr.op == "constant" and isinstance(expr.value, str)


def _is_date_literal(expr: Expr) -> bool:
    return _is_text_literal(expr) and re.match(r"\d{4}-\d\d-\d\d", str(expr.value)) is not None


def _read_literal(text: str, other: Expr, scope: Scope) -> Expr:
    """Quoted text as the number that it would be in the column `other`."""
    word = text.strip().lower()
    if type_of(other) == "boolean" and word in (*TRUE_WORDS, *FALSE_WORDS):
        return constant(word in TRUE_WORDS)
    if re.fullmatch(r"[-+]?[0-9]{1,36}", word):
        return number_literal(int(word))
    if re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?", word):
        return number_literal(float(word))
    if scope.facts(other).seconds and (clock := re.fullmatch(r"([0-9]{1,9}):([0-5][0-9])(?::([0-5][0-9]))?", word)):
        hours, minutes, seconds = map(int, clock.groups("0"))
        return constant(3600 * hours + 60 * minutes + seconds)
    remedy = "Test for a missing value with isna()" if text in ("", *MARKERS) else "Put column names in `backticks`"
    raise Senseless(f"compares {_described(other)} with the text {quoted(text)}. {remedy}")


def _compare_with_level(op: str, text: Expr, number: Expr, scope: Scope) -> Expr:
    """A number names a level, as in `kids == 2` where another level is 3+."""
    label = label_of(number.value)
    levels = scope.facts(text).levels
    if levels is not None and label not in levels:
        raise Senseless(f"compares {_described(text)} with a number. Compare it with a level in quotes")
    return Expr(op, (text, Expr("constant", value=label)))


def _compare_labels(op: str, a: Expr, b: Expr, scope: Scope) -> Expr:
    facts = scope.facts(a)
    if _is_text_literal(b):
        b = Expr("constant", value=label_of(b.value))
    if op in ("==", "!="):
        if _is_text_literal(b) and facts.levels is not None and b.value not in facts.levels:
            hint = suggestion(str(b.value), sorted(facts.levels))
            scope.remarks.append(f"{a.column} is compared with {quoted(b.value)}, which no row has. {hint}")
        return Expr(op, (a, b))
    if not facts.ranked and not scope.facts(b).ranked:
        return Expr(op, (a, b))
    order = tuple(Expr("constant", value=level) for level in facts.order)
    if _is_text_literal(b):
        if b not in order:
            raise Senseless(f"holds {quoted(b.value)}, which is not among the ordered levels {listed(facts.order)}")
        return Expr(op, (Expr("rank", (a, *order)), constant(order.index(b))))
    if scope.facts(b).order != facts.order:
        raise Senseless("compares categories whose levels are in different orders")
    return Expr(op, (Expr("rank", (a, *order)), Expr("rank", (b, *order))))
