"""The row-level dependency graph, and cycle detection in it.

Templates may be cyclic as long as their ground variables are not.
"""

from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np

from prmdb.arrays import IntArray, compute_offsets, concat_ints, find_shortest_cycle
from prmdb.errors import DataError
from prmdb.ground.row_tables import RowTables, format_variable_name
from prmdb.ir.templates import AggregateCpd, FactorTemplate
from prmdb.skeleton.rows import JoinPath


class RowEdges(NamedTuple):
    """Edges from the variables of `parent` on `parent_rows` to those of one child template on `child_rows`.

    `chain` is the join path from child to parent. It is None for the edges from the terms of an aggregate.
    """

    parent: FactorTemplate
    parent_rows: IntArray
    child_rows: IntArray
    chain: JoinPath | None


def iter_row_edges(
    row_tables: RowTables, template: FactorTemplate, parents: Container[FactorTemplate]
) -> Iterator[RowEdges]:
    """Yield the edges into the variables of `template`, from its terms and from its parents among `parents`."""
    if isinstance(cpd := template.cpd, AggregateCpd):
        owner_rows = row_tables.resolve_target_rows(cpd.join.source, (cpd.join,))
        yield RowEdges(cpd.term, np.flatnonzero(owner_rows >= 0), owner_rows[owner_rows >= 0], None)
    for parent in template.parent_filters:
        if parent.template in parents:
            rows = row_tables.resolve_parent_rows(template, parent)
            yield RowEdges(parent.template, rows[rows >= 0], np.flatnonzero(rows >= 0), parent.chain)


def check_acyclic(row_tables: RowTables, templates: list[FactorTemplate]) -> None:
    """Raise `DataError`, listing a shortest cycle, if a ground variable of `templates` depends on itself."""
    offsets = compute_offsets(np.array([row_tables[template.relation].row_count for template in templates]))
    offset_by_template = dict(zip(templates, offsets, strict=False))
    children, parents = [], []
    for template in templates:
        for edges in iter_row_edges(row_tables, template, offset_by_template):
            children.append(offset_by_template[template] + edges.child_rows)
            parents.append(offset_by_template[edges.parent] + edges.parent_rows)
    if cycle := find_shortest_cycle(concat_ints(*children), concat_ints(*parents), int(offsets[-1])):
        steps = [(templates[np.searchsorted(offsets, vertex, "right") - 1], vertex) for vertex in cycle]
        steps = [step for step in steps if step[0].attribute] or steps
        names = [
            format_variable_name(row_tables, template, vertex - offset_by_template[template])
            for template, vertex in steps[:12]
        ]
        path = " → ".join([*names, *([f"… ({len(steps):,} in all)"] if steps[12:] else []), names[0]])
        problem = f"there is a cycle, in which each depends on the next: {path}"
        raise DataError(
            steps[0][0].location, problem, "remove one of these dependencies, or correct a key in these rows"
        )
