"""Scenarios that only change the evidence of a model with reals, evaluated on the baseline's own ground network.

A Gaussian posterior takes exact low-rank updates. Any posterior serves discrete observations by rejection sampling.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from prmdb.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    compute_offsets,
    concat_ints,
    concat_ranges,
    find_reachable,
    iter_group_indices,
    split_batches,
)
from prmdb.budget import check_deadline
from prmdb.engines.continuous.plan import ContinuousPlan
from prmdb.engines.continuous.rejection import ConditionalEstimator
from prmdb.engines.continuous.result import ContinuousResult
from prmdb.engines.continuous.updates import LowRankUpdates, ObservationForms, UpdatedRows
from prmdb.errors import RefusedError
from prmdb.ground.continuous.conditionals import Conditional
from prmdb.ground.continuous.network import ContinuousNetwork
from prmdb.ground.evidence_changes import DO, FORGET, OBSERVE
from prmdb.ir.domains import build_state_index
from prmdb.ir.graph import QueryTarget
from prmdb.planner.planner import is_exact_required
from prmdb.scenarios.evidence import fetch_line_rows
from prmdb.scenarios.real_solver import RealSolver
from prmdb.scenarios.table import ASK, EVIDENCE, get_subject_template
from prmdb_sql.build import column, literal, template
from prmdb_sql.row_ids import ROW_ID_COLUMN

_MAX_BATCH_VALUES, _MAX_RANK = 2**22, 1_024
# With fewer scenarios, sampling each with control variates is faster than drawing worlds to reject.
_MIN_REJECTION_SCENARIOS = 4
_LINE_COUNTS_SQL = "SELECT scenario, count(*) AS n FROM $lines WHERE action <> $ask GROUP BY 1"


class _Lines(NamedTuple):
    """Evidence lines, sorted by scenario, with their encoded `values`."""

    scenario_ids: IntArray
    variables: IntArray
    actions: IntArray
    values: FloatArray


def evaluate_evidence_changes(solver: RealSolver, scenario_ids: IntArray) -> IntArray:
    """Record those of `scenario_ids` that the baseline's posterior can serve, and return the others."""
    baseline = solver.baseline
    graphs, network = baseline.parts.graphs, baseline.parts.networks[-1]
    hidden_templates = {*graphs[-1].templates} - {*graphs[-1].fully_observed}
    if not isinstance(network, ContinuousNetwork) or any(hidden_templates & {*g.templates} for g in graphs[:-1]):
        return scenario_ids
    if not baseline.scenarios.list_subjects(EVIDENCE):
        return scenario_ids
    try:
        plan = baseline.parts.choose_plans(solver.settings, list(baseline.graph.targets))[-1].plan
    except RefusedError:
        return scenario_ids
    evaluator = _EvidenceEvaluator(solver, network, plan)
    is_pending = np.isin(np.arange(len(baseline.scenarios.names)), scenario_ids)
    is_pending[evaluator.update_gaussian(is_pending)] = False
    is_pending[evaluator.reject_worlds(is_pending)] = False
    return np.flatnonzero(is_pending)


class _EvidenceEvaluator:
    """Evaluates scenarios from `plan`, whose targets are the baseline's and the variables of the evidence lines."""

    def __init__(self, solver: RealSolver, network: ContinuousNetwork, plan: ContinuousPlan) -> None:
        self.solver, self.baseline, self.network, self.plan = solver, solver.baseline, network, plan
        scenarios, self._posterior = self.baseline.scenarios, plan.posterior
        arrays = network.row_tables.database.fetch_arrays(
            template(_LINE_COUNTS_SQL, lines=scenarios.lines, ask=literal(ASK))
        )
        self._line_counts = np.bincount(arrays["scenario"], arrays["n"], len(scenarios.names))
        self._lines = lines = self._fetch_lines()
        self._is_unknown = self._posterior.relevant.conditioned.is_unknown
        is_root = np.zeros_like(self._is_unknown)
        for rule in self._posterior.relevant.get_rules(self._is_unknown):
            is_root[rule.variables] = isinstance(rule, Conditional) and rule.is_random and not rule.parents
        # Setting a variable that has no unknown parent is the same as observing it.
        self._is_observation = (lines.actions == OBSERVE) | ((lines.actions == DO) & is_root[lines.variables])
        self._is_observation &= self._is_unknown[lines.variables] & ~np.isnan(lines.values)

    def _is_in_network(self, target: QueryTarget) -> bool:
        return self.baseline.get_network(target.template) is self.network

    def _fetch_lines(self) -> _Lines:
        parts = [_Lines(concat_ints(), concat_ints(), concat_ints(), np.zeros(0))]
        for subject, lines in self.baseline.scenarios.list_subjects(EVIDENCE):
            attribute = get_subject_template(self.baseline.query, subject)
            if self.baseline.get_network(attribute) is not self.network or attribute.frequency:
                continue
            block, text = self.network.blocks[attribute], column("value", "lines")
            value = (
                build_state_index(text, "VARCHAR", block.states)
                if block.states
                else template("coalesce(TRY_CAST($x AS DOUBLE), CAST('nan' AS DOUBLE))", x=text)
            )
            columns = {"action": column("action", "lines"), "value": value}
            rows = fetch_line_rows(self.network.row_tables[attribute.relation], lines, columns)
            values = np.append(block.state_values, [np.nan] * 2)[rows["value"]] if block.states else rows["value"]
            if block.states or block.template.is_real:
                parts.append(_Lines(rows["scenario"], block.offset + rows[ROW_ID_COLUMN], rows["action"], values))
        merged = _Lines._make(map(np.concatenate, zip(*parts, strict=True)))
        order = np.argsort(merged.scenario_ids, kind="stable")
        return _Lines._make(array[order] for array in merged)

    def _find_covered(self, is_supported: BoolArray) -> BoolArray:
        """Return which scenarios have only `ask` lines and the lines that are `is_supported`."""
        return (
            np.bincount(self._lines.scenario_ids[is_supported], minlength=len(self._line_counts)) == self._line_counts
        )

    def _iter_requested(self, scenario_ids: IntArray) -> Iterator[tuple[QueryTarget, IntArray, IntArray, IntArray]]:
        """Yield each target with the scenario, variable and name code of its instances. Another part's are -1."""
        for target, ids, rows, codes in self.baseline.iter_requested_instances(scenario_ids):
            offset = self.network.blocks[target.template].offset if self._is_in_network(target) else None
            yield target, ids, np.full_like(rows, -1) if offset is None else offset + rows, codes

    def update_gaussian(self, is_pending: BoolArray) -> IntArray:
        """Record the scenarios that add or retract linear observations of a Gaussian, and return their ids."""
        posterior, lines, network = self._posterior, self._lines, self.network
        if not (posterior.is_gaussian and posterior.objective.is_quadratic) or posterior.has_events:
            return concat_ints()
        forms, stored = ObservationForms(posterior), network.observed[lines.variables]
        is_requested = np.zeros_like(self._is_unknown)
        for target, _, _ in self.baseline.target_instances:
            is_requested[network.get_target_variables(target) if self._is_in_network(target) else []] = True
        # A stored observation can be retracted if nothing that matters reads it.
        parents, children = network.collect_edges()
        is_used = is_requested | ~np.isnan(network.observed)
        is_used[lines.variables] = True
        is_read = is_requested.copy()
        is_read[parents[find_reachable(children, parents, is_used)[children]]] = True
        is_linear = forms.is_linear[lines.variables]
        is_retracted = is_linear & ~np.isnan(stored) & ~is_read[lines.variables]
        is_added = (is_linear & self._is_observation) | (is_retracted & (lines.actions == OBSERVE))
        is_void = (lines.actions == FORGET) & np.isnan(stored) & network.is_present[lines.variables]
        is_covered = is_pending & self._find_covered(is_added | is_retracted | is_void)
        is_sampled = np.zeros_like(is_read)
        is_sampled[concat_ints(*(rule.variables for rule in self.plan.sampled_rules))] = True
        costs = np.full(len(is_covered), posterior.objective.latent_count + len(posterior.targets), float)
        ranks = np.bincount(lines.scenario_ids, is_added * 1 + is_retracted, len(is_covered)).astype(np.int64)
        for _, ids, variables, _ in self._iter_requested(np.flatnonzero(is_covered)):
            is_covered[ids[is_sampled[variables]]] = False
            costs += ranks * np.bincount(ids, minlength=len(costs))

        indices = concat_ints(np.flatnonzero(is_retracted), np.flatnonzero(is_added))
        order, counts = np.argsort(indices, kind="stable"), [is_retracted.sum(), is_added.sum()]
        values, signs = np.concatenate([stored[is_retracted], lines.values[is_added]]), np.repeat([-1, 1], counts)
        observations = forms.build_observations(lines.variables[indices[order]], values[order], signs[order])
        covered_ids, starts, done = np.flatnonzero(is_covered & (ranks <= _MAX_RANK)), compute_offsets(ranks), []
        for group in iter_group_indices(ranks[covered_ids]) if len(covered_ids) else ():
            group_ids = covered_ids[group]
            batch_costs = ranks[group_ids] * np.maximum(costs[group_ids], _MAX_BATCH_VALUES // _MAX_RANK)
            for start, stop in split_batches(batch_costs.astype(np.int64), _MAX_BATCH_VALUES):
                check_deadline("answering scenarios")
                ids, updates = group_ids[start:stop], None
                if ranks[ids[0]]:
                    batch = observations.select_rows(concat_ranges(starts[ids], ranks[ids]))
                    updates = LowRankUpdates(posterior.fit, batch, len(ids))
                done.append(self._record_updates(np.sort(ids), updates))
        return concat_ints(*done)

    def _record_updates(self, scenario_ids: IntArray, updates: LowRankUpdates | None) -> IntArray:
        """Record the `scenario_ids` whose `updates` are valid, and return them. None changes nothing."""
        valid_ids = scenario_ids[updates.is_valid] if updates else scenario_ids
        for target, ids, variables, codes in self._iter_requested(valid_ids):
            is_unchanged = np.ones(len(ids), bool)
            for form in self.plan.closed_forms if updates else ():
                if not form.needs_fit or not len(pairs := np.flatnonzero(np.isin(variables, form.variables))):
                    continue
                assert updates
                order, is_unchanged[pairs] = np.argsort(form.variables), False
                rows = order[np.searchsorted(form.variables, variables[pairs], sorter=order)]
                part = form.compute_marginals(UpdatedRows(updates, np.searchsorted(scenario_ids, ids[pairs]), rows))
                # The pairs are decoded as the rows of a block of their own.
                block, instances = self.network.blocks[target.template], np.arange(len(pairs))
                network = self.network._replace(blocks={block.template: block._replace(offset=0, row_count=len(pairs))})
                result = ContinuousResult(network, [part._replace(variables=instances)], "exact", (), None)
                marginals = result.get_row_marginals(block.template, instances)
                self.solver.record_marginals(ids[pairs], codes[pairs], marginals, "exact")
            self.solver.record_unchanged(target, ids[is_unchanged], codes[is_unchanged])
        return valid_ids

    def reject_worlds(self, is_pending: BoolArray) -> IntArray:
        """Record the scenarios that observe discrete values which enough worlds have, and return their ids."""
        lines, network, is_discrete = self._lines, self.network, np.zeros_like(self._is_unknown)
        for block in network.blocks.values():
            is_discrete[block.variable_slice] = block.states is not None or block.sql_type == "BIGINT"
        ids = np.flatnonzero(is_pending & self._find_covered(self._is_observation & is_discrete[lines.variables]))
        ids, settings = ids[self._line_counts[ids] > 0], self.solver.settings
        is_approximate = self.plan.result_label == "approximate"
        if len(ids) < _MIN_REJECTION_SCENARIOS or is_approximate or is_exact_required(settings):
            return concat_ints()
        # A scenario on a mixture may have a closed form, which its own plan finds.
        if self.solver.is_exact and not self._posterior.is_gaussian:
            return concat_ints()
        requested: list[list[tuple[QueryTarget, IntArray, IntArray, BoolArray]]] = [[] for _ in ids]
        cases = []
        for target, pair_ids, variables, codes in self._iter_requested(ids):
            is_unknown = self._is_unknown[variables]
            for pairs in iter_group_indices(pair_ids) if len(pair_ids) else ():
                entry = target, variables[pairs], codes[pairs], is_unknown[pairs]
                requested[np.searchsorted(ids, pair_ids[pairs[0]])].append(entry)
        bounds = zip(
            np.searchsorted(lines.scenario_ids, ids), np.searchsorted(lines.scenario_ids, ids + 1), strict=True
        )
        for (start, stop), entries in zip(bounds, requested, strict=True):
            targets = concat_ints(*(variables[is_unknown] for _, variables, _, is_unknown in entries))
            cases.append((lines.variables[start:stop], lines.values[start:stop], targets))
        done = []
        for index, parts in ConditionalEstimator(self._posterior).iter_estimates(cases):
            result = ContinuousResult(network, parts, "sampled", (), None)
            done.append(scenario_id := int(ids[index]))
            for target, variables, codes, is_unknown in requested[index]:
                self.solver.record_unchanged(target, np.full((~is_unknown).sum(), scenario_id), codes[~is_unknown])
                if is_unknown.any():
                    rows = variables[is_unknown] - network.blocks[target.template].offset
                    marginals = result.get_row_marginals(target.template, rows)
                    self.solver.record_marginals(scenario_id, codes[is_unknown], marginals, "sampled")
        return np.array(done, np.int64)
