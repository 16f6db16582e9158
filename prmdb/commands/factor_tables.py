"""`infer --factors`: the conditional distribution of each attribute on each row, as a table that plain SQL can join."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from sqlglot import exp

from prmdb.arrays import FloatArray, IntArray, expand_segments
from prmdb.errors import format_list
from prmdb.ground.grounder import Grounding, enumerate_configurations
from prmdb.ir import cpd_evaluation
from prmdb.ir.cpd_evaluation import InvalidCpdError, ParentConfigurations
from prmdb.ir.domains import build_state_lookup, format_state, make_domain
from prmdb.ir.templates import DeterministicCpd, DiscreteDomain, FactorTemplate, ParentRef, StochasticCpd
from prmdb.planner.problem import TemplateProblem, ground_within_limits
from prmdb_sql import build
from prmdb_sql.build import SqlExpr, column
from prmdb_sql.database import Database
from prmdb_sql.result_tables import ResultTable, build_result_table
from prmdb_sql.row_ids import ROW_ID_COLUMN, ROW_TABLE_ALIAS, join_on_row_id


def build_factor_tables(problem: TemplateProblem) -> tuple[list[ResultTable], list[str]]:
    """Return the factor table of each attribute of `problem` that has one, and a note about those that have none."""
    graph = problem.graph
    discrete_templates = tuple(
        template for template in graph.templates if not (template.is_real or template.reads_reals)
    )
    if len(discrete_templates) == len(graph.templates):
        grounding = problem.grounding
    else:
        graph = graph._replace(templates=discrete_templates, targets=())
        grounding = ground_within_limits(graph, problem.settings)
    attributes = [template for template in problem.graph.templates if template.is_attribute and template.attribute]
    has_table = {
        template: template in graph.templates and isinstance(template.cpd, StochasticCpd | DeterministicCpd)
        for template in attributes
    }
    tables = [
        _build_factor_table(grounding, template, graph.fully_observed) for template in attributes if has_table[template]
    ]
    omitted = format_list(template for template in attributes if not has_table[template])
    return tables, [f"There is no factor table of {omitted}: a factor needs finitely many states."] if omitted else []


class _FactorRows(NamedTuple):
    """A `query` with the columns `keys`, `state` and `weight`, and the column that `parents` names for each parent."""

    query: SqlExpr
    keys: list[str]
    parents: dict[ParentRef, str]


def _build_factor_table(
    grounding: Grounding, template: FactorTemplate, fully_observed: frozenset[FactorTemplate]
) -> ResultTable:
    """Build the factor of `template`. That of an `among` with plain weights has each candidate's probability."""
    assert template.attribute
    (model_class, attribute_name), relation = template.attribute, template.relation
    factor = _build_rows_without_selectors(grounding, template, fully_observed)
    values = [(parent.format_path(), column(name, ROW_TABLE_ALIAS)) for parent, name in factor.parents.items()]
    return build_result_table(
        f"{model_class.name}_{attribute_name}_factor",
        [
            (name, column(key, ROW_TABLE_ALIAS), relation.columns[name])
            for name, key in zip(relation.key, factor.keys, strict=True)
        ],
        [*values, (attribute_name, column("state", ROW_TABLE_ALIAS)), ("weight", column("weight", ROW_TABLE_ALIAS))],
        factor.query,
        (),
    )


def _find_selector_parent(template: FactorTemplate) -> ParentRef | None:
    """Return the only parent of a deterministic `template`, if that is a plain selector or a function of one."""
    if not isinstance(template.cpd, DeterministicCpd) or len(template.parent_filters) != 1:
        return None
    (parent,) = template.parent_filters
    if parent.chain or parent.template.is_attribute:
        return None
    return parent if parent.template.is_plain_selector or _find_selector_parent(parent.template) else None


def _build_rows_without_selectors(
    grounding: Grounding, template: FactorTemplate, fully_observed: frozenset[FactorTemplate]
) -> _FactorRows:
    """Return the factor of `template`, with the parent from `_find_selector_parent` summed out."""
    factor = _build_factor_rows(grounding, template, fully_observed)
    if not (parent := _find_selector_parent(template)) or parent not in factor.parents:
        return factor
    source = _build_rows_without_selectors(grounding, parent.template, fully_observed)
    matches = [build.equal(column(key, "t"), column(key, "source")) for key in factor.keys]
    matches.append(build.binary(exp.NullSafeEQ, column(factor.parents[parent], "t"), column("state", "source")))
    columns: dict[str, SqlExpr] = {name: column(name, "t") for name in (*factor.keys, "state")}
    # A row with a stored key has no selector, so its parent is NULL and matches nothing.
    weight = build.template(
        "sum(coalesce(source.weight, CASE WHEN $x IS NULL THEN 1e0 END))", x=column(factor.parents[parent], "t")
    )
    joins = [build.join(source.query, "source", build.all_of(matches), "LEFT")]
    sums = build.select(columns | {"weight": weight}, factor.query, joins=joins, group_by=list(columns.values()))
    query = build.select({}, sums, star=True, where=build.not_(build.is_null(column("weight"))))
    return _FactorRows(query, factor.keys, {})


def _build_factor_rows(
    grounding: Grounding, template: FactorTemplate, fully_observed: frozenset[FactorTemplate]
) -> _FactorRows:
    """Build the rows of `template`, each joined to the cells of the table that it shares with alike rows."""
    relation, row_tables = template.relation, grounding.row_tables
    row_table, rows, database = row_tables[relation], row_tables.get_template_rows(template), row_tables.database
    _, layout, configurations = enumerate_configurations(
        row_tables, grounding.variable_blocks, fully_observed, template, rows, len(template.declared_states or "1")
    )
    domain, indices, states, weights = _evaluate_cells(database, template, configurations)
    arrays = {"table_id": expand_segments(layout.sizes)[0][indices], "state": states, "weight": weights}
    arrays |= {f"s{index}": parent[1][indices] for index, parent in enumerate(configurations.parents.values())}
    joins = [
        join_on_row_id(database.register_arrays({ROW_ID_COLUMN: rows, "table_id": layout.table_ids}), "tables"),
        build.join(
            database.register_arrays(arrays),
            "cells",
            build.equal(column("table_id", "tables"), column("table_id", "cells")),
        ),
    ]
    keys = {f"k{index}": key for index, key in enumerate(row_table.keys)}
    parents = {parent: f"p{index}" for index, parent in enumerate(configurations.parents)}
    columns = keys | dict(zip(parents.values(), _iter_parent_columns(configurations), strict=True))
    columns |= {"state": build_state_lookup(domain, column("state")), "weight": column("weight")}
    return _FactorRows(build.select(columns, row_table.table, ROW_TABLE_ALIAS, joins=joins), list(keys), parents)


def _iter_parent_columns(configurations: ParentConfigurations) -> Iterator[SqlExpr]:
    for index, (domain, _) in enumerate(configurations.parents.values()):
        if domain.sql_type in ("TUPLE", ""):
            labels = tuple(None if value is None else format_state(value) for value in domain.values)
            domain = DiscreteDomain(labels, "VARCHAR")
        yield build_state_lookup(domain, column(f"s{index}"))


def _evaluate_cells(
    database: Database, template: FactorTemplate, configurations: ParentConfigurations
) -> tuple[DiscreteDomain, IntArray, IntArray, FloatArray]:
    """Return the domain of `template`, and the configuration, the state and the weight of each cell of its factor.

    A configuration in which the CPD is invalid has no cell. Inference has shown that it cannot occur.
    """
    is_stochastic, is_valid = isinstance(template.cpd, StochasticCpd), np.ones(configurations.size, bool)
    evaluate = cpd_evaluation.compute_log_probabilities if is_stochastic else cpd_evaluation.evaluate_deterministic_cpd
    try:
        table = evaluate(database, template, configurations)
    except InvalidCpdError as error:
        table, is_valid = error.placeholder_table, ~error.is_invalid
    indices = np.flatnonzero(is_valid)
    if isinstance(table, tuple):
        return table[0], indices, table[1][indices], np.ones(len(indices))
    domain, weights = make_domain(template.declared_states or ()), np.exp(table[indices]).ravel()
    # Rounding removes the error of the logarithm, so that a probability of 0.8 is not 0.7999999999999999.
    weights = np.where(weights > 1e-3, np.round(weights, 15), weights)
    return domain, indices.repeat(len(domain.values)), np.tile(np.arange(len(domain.values)), len(indices)), weights
