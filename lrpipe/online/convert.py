"""From a fitted model to the state of online learning, and back."""

import math

import msgspec
import numpy as np
from scipy.linalg import solve_triangular

from lrpipe.arrays import Array
from lrpipe.design.design import JOINER, Design, FactorTerm, Variable
from lrpipe.design.expression import Expr
from lrpipe.design.terms import INTERCEPT
from lrpipe.kernels import rls as k
from lrpipe.model.fitted import Fitted, Predictor
from lrpipe.online.learner import Key, Learner

TRUST_ROWS = 200  # a trained model counts as this many rows against what the stream shows


def learner_from(model: Fitted, half_life: float | None) -> Learner:
    """Starts with the coefficients of `model`. Only a slope for a level that it never saw starts at 0."""
    learner = Learner(model.settings.changed(target=model.design.target.name, half_life=half_life))
    learner.design = msgspec.structs.replace(model.design.without("weights", "cluster", "split_by"), missing="impute")
    p, basis, core = model.predictor, model.linear.basis, learner.core

    def believe(column: int, effect: float, variance: float) -> None:
        core[[k.TARGET, k.FIRST, k.PIVOT], column] = effect, variance, TRUST_ROWS * variance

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
    for j, number in enumerate(model.design.numeric):
        term = add((number.name, None), p.shift[j], p.theta[1 + j], p.spread[1 + j] ** 2)
        term[k.LOW], term[k.HIGH], column = p.low[j], p.high[j], int(term[k.COLUMN])
        constant -= 0 if column else p.theta[1 + j] * p.shift[j]
        if column and (indicator := basis.indicators[j]) >= 0 and core[k.HEAD, k.SIZE] < k.CAPACITY:
            k.add_companion(core, column, 1.0)
            believe(int(core[k.COMPANION, column]), p.theta[indicator], p.spread[indicator] ** 2)
    for f, factor in enumerate(model.design.factors):
        common = p.unseen[f] if factor.multiplier is None else 0.0  # so that a new level gets the mean effect
        constant += common
        for label, column in zip(p.labels[f], range(basis.starts[f], basis.starts[f + 1])):
            add((factor.name, label), 1.0, p.theta[column] - common, p.spread[column] ** 2)
    believe(0, constant, 1.0)
    core[k.HEAD, k.ROWS], core[k.HEAD, [k.NOISE, k.ERROR]] = TRUST_ROWS, model.rmse**2
    core[k.HEAD, k.MEAN] = p.shift[-1]
    return learner


def _plain_design(learner: Learner, keys: list[Key]) -> Design:
    numbers = [name for name, label in keys if label is None]
    categories = dict.fromkeys(name for name, label in keys if label is not None)
    variables = (Variable(name, Expr("text", value=name), categorical=True) for name in categories)
    target = learner.settings.columns.target or "y"
    return Design(
        Variable(target, Expr("number", value=target)),
        tuple(Variable(name, Expr("number", value=name), i) for i, name in enumerate(numbers)),
        tuple(FactorTerm((variable,), i) for i, variable in enumerate(variables, len(numbers))),
    )


def model_of(learner: Learner) -> Fitted:
    """The current coefficients as an ordinary model."""
    core, size = learner.core, int(learner.core[k.HEAD, k.SIZE])
    beta = solve_triangular(core[:size, :size], core[k.TARGET, :size], unit_diagonal=True)
    keys, terms = learner.born()
    design, by_key = learner.design or _plain_design(learner, keys), dict(zip(keys, terms))
    columns = terms[:, k.COLUMN].astype(int)
    effects = dict(zip(keys, np.where(columns > 0, beta[columns], terms[:, k.EFFECT]).tolist()))
    constant, shifts, gaps = beta[0], [], {}
    for j, number in enumerate(design.numeric):
        term = by_key[number.name, None]
        column = int(term[k.COLUMN])
        mean = core[k.ABSENT, column] if column else 0.0
        shifts.append(float(term[k.SHIFT] + mean))
        constant += effects[number.name, None] * mean
        if companion := int(core[k.COMPANION, column]):
            constant += beta[companion] * (1 - core[k.ABSENT, companion])
            gaps[j] = float(beta[companion] * (2 * core[k.ABSENT, companion] - 1))
    labels = [[label for name, label in keys if name == f.name and label is not None] for f in design.factors]
    slopes = {number.name: effects[number.name, None] for number in design.numeric}
    others = {f"{design.numeric[j].name}[missing]": effect for j, effect in gaps.items()}
    for factor, levels in zip(design.factors, labels):
        others |= {f"{factor.name}[{label.replace(JOINER, ':')}]": effects[factor.name, label] for label in levels}
    target_mean = float(core[k.HEAD, k.MEAN])
    theta = [float(constant) - target_mean, *slopes.values(), -1.0, *others.values()]
    low, high = ([float(by_key[name, None][end]) for name in slopes] + [0.0] for end in (k.LOW, k.HIGH))
    blank = [0.0] * len(theta)
    return Fitted(
        coefficients={
            INTERCEPT: float(constant - np.dot(shifts, list(slopes.values()))),
            **slopes,
            **others,
        },
        rows=learner.rows,
        solver="online",
        rmse=math.sqrt(core[k.HEAD, k.ERROR]),
        options=learner.settings.options(),
        design=design,
        columns=[i for i in range(len(theta)) if i != 1 + len(slopes)],
        predictor=Predictor(
            [*shifts, target_mean], list(gaps), labels, theta, [0.0] * len(labels), low, high, blank, blank
        ),
    )
