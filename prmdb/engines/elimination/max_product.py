"""Marginal MAP by variable elimination: sum out the other variables, then run max-product on the MAP variables."""

from typing import NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, FloatArray, IntArray, concat_ints, expand_segments, find_reachable
from prmdb.engines.elimination import numpy_executor
from prmdb.engines.elimination.conflicts import ZeroProbabilityError
from prmdb.engines.elimination.ordering import EliminationOrder, choose_elimination_order
from prmdb.engines.elimination.plan import EliminationPlan, build_elimination_plan, compute_message_strides
from prmdb.ground.aggregates.decomposition import build_factor_graph
from prmdb.ground.factor_graph import FactorGraph
from prmdb.ground.network import TABLE, GroundNetwork


class MaxProductResult(NamedTuple):
    """The forward pass of max-product elimination.

    Attributes:
        remaining_graph: The factors that `plan` did not eliminate, with `log_scale` factored out.
        backpointers: By step, each bucket's best state for each configuration of its neighbors.
    """

    plan: EliminationPlan
    remaining_graph: FactorGraph
    log_scale: float
    backpointers: list[IntArray]

    def compute_log_weight(self) -> float:
        """Return the maximum log weight. The plan must have eliminated every variable."""
        return float(self.log_scale + self.remaining_graph.tables[self.remaining_graph.offsets].sum())

    def backtrack_states(self, states: IntArray) -> None:
        """Set the eliminated variables in `states` to their best states, given those of the remaining variables."""
        for step, backpointer in zip(reversed(self.plan.steps), reversed(self.backpointers), strict=True):
            cells = compute_message_strides(step.shape) @ states[step.variables[1:]]
            states[step.variables[0]] = backpointer[cells, np.arange(len(cells))]


def run_max_product(order: EliminationOrder, factor_graph: FactorGraph) -> MaxProductResult:
    plan = build_elimination_plan(order, factor_graph)
    values = np.concatenate([factor_graph.tables, np.empty(plan.value_count - len(factor_graph.tables))])
    backpointers, log_scale = list[IntArray](), 0.0
    for step in plan.steps:
        solved = numpy_executor.get_substituted_states(step, values)
        tables = numpy_executor.sum_bucket_inputs(step, values, solved).reshape(
            step.shape[0], -1, step.variables.shape[1]
        )
        if solved is None:
            # Equal buckets are views of the first.
            distinct_tables = tables if tables.strides[2] else tables[..., :1]
            maxima = np.broadcast_to(distinct_tables.max(axis=0), tables.shape[1:])
            backpointer = np.broadcast_to(distinct_tables.argmax(axis=0), tables.shape[1:])
        else:
            maxima, backpointer = np.where(solved < 0, -np.inf, tables[0]), np.maximum(solved, 0)
        message, peaks = numpy_executor.normalize_messages(maxima)
        values[step.message_offset : step.message_offset + message.size] = message.ravel()
        backpointers.append(backpointer)
        log_scale += peaks.sum()
    return MaxProductResult(plan, plan.residual._replace(tables=values), log_scale, backpointers)


def find_determined_variables(network: GroundNetwork, is_map_variable: BoolArray) -> BoolArray:
    """Return which deterministic variables are fixed by the MAP variables and the evidence."""
    is_summed = ~is_map_variable & (network.observed < 0)
    edges = is_summed[network.parents]
    is_summed_edge = edges & is_summed[network.children]
    is_uncertain = find_reachable(
        network.parents[is_summed_edge], network.children[is_summed_edge], is_summed & (network.cpd_types == TABLE)
    )
    return (network.cpd_types != TABLE) & ~network.make_mask(network.children[is_uncertain[network.parents]])


class MarginalMapGraph(NamedTuple):
    """A factor graph, and which of its variables are maximized. Network variable v is `variable_indices[v]` in it."""

    factor_graph: FactorGraph
    is_maximized: BoolArray
    variable_indices: IntArray


def build_marginal_map_graph(
    network: GroundNetwork, is_relevant: BoolArray, is_map_variable: BoolArray
) -> MarginalMapGraph:
    """Build the factor graph of the relevant variables, and mark those to maximize.

    A variable that the MAP variables determine has one possible state, so its sum equals its maximum, and it is
    maximized with them.
    """
    factor_graph = build_factor_graph(network, is_relevant).reduce_by_evidence(network.observed)
    is_determined, variable_count = find_determined_variables(network, is_map_variable), len(network.cardinalities)
    is_maximized = is_determined[factor_graph.sources]
    is_maximized[:variable_count] |= is_map_variable

    # A deterministic variable is eliminated before its parents, so if those are summed, a copy of it is maximized.
    solved = factor_graph.solved_variables[factor_graph.solved_variables >= 0]
    copied = solved[is_maximized[solved] & ~is_determined[factor_graph.sources[solved]]]
    copies, max_cardinality = (
        len(is_maximized) + np.arange(len(copied)),
        int(factor_graph.cardinalities[copied].max(initial=0)),
    )
    equality_table: FloatArray = np.where(np.arange(-max_cardinality, max_cardinality + 1) == 0, 0, -np.inf)
    offsets = np.full(len(copied), len(factor_graph.tables) + max_cardinality)
    factors, sides = expand_segments(np.full(len(copied), 2))
    factor_graph = factor_graph.append_factors(
        copied, offsets, factors, np.where(sides, copies[factors], copied[factors]), 1 - 2 * sides
    )
    factor_graph = factor_graph._replace(
        cardinalities=concat_ints(factor_graph.cardinalities, factor_graph.cardinalities[copied]),
        sources=concat_ints(factor_graph.sources, copied),
        tables=np.concatenate([factor_graph.tables, equality_table]),
    )
    is_maximized[copied] = False
    variable_indices = np.arange(variable_count)
    variable_indices[copied] = copies
    return MarginalMapGraph(factor_graph, np.append(is_maximized, np.ones(len(copied), bool)), variable_indices)


def choose_summation_order(map_graph: MarginalMapGraph, max_cells: int) -> EliminationOrder:
    variable_count = len(map_graph.is_maximized)
    return choose_elimination_order(
        map_graph.factor_graph, max_cells, np.where(map_graph.is_maximized, -1, variable_count)
    )


def sum_out_variables(order: EliminationOrder, factor_graph: FactorGraph) -> tuple[FactorGraph, float]:
    """Eliminate by summation in `order`. Return the remaining factor graph, and the log scale factored out of it."""
    plan = build_elimination_plan(order, factor_graph)
    forward_pass = numpy_executor.run_forward_pass(plan, factor_graph.tables)
    if len(forward_pass.zero_mass_variables):
        raise ZeroProbabilityError
    return plan.residual._replace(tables=forward_pass.values), forward_pass.log_scale
