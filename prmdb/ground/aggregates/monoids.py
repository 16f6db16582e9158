"""Pairwise reduction of aggregate terms: the value sets of partial results, and the shape of the reduction tree."""

from collections.abc import Callable
from typing import Any

import numpy as np

from prmdb.arrays import IntArray, compute_unique, factorize_keys, factorize_rows, mark_run_starts
from prmdb.budget import check_deadline, require_memory
from prmdb.errors import PrmdbError

NO_CAP = 2**62
# Pairs are merged into blocks of up to this many values, which are then added to a running total sequentially. This
# has the cost of a direct convolution, but takes few rounds.
_MAX_BLOCK_SIZE = 64
# Where only the final set is needed, any two sets are merged whose range is small, or at most this times their size.
_MAX_SMALL_RANGE, _MAX_RANGE_PER_VALUE = 2**14, 16
# Two sets are added by a Fourier transform if they have more pairs than this times the range of their sum.
_MIN_PAIRS_PER_FOURIER_VALUE = 8
_MAX_SUM_COUNT = 2**27
# The outer sum, its sorted copy, and the distinct values with their key.
_BYTES_PER_SUM = 32


class ValueSets:
    """An intern table of sorted sets of integer codes, each identified by a set id."""

    def __init__(self, build_size_error: Callable[[], PrmdbError]) -> None:
        self.sets: list[IntArray] = []
        self._build_size_error = build_size_error
        self._set_ids: dict[Any, int] = {}
        self._range_buffer = np.arange(1)
        self._sum_count = 0

    def intern_set(self, codes: IntArray) -> int:
        """Return the id of the sorted set `codes`, adding it if it is new."""
        if codes[0] == 0 and codes[-1] == len(codes) - 1:
            return self._intern_range(len(codes))
        return self._get_set_id(codes.tobytes(), codes)

    def _intern_range(self, size: int) -> int:
        if size > len(self._range_buffer):
            self._range_buffer = np.arange(2 * size)
        return self._get_set_id(size, self._range_buffer[:size])

    def _get_set_id(self, key: Any, codes: IntArray) -> int:
        if key not in self._set_ids:
            self._set_ids[key] = len(self.sets)
            self.sets.append(codes)
        return self._set_ids[key]

    def is_range(self, set_id: int) -> bool:
        """Return whether the set is 0, 1, …, n - 1."""
        return bool(self.sets[set_id][0] == 0 and self.sets[set_id][-1] == len(self.sets[set_id]) - 1)

    def _is_block(self, set_id: int, is_tabulated: bool) -> bool:
        """Return whether the set is merged with another block, and not only with the running total."""
        codes = self.sets[set_id]
        if is_tabulated:
            return self.is_range(set_id) and len(codes) <= _MAX_BLOCK_SIZE
        return bool(codes[-1] <= max(_MAX_SMALL_RANGE, _MAX_RANGE_PER_VALUE * len(codes)))

    def get_sizes(self, set_ids: IntArray) -> IntArray:
        return np.array([len(codes) for codes in self.sets], np.int64)[set_ids]

    def merge_sets(self, left_id: int, right_id: int, is_max: bool, cap: int) -> int:
        """Return the id of the set of pairwise maxima (if `is_max`) or sums (clipped to `cap`) of two sets."""
        left, right = self.sets[left_id], self.sets[right_id]
        if not is_max and self.is_range(left_id) and self.is_range(right_id):
            return self._intern_range(min(len(left) + len(right) - 1, cap + 1))
        pair_count, sum_range = len(left) * len(right), int(left[-1] + right[-1]) + 1
        is_dense = not is_max and min(left[0], right[0]) >= 0 and pair_count > _MIN_PAIRS_PER_FOURIER_VALUE * sum_range
        self._sum_count += (sum_count := sum_range if is_dense else pair_count)
        if self._sum_count > _MAX_SUM_COUNT:
            raise self._build_size_error()
        purpose = f"combining {len(left):,} and {len(right):,} possible values"
        require_memory(_BYTES_PER_SUM * sum_count, "an aggregate", purpose, "round its terms")
        if is_dense:
            return self.intern_set(compute_unique(np.minimum(_add_dense_sets(left, right), cap)))
        return self.intern_set(compute_unique(combine_codes(left, right, is_max, cap).ravel()))

    def reduce_terms(
        self,
        owners: IntArray,
        set_ids: IntArray,
        is_max: bool,
        cap: int,
        on_merge: Callable[[IntArray, IntArray, IntArray], None] | None = None,
    ) -> IntArray:
        """Merge adjacent terms of each owner until one remains, and return the final set id of each owner that has
        terms.

        Args:
            owners: The owner of each term, sorted.
            set_ids: The value set of each term.
            is_max: Whether terms combine by maximum instead of by sum.
            cap: The value to which sums are clipped.
            on_merge: Is called in each round with the indices of the left and right terms and the set ids of the
                results. Each result then replaces its left term.
        """
        set_ids, first_terms = set_ids.copy(), np.flatnonzero(mark_run_starts(owners))
        active = np.arange(len(owners))
        while len(active := active[~_is_only_term(owners[active])]):
            check_deadline("combining the terms of an aggregate")
            is_start = mark_run_starts(owners[active])
            position = np.arange(len(active)) - np.maximum.accumulate(np.arange(len(active)) * is_start)
            pairs = np.flatnonzero((position[:-1] % 2 == 0) & ~is_start[1:])
            if not is_max and cap == NO_CAP:
                representatives, active_set_indices = factorize_keys(set_ids[active])
                is_block = np.array(
                    [self._is_block(set_id, bool(on_merge)) for set_id in set_ids[active[representatives]].tolist()]
                )[active_set_indices]
                pairs = pairs[is_start[pairs] | (is_block[pairs] & is_block[pairs + 1])]
            left, right = active[pairs], active[pairs + 1]
            representatives, pair_ids = factorize_rows([set_ids[left], set_ids[right]], len(left))
            results = [
                self.merge_sets(set_ids[left[index]], set_ids[right[index]], is_max, cap) for index in representatives
            ]
            set_ids[left] = np.array(results, np.int64)[pair_ids]
            if on_merge:
                on_merge(left, right, set_ids[left])
            active = np.delete(active, pairs + 1)
        return set_ids[first_terms]


def _add_dense_sets(left: IntArray, right: IntArray) -> IntArray:
    """Return the distinct sums of two sets of non-negative codes, by convolving their indicator vectors."""
    size = 1 << int(left[-1] + right[-1]).bit_length()
    pair_counts = np.fft.irfft(np.fft.rfft(np.bincount(left), size) * np.fft.rfft(np.bincount(right), size), size)
    return np.flatnonzero(pair_counts > 0.5)


def _is_only_term(owners: IntArray) -> Any:
    is_start = mark_run_starts(owners)
    return is_start & np.append(is_start[1:], True)[: len(is_start)]


def combine_codes(left: IntArray, right: IntArray, is_max: bool, cap: int) -> IntArray:
    """Return the outer maximum of `left` and `right` if `is_max`, and otherwise their outer sum clipped to `cap`."""
    return np.maximum.outer(left, right) if is_max else np.minimum(np.add.outer(left, right), cap)


def compute_order_statistic(counts: IntArray, is_mode: bool, is_lower: bool) -> IntArray:
    """Return the code of the median or mode for each row of `counts`, which has one column per rank.

    The code is lower rank × rank count + upper rank, or -1 if there are no terms.
    """
    totals, cumulative_counts = counts.sum(axis=1)[:, None], counts.cumsum(axis=1)
    low = counts.argmax(axis=1) if is_mode else (cumulative_counts < (totals + 1) // 2).sum(axis=1)
    high = low if is_mode or is_lower else (cumulative_counts < totals // 2 + 1).sum(axis=1)
    return np.where(totals[:, 0] > 0, low * counts.shape[1] + high, -1)
