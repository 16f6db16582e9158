"""`whatif` on Spark: the hierarchical plan runs once for the baseline, and once for each batch of scenarios."""

import numpy as np

from prmdb.arrays import IntArray
from prmdb.batching import BatchStack, bisect_batch
from prmdb.compiler.pruning import build_template_graph
from prmdb.compiler.query import CompiledQuery
from prmdb.engines.base import Operation
from prmdb.engines.hierarchical.result import HierarchicalResult
from prmdb.engines.results import SparseMarginals
from prmdb.engines.settings import EngineSettings
from prmdb.errors import DatabaseError, ImpossibleEvidenceError, PrmdbError, RefusedError
from prmdb.planner.planner import choose_plan, run_plan, solve_marginals
from prmdb.planner.problem import TemplateProblem
from prmdb.scenarios import overlays
from prmdb.scenarios.baseline import WhatIfRequest
from prmdb.scenarios.evidence import build_key_filter
from prmdb.scenarios.results import ScenarioResults
from prmdb.scenarios.table import ScenarioTable
from prmdb.session import compile_query
from prmdb.skeleton.rows import PARTITION_COLUMN, count_rows

# A batch has a copy of every row for each of its scenarios. Above this size, copying costs more than another pass.
MAX_BATCH_ROWS = 2_000_000
MAX_PASSES = 100


def evaluate_scenarios_on_spark(
    request: WhatIfRequest, base_query: CompiledQuery, scenarios: ScenarioTable, results: ScenarioResults
) -> None:
    """Add the marginals of the baseline and of every scenario to `results`.

    An error that one scenario causes names that scenario.
    """
    database = request.source.database
    pending_batches = BatchStack(_split_into_batches(base_query, scenarios))
    targets = request.compile_targets(base_query, scenarios, build_key_filter)
    settings, progress = request.settings._replace(progress=lambda *_: None), request.settings.progress
    with database.temp_table_scope():
        baseline = solve_marginals(
            TemplateProblem(
                build_template_graph(base_query, targets, use_all_evidence=True), settings, may_fetch_rows=False
            )
        )
        for target in targets:
            keys, entries = baseline.get_marginals(target, None)
            assert isinstance(entries, SparseMarginals)
            results.add_baseline(results.encode_instances(target, keys), entries)
    for scenario_ids in pending_batches:
        progress("answering scenarios", scenario_ids[0] / len(scenarios.names))
        try:
            with database.temp_table_scope():
                _evaluate_batch(
                    request,
                    base_query,
                    scenarios.select_scenarios(database, scenario_ids),
                    scenario_ids,
                    settings,
                    results,
                )
        except PrmdbError as error:
            if len(scenario_ids) == 1:
                error.place = f"scenario {scenarios.names[scenario_ids[0]]}" + (error.place and f", {error.place}")
                raise
            if type(error) is DatabaseError:
                raise
            # Bisection isolates the scenario that causes an error, and separates scenarios that have no joint plan.
            pending_batches.push_batches(bisect_batch(scenario_ids))


def _split_into_batches(base_query: CompiledQuery, scenarios: ScenarioTable) -> list[IntArray]:
    """Split the ids of the possible scenarios into batches of up to `MAX_BATCH_ROWS` copied rows, or of one scenario.

    Raises:
        RefusedError: If there would be more than `MAX_PASSES` batches.
    """
    scenario_ids, skeleton = np.flatnonzero(~scenarios.is_impossible), base_query.skeleton
    relations = filter(None, (model_class.get_declared_relation() for model_class in skeleton.classes.values()))
    row_count = sum(count_rows(skeleton.database, dict.fromkeys(relations)).values())
    batch_size = max(MAX_BATCH_ROWS // max(row_count, 1), 1)
    if len(scenario_ids) > (max_scenarios := MAX_PASSES * batch_size):
        problem = (
            f"on Spark each scenario reads all {row_count:,} rows, so the limit is {max_scenarios:,} "
            f"scenarios, got {len(scenario_ids):,}"
        )
        raise RefusedError(scenarios.location, problem, "pass fewer scenarios, or run on Parquet files of the tables")
    return [scenario_ids[start : start + batch_size] for start in range(0, len(scenario_ids), batch_size)]


def _evaluate_batch(
    request: WhatIfRequest,
    base_query: CompiledQuery,
    batch: ScenarioTable,
    scenario_ids: IntArray,
    settings: EngineSettings,
    results: ScenarioResults,
) -> None:
    """Evaluate the scenarios of `batch`, and add their marginals to `results`.

    A single scenario that edits no rows or parameters needs no copy of the tables.
    """
    is_partitioned = len(scenario_ids) > 1
    needs_overlay = is_partitioned or overlays.needs_overlay(base_query.skeleton, batch)
    overlay = overlays.build_full_overlay(base_query.skeleton, batch, *scenario_ids) if needs_overlay else None
    query = compile_query(request.source, request.model, request.modifiers, overlay=overlay) if overlay else base_query
    query = overlays.apply_scenario_evidence(query, batch)
    targets = request.compile_targets(query, batch, overlays.build_has_line_predicate)
    # All evidence is kept, so that every observation of a scenario is checked for zero probability.
    graph = build_template_graph(query, targets, use_all_evidence=True)
    chosen = choose_plan(TemplateProblem(graph, settings, may_fetch_rows=False), Operation.MARGINALS)
    sql_executor = chosen.plan.sql_executor
    try:
        run_plan(chosen)
    except ImpossibleEvidenceError:
        results.is_impossible[sql_executor.find_impossible_partitions() if is_partitioned else scenario_ids] = True
    if results.is_impossible[scenario_ids].all():
        return
    target_marginals = [HierarchicalResult(sql_executor, None).fetch_marginals(target) for target in targets]
    for target, (key_arrays, entries) in zip(targets, target_marginals, strict=True):
        instance_scenario_ids = (
            np.asarray(key_arrays[PARTITION_COLUMN])
            if is_partitioned
            else np.full(len(key_arrays["key"]), scenario_ids[0])
        )
        name_codes = results.encode_instances(target, key_arrays["key"])
        results.add_marginals(instance_scenario_ids, np.broadcast_to(name_codes, len(instance_scenario_ids)), entries)
