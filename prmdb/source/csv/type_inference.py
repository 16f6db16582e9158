"""Type inference for CSV columns: selects candidate formats from a sample, and verifies them on all rows in SQL."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice

from prmdb.source.csv.formats import (
    COLUMN_FORMATS,
    CONFLICTING_CONVENTIONS,
    DECIMAL_COMMA,
    DEFAULT_FLOAT_FORMAT,
    MISSING_VALUE_MARKERS,
    PADDING_CHARACTERS,
    SERIAL_FORMATS,
    ColumnFormat,
    iter_matching_formats,
)
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database

_PADDING_PATTERN = f"[{PADDING_CHARACTERS}]"
_MISSING_PATTERN = "|".join(map(re.escape, ("", *MISSING_VALUE_MARKERS)))

ColumnSamples = Mapping[str, Sequence[str]]


def build_match(cell: SqlExpr, pattern: str) -> SqlExpr:
    """Build SQL that tests whether `cell`, ignoring padding, matches `pattern`. Several times faster than trimming."""
    return build.call("regexp_full_match", cell, build.literal(f"{_PADDING_PATTERN}*({pattern}){_PADDING_PATTERN}*"))


def build_trim(cell: SqlExpr) -> SqlExpr:
    return build.call("trim", cell, build.literal(PADDING_CHARACTERS))


def build_conversion(cell: SqlExpr, column_format: ColumnFormat | None) -> SqlExpr:
    """Build SQL that converts `cell` with `column_format`, or to text if that is None. It trims only where needed."""
    if column_format:
        return build.call("coalesce", column_format.convert(cell), column_format.convert(build_trim(cell)))
    is_padded = build.call("regexp_full_match", cell, build.literal(f"(?s)|{_PADDING_PATTERN}.*|.*{_PADDING_PATTERN}"))
    return build.case([(is_padded, build.call("nullif", build_trim(cell), build.literal("")))], cell)


def make_text_format(column_format: ColumnFormat) -> ColumnFormat:
    """Return a format that keeps the cells that `column_format` matches as text. Missing-value markers are NULL."""
    return column_format._replace(
        convert=lambda cell: build.case([(build_match(cell, column_format.pattern), build_trim(cell))])
    )


def infer_formats(database: Database, raw_table: SqlExpr, samples: ColumnSamples) -> dict[str, list[ColumnFormat]]:
    """Return, for each column, the simplest format that matches all its cells, and a conflicting one if that does too.

    The list is empty for a text column.
    """
    sample_formats = {column: _select_formats(sample, COLUMN_FORMATS) for column, sample in samples.items()}
    verified = _verify_formats(database, raw_table, samples, sample_formats)
    # A mismatch after the sample is rare, so all formats are tried only for the columns that have one.
    # Formats with a time are slow to test, so they come last.
    retry_columns = [column for column in samples if verified[column] != sample_formats[column]]
    for has_time in (False, True):
        candidates = [column_format for column_format in COLUMN_FORMATS if column_format.has_time == has_time]
        retry_formats = {column: list(iter_matching_formats(samples[column], candidates)) for column in retry_columns}
        for column, formats in _verify_formats(database, raw_table, samples, retry_formats).items():
            verified[column] = _select_formats(samples[column], formats)
        retry_columns = [column for column in retry_columns if not verified[column]]
    return verified


def infer_serial_formats(
    database: Database, raw_table: SqlExpr, samples: ColumnSamples
) -> dict[str, list[ColumnFormat]]:
    """Return the format of each of the columns in `samples` whose cells are all date serials."""
    candidates = {column: list(iter_matching_formats(sample, SERIAL_FORMATS)) for column, sample in samples.items()}
    verified = _verify_formats(database, raw_table, samples, candidates)
    return {column: formats[:1] for column, formats in verified.items() if formats}


def _select_formats(sample: Sequence[str], formats: Sequence[ColumnFormat]) -> list[ColumnFormat]:
    """Return the first of `formats` that matches `sample`, and the first match with a conflicting convention."""
    simplest = next(iter_matching_formats(sample, formats), None)
    if simplest is None or simplest.convention not in CONFLICTING_CONVENTIONS:
        return [simplest] if simplest else []
    conflicting = [
        column_format
        for column_format in formats
        if column_format.convention == CONFLICTING_CONVENTIONS[simplest.convention]
    ]
    return [simplest, *islice(iter_matching_formats(sample, conflicting), 1)]


def _verify_formats(
    database: Database, raw_table: SqlExpr, samples: ColumnSamples, formats: Mapping[str, list[ColumnFormat]]
) -> dict[str, list[ColumnFormat]]:
    """Return those of each column's `formats` that match all rows of `raw_table`, using a single scan."""
    tests = [
        _build_format_test(build.column(column), column_format, samples[column])
        for column in formats
        for column_format in formats[column]
    ]
    query = build.select({str(index): test for index, test in enumerate(tests)}, raw_table)
    results = iter(database.fetch_rows(query)[0] if tests else ())
    return {column: [column_format for column_format in formats[column] if next(results)] for column in formats}


def _build_format_test(cell: SqlExpr, column_format: ColumnFormat, sample: Sequence[str]) -> SqlExpr:
    """Build the SQL aggregate that tests whether a whole column matches `column_format`."""
    is_match = build_match(cell, f"{column_format.pattern}|{_MISSING_PATTERN}")
    if column_format.is_date:
        is_valid_date = build.not_(build.is_null(build_conversion(cell, column_format)))
        is_match = build.all_of([is_match, build.any_of([is_valid_date, build_match(cell, _MISSING_PATTERN)])])
    tests = [build.call("bool_and", is_match)]
    if not any(re.search(column_format.required_pattern, text) for text in sample):
        tests.append(
            build.call("bool_or", build.call("regexp_matches", cell, build.literal(column_format.required_pattern)))
        )
    return build.all_of(tests)


def resolve_conventions(
    formats_by_column: Mapping[str, list[ColumnFormat]], separator: str
) -> dict[str, list[ColumnFormat]]:
    """Choose between conflicting formats where the file's other columns, or its `separator`, imply a convention."""
    known_conventions = {formats[0].convention for formats in formats_by_column.values() if len(formats) == 1}

    def choose_formats(formats: list[ColumnFormat]) -> list[ColumnFormat]:
        if len(formats) < 2:
            return formats
        if formats[0] is DEFAULT_FLOAT_FORMAT and (
            separator == "," or (separator != ";" and DECIMAL_COMMA not in known_conventions)
        ):
            return formats[:1]
        return [column_format for column_format in formats if column_format.convention in known_conventions] or formats

    return {column: choose_formats(formats) for column, formats in formats_by_column.items()}
