"""DuckDB source: reads tables and views in place, with their declared keys."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from prmdb.errors import DataError, translate_sql_errors
from prmdb.source.base import Source
from prmdb.source.tables import ForeignKey, SourceTable
from prmdb_sql import catalog
from prmdb_sql.catalog import TEMP_CATALOG, CatalogEntry, TableConstraint
from prmdb_sql.database import Database
from prmdb_sql.key_comments import TableKey, read_keys

QualifiedName = tuple[str, ...]


class DuckdbSource(Source):
    """A source whose tables are in DuckDB. `entries` has the catalog entry of each table name."""

    entries: Mapping[str, CatalogEntry]

    def find_entry(self, name: str) -> CatalogEntry | None:
        """Return the catalog entry that `name` refers to, without binding it."""
        return self.entries.get(self._names.get(name.lower(), ""))


def create_duckdb_source(database: Database, description: str, path: Path | None) -> DuckdbSource:
    current_schema = catalog.get_current_schema(database)
    search_path = [(TEMP_CATALOG, "main"), current_schema, (current_schema[0], "main")]
    entries = catalog.list_entries(database)
    entries.sort(key=lambda entry: search_path.index(entry[:2]) if entry[:2] in search_path else len(search_path))

    # Each table gets its shortest name that is not shadowed by a table earlier on DuckDB's search path.
    names: dict[QualifiedName, str] = {}
    aliases: dict[str, str] = {}
    for entry in entries:
        for alias in _iter_aliases(entry, current_schema[0], is_on_search_path=entry[:2] in search_path):
            if alias.lower() not in aliases:
                aliases[alias.lower()] = names.setdefault(_to_lowercase(entry[:3]), alias)

    constraints, commented_keys = catalog.list_constraints(database), read_keys(database)
    loaders = {
        names[qualified_name]: partial(
            _load_table, database, entry, constraints, commented_keys.get(entry[:3], ()), names
        )
        for entry in entries
        if (qualified_name := _to_lowercase(entry[:3])) in names
    }
    source = DuckdbSource(database, description, loaders, aliases=aliases, catalog=current_schema[0], path=path)
    source.entries = {
        names[qualified_name]: entry for entry in entries if (qualified_name := _to_lowercase(entry[:3])) in names
    }
    return source


def _to_lowercase(qualified_name: QualifiedName) -> QualifiedName:
    return tuple(part.lower() for part in qualified_name)


def _iter_aliases(entry: CatalogEntry, current_catalog: str, is_on_search_path: bool) -> Iterator[str]:
    """Yield the names by which `entry` can be referred to, from the least qualified to the most."""
    if is_on_search_path:
        yield entry.name
    if entry.catalog == current_catalog:
        yield f"{entry.schema}.{entry.name}"
    if entry.schema == "main":
        yield f"{entry.catalog}.{entry.name}"
    yield f"{entry.catalog}.{entry.schema}.{entry.name}"


def _load_table(
    database: Database,
    entry: CatalogEntry,
    constraints: Sequence[TableConstraint],
    commented_keys: Sequence[TableKey],
    names: Mapping[QualifiedName, str],
) -> SourceTable:
    name = names[_to_lowercase(entry[:3])]
    with translate_sql_errors(
        f"{entry.kind.lower()} {name}", "repair it in the database, so that a SELECT from it succeeds", DataError
    ):
        columns = catalog.get_columns(database, entry.relation)

    def get_constraints(constraint_type: str) -> list[TableConstraint]:
        return [
            constraint
            for constraint in constraints
            if constraint.table == entry[:3] and constraint.kind == constraint_type
        ]

    foreign_keys = tuple(
        ForeignKey(
            key.columns, names[_to_lowercase((entry.catalog, entry.schema, key.target or ""))], key.target_columns
        )
        for key in get_constraints("FOREIGN KEY")
    )
    primary_key = next((key.columns for key in get_constraints("PRIMARY KEY")), ())
    not_null = frozenset(constraint.columns[0] for constraint in get_constraints("NOT NULL"))
    table = SourceTable(name, entry.relation, columns, primary_key, tuple(dict.fromkeys(foreign_keys)), not_null)
    table = table._replace(is_view=entry.kind == "VIEW", estimated_row_count=entry.estimated_row_count)
    return _add_commented_keys(table, commented_keys, names)


def _add_commented_keys(
    table: SourceTable, keys: Sequence[TableKey], names: Mapping[QualifiedName, str]
) -> SourceTable:
    """Add the keys from the table's column comments whose columns and targets still exist. Nothing enforces them."""
    for key in keys:
        if not set(key.columns) <= table.columns.keys():
            continue
        if not key.target and not table.primary_key:
            table = table._replace(primary_key=key.columns, is_primary_key_valid=False)
        elif target := names.get(_to_lowercase((table.relation.catalog, *key.target))):
            foreign_keys = (*table.foreign_keys, ForeignKey(key.columns, target, key.target_columns))
            table = table._replace(foreign_keys=tuple(dict.fromkeys(foreign_keys)), are_foreign_keys_valid=False)
    return table
