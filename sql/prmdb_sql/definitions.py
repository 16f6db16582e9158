"""The SQL text of the views, macros and generated columns in a database's catalog."""

from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import sqlglot
from sqlglot.tokens import TokenType

from prmdb_sql import build
from prmdb_sql.address import PostgresAddress
from prmdb_sql.database import Database
lazy from prmdb_sql.postgres.server import PostgresServer
lazy from prmdb_sql.sqlite.file import SqliteFile


def fetch_views(database: Database) -> dict[str, str]:
    """Return each CREATE VIEW statement by `catalog.schema.view`. A registered frame has no statement."""
    query = "SELECT database_name, schema_name, view_name, sql FROM duckdb_views() WHERE NOT internal AND sql <> ''"
    return {".".join(name): statement for *name, statement in database.fetch_rows(build.template(query))}


def fetch_sqlite_views(path: Path) -> dict[str, str]:
    """Return each CREATE VIEW statement by lower-case name."""

    with closing(SqliteFile(path)) as file:
        rows = file.fetch_rows(build.template("SELECT name, sql FROM sqlite_master WHERE type = 'view'"))
    return {name.lower(): statement for name, statement in rows}


def fetch_postgres_views(address: PostgresAddress) -> dict[str, str]:
    """Return a CREATE VIEW statement for each view, by lower-case name, qualified unless it is on the search path."""
    # The driver is slow to import.

    query = """
        SELECT CAST(CAST(c.oid AS regclass) AS TEXT), pg_get_viewdef(c.oid)
        FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace
        WHERE c.relkind IN ('v', 'm') AND n.nspname NOT IN ('pg_catalog', 'information_schema')
    """
    with closing(PostgresServer(address)) as server:
        rows = server.fetch_rows(build.template(query))
    return {name.replace('"', "").lower(): f"CREATE VIEW v AS {query}" for name, query in rows}


class Macro(NamedTuple):
    """One overload of a user-defined macro. `oid` changes when the macro is replaced."""

    catalog: str
    schema: str
    name: str
    parameters: list[str]
    body: str
    is_table_macro: bool
    oid: int


def fetch_macros(database: Database) -> list[Macro]:
    """Return the user-defined macros, in the order of their creation."""
    query = """
        SELECT database_name, schema_name, function_name, parameters, macro_definition,
            function_type = 'table_macro', function_oid
        FROM duckdb_functions() WHERE NOT internal AND macro_definition IS NOT NULL ORDER BY function_oid
    """
    return [Macro(*row) for row in database.fetch_rows(build.template(query))]


def fetch_macro_signatures(database: Database, macro: Macro) -> str:
    """Return an opaque text that changes with the parameters of `macro`, including their types and defaults.

    No catalog function lists the defaults. The binder prints them when it rejects a call with an unknown parameter.
    """
    name = build.render(build.table(macro.name, macro.schema, macro.catalog))
    call = f"{'FROM' if macro.is_table_macro else 'SELECT'} {name}(prmdb_unknown_parameter := NULL)"
    query = "SELECT json_extract_string(json_serialize_plan($call), 'error_message')"
    return database.fetch_rows(build.template(query, call=build.literal(call)))[0][0]


def fetch_sqlite_generated_columns(path: Path) -> dict[str, dict[str, str]]:
    """Return the definition of each generated column by lower-case table and column name."""
    query = """
        SELECT lower(t.name), t.sql, lower(c.name), c.cid FROM sqlite_master AS t, pragma_table_xinfo(t.name) AS c
        WHERE t.type = 'table' AND t.rootpage > 0 AND c.hidden IN (2, 3)
    """
    with closing(SqliteFile(path)) as file:
        rows = file.fetch_rows(build.template(query))
    expressions = defaultdict[str, dict[str, str]](dict)
    for table, statement, column, index in rows:
        expressions[table][column] = _split_column_definitions(statement)[index]
    return expressions


def _split_column_definitions(statement: str) -> list[str]:
    """Return the tokens of each item of a CREATE TABLE statement's list, with names in double quotes."""
    definitions, depth = [""], 0
    for token in sqlglot.tokenize(statement, "sqlite"):
        depth += (token.token_type == TokenType.L_PAREN) - (token.token_type == TokenType.R_PAREN)
        if depth == 1 and token.token_type == TokenType.COMMA:
            definitions.append("")
        elif depth > 1 and token.token_type != TokenType.STRING:
            definitions[-1] += f' "{token.text}"'
    return definitions


def fetch_postgres_generated_columns(address: PostgresAddress) -> dict[str, dict[str, str]]:
    """Return each generation expression by lower-case table and column name. Tables are named as views are."""
    query = """
        SELECT CAST(CAST(a.attrelid AS regclass) AS TEXT), lower(a.attname), pg_get_expr(d.adbin, d.adrelid)
        FROM pg_attribute AS a JOIN pg_attrdef AS d ON d.adrelid = a.attrelid AND d.adnum = a.attnum
        WHERE a.attgenerated <> ''
    """
    with closing(PostgresServer(address)) as server:
        rows = server.fetch_rows(build.template(query))
    expressions = defaultdict[str, dict[str, str]](dict)
    for table, column, expression in rows:
        expressions[table.replace('"', "").lower()][column] = expression
    return expressions


def fetch_generated_columns(database: Database) -> dict[str, dict[str, str]]:
    """Return each generation expression by `catalog.schema.table` and lower-case column name."""
    query = """
        SELECT database_name, schema_name, table_name, lower(column_name), generation_expression
        FROM duckdb_columns() WHERE is_generated
    """
    expressions = defaultdict[str, dict[str, str]](dict)
    for *table, column, expression in database.fetch_rows(build.template(query)):
        expressions[".".join(table)][column] = expression
    return expressions
