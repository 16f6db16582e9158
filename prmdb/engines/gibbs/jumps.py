"""Construction of mode-jumping proposals: for a hub variable with its dependents, and for a region with known modes."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    build_adjacency_matrix,
    compute_offsets,
    compute_unique,
    concat_ints,
    expand_segments,
    factorize_keys,
)
from prmdb.engines.elimination.ordering import enumerate_member_pairs
from prmdb.engines.gibbs.program import DerivedUpdates, GibbsBlocks, ModeJumps
from prmdb.ground.factor_graph import FactorGraph
from prmdb.ground.network import GroundNetwork

_MIN_DEPENDENTS = 4
# A variable is a dependent of each neighbour in another attribute, if it has at most this many in that attribute.
_MAX_HUBS_PER_ATTRIBUTE = 3
# The inputs of a derived variable are hubs instead of it, if at most this many blocks reach a factor through it.
_MAX_DERIVED_INPUTS = 8
# A hub's move scans its dependents twice, and evaluates their factors twice.
_HUB_COST_RATIO = 3


class ModeRegion(NamedTuple):
    """Variables that change mode together. `marginals` has a row per mode and a column per state of each variable."""

    variables: IntArray
    marginals: FloatArray


class BlockGraph:
    """Sparse incidence matrices between the moved variables, their blocks, and the factors and rules they affect."""

    def __init__(self, core: FactorGraph, blocks: GibbsBlocks, effects: DerivedUpdates) -> None:
        self.core, self.blocks, self.effects = core, blocks, effects
        self.block_count = len(blocks.buckets) - 1
        self.block_indices = np.full(len(core.cardinalities), -1)
        self.block_indices[blocks.variables] = expand_segments(np.diff(blocks.buckets))[0]

    @cached_property
    def is_free(self) -> BoolArray:
        """By variable, whether a jump may set it. A factor that solves for a variable has no log weight to check."""
        is_free = self.block_indices >= 0
        is_free[self.core.variables[self.core.solved_variables[self.core.factors] >= 0]] = False
        return is_free

    @cached_property
    def direct_factors(self) -> Any:
        """Blocks by the weighted factors that read them."""
        core = self.core
        edges = (self.block_indices[core.variables] >= 0) & (core.solved_variables[core.factors] < 0)
        block_indices = self.block_indices[core.variables[edges]]
        return build_adjacency_matrix(block_indices, core.factors[edges], self.block_count, len(core.offsets))

    @cached_property
    def derived_factors(self) -> Any:
        """Blocks by the factors that read them through derived variables."""
        block_indices = expand_segments(np.diff(self.effects.first_factors))[0]
        return build_adjacency_matrix(block_indices, self.effects.factors, self.block_count, len(self.core.offsets))

    @cached_property
    def factors(self) -> Any:
        return self.direct_factors + self.derived_factors

    @cached_property
    def rules(self) -> Any:
        """Blocks by the derived rules that they change."""
        effects = self.effects
        block_indices = expand_segments(np.diff(effects.first_edges))[0]
        rule_count = int(effects.edge_rules.max(initial=0)) + 1
        return build_adjacency_matrix(block_indices, effects.edge_rules[effects.edges], self.block_count, rule_count)

    def find_reached(
        self, moves: IntArray, members: IntArray, move_count: int, incidence: Any
    ) -> tuple[IntArray, IntArray]:
        """Return, as offsets and sorted indices, the columns of `incidence` that each move's `members` reach."""
        reached = build_adjacency_matrix(moves, self.block_indices[members], move_count, self.block_count) @ incidence
        reached.sort_indices()
        return concat_ints(reached.indptr), concat_ints(reached.indices)


def build_hub_jumps(network: GroundNetwork, graph: BlockGraph) -> ModeJumps:
    """Build a move for each variable with many dependents, which would hold it in its state under Gibbs sampling."""
    core, blocks = graph.core, graph.blocks
    if not graph.block_count:
        return _build_empty_jumps()
    hubs, dependent_blocks = _find_dependent_blocks(network, graph)
    hub_indices, moves = factorize_keys(hubs)
    hubs = hubs[hub_indices]
    pair_indices, bucket_offsets = expand_segments(np.diff(blocks.buckets)[dependent_blocks])
    member_moves = concat_ints(np.arange(len(hubs)), moves[pair_indices])
    members = concat_ints(hubs, blocks.variables[blocks.buckets[dependent_blocks[pair_indices]] + bucket_offsets])
    order = np.argsort(member_moves, kind="stable")

    bucket_work = (np.diff(blocks.first_inputs) + 4) * blocks.cardinalities * blocks.message_sizes
    block_work = np.add.reduceat(bucket_work, blocks.buckets[:-1]) + np.diff(graph.effects.first_factors)
    jumps = _build_jumps(graph, member_moves[order], members[order], len(hubs))
    rule_work = np.bincount(graph.effects.edge_rules)[jumps.rules].sum()
    jump_work = _HUB_COST_RATIO * (block_work[dependent_blocks].sum() + rule_work)
    return jumps._replace(
        rates=np.full(len(hubs), min(1.0, block_work.sum() / max(jump_work, 1))),
        hubs=hubs,
        option_counts=core.cardinalities[hubs],
        first_blocks=compute_offsets(np.bincount(moves, minlength=len(hubs))),
        blocks=dependent_blocks,
    )


def add_region_jumps(jumps: ModeJumps, graph: BlockGraph, regions: list[ModeRegion]) -> ModeJumps:
    """Return `jumps` with one more move for each region, which proposes from the mixture of its modes."""
    moves = expand_segments(concat_ints([len(region.variables) for region in regions]))[0]
    added = _build_jumps(graph, moves, concat_ints(*(region.variables for region in regions)), len(regions))._replace(
        option_counts=concat_ints([len(region.marginals) for region in regions]),
        first_proposals=compute_offsets(concat_ints([region.marginals.size for region in regions])),
        log_proposals=np.concatenate([np.zeros(0), *(np.log(region.marginals) for region in regions)], axis=None),
    )
    return ModeJumps._make(
        np.concatenate([old, old[-1] + new[1:] if field.startswith("first_") else new])
        for field, old, new in zip(ModeJumps._fields, jumps, added, strict=True)
    )


def compute_proposal_period(jumps: ModeJumps) -> float:
    """Return the longest mean number of sweeps between two proposals of one mode, or 0 without jumps."""
    return float(((jumps.option_counts - (jumps.hubs >= 0)) / jumps.rates).max(initial=0))


def _find_dependent_blocks(network: GroundNetwork, graph: BlockGraph) -> tuple[IntArray, IntArray]:
    """Return the sorted pairs of a hub and a block that depends on it: a child, or the many side of a one-to-many."""
    core, variable_count = graph.core, len(graph.core.cardinalities)
    template_ids = network.template_ids[core.sources]
    is_direct = (graph.block_indices[core.variables] >= 0) & (core.solved_variables[core.factors] < 0)
    input_blocks, factors = (concat_ints(indices) for indices in graph.derived_factors.nonzero())
    is_narrow = np.bincount(factors)[factors] <= _MAX_DERIVED_INPUTS
    input_blocks, factors = input_blocks[is_narrow], factors[is_narrow]
    pair_indices, bucket_offsets = expand_segments(np.diff(graph.blocks.buckets)[input_blocks])
    inputs = graph.blocks.variables[graph.blocks.buckets[input_blocks[pair_indices]] + bucket_offsets]
    edges = concat_ints(core.factors[is_direct], factors[pair_indices]) * variable_count
    edges = compute_unique(edges + concat_ints(core.variables[is_direct], inputs))
    pairs = compute_unique(enumerate_member_pairs(*np.divmod(edges, variable_count), variable_count))
    hubs, dependents = np.divmod(pairs, variable_count)

    group_indices = factorize_keys(dependents * len(network.templates) + template_ids[hubs])[1]
    is_dependent = np.bincount(group_indices)[group_indices] <= _MAX_HUBS_PER_ATTRIBUTE
    is_dependent &= template_ids[hubs] != template_ids[dependents]
    is_moved_edge = (graph.block_indices[network.parents] >= 0) & (graph.block_indices[network.children] >= 0)
    hubs = concat_ints(hubs[is_dependent], network.parents[is_moved_edge])
    dependent_blocks = graph.block_indices[concat_ints(dependents[is_dependent], network.children[is_moved_edge])]
    is_kept = graph.is_free[hubs] & (core.cardinalities[hubs] > 1) & (dependent_blocks != graph.block_indices[hubs])
    pairs = compute_unique((hubs * graph.block_count + dependent_blocks)[is_kept])
    hubs, dependent_blocks = np.divmod(pairs, graph.block_count)
    is_hub = np.bincount(hubs)[hubs] >= _MIN_DEPENDENTS
    return hubs[is_hub], dependent_blocks[is_hub]


def _build_jumps(graph: BlockGraph, moves: IntArray, members: IntArray, move_count: int) -> ModeJumps:
    """Build moves without proposals, from pairs of a move and a member that are sorted by move."""
    first_rules, rules = graph.find_reached(moves, members, move_count, graph.rules)
    first_factors, factors = graph.find_reached(moves, members, move_count, graph.factors)
    return _build_empty_jumps()._replace(
        rates=np.ones(move_count),
        hubs=np.full(move_count, -1),
        first_members=compute_offsets(np.bincount(moves, minlength=move_count)),
        members=members,
        member_cardinalities=graph.core.cardinalities[members],
        first_blocks=np.zeros(move_count + 1, np.int64),
        first_rules=first_rules,
        rules=rules,
        first_factors=first_factors,
        factors=factors,
        first_proposals=np.zeros(move_count + 1, np.int64),
    )


def _build_empty_jumps() -> ModeJumps:
    jumps = ModeJumps._make(
        concat_ints(0) if field.startswith("first_") else concat_ints() for field in ModeJumps._fields
    )
    return jumps._replace(rates=np.zeros(0), log_proposals=np.zeros(0))
