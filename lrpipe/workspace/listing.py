"""Looks at the data's files, so that planning need not."""

from lrpipe.compute import progress, storage
from lrpipe.data.drop import DamagedDrop
from lrpipe.errors import listed, printable
from lrpipe.readers.contents import segment_hashes
from lrpipe.readers.files import find_files
from lrpipe.workspace.folder import digest
from lrpipe.workspace.plan import Listing, named
from lrpipe.workspace.session import Session


def list_files(session: Session) -> Listing:
    """Opens only the files whose size or time has changed."""
    workspace = session.workspace
    manifest = session.before
    request = session.request
    data = manifest.data if request.data is None else request.data
    with progress.timed(session.seconds, "ingest"):
        found = find_files(data, required=request.data is not None, announce=True)
        files = [file for file in found if not file.url.startswith(f"{workspace.url}/")]
        session.engine.check_visible([file.url for file in files[:1] + files[-1:]], "DATA")
        contents = {name: seen.content for name, seen in manifest.files.items()}
        for file, hashes in segment_hashes(manifest.unseen(files), session.engine).items():
            # Empty files are alike only in being empty, so each is a drop of its own.
            contents[file.name] = digest(hashes, file.keys, "" if file.size else file.name)
    if not files:
        progress.note(f"There are no data files in {listed(map(storage.shown, data))}.")
    listing = Listing(files, {file.name: contents[file.name] for file in files})
    drop = None if request.accept is None else named(manifest, listing, request.accept)[0]
    if drop and drop.state == "accepted":
        try:
            workspace.stored(manifest, drop).verify()
        except DamagedDrop:
            workspace.unfinish(manifest, drop)  # or ingest would take it for the work of an interrupted run
            return Listing(listing.files, listing.contents, damaged=True)
        progress.note(f"{printable(drop.name)} is already accepted.")
    return listing
