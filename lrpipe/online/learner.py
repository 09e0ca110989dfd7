"""The state of online learning: its terms and its JSON."""

from typing import Any

import msgspec
import numpy as np

from lrpipe import limits
from lrpipe.arrays import Array
from lrpipe.compute import storage
from lrpipe.compute.permissions import mode_for
from lrpipe.design.batch import Kind
from lrpipe.design.design import Design
from lrpipe.design.family import family_of
from lrpipe.design.notation import Notation
from lrpipe.errors import InputError
from lrpipe.kernels import rls
from lrpipe.model.fitted import decode_stored
from lrpipe.options.groups import Settings

ONLINE_FORMAT = "lrpipe-online-state"
ONLINE_VERSION = 2

Key = tuple[str, str | None]  # a feature, and its level if it is a category


class Stored(msgspec.Struct, frozen=True, kw_only=True):
    format: str = ONLINE_FORMAT
    format_version: int = ONLINE_VERSION
    options: dict[str, Any] = msgspec.field(name="settings")
    kinds: dict[str, Kind | None]
    design: Design | None
    notation: Notation | None = None  # format version 1 has only the design's
    keys: list[Key]
    core: bytes  # little-endian float64, as `rls.CORE` lays it out
    terms: bytes


class Learner:
    def __init__(self, settings: Settings) -> None:
        columns = settings.columns
        if columns.loss != "squared" or columns.family in ("gamma", "tweedie"):
            option = f"--family {columns.family}" if columns.loss == "squared" else f"--loss {columns.loss}"
            raise InputError(f"Online learning does not go with {option}. Keep such a model current with `lrpipe run`.")
        self.settings = settings
        self.family = family_of(columns.family, columns.power)
        self.kinds: dict[str, Kind | None] = {}  # of the stream's columns; None for one that is left out
        self.design: Design | None = None  # if a trained model's expressions make the features
        self.notation = Notation()
        self.sources: list[str] = []  # files that it has learned from. It is saved no more readable than they are
        self.slots: dict[Key, int] = {}
        self.core_cells = np.zeros(rls.CORE.itemsize // 8)
        self.term_cells = np.zeros(16 * rls.TERM.itemsize // 8)
        if settings.retraining.half_life == "auto":
            raise InputError("--half-life auto needs a backtest. For a stream, give a number of rows or leave it out.")
        self.core["half_life"] = settings.retraining.half_life or 0.0
        self.core["kind"] = self.family.kind
        self.core["size"] = self.core["fill"][0] = self.core["first_square"][0] = 1  # the constant's column

    @property
    def core(self) -> Any:
        return self.core_cells.view(rls.CORE)[0]

    @property
    def terms(self) -> Array:
        return self.term_cells.view(rls.TERM)

    @property
    def rows(self) -> int:
        return int(self.core["rows"])

    def slot(self, key: Key, create: bool) -> int:
        """The key's row of `terms`, or -1. Past the limit on terms, new ones are ignored."""
        if create and key not in self.slots and len(self.slots) < limits.ONLINE_TERMS:
            if len(self.slots) == len(self.terms):
                self.term_cells = np.pad(self.term_cells, (0, len(self.term_cells)))
            self.terms[len(self.slots)]["is_number"] = key[1] is None
            self.slots[key] = len(self.slots)
        return self.slots.get(key, -1)

    def remember(self, decimal: str | None, date_order: str | None) -> None:
        """The first decimal mark and date order that a stream shows settle later cells that show neither."""
        known = self.notation
        self.notation = known.under(
            None if known.decimal.usual else decimal, None if known.date_order.usual else date_order
        )

    def born(self) -> tuple[list[Key], Array]:
        """Terms in order of first use, which does not depend on how the stream was cut."""
        order = np.argsort(self.terms["birth"])[np.count_nonzero(self.terms["birth"] == 0) :]
        keys = list(self.slots)
        return [keys[i] for i in order], self.terms[order]

    def save(self, url: str) -> None:
        keys, terms = self.born()
        self.core["present"] = self.core["row"] = 0  # the next row overwrites these
        stored = Stored(
            options=self.settings.options(),
            kinds=self.kinds,
            design=self.design,
            notation=self.notation,
            keys=keys,
            core=self.core_cells.astype("<f8").tobytes(),
            terms=terms.view(float).astype("<f8").tobytes(),
        )
        storage.replace(url, msgspec.json.encode(stored), mode_for(url, self.sources))

    @classmethod
    def decode(cls, content: bytes, place: str) -> "Learner":
        stored = decode_stored(content, Stored, ONLINE_FORMAT, ONLINE_VERSION, place)
        learner = cls(Settings.of(stored.options))
        learner.kinds = stored.kinds
        learner.design = stored.design
        learner.notation = stored.notation or (stored.design.notation if stored.design else Notation())
        for key in stored.keys:
            learner.slot(key, True)
        core = learner.core
        terms = learner.terms[: len(learner.slots)]
        if (len(stored.core), len(stored.terms), len(stored.keys)) == (core.nbytes, terms.nbytes, len(terms)):
            learner.core_cells[:] = np.frombuffer(stored.core, "<f8")
            terms.view(float)[:] = np.frombuffer(stored.terms, "<f8")
            if not core["target_mean"] and not core["kind"]:  # format version 1 has only the constant's fading mean
                core["target_mean"] = core["right"][0]
            columns = np.concatenate([core["indicator"], terms["column"]])
            if core["size"] <= rls.CAPACITY and ((columns >= 0) & (columns < core["size"])).all():
                return learner
        raise InputError(f"{place} is damaged: its parts differ in size. Restore it, or start a new state.")
