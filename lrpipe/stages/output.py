"""Files written for users: predictions as CSV or Parquet, and skipped rows."""

import functools
import itertools
import shutil
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import polars as pl
import pyarrow as pa

from lrpipe.model.batch import BadRow
from lrpipe.model.encoder import BAD, Tally
from lrpipe.numerics.part import task_bytes_of
from lrpipe.runtime import paths, progress
from lrpipe.runtime.engine import Engine
from lrpipe.runtime.errors import InputError, counted
from lrpipe.runtime.settings import Reading
from lrpipe.sources.files import File
from lrpipe.sources.parts import SourcePart
from lrpipe.stages.predict import Predicting, Remarks

_SEPARATORS = {"csv": ",", "tsv": "\t"}
_PLAIN_NUMBER = r"^[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?$"
# Text from a CSV file becomes a number in Parquet only if nothing of its spelling is lost.
_LOSSLESS = {
    pl.Int64(): r"^-?(0|[1-9]\d{0,17})$",
    pl.Float64(): r"^-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]\d+)?$",
}


def _inert(cells: pl.Series) -> pl.Series:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    risky = cells.str.contains(r"^\s*[=+\-@]|^[\t\r]") & ~cells.str.contains(_PLAIN_NUMBER)
    return cells.zip_with(~risky.fill_null(False), "'" + cells)


def _csv(frame: pl.DataFrame, separator: str, header: bool) -> bytes:
    if nested := [column.name for column in frame if column.dtype.is_nested()]:
        raise InputError(f"--keep {nested[0]} holds lists or records, which CSV cannot. Write Parquet instead.")
    frame = frame.with_columns(
        pl.col(pl.Duration).dt.total_microseconds() / 1e6, pl.col(pl.Categorical).cast(pl.String)
    )
    frame = pl.DataFrame([_inert(column) if column.dtype == pl.String else column for column in frame])
    frame.columns = _inert(pl.Series(frame.columns)).to_list()
    # Alone on its line, a missing prediction would look like a blank line, which readers skip.
    missing = '""' if frame.width == 1 else ""
    return frame.write_csv(separator=separator, include_header=header, null_value=missing).encode()


def write_bad_rows(tally: Tally, url: str) -> None:
    rows, count = tally.bad_rows, tally.dropped[BAD]
    if rows:
        paths.replace(url, _csv(pl.DataFrame(rows, schema=BadRow._fields, orient="row"), ",", True))
        which = "See" if count == len(rows) else f"The first {len(rows):,} are in"
        progress.note(f"Skipped {counted(count, 'bad row')}. {which} {paths.shown(url)}.")


def refuse_overwrite(url: str, inputs: Iterable[Any]) -> None:
    if any(paths.same(url, each.url) for each in inputs if isinstance(each, File)):
        raise InputError(f"{paths.shown(url)} is one of the inputs. Choose another name for the output.")


def _narrowest(frame: pl.DataFrame, typed: bool) -> pl.DataFrame:
    """An empty frame with the narrowest types that hold these values."""

    def kind(column: pl.Series) -> pl.DataType:
        if column.dtype != pl.String or not column.count():
            return column.dtype if column.count() or typed else pl.Null()
        fitting = (dtype for dtype, pattern in _LOSSLESS.items() if not typed and column.str.contains(pattern).all())
        return next(fitting, column.dtype)

    return pl.DataFrame(schema={column.name: kind(column) for column in frame})


class Share(NamedTuple):
    """One task's predictions, in a file of its own."""

    url: str
    remarks: Remarks
    types: list[pl.DataFrame]  # what its columns need, for Parquet


def _write_share(predicting: Predicting, kind: str, job: tuple[str, SourcePart]) -> Share:
    url, part = job
    share = Share(url, Remarks(), [])
    with paths.open_writer(url) as file:
        writer = None
        for frame in predicting.frames(part, share.remarks):
            if kind in _SEPARATORS:
                file.write(_csv(frame, _SEPARATORS[kind], False))
                continue
            share.types.append(_narrowest(frame, part.typed))
            table = frame.to_arrow()
            writer = writer or pa.ipc.new_stream(file, table.schema)
            writer.write(table)
    return share


def _opened(shares: Iterable[Share]) -> Iterator[IO[bytes]]:
    """The file of each share that has rows. It is deleted once it has been read."""
    for share in shares:
        if share.remarks.rows:
            with paths.open_reader(share.url) as file:
                yield file
        paths.remove(share.url)


def _join_parquet(out: IO[bytes], shares: Iterable[Share], types: pl.DataFrame) -> None:
    import pyarrow.parquet as pq

    others = [name for name, dtype in types.schema.items() if dtype != pl.Float64]
    # Predictions neither repeat nor compress, so only the kept columns are worth the effort.
    compression = dict.fromkeys(types.columns, "none") | dict.fromkeys(others, "snappy")
    options: dict[str, Any] = {"use_dictionary": others, "write_statistics": others, "compression": compression}
    options |= {"write_batch_size": 1 << 16, "max_rows_per_page": 1 << 17}  # small pages take half as long again
    with pq.ParquetWriter(out, types.to_arrow().schema, **options) as writer:
        for file in _opened(shares):
            for frame in map(pl.DataFrame, pa.ipc.open_stream(file)):
                writer.write_table((frame if frame.schema == types.schema else frame.cast(types.schema)).to_arrow())


def _common_types(shares: Iterable[Share], empty: pl.DataFrame) -> pl.DataFrame:
    types = pl.concat([each for share in shares for each in share.types] or [empty], how="vertical_relaxed")
    return types.with_columns(pl.col(pl.Null).cast(pl.String))


def write_predictions(
    predicting: Predicting,
    origins: Sequence[Any],
    reading: Reading,
    keep: Sequence[str],
    url: str,
    engine: Engine,
) -> Remarks:
    """Each task writes its own share; these are then joined into one file that appears whole or not at all."""
    kind = url.rsplit(".", 1)[-1].lower()
    if kind not in (*_SEPARATORS, "parquet", "pq"):
        raise InputError(f"--out {paths.shown(url)} must end in .csv, .tsv or .parquet.")
    refuse_overwrite(url, origins)
    parts, folder = predicting.parts(origins, reading, keep, engine), paths.sibling(url, "parts")
    jobs, empty = [(f"{folder}/{i}", part) for i, part in enumerate(parts)], predicting.empty(keep)
    try:
        paths.write(f"{folder}/probe", [b"."])
        engine.check_visible([f"{folder}/probe"], "--out")
        with (
            progress.activity("Predicting", sum(part.rows for part in parts)),
            engine.streaming(functools.partial(_write_share, predicting, kind), jobs, task_bytes_of(parts)) as made,
            paths.replacing(url, large=True) as out,
        ):
            shares, for_types, for_remarks = itertools.tee(made, 3)
            if kind in _SEPARATORS:
                out.write(_csv(empty, _SEPARATORS[kind], True))
                for file in _opened(shares):
                    shutil.copyfileobj(file, out, 8 << 20)
            else:  # the types of kept columns are known only once all shares are made
                _join_parquet(out, shares, _common_types(for_types, empty) if keep else empty)
            return Remarks.sum([share.remarks for share in for_remarks])
    finally:
        paths.remove(folder)
