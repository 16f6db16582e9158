"""Totals that are linear in the state indicators of a ground network's variables."""

from typing import Any, NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array, diags_array

from prmdb.arrays import FloatArray, IntArray, compute_offsets, compute_unique, expand_segments, sum_by_index
from prmdb.engines.results import NumericSummary
from prmdb.ground.network import FUNCTION, GroundNetwork

# A chain of deterministic variables is followed for this many steps. The rest of it is inferred like any variable.
_MAX_SUBSTITUTIONS = 4


class LinearTotals(NamedTuple):
    """Sums of a weight for the state of each variable. A slot is one state of one variable, in variable order.

    Total j is `scales[j] * (constants[j] + sum of the weights in column j of the slots that occur)`. If it has a base,
    the base's weights and constant are added inside the parentheses. A scenario's total thus stores only its changes.

    Attributes:
        weights: A SciPy CSR array with a row for each slot and a column for each total.
        bases: The index of each total's base, or -1. A base has no base.
    """

    weights: Any
    constants: FloatArray
    scales: FloatArray
    bases: IntArray

    def add_bases(self, values: Any) -> Any:
        """Return `values`, which has the totals on axis 0, with the values of each total's base added."""
        combined = values.copy()
        combined[self.bases >= 0] += values[self.bases[self.bases >= 0]]
        return combined

    def select_totals(self, indices: IntArray) -> tuple[LinearTotals, IntArray]:
        """Return the totals at `indices` together with their bases, and the new index of each of `indices`."""
        bases = self.bases[indices]
        kept = compute_unique(np.concatenate([indices, bases[bases >= 0]]))
        new_bases = np.where(self.bases[kept] < 0, -1, np.searchsorted(kept, self.bases[kept]))
        selected = LinearTotals(self.weights[:, kept], self.constants[kept], self.scales[kept], new_bases)
        return selected, np.searchsorted(kept, indices)

    def get_full_weights(self) -> Any:
        """Return `weights` with the column of each total's base added to the total's own."""
        derived = np.flatnonzero(self.bases >= 0)
        shape = (len(self.bases), len(self.bases))
        return self.weights + self.weights @ csr_array((np.ones(len(derived)), (self.bases[derived], derived)), shape)


class TotalEstimates(NamedTuple):
    """The posterior summaries of `LinearTotals`. The error of a total with a base is that of its difference from it.

    Attributes:
        result_label: How the means were computed: exact, bounded or sampled.
        interval_error: The 95% bound on the error of the probability below any limit. It is 0 if they are exact.
        world_count: The number of sampled worlds.
    """

    summary: NumericSummary
    result_label: str
    interval_error: float = 0.0
    world_count: int = 0


def format_interval_note(interval_error: float) -> str:
    return (
        "A total's `lower` and `upper` are quantiles of sampled worlds: the probability below each is "
        f"within {interval_error:.2g} of its level, at 95% confidence."
    )


def get_slot_variables(network: GroundNetwork) -> IntArray:
    """Return the variable of each slot."""
    return np.repeat(np.arange(len(network.cardinalities)), network.cardinalities)


def find_weighted_variables(network: GroundNetwork, weights: Any) -> IntArray:
    """Return the sorted variables that have an entry in `weights`."""
    return np.flatnonzero(np.diff(weights.indptr[compute_offsets(network.cardinalities)]))


def compute_reduced_offsets(network: GroundNetwork) -> IntArray:
    """Return the offset of each variable's CPD at the states of its observed parents."""
    shifts = np.maximum(network.observed[network.parents], 0) * network.strides
    return network.offsets + sum_by_index(network.children, shifts, len(network.offsets))


def simplify_totals(network: GroundNetwork, totals: LinearTotals) -> LinearTotals:
    """Return equal totals with no weight on an observed variable, or on a function of one unobserved variable."""
    starts, slot_variables = compute_offsets(network.cardinalities), get_slot_variables(network)
    observed = np.flatnonzero(network.observed >= 0)
    constants = totals.constants + totals.weights[starts[observed] + network.observed[observed]].sum(axis=0)
    is_kept, weights = network.observed < 0, totals.weights
    open_edges = np.flatnonzero(is_kept[network.parents])
    is_unary = np.bincount(network.children[open_edges], minlength=len(is_kept)) == 1
    is_substituted = is_kept & is_unary & (network.cpd_types == FUNCTION)
    edges = open_edges[is_substituted[network.children[open_edges]]]
    edge_indices, parent_states = expand_segments(network.cardinalities[network.parents[edges]])
    edges = edges[edge_indices]
    cells = compute_reduced_offsets(network)[network.children[edges]] + network.strides[edges] * parent_states
    child_slots = starts[network.children[edges]] + network.tables[cells].astype(np.int64)
    substitution = csr_array(
        (np.ones(len(edges)), (starts[network.parents[edges]] + parent_states, child_slots)), (starts[-1], starts[-1])
    ) + diags_array((is_kept & ~is_substituted)[slot_variables].astype(float))
    for _ in range(_MAX_SUBSTITUTIONS):
        weights = csr_array(substitution @ weights)
        if not is_substituted[find_weighted_variables(network, weights)].any():
            break
    weights.eliminate_zeros()
    return totals._replace(weights=weights, constants=constants)
