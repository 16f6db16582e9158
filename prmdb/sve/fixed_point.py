"""Direct bounds on the limit of a recursion over a tree, for the cases in which each level narrows them too little.

Like those of iteration, they hold for every distribution of the leaves, however deep these are.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from prmdb.arrays import BoolArray, FloatArray, compute_offsets, concat_ints
from prmdb.engines.tabling.polynomials import MAX_NEWTON_VARIABLES, PolynomialSystem, compute_lower_bound

_MAX_COEFFICIENTS = 2**20
_NEWTON_ITERATIONS = 30

# A table, and the index of the unknown that each of its recursive calls refers to.
type Equation = tuple[FloatArray, Sequence[int]]


def find_vanishing_entries(
    equations: Sequence[Equation], lower: list[FloatArray], upper: list[FloatArray], log_ratio: float
) -> list[BoolArray]:
    """Return, for each factor, a mask of entries that tend to exactly 0, given the bounds `lower` and `upper`.

    Each term of their polynomials contains one of them, so scaling them all by t < 1 scales the polynomials by at most
    t. If one level also shrinks all their upper bounds, they therefore decay geometrically.
    """

    def evaluate_equations(factors: list[FloatArray]) -> Iterator[FloatArray]:
        for table, calls in equations:
            for callee in reversed(calls):
                table = (table * factors[callee]).sum(axis=(-2, -1))
            yield table

    images = (image * np.exp(log_ratio) for image in evaluate_equations(upper))
    masks = [(low == 0) & ((image < high) | (high == 0)) for low, high, image in zip(lower, upper, images, strict=True)]
    while True:
        others = [((high > 0) & ~mask).astype(float) for high, mask in zip(upper, masks, strict=True)]
        closed = [mask & (constant == 0) for mask, constant in zip(masks, evaluate_equations(others), strict=True)]
        if all(map(np.array_equal, masks, closed, strict=True)):
            return masks
        masks = closed


def compute_least_fixed_point(equations: Sequence[Equation], log_ratio: float) -> list[FloatArray] | None:
    """Return a lower bound on each factor: the probability that finitely many instances determine its outputs.

    Args:
        equations: The coefficients and calls of each `FactorEquation`.
        log_ratio: The log of the factor within which the coefficients are correct.

    Returns:
        A matrix indexed by inputs and outputs for each equation, or None if the system is too large.
    """
    offsets = compute_offsets(concat_ints([table.shape[0] * table.shape[1] for table, _ in equations]))
    size, degree = int(offsets[-1]), max(len(calls) for _, calls in equations)
    if size > MAX_NEWTON_VARIABLES or sum(table.size for table, _ in equations) > _MAX_COEFFICIENTS:
        return None
    rows, coefficients, variables = [], [], []
    for offset, (table, calls) in zip(offsets, equations, strict=False):
        table = _separate_constants(table)
        row_indices, *call_indices = cells = np.nonzero(table)
        operands = np.full((len(row_indices), degree), size)
        for column, (callee, indices) in enumerate(zip(calls, call_indices, strict=True)):
            operands[:, column] = np.append(np.arange(offsets[callee], offsets[callee + 1]), size)[indices]
        rows.append(offset + row_indices)
        coefficients.append(table[cells] * np.exp(-log_ratio))
        variables.append(operands)
    lower = compute_lower_bound(
        PolynomialSystem(size, concat_ints(*rows), np.concatenate(coefficients), np.concatenate(variables))
    )
    return [
        part.reshape(table.shape[:2])
        for part, (table, _) in zip(np.split(lower, offsets[1:-1]), equations, strict=True)
    ]


def _separate_constants(table: FloatArray) -> FloatArray:
    """Merge each pair of input and output axes of `table`, and give each call's axis a last entry for the constant 1.

    That entry takes the part of a coefficient that is common to all outputs of the call. Since their probabilities sum
    to 1, the equation has the same value for every distribution, but its least solution is no longer 0.
    """
    table = table.reshape(-1, *table.shape[2:])
    for _ in range(table.ndim // 2):
        table = np.moveaxis(table, (1, 2), (-2, -1))
        common = table.min(axis=-1, keepdims=True)
        table = np.concatenate([(table - common).reshape(*table.shape[:-2], -1), common.sum(axis=-2)], axis=-1)
    return table


def bound_by_contraction(
    equations: Sequence[Equation], projections: Sequence[FloatArray], entry_error: float
) -> list[tuple[FloatArray, FloatArray]] | None:
    """Return bounds on each distribution from Banach's theorem, or None if the equations are not a contraction.

    Args:
        equations: For each distribution, a table with one axis for its states and one for those of each call.
        projections: For each distribution, an orthonormal basis of the directions that the tables depend on.
        entry_error: The absolute error of one evaluation of a probability.
    """
    if sum(len(table) for table, _ in equations) > MAX_NEWTON_VARIABLES:
        return None
    size, sensitivities = len(equations), []
    lipschitz, entry_errors = np.zeros((size, size)), np.full(size, entry_error)
    for row, (table, calls) in enumerate(equations):
        sensitivities.append(np.zeros((len(table), size)))
        for axis, callee in enumerate(calls, 1):
            # The table is linear in each other call, so its slope is largest where those have a single state.
            slices = np.moveaxis(table, (0, axis), (-2, -1)).reshape(-1, len(table), table.shape[axis])
            slopes = (centered := slices - slices.mean(axis=2, keepdims=True)) @ projections[callee]
            entry_errors[row] += 2 * abs(centered - slopes @ projections[callee].T).max()
            lipschitz[row, callee] += np.linalg.svd(projections[row].T @ slopes, compute_uv=False).max(initial=0)
            sensitivities[row][:, callee] += np.linalg.norm(slopes, axis=2).max(axis=0)
    lipschitz *= 1 + entry_error
    if abs(np.linalg.eigvals(lipschitz)).max() >= 1:
        return None
    points = _find_fixed_point(equations, projections)
    images = [_contract_calls(table, [points[callee] for callee in calls]) for table, calls in equations]
    residuals = [
        np.linalg.norm((image - point) @ projection) + error * len(point) ** 0.5
        for image, point, projection, error in zip(images, points, projections, entry_errors, strict=True)
    ]
    distances = np.linalg.solve(np.eye(size) - lipschitz, residuals)
    radii = [sensitivity @ distances + error for sensitivity, error in zip(sensitivities, entry_errors, strict=True)]
    return [(image - radius, image + radius) for image, radius in zip(images, radii, strict=True)]


def _contract_calls(table: FloatArray, distributions: Sequence[FloatArray]) -> FloatArray:
    """Return `table` with its last axes summed against `distributions`."""
    for distribution in reversed(distributions):
        table = table @ distribution
    return table


def _find_fixed_point(equations: Sequence[Equation], projections: Sequence[FloatArray]) -> list[FloatArray]:
    """Return distributions that approximately satisfy `equations`, by Newton's method from uniform ones."""
    points = [np.full(len(table), 1 / len(table)) for table, _ in equations]
    offsets = compute_offsets(concat_ints(list(map(len, points))))
    blocks = [slice(start, end) for start, end in pairwise(offsets)]
    for _ in range(_NEWTON_ITERATIONS):
        matrix, images = np.eye(offsets[-1]), []
        for block, (table, calls) in zip(blocks, equations, strict=True):
            operands = [points[callee] for callee in calls]
            images.append(_contract_calls(table, operands))
            for index, callee in enumerate(calls):
                slope = _contract_calls(np.moveaxis(table, index + 1, 1), operands[:index] + operands[index + 1 :])
                matrix[block, blocks[callee]] -= slope @ projections[callee] @ projections[callee].T
        current = np.concatenate(points)
        updated = np.maximum(current + np.linalg.solve(matrix, np.concatenate(images) - current), 0)
        points = [updated[block] / updated[block].sum() for block in blocks]
    return points
