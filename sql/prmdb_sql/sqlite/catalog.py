"""Queries of a SQLite file's schema: its tables and views, and their columns and keys."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.errors import StatementError
from prmdb_sql.external_tables import DeclaredForeignKey, TableDeclaration
from prmdb_sql.sqlite.file import SqliteFile

MAIN_SCHEMA = "main"

_TABLES_QUERY = """
    SELECT t.name, EXISTS (
        SELECT 1 FROM sqlite_master AS v
        WHERE v.type = 'table' AND v.rootpage = 0 AND substr(t.name, 1, length(v.name) + 1) = v.name || '_'
            AND t.sql LIKE 'CREATE TABLE ''%'
    )
    FROM sqlite_master AS t WHERE t.type IN ('table', 'view') AND substr(t.name, 1, 7) <> 'sqlite_' ORDER BY 1
"""


def list_tables(file: SqliteFile) -> dict[str, bool]:
    """Map the name of each table and view to whether it is a shadow table of a virtual table."""
    return {name: bool(is_shadow) for name, is_shadow in file.fetch_rows(build.template(_TABLES_QUERY))}


def read_declaration(file: SqliteFile, table: str) -> TableDeclaration:
    columns = _query_pragma(file, "table_xinfo", table, "name", "type", "notnull", "hidden")
    types = {name: declared_type.upper() for name, declared_type, _, hidden in columns if hidden != 1}
    primary_key = _read_primary_key(file, table)
    # Only a key that is the rowid, and so has no index, is guaranteed to be a non-NULL integer.
    is_rowid = bool(primary_key) and ("pk",) not in _query_pragma(file, "index_list", table, "origin")
    not_null = frozenset(
        name for name, _, is_not_null, _ in columns if is_not_null or (is_rowid and name in primary_key)
    )
    return TableDeclaration(types, primary_key, tuple(_read_foreign_keys(file, table)), not_null, is_rowid)


def get_collation(file: SqliteFile, table: str, column: str) -> str:
    """Return NOCASE, RTRIM or BINARY. No pragma lists it, but a UNION compares by its leftmost column's collation."""
    probe: build.SqlExpr = build.select({"x": build.column(column, "t")}, build.table(table), where=build.literal(0))
    for text in ("a", "A", "a ", "a  "):
        probe = exp.Union(this=probe, expression=build.select({"x": build.literal(text)}), distinct=True)
    try:
        return {3: "NOCASE", 2: "RTRIM"}.get(len(file.fetch_rows(probe)), "BINARY")
    except StatementError:
        # The collation is defined by the application that wrote the file.
        return "BINARY"


def _query_pragma(file: SqliteFile, name: str, argument: str, *columns: str) -> list[tuple[Any, ...]]:
    function = exp.Table(this=build.call(f"pragma_{name}", build.literal(argument)))
    return file.fetch_rows(build.select({column: build.column(column, "t") for column in columns}, function))


def _read_primary_key(file: SqliteFile, table: str) -> tuple[str, ...]:
    return tuple(name for position, name in sorted(_query_pragma(file, "table_xinfo", table, "pk", "name")) if position)


def _read_foreign_keys(file: SqliteFile, table: str) -> Iterator[DeclaredForeignKey]:
    """Yield the foreign keys of `table`, except those whose target is missing or not unique, which SQLite allows."""
    key_rows = sorted(_query_pragma(file, "foreign_key_list", table, "id", "seq", "table", "from", "to"))
    table_rows = (
        file.fetch_rows(build.template("SELECT name FROM sqlite_master WHERE type = 'table'")) if key_rows else []
    )
    table_names = {_fold_case(name): name for (name,) in table_rows}
    for _, group in groupby(key_rows, key=lambda part: part[0]):
        _, _, targets, columns, declared_columns = zip(*group, strict=True)
        if (target := table_names.get(_fold_case(targets[0]))) is None:
            continue
        column_names = {_fold_case(name): name for (name,) in _query_pragma(file, "table_xinfo", target, "name")}
        primary_key = _read_primary_key(file, target)
        target_columns = (
            primary_key
            if None in declared_columns
            else tuple(column_names.get(_fold_case(name), "") for name in declared_columns)
        )
        if len(target_columns) == len(columns) and set(target_columns) in [
            set(primary_key),
            *_read_unique_column_sets(file, target),
        ]:
            yield DeclaredForeignKey(columns, (MAIN_SCHEMA, target), target_columns)


def _read_unique_column_sets(file: SqliteFile, table: str) -> Iterator[set[str]]:
    for index, is_unique, is_partial in _query_pragma(file, "index_list", table, "name", "unique", "partial"):
        if is_unique and not is_partial:
            yield {name for (name,) in _query_pragma(file, "index_info", index, "name")}


def _fold_case(name: str) -> bytes:
    # SQLite ignores the case of ASCII letters only.
    return name.encode().lower()
