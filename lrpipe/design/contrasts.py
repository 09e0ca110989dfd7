"""Which categories of a term drop their baseline, so that no term repeats what earlier ones span."""

import itertools
from collections.abc import Mapping

from msgspec.structs import replace

from lrpipe.design.design import Variable
from lrpipe.design.formula import Term
from lrpipe.errors import InputError

MOST_CATEGORIES = 8

Piece = dict[str, bool]  # the names of some categories, and whether each drops its baseline


def choose_contrasts(terms: list[Term], intercept: bool, booleans: Mapping[Variable, Variable]) -> list[Term]:
    """The terms as they are fitted.

    A term spans each subset of its categories. Those not yet spanned become pieces with every category
    reduced; then a piece absorbs one with a category less by giving that category all its levels.

    `booleans` gives yes/no variables as categories, which is how R codes them. One that comes out
    reduced is a single column of 0 and 1, so it stays the number that it was.
    """
    spanned: set[tuple[frozenset[str], frozenset[str]]] = {(frozenset(), frozenset())} if intercept else set()
    coded: list[Term] = []
    for term in terms:
        names = [v.name for v in term if v.categorical or v in booleans]
        numeric = frozenset(v.name for v in term if v.name not in names)
        if len(names) > MOST_CATEGORIES:
            raise InputError(f"--formula has an interaction of over {MOST_CATEGORIES} categories, which is the limit.")
        subsets = [each for size in range(len(names) + 1) for each in itertools.combinations(names, size)]
        pieces = [dict.fromkeys(each, True) for each in subsets if (numeric, frozenset(each)) not in spanned]
        spanned.update((numeric, frozenset(each)) for each in subsets)
        while pair := _absorbable(pieces):
            smaller, larger = pair
            larger.update(dict.fromkeys(larger.keys() - smaller.keys(), False))
            pieces.remove(smaller)
        for piece in pieces:
            kept = [v for v in term if v.name in numeric or v.name in piece]
            coded.append(tuple(_coded(v, piece, booleans) for v in kept))
    return coded


def _coded(variable: Variable, piece: Piece, booleans: Mapping[Variable, Variable]) -> Variable:
    if variable in booleans:
        return variable if piece[variable.name] else booleans[variable]
    return replace(variable, reduced=piece.get(variable.name, False))


def _absorbable(pieces: list[Piece]) -> tuple[Piece, Piece] | None:
    pairs = itertools.combinations(pieces, 2)
    return next(((a, b) for a, b in pairs if len(b) == len(a) + 1 and a.items() <= b.items()), None)
