"""Sums of scores by cluster, in one to three ways; and which absorbed effects are nested in a cluster."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lrpipe.arrays import Array
from lrpipe.compute.memory import TASK_BYTES, MemoryPlan
from lrpipe.data.reducers import Reducer
from lrpipe.design.design import Design, Variable
from lrpipe.errors import InputError, quoted
from lrpipe.linalg.block import Block
from lrpipe.linalg.keyed import Groups, Keyed, united

Way = tuple[int, ...]  # some of the cluster columns, which cross
Homes = dict[tuple[int, int], Keyed | None]


@dataclass(frozen=True)
class ClusterSums(Reducer[dict[Way, Keyed]]):
    sums_by_code: Callable[[Block, Array, int], Array]  # from rows, their groups and a count of those
    plan: MemoryPlan
    task_bytes = TASK_BYTES

    def of(self, block: Block) -> dict[Way, Keyed]:
        block.check_codes(block.labels.sizes)
        columns = [Groups.of(block, block.layout.cluster + c) for c in range(block.layout.clustered)]
        ways = (way for size in range(len(columns)) for way in itertools.combinations(range(len(columns)), size + 1))
        width = self.sums_by_code(block.slice(0, 0), np.empty(0, np.int32), 0).shape[1]
        sums = {}
        for way in ways:
            groups = functools.reduce(Groups.crossed, (columns[c] for c in way))
            self.plan.require_cluster_sums(len(groups.keys), 8 * len(groups.keys) * width)
            sums[way] = Keyed(
                groups.keys, np.ascontiguousarray(self.sums_by_code(block, groups.codes, len(groups.keys)))
            )
        return sums

    def merge(self, states: list[dict[Way, Keyed]]) -> dict[Way, Keyed]:
        merged = {way: Keyed.sum([state[way] for state in states]) for way in states[0]}
        self.plan.require_cluster_sums(
            max(len(each.keys) for each in merged.values()), sum(each.nbytes for each in merged.values())
        )
        return merged


def combined(
    ways: dict[Way, Keyed], clusters: Sequence[Variable], meat_of: Callable[[Array], Array]
) -> tuple[Array, int]:
    """The meat, by inclusion and exclusion; and the least count of clusters."""
    counts = [len(ways[c,].keys) for c in range(len(clusters))]
    if min(counts) < 2:
        name = quoted(clusters[counts.index(min(counts))].name)
        raise InputError(f"--cluster needs at least two clusters, and {name} has one value. Choose another.")
    meats = [meat_of(each.sums) * (1 if len(way) % 2 else -1) for way, each in ways.items()]
    return sum(meats[1:], meats[0]), min(counts)


def positive_root(covariance: Array, ways: int) -> tuple[Array, list[str]]:
    """A root of it. In several ways it can have negative eigenvalues, which become 0, as in fixest."""
    scales = np.sqrt(np.abs(covariance.diagonal()))
    scales[scales == 0] = 1
    values, vectors = np.linalg.eigh(covariance / np.multiply.outer(scales, scales))
    if ways < 2 or values.min(initial=0) > -1e-10:
        return scales[:, None] * vectors * np.sqrt(np.maximum(values, 0)), []
    values, vectors = np.linalg.eigh(covariance)
    remark = "The covariance had negative eigenvalues, now set to 0, so the errors are rough. Cluster in fewer ways."
    return vectors * np.sqrt(np.maximum(values, 0)), [remark]


@dataclass(frozen=True)
class Nesting(Reducer[Homes]):
    """For each effect and cluster column, the one cluster of each level; or None once some level is in two."""

    pairs: Sequence[tuple[int, int]]
    same: Sequence[tuple[int, int]]  # those whose effect is the cluster column, or crosses it with others

    @classmethod
    def among(cls, design: Design) -> "Nesting":
        """As in fixest, the rows are searched only if some cluster column is not itself absorbed."""
        pairs = list(itertools.product(range(len(design.absorbed)), range(len(design.clusters))))
        parts = [{part.expr for part in (effect, *effect.parts)} for effect in design.absorbed]
        same = [(e, c) for e, c in pairs if design.clusters[c].expr in parts[e]]
        if {cluster.expr for cluster in design.clusters} <= {effect.expr for effect in design.absorbed}:
            return cls([], same)
        return cls([(e, c) for e, c in pairs if e not in dict(same)], same)

    @staticmethod
    def is_nested(homes: Homes, effect: int) -> bool:
        return any(e == effect and found is not None for (e, _), found in homes.items())

    def of(self, block: Block) -> Homes:
        homes: Homes = dict.fromkeys(self.same, Keyed(np.empty(0, np.uint64), np.empty((0, 1), np.uint64)))
        for e, c in self.pairs:
            levels = Groups.of(block, block.layout.effects[e])
            column = block.layout.cluster + c
            homes[e, c] = _only_homes(levels.keys, levels.codes, block.labels.keys(column)[block.codes[:, column]])
        return homes

    def merge(self, states: list[Homes]) -> Homes:
        homes: Homes = dict.fromkeys(states[0])
        for pair in homes:
            if len(found := [own for state in states if (own := state[pair])]) == len(states):
                keys, places = united([each.keys for each in found])
                homes[pair] = _only_homes(
                    keys, np.concatenate(places), np.concatenate([each.sums[:, 0] for each in found])
                )
        return homes


def _only_homes(keys: Array, levels: Array, clusters: Array) -> Keyed | None:
    homes = np.zeros(len(keys), np.uint64)
    homes[levels] = clusters
    return Keyed(keys, homes[:, None]) if np.array_equal(homes[levels], clusters) else None
