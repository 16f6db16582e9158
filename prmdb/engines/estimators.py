"""Ratio estimators over independent streams of worlds, and the loop that chooses their sample size."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from prmdb.arrays import FloatArray
from prmdb.engines.intervals import PILOT_WORLD_COUNT, compute_half_widths, get_default_world_count, grow_world_count

_MIN_WEIGHT_SUM = 1e-12
# A separate run also grounds the model and warms up, so even one estimate justifies this multiple of the usual worlds.
_AFFORDABLE_MULTIPLE = 4


class ReweightedEstimate(NamedTuple):
    """Probabilities under importance weights, and their differences from the unweighted ones.

    Attributes:
        errors: The half-widths of the 95% intervals of `deltas`.
        shortfalls: The factor by which the sample size must grow for each error to meet the tolerance.
    """

    probabilities: FloatArray
    deltas: FloatArray
    errors: FloatArray
    shortfalls: FloatArray


class RatioEstimate(NamedTuple):
    """A ratio estimate. `residuals` has each stream's linearised deviation from `means` on axis 0."""

    means: FloatArray
    residuals: FloatArray
    weight_sum: FloatArray


def estimate_ratio(totals: FloatArray, weight_sums: FloatArray) -> RatioEstimate:
    """Divide the summed weight of the worlds in each state, `totals`, by that of all worlds. Axis 0 is the stream."""
    weight_sum = np.maximum(weight_sums.sum(axis=0), _MIN_WEIGHT_SUM)
    means = totals.sum(axis=0) / weight_sum
    return RatioEstimate(means, (totals - means * weight_sums) * len(totals) / weight_sum, weight_sum)


def compare_ratios(scenario: RatioEstimate, baseline: RatioEstimate, tolerance: float) -> ReweightedEstimate:
    """Estimate the difference between two importance sampling estimates from the same worlds.

    The weights of each must be divided by the largest that any possible world has, whether or not it was drawn.

    The spread between streams cannot show a region that no world visited, so the error includes a bound on it. By
    the rule of three, that region has a probability below 3/N. No weight exceeds 1, so it moves an estimate by at
    most 3 over the sum of the weights.
    """
    sampling_errors = compute_half_widths(scenario.residuals - baseline.residuals)
    unvisited_bounds = 3 / np.minimum(scenario.weight_sum, baseline.weight_sum)
    # The first term falls as 1/sqrt(N) and the second as 1/N, so the shortfall is the root of a quadratic.
    half_shortfalls = (sampling_errors / tolerance) ** 2 / 2
    shortfalls = half_shortfalls + np.hypot(half_shortfalls, unvisited_bounds / tolerance)
    errors = np.hypot(sampling_errors, unvisited_bounds)
    return ReweightedEstimate(scenario.means, scenario.means - baseline.means, errors, shortfalls)


def choose_sample_size(world_count: int, required_counts: FloatArray, fallback_cost: float) -> float:
    """Return the sample size that minimises the total cost, in worlds, of a batch of estimates.

    Each estimate whose entry in `required_counts` exceeds the sample size needs a separate run, at `fallback_cost`.
    """
    candidates = np.append(world_count, np.sort(required_counts[required_counts > world_count]))
    return float(candidates[np.argmin(candidates - fallback_cost * np.arange(len(candidates)))])


def choose_shortfall(world_count: int, shortfalls: FloatArray, tolerance: float, max_worlds: float = math.inf) -> float:
    """Return the largest of `shortfalls` for which more worlds cost less than separate runs, or else at most 1."""
    required_counts, usual_count = shortfalls * world_count, get_default_world_count(tolerance)
    required_counts = required_counts[required_counts <= max_worlds]
    affordable_count = required_counts[required_counts <= _AFFORDABLE_MULTIPLE * usual_count].max(initial=0)
    return max(affordable_count, choose_sample_size(world_count, required_counts, usual_count)) / world_count


def sample_to_tolerance[T](estimate: Callable[[int], tuple[T, float]]) -> T:
    """Call `estimate` with a growing number of worlds, and return its first result whose shortfall is at most 1."""
    world_count = PILOT_WORLD_COUNT
    while True:
        result, shortfall = estimate(world_count)
        if shortfall <= 1:
            return result
        world_count = grow_world_count(world_count, shortfall)
