"""What the rules on a new drop look at, and what they find."""

import functools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lrpipe.arrays import Array
from lrpipe.design.design import Design
from lrpipe.errors import quoted
from lrpipe.linalg.moments import Moments
from lrpipe.workspace.manifest import Cause
from lrpipe.workspace.sample import DropSample, Regression, Yardstick

UNIT_RATIO = 1.4  # the least change of scale that is taken for one of unit: a mile is 1.6 km
CLEARLY = 5.0  # standard errors


class Fault(NamedTuple):
    cause: Cause
    reason: str


@dataclass(frozen=True, eq=False)
class Trial:
    design: Design
    new: DropSample
    recent: Sequence[DropSample]  # in order of arrival. Those without usable rows are among them
    moments: Moments | None = None  # of all the new rows, where the sample may miss a wild one
    score: float | None = None  # likewise

    @property
    def rmse(self) -> float | None:
        """Of all the new rows. Here, as in the rules, an RMSE is the root of the mean deviance in any family."""
        return None if self.score is None else self.design.family.root_deviance(self.score)

    @property
    def earlier(self) -> list[DropSample]:
        """Those with enough usable rows to compare, or else with any."""
        return [each for each in self.recent if each.rows >= 20] or [each for each in self.recent if each.rows]

    @property
    def yardstick(self) -> Yardstick:
        assert self.new.yardstick is not None
        return self.new.yardstick

    @property
    def names(self) -> list[str]:
        """Of the features, quoted."""
        return list(map(quoted, self.design.feature_names))

    @property
    def target(self) -> str:
        return quoted(self.design.target.name)

    @property
    def usual_rmse(self) -> float:
        """The last drop counts by itself, so that what has just been accepted lets the like of it in."""
        rmses = [each.typical_rmse for each in self.earlier]
        return max(self.yardstick.rmse, statistics.median(rmses), rmses[-1])

    @functools.cached_property
    def usual_quantiles(self) -> Array:
        """(5, numbers), as `DropSample.quantiles`."""
        usual: Array = np.median([each.quantiles for each in self.earlier], axis=0)
        return usual

    @property
    def scores(self) -> str:
        family = self.design.family
        now, usual = (family.score(rmse**2) for rmse in (self.rmse or self.new.rmse, self.usual_rmse))
        return f"The live model's {family.score_name} on it is {now:.4g}, against {usual:.4g} as a rule."


Rule = Callable[[Trial], Iterator[Fault]]


def unusual_ratio(new: float, earlier: Sequence[float]) -> float:
    """To the median, or 1 unless that is as large as a change of unit and well beyond every earlier value."""
    usual = statistics.median(earlier)
    if not new > 0 or not usual > 0 or min(earlier) / 1.3 < new < max(earlier) * 1.3:
        return 1.0
    return new / usual if max(new / usual, usual / new) >= UNIT_RATIO else 1.0


def slope_ratio(new: Regression, earlier: Sequence[Regression], k: int) -> float:
    """To the recent median, or 1 unless both that and the difference are clear."""
    usual = statistics.median(each.slopes[k] for each in earlier)
    usual_error = statistics.median(each.errors[k] for each in earlier) / math.sqrt(len(earlier))
    is_clear = usual > CLEARLY * usual_error and abs(new.slopes[k] - usual) > CLEARLY * math.hypot(
        new.errors[k], usual_error
    )
    return float(new.slopes[k] / usual) if is_clear else 1.0
