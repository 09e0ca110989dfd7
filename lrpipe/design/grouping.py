"""The variables that group rows and get no coefficients: absorbed effects and clusters."""

from collections.abc import Sequence

from lrpipe.design.design import Variable
from lrpipe.design.expression import Expr
from lrpipe.design.formula import absorbed_in
from lrpipe.design.scope import Scope
from lrpipe.design.variables import Variables, category
from lrpipe.errors import InputError, quoted
from lrpipe.options.groups import Columns

MOST_WAYS = 3


def _combination(parts: Sequence[Variable]) -> Variable:
    if len(parts) == 1:
        return parts[0]
    expr = Expr("^", tuple(part.expr for part in parts))
    return Variable("^".join(part.name for part in parts), expr, categorical=True, parts=tuple(parts))


def _named(text: str, scope: Scope) -> Variable:
    names = [text] if scope.find(text) else [name.strip() for name in text.split("^")]
    return _combination([category(name, scope[name], scope) for name in names])


def clusters_of(roles: Columns, scope: Scope) -> list[Variable]:
    if roles.cluster is None:
        return []
    texts = [roles.cluster] if scope.find(roles.cluster) else roles.cluster.split(",")
    clusters = list({each.expr: each for each in (_named(text.strip(), scope) for text in texts)}.values())
    if len(clusters) > MOST_WAYS:
        raise InputError(f"--cluster takes up to {MOST_WAYS} columns, and {quoted(roles.cluster)} has {len(clusters)}.")
    return clusters


def absorbed_of(roles: Columns, variables: Variables) -> tuple[Variable, ...]:
    """Those of the formula, and then those of the option."""

    def written(token: str) -> Variable:
        first, *others = variables.features(token)
        if others or first in variables.smooths:
            raise InputError(f"--formula cannot absorb {quoted(token)}, which has no levels. Put it before the |.")
        return first if first.categorical else category(first.name, variables.as_written(first), variables.scope)

    effects = [_combination([*map(written, tokens)]) for tokens in absorbed_in(roles.formula or "")]
    effects += [_named(text, variables.scope) for text in roles.absorb]
    return tuple({effect.expr: effect for effect in effects}.values())
