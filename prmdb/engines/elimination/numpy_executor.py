"""Bucket elimination in NumPy: a forward pass for the messages, and a backward pass for all marginals."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from prmdb.arrays import (
    FloatArray,
    IntArray,
    compute_offsets,
    concat_ints,
    factorize_rows,
    iter_group_indices,
    mark_run_starts,
)
from prmdb.budget import check_deadline
from prmdb.engines.elimination.plan import EliminationPlan, EliminationStep, compute_batch_size
from prmdb.tuning import get_tuning

# A bucket with more cells than this is processed in slices of about this size, which fit in the CPU cache.
_SLICE_CELLS = 2**15
# From this many inputs per bucket, same-scope inputs are combined before they are broadcast to the whole bucket.
_MIN_INPUTS_TO_GROUP = 8
# Up to this many value indices, one matrix product is faster than a pass for each axis.
_MAX_GRID_CELLS = 2**10
_PER_INPUT_FIELDS = ("buckets", "offsets", "strides", "inputs")


class ForwardPass(NamedTuple):
    """The result of the forward pass.

    Attributes:
        values: The factor tables followed by the messages, in log space. Each message is normalized to a maximum of 0.
        conditionals: For each step, P(variable | neighbors). Identical buckets share one table, and a substitution has
            a table of ones; both are read-only views.
        log_scale: The sum of the maxima that were subtracted from the messages.
        zero_mass_variables: The variables whose messages are zero everywhere.
    """

    values: FloatArray
    conditionals: list[FloatArray]
    log_scale: float
    zero_mass_variables: IntArray


@lru_cache(256)
def _make_state_grid(shape: tuple[int, ...]) -> IntArray:
    """Return the state of each axis (column) in each cell of `shape` (row)."""
    cell_count = math.prod(shape)
    return np.arange(cell_count)[:, None] // (cell_count // np.cumprod(shape)) % shape


def compute_cell_indices(shape: tuple[int, ...], offsets: IntArray, strides: IntArray) -> IntArray:
    """Return the value indices of strided inputs, with one row per cell of `shape` and one column per input."""
    if len(shape) > 2 and len(offsets) * math.prod(shape) <= _MAX_GRID_CELLS:
        return _make_state_grid(shape) @ strides + offsets
    indices = offsets[None]
    for axis in reversed(range(len(shape))):
        if shape[axis] > 1:
            axis_offsets = np.multiply.outer(np.arange(shape[axis]), strides[axis])
            indices = (axis_offsets[:, None] + indices).reshape(shape[axis] * len(indices), len(offsets))
    return indices


def get_substituted_states(step: EliminationStep, values: FloatArray) -> IntArray | None:
    """Return the substituted variable's state (or -1) in each cell of each bucket, or None if `step` does not
    substitute.
    """
    return (
        None
        if step.substitution is None
        else values[compute_cell_indices(step.shape, *step.substitution)].astype(np.int64)
    )


def _select_inputs(step: EliminationStep, selection: IntArray | slice) -> EliminationStep:
    """Return `step` with only the inputs in `selection`."""
    return step._replace(**{name: getattr(step, name)[..., selection] for name in _PER_INPUT_FIELDS})


def _split_same_scope_inputs(step: EliminationStep) -> tuple[EliminationStep, list[EliminationStep]]:
    """Split off the large groups of inputs over one subset of the axes, such as the messages from a hub's children.

    Returns `step` without those inputs, and one step per group that spans only the group's axes.
    """
    input_count, cell_count, min_input_count = (
        len(step.inputs),
        math.prod(step.shape),
        _MIN_INPUTS_TO_GROUP * step.variables.shape[1],
    )
    if input_count < min_input_count or input_count * cell_count < _SLICE_CELLS:
        return step, []
    uses_axis = step.strides != 0
    # A substituted variable depends on every axis.
    uses_axis |= uses_axis[0] & (step.substitution is not None)
    is_kept, same_scope_steps = np.ones(input_count, bool), []
    for group in iter_group_indices(factorize_rows(list(uses_axis.astype(np.int64)), input_count)[1]):
        shape = tuple(np.where(uses_axis[:, group[0]], step.shape, 1).tolist())
        if 2 * len(group) >= min_input_count and math.prod(shape) < cell_count:
            is_kept[group] = False
            same_scope_steps.append(_select_inputs(step, group)._replace(shape=shape, substitution=None))
    return _select_inputs(step, np.flatnonzero(is_kept)), same_scope_steps


def _split_inputs(step: EliminationStep) -> list[slice]:
    """Return batches of the inputs of `step`, with one input of each bucket if possible, as those need no reduction."""
    batch_size, bucket_count, input_count = compute_batch_size(step.shape), step.variables.shape[1], len(step.inputs)
    if batch_size // 4 < bucket_count <= batch_size:
        inputs_per_bucket = input_count // bucket_count
        if np.array_equal(step.buckets, np.arange(bucket_count).repeat(inputs_per_bucket)):
            return [slice(start, None, inputs_per_bucket) for start in range(inputs_per_bucket)]
    return [slice(start, start + batch_size) for start in range(0, input_count, batch_size)]


def _iter_input_indices(step: EliminationStep, states: IntArray | None) -> Iterator[tuple[IntArray, IntArray]]:
    """Yield the buckets and the value indices of the inputs of `step`, in batches."""
    for batch in _split_inputs(step):
        indices = compute_cell_indices(step.shape, step.offsets[batch], step.strides[:, batch])
        if states is not None:
            indices = indices + np.maximum(_take_columns(states, step.buckets[batch]), 0) * step.strides[0, batch]
        yield step.buckets[batch], indices


def _take_columns(table: np.ndarray, buckets: IntArray) -> np.ndarray:
    return table if table.shape[1] == 1 else table.take(buckets, axis=1)


def _is_wide(step: EliminationStep) -> bool:
    return step.variables.shape[1] == 1 and step.substitution is None and math.prod(step.shape) > _SLICE_CELLS


class _SlicedBucket:
    """A view of a wide bucket with shape (states, slices, cells per slice).

    An input's value index is the start of the slice plus an index within the slice. The indices of all cells are
    therefore never materialized, which would take longer than reading the values.
    """

    def __init__(self, step: EliminationStep) -> None:
        shape, axis_count = step.shape, len(step.shape)
        split_axis = next(
            (axis for axis in range(1, axis_count) if shape[0] * math.prod(shape[axis:]) <= _SLICE_CELLS),
            max(axis_count - 1, 1),
        )
        self._inner = (shape[0], *shape[split_axis:]), np.vstack([step.strides[:1], step.strides[split_axis:]])
        self.shape = (shape[0], math.prod(shape[1:split_axis]), math.prod(shape[split_axis:]))
        self.starts = compute_cell_indices(shape[1:split_axis], step.offsets, step.strides[1:split_axis])
        self.outer_axis_counts, self.inner_axis_counts = (
            np.count_nonzero(strides, 0) for strides in np.split(step.strides[1:], [split_axis - 1])
        )

    def get_inner_indices(self, input_index: int) -> IntArray:
        """Return one input's value indices relative to a slice's start, with one row per state of the eliminated
        variable.
        """
        shape, strides = self._inner
        return compute_cell_indices(shape, np.zeros(1, np.int64), strides[:, input_index : input_index + 1]).reshape(
            shape[0], -1
        )


def _sum_sliced_inputs(step: EliminationStep, values: FloatArray) -> FloatArray:
    """Sum the inputs of a wide bucket slice by slice.

    Inputs that are equal in all slices, or constant within each slice, are summed beforehand.
    """
    slices = _SlicedBucket(step)
    (state_count, slice_count, cell_count), starts = slices.shape, slices.starts
    inner_sum, outer_sum, mixed_inputs = (
        np.zeros((state_count, cell_count)),
        np.zeros((state_count, slice_count, 1)),
        [],
    )
    for input_index in range(len(step.inputs)):
        if not slices.inner_axis_counts[input_index]:
            outer_sum[..., 0] += values.take(
                np.add.outer(step.strides[0, input_index] * np.arange(state_count), starts[:, input_index])
            )
        elif not slices.outer_axis_counts[input_index]:
            inner_sum += values[starts[0, input_index] :].take(slices.get_inner_indices(input_index))
        else:
            mixed_inputs.append((input_index, slices.get_inner_indices(input_index)))
    tables = np.empty(slices.shape)
    for slice_index in range(slice_count):
        table = np.add(inner_sum, outer_sum[:, slice_index], out=tables[:, slice_index])
        for input_index, indices in mixed_inputs:
            table += values[starts[slice_index, input_index] :].take(indices)
    return tables.reshape(-1, 1)


def _deduplicate_buckets(step: EliminationStep) -> EliminationStep:
    """Return `step` reduced to its first bucket if all its buckets are identical and large, and otherwise unchanged."""
    bucket_count = step.variables.shape[1]
    if bucket_count == 1 or step.substitution or math.prod(step.shape) < get_tuning().min_shared_bucket_cells:
        return step
    inputs_per_bucket, addresses = len(step.inputs) // bucket_count, np.vstack([step.offsets, step.strides])
    if not np.array_equal(step.buckets, np.arange(bucket_count).repeat(inputs_per_bucket)):
        return step
    if not np.array_equal(addresses, np.tile(addresses[:, :inputs_per_bucket], bucket_count)):
        return step
    return _select_inputs(step, slice(inputs_per_bucket))._replace(variables=step.variables[:, :1])


def _broadcast_to_buckets(step: EliminationStep, tables: FloatArray) -> FloatArray:
    """Broadcast the last axis of deduplicated `tables` to all buckets of `step`."""
    bucket_count = step.variables.shape[1]
    return tables if tables.shape[-1] == bucket_count else np.broadcast_to(tables, (*tables.shape[:-1], bucket_count))


def sum_bucket_inputs(step: EliminationStep, values: FloatArray, states: IntArray | None) -> FloatArray:
    """Return the sum of each bucket's inputs, with one row per cell and one column per bucket. It may be read-only."""
    return _broadcast_to_buckets(step, _sum_inputs(_deduplicate_buckets(step), values, states))


def _sum_inputs(step: EliminationStep, values: FloatArray, states: IntArray | None) -> FloatArray:
    if shared := step.shared_inputs:
        return np.ascontiguousarray((shared.counts @ values.take(shared.indices)).T)
    step, same_scope_steps = _split_same_scope_inputs(step)
    tables = _sum_sliced_inputs(step, values) if _is_wide(step) else _sum_batched_inputs(step, values, states)
    for same_scope_step in same_scope_steps:
        by_axis = tables.reshape(*step.shape, -1)
        by_axis += _sum_inputs(same_scope_step, values, None).reshape(*same_scope_step.shape, -1)
    return tables


def _sum_batched_inputs(step: EliminationStep, values: FloatArray, states: IntArray | None) -> FloatArray:
    tables = np.zeros((math.prod(step.shape), step.variables.shape[1]))
    for buckets, indices in _iter_input_indices(step, states):
        input_values, starts = values.take(indices), np.flatnonzero(mark_run_starts(buckets))
        summed = input_values if len(starts) == len(buckets) else np.add.reduceat(input_values, starts, axis=1)
        is_contiguous = buckets[-1] - buckets[0] + 1 == len(starts)
        tables[:, slice(buckets[0], buckets[-1] + 1) if is_contiguous else buckets[starts]] += summed
    return tables


def sum_out(tables: FloatArray, out: FloatArray | None = None) -> FloatArray:
    """Return the log-sum-exp of `tables` over the first axis.

    `tables` is overwritten with the conditional probabilities, which are 0 where the message has probability 0.
    """
    if tables.ndim > 1 and tables.shape[1] > 1 and tables.size > 4 * _SLICE_CELLS:
        messages = np.empty(tables.shape[1:]) if out is None else out
        batch_size = max(_SLICE_CELLS * tables.shape[1] // tables.size, 1)
        for batch_start in range(0, len(messages), batch_size):
            sum_out(tables[:, batch_start : batch_start + batch_size], messages[batch_start : batch_start + batch_size])
        return messages
    maxima = tables.max(axis=0)
    maxima[maxima == -np.inf] = 0
    tables -= maxima
    totals = np.exp(tables, out=tables).sum(axis=0)
    tables /= np.maximum(totals, 1)
    with np.errstate(divide="ignore"):
        return np.add(np.log(totals), maxima, out=out)


def normalize_messages(messages: FloatArray, out: FloatArray | None = None) -> tuple[FloatArray, FloatArray]:
    """Subtract each log message's maximum, and return the normalized `messages` and the maxima."""
    maxima = messages.max(axis=0)
    return np.subtract(messages, np.where(maxima == -np.inf, 0, maxima), out=out), maxima


def run_forward_step(step: EliminationStep, values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Write the messages of `step` to `values`. Return its conditionals, and each message's former maximum."""
    states = get_substituted_states(step, values)
    summed = _sum_inputs(_deduplicate_buckets(step), values, states)
    shape = (math.prod(step.shape[1:]), step.variables.shape[1])
    message = values[step.message_offset : step.message_offset + math.prod(shape)].reshape(shape)
    if states is None:
        conditional = _broadcast_to_buckets(step, summed := summed.reshape(step.shape[0], shape[0], -1))
        summed = sum_out(summed, message)
    else:
        conditional = np.broadcast_to(1.0, (1, *shape))
        summed[states < 0] = -np.inf
    return conditional, normalize_messages(summed, message)[1]


def run_forward_pass(
    plan: EliminationPlan, tables: FloatArray, progress: Callable[[float], None] = lambda fraction: None
) -> ForwardPass:
    """Execute the steps of `plan` on the factor `tables`. `progress` receives the completed fraction."""
    values = np.empty(plan.value_count)
    values[: len(tables)] = tables
    conditionals, log_scale, zero_mass_variables = [], 0.0, []
    for step_index, step in enumerate(plan.steps):
        check_deadline("eliminating variables")
        conditional, maxima = run_forward_step(step, values)
        conditionals.append(conditional)
        log_scale += (maxima if step.multiplicities is None else maxima * step.multiplicities).sum()
        zero_mass_variables.append(step.variables[0, maxima == -np.inf])
        progress(step_index / len(plan.steps))
    return ForwardPass(values, conditionals, log_scale, concat_ints(*zero_mass_variables))


def compute_log_evidence(plan: EliminationPlan, forward_pass: ForwardPass) -> float:
    """Return the log probability of the evidence. `plan` must eliminate every variable."""
    return float(forward_pass.log_scale + forward_pass.values[plan.residual.offsets].sum())


def _distribute_sliced_joint(
    step: EliminationStep, tables: FloatArray, neighbor_joint: FloatArray | None, joints: FloatArray
) -> FloatArray:
    """Accumulate a wide bucket's joint into the `joints` of its inputs, and return the eliminated variable's marginal.

    The bucket's joint is `tables`, multiplied by `neighbor_joint` if that is given.
    """
    slices = _SlicedBucket(step)
    tables, marginal = tables.reshape(slices.shape), np.zeros(slices.shape[0])
    indices = [slices.get_inner_indices(input_index).ravel() for input_index in range(len(step.inputs))]
    for slice_index, starts in enumerate(slices.starts.tolist()):
        joint = tables[:, slice_index] * (
            1 if neighbor_joint is None else neighbor_joint.reshape(slices.shape[1:])[slice_index]
        )
        marginal += joint.sum(axis=1)
        for start, inner_indices in zip(starts, indices, strict=True):
            np.add.at(joints[start:], inner_indices, joint.ravel())
    return marginal


def distribute_joint(
    step: EliminationStep,
    joint: FloatArray,
    values: FloatArray,
    inputs: IntArray,
    joints: FloatArray,
    marginals: FloatArray,
    starts: IntArray,
) -> None:
    """Marginalize each bucket's `joint` onto its eliminated variable and onto the selected `inputs`.

    The variables' marginals are written to `marginals` at the offsets `starts`, and the inputs' joints are added to
    `joints`.
    """
    states = get_substituted_states(step, values)
    if states is None:
        marginals[starts + np.arange(len(joint))[:, None]] = joint.sum(axis=1)
    else:
        np.add.at(marginals, (starts + np.maximum(states, 0)).ravel(), joint.ravel())
    _accumulate_input_joints(_select_inputs(step, inputs), joint, states, joints)


def _accumulate_input_joints(
    step: EliminationStep, joint: FloatArray, states: IntArray | None, joints: FloatArray
) -> None:
    step, same_scope_steps = _split_same_scope_inputs(step)
    for same_scope_step in same_scope_steps:
        unused_axes = tuple(axis for axis, size in enumerate(same_scope_step.shape) if size == 1)
        _accumulate_input_joints(
            same_scope_step, joint.reshape(*step.shape, -1).sum(axis=unused_axes, keepdims=True), None, joints
        )
    if _is_wide(step):
        _distribute_sliced_joint(step, joint, None, joints)
        return
    cells = joint.reshape(-1, joint.shape[-1])
    for buckets, indices in _iter_input_indices(step, states):
        np.add.at(joints, indices.ravel(), np.broadcast_to(_take_columns(cells, buckets), indices.shape).ravel())


def compute_expected_counts(plan: EliminationPlan, forward_pass: ForwardPass) -> FloatArray:
    """Return the expected count of each value, by a backward pass that adds each bucket's joint to all its inputs.

    `plan` must eliminate every variable.
    """
    joints = np.bincount(plan.residual.offsets, minlength=plan.value_count).astype(float)
    for step, conditional in zip(reversed(plan.steps), reversed(forward_pass.conditionals), strict=True):
        joint = conditional * joints[step.message_offset :][: conditional[0].size].reshape(conditional.shape[1:])
        if shared := step.shared_inputs:
            np.add.at(joints, shared.indices.ravel(), (shared.counts.T @ joint.reshape(-1, joint.shape[-1]).T).ravel())
        else:
            _accumulate_input_joints(step, joint, get_substituted_states(step, forward_pass.values), joints)
    return joints


def compute_log_marginals(plan: EliminationPlan, forward_pass: ForwardPass) -> FloatArray:
    """Return the logs of the marginals, concatenated by variable id, by a slower backward pass that cannot underflow.

    `plan` must eliminate every variable.
    """
    values, starts = forward_pass.values, compute_offsets(plan.residual.cardinalities)
    log_marginals, log_joints = np.full(starts[-1], -np.inf), np.full(plan.value_count, -np.inf)
    log_joints[plan.residual.offsets] = 0
    for step in reversed(plan.steps):
        check_deadline("computing marginals")
        states, bucket_count = get_substituted_states(step, values), step.variables.shape[1]
        tables = sum_bucket_inputs(step, values, states).reshape(step.shape[0], -1, bucket_count)
        totals = np.logaddexp.reduce(tables, axis=0)
        neighbor_joint = log_joints[step.message_offset :][: totals.size].reshape(totals.shape)
        joint = (tables - np.where(totals == -np.inf, 0, totals) + neighbor_joint).reshape(-1, bucket_count)
        own_states = np.arange(step.shape[0]).repeat(len(totals))[:, None] if states is None else states.clip(0)
        np.logaddexp.at(log_marginals, starts[step.variables[0]] + own_states, joint)
        message_step = _select_inputs(step, np.flatnonzero(step.inputs >= plan.factor_count))
        for buckets, indices in _iter_input_indices(message_step, states):
            np.logaddexp.at(log_joints, indices, _take_columns(joint, buckets))
    return log_marginals


def run_backward_step(
    plan: EliminationPlan,
    step: EliminationStep,
    conditional: FloatArray,
    values: FloatArray,
    joints: FloatArray,
    marginals: FloatArray,
    starts: IntArray,
) -> None:
    """Write the marginals of the variables of `step` at their `starts`, and add to the `joints` of its messages."""
    neighbor_joint = joints[step.message_offset : step.message_offset + conditional[0].size].reshape(
        conditional.shape[1:]
    )
    message_inputs, marginal_offsets = np.flatnonzero(step.inputs >= plan.factor_count), starts[step.variables[0]]
    if _is_wide(step) and len(message_inputs) < 4 * _MIN_INPUTS_TO_GROUP:
        marginals[marginal_offsets[0] :][: step.shape[0]] = _distribute_sliced_joint(
            _select_inputs(step, message_inputs), conditional, neighbor_joint, joints
        )
    elif step.substitution is None and not conditional.strides[2] and not len(message_inputs):
        marginals[marginal_offsets + np.arange(step.shape[0])[:, None]] = conditional[..., 0] @ neighbor_joint
    else:
        distribute_joint(
            step,
            conditional * neighbor_joint,
            values,
            message_inputs,
            joints,
            marginals,
            marginal_offsets,
        )


def run_backward_pass(
    plan: EliminationPlan,
    forward_pass: ForwardPass,
    cardinalities: IntArray,
    progress: Callable[[float], None] = lambda fraction: None,
    joints: FloatArray | None = None,
) -> FloatArray:
    """Return the marginals of the eliminated variables, concatenated by variable id. Other variables have zeros.

    Args:
        joints: An output array of `plan.value_count` zeros. It receives the joint distribution of each bucket's
            neighbors, in the same layout as the bucket's message. If `plan` leaves variables, it must already hold the
            joint distribution of each residual message over them.
    """
    starts = compute_offsets(cardinalities)
    marginals = np.zeros(starts[-1])
    joints = np.zeros(plan.value_count) if joints is None else joints
    joints[np.delete(plan.residual.offsets, plan.residual.factors)] = 1
    for step_index in reversed(range(len(plan.steps))):
        check_deadline("computing marginals")
        step, conditional = plan.steps[step_index], forward_pass.conditionals[step_index]
        run_backward_step(plan, step, conditional, forward_pass.values, joints, marginals, starts)
        progress(1 - step_index / len(plan.steps))
    return marginals
