"""The first look at all rows that poly, bs, cut and scale need before they can encode one."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from lrpipe.compute.engine import Engine
from lrpipe.data.dataset import PILOT_ROWS
from lrpipe.data.reducers import MomentsOf, RandomRows, Together
from lrpipe.data.source import SourceDataset
from lrpipe.design.design import Design, Variable
from lrpipe.design.expression import Expr
from lrpipe.design.scope import Summary
from lrpipe.errors import InputError
from lrpipe.linalg.block import Block
from lrpipe.linalg.moments import Moments, merge_moments
from lrpipe.options.groups import Settings
from lrpipe.readers.origins import parts_by_origin
from lrpipe.readers.parts import SourcePart
from lrpipe.readers.types.planner import Proposal, with_proposal

R = TypeVar("R")


def _read(design: Design, engine: Engine, files: list[list[SourcePart]]) -> list[tuple[Moments, list[Block]]]:
    """A file that cannot be read is passed over. The pass that learns from it will report it."""
    rows = sum(part.rows for parts in files for part in parts)
    reducer = Together([MomentsOf(0), RandomRows(min(1.0, PILOT_ROWS / max(rows, 1)))])

    def read(parts: list[SourcePart]) -> Any:
        return SourceDataset(design, engine, parts).reduce("Summarising", reducer)

    try:
        return [read([part for parts in files for part in parts])]
    except InputError:
        found = []
        for parts in files:
            with contextlib.suppress(InputError):
                found.append(read(parts))
        if not found:
            raise
        return found


def _summaries(proposal: Proposal, origins: Sequence[Any], settings: Settings, engine: Engine) -> dict[Expr, Summary]:
    """Over the rows that pass the filter."""
    wanted = proposal.design.pending
    numbers = tuple(Variable(", ".join(dict(expr.needs())), expr) for expr in wanted)
    always = Variable("", Expr("constant", value=0.0))
    design = Design(always, numbers, where=proposal.design.where, notation=proposal.design.notation)
    opened = parts_by_origin(origins, design, settings.reading, engine, None, proposal.guesses)
    files = [parts for parts in opened if isinstance(parts, list)]
    for error in (each for each in opened if isinstance(each, InputError) and not files):
        raise error
    found = _read(design, engine, files)
    moments = merge_moments([each for each, _ in found], 0)
    sample = Block.join([block for _, blocks in found for block in blocks])
    summaries = {}
    for j, (expr, rows) in enumerate(zip(wanted, moments.observed.tolist())):
        if not rows:
            raise InputError(f"No row that is left has a value for {numbers[j].name}. Take it out of the formula.")
        values = sample.column(j).astype(np.float64)
        deviation = math.sqrt(max(moments.squares[1 + j], 0) / max(rows - 1, 1))
        ends = float(moments.low[j]), float(moments.high[j])
        summaries[expr] = Summary(
            rows, float(moments.basis.shift[j]), deviation, *ends, np.sort(values[~np.isnan(values)])
        )
    return summaries


def with_design(
    origins: Sequence[Any], settings: Settings, engine: Engine, learn: Callable[[Proposal], R], unanimous: bool = False
) -> R:
    """As `with_proposal`, with all that the terms must learn first."""

    def complete(proposal: Proposal) -> R:
        summaries: dict[Expr, Summary] = {}
        while proposal.design.pending:
            summaries |= _summaries(proposal, origins, settings, engine)
            proposal = proposal.knowing(summaries)
        return learn(proposal)

    return with_proposal(origins, settings, engine, complete, unanimous)
