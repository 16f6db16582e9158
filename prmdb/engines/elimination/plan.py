"""Compilation of an elimination order into vectorized steps, each over many buckets of one shape."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import (
    IntArray,
    compute_offsets,
    concat_ints,
    concat_ranges,
    factorize_rows,
    hash_splitmix64,
    mark_run_starts,
    sum_by_index,
)
from prmdb.budget import check_deadline
from prmdb.engines.elimination.ordering import EliminationOrder
from prmdb.ground.factor_graph import FactorGraph

# A step's tables are kept at about the size of the CPU cache.
MAX_STEP_CELLS = 2**17
# Identical buckets are computed once per step, so a step can hold more of them. `map` still visits each.
_MAX_SHARED_STEP_CELLS = 2**22
_BYTES_PER_ELEMENT = 8


class SharedInputs(NamedTuple):
    """The distinct inputs of a step whose buckets repeat them.

    Attributes:
        indices: The value indices, with one row per distinct input and one column per cell of a bucket.
        counts: A sparse matrix of how often each bucket (row) has each distinct input (column).
    """

    indices: IntArray
    counts: Any


class EliminationStep(NamedTuple):
    """The simultaneous elimination of a batch of buckets of one shape.

    Input i is read at `offsets[i] + strides[:, i] · states` in the value array, which holds the factor tables followed
    by all messages.

    Attributes:
        variables: One column per bucket: the eliminated variable, then its neighbors.
        shape: The size of each axis of a bucket. The first is 1 if the variable is eliminated by substitution.
        buckets: The bucket of each input, in ascending order.
        offsets: The offset of each input.
        strides: The stride of each input, with one row per axis.
        inputs: The id of each input, as defined by `EliminationPlan`.
        message_offset: The offset of this step's messages, which have one row per cell and one column per bucket.
        substitution: For elimination by substitution, the offsets and strides at which the variables' states are looked
            up.
        multiplicities: In a plan with merged buckets, the number of identical buckets that each one stands for.
        shared_inputs: In such a plan, a faster equivalent of the inputs, if few of them are distinct.
    """

    variables: IntArray
    shape: tuple[int, ...]
    buckets: IntArray
    offsets: IntArray
    strides: IntArray
    inputs: IntArray
    message_offset: int
    substitution: tuple[IntArray, IntArray] | None
    multiplicities: IntArray | None = None
    shared_inputs: SharedInputs | None = None


class EliminationPlan(NamedTuple):
    """The steps of bucket elimination. Input ids number the factors first, and then the messages in elimination order.

    Attributes:
        steps: The steps, in execution order.
        variables: The eliminated variables, in elimination order.
        factor_count: The number of factors, which is also the input id of the first message.
        first_message_offset: The offset at which the messages start in the value array.
        value_count: The length of the value array.
        residual: The inputs that belong to no bucket: constants, and factors over the remaining variables.
    """

    steps: tuple[EliminationStep, ...]
    variables: IntArray
    factor_count: int
    first_message_offset: int
    value_count: int
    residual: FactorGraph


class EliminationCost(NamedTuple):
    """`memory_bytes` is the peak of the NumPy executor. The SQL executor keeps only `index_bytes` of it in memory."""

    max_bucket_cells: int
    memory_bytes: int
    index_bytes: int


def estimate_elimination_cost(order: EliminationOrder, factor_graph: FactorGraph) -> EliminationCost:
    """Estimate the largest bucket and the peak memory of executing `order` on `factor_graph`."""
    is_eliminated = order.rounds >= 0
    bucket_cells = np.round(np.exp2(order.costs[is_eliminated]))
    message_cells = np.exp2(
        np.bincount(order.buckets, np.log2(factor_graph.cardinalities)[order.neighbors], len(is_eliminated))[
            is_eliminated
        ]
    )
    max_bucket_cells = int(bucket_cells.max(initial=1))
    # Conditionals (a substitution has none), messages and their marginals, one step's tables, and the index arrays.
    shared_bucket_ids = order.shared_bucket_ids[is_eliminated]
    share_counts = np.where(
        shared_bucket_ids < 0,
        1,
        np.clip(_MAX_SHARED_STEP_CELLS // bucket_cells, 1, np.bincount(shared_bucket_ids + 1)[shared_bucket_ids + 1]),
    )
    element_count = (
        (bucket_cells / share_counts)[bucket_cells > message_cells + 0.5].sum()
        + 2 * message_cells.sum()
        + 5 * max_bucket_cells
    )
    index_count = (
        2 * len(factor_graph.tables)
        + 12 * (len(order.buckets) + len(factor_graph.variables))
        + 2 * factor_graph.cardinalities[is_eliminated].sum()
    )
    return EliminationCost(
        max_bucket_cells, int(_BYTES_PER_ELEMENT * (element_count + index_count)), int(_BYTES_PER_ELEMENT * index_count)
    )


class _BucketIndex:
    """The eliminated variables, sorted by round and then by shape, each with its neighbors sorted by cardinality."""

    def __init__(self, order: EliminationOrder, factor_graph: FactorGraph) -> None:
        self.cardinalities, self._shared_bucket_ids, variable_count = (
            factor_graph.cardinalities,
            order.shared_bucket_ids,
            len(factor_graph.cardinalities),
        )
        is_solved = np.zeros(variable_count, bool)
        is_solved[factor_graph.solved_variables[factor_graph.solved_variables >= 0]] = True
        self.first_axis_sizes = np.where(is_solved, 1, self.cardinalities)
        shape_hashes = (
            sum_by_index(order.buckets, hash_splitmix64(self.cardinalities)[order.neighbors], variable_count)
            >> np.uint64(3)
        ).astype(np.int64)
        eliminated = np.flatnonzero(order.rounds >= 0)
        group_keys = (order.rounds, self.first_axis_sizes, is_solved + 0, order.shared_bucket_ids, shape_hashes)
        group_ids = factorize_rows([key[eliminated] for key in group_keys], len(eliminated))[1]
        group_order = np.argsort(group_ids, kind="stable")
        self.variables, self._group_ids = eliminated[group_order], group_ids[group_order]
        # A variable that is not eliminated comes after every bucket.
        self.bucket_by_variable = np.full(variable_count, len(eliminated))
        self.bucket_by_variable[self.variables] = np.arange(len(eliminated))

        size_order = np.argsort(self.cardinalities, kind="stable")
        self._size_ranks = np.argsort(size_order)
        self._keys = np.sort(self._encode_keys(self.bucket_by_variable[order.buckets], order.neighbors))
        self.senders, ranks = np.divmod(self._keys, max(variable_count, 1))
        self.neighbors = size_order[ranks]
        self.neighbor_offsets = compute_offsets(np.bincount(self.senders, minlength=len(eliminated)))

    def _encode_keys(self, buckets: IntArray, variables: IntArray) -> IntArray:
        return buckets * len(self.cardinalities) + self._size_ranks[variables]

    def get_axes(self, buckets: IntArray, variables: IntArray) -> IntArray:
        """Return the axis of each of `variables` in the corresponding bucket."""
        neighbor_indices = (
            np.searchsorted(self._keys, self._encode_keys(buckets, variables)) - self.neighbor_offsets[buckets]
        )
        return np.where(self.bucket_by_variable[variables] == buckets, 0, 1 + neighbor_indices)

    def get_neighbor_slice(self, batch: _BucketBatch) -> slice:
        return slice(self.neighbor_offsets[batch.first], self.neighbor_offsets[batch.last])

    def iter_batches(self, message_offset: int, step_cells: int | None) -> Iterator[_BucketBatch]:
        """Yield batches of buckets of one shape, with their messages laid out consecutively from `message_offset`."""
        for first, last in pairwise([*np.flatnonzero(mark_run_starts(self._group_ids)).tolist(), len(self._group_ids)]):
            neighbors = self.neighbors[self.neighbor_offsets[first] : self.neighbor_offsets[first + 1]]
            shape = (int(self.first_axis_sizes[self.variables[first]]), *self.cardinalities[neighbors].tolist())
            is_shared = self._shared_bucket_ids[self.variables[first]] >= 0
            max_cells = step_cells or is_shared * _MAX_SHARED_STEP_CELLS
            batch_size = max(max_cells // math.prod(shape), 1) if max_cells else compute_batch_size(shape)
            for batch_start in range(first, last, batch_size):
                batch = _BucketBatch(batch_start, min(batch_start + batch_size, last), shape, message_offset)
                message_offset = batch.get_end_offset()
                yield batch


class _BucketBatch(NamedTuple):
    """The buckets from `first` up to, but excluding, `last`."""

    first: int
    last: int
    shape: tuple[int, ...]
    message_offset: int

    def get_end_offset(self) -> int:
        return self.message_offset + (self.last - self.first) * math.prod(self.shape[1:])


def compute_batch_size(shape: tuple[int, ...]) -> int:
    """Return how many tables of `shape` to process at once.

    NumPy is slow along a short last axis, so large tables are processed singly.
    """
    batch_size = MAX_STEP_CELLS // math.prod(shape)
    return batch_size if batch_size >= 16 else 1


def compute_message_strides(shape: tuple[int, ...]) -> IntArray:
    """Return each neighbor's stride in the message of a bucket of `shape`."""
    return concat_ints([math.prod(shape[axis + 1 :]) for axis in range(1, len(shape))])


def _append_message_factors(
    factor_graph: FactorGraph, buckets: _BucketIndex, batches: list[_BucketBatch]
) -> FactorGraph:
    offsets, strides = [], []
    for batch in batches:
        bucket_count = batch.last - batch.first
        offsets.append(batch.message_offset + np.arange(bucket_count))
        strides.append(np.tile(bucket_count * compute_message_strides(batch.shape), bucket_count))
    owners = factor_graph.sources[buckets.variables]
    return factor_graph.append_factors(
        owners, concat_ints(*offsets), buckets.senders, buckets.neighbors, concat_ints(*strides)
    )


def build_elimination_plan(
    order: EliminationOrder, factor_graph: FactorGraph, step_cells: int | None = None
) -> EliminationPlan:
    """Assign each factor and message to a bucket, and batch the buckets of `order` into steps.

    Args:
        step_cells: The total cells of the buckets of one step. By default, it suits the CPU cache.
    """
    buckets, first_message_offset = _BucketIndex(order, factor_graph), len(factor_graph.tables)
    batches = list(buckets.iter_batches(first_message_offset, step_cells))
    inputs = _append_message_factors(factor_graph, buckets, batches)

    # An input is assigned to the bucket of the first of its variables to be eliminated.
    no_bucket = len(buckets.variables)
    input_buckets = np.full(len(inputs.offsets), no_bucket)
    np.minimum.at(input_buckets, inputs.factors, buckets.bucket_by_variable[inputs.variables])
    axes = buckets.get_axes(input_buckets[inputs.factors], inputs.variables)
    input_order, input_offsets = (
        np.argsort(input_buckets, kind="stable"),
        compute_offsets(np.bincount(input_buckets, minlength=no_bucket + 1)),
    )
    arities = np.bincount(inputs.factors, minlength=len(input_buckets))
    edge_offsets = compute_offsets(arities)

    def build_step(batch: _BucketBatch) -> EliminationStep:
        check_deadline("planning the elimination")
        input_ids = input_order[input_offsets[batch.first] : input_offsets[batch.last]]
        edges, columns = (
            concat_ranges(edge_offsets[input_ids], arities[input_ids]),
            np.repeat(np.arange(len(input_ids)), arities[input_ids]),
        )
        strides = sum_by_index(
            axes[edges] * len(input_ids) + columns, inputs.strides[edges], len(batch.shape) * len(input_ids)
        )
        strides = strides.reshape(len(batch.shape), len(input_ids))
        is_lookup, substitution = inputs.solved_variables[input_ids] >= 0, None
        if is_lookup.any():
            substitution = (inputs.offsets[input_ids[is_lookup]], strides[:, is_lookup])
            input_ids, strides = input_ids[~is_lookup], strides[:, ~is_lookup]
        eliminated = buckets.variables[batch.first : batch.last]
        bucket_variables = np.vstack(
            [eliminated, buckets.neighbors[buckets.get_neighbor_slice(batch)].reshape(len(eliminated), -1).T]
        )
        local_buckets = input_buckets[input_ids] - batch.first
        return EliminationStep(
            bucket_variables,
            batch.shape,
            local_buckets,
            inputs.offsets[input_ids],
            strides,
            input_ids,
            batch.message_offset,
            substitution,
        )

    value_count = batches[-1].get_end_offset() if batches else first_message_offset
    residual = inputs.select_factors(input_buckets == no_bucket)
    return EliminationPlan(
        tuple(map(build_step, batches)),
        buckets.variables,
        len(factor_graph.offsets),
        first_message_offset,
        value_count,
        residual,
    )
