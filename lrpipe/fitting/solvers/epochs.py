"""An epoch as a stream of shuffled buffers, each mixing chunks from all over the drops."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lrpipe.arrays import Array
from lrpipe.data.reducers import Rows
from lrpipe.kernels.sampling import permutation
from lrpipe.linalg.block import Block, widest
from lrpipe.linalg.labels import Labels
from lrpipe.linalg.part import Part


@dataclass(frozen=True, eq=False)
class Tile:
    """Few enough rows to shuffle and transform within the cache."""

    strips: list[Block]
    seed: tuple[int, ...]

    def mix(self) -> tuple[Block, Array]:
        """The rows in a fresh random order, and their weights if they have any."""
        first, count = self.strips[0], sum(map(len, self.strips))
        order = permutation(count, np.random.default_rng(self.seed))
        block = Block.blank(first.layout, count, widest(self.strips), first.labels)
        block.place(self.strips, order)
        weights = np.empty(count if any(len(strip.weights) for strip in self.strips) else 0)
        if len(weights):
            weights[order] = np.concatenate([strip.weights_or_ones() for strip in self.strips])
        return block, weights


@dataclass(frozen=True, eq=False)
class Buffer:
    parts: Sequence[Part]
    seed: tuple[int, ...]

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    def tiles(self, labels: Labels, rows: int) -> list[Tile]:
        """Tiles of `rows` rows, each with a strip of every chunk. Stored rows are already in random order."""
        blocks = [block.recoded(labels) for part in self.parts for block in part.blocks()]
        random, count = np.random.default_rng(self.seed), -(-self.rows // rows)
        tiles, room = list[Tile](), 0
        for turns in np.array([random.permutation(count) for _ in blocks]).T.tolist():
            for block, turn in zip(blocks, turns):
                start, stop = len(block) * turn // count, len(block) * (turn + 1) // count
                while start < stop:
                    if not room:
                        tiles.append(Tile([], (*self.seed, len(tiles))))
                    taken = min(stop - start, room or rows)
                    tiles[-1].strips.append(block.slice(start, start + taken))
                    start, room = start + taken, (room or rows) - taken
        return tiles


def epoch_buffers(rows: Rows, seed: int, epoch: int, least_rows: int) -> list[Buffer]:
    """Deal the chunks, drop after drop, round the buffers: each gets an even spread over all drops."""
    random = np.random.default_rng([seed, epoch])
    parts = [strip[i] for strip in rows.strips for i in random.permutation(len(strip))]
    count = min(len(parts), max(1, rows.count // max(rows.task_rows, least_rows)))
    # Each round of the deal takes the buffers in a new order, so that no buffer always gets the earlier drops.
    hands = np.concatenate([random.permutation(count) for _ in range(0, len(parts), count)])[: len(parts)]
    return [Buffer([parts[i] for i in np.flatnonzero(hands == b)], (seed, epoch, b)) for b in range(count)]
