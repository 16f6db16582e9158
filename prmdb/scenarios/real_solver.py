"""The results of scenarios on a model with reals, from a ground network of their own or from a twin network."""

import math
from typing import Any

import numpy as np

from prmdb.arrays import IntArray
from prmdb.compiler.query import CompiledQuery
from prmdb.engines.continuous.plan import ContinuousPlan
from prmdb.engines.results import NumericSummary, SparseMarginals, fetch_target_keys, take_instances
from prmdb.engines.settings import EngineSettings
from prmdb.ground.evidence_changes import BASELINE_SCENARIO_ID
from prmdb.ir.graph import QueryTarget
from prmdb.planner.planner import run_plan
from prmdb.planner.problem import check_data
from prmdb.scenarios import table
from prmdb.scenarios.baseline import BuildRowFilter
from prmdb.scenarios.real_baseline import GroundParts, RealBaseline, is_sampled_plan
from prmdb.scenarios.real_twins import RealTwinNetwork
from prmdb.scenarios.solver import CopiedBatch
from prmdb.scenarios.table import ScenarioTable
from prmdb.scenarios.twin_network import iter_twin_instances


class RealSolver:
    """The `ScenarioSolver` for the targets of `baseline`.

    Unless a scenario shares a run with the baseline, each of the two has its own seed and half the squared tolerance.
    """

    categories = (table.COLUMN, table.ROW, table.EVIDENCE, table.ASKED)

    def __init__(self, baseline: RealBaseline) -> None:
        self.baseline, self.results, self.request = baseline, baseline.results, baseline.request
        settings, graph = self.request.settings, baseline.graph
        self._real_templates = {template for template in (*graph.templates, *graph.inputs) if template.is_real}
        self._settings = settings._replace(tolerance=settings.tolerance / math.sqrt(2))
        self._plans = baseline.parts.choose_plans(
            self._settings, [target for target, _, _ in baseline.target_instances]
        )
        self.is_exact, self._has_baseline = not any(map(is_sampled_plan, self._plans)), False
        self.settings: EngineSettings = (settings if self.is_exact else self._settings)._replace(seed=settings.seed + 1)

    @property
    def has_real_targets(self) -> bool:
        """Whether every target is answered by the engine for reals, as a twin network requires."""
        parts, instances = self.baseline.parts, self.baseline.target_instances
        return all(parts.graphs[parts.find_part(target.template)].has_reals for target, _, _ in instances)

    def compile_targets(
        self, query: CompiledQuery, scenarios: ScenarioTable, build_row_filter: BuildRowFilter
    ) -> list[QueryTarget]:
        return self.request.compile_targets(query, scenarios, build_row_filter)

    def record_marginals(
        self,
        scenario_ids: IntArray | int,
        name_codes: IntArray,
        marginals: SparseMarginals | NumericSummary,
        method: str,
        deltas: Any = np.nan,
    ) -> None:
        """Record `marginals`, which have an instance for each of `name_codes`. `deltas` are as in `SummaryRows`."""
        results, scenario_ids = self.results, np.broadcast_to(scenario_ids, len(name_codes))
        results.is_approximate |= method == "approximate"
        if isinstance(marginals, NumericSummary):
            results.summaries.add_rows(scenario_ids, name_codes, marginals, method, deltas)
            return
        if method == "bounded":
            results.posterior_error_bound = max(results.posterior_error_bound, marginals.errors.max(initial=0))
            marginals = marginals._replace(errors=0 * marginals.errors)
        results.add_marginals(scenario_ids, name_codes, marginals)
        is_baseline = scenario_ids == BASELINE_SCENARIO_ID
        results.is_baseline_sampled |= method == "sampled" and bool(is_baseline.any())
        results.is_sampled[scenario_ids[~is_baseline]] |= method == "sampled"
        results.is_independent[scenario_ids[~is_baseline]] = True

    def record_unchanged(self, target: QueryTarget, scenario_ids: IntArray, name_codes: IntArray) -> None:
        """Record instances of the baseline's `target` that their scenarios do not affect."""
        is_real = target.template in self._real_templates
        (self.results.summaries if is_real else self.results).add_unchanged(scenario_ids, name_codes)

    def record_baseline(self) -> None:
        """Compute the baseline's marginals, unless a twin network has provided them."""
        if not self._has_baseline:
            part_results, self._has_baseline = list(map(run_plan, self._plans)), True
            for target, rows, name_codes in self.baseline.target_instances:
                result = part_results[self.baseline.parts.find_part(target.template)]
                marginals = result.get_row_marginals(target.template, rows)
                self.record_marginals(BASELINE_SCENARIO_ID, name_codes, marginals, result.method)

    def solve_twin(self, scenario_ids: IntArray, query: CompiledQuery, twin: RealTwinNetwork) -> bool:
        # The errors of one run are correlated, and their sum bounds that of a delta.
        shares_run = not self._has_baseline and not self.is_exact
        settings = self.request.settings._replace(tolerance=self.request.settings.tolerance / 2)
        parts = GroundParts(twin.graph, settings, twin.network)
        (chosen,) = parts.choose_plans(settings if shares_run else self.settings, list(twin.graph.targets))
        result, network = run_plan(chosen), twin.network

        def read_marginals(target: QueryTarget, rows: IntArray) -> Any:
            unique_rows, indices = np.unique(rows, return_inverse=True)
            return take_instances(result.get_row_marginals(target.template, unique_rows), indices)

        twin_instances = iter_twin_instances(self.baseline, scenario_ids, twin, network)
        for instances, (own_target, _, _) in zip(twin_instances, self.baseline.target_instances, strict=True):
            target, rows, ids, codes = instances.copies
            offset, baseline_rows = network.blocks[target.template].offset, instances.baseline_rows
            rows = network.replace_variables(offset + rows) - offset
            is_unchanged, deltas = np.isin(rows, baseline_rows), np.nan
            self.record_unchanged(own_target, *instances.unchanged_pairs)
            self.record_unchanged(own_target, ids[is_unchanged], codes[is_unchanged])
            rows, ids, codes = rows[~is_unchanged], ids[~is_unchanged], codes[~is_unchanged]
            marginals = read_marginals(target, rows)
            if shares_run:
                baseline = read_marginals(target, baseline_rows)
                self.record_marginals(BASELINE_SCENARIO_ID, instances.baseline_codes, baseline, result.method)
                if isinstance(baseline, NumericSummary):
                    indices = np.full(max(codes.max(initial=0), instances.baseline_codes.max(initial=0)) + 1, -1)
                    indices[instances.baseline_codes] = np.arange(len(baseline_rows))
                    deltas = marginals.means - np.append(baseline.means, np.nan)[indices[codes]]
                    errors = marginals.errors + np.append(baseline.errors, 0)[indices[codes]]
                    marginals = marginals._replace(errors=errors)
            self.record_marginals(ids, codes, marginals, result.method, deltas)
        self.results.is_correlated[scenario_ids], self._has_baseline = shares_run, self._has_baseline or shares_run
        return True

    def solve_batch(self, batch: CopiedBatch) -> bool:
        check_data(batch.graph)
        settings, targets = self.settings._replace(progress=lambda *_: None), list(batch.graph.targets)
        parts = GroundParts(batch.graph, settings)
        plans = parts.choose_plans(settings, targets, use_all_evidence=True)
        if isinstance(plan := plans[-1].plan, ContinuousPlan):
            # The conditions of several scenarios would have to hold in the same draw.
            if plan.posterior.has_events and len(batch.scenario_ids) > 1:
                return False
            # Planning has checked the evidence. That which cannot affect the targets would only slow the sampler.
            if plan.sampled_rules and not plan.posterior.has_events:
                plans[-1] = parts.choose_plans(settings, targets)[-1]
        part_results = list(map(run_plan, plans))
        for target in targets:
            network, result = parts.get_network(target.template), part_results[parts.find_part(target.template)]
            rows, keys = fetch_target_keys(network, target)
            self.record_marginals(
                batch.get_scenario_ids(target.template.relation, network.row_tables)[rows],
                self.results.encode_instances(target, keys, np.arange(len(rows))),
                result.get_row_marginals(target.template, rows),
                result.method,
            )
        root_relation = self.baseline.query.skeleton.root_relation
        for target, scenario_ids, rows, name_codes in self.baseline.iter_requested_instances(batch.scenario_ids):
            pairs = batch.find_unaffected(target, root_relation, scenario_ids, rows)
            self.record_unchanged(target, scenario_ids[pairs], name_codes[pairs])
        return True
