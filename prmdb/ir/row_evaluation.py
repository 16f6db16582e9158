"""Evaluates conditions, checks, row order and joins on small tables in NumPy, with the results that DuckDB would give.

Each function returns None, or False for a check, where only DuckDB can tell. The caller then runs its statement.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sqlglot import exp

from prmdb.arrays import IntArray, factorize_rows
from prmdb.ir.array_evaluation import ArrayInput, encode_numbers, evaluate_in_arrays
from prmdb.ir.templates import DiscreteDomain
from prmdb.skeleton.checks import IntegrityCheck
from prmdb.skeleton.classes import Skeleton
from prmdb.skeleton.rows import ColumnRef, LazyPredicate, Relation, get_symbol
from prmdb.skeleton.small_tables import ColumnArrays
from prmdb_sql import build
from prmdb_sql.build import SqlExpr


def index_values(column: Any) -> tuple[Any, IntArray]:
    """Return the distinct values of the masked `column` in ascending order, and each row's index in them, or -1."""
    is_present, indices = ~np.ma.getmaskarray(column), np.full(len(column), -1)
    values, indices[is_present] = np.unique(np.ma.getdata(column)[is_present], return_inverse=True)
    return values, indices


def _get_input(arrays: ColumnArrays, symbol: Any) -> ArrayInput:
    if isinstance(symbol, LazyPredicate) and not symbol.chain:
        return symbol.build_condition()
    if not isinstance(symbol, ColumnRef) or symbol.chain or (column := arrays.values.get(symbol.column)) is None:
        return None
    if (sql_type := arrays.types[symbol.column]) == "VARCHAR":
        texts, indices = index_values(column)
        return DiscreteDomain(tuple(texts), sql_type), indices
    return encode_numbers(column, sql_type)


def evaluate_columns(arrays: ColumnArrays, expressions: Mapping[str, SqlExpr]) -> ColumnArrays | None:
    """Evaluate the symbolic `expressions` on each row of `arrays`. Only an array with a NULL is masked."""
    values, types, derived = {}, {}, {}
    for name, expression in expressions.items():
        symbol = get_symbol(expression)
        if isinstance(symbol, ColumnRef) and not symbol.chain and symbol.column in arrays.values:
            values[name], types[name] = arrays.values[symbol.column], arrays.types[symbol.column]
        else:
            derived[name] = expression
    if derived:
        if not (result := evaluate_in_arrays(derived, lambda symbol: _get_input(arrays, symbol), [arrays.row_count])):
            return None
        values |= {name: column if column.mask.any() else column.data for name, column in result[0].items()}
        types |= result[1]
    return ColumnArrays(arrays.row_count, values, types)


def evaluate_row_expression(arrays: ColumnArrays, expression: SqlExpr, alias: str) -> Any | None:
    """Evaluate `expression`, which reads the columns of `arrays` as those of the table `alias`."""

    def convert_column(node: SqlExpr) -> SqlExpr | None:
        is_input = type(node) is exp.Column and node.table == alias
        return exp.Placeholder(this=ColumnRef((), node.name)) if is_input else None

    result = evaluate_columns(arrays, {"value": build.rewrite_tree(expression, convert_column)})
    return result and result.values["value"].copy()


def _find_rows(arrays: ColumnArrays, condition: SqlExpr) -> IntArray | None:
    result = evaluate_columns(arrays, {"value": build.is_true(condition)})
    return result and np.flatnonzero(result.values["value"])


def _find_any_row(relation: Relation, condition: SqlExpr) -> bool | None:
    arrays = relation.load_arrays()
    rows = arrays and _find_rows(arrays, condition)
    return None if rows is None else len(rows) > 0


def has_matching_row(skeleton: Skeleton, relation: Relation, condition: SqlExpr) -> bool:
    """Return whether the symbolic `condition` is true on some row of `relation`, by a statement if necessary."""
    is_found = _find_any_row(relation, condition)
    return skeleton.has_row(relation, condition) if is_found is None else is_found


def _encode_keys(columns: Sequence[Any]) -> IntArray | None:
    """Return a code for each row's values of `columns`, in their sort order, or -1 if one is NULL."""
    if any(column.dtype.kind == "f" for column in columns):
        return None
    is_null = np.logical_or.reduce([np.ma.getmaskarray(column) for column in columns])
    if len(columns) == 1:
        return index_values(columns[0])[1]
    return np.where(is_null, -1, factorize_rows([index_values(column)[1] for column in columns], len(is_null))[1])


def _sort_by_unique_key(columns: Sequence[Any]) -> IntArray | None:
    """Return the row indices in the order of the key `columns`, or None unless that key is unique and never NULL."""
    if not columns or (codes := _encode_keys(columns)) is None:
        return None
    order = np.argsort(codes, kind="stable")
    return order if (np.diff(codes[order], prepend=-1) > 0).all() else None


def is_check_satisfied(check: IntegrityCheck) -> bool:
    """Return True if the arrays of a small table show that no row violates `check`. A precheck tests them itself."""
    if (violation := check.violation) is None or check.precheck:
        return False
    if not violation.is_by_key:
        return _find_any_row(violation.relation, violation.condition) is False
    arrays, key = violation.relation.load_arrays(), violation.relation.key
    if arrays is None or not arrays.values.keys() >= set(key):
        return False
    return _sort_by_unique_key([arrays.values[name] for name in key]) is not None


def select_sorted_rows(
    relation: Relation, expressions: Mapping[str, SqlExpr], key_names: Sequence[str], row_filter: SqlExpr | None
) -> ColumnArrays | None:
    """Evaluate `expressions` on the rows of `relation` that pass `row_filter`, in the order of those in `key_names`."""
    if (arrays := relation.load_arrays()) is None or (columns := evaluate_columns(arrays, expressions)) is None:
        return None
    if (order := _sort_by_unique_key([columns.values[name] for name in key_names])) is None:
        return None
    if row_filter is not None:
        if (rows := _find_rows(arrays, row_filter)) is None:
            return None
        order = order[np.isin(order, rows)]
    return ColumnArrays(len(order), {name: column[order] for name, column in columns.values.items()}, columns.types)


def match_keys(source_keys: Sequence[Any], target_keys: Sequence[Any]) -> IntArray | None:
    """Return, for each row of the columns `source_keys`, the index of the equal row of `target_keys`, or -1."""
    pairs = list(zip(source_keys, target_keys, strict=True))
    if not pairs or any(source.dtype.kind != target.dtype.kind for source, target in pairs):
        return None
    if (codes := _encode_keys([np.ma.concatenate(pair) for pair in pairs])) is None:
        return None
    source_codes, target_codes = np.split(codes, [len(source_keys[0])])
    row_by_code = np.full(len(codes) + 1, -1)
    row_by_code[target_codes] = np.arange(len(target_codes))
    row_by_code[-1] = -1
    return row_by_code[source_codes]
