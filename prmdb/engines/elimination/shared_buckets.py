"""Detection of large identical buckets, as arise from rows with equal tables and evidence, to compute each once."""

import numpy as np

from prmdb.arrays import (
    FloatArray,
    IntArray,
    combine_hashes,
    compute_offsets,
    concat_ranges,
    expand_segments,
    factorize_keys,
    mark_run_starts,
    sum_by_index,
)
from prmdb.ground.factor_graph import FactorGraph
from prmdb.tuning import get_tuning


def find_shared_buckets(factor_graph: FactorGraph, pairs: IntArray) -> IntArray:
    """Return an id for each variable that is equal where the buckets would be identical if eliminated first, or -1.

    `pairs` are the sorted edges of the interaction graph, encoded as first × variable count + second. A bucket
    qualifies only if its message is smaller than one of its factors, since eliminating it first then cannot increase
    the induced width much.
    """
    variable_count, weights = len(factor_graph.cardinalities), np.log2(factor_graph.cardinalities)
    shared_bucket_ids = np.full(variable_count, -1)
    message_weights = np.bincount(pairs // variable_count, weights[pairs % variable_count], variable_count)
    is_candidate = factor_graph.get_used_mask() & (
        message_weights + weights >= np.log2(get_tuning().min_shared_bucket_cells)
    )
    is_candidate &= message_weights < _compute_max_factor_weights(factor_graph) - 1e-9
    is_candidate[factor_graph.variables[factor_graph.solved_variables[factor_graph.factors] >= 0]] = False
    if len(candidates := np.flatnonzero(is_candidate)) >= get_tuning().min_shared_bucket_count:
        edges = np.flatnonzero(is_candidate[factor_graph.variables])
        hash_ids = factorize_keys(
            _hash_buckets(factor_graph, pairs, edges[np.argsort(factor_graph.variables[edges], kind="stable")])
        )[1]
        shared_bucket_ids[candidates] = np.where(
            np.bincount(hash_ids)[hash_ids] >= get_tuning().min_shared_bucket_count, hash_ids, -1
        )
    return shared_bucket_ids


def _compute_max_factor_weights(factor_graph: FactorGraph) -> FloatArray:
    """Return, for each variable, log2 of the number of cells in its largest factor."""
    factor_weights = np.bincount(factor_graph.factors, np.log2(factor_graph.cardinalities)[factor_graph.variables])
    max_weights = np.zeros(len(factor_graph.cardinalities))
    np.maximum.at(max_weights, factor_graph.variables, factor_weights[factor_graph.factors])
    return max_weights


def _hash_buckets(factor_graph: FactorGraph, pairs: IntArray, edges: IntArray) -> np.ndarray:
    """Hash the offsets and per-axis strides of the factors of each variable in `edges`, which are sorted by
    variable.
    """
    variable_count, bucket_variables, factors = (
        len(factor_graph.cardinalities),
        factor_graph.variables[edges],
        factor_graph.factors[edges],
    )
    arities = np.bincount(factor_graph.factors)
    input_ids, scope_edges = (
        expand_segments(arities[factors])[0],
        concat_ranges(compute_offsets(arities)[factors], arities[factors]),
    )
    buckets, scope_variables = bucket_variables[input_ids], factor_graph.variables[scope_edges]
    neighbor_indices = np.searchsorted(pairs, buckets * variable_count + scope_variables) - np.searchsorted(
        pairs, buckets * variable_count
    )
    axis_hashes = combine_hashes(
        np.where(scope_variables == buckets, -1, neighbor_indices),
        factor_graph.cardinalities[scope_variables],
        factor_graph.strides[scope_edges],
    )
    bucket_ids, positions = expand_segments(np.diff(np.flatnonzero(np.append(mark_run_starts(bucket_variables), True))))
    input_hashes = combine_hashes(
        positions, factor_graph.offsets[factors], sum_by_index(input_ids, axis_hashes, len(edges))
    )
    return sum_by_index(bucket_ids, input_hashes, bucket_ids[-1] + 1)
