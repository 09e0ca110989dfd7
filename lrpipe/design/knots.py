"""The splines of a design's smooths, from a random sample of the rows; and whether later rows have outgrown them."""

import numpy as np
import polars as pl

from lrpipe import limits
from lrpipe.arrays import Array
from lrpipe.design.design import Design, Smooth
from lrpipe.errors import InputError
from lrpipe.linalg.block import Block
from lrpipe.linalg.piecewise import b_splines, clamped
from lrpipe.linalg.splines import Margin, Spline, Splines

TAIL = 0.005  # of the rows lie beyond each outer knot, so that wild values place none
LEAST_VALUES = 3  # distinct ones, for a curve
LEVEL_ROWS = 10  # in the sample, for a level to get a curve of its own
OUTGROWN = 0.02  # as a share of the rows


def _present(sample: Block, number: int) -> Array:
    values = sample.column(number).astype(np.float64)
    return np.sort(values[~np.isnan(values)])


def _knots(values: Array, count: int) -> Array:
    """Quantiles of sorted values. A value that many rows share takes only one knot."""
    distinct, rows = np.unique(values, return_counts=True)
    if len(distinct) <= count and rows.min(initial=len(values)) > TAIL * len(values):
        return distinct
    beyond = int(TAIL * len(values))
    if len(np.unique(inner := values[beyond : len(values) - beyond])) >= LEAST_VALUES:
        distinct, rows = np.unique(inner, return_counts=True)
    if len(distinct) <= count:
        return distinct
    for _ in range(5):
        rows = np.minimum(rows, rows.sum() / count)
    places = np.cumsum(rows) - rows / 2
    knots: Array = np.interp(np.linspace(places[0], places[-1], count), places, distinct)
    return knots


def _margin(number: int, values: Array, knots: Array) -> Margin:
    """The penalty is on second differences of the coefficients, amended so that it spares a line on uneven knots."""
    size = len(knots) + 2
    line = np.convolve(clamped(knots - knots[0], 3)[1:-1], np.ones(3) / 3, "valid")  # Greville's points
    steps = np.diff(line)
    slopes = np.diff(np.eye(size), axis=0) / steps[:, None]
    differences = np.diff(slopes, axis=0) * (2 / (1 / steps[:-1] + 1 / steps[1:]))[:, None]
    _, roots, bends = np.linalg.svd(differences, full_matrices=False)
    line -= line.mean()
    shapes = np.column_stack([np.full(size, size**-0.5), line / np.linalg.norm(line), bends[::-1].T])
    inside = np.clip(values, knots[0], knots[-1])
    thinned = inside[:: 1 + len(values) // 5000]
    shapes[:, 1:] -= b_splines(knots, 3)(thinned).mean(axis=0) @ shapes[:, 1:]
    roughness = (0.0, 0.0, *(roots[::-1] ** 2).tolist())
    means = float(values.mean()), float(inside.mean())
    return Margin(number, tuple(knots.tolist()), *means, tuple(map(tuple, shapes.tolist())), roughness)


def _common_levels(sample: Block, factor: int) -> pl.DataFrame:
    """Those that get a curve, with their `share` of the rows."""
    labels = sample.labels.lists[factor]
    rows = pl.DataFrame({"level": labels, "rows": np.bincount(sample.codes[:, factor], minlength=len(labels))})
    common = rows.filter(pl.col("rows") >= LEVEL_ROWS).sort("level")
    return common.with_columns(share=pl.col("rows") / len(sample))


def _spline(smooth: Smooth, sample: Block) -> Spline | None:
    """None if the rows allow no bend."""
    margins = []
    for number in smooth.numbers:
        values = _present(sample, number)
        knots = _knots(values, smooth.knots)
        if len(knots) < (LEAST_VALUES if len(smooth.numbers) == 1 and smooth.factor < 0 else 2):
            return None
        margins.append(_margin(number, values, knots))
    if smooth.factor < 0:
        return Spline(smooth.name, tuple(margins))
    levels = tuple(_common_levels(sample, smooth.factor)["level"])
    return Spline(smooth.name, tuple(margins), smooth.factor, levels) if levels else None


def splines_from(design: Design, sample: Block) -> Splines:
    splines = Splines(tuple(filter(None, (_spline(smooth, sample) for smooth in design.smooths))))
    if splines.size > limits.SMOOTH_COLUMNS:
        raise InputError(
            f"The smooths need {splines.size:,} columns, and the limit is {limits.SMOOTH_COLUMNS:,}. "
            "Smooth fewer columns or levels, or give fewer knots, as in s(x, k=6)."
        )
    return splines


def _has_moved(old: Margin, fresh: Margin, sample: Block) -> bool:
    values = _present(sample, old.number)

    def beyond(knots: tuple[float, ...]) -> float:
        return float(np.mean((values < knots[0]) | (values > knots[-1])))

    def fullest(knots: tuple[float, ...]) -> float:
        return float(np.bincount(np.searchsorted(knots, values[~np.isin(values, knots)])).max(initial=0) / len(values))

    if beyond(old.knots) > beyond(fresh.knots) + OUTGROWN or len(fresh.knots) > 1.25 * len(old.knots):
        return True
    return fullest(old.knots) > 2 * fullest(fresh.knots) + OUTGROWN


def outgrown(design: Design, splines: Splines, sample: Block) -> list[str]:
    """The names of the smooths whose knots or levels no longer suit these rows."""
    known = {(spline.name, spline.factor): spline for spline in splines.each}
    names = []
    for fresh in splines_from(design, sample).each:
        old = known.get((fresh.name, fresh.factor))
        if old is None or any(_has_moved(*pair, sample) for pair in zip(old.margins, fresh.margins)):
            names.append(fresh.name)
        elif fresh.factor >= 0:
            new = _common_levels(sample, fresh.factor).filter(~pl.col("level").is_in(old.levels))
            names += [fresh.name] * bool((new["rows"] >= 3 * LEVEL_ROWS).any())
    return list(dict.fromkeys(names))
