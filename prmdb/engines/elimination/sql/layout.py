"""The layout of each step in SQL, and the buckets from which its messages come."""

import math
from typing import NamedTuple

import numpy as np

from prmdb.arrays import IntArray, concat_ints, expand_segments, factorize_rows, iter_group_indices
from prmdb.engines.elimination.numpy_executor import compute_cell_indices
from prmdb.engines.elimination.plan import EliminationPlan, EliminationStep
from prmdb.engines.elimination.sql.cost import choose_wide_steps
from prmdb.tuning import get_tuning

# The inputs of a step with columns are loaded at the size of their buckets. A hub can have more than this in total.
MAX_WIDE_INPUT_CELLS = 2**23
# The total cells of the buckets of one step, and the memory of the arrays from which its inputs are loaded.
MAX_SQL_STEP_CELLS, STEP_LOAD_BYTES = 2**21, 16 * MAX_WIDE_INPUT_CELLS
# Equal buckets are computed once in a step with at least so many buckets, if they have at most so many inputs.
_MIN_COMPARED_BUCKETS, _MAX_COMPARED_INPUTS = 1000, 8


class StepLayout(NamedTuple):
    """One step as SQL executes it. The id of a bucket is the address of the first cell of its message.

    Attributes:
        is_wide: Whether its tables have a column for each cell. Otherwise they have a row for each cell.
        factor_inputs: The indices of the inputs of `step` that are factors.
        message_inputs: The indices of the other inputs, by the index of the step that sends them.
        receivers: The indices of the steps that read this step's messages.
    """

    step: EliminationStep
    is_wide: bool
    factor_inputs: IntArray
    message_inputs: dict[int, IntArray]
    receivers: list[int]

    @property
    def bucket_count(self) -> int:
        return self.step.variables.shape[1]

    @property
    def message_size(self) -> int:
        return math.prod(self.step.shape[1:])

    def get_bucket_ids(self, inputs: IntArray | slice) -> IntArray:
        return self.step.message_offset + self.step.buckets[inputs]

    def compute_addresses(self, inputs: IntArray) -> IntArray:
        """Return the addresses at which `inputs` are read, with a row for each cell and a column for each input."""
        return compute_cell_indices(self.step.shape, self.step.offsets[inputs], self.step.strides[:, inputs])

    def compute_message_cells(self, inputs: IntArray, sender: StepLayout) -> IntArray:
        """Return the cell of each message in `inputs` that each cell of its bucket reads, as `compute_addresses`."""
        strides = self.step.strides[:, inputs] // sender.bucket_count
        return compute_cell_indices(self.step.shape, np.zeros(len(inputs), np.int64), strides)

    def compute_reading_cells(self, inputs: IntArray, sender: StepLayout) -> IntArray:
        """Invert `compute_message_cells`. Row i has the cells that read cell i of a message, for each of `inputs`."""
        representatives, patterns = factorize_rows(list(self.step.strides[:, inputs]), len(inputs))
        readers = np.argsort(self.compute_message_cells(inputs[representatives], sender), axis=0)
        return readers.take(patterns, axis=1).reshape(sender.message_size, -1)

    def find_equal_buckets(self, offsets: IntArray) -> IntArray | None:
        """Return the index of one bucket with the same inputs as each, or None if few buckets are equal.

        Args:
            offsets: The offset of each input, which is the same for messages that are known to be equal.
        """
        step, bucket_count = self.step, self.bucket_count
        if bucket_count < _MIN_COMPARED_BUCKETS:
            return None
        input_counts = np.bincount(step.buckets, minlength=bucket_count)
        positions = expand_segments(input_counts)[1]
        is_compared = positions < _MAX_COMPARED_INPUTS
        keys = np.full((min(int(input_counts.max()), _MAX_COMPARED_INPUTS) + 1, bucket_count), -1)
        patterns = factorize_rows([offsets, *step.strides], len(offsets))[1]
        keys[positions[is_compared], step.buckets[is_compared]] = patterns[is_compared]
        keys[-1] = np.where(input_counts > _MAX_COMPARED_INPUTS, np.arange(bucket_count), -1)
        representatives, codes = factorize_rows(list(keys), bucket_count)
        return representatives[codes] if 2 * len(representatives) <= bucket_count else None


def lay_out_steps(plan: EliminationPlan) -> list[StepLayout]:
    """Return the layout of each step of `plan`. A step has a row for each cell if one of its senders has."""
    layouts: list[StepLayout] = []
    message_offsets = concat_ints([step.message_offset for step in plan.steps])
    for step in plan.steps:
        is_message = step.inputs >= plan.factor_count
        inputs = np.flatnonzero(is_message)
        senders = np.searchsorted(message_offsets, step.offsets[inputs], side="right") - 1
        message_inputs = {int(senders[group[0]]): inputs[group] for group in iter_group_indices(senders)}
        for sender in message_inputs:
            layouts[sender].receivers.append(len(layouts))
        is_wide = (
            step.substitution is None
            and (cell_count := math.prod(step.shape)) <= get_tuning().max_sql_bucket_columns
            and cell_count * len(step.inputs) <= MAX_WIDE_INPUT_CELLS
            and all(layouts[sender].is_wide for sender in message_inputs)
        )
        layouts.append(StepLayout(step, is_wide, np.flatnonzero(~is_message), message_inputs, []))
    bucket_cells = concat_ints([math.prod(step.shape) for step in plan.steps])
    input_cells = bucket_cells * concat_ints([len(step.inputs) for step in plan.steps])
    is_wide_by_step, _ = choose_wide_steps(
        bucket_cells, input_cells, np.array([layout.is_wide for layout in layouts], bool)
    )
    return [layout._replace(is_wide=is_wide) for layout, is_wide in zip(layouts, is_wide_by_step.tolist(), strict=True)]
