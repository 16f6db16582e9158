"""Closed forms for coins with different biases: the distribution of their count, and each coin's posterior given it."""

from pathlib import Path

import numpy as np

from benchmarks.peers.storage import read_columns
from benchmarks.workload import Answers

_MIN_PROBABILITY = 1e-100


def read_biases(db: Path) -> np.ndarray:
    return read_columns(db, "SELECT bias FROM coin ORDER BY id")["bias"]


def compute_count_and_posteriors(db: Path) -> Answers:
    """Compute the count by the Poisson-binomial recurrence, then each coin's posterior given that half are heads."""
    biases = read_biases(db)
    window, start = np.ones(1), 0
    for bias in biases:
        window = np.convolve(window, [1 - bias, bias])
        # Without this, the tails of 100,000 coins are slow subnormal numbers.
        first, last = int(window[0] < _MIN_PROBABILITY), len(window) - int(window[-1] < _MIN_PROBABILITY)
        window, start = window[first:last], start + first
    half_index = len(biases) // 2 - start
    return Answers(
        {
            "count": np.pad(window, (start, len(biases) + 1 - start - len(window))),
            "Coin.heads": biases * _compute_leave_one_out(half_index - 1, window, biases) / window[half_index],
        }
    )


def _compute_leave_one_out(total: int, count: np.ndarray, biases: np.ndarray) -> np.ndarray:
    """Return, for each coin, the probability that the other coins sum to `total`.

    Each coin is deconvolved from `count` in the numerically stable direction.
    """
    is_ascending = biases <= 0.5
    low, high = biases[is_ascending], biases[~is_ascending]
    from_below, from_above = np.zeros_like(low), np.zeros_like(high)
    for probability in count[: total + 1]:
        from_below = (probability - low * from_below) / (1 - low)
    for probability in count[:total:-1]:
        from_above = (probability - (1 - high) * from_above) / high
    others = np.empty_like(biases)
    others[is_ascending], others[~is_ascending] = from_below, from_above
    return others
