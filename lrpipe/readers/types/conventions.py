"""Which decimal mark, order of day and month, and time zone the data uses."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from lrpipe.design.notation import Convention
from lrpipe.errors import InputError, listed
from lrpipe.readers.cells import zones
from lrpipe.readers.cells.numbers import EITHER
from lrpipe.readers.types.evidence import Evidence

Votes = Counter[str]  # cells by the one way in which they can be read, or EITHER


def leading(votes: Votes) -> str | None:
    """The way that most cells point to."""
    ranked = [each for each in votes.most_common() if each[0] != EITHER]
    tied = len(ranked) > 1 and ranked[0][1] == ranked[1][1]
    return None if tied or not ranked else ranked[0][0]


def proven(votes: Votes) -> str | None:
    """The same, unless so few cells point to it that they may be slips."""
    way = leading(votes)
    return way if way and 10 * votes[way] >= votes.total() else None


def settle(by_column: Mapping[str, Votes], used: Iterable[str]) -> Convention:
    """Nothing is settled where one column is written in two ways, as in files from two sources."""
    if any(len(votes.keys() - {EITHER}) > 1 for votes in by_column.values()):
        return Convention()
    usual = leading(sum(by_column.values(), Votes()))
    own = {name: proven(by_column[name]) for name in used if name in by_column}
    return Convention(usual, {name: way for name, way in own.items() if way and way != usual})


def way_in_file(column: str, settled: Convention, whole: Votes, own: Callable[[], Votes]) -> str | None:
    """The settled way, unless a file plainly has another. `whole` are its votes, and `own` gives this column's."""
    if len(whole.keys() - {EITHER}) > 1 and (way := proven(own())):
        return way
    way = proven(whole)
    if way and way != settled.usual:
        return way
    return settled.of(column) or leading(whole)


def training_zone(times: Iterable[Evidence], matters: bool) -> str:
    """The zone that these columns name, or else one that their offsets fit. It is "" if they have neither.

    UTC gives way to another zone, since it is how times are stored rather than where they happened.
    """
    times = list(times)
    named = {each.zone for evidence in times for each in evidence.declared if each.zone}
    local = sorted(named - {"UTC"})
    if len(local) > 1 and matters:
        raise InputError(f"The times are in several zones ({listed(local)}). Choose one clock with --timezone.")
    if len(local) == 1:
        return local[0]
    seen = {sighting for evidence in times for sighting in evidence.sightings}
    if seen and matters:
        return zones.zone_showing(seen)
    return "UTC" if named or seen else ""
