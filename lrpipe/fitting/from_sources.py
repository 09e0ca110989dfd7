"""One model from all rows of some files or a table, at once: no workspace, and no held-out rows."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from lrpipe.compute import progress
from lrpipe.compute.engine import Engine
from lrpipe.compute.temporary import clear_abandoned
from lrpipe.data.dataset import Dataset
from lrpipe.data.gathering import Drops, gathered, with_knots
from lrpipe.data.source import SourceDataset
from lrpipe.data.summaries import with_design
from lrpipe.fitting.train import train
from lrpipe.model.fitted import Fitted
from lrpipe.options.groups import Reading, Settings
from lrpipe.readers.contents import Unchanged
from lrpipe.readers.files import File
from lrpipe.readers.origins import all_opened, parts_by_origin
from lrpipe.readers.parts import Split, keyed, side_key
from lrpipe.readers.types.planner import Proposal


class Fit(NamedTuple):
    model: Fitted
    dataset: Dataset  # only its sample and tally remain
    seconds: dict[str, float]


def open_drops(
    origins: Sequence[Any], proposal: Proposal, reading: Reading, engine: Engine, split: Split | None
) -> Drops:
    opened = all_opened(parts_by_origin(origins, proposal.design, reading, engine, split, proposal.guesses))
    names = [origin.name if isinstance(origin, File) else "" for origin in origins]
    taken: set[str] = set()
    return [keyed(parts, side_key(parts[0].opening, name, taken)) for name, parts in zip(names, opened) if parts]


def fit_sources(origins: Sequence[Any], settings: Settings, engine: Engine) -> Fit:
    seconds = dict.fromkeys(("ingest", "shuffle", "train"), 0.0)
    clear_abandoned(settings.resources.scratch)
    unchanged = Unchanged([origin for origin in origins if isinstance(origin, File)])
    with contextlib.ExitStack() as stack:

        def gather(proposal: Proposal) -> Dataset:
            opening = functools.partial(open_drops, origins, proposal, settings.reading, engine)
            stack.close()  # the temporary store of a disproved proposal
            dataset = stack.enter_context(gathered(proposal.design, proposal.levels, opening, settings, engine))
            proposal.guesses.check_levels(dataset.tally)
            return dataset

        with progress.timed(seconds, "ingest"), unchanged:
            dataset = with_design(origins, settings, engine, gather)
        rereads_files = isinstance(dataset, SourceDataset)
        with progress.timed(seconds, "train"), unchanged if rereads_files else contextlib.nullcontext():
            model = train(with_knots(dataset), settings).model
    return Fit(model, dataset, seconds)
