"""Iterative structured variable elimination: anytime bounds on the factors of a recursive model.

The bounds at a given depth hold for every distribution of the instances beyond that depth, and tighten as it grows.
"""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy.spatial import ConvexHull

from prmdb.arrays import FloatArray, compute_offsets
from prmdb.budget import check_deadline
from prmdb.ir.templates import FactorErrorBound, StoppingCriteria
from prmdb.sve.fixed_point import bound_by_contraction, compute_least_fixed_point, find_vanishing_entries

_ROUNDING_ERROR = 1e-14
_CONVERGED_LOG_RATIO = 1e-12
# A bound below this is set to 0, and `prmdb.sve.underflow` then bounds the entry in log space.
_UNDERFLOW = 1e-300
_MAX_DOUBLINGS, _CHEAP_ITERATIONS = 100, 24
_MAX_CHAIN_MATRIX_SIZE = 1_500
_MAX_VERTICES = 4_096
# The depth at which the limit is bounded directly. If no gap is then above `_SOLVED_GAP`, iteration continues only
# while some gap shrinks by `_MIN_SOLVED_PROGRESS` in 64 levels, as it does where an entry tends to exactly 0.
_DIRECT_SOLUTION_DEPTH, _SOLVED_GAP, _MIN_SOLVED_PROGRESS = 1_024, 1e-4, 0.1


class FactorEquation(NamedTuple):
    """Defines a factor as `coefficients` times the factor of each recursive call, summed over the calls' axes.

    The axes of `coefficients` are the factor's inputs and outputs, followed by those of each call. `calls` holds the
    index
    of the equation that each call refers to.
    """

    coefficients: FloatArray
    calls: tuple[int, ...]


class FactorBounds(NamedTuple):
    """The lower and upper bounds at a recursion `depth`: for each equation, a matrix indexed by inputs and outputs."""

    depth: float
    lower: list[FloatArray]
    upper: list[FloatArray]


def iterate_bounds(
    equations: Sequence[FactorEquation], error_bound: FactorErrorBound | None = None
) -> Iterator[FactorBounds]:
    """Yield bounds on the factors of `equations` at increasing depths. `error_bound` is that of their coefficients."""
    shapes = [equation.coefficients.shape for equation in equations]
    is_chain = all(len(equation.calls) <= 1 for equation in equations)
    is_small = sum(shape[0] for shape in shapes) * max(shape[1] for shape in shapes) <= _MAX_CHAIN_MATRIX_SIZE
    return (_iterate_by_squaring if is_chain and is_small else _iterate_by_level)(
        equations, error_bound or FactorErrorBound()
    )


def compute_bounds(
    equations: Sequence[FactorEquation], error_bound: FactorErrorBound, stopping_criteria: StoppingCriteria
) -> FactorBounds:
    """Return the tightest bounds found for `equations`.

    Iterations are cheap compared with building the equations, so they continue until only rounding error remains.
    `stopping_criteria` applies only after `_CHEAP_ITERATIONS`.
    """
    best: tuple[tuple[float, float], FactorBounds] | None = None
    for iteration, current in enumerate(iterate_bounds(equations, error_bound)):
        gaps = [summarize_bounds(lower, upper)[1:] for lower, upper in zip(current.lower, current.upper, strict=True)]
        log_ratio, residual_mass = map(max, zip(*gaps, strict=True))
        if not residual_mass and log_ratio <= max(
            _CONVERGED_LOG_RATIO, stopping_criteria.tolerance if iteration >= _CHEAP_ITERATIONS else 0
        ):
            return current
        if best is None or (log_ratio + residual_mass, residual_mass) <= best[0]:
            best = (log_ratio + residual_mass, residual_mass), current
        if iteration >= _CHEAP_ITERATIONS and (
            time.monotonic() > stopping_criteria.deadline or stopping_criteria.tolerance == math.inf
        ):
            break
    assert best
    return best[1]


def summarize_bounds(lower: FloatArray, upper: FloatArray, max_ratio: float = 2) -> tuple[FloatArray, float, float]:
    """Convert the bounds `lower` and `upper` to a point estimate and its error.

    Args:
        max_ratio: The largest ratio of its bounds at which an entry counts as tightly bounded.

    Returns:
        estimate: A normalized table between the bounds.
        log_ratio: The log of the factor within which the tightly bounded entries are correct.
        residual_mass: The largest total absolute error of the other entries in any row.
    """
    estimate = (lower + upper) / (lower + upper).sum(axis=1, keepdims=True)
    is_close = (lower > 0) & (upper <= max_ratio * lower)
    ratios = np.maximum(upper[is_close] / estimate[is_close], estimate[is_close] / lower[is_close])
    residuals = np.where(is_close, 0, np.maximum(upper - estimate, estimate - lower))
    return estimate, math.log(ratios.max(initial=1)) + _ROUNDING_ERROR, float(residuals.sum(axis=1).max())


def cover_error_bounds(*bounds: FactorErrorBound) -> FactorErrorBound:
    """Return the least bound that holds wherever any of `bounds` does, with the description of the widest."""
    return FactorErrorBound(
        max(bound.log_ratio for bound in bounds),
        max(bound.residual_mass for bound in bounds),
        max(bounds, key=lambda bound: (bound.log_ratio + bound.residual_mass, bound.description)).description,
    )


def _widen_bounds(
    lower: FloatArray, upper: FloatArray, error_bound: FactorErrorBound, multiplicity: float
) -> tuple[FloatArray, FloatArray]:
    """Return `lower` and `upper` widened by `multiplicity` times `error_bound`."""
    factor, residual_mass = (
        math.exp(min(multiplicity * error_bound.log_ratio, 50)),
        multiplicity * error_bound.residual_mass,
    )
    lower, upper = lower / factor - residual_mass, np.minimum(upper * factor + residual_mass, 1)
    return np.where(lower < _UNDERFLOW, 0, lower), np.where(upper < _UNDERFLOW, 0, upper)


def _iterate_by_squaring(equations: Sequence[FactorEquation], error_bound: FactorErrorBound) -> Iterator[FactorBounds]:
    """Yield bounds for a linear recursion, in which each equation has at most one call.

    Such a recursion is a matrix from the deepest instance's outputs to the first one's, so squaring it doubles the
    depth.
    """
    offsets = compute_offsets(np.array([len(equation.coefficients) for equation in equations]))
    input_count, width = int(offsets[-1]), max(equation.coefficients.shape[1] for equation in equations)
    matrix, is_state = np.zeros((input_count, width, input_count, width)), np.zeros((input_count, width), bool)
    for index, (table, calls) in enumerate(equations):
        rows, size = slice(offsets[index], offsets[index + 1]), table.shape[1]
        is_state[rows, :size] = True
        if calls:
            matrix[rows, :size, offsets[calls[0]] : offsets[calls[0] + 1], : table.shape[3]] = table
        else:
            matrix[rows, :size, offsets[index], :size] = table[..., None]
    for doublings in range(_MAX_DOUBLINGS):
        check_deadline("bounding a recursive class")
        minimum = matrix.min(axis=3, where=is_state, initial=1).sum(axis=2)
        lower, upper = _widen_bounds(minimum, matrix.max(axis=3).sum(axis=2), error_bound, 2.0**doublings)
        slices = [
            (slice(offsets[index], offsets[index + 1]), slice(equation[0].shape[1]))
            for index, equation in enumerate(equations)
        ]
        yield FactorBounds(2.0**doublings, [lower[part] for part in slices], [upper[part] for part in slices])
        flat = matrix.reshape(input_count * width, -1)
        matrix = (flat @ flat).reshape(matrix.shape)
        # Renormalize, since rounding error would double with the depth. The distribution of the deepest instance's
        # inputs does not depend on its outputs, and sums to 1.
        totals = matrix.sum(axis=1, keepdims=True)
        input_probabilities = totals.max(axis=3, keepdims=True)
        matrix *= input_probabilities / input_probabilities.sum(axis=2, keepdims=True) / np.where(totals > 0, totals, 1)


def _iterate_by_level(equations: Sequence[FactorEquation], error_bound: FactorErrorBound) -> Iterator[FactorBounds]:
    """Deepen the bounds one level at a time. Yield them at powers of 2 and multiples of 64, until they stop
    improving.
    """
    lower = [np.zeros(equation.coefficients.shape[:2]) for equation in equations]
    upper = [np.ones_like(table) for table in lower]
    polytopes = None if error_bound.description else _CredalSets.from_equations(equations)
    previous_gaps, min_progress, limit_lower, limit_upper = None, 1e-9, lower, upper
    for depth in itertools.count(1):
        check_deadline("bounding a recursive class")
        new_bounds = (
            polytopes.advance_level()
            if polytopes
            else [_propagate_intervals(equation, lower, upper) for equation in equations]
        )
        new_bounds = [_widen_bounds(*pair, error_bound, 1) for pair in new_bounds]
        lower = [np.maximum(old, new) for old, (new, _) in zip(lower, new_bounds, strict=True)]
        upper = [
            np.maximum(np.minimum(old, new), minimum)
            for old, (_, new), minimum in zip(upper, new_bounds, lower, strict=True)
        ]
        if depth == _DIRECT_SOLUTION_DEPTH:
            limit_lower, limit_upper = _bound_limit(equations, polytopes, error_bound)
            if all((high - low).max() <= _SOLVED_GAP for low, high in zip(limit_lower, limit_upper, strict=True)):
                min_progress = _MIN_SOLVED_PROGRESS
        if depth & (depth - 1) == 0 or depth % 64 == 0:
            if depth > 64 and not error_bound.residual_mass:
                masks = find_vanishing_entries(equations, lower, upper, error_bound.log_ratio + _ROUNDING_ERROR)
                limit_upper = [np.where(mask, 0, table) for mask, table in zip(masks, limit_upper, strict=True)]
            yield FactorBounds(
                depth,
                list(map(np.maximum, lower, limit_lower, strict=True)),
                list(map(np.minimum, upper, limit_upper, strict=True)),
            )
            bounds = zip(lower, upper, limit_upper, strict=True)
            gaps = np.concatenate([((high - low) * (limit > 0)).ravel() for low, high, limit in bounds])
            if depth > 64 and previous_gaps is not None and (gaps >= previous_gaps * (1 - min_progress)).all():
                return
            previous_gaps = gaps


def _bound_limit(
    equations: Sequence[FactorEquation], polytopes: _CredalSets | None, error_bound: FactorErrorBound
) -> tuple[list[FloatArray], list[FloatArray]]:
    """Return lower and upper bounds on the factors at infinite depth, by Newton's method."""
    lower = [np.zeros(equation.coefficients.shape[:2]) for equation in equations]
    if not error_bound.residual_mass:
        lower = compute_least_fixed_point(equations, error_bound.log_ratio) or lower
    upper = [table + (1 + _ROUNDING_ERROR - table.sum(axis=1, keepdims=True)) for table in lower]
    if polytopes and (row_bounds := bound_by_contraction(polytopes.rows, polytopes.projections, _ROUNDING_ERROR)):
        for index, (start, end) in enumerate(itertools.pairwise(polytopes.offsets)):
            lows, highs = zip(*row_bounds[start:end], strict=True)
            lower[index], upper[index] = np.maximum(lower[index], lows), np.minimum(upper[index], highs)
    return lower, upper


def _propagate_intervals(
    equation: FactorEquation, lower: list[FloatArray], upper: list[FloatArray]
) -> tuple[FloatArray, FloatArray]:
    """Return the bounds of `equation` one level deeper, from the entrywise bounds of its calls.

    Each call has at least its lower bounds, and its remaining mass goes to the state that minimizes or maximizes the
    entry.
    """
    minimum = maximum = product_bound = equation.coefficients
    for callee in reversed(equation.calls):
        low, high = lower[callee], upper[callee]
        free_mass, is_possible = np.maximum(1 - low.sum(axis=1), 0), high > 0
        minimum = (minimum * low).sum(axis=(-2, -1)) + minimum.min(axis=-1, where=is_possible, initial=1) @ free_mass
        maximum = (maximum * low).sum(axis=(-2, -1)) + maximum.max(axis=-1, where=is_possible, initial=0) @ (
            free_mass + 1e-16
        )
        product_bound = (product_bound * high).sum(axis=(-2, -1))
    return minimum, np.minimum(maximum, product_bound)


class _CredalSets:
    """For each factor and input, the vertices of the convex set of distributions that it can have (its credal set).

    These are exact where entrywise intervals are not. For example, a child depends on a parent's genotype only through
    its
    allele frequencies. Intervals lose that constraint, and would never converge.
    """

    def __init__(self, rows: list[tuple[FloatArray, list[int]]], offsets: Sequence[int]) -> None:
        self.rows, self.offsets = rows, offsets
        self.vertices = [np.eye(len(table)) for table, _ in rows]
        slices: list[list[FloatArray]] = [[np.zeros((len(table), 1))] for table, _ in rows]
        for table, calls in rows:
            for axis, callee in enumerate(calls, 1):
                slices[callee].append(np.moveaxis(table, axis, 0).reshape(table.shape[axis], -1))
        # For each distribution, a basis of the subspace that the tables depend on.
        self.projections = [_compute_row_basis((matrix - matrix.mean(axis=0)).T) for matrix in map(np.hstack, slices)]
        self.max_vertices = int(_MAX_VERTICES ** (1 / max(len(calls) for _, calls in rows)))

    @classmethod
    def from_equations(cls, equations: Sequence[FactorEquation]) -> _CredalSets | None:
        """Return None unless there are calls, and the inputs of each are determined by the inputs of its caller."""
        offsets, rows = compute_offsets(np.array([len(equation.coefficients) for equation in equations])).tolist(), []
        for coefficients, calls in equations:
            for table in coefficients:
                inputs = [np.unique(indices) for indices in np.nonzero(table)[1::2]]
                if any(len(indices) > 1 for indices in inputs):
                    return None
                reduced = table[(slice(None), *(part for (index,) in inputs for part in (index, slice(None))))]
                rows.append(
                    (reduced, [offsets[callee] + index for callee, (index,) in zip(calls, inputs, strict=True)])
                )
        return cls(rows, offsets) if any(calls for _, calls in rows) else None

    def advance_level(self) -> list[tuple[FloatArray, FloatArray]]:
        """Map the vertices through one more level, and return the lower and upper bounds of each equation."""
        images = []
        for table, calls in self.rows:
            for callee in calls:
                table = np.tensordot(table, self.vertices[callee], (1, 1))
            points = table.reshape(len(table), -1).T
            images.append(points / points.sum(axis=1, keepdims=True))
        self.vertices = [
            self._compute_hull(points, projection) for points, projection in zip(images, self.projections, strict=True)
        ]
        tables = (images[start:end] for start, end in zip(self.offsets, self.offsets[1:], strict=False))
        return [
            (
                np.array([image.min(axis=0) for image in row_images]),
                np.array([image.max(axis=0) for image in row_images]),
            )
            for row_images in tables
        ]

    def _compute_hull(self, points: FloatArray, projection: FloatArray) -> FloatArray:
        """Return vertices whose convex hull contains `points` under `projection`."""
        projected = points @ projection
        if projected.shape[1] > 1:
            # The rounding error of a mean of the points themselves would count as a direction with no spread.
            projected = projected - projected[0]
            projected -= projected.mean(axis=0)
            projected = projected @ _compute_row_basis(projected)
        if projected.shape[1] <= 1:
            return points[[projected.argmin(), projected.argmax()]] if projected.size else points[:1]
        if projected.shape[1] <= 4:
            hull = ConvexHull(
                projected / projected.std(axis=0),
                qhull_options="QJ" if len(projected) > projected.shape[1] + 1 else None,
            )
            if len(hull.vertices) <= self.max_vertices:
                return points[hull.vertices]
        # The hull has too many vertices or dimensions, so use an enclosing simplex.
        lower = points.min(axis=0)
        return lower + max(1 - lower.sum(), 0) * np.eye(len(lower))[points.max(axis=0) > 0]


def _compute_row_basis(rows: FloatArray) -> FloatArray:
    """Return orthonormal columns that span `rows`, ignoring directions that are only rounding error."""
    _, singular_values, directions = np.linalg.svd(rows, full_matrices=False)
    return directions[singular_values > max(singular_values.max() * 1e-13, 1e-16)].T
