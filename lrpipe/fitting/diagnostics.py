"""What a careful analyst would look at before trusting a fit. Healthy data gets no remark."""

import shlex
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import polars as pl

from lrpipe.arrays import Array
from lrpipe.design.design import Variable
from lrpipe.errors import listed
from lrpipe.fitting.problem import Problem
from lrpipe.fitting.solvers.solver import Solution
from lrpipe.linalg.block import Block
from lrpipe.linalg.factorisation import Factorisation
from lrpipe.linalg.labels import factorise
from lrpipe.linalg.linear import Linear
from lrpipe.options.groups import Settings

LEAST_ROWS = 200  # fewer cannot tell outliers from a long tail


def review(problem: Problem, sample: Block | None, settings: Settings) -> list[str]:
    """One line for each finding in the data."""
    design = problem.design
    variables = [*design.numeric, *([design.target] if design.family_name == "gaussian" else [])]
    findings = _other_family(problem, sample) if sample else []
    columns = _sorted_columns(sample, len(variables)) if sample else []
    findings += _missing_codes(variables, columns, settings)
    if sample is not None and len(sample) >= LEAST_ROWS:
        swaying = variables if design.loss == "squared" else list(design.numeric)
        findings += _dominated(problem, swaying, columns, len(sample), settings)
        findings += _row_numbers(problem, sample, settings)
    for name in problem.design.code_like:
        option = shlex.quote(",".join([*settings.columns.categorical, name]))
        findings.append(
            f"{name} looks like a code, but is fitted as a quantity. "
            f"Pass --categorical {option}, or {_leave_out(name, settings)}."
        )
    findings += _respelled(problem)
    bent = {spline.name for spline in design.splines.each}
    if straight := [smooth.name for smooth in design.smooths if smooth.name not in bent and not smooth.optional]:
        findings.append(f"{listed(straight)} has too few distinct values to bend, and is fitted as a line.")
    return findings


def _other_family(problem: Problem, sample: Block) -> list[str]:
    design = problem.design
    low, high = (ends[sample.layout.target] for ends in (problem.moments.low, problem.moments.high))
    if not design.family.is_squared or design.absorbed or low != 0 or len(sample) < 30 or (sample.target % 1).any():
        return []
    if high == 1:
        return [f"{design.target.name} is yes or no, so a line can predict below 0 or above 1. Pass --family binomial."]
    if high > 1 and np.mean(sample.target == 0) >= 0.01 and sample.target.mean() > np.median(sample.target):
        return [f"{design.target.name} looks like a count, so a line can predict below 0. Pass --family poisson."]
    return []


def _members(problem: Problem, factor: Factorisation) -> dict[str, list[int]]:
    """The terms of each feature that are not aliased."""
    members: dict[str, list[int]] = defaultdict(list)
    owners = np.repeat(np.arange(len(problem.terms.groups)), problem.terms.sizes)
    for term in factor.kept[problem.columns[factor.kept] != 0]:
        members[problem.terms.groups[owners[term]].name].append(term)
    return members


def importance_of(problem: Problem, factor: Factorisation, beta: Array) -> dict[str, float]:
    """How much the mean squared error rises without each feature, the most important first."""
    losses = {}
    for name, terms in _members(problem, factor).items():
        # βᵀV⁻¹β for the feature's terms, with V = root·rootᵀ, by least squares to keep the digits.
        root = factor.whitener[terms] * factor.norms[terms, None]
        scaled = beta[terms] * factor.norms[terms]
        whitened = np.linalg.lstsq(root, scaled)[0] if len(terms) > 1 else scaled / np.linalg.norm(root)
        losses[name] = float(whitened @ whitened / problem.weight)
    return dict(sorted(losses.items(), key=lambda item: -item[1]))


def steps_without_each(problem: Problem, factor: Factorisation, linear: Linear) -> Iterator[tuple[str, Array]]:
    """For each feature, the step that takes its effect to 0 and moves the predictions least."""
    beta = linear.theta[problem.columns]
    if len(factor.kept) < len(beta):
        beta = factor.solve(problem.gram @ beta)
    for name, terms in _members(problem, factor).items():
        root = factor.whitener[terms] * factor.norms[terms, None]
        yield name, -problem.lift(factor.whitener @ np.linalg.lstsq(root, beta[terms] * factor.norms[terms])[0])


def importance_and_leak(problem: Problem, solution: Solution, settings: Settings) -> tuple[dict[str, float], list[str]]:
    """The importance in the least-squares fit, and a line on a feature that seems to give the target away."""
    if not problem.moments.complete:
        return {}, []
    factor = solution.factorisation or problem.factorisation
    beta = solution.linear.theta[problem.columns] if solution.factorisation else factor.solve(problem.right)
    losses = importance_of(problem, factor, beta)
    if len(losses) < 2 or not problem.design.intercept:
        return losses, []

    # A leak is largely made of the other features, and what it adds to them is the target itself.
    name, loss = next(iter(losses.items()))
    term = _members(problem, factor)[name][0]
    left = problem.linear(beta).squared_error(problem.moments) / problem.weight
    own_share = 1 / np.sum((factor.whitener[term] * factor.norms[term]) ** 2)
    plain = problem.columns[term] < problem.basis.target and not problem.terms.computed.any()
    if plain and loss > 19 * left and own_share < 0.8 and problem.moments.rows >= 10 * len(problem) + 100:
        return losses, [
            f"{name} explains {loss / (loss + left):.1%} of what the other features leave, so it may leak the "
            f"target. If it is not known before {problem.design.target.name}, {_leave_out(name, settings)}."
        ]
    return losses, []


def _leave_out(name: str, settings: Settings) -> str:
    """Advice repeats what the option already holds, since a new value replaces the old."""
    if settings.columns.formula:
        return "take it out of the formula"
    return f"pass --exclude {shlex.quote(','.join([*settings.columns.exclude, name]))}"


def _respelled(problem: Problem) -> list[str]:
    """Levels that differ only in case or in how an accent is encoded, where one is rare enough to be a slip."""
    findings = []
    basis = problem.basis
    for f, (factor, labels) in enumerate(zip(problem.design.factors, basis.labels.lists)):
        if len(factor.variables) == 1 and len(labels) <= 1000:
            rows = problem.moments.tally[basis.starts[f] - basis.dense :][: len(labels), 0]
            values = labels.filter(labels.str.contains(".", literal=True)).cast(pl.Float64, strict=False)
            if len(alike := values.filter(values.is_duplicated()).drop_nulls()):
                findings.append(
                    f"{factor.name} has levels that are one number written in two ways, such as {alike[0]:g}. "
                    "They are kept apart, as codes. If they are one, write them alike."
                )
            spelling = factorise(labels.str.normalize("NFC").str.to_lowercase())[0]
            if len(slips := labels.filter((rows > 0) & (10 * rows < np.bincount(spelling, rows)[spelling]))):
                which = f"repeat others in another case or encoding ({listed(slips, 3)})"
                findings.append(f"{factor.name} has rare levels that {which}. Fix them.")
    return findings


def _written(name: str) -> str:
    return name if name.isidentifier() or name.endswith(")") else f"`{name}`"


def _sorted_columns(sample: Block, count: int) -> list[Array]:
    """The values that each of the leading columns has, in order."""
    columns = np.sort(sample.values[:, :count].T, axis=1)  # missing values sort last
    return [column[: np.searchsorted(column, np.inf)].astype(np.float64) for column in columns]


def _missing_codes(variables: list[Variable], columns: list[Array], settings: Settings) -> list[str]:
    """One whole number that many rows share, well beyond the rest of a column, as -999 is."""
    findings = []
    for variable, values in zip(variables, columns):
        for code in values[[0, -1]].tolist() if variable.expr.column and len(values) >= 20 else ():
            rest = values[np.searchsorted(values, code, "right") :] if code == values[0] else values[values < code]
            count = len(values) - len(rest)
            if not code or code % 1 or count < max(3, len(values) / 500) or len(np.unique(rest)) < 5:
                continue
            gap = max(rest[0] - code, code - rest[-1])
            spread = rest[-1 - len(rest) // 20] - rest[len(rest) // 20]
            if gap > spread or (code < 0 <= rest[0] and code != -1) or (code == -1 and rest[0] >= 1):
                option = shlex.quote(",".join([*settings.reading.na_values, f"{code:.0f}"]))
                side = "below" if code < rest[0] else "above"
                findings.append(
                    f"{variable.name} is exactly {code:.0f} in {count / len(values):.1%} of the rows, far "
                    f"{side} the rest. If that means missing, pass --na-values={option}."
                )
    return findings


def _dominated(
    problem: Problem, variables: list[Variable], columns: list[Array], rows: int, settings: Settings
) -> list[str]:
    findings = []
    for j, (variable, values) in enumerate(zip(variables, columns)):
        if len(values) < LEAST_ROWS or ":" in variable.name or variable.whole or not problem.spreads[1 + j]:
            continue
        percentiles = values[[len(values) // 100, -1 - len(values) // 100]]
        low, high = percentiles + np.array([-3, 3]) * np.ptp(percentiles)
        bulk = values[np.searchsorted(values, low) : np.searchsorted(values, high, "right")]
        share = 1 - bulk.var() * len(bulk) / rows / problem.spreads[1 + j] ** 2
        below = problem.moments.low[j] < low
        above = problem.moments.high[j] > high
        if high > low and share > 0.9 and (below or above):
            few = max(len(values) - len(bulk), 1) / len(values)
            rule = (f"{low:.6g} < " if below else "") + _written(variable.name) + (f" < {high:.6g}" if above else "")
            rule = f"({settings.columns.where}) and {rule}" if settings.columns.where else rule
            effect = "dominate the fit" if variable is problem.design.target else "flatten its slope"
            effect = effect if problem.design.family.link == "identity" else "may decide its slope"
            effect = "flatten the end of its curve" if j in problem.design.smoothed else effect
            findings.append(
                f"{variable.name}: about {few:.2%} of the rows hold {min(share, 0.9999):.2%} of its variance and "
                f"{effect}. Pass --where {shlex.quote(rule)}."
            )
    return findings


def _row_numbers(problem: Problem, sample: Block, settings: Settings) -> list[str]:
    """Whole numbers that are all different and span about as many values as there are rows."""
    spans = (problem.moments.high - problem.moments.low + 1) / problem.moments.rows
    return [
        f"{variable.name} numbers the rows. If it is an identifier, {_leave_out(variable.name, settings)}."
        for j, variable in enumerate(problem.design.numeric)
        if 1 <= spans[j] <= 1.5
        and variable.expr.column
        and variable.name not in problem.design.code_like
        and (sample.values[:, j] % 1 == 0).all()
        and len(np.unique(sample.values[:, j])) == len(sample)
    ]
