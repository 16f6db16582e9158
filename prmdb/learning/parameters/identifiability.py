"""Practical identifiability: whether the data has more information about each unknown than a few observations would."""

from typing import NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, FloatArray, IntArray, concat_ints
from prmdb.learning.parameters.exact_em import EmIterate, ExpectedCounts
from prmdb.learning.parameters.problem import LearningProblem, ParameterValues
from prmdb.learning.parameters.timeout import FitTimeout

# The maximum number of unknowns whose curvature is measured. Each costs one more pass of inference.
_MAX_PROBES = 100
# An unknown is unidentified if it keeps this fraction of the variance that one observation would leave.
_MAX_VARIANCE_RATIO = 0.25
# Differences of gradients cannot resolve less than this fraction of the information.
_RESOLUTION = 1e-6


class Identifiability(NamedTuple):
    """Whether each parameter and each table row is identified, and each parameter's standard error or NaN."""

    is_parameter_identified: BoolArray
    is_row_identified: BoolArray
    standard_errors: FloatArray


def assess_identifiability(
    learning_problem: LearningProblem,
    point: ParameterValues,
    counts: FloatArray,
    e_step: ExpectedCounts | None,
    timeout: FitTimeout,
) -> Identifiability:
    """Assess the fit at `point` from the observed information matrix.

    Without `e_step`, hidden values are treated as observed, which detects only the unknowns that even complete data
    would not identify.
    """
    parameters, tables, parameter_state = learning_problem.parameters, learning_problem.tables, point.parameter_state
    information = parameters.compute_score(
        parameter_state,
        parameters.compute_derivatives(parameter_state),
        parameters.compute_counts(parameter_state, counts),
    )[1]
    unit_information, parameter_count, row_counts = (
        parameters.compute_unit_information(parameter_state),
        len(parameters.names),
        tables.sum_rows(tables.sum_cells(counts)),
    )
    indices = np.flatnonzero(unit_information > 0)
    information, is_exact = information[np.ix_(indices, indices)], e_step is not None and not e_step.plan.steps
    probabilities = np.exp(point.entries)
    # The most probable state of each row is the reference category.
    is_free = np.ones(tables.size, bool)
    is_free[np.lexsort((-probabilities, tables.entry_rows))[tables.row_starts]] = False
    # A state that is almost never seen is known to be rare, however uncertain its logarithm is.
    entries = np.flatnonzero(is_free & (row_counts * probabilities >= 5))
    unit_information = np.concatenate([unit_information, probabilities * (1 - probabilities)])
    complete_information = np.concatenate(
        [np.diag(information), (unit_information[parameter_count:] * (row_counts + 1))[entries]]
    )
    if e_step and e_step.plan.steps and len(indices) <= _MAX_PROBES:
        probed = (
            concat_ints(indices, parameter_count + entries) if len(complete_information) <= _MAX_PROBES else indices
        )
        if (
            observed := _compute_observed_information(
                e_step, point, probed, complete_information[: len(probed)], timeout
            )
        ) is not None:
            indices, information, is_exact = probed, observed, True

    scales = np.sqrt(unit_information[indices] + _RESOLUTION * complete_information[: len(indices)])
    eigenvalues, eigenvectors = np.linalg.eigh(information / np.outer(scales, scales))
    is_unidentified = np.concatenate([np.ones(parameter_count, bool), row_counts < 1])
    is_unidentified[indices] = eigenvectors**2 @ (1 / np.maximum(eigenvalues, 1)) > _MAX_VARIANCE_RATIO
    is_unidentified[:parameter_count] |= parameters.find_unbounded(parameter_state, counts)
    errors = np.full(len(unit_information), np.nan)
    errors[indices] = np.sqrt(eigenvectors**2 @ (1 / np.maximum(eigenvalues, 1e-6))) / scales
    errors[is_unidentified | (not is_exact)] = np.nan
    return Identifiability(
        ~is_unidentified[:parameter_count],
        np.bincount(tables.entry_rows, is_unidentified[parameter_count:]) == 0,
        errors[:parameter_count],
    )


def _compute_observed_information(
    e_step: ExpectedCounts,
    point: ParameterValues,
    indices: IntArray,
    complete_information: FloatArray,
    timeout: FitTimeout,
) -> FloatArray | None:
    """Return the negated Hessian of the objective for the unknowns `indices`, by finite differences of its gradient.

    The result is None at the boundary of the valid values, or if `timeout` expires.
    """
    if timeout.has_expired:
        return None
    base_gradient, columns = _compute_gradient(e_step.learning_problem, e_step.evaluate_point(point))[indices], []
    for index, step_size in zip(indices, 1e-3 / np.sqrt(complete_information), strict=True):
        vector = point.to_vector()
        vector[index] += step_size
        if timeout.finish_iteration() or (perturbed := e_step.learning_problem.evaluate_vector(vector)) is None:
            return None
        columns.append(
            (base_gradient - _compute_gradient(e_step.learning_problem, e_step.evaluate_point(perturbed))[indices])
            / step_size
        )
    curvature = np.reshape(columns, (len(indices), len(indices)))
    return (curvature + curvature.T) / 2


def _compute_gradient(learning_problem: LearningProblem, iterate: EmIterate) -> FloatArray:
    parameters, tables, parameter_state = (
        learning_problem.parameters,
        learning_problem.tables,
        iterate.point.parameter_state,
    )
    parameter_gradient = parameters.compute_score(
        parameter_state,
        parameters.compute_derivatives(parameter_state),
        parameters.compute_counts(parameter_state, iterate.counts),
    )[0]
    counts = tables.sum_cells(iterate.counts) + tables.prior
    return np.concatenate([parameter_gradient, counts - tables.sum_rows(counts) * np.exp(iterate.point.entries)])
