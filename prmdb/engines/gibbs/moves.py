"""The moves of one sweep, in order: Gibbs blocks, Markov chain blocks, then blocks with a Metropolis step."""

from typing import NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, IntArray, compute_offsets, expand_segments
from prmdb.engines.gibbs.ancestral import build_cpd_arrays
from prmdb.engines.gibbs.blocks import assign_blocks, build_blocks, build_shift_proposals, find_derived_updates
from prmdb.engines.gibbs.ffbs import build_markov_chain_blocks, find_markov_chains
from prmdb.engines.gibbs.jumps import BlockGraph, build_hub_jumps
from prmdb.engines.gibbs.program import (
    CpdArrays,
    DerivedUpdates,
    GibbsBlocks,
    MarkovChainBlocks,
    ModeJumps,
    ShiftProposals,
)
from prmdb.ground.factor_graph import FactorGraph
from prmdb.ground.network import GroundNetwork


class SweepMoves(NamedTuple):
    """The fields of `SweepArrays` that describe moves. They have the same names there."""

    blocks: GibbsBlocks
    markov_chains: MarkovChainBlocks
    effects: DerivedUpdates
    shifts: ShiftProposals
    jumps: ModeJumps
    derived: CpdArrays

    def estimate_work(self) -> int:
        """Return the approximate number of table cells that one sweep reads."""
        blocks, effects = self.blocks, self.effects
        sampling_work = ((np.diff(blocks.first_inputs) + 4) * (blocks.cardinalities * blocks.message_sizes + 2)).sum()
        acceptance_work = 6 * (len(effects.factors) + 2 * len(effects.edges)) + 3 * len(effects.edge_rules)
        # The rates of the jumps keep their work within that of the other moves.
        jump_multiplier = 2 if len(self.jumps.rates) else 1
        return int(sampling_work + acceptance_work + (self.markov_chains.cardinalities**2).sum() // 2) * jump_multiplier

    def compute_scratch_size(self) -> int:
        blocks, markov_chains = self.blocks, self.markov_chains
        ends = (
            blocks.table_offsets + blocks.cardinalities * blocks.message_sizes,
            markov_chains.table_offsets + 2 * markov_chains.cardinalities,
        )
        return int(max(table_ends.max(initial=1) for table_ends in ends))

    def get_gibbs_variables(self) -> IntArray:
        """Return the variables that are drawn from a conditional, with no later step that can reject the draw."""
        return find_gibbs_variables(self.blocks, self.effects)


def find_gibbs_variables(blocks: GibbsBlocks, effects: DerivedUpdates) -> IntArray:
    """Return the variables that a sweep draws from their conditionals, without a Metropolis step."""
    buckets = slice(blocks.buckets[effects.first_block])
    return blocks.variables[buckets][blocks.lookups[buckets] < 0]


def build_moves(
    network: GroundNetwork, core: FactorGraph, is_constraint_edge: BoolArray, is_moved: BoolArray, is_derived: BoolArray
) -> SweepMoves:
    """Partition the moved variables into blocks, order the blocks, and build every kind of move.

    Raises:
        ReducibleChainError: If a block is too wide, or changes too many derived variables.
    """
    derived, labels = build_cpd_arrays(network, is_derived), assign_blocks(core, is_constraint_edge, is_moved)
    edge_rules = expand_segments(np.diff(derived.parents.edges))[0]
    edge_pairs, factor_pairs = find_derived_updates(derived, edge_rules, core, labels)
    edge_count, factor_count = max(len(edge_rules), 1), max(len(core.offsets), 1)
    has_effects = np.bincount(edge_pairs // edge_count, minlength=labels.max(initial=-1) + 1) > 0
    is_singleton = np.append(~has_effects & (np.bincount(labels[labels >= 0]) == 1), False)[labels]
    members, first_members = find_markov_chains(network, core, is_singleton)

    sort_keys = has_effects * (len(members) + 1)
    sort_keys[labels[members]] = 1 + np.arange(len(members))
    new_labels = np.append(np.argsort(np.argsort(sort_keys, kind="stable")), -1)
    edge_pairs = np.sort(new_labels[edge_pairs // edge_count] * edge_count + edge_pairs % edge_count)
    factor_pairs = np.sort(new_labels[factor_pairs // factor_count] * factor_count + factor_pairs % factor_count)
    first_edges, first_factors = (
        compute_offsets(np.bincount(pair_blocks, minlength=len(sort_keys)))
        for pair_blocks in (edge_pairs // edge_count, factor_pairs // factor_count)
    )
    first_proposed = int((~has_effects).sum())
    blocks = build_blocks(core, new_labels[labels], factor_pairs, len(core.tables) - 1)
    effects = DerivedUpdates(
        first_proposed, first_edges, edge_pairs % edge_count, edge_rules, first_factors, factor_pairs % factor_count
    )
    return SweepMoves(
        blocks,
        build_markov_chain_blocks(core, members, first_members, first_proposed - len(members)),
        effects,
        build_shift_proposals(network, core, is_singleton),
        build_hub_jumps(network, BlockGraph(core, blocks, effects)),
        derived,
    )
