"""Re-evaluation of the scenarios that need their own ground network.

Each batch of scenarios is compiled, grounded and solved on edited copies of the rows that it can affect.
"""

import numpy as np

from prmdb.arrays import BoolArray, IntArray, concat_ints, split_batches
from prmdb.batching import BatchStack, bisect_batch
from prmdb.compiler.grouping import Grouping
from prmdb.compiler.pruning import build_template_graph
from prmdb.compiler.query import CompiledQuery
from prmdb.engines.elimination.conflicts import ZeroProbabilityError
from prmdb.errors import (
    DataError,
    ImpossibleEvidenceError,
    ModelError,
    PrmdbError,
    QuestionError,
    RefusedError,
    SeveralErrors,
    ToleranceError,
    format_list,
)
from prmdb.ground.grounder import Grounding
from prmdb.ir.templates import InterfaceCpd
from prmdb.planner.problem import check_data
from prmdb.scenarios import overlays
from prmdb.scenarios.baseline import WhatIfRequest
from prmdb.scenarios.evidence import build_key_filter, list_evidence_targets
from prmdb.scenarios.reachability import AffectedRows
from prmdb.scenarios.results import ScenarioResults
from prmdb.scenarios.solver import CopiedBatch, ScenarioSolver
from prmdb.scenarios.table import ScenarioTable
from prmdb.session import compile_query
from prmdb_sql import build

_MAX_BATCH_ROWS = 300_000
# Sampled batches are smaller, because every component is sampled for as long as the slowest one needs.
_MAX_SAMPLED_BATCH_ROWS = 20_000
# With fewer rows, compiling a sampled scenario separately would cost more than sampling it.
_MIN_SEPARATE_ROWS = 200
_BYTES_PER_ROW = 4_000


class ScenarioEvaluator:
    """Grounds `scenarios` on overlays of the data of the baseline `query`, and passes them to `solver`."""

    def __init__(
        self,
        request: WhatIfRequest,
        query: CompiledQuery,
        scenarios: ScenarioTable,
        results: ScenarioResults,
        solver: ScenarioSolver,
    ) -> None:
        self.request, self.query, self.scenarios, self.results, self.solver = request, query, scenarios, results, solver
        # A total or a grouped aggregate reaches the same rows as the plain aggregate.
        targets = request._replace(grouping=Grouping()).compile_targets(query, scenarios, build_key_filter)
        targets += [
            *solver.compile_targets(query, scenarios, build_key_filter),
            *list_evidence_targets(query, scenarios),
        ]
        full_graph = build_template_graph(query, targets, use_all_evidence=True)
        check_data(full_graph)
        self.affected_rows = AffectedRows(full_graph, query.reference_uses, scenarios)
        self._is_recursive = any(isinstance(template.cpd, InterfaceCpd) for template in full_graph.templates)

    def evaluate_scenarios(self, scenario_ids: IntArray) -> None:
        """Evaluate `scenario_ids` in batches whose copied rows fit the batch size and the memory limit."""
        settings, costs = self.request.settings, self.affected_rows.copied_row_counts
        max_rows = min(
            _MAX_BATCH_ROWS if self.solver.is_exact else _MAX_SAMPLED_BATCH_ROWS,
            settings.available_bytes // _BYTES_PER_ROW,
        )
        if not self.solver.is_exact:
            # Alone, a scenario with most of the rows draws the same random numbers for them as the baseline does.
            costs = np.where(self._reaches_most_rows() & (costs >= _MIN_SEPARATE_ROWS), max_rows, costs)
        # A varying parameter is read from the scenario's root row, which other scenarios may lack, so batch them apart.
        sets_parameter, done_count = self.affected_rows.sets_parameter[scenario_ids], 0
        for group_ids in (scenario_ids[~sets_parameter], scenario_ids[sets_parameter]):
            for start, stop in split_batches(costs[group_ids], max_rows):
                settings.progress("answering scenarios", done_count / len(scenario_ids))
                pending_batches, done_count = BatchStack([group_ids[start:stop]]), done_count + stop - start
                for batch in pending_batches:
                    pending_batches.push_batches(self._try_batch(batch))

    def _reaches_most_rows(self) -> BoolArray:
        return 2 * self.affected_rows.copied_row_counts > self.affected_rows.row_graph.row_count

    def _try_batch(self, scenario_ids: IntArray) -> list[IntArray]:
        """Evaluate one batch, and return the batches to retry instead of it.

        A failing batch is bisected until the scenario that causes the error is isolated.
        """
        database = self.request.source.database
        try:
            with database.temp_table_scope():
                return self._solve_batch(scenario_ids)
        except (DataError, ModelError, QuestionError, RefusedError, SeveralErrors) as error:
            if len(scenario_ids) == 1:
                raise self._attribute_error(int(scenario_ids[0]), error) from None
            return bisect_batch(scenario_ids)
        except ToleranceError as error:
            # The error bounds of a recursive model grow with the evidence of the whole batch.
            if self._is_recursive and len(scenario_ids) > 1:
                return bisect_batch(scenario_ids)
            scenario_names = format_list(self.scenarios.names[scenario_ids], 5)
            raise ToleranceError(f"{error.place} again for {scenario_names}", error.problem, error.fix) from None

    def _solve_batch(self, scenario_ids: IntArray) -> list[IntArray]:
        """Ground and solve one batch, and return the batches to retry if it is impossible or has no exact plan."""
        batch = self._compile_batch(scenario_ids)
        try:
            return [] if self.solver.solve_batch(batch) else bisect_batch(scenario_ids)
        except (ZeroProbabilityError, ImpossibleEvidenceError) as error:
            impossible_ids = scenario_ids if len(scenario_ids) == 1 else concat_ints()
            if len(scenario_ids) > 1 and isinstance(error, ZeroProbabilityError):
                impossible_ids = _find_variable_scenarios(batch.grounding, error.variables)
            self.results.is_impossible[impossible_ids] = True
            return [np.setdiff1d(scenario_ids, impossible_ids)] if len(impossible_ids) else bisect_batch(scenario_ids)

    def _compile_batch(self, scenario_ids: IntArray) -> CopiedBatch:
        """Compile the graph of `scenario_ids`. The model is compiled again only if they need an overlay."""
        request, query, copied_rows = self.request, self.query, None
        scenarios = self.scenarios.select_scenarios(query.skeleton.database, scenario_ids)
        if (
            len(scenario_ids) > 1
            or not self._reaches_most_rows()[scenario_ids[0]]
            or overlays.needs_overlay(query.skeleton, scenarios)
        ):
            copied_rows = self.affected_rows.list_copied_rows(scenario_ids)
            overlay = overlays.build_partial_overlay(
                query.skeleton, scenarios, self.affected_rows.row_graph.row_tables, copied_rows
            )
            query = compile_query(request.source, request.model, request.modifiers, overlay=overlay)
        query = overlays.apply_scenario_evidence(query, scenarios)
        targets = self.solver.compile_targets(query, scenarios, overlays.build_has_line_predicate)
        graph = build_template_graph(query, targets, use_all_evidence=True)
        return CopiedBatch(scenario_ids, query, graph, request.settings, copied_rows)

    def _attribute_error(self, scenario_id: int, error: PrmdbError) -> PrmdbError:
        """Return `error` restated with the name and the line numbers of the scenario `scenario_id`."""
        scenarios = self.scenarios
        lines_sql = "SELECT DISTINCT line FROM $lines WHERE scenario = $number ORDER BY 1"
        line_rows = self.request.source.database.fetch_rows(
            build.template(lines_sql, lines=scenarios.lines, number=build.literal(scenario_id))
        )
        location = (
            f"{scenarios.location}, row{'s' if line_rows[1:] else ''} "
            f"{format_list(line_number for (line_number,) in line_rows)}"
        )
        error_type = RefusedError if isinstance(error, RefusedError) else QuestionError
        first_error = error.errors[0] if isinstance(error, SeveralErrors) else error
        return error_type(
            location,
            f"in the scenario {scenarios.names[scenario_id]}, {first_error.place}: {first_error.problem}",
            first_error.fix,
        )


def _find_variable_scenarios(grounding: Grounding, variables: IntArray) -> IntArray:
    """Return the distinct ids of the scenarios that `variables` belong to."""
    template_ids, rows = grounding.network.template_ids[variables], grounding.network.rows[variables]
    ids_by_template = (
        overlays.fetch_row_scenario_ids(grounding.row_tables, grounding.network.templates[template_id].relation)[
            rows[template_ids == template_id]
        ]
        for template_id in set(template_ids)
    )
    return np.unique(concat_ints(*ids_by_template))
