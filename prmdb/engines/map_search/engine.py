"""The MAP assignment of a problem's targets: exact if the elimination plan fits, and otherwise by local search."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, IntArray, concat_ints
from prmdb.engines.base import Operation, PlanRequest
from prmdb.engines.elimination import numpy_executor
from prmdb.engines.elimination.conflicts import ZeroProbabilityError
from prmdb.engines.elimination.engine import plan_exact_inference
from prmdb.engines.elimination.max_product import (
    MarginalMapGraph,
    build_marginal_map_graph,
    choose_summation_order,
    find_determined_variables,
    run_max_product,
    sum_out_variables,
)
from prmdb.engines.elimination.ordering import choose_elimination_order
from prmdb.engines.elimination.plan import build_elimination_plan, estimate_elimination_cost
from prmdb.engines.error_bounds import sum_error_bounds
from prmdb.engines.problem import GroundProblem, InferenceProblem
from prmdb.errors import RefusedError, format_list
from prmdb.ground.factor_graph import FactorGraph
from prmdb.ground.network import GroundNetwork
from prmdb.tuning import get_tuning
from prmdb_sql.option_names import format_option
lazy from prmdb.engines.gibbs.sampler import PosteriorSampler
lazy from prmdb.engines.gibbs.schedule import build_schedule, find_evidence_ancestors
lazy from prmdb.engines.gibbs.sweeps import SweepRunner
lazy from prmdb.engines.map_search.local_search import run_local_search


class MapAssignment(NamedTuple):
    """`states` is indexed by variable. `approximation_reason` explains why they may not be optimal, or is None."""

    states: IntArray
    log_probability: float | None
    approximation_reason: str | None


class MapPlan(NamedTuple):
    problem: GroundProblem
    require_exact: bool


class MapSearchEngine:
    """Max-product elimination, followed by local search over the variables that are too wide to eliminate.

    Args:
        create_sampler: Returns the posterior sampler from which local search draws its initial assignments.
    """

    name = "MAP search"
    operations = frozenset({Operation.MAP})

    def __init__(self, create_sampler: Callable[[GroundProblem], PosteriorSampler]) -> None:
        self._create_sampler = create_sampler

    def build_plan(self, problem: InferenceProblem, request: PlanRequest) -> MapPlan:
        return MapPlan(problem.ground(), request.require_exact)

    def run_plan(self, plan: MapPlan) -> MapAssignment:
        return _find_map_assignment(plan, self._create_sampler)


def _find_map_assignment(plan: MapPlan, create_sampler: Callable[[GroundProblem], PosteriorSampler]) -> MapAssignment:
    """Return the most probable joint states of the targets of `plan`.

    Raises:
        ZeroProbabilityError: If the evidence is impossible.
    """
    problem, network = plan.problem, plan.problem.network
    is_map_variable = network.make_mask(problem.targets)
    # Values without random descendants can be computed last. That imports Numba, so small problems avoid it.
    is_deferred = problem.is_relevant & ~network.find_ancestors(
        problem.is_relevant & (~find_determined_variables(network, is_map_variable) | (network.observed >= 0))
    )
    if not is_deferred.any() or problem.is_relevant.sum() < get_tuning().min_variables_for_deferred_map:
        map_graph = build_marginal_map_graph(network, problem.is_relevant, is_map_variable)
        if (
            not is_deferred.any()
            or not choose_elimination_order(map_graph.factor_graph, get_tuning().max_cheap_map_cells).is_remaining.any()
        ):
            return _solve_marginal_map(plan, map_graph, create_sampler)
    assignment = _solve_marginal_map(
        plan, build_marginal_map_graph(network, problem.is_relevant & ~is_deferred, is_map_variable), create_sampler
    )
    return assignment._replace(states=_compute_deferred_values(network, is_deferred, assignment.states))


def _solve_marginal_map(
    plan: MapPlan, map_graph: MarginalMapGraph, create_sampler: Callable[[GroundProblem], PosteriorSampler]
) -> MapAssignment:
    problem = plan.problem
    network, settings, factor_graph = problem.network, problem.settings, map_graph.factor_graph
    settings.progress("eliminating", 0.0)
    order, reasons = choose_summation_order(map_graph, get_tuning().max_factor_size), []
    if sum_error_bounds(problem.grounding, problem.is_relevant).description:
        reasons.append("the model is recursive, so its probabilities are only bounded")
        if plan.require_exact:
            raise RefusedError(
                "an exact map", reasons[0], f"use {format_option('method', 'auto')} for an approximate answer"
            )
    is_unsummed = order.is_remaining & ~map_graph.is_maximized
    if is_unsummed.any() or estimate_elimination_cost(order, factor_graph).memory_bytes > settings.available_bytes:
        order = choose_summation_order(map_graph, get_tuning().max_cheap_map_cells)
        is_unsummed = order.is_remaining & ~map_graph.is_maximized
    if is_unsummed.any():
        names = format_list(
            network.templates[template_id]
            for template_id in np.unique(network.template_ids[factor_graph.sources[is_unsummed]])
        )
        if plan.require_exact:
            fix = (
                "name these as well, name fewer attributes, "
                f"or use {format_option('method', 'auto')} for an approximate answer"
            )
            raise RefusedError("an exact map", f"summing out {names} ties too many of the others together", fix)
        reasons.append(f"summing out {names} ties too many of the others together, so they were maximized instead")
    core, log_scale = sum_out_variables(order, factor_graph)

    states = np.zeros(len(core.cardinalities), np.int64)
    try:
        best = run_max_product(plan_exact_inference(network, core, settings.available_bytes).order, core)
    except RefusedError as error:
        if plan.require_exact:
            fix = (
                "name fewer attributes, observe more, "
                f"or use {format_option('method', 'auto')} for an approximate answer"
            )
            raise RefusedError("an exact map", error.problem, fix) from None

        best = run_max_product(choose_elimination_order(core, get_tuning().max_cheap_map_cells), core)
        states = run_local_search(problem, best.remaining_graph, map_graph.variable_indices, create_sampler)
        reasons.append("the network is too wide to eliminate, so this is the best that a local search found")
    else:
        if best.compute_log_weight() == -np.inf:
            raise ZeroProbabilityError
    best.backtrack_states(states)
    approximation_reason = "; and ".join(reasons) or None
    log_evidence = None if approximation_reason else _compute_log_evidence(problem, factor_graph)
    log_probability = None if log_evidence is None else min(log_scale + best.compute_log_weight() - log_evidence, 0)
    return MapAssignment(
        np.where(network.observed < 0, states[map_graph.variable_indices], network.observed),
        log_probability,
        approximation_reason,
    )


def _compute_log_evidence(problem: GroundProblem, factor_graph: FactorGraph) -> float | None:
    """Return the log probability of the evidence, or None if its elimination plan does not fit."""
    network, memory = problem.network, problem.settings.available_bytes
    factor_graph = factor_graph.select_factors(
        find_evidence_ancestors(network, problem.is_relevant)[factor_graph.owners]
    )
    try:
        plan = build_elimination_plan(plan_exact_inference(network, factor_graph, memory).order, factor_graph)
    except RefusedError:
        return None
    return numpy_executor.compute_log_evidence(plan, numpy_executor.run_forward_pass(plan, factor_graph.tables))


def _compute_deferred_values(network: GroundNetwork, is_deferred: BoolArray, states: IntArray) -> IntArray:
    """Compute the `is_deferred` variables by the sampler's ancestral pass, with all others observed at `states`."""

    schedule = build_schedule(
        network._replace(observed=np.where(is_deferred, -1, states)),
        is_deferred,
        np.flatnonzero(is_deferred),
        concat_ints(),
    )
    runner, states = SweepRunner(schedule.sweep_arrays.disable_totals()), schedule.initial_state.copy()
    runner.record_draws(states, concat_ints(), np.empty((1, 0), np.int32), np.arange(1), np.random.default_rng(0))
    return states
