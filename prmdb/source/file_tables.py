"""Loads one table from one or more CSV files, Parquet files or worksheets."""

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from prmdb.errors import DatabaseError, DataError
from prmdb.source.base import materialize_table
from prmdb.source.csv.dialect import open_csv
from prmdb.source.csv.formats import DEFAULT_FLOAT_FORMAT, MISSING_VALUE_MARKERS, iter_matching_formats
from prmdb.source.csv.reader import read_text_table
from prmdb.source.csv.records import TextTable
from prmdb.source.file_copies import find_copies
from prmdb.source.file_listing import get_format_suffix, list_parts
from prmdb.source.notes import add_source_note
from prmdb.source.tables import SourceTable
from prmdb.source.workbooks import is_workbook, list_sheets, open_sheet
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.files import build_parquet_scan

# Files with this many columns in common hold the same table, however many other columns each has.
_MIN_COMMON_COLUMNS = 6


class TablePart(NamedTuple):
    """A file or worksheet that holds rows of a table. `partition` has the values of its Hive partition columns."""

    path: Path
    sheet_name: str | None = None
    partition: Mapping[str, str | None] = {}

    @property
    def is_parquet(self) -> bool:
        return get_format_suffix(self.path) == ".parquet"


class FileReader(NamedTuple):
    """Reads files into `database`. See `read_text_table` for `identifier_columns` and `label_columns`."""

    database: Database
    encoding: str | None = None
    identifier_columns: Container[str] = ()
    label_columns: Container[str] = ()

    def load_table(self, name: str, parts: Sequence[TablePart]) -> SourceTable:
        """Return the rows of all `parts`, in order. Columns match by name, and are NULL where a part lacks them."""
        # Spark writes an empty partition as a file of zero bytes.
        parts = [part for part in parts if not _is_empty_file(part.path)] or parts[:1]
        if len({part.is_parquet for part in parts}) > 1:
            problem = f"the table {name} would mix Parquet files with files of other formats"
            raise DataError(str(parts[0].path.parent), problem, "select one format, with a pattern such as *.parquet")
        if parts[0].is_parquet:
            return self._load_parquet(name, parts)
        tables = {part.path: self.open_text_table(part) for part in parts}
        _check_same_table(name, parts, [table.header.cells for table in tables.values()])
        for copy, original in find_copies(tables).items():
            add_source_note(f"{copy} is left out of the table {name}, as a copy of {original.name}.")
            del tables[copy]
        return read_text_table(self.database, name, list(tables.values()), self.label_columns, self.identifier_columns)

    def load_dataset(self, name: str, path: Path) -> SourceTable:
        """Return the table that all the files of the directory or glob `path` form."""
        for log_name in ("_delta_log", ".hoodie"):
            if (path / log_name).is_dir():
                problem = f"it has the transaction log {log_name}, so its files may include deleted rows"
                raise DataError(str(path), problem, "read it through Spark, or export it as plain Parquet")
        if not (parts := [TablePart(file, None, partition) for file, partition in list_parts(path).items()]):
            raise DataError(str(path), "it matches no CSV, Parquet or Excel file", "check the path")
        return self.load_table(name, parts)

    def read_column_names(self, part: TablePart) -> list[str]:
        if not part.is_parquet:
            return self.open_text_table(part).header.cells
        with _translate_parquet_errors(part.path):
            return list(self.database.get_column_types(build.select({}, build_parquet_scan([part.path]), star=True)))

    def open_text_table(self, part: TablePart) -> TextTable:
        if not is_workbook(part.path):
            return open_csv(part.path, self.encoding)._replace(partition=part.partition)
        sheet_names = (
            [part.sheet_name]
            if part.sheet_name
            else [name for name, is_used in list_sheets(part.path).items() if is_used]
        )
        if len(sheet_names) != 1:
            problem = f"it has {len(sheet_names)} sheets, and a workbook that is part of one table must have 1"
            raise DataError(str(part.path), problem, "name the workbook itself, or its directory")
        return open_sheet(part.path, sheet_names[0])._replace(partition=part.partition)

    def _load_parquet(self, name: str, parts: Sequence[TablePart]) -> SourceTable:
        headers = [self.read_column_names(part) for part in parts] if parts[1:] or parts[0].partition else [[]]
        _check_same_table(name, parts, headers)
        stored_names = {column.lower() for header in headers for column in header}
        partition_columns = {
            column: _build_partition_value([part.partition.get(column) for part in parts])
            for column in dict.fromkeys(column for part in parts for column in part.partition)
            if column.lower() not in stored_names
        }
        query = build.select({}, build_parquet_scan([part.path for part in parts]), star=True)
        query.select(*(value.as_(build.identifier(column)) for column, value in partition_columns.items()), copy=False)
        with _translate_parquet_errors(parts[0].path.parent if parts[1:] else parts[0].path):
            return materialize_table(self.database, name, query)


def _is_empty_file(path: Path) -> bool:
    return path.is_file() and not path.stat().st_size


@contextmanager
def _translate_parquet_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except DatabaseError as error:
        raise DataError(str(path), error.problem, error.fix or "check that it is a complete Parquet file") from None


def _build_partition_value(values: Sequence[str | None]) -> SqlExpr:
    """Build SQL for a partition column that has `values` in the files of a scan, typed like a column of a CSV file."""
    cell = build.template(
        "list_extract($values, CAST(file_index AS BIGINT) + 1)", values=build.array(map(build.literal, values))
    )
    column_format = next(iter_matching_formats([value or "" for value in values]), None)
    is_typed = column_format and (column_format.is_float or not column_format.convention) and any(values)
    if column_format is DEFAULT_FLOAT_FORMAT:
        # 1.1 and 1.10 are different partitions.
        texts = set(filter(None, values)).difference(MISSING_VALUE_MARKERS)
        is_typed = len(set(map(float, texts))) == len(texts)
    return column_format.convert(cell) if column_format and is_typed else build.cast(cell, "VARCHAR")


def are_headers_alike(headers: Sequence[Sequence[str]]) -> bool:
    """Return whether files with these `headers` plausibly hold one table, which gained or lost columns over time."""
    name_sets = [{name.lower() for name in header if name} for header in headers]
    common_count = len(set.intersection(*name_sets))
    return common_count >= _MIN_COMMON_COLUMNS or 3 * common_count > 2 * min(map(len, name_sets))


def _check_same_table(name: str, parts: Sequence[TablePart], headers: Sequence[Sequence[str]]) -> None:
    for part, header in zip(parts[1:], headers[1:], strict=True):
        if not are_headers_alike([headers[0], header]):
            problem = f"it has few columns in common with {parts[0].path.name}, and both would be in the table {name}"
            raise DataError(str(part.path), problem, "narrow the pattern; or name the directory, for a table per file")
