"""The command that explains a fitted model."""

from typing import TYPE_CHECKING, Any

import click
from msgspec import json

import lrpipe
from lrpipe.errors import InputError, printable, quoted

from .options import as_json, example

if TYPE_CHECKING:
    import polars as pl

SHOWN_POINTS = 12  # of a curve


def _held(settings: tuple[str, ...]) -> dict[str, str]:
    for setting in (each for each in settings if "=" not in each):
        raise InputError(f"--at {quoted(setting)} needs a value. Write it like district=north.")
    return {name.strip(): value.strip() for name, _, value in (each.partition("=") for each in settings)}


def _as_text(frame: "pl.DataFrame") -> str:
    from lrpipe.report.facts import number
    from lrpipe.report.terminal import table

    def cell(value: Any) -> str:
        return number(value, 6) if value is None or isinstance(value, float) else str(value)

    return "\n".join(table([frame.columns, *([cell(value) for value in row] for row in frame.rows())]))


@click.command(epilog=example("lrpipe summary ws", 'lrpipe summary ws --test "fare = tolls" --anova --effect distance'))
@click.argument("model")
@click.option("--test", metavar="'A = B'", multiple=True, help="Equations in terms, all tested together; or a feature.")
@click.option("--anova", is_flag=True, help="Test each term of the formula.")
@click.option("--covariance", is_flag=True, help="That of the coefficients.")
@click.option("--effect", metavar="COL", help="The prediction along one feature, with its 95% band.")
@click.option("--at", metavar="COL=VALUE", multiple=True, help="Where another feature stays along that curve.")
@as_json
def summary(
    model: str,
    test: tuple[str, ...],
    anova: bool,
    covariance: bool,
    effect: str | None,
    at: tuple[str, ...],
    as_json: bool,
) -> None:
    """Show a model's whole coefficient table, or tests and effects."""
    from lrpipe.model import hypotheses
    from lrpipe.report import coefficients
    from lrpipe.report.terminal import table

    if at and effect is None:
        raise InputError("--at needs --effect.")
    loaded = lrpipe.load(model)
    found: dict[str, Any] = {}
    texts = []
    if test:
        found["hypothesis"] = loaded.test(*test)
        texts.append(printable(coefficients.test_result(found["hypothesis"])))
    if anova and as_json:
        found["anova"] = loaded.anova().to_dicts()
    elif anova:
        texts.append("\n".join(table(coefficients.anova_cells(hypotheses.anova(loaded.fitted)))))
    if covariance:
        matrix = loaded.covariance()
        found["covariance"] = {name: dict(zip(loaded.coefficients, row)) for name, *row in matrix.rows()}
        texts.append(_as_text(matrix))
    if effect is not None:
        curve = loaded.effect(effect, at=_held(at))
        found["effect"] = curve.to_dicts()
        step = 1 if curve.dtypes[0].to_python() is str else max(1, (len(curve) - 1) // (SHOWN_POINTS - 1))
        texts.append(_as_text(curve.gather_every(step)))
    click.echo(json.encode(loaded.to_dict() | found) if as_json else "\n\n".join(texts) or loaded.summary())
