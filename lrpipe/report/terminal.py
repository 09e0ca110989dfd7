"""Summaries as plain text. Nothing from a file can act as markup or as an escape code in them."""

import shlex
import shutil
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from lrpipe.compute import storage
from lrpipe.design.design import Design
from lrpipe.errors import counted, listed, printable
from lrpipe.model.fitted import Fitted
from lrpipe.model.record import Backtest
from lrpipe.options.groups import Settings
from lrpipe.report import backtests, facts
from lrpipe.report.coefficients import coefficient_cells, smooth_cells

if TYPE_CHECKING:
    from lrpipe.workspace.publish import Outcome

NAME_WIDTH = 36
LEAST_TERMS = 6


def table(cells: Sequence[Sequence[str]], left: int = 1, clip: int | None = None) -> list[str]:
    """Aligned columns: the first `left` to the left, the others to the right. rich takes seconds for 10,000 rows."""
    safe = [[printable(cell) for cell in row] for row in cells]
    if clip:
        safe = [[c if len(c) <= clip else f"{c[: clip // 2]}…{c[1 - clip // 2 :]}" for c in row] for row in safe]
    widths = [max(map(len, column)) for column in zip(*safe)]
    template = "  ".join(f"{{:{'<' if j < left else '>'}{width}}}" for j, width in enumerate(widths))
    return [template.format(*row).rstrip() for row in safe]


def _wrapped(lines: Iterable[str]) -> list[str]:
    width = max(60, shutil.get_terminal_size((110, 40)).columns)
    wrapper = textwrap.TextWrapper(width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    return [part for line in lines for part in wrapper.wrap(printable(line)) or [""]]


def model_summary(model: Fitted, before: Sequence[str] = (), after: Sequence[str] = (), whole: bool = False) -> str:
    """R's table with the fit's notes. Unless `whole`, it shows as many terms as leave it one screen long."""
    checks = model.checks if whole else model.checks[:3]
    notes = [*facts.fit_statistics(model), *facts.importance(model), *facts.data_notes(model, whole)]
    if model.descent:
        notes.append(facts.convergence(model))
    notes += [f"Check: {check}" for check in checks]
    if more := len(model.checks) - len(checks):
        notes.append(f"And {counted(more, 'more check')}; `lrpipe summary` lists them all.")
    top = _wrapped([*before, facts.headline(model)])
    bottom = _wrapped([*notes, *after[:1]]) + list(after[1:])
    if smooths := smooth_cells(model):
        bottom = [*table(smooths, clip=None if whole else NAME_WIDTH), "", *bottom]
    room = max(LEAST_TERMS, shutil.get_terminal_size((110, 40)).lines - len(top) - len(bottom) - 5)
    cells, hidden = coefficient_cells(model, None if whole else room)
    rows = table(cells, clip=None if whole else NAME_WIDTH)
    if not hidden and len(cells) <= len(model.coefficients):
        rows.append("… `lrpipe summary` lists every level")
    if hidden:
        rows.append(f"… and {counted(hidden, 'smaller term')}; `lrpipe summary` lists them all")
    return "\n".join([*top, "", *rows, "", *bottom])


def backtest_summary(backtest: Backtest, design: Design, settings: Settings) -> str:
    every = settings.columns.every
    unit = "value" if design.period and design.period.expr.op != "epoch" else "month" if every == "auto" else str(every)
    past = f"the {counted(window, unit)}" if (window := settings.retraining.window) else "all"
    lines = [f"{design.target.name}: each {unit} of {settings.columns.time}, predicted from {past} before it."]
    if settings.retraining.half_life == "auto":
        lines.append(backtests.half_life(backtest, "period" if unit == "value" else unit))
    return "\n".join([*_wrapped(lines), "", *table(backtests.cells(backtest, design.family))])


def _word(text: str) -> str:
    return shlex.quote(printable(text))


def how_to_settle(workspace: str, drop: str) -> str:
    place = _word(storage.shown(workspace))
    drop = _word(f"./{drop}" if drop.startswith("-") else drop)
    return f"  If it is right: lrpipe accept {place} {drop}\n  If not, fix the file, or: lrpipe forget {place} {drop}"


def _how_to_release(workspace: str, held: int, live: int) -> str:
    place = _word(storage.shown(workspace))
    return f"Version {held} is held, and version {live} stays live. To use it anyway: lrpipe rollback {place} {held}"


def _waiting(outcome: "Outcome", most: int = 3) -> list[str]:
    """The newly quarantined drops first. Commands are not wrapped, so that they can be copied."""
    lines = []
    names = sorted(outcome.waiting, key=lambda name: name not in outcome.quarantined)
    for name in names[:most]:
        lines += _wrapped(
            [f"{'Quarantined' if name in outcome.quarantined else 'Waiting:'} {name}: {outcome.waiting[name]}"]
        )
        lines.append(how_to_settle(outcome.workspace, name))
    if names[most:]:
        lines.append(f"And {len(names) - most:,} more: see lrpipe status {_word(storage.shown(outcome.workspace))}")
    if outcome.held:
        lines.append(_how_to_release(outcome.workspace, outcome.held, outcome.live))
    return lines


def outcome_summary(outcome: "Outcome") -> str:
    record = outcome.record
    order = outcome.model.settings.columns.time or "name (--time orders them by a column)"
    outside = (
        [f"Stored but not learned, since --window holds newer ones by {order}: {listed(outcome.outside)}."]
        if outcome.outside
        else []
    )
    step = f"Next: lrpipe predict {_word(storage.shown(outcome.workspace))} NEW.csv --out predictions.csv"
    ending = [*(_waiting(outcome) or [step]), f"Report: {printable(storage.shown(outcome.report))}"]
    if outcome.status == "unchanged":
        return "\n".join([*_wrapped([f"Nothing new to learn. Version {outcome.live} is live.", *outside]), *ending])
    state = "held" if record.held else "live"
    is_chosen = outcome.model.settings.retraining.half_life == "auto"
    future = " ".join(backtests.on_the_future(record, outcome.model.family, is_chosen))
    opening = [
        " ".join([f"Version {record.version} is {state}.", *facts.changes(outcome.model, record)]),
        *outside,
        " ".join([facts.quality(outcome.model, record), *facts.cross_validation(outcome.model, record)]),
        *filter(None, [future]),
        facts.more_data(record.curve),
        "",
    ]
    return model_summary(outcome.model, opening, ["", *ending])


def status_summary(status: dict[str, Any], most: int = 15) -> str:
    """The latest drops and versions, and every drop that waits."""
    drops = status["drops"]
    versions = status["versions"]
    shown = [
        drop for i, drop in enumerate(drops) if drop["state"] in ("quarantined", "set aside") or i >= len(drops) - most
    ]
    data = ", ".join(map(storage.shown, status["data"]))
    lines = [printable(f"{storage.shown(status['workspace'])} learns from {data}"), ""]
    cells = [[d["name"], d["state"], f"{d['rows'] or 0:,}", facts.number(d["arrival_score"])] for d in shown]
    lines += table([["Drop", "State", "Rows", f"{facts.capitalised(status['score_name'])} on arrival"], *cells], 2)
    if hidden := len(drops) - len(shown):
        lines.append(f"… and {counted(hidden, 'other drop')}; --json lists all")
    for drop in (drop for drop in shown if drop["reason"]):
        lines += _wrapped([f"{drop['name']}: {drop['reason']}"])
        if drop["state"] in ("quarantined", "set aside"):
            lines.append(how_to_settle(status["workspace"], drop["name"]))
    if names := [drop["name"] for drop in drops if drop["live"] and drop["state"] == "forgotten"]:
        lines += _wrapped([f"The live version has learned from {listed(names)}, which you have had forgotten."])
    recent = [v for i, v in enumerate(versions) if v["state"] == "live" or i >= len(versions) - most]
    cells = []
    for v in recent:
        kind = "" if v["score_name"] == status["score_name"] else f" ({v['score_name']})"
        cells.append(
            [str(v["version"]), v["state"], v["created"], f"{v['rows']:,}", facts.number(v["test_score"]) + kind]
        )
    lines += ["", *table([["Version", "State", "Created", "Rows", f"Held-out {status['score_name']}"], *cells], 3)]
    if status["held_version"]:
        lines.append(_how_to_release(status["workspace"], status["held_version"], status["live_version"]))
    if status["report"]:
        lines.append(f"Report: {printable(storage.shown(status['report']))}")
    return "\n".join(lines)
