"""The state of online learning: its terms and its JSON."""

from typing import Any

import msgspec
import numpy as np

from lrpipe import limits
from lrpipe.arrays import Array
from lrpipe.compute import storage
from lrpipe.design.batch import Kind
from lrpipe.design.design import Design
from lrpipe.errors import InputError
from lrpipe.kernels import rls as k
from lrpipe.model.fitted import decode_stored
from lrpipe.options.groups import Settings

ONLINE_FORMAT, ONLINE_VERSION = "lrpipe-online-state", 2

Key = tuple[str, str | None]  # a feature, and its level if it is a category


class Stored(msgspec.Struct, frozen=True, kw_only=True):
    format: str = ONLINE_FORMAT
    format_version: int = ONLINE_VERSION
    options: dict[str, Any] = msgspec.field(name="settings")
    kinds: dict[str, Kind | None]
    design: Design | None
    keys: list[Key]
    core: bytes  # little-endian float64, as `kernel` lays it out
    terms: bytes


class Learner:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.kinds: dict[str, Kind | None] = {}  # of the stream's columns; None for one that is left out
        self.design: Design | None = None  # if a trained model's expressions make the features
        self.slots: dict[Key, int] = {}
        self.core, self.terms = k.new_core(settings.retraining.half_life or 0.0), np.zeros((16, 8))

    @property
    def rows(self) -> int:
        return int(self.core[k.HEAD, k.ROWS])

    def slot(self, key: Key, create: bool) -> int:
        """The key's row of `terms`, or -1. Past the limit on terms, new ones are ignored."""
        if create and key not in self.slots and len(self.slots) < limits.ONLINE_TERMS:
            if len(self.slots) == len(self.terms):
                self.terms = np.concatenate([self.terms, np.zeros_like(self.terms)])
            self.terms[len(self.slots), k.IS_NUMBER] = key[1] is None
            self.slots[key] = len(self.slots)
        return self.slots.get(key, -1)

    def born(self) -> tuple[list[Key], Array]:
        """Terms in order of first use, which does not depend on how the stream was cut."""
        order = np.argsort(self.terms[:, k.BIRTH])[np.count_nonzero(self.terms[:, k.BIRTH] == 0) :]
        keys = list(self.slots)
        return [keys[i] for i in order], self.terms[order]

    def save(self, url: str) -> None:
        keys, terms = self.born()
        core = self.core.astype("<f8")
        core[k.PRESENT : k.HEAD] = 0
        stored = Stored(
            options=self.settings.options(),
            kinds=self.kinds,
            design=self.design,
            keys=keys,
            core=core.tobytes(),
            terms=terms.astype("<f8").tobytes(),
        )
        storage.replace(url, msgspec.json.encode(stored))

    @classmethod
    def decode(cls, content: bytes, place: str) -> "Learner":
        stored = decode_stored(content, Stored, ONLINE_FORMAT, ONLINE_VERSION, place)
        learner = cls(Settings.of(stored.options))
        learner.kinds, learner.design = stored.kinds, stored.design
        for key in stored.keys:
            learner.slot(key, True)
        sizes = (len(stored.core), len(stored.terms), len(stored.keys))
        if sizes == (learner.core.nbytes, learner.terms[: len(learner.slots)].nbytes, len(learner.slots)):
            learner.core[:] = np.frombuffer(stored.core, "<f8").reshape(-1, k.CAPACITY)
            learner.terms[: len(stored.keys)] = np.frombuffer(stored.terms, "<f8").reshape(-1, 8)
            if not learner.core[k.HEAD, k.MEAN]:  # format version 1 has only the constant's fading mean
                learner.core[k.HEAD, k.MEAN] = learner.core[k.TARGET, 0]
            size = learner.core[k.HEAD, k.SIZE]
            columns = np.concatenate([learner.core[k.COMPANION], learner.terms[:, k.COLUMN]])
            if size <= k.CAPACITY and ((columns >= 0) & (columns < size)).all():
                return learner
        raise InputError(f"{place} is damaged: its parts differ in size. Restore it, or start a new state.")
