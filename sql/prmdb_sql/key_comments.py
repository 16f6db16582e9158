"""Primary and foreign keys stored as column comments, in the DuckDB files that prmdb creates.

DuckDB 2.0 writes a field that DuckDB 1.0 cannot parse into every index, at any storage version. A PRIMARY KEY, UNIQUE
or FOREIGN KEY constraint has an index, so a file that must open in DuckDB 1.0 cannot declare one.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.catalog import IS_USER_CATALOG
from prmdb_sql.database import Database

_PREFIX = "prmdb keys: "
_COMMENTS_QUERY = """
    SELECT database_name, schema_name, table_name, comment FROM duckdb_columns()
    WHERE $is_user_catalog AND starts_with(comment, $prefix) ORDER BY column_index
"""


class TableKey(NamedTuple):
    """A foreign key whose `target` is (schema, table), or the primary key if `target` is empty."""

    columns: tuple[str, ...]
    target: tuple[str, ...] = ()
    target_columns: tuple[str, ...] = ()


def write_keys(
    database: Database, table: exp.Table, primary_key: tuple[str, ...], foreign_keys: Sequence[TableKey]
) -> None:
    """Store each key as JSON in the comment of its first column. The name of `table` must be fully qualified."""
    keys_by_column: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for key in [TableKey(primary_key), *foreign_keys]:
        if key.columns:
            keys_by_column[key.columns[0]].append({field: value for field, value in key._asdict().items() if value})
    for name, keys in keys_by_column.items():
        column = exp.column(name, table.name, table.db, table.catalog, quoted=True)
        comment = build.literal(_PREFIX + json.dumps(keys, ensure_ascii=False))
        database.execute(exp.Comment(this=column, kind="COLUMN", expression=comment))


def read_keys(database: Database) -> dict[tuple[str, str, str], list[TableKey]]:
    """Return the keys of each table that has any, by catalog, schema and name. A malformed comment is ignored."""
    keys: dict[tuple[str, str, str], list[TableKey]] = defaultdict(list)
    for catalog, schema, table, comment in database.fetch_rows(
        build.template(_COMMENTS_QUERY, is_user_catalog=IS_USER_CATALOG, prefix=build.literal(_PREFIX))
    ):
        with suppress(ValueError, TypeError, AttributeError):
            keys[catalog, schema, table] += [
                TableKey(**{field: tuple(map(str, value)) for field, value in key.items()})
                for key in json.loads(comment.removeprefix(_PREFIX))
            ]
    return dict(keys)
