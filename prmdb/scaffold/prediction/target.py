"""Resolution and validation of the column that `init --target` predicts."""

from collections.abc import Mapping
from typing import NamedTuple

from prmdb.errors import DataError, QuestionError, suggest_name
from prmdb.model.quoting import format_chain
from prmdb.model.spec import State
from prmdb.scaffold.foreign_keys import ForeignKeyCandidate
from prmdb.scaffold.outline import ClassOutline
from prmdb.scaffold.profiles import MAX_CATEGORIES, ColumnProfile
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.option_names import format_option

# A numeric column with more distinct values than this is modelled as a real.
MAX_NUMERIC_STATES = 10


class Target(NamedTuple):
    """The `column` to predict, in the class `outline`. `states` is empty if it is real-valued."""

    outline: ClassOutline
    column: ColumnProfile
    states: tuple[State, ...]

    @property
    def table(self) -> str:
        return self.outline.profile.name

    @property
    def attribute_chain(self) -> str:
        """The attribute as a query names it: `Class.attribute`."""
        return format_chain([self.outline.name, self.column.name])

    def build_outcome(self, alias: str) -> SqlExpr:
        """Build the outcome of the row `alias` as a DOUBLE: the real value, or the zero-based index of the state."""
        column = self.column.nullify_markers(build.column(self.column.name, alias))
        if not self.states:
            return build.cast(column, "DOUBLE")
        sql_type = "VARCHAR" if self.column.is_text else "FLOAT" if self.column.sql_type == "FLOAT" else "DOUBLE"
        states = build.array(build.cast(build.literal(state), sql_type) for state in self.states)
        position = build.call("list_position", states, build.cast(column, sql_type))
        return build.template("CAST($position - 1 AS DOUBLE)", position=position)


def find_columns(text: str, outlines: Mapping[str, ClassOutline]) -> list[tuple[ClassOutline, ColumnProfile]]:
    """Return the columns that `text` names as `TABLE.COLUMN` or `Class.COLUMN`, ignoring case and double quotes."""
    name = text.strip().replace('"', "").lower()
    return [
        (outline, column)
        for outline in outlines.values()
        for column in outline.profile.columns.values()
        if name in (f"{owner}.{column.name}".replace('"', "").lower() for owner in (outline.profile.name, outline.name))
    ]


def resolve_target(text: str, outlines: Mapping[str, ClassOutline]) -> Target:
    """Return the target that `text` names. The table may be omitted if no other table has such a column."""
    location = format_option("target", text)
    matches = find_columns(text, outlines) or [
        match for table, outline in outlines.items() for match in find_columns(f"{table}.{text}", {table: outline})
    ]
    if len(matches) != 1:
        pairs = matches or [
            (outline, column) for outline in outlines.values() for column in outline.profile.columns.values()
        ]
        names = [f"{outline.profile.name}.{column.name}" for outline, column in pairs]
        problem = "several tables have that column" if matches else "no table that was read has that column"
        raise QuestionError(location, problem, suggest_name("" if matches else text, names))
    outline, column = matches[0]
    outline = outline._replace(frequency=None) if outline.frequency == column.name else outline
    _check_predictable(outline, column, location)
    is_real = column.is_number and (
        not column.state_counts
        or len(column.state_counts) > max(2, min(MAX_NUMERIC_STATES, column.non_null_count // 2))
    )
    return Target(outline, column, () if is_real else tuple(column.state_counts))


def _check_predictable(outline: ClassOutline, column: ColumnProfile, location: str) -> None:
    """Raise unless `column` is a boolean, a number or a text of a few recurring values, and varies among the rows."""
    name, choose_other = f"{outline.profile.name}.{column.name}", "choose a column that holds an outcome"
    if error := column.ambiguity_error:
        raise error
    if not column.non_null_count:
        problem = f"{name} is NULL in every row" if outline.profile.row_count else f"{outline.profile.name} has no rows"
        raise DataError(location, problem, "add rows on which the outcome is known, to learn from")
    if column.name in outline.key:
        is_part = len(outline.key) > 1
        raise QuestionError(location, f"{name} is {'part of ' * is_part}the table's key", choose_other)
    if not column.state_counts and any(column.name in _list_source_columns(key) for key in outline.references.values()):
        raise QuestionError(location, f"{name} is a foreign key with over {MAX_CATEGORIES} values", choose_other)
    if not (column.is_text or column.is_number or column.sql_type == "BOOLEAN"):
        problem = f"{name} has type {column.sql_type}, and a target must be a boolean, a number or a text"
        raise QuestionError(location, problem, "derive such a column in a view, and name that")
    if column.distinct_count == 1:
        problem = f"{name} has the same value in all {column.non_null_count:,} rows where it is not NULL"
        raise DataError(location, problem, "add rows with another outcome; a NULL is an unknown outcome, not a value")
    is_unique = 2 < column.distinct_count == column.non_null_count
    if column.is_text and (is_unique or not column.state_counts):
        problem = f"{name} is free text, and a text target must have from 2 to {MAX_CATEGORIES} short, recurring values"
        raise QuestionError(location, problem, "group its values in a view, and name that column")


def _list_source_columns(foreign_key: ForeignKeyCandidate) -> tuple[str, ...]:
    return *foreign_key.source_keys, *foreign_key.stored_keys


def remove_target_references(outlines: Mapping[str, ClassOutline], target: Target) -> dict[str, ClassOutline]:
    """Return `outlines` without the references that join on the target column, since those would reveal it."""
    name, outlines = target.column.name, {**outlines, target.table: target.outline}
    return {
        table: outline._replace(
            references={
                reference: foreign_key
                for reference, foreign_key in outline.references.items()
                if not (table == target.table and name in _list_source_columns(foreign_key))
                and not (foreign_key.target == target.table and name in foreign_key.target_keys)
            }
        )
        for table, outline in outlines.items()
    }
