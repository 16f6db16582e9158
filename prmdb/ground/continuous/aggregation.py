"""Aggregates of terms that are computed from reals, as reductions of arrays and as sparse linear maps."""

import numpy as np

from prmdb.arrays import BoolArray, FloatArray, compute_offsets, expand_segments, iter_group_indices
from prmdb.ground.continuous.conditionals import Aggregation
from prmdb.ground.continuous.network import is_number_type


def reduce_terms(rule: Aggregation, term_values: FloatArray) -> FloatArray:
    """Return the aggregate of each variable of `rule`. `term_values` has a row for each term, and one column a draw."""
    block, cpd = rule.block, rule.cpd
    # Texts are ordered by the index of their state.
    is_ranked = not is_number_type(block.sql_type) and block.states is not None
    if is_ranked:
        ranks = block.find_state_indices(term_values)
        term_values = np.where(ranks < 0, np.nan, ranks)
    results = np.full((len(rule.variables), term_values.shape[1]), np.nan)
    has_terms, starts = rule.term_counts > 0, compute_offsets(rule.term_counts)[:-1]
    if cpd.function in ("median", "mode"):
        for indices in iter_group_indices(rule.term_counts):
            if term_count := rule.term_counts[indices[0]]:
                ordered = np.sort(term_values[starts[indices, None] + np.arange(term_count)], axis=1)
                results[indices] = _find_mode(ordered) if cpd.function == "mode" else _find_median(ordered, is_ranked)
    elif has_terms.any() and cpd.function in ("min", "max"):
        results[has_terms] = (np.fmin if cpd.function == "min" else np.fmax).reduceat(term_values, starts[has_terms])
    elif has_terms.any():
        is_defined = ~np.isnan(term_values)
        totals = np.add.reduceat(np.where(is_defined, term_values, 0), starts[has_terms])
        counts = np.add.reduceat(is_defined, starts[has_terms], dtype=np.int64)
        results[has_terms] = np.where(counts, totals / (np.maximum(counts, 1) if cpd.function == "avg" else 1), np.nan)
    if is_ranked:
        return np.append(block.state_values, np.nan)[np.nan_to_num(results, nan=-1).astype(np.int64)]
    return results if cpd.empty_value is None else np.where(np.isnan(results), float(cpd.empty_value), results)


def _find_median(ordered: FloatArray, is_ranked: bool) -> FloatArray:
    """Return the median along axis 1 of `ordered`, which has its NULLs last. Ranks are not interpolated."""
    counts = (~np.isnan(ordered)).sum(axis=1, keepdims=True)
    low, high = (np.take_along_axis(ordered, indices, axis=1)[:, 0] for indices in ((counts - 1) // 2, counts // 2))
    return low if is_ranked else (low + high) / 2


def _find_mode(ordered: FloatArray) -> FloatArray:
    """Return the smallest of the most frequent values along axis 1 of `ordered`, which has its NULLs last."""
    positions = np.arange(ordered.shape[1])[:, None]
    is_run_start = np.ones(ordered.shape, bool)
    is_run_start[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    run_lengths = positions - np.maximum.accumulate(positions * is_run_start, axis=1)
    return np.take_along_axis(ordered, run_lengths.argmax(axis=1, keepdims=True), axis=1)[:, 0]


def compute_term_coefficients(rule: Aggregation, may_be_null: BoolArray) -> tuple[FloatArray, BoolArray]:
    """Return the coefficient of each term of `rule`, and whether each variable is that linear function of its terms."""
    owners, _ = expand_segments(rule.term_counts)
    is_linear = np.bincount(owners[may_be_null[rule.terms]], minlength=len(rule.variables)) == 0
    is_linear &= (rule.cpd.function in ("sum", "avg")) | ((rule.term_counts == 1) & is_number_type(rule.block.sql_type))
    return 1 / rule.term_counts[owners] if rule.cpd.function == "avg" else np.ones(len(owners)), is_linear
