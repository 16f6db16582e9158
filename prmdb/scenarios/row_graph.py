"""The rows of all classes as one graph, whose edges are the joins that a template graph follows."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from prmdb.arrays import IntArray, IntColumnsBuilder, compute_offsets, expand_segments
from prmdb.ground.row_tables import RowTables
from prmdb.ir.graph import TemplateGraph
from prmdb.scenarios import table
from prmdb.scenarios.table import LineSubject, cast_losslessly
from prmdb.skeleton.classes import ModelClass
from prmdb.skeleton.rows import ColumnRef, ManyToOneJoin, Relation, find_symbols
from prmdb_sql import build
from prmdb_sql.build import SqlExpr, column
from prmdb_sql.row_ids import ROW_ID_COLUMN

# For each relation, parallel arrays of the partition and the row index of each copied row.
CopiedRows = dict[Relation, tuple[IntArray, IntArray]]


class RowGraph:
    """The rows of the classes and of the root relation, numbered consecutively.

    Attributes:
        joins: The joins between those relations that `graph` follows or the model declares, and `extra_joins`.
        relation_offsets: The global number of each relation's first row.
    """

    def __init__(self, graph: TemplateGraph, extra_joins: Iterable[ManyToOneJoin] = ()) -> None:
        skeleton = self.skeleton = graph.skeleton
        self.subclass_joins = [
            model_class.subclass_join for model_class in skeleton.classes.values() if model_class.subclass_join
        ]
        class_relations = [
            *(model_class.relation for model_class in skeleton.classes.values() if model_class.has_rows),
            *(join.target for join in self.subclass_joins),
        ]
        self.relations = list(dict.fromkeys([*class_relations, skeleton.root_relation]))
        followed_joins = [
            *(reference_use.chain[-1] for reference_use in graph.reference_uses),
            *self.subclass_joins,
            *skeleton.joins,
            *extra_joins,
        ]
        self.joins = [join for join in dict.fromkeys(followed_joins) if {join.source, join.target} <= {*self.relations}]
        self.row_tables = RowTables(skeleton.database, self.joins, ((relation, None) for relation in self.relations))
        row_counts = np.array([self.row_tables[relation].row_count for relation in self.relations])
        self.relation_offsets = dict(zip(self.relations, compute_offsets(row_counts), strict=False))
        self._relation_indices, self._row_indices = expand_segments(row_counts)
        self.row_count = len(self._row_indices)

    def compute_edges(self, joins: Iterable[ManyToOneJoin]) -> tuple[IntArray, IntArray]:
        """Return the global source and target row numbers of every pair of rows that `joins` connect."""
        edges = IntColumnsBuilder()
        for join in joins:
            target_rows = self.row_tables.resolve_target_rows(join.source, (join,))
            source_rows = np.flatnonzero(target_rows >= 0)
            edges.append_batch(
                source=self.relation_offsets[join.source] + source_rows,
                target=self.relation_offsets[join.target] + target_rows[source_rows],
            )
        return edges["source"], edges["target"]

    def fetch_scenario_ids(self, lines: SqlExpr) -> IntArray:
        return self.skeleton.database.fetch_arrays(build.select({"scenario": column("scenario")}, lines))["scenario"]

    def iter_new_references(
        self, subject: LineSubject, lines: SqlExpr
    ) -> Iterator[tuple[ManyToOneJoin, IntArray, IntArray]]:
        """Yield each join that `lines` about a column or a row redirect, with scenario ids and global target rows."""
        model_class, root_relation = self.skeleton.classes[subject.class_name], self.skeleton.root_relation
        written_cells = _get_written_cells(model_class, subject)
        for join in (candidate for candidate in self.joins if candidate.source is model_class.relation):
            if subject.category == table.ROW and join.target is root_relation:
                scenario_ids = self.fetch_scenario_ids(lines)
                yield join, scenario_ids, np.full(len(scenario_ids), self.relation_offsets[root_relation])
            for source_key, target_key in zip(join.source_keys, join.target_keys, strict=True):
                for column_ref in written_cells.keys() & find_symbols(source_key, ColumnRef):
                    arrays = self._fetch_referenced_rows(join, target_key, lines, written_cells[column_ref])
                    yield join, arrays["scenario"], self.relation_offsets[join.target] + arrays[ROW_ID_COLUMN]

    def _fetch_referenced_rows(
        self, reference_join: ManyToOneJoin, target_key: SqlExpr, lines: SqlExpr, key_text: SqlExpr
    ) -> dict[str, Any]:
        """Return the scenarios and target rows of `reference_join` whose `target_key` equals `key_text`.

        For a composite key, these are all the rows that match in this one column.
        """
        row_table = self.row_tables[reference_join.target]
        is_key_match = build.equal(
            row_table.get_column(target_key),
            cast_losslessly(key_text, self.skeleton.infer_type(reference_join.target, target_key)),
        )
        line_joins = [build.join(lines, "lines", is_key_match)]
        return row_table.database.fetch_arrays(
            row_table.build_select({"scenario": column("scenario", "lines")}, joins=line_joins)
        )

    def split_by_relation(self, partitions: IntArray, rows: IntArray) -> CopiedRows:
        """Split the pairs of `partitions` and global `rows` by relation, and make the row numbers local."""
        relation_indices = self._relation_indices[rows]
        return {
            relation: (partitions[relation_indices == index], self._row_indices[rows[relation_indices == index]])
            for index, relation in enumerate(self.relations)
        }


def _get_written_cells(model_class: ModelClass, subject: LineSubject) -> dict[ColumnRef, SqlExpr]:
    """Return an expression for the text that a line about `subject` writes, for each column that it writes."""
    if subject.category == table.COLUMN:
        return {model_class.columns[subject.name]: column("value", "lines")}
    key_parts = table.split_key(model_class, column("key", "lines"))
    return {
        ColumnRef((), name): build.cast(key_part, "VARCHAR")
        for name, key_part in zip(model_class.relation.key, key_parts, strict=True)
    }


def compute_transitive_closure(reached: Any, adjacency_matrix: Any, max_size: float = np.inf) -> Any:
    """Extend each row of the sparse boolean matrix `reached` by breadth-first search over `adjacency_matrix`.

    Returns None if a step of the search could take the matrix beyond `max_size` entries.
    """
    frontier, degrees = reached, adjacency_matrix.sum(axis=1)
    while frontier.nnz:
        if reached.nnz + (frontier @ degrees).sum() > max_size:
            return None
        frontier = (frontier @ adjacency_matrix) > reached
        reached = reached + frontier
    return reached
