"""Grounding of a template graph that has real-valued variables. It is the only step that runs SQL on the rows."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple, assert_never

import numpy as np

from prmdb.arrays import FloatArray, compute_offsets
from prmdb.budget import check_deadline
from prmdb.density.expressions import NULL, ONE, ZERO, Expression, apply_operator
from prmdb.errors import translate_sql_errors
from prmdb.ground.continuous.network import (
    CONSTANT,
    Block,
    Case,
    ContinuousNetwork,
    UnsupportedModelError,
    is_number_type,
)
from prmdb.ground.continuous.sql_functions import build_not_distinct
from prmdb.ground.continuous.translation import ExpressionTranslator, Guards
from prmdb.ground.continuous.value_types import EVALUATION_FIX, ValueTypes
from prmdb.ground.dependency_graph import check_acyclic
from prmdb.ground.row_tables import RowTable, RowTables
from prmdb.ir.cpd_evaluation import check_state_type, scatter_column, substitute_symbols
from prmdb.ir.domains import INVALID_STATE, UNOBSERVED, build_state_index, build_state_literal
from prmdb.ir.graph import TemplateGraph
from prmdb.ir.templates import (
    AggregateCpd,
    ChildState,
    DeterministicCpd,
    FactorTemplate,
    InterfaceCpd,
    ParametricCase,
    ParametricCpd,
    StochasticCpd,
    sort_topologically,
)
from prmdb.skeleton.rows import get_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.row_ids import ROW_ID_COLUMN


class _TranslatedCpd(NamedTuple):
    cases: tuple[Case, ...]
    translator: ExpressionTranslator


def ground_continuous(graph: TemplateGraph) -> ContinuousNetwork:
    """Ground the templates of `graph`, whose data checks must have passed.

    Raises:
        UnsupportedModelError: A CPD has no translation to arithmetic on floats.
    """
    types, templates = ValueTypes(graph), (*graph.templates, *graph.inputs)
    cpds = {template: _translate_cpd(template, types) for template in graph.templates}
    plain_values = {
        template: [
            *(cpds[template].translator.columns if template in cpds else ()),
            *filter(None, [template.frequency]),
        ]
        for template in templates
    }
    expressions = [
        (template.relation, expression)
        for template in templates
        for expression in (
            *plain_values[template],
            template.observed_value,
            template.row_filter,
            *(template.parent_filters.values() if template in cpds else ()),
        )
    ]
    expressions += [(target.template.relation, target.row_filter) for target in graph.targets]
    row_tables = RowTables(graph.skeleton.database, graph.get_joins(), expressions, graph.row_filters)
    for component, is_cycle in sort_topologically(list(graph.templates)):
        if is_cycle:
            check_acyclic(row_tables, component)

    row_counts = np.array([row_tables[template.relation].row_count for template in templates], np.int64)
    offsets = dict(zip(templates, compute_offsets(row_counts).tolist(), strict=False))
    is_present, observed = np.zeros(row_counts.sum() + 1, bool), np.full(row_counts.sum() + 1, np.nan)
    blocks = {}
    for template in templates:
        check_deadline("grounding the model")
        row_table, states = row_tables[template.relation], types.get_states(template)
        state_values = types.encode_values(states.values, states.sql_type) if states else np.zeros(0)
        block = Block(
            template, offsets[template], row_table.row_count, types.get_template_type(template), states, state_values
        )
        is_present[block.variable_slice] = row_table.evaluate_predicate(template.row_filter)
        columns = _fetch_floats(row_table, plain_values[template], types, template)
        if template.frequency:
            block = block._replace(weights=columns.pop())
        if template.observed_value:
            observed[block.variable_slice] = _fetch_observations(row_table, block, template.observed_value, types)
        if template in cpds:
            block = block._replace(failures=tuple(cpds[template].translator.failures))
            block = _link_block(
                block._replace(is_input=False, cases=cpds[template].cases, columns=tuple(columns)), row_tables, offsets
            )
        blocks[template] = block
    observed[~is_present] = np.nan
    translators = [cpd.translator for cpd in cpds.values()]
    return ContinuousNetwork(
        row_tables,
        blocks,
        is_present,
        observed,
        {name: value for translator in translators for name, value in translator.parameters.items()},
        frozenset(name for translator in translators for name in translator.fixed_parameters),
        tuple(types.text_codes),
    )


def _link_block(block: Block, row_tables: RowTables, offsets: dict[FactorTemplate, int]) -> Block:
    """Return `block` with the ids of its parents, or with the owner of each of its terms."""
    template = block.template
    if isinstance(cpd := template.cpd, AggregateCpd):
        return block._replace(owner_rows=row_tables.resolve_target_rows(cpd.join.source, (cpd.join,)))
    parent_rows = {parent: row_tables.resolve_parent_rows(template, parent) for parent in template.parent_filters}
    return block._replace(
        parents=tuple(np.where(rows < 0, -1, offsets[parent.template] + rows) for parent, rows in parent_rows.items())
    )


def _translate_cpd(template: FactorTemplate, types: ValueTypes) -> _TranslatedCpd:
    translator = ExpressionTranslator(template, types)
    guards = (build.is_true(template.row_filter),) if template.row_filter else ()
    match cpd := template.cpd:
        case AggregateCpd():
            cases: tuple[Case, ...] = ()
        case DeterministicCpd():
            cases = (Case(ONE, CONSTANT, (_translate_value(translator, cpd, guards),)),)
        case ParametricCpd():
            cases = translate_cases(translator, cpd.cases, guards)
        case StochasticCpd():
            cases = translate_cases(translator, cpd.get_cases(), guards)
        case InterfaceCpd():
            problem = f"{template} belongs to a generic instance that is solved as a table, and it is linked to a real"
            raise UnsupportedModelError(template.location, problem, "list the instance as a row of its class")
        case _:
            assert_never(cpd)
    return _TranslatedCpd(cases, translator)


def _translate_value(translator: ExpressionTranslator, cpd: DeterministicCpd, guards: Guards) -> Expression:
    """Return the value of `cpd`. That of a tuple is the code of its state."""
    template, types = translator.template, translator.types
    if not cpd.components[1:]:
        check_state_type(template, types.infer_type(template, cpd.components[0]))
        return translator.translate(cpd.components[0], guards)
    states = types.get_states(template)
    assert states
    parts = [
        (translator.translate(component), types.get_template_type(get_symbol(component).template))
        for component in cpd.components
    ]
    result = NULL
    for state, code in zip(states.values, types.encode_values(states.values, states.sql_type), strict=True):
        is_state = ONE
        for (part, sql_type), value in zip(parts, state, strict=True):
            is_state = apply_operator(
                "and", is_state, build_not_distinct(part, types.encode_values([value], sql_type)[0])
            )
        result = apply_operator("where", is_state, code, result)
    return result


def translate_cases(
    translator: ExpressionTranslator, cases: Sequence[ParametricCase], guards: Guards
) -> tuple[Case, ...]:
    template, translated = translator.template, []
    with ExitStack() as stack:
        for sql_condition, family, arguments in cases:
            condition, case_guards = ONE, guards
            if sql_condition:
                condition, case_guards, guards = translator.translate_condition(sql_condition, guards)
            if condition is ZERO or condition is NULL:
                continue
            if family == "weights":
                weight, normalization, exponent = arguments
                states = translator.types.get_states(template)
                assert states
                literals = [{ChildState(): build_state_literal(state, states.sql_type)} for state in states.values]
                state_parts = (substitute_symbols(part, literal) for literal in literals for part in (weight, exponent))
                arguments = (normalization, *state_parts)
            elif family == "state_weights":
                family = "weights"
            for argument in arguments:
                translator.types.infer_type(template, argument)
            values = tuple(translator.translate_branch(condition, argument, case_guards) for argument in arguments)
            translated.append(Case(condition, family, values))
            if condition is ONE:
                break
            stack.enter_context(translator.enter_branch(condition, is_taken=False))
    return tuple(translated)


def _fetch_floats(
    row_table: RowTable, expressions: Sequence[SqlExpr], types: ValueTypes, template: FactorTemplate
) -> list[FloatArray]:
    """Return the encoded value of each of `expressions` on each row, in one statement."""
    if not expressions:
        return []
    columns = {f"v{index}": row_table.get_column(expression) for index, expression in enumerate(expressions)}
    with translate_sql_errors(template.location, EVALUATION_FIX, template.error_type):
        sql_types = row_table.database.get_column_types(row_table.build_select(columns))
        casts = {
            name: build.cast(column, "DOUBLE" if is_number_type(sql_types[name]) else "VARCHAR")
            for name, column in columns.items()
        }
        arrays = row_table.database.fetch_arrays(row_table.build_select(casts))
    floats = []
    for name in columns:
        is_number, values = is_number_type(sql_types[name]), arrays[name]
        encoded = np.ma.filled(values, np.nan) if is_number else types.encode_values(values.tolist(), "VARCHAR")
        floats.append(scatter_column(arrays[ROW_ID_COLUMN], encoded))
    return floats


def _fetch_observations(row_table: RowTable, block: Block, observed_value: SqlExpr, types: ValueTypes) -> FloatArray:
    """Return the encoded observation of each row of `block`. One that is not a state is infinite, so impossible."""
    if not block.states:
        return _fetch_floats(row_table, [observed_value], types, block.template)[0]
    sql_type = types.infer_type(block.template, observed_value)
    indices = row_table.fetch_values(build_state_index(row_table.get_column(observed_value), sql_type, block.states))
    values = np.append(block.state_values, [np.nan, np.nan])
    values[INVALID_STATE], values[UNOBSERVED] = np.inf, np.nan
    return values[indices]
