"""Results as data and as plain sentences, shared by the terminal, the notebook and the HTML report."""

import math
import sys
from collections.abc import Iterator

from lrpipe.design.design import needs_of
from lrpipe.errors import counted, listed
from lrpipe.model.fitted import Fitted
from lrpipe.model.record import Curve, Record
from lrpipe.model.sums import Scores


def number(value: float | None, digits: int = 4) -> str:
    if value is None or math.isnan(value):
        return "–"
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e9 else f"{value:,.{digits}g}"


def capitalised(name: str) -> str:
    return name[0].upper() + name[1:]


def headline(model: Fitted) -> str:
    design = model.design
    how = f"{model.solver} solver"
    if design.family_name != "gaussian":
        power = f" of power {design.power:g}" if design.family_name == "tweedie" else ""
        how = f"{design.family_name} family{power}, {design.family.link} link"
        how += "" if model.solver == "exact" else f", {model.solver} solver"
    if design.loss != "squared":
        how = "Huber loss" if design.loss == "huber" else f"quantile {design.quantile:g}"
    if model.alpha:
        ratio = model.settings.penalty.l1_ratio
        penalty = "ridge" if ratio == 0 else "lasso" if ratio == 1 else "elastic net"
        how += f", {penalty} with alpha {number(model.alpha)}"
        if model.settings.penalty.alpha == "auto":
            how += " by cross-validation"
    size = f"{counted(model.rows, 'row')}, {counted(len(model.coefficients), 'term')}"
    size += f", {counted(len(model.smooths), 'smooth')}" if model.smooths else ""
    event = f" = {design.event}" if design.event else ""
    offset = f", offset {design.offset.name}" if design.offset else ""
    return f"{design.target.name}{event}: {size}, {how}{offset}"


def _deviances(model: Fitted) -> Iterator[str]:
    if model.deviance is None:  # as for a stream
        yield f"RMSE {number(model.rmse)}"
        return
    if not (inference := model.inference):
        yield f"Deviance {number(model.deviance, 6)}, null deviance {number(model.null_deviance, 6)}"
        return
    null = f"null deviance {number(model.null_deviance, 6)} on {model.rows - model.design.intercept:,}"
    yield f"Deviance {number(model.deviance, 6)} on {inference.df_residual:,} df, {null}"
    dispersion = number(model.dispersion) if model.design.family.has_dispersion else "taken to be 1"
    criteria = f", AIC {number(inference.aic, 6)}, BIC {number(inference.bic, 6)}" if inference.aic is not None else ""
    yield f"Dispersion {dispersion}{criteria}, RMSE {number(model.rmse)}"


def _losses(model: Fitted) -> Iterator[str]:
    scale = "" if model.scale is None else f", scale {number(model.scale)}"
    yield f"Mean {model.family.score_name} {number(model.score, 6)}{scale}, RMSE {number(model.rmse)}"


def fit_statistics(model: Fitted) -> Iterator[str]:
    inference = model.inference
    is_least_squares = model.design.is_least_squares
    is_loss = model.design.loss != "squared"
    yield from _least_squares(model) if is_least_squares else _losses(model) if is_loss else _deviances(model)
    if inference and inference.kind == "robust":
        yield f"Standard errors are robust ({'HC1' if is_least_squares else 'HC0'})"
    elif inference and model.design.cluster:
        names = " and ".join(each.name for each in model.design.clusters)
        least = " in the smaller way" * (len(model.design.clusters) > 1)
        yield f"Standard errors are clustered on {names} ({inference.df_tests + 1:,} clusters{least})"


def _is_discounted(model: Fitted) -> bool:
    return bool(model.half_life) or model.settings.retraining.half_life not in (None, "auto")


def _least_squares(model: Fitted) -> Iterator[str]:
    inference = model.inference
    weighted = "Weighted " if model.design.weights or _is_discounted(model) else ""
    scale = f" on the scale of {model.design.target.name}" if model.design.transformed else ""
    first = f"{weighted}RMSE {number(model.rmse)}{scale}, R² {number(model.r2)}"
    if absorption := model.absorption:
        yield from (f"Absorbed {name}: {counted(count, 'level')}" for name, count in absorption.levels.items())
        adjusted = f", adjusted R² {number(inference.adjusted_r2)}" if inference else ""
        yield f"{first}{adjusted}, within R² {number(absorption.within_r2)}"
        return
    if inference is None:
        yield first
        return
    from scipy.special import fdtrc

    adjusted = number(inference.adjusted_r2)
    sigma = number(inference.residual_sd)
    yield f"{first}, adjusted R² {adjusted}, residual standard error {sigma}"
    test = ""
    if inference.f_statistic is not None:
        p = float(fdtrc(inference.df_model, inference.df_tests, inference.f_statistic))
        test = f"F {number(inference.f_statistic)} on {inference.df_model} and {inference.df_tests:,} df "
        test += "(p < 2e-16), " if p < 2e-16 else f"(p = {p:.2g}), "
    criteria = f"AIC {number(inference.aic)}, BIC {number(inference.bic)}"
    yield f"{test}{criteria}, condition number {number(model.condition, 3)}"


def _notation(model: Fitted) -> Iterator[str]:
    """What was concluded from the data, where another reading is conceivable."""
    notation = model.design.notation
    if notation.decimal.usual == "," and not model.settings.reading.decimal:
        yield "decimal commas"
    if notation.date_order.usual and any(kind in ("time", "clock") for _, kind in needs_of(model.design.variables)):
        yield f"dates as {model.settings.reading.date_order or notation.date_order.usual}"
    if notation.zone and model.design.reads_clock:
        hint = "" if model.settings.columns.timezone else " (--timezone sets another)"
        yield f"times on the clock of {notation.zone}{hint}"


def data_notes(model: Fitted, whole: bool = False) -> Iterator[str]:
    """Unless `whole`, long lists are cut."""
    most = sys.maxsize if whole else 5
    if model.baselines:
        yield "Baselines: " + listed((f"{name} = {level}" for name, level in model.baselines.items()), most)
    if read := list(_notation(model)):
        yield "Read with " + ", ".join(read)
    if model.dropped:
        yield "Rows dropped: " + ", ".join(f"{count:,} with {reason}" for reason, count in model.dropped.items())
    if model.missing:
        counts = (f"{name} ({count:,})" for name, count in model.missing.items())
        imputed = ", imputed" if model.design.missing == "impute" else ""
        yield f"Missing or undefined values{imputed}: {listed(counts, 4)}"
    if model.design.left_out:
        reasons = (f"{name} ({why})" for name, why in model.design.left_out.items())
        yield f"Left out unless named: {listed(reasons, most)}"
    if model.aliased:
        yield f"Aliased, since earlier terms determine them: {listed(model.aliased, 6)}"


def score_rises(model: Fitted) -> dict[str, float]:
    """How much the model's own score would rise without each feature. Older models know that only by term."""
    if model.feature_importance:
        return model.feature_importance
    family = model.family
    deviance = family.root_deviance(model.score) ** 2
    if not family.is_squared:
        return {name: family.score(loss) for name, loss in model.importance.items()}
    return {name: math.sqrt(deviance + loss) - model.score for name, loss in model.importance.items()}


def importance(model: Fitted) -> Iterator[str]:
    if len(score_rises(model)) > 1:
        rises = (f"{name} {'+' * (rise >= 0)}{number(rise, 3)}" for name, rise in score_rises(model).items())
        yield f"{capitalised(model.family.score_name)} without each feature: {listed(rises, 3)}"


def convergence(model: Fitted) -> str:
    descent = model.descent
    if model.absorption:
        return "The absorbed effects " + ("converged." if model.absorption.converged else "have not converged.")
    if descent is None and not model.design.is_least_squares:
        return f"It reached the optimum, in {model.passes} pass{'es' * (model.passes > 1)} over the rows."
    if descent is None:
        return "It was solved directly, so there was nothing to converge."
    excess = descent.excess_cost
    distance = "" if excess is None else f", with a cost {100 * excess:.2g}% above the optimum"
    if model.solver == "exact":
        return "The lasso did not settle: some features are nearly collinear. Lower --l1-ratio."
    work = counted(descent.epochs, "epoch")
    if descent.finishing_steps:
        method = "conjugate gradient" if model.design.is_least_squares else "Newton's method"
        work += f" and {counted(descent.finishing_steps, 'step')} of {method}"
    if descent.converged:
        return f"Training converged in {work}{distance if excess and excess > 1e-12 else ''}."
    solving = model.settings.solving
    finding = "has not converged" + (distance or ", as far as can be proved")
    if solving.epochs == descent.epochs:
        remedy = "Raise --epochs, or leave out the rate." if solving.textbook else "Raise --epochs, or leave it out."
        return f"Training ran out of epochs after {descent.epochs:,} and {finding}. {remedy}"
    remedy = "Give more --epochs, or leave out the rate." if solving.textbook else "Add --alpha, or use --solver exact."
    return f"Training stopped after {work} and {finding}. {remedy}"


def own_scores(model: Fitted, scores: Scores) -> str:
    """Of another family or loss than that of least squares."""
    gain = 1 - scores.score / scores.baseline if scores.baseline else 0.0
    verdict = f", {abs(gain):.0%} {'better' if gain >= 0 else 'worse'} than a constant's ({number(scores.baseline)})"
    others = {"log loss": scores.log_loss, "Brier": scores.brier, "AUC": scores.auc}
    if scores.log_loss is None:
        others = {"MAE": scores.mae, "RMSE": scores.rmse}
    further = ", ".join(f"{name} {number(value)}" for name, value in others.items())
    return f"{model.family.score_name} {number(scores.score)}{verdict if scores.baseline else ''}; {further}"


def in_own_units(scores: Scores) -> str:
    """What follows the scores of a transformed target, without its full stop."""
    if not (own := scores.original):
        return ""
    return f". In its own units: RMSE {number(own.rmse)}, MAE {number(own.mae)}, R² {number(own.r2)}"


def quality(model: Fitted, record: Record | None) -> str:
    scale = f", on the scale of {model.design.target.name}" if model.design.transformed else ""
    if record is None or record.test is None:
        if model.deviance is not None and model.null_deviance:
            explained = 1 - model.deviance / model.null_deviance
            return f"No rows were held out. In training, it explains {explained:.1%} of the deviance."
        if not model.family.is_squared:
            return f"No rows were held out. In training, the {model.family.score_name} is {number(model.score)}{scale}."
        return f"No rows were held out. In training, RMSE is {number(model.rmse)} and R² {number(model.r2)}{scale}."
    test = record.test
    scale += in_own_units(test)
    if not model.family.is_squared:
        return f"On {counted(test.rows, 'held-out row')}: {own_scores(model, test)}{scale}."
    gain = 1 - test.rmse / test.baseline_rmse if test.baseline_rmse else 0.0
    side = "better" if gain >= 0 else "worse"
    verdict = f"{abs(gain):.0%} {side} than predicting the mean ({number(test.baseline_rmse)})"
    scores = f"RMSE {number(test.rmse)}, {verdict}; MAE {number(test.mae)}, R² {number(test.r2)}"
    return f"On {counted(test.rows, 'held-out row')}: {scores}{scale}."


def cross_validation(model: Fitted, record: Record) -> Iterator[str]:
    if found := record.cross_validation:
        spread = "on one fold" if found.spread is None else f"± {number(found.spread, 2)} over the folds"
        yield f"Cross-validated {model.family.score_name} is {number(found.score)} {spread}."


def more_data(curve: Curve | None) -> str:
    if curve is None:
        return "There are too few rows to draw learning curves."
    if curve.too_simple:
        met = f"the learning curves have met, after about {curve.enough_rows:,} rows, but the residuals bend"
        return f"More data would not help, and the model is too simple: {met}. Add {' + '.join(curve.too_simple)}."
    if curve.verdict == "plateau":
        return f"More data would not help: the learning curves have met, after about {curve.enough_rows:,} rows."
    lead = 1 - curve.train_cost[-1] / curve.cv_cost[-1]
    return f"More data still helps (high variance): training cost is {lead:.0%} below cross-validation cost."


def option(value: object) -> str:
    if isinstance(value, list | tuple):
        return listed(map(str, value)) or "none"
    return "none" if value is None else str(value)


def changes(model: Fitted, record: Record) -> Iterator[str]:
    if record.previous is None:
        first = "is the first, and " if record.version == 1 else ""
        yield f"It {first}has learned from {counted(len(record.drops), 'drop')}."
        return
    drops = {"added": record.added, "removed": record.removed}
    steps = [f"{verb} {listed(names, 3)}" for verb, names in drops.items() if names]
    steps += [f"{name} {option(before)} → {option(now)}" for name, (before, now) in record.options.items()]
    yield f"Since version {record.previous}: {'; '.join(steps) or 'no other drops or options'}."
    if record.moved:
        moves = (f"{move.term} {number(move.before)} → {number(move.after)}" for move in record.moved[:2])
        yield f"Moved most: {listed(moves)}."
    if record.shrunk:
        yield f"Held: it has learned from far fewer rows than the live model's {record.shrunk:,}."
    elif record.held and record.gate:
        live, new = map(number, record.gate)
        score = model.family.score_name
        yield f"Held: on the drops that both have learned its {score} is {new}, against the live model's {live}."
