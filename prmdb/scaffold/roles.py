"""The roles that columns play in a model template, and tests of whether a column's name and contents match a role."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from prmdb.errors import format_list
from prmdb.model.spec import format_state
from prmdb.scaffold.cell_values import convert_marks, convert_neutral_flags, convert_results, is_blank
from prmdb.scaffold.name_heuristics import find_boolean_labels, get_stem_words, is_key_name, split_words
from prmdb.scaffold.profiles import ColumnProfile, fetch_aggregates
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.types import is_enum, is_integer

EXACT_NAME_MATCH, PARTIAL_NAME_MATCH, WEAK_NAME_MATCH, NO_NAME_MATCH = 3, 2, 1, 0
_MAX_COUNT = 250
_MAX_DISTINCT_TEXTS = 10_000
_INVALID_COUNT_SQL = "min($x::VARCHAR) FILTER (NOT coalesce($n = floor($n) AND $n BETWEEN 0 AND $most, false))"
_INVALID_NUMBER_SQL = "min($x::VARCHAR) FILTER (NOT coalesce(isfinite($n), false))"
_INVALID_DATE_SQL = "min($x) FILTER (TRY_CAST($x AS DATE) IS NULL OR NOT regexp_matches($x, '^[0-9]{4}'))"
# The forms of an integer date: a test that all values have the form, and the conversion.
_INTEGER_DATE_FORMS = (
    ("bool_and($x BETWEEN 1000 AND 2999)", "make_date($x, 1, 1)"),
    (
        "bool_and($x IS NULL OR $x >= 10000101 AND try_strptime($x::VARCHAR, '%Y%m%d') IS NOT NULL)",
        "strptime($x::VARCHAR, '%Y%m%d')::DATE",
    ),
)
# For each role type, example SQL that converts a column to valid contents.
CONVERSION_EXAMPLES = {
    "date": "strptime(COLUMN, '%d/%m/%y')",
    "label": "COLUMN::VARCHAR",
    "side": "COLUMN::VARCHAR",
    "count": "TRY_CAST(COLUMN AS INTEGER)",
    "number": "TRY_CAST(COLUMN AS DOUBLE)",
    "flag": "COLUMN = 'a neutral venue'",
    "result": "CASE COLUMN WHEN 'first' THEN 'win' WHEN 'second' THEN 'loss' END",
    "scale": "list_position(['worst', 'middle', 'best'], COLUMN)",
    "mark": "COLUMN = 'a right answer'",
}


class ColumnRole(NamedTuple):
    """An input column of a model template. The fields are the keys that template_roles.yaml documents."""

    name: str
    holds: str
    names: Sequence[str] = ()
    vague: Sequence[str] = ()
    default: str | None = None
    optional: bool = False
    nullable: bool = False

    @property
    def is_label(self) -> bool:
        return self.holds in ("label", "side")

    @property
    def is_required(self) -> bool:
        """Whether a row is left out if it has no value for the role."""
        return (self.is_label or self.holds == "date") and not self.nullable

    @property
    def is_outcome(self) -> bool:
        return not self.is_required and not self.optional

    def score_name(self, column_name: str) -> int:
        """Return how well `column_name` matches the role, from `NO_NAME_MATCH` to `EXACT_NAME_MATCH`."""
        words = split_words(column_name)
        stem = get_stem_words(column_name) if self.is_label else words
        spellings = {"".join(words), "".join(stem)}
        if self.is_label:
            spellings |= {re.sub("(?<=.)(id|name)$", "", spelling) for spelling in spellings}
            spellings |= {spelling.removeprefix("id") for spelling in spellings if words[:1] == ("id",)}
        if any(name.replace(" ", "") in spellings for name in self.names):
            return EXACT_NAME_MATCH
        if any(set(name.split()) <= set(stem) for name in self.names):
            return PARTIAL_NAME_MATCH
        return WEAK_NAME_MATCH if spellings.intersection(self.vague) else NO_NAME_MATCH

    def is_typical(self, column: ColumnProfile) -> bool:
        """Return whether `column` has typical statistics for the role, as is required when its name matches weakly or
        not at all.
        """
        if self.is_label:
            return 1 < column.distinct_count <= 0.75 * column.non_null_count
        if self.holds in ("date", "flag") and column.is_number:
            return False
        return column.non_null_count > 0 and not is_key_name(column.name)

    def is_preferred(self, column: ColumnProfile, match_level: int) -> bool:
        """Return whether `column` is chosen over other valid columns whose names match equally well."""
        match self.holds:
            case "side":
                return match_level == EXACT_NAME_MATCH and column.is_text
            case "date":
                return not column.is_number
            case "scale":
                return bool(column.state_counts)
            case "mark":
                return bool(column.state_counts and find_boolean_labels(list(map(format_state, column.state_counts))))
        return False


class InvalidColumnError(ValueError):
    """The contents of a column do not suit a role. The message is a phrase that follows "it"."""


def convert_for_role(
    database: Database, relation: SqlExpr, role: ColumnRole, column: ColumnProfile, expression: SqlExpr
) -> SqlExpr:
    """Convert `expression`, which reads `relation` and has the profile `column`, to the type that `role` needs.

    Raises:
        InvalidColumnError: If its contents are invalid for `role`.
    """
    if error := column.ambiguity_error:
        raise InvalidColumnError(f"has an ambiguous type at {error.place}, where {error.problem}")
    if not column.non_null_count and (role.is_label or role.holds in ("date", "scale")):
        raise InvalidColumnError("has no values")
    is_scalar = column.is_text or column.is_number or column.sql_type == "BOOLEAN"
    match role.holds:
        case "label" | "side" if column.has_key_type:
            return expression
        case "date":
            return _convert_date(database, relation, column, column.nullify_markers(expression))
        case "count" | "number" if column.is_text or column.is_number or not column.non_null_count:
            return _convert_score(database, relation, role, column, expression)
        case "scale" | "mark" if is_scalar:
            return _convert_mark(database, relation, role, column, expression)
        case "result" | "flag" if is_scalar:
            texts = fetch_distinct_texts(database, relation, expression)
            convert = convert_results if role.holds == "result" else convert_neutral_flags
            if converted := convert(expression, texts):
                return converted
            expected = "a win, a draw and a loss" if role.holds == "result" else "true and false"
            raise InvalidColumnError(f"has {format_list(texts)}, which are not recognized as {expected}")
    raise InvalidColumnError(f"is of type {column.sql_type}")


def fetch_distinct_texts(database: Database, relation: SqlExpr, expression: SqlExpr) -> list[str]:
    """Return the non-NULL values of `expression` as sorted texts, up to `_MAX_DISTINCT_TEXTS` of the most frequent."""
    query = build.template(
        "SELECT x FROM $rows WHERE x IS NOT NULL GROUP BY x ORDER BY count(*) DESC, x LIMIT $limit",
        rows=build.select({"x": build.cast(expression, "VARCHAR")}, relation),
        limit=build.literal(_MAX_DISTINCT_TEXTS),
    )
    return sorted(text for (text,) in database.fetch_rows(query))


def _convert_date(database: Database, relation: SqlExpr, column: ColumnProfile, value: SqlExpr) -> SqlExpr:
    if column.is_text:
        (invalid_value,) = fetch_aggregates(database, relation, [build.template(_INVALID_DATE_SQL, x=value)])
        if invalid_value is not None:
            raise InvalidColumnError(f"has {invalid_value!r}, which is not a date like 2025-04-21")
    if column.is_text or re.fullmatch(r"DATE|TIMESTAMP[\w ]*", column.sql_type):
        return value if column.sql_type == "DATE" else build.cast(value, "DATE")
    for test, conversion in _INTEGER_DATE_FORMS if is_integer(column.sql_type) else ():
        if fetch_aggregates(database, relation, [build.template(test, x=value)])[0]:
            return build.template(conversion, x=value)
    raise InvalidColumnError(f"is of type {column.sql_type}")


def _convert_score(
    database: Database, relation: SqlExpr, role: ColumnRole, column: ColumnProfile, value: SqlExpr
) -> SqlExpr:
    if column.is_text:
        markers = filter(is_blank, fetch_distinct_texts(database, relation, value))
        value = column._replace(null_markers=tuple(markers)).nullify_markers(value)
    is_count = role.holds == "count"
    find_invalid = build.template(
        _INVALID_COUNT_SQL if is_count else _INVALID_NUMBER_SQL,
        x=value,
        n=build.try_cast(value, "DOUBLE"),
        most=build.literal(_MAX_COUNT),
    )
    (invalid_value,) = fetch_aggregates(database, relation, [find_invalid])
    if invalid_value is not None:
        expected = f"a whole number from 0 to {_MAX_COUNT}" if is_count else "a number"
        raise InvalidColumnError(f"has {invalid_value!r}, which is not {expected}")
    # An unsigned type would overflow in a difference of scores.
    is_signed_integer = is_integer(column.sql_type) and not column.sql_type.startswith("U")
    return value if is_signed_integer else build.cast(value, "INTEGER" if is_count else "DOUBLE")


def _convert_mark(
    database: Database, relation: SqlExpr, role: ColumnRole, column: ColumnProfile, value: SqlExpr
) -> SqlExpr:
    if role.holds == "scale" and len(column.state_counts) == 1:
        raise InvalidColumnError(f"has only the value {format_state(next(iter(column.state_counts)))}")
    if not column.is_text:
        return value
    texts = fetch_distinct_texts(database, relation, value)
    text = build.cast(value, "VARCHAR") if is_enum(column.sql_type) else value
    if converted := convert_marks(text, texts, prefer_scale=role.holds == "scale"):
        return converted
    known_texts = format_list(text for text in texts if not is_blank(text))
    raise InvalidColumnError(
        f"has the texts {known_texts}, of unknown order"
        if role.holds == "scale"
        else f"has {known_texts}, which are not recognized as numbers, or as true and false"
    )
