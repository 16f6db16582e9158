"""Opens a CSV file: detects its separator, and parses its records with line numbers."""

import csv
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from itertools import islice
from pathlib import Path

from prmdb.errors import DataError
from prmdb.source.csv.formats import PADDING_CHARACTERS
from prmdb.source.csv.records import SAMPLE_LINES, CsvRecord, TextTable, score_separator, split_header
from prmdb.source.text_files import format_encoding_fix, open_binary, resolve_encoding

# In order of preference: commas also occur inside numbers and names.
_SEPARATORS = "\t;,|"


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise DataError(str(path), f"the file cannot be decoded: {error}", format_encoding_fix()) from None
    except (OSError, EOFError, zlib.error) as error:
        problem = f"the file cannot be read: {getattr(error, 'strerror', None) or error}"
        raise DataError(str(path), problem, "check its permissions, and that it is complete") from None


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIOWrapper]:
    with _translate_read_errors(path), TextIOWrapper(open_binary(path), encoding=encoding, newline="") as file:
        yield file


def _parse_records(path: Path, lines: Iterable[str], separator: str, strict: bool) -> Iterator[CsvRecord]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line_number = 1
    try:
        for cells in reader:
            yield CsvRecord(line_number, [cell.strip(PADDING_CHARACTERS) for cell in cells])
            line_number = reader.line_num + 1
    except csv.Error as error:
        fix = 'end each quoted cell with " just before the separator, and write a quote inside one as ""'
        raise DataError(f"{path}:{line_number}", f"the quotes in this row do not pair up ({error})", fix) from None


def _iter_lines(file: Iterable[str]) -> Iterator[str]:
    """Yield the lines of `file`, without the byte order mark that a codec such as utf-16-le keeps."""
    lines = iter(file)
    yield from (line.removeprefix("\ufeff") for line in islice(lines, 1))
    yield from lines


def open_csv(path: Path, encoding: str | None = None) -> TextTable:
    """Detect the separator and the header from the first lines of `path`. `encoding` overrides the detected one."""
    with _translate_read_errors(path):
        encoding = resolve_encoding(path, encoding)
    with open_text(path, encoding) as file:
        lines = list(islice(_iter_lines(file), SAMPLE_LINES))
    if lines and "\0" in lines[0]:
        problem = "its first line has NUL bytes, so it is binary, or UTF-16 with no byte order mark"
        raise DataError(str(path), problem, format_encoding_fix())
    separators = [separator for separator in _SEPARATORS if any(separator in line for line in lines)]
    records_by_separator = {
        separator: list(_parse_records(path, lines, separator, strict=False)) for separator in separators
    }
    scores = {separator: score_separator(records) for separator, records in records_by_separator.items()}
    separator = max(separators, key=scores.__getitem__) if any(scores.values()) else ","
    records = records_by_separator.get(separator) or list(_parse_records(path, lines, separator, strict=False))
    # The sample may end in the middle of a quoted cell.
    header, rows = split_header(str(path), records[: -1 if len(lines) == SAMPLE_LINES else None])

    def iter_records() -> Iterator[CsvRecord]:
        with open_text(path, encoding) as file:
            yield from _parse_records(path, _iter_lines(file), separator, strict=True)

    is_directly_readable = header.line_number == 1 and not re.search(f'[{separator}] +"', "".join(lines))
    return TextTable(str(path), separator, header, rows, iter_records, path if is_directly_readable else None, encoding)
