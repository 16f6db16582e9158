"""The flat arrays that describe one Gibbs sweep to the Numba kernel.

Each `first_…` array holds CSR offsets: it has one extra entry, which ends the last segment.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prmdb.arrays import BoolArray, FloatArray, IntArray, compute_offsets, concat_ranges

# A row for each world, and a column for each variable.
WorldSamples = NDArray[np.int32]


class FactorIndexer(NamedTuple):
    """The data needed to compute each factor's table index from a joint state.

    The index for factor i is `offsets[i]` plus the sum of stride × state over its edges, `edges[i]` to `edges[i + 1]`.
    """

    offsets: IntArray
    edges: IntArray
    variables: NDArray[np.uint32]
    strides: IntArray


def select_factors(
    factor_indices: IntArray, offsets: IntArray, edge_factors: IntArray, variables: IntArray, strides: IntArray
) -> FactorIndexer:
    """Build an indexer for `factor_indices`, in that order, from edge arrays that are sorted by `edge_factors`."""
    arities = np.bincount(edge_factors, minlength=len(offsets))
    edges = concat_ranges(compute_offsets(arities)[factor_indices], arities[factor_indices])
    return FactorIndexer(
        offsets[factor_indices],
        compute_offsets(arities[factor_indices]),
        variables[edges].astype(np.uint32),
        strides[edges],
    )


class CpdArrays(NamedTuple):
    """The CPDs of variables that are computed or sampled from their parents, in topological order.

    `kinds` are the variable kinds of the ground network. An aggregate owns a segment of counters from `first_counts`:
    one for a sum, and otherwise the number of terms at each state or rank.
    """

    variables: IntArray
    kinds: IntArray
    cardinalities: IntArray
    first_counts: IntArray
    parents: FactorIndexer


class GibbsBlocks(NamedTuple):
    """Sets of variables that are sampled jointly, by bucket elimination and then backward sampling.

    Cell c of input i is at the input's table index plus `patterns[input_patterns[i] + c]`, in the tables or, for a
    message, in the scratch array. If a bucket's entry in `lookups` is not -1, its variable is deterministic, and is
    looked up by the pattern that starts at that entry.
    """

    buckets: IntArray
    variables: IntArray
    cardinalities: IntArray
    message_sizes: IntArray
    table_offsets: IntArray
    message_offsets: IntArray
    message_strides: IntArray
    lookups: IntArray
    neighbors: FactorIndexer
    first_inputs: IntArray
    inputs: FactorIndexer
    input_patterns: IntArray
    variable_strides: IntArray
    is_message: BoolArray
    patterns: NDArray[np.uint64]


class DerivedUpdates(NamedTuple):
    """The deterministic variables and factors that must be updated when a block changes state.

    Each block from `first_block` on changes the inputs on its `edges` into derived CPDs, and thereby its `factors`.
    `edge_rules` has the index of the derived CPD of every such edge.
    """

    first_block: int
    first_edges: IntArray
    edges: IntArray
    edge_rules: IntArray
    first_factors: IntArray
    factors: IntArray


class ShiftProposals(NamedTuple):
    """Metropolis moves that add or subtract 1 from the state of every row of one or two attributes.

    Each sweep attempts move i with probability `rates[i]`. The acceptance ratio reads `factors`, from
    `first_factors[i]` to `last_factors[i]`.
    """

    rates: FloatArray
    first_members: IntArray
    variables: IntArray
    directions: IntArray
    cardinalities: IntArray
    first_factors: IntArray
    last_factors: IntArray
    factors: IntArray


class MarkovChainBlocks(NamedTuple):
    """Sequences of variables, each the parent of the next, for forward filtering, backward sampling.

    Member i is also block `first_block + i`. Its `inputs` read no other member. Its entry in `transitions` indexes a
    table of probabilities given the previous member, in which its own states are contiguous.
    """

    first_block: int
    first_members: IntArray
    variables: IntArray
    cardinalities: IntArray
    table_offsets: IntArray
    first_inputs: IntArray
    inputs: FactorIndexer
    variable_strides: IntArray
    transitions: FactorIndexer
    transition_strides: IntArray


class ModeJumps(NamedTuple):
    """Metropolis-Hastings moves between modes. Each sweep attempts move i with probability `rates[i]`.

    A move changes its `members`, recomputes its derived `rules`, and is accepted by its `factors`.

    - If `hubs[i]` is a variable, the move proposes another of its `option_counts[i]` states, then resamples `blocks`.
    - If it is -1, the move draws the members from a uniform mixture of `option_counts[i]` product distributions. Their
      log probabilities start at `log_proposals[first_proposals[i]]`, ordered by component, member and state.
    """

    rates: FloatArray
    hubs: IntArray
    option_counts: IntArray
    first_members: IntArray
    members: IntArray
    member_cardinalities: IntArray
    first_blocks: IntArray
    blocks: IntArray
    first_rules: IntArray
    rules: IntArray
    first_factors: IntArray
    factors: IntArray
    first_proposals: IntArray
    log_proposals: FloatArray


class SweepArrays(NamedTuple):
    """All the read-only input of one sweep.

    Attributes:
        tables: Log potentials, and the state codes of deterministic variables.
        probabilities: The conditional probabilities for ancestral sampling and for Markov chain transitions.
        ancestral_variables: The variables that no move reads: eliminated and barren ones. They are sampled last.
        ancestral_draw_count: How many times each sweep samples and accumulates those. Above 1 if that is cheap.
        slots: By variable, the offset in the totals at which its conditional distribution is accumulated, or -1.
        counted: The targets without such a slot. Their sampled states are counted at `counted_slots`.
        required: Evidence enforced by rejection. A sweep counts only if these variables are in `required_states`.
    """

    tables: FloatArray
    probabilities: FloatArray
    factors: FactorIndexer
    blocks: GibbsBlocks
    markov_chains: MarkovChainBlocks
    effects: DerivedUpdates
    shifts: ShiftProposals
    jumps: ModeJumps
    derived: CpdArrays
    all_derived: IntArray
    ancestral_variables: CpdArrays
    all_ancestral: IntArray
    ancestral_draw_count: int
    slots: IntArray
    counted: IntArray
    counted_slots: IntArray
    required: IntArray
    required_states: IntArray
    scratch_size: int

    def disable_totals(self) -> SweepArrays:
        """Return a copy that accumulates no totals."""
        return self._replace(slots=np.full_like(self.slots, -1), counted=self.counted[:0])
