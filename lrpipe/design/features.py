"""A model's terms as its formula names them, each with all the columns that it has in a basis."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lrpipe.arrays import Array
from lrpipe.design.design import Design, Variable
from lrpipe.linalg.basis import Basis


class Feature(NamedTuple):
    name: str
    columns: Array  # those of baselines too
    variables: frozenset[str]  # an interaction has several
    sources: tuple[str, ...]  # the columns of the data that it is made of


def _crossed(number: Variable) -> list[str]:
    name = number.whole or number.name
    return re.split(r":(?![^(]*\))", name) if number.expr.op == "*" else [name]


def features_of(design: Design, basis: Basis) -> list[Feature]:
    """In formula order, and then the bends of the smooths. Several may share a name, and then belong together."""

    def feature(name: str, columns: Iterable[int], names: Iterable[str], variables: Iterable[Variable]) -> Feature:
        sources = (source for variable in variables for source in design.sources(variable.expr))
        return Feature(name, np.fromiter(columns, np.int64), frozenset(names), tuple(dict.fromkeys(sources)))

    placed = {}
    smoothed = design.smoothed
    for j, number in enumerate(design.numeric):
        columns = (column for column in (1 + j, basis.indicators[j]) if column >= 0)
        name = smoothed.get(j) or number.whole or number.name
        placed[number.position] = feature(name, columns, _crossed(number), [number])
    for f, factor in enumerate(design.factors):
        names = [variable.whole or variable.name for variable in factor.variables]
        levels = range(basis.starts[f], basis.starts[f + 1])
        placed[factor.position] = feature(":".join(names), levels, names, factor.variables)
    features = [placed[position] for position in sorted(placed)]
    for spline, start in zip(basis.splines.each, basis.splines.starts):
        inputs = [design.numeric[margin.number] for margin in spline.margins]
        inputs += design.factors[spline.factor].variables if spline.factor >= 0 else ()
        first = basis.bends.start + start
        features.append(feature(spline.name, range(first, first + spline.size), (v.name for v in inputs), inputs))
    return features


def by_source(features: Iterable[Feature]) -> dict[str, Array]:
    """For each column of the data, all the columns of the basis that depend on it."""
    found: dict[str, list[Array]] = {}
    for feature in features:
        for source in feature.sources:
            found.setdefault(source, []).append(feature.columns)
    return {source: np.concatenate(columns) for source, columns in found.items()}


def joined(features: Iterable[Feature]) -> list[Feature]:
    """One for each name."""
    found: dict[str, Feature] = {}
    for each in features:
        if earlier := found.get(each.name):
            columns = np.concatenate([earlier.columns, each.columns])
            sources = tuple(dict.fromkeys(earlier.sources + each.sources))
            each = Feature(each.name, columns, earlier.variables | each.variables, sources)
        found[each.name] = each
    return list(found.values())
