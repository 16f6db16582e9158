"""Loading of scenarios from a table, a SELECT, a file or a frame into a table of numbered lines of text."""

import re
from pathlib import Path
from typing import Any

lazy import pandas as pd

from prmdb.errors import DataError, ModelError, QuestionError, format_list, suggest_name, translate_sql_errors
from prmdb.model.queries import parse_query
from prmdb.skeleton.classes import Skeleton
from prmdb.skeleton.queries import load_query_text
from prmdb.skeleton.relations import resolve_class_query
from prmdb.source.csv.ambiguity import check_unambiguous
from prmdb.source.file_listing import is_table_file
from prmdb.source.file_tables import FileReader
from prmdb.source.files import create_file_source
from prmdb.source.frames import create_frame_source, is_frame
from prmdb.source.open_source import Source
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

SCENARIO_COLUMNS = ("scenario", "action", "class", "key", "where", "attribute", "value")
_QUERY_START_PATTERN = r"\s*(\(|--|/\*|(select|with|from|values)[\s(])"
_UNTRIMMED_COLUMNS = ("key", "value")
_NULL_TEXT = build.cast(build.literal(None), "VARCHAR")
_FLOAT_TO_TEXT_SQL = (
    "CASE WHEN $x = floor($x) AND abs($x) < 1e18 THEN CAST(CAST($x AS BIGINT) AS TEXT) ELSE CAST($x AS TEXT) END"
)


def load_scenario_lines(skeleton: Skeleton, scenario_input: Any) -> tuple[SqlExpr, str]:
    """Load `scenario_input` into a temporary table of `SCENARIO_COLUMNS` and `line`, with NULL for blank cells.

    Returns:
        The table, and the name of the input in error messages.
    """
    database = skeleton.database
    input_table, location = _resolve_input(skeleton, scenario_input)
    with translate_sql_errors(location, "correct the query", QuestionError):
        input_table = database.materialize_locally(input_table)
        types = database.get_column_types(build.select({}, input_table, star=True))
        column_names = _map_column_names(types, location)
        columns = {"line": build.template("row_number() OVER ()"), "scenario": build.column(column_names["scenario"])}
        for name in SCENARIO_COLUMNS if types[column_names["scenario"]] == "VARCHAR" else SCENARIO_COLUMNS[1:]:
            text = (
                _cast_to_text(build.column(column_names[name]), types[column_names[name]])
                if name in column_names
                else _NULL_TEXT
            )
            columns[name] = build.template(
                "nullif($x, '')" if name in _UNTRIMMED_COLUMNS else "nullif(trim($x), '')", x=text
            )
        lines = database.create_temp_table(build.select(columns, input_table))[0]
    # An empty value means NULL, so a column of values under another name would silently clear every cell.
    value_lines_sql = "SELECT * FROM $lines WHERE lower(action) IN ('set', 'add') AND attribute IS NOT NULL"
    if "value" not in column_names and database.has_rows(build.template(value_lines_sql, lines=lines)):
        raise QuestionError(location, "there is no column value, which `set` and `add` need", "add it, or rename one")
    return lines, location


def _map_column_names(types: dict[str, str], location: str) -> dict[str, str]:
    """Map each normalized column name to its spelling in the input.

    Raise if one is misspelt or `scenario` is missing.
    """
    names = {name.strip().lower(): name for name in types}
    # Other columns are the user's own notes, but a misspelt `action` would turn every line into an observation.
    # A misspelt `where` leaves lines without a key, which is reported anyway.
    missing_names = [name for name in SCENARIO_COLUMNS if name not in names and name != "where"]
    for name in sorted(names.keys() - set(SCENARIO_COLUMNS)):
        if (fix := suggest_name(name, missing_names)).startswith("did you mean"):
            raise QuestionError(location, f"{names[name]} is not a column of scenarios", fix)
    if "scenario" not in names:
        raise QuestionError(
            location, "there is no column scenario", f"give it the columns {format_list(SCENARIO_COLUMNS)}"
        )
    return names


def _cast_to_text(value: SqlExpr, sql_type: str) -> SqlExpr:
    """Cast `value` to text.

    A list, which represents a composite key, is joined with commas. An integral float loses its decimal point, because
    a frame stores an integer column with missing values as floats.
    """
    if sql_type.endswith("]"):
        return build.call("array_to_string", value, build.literal(", "))
    return (
        build.template(_FLOAT_TO_TEXT_SQL, x=value) if sql_type in ("FLOAT", "DOUBLE") else build.cast(value, "VARCHAR")
    )


def _resolve_input(skeleton: Skeleton, scenario_input: Any) -> tuple[SqlExpr, str]:
    """Return the SQL table expression for `scenario_input`, and its name in error messages."""
    source = skeleton.source
    if not isinstance(scenario_input, str | Path):
        return _select_scenario_table(
            create_frame_source(source.database, {"scenarios": _stringify_mixed_columns(scenario_input)})
        ), "scenarios"
    text = str(scenario_input)
    is_sql_file = text.lower().endswith(".sql")
    if is_sql_file or (isinstance(scenario_input, str) and re.match(_QUERY_START_PATTERN, text, re.IGNORECASE)):
        location, text = load_query_text(scenario_input) if is_sql_file else ("scenarios", text)
        try:
            return resolve_class_query(
                parse_query(text, lambda line: location), source, skeleton.table_expressions, location
            ), location
        except ModelError as error:
            raise QuestionError(error.place, error.problem, error.fix) from None
    path = Path(text).expanduser()
    if is_table_file(path) and path.exists():
        reader = FileReader(source.database, source.encoding, label_columns=("scenario", "key"))
        return _select_scenario_table(create_file_source(reader, path)), text
    if table := source.get_table(text):
        check_unambiguous([table])
        return table.relation, f"table {table.name}"
    alternatives = f"give a CSV, Parquet or Excel file or a SELECT, or {_suggest_table(source, text)}"
    fix = "check the path" if is_table_file(path) else alternatives
    raise QuestionError("scenarios", f"there is no file or table {text}", fix)


def _stringify_mixed_columns(frame: Any) -> Any:
    """Return a copy of `frame` with each mixed-type column as text, since DuckDB has no common type for True and 3."""

    if not is_frame(frame):
        fix = "give a frame, a file, the name of a table or a SELECT"
        raise QuestionError("scenarios", f"a {type(frame).__name__} is not a table of scenarios", fix)
    if not isinstance(frame, pd.DataFrame):
        return frame
    converted = frame.copy(deep=False)
    for index, (_, cells) in enumerate(frame.items()):
        if pd.api.types.infer_dtype(cells).startswith("mixed"):
            converted.isetitem(index, cells.map(_format_cell, na_action="ignore").array)
    return converted


def _format_cell(cell: Any) -> str:
    if isinstance(cell, tuple | list):
        return ", ".join(map(_format_cell, cell))
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _has_scenario_column(source: Source, name: str) -> bool:
    try:
        return (table := source.get_table(name)) is not None and "scenario" in map(str.lower, table.columns)
    except DataError:
        return False


def _suggest_table(source: Source, table_name: str) -> str:
    return f"a table: {suggest_name(table_name, source.list_table_names())}" if source.list_table_names() else "a frame"


def _select_scenario_table(source: Source) -> SqlExpr:
    """Return the only table of `source`, or the sheet `scenarios`, or the only sheet with a column `scenario`."""
    names = source.list_table_names()
    if names[1:] and source.get_table("scenarios"):
        names = ["scenarios"]
    elif names[1:]:
        names = [name for name in names if _has_scenario_column(source, name)]
    if len(names) != 1:
        problem = f"{len(names)} of its sheets have a column scenario"
        raise QuestionError(source.description, problem, "name the sheet of scenarios `scenarios`")
    table = source.get_table(names[0])
    assert table
    check_unambiguous([table])
    return table.relation
