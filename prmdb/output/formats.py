"""Serialization of a result as CSV or JSON, at full precision.

Rows are processed in batches, and per-row loops run only inside library code.
"""

import csv
import json
import re
from collections.abc import Iterator
from itertools import repeat
from types import SimpleNamespace
from typing import Any

import numpy as np

from prmdb.output.result import Result, count_result_rows, slice_columns

_BATCH_ROWS = 50_000
# Text that a spreadsheet would evaluate, including full-width signs. A signed number, or a sign alone, is a value.
_FORMULA_PATTERN = re.compile(
    r"[\t\r]|\s*[=@\uff1d\uff20\uff0b\uff0d]|\s*[+-](?!((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?)?\Z)"
)


def iter_batches(result: Result) -> Iterator[list[list[Any]]]:
    """Yield the rows of `result` in batches of `_BATCH_ROWS`, each as a list of columns."""
    for start in range(0, count_result_rows(result), _BATCH_ROWS):
        yield list(slice_columns(result, slice(start, start + _BATCH_ROWS)).values())


def format_csv(result: Result) -> Iterator[str]:
    """Yield `result` as chunks of CSV text, starting with the header."""
    yield _format_csv_lines([[name] for name in result.columns])
    yield from map(_format_csv_lines, iter_batches(result))


def _format_csv_lines(columns: list[list[Any]]) -> str:
    # csv.writer quotes a carriage return only if its line terminator contains one, so CRLF is written and then removed.
    lines: list[str] = []
    csv.writer(SimpleNamespace(write=lines.append)).writerows(zip(*map(_escape_formulas, columns), strict=True))
    return "\n".join(map(str.removesuffix, lines, repeat("\r\n"))) + "\n"


def _escape_formulas(column: list[Any]) -> list[Any]:
    """Prefix an apostrophe to each cell that a spreadsheet would evaluate as a formula, so that it is read as text."""
    texts = filter(str.__instancecheck__, set(column))
    escaped = {formula: f"'{formula}" for formula in filter(_FORMULA_PATTERN.match, texts)}
    return list(map(escaped.get, column, column, strict=False)) if escaped else column


def format_json(result: Result) -> Iterator[str]:
    """Yield `result` as chunks of a JSON array with one object per row."""
    yield "["
    for batch_index, columns in enumerate(iter_batches(result)):
        records = list(map(dict, map(zip, repeat(list(result.columns)), zip(*columns, strict=True))))
        yield (", " if batch_index else "") + json.dumps(records, default=_to_json_value, check_circular=False)[1:-1]
    yield "]\n"


def _to_json_value(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else str(value)
