"""The neighborhood of a query about a few instances, found by traversing joins in the database."""

from collections.abc import Collection

from prmdb.ir.graph import TemplateGraph
from prmdb.skeleton.rows import JoinPath, ManyToOneJoin, Relation, select_from
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

_MAX_ROWS, _MAX_STEPS = 100_000, 120


def build_row_key(relation: Relation, join_path: JoinPath = ()) -> SqlExpr:
    return relation.build_key_text(join_path) if relation.key[1:] else relation.build_key_columns(join_path)[0]


def build_neighborhood_filters(
    graph: TemplateGraph, reversible_joins: Collection[ManyToOneJoin]
) -> dict[Relation, SqlExpr] | None:
    """Return a row filter for each relation that selects the query's rows and all rows reachable from them.

    Every join is followed from source to target, and the `reversible_joins` also from target to source. Returns None if
    a relation exceeds `_MAX_ROWS` rows or the search exceeds `_MAX_STEPS` steps.
    """
    database, joins = graph.skeleton.database, graph.get_joins()
    visited: dict[Relation, tuple[SqlExpr, int]] = {}
    worklist: dict[Relation, None] = {}

    def build_membership_test(relation: Relation, join_path: JoinPath = ()) -> SqlExpr:
        return build.is_in(build_row_key(relation, join_path), visited[relation][0])

    def add_rows(relation: Relation, source: Relation, join_path: JoinPath, condition: SqlExpr | None) -> bool:
        """Visit the rows that `join_path` reaches from the `source` rows passing `condition`. Return False if
        too many.
        """
        key = build_row_key(relation, join_path)
        row_filter = build.all_of([build.not_(build.is_null(key)), *([condition] if condition else [])])
        parts = [select_from(source, {"key": key}, row_filter, distinct=bool(join_path), limit=_MAX_ROWS + 1)]
        parts += [build.select({}, visited[relation][0], star=True)] if relation in visited else []
        table, row_count = database.create_temp_table(
            build.select({}, build.union_all(parts), star=True, distinct=True)
        )
        if row_count > visited.get(relation, (None, 0))[1]:
            visited[relation], worklist[relation] = (table, row_count), None
        return row_count <= _MAX_ROWS

    if not all(
        add_rows(relation, relation, (), row_filter)
        for relation, row_filter in [(graph.skeleton.root_relation, None), *graph.get_query_rows()]
    ):
        return None
    for _ in range(_MAX_STEPS):
        if not worklist:
            return {
                relation: build_membership_test(relation) if relation in visited else build.literal(False)
                for relation in graph.get_relations()
            }
        del worklist[relation := next(iter(worklist))]
        for join in joins:
            if join.source is relation and not add_rows(
                join.target, relation, (join,), build_membership_test(relation)
            ):
                return None
            if (
                join.target is relation
                and join in reversible_joins
                and not add_rows(join.source, join.source, (), build_membership_test(relation, (join,)))
            ):
                return None
    return None
