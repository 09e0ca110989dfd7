"""Which kind of table a file is."""

from collections.abc import Sequence

import msgspec

from lrpipe.runtime import paths
from lrpipe.runtime.errors import InputError
from lrpipe.runtime.settings import Reading
from lrpipe.sources.columnar import IpcTable
from lrpipe.sources.files import File
from lrpipe.sources.lines import Text
from lrpipe.sources.parquet import ParquetTable
from lrpipe.sources.sheets import is_workbook
from lrpipe.sources.table import Table
from lrpipe.sources.text import DelimitedTable, JsonTable


def open_table(file: File, wanted: Sequence[str], reading: Reading) -> Table:
    """The first bytes tell the format, whatever the extension."""
    try:
        magic = paths.read(file.url, 0, 8) if file.size else b""
    except PermissionError:
        raise InputError(f"{file.shown} cannot be read: permission denied.") from None
    if magic.startswith(b"PAR1"):
        return ParquetTable(file)
    if magic.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return IpcTable(file)
    if magic.startswith((b"\xd0\xcf\x11\xe0", b"BZh", b"\xfd7zXZ")):
        raise InputError(f"{file.shown} is .xls, bzip2 or xz, which are not read. Save it as CSV, gzip or .xlsx.")
    marks = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip"}
    packing = next((name for mark, name in marks.items() if magic.startswith(mark)), "")
    if packing == "zip" and is_workbook(file):
        packing, reading = "xlsx", msgspec.structs.replace(reading, delimiter="\t")
    text, head, whole = Text.open(file, packing, reading)
    if head.lstrip().startswith((b'{"', b"{ ", b"{}", b"{\n", b"[{", b"[\n")):
        return JsonTable(text, head, whole)
    return DelimitedTable(text, head, whole, wanted, reading)
