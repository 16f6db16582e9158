"""Exact variances and distributions of linear totals, by messages along the buckets of an elimination plan.

The forward pass leaves P(variable | neighbors) in each bucket. A bucket's message for a total describes the terms of
its subtree given its neighbors. Only the pairs of a bucket and a total with a term in that subtree are computed.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import (
    FloatArray,
    IntArray,
    compute_offsets,
    concat_ints,
    concat_ranges,
    expand_segments,
    factorize_keys,
    mark_run_starts,
)
from prmdb.budget import check_deadline
from prmdb.engines.elimination.numpy_executor import (
    ForwardPass,
    compute_cell_indices,
    get_substituted_states,
    run_backward_pass,
)
from prmdb.engines.elimination.plan import EliminationPlan, EliminationStep


class _StepPairs(NamedTuple):
    """The pairs of a bucket and a total in one step, sorted by bucket and total, and the messages that they receive.

    Attributes:
        terms: The weight of each state of the bucket's variable, with a column for each pair.
        message_offset: The offset of the pairs' messages, which have a row for each pair.
        receivers: The pair that receives each incoming message, in ascending order.
        offsets: The offset of each incoming message.
        strides: The stride of each incoming message along each axis of the bucket.
    """

    step_index: int
    buckets: IntArray
    total_ids: IntArray
    terms: FloatArray
    message_offset: int
    receivers: IntArray
    offsets: IntArray
    strides: IntArray


class CalibratedPlan:
    """An elimination plan after both passes.

    Attributes:
        marginals: The probability of each slot of the factor graph.
        joints: The joint distribution of each bucket's neighbors, in the layout of the bucket's message.
    """

    def __init__(self, plan: EliminationPlan, forward_pass: ForwardPass) -> None:
        self.plan, self.forward_pass, self.cardinalities = plan, forward_pass, plan.residual.cardinalities
        self.joints = np.zeros(plan.value_count)
        self.marginals = run_backward_pass(plan, forward_pass, self.cardinalities, joints=self.joints)


class PairSchedule:
    """The pairs of a bucket and a total that `weights`, a CSR array of slots by totals, needs.

    Attributes:
        cell_count: The number of cells that one pass reads.
    """

    def __init__(self, calibrated: CalibratedPlan, weights: Any) -> None:
        self.calibrated, self.total_count = calibrated, weights.shape[1]
        self.steps: list[_StepPairs] = []
        self.cell_count = self._message_size = 0
        plan, cardinalities = calibrated.plan, calibrated.cardinalities
        # The factor graph's auxiliary variables have no slots in `weights`.
        slot_starts = np.minimum(compute_offsets(cardinalities), weights.shape[0])
        entry_starts, entry_slots = weights.indptr[slot_starts], expand_segments(np.diff(weights.indptr))[0]
        # For each message of the plan: its first pair, its number of pairs, its first offset, its cells, and the factor
        # by which the plan multiplies its strides.
        first_pairs, pair_counts, first_offsets, cell_counts, stride_scales = np.zeros(
            (5, len(plan.variables)), np.int64
        )
        pair_totals, pair_count, first_message = np.zeros(weights.nnz, np.int64), 0, 0
        for step_index, step in enumerate(plan.steps):
            check_deadline("planning the totals")
            variables, neighbor_cells = step.variables[0], math.prod(step.shape[1:])
            messages = slice(first_message, first_message := first_message + len(variables))
            cell_counts[messages], stride_scales[messages] = neighbor_cells, len(variables)
            entry_counts = entry_starts[variables + 1] - entry_starts[variables]
            entries, entry_buckets = (
                concat_ranges(entry_starts[variables], entry_counts),
                expand_segments(entry_counts)[0],
            )
            inputs = np.flatnonzero(step.inputs >= plan.factor_count)
            input_indices, local_indices = expand_segments(pair_counts[step.inputs[inputs] - plan.factor_count])
            inputs = inputs[input_indices]
            senders = step.inputs[inputs] - plan.factor_count
            buckets = concat_ints(entry_buckets, step.buckets[inputs])
            if not len(buckets):
                continue
            total_ids = concat_ints(weights.indices[entries], pair_totals[first_pairs[senders] + local_indices])
            representatives, pair_ids = factorize_keys(buckets * self.total_count + total_ids)
            buckets, total_ids = buckets[representatives], total_ids[representatives]
            terms = np.zeros((cardinalities[variables].max(), len(buckets)))
            entry_states = entry_slots[entries] - slot_starts[variables[entry_buckets]]
            terms[entry_states, pair_ids[: len(entries)]] = weights.data[entries]
            order = np.argsort(pair_ids[len(entries) :], kind="stable")
            self.steps.append(
                _StepPairs(
                    step_index,
                    buckets,
                    total_ids,
                    terms,
                    self._message_size,
                    pair_ids[len(entries) :][order],
                    (first_offsets[senders] + local_indices * cell_counts[senders])[order],
                    (step.strides[:, inputs] // stride_scales[senders])[:, order],
                )
            )
            pair_counts[messages] = np.bincount(buckets, minlength=len(variables))
            pair_offsets = compute_offsets(pair_counts[messages])[:-1]
            first_pairs[messages] = pair_count + pair_offsets
            first_offsets[messages] = self._message_size + pair_offsets * neighbor_cells
            if pair_count + len(buckets) > len(pair_totals):
                pair_totals = np.resize(pair_totals, 2 * (pair_count + len(buckets)))
            pair_totals[pair_count : (pair_count := pair_count + len(buckets))] = total_ids
            self._message_size += len(buckets) * neighbor_cells
            self.cell_count += (len(buckets) + len(inputs)) * math.prod(step.shape)

    def _iter_tables(
        self, messages: np.ndarray, frequencies: FloatArray | None = None
    ) -> Iterator[tuple[_StepPairs, EliminationStep, FloatArray, np.ndarray, np.ndarray]]:
        """Compute `messages` step by step: conditional means, or characteristic functions at `frequencies`.

        Yields each step's pairs, the step, and three arrays with the axes (state, neighbor cell, pair): the conditional
        probabilities, the value of the subtree's terms, and its expectation over the state. With `frequencies`, the
        last two have one more axis.
        """
        forward_pass, combine = self.calibrated.forward_pass, np.add if frequencies is None else np.multiply
        for pairs in self.steps:
            check_deadline("computing the totals")
            step = self.calibrated.plan.steps[pairs.step_index]
            conditionals = forward_pass.conditionals[pairs.step_index][..., pairs.buckets]
            terms = pairs.terms if frequencies is None else np.exp(-1j * pairs.terms[..., None] * frequencies)
            indices = compute_cell_indices(step.shape, pairs.offsets, pairs.strides)
            if (states := get_substituted_states(step, forward_pass.values)) is None:
                tables = np.repeat(terms, conditionals.shape[1], axis=0)
            else:
                states = np.maximum(states, 0)[:, pairs.buckets]
                tables = terms[states, np.arange(len(pairs.buckets))]
                indices = indices + states[:, pairs.receivers] * pairs.strides[0]
            if len(starts := np.flatnonzero(mark_run_starts(pairs.receivers))):
                receivers, incoming = pairs.receivers[starts], combine.reduceat(messages[indices], starts, axis=1)
                tables[:, receivers] = combine(tables[:, receivers], incoming)
            tables = tables.reshape(*conditionals.shape, *messages.shape[1:])
            expectations = np.einsum("snp,snp...->np...", conditionals, tables)
            outgoing = expectations.swapaxes(0, 1).reshape(-1, *messages.shape[1:])
            messages[pairs.message_offset : pairs.message_offset + len(outgoing)] = outgoing
            yield pairs, step, conditionals, tables, expectations

    def compute_variances(self, bases: IntArray) -> tuple[FloatArray, FloatArray]:
        """Return the variance of each column, and its covariance with the column at `bases` (0 where that is -1).

        Revealing the variables in reverse elimination order makes a total a martingale, so its variance is the sum of
        the expected squared increments. No term is negative, so a large mean costs no precision.
        """
        variances, covariances = np.zeros((2, self.total_count))
        for pairs, step, conditionals, tables, expectations in self._iter_tables(np.zeros(self._message_size)):
            cell_count, bucket_count = conditionals.shape[1], step.variables.shape[1]
            neighbor_joints = self.calibrated.joints[step.message_offset :][: cell_count * bucket_count]
            increments = (tables - expectations).reshape(-1, len(pairs.buckets))
            joints = conditionals * neighbor_joints.reshape(cell_count, bucket_count)[:, pairs.buckets]
            weighted = joints.reshape(increments.shape) * increments
            variances += np.bincount(pairs.total_ids, (weighted * increments).sum(axis=0), self.total_count)
            keys = pairs.buckets * self.total_count + pairs.total_ids
            base_keys = pairs.buckets * self.total_count + bases[pairs.total_ids]
            base_pairs = np.minimum(np.searchsorted(keys, base_keys), len(keys) - 1)
            has_base = (bases[pairs.total_ids] >= 0) & (keys[base_pairs] == base_keys)
            products = (weighted * increments[:, base_pairs]).sum(axis=0) * has_base
            covariances += np.bincount(pairs.total_ids, products, self.total_count)
        return variances, covariances

    def compute_characteristic_functions(self, frequencies: FloatArray) -> np.ndarray:
        """Return E[exp(-i × frequency × total)], with a row for each total and a column for each of `frequencies`."""
        functions = np.ones((self.total_count, len(frequencies)), complex)
        messages = np.zeros((self._message_size, len(frequencies)), complex)
        for pairs, step, _, _, expectations in self._iter_tables(messages, frequencies):
            # A bucket without neighbors ends a component, which is independent of the others.
            if len(step.shape) == 1:
                order = np.argsort(pairs.total_ids, kind="stable")
                starts = np.flatnonzero(mark_run_starts(pairs.total_ids[order]))
                functions[pairs.total_ids[order[starts]]] *= np.multiply.reduceat(expectations[0, order], starts)
        return functions
