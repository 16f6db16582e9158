"""The marginals of scenarios that have a ground network of their own, or share a twin network.

A sampled scenario runs on the random numbers of the baseline, and the error of a delta comes from the differences
between corresponding chains. That error is valid however strongly the common random numbers correlate the chains.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from prmdb.arrays import FloatArray, IntArray, concat_ints
from prmdb.compiler.query import CompiledQuery
from prmdb.engines.base import Operation
from prmdb.engines.gibbs.engine import GibbsPlan
from prmdb.engines.intervals import compute_half_widths
from prmdb.engines.problem import GroundProblem
from prmdb.engines.results import (
    GroundMarginals,
    GroundResult,
    SparseMarginals,
    collect_row_marginals,
    fetch_target_keys,
)
from prmdb.engines.settings import EngineSettings
from prmdb.ground.grounder import Grounding
from prmdb.ir.graph import QueryTarget
from prmdb.planner.planner import ChosenPlan, choose_plan, run_plan
from prmdb.planner.problem import build_target_problem
from prmdb.scenarios import table
from prmdb.scenarios.baseline import BuildRowFilter, WhatIfBaseline
from prmdb.scenarios.solver import CopiedBatch
from prmdb.scenarios.table import ScenarioTable
from prmdb.scenarios.twin_network import ScenarioInstances, TwinNetwork, iter_twin_instances

_ENTRY_BATCH_SIZE = 2**15


class _BaselineChains(NamedTuple):
    """The entries of a sampled baseline, sorted by key. The last is a certain one, which stands for all others."""

    keys: IntArray
    errors: FloatArray
    residuals: FloatArray


class MarginalSolver:
    """The `ScenarioSolver` for the marginals of the targets of `baseline`."""

    categories = (table.COLUMN, table.ROW, table.EVIDENCE, table.ASKED)

    def __init__(self, baseline: WhatIfBaseline, is_exact: bool) -> None:
        self.baseline, self.results, self.request, self.is_exact = (
            baseline,
            baseline.results,
            baseline.request,
            is_exact,
        )
        self.has_baseline, self._baseline_error = False, 0.0
        self._baseline_chains: _BaselineChains | None = None

    def compile_targets(
        self, query: CompiledQuery, scenarios: ScenarioTable, build_row_filter: BuildRowFilter
    ) -> list[QueryTarget]:
        return self.request.compile_targets(query, scenarios, build_row_filter)

    def get_settings(self) -> EngineSettings:
        """Return the settings of the next run. Its tolerance is what the baseline's error leaves, in quadrature."""
        settings = self.request.settings._replace(aligns_streams=True)
        if not self.has_baseline:
            return settings if self.is_exact else settings._replace(tolerance=settings.tolerance / math.sqrt(2))
        return settings._replace(
            tolerance=math.sqrt(settings.tolerance**2 - self._baseline_error**2),
            # Without the baseline's chains there is no paired error, so the samples must be independent.
            seed=settings.seed + (self._baseline_chains is None),
        )

    def record_baseline(
        self, grounding: Grounding, marginals: GroundMarginals, instances: list[tuple[QueryTarget, IntArray, IntArray]]
    ) -> None:
        """Record the baseline's `marginals` of `instances`, each a target with its rows and their name codes."""
        self.results.posterior_error_bound = max(self.results.posterior_error_bound, marginals.posterior_error_bound)
        self.results.is_baseline_sampled, self.has_baseline = marginals.errors is not None, True
        self._baseline_error = 0.0 if marginals.errors is None else float(marginals.errors.max(initial=0))
        keys, errors, entry_indices = [concat_ints(2**62)], [np.zeros(1)], [concat_ints(-1)]
        for target, rows, name_codes in instances:
            entries, indices = _collect_entries(grounding, marginals, target, rows)
            self.results.add_baseline(name_codes, entries)
            keys.append(self.results.encode_entries(name_codes, entries))
            errors.append(entries.errors)
            entry_indices.append(indices)
        if marginals.get_chain_residuals:
            order = np.argsort(all_keys := concat_ints(*keys))
            residuals = marginals.get_chain_residuals(concat_ints(*entry_indices)[order])
            self._baseline_chains = _BaselineChains(all_keys[order], np.concatenate(errors)[order], residuals)

    def solve_twin(self, scenario_ids: IntArray, query: CompiledQuery, twin: TwinNetwork) -> bool:
        graph = twin.graph._replace(use_all_evidence=False)
        problem = build_target_problem(graph, twin.grounding, self.get_settings())
        chosen = choose_plan(problem, Operation.MARGINALS)
        if self.is_exact and isinstance(chosen.plan, GibbsPlan):
            return False
        instances = list(iter_twin_instances(self.baseline, scenario_ids, twin, twin.grounding))
        baseline_instances = [(part.copies.target, part.baseline_rows, part.baseline_codes) for part in instances]
        marginals = run_plan(chosen).marginals
        if not self.has_baseline:
            self.record_baseline(twin.grounding, marginals, baseline_instances)
            if marginals.errors is not None and not marginals.get_chain_residuals:
                # Chains in different modes give no paired errors, so the scenarios need an independent run.
                return self.solve_twin(scenario_ids, query, twin)
        self._record_scenarios(scenario_ids, problem, marginals, [part.copies for part in instances], run_plan)
        for part in instances:
            self.results.add_unchanged(*part.unchanged_pairs)
        return True

    def solve_batch(self, batch: CopiedBatch) -> bool:
        settings = self.get_settings()._replace(progress=lambda *_: None)
        problem = build_target_problem(batch.graph, batch.grounding, settings)
        chosen = choose_plan(problem, Operation.MARGINALS)
        if self.is_exact and len(batch.scenario_ids) > 1 and isinstance(chosen.plan, GibbsPlan):
            return False
        marginals, instances = _run_engine(chosen).marginals, []
        for target in batch.graph.targets:
            rows, keys = fetch_target_keys(batch.grounding, target)
            name_codes = self.results.encode_instances(target, keys, np.arange(len(rows)))
            instances.append(
                ScenarioInstances(target, rows, batch.get_scenario_ids(target.template.relation)[rows], name_codes)
            )
        self._record_scenarios(batch.scenario_ids, problem, marginals, instances, _run_engine)
        root_relation = self.baseline.query.skeleton.root_relation
        for target, scenario_ids, rows, name_codes in self.baseline.iter_requested_instances(batch.scenario_ids):
            pairs = batch.find_unaffected(target, root_relation, scenario_ids, rows)
            self.results.add_unchanged(scenario_ids[pairs], name_codes[pairs])
        return True

    def _record_scenarios(
        self,
        scenario_ids: IntArray,
        problem: GroundProblem,
        marginals: GroundMarginals,
        instances: list[ScenarioInstances],
        run: Callable[[ChosenPlan], GroundResult],
    ) -> None:
        """Record the `marginals` of `instances`. While a paired error exceeds the tolerance, `run` samples longer."""
        results, is_paired = self.results, self._baseline_chains is not None and marginals.errors is not None
        while True:
            entries = list(self._iter_entries(problem.grounding, marginals, instances, is_paired))
            max_error = max((part.errors.max(initial=0) for part in entries), default=0)
            if not is_paired or max_error <= self.request.settings.tolerance:
                break
            problem = problem._replace(settings=problem.settings._replace(tolerance=0.8 * problem.settings.tolerance))
            marginals = run(choose_plan(problem, Operation.MARGINALS)).marginals
        results.posterior_error_bound = max(results.posterior_error_bound, marginals.posterior_error_bound)
        results.is_sampled[scenario_ids], results.is_independent[scenario_ids] = (
            marginals.errors is not None,
            not is_paired,
        )
        for part, part_entries in zip(instances, entries, strict=True):
            results.add_marginals(part.scenario_ids, part.name_codes, part_entries)

    def _iter_entries(
        self, grounding: Grounding, marginals: GroundMarginals, instances: list[ScenarioInstances], is_paired: bool
    ) -> Iterator[SparseMarginals]:
        """Yield the entries of each of `instances`. If `is_paired`, their errors are those of the deltas."""
        for target, rows, _, name_codes in instances:
            entries, entry_indices = _collect_entries(grounding, marginals, target, rows)
            if not is_paired or not (chains := self._baseline_chains):
                yield entries
                continue
            keys = self.results.encode_entries(name_codes, entries)
            bases = np.searchsorted(chains.keys, keys)
            bases[chains.keys[bases] != keys] = -1
            # The sum of two errors bounds that of the difference, whatever their correlation.
            errors = entries.errors + chains.errors[bases]
            for start in range(0, len(keys), _ENTRY_BATCH_SIZE) if marginals.get_chain_residuals else ():
                assert marginals.get_chain_residuals
                batch = slice(start, start + _ENTRY_BATCH_SIZE)
                residuals = marginals.get_chain_residuals(entry_indices[batch]), chains.residuals[:, bases[batch]]
                # What an error has beyond the spread of the chains bounds the worlds that they did not visit.
                unseen_squares = sum(
                    np.maximum(side_errors**2 - compute_half_widths(side_residuals) ** 2, 0)
                    for side_errors, side_residuals in zip(
                        (entries.errors[batch], chains.errors[bases[batch]]), residuals, strict=True
                    )
                )
                paired_errors = np.sqrt(compute_half_widths(residuals[0] - residuals[1]) ** 2 + unseen_squares)
                errors[batch] = np.minimum(errors[batch], paired_errors)
            yield entries._replace(errors=errors)


def _run_engine(chosen: ChosenPlan) -> GroundResult:
    """Run `chosen`. Unlike `run_plan`, this leaves `ZeroProbabilityError` to the caller."""
    return chosen.engine.run_plan(chosen.plan)


def _collect_entries(
    grounding: Grounding, marginals: GroundMarginals, target: QueryTarget, rows: IntArray
) -> tuple[SparseMarginals, IntArray]:
    """Return the entries of `target` on `rows`, and the index of each sampled one in `marginals`, or else -1."""

    def read_entries(_: IntArray, variables: IntArray, domain_indices: IntArray) -> tuple[FloatArray, FloatArray]:
        indices = marginals.starts[variables] + domain_indices
        # The indices take the position of the errors, and so follow their entries through the selection of states.
        return marginals.probabilities[indices], (indices + 1.0) * (marginals.errors is not None)

    entries = collect_row_marginals(grounding, target.template, rows, read_entries)
    indices = entries.errors.astype(np.int64) - 1
    if marginals.errors is None:
        return entries, indices
    return entries._replace(errors=np.append(marginals.errors, 0)[indices]), indices
