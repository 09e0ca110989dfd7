"""From a fitted model to the state of online learning, and back."""

import math
from typing import Any

import msgspec
import numpy as np
from scipy.linalg import solve_triangular

from lrpipe.design.design import JOINER, Design, FactorTerm, Variable
from lrpipe.design.expression import Expr
from lrpipe.design.terms import INTERCEPT
from lrpipe.errors import InputError
from lrpipe.kernels import rls
from lrpipe.model.fitted import Fitted, Predictor
from lrpipe.online.learner import Key, Learner

TRUST_ROWS = 200  # a trained model counts as this many rows against what the stream shows
DOUBTED = 1e-3  # and as this share of that for a separated level, which one event disproves


def learner_from(model: Fitted, half_life: float | str | None) -> Learner:
    """Starts with the coefficients of `model`. Only a slope for a level that it never saw starts at 0."""
    if model.absorption:
        raise InputError("A stream cannot start from a model with absorbed effects. Fit them as categories instead.")
    if model.smooths:
        raise InputError("A stream cannot start from a model with smooths. Fit it with bs(x, df=6) in their place.")
    learner = Learner(model.settings.changed(target=model.design.target.name, half_life=half_life))
    learner.design = msgspec.structs.replace(model.design.for_prediction(), where=model.design.where, missing="impute")
    learner.notation = model.design.notation
    core = learner.core
    trained = model.predictor
    basis = model.linear.basis
    family = model.family
    mean = trained.centres[basis.layout.target]
    information = float(family.terms(np.array([mean]), np.array([family.predictor(mean)])).information[0])
    trust = TRUST_ROWS * information if family.link == "identity" else TRUST_ROWS * max(information, 0.25)

    def believe(column: int, effect: float, variance: float) -> None:
        core["right"][column] = effect
        core["first_square"][column] = variance
        core["pivot"][column] = trust * variance

    def add(key: Key, value: float, effect: float, variance: float) -> Any:
        slot = learner.slot(key, True)
        term = learner.terms[slot]
        rls.add_term(core, term, value)
        if term["column"]:
            believe(int(term["column"]), effect, variance)
        else:
            term["effect"] = effect
            term["information"] = 10 + trust * variance
        return term

    constant = trained.theta[0] + basis.target_shift
    for j, number in enumerate(model.design.numeric):
        term = add((number.name, None), trained.shift[j], trained.theta[1 + j], trained.spread[1 + j] ** 2)
        term["low"] = trained.low[j]
        term["high"] = trained.high[j]
        if not (column := int(term["column"])):
            constant -= trained.theta[1 + j] * trained.shift[j]
        elif (indicator := basis.indicators[j]) >= 0 and core["size"] < rls.CAPACITY:
            rls.add_indicator(core, column, 1.0)
            believe(int(core["indicator"][column]), trained.theta[indicator], trained.spread[indicator] ** 2)
    for f, factor in enumerate(model.design.factors):
        common = trained.unseen[f] if factor.multiplier is None else 0.0  # so that a new level gets the mean effect
        constant += common
        for column, label in enumerate(trained.labels[f], basis.starts[f]):
            variance = trained.spread[column] ** 2 * (DOUBTED if column in model.certain else 1)
            add((factor.name, label), 1.0, trained.theta[column] - common, variance)
    believe(0, constant, 1.0)
    core["rows"] = TRUST_ROWS
    core["noise"] = family.root_deviance(model.score) ** 2
    core["mse"] = model.rmse**2
    core["target_mean"] = mean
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
        family_name=learner.settings.columns.family,
    )


def _null_predictor(design: Design, mean: float) -> float | None:
    low, high = design.family.bounds
    return design.family.predictor(mean) if low < mean < high else None


def model_of(learner: Learner) -> Fitted:
    """The current coefficients as an ordinary model."""
    core = learner.core
    size = int(core["size"])
    beta = solve_triangular(core["upper"][:size, :size], core["right"][:size], unit_diagonal=True)
    keys, terms = learner.born()
    design = msgspec.structs.replace(learner.design or _plain_design(learner, keys), notation=learner.notation)
    columns = terms["column"].astype(int)
    effects = dict(zip(keys, np.where(columns > 0, beta[columns], terms["effect"]).tolist()))
    by_key = dict(zip(keys, terms))
    constant = beta[0]
    shifts = []
    if_missing = {}
    for j, number in enumerate(design.numeric):
        term = by_key[number.name, None]
        column = int(term["column"])
        mean = core["fill"][column] if column else 0.0
        shifts.append(float(term["shift"] + mean))
        constant += effects[number.name, None] * mean
        if indicator := int(core["indicator"][column]):
            constant += beta[indicator] * (1 - core["fill"][indicator])
            if_missing[j] = float(beta[indicator] * (2 * core["fill"][indicator] - 1))
    labels = [[label for name, label in keys if name == f.name and label is not None] for f in design.factors]
    slopes = {number.name: effects[number.name, None] for number in design.numeric}
    others = {f"{design.numeric[j].name}[missing]": effect for j, effect in if_missing.items()}
    for factor, levels in zip(design.factors, labels):
        others |= {f"{factor.name}[{label.replace(JOINER, ':')}]": effects[factor.name, label] for label in levels}
    target_mean = float(core["target_mean"])
    target_shift = target_mean if design.is_least_squares else 0.0
    theta = [float(constant) - target_shift, *slopes.values(), -1.0, *others.values()]
    low, high = ([float(by_key[name, None][end]) for name in slopes] + [0.0] for end in ("low", "high"))
    blank = [0.0] * len(theta)
    means = blank.copy()
    means[1 + len(slopes)] = target_mean - target_shift
    return Fitted(
        coefficients={INTERCEPT: float(constant - np.dot(shifts, list(slopes.values()))), **slopes, **others},
        rows=learner.rows,
        solver="online",
        rmse=math.sqrt(core["mse"]),
        null_predictor=None if design.offset or design.is_least_squares else _null_predictor(design, target_mean),
        options=learner.settings.options(),
        design=design,
        columns=[i for i in range(len(theta)) if i != 1 + len(slopes)],
        predictor=Predictor(
            [*shifts, target_shift], list(if_missing), labels, theta, [0.0] * len(labels), low, high, means, blank
        ),
    )
