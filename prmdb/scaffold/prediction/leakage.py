"""Tests for candidates that give the target away.

Predicting the target perfectly is not leakage in itself: a rule may decide the target from a measurement. Leakage runs
the other way, from the target to the candidate. So the candidate is a function of the target, or it is filled in only
once the target is known, which the rows to predict show.
"""

import math

import numpy as np

from prmdb.arrays import BoolArray, FloatArray
from prmdb.scaffold.prediction.candidates import Candidate, Form

# A dependence needs this many expected changes of value between neighbouring rows, or it could be a coincidence.
_MIN_EXPECTED_CHANGES = 10
# The fraction of a candidate's variation that the target may leave unexplained, in a leak.
_MAX_LEVEL_RESIDUAL, _MAX_NULL_RESIDUAL, _MAX_RANK_RESIDUAL = 0.05, 0.1, 5e-4
# A uniform number that is cut into k states keeps 1 / k² of its variance within them. A recoding keeps far less.
_MAX_RELATIVE_NUMBER_RESIDUAL = 0.1
_MAX_EXCEPTION_RATE = 0.01
# The log odds against coincidence that a pattern of NULLs needs: on the labelled rows, and on the rows to predict.
_MIN_LABELLED_SURPRISE, _MIN_UNLABELLED_SURPRISE = 20.0, 5.0
_MAX_UNLABELLED_FILL_RATIO = 0.1


class LeakageDetector:
    """Tests candidates against `outcomes`, whose rows are in random order. NaN marks a row to predict."""

    def __init__(self, outcomes: FloatArray, is_real: bool) -> None:
        self._is_labelled, self._is_real = ~np.isnan(outcomes), is_real
        self._outcomes = outcomes[self._is_labelled]
        self._outcome_order = np.argsort(self._outcomes, kind="stable")
        self._state_count = len(np.unique(self._outcomes))

    def find_leak(self, candidate: Candidate, values: FloatArray) -> str | None:
        """Return why `candidate`, which has `values`, must be left out, as a predicate about it. Else return None."""
        form, paths = candidate.form, candidate.expression.paths
        is_count = form in (Form.ROW_COUNT, Form.VALUE_COUNT)
        is_filled = values > 0 if is_count else ~np.isnan(values)
        labelled, unlabelled = values[self._is_labelled], values[~self._is_labelled]
        verb = "has rows" if form is Form.ROW_COUNT else "is filled"
        if self._is_absent_when_unlabelled(is_filled):
            return f"{verb} where the target is known, and not where it is to be predicted"
        is_shared = any(step.is_shared for path in paths for step in path[: -1 if form is Form.REFERENCE else None])
        is_summary = any(step.is_many for step in candidate.range_path)
        # A summary of rows that many share was not written from the outcome of one.
        if form is Form.DERIVED or (is_summary and is_shared):
            return None
        is_available = bool(is_filled[~self._is_labelled].any())
        # A summary that the rows to predict also have is known before the target.
        if not (is_summary and is_available) and self._reveals_by_presence(is_filled[self._is_labelled]):
            return f"gives the target away by where it {verb}"
        if not is_count and self._is_recoding(labelled, candidate.is_categorical):
            return "is a copy or a recoding of the target"
        # The rest applies to a value that is stored once for each row of the target.
        if is_count or is_summary or is_shared or form is Form.REFERENCE:
            return None
        if not self._is_real and form is not Form.DIFFERENCE and self._has_revealing_default(labelled):
            return "gives the target away by where it has its default value"
        is_placeholder = not candidate.is_categorical and not unlabelled.any() and len(np.unique(labelled)) > 2
        if is_placeholder and self._is_absent_when_unlabelled(values != 0):
            return "is 0 wherever the target is to be predicted"
        if not (self._is_real or is_available) and self._determines_outcome(labelled, candidate.is_categorical):
            return "determines the target exactly, and no row to predict shows that it is known earlier"
        return None

    def _is_absent_when_unlabelled(self, is_filled: BoolArray) -> bool:
        labelled, unlabelled = is_filled[self._is_labelled], is_filled[~self._is_labelled]
        rate = labelled.sum() / (len(labelled) + 1)
        if not len(unlabelled) or (unlabelled_rate := unlabelled.mean()) > _MAX_UNLABELLED_FILL_RATIO * rate:
            return False
        # The Chernoff bound on the binomial tail.
        divergence = (1 - unlabelled_rate) * math.log((1 - unlabelled_rate) / (1 - rate))
        divergence += unlabelled_rate * math.log(unlabelled_rate / rate) if unlabelled_rate else 0.0
        return bool(len(unlabelled) * divergence > _MIN_UNLABELLED_SURPRISE)

    def _reveals_by_presence(self, is_filled: BoolArray) -> bool:
        """Return whether the target determines `is_filled`, or all the filled rows have one outcome."""
        if is_filled.all() or not is_filled.any():
            return False
        if _compute_level_residual(is_filled[self._outcome_order]) < _MAX_NULL_RESIDUAL:
            return True
        outcomes, counts = np.unique(self._outcomes[is_filled], return_counts=True)
        base_rate = float(np.mean(self._outcomes == outcomes[counts.argmax()]))
        is_pure = 1 - counts.max() / counts.sum() <= _MAX_EXCEPTION_RATE * (1 - base_rate)
        return bool(is_pure and -counts.max() * math.log(base_rate) > _MIN_LABELLED_SURPRISE)

    def _is_recoding(self, values: FloatArray, is_categorical: bool) -> bool:
        """Return whether `values` are nearly a function of the target, on the rows where they are not NULL."""
        ordered = values[self._outcome_order]
        ordered = ordered[np.isfinite(ordered)]
        # A real's bands are computed, and so have no exceptions.
        if _compute_level_residual(ordered) <= (0 if self._is_real else _MAX_LEVEL_RESIDUAL):
            return True
        if is_categorical or len(ordered) < 2 * _MIN_EXPECTED_CHANGES:
            return False
        _, ranks, counts = np.unique(ordered, return_inverse=True, return_counts=True)
        if len(ordered) - counts.max() < _MIN_EXPECTED_CHANGES:
            return False
        if self._is_real:
            midranks = (np.cumsum(counts) - counts / 2)[ranks]
            return bool(1 - abs(np.corrcoef(midranks, np.arange(len(ordered)))[0, 1]) < _MAX_RANK_RESIDUAL)
        states = self._outcomes[self._outcome_order][np.isfinite(values[self._outcome_order])].astype(np.int64)
        means = np.bincount(states, ordered) / np.maximum(np.bincount(states), 1)
        residual = np.var(ordered - means[states]) / np.var(ordered)
        return bool(residual < _MAX_RELATIVE_NUMBER_RESIDUAL / self._state_count**2)

    def _has_revealing_default(self, values: FloatArray) -> bool:
        """Return whether the target determines which rows have the most frequent of `values`, such as 0 or 'none'."""
        distinct_values, counts = np.unique(values, return_counts=True)
        is_default = values == distinct_values[counts.argmax()]
        return _compute_level_residual(is_default[self._outcome_order]) < _MAX_LEVEL_RESIDUAL

    def _determines_outcome(self, values: FloatArray, is_categorical: bool) -> bool:
        """Return whether, with no exception, each level of `values` has one state, or each state is one interval."""
        order = np.argsort(values, kind="stable")
        outcomes = self._outcomes[order]
        if not is_categorical:
            return _compute_level_residual(outcomes) == 0
        is_same_level = np.diff(values[order]) == 0
        change_rate = np.mean(np.diff(self._outcomes) != 0)
        is_significant = is_same_level.sum() * change_rate >= _MIN_EXPECTED_CHANGES
        return bool(is_significant and not np.diff(outcomes)[is_same_level].any())


def _compute_level_residual(values: np.ndarray) -> float:
    """Return how often neighbours in `values` differ, relative to a random order.

    If the rows are sorted by another column, that estimates the fraction of the Gini impurity of `values` which that
    column leaves unexplained. It is 1 if `values` vary too little to tell.
    """
    counts = np.unique(values, return_counts=True)[1]
    expected_changes = len(values) - (counts**2).sum() / max(len(values), 1)
    unavoidable_changes = len(counts) - 1
    if expected_changes < max(_MIN_EXPECTED_CHANGES, 3 * unavoidable_changes):
        return 1.0
    changes = np.count_nonzero(values[1:] != values[:-1])
    return float((changes - unavoidable_changes) / (expected_changes - unavoidable_changes))
