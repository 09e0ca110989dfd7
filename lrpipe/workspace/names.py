"""What the names of files say: their dates, and which program or feed has written them."""

import posixpath
import re
from collections.abc import Iterator
from typing import Literal, get_args

DateOrder = Literal["dmy", "mdy", "ymd"]
DATE_ORDERS: tuple[DateOrder, ...] = get_args(DateOrder)
Date = tuple[int, int, int]  # year, month and day; 0 for a part that the name lacks

_BATCH = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)
_PART = re.compile(r"(part|data|chunk)[-_.]?\d+\b", re.IGNORECASE)
_PERIOD_KEY = re.compile(r"\b(\w*date|dt|ds|day|week|month)=[^/]*$|=\d{4}-?\d\d[^/]*$", re.IGNORECASE)
_QUALIFIER = re.compile(r"[-_ .(]*[^\W\d_]+[\d)]*\.")
_MONTHS = (
    "jan(?:uary|uar|vier)?|enero",
    "feb(?:ruary|ruar|rero)?|f[eé]vrier",
    "mar(?:ch|s|zo)?|m[aä]e?rz",
    "apr(?:il)?|avril|abril",
    "may|mai|mayo",
    "jun[ei]?|juin|junio",
    "jul[yi]?|juillet|julio",
    "aug(?:ust)?|ao[uû]t|agosto",
    "sept?(?:ember|embre|iembre)?",
    "o[ck]t(?:ober|obre|ubre)?",
    "nov(?:ember|embre|iembre)?",
    "de[cz](?:ember)?|d[eé]cembre|diciembre",
)
_GAP = "[-_./ ]"
_FIELDS = {
    "Y": r"(?P<year>(?:19|20)\d\d)",
    "y": r"(?P<year>\d\d)",
    "m": r"(?P<month>0?[1-9]|1[0-2])",
    "M": r"(?P<month>0[1-9]|1[0-2])",
    "d": r"(?P<day>0?[1-9]|[12]\d|3[01])",
    "D": r"(?P<day>0[1-9]|[12]\d|3[01])",
    "B": rf"(?<![^\W\d_])(?P<name>{'|'.join(_MONTHS)})(?![^\W\d_])",
    "q": r"(?<![a-z])q(?P<quarter>[1-4])",
    "Q": r"(?P<quarter>[1-4])q",
    "w": r"(?<![a-z])(?:w|wk|kw|week)[-_ ]?(?P<week>[0-5]?\d)",
    "t": r"(?:\d{4}|\d{6})?",  # a time of day, which the natural order of the names sees to
    "-": _GAP,
    "~": rf"(?:st|nd|rd|th)?,?{_GAP}?",
}
# From the most telling to the least. The layouts of `_BY_ORDER` go in place of the None.
_LAYOUTS = (
    "Y-m-d",
    "YMDt",
    "d~B~Y",
    "B~d~Y",
    "Y~B~d",
    None,
    "B~Y",
    "Y~B",
    "Y~q",
    "q~Y",
    "Y~w",
    "w~Y",
    "Y-m",
    "m-Y",
    "YM",
)
_BY_ORDER = {"dmy": ("d-m-Y", "DMY", "d-m-y", "DMy"), "mdy": ("m-d-Y", "MDY", "m-d-y", "MDy"), "ymd": ("y-m-d", "yMD")}
_LAST_LAYOUTS = ("MY", "d~B~y", "q~y", "Q~Y", "Q~y", "d~B", "B~d", "B~y", "w")


def _pattern(layout: str) -> re.Pattern[str]:
    return re.compile(rf"(?<!\d){''.join(_FIELDS[letter] for letter in layout)}(?!\d)", re.IGNORECASE)


def _patterns(order: DateOrder) -> Iterator[re.Pattern[str]]:
    for layout in (*_LAYOUTS, *_LAST_LAYOUTS):
        yield from map(_pattern, [layout] if layout else _BY_ORDER[order])


def dates_in(names: list[str], order: DateOrder) -> list[Date | None]:
    """The date in each name. `order` says what 01-02-24 means."""
    patterns = list(_patterns(order))
    return [_date_in(_BATCH.sub("", name), patterns) for name in names]


def _date_in(name: str, patterns: list[re.Pattern[str]]) -> Date | None:
    fields = dict(re.findall(r"(?:^|/)(year|month|day)=(\d+)(?=/)", name.lower()))
    if "month" not in fields:
        fields = next((found.groupdict() for pattern in patterns if (found := pattern.search(name))), {})
    for lone in ("Y", "B"):  # as in 2024/sales-march.csv
        if found := _pattern(lone).search(name):
            fields = found.groupdict() | fields
    if not fields:
        return None
    year = int(fields.get("year", 0))
    if len(fields.get("year", "")) == 2:
        year += 2000 if year < 69 else 1900
    if "week" in fields:
        return year, *divmod(7 * int(fields["week"]) + 24, 31)
    if "quarter" in fields:
        return year, 3 * int(fields["quarter"]), 0
    named = (i for i, month in enumerate(_MONTHS, 1) if re.fullmatch(month, fields.get("name", ""), re.IGNORECASE))
    return year, int(fields.get("month") or next(named, 0)), int(fields.get("day", 0))


def batch_of(name: str) -> str | None:
    """The identifier that Spark or pyarrow puts in the names of all files of one write."""
    found = _BATCH.search(posixpath.basename(name))
    return found and found[0]


def is_part(name: str) -> bool:
    """Whether a program has named it as one part of a table."""
    return bool(batch_of(name) or _PART.match(posixpath.basename(name)))


def is_in_partition(name: str) -> bool:
    return "=" in posixpath.dirname(name)


def is_further_write(new: str, old: str) -> bool:
    """Of two parts of one folder: whether it is a partition, and different writes made them."""
    batches = {batch_of(new), batch_of(old)}
    return is_in_partition(new) and len(batches - {None}) == 2


def may_revise(new: str, old: str) -> bool:
    """As sales_corrected.csv may sales.csv, or as one write may another in the partition of a date."""
    if batch_of(new) and batch_of(old):
        return is_further_write(new, old) and bool(_PERIOD_KEY.search(posixpath.dirname(new)))
    stem = posixpath.basename(old).partition(".")[0]
    name = posixpath.basename(new)
    return name.startswith(stem) and bool(_QUALIFIER.match(name, len(stem)))


def feed_of(name: str) -> str:
    """What the names of a series have in common: sales-eu for sales-eu-2024-jan.csv."""
    stem = _pattern("B").sub("", _BATCH.sub("", name)).partition(".")[0]
    return re.sub(r"[\W\d_]+", "", stem)


def as_earlier(name: str, version: int) -> str:
    """For a drop whose name another file has taken. It sorts before that one."""
    folder, last = posixpath.split(name)
    stem, dot, ending = last.partition(".")
    return posixpath.join(folder, f"{stem} (before version {version}){dot}{ending}")


def as_given(name: str) -> str:
    return re.sub(r" \(before version \d+\)", "", name)
