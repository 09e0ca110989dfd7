"""What a retrain keeps, deletes and reads. Nothing here does I/O. Drops are known by content, not by name."""

from collections.abc import Sequence
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from lrpipe.errors import InputError, counted, listed, printable, suggestion
from lrpipe.options.groups import SHAPES_MODEL, SHAPES_ROWS, Settings
from lrpipe.readers.files import File, name_order
from lrpipe.workspace.manifest import Drop, Manifest, Seen


class Request(Struct, frozen=True):
    settings: Settings
    data: list[str] | None = None  # given by `run`, which has the workspace remember it and the settings
    accept: str | None = None  # the name of a drop
    forget: str | None = None


class Listing(Struct, frozen=True):
    files: list[File]  # in name order
    contents: dict[str, str]  # of each file, by name
    damaged: bool = False  # whether the stored rows of the drop to accept fail their checksums


class Arrival(Struct, frozen=True):
    file: File
    drop: Drop
    approved: bool = False  # accepted earlier or by the user, so that it cannot be quarantined


class Plan(Struct, frozen=True):
    """Ingest and the check each return a new one, until every arrival is in the manifest and it can be committed."""

    manifest: Manifest  # the commit deletes the rows of every drop that it lacks
    arrivals: list[Arrival]  # in name order
    added: list[str]
    skipped: dict[str, str]  # copies, and the drop that each repeats
    gated: bool  # False if the user asked for the change
    quarantined: dict[str, str] = {}  # new ones, and why


class FileState(Enum):
    """What has become of a drop's file."""

    PRESENT = auto()  # some file has the drop's content, under whatever name
    GONE = auto()
    REWRITTEN = auto()  # it holds content that no drop has
    NOW_ACCEPTED = auto()  # it holds the content of another drop, which is accepted
    NOW_SET_ASIDE = auto()  # it holds the content of another drop, which is quarantined or forgotten


class Action(Enum):
    KEEP = auto()
    DELETE = auto()  # what its file now holds, if unknown, arrives as a new drop
    READ_AGAIN = auto()
    REFUSE = auto()  # its rows are needed and cannot be had


def action_for(drop: Drop, file: FileState, reencoding: bool) -> Action:
    """`reencoding` means that new options make all stored rows useless."""
    match drop.state, file:
        case "forgotten", _:
            return Action.KEEP
        # New options may make an unreadable file readable, but they make no file plausible.
        case "quarantined", FileState.PRESENT | FileState.GONE if drop.implausible:
            return Action.KEEP
        case "quarantined", FileState.PRESENT if not reencoding:
            return Action.KEEP
        case "quarantined", _:
            return Action.DELETE
        case "accepted", FileState.NOW_ACCEPTED:
            return Action.DELETE
        # A rewritten file's old rows stay until its new ones pass the check, and `admit` replaces them.
        case "accepted", _ if drop.stored and not reencoding:
            return Action.KEEP
        case "accepted", FileState.PRESENT:
            return Action.READ_AGAIN
        case "accepted", FileState.REWRITTEN if reencoding:
            return Action.READ_AGAIN
        case _:
            return Action.REFUSE


def plan(manifest: Manifest, listing: Listing, request: Request) -> Plan:
    gated = not changed_options(manifest.settings, request.settings, SHAPES_MODEL)
    manifest = _with_options(manifest, request)
    added = []
    if request.accept is not None:
        drop = named(manifest, listing, request.accept)[0]
        if drop.state != "accepted" or listing.damaged:
            stored = None if listing.damaged else drop.stored
            manifest = admit(manifest, replace(drop, state="accepted", reason="", stored=stored))
            added = [drop.name] if stored else []
            gated = False
    if request.forget is not None:
        remembered = [drop for drop in named(manifest, listing, request.forget) if drop.state != "forgotten"]
        if remembered:
            manifest = admit(manifest, Drop(remembered[0].name, remembered[0].content, "forgotten"))
        gated = False

    holders = {listing.contents[file.name]: file for file in reversed(listing.files)}  # the first with each content
    kept, arrivals = _sort_out(manifest, listing, holders)
    skipped = _copies(manifest, listing, holders)
    files = {file.name: Seen(file.size, file.stamp, listing.contents[file.name]) for file in listing.files}
    return Plan(replace(manifest, drops=tuple(kept), files=files), arrivals, added, skipped, gated)


def changed_options(before: Settings, after: Settings, names: Sequence[str]) -> list[str]:
    return [name for name in names if before[name] != after[name]]


def _with_options(manifest: Manifest, request: Request) -> Manifest:
    changed = set(changed_options(manifest.settings, request.settings, SHAPES_ROWS))
    if changed:
        manifest = replace(manifest, encoding="")
    if changed - {"seed", "test_size", "bad_rows"}:
        manifest = replace(manifest, design=None)
    if request.data is not None:
        manifest = replace(manifest, data=request.data, options=request.settings.options())
    return manifest


def _sort_out(manifest: Manifest, listing: Listing, holders: dict[str, File]) -> tuple[list[Drop], list[Arrival]]:
    """The drops that need no reading, under the names that their files now have, and the files to read."""
    reencoding = not manifest.encoding
    accepted = {drop.content: drop.state == "accepted" for drop in manifest.drops}
    arrivals = {content: Arrival(file, Drop(file.name, content, "accepted")) for content, file in holders.items()}
    kept = []
    lost = []
    for drop in manifest.drops:
        if drop.content in holders and listing.contents.get(drop.name) != drop.content:
            drop = replace(drop, name=holders[drop.content].name)
        content = listing.contents.get(drop.name, "")
        match action_for(drop, _file_state(drop, content, accepted), reencoding):
            case Action.KEEP:
                kept.append(replace(drop, stored=None) if reencoding else drop)
                arrivals.pop(drop.content, None)
            case Action.DELETE:
                pass
            case Action.READ_AGAIN:
                arrivals[content] = Arrival(holders[content], replace(drop, content=content, stored=None), True)
            case Action.REFUSE:
                lost.append(drop.name)
    if lost:
        raise InputError(
            f"{counted(len(lost), 'drop')} must be read again, but DATA no longer has the files: {listed(lost, 4)}. "
            "Put them back, `lrpipe forget` them, or use a new workspace."
        )
    return kept, sorted(arrivals.values(), key=lambda arrival: name_order(arrival.file.name))


def _file_state(drop: Drop, content: str, accepted: dict[str, bool]) -> FileState:
    if not content:
        return FileState.GONE
    if content == drop.content:
        return FileState.PRESENT
    if content not in accepted:
        return FileState.REWRITTEN
    return FileState.NOW_ACCEPTED if accepted[content] else FileState.NOW_SET_ASIDE


def _copies(manifest: Manifest, listing: Listing, holders: dict[str, File]) -> dict[str, str]:
    """Files that have newly come to repeat a drop or an earlier file, with its name."""
    originals = {content: file.name for content, file in holders.items()}
    originals |= {drop.content: drop.name for drop in manifest.drops}
    seen = {name: file.content for name, file in manifest.files.items()}
    new = {name: content for name, content in listing.contents.items() if seen.get(name) != content}
    return {name: originals[content] for name, content in new.items() if originals[content] != name}


def named(manifest: Manifest, listing: Listing, path: str) -> list[Drop]:
    """The drops under a name relative to DATA, or a path that ends in one. What the file now holds comes first."""
    names = {drop.name for drop in manifest.drops} | listing.contents.keys()
    name = max((name for name in names if f"/{path}".endswith(f"/{name}")), key=len, default=None)
    if name is None:
        raise InputError(f"There is no drop named {printable(path)}. {suggestion(path, sorted(names))}")
    content = listing.contents.get(name, "")
    drops = [drop for drop in reversed(manifest.drops) if drop.name == name or drop.content == content]
    unread = Drop(name, content, "quarantined")  # stands for a file that no run has got through
    return sorted(drops, key=lambda drop: drop.content != content) or [unread]


def admit(manifest: Manifest, drop: Drop) -> Manifest:
    """With `drop` as the latest arrival. An accepted one takes the place of the accepted one with its name."""
    others = [other for other in manifest.drops if other.content != drop.content]
    if drop.state == "accepted":
        others = [other for other in others if other.name != drop.name or other.state != "accepted"]
    return replace(manifest, drops=(*others, drop))
