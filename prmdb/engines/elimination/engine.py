"""The ground variable elimination engine: exact inference on a ground network whose treewidth is small enough."""

from typing import NamedTuple

import numpy as np

from prmdb.arrays import (
    FloatArray,
    IntArray,
    compute_offsets,
    concat_ints,
)
from prmdb.budget import format_shortage, get_available_memory
from prmdb.engines.base import NotPreferred, Operation, PlanRequest, Unsupported
from prmdb.engines.elimination.conflicts import check_evidence_possible
from prmdb.engines.elimination.executors import EliminationExecutor, NumpyExecutor, SqlExecutor
from prmdb.engines.elimination.numpy_executor import ForwardPass
from prmdb.engines.elimination.ordering import EliminationOrder, choose_elimination_order
from prmdb.engines.elimination.plan import (
    EliminationCost,
    EliminationPlan,
    estimate_elimination_cost,
)
from prmdb.engines.error_bounds import sum_error_bounds
from prmdb.engines.problem import GroundProblem, InferenceProblem
from prmdb.engines.results import GroundMarginals, GroundResult
from prmdb.errors import RefusedError, format_list
from prmdb.ground.factor_graph import FactorGraph
from prmdb.ground.grounder import Grounding
from prmdb.ground.network import GroundNetwork
from prmdb.tuning import get_tuning
from prmdb_sql.option_names import format_option, quote_option


class CostedOrder(NamedTuple):
    """A feasible elimination order for a factor graph, with its estimated cost.

    Attributes:
        is_sql: Whether it runs in the database, and not in NumPy. The planner sets it, with its `executor_reason`.
    """

    factor_graph: FactorGraph
    order: EliminationOrder
    cost: EliminationCost
    is_sql: bool = False
    executor_reason: str = ""


def plan_exact_inference(
    network: GroundNetwork,
    factor_graph: FactorGraph,
    memory_bytes: int,
    can_spill: bool = False,
    stages: FloatArray | None = None,
) -> CostedOrder:
    """Choose an elimination order for `factor_graph`, without any arithmetic on probabilities.

    Args:
        can_spill: The SQL executor may run the plan, so its buckets and messages need no memory.
        stages: As for `choose_elimination_order`.

    Raises:
        RefusedError: If a bucket exceeds `max_factor_size`, or the estimated memory exceeds `memory_bytes` or what is
            available.
    """
    max_factor_size = get_tuning().max_factor_size
    order = choose_elimination_order(factor_graph, max_factor_size, stages=stages)
    cost = estimate_elimination_cost(order, factor_graph)
    memory_bytes = min(memory_bytes, get_available_memory())
    required_bytes = cost.index_bytes if can_spill else cost.memory_bytes
    if not order.is_remaining.any() and required_bytes <= memory_bytes:
        return CostedOrder(factor_graph, order, cost)
    if order.is_remaining.any():
        wide_variables = np.flatnonzero(order.is_remaining)
        min_log10_cells = order.costs[wide_variables][
            order.costs[wide_variables] > np.log2(max_factor_size)
        ].min() * np.log10(2)
        problem = (
            f"it needs a table of about 10^{min_log10_cells:.0f} cells or more, and the limit is {max_factor_size:,}"
        )
    else:
        costliest_variable = np.argmax(np.where(order.rounds >= 0, order.costs, -1))
        wide_variables = concat_ints(costliest_variable, order.neighbors[order.buckets == costliest_variable])
        problem = f"it needs {format_shortage(required_bytes, memory_bytes)}"
    counts = np.bincount(network.template_ids[factor_graph.sources[wide_variables]])
    names = format_list(
        f"{network.templates[template_id]} ({counts[template_id]:,})"
        for template_id in np.argsort(-counts)
        if counts[template_id]
    )
    fix = f"use {format_option('method', 'sample')}" + (
        ", or observe more of these" if order.is_remaining.any() else f", or raise {format_option('memory_limit')}"
    )
    raise RefusedError("exact inference", f"{problem}; what makes it wide is {names}", fix)


class GroundEliminationPlan(NamedTuple):
    """A feasible elimination order for the relevant factors of `problem`."""

    problem: GroundProblem
    costed_order: CostedOrder

    @property
    def is_sql(self) -> bool:
        return self.costed_order.is_sql

    def with_executor(self, is_sql: bool, reason: str) -> GroundEliminationPlan:
        return self._replace(costed_order=self.costed_order._replace(is_sql=is_sql, executor_reason=reason))

    def create_executor(self) -> EliminationExecutor:
        order, factor_graph = self.costed_order.order, self.costed_order.factor_graph
        if self.is_sql:
            return SqlExecutor(order, factor_graph, self.problem.grounding.row_tables.database)
        return NumpyExecutor(order, factor_graph)

    def run_forward_pass(self) -> tuple[EliminationPlan, ForwardPass]:
        """Run the forward pass in NumPy, for a sampler. Raise `ZeroProbabilityError` if the evidence is impossible."""
        executor = NumpyExecutor(self.costed_order.order, self.costed_order.factor_graph)
        return executor.plan, executor.run_forward_pass(self.problem.settings.progress)


def plan_ground_elimination(problem: GroundProblem, can_spill: bool = False) -> GroundEliminationPlan:
    """Choose an elimination order for `problem`. Raise `Unsupported` if none fits the limits."""
    try:
        costed_order = plan_exact_inference(
            problem.network, problem.build_factor_graph(), problem.settings.available_bytes, can_spill
        )
    except RefusedError as refusal:
        # The traceback would keep the refused plan's arrays alive while the sampler runs.
        raise Unsupported(refusal.problem, refusal.with_traceback(None)) from None
    return GroundEliminationPlan(problem, costed_order)


def reject_inexact_problem(problem: GroundProblem, request: PlanRequest) -> None:
    """Raise `Unsupported` if `request` requires an exact result, and `problem` depends on a recursive factor."""
    if (
        request.require_exact
        and problem.settings.bound_tolerance < np.inf
        and sum_error_bounds(problem.grounding, problem.is_relevant).description
    ):
        reason = "the answer depends on an infinite chain of generic instances, so it can only be bounded"
        raise Unsupported(reason, RefusedError("exact inference", reason, f"leave out {quote_option('method')}"))


def build_exact_result(
    problem: GroundProblem, cardinalities: IntArray, probabilities: FloatArray, log_evidence: float
) -> GroundResult:
    """Return the result of `problem`, given the concatenated marginals of variables with `cardinalities`."""
    marginals = GroundMarginals(
        compute_offsets(cardinalities),
        np.minimum(probabilities, 1),
        None,
        log_evidence,
        posterior_error_bound=problem.check_posterior_error_bound(log_evidence),
    )
    return GroundResult(problem.grounding, marginals)


class EliminationEngine:
    """Exact marginals by a forward and a backward pass of bucket elimination, in NumPy or in the database."""

    name = "ground elimination"
    operations = frozenset({Operation.MARGINALS, Operation.EXPECTED_COUNTS})

    def build_plan(self, problem: InferenceProblem, request: PlanRequest) -> GroundEliminationPlan:
        plan, tuning = plan_ground_elimination(problem.ground(), request.can_spill), get_tuning()
        cost = plan.costed_order.cost
        if request.operation is Operation.MARGINALS:
            reject_inexact_problem(plan.problem, request)
        elif (
            not request.is_required
            and cost.max_bucket_cells > tuning.max_exact_em_cells
            and cost.memory_bytes > tuning.max_exact_em_bytes
        ):
            raise NotPreferred("the plan is too costly to run in each iteration of EM")
        return plan

    def run_plan(self, plan: GroundEliminationPlan) -> GroundResult:
        problem, cardinalities = plan.problem, plan.costed_order.factor_graph.cardinalities
        log_evidence, probabilities = plan.create_executor().compute_marginals(problem.settings.progress)
        return build_exact_result(problem, cardinalities, probabilities, log_evidence)


class ConstraintCheckEngine:
    """Detects impossible evidence by eliminating only the factors that contain zeros, whatever the treewidth."""

    name = "constraint elimination"
    operations = frozenset({Operation.EVIDENCE_CHECK})

    def build_plan(self, problem: InferenceProblem, request: PlanRequest) -> Grounding:
        return problem.grounding

    def run_plan(self, plan: Grounding) -> None:
        check_evidence_possible(plan)
