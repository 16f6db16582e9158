"""Reachability analysis of the rows that each scenario must copy: those it can affect, and those that they read.

Rows are grouped into connected components, and each scenario's set is a transitive closure over those components.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from prmdb.arrays import (
    IntArray,
    IntColumnsBuilder,
    build_adjacency_matrix,
    concat_ints,
    label_components,
)
from prmdb.ir.graph import TemplateGraph
from prmdb.model.spec import AmongFill, ChainFill
from prmdb.scenarios import table
from prmdb.scenarios.evidence import fetch_line_rows
from prmdb.scenarios.row_graph import CopiedRows, RowGraph, compute_transitive_closure
from prmdb.scenarios.table import LineSubject, ScenarioTable
from prmdb.skeleton.checks import ReferenceUse
from prmdb.skeleton.rows import ManyToOneJoin
from prmdb_sql.build import SqlExpr
from prmdb_sql.row_ids import ROW_ID_COLUMN


class AffectedRows:
    """The rows that each scenario needs a copy of.

    The rows of `row_graph` are partitioned into the connected components of the joins that carry probabilistic
    influence. The other joins only look up plain values.

    Attributes:
        component_ids: The component of each row, by global number.
        reached_components: A sparse boolean matrix of scenarios by the components that they need.
        sets_parameter: Whether each scenario sets a parameter, and therefore needs every row.
        copied_row_counts: The number of rows that each scenario needs.
    """

    def __init__(
        self, graph: TemplateGraph, query_reference_uses: list[ReferenceUse], scenarios: ScenarioTable
    ) -> None:
        row_graph = self.row_graph = RowGraph(graph)
        self.influence_joins = _find_influence_joins(graph, query_reference_uses, row_graph.joins)
        self.component_ids = label_components(
            *row_graph.compute_edges(join for join in row_graph.joins if join in self.influence_joins),
            row_graph.row_count,
        )
        if can_reach_any_row(graph) or scenarios.list_subjects(table.REFERENCE):
            self.component_ids[:] = 0
        component_count = self.component_count = int(self.component_ids.max()) + 1
        source_rows, target_rows = row_graph.compute_edges(
            join for join in row_graph.joins if join not in self.influence_joins
        )
        lookup_matrix = build_adjacency_matrix(
            self.component_ids[source_rows], self.component_ids[target_rows], component_count, component_count
        )
        changed_components, read_components = self._find_seed_components(scenarios)
        self.reached_components = compute_transitive_closure(
            compute_transitive_closure(changed_components, lookup_matrix.T) + read_components, lookup_matrix
        )
        self._component_rows = build_adjacency_matrix(
            self.component_ids, np.arange(row_graph.row_count), component_count, row_graph.row_count
        )
        parameter_scenario_ids = concat_ints(
            *(row_graph.fetch_scenario_ids(lines) for _, lines in scenarios.list_subjects(table.PARAMETER))
        )
        self.sets_parameter = np.isin(np.arange(len(scenarios.names)), parameter_scenario_ids)
        self.copied_row_counts = np.where(
            self.sets_parameter, row_graph.row_count, self.reached_components @ np.bincount(self.component_ids)
        )

    def _find_seed_components(self, scenarios: ScenarioTable) -> list[Any]:
        """Return two sparse matrices of scenarios by components.

        The first marks the components whose rows a scenario changes, and the second those that it only observes or
        looks up.
        """
        changed_pairs, read_pairs = IntColumnsBuilder(), IntColumnsBuilder()
        for category in (table.EVIDENCE, table.CHAIN_EDIT, table.REFERENCE, table.COLUMN, table.ROW):
            for subject, lines in scenarios.list_subjects(category):
                for is_changed, scenario_ids, rows in self._find_touched_rows(subject, lines):
                    (changed_pairs if is_changed else read_pairs).append_batch(
                        scenario=scenario_ids, part=self.component_ids[rows]
                    )
        shape = len(scenarios.names), self.component_count
        return [
            build_adjacency_matrix(pairs["scenario"], pairs["part"], *shape) for pairs in (changed_pairs, read_pairs)
        ]

    def _find_touched_rows(self, subject: LineSubject, lines: SqlExpr) -> Iterator[tuple[bool, IntArray, IntArray]]:
        """Yield (is_changed, scenario ids, global rows) for the rows that `lines` name or newly refer to."""
        row_graph, edits_rows = self.row_graph, subject.category in (table.COLUMN, table.ROW)
        relation = subject.get_relation(row_graph.skeleton)
        line_rows = fetch_line_rows(row_graph.row_tables[relation], lines)
        yield edits_rows, line_rows["scenario"], row_graph.relation_offsets[relation] + line_rows[ROW_ID_COLUMN]
        if subject.category == table.ROW and self.component_count == 1:
            yield True, row_graph.fetch_scenario_ids(lines), concat_ints(0)
        for join, scenario_ids, rows in row_graph.iter_new_references(subject, lines) if edits_rows else ():
            yield join in self.influence_joins, scenario_ids, rows

    def list_copied_rows(self, scenario_ids: IntArray) -> CopiedRows:
        """Return, for each relation, the (scenario id, row index) pairs that `scenario_ids` need a copy of."""
        local_ids, global_ids = (
            scenario_ids[~self.sets_parameter[scenario_ids]],
            scenario_ids[self.sets_parameter[scenario_ids]],
        )
        scenario_indices, rows = (self.reached_components[local_ids] @ self._component_rows).nonzero()
        pairs = IntColumnsBuilder()
        pairs.append_batch(scenario=local_ids[scenario_indices], row=rows)
        pairs.append_batch(scenario=global_ids[:, None], row=np.arange(len(self.component_ids)))
        return self.row_graph.split_by_relation(pairs["scenario"], pairs["row"])


def can_reach_any_row(graph: TemplateGraph) -> bool:
    """Return whether an edit can make a reference reach any row, so that all rows must form one component.

    A row that changes its subclass can follow another definition of a reference slot, and a `fill` can reach any row.
    """
    skeleton = graph.skeleton
    has_reference_fill = any(
        isinstance(fill, AmongFill | ChainFill) for slot in skeleton.slots for fill in slot.get_fills()
    )
    has_named_instance = any(
        template.is_generic and template.relation is skeleton.root_relation for template in graph.templates
    )
    return (
        has_reference_fill
        or has_named_instance
        or any(definition.model_class.superclass for slot in skeleton.slots for definition in slot.definitions)
    )


def _find_influence_joins(
    graph: TemplateGraph, query_reference_uses: list[ReferenceUse], joins: list[ManyToOneJoin]
) -> set[ManyToOneJoin]:
    """Return the joins that can carry probabilistic influence.

    With derived rows or subclasses, that is all of `joins`.
    """
    skeleton = graph.skeleton
    if not {*graph.get_joins()} <= {*joins} or any(model_class.superclass for model_class in skeleton.classes.values()):
        return {*joins}
    return {
        *graph.get_joins(),
        *skeleton.inverted_joins,
        *(reference_use.chain[-1] for reference_use in query_reference_uses),
    }
