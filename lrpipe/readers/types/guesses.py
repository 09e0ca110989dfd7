"""What a design takes on trust from a sample, and how a pass over all rows holds it to that."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta

import polars as pl

from lrpipe import limits
from lrpipe.design.batch import MISSING, Levels
from lrpipe.design.encoder import Tally
from lrpipe.design.notation import FALSE_WORDS, TRUE_WORDS
from lrpipe.design.scope import Column
from lrpipe.options.groups import Reading
from lrpipe.readers.table import Declared
from lrpipe.readers.types.evidence import PADDED, WORD, evidence_of
from lrpipe.readers.types.rules import NO_ANSWER, is_few

Heading = frozenset[tuple[str, Declared | None]]  # a file's columns, by folded name


class Disproved(Exception):
    """Rows beyond the sample may give a column another type or notation. Without a column, a file has other ones."""

    def __init__(self, column: str | None = None) -> None:
        super().__init__(column)
        self.column = column


@dataclass(frozen=True)
class Guesses:
    columns: Mapping[str, Column] = field(default_factory=dict)  # those whose type rests on the sample
    whole: frozenset[str] = frozenset()  # of them, numbers that leading zeros would make codes
    counted: frozenset[str] = frozenset()  # text that is a feature only while it has few levels
    plain: frozenset[str] = frozenset()  # text that no file declares as such
    offsets: frozenset[timedelta] = frozenset()  # from UTC, of the times in the sample
    headings: frozenset[Heading] | None = None  # those of the sampled files, if there are others
    named: frozenset[str] | None = None  # the only columns that matter, by folded name

    def check_heading(self, heading: Heading) -> None:
        if self.headings is not None and self.narrowed(heading) not in self.headings:
            raise Disproved

    def narrowed(self, heading: Heading) -> Heading:
        return heading if self.named is None else frozenset(each for each in heading if each[0] in self.named)

    def doubt(self, name: str) -> None:
        if name in self.columns:
            raise Disproved(name)

    def check_numbers(self, name: str, cells: pl.Series) -> None:
        if name in self.whole and cells.str.strip_chars_start().str.contains(PADDED).any():
            raise Disproved(name)
        if self._is_boolean(name) and cells.str.strip_chars().is_in(NO_ANSWER).any():
            raise Disproved(name)

    def check_failures(self, name: str, failed: int, cells: int) -> None:
        """A few cells that are no numbers are strays wherever they stand, but one more word makes a category."""
        if failed and (self._is_boolean(name) or not is_few(failed, cells)):
            self.doubt(name)

    def check_codes(self, name: str, labels: pl.Series, absent: list[str]) -> None:
        """Labels of a column that is taken for numbers or truths, of which the `absent` ones mean no value."""
        if name not in self.columns:
            return
        if self._is_boolean(name):
            expected = labels.str.to_lowercase().is_in([*TRUE_WORDS, *FALSE_WORDS])
            absent = [word for word in absent if word not in NO_ANSWER]
        else:
            expected = labels.cast(pl.Float64, strict=False).is_not_null()
        if not (expected | labels.is_in([MISSING, *absent])).all():
            raise Disproved(name)

    def check_offsets(self, name: str, offsets: pl.Series | None) -> None:
        if offsets is not None and not self.offsets.issuperset(offsets.drop_nulls().unique()):
            self.doubt(name)

    def keep_levels(self, texts: Mapping[str, Levels], tally: Tally) -> None:
        for name in (self.counted | self.plain) & texts.keys():
            tally.keep_levels(name, texts[name].labels.head(limits.DEFAULT_LEVELS + 2).to_list())

    def check_levels(self, tally: Tally) -> None:
        """Once the pass has ended, since no one task sees all levels."""
        for name, labels in tally.levels.items():
            evidence = evidence_of(pl.Series(list(labels - {MISSING}), dtype=pl.String), Reading())
            too_many = name in self.counted and len(labels) > limits.DEFAULT_LEVELS
            if too_many or (name in self.plain and evidence.classes[WORD] < evidence.values):
                raise Disproved(name)

    def _is_boolean(self, name: str) -> bool:
        return name in self.columns and self.columns[name].type == "boolean"


NO_GUESSES = Guesses()
