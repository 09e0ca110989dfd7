"""Online learning from Python, with River's method names."""

import functools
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
from lrpipe.online.entries import NO_OFFSETS, encode_example
from lrpipe.online.learner import Learner
from lrpipe.options.parsing import make_settings


class HasFitted(Protocol):
    @property
    def fitted(self) -> Fitted: ...


@functools.lru_cache(100_000, typed=True)
def _label(value: Any) -> str:
    return str(Levels.of(pl.Series([value])).labels[0])


class OnlineRegressor:
    """Linear regression that learns one example at a time, and follows drift.

    An example maps names to numbers, which need no scaling, or to strings, which are categories.
    A name may first appear at any time. An absent, None or NaN value is missing.

    `half_life` is the number of examples after which one counts half; by default 1,500, or 100 per term.
    `start` is a trained model to go on from. Otherwise `family` may be "binomial" or "poisson".
    """

    def __init__(
        self, half_life: float | None = None, start: HasFitted | None = None, family: str | None = None
    ) -> None:
        settings = make_settings({"half_life": half_life, "family": family})
        if start and family and family != start.fitted.design.family_name:
            raise InputError(
                f"The model to start from has --family {start.fitted.design.family_name}. Leave the option out."
            )
        self._use(learner_from(start.fitted, settings.retraining.half_life) if start else Learner(settings))
        self._learner.sources = list(getattr(start, "sources", ()))

    def _use(self, learner: Learner) -> None:
        self._learner = learner
        design = learner.design
        self._encoded = design is not None and not (
            design.where is None
            and design.offset is None
            and all(v.expr.column == v.name for v in design.variables)
            and all(len(f.variables) == 1 for f in design.factors)
        )
        self._categories = {name for name, label in learner.slots if label is not None}
        self._least, self._most = (max(-limits.MAGNITUDE, min(end, limits.MAGNITUDE)) for end in learner.family.bounds)
        self._count = -1  # of the names in the last example, if those were all numbers

    def predict_one(self, x: Mapping[Any, Any]) -> float:
        return self._step(x, math.nan)

    def learn_one(self, x: Mapping[Any, Any], y: Any) -> None:
        # A trained model's expression may turn a label or any number into its target.
        if (isinstance(y, str) or math.isfinite(y)) if self._encoded else self._least <= y <= self._most:
            self._step(x, y)
        elif abs(y) <= limits.MAGNITUDE:
            raise InputError(f"The target {y} is not {self._learner.family.support}.")
        else:
            raise InputError(f"The target {y} is not a finite number. Use predict_one for a row without one.")

    def _step(self, x: Mapping[Any, Any], y: float) -> float:
        learner = self._learner
        offsets = NO_OFFSETS
        try:  # the usual case: the same numeric features as last time
            if len(x) != self._count or not math.hypot(*(numbers := self._pick(x))) <= limits.MAGNITUDE:
                raise KeyError
            self._pack(self._buffer, 0, *numbers, y)
            values = self._values
            slots = self._slots
        except (KeyError, TypeError):
            values, slots, offsets = encode_example(learner, x, y) if self._encoded else (*self._encode(x, y), offsets)
        kernel = predict_and_learn.compiled or predict_and_learn
        return float(kernel(values, slots, offsets, learner.core_cells, learner.term_cells))

    def _encode(self, x: Mapping[Any, Any], y: float) -> tuple[Array, Array]:
        learner = self._learner
        values = []
        slots = []
        for key, value in x.items():
            name = str(key)
            label = None
            if isinstance(value, str) or name in self._categories:
                if (name, None) in learner.slots:
                    raise InputError(f"Feature {quoted(name)} is numeric, and {quoted(value)} is not a number.")
                label = MISSING if value is None or value != value else _label(value)
                value = 1.0
                if not math.isnan(y):
                    self._categories.add(name)
            elif value is not None and abs(value) > limits.MAGNITUDE:
                raise InputError(f"Feature {quoted(name)} is {value}, beyond ±{limits.MAGNITUDE:g}.")
            values.append(math.nan if value is None else value)
            create = y == y and values[-1] == values[-1] and (learner.design is None or label is not None)
            slots.append(learner.slot((name, label), create))
        arrays = np.array([[*values, y]], np.float64), np.array([slots], np.int64)
        if len(x) > 1 and min(slots) >= 0 and self._categories.isdisjoint(map(str, x)):
            self._pick: Callable[[Any], Any] = operator.itemgetter(*x)
            self._count = len(x)
            self._pack = struct.Struct(f"{len(x) + 1}d").pack_into
            self._values, self._slots = arrays
            self._buffer = self._values.data
        return arrays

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
        regressor._learner.sources = [storage.absolute(path)]
        return regressor

    def __getstate__(self) -> Learner:
        return self._learner

    __setstate__ = _use
