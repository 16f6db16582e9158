"""Exact summaries of linear totals: always the mean and the standard deviation, and the interval if that is cheap."""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from prmdb.arrays import FloatArray, mark_run_starts, split_batches
from prmdb.batching import BatchStack, bisect_batch
from prmdb.budget import require_memory
from prmdb.engines.summaries import LEVEL_TOLERANCE
from prmdb.engines.totals.linear import LinearTotals, get_slot_variables
from prmdb.engines.totals.propagation import CalibratedPlan, PairSchedule
from prmdb.ground.network import GroundNetwork
from prmdb.tuning import get_tuning

_BATCH_WEIGHTS, _BATCH_CELLS, _BYTES_PER_CELL = 2**20, 2**24, 64
# Exact limits may cost about as much as sampled ones, which take this many cells' time for each weight.
_SAMPLING_CELLS_PER_WEIGHT = 512
_MAX_DISTINCT_WEIGHTS, _MAX_DENOMINATOR = 10_000, 10**6
# A variance that is this small a fraction of its parts is the rounding error of their cancellation.
_CANCELLATION_TOLERANCE = 1e-12


def compute_moments(calibrated: CalibratedPlan, totals: LinearTotals) -> tuple[FloatArray, FloatArray]:
    """Return the mean and the standard deviation of each of `totals`."""
    means = totals.add_bases(calibrated.marginals[: totals.weights.shape[0]] @ totals.weights + totals.constants)
    variances, column_sizes = np.zeros(len(means)), np.bincount(totals.weights.indices, minlength=len(means))
    # Each batch repeats the bases, so it is at least as large as they are.
    batch_size = max(_BATCH_WEIGHTS, int(column_sizes[totals.bases < 0].sum()))
    batches = BatchStack(np.arange(start, stop) for start, stop in split_batches(column_sizes, batch_size))
    for indices in batches:
        batch, batch_indices = totals.select_totals(indices)
        schedule = PairSchedule(calibrated, batch.weights)
        if schedule.cell_count > max(_BATCH_CELLS, 16 * batch.weights.nnz) and len(indices) > 1:
            batches.push_batches(bisect_batch(indices))
            continue
        purpose = f"the {schedule.cell_count:,} cells of a total's variance"
        require_memory(_BYTES_PER_CELL * schedule.cell_count, "the plan", purpose, "ask about fewer rows")
        own_variances, covariances = schedule.compute_variances(batch.bases)
        summed = batch.add_bases(own_variances)
        combined = summed + 2 * covariances
        variances[indices] = np.where(combined > _CANCELLATION_TOLERANCE * summed, combined, 0)[batch_indices]
    return means * totals.scales, np.sqrt(variances) * abs(totals.scales)


def compute_term_ranges(network: GroundNetwork, weights: Any) -> tuple[Any, Any, FloatArray, FloatArray]:
    """Return the variable, the total, and the lowest and highest weight of each pair that has an entry in `weights`."""
    entries = weights.T.tocsr().sorted_indices().tocoo()
    total_ids, variables = entries.row, get_slot_variables(network)[entries.col]
    starts = np.flatnonzero(mark_run_starts(total_ids.astype(np.int64) * len(network.cardinalities) + variables))
    has_zero = np.diff(starts, append=entries.nnz) < network.cardinalities[variables[starts]]
    minima, maxima = (
        np.where(
            has_zero, extremum(extremum.reduceat(entries.data, starts), 0), extremum.reduceat(entries.data, starts)
        )
        for extremum in (np.minimum, np.maximum)
    )
    return variables[starts], total_ids[starts], minima, maxima


def compute_exact_limits(
    calibrated: CalibratedPlan, network: GroundNetwork, totals: LinearTotals, interval: float
) -> tuple[FloatArray, FloatArray] | None:
    """Return the limits of the central `interval` of each of `totals`, or None if they cost more than sampled ones.

    The weights are multiples of one step, so a total's distribution is the inverse Fourier transform of its
    characteristic function at as many frequencies as it has possible values.
    """
    constants, total_count = totals.add_bases(totals.constants), len(totals.bases)
    if not totals.weights.nnz:
        return constants * totals.scales, constants * totals.scales
    max_cells = get_tuning().max_exact_interval_cells
    max_cells = max_cells and max(max_cells, _SAMPLING_CELLS_PER_WEIGHT * totals.weights.nnz)
    column_sizes = totals.add_bases(np.bincount(totals.weights.indices, minlength=total_count))
    if column_sizes.sum() * column_sizes.max() > 2 * max_cells * network.cardinalities.max():
        return None
    weights = totals.get_full_weights()
    if (step := _find_common_step(np.unique(weights.data))) is None:
        return None
    weights.data = np.round(weights.data / float(step))
    _, total_ids, minima, maxima = compute_term_ranges(network, weights)
    lowest, highest = (np.bincount(total_ids, bounds, total_count) for bounds in (minima, maxima))
    value_count, schedule = int((highest - lowest).max()) + 1, PairSchedule(calibrated, weights)
    if value_count // 2 * (schedule.cell_count + total_count) > max_cells:
        return None
    frequencies = 2 * np.pi * np.arange(value_count // 2 + 1) / value_count
    batch_count = min(len(frequencies), math.ceil(len(frequencies) * (schedule.cell_count + 1) / _BATCH_WEIGHTS))
    purpose = f"the distributions of {total_count:,} totals"
    require_memory(_BYTES_PER_CELL * total_count * value_count, "the result", purpose, "ask for fewer totals")
    functions = np.hstack(
        list(map(schedule.compute_characteristic_functions, np.array_split(frequencies, batch_count)))
    )
    cumulative = np.fft.irfft(functions * np.exp(1j * lowest[:, None] * frequencies), value_count).cumsum(axis=1)
    # A negative scale reverses the order of the values.
    first_indices, last_indices = (
        [(cumulative >= level + shift).argmax(axis=1) for level in ((1 - interval) / 2, (1 + interval) / 2)]
        for shift in (-LEVEL_TOLERANCE, min(LEVEL_TOLERANCE, (1 - interval) / 4))
    )
    indices = np.where(totals.scales < 0, last_indices[::-1], first_indices)
    lowers, uppers = ((lowest + indices) * step.numerator / step.denominator + constants) * totals.scales
    return lowers, uppers


def _find_common_step(values: FloatArray) -> Fraction | None:
    """Return the largest simple fraction of which all `values` are multiples, or None if there is none."""
    if len(values) > _MAX_DISTINCT_WEIGHTS:
        return None
    fractions = [Fraction(value).limit_denominator(_MAX_DENOMINATOR) for value in values.tolist()]
    denominator = math.lcm(*(fraction.denominator for fraction in fractions))
    if denominator > _MAX_DENOMINATOR or not np.allclose(np.array(fractions, float), values, rtol=1e-13, atol=0):
        return None
    return Fraction(math.gcd(*(int(fraction * denominator) for fraction in fractions)) or 1, denominator)
