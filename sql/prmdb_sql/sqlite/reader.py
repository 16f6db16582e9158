"""Copying a SQLite table into DuckDB. SQLite is dynamically typed, so a column gets a type only if every value
fits it.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from types import NoneType
from typing import Any, NamedTuple

import pyarrow as pa
from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.collations import NOCASE, apply_collation
from prmdb_sql.database import Database
from prmdb_sql.external_tables import ColumnConversion, store_converted
from prmdb_sql.sqlite import catalog
from prmdb_sql.sqlite.file import SqliteFile

_ARROW_TYPES = {int: pa.int64(), float: pa.float64(), str: pa.large_string(), bytes: pa.large_binary()}
_SQL_TYPES = {int: "BIGINT", float: "DOUBLE", str: "VARCHAR", bytes: "BLOB"}
# SQLite's type affinity rules, in order of precedence. They determine the type of a column with no values.
_AFFINITIES = (("INT", int), ("CHAR|CLOB|TEXT", str), ("BLOB", bytes), ("REAL|FLOA|DOUB|NUM|DEC", float))

_BOOLEAN_CONVERSION = """
    CASE WHEN lower(CAST($x AS TEXT)) IN ('1', 'true', 't') THEN true
    WHEN lower(CAST($x AS TEXT)) IN ('0', 'false', 'f') THEN false END
"""
_DATE_PATTERN = r"\d{4}-\d\d-\d\d"
_TIME_PATTERN = r"\d\d:\d\d(:\d\d(\.\d{1,6}0*)?)?"
_TEMPORAL_PATTERNS = {
    "DATE": _DATE_PATTERN,
    "TIMESTAMP": f"{_DATE_PATTERN}([ T]{_TIME_PATTERN})?",
    "TIMESTAMPTZ": rf"{_DATE_PATTERN}[ T]{_TIME_PATTERN}(Z|[+-]\d\d(:?\d\d)?)",
    "TIME": _TIME_PATTERN,
}


class _ColumnTypeInferrer:
    """Infers a column's type from the chunks seen so far. Among numbers, booleans or dates, `null_markers` are NULL."""

    def __init__(self, name: str, declared_type: str, null_markers: frozenset[str]) -> None:
        self.name, self.declared_type = name, declared_type
        self._affinity = next(
            (value_type for pattern, value_type in _AFFINITIES if re.search(pattern, declared_type)), None
        )
        self._null_markers = null_markers
        # The first text or blob that is not a null marker.
        self.first_non_number: str | bytes | None = None
        self._seen_types: set[type] = set()
        self._fits_double = True

    def convert_chunk(self, cells: list[Any]) -> pa.Array:
        """Record the types of `cells` and return them as an Arrow array, of text if the types are mixed."""
        value_types = set(map(type, cells)) - {NoneType}
        self._seen_types |= value_types
        if value_types & {str, bytes}:
            non_numbers = (cell for cell in cells if isinstance(cell, str | bytes) and not self._is_null_marker(cell))
            self.first_non_number = next(non_numbers, None) if self.first_non_number is None else self.first_non_number
        if len(value_types) > 1:
            self._fits_double &= all(cell == float(cell) for cell in cells if type(cell) is int)
            return pa.array(list(map(_format_cell, cells)), _ARROW_TYPES[str])
        array = pa.array(cells, _ARROW_TYPES[next(iter(value_types), int)])
        if value_types == {int}:
            numbers = array.drop_null().to_numpy()
            self._fits_double &= bool(numbers.min() >= -(2**53) and numbers.max() <= 2**53)
        return array

    def _is_null_marker(self, cell: str | bytes) -> bool:
        return isinstance(cell, str) and cell.strip(" ") in self._null_markers

    def build_has_value(self) -> SqlExpr:
        """Build the condition that a cell is not a null marker."""
        markers = build.array(map(build.literal, sorted(self._null_markers)))
        text = build.call("trim", build.cast(build.column(self.name), "VARCHAR"), build.literal(" "))
        return build.not_(build.call("list_contains", markers, text))

    @property
    def value_type(self) -> type:
        """The Python type that can represent every value seen so far."""
        value_types = self._seen_types
        if self.first_non_number is None and (value_types & {int, float} or self._affinity in (int, float)):
            value_types = value_types - {str}
        if not value_types:
            return self._affinity or str
        if value_types == {int, float} and self._fits_double:
            return float
        return next(iter(value_types)) if len(value_types) == 1 else str

    @property
    def has_numbers_as_text(self) -> bool:
        """Whether the column is declared numeric or untyped and contains numbers, but has to be read as text."""
        is_numeric = self._affinity in (int, float) or not self.declared_type
        return is_numeric and self.value_type is str and bool(self._seen_types & {int, float})

    def build_chunk_cast(self, chunk_type: pa.DataType) -> SqlExpr:
        """Build the cast of a chunk stored as `chunk_type` to the type of the whole column."""
        cell: SqlExpr = build.column(self.name)
        if chunk_type == _ARROW_TYPES[bytes] and self.value_type is str:
            return build.template("'X''' || $digits || ''''", digits=build.call("hex", cell))
        if chunk_type == _ARROW_TYPES[str] and self.value_type is not str and str in self._seen_types:
            cell = build.case([(self.build_has_value(), cell)])
        return build.cast(cell if self._seen_types else exp.Null(), _SQL_TYPES[self.value_type])

    def iter_conversions(self) -> Iterator[SqlExpr]:
        """Yield conversions to a declared type that SQLite cannot store: BOOLEAN, DECIMAL, or a date or time."""
        cell, value_type = build.column(self.name), self.value_type
        decimal_match = re.fullmatch(r"(?:DECIMAL|NUMERIC)\s*\(\s*(\d{1,2})\s*,\s*(\d{1,2})\s*\)", self.declared_type)
        if "BOOL" in self.declared_type and value_type is not bytes:
            yield build.template(_BOOLEAN_CONVERSION, x=cell)
        elif (
            decimal_match
            and value_type in (int, float)
            and int(decimal_match[2]) <= int(decimal_match[1]) <= 38
            and int(decimal_match[1])
        ):
            decimal_value = build.try_cast(cell, f"DECIMAL({int(decimal_match[1])}, {int(decimal_match[2])})")
            yield build.case(
                [(build.equal(build.try_cast(decimal_value, _SQL_TYPES[value_type]), cell), decimal_value)]
            )
        elif re.search("DATE|TIME", self.declared_type) and value_type is str:
            for sql_type in sorted(
                _TEMPORAL_PATTERNS,
                key=lambda type_name: type_name != self.declared_type.replace("DATETIME", "TIMESTAMP"),
            ):
                matches_pattern = build.call("regexp_full_match", cell, build.literal(_TEMPORAL_PATTERNS[sql_type]))
                yield build.case([(matches_pattern, build.try_cast(cell, sql_type))])


def _format_cell(cell: object) -> str | None:
    return None if cell is None else f"X'{cell.hex().upper()}'" if isinstance(cell, bytes) else str(cell)


class TableCopy(NamedTuple):
    """A copied table. `mixed_columns` maps each column that holds numbers as text to a non-numeric example, or None."""

    table: exp.Table
    mixed_columns: Mapping[str, str | None]


def _build_collated_text(cell: SqlExpr, collation: str) -> SqlExpr:
    """Apply a SQLite `collation` to `cell`. DuckDB has no RTRIM, so the trailing spaces that it ignores are removed."""
    if collation == "RTRIM":
        return build.call("rtrim", cell, build.literal(" "))
    return apply_collation(cell, NOCASE if collation == "NOCASE" else None)


def copy_table(
    database: Database,
    file: SqliteFile,
    table: str,
    types: Mapping[str, str],
    names: Sequence[str],
    null_markers: frozenset[str],
) -> TableCopy:
    """Copy `table`, whose declared column `types` are given, to a temporary table with the column `names`."""
    columns = [
        _ColumnTypeInferrer(f"c{index}", declared_type, null_markers)
        for index, declared_type in enumerate(types.values())
    ]
    chunks = []
    for cells in file.fetch_chunks(table, list(types)):
        arrow_table = pa.table(
            {
                column.name: column.convert_chunk(column_cells)
                for column, column_cells in zip(columns, cells, strict=True)
            }
        )
        with database.register_arrow(arrow_table) as registered_table:
            chunks.append(
                (database.create_temp_table(build.select({}, registered_table, star=True))[0], arrow_table.schema)
            )
    rows = build.union_all(
        [
            build.select(
                {column.name: column.build_chunk_cast(schema.field(column.name).type) for column in columns}, chunk
            )
            for chunk, schema in chunks
        ]
    )
    conversions = [
        ColumnConversion(column.name, value, column.build_has_value())
        for column in columns
        for value in column.iter_conversions()
    ]
    for column, source_name in zip(columns, types, strict=True):
        if column.value_type is str and (collation := catalog.get_collation(file, table, source_name)) != "BINARY":
            conversions.append(
                ColumnConversion(column.name, _build_collated_text(build.column(column.name), collation))
            )
    table_copy = store_converted(
        database, rows, dict(zip(names, (column.name for column in columns), strict=True)), conversions
    )
    for chunk, _ in chunks:
        database.drop_temp_table(chunk)
    pairs = zip(names, columns, strict=True)
    return TableCopy(
        table_copy,
        {name: _format_cell(column.first_non_number) for name, column in pairs if column.has_numbers_as_text},
    )
