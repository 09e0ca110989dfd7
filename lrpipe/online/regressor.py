"""Online learning from Python, with River's method names."""

import math
import operator
import os
import struct
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
import polars as pl

from lrpipe import limits
from lrpipe.arrays import Array
from lrpipe.compute import storage
from lrpipe.design.batch import MISSING, Levels
from lrpipe.errors import InputError, quoted
from lrpipe.kernels.rls import predict_and_learn
from lrpipe.model.fitted import Fitted
from lrpipe.online.convert import learner_from, model_of
from lrpipe.online.entries import encode_example
from lrpipe.online.learner import Learner
from lrpipe.options.parsing import make_settings


class HasFitted(Protocol):
    @property
    def fitted(self) -> Fitted: ...


class OnlineRegressor:
    """Linear regression that learns one example at a time, and follows drift.

    An example maps names to numbers, which need no scaling, or to strings, which are categories.
    A name may first appear at any time. An absent, None or NaN value is missing.

    `half_life` is the number of examples after which one counts half; by default 1,500, or 100 per term.
    `start` is a trained model to go on from.
    """

    def __init__(self, half_life: float | None = None, start: HasFitted | None = None) -> None:
        settings = make_settings({"half_life": half_life})
        self._use(learner_from(start.fitted, settings.retraining.half_life) if start else Learner(settings))

    def _use(self, learner: Learner) -> None:
        self._learner, design = learner, learner.design
        self._encoded = design is not None and not (
            design.where is None
            and all(v.expr.column == v.name for v in design.variables)
            and all(len(f.variables) == 1 for f in design.factors)
        )
        self._labels: dict[Any, str] = {}
        self._categories = {name for name, label in learner.slots if label is not None}
        self._count = -1  # of the names in the last example, if those were all numbers

    def predict_one(self, x: Mapping[Any, Any]) -> float:
        return self._step(x, math.nan)

    def learn_one(self, x: Mapping[Any, Any], y: float) -> None:
        if not abs(y) <= limits.MAGNITUDE:
            raise InputError(f"The target {y} is not a finite number. Use predict_one for a row without one.")
        self._step(x, y)

    def _step(self, x: Mapping[Any, Any], y: float) -> float:
        learner = self._learner
        try:  # the usual case: the same numeric features as last time
            if len(x) != self._count or not math.hypot(*(numbers := self._pick(x))) <= limits.MAGNITUDE:
                raise KeyError
            self._pack(self._buffer, 0, *numbers, y)
            values, slots = self._values, self._slots
        except (KeyError, TypeError):
            values, slots = encode_example(learner, x, y) if self._encoded else self._encode(x, y)
        return float((predict_and_learn.compiled or predict_and_learn)(values, slots, learner.core, learner.terms))

    def _encode(self, x: Mapping[Any, Any], y: float) -> tuple[Array, Array]:
        learner, values, slots, numeric = self._learner, [], [], len(x) > 1
        for key, value in x.items():
            name, label = str(key), None
            if isinstance(value, str) or name in self._categories:
                if (name, None) in learner.slots:
                    raise InputError(f"Feature {quoted(name)} is numeric, and {quoted(value)} is not a number.")
                label, value, numeric = self._label(value), 1.0, False
                if not math.isnan(y):
                    self._categories.add(name)
            elif value is not None and abs(value) > limits.MAGNITUDE:
                raise InputError(f"Feature {quoted(name)} is {value}, beyond ±{limits.MAGNITUDE:g}.")
            values.append(math.nan if value is None else value)
            present = values[-1] == values[-1]
            slots.append(
                learner.slot((name, label), y == y and present and (learner.design is None or label is not None))
            )
        arrays = np.array([[*values, y]], np.float64), np.array([slots], np.int64)
        if numeric and min(slots) >= 0:
            self._pick: Callable[[Any], Any] = operator.itemgetter(*x)
            self._count, self._pack = len(x), struct.Struct(f"{len(x) + 1}d").pack_into
            self._values, self._slots = arrays
            self._buffer = self._values.data
        return arrays

    def _label(self, value: Any) -> str:
        if value is None or value != value:
            return MISSING
        if value not in self._labels:
            if len(self._labels) > 100_000:
                self._labels.clear()
            self._labels[value] = Levels.of(pl.Series([value])).labels[0]
        return self._labels[value]

    @property
    def coefficients(self) -> dict[str, float]:
        """By term, in the features' own units."""
        return model_of(self._learner).coefficients

    def save(self, path: str | os.PathLike[str]) -> None:
        self._learner.save(storage.absolute(path))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "OnlineRegressor":
        regressor = cls()
        regressor._use(Learner.decode(storage.read(storage.absolute(path)), os.fspath(path)))
        return regressor

    def __getstate__(self) -> Learner:
        return self._learner

    def __setstate__(self, learner: Learner) -> None:
        self._use(learner)
