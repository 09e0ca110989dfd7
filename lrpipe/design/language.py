"""The expression language of --derive, --where and formulas: pandas `query` syntax, parsed into trees.

Python's parser reads the text. Only the node types and functions named here become operations.
"""

import ast
import re
import warnings
from itertools import pairwise
from typing import NoReturn

from lrpipe import limits
from lrpipe.design.batch import label_of
from lrpipe.design.comparison import Senseless, as_time, compare, elapsed, exactly, number_literal
from lrpipe.design.expression import Expr
from lrpipe.design.learned import scaled
from lrpipe.design.scope import Scope, as_number, constant, on_clock, pending, type_of
from lrpipe.errors import InputError, counted, quoted, suggestion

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
_OF_NUMBERS = {
    **dict.fromkeys(("log", "log2", "log10", "log1p", "exp", "sqrt", "sin", "cos", "abs", "floor", "ceil"), 1),
    **dict.fromkeys(("minimum", "maximum"), 2),
    "clip": 3,
}
_OF_TIMES = ("hour", "weekday", "day", "dayofyear", "month", "year", "date")
_ARGUMENTS = {
    **_OF_NUMBERS,
    **dict.fromkeys((*_OF_TIMES, "isna", "notna", "I", "scale", "center"), 1),
    "power": 2,
    "round": 2,
    "where": 3,
    "between": 3,
}
_WHOLE_TERMS = ("s", "te", "poly", "bs", "cut")
_TRUTHS = {"TRUE": 1, "true": 1, "FALSE": 0, "false": 0}
QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_LEXEME = re.compile(rf"({QUOTED})|`([^`]*)`|(&&?|\|\|?|~)|\b(as\.factor|include\.lowest|Boundary\.knots)\b")
_DOTTED = {"as.factor": "factor", "include.lowest": "include_lowest", "Boundary.knots": "Boundary_knots"}
_WORDS = {"&": " and ", "|": " or ", "~": " not "}


def derive(scope: Scope, definition: str) -> None:
    """Add the column that "NAME = EXPR" defines."""
    name, text = split_definition(definition)
    scope.columns[scope.find(name) or name] = Parser(scope, text, "--derive").parse()


def split_definition(definition: str) -> tuple[str, str]:
    match = re.fullmatch(r"\s*(?:`([^`]+)`|([^=<>!`]+?))\s*=(?!=)(.+)", definition, re.DOTALL)
    if not match:
        raise InputError(f'--derive {quoted(definition)} needs a name. Write it like "area = width * height".')
    return match[1] or match[2], match[3]


def parse_python(text: str) -> ast.expr | None:
    """None if the text is no Python expression."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _dotted_name(node: ast.expr) -> str | None:
    """R's names, such as Sepal.Length, are attributes to Python's parser."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(parts)]) if isinstance(node, ast.Name) else None


class Parser:
    def __init__(self, scope: Scope, text: str, option: str) -> None:
        self._scope = scope
        self._text = text.strip()
        self._option = option

    def parse(self) -> Expr:
        return self.convert(self.tree())

    def parse_condition(self) -> Expr:
        try:
            return self._condition(self.parse())
        except Senseless as problem:
            self.fail(str(problem))

    def tree(self) -> ast.expr:
        if len(self._text) > limits.FORMULA_CHARACTERS:
            self.fail(f"is over the limit of {limits.FORMULA_CHARACTERS:,} characters")

        def respell(match: re.Match[str]) -> str:
            return match[1] or _DOTTED.get(match[4]) or (_WORDS[match[3][0]] if match[3] else f"Q({match[2]!r})")

        node = parse_python(_LEXEME.sub(respell, self._text))
        if node is None:
            has_date = re.search(r"(?<!['\"])\b\d{4}-\d\d-\d\d", self._text)
            remedy = "Put a date in quotes" if has_date else "Compare with ==, and put names with spaces in `backticks`"
            self.fail(f"is not an expression. {remedy}")
        return node

    def convert(self, node: ast.expr) -> Expr:
        try:
            return self._node(node, 0)
        except Senseless as problem:
            self.fail(str(problem))

    def fail(self, problem: str) -> NoReturn:
        ending = "" if problem.endswith((".", "?")) else "."
        raise InputError(f"{self._option}: {quoted(self._text)} {problem}{ending}") from None

    def _node(self, node: ast.expr, depth: int) -> Expr:
        """Every step is held to the limits, since derived columns can double a tree's size at each."""
        if depth <= limits.EXPRESSION_DEPTH:
            expr = self._operation(node, depth)
            level = [expr]
            count = 0
            for _ in range(limits.EXPRESSION_DEPTH):
                count += len(level)
                if count > limits.EXPRESSION_NODES:
                    break
                level = [argument for each in level for argument in each.args]
                if not level:
                    return expr
        raise Senseless(f"is over the limit of {limits.EXPRESSION_NODES:,} steps, {limits.EXPRESSION_DEPTH} deep")

    def _operation(self, node: ast.expr, depth: int) -> Expr:
        def of(child: ast.expr) -> Expr:
            return self._node(child, depth + 1)

        match node:
            case ast.Name(name) if name in _TRUTHS and name not in self._scope.columns:
                return constant(_TRUTHS[name])
            case ast.Name(name) | ast.Call(ast.Name("Q"), [ast.Constant(str(name))], []):
                return self._scope[name]
            case ast.Attribute() if (dotted := _dotted_name(node)) and self._scope.find(dotted):
                return self._scope[dotted]
            case ast.Constant(str(text)) if text == text.encode(errors="replace").decode():
                return Expr("constant", value=text)
            case ast.Constant(int(number) | float(number)):
                return number_literal(number)
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number) | float(number))):
                return number_literal(-number)
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                return Expr("*", (constant(-1 if isinstance(sign, ast.USub) else 1), as_number(of(operand))))
            case ast.UnaryOp(ast.Not(), operand):
                return Expr("not", (self._condition(of(operand)),))
            case ast.BinOp(left, op, right) if type(op) in _SYMBOLS:
                return _arithmetic(_SYMBOLS[type(op)], of(left), of(right))
            case ast.BinOp(op=ast.BitXor()):
                raise Senseless("holds ^. Write a power with **")
            case ast.BoolOp(op, values):
                return Expr(_SYMBOLS[type(op)], tuple(self._condition(of(value)) for value in values))
            case ast.Compare(left, [ast.In() | ast.NotIn() as op], [ast.List(items) | ast.Tuple(items)]) if items:
                value = of(left)
                found = Expr("or", tuple(self._compare("==", value, of(item)) for item in items))
                return found if isinstance(op, ast.In) else Expr("not", (found,))
            case ast.Compare(left, ops, others) if all(type(op) in _SYMBOLS for op in ops):
                pairs = zip(ops, pairwise(map(of, [left, *others])))
                tests = tuple(self._compare(_SYMBOLS[type(op)], *pair) for op, pair in pairs)
                return tests[0] if len(tests) == 1 else Expr("and", tests)
            case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("np"), name), arguments, []):
                if name in _WHOLE_TERMS:
                    raise Senseless(f"calls {name}, which goes only in a formula, as a term by itself")
                if name not in _ARGUMENTS:
                    raise Senseless(f"calls {quoted(name)}, which is no function. {suggestion(name, _ARGUMENTS, 40)}")
                return self._call(name, [of(argument) for argument in arguments])
            case ast.Call(ast.Attribute(owner, "isna" | "notna" | "between" as name), arguments, []):
                return self._call(name, [of(each) for each in (owner, *arguments)])
            case ast.Constant(None):
                raise Senseless("holds None. Test for a missing value with isna()")
            case ast.List() | ast.Tuple():
                raise Senseless("holds a list, which goes only after `in`, as in g in ['a', 'b']")
        raise Senseless("holds something that the expression language lacks. Put odd column names in `backticks`")

    def _condition(self, expr: Expr) -> Expr:
        if type_of(expr) != "boolean" and not self._scope.facts(expr).binary and expr not in map(constant, (0, 1)):
            what = "a value" if expr.column is None else quoted(expr.column)
            raise Senseless(f"takes {what} as true or false, which it is not. Compare it with something")
        return expr

    def _compare(self, op: str, a: Expr, b: Expr) -> Expr:
        test = compare(op, a, b, self._scope)
        # As in pandas, a filter takes a missing value to be unequal to everything.
        return Expr("otherwise", (test, constant(op == "!="))) if self._option == "--where" else test

    def _call(self, name: str, arguments: list[Expr]) -> Expr:
        if name == "round" and len(arguments) == 1:
            return Expr("round", (as_number(arguments[0]),))
        if len(arguments) != _ARGUMENTS[name]:
            raise Senseless(f"must give {name} {counted(_ARGUMENTS[name], 'argument')}")
        if name in _OF_NUMBERS:
            return Expr(name, tuple(map(as_number, arguments)))
        if name == "hour" and self._scope.facts(arguments[0]).seconds:
            return Expr("//", (as_number(arguments[0]), constant(3600)))
        if name in _OF_TIMES:
            return Expr(name, (on_clock(as_time(arguments[0])),))
        match name, arguments:
            case "isna", [value]:
                return Expr("isna", (value,))
            case "notna", [value]:
                return Expr("not", (Expr("isna", (value,)),))
            case "scale" | "center", [value]:
                summary = self._scope.summaries.get(value := as_number(value))
                return scaled(value, summary, name == "scale") if summary else pending(value)
            case "power", [base, exponent]:
                return _arithmetic("**", base, exponent)
            case "round", [value, digits]:
                return _rounded(as_number(value), digits)
            case "between", [value, low, high]:
                return Expr("and", (self._compare(">=", value, low), self._compare("<=", value, high)))
            case "where", [condition, *choices]:
                return Expr("where", (self._condition(condition), *_alike(choices)))
        return arguments[0]


def _arithmetic(op: str, a: Expr, b: Expr) -> Expr:
    if op == "-" and "time" in (type_of(a), type_of(b)):
        return elapsed(a, b)
    result = Expr(op, (as_number(a), as_number(b)))
    return exactly(result) if op in ("%", "//") else result  # as in id % 10, where the last digit matters


def _rounded(value: Expr, digits: Expr) -> Expr:
    """As NumPy rounds: scaled by a power of ten, to the even neighbour, and back."""
    if digits.op != "constant" or digits.value not in range(-15, 16):
        raise Senseless("must give round a whole number of digits, from -15 to 15")
    places = int(digits.value or 0)
    scale = constant(10 ** abs(places))
    there, back = ("*", "/") if places >= 0 else ("/", "*")
    return Expr(back, (Expr("round", (Expr(there, (value, scale)),)), scale))


def _alike(choices: list[Expr]) -> list[Expr]:
    """The two results of `where`, as text if both are and otherwise as numbers."""
    if all(type_of(choice) == "text" for choice in choices):
        return [Expr("constant", value=label_of(each.value)) if each.op == "constant" else each for each in choices]
    return [as_number(choice) for choice in choices]
