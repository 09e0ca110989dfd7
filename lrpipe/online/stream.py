"""Online learning from a stream of CSV or JSON Lines. However the stream is cut, the result is the same."""

import codecs
from collections.abc import Iterator
from dataclasses import replace

import msgspec
import numpy as np
import polars as pl

from lrpipe import limits
from lrpipe.compute import progress
from lrpipe.design.batch import Batch, Kind, Need
from lrpipe.design.design import columns_of, needs_of
from lrpipe.design.scope import Column, Scope, fold_name
from lrpipe.errors import AmbiguousInput, InputError, quoted
from lrpipe.kernels.rls import predict_and_learn
from lrpipe.online.entries import converter_for, entries_of
from lrpipe.online.learner import Learner
from lrpipe.readers.cells import numbers, times
from lrpipe.readers.table import Raw
from lrpipe.readers.text.header import Header, after_lines, find_header
from lrpipe.readers.text.slabs import Slab
from lrpipe.readers.text.tables import DelimitedParser, JsonParser, json_keys
from lrpipe.readers.types.conventions import leading
from lrpipe.readers.types.evidence import evidence_of
from lrpipe.readers.types.rules import column_type

SHOWN = "standard input"


class Stream:
    """Takes whole lines, and gives one line of output for each row."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._roles = learner.settings.columns
        self._lines = self.bad_rows = 0
        self._reading = msgspec.structs.replace(learner.settings.reading, bad_rows="skip")
        self._names: list[str] = []
        self._header: Header | None = None
        self._started = False
        self._decimal: str | None = self._reading.decimal
        self._date_order: str | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        if not self._started:
            data = self._start(data.removeprefix(codecs.BOM_UTF8))
        slab = Slab(data, self._lines, False)
        self._lines += data.count(b"\n")
        return self._answers(slab) if data.strip() else iter(())

    def _start(self, data: bytes) -> bytes:
        """Take the header off, if this is the first text."""
        self._started = bool(data.strip())
        if not self._started or data.lstrip().startswith(b"{"):
            return data
        learner = self._learner
        roles = self._roles
        self._header = find_header(data, [str(roles.target), *learner.kinds], learner.settings.reading, SHOWN)
        self._names = self._header.names
        self._lines += self._header.lines
        scope = Scope(dict.fromkeys(self._names, Column("number")), SHOWN.capitalize())
        named = []
        if not learner.rows:
            named = [str(roles.target), *roles.features, *roles.exclude, *roles.categorical]
        elif design := learner.design:
            named = columns_of([*design.features, *filter(None, [design.where])])
        for name in named:
            scope.resolve(name)
        return data[after_lines(data, self._header.lines) :]

    def _answers(self, slab: Slab) -> Iterator[bytes]:
        """Whatever spoils a whole slab is narrowed down to its line by halving."""
        lines = slab.data.count(b"\n")
        try:
            batch = self._batch(slab, lines)
        except InputError as error:
            if lines == 1 and isinstance(error, AmbiguousInput):
                raise
            if lines == 1:
                self._report(error.message)
                yield b"\n"
                return
            cut = slab.data.rfind(b"\n", 0, max(len(slab.data) // 2, slab.data.index(b"\n") + 1)) + 1
            yield from self._answers(Slab(slab.data[:cut], slab.lines_before, False))
            yield from self._answers(Slab(slab.data[cut:], slab.lines_before + slab.data.count(b"\n", 0, cut), False))
            return
        if batch.rows:
            values, slots, offsets = entries_of(self._learner, batch)
            predict_and_learn(values, slots, offsets, self._learner.core_cells, self._learner.term_cells)
            values[list(batch.bad), -1] = np.nan
            for _, bad in sorted(batch.bad.items()):
                self._report(f"{bad.message}.")
            frame = pl.DataFrame({"prediction": values[:, -1].copy()}, nan_to_null=True)
            yield frame.write_csv(include_header=False).encode()

    def skip_line(self, reason: str) -> bytes:
        self._lines += 1
        self._report(f"{SHOWN}, line {self._lines}: {reason}.")
        return b"\n"

    def _report(self, message: str) -> None:
        self.bad_rows += 1
        progress.note(f"Skipped: {message}")

    def _parse(self, slab: Slab, columns: dict[int, bool]) -> Raw:
        if self._header:
            return DelimitedParser(SHOWN, self._header, "NA")(slab, columns)
        return JsonParser(SHOWN, self._names)(slab, columns)

    def _batch(self, slab: Slab, lines: int) -> Batch:
        if not self._header:
            self._names = list(dict.fromkeys([*self._names, *json_keys(slab.data)]))[: limits.COLUMNS]
        elif self._decimal is None:
            self._decimal = self._decimal_shown(slab, self._header)
        needs = self._needs(slab)
        positions = {fold_name(name): i for i, name in enumerate(self._names)}
        sources: dict[Need, int | str] = {need: positions.get(fold_name(need[0]), "") for need in needs}
        if self._date_order is None:
            self._date_order = self._date_order_shown(slab, sources)
        self._learner.remember(self._decimal, self._date_order)
        converter = converter_for(self._learner, sources, self._decimal if self._header else ".", self._date_order)
        converter = replace(converter, reading=self._reading, points=not self._header or self._header.delimiter != ";")
        raw = self._parse(slab, converter.columns)
        if raw.rows != lines and lines > 1 and b'"' in slab.data:  # a quote left open has swallowed lines
            raise InputError
        return converter.convert(replace(raw, lines=None))  # a stream skips even a second header

    def _decimal_shown(self, slab: Slab, header: Header) -> str | None:
        """The first mark that the stream gives away holds from then on."""
        if b"." not in slab.data and (b'"' if header.delimiter == "," else b",") not in slab.data:
            return None
        columns = self._parse(slab, dict.fromkeys(range(len(self._names)), False)).columns
        first_cells = pl.concat([cells.head(2000) for cells in columns.values()])
        return leading(numbers.decimal_votes(first_cells.str.strip_chars()))

    def _date_order_shown(self, slab: Slab, sources: dict[Need, int | str]) -> str | None:
        """The same for the order of day and month."""
        dated = {i: False for (_, kind), i in sources.items() if kind in ("time", "clock") and isinstance(i, int)}
        if not dated:
            return None
        return leading(times.order_votes(pl.concat(self._parse(slab, dated).columns.values()).str.strip_chars()))

    def _needs(self, slab: Slab) -> list[Need]:
        """The columns to read. A new one takes its kind from the first values that it shows."""
        if design := self._learner.design:
            return list(needs_of(design.variables))
        kinds = self._learner.kinds
        roles = self._roles
        known = {"", *map(fold_name, [str(roles.target), *kinds, *roles.exclude])}
        wanted = set(map(fold_name, roles.features or self._names)) - known
        new = {i: False for i, name in enumerate(self._names) if fold_name(name) in wanted}
        for i, cells in self._parse(slab, new).columns.items() if new else ():
            if numbers.present(cells).count():
                kinds[self._names[i]] = self._kind(self._names[i], cells)
        return [(str(roles.target), "number"), *((name, kind) for name, kind in kinds.items() if kind)]

    def _kind(self, name: str, cells: pl.Series) -> Kind | None:
        """A stream has no last row, so its first values must decide. Where they are not plain, a note says how."""
        if fold_name(name) in map(fold_name, self._roles.categorical):
            return "text"
        evidence = evidence_of(cells, self._reading)
        column = column_type(name, evidence, complete=False)
        if column.type == "time" or ((column.unsuitable or column.doubt) and not self._roles.features):
            progress.note(f"Left out {quoted(name)}: {column.unsuitable or column.doubt}.")
            return None
        if evidence.padded and (column.type == "text" or evidence.values == evidence.padded.total()):
            progress.note(f"{quoted(name)} has leading zeros, so it is taken for a code.")
            return "text"
        return "text" if column.type == "text" else "number"
