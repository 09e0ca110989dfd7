"""The type of a column: the one that its files declare, or else the one that its cells show."""

import graphlib
import itertools
import re
from collections import Counter
from dataclasses import replace

import polars as pl

from lrpipe import limits
from lrpipe.design.batch import Levels
from lrpipe.design.notation import FALSE_WORDS, TRUE_WORDS
from lrpipe.design.scope import Column
from lrpipe.errors import InputError, counted, listed, quoted
from lrpipe.readers.types.evidence import DURATION, NUMBER, QUANTITY, TIME, WORD, Evidence

_CODE_NAME = re.compile(r"(?i:(^|[\W_])(id|code|zip|zipcode|postcode|key|type)$)|[a-zA-Z]I[Dd]$")
_LETTER_PAIRS = ({"t", "f"}, {"y", "n"})  # one letter alone may be anything
_LONG_TRUTHS = {"true", "false", "yes", "no"}
NO_ANSWER = ("None", "none")  # beside yes and no, this is a third answer
FEW_LEVELS = 10


def is_few(odd: int, cells: int) -> bool:
    """Whether so many odd cells or rows among these are strays."""
    return odd <= max(2, cells // 20)


def column_type(name: str, evidence: Evidence, complete: bool) -> Column:
    """`complete` says whether the evidence is that of all rows."""
    declared = {each.type for each in evidence.declared}
    if "nested" in declared:
        return Column("text", "nested values")
    if len(declared) > 1:  # as where a column is empty in one file, and its writer has made up a type
        declared &= _plausible(evidence)
    if "time" in declared:
        return Column("time", "dates")
    if "time of day" in declared:
        return Column("number", "times of day", seconds=True)
    if "duration" in declared:
        return Column("number", seconds=True)
    if "number" in declared:
        return _number(name, evidence)
    if "boolean" in declared:
        return Column("boolean", truths=("False", "True"))
    if "text" not in declared and (column := _written_number(name, evidence)):
        return column
    return _text(name, evidence, complete)


def _plausible(evidence: Evidence) -> set[str]:
    if 2 * evidence.classes[NUMBER] >= evidence.values:
        return {"number", "boolean", "duration", "time of day"}
    return {"time", "text"} if 2 * evidence.classes[TIME] > evidence.values else {"text"}


def _written_number(name: str, evidence: Evidence) -> Column | None:
    """Numbers if most cells are, or most distinct ones: a stray word is then an error, and never makes levels."""
    if truths := _truths(evidence):
        third_answer = truths[1].lower() != "true" and any(evidence.markers[word] for word in NO_ANSWER)
        return None if third_answer else Column("boolean", truths=truths)
    if 2 * evidence.classes[DURATION] > evidence.values:
        if any("day" in word for word in evidence.words):
            return Column("number", seconds=True)
        # People write 08:00 for a slot, and programs add the seconds.
        has_seconds = any(word.count(":") == 2 for word in evidence.words)
        return Column("number", "times of day", seconds=True) if has_seconds else None
    mostly_numbers = 2 * evidence.classes[NUMBER] >= evidence.values
    if is_padded_code(evidence) or not (mostly_numbers or len(evidence.numerals) > FEW_LEVELS * len(evidence.words)):
        return None
    column = _number(name, evidence)
    if padded := evidence.padded.total():
        remark = (
            f"{name} has a leading zero in {counted(padded, 'cell')}, too few for a code, so it is fitted as "
            f"a quantity. If it is a code, pass --categorical {quoted(name)}."
        )
        return replace(column, remark=remark)
    return column


def is_padded_code(evidence: Evidence) -> bool:
    """Leading zeros make codes, if several cells have them and hardly any others are shorter than those."""
    padded = evidence.padded.total()
    if padded < 2 or 2 * (padded + evidence.unpadded.total()) <= evidence.values:
        return False
    shorter = sum(count for length, count in evidence.unpadded.items() if length < min(evidence.padded))
    return shorter < padded or min(evidence.padded) > 3


def _number(name: str, evidence: Evidence) -> Column:
    if evidence.fractions:
        decimals = {len(re.split("[.,]", numeral)[-1]) for numeral in evidence.numerals}
        return Column("number", by_value=bool(evidence.declared) or len(decimals) == 1)
    binary = all(numeral.removesuffix(".0") in ("0", "1") for numeral in evidence.numerals)
    code_like = len(evidence.numerals) > 2 and bool(_CODE_NAME.search(name))
    return Column("number", code_like=code_like, binary=binary, level_count=_level_count(evidence))


def _level_count(evidence: Evidence) -> int:
    return max(len(evidence.numerals) + len(evidence.words), evidence.level_estimate)


def _truths(evidence: Evidence) -> tuple[str, str] | None:
    """How it spells false and true, if those are all its values."""
    words = {word.lower() for word in evidence.words}
    if not words or evidence.numerals.keys() - {"0", "1"} or not (words <= _LONG_TRUTHS or words in _LETTER_PAIRS):
        return None
    labels = sorted(_labels(evidence.words))
    false = next((label for label in labels if label.lower() in FALSE_WORDS), "False")
    true = next((label for label in labels if label.lower() in TRUE_WORDS), "True")
    return false, true


def _labels(cells: Counter[str]) -> list[str]:
    return Levels.of(pl.Series(list(cells), dtype=pl.String).str.normalize("NFC")).labels.to_list()


def _text(name: str, evidence: Evidence, complete: bool) -> Column:
    order = _level_order(name, evidence)
    if 2 * evidence.classes[TIME] > evidence.values and not order:
        return Column("time", "dates", remark=_far_years(name, evidence))
    count = len(evidence.numerals) + len(evidence.words)
    many = count > limits.DEFAULT_LEVELS
    unsuitable = doubt = ""
    if many:
        unsuitable = f"over {limits.DEFAULT_LEVELS:,} levels"
    elif 2 * evidence.classes[DURATION] > evidence.values and not order:
        unsuitable = "times of day"
    elif count > FEW_LEVELS and 2 * count > evidence.values:
        unsuitable = "mostly distinct values"
    if 2 * evidence.classes[QUANTITY] > evidence.values and not evidence.declared:
        example = min(word for word in evidence.words if re.match(r"[-+]?\d", word))
        if count > FEW_LEVELS or re.search(r"\d[.,]\d", " ".join(evidence.words)):
            doubt = f"numbers with a unit, such as {quoted(example)}"
    return Column(
        "text",
        unsuitable,
        doubt,
        remark=_nearly_boolean(name, evidence),
        level_count=_level_count(evidence),
        levels=frozenset(_labels(evidence.numerals + evidence.words + evidence.markers))
        if complete and not many
        else None,
        labels=tuple(sorted(_labels(evidence.numerals + evidence.words))) if 1 < count <= FEW_LEVELS else (),
        seconds=unsuitable == "times of day",
        order=order,
        ranked=any(each.ranked for each in evidence.declared),
        truths=None if order else _truths(evidence),
        digits=evidence.classes[NUMBER] > evidence.values - evidence.classes[NUMBER] or not evidence.values,
    )


def _far_years(name: str, evidence: Evidence) -> str:
    if not any(re.match(r"[0-9]{1,2}[-/.][0-9]{1,2}[-/.](4[5-9]|5[0-9]|6[0-8])\b", word) for word in evidence.words):
        return ""
    return f"{name} has years of two digits, and those up to 68 are read as 20xx. If they are 19xx, write all four."


def _nearly_boolean(name: str, evidence: Evidence) -> str:
    cells = evidence.words + evidence.numerals + Counter({word: evidence.markers[word] for word in NO_ANSWER})
    odd = Counter({word: count for word, count in cells.items() if word.lower() not in (*TRUE_WORDS, *FALSE_WORDS)})
    if evidence.declared or not odd or len(cells) - len(odd) != 2 or odd.total() > 2 or cells.total() < 50:
        return ""
    return (
        f"{name} is yes or no in all but {counted(odd.total(), 'cell')} ({listed(sorted(odd))}), so it is fitted "
        "as a category. If those are missing values, name them in --na-values."
    )


def _level_order(name: str, evidence: Evidence) -> tuple[str, ...]:
    """One order that agrees with each file's."""
    sorter = graphlib.TopologicalSorter[str]()
    for order in sorted(each.order for each in evidence.declared):
        for level in order:
            sorter.add(level)
        for earlier, later in itertools.pairwise(order):
            sorter.add(later, earlier)
    try:
        return tuple(sorter.static_order())
    except graphlib.CycleError as error:
        raise InputError(
            f"The files put the levels of {quoted(name)} in different orders ({listed(error.args[1][1:])}). "
            "Write them with one order."
        ) from None


def is_settled(evidence: Evidence, column: Column, by_default: bool) -> bool:
    """Whether a sample is enough to go on: either the type is declared, or later rows that disprove it will show.

    A column is there `by_default` if no option names it.
    """
    declared = {each.type for each in evidence.declared}
    if len(declared) > 1:
        return False
    if declared - {"text"} or (by_default and column.unsuitable and column.unsuitable != "mostly distinct values"):
        return True
    if not evidence.values:
        return False
    if column.type == "text":
        plain = declared or (evidence.classes[WORD] == evidence.values and len(evidence.words) > 1)
        return bool(plain) and (evidence.values > 2 * limits.DEFAULT_LEVELS or not by_default)
    if column.type == "time":
        one_offset = len({offset for _, offset in evidence.sightings}) <= 1
        return one_offset and is_few(evidence.values - evidence.classes[TIME], evidence.values)
    if column.type == "boolean" or column.seconds:
        return True
    return not evidence.padded and is_few(evidence.values - evidence.classes[NUMBER], evidence.values)
