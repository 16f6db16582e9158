"""Binding of a built-in model template to one of the user's tables."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from sqlglot import exp

from prmdb.errors import QuestionError, format_list
from prmdb.output.result import Result
from prmdb.scaffold.covariates import Covariate, add_covariate, parse_covariates
from prmdb.scaffold.profiles import TableProfile, fetch_aggregates
from prmdb.scaffold.role_matching import DEFAULT_MATCH, find_column
from prmdb.scaffold.starter_model import GeneratedModel, format_command, get_fitted_path
from prmdb.scaffold.table_matching import COVARIATES_ROLE, TableMatch, iter_fixture_lists, match_best_table
from prmdb.scaffold.template_adaptation import adapt_template, build_period, choose_period
from prmdb.scaffold.templates import ModelTemplate
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.option_names import format_example, quote_option

# A table with more unused columns than this has none forwarded, so that the model stays readable.
_MAX_FORWARDED_COLUMNS = 12
_COMMAND_COMMENT = re.compile(r"#\s+prmdb (.*)")
_NEAR_DUPLICATES_SQL = r"""
    SELECT min(name), max(name) FROM (SELECT DISTINCT unnest($labels) AS name FROM $rows)
    GROUP BY regexp_replace(lower(nfc_normalize(name)), '[\s\pZ]', '', 'g') HAVING count(*) > 1 ORDER BY 1 LIMIT 3
"""


def bind_template(
    database: Database,
    template: ModelTemplate,
    profiles: Mapping[str, TableProfile],
    overrides: Mapping[str, str],
    output_path: Path,
) -> GeneratedModel:
    """Generate a model from `template` for the table in `profiles` that matches it best.

    `overrides` maps role names to column names or SQL. `output_path` is used only in the suggested commands.
    """
    match = match_best_table(database, template, profiles, overrides)
    fixture_lists = list(iter_fixture_lists(match, profiles)) if template.is_game else []
    rows = _select_complete_rows(match, _build_input_columns(match), match.profile.table.relation)
    outcome_count = _count_outcomes(database, match, template, rows)
    if match.layout.variant:
        template = template.apply_variant(match.layout.variant)
    template, scale_notes = adapt_template(database, template, rows)
    period = choose_period(database, rows, list(template.columns[1:3])) if template.is_game else None
    covariates = (
        list(parse_covariates(match, template, overrides[COVARIATES_ROLE])) if COVARIATES_ROLE in overrides else []
    )
    for covariate in covariates:
        template = add_covariate(template, covariate)
    unused_names = _list_unused_columns(match, covariates)
    extra_columns = _build_covariate_columns(match, covariates) | _build_forwarded_columns(
        match, template, unused_names
    )
    query = _build_source_query(template, [match, *fixture_lists], period, extra_columns)
    header, _, body = template.replace_source_query(query).text.rstrip().partition("\n\n")
    heading = header.split("\n")
    commands = {
        line: _rewrite_command(command[1], template, output_path)
        for line in heading
        if (command := _COMMAND_COMMENT.match(line))
    }
    notes = [
        *_describe_incomplete_rows(database, match),
        *match.notes,
        *scale_notes,
        *_describe_near_duplicates(database, match, rows),
        *(
            f"The games of {other.profile.name} that are not in {match.profile.name} are forecast."
            for other in fixture_lists
        ),
        *([] if outcome_count else [f"No row of {match.profile.name} has an outcome, so every forecast is the prior."]),
        *_describe_unused(
            match, unused_names, profiles.keys() - {other.profile.name for other in (match, *fixture_lists)}
        ),
    ]
    has_forecasts = bool(fixture_lists) or outcome_count < fetch_aggregates(database, rows, [build.call("count")])[0]
    return GeneratedModel(
        [f"#   {commands[line]}" if line in commands else line for line in heading],
        body.split("\n"),
        _build_summary(match, covariates, notes),
        [command for command in commands.values() if has_forecasts or " IS NULL" not in command],
    )


def _get_role_expressions(match: TableMatch) -> dict[str, SqlExpr]:
    return {role.name: match.assignment.choices[role.name].expression for role in match.layout.roles}


def _build_input_columns(match: TableMatch) -> dict[str, SqlExpr]:
    """Return the SQL of each role, and of each column that the layout computes from the roles."""
    roles = _get_role_expressions(match)
    return roles | {name: build.template(sql, **roles) for name, sql in match.layout.columns.items()}


def _build_completeness_tests(match: TableMatch) -> dict[str, SqlExpr]:
    """Return a NOT NULL test for each label or date that is NULL on some row, by the name of its column."""
    choices = (match.assignment.choices[role.name] for role in match.layout.roles if role.is_required)
    return {
        choice.column.name: build.not_(build.is_null(choice.expression))
        for choice in choices
        if choice.column.non_null_count < match.profile.row_count
    }


def _select_complete_rows(
    match: TableMatch, columns: Mapping[str, SqlExpr], table: SqlExpr, *conditions: SqlExpr
) -> exp.Select:
    tests = [*_build_completeness_tests(match).values(), *conditions]
    return build.select(columns, match.build_source(table), where=build.all_of(tests) if tests else None)


def _count_outcomes(database: Database, match: TableMatch, template: ModelTemplate, rows: SqlExpr) -> int:
    """Return the number of `rows` with a known outcome. Raise if the table cannot be used for lack of them."""
    outcome = build.template(template.outcome)
    row_count, outcome_count = fetch_aggregates(database, rows, [build.call("count"), build.call("count", outcome)])
    location, choices = f"table {match.profile.name}", match.assignment.choices
    if not row_count:
        problem = f"every row has a NULL in {format_list(_build_completeness_tests(match))}"
        raise QuestionError(location, problem, f"name other columns with {quote_option('column')}")
    for role in (role for role in match.layout.roles if role.is_label and role.is_outcome):
        if not outcome_count and (column := choices[role.name].column).non_null_count:
            fix = f"name another column with {format_example('column', 'NAME', key=role.name)}"
            raise QuestionError(location, f"{column.name} cannot be {role.name}: it never names one of the sides", fix)
    return outcome_count


def _build_covariate_columns(match: TableMatch, covariates: Iterable[Covariate]) -> dict[str, SqlExpr]:
    if (sign := match.layout.covariate_sign) is None:
        return {covariate.name: covariate.expression for covariate in covariates}
    roles = _get_role_expressions(match)
    return {
        covariate.name: build.template(f"$covariate * {sign}", covariate=covariate.expression, **roles)
        for covariate in covariates
    }


def _list_unused_columns(match: TableMatch, covariates: Iterable[Covariate]) -> list[str]:
    expressions = [*_get_role_expressions(match).values(), *(covariate.expression for covariate in covariates)]
    used_names = {column.name.lower() for expression in expressions for column in expression.find_all(exp.Column)}
    used_names.update(name.lower() for name in (match.sheet.question_columns if match.sheet else ()))
    return [name for name in match.profile.columns if name.lower() not in used_names]


def _build_forwarded_columns(match: TableMatch, template: ModelTemplate, names: Sequence[str]) -> dict[str, SqlExpr]:
    """Return those of the unused columns `names` that become plain columns, for options such as `--by` and `--with`."""
    reserved_names = template.get_identifiers()
    return {
        name: build.column(name)
        for name in (names if len(names) <= _MAX_FORWARDED_COLUMNS else ())
        if name.lower() not in reserved_names and not match.profile.columns[name].ambiguity_error
    }


def _build_source_query(
    template: ModelTemplate, matches: Sequence[TableMatch], period: str | None, extra_columns: Mapping[str, SqlExpr]
) -> str:
    """Return the SQL of the input class: the rows of the first of `matches`, then the other games of the rest."""
    selects: list[SqlExpr] = []
    listed_games: list[SqlExpr] = []
    for match in matches:
        inputs, table = _build_input_columns(match), build.table(match.profile.name)
        columns = {name: inputs[name] for name in template.columns}
        conditions = []
        if period:
            columns["period"] = build_period(inputs["date"], period)
            game = build.call("row", *(inputs[name] for name in template.columns[:3]))
            conditions = [build.not_(exp.In(this=game, query=build.scalar_subquery(games))) for games in listed_games]
            listed_games.append(_select_complete_rows(match, {"game": game}, table))
        columns |= {
            name: expression
            for name, expression in extra_columns.items()
            if all(
                _has_same_column(match.profile, matches[0].profile, column.name)
                for column in expression.find_all(exp.Column)
            )
        }
        selects.append(_select_complete_rows(match, columns, table, *conditions))
    return "\nUNION ALL BY NAME\n".join(map(_format_select, selects))


def _has_same_column(profile: TableProfile, reference: TableProfile, name: str) -> bool:
    column, reference_column = find_column(profile, name), find_column(reference, name)
    if profile is reference or not column or not reference_column or column.ambiguity_error:
        return profile is reference
    return column.sql_type == reference_column.sql_type or (column.is_number and reference_column.is_number)


def _format_select(select: SqlExpr) -> str:
    """Render `select` on several lines, without redundant aliases."""

    def drop_alias(node: SqlExpr) -> SqlExpr | None:
        if isinstance(node, exp.Alias) and isinstance(node.this, exp.Column) and node.this.name == node.alias:
            return node.this
        return None

    return build.render(build.rewrite_tree(select, drop_alias), pretty=True)


def _describe_incomplete_rows(database: Database, match: TableMatch) -> Iterator[str]:
    if tests := _build_completeness_tests(match):
        is_incomplete = build.not_(build.all_of(tests.values()))
        (count,) = fetch_aggregates(database, match.profile.table.relation, [build.call("count_if", is_incomplete)])
        if match.sheet and match.sheet.label_column:
            count -= list(match.sheet.summary_rows.values()).count(None)
        if count > 0:
            yield (
                f"The model leaves out {count:,} of the {match.profile.row_count:,} rows, for having no "
                f"{' or '.join(tests)}."
            )


def _describe_near_duplicates(database: Database, match: TableMatch, rows: SqlExpr) -> Iterator[str]:
    roles = (role for role in match.layout.roles if role.is_label and role.is_required)
    if labels := [build.column(role.name) for role in roles if match.assignment.choices[role.name].column.is_text]:
        query = build.template(_NEAR_DUPLICATES_SQL, labels=build.array(labels), rows=rows)
        for first_label, second_label in database.fetch_rows(query):
            yield f"{first_label!a} and {second_label!a} count as two; if they are one, spell them alike."


def _describe_unused(match: TableMatch, column_names: Sequence[str], table_names: Iterable[str]) -> Iterator[str]:
    if column_names:
        example = format_example("column", "NAME, NAME", key=COVARIATES_ROLE)
        yield f"The model leaves out the columns {', '.join(column_names)}. To use some, add {example}."
    if table_names := sorted(table_names):
        yield f"It reads {match.profile.name}, and leaves out {', '.join(table_names)}."


def _build_summary(match: TableMatch, covariates: Sequence[Covariate], notes: Sequence[str]) -> Result:
    choices = [(role, match.assignment.choices[role.name]) for role in match.layout.roles]
    rows = [
        (role.name, match.profile.name, choice.column.name, choice.reason)
        for role, choice in choices
        if not role.optional or choice.match_level != DEFAULT_MATCH
    ]
    rows += [(COVARIATES_ROLE, match.profile.name, item.description, quote_option("column")) for item in covariates]
    names = ("role", "table", "column", "chosen by")
    return Result({name: [row[index] for row in rows] for index, name in enumerate(names)}, tuple(notes))


def _rewrite_command(text: str, template: ModelTemplate, output_path: Path) -> str:
    """Return the command `text` with the template's file names replaced by those derived from `output_path`."""
    paths = {f"{template.name}.yaml": output_path, "fitted.yaml": get_fitted_path(output_path)}
    return format_command(*(paths.get(word, word) for word in shlex.split(text)))
