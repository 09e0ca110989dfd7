"""Which of the drops that share rows are learned, so that each row counts once. Nothing here changes anything."""

import functools
import posixpath
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from lrpipe.errors import listed
from lrpipe.readers.files import name_order
from lrpipe.workspace.manifest import Drop
from lrpipe.workspace.names import as_given, batch_of, is_further_write, is_in_partition, is_part, may_revise
from lrpipe.workspace.overlaps import Overlaps, are_apart
from lrpipe.workspace.plan import Plan

Successors = dict[str, list[Drop]]  # by content


@dataclass
class Selection:
    taken: list[Drop] = field(default_factory=list)
    replaced: Successors = field(default_factory=dict)  # learned drops, and those that take their place
    repeated: Successors = field(default_factory=dict)  # new drops, and those that have all their rows
    unclear: dict[str, str] = field(default_factory=dict)  # new drops, and why they must wait
    revised: dict[str, str] = field(default_factory=dict)  # likewise, where no further file can clear it up


def _by_folder(drops: Sequence[Drop]) -> dict[str, list[Drop]]:
    folders = defaultdict(list)
    for drop in drops:
        folders[posixpath.dirname(drop.name)].append(drop)
    return folders


class Selector:
    def __init__(self, plan: Plan, overlaps: Overlaps) -> None:
        self._learned = plan.manifest.learned
        self._overlaps = overlaps
        self._present = plan.holders
        self._vanished = plan.vanished
        self._approved = plan.approved

    def rewritten(self, new: Sequence[Drop]) -> Successors:
        """The learned drops that these are later states of, whatever rows they hold."""
        namesakes = {drop.name: drop for drop in new}
        found = {old.content: [namesakes[old.name]] for old in self._learned if old.name in namesakes}
        for olds, parts in self._vacated(new):
            in_partition = is_in_partition(parts[0].name) and all(batch_of(drop.name) for drop in (*olds, *parts))
            if in_partition or any(old.content in found for old in olds):
                found |= {old.content: parts for old in olds}
        for old in self._learned:
            if old.content not in found and old.content not in self._present and is_part(old.name):
                parts = [drop for drop in self._overlaps.related(old, new) if is_part(drop.name)]
                if parts and self._overlaps.share_in(old, parts) >= 0.5:
                    found[old.content] = parts
        return found

    def _vacated(self, new: Sequence[Drop]) -> list[tuple[list[Drop], list[Drop]]]:
        """The old and the new parts of each folder whose parts have all gone or changed."""
        before = _by_folder(self._learned)
        folders = []
        for folder, parts in _by_folder([drop for drop in new if drop.rows and is_part(drop.name)]).items():
            batches = {batch_of(part.name) for part in parts} - {None}
            olds = [old for old in before.get(folder, []) if batch_of(old.name) not in batches]
            if olds and all(is_part(old.name) and old.content not in self._present for old in olds):
                folders.append(([old for old in olds if not all(are_apart(old, part) for part in parts)], parts))
        return folders

    def select(self, new: Sequence[Drop]) -> Selection:
        revised = self._revised(new)
        new = [drop for drop in new if drop.content not in revised]
        unclear = self._beside_their_source(new)
        while True:
            taken = self._disjoint([drop for drop in new if drop.content not in unclear])
            replaced, clashes = self._make_room(taken)
            if not clashes:
                break
            unclear |= clashes
        selection = Selection(taken, replaced, revised=revised)
        final = [*(old for old in self._learned if old.content not in replaced), *taken]
        contents = {drop.content for drop in taken}
        for drop in (drop for drop in new if drop.content not in contents):
            holders = self._overlaps.related(drop, final)
            if self._overlaps.is_within(drop, holders):
                selection.repeated[drop.content] = holders
            else:
                selection.unclear[drop.content] = unclear.get(drop.content) or self._shares(drop, holders)
        return selection

    def _revised(self, new: Sequence[Drop]) -> dict[str, str]:
        """Files with the features of vanished ones and other targets: a correction, or a panel's next rows."""
        rewritten = self.rewritten(new)
        vacated = {old.content for olds, _ in self._vacated(new) for old in olds}
        parts = _by_folder([drop for drop in new if is_part(drop.name)])
        namesakes = {drop.name: drop for drop in new}
        corrected = defaultdict(list)
        for old in (old for old in self._learned if old.content not in self._present and old.content not in rewritten):
            heirs = [namesakes[name]] if (name := as_given(old.name)) in namesakes else []
            if is_part(old.name) and (old.content in vacated or old.content in self._vanished):
                heirs = parts.get(posixpath.dirname(old.name), [])
            heirs = [heir for heir in heirs if heir.content not in self._approved and not are_apart(old, heir)]
            if heirs and not self._overlaps.related(old, heirs) and self._overlaps.features_return(old, heirs):
                for heir in heirs:
                    corrected[heir.content].append(old)
        return {content: _revision(olds) for content, olds in corrected.items()}

    def _beside_their_source(self, new: Sequence[Drop]) -> dict[str, str]:
        """The same for a file that is named as a revision is, or a part beside others in a partition.

        The old part may be about to go, and then this one replaces it.
        """
        rewritten = self.rewritten(new)
        folders = _by_folder([old for old in self._learned if old.content not in rewritten])
        unclear = {}
        for drop in (drop for drop in new if drop.content not in self._approved):
            olds = folders.get(posixpath.dirname(drop.name), [])
            olds = [old for old in olds if may_revise(drop.name, old.name) or is_further_write(drop.name, old.name)]
            olds = [old for old in olds if not are_apart(old, drop) and self._overlaps.features_return(old, [drop])]
            olds = [old for old in olds if may_revise(drop.name, old.name) or not self._is_panel]
            if olds := [old for old in olds if not self._overlaps.related(old, new)]:
                unclear[drop.content] = _revision(olds)
        return unclear

    @functools.cached_property
    def _is_panel(self) -> bool:
        """Whether the learned drops show that one write to a partition has the features of another."""
        for first, *others in _by_folder(self._learned).values():
            further = [drop for drop in others if is_further_write(drop.name, first.name)]
            if further and self._overlaps.features_return(first, further):
                return True
        return False

    def _disjoint(self, new: Sequence[Drop]) -> list[Drop]:
        """The largest that share no rows with each other, less those that add nothing to the files still there."""
        rewritten = self.rewritten(new)
        staying = [old for old in self._learned if old.content not in rewritten]
        names = {old.name for old in self._learned}

        def preference(drop: Drop) -> tuple[object, ...]:
            """Of equal ones, a name that is not reused lasts longer: 2024-03.csv rather than latest.csv."""
            return drop.content not in self._approved, -drop.rows, drop.name in names, name_order(drop.name)

        taken: list[Drop] = []
        for drop in sorted(new, key=preference):
            holders = self._overlaps.related(drop, staying)
            rivals = self._overlaps.related(drop, taken)
            are_gone = all(old.content not in self._present for old in holders)
            takes_over = are_gone and drop.rows == sum(map(self._overlaps.rows, holders))
            if self._overlaps.is_within(drop, rivals if takes_over else [*holders, *rivals]):
                continue
            if not rivals or drop.content in self._approved:
                taken.append(drop)
        contents = {drop.content for drop in taken}
        return [drop for drop in new if drop.content in contents]

    def _make_room(self, taken: Sequence[Drop]) -> tuple[Successors, dict[str, str]]:
        """The learned drops that these replace, and those of these that have only some of a learned drop's rows."""
        replaced = self.rewritten(taken)
        clashes: dict[str, str] = {}
        for old in (old for old in self._learned if old.content not in replaced):
            holders = self._overlaps.related(old, taken)
            if holders and self._overlaps.is_extended(old, holders):
                replaced[old.content] = holders
            else:
                clashes |= {
                    new.content: self._shares(new, [old]) for new in holders if new.content not in self._approved
                }
        return replaced, clashes

    def _shares(self, drop: Drop, others: Sequence[Drop]) -> str:
        shared = round(drop.rows * self._overlaps.share_in(drop, others))
        theirs = sum(map(self._overlaps.rows, others))
        names = _names(others) or "other drops"
        return (
            f"About {shared:,} of its {drop.rows:,} rows are among the {theirs:,} of {names}. "
            "Export it without those rows; or, if it supersedes the other, forget that and then accept it. "
            "Accepting it by itself learns the shared rows twice."
        )


def _revision(olds: Sequence[Drop]) -> str:
    return (
        f"It has the features of {_names(olds)}, with other targets. If it corrects those rows, forget them and "
        "then accept it. If its rows are later ones, --time tells them apart."
    )


def _names(drops: Sequence[Drop]) -> str:
    return listed((drop.name for drop in drops), 3)
