"""The formats in which a text column can be parsed as numbers, dates or booleans.

A column gets a type only if all its cells match the format. Python runs the patterns on a sample to select candidates,
and DuckDB runs them on all rows, so they use only the regular expression syntax that both support.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr

PADDING_CHARACTERS = " \t\u00a0"
_UNICODE_MINUS = "\u2212"
_SPREADSHEET_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!")
MISSING_VALUE_MARKERS = ("NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null", "\\N", *_SPREADSHEET_ERRORS)

# A numeric date with a two-digit year. The forms with dots and dashes are narrow, to exclude most codes and versions.
SHORT_DATE_PATTERN = r"(\d\d?/\d\d?/|[0-3]\d\.[01]\d\.|[0-3]\d-[0-3]\d-)\d\d"
_SERIAL_PATTERN = r"[1-5]\d{4}"
_TIME_PATTERN = r"\d\d?:\d\d(:\d\d(\.\d{1,6})?)?"

DECIMAL_POINT, DECIMAL_COMMA = "decimal point", "decimal comma"
DAY_FIRST, MONTH_FIRST = "day first", "month first"
CONFLICTING_CONVENTIONS = {
    DECIMAL_POINT: DECIMAL_COMMA,
    DECIMAL_COMMA: DECIMAL_POINT,
    DAY_FIRST: MONTH_FIRST,
    MONTH_FIRST: DAY_FIRST,
}


class ColumnFormat(NamedTuple):
    """One way to parse a text column as a SQL type.

    Attributes:
        pattern: The regular expression that every non-missing cell must match.
        convert: Builds the SQL that converts a cell, which gives NULL if the cell cannot be parsed.
        convention: The locale convention, if any. Conflicting conventions give the same cell different values.
        required_pattern: A regular expression that must occur in at least one cell of the column.
    """

    pattern: str
    convert: Callable[[SqlExpr], SqlExpr]
    convention: str | None = None
    required_pattern: str = r"(?i)\d|true|false"
    is_date: bool = False

    @property
    def has_time(self) -> bool:
        return _TIME_PATTERN in self.pattern

    @property
    def is_float(self) -> bool:
        return self.required_pattern == _FLOAT_REQUIRED_PATTERN


def _make_cast_converter(sql_type: str, *replacements: tuple[str, str]) -> Callable[[SqlExpr], SqlExpr]:
    """Return a converter that applies the regular expression `replacements` to a cell, then casts it to `sql_type`."""

    def convert_cell(cell: SqlExpr) -> SqlExpr:
        for pattern, replacement in replacements:
            cell = build.call("regexp_replace", cell, *map(build.literal, (pattern, replacement, "g")))
        value = exp.TryCast(this=cell, to=exp.Var(this=sql_type))
        return build.call("nullif", value, build.literal(math.nan)) if sql_type == "DOUBLE" else value

    return convert_cell


# 12E3 alone is an identifier; in a column with 0.5 or 1e-3 it is a number.
_FLOAT_REQUIRED_PATTERN = "[.,]|[eE][-+]|[iI]nf"


def _build_float_pattern(decimal_mark: str, digits: str, sign: str = "[-+]?") -> str:
    return (
        rf"{sign}((({digits})({decimal_mark}\d*)?|{decimal_mark}\d+)([eE][-+]?[0-2]?\d?\d|[eE]-3\d\d)?|[iI]nf(inity)?)"
    )


# 007, +4930123456 and 19-digit values are identifiers, which conversion would alter.
# pandas writes 3 as 3.0 in a column that has a NULL.
DEFAULT_INTEGER_FORMAT = ColumnFormat(r"-?(0|[1-9]\d{0,17})(\.0)?|\+(0|[1-9]\d{0,5})", _make_cast_converter("BIGINT"))
DEFAULT_FLOAT_FORMAT = ColumnFormat(
    _build_float_pattern(r"\.", r"0|[1-9]\d*"), _make_cast_converter("DOUBLE"), DECIMAL_POINT, _FLOAT_REQUIRED_PATTERN
)


def _iter_number_formats() -> Iterator[ColumnFormat]:
    yield DEFAULT_INTEGER_FORMAT
    yield DEFAULT_FLOAT_FORMAT
    decimal_marks = {DECIMAL_POINT: r"\.", DECIMAL_COMMA: ","}
    for convention, thousands_separator in (
        (None, "[ \u00a0\u202f'\u2019]"),
        (DECIMAL_POINT, ","),
        (DECIMAL_COMMA, r"\."),
    ):
        digits = rf"0|[1-9]\d{{0,14}}|[1-9]\d{{0,2}}({thousands_separator}\d{{3}}){{1,4}}"
        replacements = ((thousands_separator, ""), (_UNICODE_MINUS, "-"))
        yield ColumnFormat(f"[-{_UNICODE_MINUS}]?({digits})", _make_cast_converter("BIGINT", *replacements), convention)
        for decimal_convention in [convention] if convention else decimal_marks:
            convert = _make_cast_converter("DOUBLE", *replacements, (decimal_marks[decimal_convention], "."))
            yield ColumnFormat(
                _build_float_pattern(decimal_marks[decimal_convention], digits, f"[-+{_UNICODE_MINUS}]?"),
                convert,
                decimal_convention,
                _FLOAT_REQUIRED_PATTERN,
            )


def _make_strptime_converter(formats: Sequence[str], sql_type: str) -> Callable[[SqlExpr], SqlExpr]:
    return lambda cell: build.cast(build.call("try_strptime", cell, build.array(map(build.literal, formats))), sql_type)


def _iter_date_formats() -> Iterator[ColumnFormat]:
    iso, time = r"\d{4}(-\d\d?-|/\d\d?/)\d\d?", _TIME_PATTERN
    yield ColumnFormat(iso, _make_cast_converter("DATE"), is_date=True)
    yield ColumnFormat(rf"{iso}([ T]{time})?", _make_cast_converter("TIMESTAMP"), is_date=True)
    yield ColumnFormat(rf"{iso}[ T]{time}(Z|[-+]\d\d(:?\d\d)?)", _make_cast_converter("TIMESTAMPTZ"), is_date=True)
    numeric = r"\d\d?(/\d\d?/|-\d\d?-|\.\d\d?\.)\d{4}"
    named_month = r"(\d\d?[- ][A-Za-z]{3,9}[- ]|[A-Za-z]{3,9} \d\d?, )"
    named_formats = [
        date_format.replace("%b", month_directive)
        for date_format in ("%d %b %Y", "%d-%b-%Y", "%b %d, %Y")
        for month_directive in ("%b", "%B")
    ]
    numeric_formats = {
        DAY_FIRST: [f"%d{separator}%m{separator}%Y" for separator in "/-."],
        MONTH_FIRST: [f"%m{separator}%d{separator}%Y" for separator in "/-."],
    }
    for convention, formats in numeric_formats.items():
        yield from _iter_strptime_formats(numeric, formats, convention, _make_strptime_converter)
    yield from _iter_strptime_formats(rf"{named_month}\d{{4}}", named_formats, None, _make_strptime_converter)
    # The remaining formats are slower. They accept two-digit years, and the mixtures that spreadsheets and merged
    # files have.
    mixed, mixed_formats = (
        rf"{iso}|{named_month}(\d\d)?\d\d|{_SERIAL_PATTERN}",
        [*named_formats, "%Y-%m-%d", "%Y/%m/%d"],
    )
    yield from _iter_strptime_formats(f"({mixed})", mixed_formats, None, _make_mixed_converter)
    for convention, formats in numeric_formats.items():
        pattern = f"({mixed}|{numeric}|{SHORT_DATE_PATTERN})"
        yield from _iter_strptime_formats(pattern, formats + mixed_formats, convention, _make_mixed_converter)


def _iter_strptime_formats(
    pattern: str,
    formats: Sequence[str],
    convention: str | None,
    make_converter: Callable[[Sequence[str], str], Callable[[SqlExpr], SqlExpr]],
) -> Iterator[ColumnFormat]:
    """Yield the format of dates that match `pattern`, and that of such dates with an optional time."""
    yield ColumnFormat(pattern, make_converter(formats, "DATE"), convention, is_date=True)
    time_formats = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
    convert = make_converter([date_format + time for date_format in formats for time in time_formats], "TIMESTAMP")
    yield ColumnFormat(rf"{pattern}( {_TIME_PATTERN}( [AP]M)?)?", convert, convention, is_date=True)


def _make_mixed_converter(formats: Sequence[str], sql_type: str) -> Callable[[SqlExpr], SqlExpr]:
    """Return a converter of date serials, and of `formats` in which the year may have two digits, for 1940 to 2039."""
    parse_date, convert_serial = _make_strptime_converter(formats, sql_type), _make_serial_converter(sql_type)

    def convert_cell(cell: SqlExpr) -> SqlExpr:
        expanded = cell
        for century, decade in (("20", "[0-3]"), ("19", "[4-9]")):
            pattern = rf"^(\d\d?[-/. ]\w+[-/. ]|[A-Za-z]+ \d\d?, )({decade}\d)( |$)"
            expanded = build.call(
                "regexp_replace", expanded, build.literal(pattern), build.literal(rf"\1{century}\2\3")
            )
        return build.call("coalesce", parse_date(expanded), convert_serial(cell))

    return convert_cell


def _make_serial_converter(sql_type: str) -> Callable[[SqlExpr], SqlExpr]:
    """Return a converter of spreadsheets' date serials, which count days from 1899-12-30, to the nearest second."""
    sql = "TIMESTAMP '1899-12-30' + to_seconds(round(TRY_CAST($cell AS DOUBLE) * 86400))"
    return lambda cell: build.cast(build.template(sql, cell=cell), sql_type)


# For a numeric column that is named like a date. Some date must be after 1982, which excludes most day counts.
SERIAL_FORMATS = tuple(
    ColumnFormat(pattern, _make_serial_converter(sql_type), required_pattern=r"^\s*[3-5]\d{4}", is_date=True)
    for pattern, sql_type in ((rf"{_SERIAL_PATTERN}(\.0)?", "DATE"), (rf"{_SERIAL_PATTERN}(\.\d+)?", "TIMESTAMP"))
)
COLUMN_FORMATS = (
    *_iter_number_formats(),
    ColumnFormat("true|false|True|False|TRUE|FALSE", _make_cast_converter("BOOLEAN")),
    *_iter_date_formats(),
)


def iter_matching_formats(
    cells: Sequence[str], formats: Sequence[ColumnFormat] = COLUMN_FORMATS
) -> Iterator[ColumnFormat]:
    """Yield those of `formats`, in order (simplest first), whose pattern matches all the non-missing `cells`."""
    values = set(cells).difference(MISSING_VALUE_MARKERS, [""])
    if all(map(_may_match_format, values)):
        yield from (
            column_format
            for column_format in formats
            if all(re.fullmatch(column_format.pattern, cell, re.ASCII) for cell in values)
        )


def _may_match_format(cell: str) -> bool:
    """A cheap pre-filter that avoids compiling every pattern for an ordinary text column."""
    return any(map(str.isdigit, cell)) or cell.lower().lstrip("+-") in ("true", "false", "inf", "infinity")


def is_number_or_date(cell: str) -> bool:
    """Return whether `cell` looks like a number or a date, and therefore is not a column name."""
    return re.fullmatch(r"[-+]?\d[-\d.,/: ]*", cell) is not None
