"""Expressions over the columns along slot chains, each in the model language and in SQL.

Both forms come from one pattern, so the model computes the values that the search scored.
"""

from collections.abc import Container, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from prmdb.model.quoting import format_chain, format_constant
from prmdb.model.spec import State
from prmdb.scaffold.name_heuristics import is_key_name, is_year_name
from prmdb.scaffold.outline import ClassOutline
from prmdb.scaffold.prediction.paths import Path, SchemaGraph
from prmdb.scaffold.profiles import ColumnProfile
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.types import is_integer

_MIN_COUNTER_ROWS, _MAX_COUNTER_ROWS = 20, 10_000


class TableColumn(NamedTuple):
    """A column of `table`, or with no `column` the whole table."""

    table: str
    column: str | None


class Expression(NamedTuple):
    """An expression as model `text` and as `sql`. It reads `columns`, on the rows at the ends of `paths`."""

    text: str
    sql: SqlExpr
    paths: tuple[Path, ...] = ()
    columns: tuple[TableColumn, ...] = ()


class Operand(NamedTuple):
    """The `column` of the row at the end of `path`. The magnitude of an `is_identifier` column has no meaning."""

    path: Path
    column: ColumnProfile
    expression: Expression
    is_identifier: bool


def apply_pattern(pattern: str, *operands: Expression) -> Expression:
    """Substitute `operands` for the fields `{0}`, `{1}` and so on of the trusted SQL `pattern`."""
    names = [f"x{index}" for index in range(len(operands))]
    substitutions = {name: operand.sql for name, operand in zip(names, operands, strict=True)}
    return Expression(
        pattern.format(*(operand.text for operand in operands)),
        build.template(pattern.format(*(f"${name}" for name in names)), **substitutions),
        tuple(dict.fromkeys(path for operand in operands for path in operand.paths)),
        tuple(dict.fromkeys(column for operand in operands for column in operand.columns)),
    )


def build_constant(state: State) -> Expression:
    return Expression(format_constant(state), build.literal(state))


def format_path(path: Path, *names: str) -> str:
    return format_chain([*(step.name for step in path), *names])


class OperandFinder:
    """Lists the columns that the search may read, which are all but `excluded`, the keys and the row counters.

    Attributes:
        row_counters: The columns found so far that number their table's rows.
    """

    def __init__(self, database: Database, graph: SchemaGraph, excluded: Container[Hashable]) -> None:
        self._database, self._graph, self._excluded = database, graph, excluded
        self._columns_by_table: dict[str, list[ColumnProfile]] = {}
        self.row_counters: list[TableColumn] = []

    def iter_operands(self, path: Path) -> Iterator[Operand]:
        outline = self._graph.get_outline(path)
        table = outline.profile.name
        if table not in self._columns_by_table:
            self._columns_by_table[table] = self._list_columns(path)
        link_columns = {name for key in outline.references.values() for name in (*key.source_keys, *key.stored_keys)}
        for column in self._columns_by_table[table]:
            sql = build.column(column.name, self._graph.get_alias(path))
            expression = Expression(format_path(path, column.name), sql, (path,), (TableColumn(table, column.name),))
            is_year = is_integer(column.sql_type) and is_year_name(column.name)
            is_identifier = (column.name in link_columns or is_key_name(column.name)) and not is_year
            yield Operand(path, column, expression, is_identifier)

    def _list_columns(self, path: Path) -> list[ColumnProfile]:
        outline = self._graph.get_outline(path)
        table = outline.profile.name
        # In an expression, a reference shadows a column of the same name.
        shadowed_names = {step.name.lower() for step in self._graph.get_steps(path)}
        columns = [
            column
            for column in outline.profile.columns.values()
            if column.non_null_count
            and column.name.strip()
            and not column.ambiguity_error
            and column.name.lower() not in shadowed_names
            and (column.name,) != outline.key
            and TableColumn(table, column.name) not in self._excluded
        ]
        counter_names = self._find_row_counters(outline, columns)
        self.row_counters += (TableColumn(table, name) for name in counter_names)
        return [column for column in columns if column.name not in counter_names]

    def _find_row_counters(self, outline: ClassOutline, columns: list[ColumnProfile]) -> list[str]:
        """Return the names of the unique integer `columns` that are consecutive, or increase from row to row."""
        row_count = outline.profile.row_count
        selected = {
            column.name: build.cast(build.column(column.name), "DOUBLE")
            for column in columns
            if is_integer(column.sql_type)
            and _MIN_COUNTER_ROWS <= row_count == column.non_null_count <= 2 * column.distinct_count
            and column.name not in outline.structural_columns
        }
        if not selected:
            return []
        query = build.select(selected, outline.profile.table.relation, limit=_MAX_COUNTER_ROWS)
        return [
            name
            for name, values in zip(selected, self._database.fetch_arrays(query).values(), strict=True)
            if np.all(np.diff(values) > 0) or (len(np.unique(values)) == len(values) and np.ptp(values) < row_count)
        ]
