"""All marginals, with the wide buckets computed in linear space by tensor contractions.

That needs no exponential for each cell, and stores no conditional table. A bucket qualifies only if a bound shows that
none of its products can underflow. Every other bucket runs in log space, in `numpy_executor`.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np

from prmdb.arrays import FloatArray, IntArray, compute_offsets
from prmdb.budget import check_deadline
from prmdb.engines.elimination import numpy_executor
from prmdb.engines.elimination.contraction import Contractor, Products, Tensor, count_cells, plan_products
from prmdb.engines.elimination.plan import EliminationPlan, EliminationStep, compute_message_strides
from prmdb.tuning import get_tuning

# A product of the inputs, each with a maximum of 1, may be as small as the exponential of this.
_MIN_LOG_PRODUCT = -600.0
# The distinct scopes of a bucket's inputs; and the temporary cells, as a multiple of those of the bucket.
_MAX_SCOPES, _MAX_TEMPORARY_RATIO = 128, 2


class _Message(NamedTuple):
    """A message with a maximum of 1, whose positive `values` are at least `exp(log_minimum)`. Its axes are in
    elimination order, as are those of a bucket, so it is never transposed.
    """

    values: FloatArray
    log_minimum: float


class _WideBucket(NamedTuple):
    """A bucket that was computed in linear space. Its message was divided by `scale`.

    Attributes:
        sources: For each of `tensors`, its factors: linear messages by id, or the value indices of other inputs.
        message_strides: The stride of each of the message's axes in the value array.
    """

    shape: tuple[int, ...]
    tensors: list[Tensor]
    sources: list[dict[int, FloatArray] | IntArray]
    products: Products
    message: Tensor
    message_strides: IntArray
    scale: float


class LinearPasses:
    """The forward and the backward pass of `plan`, which eliminates every variable."""

    def __init__(self, plan: EliminationPlan) -> None:
        self._plan, self._values = plan, np.empty(plan.value_count)
        self._values[: len(plan.residual.tables)] = plan.residual.tables
        self._ranks = np.zeros(len(plan.residual.cardinalities), np.int64)
        self._ranks[plan.variables] = np.arange(len(plan.variables))
        # By input id: the linear messages that no bucket has received yet, and their steps.
        self._messages: dict[int, _Message] = {}
        self._senders: dict[int, tuple[EliminationStep, _WideBucket]] = {}
        self._contractor = Contractor()
        self._results: list[FloatArray | _WideBucket] = []

    def _get_message_id(self, step: EliminationStep) -> int:
        return self._plan.factor_count + int(self._ranks[step.variables[0, 0]])

    def _view_message(self, array: FloatArray, step: EliminationStep, bucket: _WideBucket) -> FloatArray:
        """Return the message of `step` in `array`, which has the layout of the values, with the axes of `bucket`."""
        strides = bucket.message_strides * array.itemsize
        return np.lib.stride_tricks.as_strided(array[step.message_offset :], bucket.shape[1:], strides.tolist())

    def _store_in_log_space(self, message_ids: list[int]) -> None:
        for message_id in message_ids:
            view = self._view_message(self._values, *self._senders.pop(message_id))
            with np.errstate(divide="ignore"):
                view[...] = np.log(self._messages.pop(message_id).values).reshape(view.shape)

    def run_forward_pass(self, progress: Callable[[float], None]) -> float:
        """Compute the messages, and return the log probability of the evidence."""
        log_scale, steps = 0.0, self._plan.steps
        for step_index, step in enumerate(steps):
            check_deadline("eliminating variables")
            result: FloatArray | _WideBucket
            if is_wide_step(step) and (contracted := self._contract_bucket(step)):
                result, step_log_scale = contracted
            else:
                if self._messages:
                    self._store_in_log_space(list(self._messages.keys() & step.inputs.tolist()))
                result, maxima = numpy_executor.run_forward_step(step, self._values)
                step_log_scale = maxima.sum()
            self._results.append(result)
            if (log_scale := log_scale + step_log_scale) == -math.inf:
                return log_scale
            progress(step_index / len(steps))
        self._store_in_log_space(list(self._messages))
        return float(log_scale + self._values[self._plan.residual.offsets].sum())

    def _contract_bucket(self, step: EliminationStep) -> tuple[_WideBucket, float] | None:
        """Return the bucket of `step` and the log of its message's scale, or None if it has to run in log space."""
        axis_order = np.argsort(self._ranks[step.variables[:, 0]])
        shape, strides = tuple(np.array(step.shape)[axis_order].tolist()), step.strides[axis_order]
        bits = (np.array(shape) > 1) << np.arange(len(shape))
        # By scope: the ids of the linear messages, and the indices of the inputs that are in log space.
        message_groups, log_groups = dict[int, list[int]](), dict[int, list[int]]()
        for index, (input_id, mask) in enumerate(np.column_stack([step.inputs, bits @ (strides != 0)]).tolist()):
            if input_id in self._messages:
                message_groups.setdefault(mask, []).append(input_id)
            else:
                log_groups.setdefault(mask, []).append(index)
        if not (products := _plan_bucket(shape, list(message_groups), log_groups)):
            return None

        log_inputs, log_scale = [], 0.0
        for mask, indices in log_groups.items():
            group_shape = tuple(size if mask >> axis & 1 else 1 for axis, size in enumerate(shape))
            cells = numpy_executor.compute_cell_indices(group_shape, step.offsets[indices], strides[:, indices])
            log_values = self._values.take(cells).sum(axis=1)
            if (maximum := log_values.max()) == -math.inf:
                return None
            log_inputs.append((mask, log_values - maximum, cells))
            log_scale += maximum
        message_ids = [message_id for group in message_groups.values() for message_id in group]
        log_minimum = float(sum(values.min(where=values > -np.inf, initial=0) for _, values, _ in log_inputs))
        if (log_minimum := self._bound_product(message_ids, log_minimum)) < _MIN_LOG_PRODUCT:
            return None

        sources: list[dict[int, FloatArray] | IntArray] = []
        tensors = []
        for mask, group in message_groups.items():
            sources.append(arrays := {message_id: self._messages[message_id].values for message_id in group})
            tensors.append(Tensor(mask, _multiply_arrays(list(arrays.values()))))
        for mask, log_values, cells in log_inputs:
            sources.append(cells)
            tensors.append(Tensor(mask, np.exp(log_values)))
        tensors += [Tensor(1, np.ones(shape[0]))] * (len(tensors) == 1)
        message = self._contractor.multiply_operands(shape, tensors, products)[-1]
        if not (scale := float(message.values.max())):
            return None
        np.multiply(message.values, 1 / scale, out=message.values)
        message_strides = compute_message_strides(step.shape)[axis_order[1:] - 1]
        bucket = _WideBucket(shape, tensors, sources, products, message, message_strides, scale)
        for message_id in message_ids:
            del self._messages[message_id], self._senders[message_id]
        self._messages[message_id := self._get_message_id(step)] = _Message(
            message.values, log_minimum - math.log(scale)
        )
        self._senders[message_id] = step, bucket
        return bucket, log_scale + math.log(scale)

    def _bound_product(self, message_ids: list[int], log_factor: float) -> float:
        """Return a lower bound on the log of a positive product of `exp(log_factor)` and an entry of each message."""
        messages = [self._messages[message_id] for message_id in message_ids]
        if (bound := log_factor + sum(message.log_minimum for message in messages)) >= _MIN_LOG_PRODUCT:
            return bound
        return log_factor + sum(math.log(values.min(where=values > 0, initial=1)) for values, _ in messages)

    def run_backward_pass(self, progress: Callable[[float], None]) -> FloatArray | None:
        """Return the marginals by variable id, or None if the gradient at an impossible state has overflowed.

        The gradient of the evidence's probability with respect to a message, times that message, is proportional to the
        joint distribution of its variables.
        """
        plan = self._plan
        starts = compute_offsets(plan.residual.cardinalities)
        marginals, joints, gradients = np.zeros(starts[-1]), np.zeros(plan.value_count), dict[int, FloatArray]()
        joints[plan.residual.offsets[plan.residual.offsets >= plan.first_message_offset]] = 1
        for step_index, step in reversed(list(enumerate(plan.steps))):
            check_deadline("computing marginals")
            with np.errstate(over="ignore", invalid="ignore"):
                if isinstance(result := self._results.pop(), _WideBucket):
                    marginal = self._distribute_gradient(step, result, joints, gradients)
                    marginals[starts[step.variables[0, 0]] :][: len(marginal)] = marginal
                else:
                    numpy_executor.run_backward_step(plan, step, result, self._values, joints, marginals, starts)
            progress(1 - step_index / len(plan.steps))
        return marginals if np.isfinite(marginals).all() else None

    def _distribute_gradient(
        self, step: EliminationStep, bucket: _WideBucket, joints: FloatArray, gradients: dict[int, FloatArray]
    ) -> FloatArray:
        """Pass the gradient of the message of `bucket` on to its inputs, and return its variable's marginal."""
        if (gradient := gradients.pop(self._get_message_id(step), None)) is None:
            joint, values = self._view_message(joints, step, bucket).ravel(), bucket.message.values
            gradient = np.divide(joint, values, out=np.zeros(len(values)), where=values > 0)
        gradient *= 1 / bucket.scale
        shape, tensors, contractor = bucket.shape, bucket.tensors, self._contractor
        smallest = min(range(len(tensors)), key=lambda index: len(tensors[index].values))
        # Only the joint distribution of a lone linear message is not needed.
        kept = {smallest} | {
            index for index, source in enumerate(bucket.sources) if not isinstance(source, dict) or len(source) > 1
        }
        input_gradients = contractor.differentiate_products(
            shape, tensors, bucket.products, Tensor(bucket.message.mask, gradient), kept
        )
        marginal = contractor.contract_tensors(shape, tensors[smallest], input_gradients[smallest], 1).values
        for source, (_, values), (_, gradient) in zip(bucket.sources, tensors, input_gradients, strict=False):
            if not isinstance(source, dict):
                if (is_message := source[0] >= self._plan.first_message_offset).any():
                    joints[source[:, is_message]] = (values * gradient)[:, None]
            elif len(source) == 1:
                gradients.update(dict.fromkeys(source, gradient))
            else:
                joint = np.multiply(values, gradient, out=gradient)
                for message_id, array in source.items():
                    gradients[message_id] = np.divide(joint, array, out=array, where=array > 0)
        return marginal


def is_wide_step(step: EliminationStep) -> bool:
    """Return whether `step` is one bucket that is large enough for contractions to pay."""
    is_single = step.variables.shape[1] == 1 and step.substitution is None
    return is_single and math.prod(step.shape) >= get_tuning().min_contracted_bucket_cells and len(step.shape) < 52


def _plan_bucket(shape: tuple[int, ...], message_masks: list[int], log_groups: dict[int, list[int]]) -> Products:
    """Return the products that sum out the first axis of a bucket, or none if they would need too much memory.

    Args:
        message_masks: The scopes of the linear messages.
        log_groups: The other inputs, by scope.
    """
    masks, bucket_mask = [*message_masks, *log_groups], sum(1 << axis for axis, size in enumerate(shape) if size > 1)
    if len(masks) > _MAX_SCOPES or reduce(operator.or_, masks, 0) != bucket_mask or not all(mask & 1 for mask in masks):
        return ()
    # A sum over a single input is its product with ones.
    *products, (first, second, _) = plan_products(shape, masks + [1] * (len(masks) == 1))
    temporary_count = sum(count_cells(shape, mask) for _, _, mask in products)
    temporary_count += sum(count_cells(shape, mask) * len(indices) for mask, indices in log_groups.items())
    received_count = sum(count_cells(shape, mask) for mask in message_masks)
    if temporary_count > _MAX_TEMPORARY_RATIO * math.prod(shape) + received_count:
        return ()
    return [*products, (first, second, bucket_mask & ~1)]


def _multiply_arrays(arrays: list[FloatArray]) -> FloatArray:
    """Return the elementwise product of `arrays`, which is a new array if there are several."""
    product = arrays[0] * arrays[1] if arrays[1:] else arrays[0]
    for array in arrays[2:]:
        product *= array
    return product
