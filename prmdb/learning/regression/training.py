"""Reads the training rows of a compiled regression into arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, FloatArray, IntArray
from prmdb.compiler.inline_tables import build_level_key
from prmdb.compiler.instances import is_uncertain
from prmdb.compiler.regression import BoundRegression
from prmdb.compiler.regression_sql import build_smooth_value
from prmdb.engines.settings import EngineSettings
from prmdb.errors import DataError, ModelError, translate_sql_errors
from prmdb.ground.row_tables import RowTable
from prmdb.ir.cpd_evaluation import scatter_column
from prmdb.ir.graph import TemplateGraph, build_observed_state_index
from prmdb.ir.templates import FactorTemplate, find_ancestors
from prmdb.model.spec import AttributeSpec, format_state
from prmdb.planner.problem import TemplateProblem, ground_within_limits
from prmdb.skeleton.rows import get_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.row_ids import ROW_ID_COLUMN, ROW_TABLE_ALIAS
from prmdb_sql.types import is_datetime, is_nested, is_numeric
lazy from prmdb.ground.continuous.conditioning import condition_network


class Variable(NamedTuple):
    """The values of a regression's variable: floats with NaN for NULL, or the indices of its `levels`."""

    values: np.ndarray
    levels: Sequence[str | None] = ()
    is_date: bool = False


class TrainingRows(NamedTuple):
    """The rows on which a regression applies and its attribute is observed.

    Attributes:
        rows: The row ids.
        is_unknown: For each variable that is not known on all of these rows, the mask of those where it is not.
        unobserved_count: The number of rows on which the regression applies and its attribute is not observed.
        probabilities: If a row id is repeated for each joint value of its unknown variables, that value's probability.
    """

    rows: np.ndarray
    outcomes: np.ndarray
    weights: FloatArray
    variables: Mapping[str, Variable]
    is_unknown: Mapping[str, BoolArray]
    unobserved_count: int
    probabilities: FloatArray | None = None


def fetch_training_rows(
    graph: TemplateGraph, template: FactorTemplate, regression: BoundRegression, settings: EngineSettings
) -> TrainingRows:
    """Return the training rows of `regression`, a part of the CPD of `template`. The data must have been checked."""
    skeleton, location = graph.skeleton, regression.attribute.location
    assert template.observed_value and regression.attribute.regression
    parents = {text: get_symbol(value) for text, value in regression.values.items() if is_uncertain(value)}
    # An intervention removes the parents of its rows.
    filters = (template.row_filter, regression.row_filter, *map(template.parent_filters.get, parents.values()))
    numbers = {
        "applies": build.is_true(build.all_of(filter(None, filters))),
        "outcome": template.observed_value if template.is_real else build_observed_state_index(skeleton, template),
        "weight": template.frequency or build.literal(1.0),
    }
    plain_values, level_keys, date_names = {}, {}, set()
    for index, (text, value) in enumerate(regression.values.items()):
        if text not in parents:
            plain_values[text] = name = f"v{index}"
            if is_nested(sql_type := skeleton.infer_type(template.relation, value)):
                variable_location = regression.attribute.regression.variables[text].location
                raise ModelError(variable_location, f"{text} is a {sql_type}, not one value", "select an element")
            if text in regression.key_texts or not (is_numeric(sql_type) or is_datetime(sql_type)):
                level_keys[name] = build_level_key(value)
            else:
                numbers[name] = build_smooth_value(value, is_datetime(sql_type))
                date_names |= {name} if is_datetime(sql_type) else set()
    with skeleton.database.temp_table_scope(), translate_sql_errors(location, "correct the terms of its `regression`"):
        row_table = RowTable(skeleton.database, template.relation, [*numbers.values(), *level_keys.values()], None)
        arrays, levels = _fetch_columns(row_table, numbers, level_keys)
    outcomes, applies = arrays["outcome"], arrays["applies"].astype(bool)
    is_observed = ~np.isnan(outcomes) if template.is_real else outcomes >= 0
    if not len(rows := np.flatnonzero(applies & is_observed & (arrays["weight"] > 0))):
        raise build_unobserved_error(regression.label, regression.attribute)
    variables = {
        text: Variable(arrays[name][rows], levels.get(name, ()), name in date_names)
        for text, name in plain_values.items()
    }
    is_unknown = dict[str, BoolArray]()
    if parents:
        known_values = _fetch_known_values(graph, [parent.template for parent in parents.values()], settings)
        for text, (states, indices, is_number, is_known) in zip(parents, known_values, strict=True):
            variables[text] = encode_variable(states, indices[rows], is_number and text not in regression.key_texts)
            is_unknown |= {} if is_known[rows].all() else {text: ~is_known[rows]}
    return TrainingRows(
        rows,
        outcomes[rows] if template.is_real else outcomes[rows].astype(np.int64),
        arrays["weight"][rows],
        variables,
        is_unknown,
        int((applies & ~is_observed).sum()),
    )


def build_unobserved_error(label: str, attribute: AttributeSpec) -> DataError:
    problem = f"{label} is observed on no row to which its regression could be fitted"
    return DataError(attribute.location, problem, "store it in a column, or name one with `observed`")


def _fetch_columns(
    row_table: RowTable, numbers: Mapping[str, SqlExpr], level_keys: Mapping[str, SqlExpr]
) -> tuple[dict[str, np.ndarray], dict[str, list[str | None]]]:
    """Return `numbers` as floats and `level_keys` as level indices, by row id; and the levels of the latter."""
    database, joins, levels = row_table.database, [], {}
    columns = {name: build.cast(row_table.get_column(value), "DOUBLE") for name, value in numbers.items()}
    for name, key in level_keys.items():
        distinct_keys = build.select(
            {"key": row_table.get_column(key)}, row_table.table, ROW_TABLE_ALIAS, distinct=True
        )
        codes = {"key": build.column("key"), "code": build.template("row_number() OVER (ORDER BY key) - 1")}
        table = database.materialize_query(build.select(codes, distinct_keys))
        keys = database.fetch_rows(build.select({"key": codes["key"]}, table, order_by=[build.column("code")]))
        levels[name] = [key[1:] if key else None for (key,) in keys]
        joins.append(build.join(table, name, build.equal(row_table.get_column(key), build.column("key", name))))
        columns[name] = build.column("code", name)
    arrays = database.fetch_arrays(row_table.build_select(columns, joins=joins))
    filled = {name: np.ma.filled(arrays[name], np.nan) if name in numbers else arrays[name] for name in columns}
    return {name: scatter_column(arrays[ROW_ID_COLUMN], values) for name, values in filled.items()}, levels


def encode_variable(states: np.ndarray, indices: IntArray, is_smooth: bool) -> Variable:
    """Return the variable whose values are `states[indices]`: floats, or states with None for NULL.

    Its levels are the distinct values, in the order of their first rows.
    """
    if is_smooth:
        return Variable(states.astype(float)[indices])
    used_indices, first_rows = np.unique(indices, return_index=True)
    used_indices, codes = used_indices[np.argsort(first_rows)], dict[Any, int]()
    state_codes = np.zeros(len(states), np.int64)
    state_codes[used_indices] = [codes.setdefault(state, len(codes)) for state in states[used_indices].tolist()]
    return Variable(state_codes[indices], [None if state is None else format_state(state) for state in codes])


def _fetch_known_values(
    graph: TemplateGraph, templates: Sequence[FactorTemplate], settings: EngineSettings
) -> list[tuple[np.ndarray, IntArray, bool, BoolArray]]:
    """Return for each of `templates` its states, each row's state index, whether it is numeric, and its known rows."""
    parents = {template: template.get_parent_templates() for template in graph.templates}
    value_parents = {template: parents[template] for template in parents if not template.cpd.is_random}
    ancestors = find_ancestors(value_parents, templates)
    # Only the observations of the random variables matter here, and not their distributions.
    graph = graph._replace(
        templates=tuple(template for template in value_parents if template in ancestors),
        inputs=tuple(
            template for template in (*graph.templates, *graph.inputs) if template in ancestors.keys() - value_parents
        ),
        targets=(),
    )
    results = []
    if graph.has_reals:
        network = TemplateProblem(graph, settings, is_checked=True, select_rows=False).ground_continuous()
        conditioned = condition_network(network)
        for block in map(network.blocks.__getitem__, templates):
            values, indices = np.unique(conditioned.values[block.variable_slice], return_inverse=True)
            if not (is_number := is_numeric(block.sql_type)):
                labels = network.format_values(block, values)
                values = np.where(np.isnan(values), np.array(None), labels)
            results.append((values, indices, is_number, ~conditioned.is_unknown[block.variable_slice]))
        return results
    grounding = ground_within_limits(graph, settings)
    for template in templates:
        rows = np.arange(grounding.row_tables[template.relation].row_count)
        variables = grounding.variable_blocks[template].restrict_to_evidence().select_rows(rows)
        values = np.array([*variables.states.values, None], object)
        results.append(
            (values, variables.domains[variables.starts], is_numeric(variables.states.sql_type), variables.sizes == 1)
        )
    return results
