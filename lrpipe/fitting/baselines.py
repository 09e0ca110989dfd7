"""The level that each category's terms are measured from, and what is amiss with it."""

import polars as pl

from lrpipe.design.batch import MISSING
from lrpipe.design.design import JOINER, Variable
from lrpipe.errors import InputError, counted, listed, quoted, suggestion
from lrpipe.fitting.problem import Problem
from lrpipe.options.groups import Settings


def baselines_of(problem: Problem) -> dict[str, str]:
    return {name: level for group in problem.terms.groups for name, level in group.baselines.items()}


def review_baselines(problem: Problem, settings: Settings, first_fit: bool) -> list[str]:
    """A line for each finding. A choice that the data belies is an error, except in a retrain, which must go on."""
    baselines = baselines_of(problem)
    findings = []
    rare: dict[str, str] = {}
    for variable, rows in _rows_by_level(problem).items():
        if mismatch := _mismatch(variable, rows):
            if first_fit:
                raise InputError(f"--formula: {mismatch}")
            findings.append(mismatch)
        elif variable.name in baselines:
            rare[variable.name] = _rare(variable, baselines[variable.name], rows, settings)
        elif variable.baseline is not None:
            why = "under a penalty" if settings.penalty.applies else "in this formula"
            findings.append(f"{variable.name} chooses a baseline, but {why} every level has a term of its own.")
    if names := [name for name, finding in rare.items() if finding]:
        others = f" So it is with {listed(names[1:])}." if names[1:] else ""
        findings.append(rare[names[0]] + others)
    return list(dict.fromkeys(findings))


def commonest_levels(problem: Problem) -> dict[str, str]:
    tops = ((variable, rows.top_k(1, by=["rows", "level"])) for variable, rows in _rows_by_level(problem).items())
    return {variable.name: top["level"][0] for variable, top in tops if len(top)}


def _rows_by_level(problem: Problem) -> dict[Variable, pl.DataFrame]:
    """For each category, its levels and their `rows`."""
    basis = problem.basis
    found = {}
    for f, factor in enumerate(problem.design.factors):
        labels = basis.labels.lists[f]
        rows = problem.moments.tally[basis.starts[f] - basis.dense :][: len(labels), 0]
        for i, variable in enumerate(factor.categories):
            frame = pl.DataFrame({"level": labels, "rows": rows}).filter(pl.col("rows") > 0)
            if len(factor.variables) > 1:
                frame = frame.group_by(pl.col("level").str.split(JOINER).list.get(i)).sum()
            found[variable] = frame.filter(pl.col("level") != MISSING)
    return found


def _mismatch(variable: Variable, rows: pl.DataFrame) -> str:
    if not variable.listed and variable.baseline is None:
        return ""
    levels = rows["level"].sort().to_list()
    first = variable.baseline or variable.order[0]
    if variable.listed and (others := sorted(set(levels) - set(variable.order))):
        return f"{variable.name} does not list {listed(others, 4)}. Add each level, or leave its rows out with --where."
    if first not in levels and first != MISSING:
        return f"{variable.name} has the baseline {quoted(first)}, which no row has. {suggestion(first, levels)}"
    return ""


def _rare(variable: Variable, baseline: str, rows: pl.DataFrame, settings: Settings) -> str:
    """Every term of the category then carries the baseline's own large error."""
    own = int(rows.filter(pl.col("level") == baseline)["rows"].sum())
    commonest = rows.filter(pl.col("rows") == pl.col("rows").max()).sort("level")
    if commonest.is_empty():
        return ""
    level, most = commonest.row(0)
    if not (own < min(1000, most / 100) or own < min(30, most / 10)):
        return ""
    column = variable.expr.column
    name = "..." if column is None else column if column.isidentifier() else f"`{column}`"
    where = "in the formula" if settings.columns.formula else "in a --formula"
    return (
        f"The baseline of {variable.name}, {baseline}, has only {counted(own, 'row')}, so it is rare and all its terms "
        f"are imprecise. For a common one, write C({name}, Treatment({level!r})) {where}."
    )
