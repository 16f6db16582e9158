"""Fetches computed values from DuckDB as states, without loss of type, precision or order.

Only booleans and numbers become Python values. Any other value is represented by its VARCHAR cast, which DuckDB casts
back to the same value, and is sorted by DuckDB.
"""

from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from prmdb.arrays import FloatArray, IntArray
from prmdb.ir.domains import StateOrder, is_text_order
from prmdb.ir.templates import DiscreteDomain
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.collations import apply_collation, get_collation
from prmdb_sql.database import Database
from prmdb_sql.types import get_decimal_scale, is_integer, is_numeric

# The number of significant decimal digits that a double always holds.
DOUBLE_DIGITS = 15


class RankedText(str):
    """A state as text. States that the database considers equal, as 'a' and 'A' under NOCASE, share a `rank`."""

    rank: int


def _is_numpy_type(sql_type: str) -> bool:
    if is_numeric(sql_type):
        return sql_type != "UHUGEINT" and (get_decimal_scale(sql_type) or 0) <= DOUBLE_DIGITS
    return sql_type in ("BOOLEAN", "VARCHAR", '"NULL"')


def fetch_exact_arrays(database: Database, query: SqlExpr) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the columns of `query` and their SQL types. A column that NumPy cannot hold exactly is fetched as text."""
    arrays, types = database.fetch_typed_arrays(query, _is_numpy_type)
    if arrays is not None and not any(_is_rounded(arrays[name], types[name]) for name in types):
        return arrays, types
    columns = {name: build.column(name) for name in types}
    texts = {
        name: build.cast(columns[name], "VARCHAR")
        for name, sql_type in types.items()
        if not _is_numpy_type(sql_type) or sql_type.startswith(("DECIMAL", "HUGEINT"))
    }
    return database.fetch_arrays(build.select(columns | texts, database.materialize_locally(query))), types


def _is_rounded(column: Any, sql_type: str) -> bool:
    """Whether a DECIMAL or HUGEINT `column`, which arrives as doubles, has more digits than a double holds."""
    scale = get_decimal_scale(sql_type)
    return scale is not None and column.dtype.kind == "f" and (abs(column) >= 10.0 ** (DOUBLE_DIGITS - scale)).any()


def factorize_states(
    database: Database, column: Any, sql_type: str, order: StateOrder | None
) -> tuple[DiscreteDomain, IntArray]:
    """Return the distinct values of a `column` from `fetch_exact_arrays`, and each element's index among them."""
    is_non_null = ~np.ma.getmaskarray(column)
    non_null = np.ma.getdata(column)[is_non_null]
    values: Sequence[Any]
    if non_null.dtype.kind == "O" and not is_numeric(sql_type):
        values = sort_texts(database, set(non_null), sql_type, order)
        indices = {text: index for index, text in enumerate(values)}
        codes = np.fromiter(map(indices.__getitem__, non_null), np.int64, len(non_null))
    else:
        if sql_type in ("FLOAT", "DOUBLE"):
            # A FLOAT is the shortest decimal that rounds to it: 0.1, not 0.10000000149.
            non_null = merge_close_floats((non_null.astype(str) if sql_type == "FLOAT" else non_null).astype(float))
        elif non_null.dtype.kind == "O":
            non_null = np.array(list(map(Decimal, non_null)))
        numbers, codes = np.unique(non_null, return_inverse=True)
        values = [int(number) if is_integer(sql_type) else number for number in numbers.tolist()]
    state_indices = np.full(len(column), len(values))
    state_indices[is_non_null] = codes
    state_type = "INTEGER" if sql_type == '"NULL"' else sql_type
    return DiscreteDomain((*values, *([] if is_non_null.all() else [None])), state_type), state_indices


def sort_texts(database: Database, texts: Collection[str], sql_type: str, order: StateOrder | None) -> list[str]:
    """Sort the `texts` of values of `sql_type` by a declared `order`, or else as DuckDB sorts that type."""
    ascending, collation = sorted(map(str, texts)), get_collation(sql_type)
    if order and is_text_order(order):
        return sorted(ascending, key=lambda text: order.index(text) if text in order else len(order))
    if not ascending or (sql_type == "VARCHAR" and not collation):
        return ascending
    value = apply_collation(build.cast(build.column("text"), sql_type), collation)
    rank = build.template("dense_rank() OVER (ORDER BY $value ASC)", value=value)
    with database.temp_table_scope():
        table = database.register_arrays({"index": np.arange(len(ascending)), "text": np.array(ascending, object)})
        rows = database.fetch_rows(build.select({"rank": rank, "index": build.column("index")}, table))
    ranked: list[str] = []
    for text_rank, index in sorted(rows):
        ranked.append(text := RankedText(ascending[index]))
        text.rank = text_rank
    return ranked


def merge_close_floats(numbers: FloatArray) -> FloatArray:
    """Replace `numbers` that differ only by rounding error, as 0.1 + 0.2 and 0.3 do, with one representative.

    The representative of a group is the member that is closest to a decimal with 12 significant digits.
    """
    values, value_indices = np.unique(numbers + 0.0, return_inverse=True)
    with np.errstate(all="ignore"):
        is_group_start = np.append(True, ~(np.diff(values) <= 1e-14 * np.minimum(abs(values[1:]), abs(values[:-1]))))[
            : len(values)
        ]
        scales = 10.0 ** (11 - np.floor(np.log10(abs(values))))
        rounding_errors = np.nan_to_num(abs(np.round(values * scales) / scales - values))
    group_ids = np.cumsum(is_group_start) - 1
    return values[np.lexsort((rounding_errors, group_ids))[is_group_start]][group_ids[value_indices]]
