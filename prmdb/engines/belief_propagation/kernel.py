"""The Numba kernel of sum-product message passing.

All that `update_variables` calls stays in this file, because Numba's cache does not detect a change in another file.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.extending import intrinsic

from prmdb.arrays import BoolArray, FloatArray, IntArray
from prmdb.engines.belief_propagation.graph import MessageGraph, PairwiseFactors
from prmdb.engines.jit.decorators import jit_entry_point, jit_inline

_MIN_PRODUCT = 1e-200
# Loops of hard zeros can double a log in every sweep. It must never reach -inf, which means impossible.
_MIN_LOG = -1e9
_NEGLIGIBLE_LOG, _MAX_MAGNITUDE = -40.0, 1e300
# Reading a neighbor's message is a random memory access, so it is prefetched this many edges ahead.
_PREFETCH_DISTANCE = 16


class MessageArrays(NamedTuple):
    """The mutable state of belief propagation.

    Attributes:
        inward: Factor-to-variable messages, in log space except on the edges of `PairwiseFactors`.
        outward: Variable-to-factor messages, in the same representation.
        beliefs: Normalized marginal probabilities.
        log_beliefs: Their logs before normalization.
        changes: By variable, the largest undamped change of its belief or of a message in its last update.
    """

    inward: FloatArray
    outward: FloatArray
    beliefs: FloatArray
    log_beliefs: FloatArray
    changes: FloatArray


class MessageWorkspace(NamedTuple):
    """Buffers over the states of one variable and, in `states`, over the variables of one factor.

    The product of a variable's messages is `product` × exp(`log_product`), or 0 where any message is 0. Zeros are
    counted separately in `zero_counts`, so that one message can be divided out again.
    """

    values: FloatArray
    totals: FloatArray
    product: FloatArray
    log_product: FloatArray
    zero_counts: FloatArray
    states: IntArray


@intrinsic
def _prefetch_element(typing: Any, span: Any, index: Any) -> Any:
    """Prefetch `span[index]` into the cache. LLVM's hint has no other effect, even if `index` is out of bounds."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.gep(context.make_helper(builder, span, arguments[0]).data, [arguments[1]])
        read_flag, locality, is_data = (ir.IntType(32)(flag) for flag in (0, 3, 1))
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, read_flag.type, locality.type, is_data.type])
        builder.call(
            builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=function_type),
            [pointer, read_flag, locality, is_data],
        )

    return types.void(span, index), generate_code


@jit_inline
def _compute_log_message(graph: MessageGraph, edge: int, outward: FloatArray, scratch: MessageWorkspace) -> None:
    """Write the log factor-to-variable message of `edge` to `scratch.values`. A deterministic variable is looked up."""
    peaks, totals, states = scratch.values, scratch.totals, scratch.states
    factor, cardinality = graph.factors[edge], graph.message_offsets[edge + 1] - graph.message_offsets[edge]
    first, arity = graph.first_members[factor], graph.first_members[factor + 1] - graph.first_members[factor]
    for state in range(cardinality):
        peaks[state], totals[state] = -np.inf, 0.0
    target_axis, solved = 0, -1
    for axis in range(arity):
        states[axis], member = 0, graph.members[first + axis]
        target_axis = axis if member == edge else target_axis
        solved = axis if graph.variables[member] == graph.solves[factor] else solved
    table_index, carry_axis = graph.offsets[factor], 0
    while carry_axis < arity:
        log = graph.tables[table_index]
        if solved >= 0:
            states[solved], log = int(log), 0.0 if log >= 0 else -np.inf
        for axis in range(arity if log > -np.inf else 0):
            if axis != target_axis:
                log += outward[graph.message_offsets[graph.members[first + axis]] + states[axis]]
        if log > -np.inf:
            state = states[target_axis]
            gap = log - peaks[state]
            if gap > 0:
                peaks[state], totals[state] = log, totals[state] * np.exp(-gap) + 1
            elif gap > _NEGLIGIBLE_LOG:
                totals[state] += np.exp(gap)
        for carry_axis in range(arity + 1):
            if carry_axis < arity and carry_axis != solved:
                member = graph.members[first + carry_axis]
                if states[carry_axis] + 1 < graph.message_offsets[member + 1] - graph.message_offsets[member]:
                    states[carry_axis], table_index = states[carry_axis] + 1, table_index + graph.strides[member]
                    break
                states[carry_axis], table_index = 0, table_index - states[carry_axis] * graph.strides[member]
    for state in range(cardinality):
        peaks[state] += np.log(totals[state])


@jit_inline
def _receive_log_message(
    graph: MessageGraph, edge: int, cardinality: int, messages: MessageArrays, scratch: MessageWorkspace, damping: float
) -> float:
    """Update the inward message of `edge` in log space, and return its undamped change. Zeros are not damped."""
    _compute_log_message(graph, edge, messages.outward, scratch)
    message_offset, peak, change = graph.message_offsets[edge], -_MAX_MAGNITUDE, 0.0
    for state in range(cardinality):
        peak = max(peak, scratch.values[state])
    for state in range(cardinality):
        old, new = messages.inward[message_offset + state], scratch.values[state] - peak
        change = max(change, abs(np.exp(new) - np.exp(old)))
        if new > -np.inf:
            new = damping * old + (1 - damping) * max(new, _MIN_LOG)
            scratch.log_product[state] += new
        else:
            scratch.zero_counts[state] += 1
        messages.inward[message_offset + state] = new
    return change


@jit_inline
def _receive_pairwise_message(
    graph: MessageGraph,
    pairs: PairwiseFactors,
    edge: int,
    cardinality: int,
    messages: MessageArrays,
    scratch: MessageWorkspace,
    damping: float,
) -> float:
    """Update the inward message of `edge` in linear space, and return its undamped change."""
    message_offset, source_offset, other_stride = (
        graph.message_offsets[edge],
        pairs.message_offsets[edge],
        pairs.strides[edge],
    )
    offset, stride, other_cardinality = (
        pairs.offsets[edge],
        graph.strides[edge],
        pairs.cardinalities[edge],
    )
    total, change, min_product = 0.0, 0.0, 1.0
    for state in range(cardinality):
        weight = 0.0
        for other_state in range(other_cardinality):
            weight += (
                pairs.weights[offset + state * stride + other_state * other_stride]
                * messages.outward[source_offset + other_state]
            )
        scratch.values[state] = weight
        total += weight
    scale = 1 / total
    for state in range(cardinality):
        old, new = messages.inward[message_offset + state], scratch.values[state] * scale
        damped = damping * old + (1 - damping) * new
        messages.inward[message_offset + state] = damped
        scratch.product[state] *= damped
        change, min_product = max(change, abs(new - old)), min(min_product, scratch.product[state])
    if min_product < _MIN_PRODUCT:
        _flush_product(cardinality, scratch)
    return change


@jit_inline
def _flush_product(cardinality: int, scratch: MessageWorkspace) -> None:
    """Move `scratch.product` into `scratch.log_product`, before it underflows."""
    for state in range(cardinality):
        scratch.log_product[state], scratch.product[state] = (
            scratch.log_product[state] + np.log(scratch.product[state]),
            1.0,
        )


@jit_inline
def _update_belief(start: int, cardinality: int, messages: MessageArrays, scratch: MessageWorkspace) -> float:
    """Update a variable's belief, and return its largest change, or -1 if every state has probability zero.

    This shifts `scratch.log_product` to a maximum of 0, and leaves the unnormalized belief in `scratch.values`.
    """
    _flush_product(cardinality, scratch)
    peak, total, change = -np.inf, 0.0, 0.0
    for state in range(cardinality):
        peak = peak if scratch.zero_counts[state] else max(peak, scratch.log_product[state])
    if peak == -np.inf:
        return -1.0
    for state in range(cardinality):
        scratch.log_product[state] -= peak
        messages.log_beliefs[start + state] = -np.inf if scratch.zero_counts[state] else scratch.log_product[state]
        scratch.values[state] = np.exp(messages.log_beliefs[start + state])
        total += scratch.values[state]
    for state in range(cardinality):
        change = max(change, abs(scratch.values[state] / total - messages.beliefs[start + state]))
        messages.beliefs[start + state] = scratch.values[state] / total
    return change


@jit_inline
def _send_message(
    message_offset: int, cardinality: int, is_pair: bool, messages: MessageArrays, scratch: MessageWorkspace
) -> None:
    """Set an edge's outward message to the belief divided by its inward message."""
    inward, outward = messages.inward, messages.outward
    if is_pair:
        for state in range(cardinality):
            outward[message_offset + state] = scratch.values[state] / inward[message_offset + state]
    else:
        for state in range(cardinality):
            is_zero = inward[message_offset + state] == -np.inf
            log_quotient = scratch.log_product[state] - (0.0 if is_zero else inward[message_offset + state])
            outward[message_offset + state] = -np.inf if scratch.zero_counts[state] > is_zero else log_quotient


@jit_inline
def _update_variables(
    graph: MessageGraph,
    pairs: PairwiseFactors,
    messages: MessageArrays,
    scratch: MessageWorkspace,
    order: IntArray,
    is_used: BoolArray,
    log_priors: FloatArray,
    damping: float,
) -> int:
    for variable in order:
        start, cardinality = (
            graph.state_offsets[variable],
            graph.state_offsets[variable + 1] - graph.state_offsets[variable],
        )
        first, last, change = graph.first_edges[variable], graph.first_edges[variable + 1], 0.0
        for state in range(cardinality):
            scratch.zero_counts[state], scratch.product[state] = log_priors[start + state] == -np.inf, 1.0
            scratch.log_product[state] = 0.0 if scratch.zero_counts[state] else log_priors[start + state]
        for edge in range(first, last):
            if is_used[edge] and pairs.cardinalities[edge]:
                prefetch_edge = min(edge + _PREFETCH_DISTANCE, len(is_used) - 1)
                _prefetch_element(messages.outward, pairs.message_offsets[prefetch_edge])
                _prefetch_element(
                    messages.outward, pairs.message_offsets[prefetch_edge] + pairs.cardinalities[prefetch_edge] - 1
                )
                change = max(
                    change, _receive_pairwise_message(graph, pairs, edge, cardinality, messages, scratch, damping)
                )
            elif is_used[edge]:
                change = max(change, _receive_log_message(graph, edge, cardinality, messages, scratch, damping))
        belief_change = _update_belief(start, cardinality, messages, scratch)
        if belief_change < 0:
            return variable
        messages.changes[variable] = max(change, belief_change / (1 - damping))
        for edge in range(first, last):
            if is_used[edge]:
                _send_message(
                    graph.message_offsets[edge], cardinality, pairs.cardinalities[edge] > 0, messages, scratch
                )
    return -1


@jit_entry_point
def update_variables(
    graph: MessageGraph,
    pairs: PairwiseFactors,
    messages: MessageArrays,
    scratch: MessageWorkspace,
    order: IntArray,
    is_used: BoolArray,
    log_priors: FloatArray,
    damping: float,
) -> int:
    """Update each variable of `order`: receive messages on the `is_used` edges, add `log_priors`, and send messages.

    Returns:
        The first variable that has no possible state, or -1.
    """
    return _update_variables(graph, pairs, messages, scratch, order, is_used, log_priors, damping)
