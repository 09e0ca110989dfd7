"""The scikit-learn estimators, on the same path from rows to coefficients as `lrpipe.fit`."""

import functools
import warnings
from typing import Any, Self

import numpy as np

from lrpipe.api import Model
from lrpipe.arrays import Array
from lrpipe.compute.engine import start_engine
from lrpipe.compute.memory import CHUNK_TASK_BYTES, column_limit
from lrpipe.data.dataset import Dataset, Folds
from lrpipe.data.gathering import gathered
from lrpipe.data.source import SourceDataset
from lrpipe.design.design import Design, Variable
from lrpipe.design.expression import Expr
from lrpipe.design.family import Binomial
from lrpipe.errors import InputError, require
from lrpipe.fitting.families.separation import on_separation
from lrpipe.fitting.solvers.exact import with_cholesky_root
from lrpipe.fitting.train import train
from lrpipe.fitting.validation import needs_roots
from lrpipe.linalg.linear import Linear
from lrpipe.options.groups import Columns, Settings
from lrpipe.options.parsing import make_settings
from lrpipe.readers.matrix import MatrixPart, load_rows, plain_block, row_spans
from lrpipe.readers.parts import Split
from lrpipe.report.facts import convergence

require("sklearn", "sklearn", "lrpipe.LinearRegression")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.exceptions import ConvergenceWarning  # noqa: E402
from sklearn.utils.metaestimators import available_if  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_array, check_is_fitted, validate_data  # noqa: E402

_FLOATS = [np.float64, np.float32]


def _is_chunked(array: Any) -> bool:
    return type(array).__module__.startswith(("dask.array", "zarr"))


def _column(name: str, position: int = 0) -> Variable:
    return Variable(name, Expr("number", value=name), position)


def _predict_rows(linear: Linear, features: Array) -> Array:
    if np.isinf(features).any():
        raise InputError("Input X contains infinity. Replace it with NaN to have it imputed.")
    return linear.predict(plain_block(linear.basis.layout, [features]))


def _predict_span(linear: Linear, matrix: Any, span: tuple[int, int]) -> Array:
    return _predict_rows(linear, load_rows(matrix, *span))


def _remembered(dataset: Dataset, settings: Settings) -> Folds:
    """What `partial_fit` needs of these rows: their moments, with a root if those lose digits."""
    return dataset.summary(rooted=bool(dataset.folds) and needs_roots(dataset, settings.penalty)).folds


class _Estimator(BaseEstimator):  # type: ignore[misc]
    """From arrays to a model, and from a model to predictions."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _settings(self) -> Settings:
        options = self.get_params()
        options["intercept"] = options.pop("fit_intercept")
        if self.alpha == 0:  # a grid over alpha may pass through no penalty
            options |= {"l1_ratio": 0.0, "standardize": True}
        return make_settings(options)

    def _features(self, X: Any, reset: bool) -> Any:
        if not _is_chunked(X):
            return validate_data(self, X, reset=reset, dtype=_FLOATS, ensure_all_finite=False)
        if X.ndim != 2 or np.isnan(X.shape).any():
            raise InputError("X must have two dimensions of known size. For a Dask array, call compute_chunk_sizes().")
        return validate_data(self, X, reset=reset, skip_check_array=True)

    def _inputs(self, X: Any, y: Any, weights: Any, columns: Columns, reset: bool) -> tuple[Design, tuple[Any, ...]]:
        if y is None:
            raise InputError("This estimator requires y to be passed, but the target y is None.")
        arrays = [self._features(X, reset)]
        arrays.append(y if _is_chunked(y) else validate_data(self, y=y, reset=False, y_numeric=True))
        if weights is not None:
            weights = np.full(arrays[0].shape[0], weights) if np.isscalar(weights) else weights
            arrays.append(weights if _is_chunked(weights) else check_array(weights, ensure_2d=False, dtype=_FLOATS))
        if any(array.shape != arrays[0].shape[:1] for array in arrays[1:]):
            raise InputError("X, y and sample_weight have inconsistent numbers of samples, or y is not a vector.")
        names = getattr(self, "feature_names_in_", [f"x{j}" for j in range(self.n_features_in_)])
        numbers = tuple(_column(name, j) for j, name in enumerate(names))
        weight = None if weights is None else _column("weight")
        design = Design(
            _column("y"),
            numbers,
            intercept=bool(self.fit_intercept),
            weights=weight,
            family_name=columns.family,
            power=columns.power,
            loss=columns.loss,
            quantile=columns.quantile,
            precomputed=arrays[0].dtype != np.float32,  # as by `PolynomialFeatures`; float32 has no digits for that
            underdetermined=True,
        )
        return design, tuple(arrays)

    def _fit(self, X: Any, y: Any, weights: Any) -> Folds:
        """Returns what `partial_fit` needs."""
        settings = self._settings()
        design, arrays = self._inputs(X, y, weights, settings.columns, reset=True)
        with (
            start_engine(settings.resources) as engine,
            gathered(design, 0, lambda split: [MatrixPart.cut(design, arrays, split)], settings, engine) as dataset,
        ):
            self._train(dataset, settings)
            return _remembered(dataset, settings) if design.is_least_squares else {}

    def _train(self, dataset: Dataset, settings: Settings) -> None:
        if not dataset.folds:
            raise InputError("Sample weights must contain at least one non-zero number.")
        fitted = train(dataset, settings).model
        self.model_ = Model(fitted)
        self.coef_ = fitted.linear.theta[1 : 1 + self.n_features_in_].copy()
        self.intercept_: Any = next(iter(fitted.coefficients.values())) if settings.columns.intercept else 0.0
        self.alpha_ = fitted.alpha
        self.n_iter_ = fitted.descent.epochs if fitted.descent else 1
        if fitted.descent and not fitted.descent.converged:
            warnings.warn(convergence(fitted), ConvergenceWarning, stacklevel=4)
        if fitted.separated:
            warnings.warn(on_separation(fitted.separated)[0], ConvergenceWarning, stacklevel=4)

    def _linear_predictor(self, X: Any) -> Any:
        """A NumPy array, or a lazy Dask array if X is one."""
        check_is_fitted(self)
        X = self._features(X, reset=False)
        linear = self.model_.fitted.linear
        if hasattr(X, "map_blocks"):
            return X.rechunk({1: -1}).map_blocks(functools.partial(_predict_rows, linear), drop_axis=1, dtype="f8")
        with start_engine(self._settings().resources, solving=False) as engine:
            return np.concatenate(
                engine.map(functools.partial(_predict_span, linear, X), row_spans(X), CHUNK_TASK_BYTES)
            )


class LinearRegression(RegressorMixin, _Estimator):  # type: ignore[misc]
    """Least squares, or another `family` or `loss`, on NumPy, pandas, Dask or Zarr input, read a chunk at a time.

    Minimises Σw(y - Xθ)² / 2Σw + alpha × (l1_ratio‖θ‖₁ + (1 - l1_ratio)‖θ‖² / 2), with θ in standard
    deviations of the columns if `standardize`. The parameters are the options of `lrpipe fit`. A NaN
    in X is imputed. With fewer rows than columns and no penalty, the last columns are aliased.

    After fitting: `coef_` (n_features,), `intercept_`, `alpha_`, `n_iter_`, and `model_`, an `lrpipe.Model`.
    """

    def __init__(
        self,
        *,
        family: str = "gaussian",
        power: float | None = None,
        loss: str = "squared",
        quantile: float | None = None,
        solver: str = "auto",
        fit_intercept: bool = True,
        alpha: float | str = 0.0,
        l1_ratio: float = 0.0,
        standardize: bool = True,
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        decay: tuple[float, float] | None = None,
        seed: int = 0,
        memory: str = "1GB",
        threads: int | None = None,
    ) -> None:
        self.family = family
        self.power = power
        self.loss = loss
        self.quantile = quantile
        self.solver = solver
        self.fit_intercept = fit_intercept
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.standardize = standardize
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.decay = decay
        self.seed = seed
        self.memory = memory
        self.threads = threads

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.family != "gaussian"
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        self._folds = self._fit(X, y, sample_weight)
        return self

    @available_if(lambda self: (self.family, self.loss) == ("gaussian", "squared"))  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add rows to those seen so far, and solve exactly from their moments: the optimum of every solver."""
        if self.epochs or self.learning_rate or self.decay:
            raise InputError("partial_fit is exact, so it takes no epochs or rate. See lrpipe.OnlineRegressor.")
        settings = self._settings().changed(solver="exact", batch_size=None)
        earlier: Folds = getattr(self, "_folds", {})
        design, arrays = self._inputs(X, y, sample_weight, settings.columns, reset=not earlier)
        split = Split(settings.splitting.seed, 0.0) if settings.penalty.alpha == "auto" else None
        parts = MatrixPart.cut(design, arrays, split, before=sum(fold.rows for fold in earlier.values()))
        with start_engine(settings.resources) as engine:
            source = SourceDataset(design, engine, parts, column_limit(settings, folded=False))
            source.summarise()
            batches = [earlier, _remembered(source, settings)]
            if not settings.penalty.applies:  # batches that are each well-conditioned need not be so together
                batches = [{fold: with_cholesky_root(each) for fold, each in batch.items()} for batch in batches]
            dataset = Dataset(design, engine, source.limit, batches[0]).plus(batches[1])
            self._train(dataset, settings)
        self._folds = dataset.folds
        return self

    def predict(self, X: Any) -> Any:
        """A NumPy array, or a lazy Dask array if X is one."""
        predictor = self._linear_predictor(X)
        return self.model_.fitted.design.family.mean(predictor)


class LogisticRegression(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """Logistic regression of two classes. X and the parameters are as for `LinearRegression`; y is read into memory.

    After fitting: `classes_`, with the event second, `coef_` (1, n_features), `intercept_` (1,) and `model_`.
    """

    def __init__(
        self,
        *,
        solver: str = "auto",
        fit_intercept: bool = True,
        alpha: float | str = 0.0,
        l1_ratio: float = 0.0,
        standardize: bool = True,
        epochs: int | None = None,
        seed: int = 0,
        memory: str = "1GB",
        threads: int | None = None,
    ) -> None:
        self.solver = solver
        self.fit_intercept = fit_intercept
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.standardize = standardize
        self.epochs = epochs
        self.seed = seed
        self.memory = memory
        self.threads = threads

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _settings(self) -> Settings:
        return super()._settings().changed(family="binomial")

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        labels = validate_data(self, y=y, reset=False)
        check_classification_targets(labels)
        classes = np.unique(labels)
        if len(classes) > 2:
            raise InputError(f"Only binary classification is supported, and y has {len(classes)} classes.")
        self._fit(X, np.isin(labels, classes[-1:]).astype(np.float32), sample_weight)
        self.classes_ = classes
        self.coef_ = self.coef_[None]
        self.intercept_ = np.array([self.intercept_])
        return self

    def decision_function(self, X: Any) -> Any:
        """The log odds of the event."""
        return self._linear_predictor(X)

    def predict_proba(self, X: Any) -> Any:
        """(rows, 2)."""
        odds = self.decision_function(X)
        return Binomial().mean(np.stack([-odds, odds], axis=1))

    def predict(self, X: Any) -> Any:
        is_event = self.decision_function(X) > 0
        return np.where(is_event, self.classes_[1:], self.classes_[:1])
