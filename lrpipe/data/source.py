"""One pass over sources for their moments and a sample, which may also spool the rows for further passes."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lrpipe.arrays import Array
from lrpipe.compute import progress, storage
from lrpipe.compute.engine import Engine
from lrpipe.data.reducers import Rows, merge_groups, summarise_blocks
from lrpipe.data.spool import Spooled, with_shared_codes
from lrpipe.data.stored import SAMPLE_CELLS, SAMPLE_ROWS, TRAINING
from lrpipe.design.design import Design
from lrpipe.design.encoder import Tally
from lrpipe.fitting.train import Training
from lrpipe.linalg.block import Block, Layout
from lrpipe.linalg.labels import Labels
from lrpipe.linalg.moments import Moments
from lrpipe.linalg.part import bundled
from lrpipe.readers.parts import EncodedPart


@dataclass(eq=False)
class Summary:
    folds: list[Moments] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    sample: list[Block] = field(default_factory=list)
    spooled: list[list[Spooled]] = field(default_factory=list)  # by task
    clusters: list[Labels] = field(default_factory=list)  # of the spooled rows, since moments do not keep them


@dataclass(frozen=True)
class Summariser:
    layout: Layout
    limit: int
    folds: int
    share: float  # of the rows that go to the sample
    spool: str | None

    def __call__(self, task: tuple[int, Sequence[EncodedPart]]) -> Summary:
        summary = Summary(spooled=[[]])
        read = self._read(*task, summary)
        if self.folds == 1:
            summary.folds = [self._moments(block for block, _ in read)]
        else:
            summary.folds = [self._moments([])] * self.folds
            for block, groups in read:
                each = [self._moments([block.take(np.flatnonzero(groups == k))]) for k in range(self.folds)]
                summary.folds = merge_groups(self.limit, [summary.folds, each])
        return summary

    def _moments(self, blocks: Iterable[Block]) -> Moments:
        return summarise_blocks(self.layout, self.limit, blocks)

    def _read(self, task: int, parts: Sequence[EncodedPart], summary: Summary) -> Iterator[tuple[Block, Array | None]]:
        [spooled] = summary.spooled
        for part in parts:
            random = np.random.default_rng([part.first_row, part.rows])
            for block, groups in part.encoded(summary.tally):
                count = random.binomial(len(block), self.share)
                chosen = np.sort(random.choice(len(block), count, replace=False, shuffle=False))
                summary.sample.append(block.take(chosen).compacted())
                if self.spool:
                    spooled.append(Spooled.write(f"{self.spool}/{task}-{len(spooled)}", block))
                    summary.clusters = _united([*summary.clusters, block.cluster_labels])
                yield block, groups

    def merge(self, many: list[Summary]) -> Summary:
        return Summary(
            merge_groups(self.limit, [each.folds for each in many]),
            Tally.sum(each.tally for each in many),
            [block for each in many for block in each.sample],
            [task for each in many for task in each.spooled],
            _united([labels for each in many for labels in each.clusters]),
        )


def _united(many: list[Labels]) -> list[Labels]:
    return [Labels.union(many)] if many else []


def summarise(
    design: Design, parts: Sequence[EncodedPart], folds: int, limit: int, engine: Engine, spool: str | None = None
) -> Training:
    """Further passes read the parts again, or the copy that this one leaves in the folder `spool`."""
    layout, rows = design.layout, Rows(engine, design.layout, [parts])
    share = min(1.0, min(SAMPLE_ROWS[TRAINING], SAMPLE_CELLS // 4 // layout.width) / max(rows.count, 1))
    summariser, tasks = Summariser(layout, limit, folds, share, spool), list(enumerate(bundled(parts, rows.task_rows)))
    with progress.activity("Reading", rows.count):
        found = engine.reduce(summariser, tasks, summariser.merge, rows.task_bytes)
    if spool:
        labels = Labels.union([fold.basis.labels for fold in found.folds])
        if layout.clustered and found.clusters:
            labels = Labels([*labels.lists, *found.clusters[0].lists])
        recoded = engine.map(functools.partial(with_shared_codes, labels), [task for task in found.spooled if task])
        strip = [replace(each, labels=labels) for task in recoded for each in task]
        rows = Rows(engine, layout, [strip], mapped=not storage.is_remote(spool))
    sample = Block.join(found.sample) if found.sample else Block.empty(layout)
    return Training(design, found.folds, limit, rows, sample, found.tally, copied=bool(spool))
