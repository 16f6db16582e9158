"""Skeleton overlays that hold each scenario's edited copy of the rows.

The copies of a batch of scenarios share the same tables, partitioned by scenario id, so one inference run evaluates the
whole batch.
"""

import re
from collections.abc import Mapping
from decimal import Decimal

import numpy as np

from prmdb.arrays import IntArray
from prmdb.compiler.query import CompiledQuery
from prmdb.errors import QuestionError
from prmdb.ground.evidence_changes import DO, OBSERVE
from prmdb.ground.row_tables import RowTables
from prmdb.ir.domain_types import build_observed_state, infer_state_type
from prmdb.ir.edits import apply_intervention, retract_evidence
from prmdb.ir.templates import FactorTemplate
from prmdb.scenarios import table
from prmdb.scenarios.line_resolution import accepts_any_number
from prmdb.scenarios.row_graph import CopiedRows
from prmdb.scenarios.table import LineSubject, ScenarioTable, get_subject_template, select_lines_where, split_key
from prmdb.skeleton.classes import ModelClass, ReferenceIntervention, ScenarioOverlay, Skeleton
from prmdb.skeleton.rows import (
    PARTITION_COLUMN,
    ColumnRef,
    ManyToOneJoin,
    Relation,
    build_composite_key_text,
    build_target_exists,
    make_symbol,
    rebase_expression,
    select_from,
)
from prmdb_sql import build
from prmdb_sql.build import SqlExpr, column, literal, template
from prmdb_sql.row_ids import ROW_ID_COLUMN, ROW_TABLE_ALIAS, join_on_row_id
from prmdb_sql.types import infer_value_type, is_numeric

_KEY_COLUMN = "prmdb_key"
# `do` has the lower action code, and overrides `forget`.
_MERGED_LINES_SQL = """
    SELECT scenario, key, min(action) AS action, min(value) AS value, min(value) <> max(value) AS contradicts
    FROM $lines GROUP BY 1, 2"""


def needs_overlay(skeleton: Skeleton, scenarios: ScenarioTable) -> bool:
    """Return whether a line of `scenarios` needs the model compiled again, and not only revisions of its templates.

    An edit at the end of a chain does, because it unrolls generic instances for every later use of the compiled model.
    """
    categories = (table.COLUMN, table.ROW, table.PARAMETER, table.REFERENCE, table.CHAIN_EDIT)
    return any(
        skeleton.database.has_rows(lines) for category in categories for _, lines in scenarios.list_subjects(category)
    )


def build_partial_overlay(
    skeleton: Skeleton, scenarios: ScenarioTable, row_tables: RowTables, copied_rows: CopiedRows
) -> ScenarioOverlay:
    """Return an overlay in which each scenario has an edited copy of only its `copied_rows`."""
    keys_by_relation = {}
    for relation, (scenario_ids, row_indices) in copied_rows.items():
        pairs, row_table = (
            skeleton.database.register_arrays({PARTITION_COLUMN: scenario_ids, ROW_ID_COLUMN: row_indices}),
            row_tables[relation],
        )
        keys_by_relation[relation] = build.select(
            {PARTITION_COLUMN: column(PARTITION_COLUMN), _KEY_COLUMN: build_composite_key_text(row_table.keys)},
            row_table.table,
            ROW_TABLE_ALIAS,
            joins=[join_on_row_id(pairs, "pairs")],
        )
    return _build_overlay(skeleton, scenarios, keys_by_relation, is_partitioned=True)


def build_full_overlay(skeleton: Skeleton, scenarios: ScenarioTable, *scenario_ids: int) -> ScenarioOverlay:
    """Return an overlay in which each of `scenario_ids` has an edited copy of every row.

    With a single scenario the overlay is not partitioned, so its tables have the same columns as the source's.
    """
    relations = [
        skeleton.root_relation,
        *filter(None, (model_class.get_declared_relation() for model_class in skeleton.classes.values())),
    ]
    join = build.join(skeleton.database.register_arrays({PARTITION_COLUMN: np.array(scenario_ids)}), "numbers")
    key_columns = {name: column(name) for name in (PARTITION_COLUMN, _KEY_COLUMN)}
    keys_by_relation = {
        relation: build.select(
            key_columns, select_from(relation, {_KEY_COLUMN: relation.build_key_text()}), joins=[join]
        )
        for relation in relations
    }
    return _build_overlay(skeleton, scenarios, keys_by_relation, is_partitioned=len(scenario_ids) > 1)


def _build_overlay(
    skeleton: Skeleton, scenarios: ScenarioTable, keys_by_relation: Mapping[Relation, SqlExpr], is_partitioned: bool
) -> ScenarioOverlay:
    """Build the overlay from `keys_by_relation`, which selects the (scenario, key) pairs to copy from each relation."""
    parameters = {
        subject.name: lines
        for subject, lines in scenarios.list_subjects(table.PARAMETER)
        if skeleton.database.has_rows(lines)
    }
    root_relation = _materialize_copy(
        skeleton,
        skeleton.root_relation,
        _select_root_rows(skeleton, keys_by_relation[skeleton.root_relation], parameters),
        is_partitioned,
    )
    classes = {}
    for name, model_class in skeleton.classes.items():
        if relation := model_class.get_declared_relation():
            edited_rows = _select_edited_rows(skeleton, scenarios, model_class, relation, keys_by_relation[relation])
            classes[name] = (_materialize_copy(skeleton, relation, edited_rows, is_partitioned), model_class.table)
    interventions = []
    for subject, lines in scenarios.list_subjects(table.REFERENCE):
        relation = classes[skeleton.classes[subject.class_name].get_ancestors()[-1].name.lower()][0]
        line_value = make_symbol(ColumnRef((_build_line_join(relation, lines),), "value"))
        for (key_text,) in skeleton.database.fetch_rows(template("SELECT DISTINCT value FROM $lines", lines=lines)):
            row_filter = build.is_true(build.equal(line_value, literal(key_text)))
            interventions.append(ReferenceIntervention(subject.class_name, subject.name, row_filter, key_text))
    return ScenarioOverlay(root_relation, classes, frozenset(parameters), tuple(interventions))


def _materialize_copy(skeleton: Skeleton, original: Relation, rows: SqlExpr, is_partitioned: bool) -> Relation:
    """Store `rows` in a temporary table, and return a relation over it with the name and key of `original`."""
    temp_table = skeleton.database.create_temp_table(rows)[0]
    types = skeleton.database.get_column_types(build.select({}, temp_table, star=True))
    columns = {name: sql_type for name, sql_type in types.items() if name != PARTITION_COLUMN}
    unpartitioned = build.select({name: column(name) for name in columns}, temp_table)
    return Relation(
        original.name,
        temp_table if is_partitioned else unpartitioned,
        columns,
        original.key,
        original.location,
        is_partitioned,
    )


def _build_join_condition(alias: str, with_key: bool = True) -> SqlExpr:
    """Return the condition that joins table `t` to the lines `alias` on the scenario and, if `with_key`, on the key."""
    conditions = [build.equal(column(PARTITION_COLUMN, "t"), column("scenario", alias))]
    return build.all_of(
        [*conditions, *([build.equal(column(_KEY_COLUMN, "t"), column("key", alias))] if with_key else [])]
    )


def _select_root_rows(skeleton: Skeleton, scenario_keys: SqlExpr, parameters: Mapping[str, SqlExpr]) -> SqlExpr:
    """Select one root row per scenario, with a column for each of `parameters`: the scenario's value or the default."""
    columns, joins = {PARTITION_COLUMN: column(PARTITION_COLUMN), "one": literal(1)}, []
    for index, (name, lines) in enumerate(parameters.items()):
        joins.append(build.join(lines, f"e{index}", _build_join_condition(f"e{index}", with_key=False), "LEFT"))
        value = build.cast(column("value", f"e{index}"), "DOUBLE")
        columns[ScenarioOverlay.get_parameter_column(name)] = build.call(
            "coalesce", value, literal(float(skeleton.model.parameters[name]))
        )
    return build.select(columns, scenario_keys, joins=joins)


def _select_edited_rows(
    skeleton: Skeleton, scenarios: ScenarioTable, model_class: ModelClass, relation: Relation, scenario_keys: SqlExpr
) -> SqlExpr:
    """Select each scenario's rows of `model_class`, with its added rows, removed rows and changed cells applied."""
    cells = {column_name: make_symbol(ColumnRef((), column_name)) for column_name in relation.columns}
    stored_rows = select_from(relation, {_KEY_COLUMN: relation.build_key_text(), **cells})
    joins = [
        build.join(stored_rows, "stored", build.equal(column(_KEY_COLUMN, "t"), column(_KEY_COLUMN, "stored")), "LEFT")
    ]
    values: dict[str, SqlExpr] = {column_name: column(column_name, "stored") for column_name in relation.columns}
    for column_name, key_part in zip(relation.key, split_key(model_class, column(_KEY_COLUMN, "t")), strict=True):
        values[column_name] = build.call(
            "coalesce", values[column_name], build.cast(key_part, relation.columns[column_name])
        )
    for index, (subject, lines) in enumerate(scenarios.list_subjects(table.COLUMN)):
        if skeleton.classes[subject.class_name] is model_class:
            column_name = model_class.columns[subject.name].column
            joins.append(build.join(lines, f"e{index}", _build_join_condition(f"e{index}"), "LEFT"))
            is_blank = skeleton.is_blank_column(relation, ColumnRef((), column_name))
            sql_type = _infer_value_type(skeleton, model_class, relation.columns[column_name], lines, is_blank)
            value = build.cast(column("value", f"e{index}"), sql_type)
            values[column_name] = literal(None) if is_blank else values[column_name]
            values[column_name] = build.case([(build.is_null(column("key", f"e{index}")), values[column_name])], value)
    present_keys = _select_present_keys(skeleton, scenarios, model_class, scenario_keys)
    return build.select({PARTITION_COLUMN: column(PARTITION_COLUMN, "t"), **values}, present_keys, joins=joins)


def _select_present_keys(
    skeleton: Skeleton, scenarios: ScenarioTable, model_class: ModelClass, scenario_keys: SqlExpr
) -> SqlExpr:
    """Select the (scenario, key) pairs of `model_class` after the `add` and `remove` lines.

    A row is added to its class and that class's ancestors, and is removed from the whole class hierarchy.
    """
    keys, key_selects, removals = (
        {PARTITION_COLUMN: column("scenario"), _KEY_COLUMN: column("key")},
        [scenario_keys],
        [],
    )
    for index, (subject, lines) in enumerate(scenarios.list_subjects(table.ROW)):
        edited_class = skeleton.classes[subject.class_name]
        if model_class in edited_class.get_ancestors():
            key_selects.append(build.select(keys, select_lines_where(lines, "action", table.ADD)))
        if edited_class.relation is model_class.relation:
            removal_lines = select_lines_where(lines, "action", table.REMOVE)
            removals.append(build.join(removal_lines, f"r{index}", _build_join_condition(f"r{index}"), "ANTI"))
    return build.select({}, build.union_all(key_selects), star=True, joins=removals, distinct=len(key_selects) > 2)


def _infer_value_type(
    skeleton: Skeleton, model_class: ModelClass, sql_type: str, lines: SqlExpr, is_blank: bool
) -> str:
    """Return the SQL type for the values that `lines` write to a column of type `sql_type`.

    The type is inferred from those values if the column is all NULL (`is_blank`) or accepts any number.
    """
    if not is_blank and not accepts_any_number(model_class, sql_type):
        return sql_type
    rows = skeleton.database.fetch_rows(
        template("SELECT DISTINCT value FROM $lines WHERE value IS NOT NULL", lines=lines)
    )
    texts = [text for (text,) in rows]
    if is_blank and not (texts and all(re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", text) for text in texts)):
        return "BOOLEAN" if texts and {text.lower() for text in texts} <= {"true", "false"} else sql_type
    return infer_value_type(int(number) if number == int(number) else number for number in map(Decimal, texts))


def _build_line_join(relation: Relation, lines: SqlExpr) -> ManyToOneJoin:
    """Return the join from a row of `relation` to the line about it in its own scenario, if there is one."""
    columns = {PARTITION_COLUMN: column("scenario"), **{name: column(name) for name in ("key", "action", "value")}}
    types = {"key": "VARCHAR", "action": "INTEGER", "value": "VARCHAR"}
    line_relation = Relation(
        "scenarios", build.select(columns, lines), types, ("key",), is_partitioned=relation.is_partitioned
    )
    return ManyToOneJoin(
        "scenario",
        relation,
        line_relation,
        (relation.build_key_text(),),
        line_relation.build_key_columns(),
        is_partial=True,
    )


def build_has_line_predicate(relation: Relation, lines: SqlExpr) -> SqlExpr:
    """Return a predicate on `relation` that is true where one of `lines` refers to the row in its own scenario."""
    return build_target_exists((_build_line_join(relation, lines),))


def apply_scenario_evidence(query: CompiledQuery, scenarios: ScenarioTable) -> CompiledQuery:
    """Return `query` with the `observe`, `forget` and `do` lines. Its skeleton must have the rows of `scenarios`."""
    _check_subclass_membership(query.skeleton, scenarios)
    for subject, lines in scenarios.list_subjects(table.CHAIN_EDIT):
        query = _apply_chain_edits(query, subject, lines)
    for subject, lines in scenarios.list_subjects(table.EVIDENCE):
        factor_template = get_subject_template(query, subject)
        join_path = (_build_line_join(factor_template.relation, lines),)
        action, text = make_symbol(ColumnRef(join_path, "action")), make_symbol(ColumnRef(join_path, "value"))
        value = _cast_to_state(query.skeleton, factor_template, text)
        observed_value = build.case(
            [(build.equal(action, literal(OBSERVE)), text if factor_template.declared_states else value)]
        )
        stored_state = factor_template.observed_value and _build_stored_state(query, factor_template)
        revisions = [
            factor_template.replace(
                observed_value=build.case([(build_target_exists(join_path), observed_value)], stored_state)
            )
        ]
        is_intervened = build.equal(action, literal(DO))
        step = None if subject.chain else query.skeleton.classes[subject.class_name].references.get(subject.name)
        if step and step.slot and (key_evidence := query.compiled_model.compiler.stored_keys.evidence.get(step.slot)):
            revisions += [
                retract_evidence(query.get_template(template), rebase_expression(to_owner, is_intervened))
                for template, to_owner in key_evidence.items()
            ]
        elif query.skeleton.database.has_rows(select_lines_where(lines, "action", DO)):
            revisions = [apply_intervention(revisions[0], is_intervened, value)]
        query = query.replace_templates(revisions)
        # Pruning finds the observations of attributes by itself, but a chain's template is not an attribute.
        query.evidence += (revisions[0],) if subject.chain else ()
    return query


def _cast_to_state(skeleton: Skeleton, factor_template: FactorTemplate, text: SqlExpr) -> SqlExpr:
    sql_type = infer_state_type(skeleton, factor_template)
    return build.cast(text, "DOUBLE" if is_numeric(sql_type) and not factor_template.declared_states else sql_type)


def _apply_chain_edits(query: CompiledQuery, subject: LineSubject, lines: SqlExpr) -> CompiledQuery:
    """Return `query` with the `do` and `forget` `lines` applied to the attribute at the end of `subject.chain`.

    Raises:
        QuestionError: If the chain ends at no instance, or two lines set one instance to different values.
    """
    skeleton, relation = query.skeleton, subject.get_relation(query.skeleton)
    if not skeleton.database.has_rows(lines):
        return query
    line_path = (_build_line_join(relation, lines),)
    is_unresolved = build_target_exists(line_path)
    for parent, path_filter in query.resolve_chain_variables(subject.chain, is_unresolved):
        end_relation = parent.template.relation
        is_resolved = build.is_true(build.all_of([path_filter or literal(True), build_target_exists(parent.chain)]))
        is_unresolved = build.all_of([is_unresolved, build.not_(is_resolved)])
        line_columns = {name: make_symbol(ColumnRef(line_path, name)) for name in ("action", "value")}
        line_columns["scenario"] = make_symbol(ColumnRef(line_path, PARTITION_COLUMN))
        moved_lines = select_from(
            relation,
            {**line_columns, "key": end_relation.build_key_text(parent.chain)},
            build.all_of([build_target_exists(line_path), is_resolved]),
        )
        end_lines = skeleton.database.materialize_query(template(_MERGED_LINES_SQL, lines=moved_lines))
        if skeleton.database.has_rows(template("SELECT * FROM $lines WHERE contradicts", lines=end_lines)):
            raise QuestionError(subject.chain, "two lines set one instance to different values", "keep one of them")
        end_path = (_build_line_join(end_relation, end_lines),)
        action, text = make_symbol(ColumnRef(end_path, "action")), make_symbol(ColumnRef(end_path, "value"))
        revision = retract_evidence(query.get_template(parent.template), build_target_exists(end_path))
        value = _cast_to_state(skeleton, revision, text)
        query = query.replace_templates([apply_intervention(revision, build.equal(action, literal(DO)), value)])
    if skeleton.has_row(relation, is_unresolved):
        raise QuestionError(subject.chain, "a reference in the chain is NULL", "name a row on which it is not")
    return query


def _build_stored_state(query: CompiledQuery, factor_template: FactorTemplate) -> SqlExpr:
    """Return an expression for the stored observation of `factor_template`.

    Declared states are cast to text, so that an edited cell that is not a valid state is kept for the data checks to
    report.
    """
    assert factor_template.observed_value
    state = build_observed_state(query.skeleton, factor_template)
    texts = (build.cast(expression, "VARCHAR") for expression in (state, factor_template.observed_value))
    return build.call("coalesce", *texts) if factor_template.declared_states else state


def _check_subclass_membership(skeleton: Skeleton, scenarios: ScenarioTable) -> None:
    """Raise `QuestionError` if a line names a subclass that its row does not belong to.

    Membership is known only after the edits are applied. Without this check, such a line would be silently ignored.
    """
    for category in (table.ROW, table.COLUMN, table.EVIDENCE, table.ASKED, table.CHAIN_EDIT, table.REFERENCE):
        for subject, lines in scenarios.list_subjects(category):
            if not (model_class := skeleton.classes.get(subject.class_name)) or not model_class.superclass:
                continue
            is_non_member = build.all_of(
                [build_has_line_predicate(model_class.relation, lines), build.not_(model_class.build_membership())]
            )
            for (key,) in skeleton.database.fetch_rows(
                select_from(
                    model_class.relation, {"key": model_class.relation.build_key_text()}, is_non_member, limit=1
                )
            ):
                fix = f"name the class that it is in, or give it the columns that make it a {model_class.name}"
                raise QuestionError(f"{model_class.relation.name}[{key}]", f"it is not a {model_class.name}", fix)


def fetch_row_scenario_ids(row_tables: RowTables, relation: Relation) -> IntArray:
    """Return the scenario id of each row of the partitioned `relation`."""
    row_table = row_tables[relation]
    return np.asarray(
        row_table.fetch_values(row_table.get_column(make_symbol(ColumnRef((), PARTITION_COLUMN)))), np.int64
    )
