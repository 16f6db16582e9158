"""The decomposition of scenarios into variants: independent edits, each with the few rows that it must copy.

A variant copies the rows that its lines edit and every row that reads a copied one, and shares the other rows with the
baseline. Scenarios that make the same edit share its variant, so overlapping policies cost their distinct edits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import (
    BoolArray,
    IntArray,
    IntColumnsBuilder,
    build_adjacency_matrix,
    concat_ints,
    factorize_keys,
    factorize_rows,
    find_reachable,
    hash_splitmix64,
    label_components,
    sum_by_index,
)
from prmdb.ir.graph import TemplateGraph
from prmdb.ir.templates import AggregateCpd, ParentRef
from prmdb.scenarios import table
from prmdb.scenarios.row_graph import CopiedRows, RowGraph, compute_transitive_closure
from prmdb.scenarios.table import ScenarioTable
from prmdb.skeleton.aggregate_rows import GroupRelation
from prmdb.skeleton.rows import (
    BASELINE_PARTITION,
    ColumnRef,
    LazyPredicate,
    ManyToOneJoin,
    build_composite_key_text,
    find_symbols,
)
from prmdb_sql import build
from prmdb_sql.build import SqlExpr, column, literal, template
from prmdb_sql.row_ids import ROW_TABLE_ALIAS, build_row_id

_NUMBERED_LINES_SQL = "SELECT *, row_number() OVER () AS line_id FROM $lines"
_LINE_SIGNATURES_SQL = (
    "SELECT line_id, scenario, global_row, hash(subject, action, key, value) AS signature FROM $lines"
)
_VARIANT_LINES_SQL = """
    SELECT variant AS scenario, subject, key, line, action, value FROM $lines JOIN $variants USING (line_id)
    UNION ALL SELECT DISTINCT $baseline, subject, key, 0, action, value FROM $all_lines WHERE action = $ask"""


class Variants(NamedTuple):
    """The variants of some scenarios.

    Attributes:
        lines: Scenario lines whose scenario id is that of a variant. The baseline's id has the `ask` lines of all.
        copied_rows: The rows of each variant, and all rows under the baseline's id.
        scenario_matrix: A sparse boolean array of variants by the scenarios that have them.
    """

    lines: ScenarioTable
    copied_rows: CopiedRows
    scenario_matrix: Any


class VariantBuilder:
    """Builds the variants of the lines of `scenarios` in `categories`, for the templates of `graph`."""

    def __init__(self, graph: TemplateGraph, scenarios: ScenarioTable, categories: Sequence[str]) -> None:
        skeleton, read_joins = graph.skeleton, _find_read_joins(graph)
        self.scenarios, self.categories, self.database = scenarios, categories, skeleton.database
        self.row_graph = row_graph = RowGraph(graph, [*read_joins, *skeleton.inverted_joins])
        # A derived relation, such as a GROUP BY of plain columns or a total's paths, may follow any inverted join.
        derived_relations = {template.relation for template in graph.templates} - {*row_graph.relations}
        has_paths = not all(isinstance(relation, GroupRelation) for relation in derived_relations)
        self._inverted_joins = {*row_graph.subclass_joins} | (
            {template.cpd.join for template in graph.templates if isinstance(template.cpd, AggregateCpd)}
            if read_joins <= {*row_graph.joins} and not has_paths
            else skeleton.inverted_joins
        )
        self._joins = [
            join
            for join in row_graph.joins
            if join.target is not skeleton.root_relation or join in read_joins | self._inverted_joins
        ]
        readers, read_rows = row_graph.compute_edges(self._joins)
        members, owners = row_graph.compute_edges(join for join in self._joins if join in self._inverted_joins)
        # A copy of the first row of an edge needs a copy of the second.
        self._edges = concat_ints(read_rows, members), concat_ints(readers, owners)
        self._adjacency_matrix = build_adjacency_matrix(*self._edges, row_graph.row_count, row_graph.row_count)

    def build_variants(self, scenario_ids: IntArray, max_copies: float) -> Variants | None:
        """Return the variants of `scenario_ids`, or None if they may have more than `max_copies` rows."""
        scenarios, row_graph = self.scenarios.select_scenarios(self.database, scenario_ids), self.row_graph
        lines = self._locate_lines(scenarios)
        arrays = self.database.fetch_arrays(template(_LINE_SIGNATURES_SQL, lines=lines))
        line_scenarios, line_rows = concat_ints(arrays["scenario"]), concat_ints(arrays["global_row"])
        references = self._find_new_references(scenarios)
        is_owner = references["is_inverted"] > 0
        is_seed = np.zeros(row_graph.row_count, bool)
        is_seed[concat_ints(line_rows[line_rows >= 0], references["row"][is_owner])] = True
        is_copied, component_ids = self._label_components(is_seed)

        # A new row, or a new reference to a copied row, can connect components. Its scenario is then one variant.
        is_undivided = np.zeros(len(scenarios.names), bool)
        is_undivided[
            concat_ints(line_scenarios[line_rows < 0], references["scenario"][is_copied[references["row"]]])
        ] = True
        line_components = np.where(is_undivided[line_scenarios], -1, component_ids[line_rows])
        first_lines, line_parts = factorize_rows([line_scenarios, line_components], len(line_rows))
        part_signatures = sum_by_index(line_parts, hash_splitmix64(arrays["signature"]), len(first_lines))
        first_parts, part_variants = factorize_keys(part_signatures)
        line_variants = part_variants[line_parts]
        is_kept = first_parts[line_variants] == line_parts

        scenario_variants = np.zeros(len(scenarios.names), np.int64)
        scenario_variants[line_scenarios] = line_variants
        is_stored = is_kept & (line_rows >= 0)
        seeds = build_adjacency_matrix(
            concat_ints(line_variants[is_stored], scenario_variants[references["scenario"][is_owner]]),
            concat_ints(line_rows[is_stored], references["row"][is_owner]),
            len(first_parts),
            row_graph.row_count,
        )
        if (copies := compute_transitive_closure(seeds, self._adjacency_matrix, max_copies)) is None:
            return None
        variant_ids, rows = copies.nonzero()
        variant_lines = template(
            _VARIANT_LINES_SQL,
            lines=lines,
            variants=self.database.register_arrays(
                {"line_id": arrays["line_id"][is_kept], "variant": line_variants[is_kept]}
            ),
            all_lines=self.scenarios.lines,
            baseline=literal(BASELINE_PARTITION),
            ask=literal(table.ASK),
        )
        return Variants(
            scenarios._replace(lines=self.database.materialize_query(variant_lines)),
            row_graph.split_by_relation(
                concat_ints(np.full(row_graph.row_count, BASELINE_PARTITION), variant_ids),
                concat_ints(np.arange(row_graph.row_count), rows),
            ),
            build_adjacency_matrix(part_variants, line_scenarios[first_lines], len(first_parts), len(scenarios.names)),
        )

    def _locate_lines(self, scenarios: ScenarioTable) -> SqlExpr:
        """Return a table of the lines, each with an id and the global number of its row, which is -1 if it is new."""
        row_graph = self.row_graph
        selects = [build.select({"global_row": literal(-1)}, scenarios.lines, star=True, where=literal(False))]
        for subject, lines in (pair for category in self.categories for pair in scenarios.list_subjects(category)):
            row_table = row_graph.row_tables[relation := subject.get_relation(row_graph.skeleton)]
            is_key_match = build.equal(build_composite_key_text(row_table.keys), column("key", "t"))
            global_row = template(
                "coalesce($row + $offset, -1)",
                row=build_row_id(),
                offset=literal(int(row_graph.relation_offsets[relation])),
            )
            joins = [build.join(row_table.table, ROW_TABLE_ALIAS, is_key_match, "LEFT")]
            selects.append(build.select({"global_row": global_row}, lines, star=True, joins=joins))
        return self.database.materialize_query(template(_NUMBERED_LINES_SQL, lines=build.union_all(selects)))

    def _find_new_references(self, scenarios: ScenarioTable) -> IntColumnsBuilder:
        """Return the scenario and the target row of each reference that a line sets, and whether it is inverted."""
        references = IntColumnsBuilder()
        for subject, lines in (*scenarios.list_subjects(table.COLUMN), *scenarios.list_subjects(table.ROW)):
            for join, scenario_ids, rows in self.row_graph.iter_new_references(subject, lines):
                if join in self._joins:
                    references.append_batch(scenario=scenario_ids, row=rows, is_inverted=join in self._inverted_joins)
        return references

    def _label_components(self, is_seed: BoolArray) -> tuple[BoolArray, IntArray]:
        """Return which rows an edit of those in `is_seed` copies, and the connected components among them."""
        sources, targets = self._edges
        is_copied = find_reachable(sources, targets, is_seed)
        return is_copied, label_components(sources[is_copied[sources]], targets[is_copied[sources]], len(is_seed))


def _find_read_joins(graph: TemplateGraph) -> set[ManyToOneJoin]:
    """Return the joins that the templates and targets of `graph` follow, to variables or to plain columns."""
    joins = {*graph.get_joins()}
    pending = [target.row_filter for target in graph.targets]
    for factor_template in (*graph.templates, *graph.inputs):
        pending += [*factor_template.get_expressions(), *factor_template.parent_filters.values()]
        pending += [factor_template.observed_value, factor_template.row_filter, factor_template.frequency]
    pending += [key for join in joins for key in join.source_keys]
    while pending:
        expression = pending.pop()
        for symbol in find_symbols(expression, ColumnRef, LazyPredicate, ParentRef) if expression else ():
            pending += [key for join in symbol.chain if join not in joins for key in join.source_keys]
            pending += [symbol.build_condition()] if isinstance(symbol, LazyPredicate) else []
            joins.update(symbol.chain)
    return joins
