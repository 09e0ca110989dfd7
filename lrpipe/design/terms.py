"""The terms of a fit: which columns of the moments get a coefficient, in what order, under what name."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from lrpipe.arrays import Array
from lrpipe.design.batch import MISSING
from lrpipe.design.design import JOINER, Design, FactorTerm, Variable
from lrpipe.design.expression import COLUMN_OPS, CONSTANT_OPS, Expr
from lrpipe.linalg.moments import Moments

INTERCEPT = "Intercept"
NONE_KEPT: Mapping[str, str] = {}


@dataclass(frozen=True, eq=False)
class Group:
    """The terms that come from one feature or interaction."""

    name: str
    names: Iterable[str]  # a factor's stay a series, which spares each fold a long list
    columns: Array  # in the basis of the moments
    computed: bool = False  # a product or a function, which may be close to other terms by design
    baseline: int = -1  # the column of a plain category's first level, where that has no term
    baselines: dict[str, str] = field(default_factory=dict)  # the first level of each category that has no term for it
    is_smooth: bool = False  # its coefficients mean nothing one by one, and are not listed
    is_absorbed: bool = False  # an intercept beside absorbed effects, which is not listed either


@dataclass(frozen=True, eq=False)
class Terms:
    groups: list[Group]

    def __len__(self) -> int:
        return sum(self.sizes)

    @property
    def sizes(self) -> list[int]:
        return [len(group.columns) for group in self.groups]

    @property
    def names(self) -> list[str]:
        names = [name for group in self.groups for name in group.names]
        if len(set(names)) == len(names):
            return names
        # A column may be named like another term, "Intercept" for one.
        repeats = pl.DataFrame({"name": names}).select(pl.int_range(pl.len()).over("name")).to_series()
        return [f"{name} ({repeat + 1})" if repeat else name for name, repeat in zip(names, repeats)]

    @property
    def columns(self) -> Array:
        return np.concatenate([group.columns for group in self.groups]).astype(np.int64)

    @property
    def listed(self) -> Array:
        """The positions of the terms that are neither absorbed nor part of a smooth."""
        return np.flatnonzero(
            np.repeat([not (group.is_smooth or group.is_absorbed) for group in self.groups], self.sizes)
        )

    @property
    def computed(self) -> Array:
        return np.repeat([group.computed for group in self.groups], self.sizes)


def choose_terms(design: Design, moments: Moments, penalised: bool, kept: Mapping[str, str] = NONE_KEPT) -> Terms:
    """Terms in formula order, then the splines; levels as `level_ranks` orders them. `kept` are earlier baselines."""
    basis = moments.basis
    constant = Group(INTERCEPT, [INTERCEPT], np.array([0]), is_absorbed=bool(design.absorbed))
    placed = {-1: [constant]} if design.intercept else {}
    smoothed = design.smoothed
    marked = set()  # the columns of one term share an indicator
    for j, number in enumerate(design.numeric):
        names = [number.name]
        columns = [1 + j]
        whole = number.whole or number.name
        if basis.indicators[j] >= 0 and moments.gram[0, basis.indicators[j]] > 0 and whole not in marked:
            names.append(f"{whole}[missing]")
            columns.append(basis.indicators[j])
            marked.add(whole)
        computed = number.expr.column is None and _is_nonlinear(number.expr.walk())
        placed[number.position] = [Group(whole, names, np.array(columns), computed)]
        if j in smoothed:
            line = Group(smoothed[j], names[:1], np.array(columns[:1]), is_smooth=True)
            placed[number.position] = [line, Group(smoothed[j], names[1:], np.array(columns[1:], int))]
    for f, factor in enumerate(design.factors):
        levels = np.arange(basis.starts[f], basis.starts[f + 1])
        seen = moments.tally[levels - basis.dense, 0] > 0
        placed[factor.position] = [_levels(factor, basis.labels.lists[f].filter(seen), levels[seen], penalised, kept)]
    groups = [group for position in sorted(placed) for group in placed[position]]
    for spline, first in zip(basis.splines.each, basis.splines.starts):
        bends = basis.bends.start + first + np.arange(spline.size)
        groups.append(Group(spline.name, [f"{spline.name}[{column}]" for column in bends], bends, is_smooth=True))
    return Terms(groups)


def _is_nonlinear(nodes: Iterable[Expr]) -> bool:
    linear = (*COLUMN_OPS, *CONSTANT_OPS, "+", "-", "elapsed", "epoch")
    return any(node.op not in linear for node in nodes)


def level_ranks(variable: Variable, labels: pl.Series, kept: str | None) -> Array:
    """Each label's place: the chosen ones first, then in sorted order, as numbers if all are. Missing is last."""
    firsts = [variable.baseline, None if variable.listed else kept]
    chosen = list(dict.fromkeys([*filter(None, firsts), *variable.order]))
    places = labels.replace_strict(chosen, range(len(chosen)), default=len(chosen)) if chosen else 0
    missing = labels == MISSING
    numeric = labels.cast(pl.Float64, strict=False)
    values = numeric if numeric.null_count() == missing.sum() else 0
    keys = pl.struct(chosen=pl.lit(places), missing=missing, value=pl.lit(values), label=labels)
    return pl.select(keys.rank("dense") - 1).to_series().to_numpy()


def _levels(factor: FactorTerm, labels: pl.Series, columns: Array, penalised: bool, kept: Mapping[str, str]) -> Group:
    plain = len(factor.variables) == 1
    split = None if plain else labels.str.split(JOINER)
    parts = (labels if split is None else split.list.get(i) for i in range(len(factor.categories)))
    keep = np.ones(len(labels), bool)
    keys = []
    pieces = []
    baselines = {}
    for variable in factor.variables:
        if not variable.categorical:
            pieces.append(pl.lit(variable.name))
            continue
        part = next(parts)
        reduced = variable.reduced and not penalised
        keys.append(level_ranks(variable, part, kept.get(variable.name) if reduced else None))
        if reduced and len(part):
            keep &= keys[-1] > 0
            baselines[variable.name] = part[int(keys[-1].argmin())]
        pieces.append(pl.lit(variable.name + ("[T." if reduced else "[")) + part + "]")
    names = pl.select(pl.concat_str(pieces, separator=":")).to_series()
    if split is not None and factor.multiplier is not None:
        absent = split.list.last() != ""
        names = names + absent.replace_strict({True: "[missing]", False: ""}, return_dtype=pl.String)
        keys.append(absent.to_numpy())
    order = np.lexsort(keys)
    order = order[keep[order]]
    baseline = int(columns[~keep][0]) if plain and not keep.all() else -1
    return Group(factor.name, names.gather(order), columns[order], factor.multiplier is not None, baseline, baselines)
