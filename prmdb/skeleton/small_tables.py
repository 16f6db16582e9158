"""The columns of a small table in NumPy. They are fetched once, because a statement costs more than their rows do."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.collations import get_collation, resolve_collations
from prmdb_sql.database import Database
from prmdb_sql.errors import StatementError

MAX_FETCHED_CELLS = 150_000
# NumPy has no 128-bit integers or decimals, and may compare an unsigned integer as a double.
_FETCHED_TYPES = ("BOOLEAN", "INTEGER", "BIGINT", "DOUBLE", "VARCHAR")
# A text is a Python object, so it counts as this many cells.
_CELLS_PER_TEXT = 50
_MAX_COLUMNS = 64


class ColumnArrays(NamedTuple):
    """Columns of `row_count` rows, by name: their `values`, which are masked where NULL, and their SQL `types`."""

    row_count: int
    values: Mapping[str, Any]
    types: Mapping[str, str]


def make_range_arrays(types: Mapping[str, str], start: int, stop: int) -> ColumnArrays:
    """Return the INTEGER or BIGINT columns `types`, each with the values from `start` to before `stop`."""
    values = {name: np.arange(start, stop, dtype="i4" if types[name] == "INTEGER" else "i8") for name in types}
    return ColumnArrays(stop - start, values, types)


def fetch_small_table(
    database: Database, table: SqlExpr, types: Mapping[str, str], estimated_row_count: int
) -> ColumnArrays | None:
    """Return those of the columns `types` that NumPy compares as DuckDB does, or None if `table` is not small.

    A table whose `estimated_row_count` is too large is not read. The result is also None if reading fails: the
    statement that needs the failing column then reports the error.
    """
    types = {name: sql_type for name, sql_type in types.items() if sql_type in _FETCHED_TYPES}
    if database.is_distributed or not 0 < len(types) <= _MAX_COLUMNS:
        return None
    max_row_count = MAX_FETCHED_CELLS // sum(_CELLS_PER_TEXT if name == "VARCHAR" else 1 for name in types.values())
    if estimated_row_count > max_row_count:
        return None
    columns = {f"c{index}": build.column(name, "t") for index, name in enumerate(types)}
    # With a LIMIT, DuckDB would join the table to its own row ids and sort it, which takes several times as long.
    is_included = build.template("row_number() OVER () <= $limit", limit=build.literal(max_row_count + 1))
    (query := build.select(columns, table)).set("qualify", exp.Qualify(this=is_included))
    try:
        arrays = database.fetch_arrays(query)
        if (row_count := len(arrays["c0"])) > max_row_count:
            return None
        types = resolve_collations(database, table, types)
    except StatementError:
        return None
    values = {name: array for name, array in zip(types, arrays.values(), strict=True) if not get_collation(types[name])}
    return ColumnArrays(row_count, values, types)
