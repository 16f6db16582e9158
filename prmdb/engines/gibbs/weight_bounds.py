"""Upper bounds on importance weights over all possible worlds, computed from the network's tables."""

import math

import numpy as np

from prmdb.arrays import (
    FloatArray,
    IntArray,
    compute_offsets,
    concat_ints,
    concat_ranges,
    expand_segments,
    factorize_keys,
    factorize_rows,
    iter_group_indices,
    sum_by_index,
)
from prmdb.engines.elimination.numpy_executor import compute_cell_indices
from prmdb.ground.aggregates.decomposition import compute_table_lengths
from prmdb.ground.network import GroundNetwork

_MAX_CELLS = 2**22


def get_parent_edges(network: GroundNetwork, variables: IntArray) -> tuple[IntArray, IntArray]:
    """Return, for each edge into one of `variables`, the child's index in `variables` and its index in `network`."""
    starts, ends = (np.searchsorted(network.children, variables, side) for side in ("left", "right"))
    return expand_segments(ends - starts)[0], concat_ranges(starts, ends - starts)


def maximize_log_sums(
    network: GroundNetwork, sum_indices: IntArray, rules: IntArray, children: IntArray, signs: IntArray
) -> FloatArray:
    """Maximise signed sums of log probabilities over the joint states of the unobserved variables that each reads.

    Term i is `signs[i]` times the table of the variable `rules[i]`, read at the state of the variable `children[i]`.
    It belongs to the sum `sum_indices[i]`. Negated terms must have no zero probability.

    Returns:
        The maximum of each sum, or infinity where it has too many joint states to enumerate.
    """
    sum_count, variable_count = int(sum_indices.max(initial=-1)) + 1, len(network.cardinalities)
    terms, edges = get_parent_edges(network, rules)
    terms, variables = concat_ints(terms, np.arange(len(rules))), concat_ints(network.parents[edges], children)
    strides, states = concat_ints(network.strides[edges], np.ones(len(rules))), network.observed[variables]
    offsets = network.offsets[rules] + sum_by_index(terms, np.maximum(states, 0) * strides, len(rules))
    terms, variables, strides = terms[states < 0], variables[states < 0], strides[states < 0]

    # Each distinct unobserved variable of a sum is one axis of its joint table.
    representatives, codes = factorize_keys(sum_indices[terms] * variable_count + variables)
    axis_sums = sum_indices[terms[representatives]]
    axis_counts = np.bincount(axis_sums, minlength=sum_count)
    axes, rank = expand_segments(axis_counts)[1], int(axis_counts.max(initial=0))
    shapes, term_strides = np.ones((rank, sum_count), np.int64), np.zeros((rank, len(rules)), np.int64)
    shapes[axes, axis_sums] = network.cardinalities[variables[representatives]]
    np.add.at(term_strides, (axes[codes], terms), strides)

    maxima, term_order = np.full(sum_count, np.inf), np.argsort(sum_indices, kind="stable")
    term_counts = np.bincount(sum_indices, minlength=sum_count)
    term_starts = compute_offsets(term_counts)
    for group in iter_group_indices(factorize_rows(list(shapes), sum_count)[1]):
        shape = tuple(shapes[:, group[0]].tolist())
        if not (batch_size := _MAX_CELLS // math.prod(shape)):
            continue
        for batch in np.split(group, np.arange(batch_size, len(group), batch_size)):
            selected = term_order[concat_ranges(term_starts[batch], term_counts[batch])]
            logs = (
                network.tables[compute_cell_indices(shape, offsets[selected], term_strides[:, selected])]
                * signs[selected]
            )
            maxima[batch] = np.add.reduceat(logs, compute_offsets(term_counts[batch])[:-1], axis=1).max(axis=0)
    return maxima


def maximize_log_likelihoods(network: GroundNetwork, variables: IntArray, states: IntArray) -> FloatArray:
    """Return the largest log probability that each of the tabular `variables` has of its entry in `states`."""
    representatives, codes = factorize_rows([variables, states], len(variables))
    variables, states = variables[representatives], states[representatives]
    # An observed variable appended for each pair supplies its state, without fixing it as another's parent.
    extended = network._replace(
        cardinalities=concat_ints(network.cardinalities, network.cardinalities[variables]),
        observed=concat_ints(network.observed, states),
    )
    indices = np.arange(len(variables))
    maxima = maximize_log_sums(
        extended, indices, variables, len(network.cardinalities) + indices, np.ones_like(indices)
    )
    return np.minimum(maxima, 0)[codes]


def floor_likelihoods(network: GroundNetwork, variables: IntArray, log_floors: FloatArray) -> GroundNetwork:
    """Return `network` with the log likelihood of each of the observed, tabular `variables` raised to its floor.

    Their new tables are valid only at the observed states. Variables with equal tables and floors share one.
    """
    states, lengths = network.observed[variables], compute_table_lengths(network)[variables]
    starts = network.offsets[variables] + states
    representatives, codes = factorize_rows([starts, lengths, factorize_keys(log_floors)[1]], len(variables))
    lengths = lengths[representatives]
    cells = np.maximum(
        network.tables[concat_ranges(starts[representatives], lengths)], log_floors[representatives].repeat(lengths)
    )
    offsets = network.offsets.copy()
    offsets[variables] = len(network.tables) + compute_offsets(lengths)[codes] - states
    return network._replace(offsets=offsets, tables=np.concatenate([network.tables, cells]))
