"""Markov chain blocks, which are sampled by forward filtering, backward sampling (FFBS).

Such a block is an attribute that depends on its own value in the previous row, such as a team's form over time. If it
changes little between rows, single-site Gibbs updates mix slowly.
"""

import numpy as np

from prmdb.arrays import (
    BoolArray,
    IntArray,
    compute_offsets,
    compute_topological_levels,
    compute_unique,
    concat_ints,
    factorize_keys,
    label_components,
    mark_run_starts,
    sum_by_index,
)
from prmdb.engines.gibbs.program import FactorIndexer, MarkovChainBlocks, select_factors
from prmdb.ground.factor_graph import FactorGraph
from prmdb.ground.network import TABLE, GroundNetwork

# FFBS is quadratic in the number of states, whereas a single-site update is linear.
_MAX_STATES = 128


def find_markov_chains(network: GroundNetwork, core: FactorGraph, is_singleton: BoolArray) -> tuple[IntArray, IntArray]:
    """Return the member variables, ordered by chain and then topologically, and the offset of each chain."""
    variable_count, is_free = len(core.cardinalities), is_singleton & (core.cardinalities <= _MAX_STATES)
    edges = (
        is_free[network.children]
        & is_free[network.parents]
        & (network.template_ids[network.children] == network.template_ids[network.parents])
    )
    edges &= (network.cpd_types[network.children] == TABLE) & (network.strides > 0)
    children, parents = network.children[edges], network.parents[edges]
    is_single = (np.bincount(children)[children] == 1) & (np.bincount(parents)[parents] == 1)
    predecessors = np.full(variable_count, -1)
    predecessors[children[is_single]] = parents[is_single]

    # A transition must be the child's own table, and the only factor that the two share.
    keys = compute_unique(core.factors * variable_count + core.variables)
    factors, variables = np.divmod(keys, max(variable_count, 1))
    is_transition = (predecessors[variables] >= 0) & np.isin(factors * variable_count + predecessors[variables], keys)
    is_child_cpt = (core.owners[factors] == variables) & (core.offsets[factors] < len(network.tables))
    predecessors[(np.bincount(variables[is_transition], minlength=variable_count) != 1)] = -1
    predecessors[variables[is_transition & ~is_child_cpt]] = -1
    children = np.flatnonzero(predecessors >= 0)
    if not len(children):
        return concat_ints(), concat_ints(0)

    # No other factor may read two members of one chain.
    labels = label_components(children, predecessors[children], variable_count)
    is_other = ~is_transition | (predecessors[variables] < 0)
    shared = np.sort(factors[is_other] * variable_count + labels[variables[is_other]])
    is_valid = np.bincount(labels, minlength=variable_count) > 1
    is_valid[shared[~mark_run_starts(shared)] % variable_count] = False
    members = np.flatnonzero(is_valid[labels])
    members = members[
        np.lexsort(
            (compute_topological_levels(predecessors[children], children, variable_count)[members], labels[members])
        )
    ]
    return members, concat_ints(np.flatnonzero(mark_run_starts(labels[members])), len(members))


def build_markov_chain_blocks(
    core: FactorGraph, members: IntArray, first_members: IntArray, first_block: int
) -> MarkovChainBlocks:
    member_count, member_indices = len(members), np.full(len(core.cardinalities), -1)
    member_indices[members] = np.arange(member_count)
    is_head = np.isin(np.arange(member_count), first_members)

    # Each key encodes a pair of a member and a factor that reads it.
    edges = np.flatnonzero(member_indices[core.variables] >= 0)
    keys = member_indices[core.variables[edges]] * len(core.offsets) + core.factors[edges]
    representatives, codes = factorize_keys(keys)
    pair_members, factors = member_indices[core.variables[edges[representatives]]], core.factors[edges[representatives]]
    strides, keys = sum_by_index(codes, core.strides[edges], len(representatives)), keys[representatives]
    is_transition = ~is_head[pair_members] & np.isin(keys - len(core.offsets), keys)
    is_outgoing = np.isin(keys + len(core.offsets), keys[is_transition])
    is_input = ~is_transition & ~is_outgoing

    # The first member of a chain has no transition, and its entry is never read.
    transitions, transition_strides = np.zeros(member_count, np.int64), np.zeros(member_count, np.int64)
    transitions[pair_members[is_transition]], transition_strides[pair_members[is_outgoing] + 1] = (
        factors[is_transition],
        strides[is_outgoing],
    )
    cardinalities = core.cardinalities[members]
    offsets = compute_offsets(cardinalities)
    return MarkovChainBlocks(
        first_block,
        first_members,
        members,
        cardinalities,
        offsets[:-1] - np.repeat(offsets[first_members[:-1]], np.diff(first_members)),
        compute_offsets(np.bincount(pair_members[is_input], minlength=member_count)),
        _drop_edges(core, factors[is_input], members[pair_members[is_input]]),
        strides[is_input],
        _drop_edges(core, transitions, members, np.roll(members, 1)),
        transition_strides,
    )


def _drop_edges(core: FactorGraph, factor_indices: IntArray, *excluded_variables: IntArray) -> FactorIndexer:
    """Select `factor_indices`, without the edges from factor i to entry i of each of `excluded_variables`."""
    selected = select_factors(factor_indices, core.offsets, core.factors, core.variables, core.strides)
    edge_factors = np.repeat(np.arange(len(factor_indices)), np.diff(selected.edges))
    is_kept = np.all([selected.variables != excluded[edge_factors] for excluded in excluded_variables], axis=0)
    edges = compute_offsets(np.bincount(edge_factors[is_kept], minlength=len(factor_indices)))
    return FactorIndexer(selected.offsets, edges, selected.variables[is_kept], selected.strides[is_kept])
