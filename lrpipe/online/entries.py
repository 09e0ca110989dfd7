"""From typed batches to the values and slots that the online kernel takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from lrpipe import limits
from lrpipe.arrays import Array
from lrpipe.design.batch import BadRow, Batch, Levels, Need
from lrpipe.design.design import needs_of
from lrpipe.design.encoder import Encoder
from lrpipe.errors import InputError, quoted
from lrpipe.online.learner import Learner
from lrpipe.readers.cells.converter import Converter
from lrpipe.readers.table import Raw

Feature = tuple[str, Array | None, Levels | None]  # a number, a category, or a category times a number
Entries = tuple[Array, Array, Array]
NO_OFFSETS = np.empty(0)


def _features(learner: Learner, batch: Batch) -> tuple[list[Feature], Array, Array]:
    """The features of a batch, its target, and its offsets if it has any."""
    if learner.design is None:
        target = str(learner.settings.columns.target)
        found = [(n, batch.numbers.get(n), batch.texts.get(n)) for n in learner.kinds if n != target]
        return [each for each in found if each[1] is not None or each[2]], batch.numbers[target], NO_OFFSETS
    encoder = Encoder(learner.design, batch)
    block = encoder.block
    features: list[Feature] = [(v.name, block.values[:, j], None) for j, v in enumerate(learner.design.numeric)]
    for f, (factor, multiplier) in enumerate(zip(learner.design.factors, block.layout.multipliers)):
        levels = Levels(block.codes[:, f], block.labels.lists[f])
        features.append((factor.name, block.values[:, multiplier] if multiplier >= 0 else None, levels))
    offsets = np.array(block.offset, np.float64) if learner.design.offset else NO_OFFSETS
    return features, np.where(encoder.filtered(), np.nan, block.target), offsets


def entries_of(learner: Learner, batch: Batch) -> Entries:
    """Values (rows, features + 1), slots (rows, features) and offsets. Bad rows, with any found here, become NaN."""
    features, target, offsets = _features(learner, batch)
    ones = np.ones(batch.rows)
    values = np.column_stack([*(ones if column is None else column for _, column, _ in features), target * ones])
    names = [*(name for name, _, _ in features), learner.settings.columns.target]
    for row, j in np.argwhere(np.abs(values) > limits.MAGNITUDE):
        reason = f"column {quoted(names[j])}: {values[row, j]:g} is beyond ±{limits.MAGNITUDE:g}"
        batch.bad.setdefault(int(row), BadRow(batch.place(int(row)), reason, ""))
    event = learner.design and learner.design.event
    for row in np.flatnonzero(learner.family.is_outside(values[:, -1])).tolist():
        problem = "it is a third label" if event else f"{values[row, -1]:g} is not {learner.family.support}"
        batch.bad.setdefault(row, BadRow(batch.place(row), f"column {quoted(names[-1])}: {problem}", ""))
    for row in np.flatnonzero(~(np.abs(offsets) <= limits.MAGNITUDE)).tolist():
        batch.bad.setdefault(row, BadRow(batch.place(row), "it has no offset", ""))
    values[list(batch.bad)] = np.nan
    slots = np.empty((batch.rows, len(features)), np.int64)
    learned = ~np.isnan(values[:, -1])
    for j, (name, _, levels) in enumerate(features):
        if levels is None:
            slots[:, j] = learner.slot((name, None), bool(learned.any()))
        else:
            wanted = np.bincount(levels.codes[learned], minlength=len(levels.labels)) > 0
            found = [learner.slot((name, label), create) for label, create in zip(levels.labels, wanted.tolist())]
            slots[:, j] = np.take(found, levels.codes)
    return values, slots, offsets


def converter_for(
    learner: Learner, sources: dict[Need, int | str], decimal: str | None, order: str | None
) -> Converter:
    """`decimal` and `order` are those that the stream has shown. Otherwise the state's hold."""
    reading = learner.settings.reading
    notation = learner.notation
    names = [name for name, _ in sources]
    decimals = {name: decimal or notation.decimal.of(name) for name in names}
    orders = {name: reading.date_order or order or notation.date_order.of(name) for name in names}
    return Converter(sources, reading, notation, decimals, orders)


def encode_example(learner: Learner, x: Mapping[Any, Any], y: float | str) -> Entries:
    """One example through a trained model's expressions. `y` is the untransformed target."""
    assert learner.design is not None
    example = dict(x) | {name: y if y == y else None for name, _ in learner.design.target.expr.needs()[:1]}
    needs = needs_of(learner.design.variables)
    columns = {i: pl.Series([example.get(name)]) for i, (name, _) in enumerate(needs)}
    converter = converter_for(learner, {need: i for i, need in enumerate(needs)}, ".", None)
    batch = converter.convert(Raw(1, columns, lambda _: "The example"))
    entries = entries_of(learner, batch)
    for bad in batch.bad.values():
        raise InputError(f"{bad.message}.")
    return entries
