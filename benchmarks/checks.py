"""Agreement check between two sets of answers. A time is reported only if the check passes."""

import math

import numpy as np

from benchmarks.workload import Answers

ROUNDING_TOLERANCE = 1e-7
# In half-widths of a 95% interval. The maximum is 5 standard errors, because thousands of cells are compared.
MAX_DIFFERENCE = 2.5
MAX_RMS_DIFFERENCE = 0.6


class AnswerMismatchError(Exception):
    pass


def require_agreement(actual: Answers, expected: Answers, reference_name: str) -> None:
    """Raise `AnswerMismatchError` unless `actual` matches every array of `expected`, within their errors plus
    rounding.
    """
    if not any(array.size for array in expected.probabilities.values()):
        raise AnswerMismatchError(f"{reference_name} has no answers to compare")
    error = math.hypot(actual.error, expected.error)
    differences = []
    for name, expected_array in expected.probabilities.items():
        if name not in actual.probabilities:
            raise AnswerMismatchError(f"{name} is missing, and {reference_name} has it")
        actual_array = actual.probabilities[name]
        if actual_array.shape != expected_array.shape:
            raise AnswerMismatchError(
                f"{name} has shape {actual_array.shape}, and {expected_array.shape} in {reference_name}"
            )
        differences.append(np.abs(actual_array - expected_array).ravel())
        max_difference, allowed = differences[-1].max(initial=0), ROUNDING_TOLERANCE + MAX_DIFFERENCE * error
        if not max_difference <= allowed:  # NaN fails too
            raise AnswerMismatchError(
                f"{name} differs from {reference_name} by {max_difference:.2g}; {allowed:.2g} is allowed"
            )
    rms_difference, allowed = (
        np.sqrt(np.mean(np.concatenate(differences) ** 2)),
        ROUNDING_TOLERANCE + MAX_RMS_DIFFERENCE * error,
    )
    if rms_difference > allowed:
        raise AnswerMismatchError(
            f"the root mean square difference from {reference_name} is {rms_difference:.2g}; {allowed:.2g} is allowed"
        )
