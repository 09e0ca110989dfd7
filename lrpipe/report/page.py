"""The HTML report: one file that needs no network and runs no script."""

import functools

import jinja2

from lrpipe.errors import printable
from lrpipe.linalg.block import Block
from lrpipe.model.fitted import Fitted
from lrpipe.model.record import Record
from lrpipe.options.groups import flag
from lrpipe.report import backtests, facts
from lrpipe.report.coefficients import coefficient_cells, smooth_cells

TABLE_TERMS = 60
LISTED = 20


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lrpipe", "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = facts.number
    return environment


def _model_values(model: Fitted, most: int) -> dict[str, object]:
    cells, hidden = coefficient_cells(model, most)
    return {
        "headline": facts.headline(model),
        "cells": cells,
        "hidden": hidden,
        "smooths": smooth_cells(model),
        "notes": [*facts.fit_statistics(model), *facts.data_notes(model)],
    }


def model_table(model: Fitted) -> str:
    """For notebooks."""
    return _templates().get_template("table.html").render(_model_values(model, 50))


def render_report(model: Fitted, record: Record | None, sample: Block) -> str:
    from lrpipe.report.figures import pictures

    answers = {
        "How good is it?": [facts.quality(model, record), *(facts.cross_validation(model, record) if record else ())]
    }
    if record:
        is_chosen = model.settings.retraining.half_life == "auto"
        answers["How good is it?"] += backtests.on_the_future(record, model.family, is_chosen)
        answers["Would more data help?"] = [facts.more_data(record.curve)]
    answers["Did training converge?"] = [facts.convergence(model)]
    if record:
        answers["What changed?"] = list(facts.changes(model, record))
    template = _templates().get_template("report.html")
    return template.render(
        _model_values(model, TABLE_TERMS),
        target=model.design.target.name,
        record=record,
        answers=answers,
        checks=model.checks[:LISTED],
        pictures=pictures(model, record, sample),
        importance=dict(list(facts.score_rises(model).items())[:LISTED]),
        score=facts.capitalised(model.family.score_name),
        settings={flag(name): value for name, value in model.settings.options().items()},
    )
