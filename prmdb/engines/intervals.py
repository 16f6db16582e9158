"""95% confidence intervals from independent chains or replicates, and the sample sizes that narrow them."""

import math

import numpy as np

from prmdb.arrays import FloatArray

# Worlds whose indices differ modulo this are independent.
REPLICATE_COUNT = 32
# The 97.5% quantile of Student's t. With as few as 4 chains, the variance is too noisy to choose a run length.
T_QUANTILE_BY_CHAIN_COUNT = {32: 2.040, 64: 1.998}
PILOT_WORLD_COUNT = 128 * REPLICATE_COUNT
# A mean meets the tolerance T if its error is at most this multiple of T times the standard deviation.
SD_TOLERANCE_FACTOR = 5
_SAMPLE_SIZE_MARGIN = 1.15


def compute_half_widths(residuals: FloatArray) -> FloatArray:
    """Return the half-width of the 95% interval of each column's mean. `residuals` has a row per independent chain."""
    chain_count = len(residuals)
    return T_QUANTILE_BY_CHAIN_COUNT[chain_count] * np.sqrt(
        (residuals**2).sum(axis=0) / (chain_count - 1) / chain_count
    )


def get_default_world_count(tolerance: float) -> int:
    return max(PILOT_WORLD_COUNT, math.ceil(1 / tolerance**2))


def grow_world_count(world_count: int, shortfall: float) -> int:
    """Scale `world_count` by `shortfall` and a safety margin, rounded up to a multiple of `REPLICATE_COUNT`."""
    return math.ceil(world_count * shortfall * _SAMPLE_SIZE_MARGIN / REPLICATE_COUNT) * REPLICATE_COUNT
