"""What a published version records besides its model."""

from typing import Any, Literal

import msgspec

from lrpipe.model.sums import ErrorSums, Scores


class Curve(msgspec.Struct, frozen=True):
    """Learning curves. A cost is half the mean deviance, averaged over the folds."""

    sizes: list[int]
    train_cost: list[float]
    cv_cost: list[float]
    cv_spread: list[float]
    verdict: Literal["more-data-helps", "plateau"]
    enough_rows: int | None
    rows: int  # training rows when it was drawn
    too_simple: list[str] = []  # if the curves have met, the smooths that the residuals ask for


class Period(msgspec.Struct, frozen=True):
    name: str
    scores: Scores
    sums: ErrorSums
    key: str = ""  # of a drop: a hash of all that its scores depend on


class Backtest(msgspec.Struct, frozen=True):
    periods: list[Period]
    pooled: Scores
    half_life: float | None
    is_harder: bool | None = None  # in a workspace: whether clearly so than held-out rows

    @property
    def later(self) -> list[Period]:
        """The later half of its periods. The earlier ones had little past."""
        return self.periods[len(self.periods) // 2 :]

    def overview(self) -> dict[str, Any]:
        periods = [{"period": period.name} | msgspec.to_builtins(period.scores) for period in self.periods]
        verdict = {} if self.is_harder is None else {"harder": self.is_harder}
        return {"periods": periods, **msgspec.to_builtins(self.pooled), "half_life": self.half_life, **verdict}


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
    backtest: Backtest | None = None
