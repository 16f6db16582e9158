"""Redefining a published view while preserving its grants and the objects that depend on it."""

from collections.abc import Iterable, Mapping

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.errors import DatabaseError
from prmdb_sql.option_names import quote_option
from prmdb_sql.postgres import catalog, names
from prmdb_sql.postgres.catalog import PostgresRelation
from prmdb_sql.postgres.privileges import PUBLIC, grant_select
from prmdb_sql.postgres.server import PostgresServer
from prmdb_sql.views import deduplicate_names

_DEPENDENTS_QUERY = """
    SELECT coalesce(CAST(CAST(r.ev_class AS REGCLASS) AS TEXT), pg_describe_object(d.classid, d.objid, 0)),
        CAST(a.attname AS TEXT)
    FROM pg_class AS c
    JOIN pg_depend AS d ON d.refclassid = c.tableoid AND d.refobjid = c.oid
        OR d.refclassid = CAST('pg_type' AS REGCLASS) AND d.refobjid = c.reltype
    LEFT JOIN pg_rewrite AS r ON r.tableoid = d.classid AND r.oid = d.objid
    LEFT JOIN pg_attribute AS a ON a.attrelid = c.oid AND a.attnum = d.refobjsubid
    WHERE c.oid = $oid AND d.deptype = 'n' AND r.ev_class IS DISTINCT FROM c.oid
"""
_SELECT_GRANTS_QUERY = """
    SELECT CAST(r.rolname AS TEXT), CAST(g.col AS TEXT), (g.item).is_grantable
    FROM (
        SELECT NULL AS col, aclexplode(relacl) AS item FROM pg_class WHERE oid = $oid
        UNION ALL SELECT attname, aclexplode(attacl) FROM pg_attribute WHERE attrelid = $oid
    ) AS g LEFT JOIN pg_roles AS r ON r.oid = (g.item).grantee
    WHERE (g.item).privilege_type = 'SELECT'
"""


def replace_view(server: PostgresServer, view: PostgresRelation, query: SqlExpr, draft: exp.Table) -> list[str]:
    """Redefine `view` as `query`. `draft` is an unused name for a view that is created to get the query's types.

    Returns:
        The obsolete columns that could not be dropped because the view has dependents. They hold NULL.

    Raises:
        DatabaseError: A dependent object reads a column that would be dropped or change type.
    """
    relation = view.relation
    old_types, new_types = _get_column_types(server, view.oid), _get_query_types(server, query, draft)
    if list(new_types.items())[: len(old_types)] == list(old_types.items()):
        server.execute(exp.Create(this=relation, kind="VIEW", expression=query, replace=True))
        return []
    if not (dependents := _list_dependents(server, view)):
        _recreate_view(server, view, query, new_types)
        return []
    # A view that others depend on can only gain columns, at its end.
    incompatible_columns = [name for name, sql_type in old_types.items() if new_types.get(name) != sql_type]
    if broken_dependents := [(dependent, column) for dependent, column in dependents if column in incompatible_columns]:
        description = f"{view.schema}.{view.name}({_format_names(column for _, column in broken_dependents)})"
        raise _make_dependency_error(
            server, f"{description} would be dropped or change type", (dependent for dependent, _ in broken_dependents)
        )
    columns: dict[str, SqlExpr] = {}
    for name, sql_type in old_types.items():
        retained_name = name
        if name in incompatible_columns and name in new_types:
            retained_name = deduplicate_names(
                [*old_types, *new_types, *columns, f"{names.truncate_name(name, 50)}_before"]
            )[-1]
            renaming = exp.RenameColumn(this=build.column(name), to=build.column(retained_name))
            server.execute(exp.Alter(this=relation, kind="TABLE", actions=[renaming]))
        columns[retained_name] = (
            build.cast(exp.Null(), sql_type) if name in incompatible_columns else build.column(name, "t")
        )
    nulled_columns = [name for name in columns if name not in new_types]
    columns |= {name: build.column(name, "t") for name in new_types}
    server.execute(exp.Create(this=relation, kind="VIEW", expression=build.select(columns, query), replace=True))
    return nulled_columns


def drop_view(server: PostgresServer, view: PostgresRelation) -> None:
    if dependents := _list_dependents(server, view):
        raise _make_dependency_error(
            server, f"{view.schema}.{view.name} would be dropped", (dependent for dependent, _ in dependents)
        )
    server.execute(exp.Drop(tables=[view.relation], kind="VIEW"))


def _recreate_view(server: PostgresServer, view: PostgresRelation, query: SqlExpr, columns: Mapping[str, str]) -> None:
    """Drop and create `view`, and restore the SELECT grants on it and on its remaining `columns`."""
    grants = server.fetch_rows(build.template(_SELECT_GRANTS_QUERY, oid=build.literal(view.oid)))
    server.execute(exp.Drop(tables=[view.relation], kind="VIEW"))
    server.execute(exp.Create(this=view.relation, kind="VIEW", expression=query))
    for role, column, may_grant in grants:
        if column is None or column in columns:
            grant_select(server, view.relation, role or PUBLIC, column, may_grant)


def _get_column_types(server: PostgresServer, oid: int) -> dict[str, str]:
    return {name: sql_type for name, sql_type, _ in catalog.list_columns(server, oid)}


def _get_query_types(server: PostgresServer, query: SqlExpr, draft: exp.Table) -> dict[str, str]:
    server.execute(exp.Create(this=draft, kind="VIEW", expression=query))
    ((oid,),) = server.fetch_rows(build.select({"oid": catalog.build_oid_lookup(draft)}))
    types = _get_column_types(server, oid)
    server.execute(exp.Drop(tables=[draft], kind="VIEW"))
    return types


def _list_dependents(server: PostgresServer, view: PostgresRelation) -> list[tuple[str, str | None]]:
    """Return a (dependent object, column) pair for each column of `view` that each dependent object reads."""
    return server.fetch_rows(build.template(_DEPENDENTS_QUERY, oid=build.literal(view.oid)))


def _format_names(names: Iterable[str | None]) -> str:
    return ", ".join(sorted(set(filter(None, names))))


def _make_dependency_error(server: PostgresServer, change: str, dependents: Iterable[str]) -> DatabaseError:
    fix = (
        f"drop or change that first, or choose another schema with {quote_option('schema')}; "
        "the earlier results are intact"
    )
    return DatabaseError(server.address.description, f"{change}, and is read by {_format_names(dependents)}", fix)
