"""From the names and calls in a formula to typed variables, with the baselines that they choose."""

import ast
import re
from typing import NamedTuple

from msgspec.structs import replace

from lrpipe.design import calls
from lrpipe.design.batch import label_of
from lrpipe.design.comparison import Senseless
from lrpipe.design.design import Variable
from lrpipe.design.expression import Expr
from lrpipe.design.language import QUOTED, Parser, parse_python
from lrpipe.design.scope import Scope, as_category, as_number, type_of
from lrpipe.errors import InputError, quoted

_BARE = re.compile(r"`([^`]+)`|([^(){}`]+)")
_CATEGORY_CALLS = "C(g), C(g, Treatment('b')), C(g, levels=['b', 'a']) or relevel(g, ref='b')"


def category(name: str, expr: Expr, scope: Scope) -> Variable:
    facts = scope.facts(expr)
    return Variable(
        name, as_category(expr), categorical=True, order=facts.order, truths=facts.truths, by_value=facts.by_value
    )


def _term_name(text: str) -> str:
    """With Python's spacing, so that I(x**2) and I(x ** 2) are one term under one name."""
    hidden: list[str] = []

    def hide(match: re.Match[str]) -> str:
        if match[1]:
            return match[1]
        hidden.append(match[2] if match[2] and match[2].isidentifier() else match[0])
        return f"_hidden_{len(hidden) - 1}_"

    node = parse_python(re.sub(rf"({QUOTED})|`([^`]*)`|\b(?:as\.factor|include\.lowest|Boundary\.knots)\b", hide, text))
    try:
        spaced = ast.unparse(node) if node else text
    except RecursionError:
        return text
    restored = {f"_hidden_{i}_": name for i, name in enumerate(hidden)}
    return re.sub(r"_hidden_\d+_", lambda match: restored.get(match[0], match[0]), spaced)


class SmoothCall(NamedTuple):
    name: str
    inputs: tuple[Variable, ...]
    by: Variable | None
    knots: int
    optional: bool = False


class Variables:
    """Makes the variables of one model. A column is one variable however its name is spelled."""

    def __init__(self, scope: Scope, categorical: set[str]) -> None:
        self.scope = scope
        self._categorical = categorical
        self._columns: dict[str, Variable] = {}
        self.smooths: dict[Variable, SmoothCall] = {}  # by the variable that stands for each in a formula

    def column(self, name: str) -> Variable:
        column = self.scope.resolve(name)
        if column not in self._columns:
            self._columns[column] = self._typed(name, self.scope[column], column in self._categorical)
        return self._columns[column]

    def as_written(self, variable: Variable) -> Expr:
        """Its value before it was taken for a number, which a time is not."""
        return variable.expr.args[0] if variable.expr.op == "epoch" else variable.expr

    def is_column(self, variable: Variable) -> bool:
        return variable in self._columns.values()

    def sources(self, target: Variable) -> set[str]:
        """The columns that would give the target away."""
        own = self.scope.find(target.name)
        return {name for name, _ in target.expr.needs()} | ({own} if own else set())

    def target(self, token: str) -> Variable:
        if bare := _BARE.fullmatch(token):
            name = bare[1] or bare[2]
            return Variable(name, as_number(self.scope[name]))
        name, parser = self._opened(token)
        return Variable(name, as_number(parser.parse()))

    def features(self, token: str) -> list[Variable]:
        """One, or one for each column of poly or bs."""
        if bare := _BARE.fullmatch(token):
            return [self.column(bare[1] or bare[2])]
        name, parser = self._opened(token)
        try:
            variables = self._columns_of(name, parser.tree(), parser)
        except Senseless as problem:
            parser.fail(str(problem))
        if not variables[0].expr.needs():
            parser.fail("names no column. Write a column's name without quotes, or in `backticks`")
        return variables

    def _columns_of(self, name: str, node: ast.expr, parser: Parser) -> list[Variable]:
        match node:
            case ast.Call(ast.Name("s" | "te" as function), [_, *others]):
                is_surface = function == "te" or bool(others and not isinstance(others[0], ast.Constant))
                smooth = self._smooth(name, node, 1 + is_surface, parser)
                standing = Variable(name, smooth.inputs[0].expr)
                self.smooths[standing] = smooth
                return [standing]
            case ast.Call(ast.Name(function), [inner, *_]) if function in calls.COLUMN_CALLS:
                make, first = calls.COLUMN_CALLS[function]
                columns = make(node, self._number(inner, parser).expr, self.scope)
                return [Variable(f"{name}[{i}]", expr, whole=name) for i, expr in enumerate(columns, first)]
        return [self._call(name, node, parser)]

    def _inner(self, node: ast.expr, parser: Parser) -> Variable:
        """The variable that an argument would be as a term by itself."""
        name = re.sub(r"\bQ\('([^']*)'\)", r"`\1`", ast.unparse(node))
        bare = _BARE.fullmatch(name)
        return (
            self.column(bare[1] or bare[2])
            if bare and self.scope.find(bare[1] or bare[2])
            else self._call(name, node, parser)
        )

    def _number(self, node: ast.expr, parser: Parser) -> Variable:
        variable = self._inner(node, parser)
        if variable.categorical or not variable.expr.needs():
            raise Senseless(f"needs a numeric column, and {quoted(variable.name)} is none")
        return variable

    def _smooth(self, name: str, call: ast.Call, count: int, parser: Parser) -> SmoothCall:
        if not all(isinstance(each, ast.Constant) for each in call.args[count:]):
            raise Senseless("has too many columns. A curve has one, and a surface two. Name others, as in by=g")
        arguments = calls.Arguments(call, count, "k", "by")
        inputs = tuple(self._number(each, parser) for each in call.args[:count])
        by = self._inner(arguments["by"], parser) if "by" in arguments else None
        if len(set(inputs)) < count or any(type_of(each.expr) == "boolean" for each in inputs):
            raise Senseless("needs different numeric columns, of more than yes and no")
        if by and (count > 1 or not by.categorical):
            raise Senseless("must have one column and a category, as in s(x, by=g) or s(x, by=C(g))")
        return SmoothCall(name, inputs, by, calls.knot_count(arguments, count))

    def _opened(self, token: str) -> tuple[str, Parser]:
        text = token[1:-1] if token.startswith("{") and token.endswith("}") else token
        # R writes a power inside I() with ^.
        text = re.sub(rf"(`[^`]*`|{QUOTED})|\^", lambda match: match[1] or "**", text)
        return _term_name(text), Parser(self.scope, text, "--formula")

    def _typed(self, name: str, expr: Expr, categorical: bool) -> Variable:
        if categorical or type_of(expr) == "text":
            return category(name, expr, self.scope)
        return Variable(name, as_number(expr))

    def _call(self, name: str, node: ast.expr, parser: Parser) -> Variable:
        match node:
            case ast.Call(ast.Name("C" | "factor" | "relevel" as function), [inner, *arguments], keywords):
                variable = self._call(name, inner, parser) if isinstance(inner, ast.Call) else None
                if variable is None or not variable.categorical:
                    variable = category(name, parser.convert(inner), self.scope)
                choices = [(None, each) for each in arguments] + [(each.arg, each.value) for each in keywords]
                for keyword, value in choices:
                    variable = _chosen(variable, keyword or ("ref" if function == "relevel" else None), value, parser)
                if function == "relevel" and not choices:
                    parser.fail("names no level. Write it like relevel(g, ref='b')")
                return variable
            case ast.Call(ast.Name("cut"), [inner, *_]):
                bins = calls.cut(node, self._number(inner, parser).expr, self.scope)
                return Variable(name, bins.expr, categorical=True, order=bins.labels)
            case ast.Call(ast.Name("Q"), [ast.Constant(str(column))], []):
                return self._typed(name, self.scope[column], self.scope.resolve(column) in self._categorical)
        return self._typed(name, parser.convert(node), False)


def _chosen(variable: Variable, keyword: str | None, node: ast.expr, parser: Parser) -> Variable:
    """The category with what one argument of C, factor or relevel chooses."""

    def level(written: ast.expr) -> str:
        value = parser.convert(written)
        if value.op not in ("constant", "integer"):
            parser.fail("must give its levels as numbers, or as text in quotes")
        return variable.spelled(label_of(value.value))

    match keyword, node:
        case "ref", _:
            return replace(variable, baseline=level(node))
        case "levels" | None, ast.List(items) | ast.Tuple(items) | ast.Call(ast.Name("c"), items, []) if items:
            order = tuple(map(level, items))
            if len(set(order)) < len(order):
                parser.fail("lists a level twice")
            return replace(variable, order=order, listed=True)
        case "contrast" | None, ast.Name("Treatment") | ast.Call(ast.Name("Treatment"), [], []):
            return variable
        case "contrast" | None, (
            ast.Call(ast.Name("Treatment"), [reference], [])
            | ast.Call(ast.Name("Treatment"), [], [ast.keyword("reference", reference)])
        ):
            return replace(variable, baseline=level(reference))
    raise InputError(f"--formula: {quoted(variable.name)} is not a known coding. Write {_CATEGORY_CALLS}.")
