"""Replaces each wide selector of an `among` by one indicator variable for each of its states.

Two selectors over the same n candidates meet in a bucket of n² cells. With indicators, the constraint that exactly one
state is chosen is a tree of booleans along the blocks of candidates, so the treewidth does not depend on n.
"""

from typing import NamedTuple

import numpy as np

from prmdb.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    IntColumnsBuilder,
    compute_offsets,
    concat_ints,
    concat_ranges,
    expand_segments,
    mark_run_starts,
    sum_by_index,
)
from prmdb.budget import require_memory
from prmdb.engines.base import Unsupported
from prmdb.ground.factor_graph import FactorGraph, FactorGraphBuilder
from prmdb.ground.network import FUNCTION, GroundNetwork

# The states of an indicator. `_CHOSEN` is first, so that a factor's stride to a later block of zeros is positive.
_CHOSEN, _NOT_CHOSEN = 0, 1
# The log potential of two indicators and of their disjunction, if at most one of the two is chosen.
_MERGE_TABLE = np.full((2, 2, 2), -np.inf)
_MERGE_TABLE[_CHOSEN, _NOT_CHOSEN, _CHOSEN] = _MERGE_TABLE[_NOT_CHOSEN, _CHOSEN, _CHOSEN] = 0
_MERGE_TABLE[_NOT_CHOSEN, _NOT_CHOSEN, _NOT_CHOSEN] = 0
# The limit on the factors and on the functions that are repeated for each state of a selector, on average.
_MAX_COPIES_PER_STATE = 16
_BYTES_PER_CELL = 48
# The length of the longest path from an indicator that its stages account for.
_MAX_STAGED_DEPTH = 32
# A variable in more factors than this is shared by many candidates.
_MAX_LOCAL_FACTORS = 8


class _Functions(NamedTuple):
    """The variables that are functions of one selector alone, such as its blocks, as sparse maps of its states.

    The states of all selectors are numbered consecutively, as *slots*.

    Attributes:
        selectors: For each variable, the selector that determines it or that it is, or -1.
        parents: For each function, its only unobserved parent.
        depths: For each function, the length of its path from the selector.
        defaults: For each function, its state in every slot for which it has no entry.
        variables: The function of each entry, in ascending order.
        slots: The slot of each entry.
        states: The state of each entry.
    """

    selectors: IntArray
    parents: IntArray
    depths: IntArray
    defaults: IntArray
    variables: IntArray
    slots: IntArray
    states: IntArray


class ExpandedSelectors(NamedTuple):
    """A `factor_graph` with indicators, and the `stages` in which to eliminate its variables.

    The marginal of a removed variable at `cells[i]` includes the probability that `indicators[i]` is chosen.
    """

    factor_graph: FactorGraph
    stages: FloatArray
    indicators: IntArray
    cells: IntArray

    def restore_marginals(self, marginals: FloatArray) -> FloatArray:
        """Return the concatenated `marginals` of `factor_graph`, with those of the removed targets filled in."""
        indicator_cells = compute_offsets(self.factor_graph.cardinalities)[self.indicators] + _CHOSEN
        return marginals + np.bincount(self.cells, marginals[indicator_cells], len(marginals))


def expand_selectors(
    network: GroundNetwork, graph: FactorGraph, selectors: IntArray, targets: IntArray
) -> ExpandedSelectors:
    """Return `graph`, which is reduced by the evidence, with indicators in place of the ascending `selectors`.

    The marginals of `selectors` and of `targets` can be restored, and the probability of the evidence is unchanged.

    Raises:
        Unsupported: If a factor reads two selectors, or too many factors read one.
    """
    variable_count, sizes = len(graph.cardinalities), graph.cardinalities[selectors]
    slot_starts = np.full(variable_count, -1)
    slot_starts[selectors] = compute_offsets(sizes)[:-1]
    functions = _find_functions(network, graph, slot_starts)
    is_function = functions.depths > 0
    graph = graph.select_factors(~is_function[graph.owners])
    is_read, is_target = graph.get_used_mask(), np.isin(np.arange(variable_count), targets)
    is_sparse = np.bincount(functions.variables, minlength=variable_count) == 1
    leaf_entries = np.flatnonzero((is_sparse & (is_read | is_target))[functions.variables])
    if not len(leaf_entries):
        raise Unsupported("no choice reads an uncertain attribute of its candidates")
    dense = np.flatnonzero(is_function & ~is_sparse & (is_read | is_target))
    dense_sizes = graph.cardinalities[functions.selectors[dense]]
    _check_copy_count(int(dense_sizes.sum()), int(sizes.sum()))
    dense_indices, dense_slots, dense_states = _tabulate_functions(functions, dense, dense_sizes, slot_starts)

    # A dense function that other factors read stays, with a factor that solves it from the selector.
    is_kept = is_read[dense]
    kept, first_link = dense[is_kept], len(graph.offsets)
    link_offsets = len(graph.tables) + compute_offsets(dense_sizes)[:-1][is_kept]
    link_variables = np.column_stack([functions.selectors[kept], kept]).ravel()
    graph = graph.append_factors(
        kept, link_offsets, np.arange(len(kept)).repeat(2), link_variables, np.tile([1, 0], len(kept))
    )._replace(tables=np.concatenate([graph.tables, dense_states]))
    graph.solved_variables[first_link:] = kept

    graph = _tabulate_substitutions(graph, graph.factors[slot_starts[graph.variables] >= 0])
    builder = FactorGraphBuilder(graph.cardinalities, graph.tables)
    slot_selectors = selectors.repeat(sizes)
    indicators = builder.add_variables(slot_selectors, 2)
    _split_factors(builder, graph, slot_starts, indicators)
    _add_leaf_factors(builder, graph, functions, leaf_entries, indicators)
    anchors = slot_selectors.copy()
    anchors[functions.slots[leaf_entries]] = functions.variables[leaf_entries]
    _add_choice_trees(builder, functions, anchors, indicators)
    expanded = builder.build_factor_graph()
    expanded.sources[:variable_count] = graph.sources

    cell_starts, is_restored = compute_offsets(graph.cardinalities), ~is_kept[dense_indices]
    dense_cells = (cell_starts[dense[dense_indices]] + dense_states)[is_restored]
    return ExpandedSelectors(
        expanded,
        _compute_stages(expanded, indicators, len(network.cardinalities)),
        concat_ints(indicators, indicators[dense_slots[is_restored]]),
        concat_ints(concat_ranges(cell_starts[selectors], sizes), dense_cells),
    )


def _compute_stages(graph: FactorGraph, indicators: IntArray, network_count: int) -> FloatArray:
    """Return the rounded log2 of the number of `indicators` from which each variable descends, or -inf if none.

    The trees are then eliminated from the bottom up. A greedy order would also eliminate inner nodes early, each of
    which joins three branches in one bucket. Variables from `network_count` on are partial results.
    """
    variable_count = len(graph.cardinalities)
    # A factor defines its owner if it contains it, and otherwise its last partial result.
    outputs, is_owner = np.full(len(graph.offsets), -1), graph.variables == graph.owners[graph.factors]
    is_partial = (graph.variables >= network_count) & ~np.isin(graph.variables, indicators)
    np.maximum.at(outputs, graph.factors[is_partial], graph.variables[is_partial])
    outputs[graph.factors[is_owner]] = graph.variables[is_owner]
    is_input = (outputs[graph.factors] >= 0) & (outputs[graph.factors] != graph.variables)
    sources, targets = graph.variables[is_input], outputs[graph.factors[is_input]]
    counts = own_counts = np.bincount(indicators, minlength=variable_count)
    for _ in range(_MAX_STAGED_DEPTH):
        counts = np.minimum(own_counts + np.bincount(targets, counts[sources], variable_count), len(indicators))
    # A candidate's attribute belongs to the first stage, unless it shares a factor with another local variable.
    is_local = (counts == 0) & (np.bincount(graph.variables, minlength=variable_count) <= _MAX_LOCAL_FACTORS)
    is_linking = np.bincount(graph.factors, is_local[graph.variables], len(graph.offsets)) > 1
    is_local[graph.variables[is_linking[graph.factors]]] = False
    with np.errstate(divide="ignore"):
        return np.ceil(np.log2(counts + is_local))


def _check_copy_count(copy_count: int, slot_count: int) -> None:
    if copy_count > _MAX_COPIES_PER_STATE * slot_count:
        raise Unsupported("too many variables depend on every candidate of a choice")


def _find_functions(network: GroundNetwork, graph: FactorGraph, slot_starts: IntArray) -> _Functions:
    """Return the functions in `graph` of the selectors, which are the variables with `slot_starts` other than -1."""
    variable_count, network_count = len(graph.cardinalities), len(network.cardinalities)
    parent_states = network.observed[network.parents]
    is_unobserved = parent_states < 0
    offsets = network.offsets + sum_by_index(
        network.children, np.maximum(parent_states, 0) * network.strides, network_count
    )
    is_unary = np.bincount(network.children[is_unobserved], minlength=network_count) == 1
    is_unary &= (network.cpd_types == FUNCTION) & (network.observed < 0) & network.make_mask(graph.owners)
    edges = np.flatnonzero(is_unobserved & is_unary[network.children])
    parents, strides, defaults, selectors = np.full((4, variable_count), -1)
    parents[network.children[edges]], strides[network.children[edges]] = network.parents[edges], network.strides[edges]

    def look_up_states(children: IntArray, parent_states: IntArray) -> IntArray:
        return network.tables[offsets[children] + strides[children] * parent_states].astype(np.int64)

    level, depths = np.flatnonzero(slot_starts >= 0), np.zeros(variable_count, np.int64)
    selectors[level] = level
    indices, states = expand_segments(graph.cardinalities[level])
    variables, slots, entries = level[indices], np.arange(len(states)), IntColumnsBuilder()
    while len(level := np.flatnonzero(np.isin(parents, level))):
        selectors[level], depths[level] = selectors[parents[level]], depths[parents[level]] + 1
        # A block is NULL, its last state, unless it contains the chosen candidate.
        defaults[level] = np.where(
            depths[level] == 1, graph.cardinalities[level] - 1, look_up_states(level, defaults[parents[level]].clip(0))
        )
        starts, ends = (np.searchsorted(variables, parents[level], side) for side in ("left", "right"))
        require_memory(_BYTES_PER_CELL * int((ends - starts).sum()), "the plan", "its choices", "ask about fewer rows")
        indices, variables = concat_ranges(starts, ends - starts), level.repeat(ends - starts)
        states = look_up_states(variables, states[indices])
        is_entry = states != defaults[variables]
        variables, slots, states = variables[is_entry], slots[indices[is_entry]], states[is_entry]
        entries.append_batch(variable=variables, slot=slots, state=states)
    if (entries["state"] < 0).any() or (defaults[depths > 0] < 0).any():
        raise Unsupported("a value has no state for some candidate of a choice")
    order = np.argsort(entries["variable"], kind="stable")
    return _Functions(
        selectors, parents, depths, defaults, *(entries[name][order] for name in ("variable", "slot", "state"))
    )


def _tabulate_functions(
    functions: _Functions, variables: IntArray, sizes: IntArray, slot_starts: IntArray
) -> tuple[IntArray, IntArray, IntArray]:
    """For each of the ascending `variables` and each of the `sizes` states of its selector, return the index in
    `variables`, the slot, and the variable's state.
    """
    indices, selector_states = expand_segments(sizes)
    first_slots, states = slot_starts[functions.selectors[variables]], functions.defaults[variables][indices]
    entries = np.flatnonzero(np.isin(functions.variables, variables))
    entry_indices = np.searchsorted(variables, functions.variables[entries])
    cells = (compute_offsets(sizes)[:-1] - first_slots)[entry_indices] + functions.slots[entries]
    states[cells] = functions.states[entries]
    return indices, first_slots[indices] + selector_states, states


def _compute_extents(graph: FactorGraph, is_counted: BoolArray | bool = True) -> IntArray:
    """Return the length of the range of `graph.tables` that each factor spans by its edges in `is_counted`."""
    spans = (graph.cardinalities[graph.variables] - 1) * graph.strides * is_counted
    return 1 + sum_by_index(graph.factors, spans, len(graph.offsets))


def _tabulate_substitutions(graph: FactorGraph, factors: IntArray) -> FactorGraph:
    """Return `graph` with a table of log potentials for each of `factors` that has a solved variable."""
    factors = np.unique(factors[graph.solved_variables[factors] >= 0])
    extents, widths = _compute_extents(graph)[factors], graph.cardinalities[graph.solved_variables[factors]]
    starts = compute_offsets(extents * widths)
    require_memory(_BYTES_PER_CELL * int(starts[-1]), "the plan", "the values of its choices", "ask about fewer rows")
    indices, cells = expand_segments(extents)
    states, tables = (
        graph.tables[graph.offsets[factors][indices] + cells].astype(np.int64),
        np.full(starts[-1], -np.inf),
    )
    tables[(starts[indices] + cells * widths[indices] + states)[(states >= 0) & (states < widths[indices])]] = 0
    offsets, solved_variables, scales = graph.offsets.copy(), graph.solved_variables.copy(), np.ones_like(graph.offsets)
    offsets[factors], solved_variables[factors], scales[factors] = len(graph.tables) + starts[:-1], -1, widths
    is_solved_edge = (graph.solved_variables != solved_variables)[graph.factors]
    is_solved_edge &= graph.variables == graph.solved_variables[graph.factors]
    return graph._replace(
        tables=np.concatenate([graph.tables, tables]),
        offsets=offsets,
        solved_variables=solved_variables,
        strides=np.where(is_solved_edge, 1, graph.strides * scales[graph.factors]),
    )


def _split_factors(
    builder: FactorGraphBuilder, graph: FactorGraph, slot_starts: IntArray, indicators: IntArray
) -> None:
    """Add the factors of `graph`. One that reads a selector becomes a factor for each state, which is 1 unless that
    state is chosen.
    """
    is_selector_edge = slot_starts[graph.variables] >= 0
    edges = np.flatnonzero(is_selector_edge)
    factors, selectors = graph.factors[edges], graph.variables[edges]
    if not mark_run_starts(factors).all():
        raise Unsupported("a table reads the candidates of two choices")
    copy_counts, strides, first_slots = np.ones_like(graph.offsets), *np.full((2, len(graph.offsets)), [[0], [-1]])
    copy_counts[factors], strides[factors] = graph.cardinalities[selectors], graph.strides[edges]
    first_slots[factors] = slot_starts[selectors]
    _check_copy_count(int(copy_counts[factors].sum()), len(indicators))
    originals, states = expand_segments(copy_counts)
    offsets = graph.offsets[originals] + states * strides[originals]
    copies = builder.add_factors(graph.owners[originals], offsets, graph.solved_variables[originals])

    other_edges = np.flatnonzero(~is_selector_edge)
    edge_indices, copy_indices = expand_segments(copy_counts[graph.factors[other_edges]])
    other_edges = other_edges[edge_indices]
    builder.add_edges(
        copies[compute_offsets(copy_counts)[graph.factors[other_edges]] + copy_indices],
        graph.variables[other_edges],
        graph.strides[other_edges],
    )
    zeros_offset = builder.tables.append_table(np.zeros(_compute_extents(graph, ~is_selector_edge)[factors].max()))
    is_split = first_slots[originals] >= 0
    slots = (first_slots[originals] + states)[is_split]
    builder.add_edges(copies[is_split], indicators[slots], zeros_offset - offsets[is_split])


def _add_leaf_factors(
    builder: FactorGraphBuilder, graph: FactorGraph, functions: _Functions, entries: IntArray, indicators: IntArray
) -> None:
    """Make each function whose only entry is in `entries` a function of the indicator of that entry's slot."""
    variables = functions.variables[entries]
    widths = graph.cardinalities[variables]
    starts = compute_offsets(2 * widths)
    tables = np.full(starts[-1], -np.inf)
    tables[starts[:-1] + _CHOSEN * widths + functions.states[entries]] = 0
    tables[starts[:-1] + _NOT_CHOSEN * widths + functions.defaults[variables]] = 0
    factors = builder.add_factors(variables, builder.tables.append_table(tables) + starts[:-1])
    builder.add_edges(factors, indicators[functions.slots[entries]], widths)
    builder.add_edges(factors, variables, 1)


def _add_choice_trees(builder: FactorGraphBuilder, functions: _Functions, anchors: IntArray, nodes: IntArray) -> None:
    """Require that exactly one of each selector's indicators, which are the initial `nodes`, is chosen.

    `anchors` holds a function or the selector for each node. Nodes are merged in pairs where the paths of their anchors
    to the selector meet, so the tree has the shape of the aggregates over the blocks.
    """
    merge_offset = builder.tables.append_table(_MERGE_TABLE)
    for depth in range(int(functions.depths[anchors].max()), -1, -1):
        anchors = np.where(functions.depths[anchors] > depth, functions.parents[anchors], anchors)
        order = np.argsort(anchors, kind="stable")
        anchors, nodes = anchors[order], nodes[order]
        while not (is_start := mark_run_starts(anchors)).all():
            ranks = expand_segments(np.diff(np.flatnonzero(is_start), append=len(anchors)))[1]
            seconds = np.flatnonzero(ranks % 2)
            owners = functions.selectors[anchors[seconds]]
            merged, factors = builder.add_variables(owners, 2), builder.add_factors(owners, merge_offset)
            for variables, stride in ((nodes[seconds - 1], 4), (nodes[seconds], 2), (merged, 1)):
                builder.add_edges(factors, variables, stride)
            nodes[seconds - 1] = merged
            anchors, nodes = np.delete(anchors, seconds), np.delete(nodes, seconds)
    is_chosen_table = np.where(np.arange(2) == _CHOSEN, 0, -np.inf)
    builder.add_edges(builder.add_factors(anchors, builder.tables.append_table(is_chosen_table)), nodes, 1)
