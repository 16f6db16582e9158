"""Reads a stored CPT into an array, with one statement for all the attributes that use it."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from sqlglot import exp

from prmdb.arrays import FloatArray, IntArray, factorize_rows
from prmdb.errors import StatementError
from prmdb.ir.domains import has_spelling_variants
from prmdb.model.spec import State
from prmdb.skeleton.relations import find_column
from prmdb.source.tables import SourceTable
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database

_MAX_ROWS, _MAX_CELLS = 2**18, 2**22
_INTEGER_TYPES = ("TINYINT", "SMALLINT", "INTEGER", "BIGINT")
# The column types whose values Python compares with a state as SQL does.
_COLUMN_TYPES: dict[type, tuple[str, ...]] = {bool: ("BOOLEAN",), int: _INTEGER_TYPES, str: ("VARCHAR",)}


class StoredTableReader:
    """Reads `table` as arrays of `shape`, which is that of a `ConstantTable`.

    Args:
        axes: For each column of `on`, the states of the parent that it is joined to, or None for an integer constant.
        states: The states of the child.
        location: The location of the error for a column that `table` lacks.
    """

    def __init__(
        self,
        database: Database,
        table: SourceTable,
        axes: Mapping[str, tuple[State, ...] | None],
        states: tuple[State, ...],
        shape: tuple[int, ...],
        location: str,
    ) -> None:
        self.shape, self._database, self._table = shape, database, table
        columns = [(find_column(table.columns, name, location), axis_states) for name, axis_states in axes.items()]
        self._constant_columns = [column for column, axis_states in columns if not axis_states]
        self._axes = [(column, axis_states) for column, axis_states in reversed(columns) if axis_states]
        self._axes.append((find_column(table.columns, "state", location), states))
        self._probability_column = find_column(table.columns, "probability", location)

    def load_probabilities(self, constants: tuple[int, ...]) -> FloatArray | None:
        """Return the table of the rows that have `constants`, or None if SQL has to match the rows."""
        return self._tables.get(constants)

    @cached_property
    def _tables(self) -> dict[tuple[int, ...], FloatArray]:
        if (arrays := self._fetch_columns()) is None:
            return {}
        indices = [
            state_indices
            for column, states in self._axes
            if (state_indices := _find_state_indices(arrays[column], states)) is not None
        ]
        probabilities, constants = arrays[self._probability_column], [arrays[name] for name in self._constant_columns]
        if len(indices) < len(self._axes) or any(abs(column.astype(float)).max() >= 2**61 for column in constants):
            return {}
        representatives, table_ids = factorize_rows([column.astype(np.int64) for column in constants], len(indices[0]))
        if math.prod(shape := (len(representatives), *self.shape)) > _MAX_CELLS:
            return {}
        tables = np.bincount(np.ravel_multi_index([table_ids, *indices], shape), probabilities, math.prod(shape))
        keys = zip(*(column[representatives].tolist() for column in constants), strict=True) if constants else [()]
        return dict(zip(keys, tables.reshape(shape), strict=True))

    def _fetch_columns(self) -> dict[str, Any] | None:
        """Return the columns by name, or None unless they have plain types, no NULL, and a moderate length."""
        expected_types = [
            *((column, _INTEGER_TYPES) for column in self._constant_columns),
            *((column, _COLUMN_TYPES[type(states[0])]) for column, states in self._axes),
        ]
        if any(self._table.columns[column] not in types for column, types in expected_types):
            return None
        if self._probability_column in dict(expected_types):
            return None
        columns: dict[str, SqlExpr] = {column: build.column(column) for column, _ in expected_types}
        columns[self._probability_column] = build.cast(build.column(self._probability_column), "DOUBLE")
        query = build.select(columns, self._table.relation, "stored")
        query.set("limit", exp.Limit(expression=build.literal(_MAX_ROWS + 1)))
        try:
            arrays = self._database.fetch_arrays(query)
        except StatementError:
            return None
        is_plain = 0 < len(arrays[self._probability_column]) <= _MAX_ROWS
        return arrays if is_plain and not any(map(np.ma.is_masked, arrays.values())) else None


def _find_state_indices(values: Any, states: tuple[State, ...]) -> IntArray | None:
    """Return the index of each of `values` in `states`, or None if a cast or a collation could affect the match."""
    if isinstance(states[0], str) and has_spelling_variants(states):
        return None
    index_by_state = {state: index for index, state in enumerate(states)}
    try:
        return np.fromiter(map(index_by_state.__getitem__, values.tolist()), np.int64, len(values))
    except KeyError:
        return None
