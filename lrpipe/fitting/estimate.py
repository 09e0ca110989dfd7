"""What least squares and the families each contribute to a model."""

from dataclasses import dataclass, field

from lrpipe.arrays import Array
from lrpipe.fitting.problem import Problem
from lrpipe.fitting.solvers.solver import Solution
from lrpipe.fitting.working import WorkingDataset
from lrpipe.model.fitted import Absorption, Inference, Predictor


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """Most fields are those of `Fitted`."""

    solution: Solution
    predictor: Predictor
    origin: Array  # as `make_predictor` gives it
    inference: Inference | None
    r2: float | None
    importance: dict[str, float]
    checks: list[str]
    uneven_noise: str = ""
    deviance: float | None = None
    null_deviance: float | None = None
    null_predictor: float | None = None
    scale: float | None = None
    dispersion: float | None = None
    separated: list[str] = field(default_factory=list)
    certain: list[int] = field(default_factory=list)
    absorption: Absorption | None = None
    stand_ins: Array | None = None  # the columns of the aliased terms that the effects alone do not explain
    within: Problem | None = None  # what absorbed effects leave of the problem
    expansion: WorkingDataset | None = None  # of the deviance at the optimum, unless that is least squares
