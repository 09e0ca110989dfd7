"""Gathers the evidence on each column: from the first rows of a few files, and where that is not enough, from all."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lrpipe.compute import progress
from lrpipe.compute.engine import Engine
from lrpipe.design.scope import Column, fold_name
from lrpipe.errors import InputError
from lrpipe.options.groups import Reading
from lrpipe.readers.arrow import to_series
from lrpipe.readers.origins import open_each
from lrpipe.readers.source import Source
from lrpipe.readers.table import SAMPLE_ROWS, Declared, Piece, Request
from lrpipe.readers.types.evidence import Evidence, evidence_of
from lrpipe.readers.types.guesses import Heading
from lrpipe.readers.types.rules import column_type

SAMPLED_FILES = 9
SAMPLED_CELLS = 1_000_000

Findings = dict[str, Evidence]  # by column


@dataclass(frozen=True)
class Recount:
    """What a census needs of one file."""

    declared: dict[str, Declared | None]
    keys: Findings
    pieces: list[Piece]
    positions: dict[str, int]  # of the columns to read


class Survey:
    """Columns stand under their spelling in the first file that has them.

    To be a feature by default, a column must be in most files, or in all if `unanimous`.
    """

    def __init__(self, origins: Sequence[Any], request: Request, target: str | None, unanimous: bool) -> None:
        self.evidence: Findings = defaultdict(Evidence)
        self.complete: set[str] = set()  # columns of which all rows have been seen
        self.headings: set[Heading] | None = set()  # of the sampled files; None once all files have been opened
        self._origins = origins
        self._request = request
        self._target = target
        self._unanimous = unanimous
        self._spelling: dict[str, str] = {}
        self.unnamed: dict[str, str] = {}  # columns that hold something but have no name
        self._sample()

    def _sample(self) -> None:
        count = min(len(self._origins), SAMPLED_FILES)
        samples = []
        errors = []
        for origin in (self._origins[i * len(self._origins) // count] for i in range(count)):
            try:
                source = Source(origin, self._request)
                source.require(self._target)
                rows = min(SAMPLE_ROWS, 100 + SAMPLED_CELLS // (count * max(len(source.table.names), 1)))
                samples.append((source, source.sample(rows), source.table.is_within(rows)))
            except InputError as error:  # the pass over the rows reports it
                errors.append(error)
        if not samples:
            raise errors[0]
        self.shown = samples[0][0].table.shown
        self.hint = samples[0][0].hint
        self._files = len(samples)
        for source, sample, _ in samples:
            self._declare(source.declared)
            self._add({name: evidence_of(cells, self._request.reading) for name, cells in sample.items()})
            self.unnamed |= {f"column {i + 1}": "no name" for i in source.unnamed()}
        self.headings = {source.heading for source, _, _ in samples} if count < len(self._origins) else None
        if self.headings is None and all(whole for _, _, whole in samples):
            self.complete = set(self.evidence)

    def _key(self, name: str, beside: Collection[str]) -> str:
        """Names that differ only in case within one file stay apart."""
        earlier = self._spelling.setdefault(fold_name(name), name)
        return name if earlier in beside else earlier

    def _declare(self, declared: dict[str, Declared | None]) -> None:
        for name, own in declared.items():
            self.evidence[self._key(name, declared)].add(Evidence({own} if own else set(), files=1))

    def _add(self, findings: Findings) -> None:
        for name, evidence in findings.items():
            self.evidence[self._key(name, findings)].add(evidence)

    def census(self, columns: Collection[str], engine: Engine) -> None:
        """Open every file, and read all rows of these columns."""
        use = functools.partial(_recount, self._target, frozenset(map(fold_name, columns)), self._request.reading)
        files = [each for each in open_each(self._origins, self._request, use, engine) if isinstance(each, Recount)]
        for name, evidence in self.evidence.items():
            self.evidence[name] = Evidence() if name in columns else replace(evidence, files=0)
        for file in files:
            self._declare(file.declared)
            self._add(file.keys)
        jobs = [(piece, file.positions) for file in files if file.positions for piece in file.pieces]
        if jobs:
            task_bytes = max(2 * piece.task_bytes(dict.fromkeys(where.values(), False)) for piece, where in jobs)
            with progress.activity("Finding the columns' types", sum(piece.rows for piece, _ in jobs)):
                self._add(engine.reduce(functools.partial(_count, self._request.reading), jobs, _merged, task_bytes))
        self._files = len(files)
        self.complete |= set(columns)
        self.headings = None

    def columns(self) -> dict[str, Column]:
        columns = {}
        for name, evidence in self.evidence.items():
            column = column_type(name, evidence, name in self.complete)
            if evidence.files < self._files if self._unanimous else 2 * evidence.files <= self._files:
                column = replace(column, unsuitable="not in every file")
            elif re.fullmatch(r"Unnamed: \d+", name):
                column = replace(column, unsuitable="a row index")
            columns[name] = column
        return columns


def _recount(target: str | None, columns: frozenset[str], reading: Reading, source: Source, engine: Engine) -> Recount:
    source.require(target)
    declared = source.declared
    flat = {name for name, own in declared.items() if fold_name(name) in columns and (not own or own.type != "nested")}
    positions = {name: i for i, name in enumerate(source.table.names) if name in flat}
    keys = {name: evidence_of(cells, reading) for name, cells in source.key_cells().items() if name in flat}
    return Recount(declared, keys, source.table.pieces(engine) if positions else [], positions)


def _count(reading: Reading, job: tuple[Piece, dict[str, int]]) -> Findings:
    piece, positions = job
    found: Findings = {}
    try:
        for raw in piece.read(dict.fromkeys(positions.values(), False)):
            here = {name: evidence_of(to_series(raw.columns[i]), reading) for name, i in positions.items()}
            found = _merged([found, here])
            progress.advance(raw.rows)
    except InputError:  # the pass over the rows reports it
        return found
    return found


def _merged(many: Iterable[Findings]) -> Findings:
    total: Findings = defaultdict(Evidence)
    for findings in many:
        for name, evidence in findings.items():
            total[name].add(evidence)
    return total
