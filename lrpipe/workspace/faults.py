"""The rules that a new drop must pass. Each compares a sample of it with those of the recent drops."""

import math
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from lrpipe.arrays import Array
from lrpipe.design.batch import MISSING
from lrpipe.errors import counted, quoted
from lrpipe.workspace.sample import DropSample, Regression, root_mean_square, winsorised
from lrpipe.workspace.trial import CLEARLY, Fault, Rule, Trial, slope_ratio, unusual_ratio
from lrpipe.workspace.units import other_magnitude, rescaled_feature, rescaled_log, rescaled_target

ERROR_LIMIT = 3.0  # on the live model's RMSE, as a multiple of its usual one
SCORE_LIMIT = 3.0  # the same on the score of another family or loss
RATE_LIMIT = 4.0  # on the rate or the odds of events, beyond those of every recent drop
WILD = 10.0  # standard deviations
COLLAPSE = 0.25  # of the least share of usable rows in the recent drops


def first_fault(trial: Trial, is_correction: bool = False) -> Fault | None:
    """A correction is of the only drop so far, which may itself be the wrong one. It need only have live columns."""
    rules: list[Rule] = [_collapsed] if trial.recent else []
    if trial.new.rows and trial.earlier:
        rules += [_dead] if is_correction else [_swapped, _dead, _dead_offset, other_magnitude, _heavy]
        if trial.new.yardstick and not is_correction:
            rules += [
                _swapped_levels,
                rescaled_feature,
                rescaled_log,
                rescaled_target,
                _no_signal,
                _misfit if trial.design.family.is_squared else _worse_score,
                _other_rate,
                _moved_slope,
                _far_out,
            ]
    return next((fault for rule in rules for fault in rule(trial)), None)


def _collapsed(trial: Trial) -> Iterator[Fault]:
    new = trial.new
    usual = min((each.rows + 10) / (each.read + 10) for each in trial.recent)  # a small drop's share says little
    if new.rows < COLLAPSE * usual * new.read and usual * new.read >= 20:
        reason = max(new.dropped, key=new.dropped.__getitem__)
        where = f" ({trial.design.where.name})" if trial.design.where and "--where" in reason else ""
        where = f" ({trial.target})" if "target" in reason else where
        yield Fault(
            "short",
            f"Only {new.rows / new.read:.1%} of its {counted(new.read, 'row')} can be used, "
            f"against {usual:.0%} or more as a rule: {new.dropped[reason]:,} have {reason}{where}.",
        )


def _sameness(values: Array) -> Array:
    """(columns,): the share of the rows that have the column's commonest quartile, or are missing besides."""
    ordered = np.sort(values, axis=0)  # missing values sort last
    present = np.count_nonzero(~np.isnan(values), axis=0)
    quartiles = np.take_along_axis(ordered, np.outer([1, 2, 3], present) // 4, axis=0)
    same = np.max([np.count_nonzero(values == each, axis=0) for each in quartiles], axis=0)
    is_dead = present - same <= 0.02 * len(values)
    shares: Array = np.where(is_dead, 1 - (present - same) / len(values), same / len(values))
    return shares


def _column(sample: DropSample, feature: int | None) -> Array:
    """(rows, 1): a feature's values or codes, or for None the target."""
    factor = -1 if feature is None else feature - sample.block.layout.features
    if factor < 0:
        return sample.numbers[:, [-1 if feature is None else feature]]
    codes = sample.block.codes[:, [factor]]
    return np.where(codes == sample.block.labels.lists[factor].index_of(MISSING), np.nan, codes)


def _dead(trial: Trial) -> Iterator[Fault]:
    """A column that has one value or none, or a number that has one in half the rows, where it used to vary."""
    new = trial.new
    features = [*range(len(trial.names)), None]
    sameness = _sameness(np.hstack([_column(new, feature) for feature in features]))
    for feature, share in zip(features, sameness.tolist()):
        is_number = feature is None or feature < len(trial.design.numeric)
        is_outcome = feature is None and trial.design.family.link != "identity"  # which is often 0, and may be so more
        if share < (1 if is_outcome else 0.45 if is_number else 0.98):
            continue
        usual = [float(_sameness(_column(each, feature))[0]) for each in trial.earlier]
        most = 0.99 if share == 1 else 0.9 if share >= 0.98 else share / 5
        varied = [each < most for each in usual]
        if (
            not varied[-1]
            or 4 * sum(varied) < 3 * len(varied)
            or statistics.median(usual) ** (share**2 * len(new.block)) > 1e-6
        ):
            continue
        values = _column(new, feature)
        is_missing = bool(np.isnan(values).mean() > 0.5)
        if feature is None or (_matters(trial, feature) and (is_missing or _should_vary(trial, feature, usual))):
            name = trial.target if feature is None else trial.names[feature]
            distinct, counts = np.unique(values, return_counts=True)
            value = "missing" if is_missing else f"{distinct[counts.argmax()]:g}" if is_number else "the same"
            yield Fault(
                "broken",
                f"{name} has gone dead: it is {value} in {share:.0%} of the rows, "
                f"while as a rule at most {max(statistics.median(usual), 0.01):.0%} are alike.",
            )


def _dead_offset(trial: Trial) -> Iterator[Fault]:
    if (offset := trial.design.offset) and len(trial.new.block) >= 20:
        now, *usual = (_sameness(np.reshape(each.block.offset, (-1, 1)))[0] for each in (trial.new, *trial.earlier))
        if now == 1 and max(usual) < 0.5:
            yield Fault("broken", f"The offset {quoted(offset.name)} has gone dead: it is the same in every row.")


def _matters(trial: Trial, feature: int) -> bool:
    """To the model; or to the target, where outliers have flattened its slope or another feature stands in."""
    if trial.new.yardstick:
        model = trial.yardstick.model
        name = model.design.smoothed.get(feature) or trial.design.feature_names[feature]
        if feature < len(trial.design.numeric):
            name = trial.design.numeric[feature].whole or name
        gain = model.importance.get(name, 0) if model.importance else trial.yardstick.variances[feature]
        terms = trial.design.layout.features
        freedom = 1 if feature < terms else len(model.predictor.labels[feature - terms])
        if gain > max(0.0025, (16 + 2 * freedom) / model.rows) * model.family.root_deviance(model.score) ** 2:
            return True
    if feature >= len(trial.design.numeric):
        return False
    pairs = np.concatenate([each.numbers[:, [feature, -1]] for each in trial.earlier])
    pairs = pairs[~np.isnan(pairs[:, 0])]
    with np.errstate(all="ignore"):
        return len(pairs) > 16 and bool(np.corrcoef(winsorised(pairs).T)[0, 1] ** 2 > max(0.01, 16 / len(pairs)))


def _should_vary(trial: Trial, feature: int, usual: list[float]) -> bool:
    """The month is rightly constant in a day's drop. So drops of its size must have varied, or the errors show it."""
    new = trial.new
    alike = [share for each, share in zip(trial.earlier, usual) if each.rows <= 4 * new.rows]
    is_continuous = feature < len(trial.design.numeric) and statistics.median(usual) < 0.25
    if len(alike) >= (1 if is_continuous else 3):
        return True
    if not new.yardstick:
        return False
    noise = statistics.median(float(winsorised(each.residuals).var()) for each in trial.earlier)
    rise = winsorised(new.residuals).var() - noise
    effect = trial.yardstick.variances[feature] * new.slope**2
    return bool(rise > max(noise * max(0.2, CLEARLY * math.sqrt(2 / len(new.block))), effect / 4))


def _heavy(trial: Trial) -> Iterator[Fault]:
    """A wild weight would make the drop outweigh all the others."""
    if trial.design.weights and trial.moments:
        weight = trial.moments.weight / trial.moments.rows
        usual = max(float(each.block.weights.mean()) for each in trial.earlier)
        if weight > WILD**2 * usual:
            name = quoted(trial.design.weights.name)
            yield Fault(
                "broken", f"{name} has wild values: its mean is {weight:.4g}, against {usual:.4g} at most so far."
            )


def _swapped(trial: Trial) -> Iterator[Fault]:
    """A column whose values are unlike its own in any recent drop and like another's, which has moved too."""
    if len(trial.new.block) < 30:
        return
    new = trial.new.quantiles[1:4]
    earlier = np.array([each.quantiles[1:4] for each in trial.earlier])  # (drops, 3, numbers)

    def distance(a: Array, b: Array) -> Array:
        """Between quartiles, in the wider of the two interquartile ranges."""
        with np.errstate(all="ignore"):
            return np.asarray(np.abs(a - b).mean(axis=-2) / np.maximum(a[2] - a[0], b[..., 2, :] - b[..., 0, :]))

    moved = np.flatnonzero(distance(new, earlier).min(axis=0) > 0.5)
    names = [*trial.names[: len(trial.design.numeric)], trial.target]
    for j in moved:
        for k in moved[distance(new[:, [j]], earlier[-1][:, moved]) < 0.15]:
            yield Fault(
                "broken",
                f"The columns seem to be misaligned: {names[j]} has values like those of {names[k]}. "
                f"Its median is {new[1, j]:.4g}, against {earlier[-1, 1, j]:.4g} in the last drop.",
            )


def _swapped_levels(trial: Trial) -> Iterator[Fault]:
    """A category whose rows have levels that are new to it, and known to another."""
    new = trial.new
    known = trial.yardstick.model.linear.basis.labels.lists
    names = trial.names[len(trial.design.numeric) :]
    for f in np.flatnonzero((new.codes < 0).mean(axis=0) > 0.9).tolist():
        levels = new.block.labels.lists[f].gather(new.block.codes[:, f])
        for other in np.flatnonzero((new.codes < 0).mean(axis=0) > 0.5).tolist():
            if levels.n_unique() > 1 and levels.is_in(known[other].to_list()).sum() > 0.9 * len(levels):
                reason = f"{names[f]} has the levels of {names[other]}, such as {quoted(levels[0])}"
                yield Fault("broken", f"The columns seem to be misaligned: {reason}.")


def _has_fallen(new: Regression, earlier: Sequence[Regression], k: int) -> bool:
    """Nearly to 0, and by far more than it moves from one drop to the next."""
    slopes = [each.slopes[k] for each in earlier]
    step = float(np.abs(np.diff(slopes)).mean()) if len(slopes) > 1 else 0.0
    return slope_ratio(new, earlier, k) < 0.3 and new.slopes[k] < min(min(slopes) / 2, np.median(slopes) - 3 * step)


def _no_signal(trial: Trial) -> Iterator[Fault]:
    """The target no longer follows the predictions. If other slopes fit it, the world may have changed."""
    if not (new := trial.new.on_prediction) or new.slopes[0] > 0.7:
        return
    earlier = [each.on_prediction for each in trial.earlier if each.on_prediction]
    if not earlier or not _has_fallen(new, earlier, 0):
        return
    # On a calm day the slope falls too, but so do the errors.
    if trial.new.typical_rmse > statistics.median(each.typical_rmse for each in trial.earlier):
        usual = statistics.median(each.explained for each in earlier)
        refitted = (trial.new.on_effects or new).explained
        yield Fault(
            "change" if refitted > usual / 2 else "broken",
            f"The signal is lost: {trial.target} no longer follows the features as it did. "
            f"Its slope on the predictions is {new.slopes[0]:.2f}. {trial.scores}",
        )


def _moved_slope(trial: Trial) -> Iterator[Fault]:
    """A feature whose effect has changed by enough to add half to the usual squared error."""
    if trial.new.typical_rmse < 1.1 * min(each.typical_rmse for each in trial.earlier):
        return
    earlier = [each.on_effects for each in trial.earlier if each.on_effects]
    if not (new := trial.new.on_effects) or not earlier:
        return
    for k, feature in enumerate(trial.yardstick.leading):
        slopes = [each.slopes[k] for each in earlier]
        ratio = slope_ratio(new, earlier, k)
        misfit = (ratio - 1) * statistics.median(slopes) * new.spreads[k]
        is_material = misfit**2 > max(trial.yardstick.rmse * trial.design.family.is_squared, new.noise) ** 2 / 2
        if is_material and (_has_fallen(new, earlier, k) or unusual_ratio(new.slopes[k], slopes) != 1):
            what = "is lost" if abs(ratio) < 0.3 else "has changed"
            name = trial.names[feature]
            yield Fault(
                "change", f"The signal of {name} {what}: its effect is {ratio:.2f} times the usual. {trial.scores}"
            )


def _misfit(trial: Trial) -> Iterator[Fault]:
    """Far larger errors than usual. Few rows get room for one that is `WILD`."""
    new = trial.new
    usual = trial.usual_rmse
    overall = trial.rmse or root_mean_square(new.residuals)
    rmse = overall if new.familiar.all() else new.rmse
    rows = new.rows if new.familiar.all() else len(new.errors)
    extreme = WILD * max(usual, trial.yardstick.target_spread)
    is_wild = new.residuals.std() > extreme or (
        overall > extreme and (new.rows < 10 or overall > 2 * root_mean_square(new.residuals))
    )
    if not is_wild and rows * rmse**2 <= (rows * ERROR_LIMIT**2 + WILD**2) * usual**2:
        return
    ordinary = np.abs(new.errors) < 2 * ERROR_LIMIT * usual
    has_outliers = len(ordinary) > 0 and ordinary.mean() > 0.5 and root_mean_square(new.errors[ordinary]) < 1.5 * usual
    if is_wild or (has_outliers and not _is_by_level(new)):
        yield Fault("broken", f"{_wildest(trial)} {trial.scores}")
    else:
        yield Fault(
            "change", f"{trial.target} is {new.errors.mean():+.4g} off the predictions on average. {trial.scores}"
        )


def _worse_score(trial: Trial) -> Iterator[Fault]:
    """As `_misfit`, for another family or loss. A loss is there to bear a few wild targets."""
    new = trial.new
    is_whole = new.familiar.all() and trial.design.loss == "squared"
    rmse = (trial.rmse or new.rmse) if is_whole else new.rmse if trial.design.loss == "squared" else new.typical_rmse
    rows = new.rows if is_whole else len(new.errors)
    if rows * rmse**2 <= (rows * SCORE_LIMIT + WILD**2) * trial.usual_rmse**2:
        return
    if len(new.errors) and np.quantile(np.abs(new.errors), 0.9) < rmse / 2 and trial.design.family.link != "logit":
        yield Fault("broken", f"{_wildest(trial)} {trial.scores}")
    else:
        means = f"{new.target.mean():.4g} on average, and is predicted as {new.predictions.mean():.4g}"
        yield Fault("change", f"{trial.target} is {means}. {trial.scores}")


def _other_rate(trial: Trial) -> Iterator[Fault]:
    """Where events are rare, their loss or a flood of them hardly shows in a sample's errors."""
    new = trial.new
    family = trial.design.family
    if family.link == "identity":
        return
    expected = float(new.predictions.mean())
    earlier = [each.bias for each in trial.earlier]
    least = float(family.mean(new.predictor + min(earlier)).mean())
    if (
        trial.moments
        and trial.moments.high[-1] == 0
        and least * new.rows > CLEARLY**2 / 2
        and not family.has_dispersion
    ):
        yield Fault("broken", f"{trial.target} has gone dead: it is 0 in every row, and predicted as {expected:.3g}.")
    noise = max(each.residuals.std() for each in (new, *trial.earlier)) / math.sqrt(len(new.block))
    is_clear = abs(new.residuals.mean()) > CLEARLY * noise and new.familiar.mean() > 0.9
    if is_clear and max(min(earlier) - new.bias, new.bias - max(earlier)) > math.log(RATE_LIMIT):
        yield Fault(
            "change", f"{trial.target} is {new.target.mean():.4g} on average, and is predicted as {expected:.4g}."
        )


def _far_out(trial: Trial) -> Iterator[Fault]:
    """Where a feature's slope is small, wild values hardly show in the errors. Once learned, they would decide it."""
    predictor = trial.yardstick.model.predictor
    ends = _ends(trial)
    for j in range(len(trial.design.numeric) if trial.yardstick.model.rows >= 1000 else 0):
        low, high = predictor.low[j], predictor.high[j]
        beyond = np.array([low - ends[0, j], ends[1, j] - high])
        if low <= trial.new.quantiles[2, j] <= high and beyond.max() > WILD**2 * (high - low) > 0:
            yield Fault("broken", _wild_value(trial, j, ends[beyond.argmax(), j]))


def _is_by_level(sample: DropSample) -> bool:
    """Whether some levels of one category have moved as a whole."""
    residuals = sample.residuals
    factors = range(sample.block.layout.factors)
    left = (root_mean_square(residuals - sample.level_means(residuals, f)[sample.codes[:, f]]) for f in factors)
    return min(left, default=math.inf) < root_mean_square(residuals) / 2


def _ends(trial: Trial) -> Array:
    """(2, numbers): the least and the greatest values."""
    if trial.moments:
        return np.array([trial.moments.low, trial.moments.high])
    return np.array([np.fmin.reduce(trial.new.numbers), np.fmax.reduce(trial.new.numbers)])


def _wildest(trial: Trial) -> str:
    """Names the value that lies furthest out, by its effect on an error."""
    predictor = trial.yardstick.model.predictor
    ends = _ends(trial)
    sizes = np.abs((ends - predictor.centres) * predictor.theta[1 : 1 + ends.shape[1]])
    end, j = np.unravel_index(np.nan_to_num(sizes, posinf=0).argmax(), sizes.shape)
    if trial.design.offset and predictor.low[j] <= ends[end, j] <= predictor.high[j]:
        return f"Some rows are far off their predictions. Look for wild values of {quoted(trial.design.offset.name)}."
    return _wild_value(trial, int(j), float(ends[end, j]))


def _wild_value(trial: Trial, j: int, value: float) -> str:
    predictor = trial.yardstick.model.predictor
    name = trial.names[j] if j < len(trial.design.numeric) else trial.target
    return (
        f"{name} has wild values, as far as {value:.4g}, "
        f"where training had {predictor.low[j]:.4g} to {predictor.high[j]:.4g}."
    )
