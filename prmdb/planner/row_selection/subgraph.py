"""Restriction of a large template graph to the query subgraph.

The evidence on all other rows is summarized as messages by a hierarchical plan.
"""

import math
from collections.abc import Callable

from sqlglot import exp

from prmdb.engines.base import Unsupported
from prmdb.engines.hierarchical.executor import HierarchicalExecutor
from prmdb.engines.hierarchical.factors import HierarchicalFactors
from prmdb.engines.hierarchical.plan import Message, build_hierarchical_plan
from prmdb.ir.domains import build_state_index
from prmdb.ir.graph import TemplateGraph
from prmdb.ir.templates import (
    CHILD_STATE,
    UNNORMALIZED,
    AggregateCpd,
    DiscreteDomain,
    FactorTemplate,
    StochasticCpd,
    find_ancestors,
)
from prmdb.planner.row_selection.neighborhood import build_neighborhood_filters
from prmdb.skeleton.rows import ColumnRef, ManyToOneJoin, Relation, make_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr


def restrict_to_query_subgraph(graph: TemplateGraph, progress: Callable[[float], None]) -> TemplateGraph:
    """Return a graph with the same posteriors and row filters that select few rows, or `graph` if there is none."""
    if graph.use_all_evidence:
        return graph
    if row_filters := build_neighborhood_filters(graph, graph.get_joins()):
        return graph._replace(row_filters=row_filters)
    # An aggregate needs all its terms in the subgraph. Any other row can contribute through a message.
    row_filters = build_neighborhood_filters(
        graph, [template.cpd.join for template in graph.templates if isinstance(template.cpd, AggregateCpd)]
    )
    if row_filters is None:
        return graph
    parents = {template: template.get_parent_templates() for template in graph.templates}
    evidence_ancestors = find_ancestors(
        parents,
        [template for template in graph.templates if template.observed_value and not template.is_query_evidence],
    )
    evidence_graph = graph._replace(
        templates=tuple(template for template in graph.templates if template in evidence_ancestors), targets=()
    )
    try:
        complement_filters = {
            relation: build.not_(build.is_true(condition)) for relation, condition in row_filters.items()
        }
        engine = HierarchicalExecutor(
            build_hierarchical_plan(evidence_graph),
            HierarchicalFactors(evidence_graph),
            complement_filters,
            materialize=True,
        )
        engine.compute_log_evidence(progress)
    except Unsupported:
        return graph
    evidence_templates = (
        _build_virtual_evidence(engine, message) for message in engine.messages if message.aggregate is None
    )
    return graph._replace(templates=(*graph.templates, *evidence_templates), row_filters=row_filters)


def _build_virtual_evidence(engine: HierarchicalExecutor, message: Message) -> FactorTemplate:
    """Convert `message` to an observed child of its variables, with the message as its likelihood."""
    join, scope = message.join, message.received.variables
    sizes = [len(engine.states[parent.template].values) for parent in scope]
    table = engine.database.create_temp_table(engine.messages[message])[0]
    message_relation = Relation(
        join.source.name, table, {}, tuple(f"k{index}" for index in range(len(join.source_keys)))
    )
    join_path = (
        ManyToOneJoin(
            join.name,
            join.target,
            message_relation,
            join.target_keys,
            message_relation.build_key_columns(),
            is_partial=True,
        ),
    )
    cells = build.array(make_symbol(ColumnRef(join_path, f"m{index}")) for index in range(math.prod(sizes)))
    index_terms = [
        build.binary(
            exp.Mul,
            _build_state_index(make_symbol(parent), engine.states[parent.template]),
            build.literal(math.prod(sizes[index + 1 :])),
        )
        for index, parent in enumerate(scope)
    ]
    cell = build.call("list_extract", cells, build.sum_of([build.literal(1), *index_terms]))

    template = FactorTemplate(
        f"the observations in {join.source.location}", join.target, join.source.location, (False, True)
    )
    exponent = build.case([(CHILD_STATE, build.call("coalesce", cell, build.literal(0)))], build.literal(0))
    template.cpd = StochasticCpd(build.literal(1.0), build.literal(UNNORMALIZED), exponent)
    template.parent_filters, template.observed_value = dict.fromkeys(scope), build.literal(True)
    return template.freeze()


def _build_state_index(value: SqlExpr, states: DiscreteDomain) -> SqlExpr:
    """Build the SQL index of `value` in `states`. An absent parent does not affect the message, so it may take any
    index.
    """
    null_index = states.values.index(None) if None in states.values else 0
    return build.case(
        [(build.is_null(value), build.literal(null_index))], build_state_index(value, states.sql_type, states)
    )
