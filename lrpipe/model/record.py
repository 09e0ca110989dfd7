"""What a published version records besides its model."""

from typing import Any, Literal

import msgspec


class Scores(msgspec.Struct, frozen=True, omit_defaults=True):
    rows: int
    rmse: float
    mae: float
    r2: float | None
    baseline_rmse: float  # of always predicting the training mean
    deviance: float | None = None  # the mean, in a family
    log_loss: float | None = None  # these three in the binomial one
    brier: float | None = None
    auc: float | None = None
    pinball: float | None = None  # these two are means, each under its own loss
    huber: float | None = None
    baseline: float | None = None  # the family's or the loss's own score, for the best constant in training

    @property
    def score(self) -> float:
        """The model's own."""
        return next(each for each in (self.deviance, self.pinball, self.huber, self.rmse) if each is not None)


class Curve(msgspec.Struct, frozen=True):
    """Learning curves. A cost is half the mean deviance, averaged over the folds."""

    sizes: list[int]
    train_cost: list[float]
    cv_cost: list[float]
    cv_spread: list[float]
    verdict: Literal["more-data-helps", "plateau"]
    enough_rows: int | None
    rows: int  # training rows when it was drawn


class CrossValidation(msgspec.Struct, frozen=True, omit_defaults=True):
    rmse: float | None  # of least squares
    spread: float | None  # standard deviation over the folds; None if only one was fitted
    other_score: float | None = msgspec.field(default=None, name="score")  # of another family or loss, its own

    @property
    def score(self) -> float:
        return self.other_score or self.rmse or 0.0


class Move(msgspec.Struct, frozen=True):
    term: str
    before: float | None  # None if the term is new
    after: float | None  # None if it is gone


class DropPoint(msgspec.Struct, frozen=True):
    name: str
    rows: int
    content: str
    score: float | None = msgspec.field(name="rmse")  # of this version, on the drop's rows in the evaluation sample
    arrival_score: float | None = msgspec.field(name="arrival_rmse")  # of the model that was live when it came
    shift: float | None  # the largest distance of a column's mean from the overall one, in standard deviations


class Record(msgspec.Struct, frozen=True, kw_only=True):
    version: int
    created: str
    drops: list[DropPoint]
    added: list[str]
    removed: list[str]
    test: Scores | None
    cross_validation: CrossValidation | None
    curve: Curve | None
    previous: int | None  # the version that was live, which `moved` and `gate` compare with
    options: dict[str, tuple[Any, Any]]  # those that differ from the previous version's: before, and now
    moved: list[Move]
    gate: tuple[float, float] | None  # the scores of the live and of this model on their common held-out rows
    held: bool
    shrunk: int | None = None  # the live model's rows, if this one is held for having far fewer
    accepted: list[str] | None = None  # the contents of all drops then, those outside the window too
