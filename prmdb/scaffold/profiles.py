"""Column profiling: the type, non-NULL count, cardinality and histogram of each column of a table."""

from collections import Counter
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

from prmdb.errors import DataError, PrmdbError, translate_sql_errors
from prmdb.model.spec import State
from prmdb.model.tokens import is_valid_sql_text
from prmdb.scaffold.name_heuristics import is_missing, sort_by_ordinal_scale
from prmdb.source.csv.ambiguity import get_ambiguity_error
from prmdb.source.tables import SourceTable
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.types import is_enum, is_integer, is_nested, is_numeric, parse_enum_labels

MAX_CATEGORIES = 30
_MAX_TEXT_LENGTH = 60
_MAX_NUMBER_LENGTH = 12
_RANGE_SQL = "list_value(min($x), max($x), CAST(bool_and($x = floor($x) AND abs($x) < 1e30) AS DOUBLE))"
_HISTOGRAM_SQL = "SELECT CAST($x AS VARCHAR), count(*) FROM $rows AS t WHERE $x IS NOT NULL GROUP BY $x"


class ColumnProfile(NamedTuple):
    """Statistics of one column.

    `distinct_count` is approximate unless the column has few values. If those can serve as states, `state_counts` is
    their histogram, in state order.

    `null_markers` are the strings among such values, like NA, that mean a missing value. Both counts exclude them.

    `minimum`, `maximum` and `is_whole` describe a numeric column that has values.
    """

    name: str
    sql_type: str
    non_null_count: int
    distinct_count: int
    state_counts: Mapping[State, int] = {}
    null_markers: tuple[str, ...] = ()
    minimum: float | None = None
    maximum: float | None = None
    is_whole: bool = False

    @property
    def is_text(self) -> bool:
        return self.sql_type == "VARCHAR" or is_enum(self.sql_type)

    @property
    def is_number(self) -> bool:
        return is_numeric(self.sql_type) and not is_nested(self.sql_type)

    @property
    def is_date(self) -> bool:
        return self.sql_type.startswith(("DATE", "TIMESTAMP")) and not is_nested(self.sql_type)

    @property
    def has_key_type(self) -> bool:
        """Whether the column's type is suitable for a key: text, integer or UUID, and not ambiguous."""
        is_integral = is_integer(self.sql_type) or self.sql_type.endswith(",0)")
        return (self.is_text or is_integral or self.sql_type == "UUID") and not self.ambiguity_error

    @property
    def ambiguity_error(self) -> PrmdbError | None:
        """The error to report if the column's type could not be inferred unambiguously from a CSV file."""
        return get_ambiguity_error(self.sql_type)

    def nullify_markers(self, expression: SqlExpr) -> SqlExpr:
        """Wrap `expression` so that each of `null_markers` becomes NULL."""
        for marker in self.null_markers:
            expression = build.call("nullif", expression, build.literal(marker))
        return expression


class TableProfile(NamedTuple):
    """A table with its row count and its column profiles."""

    table: SourceTable
    row_count: int
    columns: Mapping[str, ColumnProfile]

    @property
    def name(self) -> str:
        return self.table.name


def profile_table(database: Database, table: SourceTable) -> TableProfile:
    with translate_sql_errors(
        f"table {table.name}", "repair the table or view in the database, so that a SELECT on it succeeds", DataError
    ):
        row_count, columns = profile_relation(database, table.relation, table.columns)
    return TableProfile(table, row_count, columns)


def profile_relation(
    database: Database, relation: SqlExpr, types: Mapping[str, str]
) -> tuple[int, dict[str, ColumnProfile]]:
    """Return the row count of `relation`, and a profile of each column in `types`."""
    aggregates = [
        build.call(function, build.column(name)) for name in types for function in ("count", "approx_count_distinct")
    ]
    row_count, *counts = fetch_aggregates(database, relation, [build.call("count"), *aggregates])
    columns = {
        name: ColumnProfile(name, types[name], *counts[2 * index : 2 * index + 2]) for index, name in enumerate(types)
    }
    columns |= _profile_ranges(database, relation, [column for column in columns.values() if column.is_number])
    categorical_columns = [
        column
        for column in columns.values()
        if 0 < column.distinct_count <= 2 * MAX_CATEGORIES and _has_state_type(column)
    ]
    for column in categorical_columns:
        histogram = database.fetch_rows(build.template(_HISTOGRAM_SQL, x=build.column(column.name, "t"), rows=relation))
        columns[column.name] = _apply_histogram(column, dict(histogram))
    return row_count, columns


def fetch_aggregates(database: Database, relation: SqlExpr, aggregates: Sequence[SqlExpr]) -> tuple:
    """Evaluate `aggregates` over `relation` in one query, and return their values."""
    query = build.select({str(index): aggregate for index, aggregate in enumerate(aggregates)}, relation)
    return database.fetch_rows(query)[0] if aggregates else ()


def build_state_code(column: ColumnProfile, alias: str) -> SqlExpr:
    """Return the position, from 1, of the value of `column` among its states; 0 if it is missing."""
    sql_type = "VARCHAR" if column.is_text else "DOUBLE" if column.sql_type != "FLOAT" else "FLOAT"
    states = build.array(build.cast(build.literal(state), sql_type) for state in column.state_counts)
    value = build.cast(build.column(column.name, alias), sql_type)
    return build.template("coalesce(list_position($states, $value), 0)", states=states, value=value)


def _profile_ranges(
    database: Database, relation: SqlExpr, columns: Sequence[ColumnProfile]
) -> dict[str, ColumnProfile]:
    """Return the numeric `columns` with their `minimum`, `maximum` and `is_whole`, by name."""
    aggregates = [build.template(_RANGE_SQL, x=build.cast(build.column(column.name), "DOUBLE")) for column in columns]
    ranges = fetch_aggregates(database, relation, aggregates)
    return {
        column.name: column._replace(minimum=minimum, maximum=maximum, is_whole=bool(is_whole))
        for column, (minimum, maximum, is_whole) in zip(columns, ranges, strict=True)
    }


def _has_state_type(column: ColumnProfile) -> bool:
    return (column.is_text or column.is_number or column.sql_type == "BOOLEAN") and not column.ambiguity_error


def _apply_histogram(column: ColumnProfile, histogram: Mapping[str, int]) -> ColumnProfile:
    """Return `column` with exact counts from `histogram`, and with `state_counts` if its values can serve as states."""
    null_markers = tuple(sorted(filter(is_missing, histogram))) if column.is_text else ()
    texts = [text for text in histogram if text not in null_markers]
    column = column._replace(
        non_null_count=sum(histogram[text] for text in texts), distinct_count=len(texts), null_markers=null_markers
    )
    max_length = _MAX_TEXT_LENGTH if column.is_text else _MAX_NUMBER_LENGTH
    if len(texts) > MAX_CATEGORIES or any(len(text) > max_length or not is_valid_sql_text(text) for text in texts):
        return column
    if is_enum(column.sql_type):
        labels = parse_enum_labels(column.sql_type)
        return column._replace(state_counts={label: histogram[label] for label in labels if label in texts})
    if column.is_text:
        return column._replace(
            state_counts={text: histogram[text] for text in sort_by_ordinal_scale(texts) or sorted(texts)}
        )
    if column.sql_type == "BOOLEAN":
        return column._replace(state_counts={False: histogram.get("false", 0), True: histogram.get("true", 0)})
    numbers: Counter[Decimal] = Counter()
    for text in texts:
        numbers[Decimal(text)] += histogram[text]
    if not all(number.is_finite() for number in numbers):
        return column
    return column._replace(
        state_counts={
            int(number) if number == int(number) else number.normalize(): numbers[number] for number in sorted(numbers)
        }
    )
