"""Queries of DuckDB's catalog: attached databases, tables, views and constraints."""

from pathlib import Path
from typing import NamedTuple

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.database import Database

TEMP_CATALOG = "temp"
# DuckDB parses and binds its built-in views when a listing first reaches them, unless this filter excludes them.
IS_USER_CATALOG = build.template("database_name <> 'system'")


class CatalogEntry(NamedTuple):
    """A table or view in a catalog. `kind` is TABLE or VIEW. `estimated_row_count` is 0 if it is unknown."""

    catalog: str
    schema: str
    name: str
    kind: str
    comment: str | None
    estimated_row_count: int = 0

    @property
    def relation(self) -> exp.Table:
        return build.table(self.name, self.schema, self.catalog)


class TableConstraint(NamedTuple):
    """A constraint on `table`, given as (catalog, schema, name). A foreign key's `target` table is in the same
    schema.
    """

    table: tuple[str, str, str]
    kind: str
    columns: tuple[str, ...]
    target: str | None
    target_columns: tuple[str, ...]


class AttachedDatabase(NamedTuple):
    """An attached database. `path` is None if it is in memory."""

    catalog: str
    path: Path | None
    read_only: bool


def get_current_schema(database: Database) -> tuple[str, str]:
    """Return the catalog and the schema in which an unqualified name is resolved."""
    query = build.select({"catalog": build.call("current_database"), "schema": build.call("current_schema")})
    return database.fetch_rows(query)[0]


def list_entries(database: Database) -> list[CatalogEntry]:
    """Return all tables and views that are not internal to DuckDB, sorted by qualified name."""

    def build_listing_query(kind: str) -> build.SqlExpr:
        names = ("database_name", "schema_name", f"{kind.lower()}_name")
        columns: dict[str, build.SqlExpr] = {name: build.column(name) for name in names}
        columns |= {"kind": build.literal(kind), "comment": build.column("comment")}
        # The size of a table is NULL if its storage extension has no estimate.
        columns["size"] = build.template("coalesce(estimated_size, 0)") if kind == "TABLE" else build.literal(0)
        function = exp.Table(this=build.call(f"duckdb_{kind.lower()}s"))
        return build.select(
            columns, function, where=build.all_of([IS_USER_CATALOG, build.not_(build.column("internal"))])
        )

    rows = database.fetch_rows(build.union_all([build_listing_query("TABLE"), build_listing_query("VIEW")]))
    return sorted(CatalogEntry(*row) for row in rows)


def list_constraints(database: Database) -> list[TableConstraint]:
    names = ["database_name", "schema_name", "table_name", "constraint_type"]
    names += ["constraint_column_names", "referenced_table", "referenced_column_names"]
    query = build.select({name: build.column(name) for name in names}, exp.Table(this=build.call("duckdb_constraints")))
    return [
        TableConstraint((catalog, schema, table), kind, tuple(columns), target, tuple(target_columns or ()))
        for catalog, schema, table, kind, columns, target, target_columns in database.fetch_rows(query)
    ]


def get_columns(database: Database, relation: exp.Table) -> dict[str, str]:
    """Return the type of each column of `relation`.

    It describes the relation itself, because the catalog's record of a view's columns can be stale.
    """
    return database.describe_relation(relation)


def list_attached_databases(database: Database) -> list[AttachedDatabase]:
    names = ("database_name", "path", "readonly")
    query = build.select({name: build.column(name) for name in names}, exp.Table(this=build.call("duckdb_databases")))
    return [
        AttachedDatabase(name, Path(path) if path else None, read_only)
        for name, path, read_only in database.fetch_rows(query)
    ]
