"""Matching of a model template's roles to the columns of one table."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from sqlglot import exp

from prmdb.errors import (
    ErrorCollector,
    ModelError,
    PrmdbError,
    QuestionError,
    format_list,
    suggest_name,
    translate_sql_errors,
)
from prmdb.model.queries import parse_query
from prmdb.model.quoting import format_chain
from prmdb.scaffold.name_heuristics import split_words
from prmdb.scaffold.profiles import ColumnProfile, TableProfile, profile_relation
from prmdb.scaffold.roles import (
    CONVERSION_EXAMPLES,
    EXACT_NAME_MATCH,
    NO_NAME_MATCH,
    PARTIAL_NAME_MATCH,
    WEAK_NAME_MATCH,
    ColumnRole,
    InvalidColumnError,
    convert_for_role,
)
from prmdb.source.csv.ambiguity import check_query_unambiguous
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.option_names import format_example, format_option, quote_option

EXPLICIT_MATCH, DEFAULT_MATCH = EXACT_NAME_MATCH + 1, NO_NAME_MATCH - 1


class ColumnChoice(NamedTuple):
    """The source of one role: an `expression` over the table's row, the `column` profile of its values, and how it
    matched.
    """

    column: ColumnProfile
    expression: SqlExpr
    match_level: int

    @property
    def reason(self) -> str:
        """The text for the "chosen by" column of the summary."""
        reasons = {
            EXPLICIT_MATCH: quote_option("column"),
            NO_NAME_MATCH: "its contents",
            DEFAULT_MATCH: "there being no such column",
        }
        return reasons.get(self.match_level, "its name")


class RoleAssignment:
    """An assignment of one table's columns to `roles`. After `assign_roles`, each role is in either `choices` or
    `errors`.
    """

    def __init__(self, database: Database, profile: TableProfile, roles: Sequence[ColumnRole]) -> None:
        self.database = database
        self.profile = profile
        self.roles = roles
        self.choices: dict[str, ColumnChoice] = {}
        self.errors: dict[str, PrmdbError] = {}
        self._conversions: dict[tuple[str, str], SqlExpr | InvalidColumnError] = {}

    @property
    def score(self) -> tuple[int, int]:
        """How well the table matches the template: first by the roles matched by name, then by the fewest errors."""
        name_score = sum(
            min(choice.match_level, PARTIAL_NAME_MATCH)
            for choice in self.choices.values()
            if choice.match_level > NO_NAME_MATCH
        )
        return name_score, -len(self.errors)

    def raise_errors(self) -> None:
        errors = ErrorCollector()
        for role in self.roles:
            if role.name in self.errors:
                errors.add_error(self.errors[role.name])
        errors.raise_if_any()

    def assign_roles(self, overrides: Mapping[str, str]) -> None:
        """Assign each role a column: from `overrides` (the `--column` options), then by name, then by contents."""
        for role in (role for role in self.roles if role.name in overrides):
            try:
                self._assign_override(role, overrides[role.name])
            except QuestionError as error:
                self.errors[role.name] = error
        # Almost any column is a valid label, so the more restrictive roles are assigned first.
        for match_level in (EXACT_NAME_MATCH, PARTIAL_NAME_MATCH, WEAK_NAME_MATCH):
            for role in sorted(self._get_unassigned_roles(), key=lambda role: role.is_label):
                if column_names := self._find_candidates(role, match_level):
                    self._assign_if_unique(role, column_names, match_level)
        for role in self._get_unassigned_roles():
            self._reject_invalid_name_match(role)
            if role.optional and role.name not in self.errors:
                self._assign_if_unique(role, [], NO_NAME_MATCH)
        while unique_match := self._find_unique_match():
            self._assign_if_unique(*unique_match, NO_NAME_MATCH)
        for role in self._get_unassigned_roles():
            self._assign_if_unique(role, self._find_candidates(role, NO_NAME_MATCH), NO_NAME_MATCH, is_contested=True)
        for role in (role for role in self.roles if role.name in self.choices and role.name not in overrides):
            self._merge_renamed_columns(role)

    def _merge_renamed_columns(self, role: ColumnRole) -> None:
        """Let a label role also read each column that replaces its own in some files, as `HT` does `HomeTeam`."""
        choice = self.choices[role.name]
        if not role.is_label or not choice.column.is_text or choice.column.non_null_count == self.profile.row_count:
            return
        initials = "".join(word[0] for word in split_words(choice.column.name))
        for column in self._get_unused_columns():
            is_synonym = column.name.lower() == initials or role.score_name(column.name) == EXACT_NAME_MATCH
            other = self._convert_column(role, column.name) if is_synonym and column.is_text else None
            if other is None or isinstance(other, InvalidColumnError) or not column.non_null_count:
                continue
            has_both = build.all_of(build.not_(build.is_null(value)) for value in (choice.expression, other))
            if not self.database.has_rows(build.select({}, self.profile.table.relation, star=True, where=has_both)):
                choice = choice._replace(expression=build.call("coalesce", choice.expression, other))
                self.choices[role.name] = choice

    def is_matched_by_name(self, role_name: str, min_level: int = WEAK_NAME_MATCH) -> bool:
        return role_name in self.choices and self.choices[role_name].match_level >= min_level

    def count_candidates(self, role: ColumnRole) -> int:
        """Return the number of columns whose contents are valid and typical for `role`, whatever their names."""
        columns = self.profile.columns.values()
        return sum(role.is_typical(column) and not self._get_mismatch(role, column.name) for column in columns)

    def set_choice(self, role_name: str, choice: ColumnChoice) -> None:
        """Assign `choice` to a role, in place of its earlier choice or error."""
        self.choices[role_name] = choice
        self.errors.pop(role_name, None)

    def _convert_column(self, role: ColumnRole, column_name: str) -> SqlExpr | InvalidColumnError:
        """Return the SQL that reads a column for `role`, or the reason why the column is invalid for it."""
        if (key := (role.holds, column_name)) not in self._conversions:
            relation, column = self.profile.table.relation, self.profile.columns[column_name]
            try:
                self._conversions[key] = convert_for_role(
                    self.database, relation, role, column, build.column(column_name)
                )
            except InvalidColumnError as error:
                self._conversions[key] = error
        return self._conversions[key]

    def _get_mismatch(self, role: ColumnRole, column_name: str) -> str | None:
        conversion = self._convert_column(role, column_name)
        return str(conversion) if isinstance(conversion, InvalidColumnError) else None

    def _get_unassigned_roles(self) -> list[ColumnRole]:
        return [role for role in self.roles if role.name not in self.choices and role.name not in self.errors]

    def _get_unused_columns(self) -> list[ColumnProfile]:
        used_names = {choice.column.name for choice in self.choices.values()}
        return [column for column in self.profile.columns.values() if column.name not in used_names]

    def _find_candidates(self, role: ColumnRole, match_level: int) -> list[str]:
        """Return the unused columns whose contents are valid for `role` and whose names match it at `match_level` or
        better.
        """
        name_matches = (column for column in self._get_unused_columns() if role.score_name(column.name) >= match_level)
        plausible = (column for column in name_matches if match_level >= PARTIAL_NAME_MATCH or role.is_typical(column))
        valid = [column for column in plausible if not self._get_mismatch(role, column.name)]
        preferred = [column for column in valid if role.is_preferred(column, match_level)]
        return [column.name for column in preferred or valid]

    def _find_unique_match(self) -> tuple[ColumnRole, list[str]] | None:
        """Return an unassigned role with exactly one candidate column that is not also another role's only
        candidate.
        """
        candidates_by_role = [
            (role, self._find_candidates(role, NO_NAME_MATCH)) for role in self._get_unassigned_roles()
        ]
        candidate_lists = [column_names for _, column_names in candidates_by_role]
        return next(
            (
                (role, column_names)
                for role, column_names in candidates_by_role
                if len(column_names) == 1 == candidate_lists.count(column_names)
            ),
            None,
        )

    def _assign_if_unique(
        self, role: ColumnRole, column_names: list[str], match_level: int, is_contested: bool = False
    ) -> None:
        """Assign `role` the only one of `column_names`, or its default if there is none; otherwise record an error."""
        location = f"table {self.profile.name}"
        if len(column_names) == 1 and not is_contested:
            expression = self._convert_column(role, column_names[0])
            assert not isinstance(expression, InvalidColumnError)
            self.choices[role.name] = ColumnChoice(self.profile.columns[column_names[0]], expression, match_level)
        elif column_names:
            fix = f"choose one, as in {format_example('column', column_names[0], key=role.name)}"
            self.errors[role.name] = QuestionError(location, f"{role.name} could be {format_list(column_names)}", fix)
        elif role.default:
            column = ColumnProfile(role.default, "", self.profile.row_count, 1)
            self.choices[role.name] = ColumnChoice(column, build.template(role.default), DEFAULT_MATCH)
        else:
            problem = f"no column looks like {role.name}, among {format_list(self.profile.columns)}"
            self.errors[role.name] = QuestionError(
                location, problem, f"name it with {format_example('column', 'NAME', key=role.name)}"
            )

    def _reject_invalid_name_match(self, role: ColumnRole) -> None:
        """Record an error if a column has the name of `role` but invalid contents, so that no other column is
        substituted.
        """
        for column in self._get_unused_columns():
            is_intended = role.score_name(column.name) == EXACT_NAME_MATCH or (
                role.holds == "date" and column.ambiguity_error
            )
            if is_intended and (reason := self._get_mismatch(role, column.name)):
                self.errors.setdefault(role.name, self._build_mismatch_error(role, column, reason))

    def _build_mismatch_error(self, role: ColumnRole, column: ColumnProfile, reason: str) -> QuestionError:
        column_sql = format_chain([column.name]) if column.name in self.profile.columns else f"({column.name})"
        conversion = CONVERSION_EXAMPLES[role.holds].replace("COLUMN", column_sql)
        name_example, sql_example = (format_example("column", text, key=role.name) for text in ("NAME", conversion))
        fix = f"correct the values, name another column with {name_example}, or give SQL: {sql_example}"
        return QuestionError(f"table {self.profile.name}", f"{column.name} cannot be {role.name}: it {reason}", fix)

    def _assign_override(self, role: ColumnRole, text: str) -> None:
        column = find_column(self.profile, text)
        if column is None:
            self.choices[role.name] = self._build_expression_choice(role, text)
        elif column not in self._get_unused_columns():
            raise QuestionError(
                format_option("column", role.name),
                f"{text} has another role too",
                "use a different column for each role",
            )
        elif reason := self._get_mismatch(role, column.name):
            raise self._build_mismatch_error(role, column, reason)
        else:
            self._assign_if_unique(role, [column.name], EXPLICIT_MATCH)

    def _build_expression_choice(self, role: ColumnRole, text: str) -> ColumnChoice:
        """Parse `text` as a SQL expression over the table's row, and validate its values for `role`."""
        expressions = parse_expression_list(text)
        expression = expressions[0] if len(expressions) == 1 and not isinstance(expressions[0], exp.Alias) else None
        column = profile_expression(self.database, self.profile, role.name, text, expression)
        assert expression
        try:
            converted = convert_for_role(self.database, self.profile.table.relation, role, column, expression)
        except InvalidColumnError as error:
            raise self._build_mismatch_error(role, column, str(error)) from None
        return ColumnChoice(column, converted, EXPLICIT_MATCH)


def find_column(profile: TableProfile, name: str) -> ColumnProfile | None:
    return next((column for column in profile.columns.values() if column.name.lower() == name.lower()), None)


def find_column_list(profile: TableProfile, text: str) -> list[ColumnProfile]:
    """Return the columns that `text` names, separated by commas. The result is empty if any part is not a column."""
    if column := find_column(profile, text):
        return [column]
    columns = [find_column(profile, name.strip()) for name in text.split(",")]
    return [] if None in columns else list(filter(None, columns))


def profile_expression(
    database: Database, profile: TableProfile, role_name: str, text: str, expression: SqlExpr | None
) -> ColumnProfile:
    """Profile the user's `expression` over a table's rows, under the name `text`. None stands for invalid SQL."""
    location, table = format_option("column", role_name), profile.table
    if expression is None or (isinstance(expression, exp.Column) and not find_column(profile, expression.name)):
        problem = f"{table.name} has no column {text}{'' if expression else ', nor is that one SQL expression'}"
        raise QuestionError(location, problem, suggest_name(text, table.columns))
    rows = build.select({"value": expression}, table.relation)
    check_query_unambiguous([table], rows, [table.columns])
    with translate_sql_errors(location, f"name a column of {table.name}, or correct the SQL", QuestionError):
        (column,) = profile_relation(database, rows, database.get_column_types(rows))[1].values()
    return column._replace(name=text)


def parse_expression_list(text: str) -> list[SqlExpr]:
    """Parse `text` as a select list with no subquery or star. The result is empty if it is anything else."""
    with suppress(ModelError):
        query = parse_query(f"SELECT {text}", lambda line: format_option("column"))
        has_clauses = any(value for key, value in query.args.items() if key != "expressions")
        if not has_clauses and not any(item.find(exp.Query, exp.Star) for item in query.expressions):
            return [item.unnest() for item in query.expressions]
    return []
