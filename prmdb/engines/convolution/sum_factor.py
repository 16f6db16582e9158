"""The factor over a long sum and its context, computed from the messages of its blocks."""

import numpy as np

from prmdb.arrays import BoolArray, FloatArray, IntArray, compute_offsets, concat_ints, expand_segments, sum_by_index
from prmdb.engines.convolution.blocks import LongSum, get_state_codes
from prmdb.engines.convolution.product_tree import TermLayout
from prmdb.engines.convolution.tilting import TiltedSum
from prmdb.engines.elimination.numpy_executor import compute_cell_indices
from prmdb.ground.factor_graph import FactorGraph
from prmdb.ground.network import GroundNetwork

# Totals are resolved until each of the others has less posterior probability than this.
_MIN_POSTERIOR = 1e-300


class SumFactor:
    """The factor of `long_sum`. Its arrays have a row for each state of the context, and a column for each of the sum.

    Args:
        messages: The factors that remain of the sum's blocks, each over one block variable and some of the context.
        message_blocks: The block variable of each of `messages`.
        values: The value array in which `messages` are stored.
    """

    def __init__(
        self,
        network: GroundNetwork,
        long_sum: LongSum,
        messages: FactorGraph,
        message_blocks: IntArray,
        values: FloatArray,
    ) -> None:
        block_sizes, message_count = network.cardinalities[long_sum.blocks], len(message_blocks)
        layout = TermLayout(expand_segments(block_sizes)[0], get_state_codes(network, long_sum.blocks))
        # Block variables have the highest ids, so they get the axis after those of the context.
        axes, context_shape = (
            np.searchsorted(long_sum.context, messages.variables),
            tuple(network.cardinalities[long_sum.context].tolist()),
        )
        strides = sum_by_index(
            axes * message_count + messages.factors, messages.strides, (len(context_shape) + 1) * message_count
        ).reshape(-1, message_count)
        block_indices = np.searchsorted(long_sum.blocks, message_blocks)
        message_ids, states = expand_segments(block_sizes[block_indices])
        self._elements = compute_offsets(block_sizes)[block_indices[message_ids]] + states
        self._addresses = compute_cell_indices(
            context_shape, messages.offsets[message_ids] + states * strides[-1, message_ids], strides[:, message_ids]
        )

        self._totals = get_state_codes(network, concat_ints(long_sum.variable))
        self._total_count, observed_state = int(self._totals[-1]) + 1, network.observed[long_sum.variable]
        self._sums = [
            TiltedSum(layout, sum_by_index(self._elements, values[addresses], len(layout.values)), self._total_count)
            for addresses in self._addresses
        ]
        for tilted_sum in self._sums:
            tilted_sum.resolve_totals(None if observed_state < 0 else int(self._totals[observed_state]))

    def get_log_table(self) -> FloatArray:
        """Return the log weight of each cell, which is an upper bound where the cell is not resolved."""
        return np.array([tilted_sum.log_totals[self._totals] for tilted_sum in self._sums])

    def get_resolved_mask(self) -> BoolArray:
        return np.array([tilted_sum.is_resolved[self._totals] for tilted_sum in self._sums])

    def refine_table(self, posteriors: FloatArray) -> bool:
        """Resolve each context's uncovered total with the highest of `posteriors`. Return whether there was any."""
        is_refined = False
        for tilted_sum, row in zip(self._sums, posteriors.reshape(len(self._sums), -1), strict=True):
            uncovered = row * ~tilted_sum.is_covered[self._totals]
            if uncovered.max() >= _MIN_POSTERIOR:
                tilted_sum.resolve_totals(int(self._totals[uncovered.argmax()]))
                is_refined = True
        return is_refined

    def distribute_posteriors(self, posteriors: FloatArray, joints: FloatArray) -> None:
        """Add the posterior of each cell of the messages to `joints`, given the `posteriors` of the factor's cells."""
        rows = posteriors.reshape(len(self._sums), -1)
        for tilted_sum, row, addresses in zip(self._sums, rows, self._addresses, strict=True):
            term_posteriors = tilted_sum.compute_term_posteriors(sum_by_index(self._totals, row, self._total_count))
            np.add.at(joints, addresses, term_posteriors[self._elements])
