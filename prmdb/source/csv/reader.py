"""Loads CSV files and worksheets as tables. DuckDB reads the cells as text, and prmdb infers the column types."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from itertools import pairwise

from sqlglot import exp

from prmdb.errors import DataError
from prmdb.source.base import materialize_table
from prmdb.source.csv.ambiguity import AmbiguousColumnType
from prmdb.source.csv.decimal_commas import unify_decimal_marks
from prmdb.source.csv.formats import DEFAULT_INTEGER_FORMAT, SHORT_DATE_PATTERN, ColumnFormat
from prmdb.source.csv.raw_table import RawTable
from prmdb.source.csv.records import CsvRecord, TextTable
from prmdb.source.csv.type_inference import (
    build_conversion,
    build_match,
    build_trim,
    infer_formats,
    infer_serial_formats,
    make_text_format,
    resolve_conventions,
)
from prmdb.source.notes import add_source_note
from prmdb.source.tables import SourceTable
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.views import deduplicate_names

_ROW_NUMBER = exp.Window(this=build.call("row_number"), over="OVER")
_ISO_DATES_FIX = "write the column's dates like 2025-04-21, or read them with strptime in a class's `sql`"
_DATE_COLUMN_NAME = re.compile(
    r"(.*[\W_]|.*[a-z](?=[A-Z]))?(?i:date|day|datetime|timestamp|dob|datum|fecha)|(?i:date[\W_]?of.*|.*(birth|match|start|end)date)"
)
# Selects a cell only if reading all the dates as yy/mm/dd is valid, and gives a narrower range than the other reading.
_YEAR_FIRST_SQL = """
    SELECT arg_min(cell, parsed) FROM (
        SELECT cell, parsed, try_strptime(split_part(cell, ' ', 1), ['%y/%m/%d', '%y-%m-%d', '%y.%m.%d']) AS year_first
        FROM $cells WHERE parsed IS NOT NULL
    )
    HAVING count(year_first) = count(*)
        AND max(year(year_first)) - min(year(year_first)) < max(year(parsed)) - min(year(parsed))
"""


def read_text_table(
    database: Database,
    name: str,
    parts: Sequence[TextTable],
    label_columns: Container[str] = (),
    identifier_columns: Container[str] = (),
) -> SourceTable:
    """Load the rows of `parts` into a temporary table. A column's type is inferred from its cells in all of them.

    In both of the following sets of lower-case column names, 1.10 stays distinct from 1.1.

    Args:
        database: The connection that receives the table.
        name: The name of the table.
        parts: The CSV files or worksheets.
        label_columns: Columns that may only be unformatted integers or text.
        identifier_columns: Columns that become DOUBLE only if every cell is rendered back exactly as written.
    """
    cells = RawTable(unify_decimal_marks(parts))
    return cells.read_rows(
        database,
        lambda relation: _CsvReader(database, name, cells, relation).read_table(label_columns, identifier_columns),
    )


def _build_any_nonempty(cell: SqlExpr) -> SqlExpr:
    return build.call("min", build.case([(build.not_(build_match(cell, "")), cell)]))


class _CsvReader:
    """Types the columns of `raw_table`, which is the relation that holds the text of `cells`."""

    def __init__(self, database: Database, name: str, cells: RawTable, raw_table: SqlExpr) -> None:
        self.database = database
        self.name = name
        self.cells = cells
        self.header_names = cells.header_names
        self.raw_table = raw_table
        self._locate_cell = cells.locate_cell

    def read_table(self, label_columns: Container[str], identifier_columns: Container[str]) -> SourceTable:
        names = self._get_column_names()
        samples = {column: self.cells.get_sample(column) for column in names}
        formats = infer_formats(self.database, self.raw_table, samples)
        date_samples = {column: samples[column] for column, name in names.items() if _DATE_COLUMN_NAME.fullmatch(name)}
        for column, serial_formats in infer_serial_formats(self.database, self.raw_table, date_samples).items():
            formats[column] = serial_formats
            add_source_note(f"Read the numbers in {self.name}.{names[column]} as a spreadsheet's date serials.")
        for column in (column for column, name in names.items() if name.lower() in label_columns):
            formats[column] = [
                column_format for column_format in formats[column] if column_format is DEFAULT_INTEGER_FORMAT
            ]
        separators = [part.separator for part in self.cells.parts]
        formats = resolve_conventions(formats, ";" if ";" in separators else separators[0])
        float_formats = {
            column: candidates[0] for column, candidates in formats.items() if candidates and candidates[0].is_float
        }
        identifier_formats = {
            column: column_format
            for column, column_format in float_formats.items()
            if names[column].lower() in identifier_columns
        }
        # All the identifier columns get the same type, because a query may compare or combine them.
        if any(self._is_altered_by_conversion(*item) for item in identifier_formats.items()):
            formats |= {
                column: [make_text_format(column_format)] for column, column_format in identifier_formats.items()
            }
        values, ambiguous_types = {}, {}
        for column, name in names.items():
            if ambiguity := self._find_conflicting_duplicate(column, names) or self._find_ambiguity(
                column, name, formats[column]
            ):
                ambiguous_types[name] = AmbiguousColumnType.from_error(ambiguity)
            values[name] = build_conversion(
                build.column(column, "t"), None if ambiguity else next(iter(formats[column]), None)
            )
        if len(self.header_names) == 1:
            query = build.select(values, self.raw_table, limit=self._find_last_nonempty_row())
        else:
            query = build.select(values, self.raw_table, where=self._build_nonempty_row_filter())
        table = materialize_table(self.database, self.name, query)
        if len(names) > 1:
            self._check_repeated_header(table, names)
            self._check_last_row(table, next(iter(names)))
        values_by_column = self._find_any_values(
            [column for column in names if not formats[column] and not any(samples[column])]
        )
        blank_columns = frozenset(names[column] for column, value in values_by_column.items() if value is None)
        return table._replace(columns={**table.columns, **ambiguous_types}, blank_columns=blank_columns)

    def _check_repeated_header(self, table: SourceTable, names: Mapping[str, str]) -> None:
        """Reject a header among the rows. Concatenating files may prefix it with a byte order mark or a label."""
        for (_, left), (column, right) in list(pairwise(names.items()))[:2]:
            if table.columns[left] == table.columns[right] == "VARCHAR":
                is_header = build.all_of(
                    [
                        build.equal(build.column(right), build.literal(right)),
                        build.column(left).isin(build.literal(left), build.literal(f"\ufeff{left}")),
                    ]
                )
                if self.database.has_rows(build.select({}, table.relation, star=True, where=is_header)):
                    raise DataError(self._locate_cell(column, right), "the header is repeated here", "remove this row")

    def _check_last_row(self, table: SourceTable, first_column: str) -> None:
        """Reject a trailing total or footnote."""
        name, sql_type = next(iter(table.columns.items()))
        if sql_type != "VARCHAR":
            return
        numbered_rows = build.select({"cell": build.column(name), "n": _ROW_NUMBER}, table.relation)
        query = "SELECT arg_max_null(cell, n) FROM $rows"
        (last_cell,) = self.database.fetch_rows(build.template(query, rows=numbered_rows))[0]
        if last_cell is not None and re.fullmatch(r"(grand )?totals?:?", last_cell, re.IGNORECASE):
            fix = "remove the row; or, if it is a row like the others, move it up"
            raise DataError(
                self._locate_cell(first_column, last_cell),
                f"the last row, {last_cell}, looks like a sum of the others",
                fix,
            )
        if (
            last_cell is not None
            and " " in last_cell
            and self._has_single_cell_last_row(table)
            and (note := self._find_footnote())
        ):
            problem = f"{note.cells[0]!r} looks like a note under the table"
            fix = "remove it; or, if it is a row like the others, remove the empty row above it"
            raise DataError(f"{self.cells.parts[-1].location}:{note.line_number}", problem, fix)

    def _has_single_cell_last_row(self, table: SourceTable) -> bool:
        """Return whether the last row, but not every row, is NULL in all columns except the first."""
        is_single_cell = build.all_of(build.is_null(build.column(name)) for name in list(table.columns)[1:])
        numbered_rows = build.select({"is_lone": is_single_cell, "n": _ROW_NUMBER}, table.relation)
        query = "SELECT arg_max(is_lone, n) AND NOT bool_and(is_lone) FROM $rows"
        return self.database.fetch_rows(build.template(query, rows=numbered_rows))[0][0]

    def _find_footnote(self) -> CsvRecord | None:
        """Return the first trailing single-cell row that follows an empty row. Spreadsheets pad both with commas."""
        note, follows_empty_row = None, False
        for row in self.cells.parts[-1].iter_rows():
            if row.nonempty_count > 1:
                note = None
            elif row.nonempty_count and follows_empty_row:
                note = note or row
            follows_empty_row = not row.nonempty_count
        return note

    def _get_column_names(self) -> dict[str, str]:
        """Map each column to a unique name, omitting the empty unnamed columns that spreadsheets add.

        Any other unnamed column is named by its index, so the row labels that pandas and R write are `column0`.
        """
        unnamed_cells = self._find_any_values([column for column, name in self.header_names.items() if not name])
        names = {}
        for column, name in self.header_names.items():
            if name:
                names[column] = name
            elif (cell := unnamed_cells[column]) is not None:
                header, index = self.cells.get_header(column)
                names[column] = f"column{index}"
                if not index:
                    continue
                location = self._locate_cell(column, cell)
                problem = f"{cell!r} is in column {index + 1}, which has no name on line {header.line_number}"
                # A header of so few names is more likely a title.
                if header.nonempty_count <= 2:
                    fix = "name the column; or, if that line is a title, put an empty line under it"
                    raise DataError(location, problem, fix)
                add_source_note(f"{location}: {problem}, so it is called {names[column]}.")
        return dict(zip(names, deduplicate_names(list(names.values())), strict=True))

    def _find_any_values(self, columns: Sequence[str]) -> dict[str, str | None]:
        """Return one non-empty cell of each of `columns`, or None if it has none, using a single scan."""
        values = {column: build_trim(_build_any_nonempty(build.column(column))) for column in columns}
        cells = self.database.fetch_rows(build.select(values, self.raw_table))[0] if columns else ()
        return {column: cell or None for column, cell in zip(columns, cells, strict=True)}

    def _find_conflicting_duplicate(self, column: str, names: Mapping[str, str]) -> DataError | None:
        """Return an error if `column` keeps a name that the header repeats, and the other column has other values."""
        name, cell = self.header_names[column], build_trim(build.column(column))
        for other, other_name in names.items():
            if names[column] == name and other != column and self.header_names[other].lower() == name.lower():
                sql = "$other <> '' AND $other IS DISTINCT FROM $cell"
                is_different = build.template(sql, other=build_trim(build.column(other)), cell=cell)
                if self.database.has_rows(build.select({}, self.raw_table, star=True, where=is_different)):
                    problem = f"two columns are named {name}, and their values differ"
                    fix = f"rename one of them, since names ignore case; or use {other_name} for the later one"
                    return DataError(self._locate_cell(column, None), problem, fix)
        return None

    def _is_altered_by_conversion(self, column: str, column_format: ColumnFormat) -> bool:
        """Return whether converting any cell of `column` with `column_format`, and back to text, changes it."""

        def build_is_altered(cell: SqlExpr) -> SqlExpr:
            return build.binary(exp.NEQ, build.cast(build_conversion(cell, column_format), "VARCHAR"), build_trim(cell))

        return self._find_first_cell(column, build_is_altered) is not None

    def _find_year_first_cell(self, column: str, column_format: ColumnFormat) -> str | None:
        """Return a cell of the date column `column` if its two-digit years more plausibly come first than last."""
        if not any(re.match(rf"{SHORT_DATE_PATTERN}\b", cell) for cell in self.cells.get_sample(column)):
            return None
        cell = build.column(column)
        cells = build.select(
            {"cell": build_trim(cell), "parsed": build_conversion(cell, column_format)}, self.raw_table
        )
        rows = self.database.fetch_rows(build.template(_YEAR_FIRST_SQL, cells=cells))
        return rows[0][0] if rows else None

    def _find_ambiguity(self, column: str, name: str, formats: list[ColumnFormat]) -> DataError | None:
        """Return an error if the year of `column` may come first, or its two `formats` give a cell different values."""
        if formats and formats[0].is_date and (cell := self._find_year_first_cell(column, formats[0])):
            problem = f"{name} is {cell}, and its two-digit year may be the first number or the last"
            return DataError(self._locate_cell(column, cell), problem, _ISO_DATES_FIX)
        if len(formats) > 1:
            first, second = formats
            cell = self._find_first_cell(
                column,
                lambda raw_cell: build.binary(
                    exp.NEQ, build_conversion(raw_cell, first), build_conversion(raw_cell, second)
                ),
            )
            if cell is not None:
                conversions = {
                    str(index): column_format.convert(build.literal(cell))
                    for index, column_format in enumerate(formats)
                }
                first_value, second_value = self.database.fetch_rows(build.select(conversions))[0]
                problem = (
                    f"{name} is {cell}, which may mean {first_value} or {second_value}, and nothing "
                    f"in the file says which"
                )
                fix = (
                    _ISO_DATES_FIX if first.is_date else "write its numbers with no thousands separator, like 1234.5000"
                )
                return DataError(self._locate_cell(column, cell), problem, fix)
        return None

    def _build_nonempty_row_filter(self) -> SqlExpr:
        cells = [
            build.column(column, "t") for column in self.header_names if column not in self.cells.partition_columns
        ]
        is_nonempty = build.not_(build_match(build.call("concat", *cells), ""))
        # Testing the first cell almost always avoids the concatenation.
        return build.case([(build.not_(build_match(cells[0], "")), build.literal(True))], is_nonempty)

    def _find_last_nonempty_row(self) -> int:
        """Return the number of the last non-empty row of a one-column file. Empty lines before it are NULLs."""
        numbered_rows = build.select({"cell": build.column("0"), "n": _ROW_NUMBER}, self.raw_table)
        query = "SELECT coalesce(max(n), 0) FROM $rows WHERE cell IS NOT NULL"
        return self.database.fetch_rows(build.template(query, rows=numbered_rows))[0][0]

    def _find_first_cell(self, column: str, condition: Callable[[SqlExpr], SqlExpr]) -> str | None:
        """Return the trimmed text of the first cell of `column` that satisfies `condition`, or None."""
        cell = build.column(column)
        rows = self.database.fetch_rows(
            build.select({"cell": build_trim(cell)}, self.raw_table, where=condition(cell), limit=1)
        )
        return rows[0][0] if rows else None
