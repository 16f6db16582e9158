"""Exposes the cells of one or more `TextTable` parts to DuckDB as one table of text, matching columns by name."""

import csv
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path

from sqlglot import exp

from prmdb.errors import DataError, format_list, translate_sql_errors
from prmdb.source.csv.dialect import open_text
from prmdb.source.csv.records import CsvRecord, TextTable
from prmdb.source.notes import add_source_note
from prmdb.source.text_files import UTF_8, WINDOWS_1252
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.errors import StatementError
from prmdb_sql.files import build_csv_scan
from prmdb_sql.option_names import quote_option

# For smaller files, Python parses the rows faster than DuckDB prepares a statement for each file.
_MIN_BYTES_FOR_SEPARATE_SCAN = 2**18
_ADJUSTMENTS = {
    "short": "fewer cells than the header, and the missing cells are NULL",
    "long": "more cells than the header, and the extra cells are empty",
}


class RawTable:
    """The union of the columns of `parts`. In SQL a column is named by its index, as "0", "1" and so on.

    Attributes:
        header_names: The name of each column in the header, which may be empty or repeated.
        partition_columns: The columns that come from directory names.
    """

    def __init__(self, parts: Sequence[TextTable]) -> None:
        self.parts = parts
        self.header_names: dict[str, str] = {}
        self._columns_by_key: dict[tuple[str, int], str] = {}
        self._columns_by_part = [self._match_columns(part.header.cells) for part in parts]
        file_columns = set(self.header_names)
        self._constants_by_part = [
            {
                column: value
                for column, value in zip(
                    self._match_columns(list(part.partition)), part.partition.values(), strict=True
                )
                if column not in columns
            }
            for part, columns in zip(parts, self._columns_by_part, strict=True)
        ]
        self.partition_columns = self.header_names.keys() - file_columns

    def _match_columns(self, names: Sequence[str]) -> list[str]:
        """Return the column of each of `names`. Repeated names match by occurrence, and empty names by index."""
        columns, lowercase_names = [], [name.lower() for name in names]
        for index, name in enumerate(lowercase_names):
            key = (name, lowercase_names[:index].count(name) if name else index)
            columns.append(column := self._columns_by_key.setdefault(key, str(len(self._columns_by_key))))
            self.header_names.setdefault(column, names[index])
        return columns

    def _iter_indices(self, column: str) -> Iterator[tuple[TextTable, int]]:
        """Yield each part whose header has `column`, with its index there."""
        for part, columns in zip(self.parts, self._columns_by_part, strict=True):
            if column in columns:
                yield part, columns.index(column)

    def get_sample(self, column: str) -> list[str]:
        """Return the first cells of `column` in the first part that has it."""
        for part, index in self._iter_indices(column):
            return [row.cells[index] for row in part.sample if len(row.cells) > index]
        return [constants.get(column) or "" for constants in self._constants_by_part]

    def get_header(self, column: str) -> tuple[CsvRecord, int]:
        """Return the first header that has `column`, and its index there."""
        return next((part.header, index) for part, index in self._iter_indices(column))

    def locate_cell(self, column: str, cell: str | None) -> str:
        """Return `file:line` for the first row whose `column` equals `cell`, or else for the first header."""
        locations = (
            f"{part.location}:{row.line_number}"
            for part, index in self._iter_indices(column)
            for row in part.iter_rows()
            if row.cells and row.cells[index] == cell
        )
        return next(locations, f"{self.parts[0].location}:{self.parts[0].header.line_number}")

    def _iter_union_rows(self, part_index: int, adjusted_locations: dict[str, list[str]]) -> Iterator[list[str]]:
        """Yield the rows of one part, with a cell for every column of the union."""
        indices = {column: index for index, column in enumerate(self._columns_by_part[part_index])}
        absent_columns = [column for column in self.header_names if column not in indices]
        constants = [self._constants_by_part[part_index].get(column) or "" for column in absent_columns]
        indices |= {column: index for index, column in enumerate(absent_columns, len(indices))}
        order = [indices[column] for column in self.header_names]
        for row in self.parts[part_index].iter_rows(adjusted_locations):
            yield list(map((row.cells + constants).__getitem__, order)) if row.cells else []

    def read_rows[Output](self, database: Database, consume: Callable[[SqlExpr], Output]) -> Output:
        """Return `consume(relation)`, where `relation` has the rows of all parts, in order."""
        adjusted_locations: dict[str, list[str]] = {}
        if len(self.parts) == 1 and not self.partition_columns:
            output = _scan_part(self.parts[0], consume, adjusted_locations)
        elif not any(part.path and part.path.stat().st_size >= _MIN_BYTES_FOR_SEPARATE_SCAN for part in self.parts):
            rows = chain.from_iterable(
                self._iter_union_rows(index, adjusted_locations) for index in range(len(self.parts))
            )
            output = _scan_rows(self.parts[0].location, list(self.header_names), rows, consume)
        else:
            null_text = build.cast(build.literal(None), "VARCHAR")
            relation, _ = database.create_temp_table(build.select(dict.fromkeys(self.header_names, null_text), limit=0))
            for part, columns, constants in zip(
                self.parts, self._columns_by_part, self._constants_by_part, strict=True
            ):
                _scan_part(part, partial(_insert_rows, database, relation, columns, constants), adjusted_locations)
            output = consume(relation)
            database.drop_temp_table(relation)
        for kind, locations in adjusted_locations.items():
            subject = "1 row has" if len(locations) == 1 else f"{len(locations):,} rows have"
            add_source_note(f"{subject} {_ADJUSTMENTS[kind]}. The first is at {locations[0]}.")
        if locations := [part.location for part in self.parts if part.encoding == WINDOWS_1252]:
            add_source_note(
                f"Read {format_list(locations, 3)} as Windows-1252. {quote_option('encoding')} overrides that."
            )
        return output


def _insert_rows(
    database: Database, relation: exp.Table, columns: list[str], constants: dict[str, str | None], scan: SqlExpr
) -> None:
    target = exp.Schema(this=relation.copy(), expressions=list(map(build.identifier, [*columns, *constants])))
    rows = build.select({}, scan, star=True).select(*map(build.literal, constants.values()), copy=False)
    database.execute(exp.Insert(this=target, expression=rows))


def _scan_part[Output](
    part: TextTable, consume: Callable[[SqlExpr], Output], adjusted_locations: dict[str, list[str]]
) -> Output:
    """Return `consume(scan)` for a scan of `part`, and add its short and long rows to `adjusted_locations`."""
    columns = [str(index) for index in range(len(part.header.cells))]
    if part.path:
        with tempfile.TemporaryDirectory(prefix="prmdb-") as temp_directory:
            path = part.path if part.encoding == UTF_8 else Path(temp_directory, "utf8.csv")
            if path != part.path:
                with open_text(part.path, part.encoding) as file, path.open("w", encoding="utf-8", newline="") as copy:
                    shutil.copyfileobj(file, copy)
            # NULL cells are several times faster to type than empty ones. One column keeps "" apart from a blank line.
            cells = {column: build.call("nullif", build.column(column), build.literal("")) for column in columns}
            # DuckDB's parallel reader rejects some valid files, depending on where its buffers end. Its serial
            # reader is no substitute, since it accepts a quote that is never closed.
            for has_large_buffers in (False, True):
                scan = build_csv_scan(path, part.separator, columns, parallel=True, has_large_buffers=has_large_buffers)
                with suppress(StatementError):
                    return consume(build.select(cells, scan) if columns[1:] else scan)
    # Normalizing the file either makes it readable by DuckDB, or identifies the invalid line.
    return _scan_rows(part.location, columns, (row.cells for row in part.iter_rows(adjusted_locations)), consume)


def _scan_rows[Output](
    location: str, columns: Sequence[str], rows: Iterable[list[str]], consume: Callable[[SqlExpr], Output]
) -> Output:
    """Write `rows` to a plain CSV file, and return `consume(scan)` for a scan of it."""
    with tempfile.TemporaryDirectory(prefix="prmdb-") as temp_directory:
        with (path := Path(temp_directory, "plain.csv")).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, quoting=csv.QUOTE_ALL).writerows(chain([columns], rows))
        with translate_sql_errors(location, "save it again as CSV UTF-8", DataError):
            return consume(build_csv_scan(path, ",", columns, parallel=False, has_large_buffers=True))
