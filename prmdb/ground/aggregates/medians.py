"""Decomposition of a median into a chain of small variables, which tests each candidate without counting every rank.

A candidate (low, high) is the median if the terms balance around it. Each term votes +1 or -1, and NULL votes 0. Let
`below` be the sum of the votes for rank < low, and `up_to` the sum of those for rank <= low. If low = high, the
condition is below < 0 < up_to. Otherwise it is up_to = 0, with no term strictly between the two ranks and at least one
term at each.

Each chain variable encodes a state and the candidate, which it copies from its predecessor, so the chain has no loop.
"""

import numpy as np

from prmdb.arrays import IntArray, compute_offsets, concat_ints, factorize_keys, factorize_rows, iter_group_indices
from prmdb.budget import check_deadline
from prmdb.ground.aggregates.encoding import build_domain_size_error
from prmdb.ground.factor_graph import FactorGraphBuilder
from prmdb.ground.network import LOWER_MEDIAN, GroundNetwork
from prmdb.ground.tables import MAX_TABLE_CELLS

# A state is (up_to + _BIAS) × _RADIX + (below + _BIAS). If low < high, `below` instead holds one bit for each of
# the two ranks, which is set once a term has that rank.
_RADIX = 2**24
_BIAS, _REJECTED = _RADIX // 2, -1
_INITIAL_STATE = _BIAS * _RADIX + _BIAS


def _advance_states(
    states: IntArray, ranks: IntArray, candidates: IntArray, rank_count: int, term_count: int = 1
) -> IntArray:
    """Return the states after `term_count` more terms, with axes for `states`, `ranks` (-1 is NULL) and
    `candidates`.
    """
    states, ranks = states[:, None, None], ranks[:, None]
    low, high = np.divmod(candidates, rank_count)
    up_to, below = np.divmod(states, _RADIX)
    up_to = up_to + term_count * np.where(ranks <= low, 1, -1)
    rank_bits = _BIAS + ((below - _BIAS) | (ranks == low) | 2 * (ranks == high))
    below = np.where(low == high, below + term_count * np.where(ranks < low, 1, -1), rank_bits)
    is_rejected = (states == _REJECTED) | (candidates < 0) | ((low < ranks) & (ranks < high))
    return np.where(ranks < 0, states, np.where(is_rejected, _REJECTED, up_to * _RADIX + below))


def _is_median(states: IntArray, candidates: IntArray, rank_count: int, is_lower: bool) -> np.ndarray:
    """Return whether each final state accepts its candidate. The last axis of `states` is indexed by candidate."""
    up_to, below = (digit - _BIAS for digit in np.divmod(states, _RADIX))
    is_single_rank_median = (below < 0) & (up_to >= 0 if is_lower else up_to > 0)
    is_balanced = np.where(
        candidates // rank_count == candidates % rank_count, is_single_rank_median, (up_to == 0) & (below == 3)
    )
    return (states != _REJECTED) & (is_balanced | (candidates < 0))


class MedianChainBuilder:
    """Builds the chains for the medians `roots` of one template. `edges` link them to their terms, sorted by median."""

    def __init__(self, builder: FactorGraphBuilder, network: GroundNetwork, roots: IntArray, edges: IntArray) -> None:
        self.builder, self.network, self.roots, self.edges = builder, network, roots, edges
        self.rank_count = int(network.tables[network.offsets[roots[0]] + network.cardinalities[roots[0]]])
        representatives, offset_ids = factorize_keys(network.offsets[roots])
        candidate_set_ids: dict[bytes, int] = {}
        self.candidate_set_ids = concat_ints(
            [
                candidate_set_ids.setdefault(self._get_candidates(root).tobytes(), len(candidate_set_ids))
                for root in roots[representatives]
            ]
        )[offset_ids]
        # Each entry is a set of states, and a mask by state and candidate of the reachable combinations.
        self.state_sets: list[tuple[IntArray, np.ndarray]] = [(concat_ints(_INITIAL_STATE), np.ones((1, 1), bool))]
        self.state_set_ids, self.chain_variables = np.zeros(len(roots), np.int64), roots.copy()

    def _get_candidates(self, root: int) -> IntArray:
        return self.network.tables[self.network.offsets[root] :][: self.network.cardinalities[root]].astype(np.int64)

    def build_factors(self) -> None:
        term_counts = np.bincount(np.searchsorted(self.roots, self.network.children[self.edges]))
        for term_index in range(term_counts.max()):
            active = np.flatnonzero(term_counts > term_index)
            edges = self.edges[compute_offsets(term_counts)[active] + term_index]
            columns = [self.state_set_ids[active], self.network.strides[edges], self.candidate_set_ids[active]]
            for group in iter_group_indices(factorize_rows(columns, len(active))[1]):
                self._add_transition(active[group], edges[group])
        for group in iter_group_indices(
            factorize_rows([self.state_set_ids, self.network.offsets[self.roots]], len(self.roots))[1]
        ):
            self._add_acceptance_factors(group)

    def _add_transition(self, root_indices: IntArray, edges: IntArray) -> None:
        """Extend the chains at `root_indices`, which have equal transitions, by the term of each of `edges`."""
        network, builder, roots = self.network, self.builder, self.roots[root_indices]
        (states, is_reachable), candidates = (
            self.state_sets[self.state_set_ids[root_indices[0]]],
            self._get_candidates(roots[0]),
        )
        ranks = network.tables[network.strides[edges[0]] :][: network.cardinalities[network.parents[edges[0]]]].astype(
            np.int64
        )
        if builder.tables.size + len(states) * len(ranks) * len(candidates) > len(network.tables) + MAX_TABLE_CELLS:
            raise build_domain_size_error(network.templates[network.template_ids[roots[0]]])
        builder.require_cells(
            len(states) * len(ranks) * len(candidates), network.templates[network.template_ids[roots[0]]]
        )
        successors = np.where(
            is_reachable[:, None], _advance_states(states, ranks, candidates, self.rank_count), _REJECTED
        )
        next_states = np.unique(concat_ints(successors[successors != _REJECTED], _INITIAL_STATE))
        successor_indices = np.where(successors == _REJECTED, -1, np.searchsorted(next_states, successors))
        is_next_reachable = np.zeros((len(next_states) + 1, len(candidates)), bool)
        is_next_reachable[successor_indices, np.arange(len(candidates))] = True

        transition_table = np.where(
            successor_indices < 0, -1, successor_indices * len(candidates) + np.arange(len(candidates))
        )
        variables = builder.add_variables(roots, len(next_states) * len(candidates))
        factors = builder.add_factors(roots, builder.tables.append_table(transition_table.swapaxes(0, 1)), variables)
        builder.add_edges(factors, variables, 0)
        builder.add_edges(factors, network.parents[edges], len(states) * len(candidates))
        builder.add_edges(factors, self.chain_variables[root_indices], 1)
        self.state_set_ids[root_indices], self.chain_variables[root_indices] = len(self.state_sets), variables
        self.state_sets.append((next_states, is_next_reachable[:-1]))

    def _add_acceptance_factors(self, root_indices: IntArray) -> None:
        """Fold in the known terms, and add a factor that allows only the candidate around which the terms balance."""
        network, roots = self.network, self.roots[root_indices]
        candidates = self._get_candidates(roots[0])
        known_counts = network.tables[network.offsets[roots[0]] + len(candidates) + 1 :][: self.rank_count].astype(
            np.int64
        )
        states = np.repeat(self.state_sets[self.state_set_ids[root_indices[0]]][0][:, None], len(candidates), axis=1)
        for candidate_index, candidate in enumerate(candidates):
            check_deadline("building the factors")
            for rank in np.flatnonzero(known_counts):
                states[:, candidate_index] = _advance_states(
                    states[:, candidate_index],
                    concat_ints(rank),
                    concat_ints(candidate),
                    self.rank_count,
                    known_counts[rank],
                ).ravel()
        is_accepted = _is_median(states, candidates, self.rank_count, network.cpd_types[roots[0]] == LOWER_MEDIAN)
        factors = self.builder.add_factors(roots, self.builder.tables.append_table(np.where(is_accepted, 0, -np.inf)))
        self.builder.add_edges(factors, self.chain_variables[root_indices], 1)
