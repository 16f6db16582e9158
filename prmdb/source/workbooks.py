"""Reads the worksheets of a workbook as tables of text cells, which are then typed like those of a CSV file."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

lazy import python_calamine as calamine

from prmdb.errors import DataError
from prmdb.source.csv.decimal_commas import replace_decimal_comma, requires_decimal_comma
from prmdb.source.csv.formats import PADDING_CHARACTERS
from prmdb.source.csv.records import SAMPLE_LINES, CsvRecord, TextTable, split_header

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_DEFAULT_SHEET_NAME = re.compile(
    r"(sheet|tabelle|feuille|feuil|hoja|foglio|blad|planilha|folha|ark|arkusz|лист) ?\d+", re.I
)
# Excel keeps 15 significant digits, so a longer integer is not exact.
MAX_EXACT_INTEGER = 10**15


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in WORKBOOK_SUFFIXES


def is_default_sheet_name(name: str) -> bool:
    return _DEFAULT_SHEET_NAME.fullmatch(name) is not None


@contextmanager
def _open_workbook(path: Path) -> Iterator[calamine.CalamineWorkbook]:
    try:
        with calamine.CalamineWorkbook.from_path(path) as workbook:
            yield workbook
    except (calamine.CalamineError, OSError) as error:
        fix = "save it again as an .xlsx file with no password"
        raise DataError(str(path), f"the workbook cannot be read: {error}", fix) from None


def list_sheets(path: Path) -> dict[str, bool]:
    """Return whether each worksheet of `path` is in use: visible, and not an empty sheet with a default name."""
    with _open_workbook(path) as workbook:
        sheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == calamine.SheetTypeEnum.WorkSheet]
        return {
            sheet.name: sheet.visible == calamine.SheetVisibleEnum.Visible
            and not (
                sheets[1:]
                and is_default_sheet_name(sheet.name)
                and not workbook.get_sheet_by_name(sheet.name, load_merged_cells=False).height
            )
            for sheet in sheets
        }


def open_sheet(path: Path, sheet_name: str) -> TextTable:
    """Read a worksheet from its first used cell. A formula gives its stored result. Line numbers are row numbers."""
    # calamine does not report the merged cells of OpenDocument files.
    has_merged_ranges = path.suffix.lower() != ".ods"
    with _open_workbook(path) as workbook:
        sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=has_merged_ranges)
        top, left = sheet.start or (0, 0)
        rows: Sequence[Sequence[object]] = sheet.to_python(preserve_errors=True)
        merged_ranges = sheet.merged_cell_ranges if has_merged_ranges else []
    records = [CsvRecord(number, list(map(_format_cell, row))) for number, row in enumerate(rows, top + 1)]
    location = f"{path}[{sheet_name}]"
    header, sample = split_header(location, records[:SAMPLE_LINES])
    _rewrite_decimal_commas(rows[header.line_number - top :], records[header.line_number - top :])
    # A merged cell stores its value only in its first row, and shows it for all of them.
    for (first_row, column), (last_row, _) in merged_ranges:
        if first_row >= header.line_number and 0 <= column - left < len(header.cells):
            for record in records[first_row - top + 1 : last_row - top + 1]:
                record.cells[column - left] = records[first_row - top].cells[column - left]
    return TextTable(location, ",", header, sample, records.__iter__)


def _rewrite_decimal_commas(rows: Sequence[Sequence[object]], records: Sequence[CsvRecord]) -> None:
    """Give text such as 1,5 a decimal point in `records`, so that the numeric cell 1.234 is not read as thousands."""
    for index, cells in enumerate(zip(*rows, strict=True)):
        if {str, float} <= set(map(type, cells)):
            text_rows = [record.cells for record, cell in zip(records, cells, strict=True) if isinstance(cell, str)]
            if requires_decimal_comma([row[index] for row in text_rows]):
                for row in text_rows:
                    row[index] = replace_decimal_comma(row[index])


def _format_cell(cell: object) -> str:
    """Return `cell` as text that type inference converts back exactly. An error cell gives its code, such as #N/A."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < MAX_EXACT_INTEGER:
        return str(int(cell))
    if isinstance(cell, bool):
        return str(cell).upper()
    return cell.value if isinstance(cell, calamine.CellError) else str(cell).strip(PADDING_CHARACTERS)
