"""Which drops share more rows than chance explains, and which rows those are."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from scipy.special import bdtrc

from lrpipe.arrays import Array
from lrpipe.compute import storage
from lrpipe.compute.engine import read_ahead
from lrpipe.data.reducers import Reducer, S, accumulated
from lrpipe.data.sketch import ALL, SHARE, Counts, CountsOf, RowsOf, Sketch, SketchOf
from lrpipe.linalg.block import Block
from lrpipe.workspace.folder import Workspace
from lrpipe.workspace.manifest import Drop, Manifest

LEAST_SHARE = 0.01  # of the smaller drop's rows, beyond chance
UNLIKELY = 1e-6
EXACT_ROWS = 4_000_000  # larger drops are compared on a sample of this size
PROBES = 256  # hashes of each drop that are looked up in all the others
PROBE_OWNERS = 32  # a hash that more drops have is a common row, and so no clue
FALSE_LEADS = 5  # in a row, after which a drop's weaker leads are not followed
MANY_PARTS = 8
UNION_HASHES = 500_000
REMOTE_READS = 16


def _merged(reducer: Reducer[S], states: Iterable[S]) -> S:
    """Some at a time, since each merge sorts all that it has."""
    left = iter(states)
    groups = iter(lambda: list(itertools.islice(left, 8)), [])
    return accumulated(reducer, (group[0] if len(group) == 1 else reducer.merge(group) for group in groups))[0]


def _chance(small: Sketch, large: Sketch, found: float) -> float:
    """The share of the small drop's rows that the large one would have, were both honest.

    In one population, a row is as likely to be in the other drop as to be repeated within it (Good and Turing).
    A panel has the same features once in every drop, so there it depends on how coarse the target is.
    """
    repeated = (large.whole.counts[large.whole.counts > 1].sum() + 1) / (large.whole.rows + 1)
    ties = max(small.ties, large.ties)
    same_target = min(1000 * ties, (1 + ties) / 2, 0.999)
    features = small.features.up_to(large.features.limit)
    returning = features.counts[large.features.counts_of(features.hashes) > 0].sum()
    same_features = returning / features.rows if features.rows else 1
    in_panel = min(same_target, max(same_features - found, 0) * same_target / (1 - same_target))
    return float(max(repeated, in_panel))


def _is_beyond_chance(small: Sketch, large: Sketch) -> bool:
    own = small.whole.up_to(large.whole.limit)
    single = own.hashes[own.counts == 1]
    hits = np.count_nonzero(large.whole.counts_of(single))
    if not hits:
        return False
    chance = _chance(small, large, hits / len(single))
    return bool(hits / len(single) >= chance + LEAST_SHARE and bdtrc(hits - 1, len(single), chance) < UNLIKELY)


def _is_telling(sketch: Sketch) -> bool:
    """Whether two honest drops would hardly ever have exactly these rows, each equally often."""
    surprise = (1 - sketch.ties) * np.log(4 * np.pi * sketch.whole.counts).sum() / 2
    return bool(surprise > -np.log(UNLIKELY))


class _Probes:
    """The least hashes of the rows that occur once in each of some drops."""

    def __init__(self) -> None:
        self._drops: list[Drop] = []
        self._hashes: list[Array] = []
        self._rows: list[int] = []

    def add(self, drop: Drop, sketch: Sketch) -> None:
        self._drops.append(drop)
        self._hashes.append(sketch.whole.hashes[sketch.whole.counts == 1][:PROBES])
        self._rows.append(sketch.rows)

    @functools.cached_property
    def _index(self) -> tuple[Array, Array, Array, Array]:
        """The sorted hashes and the owner of each; then each owner's number of probes, and its rows."""
        sizes = np.array([len(each) for each in self._hashes], int)
        hashes = np.concatenate([np.empty(0, np.uint64), *self._hashes])
        order = np.argsort(hashes)
        return hashes[order], np.repeat(np.arange(len(sizes)), sizes)[order], sizes, np.array(self._rows)

    def leads(self, sketch: Sketch) -> Iterator[Drop]:
        """The drops of which it has some probes, those with the largest share first."""
        hashes, owners, sizes, rows = self._index
        starts = np.searchsorted(hashes, sketch.whole.hashes)
        stops = np.minimum(np.searchsorted(hashes, sketch.whole.hashes, "right"), starts + PROBE_OWNERS)
        lengths = stops - starts
        places = np.arange(lengths.sum()) + np.repeat(stops - np.cumsum(lengths), lengths)
        hits = np.bincount(owners[places], minlength=len(sizes))
        shares = hits / (np.minimum(sizes, rows * (sketch.whole.limit / ALL)) + 10)
        return (self._drops[i] for i in np.argsort(-shares, kind="stable")[: np.count_nonzero(hits)])


class Overlaps:
    """Between some new drops, and between those and all others."""

    def __init__(self, workspace: Workspace, manifest: Manifest, new: Sequence[Drop], others: Sequence[Drop]) -> None:
        self._workspace = workspace
        self._manifest = manifest
        self._known = {drop.content: drop for drop in (*others, *new)}
        self._sketch = functools.lru_cache(64)(lambda content: workspace.sketch(manifest, self._known[content]))
        self._counts = functools.lru_cache(3)(self._read_counts)
        self._union = functools.lru_cache(2)(self._read_union)
        self._related: dict[str, set[str]] = defaultdict(set)
        self._find(new, others)

    def _sketches(self, drops: Sequence[Drop]) -> Iterator[tuple[Drop, Sketch]]:
        contents = [drop.content for drop in drops]
        is_remote = storage.is_remote(self._workspace.url)
        sketches = read_ahead(self._sketch, contents, REMOTE_READS) if is_remote else map(self._sketch, contents)
        return ((drop, sketch) for drop, sketch in zip(drops, sketches) if sketch)

    def _find(self, new: Sequence[Drop], others: Sequence[Drop]) -> None:
        """A drop's probes show it within a larger one, so each side is looked up in the other."""
        of_new = _Probes()
        of_all = _Probes()
        alike: dict[int, list[Drop]] = defaultdict(list)
        for drop, sketch in self._sketches(new):
            of_new.add(drop, sketch)
            of_all.add(drop, sketch)
            for twin in alike[sketch.total] if _is_telling(sketch) else ():
                self._relate(drop, twin)
            alike[sketch.total].append(drop)
        for drop, sketch in self._sketches(others):
            of_all.add(drop, sketch)
            self._follow(drop, sketch, of_new.leads(sketch))
            for twin in alike[sketch.total] if sketch.total in alike and _is_telling(sketch) else ():
                self._relate(drop, twin)
        for drop, sketch in self._sketches(new):
            self._follow(drop, sketch, of_all.leads(sketch))
        if len(new) >= MANY_PARTS and others:
            self._find_scattered(new, others)

    def _sketch_of_all(self, drops: Sequence[Drop]) -> Sketch | None:
        sketches = (sketch for _, sketch in self._sketches(drops))
        first = next(sketches, None)
        return first and _merged(SketchOf(SHARE * UNION_HASHES), itertools.chain([first], sketches))

    def _find_scattered(self, new: Sequence[Drop], others: Sequence[Drop]) -> None:
        """Rows that were dealt out among so many new parts that no pair of drops shares enough to show it."""
        olds = []
        if all_new := self._sketch_of_all(new):
            for drop, sketch in self._sketches(others):
                if _is_beyond_chance(sketch, all_new):
                    paired = self._sketch_of_all(self.related(drop, new))
                    unexplained = sketch.whole.less(paired.whole) if paired else sketch.whole
                    olds += [drop] if unexplained.share_in(all_new.whole) >= 0.5 else []
        if all_old := self._sketch_of_all(olds):
            for drop, sketch in self._sketches(new):
                for old in olds if _is_beyond_chance(sketch, all_old) else ():
                    self._relate(drop, old)

    def _follow(self, drop: Drop, sketch: Sketch, leads: Iterable[Drop]) -> None:
        failures = 0
        for lead in leads:
            if lead.content == drop.content or lead.content in self._related[drop.content]:
                continue
            theirs = self._sketch(lead.content)
            if theirs and _is_beyond_chance(*sorted((sketch, theirs), key=lambda each: each.rows)):
                self._relate(drop, lead)
                failures = 0
            elif (failures := failures + 1) == FALSE_LEADS:
                return

    def _relate(self, a: Drop, b: Drop) -> None:
        if not are_apart(a, b):
            self._related[a.content].add(b.content)
            self._related[b.content].add(a.content)

    def related(self, drop: Drop, among: Iterable[Drop]) -> list[Drop]:
        """Those that share rows with it."""
        contents = self._related.get(drop.content)
        return [other for other in among if other.content in contents] if contents else []

    def is_sketched(self, drop: Drop) -> bool:
        return self._sketch(drop.content) is not None

    def rows(self, drop: Drop) -> int:
        """How many it has, or had when they were stored."""
        sketch = None if drop.stored else self._sketch(drop.content)
        return sketch.rows if sketch else drop.rows

    def _read_counts(self, content: str) -> Counts:
        drop = self._known[content]
        sketch = self._sketch(content)
        if sketch and sketch.whole.limit < ALL and drop.rows:
            return self._workspace.stored(self._manifest, drop).reduce(CountsOf(EXACT_ROWS, drop.rows))
        return sketch.whole if sketch else Counts(np.empty(0, np.uint64), np.empty(0, np.int64))

    def _read_union(self, contents: tuple[str, ...]) -> Counts:
        return _merged(CountsOf(EXACT_ROWS, 0), map(self._counts, contents))

    def beyond(self, drop: Drop, others: Iterable[Drop]) -> Counts:
        """Its rows that the others do not have."""
        contents = tuple(sorted(other.content for other in others))
        return self._counts(drop.content).less(self._union(contents)) if contents else self._counts(drop.content)

    def share_in(self, drop: Drop, others: Iterable[Drop]) -> float:
        left = self.beyond(drop, others)
        compared = self._counts(drop.content).up_to(left.limit).rows
        return 1 - left.rows / compared if compared else 0.0

    def is_within(self, drop: Drop, others: Sequence[Drop]) -> bool:
        """Whether they have all of its rows."""
        return 0 < self.rows(drop) <= sum(map(self.rows, others)) and self.share_in(drop, others) == 1

    def doubled_rows(self, drop: Drop, earlier: Sequence[Drop]) -> int:
        """How many rows it has more often than these drops do, if that is most of its further rows and no chance."""
        further = self.beyond(drop, earlier)
        known = self._union(tuple(sorted(each.content for each in earlier)))
        doubled = int(further.counts[known.counts_of(further.hashes) == 1].sum())
        is_clear = doubled >= max(20, 0.8 * further.rows) and len(known.hashes) > 0.5 * known.rows
        return round(doubled * ALL / further.limit) if is_clear else 0

    def is_extended(self, drop: Drop, others: Sequence[Drop]) -> bool:
        """Whether they have all its rows but a few corrected ones. A rolling export loses as many as it adds."""
        rows = self.rows(drop)
        added = sum(map(self.rows, others)) - rows
        return rows > 0 <= added and rows * (1 - self.share_in(drop, others)) <= min(rows / 100, added / 10)

    def features_return(self, drop: Drop, others: Sequence[Drop]) -> bool:
        """Whether most of its rows, which their features tell apart, are in the others with some target."""
        if not (sketch := self._sketch(drop.content)):
            return False
        left = sketch.features
        for _, theirs in self._sketches(others):
            left = left.less(theirs.features)
        compared = sketch.features.up_to(left.limit)
        return 2 * len(compared.hashes) > compared.rows > 2 * left.rows

    def sample(self, drop: Drop, rows: Counts, most: int) -> Block:
        """Up to `most` of these rows of it."""
        wanted = Counts.sum([rows], most)
        return self._workspace.stored(self._manifest, drop).reduce(RowsOf(wanted))


def are_apart(a: Drop, b: Drop) -> bool:
    """Whether their times show that they hold different rows, however alike those are."""
    return bool(a.period and b.period and (a.period.last < b.period.first or b.period.last < a.period.first))
