"""Wald tests on a fitted model, under the covariance that it was fitted with."""

import ast
import itertools
import math
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lrpipe.arrays import Array
from lrpipe.design.features import Feature, by_source, features_of, joined
from lrpipe.design.language import parse_python
from lrpipe.design.scope import fold_name
from lrpipe.errors import InputError, listed, quoted, suggestion
from lrpipe.model.fitted import Fitted

SINGULAR = 1e-9  # as a share of the largest singular value
_EXAMPLE = 'Write it like "a = b", "a + 2 * b = 1, c = 0", or as the name of a feature'


@dataclass(frozen=True)
class Test:
    """One restriction has an estimate, of its left side less its right, and is tested by t or z. Several have none."""

    __test__ = False  # for pytest, in programs that import it

    hypothesis: str
    estimate: float | None
    std_error: float | None
    statistic: float | None
    p: float | None
    distribution: Literal["t", "z", "F", "chi2"]
    df: float
    df_residual: int | None


def term_root(model: Fitted) -> Array:
    """(terms, rank): the covariance of the coefficients is root·rootᵀ."""
    whole = model.covariance_root()
    columns = np.array(model.columns, int)
    root: Array = whole[columns]
    if 0 in model.columns[:1]:
        distances = model.design.intercept_distances(np.array(model.predictor.shift[:-1]))
        root[0] -= distances @ whole[1 : 1 + len(distances)]
    return root


def _chi_squared(estimates: Array, root: Array) -> float | None:
    """None if their covariance is singular, as with fewer clusters than restrictions."""
    if not len(estimates):
        return 0.0
    norms = np.linalg.norm(root, axis=1)
    if not (norms > 0).all():
        return None
    whitened, _, rank, _ = np.linalg.lstsq(root / norms[:, None], estimates / norms, rcond=SINGULAR * 10)
    return float(whitened @ whitened) if rank == len(estimates) else None


def _joint(model: Fitted, hypothesis: str, chi_squared: float | None, df: float) -> Test:
    from scipy.special import chdtrc, fdtrc

    assert model.inference is not None
    below = None if model.inference.normal else model.inference.df_tests
    statistic = p = None
    if chi_squared is not None and df:
        statistic = chi_squared if below is None else chi_squared / df
        p = float(chdtrc(df, statistic) if below is None else fdtrc(df, below, statistic))
    return Test(hypothesis, None, None, statistic, p, "chi2" if below is None else "F", df, below)


def _single(model: Fitted, hypothesis: str, estimate: float, root: Array) -> Test:
    from scipy.special import stdtr

    assert model.inference is not None
    error = float(np.linalg.norm(root))
    statistic = estimate / error if error > 0 else None
    p = None if statistic is None else float(2 * stdtr(model.inference.freedom, -abs(statistic)))
    below = None if model.inference.normal else model.inference.df_tests
    return Test(hypothesis, estimate, error, statistic, p, "z" if below is None else "t", 1, below)


class _Features:
    """Tests that all the coefficients of some columns of the basis are 0."""

    def __init__(self, model: Fitted) -> None:
        self.root = model.covariance_root()
        self._model = model
        self.all = features_of(model.design, model.linear.basis)
        self._freedom = np.zeros(len(self.root))
        self._freedom[model.columns] = (
            [name not in model.aliased for name in model.coefficients] if model.aliased else 1
        )
        self._freedom[list(model.smooth_freedom)] = list(model.smooth_freedom.values())
        self._is_unknown = np.zeros(len(self.root), bool)
        self._is_unknown[model.columns] = [error is None for error in (model.std_errors or {}).values()]
        self._is_estimated = (self._freedom != 0) & self.root.any(axis=1) | self._is_unknown & (self._freedom != 0)

    @property
    def _most_freedom(self) -> float:
        """Clusters carry only so many restrictions, though a smooth's penalty keeps its covariance regular."""
        inference = self._model.inference
        return inference.df_tests if inference and self._model.design.cluster else math.inf

    def estimated(self, columns: Array) -> Array:
        found: Array = columns[self._is_estimated[columns]]
        return found

    def test(self, name: str, columns: Array, beside: Sequence[Feature] = ()) -> Test:
        """In the model that lacks the features `beside`."""
        own = self.estimated(columns)
        others = self.estimated(np.concatenate([own[:0], *(feature.columns for feature in beside)]))
        theta = self._model.linear.theta
        whole, part = (_chi_squared(theta[each], self.root[each]) for each in (np.append(own, others), others))
        is_known = whole is not None and part is not None and not self._is_unknown[np.append(own, others)].any()
        freedom = float(self._freedom[own].sum())
        is_known &= freedom <= self._most_freedom
        df = max(freedom, 1.0) if freedom % 1 else int(freedom)
        return _joint(self._model, name, max(0.0, (whole or 0) - (part or 0)) if is_known else None, df)


def anova(model: Fitted, only: Container[str] | None = None) -> list[Test]:
    """Of type II: each feature is tested after all others, except the interactions that contain it."""
    features = _Features(model)
    crossed = [each for each in features.all if len(each.variables) > 1]

    def containing(own: Feature) -> list[Feature]:
        return [other for other in crossed if own.variables < other.variables]

    def tested(own: Feature) -> Array:
        """A smooth's indicator of missing values is a term with its own test."""
        return np.intersect1d(own.columns, list(model.smooth_freedom)) if own.name in model.smooths else own.columns

    return [
        features.test(each.name, tested(each), containing(each))
        for each in joined(features.all)
        if only is None or each.name in only
    ]


def _squeezed(text: str) -> str:
    return "".join(text.replace("`", "").split())


def _feature_test(model: Fitted, name: str) -> Test | None:
    """A column stands for every term that is made of it."""
    features = _Features(model)
    named = {each.name: each.columns for each in joined(features.all)} | by_source(features.all)
    alike = [known for known in named if _squeezed(fold_name(known)) == _squeezed(fold_name(name))]
    if not alike:
        return None
    columns = named[name if name in named else alike[0]]
    test = features.test(name, columns)
    if len(own := features.estimated(columns)) == 1 and test.p is not None:
        return _single(model, name, float(model.linear.theta[own[0]]), features.root[own[0]])
    if test.p is None:
        raise InputError(
            f"{quoted(name)} cannot be tested: its terms are aliased, or lack standard errors of their own."
        )
    return test


class _Restrictions:
    """Reads linear equations in the names of terms. Each side is a vector over the terms and then a constant."""

    def __init__(self, model: Fitted, text: str) -> None:
        self._names = list(model.coefficients)
        self._known = [*self._names, *model.feature_importance]
        self._text = text

    def rows(self) -> list[Array]:
        rows = []
        for equation in re.split("[,;]", self._with_placeholders()):
            sides = [self._vector(parse_python(side)) for side in re.split("==?", equation)]
            sides += [0 * sides[0]] * (len(sides) == 1)
            rows += [left - right for left, right in itertools.pairwise(sides)]
        if not all(row[:-1].any() and np.isfinite(row).all() for row in rows):
            raise InputError(f"The hypothesis {quoted(self._text)} has an equation that restricts no term. {_EXAMPLE}.")
        return rows

    def _with_placeholders(self) -> str:
        """Names may hold any characters, so the longest that fit are taken out before the rest is parsed."""
        squeezed = _squeezed(self._text)
        found = {name: j for j, name in enumerate(self._names) if _squeezed(name) and _squeezed(name) in squeezed}
        places = {_squeezed(name): j for name, j in found.items()} | found
        spellings = (r"[\s`]*".join(map(re.escape, _squeezed(name))) for name in sorted(found, key=len, reverse=True))
        pattern = rf"(?<![\w.])`?({'|'.join(spellings) or '(?!)'})`?(?![\w\[(])"
        return re.sub(pattern, lambda match: f"_{places.get(match[1], places[_squeezed(match[1])])}_", self._text)

    def _vector(self, node: ast.expr | None) -> Array:
        size = len(self._names) + 1
        match node:
            case ast.Name(name) if re.fullmatch(r"_\d+_", name) and int(name[1:-1]) < size - 1:
                return np.eye(1, size, int(name[1:-1])).ravel()
            case ast.Constant(int(number) | float(number)) if abs(number) < 1e300:
                return np.append(np.zeros(size - 1), float(number))
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                return self._vector(operand) * (-1 if isinstance(sign, ast.USub) else 1)
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div() as op, right):
                return self._combined(op, self._vector(left), self._vector(right))
        words = [side.strip() for side in re.split("[=,;]| [-+*/] ", self._text)]
        unknown = next((word for word in words if word not in self._names and not re.fullmatch(r"[-+.\d]*", word)), "")
        raise InputError(
            f"The hypothesis {quoted(self._text)} holds something that is no term of the model. "
            + (suggestion(unknown, (name for name in self._known if name != unknown)) if unknown else f"{_EXAMPLE}.")
        )

    def _combined(self, op: ast.operator, a: Array, b: Array) -> Array:
        if isinstance(op, ast.Add | ast.Sub):
            return a + b if isinstance(op, ast.Add) else a - b
        if isinstance(op, ast.Mult) and not a[:-1].any():
            a, b = b, a
        if b[:-1].any() or (isinstance(op, ast.Div) and not b[-1]):
            raise InputError(f"The hypothesis {quoted(self._text)} is not linear. Multiply terms only by numbers.")
        scaled: Array = a * b[-1] if isinstance(op, ast.Mult) else a / b[-1]
        return scaled


def wald_test(model: Fitted, hypotheses: Sequence[str]) -> Test:
    """That all of them hold."""
    from scipy.linalg import qr

    text = ", ".join(each.strip() for each in hypotheses)
    model.covariance_root()
    if test := _feature_test(model, text):
        return test
    if len(names := [name.strip() for name in hypotheses]) > 1 and "=" not in text:
        features = _Features(model)
        if set(names) <= (sources := by_source(features.all)).keys():
            return features.test(text, np.unique(np.concatenate([sources[name] for name in names])))
    rows = np.array(_Restrictions(model, text).rows())
    errors = model.std_errors or {}
    if lacking := [
        name for name, used in zip(errors, np.abs(rows).sum(axis=0).tolist()) if used and errors[name] is None
    ]:
        raise InputError(f"{listed(lacking, 3)} has no standard error, so {quoted(text)} cannot be tested.")
    rows /= np.abs(rows[:, :-1]).max(axis=1, keepdims=True) if len(rows) > 1 else 1
    rank = np.linalg.matrix_rank(rows[:, :-1])
    if np.linalg.matrix_rank(rows / np.maximum(np.abs(rows).max(axis=0), 1)) > rank:
        raise InputError(f"The equations in {quoted(text)} contradict each other. Leave one out.")
    rows = rows[np.sort(qr(rows[:, :-1].T, mode="r", pivoting=True)[1][:rank])]
    estimates = rows @ [*model.coefficients.values(), 1.0]
    root = rows[:, :-1] @ term_root(model)
    if rank == 1:
        return _single(model, text, float(estimates[0]), root[0])
    return _joint(model, text, _chi_squared(estimates, root), int(rank))


def covariance(model: Fitted) -> Array:
    """(terms, terms); NaN for a term without a standard error."""
    root = term_root(model)
    root[[error is None for error in (model.std_errors or {}).values()]] = math.nan
    return root @ root.T
