"""Numbers as people write them: decimal commas, thousands, currency, per cent, booleans, missing markers."""

import polars as pl

MARKERS = [
    *("NA", "N/A", "n/a", "N/a", "na", "n.a.", "N.A.", "NaN", "nan", "NAN", "<NA>", "null", "NULL", "Null"),
    *("None", "none", "?", "#N/A", "#NA", "-", "--", "–", "—", ".", "\\N"),
]
TRUTH = {"true": "1", "yes": "1", "t": "1", "y": "1", "false": "0", "no": "0", "f": "0", "n": "0"}

_GAP = r"[ \u00a0\u202f\u2009'’]"
_EXPONENT = r"([eE][-+]?\d+)?"
_NOTATIONS = {
    ".": rf"^[-+]?((\d+|[1-9]\d{{0,2}}((,|{_GAP})\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}})(\.\d*)?|\.\d+){_EXPONENT}$",
    ",": rf"^[-+]?((\d+|[1-9]\d{{0,2}}((\.|{_GAP})\d{{3}})+)(,\d*)?|,\d+){_EXPONENT}$",
}


class Ambiguous(Exception):
    """A cell can be read in two ways, and nothing around it says which."""

    def __init__(self, row: int, remedy: str) -> None:
        super().__init__(remedy)
        self.row = row


def present(cells: pl.Series) -> pl.Series:
    """Trimmed cells, null where they say that the value is missing."""
    trimmed = cells.str.strip_chars()
    return trimmed.set(trimmed.is_in(["", *MARKERS]).fill_null(False), None)


def _undressed(cells: pl.Series) -> pl.Series:
    """Without currency and per cent signs, and with every way of writing a minus as "-" in front."""
    bare = cells.str.replace_all(r"\s?[$€£¥₹%]\s?", "").str.replace("−", "-", literal=True)
    return bare.str.replace(r"^\((\d.*)\)$|^(\d[\d.,]*)-$", "-${1}${2}")


def decimal_evidence(cells: pl.Series) -> str | None:
    """The mark that more cells can only be read with, if either."""
    bare = _undressed(cells.filter(cells.str.contains(r"[.,]\d")).str.strip_chars())
    point, comma = (bare.str.contains(pattern) for pattern in _NOTATIONS.values())
    lead = int((point & ~comma).sum()) - int((comma & ~point).sum())
    return "." if lead > 0 else "," if lead < 0 else None


def looks_numeric(cells: pl.Series) -> pl.Series:
    return _undressed(cells).str.contains("|".join([*_NOTATIONS.values(), r"^[-+]?(?i:inf|infinity)$"]))


def parse_numbers(cells: pl.Series, decimal: str | None) -> pl.Series:
    """Float64 from `present` cells; null where a cell is no number.

    The column's own cells decide its decimal mark. `decimal` settles what they leave open.
    """
    plain = cells.cast(pl.Float64, strict=False)
    if plain.null_count() == cells.null_count() and (decimal == "." or not cells.str.contains(r"\.").any()):
        return plain
    bare = _undressed(cells)
    decimal = decimal_evidence(bare) or decimal
    if decimal is None:
        either = bare.str.contains(r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$")
        if either.any():
            raise Ambiguous(either.arg_true()[0], "may hold decimals or thousands. Pass --decimal . or --decimal ,")
        decimal = "."
    digits = bare.str.replace_all(rf"[{',' if decimal == '.' else '.'}]|{_GAP}", "").str.replace(",", ".")
    numbers = digits.cast(pl.Float64, strict=False).set(~bare.str.contains(_NOTATIONS[decimal]).fill_null(False), None)
    numbers = numbers.zip_with(~cells.str.ends_with("%").fill_null(False), numbers / 100)
    numbers = numbers.zip_with(~plain.is_infinite().fill_null(False), plain)
    truth = cells.str.to_lowercase().replace_strict(TRUTH, default=None).cast(pl.Float64)
    # Among real numbers, a "yes" is a stray word.
    return numbers.fill_null(truth) if truth.count() and numbers.is_in([0.0, 1.0]).all() else numbers
