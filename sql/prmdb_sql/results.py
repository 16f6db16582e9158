"""Result tables in DuckDB, and the checksums that show whether a table or a database was edited."""

import hashlib
from collections.abc import Mapping

from sqlglot import exp

from prmdb_sql import build, catalog
from prmdb_sql.build import SqlExpr
from prmdb_sql.catalog import CatalogEntry
from prmdb_sql.database import Database, retry_if_out_of_memory

# The start of a result table's comment. A table that a user replaces loses its comment.
RESULT_MARKER = "Made by prmdb as a table of results"
# For each kind of object in the catalog, the columns of its `duckdb_<kind>()` function that define it.
_TABLE_DEFINITION = {
    "columns": ("column_index", "column_name", "data_type", "column_default", "comment"),
    "constraints": ("constraint_text",),
    "indexes": ("sql",),
    "triggers": ("sql",),
}
_DATABASE_DEFINITION = {
    "schemas": ("schema_name",),
    "sequences": ("sql",),
    "types": ("type_name",),
    "functions": ("function_name",),
}


def find_entry(database: Database, relation: exp.Table) -> CatalogEntry | None:
    """Return the table or view named `relation`, ignoring case, or None."""
    name = (relation.catalog, relation.db, relation.name.lower())
    entries = catalog.list_entries(database)
    return next((entry for entry in entries if (entry.catalog, entry.schema, entry.name.lower()) == name), None)


def compute_comment(database: Database, table: exp.Table) -> str:
    """Return the comment that `table` has if it is an unedited result."""
    return f"{RESULT_MARKER}; checksum {compute_table_checksum(database, table)}"


@retry_if_out_of_memory
def replace_table(database: Database, relation: exp.Table, rows: SqlExpr) -> None:
    """Replace the table or view `relation` by a table of `rows`, with its checksum in its comment."""
    with database.transaction_scope():
        if entry := find_entry(database, relation):
            database.execute(exp.Drop(tables=[entry.relation], kind=entry.kind))
        database.execute(exp.Create(this=relation, kind="TABLE", expression=rows))
        comment = build.literal(compute_comment(database, relation))
        database.execute(exp.Comment(this=relation, kind="TABLE", expression=comment))


def compute_table_checksum(database: Database, table: exp.Table) -> str:
    """Hash the definition and the rows of `table`, whose name must be fully qualified."""
    filters = {"database_name": table.catalog, "schema_name": table.db, "table_name": table.name}
    # A sum could cancel the hashes of similar rows unless they are hashed again.
    row_hash = build.call("hash", build.call("hash", *map(build.column, catalog.get_columns(database, table))))
    totals = build.select({"row_count": build.call("count"), "row_hashes": build.call("sum", row_hash)}, table)
    return _hash_values(_read_definitions(database, _TABLE_DEFINITION, filters), database.fetch_rows(totals))


def compute_database_checksum(database: Database, catalog_name: str) -> str:
    """Hash every object and every row in the attached database `catalog_name`."""
    entries = [entry for entry in catalog.list_entries(database) if entry.catalog == catalog_name]
    return _hash_values(
        [(entry.schema, entry.name, entry.kind, entry.comment) for entry in entries],
        [compute_table_checksum(database, entry.relation) for entry in entries if entry.kind == "TABLE"],
        _read_definitions(database, _DATABASE_DEFINITION, {"database_name": catalog_name}),
    )


def _read_definitions(database: Database, kinds: Mapping[str, tuple[str, ...]], filters: dict[str, str]) -> list[str]:
    conditions = [build.equal(build.column(name), build.literal(value)) for name, value in filters.items()]
    definitions: list[str] = []
    for kind, columns in kinds.items():
        # Built-in types are listed in every database, and differ between DuckDB releases.
        user_defined = [build.not_(build.column("internal"))] if kind == "types" else []
        query = build.select(
            {name: build.column(name) for name in columns},
            exp.Table(this=build.call(f"duckdb_{kind}")),
            where=build.all_of([*conditions, *user_defined]),
        )
        definitions += sorted(map(repr, database.fetch_rows(query)))
    return definitions


def _hash_values(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
