"""Commands that make or use one model, without Prefect."""

import os
import shlex
import sys
from typing import Any

import click
from msgspec import json, to_builtins

import lrpipe
from lrpipe.compute import progress, storage
from lrpipe.errors import counted, printable
from lrpipe.options.groups import GROUP_OF, NOT_IN_BACKTEST, READING, RUN_ONLY

from .explanations import summary
from .options import TRAINING, as_json, config, example, settings_options

STDIN = "/dev/stdin"
model_argument = click.argument("model")
data_argument = click.argument("data", nargs=-1, required=True)
USING = ("memory", "threads", "scheduler", *READING)


@click.command(epilog=example("lrpipe fit trips/ --target tip --features fare,zone --out model.json"))
@data_argument
@click.option("--out", metavar="FILE", help="Save the model as JSON.")
@click.option("--report", metavar="FILE", help="Write an HTML report.")
@settings_options(name for name in TRAINING if name not in RUN_ONLY)
@config
@as_json
def fit(data: tuple[str, ...], out: str | None, as_json: bool, **options: Any) -> None:
    """Fit one model to all rows, at once.

    DATA is a file, a folder, a glob or a URL.
    """
    from lrpipe.report.terminal import model_summary

    model = lrpipe.fit(data, out=out, **options)
    step = "Next: add --out model.json to keep the model, or use `lrpipe run` to test it on held-out rows."
    if out:
        step = f"Next: lrpipe predict {shlex.quote(out)} NEW.csv --out predictions.csv"
    click.echo(json.encode(model.to_dict()) if as_json else model_summary(model.fitted, after=["", printable(step)]))


@click.command(epilog=example("lrpipe backtest trips/ --target tip --time pickup --every month"))
@data_argument
@settings_options(name for name in GROUP_OF if name not in NOT_IN_BACKTEST)
@config
@as_json
def backtest(data: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Score each period by a fit to the ones before it."""
    result = lrpipe.backtest(data, **options)
    click.echo(json.encode(result.to_dict()) if as_json else repr(result))


@click.command(epilog=example("lrpipe predict ws new.csv --keep trip_id --interval 0.95 --out tips.csv"))
@model_argument
@data_argument
@click.option("--out", metavar="FILE", required=True, help="A .csv, .tsv or .parquet file.")
@click.option("--keep", metavar="A,B", default="", help="Columns to copy to the output.")
@click.option(
    "--interval", type=float, metavar="LEVEL", help="Such as 0.95. With a family or a loss, it is one for the fit."
)
@click.option(
    "--scale",
    type=click.Choice(["link", "original"]),
    help="A family's linear predictor, or a transformed target's expected value in its own units.",
)
@click.option("--residuals", is_flag=True, help="Also write the target less its prediction.")
@settings_options(USING)
@as_json
def predict(model: str, data: tuple[str, ...], out: str, keep: str, as_json: bool, **options: Any) -> None:
    """Write a prediction for every row.

    MODEL is a model file, a workspace or an online state.
    """
    kept = [name.strip() for name in keep.split(",") if name.strip()]
    counts = lrpipe.load(model).predict_to(data, out, kept, **options)
    text = f"Wrote {counted(counts['rows'], 'prediction')} to {printable(out)}."
    click.echo(json.encode(counts) if as_json else text)


@click.command(epilog=example("lrpipe evaluate ws trips-2024-01.parquet"))
@model_argument
@data_argument
@click.option("--where", metavar="EXPR", help="Score these rows, whatever the model's own filter is.")
@settings_options(USING)
@as_json
def evaluate(model: str, data: tuple[str, ...], where: str | None, as_json: bool, **options: Any) -> None:
    """Score a model on labelled data."""
    from lrpipe.report.facts import in_own_units, number, own_scores

    loaded = lrpipe.load(model)
    scores = loaded.evaluate(data, where, **options)
    design = loaded.fitted.design
    scope = {"target": design.target.name, "where": where or (design.where and design.where.name)}
    text = (
        f"{counted(scores.rows, 'row')}: RMSE {number(scores.rmse)}, MAE {number(scores.mae)}, "
        f"R² {number(scores.r2)}. Predicting the training mean gives RMSE {number(scores.baseline_rmse)}"
    )
    if not design.family.is_squared:
        text = f"{counted(scores.rows, 'row')}: {own_scores(loaded.fitted, scores)}"
    click.echo(json.encode(to_builtins(scores) | scope) if as_json else f"{text}{in_own_units(scores)}.")


@click.command(epilog=example("lrpipe export ws --to sql > model.sql"))
@model_argument
@click.option("--to", type=click.Choice(["sql", "effects"]), required=True, help="effects is a CSV table.")
def export(model: str, to: str) -> None:
    """Print a model as one SQL expression, or list its absorbed effects."""
    from lrpipe.model.output import effects_csv

    loaded = lrpipe.load(model)
    if to == "effects":
        click.echo(effects_csv(loaded.fitted), nl=False)
    else:
        click.echo(loaded.to_sql(), color=True)  # color keeps click from altering a level's text


@click.command(epilog=example("tail -n +1 -F trips.csv | lrpipe online state.json --target tip"))
@click.argument("state")
@settings_options(("target", "features", "exclude", "categorical", "family"))
@settings_options(("names", "delimiter", "decimal", "date_order", "na_values"))
@click.option("--from", "start", metavar="MODEL", help="Start a new state from a trained model.")
@click.option("--half-life", metavar="ROWS", help="Rows after which one counts half. Default: 1,500 or more.")
@click.option("--save-every", type=click.FloatRange(0), default=10.0, metavar="SECONDS", help="Default: 10.")
def online(state: str, start: str | None, save_every: float, **options: Any) -> None:
    """Predict, then learn, row by row.

    Reads CSV or JSON Lines from standard input and prints one line for each row. STATE is created or resumed.
    """
    from lrpipe.online.service import learn_stream, opened_state

    url = storage.absolute(state)
    trained = lrpipe.load(start) if start else None
    with opened_state(url, trained.fitted if trained else None, options) as learner:
        learner.sources = [*(trained.sources if trained else ()), *filter(os.path.isfile, [os.path.realpath(STDIN)])]
        bad = learn_stream(learner, url, sys.stdin.fileno(), sys.stdout.buffer, save_every)
    if bad:
        progress.note(f"Skipped {counted(bad, 'bad line')} in all.")


COMMANDS = [fit, backtest, predict, evaluate, summary, export, online]
