"""Finds which files are new or changed. Drops are known by their content, not by their names."""

import xxhash
from msgspec.structs import replace

from lrpipe.runtime import paths, progress
from lrpipe.runtime.errors import InputError, counted, listed, printable, suggestion
from lrpipe.sources.files import File, find_files
from lrpipe.stages.update import Update, digest
from lrpipe.store.drop import DamagedDrop
from lrpipe.store.manifest import Drop, Manifest, Seen

SEGMENT_BYTES, READ_BYTES = 256 << 20, 1 << 20

Arrival = tuple[File, str]  # a file to read, and its content


def _hash_segment(segment: tuple[File, int]) -> str:
    file, start = segment
    hasher = xxhash.xxh3_128()
    step = READ_BYTES * (16 if paths.is_remote(file.url) else 1)
    try:
        with paths.open_reader(file.url) as stream:
            stream.seek(start)
            for _ in range(0, min(SEGMENT_BYTES, file.size - start), step):
                hasher.update(stream.read(step))
    except (FileNotFoundError, PermissionError):
        return f"unreadable {file.name}"
    return hasher.hexdigest()


def _contents(update: Update, files: list[File]) -> dict[str, str]:
    """Each file's content by name, opening only those whose size or time has changed."""
    seen, hashes = update.manifest.files, dict[File, list[str]]()
    changed = [f for f in files if f.name not in seen or (seen[f.name].size, seen[f.name].stamp) != (f.size, f.stamp)]
    segments = [(file, start) for file in changed for start in range(0, file.size or 1, SEGMENT_BYTES)]
    for (file, _), found in zip(segments, update.engine.map(_hash_segment, segments)):
        hashes.setdefault(file, []).append(found)
    # Empty files are alike only in being empty, so each is a drop of its own.
    return {
        file.name: digest(hashes[file], file.keys, "" if file.size else file.name)
        if file in hashes
        else seen[file.name].content
        for file in files
    }


def discover(update: Update, required: bool) -> list[Arrival]:
    """The files to read, in name order. Renames and copies are settled here without reading rows."""
    manifest = update.manifest
    with progress.timed(update.seconds, "ingest"):
        files = [f for f in find_files(manifest.data, required) if not f.url.startswith(f"{update.workspace.url}/")]
        update.engine.check_visible([file.url for file in files[:1] + files[-1:]], "DATA")
        contents = _contents(update, files)
    if not files:
        progress.note(f"There are no data files in {listed(map(paths.shown, manifest.data))}.")
    holders = {contents[file.name]: file for file in reversed(files)}
    manifest.drops = _follow(update, contents, holders)
    known = {drop.content: drop for drop in manifest.drops}
    arrivals = []
    for file in files:
        content = contents[file.name]
        first = known[content].name if content in known else holders[content].name
        if content not in known and first == file.name:
            arrivals.append((file, content))
        elif first != file.name and (file.name not in manifest.files or manifest.files[file.name].content != content):
            update.skipped[file.name] = first
            progress.note(f"Skipped {file.shown}: it has the same content as {printable(first)}.")
    manifest.files = {file.name: Seen(file.size, file.stamp, contents[file.name]) for file in files}
    # A file rewritten into a copy of another drop has nothing to add, but still replaces its own.
    accepted = {drop.content for drop in manifest.accepted}
    gone = {name for name in update.skipped if contents[name] in accepted}
    manifest.drops = [d for d in manifest.drops if d.name not in gone or d.state != "accepted"]
    return arrivals


def _follow(update: Update, contents: dict[str, str], holders: dict[str, File]) -> list[Drop]:
    """The drops that stay as they are. Those left out are read again, or have no file any more."""
    kept, lost = [], []
    reread = update.manifest.design is None
    for drop in update.manifest.drops:
        rewritten = contents.get(drop.name, drop.content) != drop.content
        if rewritten and drop.content in holders:  # its content has moved to another name
            drop, rewritten = replace(drop, name=holders[drop.content].name), False
        if drop.state == "quarantined" and (reread or rewritten or (not drop.stored and drop.content not in holders)):
            continue
        if drop.state == "accepted" and (reread or drop.stored is None):
            update.trusted.add(drop.content if drop.content in holders else contents.get(drop.name, ""))
            lost += [drop.name] * (drop.content not in holders and not (rewritten and reread))
            continue
        kept.append(drop)
    if lost:
        raise InputError(
            f"{counted(len(lost), 'drop')} must be read again, but DATA no longer has the files: {listed(lost, 4)}. "
            "Put them back, `lrpipe forget` them, or use a new workspace."
        )
    return kept


def _named(manifest: Manifest, name: str) -> list[Drop]:
    """The drops under a name relative to DATA, or under a path that ends in one."""
    names = {drop.name for drop in manifest.drops}
    match = name if name in names else max((n for n in names if name.endswith(f"/{n}")), key=len, default=None)
    content = manifest.files[name].content if name in manifest.files else None
    if found := [d for d in manifest.drops if d.name == match] or [d for d in manifest.drops if d.content == content]:
        return found
    raise InputError(f"There is no drop named {printable(name)}. {suggestion(name, sorted(names))}")


def forget(update: Update, name: str) -> None:
    """Take a drop out. Its stored rows go with the commit, and its content stays out until accepted."""
    gone = _named(update.manifest, name)
    update.manifest.drops = [Drop(d.name, d.content, "forgotten") if d in gone else d for d in update.manifest.drops]
    update.ungated = True


def accept(update: Update, name: str) -> None:
    """Let a quarantined or forgotten drop in, or have a damaged one read again."""
    manifest, drop = update.manifest, _named(update.manifest, name)[-1]
    if drop.state == "accepted":
        try:
            update.workspace.stored(manifest, drop).verify()
            progress.note(f"{printable(drop.name)} is already accepted.")
            return
        except DamagedDrop:
            update.workspace.unfinish(manifest, drop)
            drop = replace(drop, stored=None)
    elif drop.stored:
        update.added.append(drop.name)
    update.ungated = True
    admit(manifest, replace(drop, state="accepted", reason="", overruled=drop.state == "quarantined"))


def admit(manifest: Manifest, drop: Drop) -> None:
    """Record a drop as the latest arrival. An accepted one takes the place of the one with its name."""
    replaces = drop.state == "accepted"
    manifest.drops = [
        other
        for other in manifest.drops
        if other.content != drop.content and not (replaces and other.name == drop.name and other.state == "accepted")
    ]
    manifest.drops.append(drop)
