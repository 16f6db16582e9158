"""Elimination ordering from the graph structure: rounds of cheap independent variables, then min-fill on the core."""

import math
from typing import NamedTuple

import numpy as np

from prmdb.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    compute_offsets,
    compute_unique,
    concat_ints,
    concat_ranges,
    hash_splitmix64,
)
from prmdb.budget import check_deadline, require_memory
from prmdb.engines.elimination.min_fill import InteractionGraph, MinFillOrdering, search_better_order
from prmdb.engines.elimination.shared_buckets import find_shared_buckets
from prmdb.ground.factor_graph import FactorGraph
from prmdb.tuning import get_tuning

# A round takes about as long as eliminating this many cells, plus so many per remaining edge.
_ROUND_CELLS, _EDGE_CELLS = 100_000, 10
# The temporary arrays of one round, for each ordered pair of neighbors and for each variable.
_BYTES_PER_PAIR, _BYTES_PER_VARIABLE = 48, 100


class EliminationOrder(NamedTuple):
    """An elimination order, as rounds of mutually non-adjacent variables.

    Attributes:
        rounds: The round in which each variable is eliminated, or -1.
        buckets: With `neighbors`, lists the bucket scopes: `buckets[i]` is adjacent to `neighbors[i]` when it is
            eliminated.
        neighbors: See `buckets`.
        is_remaining: A mask of the variables that could not be eliminated.
        costs: For each variable, log2 of the cells that its bucket needs, or would need.
        shared_bucket_ids: Variables with the same id, other than -1, have identical buckets.
    """

    rounds: IntArray
    buckets: IntArray
    neighbors: IntArray
    is_remaining: BoolArray
    costs: FloatArray
    shared_bucket_ids: IntArray


def enumerate_member_pairs(owners: IntArray, members: IntArray, variable_count: int) -> IntArray:
    """Return every ordered pair of distinct `members` with the same owner, as first × `variable_count` + second.

    `owners` must be sorted.
    """
    sizes = np.bincount(owners)
    _require_graph_memory(int(sizes @ sizes), variable_count)
    second_members = members[concat_ranges(compute_offsets(sizes)[owners], sizes[owners])]
    first_members = np.repeat(members, sizes[owners])
    return (first_members * variable_count + second_members)[first_members != second_members]


def _require_graph_memory(pair_count: int, variable_count: int) -> None:
    byte_count = _BYTES_PER_PAIR * pair_count + _BYTES_PER_VARIABLE * variable_count
    require_memory(byte_count, "the plan", f"ordering {variable_count:,} linked variables", "ask about fewer rows")


def choose_elimination_order(
    factor_graph: FactorGraph, max_cells: int, max_neighbors: IntArray | None = None, stages: FloatArray | None = None
) -> EliminationOrder:
    """Choose an order that eliminates every variable whose bucket has at most `max_cells` cells.

    `max_neighbors`, if given, also limits each variable's degree at elimination. A limit of -1 keeps the variable.
    With `stages`, each round takes only the lowest stage that has a variable within the limits, and those below 0.
    """
    variable_count = len(factor_graph.cardinalities)
    weights = np.log2(factor_graph.cardinalities)
    solved = factor_graph.solved_variables[factor_graph.factors]
    elimination_weights = weights.copy()
    elimination_weights[solved[solved >= 0]] = 0
    is_dependent = (solved >= 0) & (solved != factor_graph.variables)
    dependents, prerequisites = factor_graph.variables[is_dependent], solved[is_dependent]
    max_cost = math.log2(max_cells) + 1e-9

    rounds, is_remaining, costs = np.full(variable_count, -1), factor_graph.get_used_mask(), np.zeros(variable_count)
    pairs = compute_unique(enumerate_member_pairs(factor_graph.factors, factor_graph.variables, variable_count))
    shared_bucket_ids = (
        find_shared_buckets(factor_graph, pairs) if max_neighbors is None else np.full(variable_count, -1)
    )
    is_sharing = bool((shared_bucket_ids >= 0).any())
    round_edges: list[tuple[IntArray, IntArray]] = []
    # Active variables are renumbered every round, so that a round's cost depends only on the remaining graph.
    active = np.flatnonzero(is_remaining)
    local_ids = np.cumsum(is_remaining) - 1
    edge_sources, edge_targets = (local_ids[endpoints] for endpoints in np.divmod(pairs, max(variable_count, 1)))
    # The graph as it was when it first became small, with its variables and its round.
    core: tuple[InteractionGraph, IntArray, int] | None = None

    def build_active_graph() -> InteractionGraph:
        return InteractionGraph(
            edge_sources,
            edge_targets,
            weights[active],
            elimination_weights[active],
            local_ids[dependents],
            local_ids[prerequisites],
        )

    def append_ordering(ordering: MinFillOrdering, variables: IntArray) -> None:
        eliminated = concat_ints(ordering.eliminated)
        rounds[variables[eliminated]], is_remaining[variables[eliminated]] = (
            len(round_edges) + concat_ints(ordering.depths)[eliminated],
            False,
        )
        costs[variables], (buckets, neighbors) = ordering.costs, ordering.get_bucket_edges()
        round_edges.append((variables[buckets], variables[neighbors]))

    while len(active):
        check_deadline("choosing an elimination order")
        active_count = len(active)
        active_costs: FloatArray = elimination_weights[active] + np.bincount(
            edge_sources, weights[active][edge_targets], active_count
        )
        costs[active] = active_costs
        is_blocked = is_remaining[prerequisites]
        dependents, prerequisites = dependents[is_blocked], prerequisites[is_blocked]
        is_eligible = active_costs <= max_cost
        is_eligible[local_ids[dependents]] = False
        if is_sharing and not (is_sharing := bool((is_eligible & (shared_bucket_ids[active] >= 0)).any())):
            shared_bucket_ids[active] = -1
        if is_sharing:
            # Shared buckets are eliminated first, and cost only their messages.
            is_eligible, active_costs = (
                is_eligible & (shared_bucket_ids[active] >= 0),
                active_costs - elimination_weights[active],
            )
        elif max_neighbors is not None:
            is_eligible &= np.bincount(edge_sources, minlength=active_count) <= max_neighbors[active]
        elif stages is not None:
            active_stages = stages[active]
            is_eligible &= active_stages <= active_stages.min(where=is_eligible & (active_stages >= 0), initial=np.inf)
        elif active_count <= get_tuning().max_min_fill_variables and not core:
            core = build_active_graph(), active, len(round_edges)
        if not is_eligible.any():
            break
        if core and active_costs[is_eligible].min() > get_tuning().max_cheap_bucket_log2_cells:
            append_ordering(MinFillOrdering(build_active_graph(), max_cost), active)
            break

        is_chosen = _choose_independent_set(
            edge_sources,
            edge_targets,
            active_costs,
            is_eligible,
            hash_splitmix64(active + variable_count * len(round_edges)),
        )
        rounds[active[is_chosen]], is_remaining[active[is_chosen]] = len(round_edges), False
        is_eliminated_edge = is_chosen[edge_sources]
        round_edges.append((active[edge_sources[is_eliminated_edge]], active[edge_targets[is_eliminated_edge]]))
        # A bucket that receives a message can no longer be shared.
        shared_bucket_ids[round_edges[-1][1]] = -1
        new_ids = np.cumsum(~is_chosen) - 1
        is_kept = ~(is_eliminated_edge | is_chosen[edge_targets])
        fill_edges = enumerate_member_pairs(
            edge_sources[is_eliminated_edge], new_ids[edge_targets[is_eliminated_edge]], active_count
        )
        _require_graph_memory(len(edge_sources) + len(fill_edges), active_count)
        pairs = compute_unique(
            concat_ints(new_ids[edge_sources[is_kept]] * active_count + new_ids[edge_targets[is_kept]], fill_edges)
        )
        edge_sources = pairs // active_count
        edge_targets, active = pairs - edge_sources * active_count, active[~is_chosen]
        local_ids[active] = np.arange(len(active))
    if core:
        core_graph, active, first_round = core
        core_cells = math.inf if is_remaining.any() else np.exp2(costs[active]).sum()
        if core_cells > get_tuning().min_order_search_cells and (
            better_ordering := search_better_order(core_graph, max_cost, core_cells)
        ):
            del round_edges[first_round:]
            append_ordering(better_ordering, active)
    buckets, neighbors = (concat_ints(*(edges[endpoint] for edges in round_edges)) for endpoint in range(2))
    return EliminationOrder(rounds, buckets, neighbors, is_remaining, costs, shared_bucket_ids)


def _choose_cost_threshold(costs: FloatArray, round_cells: int) -> float:
    """Return the highest cost to eliminate in this round: that of the cheapest fifth, which keeps the rounds few.

    The threshold is lower if extra rounds, at `round_cells` each, are cheaper than those buckets. A chain with many
    states is therefore eliminated from its ends.
    """
    lowest_costs = np.partition(costs, len(costs) // 5)[: len(costs) // 5 + 1]
    if lowest_costs[-1] <= get_tuning().max_cheap_bucket_log2_cells:
        return get_tuning().max_cheap_bucket_log2_cells
    lowest_costs.sort()
    cells_per_variable = (round_cells + np.cumsum(np.exp2(lowest_costs))) / np.arange(1, len(lowest_costs) + 1)
    return max(get_tuning().max_cheap_bucket_log2_cells, lowest_costs[cells_per_variable.argmin()])


def _choose_independent_set(
    edge_sources: IntArray, edge_targets: IntArray, costs: FloatArray, is_eligible: BoolArray, noise: np.ndarray
) -> BoolArray:
    """Return a mask of cheap, mutually non-adjacent variables, by two rounds of Luby's algorithm.

    A variable is selected if it has a lower cost than its neighbors, with ties broken by `noise`.
    """
    is_candidate = is_eligible & (
        costs <= _choose_cost_threshold(costs[is_eligible], _ROUND_CELLS + _EDGE_CELLS * len(edge_sources)) + 1e-9
    )
    priority = (np.round(costs * 16).astype(np.int64) << 48) + (noise >> np.uint64(16)).astype(np.int64)
    is_chosen = np.zeros(len(costs), bool)
    for _ in range(2):
        is_candidate_edge = is_candidate[edge_sources] & is_candidate[edge_targets]
        edge_sources, edge_targets = edge_sources[is_candidate_edge], edge_targets[is_candidate_edge]
        is_local_minimum = is_candidate.copy()
        is_local_minimum[edge_sources[priority[edge_targets] <= priority[edge_sources]]] = False
        is_chosen |= is_local_minimum
        is_candidate &= ~is_local_minimum
        is_candidate[edge_targets[is_local_minimum[edge_sources]]] = False
    return is_chosen
