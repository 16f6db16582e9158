"""The Numba kernel that evaluates linear totals in sampled worlds."""

from typing import NamedTuple

import numpy as np

from prmdb.arrays import FloatArray, IntArray
from prmdb.engines.jit.decorators import jit_entry_point


class TermArrays(NamedTuple):
    """The weighted variables. A leaf is drawn here given its parents, and any other variable is read from the worlds.

    Attributes:
        state_rows: The row of each variable in the worlds' states, or -1 for a leaf.
        multiplicities: The number of interchangeable leaves that each one stands for.
        offsets: The offset of each leaf's CPD in `probabilities`.
        edge_starts: The offset of each variable's unobserved parents in `parent_rows` and `strides`.
        slot_starts: The offset of each variable's states in `entry_starts`, followed by their total number.
        entry_starts: The offset of each slot's weights in `total_ids` and `weights`.
    """

    state_rows: IntArray
    multiplicities: IntArray
    offsets: IntArray
    edge_starts: IntArray
    parent_rows: IntArray
    strides: IntArray
    probabilities: FloatArray
    slot_starts: IntArray
    entry_starts: IntArray
    total_ids: IntArray
    weights: FloatArray


@jit_entry_point
def accumulate_totals(
    terms: TermArrays,
    first: int,
    last: int,
    states: np.ndarray,
    generator: np.random.Generator,
    draws: FloatArray,
    expectations: FloatArray,
) -> None:
    """Add the terms `first` to `last` to each total's `draws`, and to its `expectations` given the worlds' `states`.

    All three arrays have a column for each world.
    """
    world_count = states.shape[1]
    cells, remaining_counts = np.zeros(world_count, np.int64), np.zeros(world_count, np.int64)
    counts, expected_counts = np.zeros(world_count), np.zeros(world_count)
    uniforms, remaining_masses = np.zeros(world_count), np.zeros(world_count)
    probabilities = terms.probabilities
    for index in range(first, last):
        state_row, multiplicity = terms.state_rows[index], terms.multiplicities[index]
        cells[:], remaining_counts[:], remaining_masses[:] = terms.offsets[index], multiplicity, 1.0
        for edge in range(terms.edge_starts[index], terms.edge_starts[index + 1]):
            parent_states, stride = states[terms.parent_rows[edge]], terms.strides[edge]
            for world in range(world_count):
                cells[world] += stride * parent_states[world]
        if state_row < 0 and multiplicity == 1:
            for world in range(world_count):
                uniforms[world] = generator.random()
        for state in range(terms.slot_starts[index + 1] - terms.slot_starts[index]):
            if state_row >= 0:
                for world in range(world_count):
                    counts[world] = expected_counts[world] = states[state_row, world] == state
            elif multiplicity == 1:
                for world in range(world_count):
                    expected_counts[world] = probability = probabilities[cells[world] + state]
                    counts[world] = (uniforms[world] >= 0) & (uniforms[world] < probability)
                    uniforms[world] -= probability
            else:
                # A multinomial draw, as a sequence of binomial draws.
                for world in range(world_count):
                    probability = probabilities[cells[world] + state]
                    fraction = min(probability / max(remaining_masses[world], 1e-300), 1.0)
                    count = generator.binomial(remaining_counts[world], fraction)
                    counts[world], expected_counts[world] = count, multiplicity * probability
                    remaining_counts[world] -= count
                    remaining_masses[world] -= probability
            slot = terms.slot_starts[index] + state
            for entry in range(terms.entry_starts[slot], terms.entry_starts[slot + 1]):
                weight = terms.weights[entry]
                total_draws, total_expectations = draws[terms.total_ids[entry]], expectations[terms.total_ids[entry]]
                for world in range(world_count):
                    total_draws[world] += weight * counts[world]
                    total_expectations[world] += weight * expected_counts[world]
