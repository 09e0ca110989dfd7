"""What a retrain keeps, deletes and reads. Nothing here does I/O. Drops are known by content, not by name."""

import fnmatch
import posixpath
import re
from collections.abc import Sequence
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from lrpipe.errors import InputError, counted, listed, printable, suggestion
from lrpipe.options.groups import SHAPES_MODEL, SHAPES_ROWS, Settings
from lrpipe.readers.files import File, name_order, root_of
from lrpipe.workspace.manifest import LEARNED, SUPERSEDED, Drop, Manifest, Seen
from lrpipe.workspace.names import as_earlier
from lrpipe.workspace.order import discounts_of

SHRUNK = 0.1  # nothing with under this share of the rows takes another's place unasked


class Request(Struct, frozen=True):
    settings: Settings
    data: list[str] | None = None  # given by `run`, which has the workspace remember it and the settings
    accept: str | None = None  # the name of a drop, or a folder or glob of them
    forget: str | None = None
    settle: bool = False  # whether to pass over files that seem to be still in writing


class Listing(Struct, frozen=True):
    files: list[File]  # in name order
    contents: dict[str, str]  # of each file, by name
    damaged: frozenset[str] = frozenset()  # contents of the drops to accept whose stored rows fail their checksums


class Arrival(Struct, frozen=True):
    file: File
    drop: Drop


class Plan(Struct, frozen=True):
    """Ingest and the check each return a new one, until every arrival is in the manifest and it can be committed."""

    manifest: Manifest  # the commit deletes the rows of every drop that it lacks
    arrivals: list[Arrival]  # in name order
    holders: dict[str, File]  # by content, the first file that has it
    approved: frozenset[str]  # contents that were learned before or that the user accepts, so that no check applies
    skipped: dict[str, str]  # copies, and the drop that each repeats
    gated: bool  # False if the user asked for the change, or the world has shown it to last
    vanished: frozenset[str] = frozenset()  # contents that a file had at the last run, and none has now
    decided: frozenset[str] = frozenset()  # contents that the check has dealt with


class FileState(Enum):
    """What has become of a drop's file."""

    PRESENT = auto()  # some file has had the drop's content since the last run, under whatever name
    RETURNED = auto()  # a file has newly come to have it
    GONE = auto()
    REWRITTEN = auto()  # it holds content that no drop has
    NOW_ACCEPTED = auto()  # it holds the content of another drop, which is accepted
    NOW_SET_ASIDE = auto()  # it holds the content of another drop, which is not


class Action(Enum):
    KEEP = auto()
    DELETE = auto()  # what its file now holds, if unknown, arrives as a new drop
    REPLACE = auto()
    READ_AGAIN = auto()
    REFUSE = auto()  # its rows are needed and cannot be had


def action_for(drop: Drop, file: FileState, reencoding: bool) -> Action:
    """`reencoding` means that new options make all stored rows useless."""
    is_there = file in (FileState.PRESENT, FileState.RETURNED)
    match drop.state, file:
        case "quarantined" | "set aside", _ if drop.stored and reencoding and is_there:
            return Action.READ_AGAIN
        case "quarantined" | "set aside", FileState.GONE if drop.stored and reencoding and not drop.implausible:
            return Action.REFUSE
        case "forgotten" | "set aside", _:
            return Action.KEEP
        case "replaced" | "repeated", _:
            return Action.DELETE if file is FileState.RETURNED else Action.KEEP
        case "quarantined", FileState.NOW_ACCEPTED:
            return Action.DELETE
        # New options may make an unreadable file readable, but they make no file plausible.
        case "quarantined", _ if drop.implausible:
            return Action.KEEP
        case "quarantined", FileState.RETURNED if not drop.stored:  # as a file does each time, while we may not read it
            return Action.DELETE
        case "quarantined", _:
            return Action.KEEP if (is_there or drop.stored) and not reencoding else Action.DELETE
        case "accepted" | "pruned", FileState.NOW_ACCEPTED:
            return Action.REPLACE
        case "pruned", _:
            return Action.KEEP
        # A rewritten file's old rows stay until its new ones pass the check.
        case "accepted", _ if drop.stored and not reencoding:
            return Action.KEEP
        case "accepted", _ if is_there or (file is FileState.REWRITTEN and reencoding):
            return Action.READ_AGAIN
        case _:
            return Action.REFUSE


def plan(manifest: Manifest, listing: Listing, request: Request) -> Plan:
    gated = not changed_options(manifest.settings, request.settings, SHAPES_MODEL)
    holders = {listing.contents[file.name]: file for file in reversed(listing.files)}
    skipped = _copies(manifest, listing, holders)
    manifest = _with_options(_renamed(manifest, listing, request, holders), request)
    approved = set()
    if request.accept is not None:
        wanted = [drops[0] for drops in named(manifest, listing, request.accept)]
        wanted = [drop for drop in wanted if drop.state != "accepted" or drop.content in listing.damaged]
        manifest = manifest.with_drops(_accepted(drop, listing) for drop in wanted)
        approved = {drop.content for drop in wanted}
        gated = gated and not wanted
    if request.forget is not None:
        manifest = _forgetting(manifest, named(manifest, listing, request.forget))
        gated = False
    manifest = _revived(manifest, request.settings, holders)
    kept, arrivals, again = _sort_out(manifest, listing, holders, approved)
    files = {file.name: Seen(file.size, file.stamp, listing.contents[file.name]) for file in listing.files}
    vanished = frozenset(seen.content for seen in manifest.files.values()) - holders.keys()
    manifest = replace(manifest, drops=tuple(kept), files=files)
    return Plan(manifest, arrivals, holders, frozenset(approved | again), skipped, gated, vanished)


def changed_options(before: Settings, after: Settings, names: Sequence[str]) -> list[str]:
    return [name for name in names if before[name] != after[name]]


def _with_options(manifest: Manifest, request: Request) -> Manifest:
    changed = set(changed_options(manifest.settings, request.settings, SHAPES_ROWS))
    if changed:
        manifest = replace(manifest, encoding="")
    if changed - {"seed", "test_size", "bad_rows"}:
        manifest = replace(manifest, design=None)
    if changed & {"family", "power", "loss", "quantile"}:  # those were in another score
        manifest = manifest.with_drops(replace(drop, arrival_score=None) for drop in manifest.drops)
    if request.data is not None:
        manifest = replace(manifest, data=request.data, options=request.settings.options())
    return manifest


def _renamed(manifest: Manifest, listing: Listing, request: Request, holders: dict[str, File]) -> Manifest:
    """With each drop under the name that its file now has.

    Names are relative to DATA. So under another DATA, those that stay behind get names like ../2023/sales.csv,
    unless most are there again, as when the folder has moved. A drop whose file had left yields its name.
    """
    in_place = sum(listing.contents.get(drop.name) == drop.content for drop in manifest.learned)
    old = new = ""
    if request.data not in (None, manifest.data) and 2 * in_place <= len(manifest.learned):
        old = root_of(manifest.data, (drop.name for drop in manifest.drops))
        new = root_of(request.data or [], listing.contents)

    def name_of(drop: Drop) -> str:
        if listing.contents.get(drop.name) == drop.content:
            return drop.name
        if holder := holders.get(drop.content):
            # A copy that stood beside it, such as latest.csv, may be overwritten with other rows.
            seen = manifest.files.get(holder.name)
            is_old_copy = old == new and seen and seen.content == drop.content and drop.name not in listing.contents
            return drop.name if is_old_copy else holder.name
        if old != new:
            return posixpath.relpath(f"/{old}/{drop.name}", f"/{new}")
        is_reused = drop.state in LEARNED and drop.name in listing.contents and drop.name not in manifest.files
        return as_earlier(drop.name, manifest.next_version) if is_reused else drop.name

    return replace(manifest, drops=tuple(replace(drop, name=name_of(drop)) for drop in manifest.drops))


def _accepted(drop: Drop, listing: Listing) -> Drop:
    stored = None if drop.content in listing.damaged else drop.stored
    return replace(drop, state="accepted", reason="", cause="", stored=stored)


def _forgetting(manifest: Manifest, groups: list[list[Drop]]) -> Manifest:
    """The rows of the earlier states of a forgotten drop are deleted with its own."""
    firsts = (next((drop for drop in drops if drop.state != "forgotten"), None) for drops in groups)
    gone = {
        drop.content: Drop(drop.name, drop.content, "forgotten", first_row=drop.first_row) for drop in firsts if drop
    }
    earlier = [drop for drop in manifest.drops if drop.state in SUPERSEDED and gone.keys() & drop.successors]
    return manifest.with_drops(replace(drop, stored=None) for drop in earlier).with_drops(gone.values(), last=True)


def _revived(manifest: Manifest, settings: Settings, holders: dict[str, File]) -> Manifest:
    """A pruned drop that the window has come to hold again is read again, if its file is there."""
    pruned = [drop for drop in manifest.drops if drop.state == "pruned" and drop.content in holders]
    window = discounts_of(manifest, settings) if pruned else {}
    return manifest.with_drops(replace(drop, state="accepted") for drop in pruned if drop.content in window)


def _sort_out(
    manifest: Manifest, listing: Listing, holders: dict[str, File], approved: set[str]
) -> tuple[list[Drop], list[Arrival], set[str]]:
    """The drops that need no reading, the files to read, and the contents of those that are read again."""
    reencoding = not manifest.encoding
    learned = {drop.content: drop.state in LEARNED for drop in manifest.drops}
    rows = {drop.content: drop.rows for drop in manifest.drops}
    arrivals = {content: Arrival(file, Drop(file.name, content, "accepted")) for content, file in holders.items()}
    kept = []
    again = set()
    lost = []
    for drop in manifest.drops:
        name = drop.name if drop.name in listing.contents or drop.content not in holders else holders[drop.content].name
        content = listing.contents.get(name, "")
        action = action_for(drop, _file_state(drop, content, manifest.files.get(name), learned), reencoding)
        match action:
            case Action.KEEP | Action.REPLACE:
                if action is Action.REPLACE and (reencoding or rows[content] >= SHRUNK * drop.rows):
                    drop = replace(drop, state="replaced", successors=(content,), kept=content not in approved)
                kept.append(replace(drop, stored=None) if reencoding else drop)
                arrivals.pop(drop.content, None)
            case Action.DELETE:
                pass
            case Action.READ_AGAIN:
                arrivals[content] = Arrival(holders[content], replace(drop, content=content, stored=None))
                again |= {content} if drop.state == "accepted" else set()
            case Action.REFUSE:
                lost.append(drop.name)
    if lost:
        raise InputError(
            f"{counted(len(lost), 'drop')} must be read again, but DATA no longer has the files: {listed(lost, 4)}. "
            "Put them back, `lrpipe forget` them, or use a new workspace."
        )
    return kept, sorted(arrivals.values(), key=lambda arrival: name_order(arrival.file.name)), again


def _file_state(drop: Drop, content: str, seen: Seen | None, learned: dict[str, bool]) -> FileState:
    if not content:
        return FileState.GONE
    if content == drop.content:
        return FileState.PRESENT if seen and seen.content == content else FileState.RETURNED
    if content not in learned:
        return FileState.REWRITTEN
    return FileState.NOW_ACCEPTED if learned[content] else FileState.NOW_SET_ASIDE


def _copies(manifest: Manifest, listing: Listing, holders: dict[str, File]) -> dict[str, str]:
    """Files that have newly come to repeat a drop or an earlier file, with its name."""
    originals = {content: file.name for content, file in holders.items()}
    originals |= {drop.content: drop.name for drop in manifest.drops}
    seen = {name: file.content for name, file in manifest.files.items()}
    new = {name: content for name, content in listing.contents.items() if seen.get(name) != content}
    return {name: originals[content] for name, content in new.items() if originals[content] != name}


def named(manifest: Manifest, listing: Listing, path: str) -> list[list[Drop]]:
    """For each name that `path` stands for, its drops. What the file now holds comes first.

    It may be a name relative to DATA, a path that ends in one, or a folder or glob of them.
    """
    names = sorted({drop.name for drop in manifest.drops} | listing.contents.keys())
    tails = {name: re.sub(r"^(\.\./)+", "", name) for name in names}
    endings = [name for name, tail in tails.items() if f"/{path}".endswith(f"/{tail}")]
    found = sorted(endings, key=lambda name: (name != path, -len(tails[name])))[:1]
    found = found or [
        name for name in names if name.startswith(f"{path.rstrip('/')}/") or fnmatch.fnmatchcase(name, path)
    ]
    if not found:
        raise InputError(f"There is no drop named {printable(path)}. {suggestion(path, names)}")
    groups = (_drops_named(manifest, name, listing.contents.get(name, "")) for name in found)
    return [drops for drops in groups if len(found) == 1 or drops[0].state not in SUPERSEDED]


def _drops_named(manifest: Manifest, name: str, content: str) -> list[Drop]:
    drops = [drop for drop in reversed(manifest.drops) if drop.name == name or drop.content == content]
    unread = Drop(name, content, "quarantined")  # stands for a file that no run has got through
    return sorted(drops, key=lambda drop: (drop.content != content, drop.state in SUPERSEDED)) or [unread]
