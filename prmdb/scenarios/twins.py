"""Evaluation of the scenarios that change nothing above the evidence, all together on a twin network."""

import numpy as np

from prmdb.arrays import BoolArray, IntArray, concat_ints
from prmdb.batching import BatchStack, bisect_batch
from prmdb.compiler.pruning import build_template_graph
from prmdb.compiler.query import CompiledQuery
from prmdb.errors import DataError, ModelError, QuestionError, RefusedError, SeveralErrors
from prmdb.ground.evidence_changes import DO
from prmdb.ir.partition import split_discrete_part
from prmdb.model.edits import parse_assignment
from prmdb.model.expressions import parse_expression
from prmdb.planner.problem import check_and_ground, check_data
from prmdb.scenarios import overlays, table
from prmdb.scenarios.baseline import WhatIfRequest
from prmdb.scenarios.evidence import build_key_filter
from prmdb.scenarios.reachability import can_reach_any_row
from prmdb.scenarios.solver import ScenarioSolver
from prmdb.scenarios.table import ScenarioTable
from prmdb.scenarios.twin_network import TwinNetwork, TwinRows
from prmdb.scenarios.variants import VariantBuilder, Variants
from prmdb.session import compile_query
from prmdb.skeleton.rows import ColumnRef, find_symbols
from prmdb_sql.build import template
lazy from prmdb.scenarios.real_baseline import ground_reals
lazy from prmdb.scenarios.real_twins import RealTwinNetwork

_MAX_COPIES, _BYTES_PER_COPY = 4_000_000, 1_500
# A batch that is too wide for an exact plan is bisected, down to this fraction of the scenarios.
_MIN_BATCH_FRACTION = 1 / 16
_INVALID_SCENARIO_ERRORS = (DataError, ModelError, QuestionError, SeveralErrors)


def evaluate_on_twins(
    request: WhatIfRequest,
    query: CompiledQuery,
    scenarios: ScenarioTable,
    solver: ScenarioSolver,
    scenario_ids: IntArray,
    max_copies: float = np.inf,
) -> IntArray:
    """Pass to `solver` those of `scenario_ids` that have a valid twin network, and return the others.

    An invalid scenario comes first among them, so that re-evaluation reports its error at once.

    Args:
        max_copies: The number of copied rows from which re-evaluation is preferred.
    """
    if not len(scenario_ids) or max_copies <= 0:
        return scenario_ids
    is_candidate = _find_candidates(request, query, scenarios)[scenario_ids]
    if not is_candidate.any():
        return scenario_ids
    evaluator = _TwinEvaluator(request, query, scenarios, solver)
    pending_ids = evaluator.evaluate_scenarios(scenario_ids[is_candidate], max_copies / len(scenario_ids))
    return concat_ints(pending_ids, scenario_ids[~is_candidate])


def _find_candidates(request: WhatIfRequest, query: CompiledQuery, scenarios: ScenarioTable) -> BoolArray:
    """Return which scenarios change only plain columns, add rows or intervene, in a model that supports twins."""
    names = [parse_assignment(text, text)[0] for text in request.modifiers.do]
    names += [parse_expression(text, text, QuestionError) for text in request.modifiers.forget]
    # A modifier at the end of a slot chain may apply to another row in each scenario.
    if query.skeleton.is_open_world() or any(chain[2:] for name in names for chain in name.chains.values()):
        return np.zeros(len(scenarios.names), bool)
    observed_columns = {
        column_ref.column.lower()
        for attribute in query.get_attributes().values()
        for column_ref in (find_symbols(attribute.observed_value, ColumnRef) if attribute.observed_value else ())
    }
    actions = {
        table.COLUMN: (table.SET, table.ADD),
        table.ROW: (table.ADD,),
        table.EVIDENCE: (DO,),
        table.ASKED: (table.ASK,),
    }
    is_allowed = np.zeros((len(scenarios.subjects), len(table.ACTIONS)), bool)
    for subject_id, subject in enumerate(scenarios.subjects):
        if subject.category != table.COLUMN or subject.name not in observed_columns:
            is_allowed[subject_id, list(actions.get(subject.category, ()))] = True
    lines = query.skeleton.database.fetch_arrays(
        template("SELECT DISTINCT scenario, subject, action FROM $lines", lines=scenarios.lines)
    )
    rejected_ids = lines["scenario"][~is_allowed[lines["subject"], lines["action"]]]
    return np.bincount(rejected_ids, minlength=len(scenarios.names)) == 0


class _TwinEvaluator:
    """Grounds batches of `scenarios` as twin networks of the baseline `query`, and passes them to `solver`."""

    def __init__(
        self, request: WhatIfRequest, query: CompiledQuery, scenarios: ScenarioTable, solver: ScenarioSolver
    ) -> None:
        self.request, self.query, self.solver, self.database = request, query, solver, query.skeleton.database
        targets = solver.compile_targets(query, scenarios, build_key_filter)
        # A scenario can contradict evidence that does not affect the targets, so all of it is grounded.
        self.graph = build_template_graph(query, targets, use_all_evidence=True)
        check_data(self.graph)
        self.builder = VariantBuilder(self.graph, scenarios, solver.categories)

    def evaluate_scenarios(self, scenario_ids: IntArray, max_scenario_copies: float) -> IntArray:
        """Evaluate `scenario_ids` in batches that fit in memory, and return those that remain."""
        # A twin network with reals is not divided, so it has no discrete engine for the targets that need none.
        parts = split_discrete_part(self.graph) if self.graph.has_reals else None
        if can_reach_any_row(self.graph) or (parts and parts[0].targets):
            return scenario_ids
        is_pending = np.isin(np.arange(len(self.builder.scenarios.names)), scenario_ids)
        max_batch_copies = min(_MAX_COPIES, self.request.settings.available_bytes // _BYTES_PER_COPY)
        min_batch_size = max(1, len(scenario_ids) * _MIN_BATCH_FRACTION)
        batches = BatchStack([scenario_ids])
        for batch in batches:
            with self.database.temp_table_scope():
                max_copies = max_scenario_copies * len(batch)
                if not (variants := self.builder.build_variants(batch, min(max_copies, max_batch_copies))):
                    batches.push_batches(bisect_batch(batch) if max_batch_copies < max_copies else [])
                    continue
                try:
                    query, twin = self._ground_variants(variants)
                    if len(twin.conflicting_ids):
                        batches.push_batches([np.setdiff1d(batch, twin.conflicting_ids)])
                        continue
                    is_pending[batch] = not self.solver.solve_twin(batch, query, twin)
                except RefusedError:
                    pass
                except _INVALID_SCENARIO_ERRORS:
                    is_pending[invalid_id := self._find_invalid_scenario(batch)] = False
                    return concat_ints(invalid_id, np.flatnonzero(is_pending))
                if is_pending[batch[0]] and len(batch) > min_batch_size:
                    batches.push_batches(bisect_batch(batch))
        return np.flatnonzero(is_pending)

    def _ground_variants(self, variants: Variants) -> tuple[CompiledQuery, TwinRows]:
        request = self.request
        overlay = overlays.build_partial_overlay(
            self.query.skeleton, variants.lines, self.builder.row_graph.row_tables, variants.copied_rows
        )
        for relation in (overlay.root_relation, *(relation for relation, _ in overlay.classes.values())):
            relation.inherits_baseline = True
        query = compile_query(request.source, request.model, request.modifiers, overlay=overlay)
        query = overlays.apply_scenario_evidence(query, variants.lines)
        targets = self.solver.compile_targets(query, variants.lines, overlays.build_has_line_predicate)
        graph = build_template_graph(query, targets, use_all_evidence=True)
        if graph.has_reals:
            check_data(graph)
            return query, RealTwinNetwork(graph, ground_reals(graph, request.settings), variants.scenario_matrix)
        return query, TwinNetwork(graph, check_and_ground(graph, request.settings), variants.scenario_matrix)

    def _find_invalid_scenario(self, scenario_ids: IntArray) -> int:
        """Return one of `scenario_ids` that cannot be grounded, by bisection."""
        while halves := bisect_batch(scenario_ids):
            scenario_ids = halves[1]
            try:
                with self.database.temp_table_scope():
                    if variants := self.builder.build_variants(halves[0], np.inf):
                        self._ground_variants(variants)
            except _INVALID_SCENARIO_ERRORS:
                scenario_ids = halves[0]
        return int(scenario_ids[0])
