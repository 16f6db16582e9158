"""Grounding of many templates with constant tables at once, by array operations over templates and rows."""

import math
from collections.abc import Container, Mapping, Sequence

import numpy as np

from prmdb.budget import check_deadline, require_memory
from prmdb.ground.network import TABLE, GroundNetworkBuilder, VariableBlock
from prmdb.ir.constant_tables import ConstantTable
from prmdb.ir.domains import make_domain
from prmdb.ir.templates import FactorTemplate

# A table as loaded, in log space, and in the network; and an edge's columns, on each row.
_BYTES_PER_CELL, _BYTES_PER_EDGE = 24, 80


def allocate_variable_blocks(
    builder: GroundNetworkBuilder, templates: Sequence[FactorTemplate], row_count: int
) -> list[VariableBlock]:
    """Add a variable over its declared states for each of `templates` on each row, and return their blocks."""
    state_lists = [template.declared_states or () for template in templates]
    # By type too, since True == 1.
    keys = [(states, type(states[0])) for states in state_lists]
    domains = {key: (make_domain(key[0]), np.append(np.arange(len(key[0])), -1)) for key in dict.fromkeys(keys)}
    cardinalities = np.array(list(map(len, state_lists)))
    starts, sizes, variables, observed = np.full((4, len(templates), row_count + 1), -1)
    starts[:, :-1], starts[:, -1], sizes[:, :-1], sizes[:, -1] = 0, cardinalities, cardinalities[:, None], 1
    variables[:, :-1] = builder.add_variable_matrix(templates, row_count, cardinalities)
    return [
        VariableBlock(*domains[key], *arrays)
        for key, *arrays in zip(keys, starts, sizes, variables, observed, strict=True)
    ]


def add_constant_cpds(
    builder: GroundNetworkBuilder,
    variable_blocks: Mapping[FactorTemplate, VariableBlock],
    templates: Sequence[FactorTemplate],
    declared_templates: Container[FactorTemplate],
) -> list[FactorTemplate]:
    """Add the CPTs and edges of those of `templates` whose constant tables are valid, and return the others.

    Args:
        templates: Templates of one relation.
        declared_templates: The templates that have a variable over all their declared states on every row.
    """
    tables = dict.fromkeys(template.constant_table for template in templates)
    byte_count = _BYTES_PER_CELL * sum(math.prod(table.shape) for table in tables if table)
    edge_count = sum(len(template.parent_filters) for template in templates)
    byte_count += _BYTES_PER_EDGE * edge_count * len(variable_blocks[templates[0]].variables)
    require_memory(byte_count, "the plan", f"the tables of {len(templates):,} attributes", "ask about fewer rows")
    offsets: dict[ConstantTable | None, int] = {}
    for table in tables:
        check_deadline("grounding the model")
        if table and table.log_probabilities is not None:
            offsets[table] = builder.tables.append_table(table.log_probabilities)

    children, child_offsets, parents, parent_counts, strides, remaining = [], [], [], [], [], []
    for template in templates:
        table, parent_templates = template.constant_table, [parent.template for parent in template.parent_filters]
        if table and table in offsets and all(map(declared_templates.__contains__, parent_templates)):
            children.append(variable_blocks[template].variables)
            child_offsets.append(offsets[table])
            parents += [variable_blocks[parent].variables for parent in parent_templates]
            parent_counts.append(len(parent_templates))
            strides += table.parent_strides
        else:
            remaining.append(template)
    if children:
        variables = np.array(children)[:, :-1]
        builder.set_cpds(variables, TABLE, np.array(child_offsets)[:, None])
        if parents:
            builder.add_edges(
                variables.repeat(parent_counts, axis=0).ravel(),
                np.array(parents)[:, :-1].ravel(),
                np.repeat(strides, variables.shape[1]),
            )
    return remaining
