"""Mapping of the evidence lines of scenarios to the rows, variables and states of a ground network."""

from typing import Any

import numpy as np
from sqlglot import exp

from prmdb.arrays import BoolArray, IntColumnsBuilder
from prmdb.compiler.query import CompiledQuery
from prmdb.ground.evidence_changes import BASELINE_SCENARIO_ID, DO, FORGET, OBSERVE, EvidenceChanges
from prmdb.ground.grounder import Grounding
from prmdb.ground.row_tables import RowTable
from prmdb.ground.tables import find_domain_indices
from prmdb.ir.domain_types import build_observed_state
from prmdb.ir.domains import build_state_index
from prmdb.ir.edits import retract_evidence
from prmdb.ir.graph import QueryTarget
from prmdb.ir.templates import FactorTemplate
from prmdb.scenarios.table import CHAIN_EDIT, EVIDENCE, ScenarioTable, get_subject_template
from prmdb.skeleton.rows import Relation, build_composite_key_text, select_from
from prmdb_sql import build
from prmdb_sql.build import SqlExpr, column, literal
from prmdb_sql.row_ids import ROW_ID_COLUMN


def build_key_filter(relation: Relation, lines: SqlExpr) -> SqlExpr:
    """Return a predicate on `relation` that is true where the row's key occurs in `lines`."""
    return exp.In(
        this=build.parenthesize(relation.build_key_text()),
        query=build.scalar_subquery(build.select({"key": column("key")}, lines)),
    )


def make_empty_target(template: FactorTemplate) -> QueryTarget:
    """Return a target that selects no rows, but prevents `template` from being pruned from the template graph."""
    return QueryTarget("", template, literal(False))


def list_evidence_targets(query: CompiledQuery, scenarios: ScenarioTable) -> list[QueryTarget]:
    """Return empty targets that keep in the template graph every attribute on which `scenarios` change the evidence."""
    subjects = (subject for subject in scenarios.subjects if subject.category in (EVIDENCE, CHAIN_EDIT))
    return [make_empty_target(get_subject_template(query, subject)) for subject in subjects]


def retract_replaced_observations(
    query: CompiledQuery, scenarios: ScenarioTable
) -> tuple[CompiledQuery, ScenarioTable] | None:
    """Retract the stored observations that `scenarios` replace.

    Returns:
        `query` without those observations, and `scenarios` with them as lines of `BASELINE_SCENARIO_ID`. None if there
        are no such observations.
    """
    database, baseline_lines = query.skeleton.database, []
    for subject, lines in scenarios.list_subjects(EVIDENCE):
        template = get_subject_template(query, subject)
        if template.observed_value is None or template.frequency:
            continue
        is_replaced = build_key_filter(template.relation, lines)
        values = {
            "scenario": literal(BASELINE_SCENARIO_ID),
            "subject": literal(scenarios.subjects.index(subject)),
            "key": template.relation.build_key_text(),
            "line": literal(0),
            "action": literal(OBSERVE),
            "value": build.cast(build_observed_state(query.skeleton, template), "VARCHAR"),
            "contradicts": literal(False),
        }
        is_stored = build.all_of([is_replaced, build.not_(build.is_null(template.observed_value))])
        stored_lines, line_count = database.create_temp_table(select_from(template.relation, values, is_stored))
        if line_count:
            baseline_lines.append(build.select({}, stored_lines, star=True))
            query = query.replace_templates(
                [retract_evidence(template, build_key_filter(template.relation, stored_lines))]
            )
    if not baseline_lines:
        return None
    all_lines = [build.select({}, scenarios.lines, star=True), *baseline_lines]
    return query, scenarios._replace(lines=database.create_temp_table(build.union_all(all_lines))[0])


def fetch_line_rows(
    row_table: RowTable, lines: SqlExpr, extra_columns: dict[str, SqlExpr] | None = None
) -> dict[str, Any]:
    """Return the scenario id, row index and `extra_columns` of each line whose key is in `row_table`.

    The arrays are sorted by scenario id and then by row index.
    """
    is_key_match = build.equal(build_composite_key_text(row_table.keys), column("key", "lines"))
    projections = {"scenario": column("scenario", "lines"), **(extra_columns or {})}
    arrays = row_table.database.fetch_arrays(
        row_table.build_select(projections, joins=[build.join(lines, "lines", is_key_match)])
    )
    order = np.lexsort((arrays[ROW_ID_COLUMN], arrays["scenario"]))
    return {
        name: values[order].astype(float if values.dtype.kind == "f" else np.int64) for name, values in arrays.items()
    }


def compute_evidence_changes(query: CompiledQuery, scenarios: ScenarioTable, grounding: Grounding) -> EvidenceChanges:
    """Map the evidence lines of `scenarios` to variables of `grounding`, which must include `list_evidence_targets`."""
    scenario_count, line_arrays, first_slot = len(scenarios.names), IntColumnsBuilder(), 0
    for subject, lines in scenarios.list_subjects(EVIDENCE):
        template = get_subject_template(query, subject)
        line_arrays.append_batch(**_map_lines_to_variables(grounding, template, lines, first_slot))
        first_slot += grounding.row_tables[template.relation].row_count

    def flag_scenarios(flag_name: str) -> BoolArray:
        return np.isin(np.arange(scenario_count), line_arrays["scenario"][line_arrays[flag_name] > 0])

    needs_regrounding = scenarios.changes_structure | flag_scenarios("unfixes")
    # Contradicting a fixed state is conclusive only if the scenario does not also change what fixes that state.
    is_impossible = scenarios.is_impossible | (flag_scenarios("is_false") & ~needs_regrounding)
    only_observes = scenarios.only_observes & ~needs_regrounding
    line_fields = {f"{name}s": line_arrays[name] for name in ("scenario", "slot", "action", "variable", "state")}
    changes = EvidenceChanges(
        **line_fields, only_observes=only_observes, is_impossible=is_impossible, needs_regrounding=needs_regrounding
    )
    return changes.filter_lines(line_arrays["is_open"] > 0)


def _map_lines_to_variables(
    grounding: Grounding, template: FactorTemplate, lines: SqlExpr, first_slot: int
) -> dict[str, np.ndarray]:
    """Return per-line arrays for the `lines` about `template`.

    Besides the fields of `EvidenceChanges`, there are three flags: `is_open` (the variable is unobserved), `unfixes`
    (the line overrides a stored or fixed state) and `is_false` (it contradicts a state that is fixed but not stored).
    """
    row_table, variable_block = grounding.row_tables[template.relation], grounding.variable_blocks[template]
    extra_columns = {
        "action": column("action", "lines"),
        "state": build_state_index(column("value", "lines"), "VARCHAR", variable_block.states),
        "is_stored": build.not_(build.is_null(row_table.get_column(template.observed_value)))
        if template.observed_value
        else literal(False),
    }
    rows = fetch_line_rows(row_table, lines, extra_columns)
    line_variables, actions, is_stored = (
        variable_block.select_rows(rows[ROW_ID_COLUMN]),
        rows["action"],
        rows["is_stored"] > 0,
    )
    state_indices = find_domain_indices(line_variables, rows["state"]) if len(actions) else actions
    fixed_states = np.append(grounding.network.observed, 0)[line_variables.variables]
    matches_fixed_state = (actions == OBSERVE) & (state_indices == fixed_states)
    return {
        "scenario": rows["scenario"],
        "slot": first_slot + rows[ROW_ID_COLUMN],
        "action": actions,
        "variable": line_variables.variables,
        "state": np.where(actions == FORGET, -1, np.where(state_indices < 0, line_variables.sizes, state_indices)),
        "is_open": fixed_states < 0,
        # A row's frequency is applied when it is grounded, to the observations that it has then.
        "unfixes": (is_stored & ~matches_fixed_state)
        | ((fixed_states >= 0) & (actions == DO))
        | bool(template.frequency),
        "is_false": ~is_stored & (fixed_states >= 0) & (actions == OBSERVE) & ~matches_fixed_state,
    }
