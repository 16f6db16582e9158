"""Writing a class's posteriors to a PostgreSQL table, and building the SELECTs that read them back."""

from collections.abc import Mapping

from sqlglot import exp

from prmdb_sql import build, packing, views
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.posterior import ClassPosterior
from prmdb_sql.postgres.catalog import find_enum_type
from prmdb_sql.postgres.reader import NATIVE_TYPES, TEXT_TRANSFER_TYPES
from prmdb_sql.postgres.server import PostgresServer
from prmdb_sql.publish import StoredClass
from prmdb_sql.types import CopiedType, is_enum, is_numeric, parse_enum_labels

_BATCH_CELLS = 2**21
_POSTGRES_TYPES = {duckdb_type: postgres_type for postgres_type, duckdb_type in NATIVE_TYPES.items()} | {
    f"{duckdb_type}[]": f"{postgres_type}[]" for postgres_type, duckdb_type in NATIVE_TYPES.items()
}
_TEXT_CAST_TYPES = {duckdb_type: postgres_type for postgres_type, duckdb_type in TEXT_TRANSFER_TYPES.items()} | {
    "TIMESTAMP WITH TIME ZONE": "timestamp with time zone",
    "INTERVAL": "interval",
}


def write_posterior(
    database: Database, server: PostgresServer, posterior: ClassPosterior, table: exp.Table
) -> StoredClass:
    """Create `table` in PostgreSQL and load the packed rows of `posterior` into it.

    A most probable state or a mean is also stored if PostgreSQL could not compute it as DuckDB does.
    """
    view_columns, renamed_columns = views.build_class_columns(posterior)
    precomputed_names = {
        name: f"shown {index}"
        for index, (name, expression) in enumerate(view_columns.items())
        if not _is_portable(expression)
    }
    extra_columns = {column: view_columns[name] for name, column in precomputed_names.items()}
    query = packing.pack_posterior(posterior, extra_columns)
    stored_rows, row_count = write_rows(database, server, query, posterior.key_types, table)
    rows = packing.unpack_posterior(posterior, stored_rows, list(extra_columns))
    columns = {
        name: build.column(precomputed_names[name]) if name in precomputed_names else expression
        for name, expression in view_columns.items()
    }
    return StoredClass(rows, row_count, columns, renamed_columns)


def write_rows(
    database: Database, server: PostgresServer, query: SqlExpr, key_types: Mapping[str, str], table: exp.Table
) -> tuple[exp.Select, int]:
    """Create `table` in PostgreSQL and load the rows of `query`. Return the SELECT that reads them, and their count."""
    types = database.get_column_types(query)
    transferred_columns = {
        name: _cast_if_needed(name, "VARCHAR", duckdb_type not in _POSTGRES_TYPES)
        for name, duckdb_type in types.items()
    }
    column_definitions = [
        exp.ColumnDef(this=build.identifier(name), kind=exp.Var(this=_POSTGRES_TYPES.get(duckdb_type, "text")))
        for name, duckdb_type in types.items()
    ]
    server.execute(exp.Create(this=exp.Schema(this=table, expressions=column_definitions), kind="TABLE"))
    row_count = 0
    for batch in database.fetch_batches(
        build.select(transferred_columns, query), max(_BATCH_CELLS // len(transferred_columns), 1)
    ):
        server.append_rows(table.db, table.name, batch)
        row_count += batch.num_rows
    typed_columns = {
        name: _cast_if_needed(
            name,
            "numeric" if is_numeric(duckdb_type) else _TEXT_CAST_TYPES.get(duckdb_type, "text"),
            duckdb_type not in _POSTGRES_TYPES,
        )
        for name, duckdb_type in types.items()
    }
    for name, sql_type in {**types, **key_types}.items():
        if original_type := _find_original_type(server, sql_type):
            typed_columns[name] = build.cast(typed_columns[name], original_type)
    return build.select(typed_columns, table), row_count


def _find_original_type(server: PostgresServer, sql_type: str) -> str | None:
    """Return the type that a key or an enum has in the user's tables, so that a view can be joined to them."""
    if isinstance(sql_type, CopiedType):
        return sql_type.original_type
    return find_enum_type(server, parse_enum_labels(sql_type)) if is_enum(sql_type) else None


def _is_portable(expression: SqlExpr) -> bool:
    """Return whether PostgreSQL evaluates `expression` as DuckDB does."""
    # PostgreSQL raises an error where a product underflows, as a mean's might.
    is_portable_case = isinstance(expression, exp.Case) and all(
        type_name.name in _POSTGRES_TYPES for type_name in expression.find_all(exp.Var)
    )
    return is_portable_case or isinstance(expression, exp.Column)


def _cast_if_needed(column: str, sql_type: str, is_needed: bool) -> SqlExpr:
    return build.cast(build.column(column, "t"), sql_type) if is_needed else build.column(column, "t")


def translate_view_query(expression: SqlExpr) -> SqlExpr:
    """Rewrite the SELECT of a view with PostgreSQL's type names and array syntax."""

    def translate_node(node: SqlExpr) -> SqlExpr | None:
        if isinstance(node, exp.Var) and node.name in _POSTGRES_TYPES:
            return exp.Var(this=_POSTGRES_TYPES[node.name])
        if isinstance(node, exp.Anonymous) and node.name == "list_value":
            return exp.Array(expressions=list(map(translate_view_query, node.expressions)))
        return None

    return build.rewrite_tree(expression, translate_node)
