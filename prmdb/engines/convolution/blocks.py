"""The partition of each long sum's terms into blocks that are independent given a few shared variables."""

import math
from typing import NamedTuple

import numpy as np

from prmdb.arrays import (
    BoolArray,
    IntArray,
    compute_offsets,
    compute_unique,
    concat_ints,
    concat_ranges,
    factorize_keys,
    factorize_rows,
    iter_group_indices,
    label_components,
)
from prmdb.engines.base import Unsupported
from prmdb.ground.aggregates.encoding import find_reachable_codes
from prmdb.ground.aggregates.monoids import NO_CAP
from prmdb.ground.network import SUM, GroundNetwork
from prmdb.tuning import get_tuning

MAX_CONTEXT_STATES = 1024
# A sum whose terms have wider gaps between their values is faster to compute by adding one term at a time.
_MAX_RANGE_PER_TERM_STATE = 16
_DESCENDANT_DEPTH = 4


class LongSum(NamedTuple):
    """A SUM `variable` over the block variables `blocks`, which are independent given the variables in `context`."""

    variable: int
    blocks: IntArray
    context: IntArray


class BlockPartition(NamedTuple):
    """A network in which the terms of each of `sums` are parents of block variables, and no longer of the sum.

    Attributes:
        network: The original variables, followed by a SUM variable for each block.
        factor_blocks: For each variable, the block variable to whose connected component its factor belongs, or -1.
        is_boundary: The variables that are not summed out within a component: blocks, contexts and long sums.
    """

    network: GroundNetwork
    sums: list[LongSum]
    factor_blocks: IntArray
    is_boundary: BoolArray


def get_state_codes(network: GroundNetwork, variables: IntArray) -> IntArray:
    """Return the concatenated integer codes of the states of the SUM `variables`."""
    return network.tables[concat_ranges(network.offsets[variables], network.cardinalities[variables])].astype(np.int64)


def _find_long_sums(network: GroundNetwork, is_relevant: BoolArray) -> BoolArray:
    is_large = network.cardinalities >= get_tuning().min_convolution_states
    sums = np.flatnonzero(is_relevant & is_large & (network.cpd_types == SUM))
    if not len(sums):
        return network.make_mask(sums)
    cap_offsets = network.offsets[sums] + network.cardinalities[sums]
    term_state_counts = np.bincount(network.children, network.cardinalities[network.parents])[sums]
    is_dense = network.tables[cap_offsets - 1] <= _MAX_RANGE_PER_TERM_STATE * term_state_counts
    return network.make_mask(sums[is_dense & (network.tables[cap_offsets] == NO_CAP)])


def partition_terms(network: GroundNetwork, is_relevant: BoolArray) -> BlockPartition:
    """Partition the terms of the long sums in `is_relevant`, conditioning on the variables with most descendants.

    Raises:
        Unsupported: If there is no long sum, or no context of up to `MAX_CONTEXT_STATES` states separates the terms.
    """
    is_sum = _find_long_sums(network, is_relevant)
    if not is_sum.any():
        raise Unsupported("no sum has enough values")
    is_hidden, variable_count = is_relevant & (network.observed < 0), len(is_sum)
    is_active = (is_relevant & ~is_sum)[network.children] & is_hidden[network.parents]
    children, parents = network.children[is_active], network.parents[is_active]
    descendant_counts = np.zeros(variable_count)
    for _ in range(_DESCENDANT_DEPTH):
        descendant_counts = np.bincount(parents, 1 + descendant_counts[children], variable_count)

    # A variable's own factor is one more edge, and vertex `variable_count + v` is the factor of v.
    own_factors = np.flatnonzero(is_hidden & ~is_sum)
    factors, variables = concat_ints(children, own_factors), concat_ints(parents, own_factors)
    max_descendants = max(get_tuning().min_convolution_states // 16, 1)
    while True:
        is_shared = descendant_counts > max_descendants
        if partition := _try_partition(network, is_sum, is_hidden & (is_shared | is_sum), factors, variables):
            return partition
        if not is_shared.any():
            raise Unsupported("the terms of a sum are not independent given a few variables")
        max_descendants *= 8


def _try_partition(
    network: GroundNetwork, is_sum: BoolArray, is_cut: BoolArray, factors: IntArray, variables: IntArray
) -> BlockPartition | None:
    """Return the partition by the components that remain without the variables in `is_cut`, or None if it is unusable.

    Each of `factors` is linked to the corresponding one of `variables`.
    """
    variable_count, is_cut_edge = len(is_sum), is_cut[variables]
    labels = label_components(variable_count + factors[~is_cut_edge], variables[~is_cut_edge], 2 * variable_count)
    term_edges = np.flatnonzero(is_sum[network.children])
    owners, terms = network.children[term_edges], network.parents[term_edges]
    # A term that is cut or observed has a component of its own for each sum.
    is_isolated = is_cut[terms] | (network.observed[terms] >= 0)
    first_terms, block_ids = factorize_rows([labels[terms], owners * is_isolated], len(terms))
    block_owners = owners[first_terms]
    if (block_owners[block_ids] != owners).any():
        return None
    if (2 * np.bincount(block_ids) > np.bincount(owners)[block_owners]).any():
        return None
    block_by_label = np.full(2 * variable_count, -1)
    block_by_label[labels[terms]] = block_ids
    factor_block_ids = block_by_label[labels[variable_count:]]

    is_context_edge = is_cut_edge & (factor_block_ids[factors] >= 0)
    context_keys = compute_unique(
        concat_ints(
            block_owners[factor_block_ids[factors[is_context_edge]]] * variable_count + variables[is_context_edge],
            (owners * variable_count + terms)[is_cut[terms]],
        )
    )
    context_owners, context_variables = np.divmod(context_keys, variable_count)
    log_state_counts = np.bincount(context_owners, np.log2(network.cardinalities[context_variables]))
    if log_state_counts.max(initial=0) > math.log2(MAX_CONTEXT_STATES) or (context_owners == context_variables).any():
        return None

    sums = []
    for blocks in iter_group_indices(block_owners):
        owner = int(block_owners[blocks[0]])
        context = context_variables[slice(*np.searchsorted(context_owners, [owner, owner + 1]))]
        sums.append(LongSum(owner, variable_count + blocks, context))
    return BlockPartition(
        _append_block_variables(network, term_edges, block_ids, block_owners),
        sums,
        concat_ints(
            np.where(factor_block_ids < 0, -1, variable_count + factor_block_ids),
            variable_count + np.arange(len(block_owners)),
        ),
        np.append(is_cut, np.ones(len(block_owners), bool)),
    )


def _append_block_variables(
    network: GroundNetwork, term_edges: IntArray, block_ids: IntArray, block_owners: IntArray
) -> GroundNetwork:
    """Add a SUM variable for each block of the sums `block_owners`, and redirect `term_edges` to their `block_ids`."""
    term_edges, block_ids, block_count = term_edges[np.argsort(block_ids)], np.sort(block_ids), len(block_owners)
    representatives, coding_ids = factorize_keys(network.strides[term_edges])
    sizes = network.cardinalities[network.parents[term_edges[representatives]]]
    codes = network.tables[concat_ranges(network.strides[term_edges[representatives]], sizes)].astype(np.int64)
    template = network.templates[network.template_ids[block_owners[0]]]
    domain_ids, domains = find_reachable_codes(
        template, codes, sizes, coding_ids, block_ids, block_count, False, NO_CAP
    )
    domain_sizes = concat_ints([len(domain) for domain in domains])

    children = network.children.copy()
    children[term_edges] = len(network.cardinalities) + block_ids
    edge_order = np.argsort(children, kind="stable")
    return network._replace(
        cpd_types=concat_ints(network.cpd_types, np.full(block_count, SUM)),
        cardinalities=concat_ints(network.cardinalities, domain_sizes[domain_ids]),
        offsets=concat_ints(network.offsets, len(network.tables) + compute_offsets(domain_sizes + 1)[domain_ids]),
        observed=concat_ints(network.observed, np.full(block_count, -1)),
        children=children[edge_order],
        parents=network.parents[edge_order],
        strides=network.strides[edge_order],
        tables=np.concatenate([network.tables, *(np.append(domain, NO_CAP) for domain in domains)]),
        template_ids=concat_ints(network.template_ids, network.template_ids[block_owners]),
        rows=concat_ints(network.rows, network.rows[block_owners]),
    )
