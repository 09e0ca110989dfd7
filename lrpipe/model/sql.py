"""The model as one SQL expression, in DuckDB's dialect.

A column may have its proper type in the database, or be the text that a file held.
"""

import functools

import numpy as np

from lrpipe import limits
from lrpipe.arrays import Array
from lrpipe.design.batch import MISSING, label_of
from lrpipe.design.design import ABSENT, JOINER, Variable
from lrpipe.design.expression import COMPARISONS, LONG, WHOLE_OPS, Expr
from lrpipe.design.notation import FALSE_WORDS, MARKERS, TRUE_WORDS, fixed_offset
from lrpipe.design.scope import type_of
from lrpipe.errors import InputError, quoted
from lrpipe.kernels.likelihood import LARGEST_PREDICTOR
from lrpipe.linalg.absorbed import Effect
from lrpipe.linalg.piecewise import Piecewise
from lrpipe.linalg.splines import Spline
from lrpipe.model.fitted import Fitted
from lrpipe.model.unseen import covered

_REAL = "DOUBLE PRECISION"
_SPACE = r"[\s\p{Z}\x{0b}\x{85}]"
_OFFSET = r":\d\d(\.\d+)? ?(Z|UTC|[-+]\d\d(:?\d\d)?)$"
_DATE_LAYOUTS = {"dmy": ("%d/%m/%y", "%d/%m/%Y"), "mdy": ("%m/%d/%y", "%m/%d/%Y"), "ymd": ("%y/%m/%d",)}
# DuckDB's remainder has the sign of the dividend, and Python's that of the divisor.
_MODULO = "({0} % NULLIF({1}, 0) + CASE WHEN sign({0} % NULLIF({1}, 0)) * sign({1}) < 0 THEN {1} ELSE 0 END)"
_TEMPLATES = {
    **{op: f"({{0}} {op} {{1}})" for op in "+-*"},
    **{op: f"CAST({{0}} {op.replace('==', '=')} {{1}} AS INTEGER)" for op in COMPARISONS},
    "/": f"(CAST({{0}} AS {_REAL}) / NULLIF({{1}}, 0))",
    "//": f"round(({{0}} - {_MODULO}) / NULLIF({{1}}, 0))",
    "%": _MODULO,
    "**": "CASE WHEN isfinite(TRY(power({0}, {1}))) THEN power({0}, {1}) END",
    "not": "CAST({0} = 0 AS INTEGER)",
    "isna": "CAST({0} IS NULL AS INTEGER)",
    "otherwise": "COALESCE({0}, {1})",
    "where": "CASE {0} != 0 WHEN true THEN {1} WHEN false THEN {2} END",
    "log": "ln(CASE WHEN {0} > 0 THEN {0} END)",
    "log2": "log2(CASE WHEN {0} > 0 THEN {0} END)",
    "log10": "log10(CASE WHEN {0} > 0 THEN {0} END)",
    "log1p": "ln(CASE WHEN {0} > -1 THEN 1 + {0} END)",
    "exp": "exp(CASE WHEN {0} < 709.78 THEN {0} END)",
    "sqrt": "sqrt(CASE WHEN {0} >= 0 THEN {0} END)",
    **{function: f"{function}({{0}})" for function in ("abs", "floor", "ceil", "sin", "cos")},
    "round": "round_even({0}, 0)",
    "minimum": "CASE {0} < {1} WHEN true THEN {0} WHEN false THEN {1} END",
    "maximum": "CASE {0} > {1} WHEN true THEN {0} WHEN false THEN {1} END",
    "clip": "CASE WHEN {0} < {1} THEN {1} WHEN {0} > {2} THEN {2} ELSE {0} END",
    **{part: f"EXTRACT({part} FROM {{0}})" for part in ("hour", "day", "dayofyear", "month", "year", "epoch")},
    "weekday": "(EXTRACT(isodow FROM {0}) - 1)",
    "date": "CAST(CAST({0} AS DATE) AS TIMESTAMP)",
    "elapsed": "EXTRACT(epoch FROM {0} - {1})",
    "wall": "{0}",
}
# `least` and `greatest` would pass over a null.
_BOUNDED = f"list_transform([{{0}}], lambda eta: sign(eta) * least(abs(eta), {LARGEST_PREDICTOR}))[1]"
_MEANS = {"identity": "{0}", "log": f"exp({_BOUNDED})", "logit": f"(1 / (1 + exp(-{_BOUNDED})))"}
_INTEGER_TEMPLATES = _TEMPLATES | {"//": f"(({{0}} - {_MODULO}) // NULLIF({{1}}, 0))"}


def _text(value: str) -> str:
    return "'" + value.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


def _texts(values: list[str] | tuple[str, ...]) -> str:
    return ", ".join(map(_text, values))


def _name(column: str | None) -> str:
    return '"' + str(column).replace('"', '""') + '"'


def _real(value: float) -> str:
    return f"{value:.17e}"  # with an exponent it is a double, not a decimal that could overflow


def _trimmed(sql: str) -> str:
    return f"regexp_replace(CAST({sql} AS VARCHAR), '^{_SPACE}+|{_SPACE}+$', '', 'g')"


def _label(sql: str) -> str:
    """As `Levels.tidy` spells trimmed text."""
    whole = f"regexp_replace({sql}, '^(-?(0|[1-9][0-9]*))\\.0+$', '\\1')"
    return f"regexp_replace(regexp_replace({whole}, '^(true|TRUE)$', 'True'), '^(false|FALSE)$', 'False')"


def _unless(sql: str, absent: list[str]) -> str:
    """Null if it is one of these. The list is searched so that `sql` stands only once."""
    return f"list_filter([{sql}], lambda cell: cell NOT IN ({_texts(absent)}))[1]"


def _pieces(function: Piecewise, x: str) -> str:
    """Of the number that the SQL name `x` has."""

    def polynomial(piece: int) -> str:
        step = f"({x} - ({_real(function.breaks[max(piece - 1, 0)])}))"
        coefficients = [f"({_real(each)})" for each in np.trim_zeros(function.coefficients[piece], "b")] or ["0e0"]
        return functools.reduce(lambda inner, each: f"({each} + {step} * {inner})", reversed(coefficients))

    cases = "".join(f"WHEN {x} < {_real(end)} THEN {polynomial(i)} " for i, end in enumerate(function.breaks))
    return f"CASE {cases}WHEN {x} IS NOT NULL THEN {polynomial(len(function.breaks))} END"


def _is_number(text: str) -> bool:
    try:
        return abs(float(text)) < float("inf") and "_" not in text
    except ValueError:
        return False


class _Columns:
    """Reads columns as the model's reading options and notation say."""

    def __init__(self, model: Fitted) -> None:
        self._settings = model.settings
        self._notation = model.design.notation
        self._na_values = list(model.settings.reading.na_values)

    def _decimal(self, column: str) -> str:
        return self._settings.reading.decimal or self._notation.decimal.of(column) or "."

    def _cell(self, column: str) -> str:
        return _unless(_trimmed(_name(column)), ["", *MARKERS, *self._na_values])

    def number(self, column: str) -> str:
        thousands, decimal = (",", ".") if self._decimal(column) == "." else (".", ",")
        digits = f"replace(replace(cell, '{thousands}', ''), '{decimal}', '.')"
        parsed = (
            f"CASE WHEN lower(cell) IN ({_texts(TRUE_WORDS)}) THEN 1 "
            f"WHEN lower(cell) IN ({_texts(FALSE_WORDS)}) THEN 0 ELSE CAST({digits} AS {_REAL}) END"
        )
        if column in self._notation.durations:
            parsed = f"COALESCE(TRY_CAST(cell AS {_REAL}), epoch(CAST(replace(cell, '+', '') AS INTERVAL)))"
        written = f"list_transform([{self._cell(column)}], lambda cell: {parsed})[1]"
        typed = f"CAST({_name(column)} AS {_REAL})"
        if column in self._notation.durations:  # Parquet's durations reach DuckDB as integers of an unknown unit
            refusal = _text(f"Give {column} as an INTERVAL, a TIME, or seconds of type DOUBLE.")
            typed = f"CASE WHEN typeof({_name(column)}) = 'BIGINT' THEN error({refusal}) ELSE {typed} END"
        is_written = f"typeof({_name(column)}) IN ('VARCHAR', 'BOOLEAN', 'TIME', 'INTERVAL')"
        value = f"NULLIF(CASE WHEN {is_written} THEN {written} ELSE {typed} END, 'NaN')"
        for sentinel in map(float, filter(_is_number, self._na_values)):
            single = f"TRY_CAST({_real(sentinel)} AS FLOAT)"
            value = (
                f"NULLIF({value}, CASE WHEN typeof({_name(column)}) = 'FLOAT' THEN {single} ELSE {_real(sentinel)} END)"
            )
        return value

    def integer(self, column: str) -> str:
        return f"TRY_CAST({self._cell(column)} AS HUGEINT)"

    def label(self, column: str, is_code: bool) -> str:
        text = _trimmed(_name(column))
        absent = ["", *map(label_of, self._na_values)]
        if is_code:
            absent += MARKERS
            if self._decimal(column) == ",":
                text = f"regexp_replace({text}, '^(-?[0-9]+),([0-9]+)$', '\\1.\\2')"
        elif self._notation.composed:
            text = f"nfc_normalize({text})"
        return _unless(_label(text), absent)

    def time(self, column: str, on_clock: bool) -> str:
        """A TIMESTAMP, on the model's clock or in UTC. The session's time zone has no say in it."""
        cell = _unless(_trimmed(_name(column)), ["", *MARKERS, "infinity", "-infinity", *self._na_values])
        wall = self._wall(column)
        instant = "make_timestamp(epoch_us(CAST(cell AS TIMESTAMPTZ)))"
        zone = self._notation.zone or "UTC"
        if (offset := fixed_offset(zone)) is not None:
            step = f"to_seconds({offset.total_seconds():.0f})"
            if_zoned, otherwise = (f"{instant} + {step}", wall) if on_clock else (instant, f"{wall} - {step}")
        elif on_clock and self._notation.zone == "":  # text is read as its own clock shows it
            as_written = "CAST(regexp_replace(cell, ' ?(Z|UTC|[-+]\\d\\d(:?\\d\\d)?)$', '') AS TIMESTAMP)"
            if_zoned = f"CASE WHEN typeof({_name(column)}) = 'VARCHAR' THEN {as_written} ELSE {instant} END"
            otherwise = wall
        elif zone == "UTC":
            if_zoned = instant
            otherwise = wall
        elif on_clock:
            if_zoned = f"timezone({_text(zone)}, CAST(cell AS TIMESTAMPTZ))"
            otherwise = wall
        else:
            if_zoned = instant
            otherwise = f"make_timestamp(epoch_us(timezone({_text(zone)}, {wall})))"
        time = f"CASE WHEN regexp_matches(cell, '{_OFFSET}') THEN {if_zoned} ELSE {otherwise} END"
        return f"list_transform([{cell}], lambda cell: {time})[1]"

    def _wall(self, column: str) -> str:
        """The time that `cell` spells."""
        attempts = []
        if layout := self._settings.reading.date_format:
            is_typed = f"typeof({_name(column)}) SIMILAR TO '(DATE|TIME).*'"
            attempts.append(f"CASE WHEN NOT {is_typed} THEN try_strptime(cell, {_text(layout)}) END")
        elif order := self._settings.reading.date_order or self._notation.date_order.of(column):
            clocks = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
            layouts = _texts([date + clock for date in _DATE_LAYOUTS[order] for clock in clocks])
            attempts.append(f"try_strptime(regexp_replace(cell, '^(\\d\\d?)[-.](\\d+)[-.]', '\\1/\\2/'), [{layouts}])")
        attempts.append("try_strptime(cell, ['%Y%m%d', '%Y%m%dT%H%M%S', '%Y-%m'])")
        return f"COALESCE({', '.join(attempts)}, CAST(cell AS TIMESTAMP))"


class _Writer:
    def __init__(self, model: Fitted) -> None:
        self._model = model
        self._columns = _Columns(model)

    def value(self, expr: Expr) -> str:
        if expr.op in ("number", "boolean", "exact"):
            return self._columns.number(str(expr.value))
        if expr.op in ("text", "code"):
            return self._columns.label(str(expr.value), expr.op == "code")
        if expr.op in ("time", "clock"):
            return self._columns.time(str(expr.value), expr.op == "clock")
        if expr.op == "instant":
            return f"CAST({_text(str(expr.value).removesuffix('+00:00'))} AS TIMESTAMP)"
        if expr.op in ("constant", "integer"):
            return _text(str(expr.value)) if type_of(expr) == "text" else f"({_real(float(expr.value or 0))})"
        arguments = [self.value(argument) for argument in expr.args]
        if expr.op == "pieces":
            return f"list_transform([{arguments[0]}], lambda x: {_pieces(expr.piecewise, 'x')})[1]"
        if expr.op in ("and", "or"):
            return "CAST(" + f" {expr.op.upper()} ".join(f"{each} != 0" for each in arguments) + " AS INTEGER)"
        if expr.op == "rank":
            return f"(list_position([{', '.join(arguments[1:])}], {arguments[0]}) - 1)"
        return self._in_own_type(expr, arguments)

    def _in_own_type(self, expr: Expr, arguments: list[str]) -> str:
        """The operation, on float32 or on integers where `expression` does that."""
        needs = dict.fromkeys(expr.needs())
        cases = ""
        if needs and all(kind == "exact" for _, kind in needs) and expr.op in (*COMPARISONS, *WHOLE_OPS):
            if all(argument.is_whole for argument in expr.args):
                is_long = " OR ".join(f"abs({self._columns.number(name)}) >= {LONG}" for name, _ in needs)
                cases += f"WHEN {is_long} THEN {self._integer(expr)} "
            if expr.op in COMPARISONS:
                is_single = " AND ".join(f"typeof({_name(name)}) = 'FLOAT'" for name, _ in needs)
                singles = (f"TRY_CAST({argument} AS FLOAT)" for argument in arguments)
                cases += f"WHEN {is_single} THEN {_TEMPLATES[expr.op].format(*singles)} "
        plain = _applied(_TEMPLATES[expr.op], arguments)
        return f"CASE {cases}ELSE {plain} END" if cases else plain

    def _integer(self, expr: Expr) -> str:
        if expr.column is not None:
            return self._columns.integer(expr.column)
        if not expr.args:
            return f"CAST('{int(expr.value or 0)}' AS HUGEINT)"
        return _applied(_INTEGER_TEMPLATES[expr.op], [self._integer(argument) for argument in expr.args])

    def absorbed(self, variable: Variable, effect: Effect) -> str:
        if len(effect.keys) > limits.SQL_LEVELS:
            raise InputError(
                f"{quoted(variable.name)} has {len(effect.keys):,} levels, and SQL can list {limits.SQL_LEVELS:,}. "
                "Export them with --to effects, and join that table."
            )
        key = [self._level(part) for part in variable.parts or [variable]]
        return self._lookup(key, dict(zip(effect.levels, effect.values.tolist())), "0")

    def _level(self, variable: Variable) -> str:
        label = self.value(variable.expr)
        if type_of(variable.expr) == "time":
            label = f"strftime({label}, '%Y-%m-%d %H:%M:%S.%f')"
            label = f"regexp_replace({label}, '( 00:00:00)?\\.0{{6}}$|(\\.\\d{{3}})000$', '\\2')"
        elif type_of(variable.expr) != "text":
            label = _label(f"CAST(CAST({label} AS {_REAL}) + 0e0 AS VARCHAR)")
        if variable.by_value:
            label = f"regexp_replace({label}, '^(-?[0-9]+\\.[0-9]*[1-9])0+$', '\\1')"
        if variable.expr.op not in ("text", "clock") and (respelled := self._with_exponents(variable)):
            cases = "".join(f" WHEN {_text(theirs)} THEN {_text(ours)}" for theirs, ours in respelled.items())
            label = f"list_transform([{label}], lambda cell: CASE cell{cases} ELSE cell END)[1]"
        if variable.truths:
            false, true = map(_text, variable.truths)
            spelled = (
                f"CASE WHEN lower(cell) IN ({_texts(FALSE_WORDS)}) THEN {false} "
                f"WHEN lower(cell) IN ({_texts(TRUE_WORDS)}) THEN {true} ELSE cell END"
            )
            label = f"list_transform([{label}], lambda cell: {spelled})[1]"
        return f"COALESCE({label}, {_text(MISSING)})"

    def _with_exponents(self, variable: Variable) -> dict[str, str]:
        """The levels that DuckDB, like Python, spells with an exponent, by that spelling."""
        levels = {
            label.split(JOINER)[i]
            for factor, labels in zip(self._model.design.factors, self._model.predictor.labels)
            for i, category in enumerate(factor.categories)
            if category.name == variable.name
            for label in labels
        }
        for absorbed, effect in zip(self._model.design.absorbed, self._model.linear.effects):
            for i in (i for i, part in enumerate(absorbed.parts or [absorbed]) if part.name == variable.name):
                levels.update(label.split(JOINER)[i] for label in effect.levels)
        spellings = {repr(float(level)): level for level in sorted(levels) if _is_number(level) and not level.isdigit()}
        return {theirs: ours for theirs, ours in spellings.items() if "e" in theirs and theirs != ours}

    def _lookup(self, key: list[str], effects: dict[str, float], otherwise: str) -> str:
        joiner = f" || chr({ord(JOINER)}) || "
        cases = "".join(
            f"\n    WHEN {joiner.join(map(_text, label.split(JOINER)))} THEN {_real(effect)}"
            for label, effect in effects.items()
        )
        return f"CASE {joiner.join(key)}{cases}\n    ELSE {otherwise} END" if cases else otherwise

    def spline(self, spline: Spline, coefficients: Array) -> str:
        """`coefficients` (curves, B-splines) are its own."""
        design = self._model.design
        inputs = (
            f"COALESCE({self.value(design.numeric[each.number].expr)}, {_real(each.fill)})" for each in spline.margins
        )
        fields = [f"x{i} := {each}" for i, each in enumerate(inputs)]
        x, z = (f"struct_extract(smooth, 'x{i}')" for i in range(2))
        functions = spline.margins[0].functions
        if len(spline.margins) == 2:
            rows = coefficients.reshape(spline.margins[0].size, -1)
            across = (_pieces(functions.combined(unit), x) for unit in np.eye(len(rows)))
            along = (_pieces(spline.margins[1].functions.combined(row), z) for row in rows)
            body = "\n    + ".join(f"{a} * {b}" for a, b in zip(across, along))
        elif spline.factor >= 0:
            fields.append(f"x1 := {self._level(design.factors[spline.factor].categories[0])}")
            curves = (_pieces(functions.combined(row), x) for row in coefficients)
            cases = "".join(f"\n    WHEN {_text(level)} THEN {curve}" for level, curve in zip(spline.levels, curves))
            body = f"CASE {z}{cases}\n    ELSE 0e0 END"
        else:
            body = _pieces(functions.combined(coefficients[0]), x)
        return f"list_transform([struct_pack({', '.join(fields)})], lambda smooth: {body})[1]"

    def _effects(self, f: int) -> dict[str, float]:
        predictor = self._model.predictor
        return dict(zip(predictor.labels[f], predictor.theta[self._model.linear.basis.levels(f)]))

    def _unseen(self, f: int) -> str:
        """As `Fallback` finds it, for a row that has the factor's number."""
        design = self._model.design
        predictor = self._model.predictor
        if not predictor.margins:
            return _real(predictor.unseen[f])
        factor = design.factors[f]
        margins = predictor.margins[f]
        sql = _real(margins.constant)
        for variable, effects in zip(factor.categories, margins.effects):
            sql += " + " + self._lookup([self._level(variable)], effects, "0")
        for other in covered(design, factor):
            key = [self._level(variable) for variable in design.factors[other].categories]
            sql += " - " + self._lookup(
                key + ["''"] * (factor.multiplier is not None), self._effects(other), self._unseen(other)
            )
        return f"({sql})"

    def factor(self, f: int) -> str:
        factor = self._model.design.factors[f]
        margins = self._model.predictor.margins
        key = [self._level(variable) for variable in factor.categories]
        if factor.multiplier is None:
            return self._lookup(key, self._effects(f), self._unseen(f))
        multiplier = self.value(factor.multiplier)
        key.append(f"CASE WHEN {multiplier} IS NULL THEN '{ABSENT}' ELSE '' END")
        if_absent = f"CASE WHEN {multiplier} IS NULL THEN {_real(margins[f].multiplier if margins else 1)} ELSE 1 END"
        return f"{self._lookup(key, self._effects(f), f'{self._unseen(f)} * {if_absent}')} * COALESCE({multiplier}, 1)"


def _applied(template: str, arguments: list[str]) -> str:
    """A template with its arguments. Where it repeats long ones, they are named, or nested calls would grow fast."""
    if all(template.count(f"{{{i}}}") < 2 or len(argument) < 2000 for i, argument in enumerate(arguments)):
        return template.format(*arguments)
    fields = ", ".join(f"a{i} := {argument}" for i, argument in enumerate(arguments))
    body = template.format(*(f"struct_extract(given, 'a{i}')" for i in range(len(arguments))))
    return f"list_transform([struct_pack({fields})], lambda given: {body})[1]"


def to_sql(model: Fitted) -> str:
    design = model.design
    p = model.predictor
    basis = model.linear.basis
    writer = _Writer(model)
    summands = [_real(p.theta[0])]
    for j, number in enumerate(design.numeric):
        if_missing = p.theta[basis.indicators[j]] if basis.indicators[j] >= 0 else 0.0
        centred = f"({writer.value(number.expr)} - ({_real(p.shift[j])}))"
        summands.append(f"COALESCE({_real(p.theta[1 + j])} * {centred}, {_real(if_missing)})")
    summands += map(writer.factor, range(len(design.factors)))
    summands += map(writer.absorbed, design.absorbed, model.linear.effects)
    if basis.splines:
        summands += map(writer.spline, basis.splines.each, basis.splines.unmixed(model.linear.theta[basis.bends]))
    summands.append(_real(basis.target_shift))
    if design.offset:
        summands.append(writer.value(design.offset.expr))
    while len(summands) > 1:  # nested sums stay within the depth that databases allow an expression
        summands = ["(" + "\n  + ".join(summands[i : i + 50]) + ")" for i in range(0, len(summands), 50)]
    mean = _MEANS[design.family.link].format(summands[0])
    if design.missing == "impute" or not design.features:
        return mean
    present = " AND ".join(dict.fromkeys(f"{writer.value(v.expr)} IS NOT NULL" for v in design.features))
    return f"CASE WHEN {present} THEN {mean} END"
