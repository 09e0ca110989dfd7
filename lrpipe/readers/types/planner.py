"""From DATA and the options to a design that all rows bear out.

Types are guessed from a sample. The pass that learns from the rows also checks them against the
guesses. If it disproves one, a census of that column replaces the guess and the pass begins again.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from msgspec.structs import replace

from lrpipe.compute import progress
from lrpipe.compute.engine import Engine
from lrpipe.design.design import Design, columns_of, needs_of
from lrpipe.design.expression import Expr
from lrpipe.design.language import split_definition
from lrpipe.design.notation import Notation
from lrpipe.design.planning import named_columns, plan_design, takes_all_columns
from lrpipe.design.scope import Column, Summary, UnknownColumn, fold_name
from lrpipe.errors import AmbiguousInput, InputError
from lrpipe.options.conflicts import refuse_beside_absorbed, refuse_beside_smooths
from lrpipe.options.groups import Reading, Settings
from lrpipe.readers.cells import zones
from lrpipe.readers.cells.numbers import is_telling
from lrpipe.readers.table import Request
from lrpipe.readers.types.conventions import settle, training_zone
from lrpipe.readers.types.evidence import NUMBER
from lrpipe.readers.types.guesses import Disproved, Guesses
from lrpipe.readers.types.rules import is_settled
from lrpipe.readers.types.survey import Survey

R = TypeVar("R")

CORRECTIONS = 2  # after so many, all columns are counted at once


@dataclass(frozen=True)
class Proposal:
    design: Design
    levels: int  # an estimate of how many the categories have
    guesses: Guesses
    replan: Callable[[Mapping[Expr, Summary]], "Proposal"] | None = None

    def knowing(self, summaries: Mapping[Expr, Summary]) -> "Proposal":
        """With fewer terms pending."""
        assert self.replan is not None
        return self.replan(summaries)


def with_proposal(
    origins: Sequence[Any], settings: Settings, engine: Engine, learn: Callable[[Proposal], R], unanimous: bool = False
) -> R:
    """The result of `learn` under the first proposal that it does not disprove."""
    derived = {fold_name(split_definition(text)[0]) for text in settings.columns.derive}
    target = None if fold_name(settings.columns.target or "") in derived else settings.columns.target
    request = Request(
        tuple(named_columns(settings.columns)), settings.reading, all_columns=takes_all_columns(settings.columns)
    )
    with progress.notes_once():
        planner = _Planner(Survey(origins, request, target, unanimous), settings, engine)
        while True:
            try:
                return learn(planner.propose())
            except Disproved as disproved:
                planner.correct(disproved.column)


class _Planner:
    def __init__(self, survey: Survey, settings: Settings, engine: Engine) -> None:
        self._survey = survey
        self._settings = settings
        self._engine = engine
        self._named = frozenset(map(fold_name, named_columns(settings.columns)))
        self._takes_all = takes_all_columns(settings.columns)
        self._corrections = 0

    def _is_named(self, name: str) -> bool:
        return fold_name(name) in self._named

    def _open_questions(self) -> dict[str, Column]:
        """The columns that may enter the design, and of which some rows have not been seen."""
        excluded = set(map(fold_name, self._settings.columns.exclude))
        return {
            name: column
            for name, column in self._survey.columns().items()
            if name not in self._survey.complete
            and (self._is_named(name) or (self._takes_all and fold_name(name) not in excluded))
        }

    def correct(self, column: str | None) -> None:
        self._corrections += 1
        doubtful = list(self._open_questions()) if self._corrections > CORRECTIONS else filter(None, [column])
        self._survey.census(set(doubtful), self._engine)

    def propose(self, summaries: Mapping[Expr, Summary] | None = None) -> Proposal:
        survey = self._survey
        if self._takes_all and survey.headings and len(survey.headings) > 1:
            survey.census((), self._engine)  # to count the files that have each column
        while doubtful := {
            name
            for name, column in self._open_questions().items()
            if not is_settled(survey.evidence[name], column, not self._is_named(name))
        }:
            survey.census(doubtful, self._engine)
        columns = survey.columns()
        try:
            has_date_format = self._settings.reading.date_format is not None
            design = plan_design(self._settings.columns, columns, survey.shown, summaries, has_date_format)
        except UnknownColumn as unknown:
            raise InputError(f"{unknown.problem} {survey.hint(unknown.name, unknown.known)}") from None
        if design.absorbed:
            refuse_beside_absorbed(self._settings, bool(design.offset), bool(design.smooths))
        if design.smooths:
            refuse_beside_smooths(self._settings)
        left_out = design.left_out | (survey.unnamed if self._takes_all else {})
        design = replace(design, left_out=left_out, notation=_notation(survey, design, self._settings))
        categories = {variable.expr.column for variable in design.features if variable.categorical}
        levels = sum(column.level_count for name, column in columns.items() if name in categories)
        return Proposal(design, levels, self._guesses(design), self.propose)

    def _guesses(self, design: Design) -> Guesses:
        survey = self._survey
        used = columns_of(design.variables)
        guessed = {name: column for name, column in self._open_questions().items() if name in used}
        guessed = {
            name: column
            for name, column in guessed.items()
            if all(declared.type == "text" for declared in survey.evidence[name].declared)
        }
        undeclared = {name for name in guessed if not survey.evidence[name].declared}
        texts = {name for name, column in guessed.items() if column.type == "text"}
        whole = {name for name in undeclared if guessed[name].type == "number" and not survey.evidence[name].fractions}
        guesses = Guesses(
            guessed,
            whole=frozenset(whole & set(columns_of(design.features))),
            counted=frozenset(name for name in texts if not self._is_named(name)),
            plain=frozenset(texts & undeclared),
            offsets=frozenset(offset for name in guessed for _, offset in survey.evidence[name].sightings),
            named=None if self._takes_all else self._named,
        )
        if survey.headings is None:
            return guesses
        return dataclasses.replace(guesses, headings=frozenset(map(guesses.narrowed, survey.headings)))


def _notation(survey: Survey, design: Design, settings: Settings) -> Notation:
    times = {name for name, kind in needs_of(design.variables) if kind in ("time", "clock")}
    if settings.columns.timezone and not times:
        raise InputError(
            "--timezone has no effect, since the model uses no time. Leave it out, or add a term like hour(t)."
        )
    if settings.columns.timezone:
        zone = zones.given_zone(settings.columns.timezone)
    else:
        zone = training_zone((survey.evidence[name] for name in times), design.reads_clock)
    return replace(_conventions(survey, design), zone=zone, composed=True, skipped_lines=settings.reading.skip_lines)


def _conventions(survey: Survey, design: Design) -> Notation:
    used = columns_of(design.variables)
    ours = {name: evidence for name, evidence in survey.evidence.items() if name in used}
    numeric = {
        name: evidence.decimals
        for name, evidence in survey.evidence.items()
        if 2 * evidence.classes[NUMBER] >= evidence.values and (name in used or is_telling(evidence.numerals))
    }
    return Notation(
        decimal=settle(numeric, used),
        date_order=settle({name: evidence.date_orders for name, evidence in ours.items()}, used),
        currencies={name: min(evidence.currencies) for name, evidence in ours.items() if evidence.currencies},
        durations=tuple(name for name, column in survey.columns().items() if name in used and column.seconds),
    )


def with_notation(
    origins: Sequence[Any], design: Design, reading: Reading, engine: Engine, use: Callable[[Design], R]
) -> R:
    """Use a finished design on new files. What its notation and one file leave open, all their rows may settle."""
    with progress.notes_once():
        try:
            return use(design)
        except AmbiguousInput:
            columns = columns_of(design.inputs)
            survey = Survey(origins, Request.of(design, columns, reading), None, False)
            folded = set(map(fold_name, columns_of(design.variables)))
            survey.census({name for name in survey.evidence if fold_name(name) in folded}, engine)
            found = _conventions(survey, design)
            kept = design.notation
            decimal = kept.decimal if kept.decimal.usual else found.decimal
            date_order = kept.date_order if kept.date_order.usual else found.date_order
            notation = replace(kept, decimal=decimal, date_order=date_order)
            if notation == kept:
                raise
            return use(replace(design, notation=notation))
