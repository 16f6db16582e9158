"""Choice of the table that a model template reads, of its layout, and of the tables that list games still to come."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from prmdb.errors import QuestionError, format_list, suggest_name
from prmdb.scaffold.cell_values import convert_marks, convert_numbers, is_blank, parse_number
from prmdb.scaffold.name_heuristics import split_words
from prmdb.scaffold.profiles import ColumnProfile, TableProfile
from prmdb.scaffold.role_matching import (
    DEFAULT_MATCH,
    EXPLICIT_MATCH,
    ColumnChoice,
    RoleAssignment,
    find_column_list,
)
from prmdb.scaffold.roles import NO_NAME_MATCH, PARTIAL_NAME_MATCH, fetch_distinct_texts
from prmdb.scaffold.templates import Layout, ModelTemplate
from prmdb.scaffold.wide_sheets import WideSheet, find_wide_sheet
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.option_names import format_example, format_option, quote_option

COVARIATES_ROLE = "covariates"
_OUTCOME_WORDS = {"score", "scores", "goals", "points", "pts", "result", "outcome", "winner", "ft"}
# The columns that unpivoting adds to a wide table: the row's position, the question, the cell and its maximum.
_UNPIVOT_ALIASES = ("sheet_row", "sheet_column", "sheet_cell", "sheet_maximum")


class TableMatch(NamedTuple):
    """A table with a column for each role of `layout`. If `sheet` is set, the table is unpivoted first."""

    assignment: RoleAssignment
    layout: Layout
    sheet: WideSheet | None = None
    notes: Sequence[str] = ()

    @property
    def profile(self) -> TableProfile:
        return self.assignment.profile

    def build_source(self, table: SqlExpr) -> SqlExpr:
        """Return the rows that the roles' expressions read, given a reference to the table."""
        return self.sheet.build_unpivot(self.profile, table, _UNPIVOT_ALIASES) if self.sheet else table


def match_best_table(
    database: Database, template: ModelTemplate, profiles: Mapping[str, TableProfile], overrides: Mapping[str, str]
) -> TableMatch:
    """Return the table and layout that suit `template` best, or raise the errors of their roles."""
    layouts = _select_layouts(template, overrides)
    matches = [
        max(
            (_match_table(database, template, profile, layout, overrides) for layout in layouts),
            key=lambda match: match.assignment.score,
        )
        for profile in profiles.values()
        if profile.row_count
    ]
    if not matches:
        raise QuestionError(
            f"table {format_list(profiles)}",
            "there are no rows to fit the template to",
            f"add rows, or choose another table with {quote_option('table')}",
        )
    scores = [(match.assignment.score, _has_outcomes(match)) for match in matches]
    best, *tied = [match for match, score in zip(matches, scores, strict=True) if score == max(scores)]
    if tied:
        names = [match.profile.name for match in (best, *tied)]
        problem = f"{format_list(names)} suit {template.name} equally {'badly' if best.assignment.errors else 'well'}"
        raise QuestionError(
            format_option("template"), problem, f"choose one, as in {format_example('table', names[0])}"
        )
    if best.assignment.errors and template.is_game:
        _assign_unknown_outcomes(best.assignment)
    best.assignment.raise_errors()
    return best


def iter_fixture_lists(best: TableMatch, profiles: Mapping[str, TableProfile]) -> Iterator[TableMatch]:
    """Yield the other tables that name the date and the sides of games, as `best` does, but have no outcomes."""
    required_names = [role.name for role in best.layout.roles if role.is_required]
    for profile in profiles.values():
        if profile is best.profile or not profile.row_count or not any(role.is_outcome for role in best.layout.roles):
            continue
        assignment = RoleAssignment(best.assignment.database, profile, best.layout.roles)
        assignment.assign_roles({})
        _assign_unknown_outcomes(assignment, is_extra_table=True)
        has_same_roles = all(
            (assignment.choices[name].match_level == DEFAULT_MATCH)
            == (best.assignment.choices[name].match_level == DEFAULT_MATCH)
            for name in required_names
            if name in assignment.choices
        )
        if not assignment.errors and has_same_roles and not _has_outcomes(match := TableMatch(assignment, best.layout)):
            yield match


def _select_layouts(template: ModelTemplate, overrides: Mapping[str, str]) -> list[Layout]:
    """Return the layouts that have every role in `overrides`."""
    valid_names = [*template.roles, COVARIATES_ROLE]
    for name in overrides:
        if name not in valid_names:
            problem = f"{template.name} has no role {name}; its roles are {format_list(valid_names)}"
            raise QuestionError(format_option("column"), problem, suggest_name(name, valid_names))
    role_names = [[role.name for role in layout.roles] for layout in template.layouts]
    requested_names = overrides.keys() - {COVARIATES_ROLE}
    if layouts := [
        layout for layout, names in zip(template.layouts, role_names, strict=True) if requested_names <= set(names)
    ]:
        return layouts
    raise QuestionError(
        format_option("column"),
        f"{template.name} cannot use the roles {format_list(sorted(requested_names))} together",
        f"name roles from one of these sets: {'; '.join(map(format_list, role_names))}",
    )


def _has_outcomes(match: TableMatch) -> bool:
    choices = match.assignment.choices
    return any(
        role.is_outcome and role.name in choices and choices[role.name].column.non_null_count
        for role in match.layout.roles
    )


def _assign_unknown_outcomes(assignment: RoleAssignment, is_extra_table: bool = False) -> None:
    """Make the outcomes NULL if the sides are matched by name, and no column's name suggests an outcome.

    Unless another table has the outcomes, which `is_extra_table` says, no columns may suit them by contents either.
    """
    outcome_roles = [role for role in assignment.roles if role.is_outcome]
    if (
        all(assignment.is_matched_by_name(role.name) for role in assignment.roles if role.is_label and role.is_required)
        and not any(assignment.is_matched_by_name(role.name) for role in outcome_roles)
        and not any(
            _OUTCOME_WORDS.intersection(split_words(name)) or any(role.score_name(name) for role in outcome_roles)
            for name in assignment.profile.columns
        )
        and (is_extra_table or all(assignment.count_candidates(role) < len(outcome_roles) for role in outcome_roles))
    ):
        for role in outcome_roles:
            sql_type = "INTEGER" if role.holds in ("count", "number") else "VARCHAR"
            null = build.cast(build.literal(None), sql_type)
            assignment.set_choice(role.name, ColumnChoice(ColumnProfile("NULL", sql_type, 0, 0), null, DEFAULT_MATCH))


def _match_table(
    database: Database, template: ModelTemplate, profile: TableProfile, layout: Layout, overrides: Mapping[str, str]
) -> TableMatch:
    """Assign the roles of `layout` to the table's columns, or to those of its unpivoted form if it is wide."""
    assignment = RoleAssignment(database, profile, layout.roles)
    if not template.wide:
        assignment.assign_roles(overrides)
        return TableMatch(assignment, layout)
    row_role, column_role, cell_role = (template.roles[name] for name in template.wide)
    listed_columns = [column.name for column in find_column_list(profile, overrides.get(column_role.name, ""))]
    listed_columns = listed_columns if len(listed_columns) > 1 else []
    assignment.assign_roles(
        {name: text for name, text in overrides.items() if not (listed_columns and name == column_role.name)}
    )
    is_long = (
        column_role.name in overrides
        or cell_role.name in overrides
        or assignment.is_matched_by_name(column_role.name, PARTIAL_NAME_MATCH)
    )
    if is_long and not listed_columns:
        return TableMatch(assignment, layout)
    sheet = find_wide_sheet(database, profile, row_role, cell_role, listed_columns)
    if sheet is None:
        return TableMatch(assignment, layout)
    # In a long table each person has several rows, so a column of unique names shows that the table is wide.
    has_unique_names = sheet.is_label_unique and row_role.score_name(sheet.label_column or "") > NO_NAME_MATCH
    is_long = not assignment.errors or (assignment.is_matched_by_name(cell_role.name) and not sheet.is_numbered)
    if is_long and not (listed_columns or has_unique_names):
        return TableMatch(assignment, layout)
    return _assign_wide_roles(TableMatch(assignment, layout, sheet), template, overrides, bool(listed_columns))


def _assign_wide_roles(
    match: TableMatch, template: ModelTemplate, overrides: Mapping[str, str], is_explicit: bool
) -> TableMatch:
    assignment, sheet, profile = match.assignment, match.sheet, match.profile
    assert sheet
    row_role, column_role, cell_role = (template.roles[name] for name in template.wide)
    position, question, cell, maximum = list[SqlExpr](map(build.column, _UNPIVOT_ALIASES))

    def set_choice(role_name: str, description: str, expression: SqlExpr, match_level: int) -> None:
        column = ColumnProfile(description, "", profile.row_count, profile.row_count)
        assignment.set_choice(role_name, ColumnChoice(column, expression, match_level))

    if row_role.name not in overrides and (name := sheet.label_column):
        choice = ColumnChoice(profile.columns[name], build.column(name), row_role.score_name(name))
        assignment.set_choice(row_role.name, choice)
    elif row_role.name not in overrides:
        set_choice(row_role.name, "the row's position", position, DEFAULT_MATCH)
    notes = []
    if not all(profile.columns[name].is_number for name in sheet.question_columns):
        texts = fetch_distinct_texts(assignment.database, match.build_source(profile.table.relation), cell)
        text_cell = build.cast(cell, "VARCHAR")
        converted = convert_marks(text_cell, texts, prefer_scale=cell_role.holds == "scale")
        unknown_texts = [text for text in texts if is_blank(text) or (not converted and parse_number(text) is None)]
        cell = converted or convert_numbers(text_cell, texts)
        if unknown_texts:
            notes.append(f"A cell with {format_list(map(repr, unknown_texts))} is read as unknown.")
    match_level = EXPLICIT_MATCH if is_explicit else NO_NAME_MATCH
    listed_names = format_list(sheet.question_columns, 4)
    set_choice(column_role.name, f"the names of {listed_names}", question, match_level)
    set_choice(cell_role.name, f"the cells of {listed_names}", cell, match_level)
    for role in (role for role in match.layout.roles if role.optional and role.name not in overrides):
        if sheet.max_points:
            set_choice(role.name, "the maxima in the sheet", maximum, NO_NAME_MATCH)
        else:
            set_choice(role.name, "", build.template(role.default or "NULL"), DEFAULT_MATCH)
    if sheet.answers:
        notes.append("A response is correct if it equals the one in the row of the answer key.")
    for row_number, label in sheet.summary_rows.items():
        label_clause = f", {label.strip()!r}," if label else ""
        notes.append(f"Row {row_number:,} of {profile.name}{label_clause} is left out, as a summary of the others.")
    return match._replace(notes=notes)
