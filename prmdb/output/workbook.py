"""Serialization of a result as an Excel workbook. Text is always a string cell, never a formula or a link."""

import math
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import xlsxwriter
from xlsxwriter.exceptions import FileCreateError

from prmdb.budget import check_deadline
from prmdb.errors import RefusedError
from prmdb.output.formats import iter_batches
from prmdb.output.result import Result, count_result_rows
from prmdb.source.workbooks import MAX_EXACT_INTEGER
from prmdb_sql.option_names import format_option

# Excel's limits. The header takes one more row.
_MAX_ROWS, _MAX_COLUMNS, _MAX_CHARACTERS = 1_048_575, 16_384, 32_767
_LIMIT_FIX = "write a .csv or .parquet file"


def write_workbook(result: Result, path: Path, sheet_name: str) -> None:
    """Write `result` to `path`. Equal results give identical files, as the rule for overwriting requires."""
    if (row_count := count_result_rows(result)) > _MAX_ROWS or len(result.columns) > _MAX_COLUMNS:
        problem = f"a sheet holds {_MAX_ROWS:,} rows of {_MAX_COLUMNS:,} columns, "
        problem += f"and the result has {row_count:,} of {len(result.columns):,}"
        raise RefusedError(format_option("out"), problem, _LIMIT_FIX)
    try:
        with xlsxwriter.Workbook(path, {"constant_memory": True}) as workbook:
            workbook.set_properties({"created": datetime(2000, 1, 1)})
            sheet, row_index = workbook.add_worksheet(sheet_name), 0
            sheet.freeze_panes(1, 0)
            for column_index, name in enumerate(result.columns):
                _write_cell(sheet, 0, column_index, name)
            for columns in iter_batches(result):
                check_deadline("writing the workbook")
                for row in zip(*columns, strict=True):
                    row_index += 1
                    for column_index, value in enumerate(row):
                        _write_cell(sheet, row_index, column_index, value)
    except FileCreateError as error:
        raise error.args[0] from None


def _write_cell(sheet: Any, row_index: int, column_index: int, value: object) -> None:
    value = value.item() if isinstance(value, np.generic) else value
    if value is None:
        return
    if isinstance(value, bool):
        sheet.write_boolean(row_index, column_index, value)
    elif (isinstance(value, int) and abs(value) < MAX_EXACT_INTEGER) or (
        isinstance(value, float | Decimal) and math.isfinite(value)
    ):
        sheet.write_number(row_index, column_index, value)
    elif len(text := str(value)) > _MAX_CHARACTERS:
        problem = f"a cell holds {_MAX_CHARACTERS:,} characters, and one in row {row_index:,} has {len(text):,}"
        raise RefusedError(format_option("out"), problem, _LIMIT_FIX)
    elif text.startswith("<r>") and text.endswith("</r>"):
        # XlsxWriter would take this text for the XML of a rich string, and copy it unescaped.
        sheet.write_rich_string(row_index, column_index, text[0], text[1], text[2:])
    else:
        sheet.write_string(row_index, column_index, text)
