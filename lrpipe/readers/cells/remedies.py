"""Why some rows cannot be read, and so what to do about them."""

import re
import shlex
from dataclasses import dataclass

import polars as pl

from lrpipe.design.batch import BadRow
from lrpipe.design.scope import fold_name
from lrpipe.errors import InputError, counted, printable, quoted
from lrpipe.options.groups import Reading
from lrpipe.readers.cells import numbers, times
from lrpipe.readers.table import Lines, Raw
from lrpipe.readers.types.rules import is_few

_SKIP = "Fix it, or pass --bad-rows skip."
# Stata's and SAS's codes, spreadsheets' errors, and what people write.
_MISSING_CODE = re.compile(
    r"\.[a-z_]|#[a-z/0]+[!?]?|[-?*._/x]+|missing|unknown|undefined|nil|nul|blank|empty|refused|tb[acd]|[mu]|unk|dk"
    r"|n[./]? ?[adrsvk]\.?|k\. ?a\.|no(t)? ?(data|value|answer|available|applicable|known|reported|stated)",
    re.IGNORECASE,
)
MOST_CATEGORY_LEVELS = 20
EXAMINED_ROWS = 50


@dataclass(frozen=True)
class Failure:
    """The cells of one column that are not what it should hold."""

    column: str
    is_time: bool
    cells: pl.Series  # all of the batch, null where missing
    rows: pl.Series  # of those that failed
    way: str | None  # the decimal mark or date order that they were read with

    def reason(self, row: int) -> str:
        what = "a date or time" if self.is_time else "a number"
        return f"column {quoted(self.column)}: {quoted(self.cells[row])} is not {what}"


def refuse_second_table(raw: Raw, bad: dict[int, BadRow]) -> None:
    """Skipping the header of a second table would put its rows under the wrong names."""
    if raw.lines is None:
        return
    lines = raw.lines()
    names = set(map(fold_name, filter(None, lines.names)))
    for row in sorted(bad)[:EXAMINED_ROWS]:
        words = _words(lines, row)
        if len(words) < 2 or words == list(map(fold_name, filter(None, lines.names))) or row == raw.rows - 1:
            continue
        after_gap = row > 0 and (lines.line(row) > lines.line(row - 1) + 1 or _is_title(lines, row - 1))
        if lines.line(row) > lines.header_line + 1 and (after_gap or 2 * len(names.intersection(words)) >= len(words)):
            raise InputError(
                f"{raw.place(row)}: a second table seems to begin here, with a header of its own. "
                "Put each table in a file of its own."
            )


def _words(lines: Lines, row: int) -> list[str]:
    """A row's cells if it could be a header, which has no number, time or repeat. Otherwise nothing."""
    cells = pl.Series(lines.fields(row), dtype=pl.String).str.strip_chars()
    cells = cells.filter(cells != "")
    is_data = numbers.looks_numeric(cells) | times.looks_like_time(cells)
    return [] if is_data.any() else list(map(fold_name, cells))


def _is_title(lines: Lines, row: int) -> bool:
    return sum(bool(cell.strip()) for cell in lines.fields(row)) <= 1 < len(lines.names)


def remedy(raw: Raw, row: int, failures: list[Failure], reading: Reading) -> str:
    """For the first bad row of a batch."""
    if raw.lines and (found := _for_line(raw, raw.lines(), row, reading)):
        return found
    if row in raw.bad:
        if is_few(len(raw.bad), raw.rows):
            return _SKIP
        many = f"So it is with {counted(len(raw.bad) - 1, 'more row')}."
        if raw.lines is None:
            return f"{many} Write one JSON object on each line."
        if len(raw.bad) == raw.rows - row and row:
            return f"{many} If a second table begins here, put it in a file of its own."
        return f"{many} Check --delimiter, and put quotes around cells that hold it."
    return _for_cells(next(each for each in failures if row in each.rows), row, raw.rows, reading)


def _for_line(raw: Raw, lines: Lines, row: int, reading: Reading) -> str | None:
    line = lines.line(row)
    words = _words(lines, row)
    skip = f"--skip-lines {','.join(map(str, [*reading.skip_lines, line]))}"
    if raw.text(row).startswith("#") and row in raw.bad and reading.comment is None:
        return "If lines that start with # are comments, pass --comment '#'."
    if words and words == list(map(fold_name, filter(None, lines.names))):
        return f"The line repeats the header, as where two tables were joined. Split the file there, or pass {skip}."
    if len(words) > 1 and line == lines.header_line + 1:
        return f"If this line under the header holds units or notes, pass {skip}."
    if row in raw.bad and words and _is_title(lines, row) and row >= raw.rows - 3:
        return f"If it is a note under the table, pass {skip}."
    return None


def _for_cells(failure: Failure, row: int, rows: int, reading: Reading) -> str:
    cell = str(failure.cells[row])
    column = shlex.quote(printable(failure.column))
    failed = failure.cells.gather(failure.rows)
    few = is_few(len(failed), rows)
    as_missing = f"--na-values {shlex.quote(printable(','.join([*reading.na_values, cell[:60]])))}"
    as_missing = as_missing.replace(" ", "=", 1) if cell.startswith("-") else as_missing
    if _MISSING_CODE.fullmatch(cell):
        return f"If that means a missing value, pass {as_missing}."
    if failure.is_time and re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", cell) and not few:
        return "Save the column as dates. If its digits spell one, as in 240131, pass --date-format %y%m%d or the like."
    if failure.is_time:
        if failure.way and times.parse_times(pl.Series([cell]), "mdy" if failure.way == "dmy" else "dmy").wall.count():
            return f"Dates are read as {failure.way} here. Write it that way too, or pass another --date-order."
        return _SKIP if few else "Say how it is written with --date-format, such as --date-format '%d.%m.%y %H:%M'."
    if failure.way and re.search("[.,]", cell) and numbers.looks_numeric(pl.Series([cell]))[0]:
        return f"The decimal mark is {quoted(failure.way)} here. Write it that way too, or pass another --decimal."
    if failure.cells.str.contains("%", literal=True).any() and numbers.looks_numeric(pl.Series([cell]))[0]:
        return "The other cells are percentages. Give it its % sign."
    has_digits = re.search("[0-9]", cell)
    repeated = (failed == cell).sum() > 2 or not few
    if not has_digits and repeated and failed.n_unique() <= 3:
        return f"If that means a missing value, pass {as_missing}. If it is a level, pass --categorical {column}."
    top_coded = re.fullmatch(r"[<>]=? ?[0-9]+|[0-9]+( ?\+| or more)", cell)
    if (repeated or top_coded) and failure.cells.n_unique() <= MOST_CATEGORY_LEVELS:
        return f"If the column is a category, pass --categorical {column}."
    if few and not repeated:
        return _SKIP
    return (
        f"Nor are {counted(len(failed) - 1, 'more cell')}. Leave only numbers in the column, "
        f"or if it is a category, pass --categorical {column}."
    )
