"""Fingerprints of tables, for detecting that the data has changed since a run."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from sqlglot import exp

from prmdb.errors import DataError, translate_sql_errors
from prmdb.source.tables import SourceTable
from prmdb_sql import build
from prmdb_sql.collations import BINARY, apply_collation
from prmdb_sql.database import Database


class Fingerprint(NamedTuple):
    """A table's row count, a digest of its column names, types and declared keys, and a hash of its values."""

    rows: int
    columns: str
    values: str


def compute_digest(text: str) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 hash of `text`."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def compute_fingerprints(database: Database, tables: Sequence[SourceTable]) -> dict[str, Fingerprint]:
    return {table.name: _compute_fingerprint(database, table) for table in tables}


def _compute_fingerprint(database: Database, table: SourceTable) -> Fingerprint:
    # Under a collation, DuckDB gives 'a' and 'A' the same hash.
    cells = (
        apply_collation(build.column(name), BINARY if sql_type == "VARCHAR" else None)
        for name, sql_type in table.columns.items()
    )
    row_hash = build.call("hash", *cells)
    if not table.primary_key:
        # A row's position may be its key.
        row_hash = build.call("hash", row_hash, exp.Window(this=build.call("row_number"), over="OVER"))
    # Changes to DuckDB's combined hashes can cancel in a sum. Hashing each once more prevents that.
    hashes = build.select({"row": build.call("hash", row_hash)}, table.relation)
    query = build.select({"rows": build.call("count"), "values": build.call("sum", build.column("row"))}, hashes)
    with translate_sql_errors(
        f"table {table.name}", "repair it in the database, so that a SELECT from it succeeds", DataError
    ):
        row_count, hash_sum = table.checksum() if table.checksum else database.fetch_rows(query)[0]
    schema = (list(table.columns.items()), table.primary_key, sorted(map(tuple, table.foreign_keys)))
    return Fingerprint(row_count, compute_digest(repr(schema)), f"{(hash_sum or 0) % 2**64:016x}")
