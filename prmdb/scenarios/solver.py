"""The interface between the methods that ground scenarios and the code that computes their results."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from prmdb.arrays import IntArray
from prmdb.compiler.query import CompiledQuery
from prmdb.engines.settings import EngineSettings
from prmdb.ground.grounder import Grounding
from prmdb.ground.row_tables import RowTables
from prmdb.ir.graph import QueryTarget, TemplateGraph
from prmdb.planner.problem import check_and_ground
from prmdb.scenarios.baseline import BuildRowFilter
from prmdb.scenarios.overlays import fetch_row_scenario_ids
from prmdb.scenarios.row_graph import CopiedRows
from prmdb.scenarios.table import ScenarioTable
from prmdb.skeleton.rows import Relation


@dataclass
class CopiedBatch:
    """Scenarios that are grounded independently of the baseline, each on its own copy of the rows that it reaches.

    Attributes:
        copied_rows: The rows that were copied, by the baseline's relation. It is None if there is one scenario, which
            uses the baseline's relations and all their rows.
    """

    scenario_ids: IntArray
    query: CompiledQuery
    graph: TemplateGraph
    settings: EngineSettings
    copied_rows: CopiedRows | None

    @cached_property
    def grounding(self) -> Grounding:
        """The ground network of `graph`, which must have no real."""
        return check_and_ground(self.graph, self.settings)

    def get_scenario_ids(self, relation: Relation, row_tables: RowTables | None = None) -> IntArray:
        """Return the scenario of each row of `relation` in `row_tables`, by default those of `grounding`."""
        row_tables = self.grounding.row_tables if row_tables is None else row_tables
        if self.copied_rows is None:
            return np.full(row_tables[relation].row_count, self.scenario_ids[0])
        return fetch_row_scenario_ids(row_tables, relation)

    def find_unaffected(
        self, target: QueryTarget, root_relation: Relation, scenario_ids: IntArray, rows: IntArray
    ) -> IntArray:
        """Return the indices of the pairs of `scenario_ids` and `rows` of a baseline `target` that were not copied."""
        if self.copied_rows is None:
            return np.zeros(0, np.int64)
        relation = target.template.relation
        if not target.model_class or relation not in self.copied_rows:
            # A target about one instance or about groups depends on the root relation's single row.
            relation, rows = root_relation, np.zeros_like(rows)
        copied_ids, copied_rows = self.copied_rows[relation]
        return np.flatnonzero(~np.isin(scenario_ids << 32 | rows, copied_ids << 32 | copied_rows))


class ScenarioSolver(Protocol):
    """Computes one kind of result for grounded scenarios, and records it.

    Attributes:
        is_exact: Whether the baseline has an exact plan.
    """

    is_exact: bool

    @property
    def categories(self) -> tuple[str, ...]:
        """The categories of the lines that matter to the results."""

    def compile_targets(
        self, query: CompiledQuery, scenarios: ScenarioTable, build_row_filter: BuildRowFilter
    ) -> list[QueryTarget]:
        """Return the targets that the template graph of `scenarios` needs."""

    def solve_twin(self, scenario_ids: IntArray, query: CompiledQuery, twin: Any) -> bool:
        """Record `scenario_ids`, and the baseline if it is missing. Return False if only the baseline is exact.

        `twin` is a `RealTwinNetwork` if the graph has reals, and otherwise a `TwinNetwork`.
        """

    def solve_batch(self, batch: CopiedBatch) -> bool:
        """Record the scenarios of `batch`. Return False if there are several, and only the baseline is exact.

        Raises:
            ZeroProbabilityError: If a scenario is impossible.
        """
