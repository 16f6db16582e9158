"""Columns whose type is ambiguous. They are loaded as unchanged text, and raise an error only when they are read."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from sqlglot import exp

from prmdb.errors import PrmdbError, SeveralErrors
from prmdb.source.base import Source
from prmdb.source.csv.formats import MISSING_VALUE_MARKERS
from prmdb.source.tables import SourceTable
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database

_IMPLICIT_COLUMN_TYPES = (exp.Columns, exp.PositionalColumn, exp.Pivot)
_EXPLICIT_PARSE_FUNCTIONS = ("strptime", "try_strptime", "replace")
# In a column whose cells mostly have digits, finds the first that is not a number or date, preferring one with none.
_UNPARSABLE_CELL_SQL = """
    SELECT arg_min(n, (has_digit, n)) FILTER (is_stray), arg_min(cell, (has_digit, n)) FILTER (is_stray)
    FROM (
        SELECT n, cell, regexp_matches(cell, '\\pN') AS has_digit, regexp_full_match(cell, '0[0-9]+')
            OR TRY_CAST(replace(cell, ',', '') AS DOUBLE) IS NULL AND TRY_CAST(cell AS DATE) IS NULL AS is_stray
        FROM $cells WHERE NOT list_contains($missing, cell)
    )
    HAVING 2 * count_if(has_digit) >= count(*) AND bool_or(is_stray)
"""


class AmbiguousColumnType(str):
    """The type name VARCHAR, for a column of dates or numbers with two interpretations. Reading it raises `error`."""

    error: PrmdbError

    @classmethod
    def from_error(cls, error: PrmdbError) -> AmbiguousColumnType:
        sql_type = cls("VARCHAR")
        sql_type.error = error
        return sql_type


def get_ambiguity_error(sql_type: str) -> PrmdbError | None:
    return sql_type.error if isinstance(sql_type, AmbiguousColumnType) else None


def check_unambiguous(tables: Iterable[SourceTable], column_names: Iterable[str] | None = None) -> None:
    """Raise the error of the first ambiguous column of `tables` that is in `column_names`; None selects all columns."""
    selected_names = None if column_names is None else {name.lower() for name in column_names}
    for table in tables:
        for name, sql_type in table.columns.items():
            if (error := get_ambiguity_error(sql_type)) and (selected_names is None or name.lower() in selected_names):
                raise error


def check_query_unambiguous(
    tables: Sequence[SourceTable], query: SqlExpr, input_schemas: Iterable[Mapping[str, str]]
) -> None:
    """Raise if `query` reads an ambiguous column of `tables`.

    `input_schemas` has the column types of the query's inputs, which may be classes that forward a table's columns by
    name.
    A column that is only forwarded by `*`, or is parsed explicitly by a call such as `strptime`, is not an error.
    """
    if not any(get_ambiguity_error(sql_type) for table in tables for sql_type in table.columns.values()):
        return
    text_columns = {
        name.lower() for columns in input_schemas for name, sql_type in columns.items() if sql_type == "VARCHAR"
    }
    has_renaming = any(alias.columns for alias in query.find_all(exp.TableAlias))
    if not has_renaming and not query.find(*_IMPLICIT_COLUMN_TYPES):
        identifiers = (
            identifier
            for identifier in query.find_all(exp.Identifier)
            if not isinstance(identifier.parent, exp.Alias | exp.Table)
        )
        text_columns &= {identifier.name.lower() for identifier in identifiers if not _is_parsed_explicitly(identifier)}
    check_unambiguous(tables, text_columns)


def _is_parsed_explicitly(identifier: SqlExpr) -> bool:
    call = identifier.find_ancestor(exp.Anonymous)
    return call is not None and call.name.lower() in _EXPLICIT_PARSE_FUNCTIONS


def describe_unparsable_cell(database: Database, table: SourceTable, column_name: str) -> str | None:
    """Return a message naming the cell that made a mostly numeric or date column text, or None if there is none."""
    if table.columns[column_name] != "VARCHAR" or get_ambiguity_error(table.columns[column_name]):
        return None
    cells = build.select(
        {"n": build.template("row_number() OVER ()"), "cell": build.column(column_name)}, table.relation
    )
    missing = build.array(map(build.literal, MISSING_VALUE_MARKERS))
    for row, cell in database.fetch_rows(build.template(_UNPARSABLE_CELL_SQL, cells=cells, missing=missing)):
        return (
            f"{column_name} is text, because row {row:,} of {table.name} has {cell!r}, which is no plain number or date"
        )
    return None


def _is_caused_by_text(error: BaseException | None) -> bool:
    """Return whether `error` is a text type mismatch, or was raised in response to one."""
    if isinstance(error, SeveralErrors):
        return any(map(_is_caused_by_text, error.errors))
    return isinstance(error, PrmdbError) and (error.is_text_mismatch or _is_caused_by_text(error.__context__))


@contextmanager
def annotate_type_errors(source: Source, model_text: str) -> Iterator[None]:
    """Add to a VARCHAR type error in the block the cells that caused the model's columns to be loaded as text."""
    try:
        yield
    except PrmdbError as error:
        if not _is_caused_by_text(error) or not source.database.owned:
            raise
        text = f"{model_text} {error.place}".lower()
        used_columns = (
            (table, name) for table in source.loaded_tables for name in table.columns if name.lower() in text
        )
        if descriptions := list(
            filter(
                None,
                (describe_unparsable_cell(source.database, *table_and_column) for table_and_column in used_columns),
            )
        ):
            error.problem += "".join(f"\n  {description}" for description in descriptions)
            error.fix = f"correct that cell, or leave it empty; or else {error.fix or 'correct the expression'}"
        raise
