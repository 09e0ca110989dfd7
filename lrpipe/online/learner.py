"""The state of online learning: its terms, its JSON, and its passage from and to a fitted model."""

import math

import msgspec
import numpy as np

from lrpipe.model.batch import Kind
from lrpipe.model.design import JOINER, Design, FactorTerm, Variable
from lrpipe.model.expression import Expr
from lrpipe.model.fitted import Fitted, Predictor, decode_stored
from lrpipe.model.terms import INTERCEPT
from lrpipe.numerics.arrays import Array
from lrpipe.online import kernel as k
from lrpipe.runtime import limits, paths
from lrpipe.runtime.errors import InputError
from lrpipe.runtime.settings import Settings

ONLINE_FORMAT, ONLINE_VERSION = "lrpipe-online-state", 1
TRUST_ROWS = 200  # a trained model counts as this many rows against what the stream shows

Key = tuple[str, str | None]  # a feature, and its level if it is a category


class Stored(msgspec.Struct, frozen=True, kw_only=True):
    format: str = ONLINE_FORMAT
    format_version: int = ONLINE_VERSION
    settings: Settings
    kinds: dict[str, Kind | None]
    design: Design | None
    keys: list[Key]
    core: bytes  # little-endian float64, as `kernel` lays it out
    terms: bytes


class Learner:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.kinds: dict[str, Kind | None] = {}  # of the stream's columns; None for one that is left out
        self.design: Design | None = None  # if a trained model's expressions make the features
        self.slots: dict[Key, int] = {}
        self.core, self.terms = k.new_core(settings.half_life or 0.0), np.zeros((16, 8))

    @property
    def rows(self) -> int:
        return int(self.core[k.HEAD, k.ROWS])

    def slot(self, key: Key, create: bool) -> int:
        """The key's row of `terms`, or -1. Past the limit on terms, new ones are ignored."""
        if create and key not in self.slots and len(self.slots) < limits.ONLINE_TERMS:
            if len(self.slots) == len(self.terms):
                self.terms = np.concatenate([self.terms, np.zeros_like(self.terms)])
            self.terms[len(self.slots), k.IS_NUMBER] = key[1] is None
            self.slots[key] = len(self.slots)
        return self.slots.get(key, -1)

    def _born(self) -> tuple[list[Key], Array]:
        """Terms in order of first use, which does not depend on how the stream was cut."""
        order = np.argsort(self.terms[:, k.BIRTH])[np.count_nonzero(self.terms[:, k.BIRTH] == 0) :]
        keys = list(self.slots)
        return [keys[i] for i in order], self.terms[order]

    def save(self, url: str) -> None:
        keys, terms = self._born()
        core = self.core.astype("<f8")
        core[k.PRESENT : k.HEAD] = 0
        stored = Stored(
            settings=self.settings,
            kinds=self.kinds,
            design=self.design,
            keys=keys,
            core=core.tobytes(),
            terms=terms.astype("<f8").tobytes(),
        )
        paths.replace(url, msgspec.json.encode(stored))

    @classmethod
    def decode(cls, content: bytes, place: str) -> "Learner":
        stored = decode_stored(content, Stored, ONLINE_FORMAT, ONLINE_VERSION, place)
        learner = cls(stored.settings)
        learner.kinds, learner.design = stored.kinds, stored.design
        for key in stored.keys:
            learner.slot(key, True)
        core, terms = np.frombuffer(stored.core, "<f8"), np.frombuffer(stored.terms, "<f8")
        if (core.size, terms.size) == (learner.core.size, 8 * len(learner.slots)):
            learner.core[:], learner.terms[: len(stored.keys)] = (
                core.reshape(-1, k.CAPACITY),
                terms.reshape(-1, 8),
            )
            columns = np.concatenate([learner.core[k.COMPANION], learner.terms[:, k.COLUMN]])
            if ((columns >= 0) & (columns < learner.core[k.HEAD, k.SIZE])).all() and learner.core[
                k.HEAD, k.SIZE
            ] <= k.CAPACITY:
                return learner
        raise InputError(f"{place} is damaged: its parts differ in size. Restore it, or start a new state.")

    @classmethod
    def starting_from(cls, model: Fitted, half_life: float | None) -> "Learner":
        """Starts with the coefficients of `model`. Only a slope for a level that it never saw starts at 0."""
        learner = cls(msgspec.structs.replace(model.settings, target=model.design.target.name, half_life=half_life))
        learner.design = msgspec.structs.replace(
            model.design.without("weights", "cluster", "split_by"), missing="impute"
        )
        p, basis, core = model.predictor, model.linear.basis, learner.core

        def believe(column: int, effect: float, variance: float) -> None:
            core[k.TARGET, column], core[k.FIRST, column], core[k.PIVOT, column] = (
                effect,
                variance,
                TRUST_ROWS * variance,
            )

        def add(key: Key, value: float, effect: float, variance: float) -> Array:
            slot = learner.slot(key, True)
            term: Array = learner.terms[slot]
            k.add_term(core, term, value)
            if term[k.COLUMN]:
                believe(int(term[k.COLUMN]), effect, variance)
            else:
                term[k.EFFECT], term[k.INFORMATION] = effect, 10 + TRUST_ROWS * variance
            return term

        constant = p.theta[0] + p.shift[-1]
        for j, number in enumerate(model.design.numbers):
            term = add((number.name, None), p.shift[j], p.theta[1 + j], p.spread[1 + j] ** 2)
            term[k.LOW], term[k.HIGH], column = p.low[j], p.high[j], int(term[k.COLUMN])
            constant -= 0 if column else p.theta[1 + j] * p.shift[j]
            if column and (indicator := basis.indicators[j]) >= 0 and core[k.HEAD, k.SIZE] < k.CAPACITY:
                k.add_companion(core, column, 1.0)
                believe(int(core[k.COMPANION, column]), p.theta[indicator], p.spread[indicator] ** 2)
        for f, factor in enumerate(model.design.factors):
            common = p.unseen[f] if factor.scale is None else 0.0  # so that a new level gets the mean effect
            constant += common
            for label, column in zip(p.labels[f], range(basis.starts[f], basis.starts[f + 1])):
                add((factor.name, label), 1.0, p.theta[column] - common, p.spread[column] ** 2)
        believe(0, constant, 1.0)
        core[k.HEAD, k.ROWS], core[k.HEAD, [k.NOISE, k.ERROR]] = TRUST_ROWS, model.rmse**2
        return learner

    def _plain_design(self, keys: list[Key]) -> Design:
        numbers = [name for name, label in keys if label is None]
        categories = dict.fromkeys(name for name, label in keys if label is not None)
        variables = (Variable(name, Expr("text", value=name), categorical=True) for name in categories)
        target = self.settings.target or "y"
        return Design(
            Variable(target, Expr("number", value=target)),
            tuple(Variable(name, Expr("number", value=name), i) for i, name in enumerate(numbers)),
            tuple(FactorTerm((variable,), i) for i, variable in enumerate(variables, len(numbers))),
        )

    def to_fitted(self) -> Fitted:
        """The current coefficients as an ordinary model."""
        from scipy.linalg import solve_triangular

        core, size = self.core, int(self.core[k.HEAD, k.SIZE])
        beta = solve_triangular(core[:size, :size], core[k.TARGET, :size], unit_diagonal=True)
        keys, terms = self._born()
        design, by_key = self.design or self._plain_design(keys), dict(zip(keys, terms))
        columns = terms[:, k.COLUMN].astype(int)
        effects = dict(zip(keys, np.where(columns > 0, beta[columns], terms[:, k.EFFECT]).tolist()))
        constant, shifts, gaps = beta[0], [], {}
        for j, number in enumerate(design.numbers):
            term = by_key[number.name, None]
            column = int(term[k.COLUMN])
            mean = core[k.ABSENT, column] if column else 0.0
            shifts.append(float(term[k.SHIFT] + mean))
            constant += effects[number.name, None] * mean
            if companion := int(core[k.COMPANION, column]):
                constant += beta[companion] * (1 - core[k.ABSENT, companion])
                gaps[j] = float(beta[companion] * (2 * core[k.ABSENT, companion] - 1))
        labels = [[label for name, label in keys if name == f.name and label is not None] for f in design.factors]
        slopes = {number.name: effects[number.name, None] for number in design.numbers}
        others = {f"{design.numbers[j].name}[missing]": effect for j, effect in gaps.items()}
        for factor, levels in zip(design.factors, labels):
            others |= {f"{factor.name}[{label.replace(JOINER, ':')}]": effects[factor.name, label] for label in levels}
        theta = [float(constant), *slopes.values(), -1.0, *others.values()]
        low, high = ([float(by_key[name, None][end]) for name in slopes] + [0.0] for end in (k.LOW, k.HIGH))
        blank = [0.0] * len(theta)
        return Fitted(
            coefficients={
                INTERCEPT: float(constant - np.dot(shifts, list(slopes.values()))),
                **slopes,
                **others,
            },
            rows=self.rows,
            solver="online",
            rmse=math.sqrt(core[k.HEAD, k.ERROR]),
            settings=self.settings,
            design=design,
            columns=[i for i in range(len(theta)) if i != 1 + len(slopes)],
            predictor=Predictor(
                [*shifts, 0.0], list(gaps), labels, theta, [0.0] * len(labels), low, high, blank, blank
            ),
        )
