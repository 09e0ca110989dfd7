"""The prediction along one feature. Other numbers stay at their means, and categories at their commonest levels."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from msgspec.structs import replace

from lrpipe.design.batch import MISSING, Batch, Levels, label_of
from lrpipe.design.design import JOINER, Design, Variable
from lrpipe.design.encoder import Encoder
from lrpipe.design.expression import Expr
from lrpipe.design.scope import constant, fold_name, type_of
from lrpipe.design.terms import level_ranks
from lrpipe.errors import InputError, quoted, suggestion
from lrpipe.model.fitted import Fitted
from lrpipe.model.predict import Predicting

POINTS = 100


class _Grid:
    """Rows in which some columns, derived columns or variables have given values."""

    def __init__(self, model: Fitted) -> None:
        self._model = model
        design = self._design = replace(model.design.for_prediction(), absorbed=())
        self._variables = {variable.name: variable for variable in design.inputs}
        self._numbers = {number.expr: j for j, number in enumerate(design.numeric)}
        self._sources = [name for variable in design.inputs for name in design.sources(variable.expr)]

    def resolve(self, name: str) -> str:
        known = list(dict.fromkeys([*self._sources, *(v.name for v in self._design.features if not v.whole)]))
        alike = [each for each in known if fold_name(each).replace(" ", "") == fold_name(name).replace(" ", "")]
        if not alike:
            raise InputError(f"The model has no feature {quoted(name)}. {suggestion(name, known)}")
        name = name if name in known else alike[0]
        is_time = any(
            kind in ("time", "clock") and own == name for v in self._design.inputs for own, kind in v.expr.needs()
        )
        if is_time and name not in self._design.derived:
            parts = [v.name for v in self._design.features if name in self._design.sources(v.expr) and not v.whole]
            if not parts:
                raise InputError(f"{quoted(name)} is a time. To see its curve, --derive a number from it, or use s().")
            if name not in parts and len(set(parts)) != 1:
                raise InputError(
                    f"{quoted(name)} is a time. Name one of its terms, or --derive that part: {', '.join(parts)}."
                )
            return name if name in parts else parts[0]
        return name

    def _is(self, expr: Expr, name: str) -> bool:
        if name in self._design.derived:
            return expr == self._design.derived[name]
        if name in self._variables and self._variables[name].expr.column is None:
            return expr == self._variables[name].expr
        return (expr.column == name and type_of(expr) != "time") or (
            name in self._variables and expr == self._variables[name].expr
        )

    def _levels(self, name: str) -> pl.Series | None:
        """If it is a category."""
        for factor, labels in zip(self._design.factors, self._model.linear.basis.labels.lists):
            for i, variable in enumerate(factor.categories):
                if self._is(variable.expr, name):
                    levels = labels.str.split(JOINER).list.get(i).unique()
                    levels = levels.filter(levels != MISSING)
                    return levels.gather(np.argsort(level_ranks(variable, levels, None)))
        return None

    def _span(self, name: str) -> tuple[float, float, float] | None:
        """Its least value, its mean and its greatest. Those of a smooth's input are its outer knots."""
        predictor = self._model.predictor
        for expr, j in self._numbers.items():
            if self._is(expr, name):
                margins = (margin for spline in self._design.splines.each for margin in spline.margins)
                ends = next((each.knots for each in margins if each.number == j), (predictor.low[j], predictor.high[j]))
                return ends[0], float(predictor.centres[j]), ends[-1]
        return self._model.spans.get(name)

    def values_of(self, name: str) -> pl.Series:
        span = self._span(name)
        levels = self._levels(name)
        if levels is not None:
            return levels
        if span is None:
            raise InputError(f"The model does not know the range of {quoted(name)}. Give the values to predict at.")
        variable = self._variables.get(name)
        is_boolean = variable is not None and type_of(variable.expr) == "boolean"
        return pl.Series(np.linspace(span[0], span[2], 2 if is_boolean else POINTS))

    def is_time(self, name: str) -> bool:
        return name in self._variables and self._variables[name].expr.op == "epoch"

    def _typical(self, expr: Expr) -> Expr | None:
        """If it is a column. One that is both a category and a number has its commonest level as either."""
        for name, level in self._model.commonest.items():
            if type_of(expr) == "text" and self._is(expr, name):
                return Expr("constant", value=level)
            is_same = expr.column and name in self._variables and self._variables[name].expr.column == expr.column
            if is_same and type_of(expr) == "number" and re.fullmatch(r"-?[\d.]+", level):
                return constant(float(level))
        if expr in self._numbers and (expr.column or expr in self._design.derived.values()):
            return constant(self._model.predictor.centres[self._numbers[expr]])
        return next((constant(span[1]) for name, span in self._model.spans.items() if self._is(expr, name)), None)

    def _is_of_numbers(self, expr: Expr) -> bool:
        """Whether it can be computed from typical values of numeric columns."""
        if expr.column is not None or self._typical(expr):
            return type_of(expr) == "number" and self._typical(expr) is not None
        return all(map(self._is_of_numbers, expr.args))

    def _held(self, expr: Expr, given: Sequence[str]) -> Expr:
        """With the given parts read from the grid, and the largest others at their typical values."""
        if name := next((name for name in given if self._is(expr, name)), None):
            return Expr("text" if type_of(expr) == "text" else "number", value=name)
        if not expr.needs():
            return expr
        if not any(self._is(node, name) for node in expr.walk() for name in given):
            if typical := self._typical(expr):
                return typical
            if expr in self._numbers and not self._is_of_numbers(expr):
                return constant(self._model.predictor.centres[self._numbers[expr]])
        if expr.column is not None:
            raise InputError(f"The effect depends on {quoted(expr.column)} too. Give that a value, with --at.")
        return replace(expr, args=tuple(self._held(argument, given) for argument in expr.args))

    def _variable(self, variable: Variable, given: Sequence[str]) -> Variable:
        if variable.categorical and (name := next((n for n in given if self._is(variable.expr, n)), None)):
            return replace(variable, expr=Expr("text", value=name))
        if variable.categorical and not self._involves(variable, given):
            level = self._model.commonest.get(variable.name) or self.values_of(variable.name)[0]
            return replace(variable, expr=Expr("constant", value=level))
        return replace(variable, expr=self._held(variable.expr, given))

    def _involves(self, variable: Variable, given: Sequence[str]) -> bool:
        return any(self._is(node, name) for node in variable.expr.walk() for name in given)

    def design(self, given: Sequence[str]) -> Design:
        design = self._design
        own = functools.partial(self._variable, given=given)
        offset = design.offset
        if offset:
            offset = own(offset) if self._involves(offset, given) else replace(offset, expr=constant(0))
        factors = tuple(replace(factor, variables=tuple(map(own, factor.variables))) for factor in design.factors)
        return replace(design, numeric=tuple(map(own, design.numeric)), factors=factors, offset=offset, derived={})

    def batch(self, columns: Mapping[str, pl.Series]) -> Batch:
        batch = Batch(len(next(iter(columns.values()))), lambda row: "The effect")
        for name, values in columns.items():
            known = self._levels(name)
            batch.texts[name] = Levels.of(values)
            numbers = (
                values.dt.epoch("us") / 1e6 if values.dtype.is_temporal() else values.cast(pl.Float64, strict=False)
            )
            batch.numbers[name] = numbers.to_numpy()
            for value, number in zip(values, numbers):
                if known is not None and label_of(value) not in known:
                    raise InputError(f"{quoted(name)} has no level {quoted(value)}. {suggestion(str(value), known)}")
                if known is None and number is None and self._span(name):
                    raise InputError(f"{quoted(name)} is a number, and {quoted(value)} is none.")
        return batch


def effect(
    model: Fitted, feature: str, values: Sequence[Any] | None, at: Mapping[str, Any], level: float, scale: str | None
) -> pl.DataFrame:
    """Columns for the feature, `prediction`, `lower` and `upper`. The band is one for the mean, point by point."""
    grid = _Grid(model)
    name = grid.resolve(feature)
    if name in map(grid.resolve, at):
        raise InputError(f"The effect runs along {quoted(name)}, so that cannot be held at one value too.")
    along = grid.values_of(name) if values is None else pl.Series(values=values, strict=False)
    columns = {grid.resolve(other): pl.Series([value] * len(along)) for other, value in at.items()} | {name: along}
    block = Encoder(grid.design(list(columns)), grid.batch(columns), labelled=False).block
    scale = scale or ("original" if model.smearing else None)
    # Only classical errors say how well the average of absorbed effects is known.
    has_band = model.inference is not None and (model.inference.kind == "classical" or not model.absorption)
    band = Predicting(model, level if has_band else None, scale).band(block)
    if grid.is_time(name) and values is None:
        along = pl.from_epoch(along.cast(pl.Int64))
    heading = f"{name} (feature)" if name in band else name
    return pl.DataFrame({heading: along} | band, nan_to_null=True)
