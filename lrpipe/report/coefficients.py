"""The coefficient table, and the tests that go with it."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from lrpipe.arrays import Array
from lrpipe.errors import counted
from lrpipe.model.fitted import Fitted
from lrpipe.model.hypotheses import Test, anova
from lrpipe.report.facts import number

FOLDED_LEVELS = 4  # a category with fewer terms is never folded


@dataclass(frozen=True)
class Row:
    """One line of the coefficient table."""

    term: str
    estimate: float
    aliased: bool
    std_error: float | None = None
    t: float | None = None
    p: float | None = None
    lower: float | None = None
    upper: float | None = None


def coefficient_rows(model: Fitted, terms: Collection[int] | None = None, level: float = 0.95) -> list[Row]:
    """Of the terms at these positions, or of all."""
    coefficients = list(model.coefficients.items())
    aliased = set(model.aliased)
    rows = []
    for j in range(len(coefficients)) if terms is None else terms:
        name, estimate = coefficients[j]
        error = model.inference.std_errors[j] if model.inference else None
        tests: tuple[float, ...] = ()
        if model.inference and error is not None:
            from scipy.special import stdtr, stdtrit

            df = model.inference.freedom
            t = estimate / error if error else math.nan
            half = float(stdtrit(df, (1 + level) / 2) * error)
            tests = (error, t, float(2 * stdtr(df, -abs(t))), estimate - half, estimate + half)
        rows.append(Row(name, estimate, name in aliased, *tests))
    return rows


def _p(p: float | None) -> str:
    return "<2e-16" if p is not None and p < 2e-16 else number(p, 2)


def _folds(model: Fitted, most: int) -> dict[str, Array]:
    """The terms of the categories that get one line each: the largest first, until the table has `most` lines."""
    basis = model.linear.basis
    owners = np.searchsorted(basis.starts, model.columns, "right") - 1
    members = [np.flatnonzero(owners == f) for f in range(basis.layout.factors)]
    lines = len(owners)
    folds = {}
    for factor, terms in sorted(zip(model.design.factors, members), key=lambda pair: -len(pair[1])):
        if lines > most and len(terms) >= FOLDED_LEVELS:
            folds[factor.name] = terms
            lines -= len(terms) - 1
    return folds


def coefficient_cells(model: Fitted, most: int | None) -> tuple[list[list[str]], int]:
    """The table as text, headings first; and how many terms it leaves out, which are those of least effect."""
    statistic = "z" if model.inference and model.inference.normal else "t"
    headings = ["Term", "Estimate", *(("Std. error", statistic, "p", "2.5%", "97.5%") if model.inference else ())]
    columns = np.array(model.columns, int)
    sizes = np.abs(model.centred_coefficients()) * np.array(model.predictor.spread)[columns]
    sizes[columns == 0] = np.inf
    counts = np.ones(len(columns), int)
    estimates = np.array(list(model.coefficients.values()))
    folded = {}
    for name, terms in _folds(model, most or len(columns)).items():
        sizes[terms[0]] = np.linalg.norm(sizes[terms])
        counts[terms] = 0
        counts[terms[0]] = len(terms)
        span = f"{number(estimates[terms].min(), 3)} to {number(estimates[terms].max(), 3)}"
        folded[int(terms[0])] = [f"{name} ({counted(len(terms), 'term')})", span, *[""] * 5]
    lines = np.flatnonzero(counts)
    shown = np.sort(lines[np.argsort(-sizes[lines], kind="stable")[:most]]).tolist()
    cells = [headings]
    for j, row in zip(shown, coefficient_rows(model, shown)):
        tests = [number(row.std_error), number(row.t, 3), _p(row.p), number(row.lower), number(row.upper)]
        own = [row.term, "aliased" if row.aliased else number(row.estimate, 6), *tests]
        cells.append(folded.get(j, own)[: len(headings)])
    return cells, len(columns) - int(counts[shown].sum())


def smooth_cells(model: Fitted) -> list[list[str]]:
    """Empty without smooths."""
    if not model.inference or not model.smooths:
        rows = [[name, number(freedom, 3)] for name, freedom in model.smooths.items()]
        return [["Smooth", "Effective df"], *rows] if rows else []
    tests = anova(model, model.smooths)
    rows = [[t.hypothesis, number(model.smooths[t.hypothesis], 3), number(t.statistic), _p(t.p)] for t in tests]
    return [["Smooth", "Effective df", tests[0].distribution, "p"], *rows]


def anova_cells(tests: Sequence[Test]) -> list[list[str]]:
    rows = [[test.hypothesis, number(test.df), number(test.statistic), _p(test.p)] for test in tests]
    return [["Term", "df", tests[0].distribution if tests else "F", "p"], *rows]


def test_result(test: Test) -> str:
    df = " and ".join(number(each) for each in (test.df, test.df_residual) if each is not None)
    p = f"p {_p(test.p)}".replace("p <", "p < ") if _p(test.p).startswith("<") else f"p = {_p(test.p)}"
    if test.estimate is None:
        return f"{test.hypothesis}: {test.distribution} {number(test.statistic)} on {df} df, {p}"
    estimate = f"estimate {number(test.estimate, 6)}, standard error {number(test.std_error)}"
    return f"{test.hypothesis}: {estimate}, {test.distribution} {number(test.statistic)}, {p}"
