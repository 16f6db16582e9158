"""Monte Carlo estimates of row probabilities, with 95% intervals from the variance between independent replicates."""

from typing import NamedTuple

import numpy as np

from prmdb.arrays import FloatArray, IntArray
from prmdb.engines.intervals import REPLICATE_COUNT, T_QUANTILE_BY_CHAIN_COUNT

# The chains have not mixed if the variance of a row's frequency between replicates exceeds this fraction of p(1 - p).
# The test applies only to cases with at least this many worlds per replicate.
_MAX_REPLICATE_VARIANCE_RATIO, _MIN_WORLDS_PER_REPLICATE = 0.3, 30


class ReplicateRowCounts(NamedTuple):
    """Sparse counts of result rows. Case 0 is the baseline.

    Entry i says that `world_counts[i]` worlds of replicate `replicates[i]` produced row `row_ids[i]` in case
    `case_ids[i]`. `total_world_counts` is the number of worlds by case and replicate.
    """

    case_ids: IntArray
    row_ids: IntArray
    replicates: IntArray
    world_counts: IntArray
    total_world_counts: IntArray
    row_count: int


class RowFrequencies(NamedTuple):
    """Relative frequencies and their errors, by case and result row.

    The baseline's errors are those of its frequencies. Another case's are those of its differences from the baseline.
    `absent_row_error` is the error of the baseline's frequency 0 of a row that no world produced.
    """

    frequencies: FloatArray
    errors: FloatArray
    has_poor_mixing: bool
    absent_row_error: float


def estimate_frequencies(counts: ReplicateRowCounts, is_certain: np.ndarray, repeat_count: int = 1) -> RowFrequencies:
    """Return the relative frequency of each row in each case, and the half-width of its 95% interval.

    Cases are paired with the baseline replicate by replicate, so the noise of shared worlds cancels in the error of a
    delta. `is_certain` marks the cases in which the query reads no unobserved variable. Up to `repeat_count`
    worlds of a replicate may share a draw.
    """
    (case_count, replicate_count), totals = (
        counts.total_world_counts.shape,
        np.maximum(counts.total_world_counts.sum(axis=1, keepdims=True), 1),
    )
    flat_indices = counts.case_ids * counts.row_count + counts.row_ids

    def build_count_matrix(entries: slice | np.ndarray) -> np.ndarray:
        return np.bincount(flat_indices[entries], counts.world_counts[entries], case_count * counts.row_count).reshape(
            case_count, -1
        )

    frequencies = build_count_matrix(slice(None)) / totals
    sum_of_squares, paired_sum_of_squares = np.zeros((2, *frequencies.shape))
    for replicate in range(replicate_count):
        residuals = (
            build_count_matrix(counts.replicates == replicate) - frequencies * counts.total_world_counts[:, [replicate]]
        ) / totals
        sum_of_squares += residuals**2
        residuals[1:] -= residuals[0]
        paired_sum_of_squares += residuals**2
    # The rule of three bounds the probability of rows that few or no worlds produced.
    rare_row_bound = np.where(is_certain[:, None], 0, 3 * repeat_count / totals)
    rare_row_bound[1:] = np.maximum(rare_row_bound[1:], rare_row_bound[0])
    errors = np.minimum(
        np.hypot(
            T_QUANTILE_BY_CHAIN_COUNT[REPLICATE_COUNT]
            * np.sqrt(paired_sum_of_squares * replicate_count / (replicate_count - 1)),
            rare_row_bound,
        ),
        1,
    )
    has_poor_mixing = sum_of_squares * replicate_count > np.maximum(
        _MAX_REPLICATE_VARIANCE_RATIO * frequencies * (1 - frequencies), 0.05**2
    )
    return RowFrequencies(
        frequencies,
        errors,
        bool(has_poor_mixing[totals[:, 0] >= _MIN_WORLDS_PER_REPLICATE * replicate_count].any()),
        min(float(rare_row_bound[0, 0]), 1),
    )
