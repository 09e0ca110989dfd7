"""A filter for a fitted model's new data, which may name columns that training never read."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from lrpipe.compute.engine import Engine
from lrpipe.design.design import Design, columns_of, needs_of
from lrpipe.design.language import split_definition
from lrpipe.design.planning import named_columns
from lrpipe.design.scope import fold_name
from lrpipe.options.groups import Columns, Settings
from lrpipe.readers.types.planner import with_proposal


def _needed(definitions: Sequence[str], text: str) -> tuple[str, ...]:
    """Those of the derived columns that the text rests on."""
    needed: list[str] = []
    for definition in reversed(definitions):
        named = map(fold_name, named_columns(Columns(where=text, derive=tuple(needed))))
        if fold_name(split_definition(definition)[0]) in named:
            needed.insert(0, definition)
    return tuple(needed)


def with_filter(
    design: Design, trained: Columns, text: str, origins: Sequence[Any], settings: Settings, engine: Engine
) -> Design:
    """The design with this filter in place of its own. Its notation stands, and the data settles what that lacks."""
    target = columns_of([design.target])[0]
    roles = Columns(formula=f"I(isna(`{target}`)) ~ 1", where=text, derive=_needed(trained.derive, text))
    planned = with_proposal(origins, replace(settings, columns=roles), engine, lambda proposal: proposal.design)
    ours, theirs = design.notation, planned.notation
    has_times = any(kind in ("time", "clock") for _, kind in needs_of(design.variables))
    notation = replace(
        ours,
        date_order=ours.date_order if ours.date_order.usual else theirs.date_order,
        zone=ours.zone if has_times else theirs.zone,
        currencies=theirs.currencies | ours.currencies,
        durations=tuple(dict.fromkeys([*ours.durations, *theirs.durations])),
    )
    return replace(design, where=planned.where, notation=notation)
