"""The report's pictures, drawn with matplotlib. Each is bounded in size, however large the data."""

import base64
import contextlib
import io
import threading
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator
from scipy.special import stdtrit

from lrpipe.arrays import Array
from lrpipe.design.design import JOINER
from lrpipe.errors import InputError, printable
from lrpipe.linalg.block import Block
from lrpipe.model.effects import effect
from lrpipe.model.fitted import Descent, Fitted, PenaltyPath
from lrpipe.model.record import Curve, DropPoint, Record
from lrpipe.report.facts import capitalised

BLUE = "#2563a8"
ORANGE = "#d9731a"
GREY = "#8a93a0"
BARS = 12
CURVES = 4
_drawing = threading.Lock()  # styles and warning filters are global: overlapping threads would restore each other's
_STYLE: Any = {
    "svg.fonttype": "none",  # text stays text, in the reader's own fonts
    "svg.hashsalt": "lrpipe",
    "text.parse_math": False,
    "text.hinting": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.titley": 1.0,
    "axes.formatter.useoffset": False,
    "axes.prop_cycle": cycler(color=[BLUE, ORANGE, "#2f9461", "#b8403f", "#7b5aa6", "#8a6a4f"]),
    "legend.frameon": False,
    "legend.fontsize": 9,
}


class Picture(NamedTuple):
    key: str
    title: str
    caption: str
    uri: str


def _draw(key: str, title: str, caption: str, plot: Callable[[Axes], None], left: float = 0.15) -> Picture:
    figure = Figure(figsize=(5.4, 3.5))
    out = io.BytesIO()
    axes = figure.add_axes((left, 0.15, 0.96 - left, 0.82))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5))
    plot(axes)
    figure.savefig(out, format="svg", metadata={"Date": None, "Creator": None})
    return Picture(key, title, caption, "data:image/svg+xml;base64," + base64.b64encode(out.getvalue()).decode())


def _short(text: str, width: int = 26) -> str:
    text = printable(text.replace(JOINER, ":"))
    return text if len(text) <= width else f"{text[: width // 2 - 1]}…{text[-width // 2 :]}"


def _logarithmic(axes: Axes, formatter: EngFormatter | str) -> None:
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(formatter)
    axes.xaxis.set_minor_locator(NullLocator())


def _curves(curve: Curve, axes: Axes) -> None:
    cost = np.array(curve.cv_cost)
    spread = np.array(curve.cv_spread)
    axes.fill_between(curve.sizes, cost - spread, cost + spread, color=ORANGE, alpha=0.15, linewidth=0)
    axes.plot(curve.sizes, cost, "o-", color=ORANGE, markersize=4, label="Cross-validation")
    axes.plot(curve.sizes, curve.train_cost, "o-", color=BLUE, markersize=4, label="Training")
    if curve.enough_rows:
        axes.axvline(curve.enough_rows, color=GREY, linestyle=":", label="Enough rows")
    _logarithmic(axes, EngFormatter(sep=""))
    if curve.sizes[-1] < 20 * curve.sizes[0]:
        axes.set_xticks(curve.sizes[::3])
    top = min(1.1 * max(*cost, *curve.train_cost), 3 * max(cost[-1], curve.train_cost[-1]))
    axes.set(xlabel="Training rows", ylabel="Cost", ylim=(0, top or 1))
    axes.legend(loc="lower right")


def _monitor(descent: Descent, by_row: bool, axes: Axes) -> None:
    at = np.array(descent.monitor_at)
    cost = np.array(descent.monitor_cost)
    axes.plot(at, cost, "-" if by_row else "o-", color=BLUE, alpha=0.3 if by_row else 1, linewidth=1, label="Cost")
    if by_row and len(cost) >= 10:
        window = np.ones(max(3, len(cost) // 25))
        smooth = np.convolve(cost, window, "same") / np.convolve(np.ones(len(cost)), window, "same")
        axes.plot(at, smooth, color=BLUE, linewidth=2, label="Smoothed")
        axes.set_ylim(0, 2 * np.quantile(cost, 0.9) or 1)
        axes.legend(loc="lower right")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set(xlabel="Rows seen", ylabel="Cost")


def _span(values: Array) -> tuple[float, float]:
    low, high = np.quantile(values[:: 1 + len(values) // 20_000], [0.002, 0.998] if len(values) > 500 else [0, 1])
    margin = (high - low) * 0.04 or max(abs(high) * 1e-3, 1e-3)
    return low - margin, high + margin


def _density(x: Array, y: Array, labels: tuple[str, str], diagonal: bool, axes: Axes) -> None:
    spans = [_span(np.concatenate([x, y]))] * 2 if diagonal else [_span(x), _span(y)]
    bins = int(np.clip(np.sqrt(len(x)) / 1.5, 25, 80))
    counts = np.histogram2d(x, y, bins, spans)[0].T  # (up, across)
    shading = LogNorm(0.3, max(counts.max(), 2))
    extent = (*spans[0], *spans[1])
    axes.imshow(counts, "Blues", shading, aspect="auto", interpolation="none", origin="lower", extent=extent)
    axes.plot(spans[0], spans[0] if diagonal else (0, 0), color=ORANGE, linewidth=1)
    axes.set(xlabel=labels[0], ylabel=labels[1])


def _effects(model: Fitted, axes: Axes) -> None:
    basis = model.linear.basis
    names = list(model.coefficients)
    columns = np.array(model.columns, int)
    spreads = np.array(model.predictor.spread)[columns]
    effects = model.centred_coefficients() * spreads
    shown = [j for j in np.argsort(np.abs(effects))[-BARS:] if spreads[j]]
    halves = np.zeros(len(shown))
    if model.inference:
        root = model.covariance_root().copy()
        shares = np.array(model.predictor.mean)
        for levels in (basis.levels(f) for f, multiplier in enumerate(basis.layout.multipliers) if multiplier < 0):
            root[levels] -= shares[levels] @ root[levels]
        errors = np.linalg.norm(root[columns[shown]], axis=1)
        halves = stdtrit(model.inference.freedom, 0.975) * errors * spreads[shown]
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.errorbar(effects[shown], range(len(shown)), xerr=halves, fmt="o", markersize=5)
    axes.set_yticks(range(len(shown)), [_short(names[j]) for j in shown], fontsize=8.5)
    axes.set(xlabel="Effect of one standard deviation", ylim=(-0.7, len(shown) - 0.3))


def _effect_curve(curve: pl.DataFrame, target: str, axes: Axes) -> None:
    along, prediction, lower, upper = (column.to_numpy() for column in curve)
    axes.fill_between(along, lower, upper, color=BLUE, alpha=0.2, linewidth=0)
    axes.plot(along, prediction, color=BLUE)
    axes.set(xlabel=_short(curve.columns[0], 50), ylabel=f"Predicted {_short(target)}")


def _effect_pictures(model: Fitted) -> Iterator[Picture]:
    """For the most important of the numbers that have a curve."""
    design = model.design
    curved = [number for j, number in enumerate(design.numeric) if j in design.smoothed or number.whole]
    sources = {source for number in curved for source in design.sources(number.expr)}
    back = model.retransformation
    target = (back.inverse.original.column or "target") if back else design.target.name
    caption = "Other numbers are at their means, and categories at their commonest levels."
    caption += " The band is a 95% interval." * bool(model.inference)
    for i, name in enumerate([name for name in model.feature_importance if name in sources][:CURVES]):
        with contextlib.suppress(InputError):  # as for a time, which has several parts
            plot = partial(_effect_curve, effect(model, name, None, {}, 0.95, None), target)
            yield _draw(f"effect-{i + 1}", f"Effect of {name}", caption, plot)


def _by_category(codes: Array, labels: Any, residuals: Array, axes: Axes) -> None:
    counts = np.bincount(codes)
    common = np.argsort(-counts, kind="stable")[: min(BARS, np.count_nonzero(counts))]
    errors = np.sqrt(np.bincount(codes, residuals**2)[common] / counts[common])
    order = np.argsort(errors)
    axes.barh(range(len(order)), errors[order], 0.65)
    axes.axvline(np.sqrt(np.mean(residuals**2)), color=ORANGE, linewidth=1)
    names = [f"{_short(labels[int(code)], 18)} ({counts[code]:,})" for code in common[order]]
    axes.set_yticks(range(len(order)), names, fontsize=8.5)
    axes.set(xlabel="RMSE")


def _path(path: PenaltyPath, alpha: float, axes: Axes) -> None:
    named = list(path.effects)[:6]
    effects = list(path.effects.values())
    lines = [axes.plot(path.alphas, each, linewidth=1.3)[0] for each in effects[: len(named)]]
    for each in effects[len(named) :]:
        axes.plot(path.alphas, each, linewidth=0.8, color=GREY)
    axes.axvline(alpha, color="black", linestyle=":")
    _logarithmic(axes, "{x:g}")
    axes.set(xlabel="Alpha", ylabel="Standardised effect")
    axes.legend(lines, [_short(name, 16) for name in named], loc="upper center", fontsize=8, ncols=3)
    low, high = axes.get_ylim()
    axes.set_ylim(low, high + 0.2 * (high - low))


def _across(drops: list[DropPoint], series: dict[str, list[float | None]], label: str, axes: Axes) -> None:
    for name, values in series.items():
        if any(value is not None for value in values):
            axes.plot(np.array(values, dtype=float), "o-" if len(drops) <= 60 else "-", markersize=4, label=name)
    ticks = [0, len(drops) - 1]
    axes.set_xticks(ticks, [_short(drops[i].name, 32) for i in ticks], fontsize=8)
    axes.get_xticklabels()[-1].set_horizontalalignment("right")
    axes.get_xticklabels()[0].set_horizontalalignment("left")
    axes.set(xlabel="Drops in order of arrival", ylabel=label, ylim=(0, 1.15 * axes.get_ylim()[1]))
    if len(axes.lines) > 1:
        axes.legend(loc="lower right")


def _calibration(actual: Array, predicted: Array, weights: Array, name: str, axes: Axes) -> None:
    """Single outcomes, such as 0 and 1, say little about a prediction of their mean."""
    groups = np.array_split(np.argsort(predicted, kind="stable"), int(np.clip(len(actual) // 50, 1, 20)))
    x, y = ([np.average(values[rows], weights=weights[rows]) for rows in groups] for values in (predicted, actual))
    halves = [
        1.96 * np.linalg.norm(weights[rows] * (actual - predicted)[rows]) / weights[rows].sum() for rows in groups
    ]
    axes.plot([0, max(x)], [0, max(x)], color=ORANGE, linewidth=1)
    axes.errorbar(x, y, yerr=halves, fmt="o", markersize=4)
    axes.set(xlabel="Mean prediction", ylabel=f"Mean {name}")


def _residual_pictures(name: str, rows: str, actual: Array, predicted: Array) -> Iterator[Picture]:
    plot = partial(_density, actual, predicted, (f"Actual {name}", "Predicted"), True)
    yield _draw("predicted", "Predicted against actual", f"{rows}; darker is denser. On the line, they agree.", plot)
    plot = partial(_density, predicted, actual - predicted, (f"Predicted {name}", "Actual − predicted"), False)
    yield _draw("residuals", "Residuals", "A bend suggests a missing term; a funnel, robust errors or a log.", plot)


def _pictures(model: Fitted, record: Record | None, sample: Block) -> Iterator[Picture]:
    rows = f"{len(sample):,} {'held-out' if record and record.test else 'training'} rows"
    score = model.family.score_name
    if record and record.curve:
        halved = "mean squared error" if model.family.is_squared else score
        cost = f"Half the {halved}" if model.design.loss == "squared" else f"The {score}"
        caption = f"{cost} as rows are added. The band is the spread over the folds."
        yield _draw("curves", "Learning curves", caption, partial(_curves, record.curve))
    if model.descent and model.descent.monitor_at:
        by_row = model.solver in ("sgd", "minibatch")
        averaged = "Each row's cost before its update, averaged over recent rows."
        caption = averaged if by_row else "The cost at each step."
        yield _draw("monitor", "Convergence", caption, partial(_monitor, model.descent, by_row))
    if any(model.predictor.spread[column] for column in model.columns):
        moving = "prediction" if model.design.family_name == "gaussian" else "linear predictor"
        caption = f"How far the {moving} moves when a term rises by one standard deviation"
        caption += ", with 95% intervals." if model.inference else "."
        if model.design.factors:
            caption += " Levels are measured from their category's average."
        if model.smooths:
            caption += " Smooths are left out here, and have pictures of their own."
        yield _draw("effects", "Largest effects", caption, partial(_effects, model), 0.38)
    yield from _effect_pictures(model)
    if len(sample):
        actual = sample.target.astype(np.float64)
        predicted = model.design.family.mean(model.linear.predict(sample))
        residuals = actual - predicted
        name = _short(model.design.target.name)
        if model.family.link == "identity":
            yield from _residual_pictures(name, rows, actual, predicted)
        else:
            plot = partial(_calibration, actual, predicted, sample.weights_or_ones(), name)
            caption = (
                f"{rows}, grouped by their prediction, with 95% intervals. Points off the line suggest a missing term."
            )
            yield _draw("predicted", "Predicted against actual", caption, plot)
        if plain := [f for f, factor in enumerate(model.design.factors) if factor.multiplier is None]:
            f = max(plain, key=lambda f: model.importance.get(model.design.factors[f].name, 0))
            bars = partial(_by_category, sample.codes[:, f], sample.labels.lists[f], residuals)
            caption = f"The commonest levels, with their counts among {rows}. The line is the overall RMSE."
            yield _draw("categories", f"Error by {model.design.factors[f].name}", caption, bars, 0.38)
    if model.path and model.path.effects:
        caption = "How the leading terms shrink as the penalty grows. The dotted line is this model."
        yield _draw("path", "Penalty path", caption, partial(_path, model.path, model.alpha))
    if record and len(drops := record.drops) > 1:
        errors = {
            "This version": [d.score for d in drops],
            "The model live on arrival": [d.arrival_score for d in drops],
        }
        caption = "The error on arrival, where there is one, shows how the model does on the future."
        yield _draw("drop-errors", "Error across drops", caption, partial(_across, drops, errors, capitalised(score)))
        caption = "How far each drop's most unusual numeric column lies from its overall mean."
        shifts = partial(_across, drops, {"Shift": [d.shift for d in drops]}, "Standard deviations")
        yield _draw("drift", "Drift across drops", caption, shifts)


def pictures(model: Fitted, record: Record | None, sample: Block) -> list[Picture]:
    with _drawing, mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # glyphs that matplotlib's font lacks are the browser's to draw
        return list(_pictures(model, record, sample))
