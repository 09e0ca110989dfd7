"""Going back to a version, and how much of the past is kept for that. Nothing here does I/O."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from lrpipe.workspace.manifest import LEARNED, SUPERSEDED, Drop, Manifest
from lrpipe.workspace.order import discounts_of


def restored(drop: Drop) -> Drop:
    """Learned again. Without stored rows, it is read again when the window holds it and its file is there."""
    return replace(drop, state="accepted" if drop.stored else "pruned", reason="", cause="", kept=False)


def as_of(manifest: Manifest, number: int, accepted: Collection[str], names: Mapping[str, str]) -> Manifest:
    """With version `number` live, and exactly its `accepted` contents learned, less any that were forgotten.

    `names` are those of its window's drops, by content. The manifest may have let some of them go.
    """

    def then(drop: Drop) -> Drop:
        match drop.content in accepted, drop.state:
            case _, "forgotten":
                return drop
            case True, _:
                return drop if drop.state in LEARNED else restored(drop)
            case False, "accepted" | "pruned" if any(each in accepted for each in drop.successors):
                return replace(drop, state="replaced", reason=f"Version {number} has replaced it.")
            case False, "accepted" | "pruned":
                return replace(drop, state="set aside", reason=f"The rollback to version {number} undid it.")
            case _:
                return drop

    known = {drop.content for drop in manifest.drops}
    lost = [Drop(name, content, "pruned") for content, name in names.items() if content not in known]
    return replace(manifest, live=number, drops=(*lost, *map(then, manifest.drops)))


def released(manifest: Manifest, needed: Collection[str]) -> Manifest:
    """Without the stored rows of superseded drops, except the `needed` ones. A drop goes once its file has too."""
    present = {seen.content for seen in manifest.files.values()}
    drops = []
    for drop in manifest.drops:
        if drop.state not in SUPERSEDED or drop.kept or (drop.content in needed and drop.stored):
            drops.append(drop)
        elif drop.content in present:
            drops.append(replace(drop, stored=None))
    return replace(manifest, drops=tuple(drops))


def pruned(manifest: Manifest, versions: int, live_drops: Collection[str]) -> Manifest:
    """With the newest versions and the live one, and the rows that the window or the live version holds."""
    needed = {*discounts_of(manifest, manifest.settings), *live_drops}
    outside = [drop for drop in manifest.accepted if drop.rows and drop.content not in needed]
    manifest = manifest.with_drops(replace(drop, state="pruned", stored=None) for drop in outside)
    manifest = manifest.with_drops(replace(drop, kept=False) for drop in manifest.drops if drop.kept)
    newest = manifest.versions[-versions:]
    kept = tuple(version for version in manifest.versions if version in newest or version.number == manifest.live)
    return replace(released(manifest, live_drops), versions=kept)
