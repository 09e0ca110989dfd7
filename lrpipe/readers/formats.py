"""Which kind of table a file is."""

import re
from dataclasses import replace

import msgspec

from lrpipe.compute import storage
from lrpipe.errors import DeniedInput, InputError, listed, quoted
from lrpipe.readers.arrow import IpcTable
from lrpipe.readers.files import File
from lrpipe.readers.parquet import ParquetTable
from lrpipe.readers.table import Request, Table
from lrpipe.readers.text.sheets import is_workbook, read_sheet
from lrpipe.readers.text.slabs import Text
from lrpipe.readers.text.tables import DelimitedTable, JsonTable

_PACKINGS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip"}
_NOT_READ = {
    rb"<stata_dta>|[\x69-\x73][\x01\x02]\x01": "a Stata file",
    rb"\$FL[23]@": "an SPSS file",
    rb"\x00{12}\xc2\xea\x81\x60|HEADER RECORD\*": "a SAS file",
    rb"RD[XA][23]\n|X\n\x00\x00\x00": "an R data file",
    rb"\xd0\xcf\x11\xe0": "an .xls file, or a workbook with a password",
    rb"\x89HDF": "an HDF5 file",
    rb"ORC[\x00-\x08\x0e-\x1f]": "an ORC file",
    rb"Obj\x01": "an Avro file",
    rb"SQLite format": "an SQLite database",
    rb"\x80[\x02-\x05]|\x93NUMPY": "a Python pickle or array",
    rb"BZh[1-9]1AY|\xfd7zXZ": "packed with bzip2 or xz",
}


def open_table(file: File, request: Request) -> Table:
    """The first bytes tell the format, whatever the extension."""
    try:
        magic = storage.read(file.url, 0, 16) if file.size else b""
    except PermissionError:
        raise DeniedInput(f"{file.shown} cannot be read: permission denied. It is tried again at each run.") from None
    if magic.startswith(b"PAR1"):
        return ParquetTable(file)
    if magic.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return IpcTable(file)
    for pattern, kind in _NOT_READ.items():
        if re.match(pattern, magic):
            raise InputError(
                f"{file.shown} is {kind}, which is not read. Save it as CSV, gzipped CSV, Parquet or .xlsx."
            )
    packing = next((name for mark, name in _PACKINGS.items() if magic.startswith(mark)), "")
    if packing == "zip" and is_workbook(file):
        return _open_sheet(file, request)
    text, head, whole = Text.open(file, packing, request.reading)
    if head.lstrip().startswith((b'{"', b"{ ", b"{}", b"{\n", b"[{", b"[\n")):
        return JsonTable(text, head, whole, request)
    return DelimitedTable(text, head, whole, request)


def _open_sheet(file: File, request: Request) -> Table:
    reading = msgspec.structs.replace(request.reading, delimiter="\t")
    text, head, whole = Text.open(file, "xlsx", reading)
    sheet = read_sheet(file, reading.sheet)
    elsewhere = f"That is sheet {quoted(sheet.name)}. --sheet reads another: {listed(sheet.others)}."
    if sheet.others and not head.strip():
        raise InputError(f"{file.shown} starts with an empty sheet. {elsewhere}")
    table = DelimitedTable(text, head, whole, replace(request, reading=reading))
    if sheet.others:
        table.elsewhere = elsewhere
        if reading.sheet is None:
            table.notes.append(f"{file.shown}: read sheet {quoted(sheet.name)}, and left out {listed(sheet.others)}.")
    return table
