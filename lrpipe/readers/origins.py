"""DATA as a whole: its files, opened side by side, and all their parts."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from lrpipe.compute import progress
from lrpipe.compute.engine import Engine, Serial
from lrpipe.design.design import Design, columns_of
from lrpipe.errors import InputError
from lrpipe.options.groups import Reading
from lrpipe.readers.arrow import InMemory
from lrpipe.readers.contents import without_copies
from lrpipe.readers.files import File, find_files
from lrpipe.readers.parts import SourcePart, Split
from lrpipe.readers.source import Source
from lrpipe.readers.table import Request
from lrpipe.readers.text.slabs import SLAB_BYTES
from lrpipe.readers.types.guesses import NO_GUESSES, Guesses

T = TypeVar("T")
Use = Callable[[Source, Engine], T]
Opened = list[SourcePart] | InputError

NOTES_SHOWN = 5


def origins_of(data: Any, engine: Engine, distinct: bool = False) -> list[Any]:
    """The files that a path or a list of paths stands for; anything else is taken for a table.

    If `distinct`, a file that repeats another is left out.
    """
    entries = [data] if isinstance(data, str | os.PathLike) else data
    if not isinstance(entries, list | tuple) or not all(isinstance(e, str | os.PathLike) for e in entries):
        return [InMemory.of(data)]
    if not entries:
        raise InputError("No data was given. Name a file, a folder or a glob.")
    files = find_files([os.fspath(entry) for entry in entries], announce=True)
    engine.check_visible([files[0].url, files[-1].url], "DATA")
    return list(without_copies(files, engine) if distinct else files)


def open_each(origins: Sequence[Any], request: Request, use: Use[T], engine: Engine) -> list[T | InputError]:
    """What `use` makes of each origin's source, or the error that it met.

    Small files are opened side by side. A large one has the engine to itself, to find its pieces.
    """
    small = [i for i, each in enumerate(origins) if isinstance(each, File) and each.size <= 4 * SLAB_BYTES]
    attempt = functools.partial(_attempt, request, use)
    opened = dict(zip(small, engine.map(functools.partial(attempt, Serial()), [origins[i] for i in small])))
    results = [opened.get(i) or attempt(engine, origin) for i, origin in enumerate(origins)]
    notes = [note for _, found in results for note in found]
    for note in notes[:NOTES_SHOWN]:
        progress.note(note)
    if len(notes) > NOTES_SHOWN:
        progress.note(f"{len(notes) - NOTES_SHOWN:,} more notes like these.")
    return [result for result, _ in results]


def _attempt(request: Request, use: Use[T], engine: Engine, origin: Any) -> tuple[T | InputError, list[str]]:
    try:
        source = Source(origin, request)
        return use(source, engine), source.table.notes
    except InputError as error:
        return error.with_traceback(None), []


def parts_by_origin(
    origins: Sequence[Any],
    design: Design,
    reading: Reading,
    engine: Engine,
    split: Split | None,
    guesses: Guesses = NO_GUESSES,
) -> list[Opened]:
    """For training. With a `split`, give the parts their salts before use."""
    use = functools.partial(Source.parts, design=design, split=split, guesses=guesses)
    return open_each(origins, Request(tuple(columns_of(design.variables)), reading), use, engine)


def all_opened(opened: Sequence[Opened]) -> list[list[SourcePart]]:
    """The parts of each origin, unless one has failed."""
    for result in opened:
        if isinstance(result, InputError):
            raise result
    return [parts for parts in opened if isinstance(parts, list)]


def all_parts(origins: Sequence[Any], request: Request, use: Use[list[SourcePart]], engine: Engine) -> list[SourcePart]:
    return [part for parts in all_opened(open_each(origins, request, use, engine)) for part in parts]
