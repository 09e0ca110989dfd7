"""Spreadsheets, read as text."""

import contextlib
import csv
import functools
import io
import zipfile

from lrpipe.runtime import limits, paths
from lrpipe.runtime.errors import InputError, quoted, suggestion
from lrpipe.sources.files import File


def is_workbook(file: File) -> bool:
    with paths.open_reader(file.url) as stream, contextlib.suppress(zipfile.BadZipFile):
        return "xl/workbook.xml" in zipfile.ZipFile(stream).namelist()
    return False


@functools.lru_cache(maxsize=1)
def sheet_as_csv(file: File, sheet: str | None) -> bytes:
    """One sheet as text, a line per row, so that the rules for headers and totals apply to it too."""
    from python_calamine import CalamineError, CalamineWorkbook

    with paths.open_reader(file.url) as stream:
        if sum(member.file_size for member in zipfile.ZipFile(stream).infolist()) > limits.SPREADSHEET_BYTES:
            raise InputError(f"{file.shown} unpacks to over {limits.SPREADSHEET_BYTES >> 20} MB. Save it as CSV.")
        stream.seek(0)
        try:
            book = CalamineWorkbook.from_filelike(stream)
            if sheet is not None and sheet not in book.sheet_names:
                raise InputError(f"{file.shown} has no sheet {quoted(sheet)}. {suggestion(sheet, book.sheet_names)}")
            rows = book.get_sheet_by_name(sheet or book.sheet_names[0], load_merged_cells=False).to_python(
                skip_empty_area=False
            )
        except CalamineError as error:
            raise InputError(f"{file.shown} is not a readable workbook ({error}). Save it again.") from None
    out = io.StringIO()
    writer = csv.writer(out, delimiter="\t", lineterminator="\n")
    writer.writerows([repr(c).removesuffix(".0") if isinstance(c, float) else c for c in row] for row in rows)
    return out.getvalue().encode()
