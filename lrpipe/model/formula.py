"""R-style formulas. formulaic only parses them; the expression language gives their terms meaning."""

import ast
import itertools
import math
import re
from typing import Any

from msgspec.structs import replace

from lrpipe.model.design import Variable
from lrpipe.model.language import Parser, Scope, as_category, as_number, kind_of
from lrpipe.runtime import limits
from lrpipe.runtime.errors import InputError, printable, quoted

Term = tuple[Variable, ...]


def parse_formula(
    formula: str, scope: Scope, others: list[str], categorical: set[str]
) -> tuple[Variable, list[Term], bool]:
    """The target, the terms in R's order, and whether there is an intercept. `.` stands for `others`."""
    target_terms, terms = _terms(formula, [])
    if len(target_terms) != 1 or len(target_terms[0].factors) != 1:
        raise InputError(f"--formula {quoted(formula)} needs one target before the ~. Use I() for arithmetic.")
    target = _variable(target_terms[0].factors[0], scope, set())
    target = Variable(target.name, as_number(target.expr))
    if "." in formula:
        used = {name for name, _ in target.expr.needs()} if target.name not in scope.columns else {target.name}
        terms = _terms(formula, [name for name in others if name not in used])[1]
    slopes = sorted((term for term in terms if str(term) != "1"), key=lambda term: len(term.factors))
    parsed = [tuple(_variable(factor, scope, categorical) for factor in term.factors) for term in slopes]
    return target, parsed, len(slopes) < len(terms)


def _terms(formula: str, dot: list[str]) -> tuple[list[Any], list[Any]]:
    from formulaic.errors import FormulaicError
    from formulaic.parser import DefaultFormulaParser

    if len(formula) > limits.FORMULA_CHARACTERS:
        raise InputError(f"--formula is over the limit of {limits.FORMULA_CHARACTERS:,} characters. Use `.`.")
    # R writes a power inside I() with ^. Between terms, formulaic takes ^ and ** alike.
    text = re.sub(r"(`[^`]*`|'[^']*'|\"[^\"]*\")|\^", lambda match: match[1] or "**", formula)
    parser = DefaultFormulaParser(feature_flags={"twosided"})
    context = {"__formulaic_variables_available__": dot}
    try:
        if _expansion(parser.get_ast(text, context=context), len(dot)) > max(limits.FORMULA_TERMS, 2 * len(dot)):
            raise InputError(f"--formula expands to over {limits.FORMULA_TERMS:,} terms, which is the limit.")
        parsed: Any = parser.get_terms(text, context=context)
        return list(parsed.lhs), list(parsed.rhs)
    except (FormulaicError, SyntaxError, RecursionError, MemoryError) as error:
        reason = printable(str(error).split("\n")[0][:150]).rstrip(".")
        raise InputError(f"--formula {quoted(formula)} cannot be parsed: {reason}.") from None
    except AttributeError:
        raise InputError(f'--formula {quoted(formula)} needs a target, as in "y ~ x + z".') from None


def _expansion(tree: Any, dot: int) -> float:
    """An upper bound on the terms of a syntax tree, found without expanding it."""
    total, summands = 0.0, [tree]
    while summands:
        node = summands.pop()
        symbol = node.operator.symbol if hasattr(node, "operator") else None
        if symbol is None or symbol == ".":
            total += max(dot, 1) if symbol else 1
        elif symbol in ("+", "-", "~"):
            summands += node.args
        elif symbol == "**":
            power = str(getattr(node.args[1], "token", "1"))
            total += min(max(_expansion(node.args[0], dot), 2), 1e6) ** min(int(power) if power.isdigit() else 1, 40)
        else:
            sizes = [_expansion(argument, dot) for argument in node.args]
            total += math.prod(sizes) + (0 if symbol == ":" else sum(sizes))
    return total


def _variable(factor: Any, scope: Scope, categorical: set[str]) -> Variable:
    name, forced = str(factor.expr), False
    if factor.eval_method.value == "lookup":
        expr, forced = scope[name], scope.resolve(name) in categorical
    elif factor.eval_method.value == "literal":
        raise InputError(f"--formula holds the constant {quoted(name)}. Put arithmetic inside I().")
    else:
        parser = Parser(scope, name, "--formula")
        node = parser.tree()
        match node:
            case ast.Call(ast.Name("C"), [inner], []):
                node, forced = inner, True
        expr = parser.convert(node)
    if forced or kind_of(expr) == "text":
        return Variable(name, as_category(expr), categorical=True)
    return Variable(name, as_number(expr))


def choose_contrasts(terms: list[Term], intercept: bool) -> list[Term]:
    """Mark the categories that drop their first level, so that no term repeats what earlier ones span.

    A term spans each subset of its categories. Those not yet spanned become pieces with every category
    reduced; then a piece absorbs one with a category less by giving that category all its levels.
    """
    spanned: set[tuple[frozenset[str], frozenset[str]]] = {(frozenset(), frozenset())} if intercept else set()
    coded: list[Term] = []
    for term in terms:
        numeric = frozenset(v.name for v in term if not v.categorical)
        names = [v.name for v in term if v.categorical]
        if len(names) > 8:
            raise InputError("--formula has an interaction of over 8 categories, which is the limit.")
        subsets = [each for size in range(len(names) + 1) for each in itertools.combinations(names, size)]
        pieces = [dict.fromkeys(each, True) for each in subsets if (numeric, frozenset(each)) not in spanned]
        spanned.update((numeric, frozenset(each)) for each in subsets)
        while pair := _absorbable(pieces):
            smaller, larger = pair
            larger.update(dict.fromkeys(larger.keys() - smaller.keys(), False))
            pieces.remove(smaller)
        for piece in pieces:
            kept = [v for v in term if not v.categorical or v.name in piece]
            coded.append(tuple(replace(v, reduced=piece.get(v.name, False)) for v in kept))
    return coded


def _absorbable(pieces: list[dict[str, bool]]) -> tuple[dict[str, bool], dict[str, bool]] | None:
    pairs = itertools.combinations(pieces, 2)
    return next(((a, b) for a, b in pairs if len(b) == len(a) + 1 and a.items() <= b.items()), None)
