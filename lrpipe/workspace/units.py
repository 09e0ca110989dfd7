"""The rules that tell a change of unit from a change in the world."""

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping

import numpy as np

from lrpipe.design.design import Design
from lrpipe.errors import quoted
from lrpipe.workspace.sample import DropSample, winsorised
from lrpipe.workspace.trial import CLEARLY, UNIT_RATIO, Fault, Trial, slope_ratio, unusual_ratio

MAGNITUDE_LIMIT = 1.0  # on the move of a column's mean log10|x|
_DECADES = {"log": 1 / math.log(10), "log1p": 1 / math.log(10), "log2": math.log10(2), "log10": 1.0}


def _unit_fault(name: str, ratio: float) -> Fault:
    factor = max(ratio, 1 / ratio)
    size = f"{factor:,.{1 if factor < 10 else 0}f} times {'larger' if ratio > 1 else 'smaller'}"
    return Fault("unlike", f"The values of {name} are about {size} than in earlier drops. Check their unit.")


def _sample_magnitudes(design: Design, sample: DropSample) -> dict[str, tuple[float, float]]:
    """As ingest measures a file, with a standard error. A logarithm gives the magnitude of its argument."""
    found = {}
    for variable, values in zip((*design.numeric, design.target), sample.numbers.T):
        values = values[np.isfinite(values) & (values != 0)]
        if len(values) >= 5 and np.ptp(values) > 0 and (variable.expr.column or variable.expr.op in _DECADES):
            logs = np.log10(np.abs(values)) if variable.expr.column else values * _DECADES[variable.expr.op]
            argument = variable.expr.args[0].column if variable.expr.args else None
            found[argument or variable.name] = float(logs.mean()), float(logs.std() / math.sqrt(len(logs)))
    return found


def other_magnitude(trial: Trial) -> Iterator[Fault]:
    """A column whose size is unlike both its recent median and the last drop's, as when dollars become cents."""
    new: Mapping[str, tuple[float, float]] = {name: (size, 0.0) for name, size in trial.new.magnitudes.items()}
    recent = [each.magnitudes for each in trial.recent]
    if not new:
        new = _sample_magnitudes(trial.design, trial.new)
        sampled = (_sample_magnitudes(trial.design, each) for each in trial.earlier)
        recent = [{name: size for name, (size, _) in each.items()} for each in sampled]
    for name, (size, error) in new.items():
        if earlier := [each[name] for each in recent if name in each]:
            usual = statistics.median_low(earlier), statistics.median_high(earlier), earlier[-1]
            move = min((size - each for each in usual), key=abs)
            if abs(move) > MAGNITUDE_LIMIT + 3 * error:
                yield _unit_fault(quoted(name), 10**move)


def _is_about(value: float, ratio: float) -> bool:
    return value > 0 and abs(math.log(value / ratio)) < 0.5 * abs(math.log(ratio))


def _may_be_unit(growth: float) -> bool:
    """Cheap tests like this one spare most drops the regressions on all recent ones."""
    return growth > 0 and max(growth, 1 / growth) ** 2 > UNIT_RATIO


def _spread(sample: DropSample, feature: int) -> float:
    """From the median to each end. Their geometric mean is little moved by one long tail."""
    low, median, high = sample.quantiles[::2, feature].tolist()
    halves = [half for half in (median - low, high - median) if 0 < half < math.inf]
    return statistics.geometric_mean(halves) if halves else 0.0


def rescaled_feature(trial: Trial) -> Iterator[Fault]:
    """A feature that has grown as its slope has shrunk says the same as before, in another unit.

    The last three drops count by themselves too, since the slope may have changed just before.
    """
    numbers = [(k, j) for k, j in enumerate(trial.yardstick.leading) if j < len(trial.design.numeric)]
    for recent, (k, j) in itertools.product((trial.earlier, trial.earlier[-3:]), numbers):
        spread = _spread(trial.new, j)
        spreads = [_spread(each, j) for each in recent]
        growth = spread / (statistics.median(spreads) or math.inf)
        if not _may_be_unit(growth):
            continue
        earlier = [each.on_effects for each in recent if each.on_effects]
        if not (new := trial.new.on_effects) or not earlier:
            continue
        shrinkage = slope_ratio(new, earlier, k)
        slopes = [each.slopes[k] for each in earlier]
        is_new = unusual_ratio(new.slopes[k], slopes) != 1 or unusual_ratio(spread, spreads) != 1
        if is_new and shrinkage > 0 and _is_about(growth, 1 / shrinkage):
            yield _unit_fault(trial.names[j], 1 / shrinkage)


def rescaled_log(trial: Trial) -> Iterator[Fault]:
    """Under a logarithm, a change of unit shifts a column and so the errors. The target must have doubled or halved."""
    new = trial.new
    theta = trial.yardstick.model.predictor.theta
    bias = new.bias - statistics.median(each.bias for each in trial.earlier)
    if len(new.block) < 15 or abs(bias) * new.slope < CLEARLY * winsorised(new.residuals).std() / math.sqrt(
        len(new.block)
    ):
        return
    for j, variable in enumerate((*trial.design.numeric, trial.design.target)):
        if variable.expr.op in _DECADES:
            decades = _DECADES[variable.expr.op]
            shift = float(new.quantiles[2, j] - trial.usual_quantiles[2, j])
            ratio = unusual_ratio(
                10 ** (decades * new.quantiles[2, j]),
                [10 ** (decades * each.quantiles[2, j]) for each in trial.earlier],
            )
            is_large = ratio != 1 and (variable is not trial.design.target or not 0.5 < ratio < 2)
            if is_large and abs(bias + theta[1 + j] * shift) < abs(bias) / 3:
                yield _unit_fault(quoted(variable.expr.args[0].column or variable.name), ratio)


def _has_other_zeros(trial: Trial) -> bool:
    """No unit changes the share of targets that are 0."""
    now = float(np.mean(trial.new.target == 0))
    usual = statistics.median(float(np.mean(each.target == 0)) for each in trial.earlier)
    rows = min(len(each.block) for each in (trial.new, *trial.earlier))
    return abs(now - usual) > CLEARLY * math.sqrt(usual * (1 - usual) / rows)


def rescaled_target(trial: Trial) -> Iterator[Fault]:
    """The signal, the noise and every quantile have grown alike."""
    if not trial.design.family.has_dispersion:  # counts and shares have no unit
        return
    if trial.design.family.link == "log" and _has_other_zeros(trial):
        return
    now = trial.new.quantiles[:, -1]
    usual = trial.usual_quantiles[:, -1]
    scale = now @ usual / max(usual @ usual, 1e-300)
    if not _may_be_unit(scale) or (np.abs(now - scale * usual) > 0.25 * np.abs(now) + 0.02 * np.ptp(now)).any():
        return
    earlier = [each.on_prediction for each in trial.earlier if each.on_prediction]
    if not (new := trial.new.on_prediction) or not earlier:
        return
    ratio = unusual_ratio(new.slopes[0], [each.slopes[0] for each in earlier])
    noise = new.noise / max(statistics.median(each.noise for each in earlier), 1e-300)
    if ratio != 1 and slope_ratio(new, earlier, 0) != 1 and _is_about(noise, ratio) and _is_about(scale, ratio):
        yield _unit_fault(trial.target, scale)
