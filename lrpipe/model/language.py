"""The expression language of --derive, --where and formulas: pandas `query` syntax, parsed into trees.

Python's parser reads the text. Only the node types and functions named here become operations.
"""

import ast
import re
from collections.abc import Mapping
from datetime import datetime
from itertools import pairwise
from typing import Any, NoReturn

import polars as pl

from lrpipe.model.batch import Kind, Levels
from lrpipe.model.expression import Expr
from lrpipe.runtime import limits
from lrpipe.runtime.errors import InputError, quoted, suggestion

_SYMBOLS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.And: "and",
    ast.Or: "or",
}
_OF_NUMBERS = {"log": 1, "log10": 1, "log1p": 1, "exp": 1, "sqrt": 1, "abs": 1, "floor": 1, "clip": 3}
_OF_TIMES = ("hour", "weekday", "month", "year")
_FUNCTIONS = (*_OF_NUMBERS, *_OF_TIMES, "isna", "notna", "I", "Q")
_LEXEME = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|`([^`]*)`|([&|~])""")


def fold_name(name: str) -> str:
    """Names match whatever their letter case and spacing."""
    return " ".join(name.split()).casefold()


def constant(value: float) -> Expr:
    return Expr("constant", value=float(value))


def kind_of(expr: Expr) -> Kind:
    if expr.op in ("time", "instant", "wall"):
        return "time"
    return "text" if expr.op == "text" or (expr.op == "constant" and isinstance(expr.value, str)) else "number"


class Scope:
    """The columns that expressions may name: those of the data, and derived ones."""

    def __init__(self, kinds: Mapping[str, Kind], source: str) -> None:
        self.columns = {name: Expr(kind, value=name) for name, kind in kinds.items()}
        self._source = source

    def resolve(self, name: str) -> str:
        if name in self.columns:
            return name
        alike = [known for known in self.columns if fold_name(known) == fold_name(name)]
        if len(alike) != 1:
            raise InputError(f"{self._source} has no column {quoted(name)}. {suggestion(name, self.columns)}")
        return alike[0]

    def __getitem__(self, name: str) -> Expr:
        return self.columns[self.resolve(name)]

    def derive(self, definition: str) -> None:
        name, text = split_definition(definition)
        self.columns[name] = Parser(self, text, "--derive").parse()


def split_definition(definition: str) -> tuple[str, str]:
    match = re.fullmatch(r"\s*(?:`([^`]+)`|([^=<>!`]+?))\s*=(?!=)(.+)", definition, re.DOTALL)
    if not match:
        raise InputError(f'--derive {quoted(definition)} needs a name. Write it like "area = width * height".')
    return match[1] or match[2], match[3]


def as_number(expr: Expr) -> Expr:
    """Text columns are read as numbers, so a cell that is none is reported with its place."""
    if expr.op == "text":
        return Expr("number", value=expr.value)
    if kind_of(expr) == "text":
        raise InputError(f"{quoted(expr.value)} is text where a number is needed. Put column names in `backticks`.")
    return Expr("epoch", (expr,)) if kind_of(expr) == "time" else expr


def as_category(expr: Expr) -> Expr:
    """A bare column is read as it is written, which keeps leading zeros and long identifiers."""
    return Expr("text", value=expr.value) if expr.column is not None else expr


class Parser:
    def __init__(self, scope: Scope, text: str, option: str) -> None:
        self._scope, self._text, self._option = scope, text.strip(), option

    def parse(self) -> Expr:
        return self.convert(self.tree())

    def tree(self) -> ast.expr:
        if len(self._text) > limits.FORMULA_CHARACTERS:
            self._fail(f"is over the limit of {limits.FORMULA_CHARACTERS:,} characters")

        def respell(match: re.Match[str]) -> str:
            words = {"&": " and ", "|": " or ", "~": " not "}
            return match[1] or (words[match[3]] if match[3] else f"Q({match[2]!r})")

        try:
            return ast.parse(_LEXEME.sub(respell, self._text).strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            self._fail("is not an expression. Compare with ==, and put names with spaces in `backticks`")

    def convert(self, node: ast.expr) -> Expr:
        expr = self._node(node, 0)
        level, count = [expr], 0
        for _ in range(limits.EXPRESSION_DEPTH):
            count += len(level)
            if count > limits.EXPRESSION_NODES:
                break
            if not (level := [argument for each in level for argument in each.args]):
                return expr
        self._too_large()

    def _too_large(self) -> NoReturn:
        self._fail(f"is over the limit of {limits.EXPRESSION_NODES:,} steps, {limits.EXPRESSION_DEPTH} deep")

    def _fail(self, problem: str) -> NoReturn:
        raise InputError(f"{self._option}: {quoted(self._text)} {problem}.") from None

    def _node(self, node: ast.expr, depth: int) -> Expr:
        if depth > limits.EXPRESSION_DEPTH:
            self._too_large()

        def of(child: ast.expr) -> Expr:
            return self._node(child, depth + 1)

        match node:
            case ast.Name(name) | ast.Call(ast.Name("Q"), [ast.Constant(str(name))], []):
                return self._scope[name]
            case ast.Constant(str(text)):
                return Expr("constant", value=text)
            case ast.Constant(int(number) | float(number)) if abs(number) <= limits.MAGNITUDE:
                return constant(number)
            case ast.UnaryOp(ast.Not(), operand):
                return Expr("not", (as_number(of(operand)),))
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                factor, inner = -1 if isinstance(sign, ast.USub) else 1, as_number(of(operand))
                if inner.op == "constant":
                    return constant(factor * float(inner.value or 0))
                return Expr("*", (constant(factor), inner))
            case ast.BinOp(left, op, right) if type(op) in _SYMBOLS:
                a, b = of(left), of(right)
                if isinstance(op, ast.Sub) and "time" in (kind_of(a), kind_of(b)):
                    return Expr("elapsed", self._times(a, b))
                return Expr(_SYMBOLS[type(op)], (as_number(a), as_number(b)))
            case ast.BoolOp(op, values):
                return Expr(_SYMBOLS[type(op)], tuple(as_number(of(value)) for value in values))
            case ast.Compare(left, [ast.In() | ast.NotIn() as op], [ast.List(items) | ast.Tuple(items)]) if items:
                found = Expr("or", tuple(self._compare("==", of(left), of(item)) for item in items))
                return found if isinstance(op, ast.In) else Expr("not", (found,))
            case ast.Compare(left, ops, others) if all(type(op) in _SYMBOLS for op in ops):
                pairs = zip(ops, pairwise(map(of, [left, *others])))
                tests = tuple(self._compare(_SYMBOLS[type(op)], *pair) for op, pair in pairs)
                return tests[0] if len(tests) == 1 else Expr("and", tests)
            case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("np"), name), arguments, []):
                self._check_function(name)
                return self._call(name, [of(argument) for argument in arguments])
            case ast.Call(ast.Attribute(owner, "isna" | "notna" as name), [], []):
                return self._call(name, [of(owner)])
        self._fail(f"holds {quoted(ast.unparse(node))}, which is not part of the expression language")

    def _check_function(self, name: str) -> None:
        if name not in _FUNCTIONS:
            self._fail(f"calls {quoted(name)}. The functions are {', '.join(_FUNCTIONS)}")

    def _call(self, name: str, arguments: list[Expr]) -> Expr:
        if len(arguments) != _OF_NUMBERS.get(name, 1):
            self._fail(f"must give {name} {_OF_NUMBERS.get(name, 1)} argument(s)")
        if name in _OF_NUMBERS:
            return Expr(name, tuple(map(as_number, arguments)))
        if name in _OF_TIMES:
            return Expr(name, (self._as_time(arguments[0]),))
        if name in ("isna", "notna"):
            missing = Expr("isna", tuple(arguments))
            return missing if name == "isna" else Expr("not", (missing,))
        return arguments[0]

    def _as_time(self, expr: Expr) -> Expr:
        if expr.column is not None:
            return Expr("time", value=expr.value)
        try:
            value: Any = expr.value
            return Expr("instant", value=datetime.fromisoformat(value).replace(tzinfo=None).isoformat())
        except (TypeError, ValueError):
            self._fail("needs a time: a column of times, or text like '2024-01-31 08:00'")

    def _times(self, *pair: Expr) -> tuple[Expr, ...]:
        """Two times. A written time is on the clock of the column that it meets."""
        times = tuple(map(self._as_time, pair))
        if all(time.op == "time" for time in times):
            return times
        return tuple(Expr("wall", (time,)) if time.op == "time" else time for time in times)

    def _compare(self, op: str, a: Expr, b: Expr) -> Expr:
        kinds, constants = (kind_of(a), kind_of(b)), [e for e in (a, b) if e.op == "constant"]
        if "time" in kinds:
            pair: tuple[Expr, ...] = (Expr("elapsed", self._times(a, b)), constant(0))
        elif kinds == ("text", "text") or any(kind_of(e) == "text" for e in constants):
            pair = (self._as_label(a), self._as_label(b))
        else:
            pair = (as_number(a), as_number(b))
        test = Expr(op, pair)
        # As in pandas, a filter takes a missing value to be unequal to everything.
        return Expr("otherwise", (test, constant(op == "!="))) if self._option == "--where" else test

    def _as_label(self, expr: Expr) -> Expr:
        if expr.op == "constant":
            return Expr("constant", value=Levels.of(pl.Series([expr.value])).labels[0])
        if expr.column is None:
            self._fail("compares a computed number with text")
        return as_category(expr)
