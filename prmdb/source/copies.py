"""Copies a table of an external database into DuckDB, with its declared keys."""

from collections.abc import Callable, Mapping, Sequence

from sqlglot import exp

from prmdb.source.base import describe_temp_table
from prmdb.source.tables import ForeignKey, SourceTable
from prmdb_sql import build
from prmdb_sql.database import Database
from prmdb_sql.external_tables import TableDeclaration, is_unique_key
from prmdb_sql.views import deduplicate_names


def copy_external_table(
    database: Database,
    qualified_name: tuple[str, str],
    definition: TableDeclaration,
    table_names: Mapping[tuple[str, str], str],
    copy_rows: Callable[[Sequence[str]], exp.Table],
) -> SourceTable:
    """Copy one table, and return its description.

    Args:
        database: The DuckDB connection that receives the copy.
        qualified_name: The schema and name of the table in the external database.
        definition: The table's declared columns and keys.
        table_names: The source's name for each `(schema, table)`. Foreign keys to other tables are dropped.
        copy_rows: Copies the rows into a temporary table with the given column names, and returns that table.
    """
    # DuckDB's names are case-insensitive and non-empty. Key columns keep their names, as foreign keys refer to them.
    ordered_columns = sorted(definition.columns, key=lambda name: name not in definition.primary_key)
    unique_names = dict(
        zip(ordered_columns, deduplicate_names([name or "column" for name in ordered_columns]), strict=True)
    )
    column_names = {name: unique_names[name] for name in definition.columns}
    copy = copy_rows(list(column_names.values()))
    ((row_count,),) = database.fetch_rows(build.select({"row_count": build.call("count")}, copy))
    table = describe_temp_table(database, table_names[qualified_name], copy, row_count)
    primary_key = tuple(column_names[name] for name in definition.primary_key)
    foreign_keys = (
        ForeignKey(
            tuple(column_names[name] for name in foreign_key.columns),
            table_names[foreign_key.target],
            foreign_key.target_columns,
        )
        for foreign_key in definition.foreign_keys
        if foreign_key.target in table_names
    )
    return table._replace(
        primary_key=primary_key,
        foreign_keys=tuple(
            sorted(
                set(foreign_keys),
                key=lambda foreign_key: (list(column_names.values()).index(foreign_key[0][0]), foreign_key),
            )
        ),
        not_null=frozenset(column_names[name] for name in definition.not_null),
        is_primary_key_valid=not primary_key
        or definition.is_key_enforced
        or is_unique_key(database, table.relation, primary_key),
        # SQLite enforces them only on request; in PostgreSQL, NOT VALID and row security both allow dangling keys.
        are_foreign_keys_valid=False,
        schema=None if table_names[qualified_name] == qualified_name[1] else qualified_name[0],
        origin=build.table(qualified_name[1], qualified_name[0]),
    )
