"""The effects that best explain some columns. No row is read.

The first effect is eliminated, which leaves the Schur complement over the other levels. Conjugate gradient solves that.
On a well connected panel its diagonal is preconditioner enough. On any other, it is sparse and gets a factor.
"""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from lrpipe.arrays import Array
from lrpipe.compute.memory import MemoryPlan
from lrpipe.fitting.absorbed.panel import Panel
from lrpipe.kernels import cells as kernels

if TYPE_CHECKING:
    from scipy import sparse

T = TypeVar("T")
Operator = Callable[[Array], Array]  # on (levels, LANES)

LANES = 4  # columns that one kernel takes together
TOLERANCE = 1e-19  # on the preconditioned square of a residual, as a share of its column's sum of squares
TRIAL_STEPS = 5
PROMISING = 1e-5  # if the trial has cut the residual's square so far, the diagonal goes on
PROMISING_STEPS = 60
MOST_STEPS = 50_000
# The complement is singular, and rounding leaves some of a column in its null space, where descent would diverge.
RIDGE = 1e-13  # of each level's weight
DAMPING = 1e-9  # of the diagonal, for the factor alone
CHUNK_CELLS = 250_000
TOGETHER = 4  # chunks whose results are held at once
PRODUCTS_PER_CELL = 500  # the most work that forming the complement is worth
FACTOR_FLOPS = 5e10


class Projection(NamedTuple):
    effects: list[Array]  # each (levels, columns), in the design's order
    explained: Array  # (columns, columns): what they take off the weighted cross-products
    steps: int
    converged: bool


class _Descent:
    """Conjugate gradient on each column by itself."""

    def __init__(self, right: Array, squares: Array) -> None:
        self.solution = np.zeros(right.shape)
        self.residual = right.copy()
        self._squares = squares
        self.steps = 0
        self.converged = False

    def run(self, apply: Operator, precondition: Operator, steps: int) -> float:
        """Returns the most that is left of a column's preconditioned square, as a share of where it began."""
        direction = precondition(self.residual)
        first = size = np.einsum("ij,ij->j", direction, self.residual)
        for _ in range(steps):
            if not (is_open := size > TOLERANCE * self._squares).any():
                break
            bent = apply(direction)
            curvature = np.einsum("ij,ij->j", direction, bent)
            is_open &= curvature > 0
            length = np.divide(size, curvature, out=np.zeros(LANES), where=is_open)
            self.solution += length * direction
            self.residual -= length * bent
            steepest = precondition(self.residual)
            before, size = size, np.einsum("ij,ij->j", steepest, self.residual)
            direction = steepest + np.divide(size, before, out=np.zeros(LANES), where=is_open) * direction
            self.steps += 1
        self.converged = bool((size <= TOLERANCE * self._squares).all())
        return float(np.max(size / np.maximum(first, 1e-300), where=size > TOLERANCE * self._squares, initial=0))


def _summed(parts: "list[sparse.coo_array]") -> "sparse.csr_array":
    from scipy import sparse

    data, rows, columns = (np.concatenate(each) for each in zip(*((part.data, *part.coords) for part in parts)))
    return sparse.csr_array((data, (rows, columns)), parts[0].shape)


class _Complement:
    def __init__(self, panel: Panel, room: int, threads: Executor) -> None:
        """`room` is how many entries its matrix and its factor may each have."""
        self._panel = panel
        self._threads = threads
        self._room = room
        self._diagonal = np.zeros(panel.offsets[-1])
        kernels.fill_diagonal(*panel.arguments, self._diagonal)
        self._ridge = RIDGE * np.concatenate([each.sums[:, 0] for each in panel.levels[1:]])
        self._inverse = (self._diagonal > 0) / (self._diagonal + self._ridge)

    def _by_cells(self, values: Array) -> Array:
        others, starts, weights = self._panel.arguments
        values = np.ascontiguousarray(values)

        def of_groups(first: int, last: int) -> Array:
            out = np.zeros(values.shape)
            kernels.add_within(others, starts[first : last + 1], weights, values, out)
            return out

        cells = max(CHUNK_CELLS, len(others) // TOGETHER + 1)
        return functools.reduce(np.add, self._in_chunks(of_groups, starts, cells))

    def _in_chunks(self, function: Callable[[int, int], T], starts: Array, cells: int) -> Iterator[T]:
        """Of the groups from one bound to the next. The bounds are the same with any count of threads."""
        bounds = np.unique(np.searchsorted(starts, [*range(0, starts[-1], cells), starts[-1]])).tolist()
        for i in range(0, len(bounds), TOGETHER):
            yield from self._threads.map(function, bounds[i : i + TOGETHER], bounds[i + 1 :])

    def _by_diagonal(self, values: Array) -> Array:
        scaled: Array = values * self._inverse[:, None]
        return scaled

    @functools.cached_property
    def _matrix(self) -> "sparse.csr_array | None":
        """None if it would be too full."""
        from scipy import sparse

        others, starts, _ = self._panel.arguments
        size = len(self._diagonal)
        width = others.shape[1]
        if np.sum(np.minimum(np.diff(starts) * width, size) ** 2.0) > PRODUCTS_PER_CELL * len(others) + 1e8:
            return None
        # Groups that begin with the same level tend to share others, so chunks in that order give small parts.
        order = np.argsort(others[starts[:-1], 0], kind="stable")
        ordered_starts = np.append(0, np.cumsum(np.diff(starts)[order]))
        parts = [sparse.coo_array((size, size))]
        for part in self._in_chunks(lambda first, last: self._part(order[first:last]), ordered_starts, CHUNK_CELLS):
            parts.append(part)
            if sum(each.nnz for each in parts[1:]) > parts[0].nnz + CHUNK_CELLS:
                parts = [_summed(parts).tocoo(copy=False)]
                if parts[0].nnz > self._room:
                    return None
        total = _summed(parts)
        return total if total.nnz <= self._room else None

    def _part(self, groups: Array) -> "sparse.coo_array":
        """What these groups add to the matrix."""
        from scipy import sparse

        others, starts, weights = self._panel.arguments
        size = len(self._diagonal)
        width = others.shape[1]
        counts = starts[groups + 1] - starts[groups]
        ends = np.append(0, np.cumsum(counts)).astype(np.int32)
        cells = np.arange(ends[-1]) + (starts[groups] - ends[:-1]).repeat(counts)
        roots = np.sqrt(weights[cells]) if len(weights) else np.ones(len(cells))
        columns = others.take(cells, axis=0).ravel()
        cell_ends = np.arange(0, len(columns) + 1, width, dtype=np.int32)
        by_cell = sparse.csr_array((roots.repeat(width), columns, cell_ends), (len(cells), size))
        shares = roots**2 / np.sqrt(self._panel.levels[0].sums[groups, 0]).repeat(counts)
        by_group = sparse.csr_array((shares.repeat(width), columns.copy(), ends * width), (len(groups), size))
        by_group.sum_duplicates()
        return (by_cell.T.tocsr() @ by_cell - by_group.T.tocsr() @ by_group).tocoo()

    @functools.cached_property
    def _factor(self) -> Operator | None:
        """None if it would fill in too far. In the order of Cuthill and McKee, the envelope bounds that."""
        from scipy import sparse
        from scipy.sparse import csgraph, linalg

        if (matrix := self._matrix) is None:
            return None
        used = np.flatnonzero(self._diagonal > 0)
        degrees = np.diff(matrix.indptr)[used]
        is_hub = degrees > max(100, 10 * np.median(degrees))  # such as a year. Those go last
        plain = used[~is_hub]
        order = np.append(plain[csgraph.reverse_cuthill_mckee(matrix[plain][:, plain], True)], used[is_hub])
        ordered = matrix[order][:, order] + sparse.diags_array((DAMPING * self._diagonal + self._ridge)[order])
        widths = np.arange(len(order)) - np.minimum.reduceat(ordered.indices, ordered.indptr[:-1])
        heights = np.cumsum(np.bincount(np.arange(len(order)) - widths, minlength=len(order)) - 1)
        if widths.sum() > self._room or heights @ heights.astype(np.float64) > FACTOR_FLOPS:
            return None
        factor = linalg.splu(ordered.T, "NATURAL", diag_pivot_thresh=0, options={"SymmetricMode": True})

        def solve(values: Array) -> Array:
            out = np.zeros(values.shape)
            out[order] = factor.solve(values[order])
            return out

        # One solve would magnify the rounding that lies in the null space, where the matrix between two removes it.
        return lambda values: solve(matrix @ solve(values))

    def _ridged(self, apply: Operator) -> Operator:
        return lambda values: apply(values) + self._ridge[:, None] * values

    def solve(self, right: Array, squares: Array) -> _Descent:
        descent = _Descent(right, squares)
        apply = self._ridged(self._by_cells)
        is_first = "_matrix" not in vars(self)
        if is_first and descent.run(apply, self._by_diagonal, TRIAL_STEPS) < PROMISING:
            descent.run(apply, self._by_diagonal, PROMISING_STEPS)
        if not descent.converged and self._matrix is not None:
            apply = self._ridged(self._matrix.__matmul__)
            if self._factor:
                descent.run(apply, self._factor, MOST_STEPS // 100)
        if not descent.converged:
            descent.run(apply, self._by_diagonal, MOST_STEPS)
        descent.residual += self._ridge[:, None] * descent.solution
        return descent


def project(panel: Panel, sums: Callable[[Array], Array], squares: Array, plan: MemoryPlan) -> Projection:
    """`sums` gives the weighted sums of the columns from those over the basis. `squares` are their sums of squares."""
    first = panel.levels[0].sums
    means = sums(first)
    means /= np.sqrt(first[:, :1])
    explained = means.T @ means
    means /= np.sqrt(first[:, :1])
    if len(panel.levels) == 1:
        return Projection([means], explained, 0, True)

    right = -np.concatenate([sums(each.sums) for each in panel.levels[1:]])
    kernels.add_group_values(*panel.arguments, means, right)
    right = -right
    del means  # to make room for a factor
    left = np.maximum(squares - explained.diagonal(), 1e-5 * squares)
    descents = []
    with ThreadPoolExecutor(min(plan.threads, TOGETHER)) as threads:
        complement = _Complement(panel, plan.sparse_entries, threads)
        for start in range(0, len(left), LANES):
            own = slice(start, start + LANES)
            spare = (0, LANES - len(left[own]))
            descents.append(complement.solve(np.pad(right[:, own], ((0, 0), spare)), np.pad(left[own], spare)))
    solution = np.hstack([each.solution for each in descents])[:, : len(left)].copy()
    residual = np.hstack([each.residual for each in descents])[:, : len(left)]
    further = right.T @ solution + solution.T @ residual  # whose error is the square of the solution's
    del complement
    means = sums(first)
    kernels.add_level_values(*panel.arguments, -solution, means)
    means /= first[:, :1]
    steps = max(each.steps for each in descents)
    converged = all(each.converged for each in descents)
    return Projection(panel.by_effect(means, solution), explained + (further + further.T) / 2, steps, converged)
