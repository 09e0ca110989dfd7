"""Spreadsheets, read as text."""

import contextlib
import csv
import functools
import io
import zipfile
from typing import NamedTuple

from lrpipe import limits
from lrpipe.compute import storage
from lrpipe.errors import InputError, quoted, suggestion
from lrpipe.readers.files import File


def is_workbook(file: File) -> bool:
    with storage.open_reader(file.url) as stream, contextlib.suppress(zipfile.BadZipFile):
        return "xl/workbook.xml" in zipfile.ZipFile(stream).namelist()
    return False


class Sheet(NamedTuple):
    name: str
    others: list[str]  # the names of the other sheets
    text: bytes  # a line per row, so that the rules for headers and totals apply to it too


@functools.lru_cache(maxsize=1)
def read_sheet(file: File, name: str | None) -> Sheet:
    """By default, the first visible one."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    with storage.open_reader(file.url) as stream:
        if sum(member.file_size for member in zipfile.ZipFile(stream).infolist()) > limits.SPREADSHEET_BYTES:
            raise InputError(f"{file.shown} unpacks to over {limits.SPREADSHEET_BYTES >> 20} MB. Save it as CSV.")
        stream.seek(0)
        try:
            book = CalamineWorkbook.from_filelike(stream)
            sheets = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
            names = [each.name for each in sheets]
            name = name or next((each.name for each in sheets if each.visible == SheetVisibleEnum.Visible), "")
            if name not in names:
                raise InputError(f"{file.shown} has no sheet {quoted(name)}. {suggestion(name, names)}")
            sheet = book.get_sheet_by_name(name, load_merged_cells=False)
            rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
        except CalamineError:
            raise InputError(f"{file.shown} is not a readable workbook. Save it again.") from None
    out = io.StringIO()
    csv.writer(out, delimiter="\t", lineterminator="\n").writerows(map(_cell_text, row) for row in rows)
    return Sheet(name, [other for other in names if other != name], out.getvalue().encode())


def _cell_text(cell: object) -> object:
    """An error such as #REF! keeps its text, as in a CSV file."""
    return repr(cell).removesuffix(".0") if isinstance(cell, float) else getattr(cell, "value", cell)
