"""The one encoder, from typed batches to blocks, for training and prediction alike."""

import functools
import operator
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import polars as pl

from lrpipe import limits
from lrpipe.arrays import Array
from lrpipe.design.batch import MISSING, BadRow, Batch, Levels
from lrpipe.design.design import ABSENT, JOINER, Design, FactorTerm, Variable
from lrpipe.design.expression import evaluate
from lrpipe.design.notation import MARKERS
from lrpipe.errors import InputError, quoted
from lrpipe.kernels.panels import panels_of
from lrpipe.linalg.block import Block
from lrpipe.linalg.labels import Labels, factorise
from lrpipe.linalg.linear import Linear

FILTERED = "a false --where"
NO_TARGET = "no target"
INCOMPLETE = "a missing feature"
BAD = "a parse error"
NO_WEIGHT = "no weight"
NO_OFFSET = "no offset"
NO_TIME = "no time"
NO_EFFECT = "no level to absorb"
SINGLETON = "a level of its own"
NO_CLUSTER = "no cluster"
SPANNED_ROWS = 4096  # of each batch


class Span(NamedTuple):
    """Of a number, from some rows of each batch."""

    rows: float
    low: float
    mean: float
    high: float

    def joined(self, other: "Span") -> "Span":
        rows = self.rows + other.rows
        mean = self.mean + (other.mean - self.mean) * other.rows / rows
        return Span(rows, min(self.low, other.low), mean, max(self.high, other.high))


@dataclass
class Tally:
    """What became of the rows that were read."""

    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    missing: Counter[str] = field(default_factory=Counter)  # missing or undefined values, by variable
    bad_rows: list[BadRow] = field(default_factory=list)
    unseen: int = 0  # rows with a level that the model in use has not seen
    imputed_rows: int = 0  # used though a feature is missing
    levels: dict[str, set[str]] = field(default_factory=dict)  # some labels of the columns whose type is a guess
    spans: dict[str, Span] = field(default_factory=dict)  # of the design's inner numbers

    @classmethod
    def sum(cls, many: Iterable["Tally"]) -> "Tally":
        total = cls()
        for each in many:
            total.dropped.update(each.dropped)
            total.missing.update(each.missing)
            total.unseen += each.unseen
            total.imputed_rows += each.imputed_rows
            total.keep_bad(each.bad_rows)
            for column, labels in each.levels.items():
                total.keep_levels(column, labels)
            total.widen(each.spans)
        return total

    def widen(self, spans: dict[str, Span]) -> None:
        self.spans |= {
            name: self.spans[name].joined(span) if name in self.spans else span for name, span in spans.items()
        }

    def keep_levels(self, column: str, labels: Iterable[str]) -> None:
        known = self.levels.setdefault(column, set())
        if len(known) <= limits.DEFAULT_LEVELS:
            known.update(labels)

    def keep_bad(self, rows: Iterable[BadRow]) -> None:
        self.bad_rows += list(rows)[: limits.BAD_ROWS_WRITTEN - len(self.bad_rows)]


class Encoder:
    """Encodes one batch. `block` has every row; `usable` says which ones a fit or a prediction may use."""

    def __init__(self, design: Design, batch: Batch, labelled: bool = True) -> None:
        self._design = design
        self._batch = batch
        variables = design.variables if labelled else design.inputs
        self._inner = design.inner_numbers if labelled else {}
        expressions = [*(variable.expr for variable in variables), *self._inner.values()]
        expressions += [part.expr for variable in variables for part in variable.parts]
        self._computed = evaluate(
            list({expr: 0 for expr in expressions if expr.column is None and expr.op != "^"}), batch
        )
        self._levels: dict[Variable, Levels] = {}
        self._missing: dict[str, Array] = {}  # by feature, where it is missing

        target = self._number(design.target) if labelled else np.zeros(batch.rows, np.float32)
        columns = [*map(self._number, design.numeric), target]
        self._named = [*design.numeric, design.target]
        if design.weights:
            columns.append(self._number(design.weights))
            self._named.append(design.weights)
        levels = [self._factor(factor, columns) for factor in design.factors]
        if design.offset:
            columns.append(self._number(design.offset))
            self._named.append(design.offset)
        if design.period:
            columns.append(self._number(design.period))
            self._named.append(design.period)
        self._labelled = labelled
        levels += map(self.levels, (*design.absorbed, *design.clusters))

        codes = np.empty((batch.rows, len(levels)), np.int32)
        for j, each in enumerate(levels):
            codes[:, j] = each.codes
        self.block = Block(design.layout, panels_of(columns), codes, Labels([each.labels for each in levels]))
        for j in np.flatnonzero(self.block.extremes[2, : len(design.numeric)]).tolist():
            self._missing[design.numeric[j].name] = np.isnan(columns[j])

    def _number(self, variable: Variable) -> Array:
        column = variable.expr.column
        return self._computed[variable.expr].to_numpy() if column is None else self._batch.numbers[column]

    def levels(self, variable: Variable) -> Levels:
        if variable not in self._levels:
            self._levels[variable] = (
                _combined([*map(self.levels, variable.parts)]) if variable.parts else self._own_levels(variable)
            )
        return self._levels[variable]

    def _own_levels(self, variable: Variable) -> Levels:
        column = variable.expr.column
        if variable.expr.op == "clock":
            levels = _computed_levels(self._batch.series(str(column), "clock"))
        else:
            levels = _computed_levels(self._computed[variable.expr]) if column is None else self._batch.texts[column]
        levels = levels.without_final_zeros() if variable.by_value else levels
        return levels.with_truths(*variable.truths) if variable.truths else levels

    def _factor(self, factor: FactorTerm, columns: list[Array]) -> Levels:
        parts = [self.levels(variable) for variable in factor.categories]
        for variable, part in zip(factor.categories, parts):
            if (missing := part.missing()) is not None:
                self._missing[variable.name] = missing
        if numeric := [variable for variable in factor.variables if not variable.categorical]:
            multiplier = functools.reduce(operator.mul, [self._number(v).astype(np.float64) for v in numeric])
            absent = self._missing[":".join(v.name for v in numeric)] = np.isnan(multiplier)
            columns.append(np.where(absent, 1.0, multiplier))
            self._named.append(Variable(factor.name, numeric[0].expr))
            parts.append(Levels(absent.astype(np.int32), pl.Series(["", ABSENT])))
        return functools.reduce(_cross, parts)

    def usable(self, tally: Tally) -> Array | None:
        """The positions of the rows to use, or None for all. The others are counted by their first reason."""
        keep = np.ones(self._batch.rows, bool)
        tally.keep_bad(self._batch.bad.values())
        for reason, lacking in self._reasons():
            if count := int(np.count_nonzero(keep & lacking)):
                tally.dropped[reason] += count
                keep &= ~lacking
        self._check_values(keep)
        if self._labelled and self._design.family_name != "gaussian":
            self._check_target(keep)
        missing = {name: found for name, rows in self._missing.items() if (found := rows & keep).any()}
        tally.missing.update({name: int(np.count_nonzero(rows)) for name, rows in missing.items()})
        if missing and self._design.missing == "error":
            name, rows = next(iter(missing.items()))
            raise InputError(
                f"{self._batch.place(int(rows.argmax()))}, column {quoted(name)}: the value is missing. "
                "Fill it in, or pass --missing impute or --missing drop."
            )
        if missing:
            incomplete = functools.reduce(operator.or_, missing.values())
            if self._design.missing == "drop":
                tally.dropped[INCOMPLETE] += int(np.count_nonzero(incomplete))
                keep &= ~incomplete
            else:
                tally.imputed_rows += int(np.count_nonzero(incomplete))
        if self._inner:
            tally.widen(self._spans(keep))
        return None if keep.all() else np.flatnonzero(keep)

    def _spans(self, keep: Array) -> dict[str, Span]:
        step = (len(keep) // SPANNED_ROWS) | 1
        spans = {}
        for name, expr in self._inner.items():
            values = self._number(Variable(name, expr))[::step][keep[::step]].astype(np.float64)
            if len(values := values[np.abs(values) <= limits.MAGNITUDE]):
                spans[name] = Span(step * len(values), float(values.min()), float(values.mean()), float(values.max()))
        return spans

    def filtered(self) -> Array:
        """Which rows the design's filter leaves out."""
        where = self._design.where
        return np.equal(np.nan_to_num(self._number(where)), 0) if where else np.zeros(self._batch.rows, bool)

    def _reasons(self) -> Iterable[tuple[str, Array]]:
        design = self._design
        block = self.block
        if self._batch.bad:
            yield BAD, np.isin(np.arange(len(block)), list(self._batch.bad))
        if design.where:
            yield FILTERED, self.filtered()
        if block.extremes[2, block.layout.target]:
            yield NO_TARGET, np.isnan(block.target)
        if design.event and (block.target > 1).any():
            yield NO_TARGET, self._target_labels().is_in(MARKERS).fill_null(False).to_numpy()
        if design.weights:
            yield NO_WEIGHT, np.nan_to_num(block.column(block.layout.weight)) == 0
        if design.offset:
            yield NO_OFFSET, np.isnan(block.offset)
        if design.period and block.extremes[2, block.layout.period]:
            yield NO_TIME, np.isnan(block.column(block.layout.period))
        for reason, variables in ((NO_EFFECT, design.absorbed * self._labelled), (NO_CLUSTER, design.clusters)):
            for variable in variables:
                if (missing := self.levels(variable).missing()) is not None:
                    yield reason, missing

    def _target_labels(self) -> pl.Series:
        return self._batch.series(*self._design.target.expr.needs()[0]).cast(pl.String)

    def _check_target(self, keep: Array) -> None:
        design = self._design
        if len(rows := np.flatnonzero(keep & design.family.is_outside(self.block.target))):
            problem = f"{self.block.target[rows[0]]:g} is not {design.family.support}"
            if design.event:
                problem = f"{quoted(self._target_labels()[int(rows[0])])} is a third label"
            remedy = "Fix it, or fit with a --where that leaves it out"
            if (
                design.family_name == "binomial"
                and len(codes := np.unique(self.block.target[keep])) == 2
                and not design.event
            ):
                remedy = f'Name the event with a formula like "I(y == {codes[1]:g}) ~ ."'
            raise InputError(
                f"{self._batch.place(int(rows[0]))}, column {quoted(design.target.name)}: {problem}, which "
                f"--family {design.family_name} cannot fit. {remedy}."
            )

    def _check_values(self, keep: Array) -> None:
        if found := self.block.first_out_of_range(keep):
            row, j = found
            value = float(self.block.column(j)[row])
            problem = f"is beyond ±{limits.MAGNITUDE:g}" if abs(value) > limits.MAGNITUDE else "is a negative weight"
            remedy = (
                f"pass --na-values={value:g}" if np.isinf(value) else "in training leave such rows out with --where"
            )
            place = f"{self._batch.place(row)}, column {quoted(self._named[j].name)}"
            raise InputError(f"{place}: {value:g} {problem}. Fix it, or {remedy}.")


def unseen_levels(block: Block, linear: Linear) -> Array:
    """(rows, factors + absorbed effects): where it lacks a row's level. A factor's missing value is not unseen."""
    known = linear.basis.labels
    unseen = np.zeros((len(block), len(known.lists)), bool)
    for f, found in enumerate(block.labels.maps_to(known)):
        if (found < 0).any():
            new = (found < 0) & ~block.labels.lists[f].str.contains(MISSING, literal=True).to_numpy()
            unseen[:, f] = new[block.codes[:, f]]
    return np.hstack([unseen, linear.new_effects(block)]) if linear.effects else unseen


def _computed_levels(values: pl.Series) -> Levels:
    codes, distinct = factorise(values)
    if distinct.dtype == pl.Datetime:
        distinct = distinct.dt.to_string("%Y-%m-%d %H:%M:%S%.f").str.strip_suffix(" 00:00:00")
    elif distinct.dtype.is_float():
        distinct = distinct.set((distinct == 0).fill_null(False), 0.0)  # -0.0 is no level of its own
    return Levels.tidy(codes, distinct)


def _combined(parts: list[Levels]) -> Levels:
    """Missing where any part is."""
    crossed = functools.reduce(_cross, parts)
    if all(part.missing() is None for part in parts):
        return crossed
    has_gap = crossed.labels.str.split(JOINER).list.contains(MISSING)
    return crossed.relabelled(crossed.labels.set(has_gap, MISSING))


def _cross(a: Levels, b: Levels) -> Levels:
    codes, pairs = factorise(pl.Series(a.codes.astype(np.int64) * len(b.labels) + b.codes))
    left, right = np.divmod(pairs.to_numpy(), len(b.labels))
    return Levels(codes, a.labels.gather(left) + JOINER + b.labels.gather(right))
