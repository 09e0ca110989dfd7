"""Finds which files are new or changed. Drops are known by their content, not by their names."""

from msgspec.structs import replace

from lrpipe.compute import progress, storage
from lrpipe.data.drop import DamagedDrop
from lrpipe.errors import InputError, counted, listed, printable, suggestion
from lrpipe.readers.contents import segment_hashes
from lrpipe.readers.files import File, find_files, name_order
from lrpipe.workspace.manifest import Drop, Manifest, Seen
from lrpipe.workspace.update import Update, digest

Arrival = tuple[File, str]  # a file to read, and its content


def _contents(update: Update, files: list[File]) -> dict[str, str]:
    """Each file's content by name, opening only those whose size or time has changed."""
    seen = update.manifest.files
    changed = [f for f in files if f.name not in seen or (seen[f.name].size, seen[f.name].stamp) != (f.size, f.stamp)]
    hashes = segment_hashes(changed, update.engine)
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
        found = find_files(manifest.data, required, announce=True)
        files = [f for f in found if not f.url.startswith(f"{update.workspace.url}/")]
        update.engine.check_visible([file.url for file in files[:1] + files[-1:]], "DATA")
        contents = _contents(update, files)
    if not files:
        progress.note(f"There are no data files in {listed(map(storage.shown, manifest.data))}.")
    holders = {contents[file.name]: file for file in reversed(files)}
    earlier_names = {drop.content: drop.name for drop in manifest.drops}
    manifest.drops = _follow(update, contents, holders)
    known = {drop.content: drop for drop in manifest.drops}
    arrivals = [(file, content) for content, file in holders.items() if content not in known]
    for file in files:
        content, seen = contents[file.name], manifest.files.get(file.name)
        original = earlier_names.get(content, holders[content].name)
        if original != file.name and (seen is None or seen.content != content):
            update.skipped[file.name] = original
            progress.note(f"Skipped {file.shown}: it has the same content as {printable(original)}.")
    manifest.files = {file.name: Seen(file.size, file.stamp, contents[file.name]) for file in files}
    return sorted(arrivals, key=lambda arrival: name_order(arrival[0].name))


def _follow(update: Update, contents: dict[str, str], holders: dict[str, File]) -> list[Drop]:
    """The drops that need no reading, under the names that their files now have."""
    kept, lost, reread = [], [], not update.manifest.encoding
    states = {drop.content: drop.state for drop in update.manifest.drops}
    for drop in update.manifest.drops:
        if contents.get(drop.name) != drop.content and drop.content in holders:
            drop = replace(drop, name=holders[drop.content].name)
        now = contents.get(drop.name)
        rewritten = now not in (None, drop.content)
        if drop.state == "forgotten":
            kept.append(drop)
        elif drop.state == "quarantined":
            # New options may make an unreadable file readable, but they make no file plausible.
            if not rewritten and (drop.implausible or (now and not reread)):
                kept.append(replace(drop, stored=None) if reread else drop)
        elif rewritten and states.get(now or "") == "accepted":
            continue  # its file has become a copy of another drop, which thereby replaces it
        elif drop.stored and not reread:
            kept.append(drop)
        elif now == drop.content or (reread and now and now not in states):
            update.trusted[now or ""] = replace(drop, content=now or "", stored=None)
        else:
            lost.append(drop.name)
    if lost:
        raise InputError(
            f"{counted(len(lost), 'drop')} must be read again, but DATA no longer has the files: {listed(lost, 4)}. "
            "Put them back, `lrpipe forget` them, or use a new workspace."
        )
    return kept


def _named(update: Update, name: str) -> list[Drop]:
    """The drops under a name relative to DATA, or a path that ends in one. What the file now holds comes first."""
    manifest, files = update.manifest, {file.name: file for file in find_files(update.manifest.data, False)}
    names = {drop.name for drop in manifest.drops} | files.keys()
    if (match := max((n for n in names if f"/{name}".endswith(f"/{n}")), key=len, default=None)) is None:
        raise InputError(f"There is no drop named {printable(name)}. {suggestion(name, sorted(names))}")
    content = _contents(update, [files[match]])[match] if match in files else None
    drops = [drop for drop in manifest.drops if drop.name == match or drop.content == content]
    if content and not drops:  # a file that no run has got through
        drops = [Drop(match, content, "quarantined")]
    return sorted(drops, key=lambda drop: drop.content == content)[::-1]


def forget(update: Update, name: str) -> None:
    """Take a drop out. Its stored rows go with the commit, and its content stays out until accepted."""
    if drop := next((drop for drop in _named(update, name) if drop.state != "forgotten"), None):
        admit(update.manifest, Drop(drop.name, drop.content, "forgotten"))
    update.ungated = True


def accept(update: Update, name: str) -> None:
    """Let a quarantined or forgotten drop in, or have a damaged one read again."""
    manifest, drop = update.manifest, _named(update, name)[0]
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
    admit(manifest, replace(drop, state="accepted", reason=""))


def admit(manifest: Manifest, drop: Drop) -> None:
    """Record a drop as the latest arrival. An accepted one takes the place of the one with its name."""
    manifest.drops = [
        other
        for other in manifest.drops
        if other.content != drop.content and not (other.name == drop.name and other.state == drop.state == "accepted")
    ]
    manifest.drops.append(drop)
