"""Planning, as tables. No file is touched."""

import pytest

from lrpipe.data.drop import Contents
from lrpipe.errors import InputError
from lrpipe.options.groups import Settings
from lrpipe.readers.files import File
from lrpipe.workspace.manifest import Drop, Manifest, Seen
from lrpipe.workspace.plan import FileState, Listing, Request, action_for, plan

ROWS = Contents([1] * 6, "float64", 6)
DROPS = {
    "accepted": Drop("a", "A", "accepted", stored=ROWS),
    "unread": Drop("a", "A", "accepted"),
    "implausible": Drop("a", "A", "quarantined", "cents", ROWS, implausible=True),
    "unreadable": Drop("a", "A", "quarantined", "empty"),
    "overlapping": Drop("a", "A", "quarantined", "half", ROWS, cause="overlap"),
    "aside": Drop("a", "A", "set aside", stored=ROWS),
    "replaced": Drop("a", "A", "replaced", stored=ROWS, successors=("B",)),
    "pruned": Drop("a", "A", "pruned"),
    "forgotten": Drop("a", "A", "forgotten"),
}
OTHER = Drop("b", "B", "accepted", stored=ROWS)
ACTIONS = """
    drop         reencoding  PRESENT     RETURNED    GONE    REWRITTEN   NOW_ACCEPTED  NOW_SET_ASIDE
    accepted     no          KEEP        KEEP        KEEP    KEEP        REPLACE       KEEP
    accepted     yes         READ_AGAIN  READ_AGAIN  REFUSE  READ_AGAIN  REPLACE       REFUSE
    unread       no          READ_AGAIN  READ_AGAIN  REFUSE  REFUSE      REPLACE       REFUSE
    unread       yes         READ_AGAIN  READ_AGAIN  REFUSE  READ_AGAIN  REPLACE       REFUSE
    pruned       no          KEEP        KEEP        KEEP    KEEP        REPLACE       KEEP
    pruned       yes         KEEP        KEEP        KEEP    KEEP        REPLACE       KEEP
    implausible  no          KEEP        KEEP        KEEP    KEEP        DELETE        KEEP
    implausible  yes         READ_AGAIN  READ_AGAIN  KEEP    KEEP        DELETE        KEEP
    overlapping  no          KEEP        KEEP        KEEP    KEEP        DELETE        KEEP
    overlapping  yes         READ_AGAIN  READ_AGAIN  REFUSE  DELETE      DELETE        DELETE
    unreadable   no          KEEP        DELETE      DELETE  DELETE      DELETE        DELETE
    unreadable   yes         DELETE      DELETE      DELETE  DELETE      DELETE        DELETE
    aside        no          KEEP        KEEP        KEEP    KEEP        KEEP          KEEP
    aside        yes         READ_AGAIN  READ_AGAIN  REFUSE  KEEP        KEEP          KEEP
    replaced     no          KEEP        DELETE      KEEP    KEEP        KEEP          KEEP
    replaced     yes         KEEP        DELETE      KEEP    KEEP        KEEP          KEEP
    forgotten    no          KEEP        KEEP        KEEP    KEEP        KEEP          KEEP
    forgotten    yes         KEEP        KEEP        KEEP    KEEP        KEEP          KEEP
"""
HEADING, *TABLE = map(str.split, ACTIONS.strip().splitlines())


@pytest.mark.parametrize("row", TABLE, ids=lambda row: "-".join(row[:2]))
def test_every_state_has_its_action(row):
    drop, reencoding, *actions = row
    found = {file.name: action_for(DROPS[drop], file, reencoding == "yes").name for file in FileState}
    assert found == dict(zip(HEADING[2:], actions))


def manifest_of(*drops):
    files = {drop.name: Seen(1, "", drop.content) for drop in drops}
    return Manifest(data=["data"], options={"target": "y"}, design="design", encoding="e", drops=drops, files=files)


def planned(manifest, files, accept=None, forget=None, damaged="", **options):
    """`files` is like "a=A b=B": names and contents."""
    contents = dict(pair.split("=") for pair in files.split())
    listing = Listing([File(f"data/{name}", name, 1, "") for name in contents], contents, frozenset(damaged))
    request = Request(Settings.of({"target": "y"} | options), ["data"] if options else None, accept, forget)
    return plan(manifest, listing, request)


def kept(result):
    """Like "a=A:accepted+", where + marks stored rows."""
    return " ".join(f"{d.name}={d.content}:{d.state}{'+' if d.stored else ''}" for d in result.manifest.drops)


def read(result):
    """Like "a=A!", where ! marks a drop that skips the check."""
    return " ".join(
        f"{each.drop.name}={each.drop.content}{'!' * (each.drop.content in result.approved)}"
        for each in result.arrivals
    )


# The drop a=A is in some state, and b=B is accepted.
CASES = {
    "nothing new": ("accepted", "a=A b=B", {}, "a=A:accepted+ b=B:accepted+", ""),
    "new files": ("accepted", "c9=C c10=D", {}, "a=A:accepted+ b=B:accepted+", "c9=C c10=D"),
    "two new copies": ("accepted", "c=C d=C", {}, "a=A:accepted+ b=B:accepted+", "c=C"),
    "renamed": ("accepted", "b=B c=A", {}, "c=A:accepted+ b=B:accepted+", ""),
    "rotated": ("accepted", "a=C c=A", {}, "c=A:accepted+ b=B:accepted+", "a=C"),
    "swapped": ("accepted", "a=B b=A", {}, "b=A:accepted+ a=B:accepted+", ""),
    "rewritten": ("accepted", "a=C", {}, "a=A:accepted+ b=B:accepted+", "a=C"),
    "overwritten by a copy": ("accepted", "a=B b=B", {}, "a=A:replaced+ b=B:accepted+", ""),
    "repaired": ("unreadable", "a=C", {}, "b=B:accepted+", "a=C"),
    "forgotten and renamed": ("forgotten", "c=A", {}, "c=A:forgotten b=B:accepted+", ""),
    "new penalty": ("accepted", "", {"alpha": 1}, "a=A:accepted+ b=B:accepted+", ""),
    "new seed": ("accepted", "a=C b=B", {"seed": 1}, "", "a=C! b=B!"),
    "new seed, implausible": ("implausible", "a=A b=B", {"seed": 1}, "", "a=A b=B!"),
    "new seed, unreadable": ("unreadable", "a=A b=B", {"seed": 1}, "", "a=A b=B!"),
    "accept stored": ("implausible", "", {"accept": "a"}, "a=A:accepted+ b=B:accepted+", ""),
    "accept forgotten": ("forgotten", "a=A", {"accept": "data/a"}, "b=B:accepted+", "a=A!"),
    "accept damaged": ("accepted", "a=A", {"accept": "a", "damaged": "A"}, "b=B:accepted+", "a=A!"),
    "accept again": ("accepted", "a=A", {"accept": "a"}, "a=A:accepted+ b=B:accepted+", ""),
    "pruned, and in the window": ("pruned", "a=A", {}, "b=B:accepted+", "a=A!"),
    "pruned, and outside it": ("pruned", "a=A", {"window": 1}, "a=A:pruned b=B:accepted+", ""),
    "forget a successor": ("replaced", "", {"forget": "b"}, "a=A:replaced b=B:forgotten", ""),
    "forget": ("accepted", "a=A", {"forget": "a"}, "b=B:accepted+ a=A:forgotten", ""),
    "forget unread": ("accepted", "c=C", {"forget": "c"}, "a=A:accepted+ b=B:accepted+ c=C:forgotten", ""),
}


@pytest.mark.parametrize("case", CASES)
def test_what_is_kept_and_what_is_read(case):
    state, files, request, *expected = CASES[case]
    manifest = manifest_of(DROPS[state], OTHER)
    result = planned(manifest, files, **request)
    assert [kept(result), read(result)] == expected
    assert result.gated == (not request or case == "accept again")
    assert manifest == manifest_of(DROPS[state], OTHER)


@pytest.mark.parametrize(
    ("options", "design", "encoding"),
    [({"alpha": 1.0}, "design", "e"), ({"seed": 1}, "design", ""), ({"where": "x > 0"}, None, "")],
)
def test_options_undo_only_what_they_shape(options, design, encoding):
    manifest = planned(manifest_of(OTHER), "b=B", **options).manifest
    assert (manifest.design, manifest.encoding, manifest.options) == (design, encoding, {"target": "y"} | options)


def test_a_copy_is_reported_once():
    first = planned(manifest_of(OTHER), "a=B b=B")
    assert first.skipped == {"a": "b"}
    assert planned(first.manifest, "a=B b=B").skipped == {}


@pytest.mark.parametrize(
    ("asked", "message"), [({"seed": 1}, "no longer has the files: b"), ({"forget": "z"}, "no drop named z")]
)
def test_what_cannot_be_done_is_refused(asked, message):
    with pytest.raises(InputError, match=message):
        planned(manifest_of(OTHER), "", **asked)
