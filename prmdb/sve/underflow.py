"""Log-space bounds on the entries of a recursive factor that are too small for the iteration on doubles.

With the other entries at their bounds, the small entries are the least solution of a polynomial system. Each is divided
by the weight of its most probable derivation, which brings that system into the range of a double. An entry with no
derivation is exactly 0.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, FloatArray, IntArray, compute_offsets, concat_ints
from prmdb.budget import check_deadline
from prmdb.engines.tabling.polynomials import (
    MAX_NEWTON_VARIABLES,
    PolynomialSystem,
    compute_lower_bound,
    compute_upper_bound,
)
from prmdb.sve.bounds import FactorBounds

# An entry whose upper bound is below this may have lost some of its terms, or all, to underflow.
MIN_RELIABLE_PROBABILITY = 1e-280
# The absolute error of a sum of logs, relative to the largest of them.
_LOG_ROUNDING_ERROR = 4 * np.finfo(float).eps


class LogTerms(NamedTuple):
    """The non-zero coefficients of a `FactorEquation` with `calls`: their indices on each axis, and their logs."""

    coordinates: Sequence[IntArray]
    log_coefficients: FloatArray
    calls: tuple[int, ...]


def bound_small_entries(
    equations: Sequence[LogTerms], bounds: FactorBounds, log_ratio: float
) -> tuple[FloatArray, FloatArray]:
    """Return the logs of a lower and an upper bound on each entry of the first factor that is positive and below
    `MIN_RELIABLE_PROBABILITY`. Both are -inf for every other entry.

    `log_ratio` is the log of the factor within which the coefficients are correct.
    """
    # The last entry is the constant 1.
    lower, upper = (np.concatenate([*map(np.ravel, tables), [1]]) for tables in (bounds.lower, bounds.upper))
    is_small = upper < MIN_RELIABLE_PROBABILITY
    system = _build_log_system(equations, bounds.upper, is_small)
    with np.errstate(divide="ignore"):
        log_lower, log_upper = np.log(np.where(is_small, 0, [lower, upper]))
    log_scales = _compute_log_scales(system, log_upper)
    is_unknown = is_small & (log_scales > -np.inf)
    log_bounds = np.array([[-np.inf], [math.log(MIN_RELIABLE_PROBABILITY)]]).repeat(len(upper), axis=1)
    if 0 < is_unknown.sum() <= MAX_NEWTON_VARIABLES:
        log_ratio += _LOG_ROUNDING_ERROR * -log_scales[is_unknown].min()
        log_lower[is_unknown] = log_scales[is_unknown]
        scaled_lower = compute_lower_bound(_rescale_system(system, is_unknown, log_lower, -log_ratio))
        scaled_upper = compute_upper_bound(_rescale_system(system, is_unknown, log_scales, log_ratio), math.inf)
        with np.errstate(divide="ignore"):
            log_bounds[:, is_unknown] = np.minimum(
                np.log([scaled_lower, scaled_upper]) + log_scales[is_unknown], math.log(MIN_RELIABLE_PROBABILITY)
            )
    log_lower, log_upper = np.where(is_unknown, log_bounds, -np.inf)[:, : bounds.upper[0].size]
    return log_lower.reshape(bounds.upper[0].shape), log_upper.reshape(bounds.upper[0].shape)


def _build_log_system(
    equations: Sequence[LogTerms], factors: Sequence[FloatArray], is_small: BoolArray
) -> PolynomialSystem:
    """Return the polynomials of the entries in `is_small`, with log coefficients, over all entries of `factors`."""
    offsets = compute_offsets(concat_ints([factor.size for factor in factors]))
    size, degree = int(offsets[-1]), max(len(equation.calls) for equation in equations)
    parts = []
    for index, (coordinates, log_coefficients, calls) in enumerate(equations):
        entries = np.full((len(log_coefficients), 1 + degree), size)
        for column, callee in enumerate((index, *calls)):
            inputs, outputs = coordinates[2 * column : 2 * column + 2]
            entries[:, column] = offsets[callee] + inputs * factors[callee].shape[1] + outputs
        is_kept = is_small[entries[:, 0]]
        parts.append((entries[is_kept, 0], log_coefficients[is_kept], entries[is_kept, 1:]))
    return PolynomialSystem(size, *map(np.concatenate, zip(*parts, strict=True)))


def _compute_log_scales(system: PolynomialSystem, log_values: FloatArray) -> FloatArray:
    """Return `log_values`, with the log weight of the most probable derivation of each polynomial of `system`."""
    for _ in range(system.size):
        check_deadline("bounding a recursive class")
        updated = log_values.copy()
        np.maximum.at(updated, system.rows, system.coefficients + log_values[system.variables].sum(axis=1))
        if np.array_equal(updated, log_values):
            break
        log_values = updated
    return log_values


def _rescale_system(
    system: PolynomialSystem, is_unknown: BoolArray, log_values: FloatArray, log_factor: float
) -> PolynomialSystem:
    """Return `system` times exp(`log_factor`), for the entries in `is_unknown` divided by exp(`log_values`).

    Every other entry is the constant exp(`log_values`). The coefficients of `system` are logs; the result's are not.
    """
    size, is_kept = int(is_unknown.sum()), is_unknown[system.rows]
    indices = np.where(is_unknown, np.cumsum(is_unknown) - 1, size)
    rows, variables = system.rows[is_kept], system.variables[is_kept]
    log_coefficients = system.coefficients[is_kept] + log_values[variables].sum(axis=1) - log_values[rows]
    return PolynomialSystem(size, indices[rows], np.exp(log_coefficients + log_factor), indices[variables])
