"""The base class of data sources: named tables that are loaded lazily."""

from collections.abc import Callable, Container, Mapping
from pathlib import Path

from sqlglot import exp

from prmdb.source.tables import SourceTable
from prmdb_sql import build
from prmdb_sql.address import PostgresAddress
from prmdb_sql.build import SqlExpr
from prmdb_sql.catalog import TEMP_CATALOG, get_columns
from prmdb_sql.database import Database

TableLoader = Callable[[], SourceTable]


class Source:
    """A set of named tables, each loaded on first use.

    Args:
        database: The connection through which the tables are queried.
        description: The name of the source in messages. It never contains a password.
        loaders: The function that loads each table, by table name.
        aliases: Alternative names, each mapped to a table name.
        catalog: The catalog of the user's tables, if they are in DuckDB.
        path: The file or directory of the source, if it has one.
        address: The server's address, if the tables are in PostgreSQL.
        unlisted: Tables that can be loaded by name, but that `list_table_names` omits until then.
        release_snapshot: Releases an external database's snapshot and locks. No table can be loaded afterwards.
    """

    # Whether the rows stay in Spark, and must not be fetched.
    is_remote = False

    def __init__(
        self,
        database: Database,
        description: str,
        loaders: Mapping[str, TableLoader],
        *,
        aliases: Mapping[str, str] | None = None,
        catalog: str | None = None,
        path: Path | None = None,
        address: PostgresAddress | None = None,
        unlisted: Container[str] = (),
        release_snapshot: Callable[[], None] | None = None,
    ) -> None:
        self.database = database
        self.description = description
        self.catalog = catalog
        self.path = path
        self.address = address
        self.is_snapshot = release_snapshot is not None
        self.release_snapshot = release_snapshot or (lambda: None)
        # The name of the table that supplies the rows (cases) of a flat network.
        self.case_table: str | None = None
        # The user's choice of encoding for the text files that the run reads, such as scenarios.
        self.encoding: str | None = None
        self._loaders = dict(loaders)
        self._unlisted = unlisted
        self._names = {**(aliases or {}), **{name: name for name in loaders}}
        # Where names differ only in case, the exact spelling wins, and then the one in lower case.
        self._names = {alias.lower(): name for alias, name in self._names.items()} | self._names
        self._loaded_tables: dict[str, SourceTable] = {}

    def get_table(self, name: str) -> SourceTable | None:
        """Return the table with the name or alias `name`, loading it if necessary, or None if there is none."""
        table_name = self._names.get(name, self._names.get(name.lower()))
        if table_name is None:
            return None
        if table_name not in self._loaded_tables:
            self._loaded_tables[table_name] = self._loaders[table_name]()
        return self._loaded_tables[table_name]

    def add_fallback_table(self, name: str, loader: TableLoader) -> None:
        """Make `name` refer to the table that `loader` gives, unless the source has a table of that name."""
        if name.lower() not in self._names:
            self._names[name.lower()], self._loaders[name] = name, loader

    def list_table_names(self) -> list[str]:
        return [name for name in self._loaders if name not in self._unlisted or name in self._loaded_tables]

    @property
    def loaded_tables(self) -> list[SourceTable]:
        return list(self._loaded_tables.values())


def materialize_table(database: Database, name: str, query: SqlExpr) -> SourceTable:
    """Store the rows of `query` in a temporary table, so that every statement of a run sees the same data."""
    return describe_temp_table(database, name, *database.create_temp_table(query))


def describe_temp_table(database: Database, name: str, temp_table: exp.Table, row_count: int) -> SourceTable:
    """Return a `SourceTable` called `name` for the existing `temp_table`."""
    relation = build.table(temp_table.name, "main", TEMP_CATALOG)
    return SourceTable(name, relation, get_columns(database, relation), estimated_row_count=row_count)
