"""Component filters: the rows that a hierarchical plan must read for a query about a few instances.

Finding them takes one statement per root relation and has no row limit. Other plans need the search in `neighborhood`.
"""

from collections.abc import Sequence

from prmdb.engines.hierarchical.plan import RelationStage
from prmdb.ir.graph import TemplateGraph
from prmdb.skeleton.rows import JoinPath, Relation, select_from
from prmdb.tuning import get_tuning
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

# For a row more joins than this from its root, resolving the root costs more than skipping other components saves.
_MAX_JOIN_DEPTH = 6


def build_component_filters(graph: TemplateGraph, stages: Sequence[RelationStage]) -> dict[Relation, SqlExpr]:
    """Return row filters, by relation, that keep only the components with a target or query evidence.

    A component is a tree of rows that send their messages to one root row. A relation without a filter is read in full.
    """
    query_rows, root_relation = graph.get_query_rows(), graph.skeleton.root_relation
    if graph.use_all_evidence or any(
        row_filter is None and relation is not root_relation for relation, row_filter in query_rows
    ):
        return {}
    paths_to_root: dict[Relation, JoinPath] = {}
    for stage in reversed(stages):
        joins = {message.join for message in stage.outgoing_messages}
        if len(joins) > 1 or not all(join.is_total for join in joins):
            return {}
        paths_to_root[stage.relation] = next(((join, *paths_to_root[join.target]) for join in joins), ())

    def get_root(relation: Relation) -> Relation:
        return paths_to_root[relation][-1].target if paths_to_root[relation] else relation

    filters = {}
    for component_root in dict.fromkeys(map(get_root, paths_to_root)):
        sample_query = select_from(component_root, {"one": build.literal(1)}, limit=get_tuning().min_component_count)
        if (
            len(component_root.key) > 1
            or len(graph.skeleton.database.fetch_rows(sample_query)) < get_tuning().min_component_count
        ):
            continue
        root_queries = [
            select_from(relation, {"root": component_root.build_key_columns(paths_to_root[relation])[0]}, row_filter)
            for relation, row_filter in query_rows
            if get_root(relation) is component_root
        ]
        if root_queries:
            roots_table = graph.skeleton.database.create_temp_table(build.union_all(root_queries))[0]
            for relation in (
                member
                for member in paths_to_root
                if get_root(member) is component_root and len(paths_to_root[member]) <= _MAX_JOIN_DEPTH
            ):
                key = component_root.build_key_columns(paths_to_root[relation])[0]
                # A row under a guard may have no root, and is then a component by itself.
                filters[relation] = build.any_of([build.is_in(key, roots_table), build.is_null(key)])
    return filters
