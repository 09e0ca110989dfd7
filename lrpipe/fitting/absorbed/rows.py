"""Rows less what the absorbed effects explain of them, for the passes that the sums cannot replace."""

from dataclasses import dataclass

import numpy as np

from lrpipe.arrays import Array
from lrpipe.data.reducers import Reducer
from lrpipe.kernels.keys import subtract_rows_at
from lrpipe.linalg.absorbed import Effect
from lrpipe.linalg.basis import Basis
from lrpipe.linalg.block import Block

SLICE_CELLS = 60_000


@dataclass(frozen=True, eq=False)
class Demeaning:
    basis: Basis
    terms: Array  # (columns of the basis, terms + 1): the centred terms but the intercept, and the target
    effects: tuple[Effect, ...]  # only to find levels by
    parts: list[Array]  # for each effect (levels, terms + 1)

    def places(self, block: Block) -> list[Array]:
        return [each.places(block, column) for each, column in zip(self.effects, block.layout.effects)]

    def left(self, block: Block, places: list[Array]) -> Array:
        """(rows, terms + 1)."""
        left = np.empty((len(block), self.terms.shape[1]))
        step = max(1, SLICE_CELLS // self.basis.size)
        for start in range(0, len(block), step):
            rows = slice(start, start + step)
            left[rows] = self.basis.expand(block.slice(start, start + step)) @ self.terms
            for parts, own in zip(self.parts, places):
                subtract_rows_at(own[rows], parts, left[rows])
        return left

    def __call__(self, block: Block) -> Block:
        """Those rows times the roots of their weights."""
        left = self.left(block, self.places(block)) * np.sqrt(block.weights_or_ones())[:, None]
        return Block(block.layout, (left,), block.codes, block.labels)


@dataclass(frozen=True, eq=False)
class Scores:
    """Turns rows into their scores: weight × residual × what the effects leave of each term. Singletons go."""

    demeaning: Demeaning
    singletons: list[Array]
    beta: Array  # (terms + 1,), with -1 for the target

    def __call__(self, block: Block) -> Block:
        places = self.demeaning.places(block)
        left = self.demeaning.left(block, places)
        scores = left[:, :-1] * (left @ self.beta * block.weights_or_ones())[:, None]
        scored = Block(block.layout, (scores,), block.codes, block.labels)
        alone = [is_gone[own] for is_gone, own in zip(self.singletons, places) if is_gone.any()]
        return scored.take(np.flatnonzero(~np.any(alone, axis=0))) if alone else scored


class Products(Reducer[Array]):
    def of(self, block: Block) -> Array:
        products: Array = block.values.T @ block.values
        return products

    def merge(self, states: list[Array]) -> Array:
        return sum(states[1:], states[0])
