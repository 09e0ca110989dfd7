"""Numbers as people write them: decimal commas, thousands, currency, per cent, booleans, durations."""

from collections import Counter
from collections.abc import Iterable

import polars as pl

from lrpipe.design.notation import FALSE_WORDS, MARKERS, TRUE_WORDS

EITHER = "either"  # in a count of votes, the cells that can be read in two ways

_TRUTHS = dict.fromkeys(TRUE_WORDS, 1.0) | dict.fromkeys(FALSE_WORDS, 0.0)
_GAP = r"[ \u00a0\u202f\u2009'’]"
_EXPONENT = r"([eE][-+]?[0-9]+)?"
_NOTATIONS = {
    ".": rf"^[-+]?((\d+|[1-9]\d{{0,2}}((,|{_GAP})\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}})(\.\d*)?|\.\d+){_EXPONENT}$",
    ",": rf"^[-+]?((\d+|[1-9]\d{{0,2}}((\.|{_GAP})\d{{3}})+)(,\d*)?|,\d+){_EXPONENT}$",
}
_NOTATIONS = {mark: pattern.replace(r"\d", "[0-9]") for mark, pattern in _NOTATIONS.items()}
_CURRENCY = r"(?:US|CA|AU|NZ|HK|[CARS])?\$|[€£¥₹₩₽]|USD|EUR|GBP|CHF|JPY|CAD|AUD|SEK|NOK|DKK|PLN|INR|BRL|CNY"
_SIGN_BEFORE = rf"^([-+−(]?)\s?(?:{_CURRENCY}|%)\s*"
_SIGN_AFTER = rf"\s?(?:{_CURRENCY}|%)(\)?)$"
_DURATION = (
    r"^(?:(?<days>-?[0-9]+) days?,? ?\+?)?(?:(?<h>[0-9]+):(?<m>[0-5][0-9])(?::(?<s>[0-5][0-9](?:\.[0-9]+)?))?)?$"
)


class Ambiguous(Exception):
    """A cell can be read in two ways, and nothing around it says which."""

    def __init__(self, row: int, remedy: str) -> None:
        super().__init__(remedy)
        self.row = row


def present(cells: pl.Series, na_values: tuple[str, ...] = ()) -> pl.Series:
    """Trimmed cells, null where they say that the value is missing."""
    trimmed = cells.str.strip_chars()
    return trimmed.set(trimmed.is_in(["", *MARKERS, *na_values]).fill_null(False), None)


def _undressed(cells: pl.Series) -> pl.Series:
    """Without currency and per cent signs, and with every way of writing a minus as "-" in front."""
    bare = cells.str.replace(_SIGN_BEFORE, "${1}").str.replace(_SIGN_AFTER, "${1}").str.replace("−", "-", literal=True)
    bare = bare.str.replace(r"^[-–]$", "0")  # an accountant's zero: without its sign, a dash is a missing value
    return bare.str.replace(r"^\((\d.*)\)$|^(\d[\d.,]*)-$", "-${1}${2}")


def currencies(cells: pl.Series) -> list[str]:
    signs = cells.str.extract(f"({_CURRENCY})").drop_nulls().unique()
    return signs.replace({"US$": "$", "USD": "$", "EUR": "€", "GBP": "£"}).unique().sort().to_list()


def is_telling(numerals: Iterable[str]) -> bool:
    """Whether a column that the model does not use may show the decimal mark. An odd "3,4" may be a list."""
    return len({numeral for numeral in numerals if "," in numeral or "." in numeral}) >= 3


def decimal_votes(cells: pl.Series) -> Counter[str]:
    """How many trimmed cells can be read only with a decimal point, only with a comma, or with either."""
    cells = cells.filter(cells.str.contains(r"[.,][0-9]"))
    if cells.cast(pl.Float64, strict=False).null_count() == 0:
        either = int(cells.str.contains(r"^[-+]?[1-9][0-9]{0,2}\.[0-9]{3}$").sum())
        return +Counter({".": len(cells) - either, EITHER: either})
    bare = _undressed(cells)
    point, comma = (bare.str.contains(pattern) for pattern in _NOTATIONS.values())
    counts = {".": point & ~comma, ",": comma & ~point, EITHER: point & comma}
    return +Counter({mark: int(found.sum()) for mark, found in counts.items()})


def looks_numeric(cells: pl.Series) -> pl.Series:
    return _undressed(cells).str.contains("|".join([*_NOTATIONS.values(), r"^[-+]?(?i:inf|infinity)$"]))


def looks_like_duration(cells: pl.Series) -> pl.Series:
    """Also a time of day, which is the time since midnight."""
    return cells.str.contains(_DURATION) & cells.str.contains(":", literal=True)


def parse_plain(cells: pl.Series, decimal: str | None, points: bool) -> pl.Series | None:
    """The usual case, if every cell is a number as programs write them."""
    plain = cells.cast(pl.Float64, strict=False)
    if plain.null_count() > cells.null_count():
        return None
    has_points = decimal == "." or (points and decimal is None)
    return plain if has_points or not cells.str.contains(".", literal=True).any() else None


def parse_numbers(cells: pl.Series, decimal: str | None, points: bool = True) -> pl.Series:
    """Float64 from `present` cells; null where a cell is no number.

    Without a `decimal` mark, a cell is read in the one way that it can be. If `points`, 1.250 has decimals then.
    """
    if (plain := parse_plain(cells, decimal, points)) is not None:
        return plain
    plain = cells.cast(pl.Float64, strict=False)
    bare = _undressed(cells)
    if decimal is None:
        either = bare.str.contains(rf"^[-+]?[1-9]\d{{0,2}}[{',' if points else '.,'}]\d{{3}}$")
        if either.any():
            raise Ambiguous(either.arg_true()[0], "may hold decimals or thousands. Pass --decimal . or --decimal ,")
    numbers = _read(bare, decimal) if decimal else _read(bare, ".").fill_null(_read(bare, ","))
    per_cent = cells.str.contains("%", literal=True).fill_null(False)
    if 2 * per_cent.sum() > cells.count():  # among 6% and 8%, a 7 has lost its sign
        numbers = numbers.set((~per_cent & (numbers.abs() > 1)).fill_null(False), None)
    numbers = numbers.zip_with(~per_cent, pl.Series(numbers.to_numpy() / 100, nan_to_null=True))
    numbers = numbers.zip_with(~plain.is_infinite().fill_null(False), plain)
    # Among real numbers, a "yes" or a "12:30" is a stray word.
    if numbers.is_in([0.0, 1.0]).all() or 2 * numbers.count() <= cells.count():
        numbers = numbers.fill_null(cells.str.to_lowercase().replace_strict(_TRUTHS, default=None))
    return numbers if numbers.count() else _seconds(cells)


def _read(bare: pl.Series, decimal: str) -> pl.Series:
    digits = bare.str.replace_all(rf"[{',' if decimal == '.' else '.'}]|{_GAP}", "").str.replace(",", ".")
    return digits.cast(pl.Float64, strict=False).set(~bare.str.contains(_NOTATIONS[decimal]).fill_null(False), None)


def _seconds(cells: pl.Series) -> pl.Series:
    parts = cells.str.extract_groups(_DURATION).struct.unnest().cast(pl.Float64)
    days, hours, minutes, seconds = parts.fill_null(0.0)
    total = ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return total.set(parts["h"].is_null() & parts["days"].is_null(), None)


def parse_integers(cells: pl.Series) -> pl.Series:
    """With all their digits; null where a cell is no plain whole number."""
    return cells.str.replace(r"\.0*$", "").cast(pl.Int128, strict=False)
