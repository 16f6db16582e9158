"""The tilted convolution engine: exact marginals of a network with long sums, in time almost linear in their terms.

Bucket elimination runs twice. The inner plan reduces each block of terms to a message. Convolving those gives a factor
for each sum, and the outer plan eliminates these factors with the rest of the network.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from prmdb.arrays import FloatArray, IntArray, compute_offsets, concat_ints, concat_ranges, iter_group_indices
from prmdb.budget import format_shortage, get_available_memory
from prmdb.engines.base import Operation, PlanRequest, Unsupported
from prmdb.engines.convolution.blocks import BlockPartition, LongSum, partition_terms
from prmdb.engines.convolution.sum_factor import SumFactor
from prmdb.engines.elimination.conflicts import ZeroProbabilityError
from prmdb.engines.elimination.engine import build_exact_result, plan_exact_inference, reject_inexact_problem
from prmdb.engines.elimination.numpy_executor import compute_log_evidence, run_backward_pass, run_forward_pass
from prmdb.engines.elimination.ordering import EliminationOrder, choose_elimination_order
from prmdb.engines.elimination.plan import (
    EliminationPlan,
    build_elimination_plan,
    compute_message_strides,
    estimate_elimination_cost,
)
from prmdb.engines.problem import GroundProblem, InferenceProblem
from prmdb.engines.results import GroundResult
from prmdb.errors import RefusedError
from prmdb.ground.aggregates.decomposition import build_factor_graph
from prmdb.ground.factor_graph import FactorGraph
from prmdb.ground.network import GroundNetwork
from prmdb.tuning import get_tuning

MAX_CONVOLUTION_FLOPS = 2**37
_MAX_REFINEMENTS = 100
# The posterior probability that the unresolved totals may have, by their upper bounds.
_MAX_UNRESOLVED_POSTERIOR = 1e-100
# A level of a product tree takes this many multiplications for each unit of a block's squared range, at most.
_FLOPS_PER_SQUARED_RANGE = 700
# Memory for each unit of a sum's range: in one product tree, and for each state of the context.
_TREE_BYTES, _CONTEXT_BYTES = 400, 120


class ConvolutionPlan(NamedTuple):
    """The inner and the outer elimination for the sums of `partition`.

    The last factors of `outer_graph` are those of the sums. Their tables are at `table_offsets`, and are not filled in.
    """

    problem: GroundProblem
    partition: BlockPartition
    inner_graph: FactorGraph
    inner_order: EliminationOrder
    outer_graph: FactorGraph
    outer_order: EliminationOrder
    table_offsets: IntArray
    memory_bytes: int

    def format_lines(self) -> Iterator[str]:
        network, sums = self.partition.network, self.partition.sums
        yield "Plan: exact, on the ground network, by tilted convolution in NumPy"
        for indices in iter_group_indices(network.template_ids[[long_sum.variable for long_sum in sums]]):
            group = [sums[index] for index in indices]
            yield (
                f"  convolve {sum(len(long_sum.blocks) for long_sum in group):,} blocks of terms into {len(group):,} "
                f"of {network.templates[network.template_ids[group[0].variable]]}; joint states of shared variables: "
                f"up to {max(_count_context_states(network, long_sum) for long_sum in group):,}"
            )
        yield f"  Memory: about {math.ceil(self.memory_bytes / 1e6):,} MB."


def _count_context_states(network: GroundNetwork, long_sum: LongSum) -> int:
    return int(network.cardinalities[long_sum.context].prod())


def _estimate_convolution_cost(partition: BlockPartition) -> tuple[float, int]:
    """Return the multiplications of one tilt of every sum, and the bytes of their arrays."""
    network, flop_count, context_bytes, tree_bytes = partition.network, 0.0, 0, 0
    for long_sum in partition.sums:
        ranges = network.tables[network.offsets[long_sum.blocks] + network.cardinalities[long_sum.blocks] - 1]
        context_count, total_range = _count_context_states(network, long_sum), int(ranges.sum())
        flop_count += context_count * min(
            total_range**2, _FLOPS_PER_SQUARED_RANGE * float(ranges @ ranges) * math.log2(len(ranges))
        )
        context_bytes += _CONTEXT_BYTES * context_count * total_range
        tree_bytes = max(tree_bytes, _TREE_BYTES * total_range)
    return flop_count, context_bytes + tree_bytes


def _append_sum_factors(graph: FactorGraph, partition: BlockPartition) -> tuple[FactorGraph, IntArray]:
    """Return `graph` with a factor of zeros over each sum and its context, and the offsets of their tables."""
    scopes = [concat_ints(long_sum.context, long_sum.variable) for long_sum in partition.sums]
    shapes = [tuple(graph.cardinalities[scope].tolist()) for scope in scopes]
    offsets = len(graph.tables) + compute_offsets(concat_ints([math.prod(shape) for shape in shapes]))
    graph = graph.append_factors(
        concat_ints([long_sum.variable for long_sum in partition.sums]),
        offsets[:-1],
        np.repeat(np.arange(len(scopes)), [len(scope) for scope in scopes]),
        concat_ints(*scopes),
        concat_ints(*(compute_message_strides((1, *shape)) for shape in shapes)),
    )
    return graph._replace(tables=np.pad(graph.tables, (0, offsets[-1] - offsets[0]))), offsets


def _build_plan(problem: GroundProblem) -> ConvolutionPlan:
    partition = partition_terms(problem.network, problem.is_relevant)
    network, is_inner = partition.network, partition.factor_blocks >= 0
    flop_count, memory_bytes = _estimate_convolution_cost(partition)
    if flop_count > MAX_CONVOLUTION_FLOPS:
        raise Unsupported(f"its convolutions need about {flop_count:.0e} multiplications")
    inner_graph = build_factor_graph(network, is_inner).reduce_by_evidence(network.observed)
    is_kept = np.pad(partition.is_boundary, (0, len(inner_graph.cardinalities) - len(is_inner)))
    inner_order = choose_elimination_order(
        inner_graph, get_tuning().max_factor_size, np.where(is_kept, -1, len(is_kept))
    )
    is_left = np.append(inner_order.is_remaining, False)
    if (inner_order.is_remaining & ~is_kept).any() or is_left[inner_graph.solved_variables].any():
        raise Unsupported("a block of the terms of a sum is too wide to eliminate")
    memory_bytes += estimate_elimination_cost(inner_order, inner_graph).memory_bytes
    if memory_bytes > (available_bytes := min(problem.settings.available_bytes, get_available_memory())):
        raise Unsupported(f"it needs {format_shortage(memory_bytes, available_bytes)}")

    is_outer = np.pad(problem.is_relevant, (0, len(is_inner) - len(problem.is_relevant))) & ~is_inner
    is_outer[[long_sum.variable for long_sum in partition.sums]] = False
    outer_graph, table_offsets = _append_sum_factors(build_factor_graph(network, is_outer), partition)
    outer_graph = outer_graph.reduce_by_evidence(network.observed)
    outer = plan_exact_inference(network, outer_graph, available_bytes - memory_bytes)
    memory_bytes += outer.cost.memory_bytes
    return ConvolutionPlan(
        problem, partition, inner_graph, inner_order, outer_graph, outer.order, table_offsets, memory_bytes
    )


def _build_sum_factors(partition: BlockPartition, inner_plan: EliminationPlan, values: FloatArray) -> list[SumFactor]:
    residual, sum_indices = inner_plan.residual, np.full(len(partition.factor_blocks), -1)
    for index, long_sum in enumerate(partition.sums):
        sum_indices[long_sum.blocks] = index
    blocks = partition.factor_blocks[residual.owners]
    arities = np.bincount(residual.factors, minlength=len(blocks))
    edge_offsets, factors = compute_offsets(arities), []
    for long_sum, message_ids in zip(partition.sums, iter_group_indices(sum_indices[blocks]), strict=True):
        edges = concat_ranges(edge_offsets[message_ids], arities[message_ids])
        messages = residual._replace(
            offsets=residual.offsets[message_ids],
            factors=np.repeat(np.arange(len(message_ids)), arities[message_ids]),
            variables=residual.variables[edges],
            strides=residual.strides[edges],
        )
        factors.append(SumFactor(partition.network, long_sum, messages, blocks[message_ids], values))
    return factors


class _OuterPosterior(NamedTuple):
    """The result of the outer plan. `cell_posteriors` has the posterior of each cell of each sum's factor."""

    log_evidence: float
    marginals: FloatArray
    cell_posteriors: list[FloatArray]


def _solve_outer_graph(plan: ConvolutionPlan, factors: list[SumFactor]) -> _OuterPosterior:
    """Eliminate the outer graph, and resolve more totals of `factors` until the others are negligible.

    Raises:
        ZeroProbabilityError: If the evidence is impossible.
        Unsupported: If the evidence falls on totals that no tilt resolves.
    """
    graph, offsets = plan.outer_graph, plan.table_offsets
    # The backward pass returns the joint of each input from `factor_count` on, so this includes the sums' factors.
    outer_plan = build_elimination_plan(plan.outer_order, graph)
    outer_plan = outer_plan._replace(factor_count=outer_plan.factor_count - len(factors))

    def run_passes(sum_tables: list[FloatArray]) -> _OuterPosterior:
        tables = np.concatenate([graph.tables[: offsets[0]], *map(np.ravel, sum_tables)])
        forward_pass = run_forward_pass(outer_plan, tables)
        if (log_evidence := compute_log_evidence(outer_plan, forward_pass)) == -np.inf:
            raise ZeroProbabilityError
        joints = np.zeros(outer_plan.value_count)
        marginals = run_backward_pass(outer_plan, forward_pass, graph.cardinalities, joints=joints)
        return _OuterPosterior(log_evidence, marginals, np.split(joints, offsets)[1:-1])

    for _ in range(_MAX_REFINEMENTS):
        tables, masks = [factor.get_log_table() for factor in factors], list(map(SumFactor.get_resolved_mask, factors))
        posterior = run_passes(tables)
        if not sum(map(SumFactor.refine_table, factors, posterior.cell_posteriors, strict=True)):
            break
    unresolved = sum(cells[~mask.ravel()].sum() for cells, mask in zip(posterior.cell_posteriors, masks, strict=True))
    if unresolved > _MAX_UNRESOLVED_POSTERIOR:
        raise Unsupported("the evidence requires a total that is far less probable than its neighbors")
    if unresolved:
        return run_passes([np.where(mask, table, -np.inf) for table, mask in zip(tables, masks, strict=True)])
    return posterior


class ConvolutionEngine:
    """Exact marginals where the terms of each long sum are independent given a few shared variables."""

    name = "tilted convolution"
    operations = frozenset({Operation.MARGINALS})

    def build_plan(self, problem: InferenceProblem, request: PlanRequest) -> ConvolutionPlan:
        ground_problem = problem.ground()
        try:
            plan = _build_plan(ground_problem)
        except RefusedError as refusal:
            raise Unsupported(refusal.problem) from None
        reject_inexact_problem(ground_problem, request)
        return plan

    def run_plan(self, plan: ConvolutionPlan) -> GroundResult:
        progress, inner_plan = (
            plan.problem.settings.progress,
            build_elimination_plan(plan.inner_order, plan.inner_graph),
        )
        forward_pass = run_forward_pass(
            inner_plan, plan.inner_graph.tables, lambda fraction: progress("eliminating", fraction)
        )
        factors = _build_sum_factors(plan.partition, inner_plan, forward_pass.values)
        posterior = _solve_outer_graph(plan, factors)

        cardinalities = plan.problem.network.cardinalities
        marginals = posterior.marginals[: cardinalities.sum()]
        if (plan.inner_order.rounds[plan.problem.targets] >= 0).any():
            joints = np.zeros(inner_plan.value_count)
            for factor, cell_posteriors in zip(factors, posterior.cell_posteriors, strict=True):
                factor.distribute_posteriors(cell_posteriors, joints)
            marginals += run_backward_pass(
                inner_plan,
                forward_pass,
                plan.inner_graph.cardinalities,
                lambda fraction: progress("finding marginals", fraction),
                joints,
            )[: len(marginals)]
        return build_exact_result(
            plan.problem, cardinalities, marginals, forward_pass.log_scale + posterior.log_evidence
        )
