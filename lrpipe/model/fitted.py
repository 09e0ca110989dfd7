"""The fitted model: plain data, stored as JSON."""

import contextlib
import functools
import math
from dataclasses import replace
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np
import polars as pl

from lrpipe.arrays import Array
from lrpipe.design.design import Design
from lrpipe.design.family import Family, Huber
from lrpipe.design.retransformation import Retransformation, Smearing, inverse_of
from lrpipe.errors import InputError
from lrpipe.linalg.absorbed import Effect
from lrpipe.linalg.basis import Basis
from lrpipe.linalg.labels import Labels
from lrpipe.linalg.linear import Linear
from lrpipe.model.unseen import Fallback, Margins
from lrpipe.options.groups import Penalty, Settings

S = TypeVar("S", bound=msgspec.Struct)

MODEL_FORMAT = "lrpipe-model"
MODEL_VERSION = 2


class Predictor(msgspec.Struct, frozen=True):
    """A `Linear` as JSON, with the range and spread of each number in training."""

    shift: list[float]
    imputed: list[int] = msgspec.field(name="gaps")  # the numbers that have an indicator for missing values
    labels: list[list[str]]
    theta: list[float]
    unseen: list[float]
    low: list[float]
    high: list[float]
    mean: list[float]  # of every column of the basis
    spread: list[float]  # likewise, the standard deviation
    margins: list[Margins] = []  # by factor. Without them, as in format version 1, every new label gets `unseen`
    effects: list[bytes] = []  # the absorbed ones, as `Effect` writes them

    @property
    def centres(self) -> Array:
        """(numbers,): the mean of each."""
        return np.add(self.shift, self.mean[1 : 1 + len(self.shift)])


class Inference(msgspec.Struct, frozen=True, kw_only=True):
    kind: Literal["classical", "robust", "clustered"]
    std_errors: list[float | None]  # by term; None if aliased
    df_model: int
    df_residual: int
    df_tests: int  # of t and F: one less than the clusters, if there are any
    normal: bool = False  # whether the dispersion is known, so that tests take the normal distribution instead
    residual_sd: float | None = None  # these three are those of least squares
    adjusted_r2: float | None = None
    f_statistic: float | None = None
    aic: float | None
    bic: float | None
    root: bytes  # little-endian float64 F, one row per column of the basis: var(fit at x) = ‖xᵀF‖²

    @property
    def freedom(self) -> float:
        return math.inf if self.normal else self.df_tests


class Absorption(msgspec.Struct, frozen=True):
    levels: dict[str, int]  # by absorbed effect, less those of singletons
    singletons: int  # rows
    weight: float  # of the other rows
    within_r2: float | None
    converged: bool


class Descent(msgspec.Struct, frozen=True):
    """How an iterative solver fared."""

    epochs: int
    converged: bool
    excess_cost: float | None  # as a share of the optimal cost, where the moments give it
    monitor_at: list[int]  # rows seen
    monitor_cost: list[float]
    finishing_steps: int = 0  # of conjugate gradient, after a stochastic solver had stalled


class PenaltyPath(msgspec.Struct, frozen=True):
    alphas: list[float]
    effects: dict[str, list[float]]  # standardised coefficients of the leading terms, by alpha
    nonzero: list[int]
    cv_cost: list[float] | None = None
    cv_spread: list[float] | None = None


class Fitted(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    format: str = MODEL_FORMAT
    format_version: int = MODEL_VERSION
    coefficients: dict[str, float]
    aliased: list[str] = []
    rows: int
    weight: float | None = None  # of all rows. Format version 1 lacks it
    dropped: dict[str, int] = {}  # rows, by reason
    missing: dict[str, int] = {}  # missing or undefined values, by feature
    solver: str
    alpha: float = 0.0
    r2: float | None = None
    rmse: float
    deviance: float | None = None  # these three are None for least squares
    null_deviance: float | None = None
    dispersion: float | None = None
    null_predictor: float | None = None  # the best constant, which is added to the offset
    scale: float | None = None  # Huber's
    separated: list[str] = []  # terms without a finite estimate
    certain: list[int] = []  # the columns of the basis that set the separated rows apart
    condition: float | None = None
    passes: int = 1  # over the rows, the one for the moments included
    importance: dict[str, float] = {}  # by feature, the rise in mean deviance if it is dropped
    feature_importance: dict[str, float] = {}  # by column of the data, the rise in the own score without it
    smooths: dict[str, float] = {}  # their effective degrees of freedom
    smooth_freedom: dict[int, float] = {}  # the same by column of the basis
    strengths: list[float] = []  # of their penalties
    smearing: Smearing | None = None  # if the target is transformed
    commonest: dict[str, str] = {}  # by category, the level with the most rows
    spans: dict[str, tuple[float, float, float]] = {}  # of numbers that are no terms: about the least, mean and most
    half_life: float | None = None  # the one that was used
    baselines: dict[str, str] = {}  # by category, the level that its terms are measured from
    uneven_noise: str = ""  # what the size of the residuals clearly depends on, if anything
    checks: list[str] = []
    absorption: Absorption | None = None
    inference: Inference | None = None
    descent: Descent | None = None
    path: PenaltyPath | None = None
    options: dict[str, Any] = msgspec.field(name="settings")
    design: Design
    columns: list[int]  # each term's column in the basis
    predictor: Predictor

    @functools.cached_property
    def settings(self) -> Settings:
        return Settings.of(self.options)

    @property
    def family(self) -> Family:
        return self.design.family if self.scale is None else Huber(self.scale)

    @property
    def retransformation(self) -> Retransformation | None:
        inverse = inverse_of(self.design)
        return Retransformation(inverse, self.smearing) if inverse and self.smearing else None

    @property
    def score(self) -> float:
        """In training, as its family measures it."""
        weight = self.weight or self.rows
        return self.rmse if self.deviance is None else self.family.score(self.deviance / weight)

    @property
    def penalty(self) -> Penalty:
        """With the alpha that was used."""
        return msgspec.structs.replace(self.settings.penalty, alpha=self.alpha)

    @functools.cached_property
    def linear(self) -> Linear:
        p = self.predictor
        layout = self.design.for_prediction().layout
        imputed = np.array(p.imputed, dtype=np.int64)
        basis = Basis(layout, np.array(p.shift), imputed, Labels.from_lists(p.labels), self.design.splines)
        sizes = (len(p.theta), len(p.shift), len(p.labels), len(p.unseen))
        # Kernels do not check their indices, so an edited file must not reach them.
        if sizes != (basis.size, layout.numeric, *[len(layout.multipliers)] * 2) or len(p.margins) not in (
            0,
            len(p.labels),
        ):
            raise InputError("The model file is damaged: its parts differ in size. Fit the model again.")
        linear = Linear(basis, np.array(p.theta), np.array(p.unseen), effects=self._effects())
        return replace(linear, fallback=Fallback(self.design, linear, p.margins)) if p.margins else linear

    def _effects(self) -> tuple[Effect, ...]:
        with contextlib.suppress(pl.exceptions.PolarsError, OSError):
            if len(self.predictor.effects) == len(self.design.absorbed):
                return tuple(map(Effect.from_bytes, self.predictor.effects))
        raise InputError("The model file is damaged: its absorbed effects cannot be read. Fit the model again.")

    @property
    def feature_ranges(self) -> Array:
        """(2, features): the least and the greatest value of each in training."""
        return np.array([self.predictor.low, self.predictor.high])[:, : self.design.layout.features]

    @property
    def std_errors(self) -> dict[str, float | None] | None:
        return dict(zip(self.coefficients, self.inference.std_errors)) if self.inference else None

    def centred_coefficients(self) -> Array:
        """By term, with each level measured from its category's average, so that a rare baseline distorts nothing."""
        linear = self.linear
        plain = np.array(linear.basis.layout.multipliers) < 0
        averages = np.repeat([0.0, *linear.unseen * plain], [linear.basis.dense, *linear.basis.labels.sizes])
        centred: Array = (linear.theta - averages)[np.array(self.columns, int)]
        return centred

    def covariance_root(self) -> Array:
        if self.inference is None:
            raise InputError(
                "This model has no standard errors, so it gives no intervals or tests. "
                "Fit it with --solver exact, without --alpha or --half-life."
            )
        return np.frombuffer(self.inference.root, "<f8").reshape(len(self.predictor.theta), -1)

    def overview(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "rows": self.rows,
            "rows_dropped": sum(self.dropped.values()),
            "dropped": self.dropped,
            "missing": self.missing,
            "left_out": self.design.left_out,
            "target": self.design.target.name,
            "family": self.design.family_name,
            "loss": self.design.loss,
            "quantile": self.design.quantile if self.design.loss == "quantile" else None,
            "event": self.design.event,
            "solver": self.solver,
            "coefficients": self.coefficients,
            "std_errors": self.std_errors,
            "aliased": self.aliased,
            "baselines": self.baselines,
            "r2": self.r2,
            "rmse": self.rmse,
            **{name: getattr(self, name) for name in ("deviance", "null_deviance", "dispersion", "scale", "separated")},
            "alpha": self.alpha,
            "epochs": self.descent and self.descent.epochs,
            "converged": all(each.converged for each in (self.descent, self.absorption) if each),
            "absorbed": self.absorption.levels if self.absorption else {},
            "singletons": self.absorption.singletons if self.absorption else 0,
            "within_r2": self.absorption and self.absorption.within_r2,
            "excess_cost": self.descent and self.descent.excess_cost,
            "passes": self.passes,
            "condition": self.condition,
            **{name: getattr(self.inference, name, None) for name in ("adjusted_r2", "f_statistic", "aic", "bic")},
            "importance": self.importance,
            "feature_importance": self.feature_importance,
            "smooths": self.smooths,
            "half_life": self.half_life,
            "checks": self.checks,
            "path": self.path,
        }


class _Stamp(msgspec.Struct):
    format: str = ""
    format_version: int = 0


def format_of(content: bytes) -> str:
    try:
        return msgspec.json.decode(content, type=_Stamp).format
    except msgspec.DecodeError:
        return ""


def decode_stored(content: bytes, kind: type[S], name: str, version: int, place: str) -> S:
    """Read one of our JSON formats. A newer version is refused before anything else is looked at."""
    what = name.replace("-", " ")
    try:
        stamp = msgspec.json.decode(content, type=_Stamp)
        if stamp.format != name:
            raise InputError(f"{place} is not an {what}.")
        if stamp.format_version > version:
            raise InputError(
                f"{place} has format version {stamp.format_version}, and this lrpipe reads up to {version}. "
                "Upgrade lrpipe to open it."
            )
        # What version 2 has added has defaults that mean what version 1 meant.
        return msgspec.structs.replace(msgspec.json.decode(content, type=kind), format_version=version)
    except (msgspec.DecodeError, RecursionError) as error:
        unknown = " (an unknown operation)" if "unknown operation" in str(error) else ""
        raise InputError(f"{place} is not an {what}, or is damaged{unknown}. Restore it, or make it again.") from None


def encode_stored(stored: msgspec.Struct) -> bytes:
    return msgspec.json.format(msgspec.json.encode(stored), indent=1)
