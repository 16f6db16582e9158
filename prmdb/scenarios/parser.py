"""Parsing of a scenario table, and its validation in SQL against the model and the data."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sqlglot import exp

from prmdb.arrays import BoolArray
from prmdb.compiler.query import CompiledQuery
from prmdb.errors import QuestionError, format_list
from prmdb.ground.evidence_changes import DO, OBSERVE
from prmdb.scenarios.line_errors import LineErrorCollector
from prmdb.scenarios.line_resolution import LineResolver
from prmdb.scenarios.loader import load_scenario_lines
from prmdb.scenarios.null_checks import generate_null_notes
from prmdb.scenarios.policies import PolicyMatches
from prmdb.scenarios.table import ACTIONS, ADD, ASK, REMOVE, ROW, SET, ScenarioTable, select_lines_where, split_key
from prmdb.skeleton.classes import ModelClass
from prmdb.skeleton.rows import build_composite_key_text, select_from
from prmdb_sql import build
from prmdb_sql.build import SqlExpr, column, literal, template

# A table with swapped columns has a different error in every row, so the number reported is capped.
_MAX_ERRORS = 10

_SCENARIO_IDS_SQL = """
    SELECT scenario, row_number() OVER (ORDER BY min(line)) - 1 AS number
    FROM $raw WHERE scenario IS NOT NULL GROUP BY 1"""

_GROUPED_LINES_SQL = """
    SELECT line, number AS scenario, coalesce(lower(action), 'observe') AS action, class, key, attribute, value,
        dense_rank() OVER (ORDER BY lower(action), lower(class), lower(attribute)) AS sort, "where",
        CASE WHEN "where" IS NOT NULL THEN CAST(dense_rank() OVER (ORDER BY lower(class), "where") AS INTEGER) END
            AS policy
    FROM $raw JOIN $numbers USING (scenario)"""

_LINE_GROUPS_SQL = """
    SELECT sort, min(line), arg_min(scenario, line), min(action),
        coalesce(arg_min(class, line), ''), coalesce(arg_min(attribute, line), '')
    FROM $lines GROUP BY 1 ORDER BY 2"""

# Only a line with a key can name an unknown row, and only its own scenario's lines affect whether it does.
_KEYED_SCENARIO_LINES_SQL = "SELECT * FROM $lines WHERE scenario IN (SELECT scenario FROM $lines WHERE NOT is_policy)"

# A policy does not apply to the rows that its scenario removes.
_APPLICABLE_LINES_SQL = """
    SELECT * FROM $lines ANTI JOIN (SELECT scenario, hierarchy, key FROM $lines WHERE action = $remove) AS removed
    ON lines.is_policy AND lines.action <> $remove AND lines.scenario = removed.scenario
        AND lines.hierarchy = removed.hierarchy AND lines.key = removed.key"""

# The rows of one policy are distinct, so a subject's lines can conflict only if they come from several input rows.
_OVERLAPPING_SUBJECTS_SQL = "SELECT scenario, subject FROM $lines GROUP BY 1, 2 HAVING min(line) < max(line)"
_OVERLAPPING_LINES_SQL = "SELECT * FROM $lines SEMI JOIN $subjects USING (scenario, subject)"
_DISJOINT_LINES_SQL = """
    SELECT scenario, subject, key, line, action, value, false AS contradicts
    FROM $lines ANTI JOIN $subjects USING (scenario, subject)"""

_NAMED_ROWS_SQL = "SELECT * FROM $rows WHERE known IN (SELECT key FROM $lines)"

_KEY_STATUS_SQL = """
    SELECT *, $has_parts AS has_parts FROM (
        SELECT line, scenario, kind, key, known, is_member, action = $remove AS removes,
            action NOT IN ($set, $remove) AND bool_or(action = $set) OVER (PARTITION BY scenario, key) AS may_join,
            bool_or(action = $add) OVER (PARTITION BY scenario, key) AS is_added,
            bool_or(action = $remove) OVER (PARTITION BY scenario, key) AS is_removed
        FROM $lines LEFT JOIN $rows ON key = known WHERE $family
    ) WHERE kind = $name"""

_CELL_WRITES_SQL = """
    SELECT line, scenario, value, first(value) OVER (PARTITION BY scenario, subject, key ORDER BY line) AS earlier
    FROM $lines WHERE action IN ($set, $add)"""

# `do` overrides `observe`, and both override `forget`.
_DEDUPLICATED_LINES_SQL = """
    SELECT scenario, subject, key, line, action, value, contradicts FROM (
        SELECT scenario, subject, key, action, min(line) AS line, min(value) AS value,
            coalesce(min(value) <> max(value), false) AS contradicts
        FROM $lines GROUP BY 1, 2, 3, 4
    ) QUALIFY row_number() OVER (PARTITION BY scenario, subject, key ORDER BY action = $do DESC, action) = 1"""


def read_scenarios(query: CompiledQuery, scenario_input: Any) -> ScenarioTable:
    """Read and validate the scenarios in `scenario_input`: a frame, a path, a table name or a SELECT.

    An invalid line raises an error that names its row and its scenario.
    """
    database = query.skeleton.database
    raw_lines, location = load_scenario_lines(query.skeleton, scenario_input)
    scenario_ids = database.create_temp_table(template(_SCENARIO_IDS_SQL, raw=raw_lines))[0]
    scenario_names = database.fetch_arrays(
        template("SELECT scenario FROM $numbers ORDER BY number", numbers=scenario_ids)
    )["scenario"]
    errors = LineErrorCollector(database, location, scenario_names)
    has_no_scenario = template(
        'scenario IS NULL AND coalesce(action, class, key, "where", attribute, value) IS NOT NULL'
    )
    errors.report_invalid_lines(
        raw_lines, has_no_scenario, ["it names no scenario"], "give every row the name of its scenario"
    )
    grouped_lines = database.materialize_query(template(_GROUPED_LINES_SQL, raw=raw_lines, numbers=scenario_ids))
    resolver = _resolve_line_groups(query, grouped_lines, errors)
    errors.raise_if_any()
    if not len(scenario_names):
        raise QuestionError(location, "there are no scenarios in it", "give it a row for each change")

    lines: SqlExpr = database.materialize_query(build.union_all(resolver.selects))
    if any(subject.category == ROW for subject in resolver.subject_ids):
        lines = database.materialize_query(template(_APPLICABLE_LINES_SQL, lines=lines, remove=literal(REMOVE)))
    for (class_name,) in database.fetch_rows(
        template("SELECT DISTINCT kind FROM $lines WHERE kind <> '' AND NOT is_policy ORDER BY 1", lines=lines)
    ):
        _check_keys(query, query.skeleton.classes[class_name], template(_KEYED_SCENARIO_LINES_SQL, lines=lines), errors)
    overlapping_subjects = database.materialize_query(template(_OVERLAPPING_SUBJECTS_SQL, lines=lines))
    overlapping_lines = template(_OVERLAPPING_LINES_SQL, lines=lines, subjects=overlapping_subjects)
    errors.report_invalid_lines(
        template(_CELL_WRITES_SQL, lines=overlapping_lines, set=literal(SET), add=literal(ADD)),
        template("value IS DISTINCT FROM earlier"),
        ["the same scenario has already set this to ", template("coalesce(earlier, 'NULL')")],
        "keep one of the two lines",
    )
    errors.raise_if_any()
    unique_selects = [
        template(_DEDUPLICATED_LINES_SQL, lines=overlapping_lines, do=literal(DO)),
        template(_DISJOINT_LINES_SQL, lines=lines, subjects=overlapping_subjects),
    ]
    scenarios = _build_scenario_table(database.materialize_query(build.union_all(unique_selects)), resolver, errors)
    notes = (*_generate_unmatched_note(grouped_lines, lines, errors), *generate_null_notes(query.skeleton, scenarios))
    return scenarios._replace(notes=notes)


def _generate_unmatched_note(input_lines: SqlExpr, lines: SqlExpr, errors: LineErrorCollector) -> Iterator[str]:
    """Yield a note that lists the policies among `input_lines` that have no row in `lines`, if there are any."""
    unmatched_sql = "SELECT line FROM $input ANTI JOIN $lines USING (line) WHERE policy IS NOT NULL ORDER BY 1"
    if rows := errors.database.fetch_rows(template(unmatched_sql, input=input_lines, lines=lines)):
        line_numbers = format_list((line_number for (line_number,) in rows), 5)
        yield f"No row passes `where` in {errors.location}, row{'s' if rows[1:] else ''} {line_numbers}."


def _resolve_line_groups(query: CompiledQuery, lines: SqlExpr, errors: LineErrorCollector) -> LineResolver:
    """Resolve each group of `lines` with the same action, class and attribute, stopping after `_MAX_ERRORS` errors."""
    resolver = LineResolver(query, errors, PolicyMatches(query, errors, lines))
    for group_id, line_number, scenario_id, *group_names in errors.database.fetch_rows(
        template(_LINE_GROUPS_SQL, lines=lines)
    ):
        with errors.collect_errors():
            resolver.resolve_group(
                select_lines_where(lines, "sort", group_id),
                errors.format_location(line_number, scenario_id),
                *group_names,
            )
        if len(errors.errors) >= _MAX_ERRORS:
            break
    return resolver


def _check_keys(query: CompiledQuery, model_class: ModelClass, lines: SqlExpr, errors: LineErrorCollector) -> None:
    """Record an error for each line whose key is not a row of `model_class` in its scenario, or cannot be added.

    A row that the scenario edits with `set` is accepted for any subclass, since the edit can change its membership.
    """
    hierarchy_names = [
        literal(class_name)
        for class_name, related_class in query.skeleton.classes.items()
        if related_class.relation is model_class.relation
    ]
    key = column("key")
    rows: SqlExpr = select_from(
        model_class.relation,
        {"known": model_class.relation.build_key_text(), "is_member": model_class.build_membership()},
    )
    if query.skeleton.source.is_remote:
        rows = errors.database.materialize_locally(template(_NAMED_ROWS_SQL, rows=rows, lines=lines))
    key_status_select = template(
        _KEY_STATUS_SQL,
        lines=lines,
        rows=rows,
        family=exp.In(this=column("kind"), expressions=hierarchy_names),
        name=literal(model_class.name.lower()),
        has_parts=build.not_(build.is_null(build_composite_key_text(tuple(split_key(model_class, key))))),
        **{ACTIONS[action]: literal(action) for action in (SET, ADD, REMOVE)},
    )
    key_status = errors.database.create_temp_table(key_status_select)[0]
    is_unknown = template("NOT is_added AND (known IS NULL OR NOT (is_member OR may_join))")
    first_unknown = build.select({"key": key}, key_status, where=is_unknown, order_by=[column("line")], limit=1)
    for (key_text,) in errors.database.fetch_rows(first_unknown):
        errors.report_invalid_lines(
            key_status,
            is_unknown,
            [f"{model_class.name} has no row ", key],
            query.compiled_model.resolver.suggest_key(model_class, key_text),
        )
    is_duplicate, is_malformed = template("is_added AND known IS NOT NULL"), template("is_added AND NOT has_parts")
    errors.report_invalid_lines(
        key_status, is_duplicate, [f"{model_class.relation.name} already has a row ", key], "use `set`, or a new key"
    )
    key_description = format_list(
        f"{column_name} ({model_class.relation.columns[column_name]})" for column_name in model_class.relation.key
    )
    errors.report_invalid_lines(
        key_status, is_malformed, [key, f" is not a valid key of {model_class.name}"], f"give {key_description}"
    )
    uses_removed_row = template("is_removed AND NOT removes")
    errors.report_invalid_lines(
        key_status, uses_removed_row, ["the same scenario removes ", key], "leave out one of the two lines"
    )


def _build_scenario_table(unique_lines: SqlExpr, resolver: LineResolver, errors: LineErrorCollector) -> ScenarioTable:
    """Return the scenario table of `unique_lines`, which has one line for each scenario, subject and key."""
    database, scenario_names = errors.database, errors.scenario_names
    summary = database.fetch_arrays(
        template("SELECT DISTINCT scenario, subject, action, contradicts FROM $own", own=unique_lines)
    )

    def flag_scenarios(mask: Any) -> BoolArray:
        return np.bincount(summary["scenario"][mask], minlength=len(scenario_names)) > 0

    subject_action_codes = summary["subject"].astype(np.int64) * len(ACTIONS) + summary["action"]
    changes_structure = flag_scenarios(
        np.isin(
            subject_action_codes,
            [subject_id * len(ACTIONS) + action for subject_id, action in resolver.structural_changes],
        )
    )
    only_observes = ~flag_scenarios(~np.isin(summary["action"], (OBSERVE, ASK)))
    is_contradictory = flag_scenarios(summary["contradicts"])
    return ScenarioTable(
        errors.location,
        scenario_names,
        unique_lines,
        tuple(resolver.subject_ids),
        is_contradictory,
        changes_structure,
        only_observes,
    )
