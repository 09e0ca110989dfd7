"""The exact optimum of the pinball loss, and the density of the residuals at it."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from lrpipe.arrays import Array
from lrpipe.data.dataset import Accompanied, Dataset
from lrpipe.design.family import Family, Terms
from lrpipe.errors import Unlearnable
from lrpipe.fitting.losses.interior_point import Ties, minimise_pinball
from lrpipe.fitting.losses.reduced import Kinks, Reduced
from lrpipe.fitting.losses.screening import Crossings, has_crossed
from lrpipe.fitting.losses.search import MOST_PASSES, Search, typical_size
from lrpipe.fitting.working import LEAST_INFORMATION, WorkingDataset
from lrpipe.linalg.basis import Basis
from lrpipe.linalg.block import Block
from lrpipe.linalg.linear import Linear

# Where very many rows lie exactly on the fit, they cannot all be kept. A quadratic this narrow, as a share of a
# typical residual, takes the place of their kink, so that sums can stand for them. The last step narrows it further.
TIE_WIDTH = 1e-9
LAST_NARROWING = 1e-4
FAR = 1e6  # in typical residuals
RARE = 100.0  # a row with this many times the leverage of a constant gets a wider kernel


def _normal_density(value: Array | float) -> Array:
    density: Array = np.exp(-0.5 * np.minimum(np.square(value), 100.0)) / math.sqrt(2 * math.pi)
    return density


def bandwidth(share: float, rows: int, residuals: Array) -> float:
    """Hall and Sheather's, in the residuals' unit, as quantreg has it."""
    point = ndtri(share)
    half = (ndtri(0.975) ** 2 * 1.5 * _normal_density(point) ** 2 / (2 * point**2 + 1) / rows) ** (1 / 3)
    while half >= min(share, 1 - share):
        half /= 2
    spread = min(residuals.std(ddof=min(1, len(residuals) - 1)), np.ptp(np.quantile(residuals, [0.25, 0.75])) / 1.34)
    return float((ndtri(share + half) - ndtri(share - half)) * spread)


@dataclass(frozen=True, eq=False)
class _Density:
    """The loss has no curvature but at its kink. Its mean has, and that is the density of the residuals at 0."""

    family: Family
    bandwidth: float
    basis: Basis
    metric: Array  # in which the squared norm of a row is above 1 if it is `RARE`

    def __call__(self, block: Block, predictor: Array) -> Terms:
        widths = np.full(len(block), self.bandwidth)
        rarity = self.basis.squared_norms(block, self.metric)
        rare = np.flatnonzero(rarity > 1)
        widths[rare] *= np.cbrt(rarity[rare])
        densities = np.maximum(_normal_density((block.target - predictor) / widths), LEAST_INFORMATION) / widths
        return self.family.terms(block.target, predictor)._replace(information=densities)


def _expansion(search: Search, rows: Dataset, linear: Linear) -> WorkingDataset:
    problem = search.problem
    residuals = search.residuals(linear)
    width = bandwidth(problem.design.quantile, problem.moments.rows, residuals)
    width = width if width > search.resolution else typical_size(residuals, search.resolution) or search.resolution
    density = _Density(problem.design.family, width, problem.basis, search.metric * problem.weight / RARE)
    return WorkingDataset(problem, rows, linear, density)


def _step(search: Search, linear: Linear, reduced: Reduced, width: float, scale: float, move: float) -> Array:
    ties = Ties.of(reduced.inside, search.coordinates.norms, width) if reduced.inside else None
    return minimise_pinball(reduced, search.problem.design.quantile, search.ridge(linear), ties, scale, move)


def _at_midpoints(search: Search, linear: Linear, reduced: Reduced, step: Array) -> Linear:
    """The end of the step. As the median of an even count, an effect may be anywhere in a gap: it takes the middle."""
    problem = search.problem
    basis = problem.basis
    reached = search.moved(linear, step)[0]
    if search.solver.alpha or reduced.inside:
        return reached
    theta = reached.theta.copy()
    residuals = reduced.residuals - reduced.matrix.times(step)
    plain = [(basis.levels(f), reduced.codes[:, f]) for f, column in enumerate(basis.layout.multipliers) if column < 0]
    for columns, codes in plain or [(slice(0, 1), np.zeros(len(residuals), int))]:
        count = len(theta[columns])
        is_above = residuals > 0
        balance = reduced.sums[columns] + np.bincount(
            codes, reduced.weights * (problem.design.quantile - ~is_above), count
        )
        gaps = np.full((2, count), np.inf)
        np.minimum.at(gaps, (is_above.astype(int), codes), np.abs(residuals))
        is_flat = (np.abs(balance) < 1e-12 * problem.moments.sums[columns]) & np.isfinite(gaps).all(axis=0)
        is_flat &= problem.design.intercept or np.isin(np.arange(basis.size)[columns], problem.columns)
        moves = np.zeros(count)
        moves[is_flat] = (gaps[1, is_flat] - gaps[0, is_flat]) / 2
        theta[columns] += moves
        residuals -= moves[codes]
    return problem.in_terms(theta, False)


def _pulled_in(reduced: Reduced, reach: float) -> Reduced:
    """Only the side of a far residual matters, and its size would cost the digits of all others."""
    return replace(reduced, residuals=np.clip(reduced.residuals, -reach, reach))


def _nears(reduced: Reduced, step: Array, reach: float) -> bool:
    """Whether a row that was pulled in may have changed sides."""
    return bool((np.abs(reduced.matrix.times(step)[np.abs(reduced.residuals) >= reach]) > reach / 2).any())


def _from_sample(search: Search) -> Linear:
    start, whole = search.first_rows()
    scale = typical_size(whole.residuals, search.resolution)
    if not scale and not search.solver.alpha:
        return start
    reach = FAR * (scale or 1.0)
    while True:
        reduced = _pulled_in(whole, reach)
        move = float(np.abs(reduced.residuals).mean()) or 1.0
        step = _step(search, start, reduced, 0.0, scale or search.resolution, move)
        if not _nears(reduced, step, reach):
            return _at_midpoints(search, start, reduced, step)
        reach *= FAR


def solve_quantile(search: Search, earlier: Linear | None) -> WorkingDataset:
    """The expansion at the optimum. Its pass is also the one that proves the optimum."""
    linear = _from_sample(search) if earlier is None or search.is_direct else earlier
    if search.is_direct:
        return _expansion(search, search.dataset, linear)
    share = search.problem.design.quantile
    scale = typical_size(search.residuals(linear), search.resolution) or search.resolution
    kinks = Kinks(share - 1, share, max(TIE_WIDTH * scale, search.resolution) / min(share, 1 - share))
    move = search.first_move(earlier is not None) * scale
    reach = FAR * scale
    for seed in range(MOST_PASSES):
        found = search.reduce(linear, kinks, 0.0, scale, move, seed)
        found = found._replace(reduced=_pulled_in(found.reduced, reach))
        residuals = found.reduced.residuals
        distance = 10 * max(float(np.abs(residuals).max()), scale)
        walled = found.reduced.with_walls(search.coordinates, kinks, distance)
        solve = functools.partial(_step, search, linear, walled, scale=scale, move=scale)
        step = solve(kinks.width)
        after = walled.residuals - walled.matrix.times(step)
        is_free = bool((np.abs(after - walled.residuals)[len(residuals) :] < distance / 2).all())
        reached, move = search.moved(linear, step)
        if _nears(found.reduced, step, reach):
            reach *= FAR
        elif is_free and not has_crossed(kinks, residuals, after[: len(residuals)])[found.is_sampled].any():
            last = _at_midpoints(
                search, linear, found.reduced, solve(kinks.width * LAST_NARROWING) if walled.inside else step
            )
            checked = Accompanied(search.dataset, Crossings(found.screen, reached if walled.inside else last))
            working = _expansion(search, checked, last)
            if not checked.state:
                return working
        linear = reached
        move /= 8
    raise Unlearnable("The quantile fit does not converge. Look for wild values, or use fewer terms.")
