"""Seeded blocks in every layout, for tests of the numerics."""

import numpy as np

from lrpipe.linalg.block import Block, Layout
from lrpipe.linalg.labels import Labels

SEEDS = range(12)


def random_block(seed, rows=300):
    """The bits of the seed choose the weights, the cluster and the precision. Some features have missing values."""
    random = np.random.default_rng(seed)
    multiplied = [[], [False], [True, False, True]][seed % 3]
    layout = Layout.of(1 + seed % 5, multiplied, weighted=bool(seed & 1), clustered=bool(seed & 2))
    values = random.normal(random.uniform(-9, 9, layout.width), 2, (rows, layout.width))
    for j in np.flatnonzero(random.random(layout.features) < 0.5):
        values[random.random(rows) < 0.2, j] = np.nan
    if layout.weighted:
        values[:, layout.weight] = random.uniform(0.1, 3, rows)
    sizes = random.integers(2, 6, layout.code_width)
    codes = random.integers(0, sizes, (rows, layout.code_width)).astype(np.int32)
    labels = Labels.from_lists([[f"level {i}" for i in range(size)] for size in sizes])
    return Block(layout, (values.astype(np.float32 if seed & 4 else np.float64),), codes, labels)


def by_column(block):
    """The same rows with one panel for each column, as decoders give them."""
    panels = tuple(column.copy()[:, None] for column in block.values.T)
    return Block(block.layout, panels, block.codes, block.labels)


def gram_of(basis, block):
    rows = basis.expand(block)
    return rows.T @ (rows * block.weights_or_ones()[:, None])


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12 * np.abs(expected).max(initial=1))
