"""The accuracy of an exact Gaussian: the condition number of its precision, and a better factor where that is large."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array, diags_array, eye_array, kron, vstack

from prmdb.arrays import BoolArray, FloatArray
from prmdb.budget import get_available_memory
from prmdb.engines.gaussian.analysis import Factor
from prmdb.engines.gaussian.cholesky import CholeskyFactor
from prmdb.engines.gaussian.conjugate_gradients import IterativeFactor
from prmdb.engines.gaussian.decimal_factor import DecimalFactor, count_decimal_operations
from prmdb.engines.gaussian.deflated_factor import DeflatedFactor, Multiply, remove_anchors
from prmdb.engines.gaussian.errors import NotPositiveDefiniteError
from prmdb.engines.gaussian.objective import Objective
from prmdb.engines.gaussian.symbolic import SymbolicFactor

# The relative rounding error of a variance is about 1e-16 times the condition number, or times its square root if the
# matrix is not summed in floats. So either limit allows 1e-6.
MAX_CONDITION, MAX_ROOT_CONDITION = 1e10, 1e20
# A decimal factor may take about ten seconds where floats exceed the limit, and 10 ms where they only approach it.
_MAX_OPERATIONS, _MAX_OPTIONAL_OPERATIONS = 5e7, 5e4
MIN_DECIMAL_CONDITION = 1e8
# Many moderate eigenvalues can hide a large one from the first iteration, but not by seven orders of magnitude.
_MIN_ITERATED_CONDITION = 1e3
# The rounding error of an entry grows with the rows in its sum, so above this condition number it is measured.
MIN_MEASURED_CONDITION, MAX_MEASURED_ERROR = 1e5, 1e-7
# With the diagonal raised by the first fraction, a latent is anchored if its pivot is below the second one.
_REGULARIZATION, _MAX_ANCHORED_PIVOT_RATIO = 1e-9, 1e-5
_MAX_ANCHOR_COUNT, _MAX_ANCHOR_ROUNDS, _BYTES_PER_BASIS_ENTRY = 500, 8, 80
_MAX_ANCHORED_CONDITION = 1e7
# The steps after the first are iterative refinement, and each gains at least six digits.
_NEWTON_STEPS, _DECIMAL_NEWTON_STEPS = 2, 5


class ConditionEstimate(NamedTuple):
    """The `number` by which a precision amplifies relative errors in its entries, mostly at `latent_index`.

    Attributes:
        direction: The vector along which it does so, whose squared norm under the factor is 1.
    """

    number: float
    latent_index: int
    direction: FloatArray | None = None


def estimate_condition(factor: Factor, size: int) -> ConditionEstimate:
    """Estimate the norm of the inverse of the matrix of `factor`, scaled to a unit diagonal, by inverse iteration."""
    scales, vector = np.sqrt(factor.values[:size]), np.random.default_rng(0).standard_normal(size)
    for _ in range(2):
        previous, vector = vector, scales * factor.solve(scales * vector)
        if (number := float(vector @ vector / abs(previous @ vector))) < _MIN_ITERATED_CONDITION:
            break
    return ConditionEstimate(number, int(abs(vector).argmax()), vector / scales / np.sqrt(abs(previous @ vector)))


def try_factorization[T: Factor](factorize: Callable[[], T], size: int) -> tuple[T | None, ConditionEstimate]:
    """Return the factor from `factorize` and its condition, which is infinite if the factorization fails."""
    try:
        return (factor := factorize()), estimate_condition(factor, size)
    except NotPositiveDefiniteError as error:
        return None, ConditionEstimate(np.inf, error.latent_index)


def is_accurate(condition: ConditionEstimate, multiply: Multiply) -> bool:
    """Return whether the factor with `condition` agrees with `multiply` in the direction that rounding affects most."""
    if condition.direction is None or not MIN_MEASURED_CONDITION < condition.number <= MAX_CONDITION:
        return condition.number <= MIN_MEASURED_CONDITION
    return bool(abs(condition.direction @ multiply(condition.direction[:, None])[:, 0] - 1) <= MAX_MEASURED_ERROR)


def deflate_precision(symbolic: SymbolicFactor, values: FloatArray, multiply: Multiply) -> DeflatedFactor | None:
    """Return an accurate factor of the matrix with `values`, or None if it is ill-conditioned in too many directions.

    Args:
        multiply: See `remove_anchors`.
    """
    size = symbolic.pattern.size
    max_count = min(_MAX_ANCHOR_COUNT, get_available_memory() / (_BYTES_PER_BASIS_ENTRY * size))

    def factorize_scaled(fractions: FloatArray | float) -> CholeskyFactor:
        return CholeskyFactor(symbolic, np.append(values[:size] * (1 + fractions), values[size:]))

    is_anchor = np.zeros(size, bool)
    with suppress(NotPositiveDefiniteError):
        is_anchor = np.exp(factorize_scaled(_REGULARIZATION).log_pivots) < _MAX_ANCHORED_PIVOT_RATIO * values[:size]
    for _ in range(_MAX_ANCHOR_ROUNDS):
        if is_anchor.sum() > max_count:
            break
        factor, condition = try_factorization(lambda: factorize_scaled(is_anchor * 1.0), size)
        if factor and is_anchor.any() and condition.number <= _MAX_ANCHORED_CONDITION:
            return remove_anchors(factor, np.flatnonzero(is_anchor), values, multiply)
        is_anchor[condition.latent_index] = True
    return None


def factorize_accurately(
    objective: Objective,
    is_fixed: BoolArray,
    symbolic: SymbolicFactor | None,
    factorize: Callable[[], Factor],
    values: FloatArray | None = None,
) -> Factor:
    """Return the factor of the quadratic `objective` from `factorize`, or a better one if that is inaccurate.

    Args:
        is_fixed: The latents whose precision is the identity, with a column for each block of a block-diagonal matrix.
        values: The entries of the precision. With them the result may be a `DeflatedFactor`, which has no `log_pivots`.

    Raises:
        NotPositiveDefiniteError: If no factor within the limits is accurate.
    """
    factor, condition = try_factorization(factorize, is_fixed.size)
    max_condition = MAX_CONDITION
    design = None if condition.number <= MIN_MEASURED_CONDITION else _build_design(objective, is_fixed)
    if design is not None and (replacement := _replace_factor(objective, symbolic, values, design, condition)):
        factor, max_condition = replacement, MAX_ROOT_CONDITION
        condition = estimate_condition(factor, is_fixed.size)
    if not (factor and condition.number <= max_condition):
        raise NotPositiveDefiniteError(condition.latent_index)
    return factor


def _replace_factor(
    objective: Objective,
    symbolic: SymbolicFactor | None,
    values: FloatArray | None,
    design: csr_array,
    condition: ConditionEstimate,
) -> Factor | None:
    """Return a factor of `design^T design` that is more accurate than the one with `condition`, or None."""

    def multiply(vectors: FloatArray) -> FloatArray:
        return np.column_stack([design.T @ (design @ vector) for vector in vectors.T])

    operation_count = count_decimal_operations(symbolic, design) if symbolic else np.inf
    if symbolic and operation_count <= _MAX_OPTIONAL_OPERATIONS and not condition.number <= MIN_DECIMAL_CONDITION:
        return DecimalFactor(symbolic, design)
    if is_accurate(condition, multiply):
        return None
    if values is not None:
        if not symbolic:
            analysis = objective.analysis
            return IterativeFactor(analysis.assembler.pattern, values, analysis.build_preconditioner(values), multiply)
        if deflated := deflate_precision(symbolic, values, multiply):
            return deflated
    return DecimalFactor(symbolic, design) if symbolic and operation_count <= _MAX_OPERATIONS else None


def refine_modes(objective: Objective, factor: Factor, points: FloatArray, is_fixed: BoolArray) -> FloatArray:
    """Return the mode in each column of `points`, by Newton steps whose gradients do not read the summed matrix."""
    for _ in range(_DECIMAL_NEWTON_STEPS if isinstance(factor, DecimalFactor | DeflatedFactor) else _NEWTON_STEPS):
        gradients = np.where(is_fixed, 0, objective.compute_gradients(points))
        points = points + factor.solve(gradients.ravel()).reshape(points.shape)
    return points


@np.errstate(all="ignore")
def _build_design(objective: Objective, is_fixed: BoolArray) -> csr_array | None:
    """Return `A` such that the precision is `A^T A`, or None unless each factor's curvature has rank 1."""
    column_count, blocks = is_fixed.shape[1], [eye_array(is_fixed.size, format="csr")[is_fixed.ravel()]]
    for function, curvatures in objective.iter_rows("curvatures", np.zeros(is_fixed.shape)):
        if not function.pairs:
            continue
        predictors, codes = np.unique(function.pairs, return_inverse=True)
        matrices = np.empty((len(predictors), len(predictors), curvatures[0].size))
        for (row, column), values in zip(codes.reshape(-1, 2), curvatures, strict=True):
            matrices[row, column] = matrices[column, row] = np.where(np.isfinite(values), values, 0).ravel()
        diagonals = np.einsum("iir->ir", matrices)
        roots = np.take_along_axis(matrices, diagonals.argmax(axis=0)[None, None], axis=0)[0]
        roots = np.nan_to_num(roots / np.sqrt(diagonals.max(axis=0)))
        if not np.allclose(roots**2, diagonals, rtol=1e-12, atol=0):
            return None
        blocks.append(
            sum(
                diags_array(root) @ kron(function.group.predictors[index], eye_array(column_count), format="csr")
                for index, root in zip(predictors, roots, strict=True)
            )
            @ diags_array(~is_fixed.ravel() * 1.0)
        )
    design = vstack(blocks, format="csr")
    design.eliminate_zeros()
    return design
