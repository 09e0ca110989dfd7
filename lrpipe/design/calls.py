"""The arguments of a formula's calls that stand for several columns or for bins, as R, mgcv and patsy spell them."""

import ast
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from lrpipe import limits
from lrpipe.design import learned
from lrpipe.design.batch import label_of
from lrpipe.design.comparison import Senseless
from lrpipe.design.expression import Expr
from lrpipe.design.scope import Scope, constant, pending
from lrpipe.errors import listed, quoted

CURVE_KNOTS = 30
SURFACE_KNOTS = 24
LEVEL_KNOTS = 10
_TRUTHS = {"True": True, "TRUE": True, "T": True, "False": False, "FALSE": False, "F": False}


class Arguments:
    """Those after the inputs, by the names of the parameters."""

    def __init__(self, call: ast.Call, inputs: int, *names: str) -> None:
        extra = call.args[inputs:]
        self._given = dict(zip(names, extra)) | {str(each.arg): each.value for each in call.keywords}
        is_twice = len(self._given) < len(extra) + len(call.keywords)
        if is_twice or len(extra) > len(names) or len(call.args) < inputs or self._given.keys() - set(names):
            raise Senseless(f"has arguments that it does not take. After the column, it takes {listed(names)}")

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def __getitem__(self, name: str) -> ast.expr:
        return self._given[name]

    def items(self, name: str) -> list[ast.expr] | None:
        """None unless it is a list."""
        match self._given.get(name):
            case ast.List(items) | ast.Tuple(items) | ast.Call(ast.Name("c"), items, []):
                return items
        return None

    def numbers(self, name: str) -> list[float]:
        items = self.items(name)
        return [_number(name, item) for item in ([self[name]] if items is None else items)]

    def whole(self, name: str, default: int, least: int, most: int) -> int:
        value = _number(name, self[name]) if name in self else default
        if not least <= value <= most or value % 1:
            raise Senseless(f"must give {name} a whole number from {least} to {most}")
        return int(value)

    def truth(self, name: str, default: bool) -> bool:
        if name in self and ast.unparse(self[name]) not in _TRUTHS:
            raise Senseless(f"must give {name} True or False")
        return _TRUTHS[ast.unparse(self[name])] if name in self else default


def _number(name: str, node: ast.expr) -> float:
    try:
        value = float(ast.unparse(node).replace("np.", ""))
    except ValueError:
        value = math.nan
    if not (abs(value) <= limits.MAGNITUDE or (name == "breaks" and math.isinf(value))):
        raise Senseless(f"must give {name} plain numbers, not {quoted(ast.unparse(node))}")
    return value


def poly(call: ast.Call, x: Expr, scope: Scope) -> list[Expr]:
    arguments = Arguments(call, 1, "degree", "raw")
    degree = arguments.whole("degree", 1, 1, limits.DEGREE)
    if arguments.truth("raw", False):
        return [x, *(Expr("**", (x, constant(power))) for power in range(2, degree + 1))]
    summary = scope.summaries.get(x)
    return learned.orthogonal_powers(x, summary, degree) if summary else [pending(x)]


def bs(call: ast.Call, x: Expr, scope: Scope) -> list[Expr]:
    names = ("df", "knots", "degree", "include_intercept", "lower_bound", "upper_bound", "intercept", "Boundary_knots")
    arguments = Arguments(call, 1, *names)
    degree = arguments.whole("degree", 3, 1, limits.DEGREE)
    whole = arguments.truth("include_intercept", arguments.truth("intercept", False))
    least = degree + whole
    knots: list[float] | int = arguments.whole("df", least, least, limits.KNOTS) - least
    if "knots" in arguments:
        given = arguments.numbers("knots")
        if len(given) > limits.KNOTS or ("df" in arguments and len(given) != knots):
            raise Senseless(f"must give either df or knots, and at most {limits.KNOTS}")
        knots = given
    bounds = [_number(end, arguments[end]) if end in arguments else None for end in ("lower_bound", "upper_bound")]
    if "Boundary_knots" in arguments:
        bounds = [min(ends := arguments.numbers("Boundary_knots") or [0.0]), max(ends)]
    summary = scope.summaries.get(x)
    return learned.spline_basis(x, summary, knots, degree, bounds, whole) if summary else [pending(x)]


COLUMN_CALLS: dict[str, tuple[Callable[[ast.Call, Expr, Scope], list[Expr]], int]] = {
    "poly": (poly, 1),  # with the number of its first column
    "bs": (bs, 0),
}


class Bins(NamedTuple):
    expr: Expr
    labels: tuple[str, ...]


def cut(call: ast.Call, x: Expr, scope: Scope) -> Bins:
    arguments = Arguments(call, 1, "breaks", "labels", "include_lowest", "right")
    if "breaks" not in arguments:
        raise Senseless("needs breaks: a count of bins, or their edges, as in cut(x, [0, 10, 50])")
    if arguments.items("breaks") is not None:
        edges = sorted(arguments.numbers("breaks"))
    elif summary := scope.summaries.get(x):
        edges = learned.equal_bins(summary, arguments.whole("breaks", 0, 2, limits.KNOTS))
    else:
        return Bins(pending(x), ())
    if not 2 < len(edges) <= limits.KNOTS + 1 or any(low == high for low, high in itertools.pairwise(edges)):
        raise Senseless(f"must give from 3 to {limits.KNOTS + 1} different breaks")
    right = arguments.truth("right", True)
    closed = arguments.truth("include_lowest", False)
    labels = learned.bin_labels(edges, right, closed)
    if "labels" in arguments:
        given = [label_of(item.value) for item in arguments.items("labels") or () if isinstance(item, ast.Constant)]
        if not len(set(given)) == len(given) == len(labels):
            raise Senseless(f"must give {len(labels)} different labels, one for each bin")
        labels = given
    return Bins(learned.binned(x, edges, labels, right, closed), tuple(labels))


def knot_count(arguments: Arguments, inputs: int) -> int:
    """Along each input."""
    if inputs == 2:
        return arguments.whole("k", SURFACE_KNOTS, 3, limits.SURFACE_KNOTS)
    return arguments.whole("k", LEVEL_KNOTS if "by" in arguments else CURVE_KNOTS, 3, limits.KNOTS)
