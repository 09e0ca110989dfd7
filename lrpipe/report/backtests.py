"""A backtest as sentences and as a table."""

from collections.abc import Iterator

from lrpipe.design.family import Family
from lrpipe.errors import counted
from lrpipe.model.record import Backtest, Record
from lrpipe.model.sums import ErrorSums, Scores
from lrpipe.report.facts import capitalised, number


def _columns(family: Family, scores: Scores) -> dict[str, float | None]:
    columns: dict[str, float | None] = {capitalised(family.score_name): scores.score}
    columns |= {"A constant's": scores.baseline or scores.baseline_rmse}
    if scores.log_loss is not None:
        return columns | {"Log loss": scores.log_loss, "Brier": scores.brier, "AUC": scores.auc}
    columns |= {"RMSE": scores.rmse, "R²": scores.r2} | ({} if scores.mae is None else {"MAE": scores.mae})
    return columns | ({"RMSE in own units": scores.original.rmse} if scores.original else {})


def cells(backtest: Backtest, family: Family) -> list[list[str]]:
    """Headings first, and the pooled scores last."""
    rows = [*((period.name, period.scores) for period in backtest.periods), ("All", backtest.pooled)]
    headings = ["Period", "Rows", *_columns(family, backtest.pooled)]
    return [headings, *([name, f"{own.rows:,}", *map(number, _columns(family, own).values())] for name, own in rows)]


def half_life(backtest: Backtest, unit: str) -> str:
    if backtest.half_life is None:
        return f"No half-life scored better than counting all {unit}s alike."
    return f"A half-life of {backtest.half_life:g} {unit}{'s' * (backtest.half_life != 1)} scored best."


def on_the_future(record: Record, family: Family, is_chosen: bool) -> Iterator[str]:
    """`is_chosen` says whether the half-life was."""
    if not (backtest := record.backtest):
        return
    score = f"{family.score_name} {number(backtest.pooled.score)}"
    yield f"On each next drop: {score}, over {counted(len(backtest.periods), 'drop')}."
    if is_chosen:
        yield half_life(backtest, "drop")
    if backtest.is_harder:
        recent = sum((period.sums for period in backtest.later), ErrorSums()).scores(family)
        remedy = "Try a term for the trend or the season" + ("" if is_chosen else ", or --half-life auto")
        yield f"The future is harder than a random hold-out: expect about {number(recent.score)}. {remedy}."
