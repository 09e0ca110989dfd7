"""The design: which expressions make a model's numbers and factors. The first run fixes it."""

import functools
from collections.abc import Iterable
from typing import Literal

import msgspec
import xxhash

from lrpipe.arrays import Array
from lrpipe.design.batch import Need
from lrpipe.design.expression import Expr
from lrpipe.design.family import Family, Huber, Quantile, family_of
from lrpipe.design.notation import FALSE_WORDS, TRUE_WORDS, Notation
from lrpipe.design.scope import type_of
from lrpipe.linalg.block import Layout
from lrpipe.linalg.splines import NO_SPLINES, Splines
from lrpipe.options.groups import FamilyName, LossName

JOINER = "\x1f"  # between the levels in the label of an interaction
ABSENT = "missing"  # the last part of a label, for rows that lack the number that multiplies it


class Variable(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    expr: Expr
    position: int = 0  # of a numeric term among all terms
    categorical: bool = False
    reduced: bool = False  # an unpenalised fit leaves out this variable's first level
    baseline: str | None = None  # the level that comes first
    order: tuple[str, ...] = ()  # the levels that come next; any others follow in sorted order
    listed: bool = False  # whether the user gave `order` as all the levels that there are
    by_value: bool = False  # whether its levels are numbers, so that 0.5 and 0.50 are one
    truths: tuple[str, str] | None = None  # of a yes/no category, the labels of every word for false and for true
    parts: tuple["Variable", ...] = ()  # of a combination such as a^b, whose `expr` only lists their columns
    whole: str = ""  # the name of the term that it is one column of, such as poly(x, 2)

    def spelled(self, label: str) -> str:
        if self.truths and label.lower() in (*FALSE_WORDS, *TRUE_WORDS):
            return self.truths[label.lower() in TRUE_WORDS]
        return label


class FactorTerm(msgspec.Struct, frozen=True, omit_defaults=True):
    """A term with a coefficient per level: a category, or an interaction that holds one.

    A label joins the levels of the categorical variables. If there are numeric variables too, their
    product multiplies the level, and rows that lack it get levels of their own, marked by a last part.
    """

    variables: tuple[Variable, ...]
    position: int

    @property
    def name(self) -> str:
        return ":".join(variable.name for variable in self.variables)

    @property
    def categories(self) -> list[Variable]:
        return [variable for variable in self.variables if variable.categorical]

    @property
    def multiplier(self) -> Expr | None:
        numeric = [variable.expr for variable in self.variables if not variable.categorical]
        return product(numeric) if numeric else None


class Smooth(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    numbers: tuple[int, ...]  # its one or two inputs, among the numeric terms
    knots: int  # the most along each
    factor: int = -1  # that has a curve for each level
    optional: bool = False  # whether it was not asked for by name


def product(factors: list[Expr]) -> Expr:
    return functools.reduce(lambda a, b: Expr("*", (a, b)), factors)


class Design(msgspec.Struct, frozen=True, omit_defaults=True, dict=True):
    target: Variable
    numeric: tuple[Variable, ...] = msgspec.field(default=(), name="numbers")  # the terms that are one column each
    factors: tuple[FactorTerm, ...] = ()
    smooths: tuple[Smooth, ...] = ()
    splines: Splines = NO_SPLINES  # those of the smooths, once the rows have placed their knots
    derived: dict[str, Expr] = {}  # the derived columns that features are made of
    intercept: bool = True
    missing: Literal["impute", "drop", "error"] = "impute"
    where: Variable | None = None
    weights: Variable | None = None
    cluster: Variable | None = None
    more_clusters: tuple[Variable, ...] = ()  # of a second and a third way
    absorbed: tuple[Variable, ...] = ()
    split_by: Variable | None = None
    time: Variable | None = None  # a number that orders rows
    period: Variable | None = None  # in a backtest: that number, or the seconds on the model's clock
    offset: Variable | None = None
    family_name: FamilyName = msgspec.field(default="gaussian", name="family")
    power: float = 1.5
    loss: LossName = "squared"
    quantile: float = 0.5
    event: str | None = None  # the label that counts as 1, of a target that has two
    left_out: dict[str, str] = {}  # columns that the defaults passed over, and why
    code_like: tuple[str, ...] = ()  # numeric features that look like codes or identifiers
    remarks: tuple[str, ...] = ()  # what planning noticed about the columns and the options
    notation: Notation = Notation()
    # Only for the columns of an array, which the caller has made:
    precomputed: bool = False  # they may be powers and products, in float64
    underdetermined: bool = False  # there may be more of them than rows, and the last ones are then aliased

    @property
    def family(self) -> Family:
        losses: dict[str, Family] = {"huber": Huber(), "quantile": Quantile(self.quantile)}
        return losses.get(self.loss) or family_of(self.family_name, self.power)

    @property
    def is_least_squares(self) -> bool:
        """Whether the moments of the rows are all that a fit needs."""
        return self.family_name == "gaussian" and self.loss == "squared" and self.offset is None

    @property
    def is_one_pass(self) -> bool:
        """Whether those moments need no earlier look at the rows."""
        return self.is_least_squares and not self.smooths

    @functools.cached_property
    def digest(self) -> str:
        return xxhash.xxh32_hexdigest(msgspec.json.encode(self))

    @functools.cached_property
    def layout(self) -> Layout:
        scaled = tuple(factor.multiplier is not None for factor in self.factors)
        layout = Layout.of(len(self.numeric), scaled, bool(self.weights), len(self.clusters), bool(self.offset))
        layout = layout._replace(absorbed=len(self.absorbed))
        return layout._replace(period=layout.width) if self.period else layout

    @property
    def clusters(self) -> list[Variable]:
        return [self.cluster, *self.more_clusters] if self.cluster else []

    def with_splines(self, splines: Splines = NO_SPLINES) -> "Design":
        return msgspec.structs.replace(self, splines=splines)

    @property
    def smoothed(self) -> dict[int, str]:
        """By place, the numeric terms that are the straight part of a smooth, with its name."""
        splines = sorted(self.splines.each, key=lambda spline: (len(spline.margins), spline.factor))
        return {margin.number: spline.name for spline in reversed(splines) for margin in spline.margins}

    @property
    def pending(self) -> list[Expr]:
        """What must be summarised before any row can be encoded."""
        inputs = (node.args[0] for each in self.variables for node in each.expr.walk() if node.op == "pending")
        return [expr for expr in dict.fromkeys(inputs) if not expr.is_pending]

    @functools.cached_property
    def inner_numbers(self) -> dict[str, Expr]:
        """By name, the numeric columns that enter only through other terms."""
        inner = {}
        for variable in (
            each for each in self.inputs if each not in self.absorbed and each.expr.op not in ("text", "code")
        ):
            kinds = dict(variable.expr.needs())
            for name in self.sources(variable.expr):
                if name in self.derived and type_of(self.derived[name]) == "number":
                    inner[name] = self.derived[name]
                elif name not in self.derived and kinds[name] in ("number", "exact"):
                    inner[name] = Expr("number", value=name)
        terms = {number.expr.column or number.expr for number in self.numeric}
        return {name: expr for name, expr in inner.items() if (expr.column or expr) not in terms}

    def intercept_distances(self, shifts: Array) -> Array:
        """How far below its shift each number is where the intercept is taken: at 0, or at its smooth's centre."""
        distances = shifts.copy()
        centres = self.splines.centres
        for j in self.smoothed:
            distances[j] -= centres.get(j, shifts[j])
        return distances

    def sources(self, expr: Expr) -> list[str]:
        """The columns that it is made of, as the user named them: a derived one stands for its own sources."""
        if expr.column is not None:
            return [expr.column]
        if names := [name for name, derived in self.derived.items() if derived == expr]:
            return names[:1]
        below = (name for argument in expr.args for name in self.sources(argument))
        return list(dict.fromkeys(below))

    @property
    def features(self) -> list[Variable]:
        return [*self.numeric, *(variable for factor in self.factors for variable in factor.variables)]

    @property
    def inputs(self) -> list[Variable]:
        """What a prediction is made from."""
        return [*self.features, *filter(None, [self.offset]), *self.absorbed]

    @property
    def feature_names(self) -> list[str]:
        """Of the numeric terms, then the factors."""
        return [number.name for number in self.numeric] + [factor.name for factor in self.factors]

    @property
    def variables(self) -> list[Variable]:
        others = (self.where, self.weights, *self.clusters, self.split_by, self.time, self.period)
        return [self.target, *self.inputs, *filter(None, others)]

    @functools.cached_property
    def computed(self) -> int:
        """How many columns encoding makes, as opposed to passing them on."""
        return sum(v.expr.column is None for v in self.variables) + sum(len(f.variables) > 1 for f in self.factors)

    @property
    def has_interactions(self) -> bool:
        """Whether a category is crossed with anything."""
        return any(len(factor.variables) > 1 for factor in self.factors)

    @property
    def reads_clock(self) -> bool:
        """Whether the time zone matters to it."""
        return any(kind == "clock" for _, kind in needs_of(self.variables))

    def without(self, *roles: str) -> "Design":
        return msgspec.structs.replace(self, **dict.fromkeys(roles))

    def for_prediction(self) -> "Design":
        return self.without("where", "weights", "cluster", "split_by", "time", "period")

    @property
    def transformed(self) -> bool:
        """Whether the target is a function of a column, as in log(price), so that its scale differs."""
        return self.target.expr.column is None and self.target.name.endswith(")")


def needs_of(variables: Iterable[Variable]) -> tuple[Need, ...]:
    return tuple(dict.fromkeys(need for variable in variables for need in variable.expr.needs()))


def columns_of(variables: Iterable[Variable]) -> list[str]:
    return [name for name, _ in needs_of(variables)]
