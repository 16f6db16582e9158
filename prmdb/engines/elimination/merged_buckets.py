"""Merges the identical buckets of an elimination plan, so that a step of EM costs time for each distinct one only.

Buckets are identical if they read the same table cells and the messages of identical buckets, whatever values the
tables hold. Expected counts are linear in the joint of a bucket's neighbors, so a merged bucket receives the sum of
those joints. The marginals of single variables cannot be computed from a merged plan.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
lazy from scipy.sparse import csr_array

from prmdb.arrays import (
    IntArray,
    combine_hashes,
    compute_offsets,
    concat_ints,
    concat_ranges,
    factorize_keys,
    factorize_rows,
    sum_by_index,
)
from prmdb.budget import check_deadline
from prmdb.engines.elimination.numpy_executor import compute_cell_indices
from prmdb.engines.elimination.plan import (
    MAX_STEP_CELLS,
    EliminationPlan,
    EliminationStep,
    SharedInputs,
    compute_batch_size,
)

# From this many input cells in a step, and this many uses of each distinct input, a sparse product sums them faster.
MIN_SHARED_INPUT_CELLS, _MIN_INPUT_USES = 2**17, 4


def merge_identical_buckets(plan: EliminationPlan) -> EliminationPlan:
    """Return a plan with the evidence probability and the expected counts of `plan`, which leaves no variable."""
    return _BucketMerger(plan).build_plan()


class _BucketMerger:
    """Tracks where each input of `plan`, by input id, is in the merged plan."""

    def __init__(self, plan: EliminationPlan) -> None:
        self._plan, self._value_count = plan, plan.first_message_offset
        bucket_counts = concat_ints([step.variables.shape[1] for step in plan.steps])
        # A message's strides are multiples of the number of buckets in its step.
        self._old_scales = concat_ints(np.ones(plan.factor_count), bucket_counts.repeat(bucket_counts))
        self._new_scales, self._new_offsets = np.ones_like(self._old_scales), np.zeros_like(self._old_scales)
        self._old_message_offsets = concat_ranges(
            concat_ints([step.message_offset for step in plan.steps]), bucket_counts
        )

    def build_plan(self) -> EliminationPlan:
        plan, steps, first_id = self._plan, list[EliminationStep](), self._plan.factor_count
        for group in _group_independent_steps(plan):
            check_deadline("planning the elimination")
            step = self._redirect_inputs(_concat_steps(group))
            steps += self._merge_step(step, first_id)
            first_id += step.variables.shape[1]
        offsets = plan.residual.offsets.copy()
        is_message = offsets >= plan.first_message_offset
        message_indices = np.searchsorted(self._old_message_offsets, offsets[is_message])
        offsets[is_message] = self._new_offsets[plan.factor_count + message_indices]
        residual = plan.residual._replace(offsets=offsets)
        return plan._replace(steps=tuple(steps), value_count=self._value_count, residual=residual)

    def _redirect_inputs(self, step: EliminationStep) -> EliminationStep:
        """Return `step` with its inputs' addresses in the merged plan."""
        inputs = step.inputs
        return step._replace(
            offsets=np.where(inputs < self._plan.factor_count, step.offsets, self._new_offsets[inputs]),
            strides=step.strides // self._old_scales[inputs] * self._new_scales[inputs],
        )

    def _merge_step(self, step: EliminationStep, first_id: int) -> list[EliminationStep]:
        """Return the steps for the distinct buckets of `step`, whose first message has the input id `first_id`."""
        bucket_count = step.variables.shape[1]
        input_offsets = compute_offsets(np.bincount(step.buckets, None, bucket_count))
        # The original order keeps the reads of the tables and the messages close together.
        representatives, codes = factorize_keys(_find_identical_buckets(step, input_offsets))
        multiplicities = np.bincount(codes)
        steps, batch_size, offsets, scales = [], compute_batch_size(step.shape), [], []
        for start in range(0, len(representatives), batch_size):
            buckets = representatives[start : start + batch_size]
            merged = _select_buckets(step, buckets, input_offsets)
            steps.append(
                merged._replace(
                    message_offset=self._value_count,
                    multiplicities=multiplicities[start : start + batch_size],
                    shared_inputs=_find_shared_inputs(merged),
                )
            )
            offsets.append(self._value_count + np.arange(len(buckets)))
            scales.append(np.full(len(buckets), len(buckets)))
            self._value_count += len(buckets) * math.prod(step.shape[1:])
        message_ids = slice(first_id, first_id + bucket_count)
        self._new_offsets[message_ids] = concat_ints(*offsets)[codes]
        self._new_scales[message_ids] = concat_ints(*scales)[codes]
        return steps


def _find_identical_buckets(step: EliminationStep, input_offsets: IntArray) -> IntArray:
    """Return, for each bucket of `step`, the index of a bucket that is identical to it, which may be itself.

    A hash of the inputs proposes that bucket, and a comparison verifies it, so a collision only prevents a merge.
    `input_offsets` has the index of each bucket's first input.
    """
    input_counts, input_columns = np.diff(input_offsets), (step.offsets, *step.strides)
    bucket_columns = (
        (input_counts, step.substitution[0], *step.substitution[1]) if step.substitution else (input_counts,)
    )
    input_hashes = combine_hashes(*input_columns)
    representatives, codes = factorize_keys(
        combine_hashes(sum_by_index(step.buckets, input_hashes, len(input_counts)), *bucket_columns)
    )
    indices, candidates = np.arange(len(codes)), representatives[codes]
    if len(representatives) == len(codes):
        return indices
    for column in bucket_columns:
        candidates = np.where(column == column[candidates], candidates, indices)
    # Identical buckets may list their inputs in different orders, so each bucket's are sorted by hash.
    order = np.argsort((step.buckets << 32) + (input_hashes >> np.uint64(32)).astype(np.int64))
    counterparts = order[concat_ranges(input_offsets[candidates], input_counts)]
    for column in input_columns:
        unequal_buckets = step.buckets[column[order] != column[counterparts]]
        candidates[unequal_buckets] = unequal_buckets
    return candidates


def _group_independent_steps(plan: EliminationPlan) -> Iterator[list[EliminationStep]]:
    """Yield the runs of consecutive steps that have one shape, and of which none reads another's messages."""
    group, group_first_id, next_id = list[EliminationStep](), plan.factor_count, plan.factor_count
    for step in plan.steps:
        if group and (
            (step.shape, step.substitution is None) != (group[0].shape, group[0].substitution is None)
            or (step.inputs >= group_first_id).any()
        ):
            yield group
            group, group_first_id = [], next_id
        group.append(step)
        next_id += step.variables.shape[1]
    if group:
        yield group


def _concat_steps(steps: Sequence[EliminationStep]) -> EliminationStep:
    if len(steps) == 1:
        return steps[0]
    first_buckets = compute_offsets(concat_ints([step.variables.shape[1] for step in steps]))[:-1]
    lookups = [step.substitution for step in steps if step.substitution]
    return steps[0]._replace(
        variables=np.hstack([step.variables for step in steps]),
        buckets=np.hstack([step.buckets + first for step, first in zip(steps, first_buckets, strict=True)]),
        offsets=np.hstack([step.offsets for step in steps]),
        strides=np.hstack([step.strides for step in steps]),
        inputs=np.hstack([step.inputs for step in steps]),
        substitution=(np.hstack([lookup[0] for lookup in lookups]), np.hstack([lookup[1] for lookup in lookups]))
        if lookups
        else None,
    )


def _select_buckets(step: EliminationStep, buckets: IntArray, input_offsets: IntArray) -> EliminationStep:
    """Return `step` with only `buckets`. `input_offsets` has the index of each bucket's first input."""
    input_counts = input_offsets[buckets + 1] - input_offsets[buckets]
    indices = concat_ranges(input_offsets[buckets], input_counts)
    return step._replace(
        variables=step.variables[:, buckets],
        buckets=np.arange(len(buckets)).repeat(input_counts),
        offsets=step.offsets[indices],
        strides=step.strides[:, indices],
        inputs=step.inputs[indices],
        substitution=step.substitution and (step.substitution[0][buckets], step.substitution[1][:, buckets]),
    )


def _find_shared_inputs(step: EliminationStep) -> SharedInputs | None:
    input_count, cell_count = len(step.inputs), math.prod(step.shape)
    if step.substitution or input_count * cell_count < MIN_SHARED_INPUT_CELLS:
        return None
    representatives, codes = factorize_rows([step.offsets, *step.strides], input_count)
    # The indices stay in memory, so they must be no larger than the conditionals of a step.
    if len(representatives) * _MIN_INPUT_USES > input_count or len(representatives) * cell_count > MAX_STEP_CELLS:
        return None
    indices = compute_cell_indices(step.shape, step.offsets[representatives], step.strides[:, representatives])
    counts = csr_array((np.ones(input_count), (step.buckets, codes)), (step.variables.shape[1], len(representatives)))
    return SharedInputs(np.ascontiguousarray(indices.T), counts)
