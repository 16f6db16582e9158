"""The factor graph as flat arrays for belief propagation, and its split into pendant trees and a loopy core."""

from typing import NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, FloatArray, IntArray, compute_offsets, mark_run_starts
from prmdb.engines.jit.decorators import jit_entry_point
from prmdb.engines.jit.structs import Struct
from prmdb.ground.factor_graph import FactorGraph

# If a table's log potentials are within this distance of 0, its messages cannot underflow in linear space.
_MAX_LINEAR_LOG = 50.0


class MessageGraph(NamedTuple):
    """A factor graph with its edges sorted by variable.

    Variable v has the edges from `first_edges[v]`, and the states from `state_offsets[v]`. Factor f has the edges that
    `members` lists from `first_members[f]`. The two messages of an edge start at its entry in `message_offsets`.
    """

    state_offsets: IntArray
    first_edges: IntArray
    variables: IntArray
    factors: IntArray
    strides: IntArray
    message_offsets: IntArray
    first_members: IntArray
    members: IntArray
    offsets: IntArray
    solves: IntArray
    tables: FloatArray


class PairwiseFactors(NamedTuple):
    """Factors of two variables whose messages are computed in linear space, from the exponentiated tables `weights`.

    The other arrays are indexed by edge. They hold the factor's table offset, and the opposite edge's message offset,
    stride and cardinality. The cardinality is 0 if the edge has no such factor.
    """

    offsets: IntArray
    message_offsets: IntArray
    strides: IntArray
    cardinalities: IntArray
    weights: FloatArray


def build_message_graph(factor_graph: FactorGraph) -> MessageGraph:
    """Convert `factor_graph`, merging multiple edges between one factor and one variable."""
    cardinalities, order = factor_graph.cardinalities, np.argsort(factor_graph.variables, kind="stable")
    variables, factors = factor_graph.variables[order], factor_graph.factors[order]
    kept = np.flatnonzero(mark_run_starts(variables) | mark_run_starts(factors))
    variables, factors, strides = variables[kept], factors[kept], np.add.reduceat(factor_graph.strides[order], kept)
    edge_indices = np.full(len(order), -1)
    edge_indices[order[kept]] = np.arange(len(kept))
    by_variable = (
        compute_offsets(cardinalities),
        compute_offsets(np.bincount(variables, minlength=len(cardinalities))),
    )
    by_edge = (variables, factors, strides, compute_offsets(cardinalities[variables]))
    members = (
        compute_offsets(np.bincount(factors, minlength=len(factor_graph.offsets))),
        edge_indices[edge_indices >= 0],
    )
    return MessageGraph(
        *by_variable, *by_edge, *members, factor_graph.offsets, factor_graph.solved_variables, factor_graph.tables
    )


def peel_trees(graph: MessageGraph) -> tuple[IntArray, BoolArray]:
    """Remove leaves repeatedly.

    Returns:
        The variables in pendant trees, leaves first; and by edge, whether it remains, on or between cycles.
    """
    is_loopy = np.ones(len(graph.variables), np.bool_)
    degrees, arities = np.diff(graph.first_edges), np.diff(graph.first_members)
    order = np.empty(len(degrees), np.int64)
    return order[: _remove_leaves(Struct(graph, is_read_only=True), degrees, arities, is_loopy, order)], is_loopy


@jit_entry_point
def _remove_leaves(
    graph: MessageGraph, degrees: IntArray, arities: IntArray, is_loopy: BoolArray, order: IntArray
) -> int:
    """Clear `is_loopy` on the edges of pendant trees, write their variables to `order`, and return their number."""
    for factor in range(len(arities)):
        if arities[factor] == 1:
            edge = graph.members[graph.first_members[factor]]
            is_loopy[edge] = False
            degrees[graph.variables[edge]] -= 1
    queue_length, queue_head = 0, 0
    for variable in range(len(degrees)):
        if degrees[variable] <= 1 and graph.first_edges[variable] < graph.first_edges[variable + 1]:
            order[queue_length], queue_length = variable, queue_length + 1
    while queue_head < queue_length:
        for edge in range(graph.first_edges[order[queue_head]], graph.first_edges[order[queue_head] + 1]):
            if is_loopy[edge]:
                is_loopy[edge], factor = False, graph.factors[edge]
                arities[factor] -= 1
                for index in range(graph.first_members[factor], graph.first_members[factor + 1]):
                    if arities[factor] == 1 and is_loopy[graph.members[index]]:
                        is_loopy[graph.members[index]], variable = False, graph.variables[graph.members[index]]
                        degrees[variable] -= 1
                        if degrees[variable] == 1:
                            order[queue_length], queue_length = variable, queue_length + 1
        queue_head += 1
    return queue_length


def build_pairwise_factors(graph: MessageGraph, is_loopy: BoolArray) -> PairwiseFactors:
    pairs = PairwiseFactors._make(
        [*np.zeros((4, len(is_loopy)), np.int64), np.exp(np.minimum(graph.tables, _MAX_LINEAR_LOG))]
    )
    _fill_pairwise_factors(Struct(graph, is_read_only=True), is_loopy, Struct(pairs))
    return pairs


@jit_entry_point
def _fill_pairwise_factors(graph: MessageGraph, is_loopy: BoolArray, pairs: PairwiseFactors) -> None:
    for factor in range(len(graph.offsets)):
        index, offset = graph.first_members[factor], graph.offsets[factor]
        if (
            graph.first_members[factor + 1] != index + 2
            or graph.solves[factor] >= 0
            or not is_loopy[graph.members[index]]
        ):
            continue
        first_edge, second_edge, is_in_range = graph.members[index], graph.members[index + 1], True
        for first_state in range(graph.message_offsets[first_edge + 1] - graph.message_offsets[first_edge]):
            for second_state in range(graph.message_offsets[second_edge + 1] - graph.message_offsets[second_edge]):
                is_in_range &= (
                    abs(
                        graph.tables[
                            offset + first_state * graph.strides[first_edge] + second_state * graph.strides[second_edge]
                        ]
                    )
                    <= _MAX_LINEAR_LOG
                )
        if is_in_range:
            for edge, other_edge in ((first_edge, second_edge), (second_edge, first_edge)):
                pairs.offsets[edge], pairs.message_offsets[edge] = offset, graph.message_offsets[other_edge]
                pairs.strides[edge], pairs.cardinalities[edge] = (
                    graph.strides[other_edge],
                    graph.message_offsets[other_edge + 1] - graph.message_offsets[other_edge],
                )
