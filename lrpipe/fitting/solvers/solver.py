"""What a solver is told, and what it gives back."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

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
    wants_errors: bool = True  # not if older drops count less, or only predictions matter
    strengths: Array | None = None  # of the smooths' penalties: where the search for them begins
    keeps_strengths: bool = False  # whether there is no search, as for a fold

    @property
    def name(self) -> str:
        return self.options.solver

    @property
    def alpha(self) -> float:
        return float(self.penalty.alpha)

    @property
    def has_errors(self) -> bool:
        return self.name == "exact" and not self.alpha and self.wants_errors

    def keeping(self, solution: "Solution") -> "Solver":
        """With the smoothing of that solution, if it has any."""
        return (
            replace(self, strengths=solution.smoothing.strengths, keeps_strengths=True) if solution.smoothing else self
        )


class Smoothing(NamedTuple):
    strengths: Array  # (penalties,)
    ridge: Array  # (terms,): what they add to the diagonal of the Gram matrix
    freedom: Array  # (terms,): effective degrees of freedom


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
    smoothing: Smoothing | None = None

    @property
    def rank(self) -> float:
        """How many degrees of freedom the fit has used."""
        assert self.factorisation is not None
        return float(self.smoothing.freedom.sum()) if self.smoothing else len(self.factorisation.kept)
