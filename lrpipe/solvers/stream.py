"""An epoch as a stream of shuffled buffers, each mixing chunks from all over the drops."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lrpipe.numerics.arrays import Array
from lrpipe.numerics.block import Block, Part
from lrpipe.numerics.labels import Labels
from lrpipe.numerics.sampling import permutation, scatter_rows
from lrpipe.solvers.passes import Rows


@dataclass(frozen=True, eq=False)
class Buffer:
    parts: Sequence[Part]
    seed: tuple[int, ...]

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    def mix(self, labels: Labels) -> tuple[Block, Array]:
        """The rows in a fresh random order, and their weights if they have any."""
        blocks = [block.recoded(labels) for part in self.parts for block in part.blocks()]
        layout, count = blocks[0].layout, sum(map(len, blocks))
        values = np.empty((count, layout.width), np.result_type(*{block.values.dtype for block in blocks}))
        codes = np.empty((count, layout.code_width), np.int32)
        weights = np.empty(count * any(len(block.weights) for block in blocks))
        order = permutation(count, np.random.default_rng(self.seed))
        for block, places in zip(blocks, np.split(order, np.cumsum([len(block) for block in blocks]))):
            scatter_rows(block.values, places, values)
            scatter_rows(block.codes, places, codes)
            if len(weights):
                weights[places] = block.weights_or_ones()
        return Block(layout, values, codes, labels), weights


def epoch_buffers(rows: Rows, seed: int, epoch: int, least_rows: int) -> list[Buffer]:
    """Deal the chunks, drop after drop, round the buffers: each gets an even spread over all drops."""
    random = np.random.default_rng([seed, epoch])
    parts = [strip[i] for strip in rows.strips for i in random.permutation(len(strip))]
    count = min(len(parts), max(1, rows.count // max(rows.task_rows, least_rows)))
    # Each round of the deal takes the buffers in a new order, so that no buffer always gets the earlier drops.
    hands = np.concatenate([random.permutation(count) for _ in range(0, len(parts), count)])[: len(parts)]
    return [Buffer([parts[i] for i in np.flatnonzero(hands == b)], (seed, epoch, b)) for b in range(count)]
