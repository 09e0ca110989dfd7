"""Whether the residuals are of one size throughout, as prediction intervals take them to be."""

from collections.abc import Iterator, Sequence

import numpy as np

from lrpipe.arrays import Array
from lrpipe.design.design import Design
from lrpipe.linalg.block import Block
from lrpipe.linalg.linear import Linear

LARGER = 1.15  # where the noise is this much larger than overall, a 95% interval covers 91%
CLEARLY = 4.0  # standard errors
EXAMINED_FEATURES = 20


def uneven_noise(design: Design, linear: Linear, sample: Block, features: Sequence[str]) -> str:
    """What the noise depends on most, or "". `features` are in order of importance."""
    predictions = linear.predict(sample)
    sizes = np.abs(predictions - sample.target) * np.sqrt(sample.weights_or_ones())  # (rows,)
    if len(sizes) < 60 or sizes.mean() <= 1e-9 * np.abs(sample.target).mean():
        return ""
    overall = sizes.mean()
    spread = sizes.std()
    worst = ""
    largest = LARGER
    for name, groups in _groupings(design, sample, predictions, features[:EXAMINED_FEATURES]):
        counts = np.maximum(np.bincount(groups), 1)
        means = np.bincount(groups, sizes) / counts
        clear = (counts >= 25) & ((means - overall) * np.sqrt(counts) > CLEARLY * spread)
        if (ratio := means[clear].max(initial=0) / overall) > largest:
            worst = name
            largest = ratio
    return worst


def _groupings(design: Design, sample: Block, predictions: Array, names: Sequence[str]) -> Iterator[tuple[str, Array]]:
    for j, number in enumerate(design.numeric):
        if number.name in names:
            yield number.name, _bins(sample.column(j))
    for f, factor in enumerate(design.factors):
        if factor.name in names:
            yield factor.name, sample.codes[:, f]
    yield "the prediction", _bins(predictions)


def _bins(values: Array) -> Array:
    """Up to ten of equal size. Missing values go round them, since their larger errors are known of."""
    count = int(np.clip(len(values) // 100, 2, 10))
    present = np.sort(values[:: 1 + len(values) // 1000])
    present = present[~np.isnan(present)]
    edges = present[np.arange(1, count) * len(present) // count] if len(present) else present
    bins: Array = (np.ascontiguousarray(values) > edges[:, None]).sum(axis=0, dtype=np.uint8)  # faster than a search
    missing = np.flatnonzero(np.isnan(values))
    bins[missing] = missing % count
    return bins.astype(np.intp)
