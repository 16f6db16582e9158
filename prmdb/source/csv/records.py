"""Tables of text cells, from a CSV file or a worksheet: finds the header, and fits each row to its width."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from prmdb.errors import DataError, format_list
from prmdb.source.csv.formats import MISSING_VALUE_MARKERS, is_number_or_date

SAMPLE_LINES = 100
_MAX_TITLE_LINES = 12
_DATE_SHAPE = re.compile(r"\d+([-/.])\d\d?\1\d\d")
_NUMBER_SHAPE = re.compile(r"-?\d+(\.\d+)?")


class CsvRecord(NamedTuple):
    """One record of a CSV file or row of a worksheet, with the one-based line on which it starts."""

    line_number: int
    cells: list[str]

    @property
    def nonempty_count(self) -> int:
        return len(self.cells) - self.cells.count("")


class TextTable(NamedTuple):
    """A CSV file or a worksheet whose header has been found.

    Attributes:
        location: Its name in messages.
        sample: Its first data rows.
        iter_records: Yields all its records, including the header and any title.
        path: The file, if it starts with its header and has no padding before a quoted cell, so DuckDB can parse it.
        encoding: The codec of the file.
        partition: The values of further columns that are constant in this file, from Hive directory names.
    """

    location: str
    separator: str
    header: CsvRecord
    sample: list[CsvRecord]
    iter_records: Callable[[], Iterator[CsvRecord]]
    path: Path | None = None
    encoding: str | None = None
    partition: Mapping[str, str | None] = {}

    def iter_rows(self, adjusted_locations: dict[str, list[str]] | None = None) -> Iterator[CsvRecord]:
        """Yield the records after the header, padded or truncated to its width. A blank line has no cells.

        This is slow, so it is used only for files that DuckDB cannot read directly, and for diagnostics.
        `adjusted_locations` receives the locations of the "short" and the "long" rows.
        """
        width = len(self.header.cells)
        last_named_position = max(position for position, name in enumerate(self.header.cells, 1) if name)
        first_cell_shapes = {_get_shape(row.cells[0]) for row in self.sample if len(row.cells) > 1}
        for record in self.iter_records():
            if record.line_number <= self.header.line_number:
                continue
            cells = record.cells
            if not last_named_position <= len(cells) <= width and record.nonempty_count:
                # A lone cell that is unlike the other rows' first cells is a comment or a footnote.
                if any(cells[width:]) or (len(cells) == 1 and _get_shape(cells[0]) not in first_cell_shapes):
                    raise self._make_row_width_error(record)
                if adjusted_locations is not None:
                    kind = "long" if len(cells) > width else "short"
                    adjusted_locations.setdefault(kind, []).append(f"{self.location}:{record.line_number}")
            yield CsvRecord(record.line_number, (cells + [""] * width)[:width] if cells else [])

    def _make_row_width_error(self, row: CsvRecord) -> DataError:
        cells = f"{len(row.cells)} cell{'s' * (len(row.cells) != 1)}"
        problem = f"this row has {cells}, but the header on line {self.header.line_number} has {len(self.header.cells)}"
        fix = f"give each row one cell per column, quote any cell that contains {self.separator!r}, and remove notes"
        return DataError(f"{self.location}:{row.line_number}", problem, fix)


def _get_shape(cell: str) -> tuple[bool, bool, bool]:
    return is_number_or_date(cell), " " in cell, cell[:1].isalnum()


def score_separator(records: Sequence[CsvRecord]) -> int:
    """Return the largest number of multi-cell `records` with equal cell counts, or 0 if most were not split."""
    widths = Counter(len(record.cells) for record in records if record.nonempty_count)
    unsplit_count = widths.pop(1, 0)
    first = next((record for record in records if record.nonempty_count), None)
    is_mostly_unsplit = first is not None and len(first.cells) == 1 and unsplit_count > 2 * widths.total()
    return 0 if is_mostly_unsplit else max(widths.values(), default=0)


def split_header(location: str, records: Sequence[CsvRecord]) -> tuple[CsvRecord, list[CsvRecord]]:
    """Return the validated header among the first `records` of a table, and the records after it."""
    if not any(record.nonempty_count for record in records):
        raise DataError(location, "it is empty", "give it a first line of column names")
    header, *rows = records[_find_header_index(records) :]
    nonempty_rows = [row for row in rows if row.nonempty_count]
    starts_with_value = is_number_or_date(header.cells[0])
    if value := header.cells[0] if starts_with_value else _find_data_value(header, nonempty_rows):
        problem = f"this should be the header, but it {'starts with' if starts_with_value else 'has'} the value {value}"
        raise DataError(
            f"{location}:{header.line_number}", problem, "put a line above the rows that names every column"
        )
    _check_first_row(location, nonempty_rows)
    return header, rows


def _find_data_value(header: CsvRecord, rows: Sequence[CsvRecord]) -> str | None:
    """Return a cell of `header` that shows it to be a data row, or None.

    Years, dates and question numbers are valid names, but they ascend, or are unlike the values under them.
    """
    if not any(map(is_number_or_date, header.cells)):
        return None
    numbers, is_in_range = [], True
    for name, *cells in zip(header.cells, *(row.cells for row in rows), strict=False):
        values = set(cells).difference(MISSING_VALUE_MARKERS, [""])
        if not name or not values or not all(map(is_number_or_date, values)):
            continue
        if not is_number_or_date(name):
            return None
        if all(_DATE_SHAPE.match(cell) for cell in (name, *values)):
            return name
        if all(_NUMBER_SHAPE.fullmatch(cell) for cell in (name, *values)):
            numbers.append(name)
            is_in_range &= min(map(float, values)) <= float(name) <= max(map(float, values))
    is_ascending = all(left < right for left, right in pairwise(map(float, numbers)))
    return numbers[0] if is_in_range and not is_ascending else None


def _find_header_index(records: Sequence[CsvRecord]) -> int:
    """Return the index of the header record, skipping any title.

    A title is rows of one cell, or rows of up to two cells that an empty row separates from a wider header.
    """
    nonempty_indices = [index for index, record in enumerate(records) if record.nonempty_count]
    if sum(record.nonempty_count > 1 for record in records) < 2 or not score_separator(records):
        return nonempty_indices[0]
    start = next(
        index for index in nonempty_indices if records[index].nonempty_count > 1 or not records[index].cells[0]
    )
    wide_index = next((index for index in nonempty_indices if records[index].nonempty_count > 2), start)
    is_after_title = (
        start < wide_index < _MAX_TITLE_LINES
        and (records[start].cells[0] or records[start].nonempty_count == 1)
        and not records[wide_index - 1].nonempty_count
    )
    return wide_index if is_after_title and not any(map(is_number_or_date, records[wide_index].cells)) else start


def _check_first_row(location: str, rows: Sequence[CsvRecord]) -> None:
    """Reject a second header, such as a row of units, which would make every numeric column text."""
    # A Canvas gradebook has a row of posting policies above this one, and `init` leaves both out.
    if len(rows) < 3 or any(map(is_number_or_date, rows[0].cells)) or rows[1].cells[0] == "Points Possible":
        return
    text_cells = []
    for first, *others in zip(*(row.cells for row in rows), strict=False):
        values = set(others).difference(MISSING_VALUE_MARKERS, [""])
        if first not in ("", *MISSING_VALUE_MARKERS) and values and all(map(is_number_or_date, values)):
            text_cells.append(first)
    if len(text_cells) > 1:
        problem = f"this looks like a second header: it has {format_list(text_cells)} above columns of numbers"
        raise DataError(
            f"{location}:{rows[0].line_number}", problem, "remove the row, or leave its unknown numbers empty"
        )
