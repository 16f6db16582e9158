"""The `whatif` command, which evaluates each scenario by the cheapest method that is valid for it.

The methods are incremental variable elimination on the baseline's plan, importance weighting of the baseline's samples,
a twin network that shares the baseline's posterior, and re-evaluation on edited copies of the rows. With
reals, low-rank updates and rejection sampling replace the first two.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np

from prmdb.arrays import BoolArray, IntArray, concat_ints
from prmdb.batching import BatchStack, bisect_batch
from prmdb.compiler.grouping import Grouping
from prmdb.compiler.pruning import build_template_graph
from prmdb.compiler.query import CompiledQuery
from prmdb.engines.base import Operation
from prmdb.engines.elimination.conflicts import ZeroProbabilityError
from prmdb.engines.elimination.incremental import IncrementalEliminator, ScenarioMarginals
from prmdb.engines.error_bounds import compute_posterior_error_bound, sum_error_bounds
from prmdb.engines.gibbs.engine import GibbsPlan
from prmdb.engines.problem import GroundProblem
from prmdb.engines.results import collect_row_marginals
from prmdb.engines.settings import resolve_settings
from prmdb.engines.totals.linear import format_interval_note
from prmdb.errors import ModelError, QuestionError, RefusedError
from prmdb.ground.evidence_changes import BASELINE_SCENARIO_ID, EvidenceChanges
from prmdb.ground.pruning import find_relevant_variables
from prmdb.options import InferenceOptions, QueryModifiers
from prmdb.output.result import Result
from prmdb.output.row_columns import RowColumns
from prmdb.planner.planner import choose_plan, create_sampler, get_discrete_settings, run_plan, solve_ground_marginals
from prmdb.planner.problem import build_target_problem
from prmdb.planner.total_terms import GroundTotal, ground_linear_totals
from prmdb.scenarios.baseline import WhatIfBaseline, WhatIfRequest
from prmdb.scenarios.evidence import (
    build_key_filter,
    compute_evidence_changes,
    list_evidence_targets,
    retract_replaced_observations,
)
from prmdb.scenarios.marginal_solver import MarginalSolver
from prmdb.scenarios.parser import read_scenarios
from prmdb.scenarios.reevaluation import ScenarioEvaluator
from prmdb.scenarios.results import ScenarioResults
from prmdb.scenarios.table import ASKED, ScenarioTable
from prmdb.scenarios.total_solver import TotalSolver
from prmdb.scenarios.twins import evaluate_on_twins
from prmdb.session import Project, compile_query
from prmdb_sql.option_names import quote_option
lazy from prmdb.engines.gibbs.importance import reweight_scenarios
lazy from prmdb.scenarios.real_baseline import RealBaseline
lazy from prmdb.scenarios.real_evidence import evaluate_evidence_changes
lazy from prmdb.scenarios.real_solver import RealSolver
lazy from prmdb.scenarios.spark import evaluate_scenarios_on_spark

# A batch whose combined changes make the plan too wide is bisected, down to this fraction of the scenarios.
_MIN_BATCH_FRACTION = 1 / 16
# A twin network can be wider than its scenarios, so an exact model uses one only if it has this many times fewer rows.
_MIN_TWIN_GAIN = 4


def run_whatif(
    project: Project,
    scenario_input: Any,
    targets: Sequence[str],
    modifiers: QueryModifiers,
    options: InferenceOptions,
    *,
    summary: bool = False,
    group_by: Sequence[str] = (),
    with_: Sequence[str] = (),
) -> Result:
    """Return the posterior of each of `targets` in each scenario, with its delta from the baseline.

    Args:
        scenario_input: A frame, a path, a table name or a SELECT of scenario lines.
        targets: The expressions to evaluate in every scenario, in addition to its `ask` lines.
        summary: Return a mean, a standard deviation and an interval for every numeric or boolean variable.
        group_by: Plain expressions, for each value of which an aggregate over a whole class is evaluated.
        with_: Plain columns of each variable's row to add, as they are in the baseline.
    """
    settings, texts, grouping = resolve_settings(options), tuple(dict.fromkeys(targets)), Grouping(group_by)
    with project.connect_source(options, hold_snapshot=True, allow_spark=True) as source:
        query = compile_query(source, project.model, modifiers)
        scenarios = read_scenarios(query, scenario_input)
        project.release_snapshot(source)
        if not targets and not scenarios.list_subjects(ASKED):
            fix = f"add {quote_option('target')}, or lines whose action is `ask`"
            raise QuestionError("whatif", "the scenarios have no target to evaluate", fix)
        row_columns = RowColumns(query, with_, expressions=targets)
        grouping.check_targets(query, texts)
        results = ScenarioResults(len(scenarios.names), texts)
        results.is_impossible |= scenarios.is_impossible
        request = WhatIfRequest(source, project.model, modifiers, texts, settings, grouping)
        has_reals = _involves_reals(request, query, scenarios)
        if not has_reals and project.model.find_real_attribute():
            settings = get_discrete_settings(settings)
        totals = ground_linear_totals(query, texts if summary and not has_reals else (), grouping, None, settings)
        request = request._replace(targets=tuple(text for text in texts if text not in totals), settings=settings)
        if has_reals:
            _evaluate_with_reals(request, query, scenarios, results)
        elif request.targets or scenarios.list_subjects(ASKED):
            (evaluate_scenarios_on_spark if source.is_remote else _evaluate_marginals)(
                request, query, scenarios, results
            )
        if totals:
            _evaluate_totals(request._replace(targets=tuple(totals)), query, scenarios, results, list(totals.values()))
        columns = results.build_columns(scenarios.names, grouping, settings.interval if summary else None)
        return row_columns.add_to(Result(columns, (*_generate_notes(results, columns["method"]), *scenarios.notes)))


def _generate_notes(results: ScenarioResults, methods: np.ndarray) -> Iterator[str]:
    if (methods == "sampled").any():
        yield "Sampled: each error is half the width of a 95% interval of the delta."
    if (methods == "approximate").any():
        yield "The Gaussian at the mode stands for each posterior. Its error is unknown, and can be large."
    if results.summaries.interval_error:
        yield format_interval_note(results.summaries.interval_error)
    if impossible_count := int(results.is_impossible.sum()):
        yield (
            f"{impossible_count:,} of the {len(results.is_impossible):,} scenarios cannot happen under the model "
            f"and its evidence."
        )


def _evaluate_totals(
    request: WhatIfRequest,
    query: CompiledQuery,
    scenarios: ScenarioTable,
    results: ScenarioResults,
    totals: list[GroundTotal],
) -> None:
    """Add the summaries of the baseline's `totals` in every scenario to `results`."""
    solver = TotalSolver(request, query, totals, results)
    pending_ids = evaluate_on_twins(request, query, scenarios, solver, np.flatnonzero(~results.is_impossible))
    solver.record_baseline()
    if len(pending_ids):
        ScenarioEvaluator(request, query, scenarios, results, solver).evaluate_scenarios(pending_ids)


def _involves_reals(request: WhatIfRequest, query: CompiledQuery, scenarios: ScenarioTable) -> bool:
    """Return whether the targets, the evidence or the lines read a real. On Spark, the planner refuses those."""
    if request.source.is_remote or not request.model.find_real_attribute():
        return False
    targets = [*request.compile_targets(query, scenarios, build_key_filter), *list_evidence_targets(query, scenarios)]
    return build_template_graph(query, targets, use_all_evidence=True).has_reals


def _evaluate_with_reals(
    request: WhatIfRequest, query: CompiledQuery, scenarios: ScenarioTable, results: ScenarioResults
) -> None:
    """Add the results of the baseline and of every scenario of a model with reals to `results`."""
    baseline = RealBaseline(request, query, scenarios, results, run_data_checks=True)
    baseline.check_result_size()
    solver = RealSolver(baseline)
    pending_ids = evaluate_evidence_changes(solver, np.flatnonzero(~results.is_impossible))
    if solver.has_real_targets:
        pending_ids = evaluate_on_twins(request, query, scenarios, solver, pending_ids)
    solver.record_baseline()
    if len(pending_ids):
        ScenarioEvaluator(request, query, scenarios, results, solver).evaluate_scenarios(pending_ids)


def _evaluate_marginals(
    request: WhatIfRequest, query: CompiledQuery, scenarios: ScenarioTable, results: ScenarioResults
) -> None:
    """Add the marginals of the baseline and of every scenario to `results`."""
    baseline = WhatIfBaseline(request, query, scenarios, results, run_data_checks=True)
    baseline.check_result_size()
    changes = compute_evidence_changes(query, scenarios, baseline.grounding)
    results.is_impossible |= changes.is_impossible
    problem = build_target_problem(baseline.graph, baseline.grounding, request.settings)
    chosen = choose_plan(problem, Operation.MARGINALS)
    solver, is_pending = MarginalSolver(baseline, not isinstance(chosen.plan, GibbsPlan)), ~results.is_impossible
    create_evaluator = cache(partial(ScenarioEvaluator, request, query, scenarios, results, solver))
    if solver.is_exact:
        solver.record_baseline(baseline.grounding, run_plan(chosen).marginals, baseline.target_instances)
        # Incremental elimination holds every bucket in memory. In SQL, the scenarios are copies of their rows.
        pending_ids = np.flatnonzero(
            is_pending if chosen.plan.is_sql else _evaluate_exactly(baseline, changes, is_pending)
        )
        if len(pending_ids):
            affected_rows = create_evaluator().affected_rows
            max_copies = (
                affected_rows.copied_row_counts[pending_ids].sum() / _MIN_TWIN_GAIN - affected_rows.row_graph.row_count
            )
            pending_ids = evaluate_on_twins(request, query, scenarios, solver, pending_ids, max_copies)
    else:
        results.posterior_error_bound = problem.check_posterior_error_bound()
        pending_ids = np.flatnonzero(_evaluate_by_reweighting(solver, problem, changes, is_pending))
        pending_ids = evaluate_on_twins(request, query, scenarios, solver, pending_ids)
        if not solver.has_baseline:
            marginals = solve_ground_marginals(problem._replace(settings=solver.get_settings())).marginals
            solver.record_baseline(baseline.grounding, marginals, baseline.target_instances)
    if len(pending_ids):
        create_evaluator().evaluate_scenarios(pending_ids)


def _evaluate_exactly(baseline: WhatIfBaseline, changes: EvidenceChanges, is_pending: BoolArray) -> BoolArray:
    """Evaluate the scenarios that only change evidence, by incremental elimination on the baseline's plan.

    Returns:
        A mask of the scenarios that are still pending.
    """
    is_pending = is_pending.copy()
    all_ids = np.flatnonzero(is_pending & ~baseline.scenarios.changes_structure)
    pending_batches = BatchStack([all_ids])
    min_batch_size = max(1, len(all_ids) * _MIN_BATCH_FRACTION)
    for scenario_ids in pending_batches:
        try:
            is_pending[_evaluate_incrementally(baseline, changes, scenario_ids)] = False
        except RefusedError, ModelError, QuestionError:
            # Retracting stored observations widens the plan, and can expose an error that few scenarios have.
            if len(scenario_ids) > min_batch_size:
                pending_batches.push_batches(reversed(bisect_batch(scenario_ids)))
    return is_pending


def _evaluate_incrementally(baseline: WhatIfBaseline, changes: EvidenceChanges, scenario_ids: IntArray) -> IntArray:
    """Evaluate a batch of scenarios by incremental elimination, and return the ids of those that were evaluated."""
    request, scenarios = baseline.request, baseline.scenarios
    if changes.needs_regrounding[scenario_ids].any():
        scenarios = scenarios.select_scenarios(request.source.database, scenario_ids)
        if retraction := retract_replaced_observations(baseline.query, scenarios):
            query, retracted_scenarios = retraction
            baseline = WhatIfBaseline(request, query, retracted_scenarios, baseline.results)
            changes = compute_evidence_changes(query, retracted_scenarios, baseline.grounding)
    scenario_ids = scenario_ids[~changes.needs_regrounding[scenario_ids]]
    if not len(scenario_ids):
        return scenario_ids
    network, scenario_count = baseline.grounding.network, len(scenarios.names)
    baseline.results.is_impossible[scenario_ids] |= changes.is_impossible[scenario_ids]
    changes = changes.filter_lines(np.isin(changes.scenarios, concat_ints(scenario_ids, BASELINE_SCENARIO_ID)))
    pair_scenario_ids, variables = baseline.list_requested_variables(scenario_ids)
    is_relevant = find_relevant_variables(
        network, variables, concat_ints(baseline.grounding.query_evidence, changes.variables), use_all_evidence=False
    )
    error_bound = compute_posterior_error_bound(sum_error_bounds(baseline.grounding, is_relevant), None)
    if 2 * error_bound > request.settings.bound_tolerance:
        return concat_ints()
    # If stored evidence is impossible in a part that the baseline pruned, the scenarios are left for re-evaluation.
    with suppress(ZeroProbabilityError):
        engine = IncrementalEliminator(network, is_relevant, changes, scenario_count, request.settings.available_bytes)
        paired_marginals, is_impossible = engine.compute_marginals(
            pair_scenario_ids, variables, partial(request.settings.progress, "answering scenarios")
        )
        baseline.results.is_impossible |= is_impossible
        baseline.results.posterior_error_bound = max(baseline.results.posterior_error_bound, error_bound)
        _record_paired_marginals(baseline, scenario_ids, paired_marginals)
        return scenario_ids
    return concat_ints()


def _evaluate_by_reweighting(
    solver: MarginalSolver, problem: GroundProblem, changes: EvidenceChanges, is_pending: BoolArray
) -> BoolArray:
    """Evaluate the scenarios that only add observations, by importance weighting of the baseline's sampled worlds.

    If any worlds are sampled, they also provide the baseline's marginals.

    Returns:
        A mask of the scenarios that are still pending.
    """
    baseline, scenario_ids = solver.baseline, np.flatnonzero(is_pending & changes.only_observes)
    if not len(scenario_ids):
        return is_pending
    observations = changes.filter_lines(np.isin(changes.scenarios, scenario_ids))
    reweighted = reweight_scenarios(
        problem, observations, len(is_pending), *baseline.list_requested_variables(scenario_ids), create_sampler
    )
    if reweighted is None:
        return is_pending
    solver.record_baseline(baseline.grounding, reweighted.baseline, baseline.target_instances)
    scenario_ids = scenario_ids[reweighted.is_answered[scenario_ids]]
    _record_paired_marginals(baseline, scenario_ids, reweighted.paired)
    return is_pending & ~np.isin(np.arange(len(is_pending)), scenario_ids)


def _record_paired_marginals(
    baseline: WhatIfBaseline, scenario_ids: IntArray, paired_marginals: ScenarioMarginals
) -> None:
    variable_count = len(baseline.grounding.network.cardinalities)
    for target, pair_scenario_ids, rows, name_codes in baseline.iter_requested_instances(scenario_ids):

        def read_entries(
            instances: IntArray,
            variables: IntArray,
            state_indices: IntArray,
            pair_scenario_ids: IntArray = pair_scenario_ids,
        ) -> tuple[Any, Any]:
            entry_indices = (
                paired_marginals.starts[
                    np.searchsorted(paired_marginals.keys, pair_scenario_ids[instances] * variable_count + variables)
                ]
                + state_indices
            )
            return paired_marginals.probabilities[entry_indices], paired_marginals.errors[entry_indices]

        baseline.results.add_marginals(
            pair_scenario_ids,
            name_codes,
            collect_row_marginals(baseline.grounding, target.template, rows, read_entries),
        )
