"""Files written for users: predictions as CSV or Parquet, and skipped rows."""

import functools
import itertools
import shutil
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from lrpipe.compute import progress, storage
from lrpipe.compute.engine import Engine
from lrpipe.compute.permissions import mode_for
from lrpipe.compute.temporary import temporary_folder
from lrpipe.design.batch import BadRow
from lrpipe.design.design import JOINER
from lrpipe.design.encoder import BAD, Tally
from lrpipe.errors import InputError, counted
from lrpipe.kernels.keys import HASHED
from lrpipe.model.fitted import Fitted
from lrpipe.model.predict import Predicting, Remarks
from lrpipe.options.groups import Reading
from lrpipe.readers.files import BAD_ROWS_NAME, File
from lrpipe.readers.parts import SourcePart, task_bytes_of

_SEPARATORS = {"csv": ",", "tsv": "\t"}
_PLAIN_NUMBER = r"^[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?$"
_INTEGER = r"^-?(0|[1-9][0-9]{0,17})$"
_DECIMAL = r"^-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][-+][0-9]+)?$"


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


def listed_effects(model: Fitted) -> pl.DataFrame:
    """The first effect takes the constant, so that a prediction is the sum of the slopes' terms and the effects."""
    if not model.absorption:
        raise InputError("This model has no absorbed effects. Fit it with --absorb, or see its coefficients.")
    linear = model.linear
    constants = [linear.intercept(linear.basis.shift), *[0.0] * len(linear.effects)]
    frames = []
    for variable, effect, constant in zip(model.design.absorbed, linear.effects, constants):
        levels = effect.levels.str.replace_all(JOINER, "^", literal=True)
        frame = pl.DataFrame({"level": levels, "estimate": effect.values + constant, "rows": effect.rows})
        order = [pl.lit(pl.Series(np.minimum(effect.keys, HASHED))), "level"]
        frames.append(frame.sort(order).select(pl.lit(variable.name).alias("effect"), pl.all()))
    return pl.concat(frames)


def effects_csv(model: Fitted) -> bytes:
    return _csv(listed_effects(model), ",", True)


def write_bad_rows(tally: Tally, url: str, mode: int | None = None) -> None:
    rows = tally.bad_rows
    count = tally.dropped[BAD]
    if rows:
        storage.replace(url, _csv(pl.DataFrame(rows, schema=BadRow._fields, orient="row"), ",", True), mode)
        which = "See" if count == len(rows) else f"The first {len(rows):,} are in"
        progress.note(f"Skipped {counted(count, 'bad row')}. {which} {storage.shown(url)}.")


def note_bad_rows(tally: Tally, origins: Sequence[Any]) -> None:
    """They are written to the working folder."""
    if tally.bad_rows:
        url = storage.absolute(BAD_ROWS_NAME)
        write_bad_rows(tally, url, mode_for(url, urls_of(origins)))


def urls_of(origins: Iterable[Any]) -> list[str]:
    return [each.url for each in origins if isinstance(each, File)]


def refuse_overwrite(url: str, inputs: Iterable[Any]) -> None:
    if any(storage.same(url, each) for each in urls_of(inputs)):
        raise InputError(f"{storage.shown(url)} is one of the inputs. Choose another name for the output.")


class Types(NamedTuple):
    """What the columns of some predictions need in Parquet."""

    narrowest: pl.DataFrame  # empty, with the narrowest types that hold the values
    styles: dict[str, set[str]]  # of text columns that hold numbers: each way of writing them that fits all cells


def _styles(cells: pl.Series) -> set[str]:
    """Text becomes floats only if one way of writing them gives it back. Otherwise 1.1 and 1.10 would merge."""
    fractions = cells.str.extract(r"\.([0-9]+)").fill_null("")
    styles = {f"{fractions.str.len_bytes()[0]} decimals"} if fractions.str.len_bytes().n_unique() == 1 else set()
    return styles if fractions.str.contains(".0$").any() else styles | {"shortest"}


def _types_of(frame: pl.DataFrame, typed: bool) -> Types:
    kinds = {}
    styles = {}
    for column in frame:
        kinds[column.name] = column.dtype if column.count() or typed else pl.Null()
        if column.dtype != pl.String or typed or not column.count():
            continue
        if column.str.contains(_INTEGER).all():
            kinds[column.name] = pl.Int64()
        elif column.str.contains(_DECIMAL).all() and not column.str.contains(r"[1-9](\.?[0-9]){17}").any():
            kinds[column.name] = pl.Float64()
        if kinds[column.name] != pl.String:
            styles[column.name] = _styles(column.drop_nulls())
    return Types(pl.DataFrame(schema=kinds), styles)


class Share(NamedTuple):
    """One task's predictions, in a file of its own."""

    url: str
    remarks: Remarks
    types: list[Types]


def _write_share(predicting: Predicting, kind: str, job: tuple[str, SourcePart]) -> Share:
    url, part = job
    share = Share(url, Remarks(), [])
    with storage.open_writer(url) as file:
        writer = None
        for frame in predicting.frames(part, share.remarks):
            if kind in _SEPARATORS:
                file.write(_csv(frame, _SEPARATORS[kind], False))
                continue
            share.types.append(_types_of(frame, part.converter.typed))
            table = frame.to_arrow()
            writer = writer or pa.ipc.new_stream(file, table.schema)
            writer.write(table)
    return share


def _opened(shares: Iterable[Share]) -> Iterator[IO[bytes]]:
    """The file of each share that has rows. It is deleted once it has been read."""
    for share in shares:
        if share.remarks.rows:
            with storage.open_reader(share.url) as file:
                yield file
        storage.remove(share.url)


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
    every = [each for share in shares for each in share.types]
    types = pl.concat([each.narrowest for each in every] or [empty], how="vertical_relaxed")
    for name in {name for each in every for name in each.styles}:
        if not set.intersection(*(each.styles[name] for each in every if name in each.styles)):
            types = types.cast({name: pl.String})
    return types.with_columns(pl.col(pl.Null).cast(pl.String))


def write_predictions(
    predicting: Predicting,
    origins: Sequence[Any],
    reading: Reading,
    keep: Sequence[str],
    url: str,
    engine: Engine,
    sources: Sequence[str],
) -> Remarks:
    """Each task writes its own share; these are then joined into one file that appears whole or not at all.

    It is no more readable than its data, or the model's `sources`.
    """
    kind = url.rsplit(".", 1)[-1].lower()
    if kind not in (*_SEPARATORS, "parquet", "pq"):
        raise InputError(f"--out {storage.shown(url)} must end in .csv, .tsv or .parquet.")
    refuse_overwrite(url, origins)
    parts = predicting.parts(origins, reading, keep, engine)
    empty = predicting.empty(keep)
    mode = mode_for(url, [url, *sources, *urls_of(origins)])
    write = functools.partial(_write_share, predicting, kind)
    with temporary_folder(url.rpartition("/")[0] or "/", mode) as folder:
        engine.check_visible([folder], "--out")
        jobs = [(f"{folder}/{i}", part) for i, part in enumerate(parts)]
        with (
            progress.activity("Predicting", sum(part.rows for part in parts)),
            engine.streaming(write, jobs, task_bytes_of(parts)) as made,
            storage.replacing(url, mode, drafts=folder) as out,
        ):
            shares, for_types, for_remarks = itertools.tee(made, 3)
            if kind in _SEPARATORS:
                out.write(_csv(empty, _SEPARATORS[kind], True))
                for file in _opened(shares):
                    shutil.copyfileobj(file, out, 8 << 20)
            else:  # the types of kept columns are known only once all shares are made
                _join_parquet(out, shares, _common_types(for_types, empty) if keep else empty)
            return Remarks.sum([share.remarks for share in for_remarks])
