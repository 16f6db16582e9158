"""The mean, standard deviation and central interval of a variable with finitely many numeric states."""

from numbers import Number

import numpy as np

from prmdb.arrays import FloatArray, mark_run_starts
from prmdb.engines.results import NumericSummary, SparseMarginals
from prmdb.ir.templates import DiscreteDomain

# A cumulative probability that is this close to a quantile's level has reached it.
LEVEL_TOLERANCE = 1e-9


def has_numeric_states(states: DiscreteDomain) -> bool:
    """Return whether `states` are numbers or booleans, apart from NULL."""
    values = [value for value in states.values if value is not None]
    return bool(values) and all(isinstance(value, Number) for value in values)


def summarize_marginals(marginals: SparseMarginals, interval: float) -> NumericSummary:
    """Summarize each instance of `marginals`, given that it is not NULL. The states must be numeric and ascending.

    The limits are the lowest states at which the cumulative probability reaches each end of the central mass
    `interval`. The error of a mean is a bound that follows from the errors of the probabilities.
    """
    is_first = mark_run_starts(marginals.instance_indices)
    starts, groups = np.flatnonzero(is_first), np.cumsum(is_first) - 1

    def sum_by_instance(terms: FloatArray) -> FloatArray:
        return np.bincount(groups, terms, len(starts)).astype(float)

    values = np.array(marginals.states.values, float)[marginals.state_indices]
    is_number = ~np.isnan(values)
    masses = sum_by_instance(marginals.probabilities * is_number)
    is_null = masses <= 0
    masses[is_null] = 1
    weights = marginals.probabilities * is_number / masses[groups]
    means = sum_by_instance(weights * np.where(weights > 0, values, 0))
    distances = np.where(is_number, abs(values - means[groups]), 0)
    sds = np.sqrt(sum_by_instance(weights * distances**2))
    errors = sum_by_instance(distances * marginals.errors) / masses

    # Removing each instance's total from the running sum keeps that small, and so precise.
    increments = weights.copy()
    increments[starts[1:]] -= sum_by_instance(weights)[:-1]
    cumulative = np.cumsum(increments)
    lowers, uppers = (
        np.minimum.reduceat(np.where((cumulative >= level - LEVEL_TOLERANCE) & (weights > 0), values, np.inf), starts)
        for level in ((1 - interval) / 2, (1 + interval) / 2)
    )
    means, sds, lowers, uppers = (np.where(is_null, np.nan, column) for column in (means, sds, lowers, uppers))
    return NumericSummary(means, sds, lowers, uppers, errors, marginals.instance_indices[starts])
