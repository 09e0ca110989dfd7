"""An epoch as a stream of shuffled buffers, each mixing chunks from all over the drops."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lrpipe.arrays import Array
from lrpipe.compute import progress
from lrpipe.data.stored import LazyBlock, StoredDataset
from lrpipe.kernels.sampling import permutation
from lrpipe.linalg.block import Block, block_rows, widest
from lrpipe.linalg.labels import Labels


@dataclass(frozen=True, eq=False)
class Tile:
    """Few enough rows to shuffle and transform within the cache."""

    strips: list[Block]
    seed: tuple[int, ...]

    def mix(self) -> tuple[Block, Array]:
        """The rows in a fresh random order, and their weights if they have any."""
        first = self.strips[0]
        count = sum(map(len, self.strips))
        order = permutation(count, np.random.default_rng(self.seed))
        block = Block.blank(first.layout, count, widest(self.strips), first.labels)
        block.place(self.strips, order)
        weights = np.empty(count if any(len(strip.weights) for strip in self.strips) else 0)
        if len(weights):
            weights[order] = np.concatenate([strip.weights_or_ones() for strip in self.strips])
        return block, weights


@dataclass(frozen=True, eq=False)
class Buffer:
    blocks: Sequence[LazyBlock]
    seed: tuple[int, ...]

    @property
    def rows(self) -> int:
        return sum(block.rows for block in self.blocks)

    def tiles(self, labels: Labels, rows: int) -> list[Tile]:
        """Tiles of `rows` rows, each with a strip of every chunk. Stored rows are already in random order."""
        blocks = [block.read().recoded(labels) for block in self.blocks]
        progress.advance(self.rows)
        random = np.random.default_rng(self.seed)
        count = -(-self.rows // rows)
        tiles: list[Tile] = []
        room = 0
        for turns in np.array([random.permutation(count) for _ in blocks]).T.tolist():
            for block, turn in zip(blocks, turns):
                start = len(block) * turn // count
                stop = len(block) * (turn + 1) // count
                while start < stop:
                    if not room:
                        tiles.append(Tile([], (*self.seed, len(tiles))))
                    taken = min(stop - start, room or rows)
                    tiles[-1].strips.append(block.slice(start, start + taken))
                    start = start + taken
                    room = (room or rows) - taken
        return tiles


def epoch_buffers(dataset: StoredDataset, seed: int, epoch: int, least_rows: int) -> list[Buffer]:
    """Deal the blocks, drop after drop, round the buffers: each gets an even spread over all drops."""
    random = np.random.default_rng([seed, epoch])
    blocks = [own[i] for own in dataset.blocks_by_drop for i in random.permutation(len(own))]
    layout = dataset.design.layout
    buffer_rows = max(4 * block_rows(layout.width + layout.code_width), least_rows)
    count = min(len(blocks), max(1, dataset.rows // buffer_rows))
    # Each round takes the buffers in a new order, so that no buffer always gets the earlier drops.
    owners = np.concatenate([random.permutation(count) for _ in range(0, len(blocks), count)])[: len(blocks)]
    return [Buffer([blocks[i] for i in np.flatnonzero(owners == b)], (seed, epoch, b)) for b in range(count)]
