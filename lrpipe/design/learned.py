"""Terms that learn something from the training rows: poly, bs, cut and scale. It ends up in their expressions."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from lrpipe.arrays import Array
from lrpipe.design.batch import MISSING
from lrpipe.design.comparison import Senseless, exactly
from lrpipe.design.expression import Expr
from lrpipe.design.scope import Summary, constant
from lrpipe.linalg.moments import triangle
from lrpipe.linalg.piecewise import Piecewise, b_splines


def _pieces(x: Expr, functions: Piecewise) -> list[Expr]:
    """An expression for each of the functions."""
    origins = functions.breaks[np.maximum(np.arange(-1, len(functions.breaks)), 0)]
    tables = (np.column_stack([origins, each]) for each in np.moveaxis(functions.coefficients, 2, 0))
    return [Expr("pieces", (x,), table=tuple(map(tuple, table.tolist()))) for table in tables]


def _require_values(summary: Summary, count: int) -> None:
    if (distinct := len(np.unique(summary.sample))) < count:
        raise Senseless(f"needs {count} distinct values or more, and the rows have {distinct}. Use a simpler term")


def scaled(x: Expr, summary: Summary, divided: bool = True) -> Expr:
    centred = Expr("-", (x, constant(summary.mean)))
    return Expr("/", (centred, constant(summary.deviation or 1))) if divided else centred


def orthogonal_powers(x: Expr, summary: Summary, degree: int) -> list[Expr]:
    """R's: uncorrelated, and each with a sum of squares of 1 over the training rows."""
    _require_values(summary, degree + 1)
    standard = (summary.sample - summary.mean) / summary.deviation
    upper = triangle([np.vander(standard, degree + 1, increasing=True)])
    coefficients = np.linalg.inv(upper * np.sign(upper.diagonal())[:, None])[:, 1:]
    coefficients *= math.sqrt(len(standard) / summary.rows) / summary.deviation ** np.arange(degree + 1)[:, None]
    return _pieces(x, Piecewise(np.array([summary.mean]), np.array([coefficients, coefficients])))


def spline_basis(
    x: Expr, summary: Summary, knots: Sequence[float] | int, degree: int, bounds: Sequence[float | None], whole: bool
) -> list[Expr]:
    """patsy's and R's. `knots` are the inner ones, or a count of quantiles. Unless `whole`, the first goes."""
    _require_values(summary, 2)
    low, high = (own if given is None else given for own, given in zip((summary.low, summary.high), bounds))
    inner: Array = np.sort(knots) if not isinstance(knots, int) else np.empty(0)
    if isinstance(knots, int) and knots:
        inner = np.clip(np.quantile(summary.sample, np.linspace(0, 1, knots + 2)[1:-1]), low, high)
    if not low < high or ((inner < low) | (inner > high)).any():
        raise Senseless(f"has knots outside its bounds, {low:g} to {high:g}. Move them, or give other bounds")
    return _pieces(x, b_splines(np.array([low, *inner, high]), degree))[0 if whole else 1 :]


def equal_bins(summary: Summary, count: int) -> list[float]:
    """Their edges. The outer two are open, so that later rows fall in some bin."""
    _require_values(summary, 2)
    return [-math.inf, *np.linspace(summary.low, summary.high, count + 1)[1:-1].tolist(), math.inf]


def bin_labels(edges: Sequence[float], right: bool, closed: bool) -> list[str]:
    """With as few digits as tell the edges apart."""
    spellings = ([f"{edge:.{digits}g}" for edge in edges] for digits in range(6, 18))
    spelled = next(each for each in spellings if len(set(each)) == len(each))
    labels = [f"({low}, {high}]" if right else f"[{low}, {high})" for low, high in itertools.pairwise(spelled)]
    if closed and right:
        labels[0] = f"[{labels[0][1:]}"
    elif closed:
        labels[-1] = f"{labels[-1][:-1]}]"
    return labels


def binned(x: Expr, edges: Sequence[float], labels: Sequence[str], right: bool, closed: bool) -> Expr:
    """A value outside the edges is missing. A bin includes its `right` edge or its left; if `closed`, both ends."""
    tests = ["<=" if right else "<"] * len(edges)
    if closed:
        tests[0], tests[-1] = "<", "<="
    named = [MISSING, *labels, MISSING]

    def among(first: int, last: int) -> Expr:
        if first == last:
            return Expr("constant", value=named[first])
        middle = (first + last) // 2
        is_below = Expr(tests[middle], (exactly(x), constant(edges[middle])))
        return Expr("where", (is_below, among(first, middle), among(middle + 1, last)))

    return among(int(math.isinf(edges[0])), len(edges) - math.isinf(edges[-1]))
