"""R-style formulas: their syntax, and the algebra that expands them into terms."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NoReturn

from lrpipe import limits
from lrpipe.design.design import Variable
from lrpipe.design.language import QUOTED
from lrpipe.design.variables import Variables
from lrpipe.errors import InputError, quoted

Term = tuple[Variable, ...]  # the intercept has no variables

_OPERATOR = re.compile(r"%in%|\*\*|[-+*/:^~()|]")
_NAME = re.compile(r"`[^`]+`|[\w.\u0300-\u036f]+")
_WITHIN_CALL = re.compile(rf"{QUOTED}|`[^`]*`|[(){{}}]")


@dataclass(frozen=True)
class Formula:
    target: Variable
    terms: list[Term]  # in R's order: main effects first, then interactions by their size
    intercept: bool
    offsets: Sequence[Variable] = ()


def _fail(formula: str, problem: str) -> NoReturn:
    raise InputError(f"--formula {quoted(formula)} {problem}.")


def _tokens(formula: str) -> Iterator[str]:
    """Operators and variables. A call with all its arguments is one token, and so is anything in braces."""
    if len(formula) > limits.FORMULA_CHARACTERS:
        raise InputError(f"--formula is over the limit of {limits.FORMULA_CHARACTERS:,} characters. Use `.`.")
    rest = formula.strip()
    while rest:
        operator = _OPERATOR.match(rest)
        end = operator.end() if operator else _variable_end(formula, rest)
        yield rest[:end]
        rest = rest[end:].lstrip()


def _variable_end(formula: str, text: str) -> int:
    end = 0
    while True:
        if name := _NAME.match(text, end):
            end = name.end()
        elif text[end:].lstrip().startswith(("(", "{")):
            end = _bracket_end(formula, text, end)
        elif end:
            return end
        else:
            _fail(
                formula, f"holds {quoted(text[0])}. Put arithmetic and tests inside I(), and odd names in `backticks`"
            )


def _bracket_end(formula: str, text: str, start: int) -> int:
    depth = 0
    for match in _WITHIN_CALL.finditer(text, start):
        depth += (match[0] in "({") - (match[0] in ")}")
        if not depth:
            return match.end()
    _fail(formula, "has a bracket that never closes")


def has_dot(formula: str) -> bool:
    """Whether it holds `.`, which stands for all other columns."""
    return "." in _tokens(formula)


def absorbed_in(formula: str) -> list[list[str]]:
    """The effects after a `|`, each as the variables that it combines."""
    tokens = list(_tokens(formula))
    if "|" not in tokens:
        return []
    names, joints = (tokens[tokens.index("|") + i :: 2] for i in (1, 2))
    if len(names) != len(joints) + 1 or set(joints) - {"+", "^"} or any(map(_OPERATOR.fullmatch, names)):
        _fail(formula, "must list the effects to absorb after one |, as in y ~ x | a + b^c. Put a test inside I()")
    effects = [[names[0]]]
    for joint, name in zip(joints, names[1:]):
        effects += [[]] * (joint == "+")
        effects[-1].append(name)
    return effects


def parse_formula(formula: str, variables: Variables, others: list[str]) -> Formula:
    """`.` stands for the columns in `others`, less those that the target is made of."""
    tokens = list(itertools.takewhile(lambda token: token != "|", _tokens(formula)))
    if tokens.count("~") != 1 or tokens[0] == "~":
        _fail(formula, 'needs a target and one ~, as in "y ~ x + z"')
    left = [token for token in tokens[: tokens.index("~")] if token not in "()"]
    if len(left) != 1 or _OPERATOR.fullmatch(left[0]):
        _fail(formula, "needs one target before the ~. Put arithmetic inside I(), as in I(y - z)")
    target = variables.target(left[0])
    dot = [name for name in others if name not in variables.sources(target)]
    right, offsets = _without_offsets(formula, tokens[tokens.index("~") + 1 :])
    added = [Variable(text, variables.target(f"I({text})").expr) for text in offsets]
    dot = [name for name in dot if not any(name in variables.sources(offset) for offset in added)]
    terms = _Expansion(formula, right, variables, dot).terms()
    if any(variable.expr == target.expr for term in terms for variable in term):
        _fail(formula, f"has its target {quoted(target.name)} after the ~ too. Take it out there")
    return Formula(target, sorted(filter(None, terms), key=len), () in terms, added)


def _without_offsets(formula: str, tokens: list[str]) -> tuple[list[str], list[str]]:
    """The other tokens, and the expressions of the offsets."""
    others: list[str] = []
    offsets = []
    for before, token, after in zip(["+", *tokens], tokens, [*tokens[1:], "+"]):
        if not re.match(r"offset\s*\(", token):
            others.append(token)
        elif before == "+" and after in ("+", "-") and others.count("(") == others.count(")"):
            offsets.append(token.partition("(")[2].removesuffix(")"))
            others = others[:-1]
        else:
            _fail(formula, "must add its offset as a term by itself, as in y ~ x + offset(log(n))")
    return others, offsets


def _key(term: Term) -> frozenset[Variable]:
    return frozenset(term)


def _distinct(terms: Iterable[Term]) -> list[Term]:
    found: dict[frozenset[Variable], Term] = {}
    for term in terms:
        found.setdefault(_key(term), term)
    return list(found.values())


def _name(term: Term) -> str:
    return ":".join(variable.name for variable in term)


class _Expansion:
    """Reads the right-hand side by recursive descent. From loosest to tightest: + -, then * / %in%, then :, then ^."""

    def __init__(self, formula: str, tokens: list[str], variables: Variables, dot: list[str]) -> None:
        self._formula = formula
        self._left = tokens[::-1]
        self._variables = variables
        self._dot = dot
        self._most_terms = max(limits.FORMULA_TERMS, 2 * len(dot))
        self._depth = 0

    def terms(self) -> list[Term]:
        terms: list[Term] = self._sum([()]) if self._left else [()]
        if self._left:
            _fail(self._formula, f"lacks a + before {quoted(self._left[-1])}. Put names with spaces in `backticks`")
        return terms

    def _take(self, *wanted: str) -> str | None:
        return self._left.pop() if self._left and self._left[-1] in wanted else None

    def _sum(self, terms: list[Term]) -> list[Term]:
        sign = self._take("+", "-") or "+"
        while sign:
            while repeated := self._take("+", "-"):
                sign = "+" if sign == repeated else "-"
            if self._take("0"):
                self._refuse_within_brackets()
                terms = [term for term in terms if term] if sign == "+" else _distinct([(), *terms])
            elif sign == "+":
                terms = self._limited(_distinct([*terms, *self._product()]))
            else:
                terms = self._without(terms, self._product())
            sign = self._take("+", "-") or ""
        return terms

    def _refuse_within_brackets(self) -> None:
        if self._depth:
            _fail(self._formula, "removes the intercept inside brackets. Put the - 1 at the end")

    def _without(self, terms: list[Term], removed: list[Term]) -> list[Term]:
        present = set(map(_key, terms))
        for term in removed:
            if not term:
                self._refuse_within_brackets()
            elif _key(term) not in present and not self._passed_over(term):
                _fail(
                    self._formula,
                    f"removes {quoted(_name(term))}, which is not among the terms before it. "
                    "To subtract one column from another, use I()",
                )
        gone = set(map(_key, removed))
        return [term for term in terms if _key(term) not in gone]

    def _passed_over(self, term: Term) -> bool:
        """Whether it is a column that `.` has left out already."""
        return len(term) == 1 and has_dot(self._formula) and self._variables.is_column(term[0])

    def _product(self) -> list[Term]:
        terms = self._interaction()
        while op := self._take("*", "/", "%in%"):
            others = self._interaction()
            if op == "*":
                terms = _distinct([*terms, *others, *self._crossed(terms, others)])
            elif op == "/":
                terms = _distinct([*terms, *self._crossed([_merged(terms)], others)])
            else:
                terms = self._crossed(terms, [_merged(others)])
        return terms

    def _interaction(self) -> list[Term]:
        terms = self._power()
        while self._take(":"):
            terms = self._crossed(terms, self._power())
        return terms

    def _crossed(self, terms: list[Term], others: list[Term]) -> list[Term]:
        if len(terms) == 1 and terms == others and len(terms[0]) == 1:
            self._remark_on_power(terms, 2)
        if len(terms) * len(others) > 4 * self._most_terms:
            self._too_many()
        crossed = _distinct(map(_merged, itertools.product(terms, others)))
        return self._limited([term for term in crossed if len({v.whole or v for v in term}) == len(term)])

    def _power(self) -> list[Term]:
        base = self._operand()
        if not self._take("^", "**"):
            return base
        exponent = self._left.pop() if self._left else ""
        if not re.fullmatch(r"[1-9][0-9]?", exponent):
            _fail(self._formula, "needs a small whole number after ^. Put arithmetic inside I()")
        if len(base) == 1:
            self._remark_on_power(base, int(exponent))
            return base
        terms = base
        for _ in range(min(int(exponent), len(base)) - 1):
            terms = self._crossed(terms, base)
        return terms

    def _remark_on_power(self, base: list[Term], exponent: int) -> None:
        name = _name(base[0])
        remark = f"In a formula, {name} crossed with itself is just {name}."
        if len(base[0]) == 1 and not base[0][0].categorical:
            remark += f" For its power, write I({name if name.isidentifier() else f'`{name}`'} ** {exponent})."
        self._variables.scope.remarks.append(remark)

    def _operand(self) -> list[Term]:
        if self._take("("):
            self._depth += 1
            if self._depth > limits.EXPRESSION_DEPTH:
                _fail(self._formula, f"is over the limit of {limits.EXPRESSION_DEPTH} brackets deep")
            terms = self._sum([])
            self._depth -= 1
            if not self._take(")"):
                _fail(self._formula, "lacks a + or a closing bracket")
            return terms
        if not self._left or _OPERATOR.fullmatch(self._left[-1]):
            _fail(self._formula, f"lacks a term {f'before {self._left[-1]}' if self._left else 'at its end'}")
        token = self._left.pop()
        if token == ".":
            return [(self._variables.column(name),) for name in self._dot]
        if token == "1":
            return [()]
        if re.fullmatch(r"[0-9.]+", token):
            _fail(self._formula, f"holds the constant {quoted(token)}. Put arithmetic inside I()")
        return [(variable,) for variable in self._variables.features(token)]

    def _limited(self, terms: list[Term]) -> list[Term]:
        if len(terms) > self._most_terms:
            self._too_many()
        return terms

    def _too_many(self) -> NoReturn:
        raise InputError(f"--formula expands to over {limits.FORMULA_TERMS:,} terms, which is the limit.")


def _merged(terms: Iterable[Term]) -> Term:
    return tuple(dict.fromkeys(variable for term in terms for variable in term))
