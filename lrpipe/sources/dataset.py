"""DATA as a whole: its files, the design they lead to, and all their parts."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from lrpipe.model.design import Design, columns_of
from lrpipe.model.language import fold_name
from lrpipe.model.planning import named_columns, plan_design
from lrpipe.runtime import progress
from lrpipe.runtime.engine import Engine, Serial
from lrpipe.runtime.errors import InputError, quoted
from lrpipe.runtime.settings import Reading, Settings
from lrpipe.sources.files import File, find_files
from lrpipe.sources.lines import SLAB_BYTES
from lrpipe.sources.parts import SourcePart, Split
from lrpipe.sources.source import Source
from lrpipe.sources.survey import sample_of, survey

Use = Callable[[Source, Engine], list[SourcePart]]
Opened = list[SourcePart] | InputError

SURVEYED_FILES = 9
NOTES_SHOWN = 5


def origins_of(data: Any, engine: Engine) -> list[Any]:
    """The files that a path or a list of paths stands for; anything else is taken for a table."""
    entries = [data] if isinstance(data, str | os.PathLike) else data
    if not isinstance(entries, list | tuple) or not all(isinstance(e, str | os.PathLike) for e in entries):
        return [data]
    if not entries:
        raise InputError("No data was given. Name a file, a folder or a glob.")
    files = find_files([os.fspath(entry) for entry in entries])
    engine.check_visible([files[0].url, files[-1].url], "DATA")
    return list(files)


def design_for(origins: Sequence[Any], settings: Settings, unanimous: bool = False) -> tuple[Design, int]:
    """The design, and how many levels were seen. Files that cannot be opened are passed over here."""
    samples, errors, count = {}, [], min(len(origins), SURVEYED_FILES)
    for origin in (origins[i * len(origins) // count] for i in range(count)):
        try:
            source = Source(origin, named_columns(settings), settings)
            samples[source] = sample_of(source, count)
        except InputError as error:
            errors.append(error)
    if not (sources := list(samples)):
        raise errors[0]
    target = settings.target
    if target and not any(fold_name(target) in fold_name(text) for text in settings.derive):
        first, sources = sources[0], [source for source in sources if source.has(target)]
        if not sources:
            raise InputError(f"{first.table.shown} has no column {quoted(target)}. {first.hint(target)}")
    columns = survey([samples[source] for source in sources], settings.na_values, unanimous)
    design = plan_design(settings, columns, sources[0].table.shown)
    categories = {variable.expr.column for variable in design.features if variable.categorical}
    return design, sum(guess.levels for name, guess in columns.items() if name in categories)


def open_each(
    origins: Sequence[Any], wanted: Sequence[str], reading: Reading, use: Use, engine: Engine
) -> list[Opened]:
    """The parts that `use` makes of each origin's source, or the error that it met.

    Small files are opened side by side. A large one has the engine to itself, to find its pieces.
    """
    small = [i for i, each in enumerate(origins) if isinstance(each, File) and each.size <= 4 * SLAB_BYTES]
    attempt = functools.partial(_attempt, wanted, reading, use)
    opened = dict(zip(small, engine.map(functools.partial(attempt, Serial()), [origins[i] for i in small])))
    results = [opened.get(i) or attempt(engine, origin) for i, origin in enumerate(origins)]
    notes = [note for _, found in results for note in found]
    for note in notes[:NOTES_SHOWN]:
        progress.note(note)
    if len(notes) > NOTES_SHOWN:
        progress.note(f"{len(notes) - NOTES_SHOWN:,} more notes like these.")
    return [result for result, _ in results]


def _attempt(
    wanted: Sequence[str], reading: Reading, use: Use, engine: Engine, origin: Any
) -> tuple[Opened, list[str]]:
    try:
        source = Source(origin, wanted, reading)
        return use(source, engine), source.table.notes
    except InputError as error:
        return error.with_traceback(None), []


def parts_by_origin(
    origins: Sequence[Any], design: Design, reading: Reading, engine: Engine, split: Split | None
) -> list[Opened]:
    """For training."""
    use = functools.partial(Source.parts, design=design, split=split)
    return open_each(origins, columns_of(design.variables), reading, use, engine)


def all_opened(opened: Sequence[Opened]) -> list[list[SourcePart]]:
    """The parts of each origin, unless one has failed."""
    for result in opened:
        if isinstance(result, InputError):
            raise result
    return [parts for parts in opened if isinstance(parts, list)]


def all_parts(
    origins: Sequence[Any], wanted: Sequence[str], reading: Reading, use: Use, engine: Engine
) -> list[SourcePart]:
    return [part for parts in all_opened(open_each(origins, wanted, reading, use, engine)) for part in parts]
