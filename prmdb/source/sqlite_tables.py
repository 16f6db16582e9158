"""SQLite source: copies tables and views into DuckDB on demand, all from one snapshot."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from sqlglot import exp

from prmdb.errors import DataError, translate_sql_errors
from prmdb.source.base import Source
from prmdb.source.copies import copy_external_table
from prmdb.source.csv.ambiguity import AmbiguousColumnType
from prmdb.source.csv.formats import MISSING_VALUE_MARKERS
from prmdb.source.tables import SourceTable
from prmdb_sql import build
from prmdb_sql.database import Database
from prmdb_sql.sqlite import catalog, reader
from prmdb_sql.sqlite.file import SqliteFile


@contextmanager
def open_sqlite_source(database: Database, path: Path) -> Iterator[Source]:
    with closing(SqliteFile(path)) as file:
        tables = catalog.list_tables(file)
        names = {(catalog.MAIN_SCHEMA, name): name for name in tables}
        yield Source(
            database,
            str(path),
            {name: partial(_load_table, database, file, name, names) for name in tables},
            aliases={f"{catalog.MAIN_SCHEMA}.{name}": name for name in tables},
            path=path,
            unlisted={name for name, is_internal in tables.items() if is_internal},
            release_snapshot=file.close,
        )


def _load_table(
    database: Database, file: SqliteFile, name: str, table_names: Mapping[tuple[str, str], str]
) -> SourceTable:
    with translate_sql_errors(
        f"table {name}", "repair it in the database, or read a view of its valid columns", DataError
    ):
        definition = catalog.read_declaration(file, name)
        mixed_columns: dict[str, str | None] = {}

        def copy_rows(column_names: Sequence[str]) -> exp.Table:
            result = reader.copy_table(
                database, file, name, definition.columns, column_names, frozenset(["", *MISSING_VALUE_MARKERS])
            )
            mixed_columns.update(result.mixed_columns)
            return result.table

        table = copy_external_table(database, (catalog.MAIN_SCHEMA, name), definition, table_names, copy_rows)
    # Keys are only tested for equality, which text keeps.
    keys = {*table.primary_key, *(column for key in table.foreign_keys for column in key.columns)}
    ambiguous_types = {
        column: AmbiguousColumnType.from_error(_make_mixed_column_error(name, column, example))
        for column, example in mixed_columns.items()
        if column not in keys and table.columns[column] == "VARCHAR"
    }
    return table._replace(
        columns={**table.columns, **ambiguous_types}, not_null=_find_not_null_columns(database, table)
    )


def _find_not_null_columns(database: Database, table: SourceTable) -> frozenset[str]:
    """Return the NOT NULL columns that have no NULL in the copy either, where an empty text may have become one."""
    has_nulls = {name: build.template("bool_or($x IS NULL)", x=build.column(name, "t")) for name in table.not_null}
    flags = database.fetch_rows(build.select(has_nulls, table.relation))[0] if has_nulls else ()
    return frozenset(name for name, has_null in zip(has_nulls, flags, strict=True) if not has_null)


def _make_mixed_column_error(table: str, column: str, example: str | None) -> DataError:
    other_cells = "integers that a DOUBLE cannot hold" if example is None else f"text such as {example!r}"
    problem = f"column {column} mixes numbers with {other_cells}, so no type compares its cells as SQLite does"
    fix = "correct those cells or set them to NULL, or read a view that casts the column to one type"
    return DataError(f"table {table}", problem, fix)
