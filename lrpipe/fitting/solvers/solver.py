"""What a solver is told, and what it gives back."""

from dataclasses import dataclass
from typing import Protocol

from lrpipe.arrays import Array
from lrpipe.linalg.factorisation import Factorisation
from lrpipe.linalg.linear import Linear
from lrpipe.model.fitted import Descent, PenaltyPath
from lrpipe.options.groups import Penalty, Solving

State = dict[str, Array]  # of an iterative solver


class Checkpoint(Protocol):
    def load(self) -> State | None: ...

    def due(self) -> bool: ...

    def save(self, state: State) -> None: ...


@dataclass(frozen=True, eq=False)
class Solver:
    """The options that concern a solver, with nothing left at "auto"."""

    options: Solving
    penalty: Penalty
    seed: int = 0
    start: Linear | None = None  # where an iterative solver may begin
    checkpoint: Checkpoint | None = None
    is_discounted: bool = False  # whether older drops count less

    @property
    def name(self) -> str:
        return self.options.solver

    @property
    def alpha(self) -> float:
        return float(self.penalty.alpha)

    @property
    def has_errors(self) -> bool:
        return self.name == "exact" and not self.alpha and not self.is_discounted


@dataclass(frozen=True, eq=False)
class Solution:
    linear: Linear
    residual_squares: float
    aliased: Array  # positions of terms
    factorisation: Factorisation | None = None  # of the terms' Gram matrix, perhaps with a ridge
    correction: Array | None = None  # (columns of the basis,): further digits of theta
    by_qr: bool = False
    alpha: float = 0.0
    path: PenaltyPath | None = None
    descent: Descent | None = None
