"""Analysis of the hard zeros in a factor graph, and of the hard constraints that they impose between variables."""

import math
from typing import NamedTuple

import numpy as np

from prmdb.arrays import (
    BoolArray,
    IntArray,
    compute_offsets,
    concat_ints,
    factorize_rows,
    hash_splitmix64,
    iter_group_indices,
    mark_run_starts,
    sum_by_index,
)
from prmdb.engines.elimination.numpy_executor import compute_cell_indices
from prmdb.ground.factor_graph import FactorGraph

_BATCH_CELLS = 2**20


class ZeroStructure(NamedTuple):
    """The hard zeros of a factor graph.

    Attributes:
        has_zero: For each factor, whether it contains a zero.
        is_constrained: For each edge, whether the variable's allowed states depend on the factor's other variables.
        is_allowed: For each state of each variable, concatenated, whether no single factor excludes it.
    """

    has_zero: BoolArray
    is_constrained: BoolArray
    is_allowed: BoolArray


def find_zeros(factor_graph: FactorGraph) -> ZeroStructure:
    factor_count, starts = len(factor_graph.offsets), compute_offsets(factor_graph.cardinalities)
    has_zero, is_allowed, constrained_keys = (
        factor_graph.solved_variables >= 0,
        np.ones(starts[-1], bool),
        [concat_ints()],
    )
    is_zero = factor_graph.tables == -np.inf
    extents = sum_by_index(
        factor_graph.factors,
        (factor_graph.cardinalities[factor_graph.variables] - 1) * factor_graph.strides,
        factor_count,
    )
    cumulative_zeros = compute_offsets(is_zero)
    candidates = np.flatnonzero(~has_zero)
    candidates = candidates[
        cumulative_zeros[(factor_graph.offsets + extents)[candidates] + 1]
        > cumulative_zeros[factor_graph.offsets[candidates]]
    ]
    is_candidate = np.zeros(factor_count, bool)
    is_candidate[candidates] = True
    factors, variables, strides = _merge_duplicate_edges(factor_graph.select_factors(is_candidate))
    arities = np.bincount(factors, minlength=len(candidates))
    edge_offsets, cardinalities = compute_offsets(arities), factor_graph.cardinalities[variables]
    axes = np.arange(len(factors)) - edge_offsets[factors]
    shape_hashes = sum_by_index(factors, hash_splitmix64(cardinalities * 64 + axes), len(candidates)) >> np.uint64(3)

    for group in iter_group_indices(factorize_rows([shape_hashes.astype(np.int64)], len(candidates))[1]):
        shape = tuple(cardinalities[edge_offsets[group[0]] : edge_offsets[group[0] + 1]].tolist())
        batch_size = max(1, _BATCH_CELLS // math.prod(shape))
        for batch in np.split(group, np.arange(batch_size, len(group), batch_size)):
            edges = edge_offsets[batch] + np.arange(len(shape))[:, None]
            cell_indices = compute_cell_indices(shape, factor_graph.offsets[candidates[batch]], strides[edges])
            is_nonzero = ~is_zero[cell_indices].reshape(*shape, len(batch))
            nonzero_counts = is_nonzero.reshape(-1, len(batch)).sum(axis=0)
            has_zero[candidates[batch]] = nonzero_counts < math.prod(shape)
            for axis, size in enumerate(shape):
                by_state = np.moveaxis(is_nonzero, axis, 0).reshape(size, -1, len(batch))
                is_supported, axis_variables = by_state.any(axis=1), variables[edges[axis]]
                is_allowed[(starts[axis_variables] + np.arange(size)[:, None])[~is_supported]] = False
                is_axis_constrained = nonzero_counts < is_supported.sum(axis=0) * by_state.any(axis=0).sum(axis=0)
                constrained_keys.append((candidates[batch] * len(starts) + axis_variables)[is_axis_constrained])
    is_constrained = np.isin(
        factor_graph.factors * len(starts) + factor_graph.variables, concat_ints(*constrained_keys)
    )
    return ZeroStructure(
        has_zero, is_constrained | (factor_graph.solved_variables >= 0)[factor_graph.factors], is_allowed
    )


def _merge_duplicate_edges(factor_graph: FactorGraph) -> tuple[IntArray, IntArray, IntArray]:
    """Return the factors, variables and strides of the edges, with a variable's repeated edges to one factor merged."""
    order = np.lexsort((factor_graph.variables, factor_graph.factors))
    factors, variables = factor_graph.factors[order], factor_graph.variables[order]
    starts = np.flatnonzero(mark_run_starts(factors) | mark_run_starts(variables))
    return factors[starts], variables[starts], np.add.reduceat(factor_graph.strides[order], starts)
