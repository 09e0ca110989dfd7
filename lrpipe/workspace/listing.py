"""Looks at the data's files, so that planning need not."""

from msgspec.structs import replace

from lrpipe.compute import permissions, progress, storage
from lrpipe.data.drop import DamagedDrop
from lrpipe.errors import listed, printable
from lrpipe.readers.contents import UNREADABLE, segment_hashes
from lrpipe.readers.files import File, find_files
from lrpipe.readers.settling import unsettled
from lrpipe.workspace.folder import digest
from lrpipe.workspace.manifest import Drop
from lrpipe.workspace.plan import Listing, named
from lrpipe.workspace.session import Session


def list_files(session: Session) -> Listing:
    """Opens only the files whose size or stamp has changed."""
    manifest = session.before
    request = session.request
    data = manifest.data if request.data is None else request.data
    with progress.timed(session.seconds, "ingest"):
        found = find_files(data, required=request.data is not None, announce=True)
        files = [file for file in found if not file.url.startswith(f"{session.workspace.url}/")]
        session.engine.check_visible([file.url for file in files[:1] + files[-1:]], "DATA")
        files = _as_last_settled(session, files) if request.settle else files
        unseen = manifest.unseen(files)
        _protect(session, unseen)
        contents = {name: seen.content for name, seen in manifest.files.items()}
        for file, hashes in segment_hashes(unseen, session.engine).items():
            # Empty or unreadable files are alike only in that, so each is a drop of its own.
            contents[file.name] = digest(hashes, file.keys, "" if file.size and UNREADABLE not in hashes else file.name)
    if not found:
        progress.note(f"There are no data files in {listed(map(storage.shown, data))}.")
    listing = Listing(files, {file.name: contents[file.name] for file in files})
    wanted = [] if request.accept is None else [drops[0] for drops in named(manifest, listing, request.accept)]
    damaged = [drop.content for drop in wanted if drop.state == "accepted" and _is_damaged(session, drop)]
    return replace(listing, damaged=frozenset(damaged))


def _as_last_settled(session: Session, files: list[File]) -> list[File]:
    """A file that is being written counts as what it was at the last run, if it was there."""
    seen = session.before.files
    changed = session.before.unseen(files)
    busy = unsettled(changed, {name: each.size for name, each in seen.items()})
    if busy:
        progress.note(f"Still being written, and so left for the next run: {listed(file.name for file in busy)}.")
    earlier = {
        file: File(file.url, file.name, seen[file.name].size, seen[file.name].stamp)
        for file in busy
        if file.name in seen and seen[file.name].content
    }
    return [earlier.get(file, file) for file in files if file in earlier or file not in busy]


def _protect(session: Session, files: list[File]) -> None:
    workspace = session.workspace
    mode = permissions.mode_for(workspace.url, [file.url for file in files])
    if permissions.restrict(workspace.url, mode) and session.before.versions:
        progress.note(f"Fewer people may now read {workspace.shown}, since it is no more readable than its data.")


def _is_damaged(session: Session, drop: Drop) -> bool:
    try:
        session.workspace.stored(session.before, drop).verify()
    except DamagedDrop:
        session.workspace.unfinish(session.before, drop)  # or ingest would take it for the work of an interrupted run
        return True
    progress.note(f"{printable(drop.name)} is already accepted.")
    return False
