"""Resolution of label switching: a canonical order of a hidden attribute's states, if all orders fit equally well.

The states are sorted by the mean state index of the first table that has the attribute as a parent.
"""

from itertools import product

import numpy as np

from prmdb.arrays import FloatArray
from prmdb.ir.templates import FactorTemplate, ParentRef
from prmdb.learning.parameters.marking import find_marked_parents
from prmdb.learning.parameters.problem import LearningProblem, ParameterValues
from prmdb.learning.parameters.tables import LearnedTable
from prmdb.skeleton.rows import find_symbols, get_symbol

# A table, and the indices of its parents that read one attribute.
TableUse = tuple[LearnedTable, list[int]]


def canonicalize_labels(
    learning_problem: LearningProblem, point: ParameterValues, counts: FloatArray
) -> tuple[ParameterValues, FloatArray]:
    """Permute the states of exchangeable hidden attributes in `point` and `counts`.

    Attributes nearer the observations go first, since each one's order depends on that of its children. The counts of
    each table entry are permuted with it, and spread evenly over its cells.
    """
    entries, hidden = point.entries.copy(), learning_problem.find_hidden_templates()
    entry_counts = learning_problem.tables.sum_cells(counts)
    pending = {}
    for table_indices in dict.fromkeys(_get_table_indices(learning_problem, template) for template in hidden):
        templates = [
            template
            for template in learning_problem.cpt_layouts
            if _get_table_indices(learning_problem, template) == table_indices
        ]
        if (
            table_indices
            and all(template in hidden for template in templates)
            and (uses := _find_table_uses(learning_problem, templates))
        ):
            pending[table_indices] = uses
    while pending:
        pending_names = {
            learning_problem.tables.all[table_index].name for table_indices in pending for table_index in table_indices
        }
        resolved_uses = {
            table_indices: [use for use in uses if use[0].name not in pending_names]
            for table_indices, uses in pending.items()
        }
        table_indices = next((candidate for candidate in pending if resolved_uses[candidate]), ())
        if not table_indices:
            break
        tables = [learning_problem.tables.all[table_index] for table_index in table_indices]
        states = tables[0].states
        means = [
            [_compute_mean_state(table, parent_indices[0], state, entries) for state in states]
            for table, parent_indices in resolved_uses[table_indices]
        ]
        order = np.lexsort(np.round(means, 4)[::-1])
        old_state = {new: states[old] for new, old in zip(states, order, strict=True)}
        for table, values in product(tables, (entries, entry_counts)):
            table.get_rows(values)[:] = table.get_rows(values)[:, order]
        for table, parent_indices in pending.pop(table_indices):
            row_indices = {key: row for row, key in enumerate(table.keys)}
            old_keys = (
                tuple(
                    old_state.get(value, value) if index in parent_indices else value for index, value in enumerate(key)
                )
                for key in table.keys
            )
            old_rows = [row_indices[key] for key in old_keys]
            for values in (entries, entry_counts):
                table.get_rows(values)[:] = table.get_rows(values)[old_rows]
    counts, cell_entries = counts.copy(), learning_problem.tables.entries
    counts[learning_problem.tables.cell_indices] = entry_counts[cell_entries] / np.bincount(cell_entries)[cell_entries]
    return point._replace(entries=entries), counts


def _get_table_indices(learning_problem: LearningProblem, template: FactorTemplate) -> tuple[int, ...]:
    """Return the indices of the tables that define the CPD of `template`, or none unless they cover all its rows."""
    is_table_row = learning_problem.tables.is_table_row.get(template)
    marks = (
        find_marked_parents(template.get_expressions()[0]) if is_table_row is not None and is_table_row.all() else ()
    )
    return tuple(sorted({mark.table - 1 for mark in marks}))


def _find_table_uses(learning_problem: LearningProblem, templates: list[FactorTemplate]) -> list[TableUse]:
    """Return the tables that read `templates`.

    The result is empty if the model distinguishes their states: by a `p`, or by any use other than as a table's parent.
    """
    tables, uses = learning_problem.tables.all, dict[int, set[int]]()
    if any(tables[table_index].attribute.cases for table_index in _get_table_indices(learning_problem, templates[0])):
        return []
    for child in learning_problem.grounding.variable_blocks:
        if not set(child.get_parent_templates()) & set(templates):
            continue
        if not _get_table_indices(learning_problem, child):
            return []
        for mark, expression in find_marked_parents(child.get_expressions()[0]).items():
            if any(parent.template in templates for parent in find_symbols(expression, ParentRef)):
                if not isinstance(get_symbol(expression), ParentRef) or tables[mark.table - 1].attribute.cases:
                    return []
                uses.setdefault(mark.table - 1, set()).add(mark.parent)
    return [(tables[table_index], sorted(parent_indices)) for table_index, parent_indices in sorted(uses.items())]


def _compute_mean_state(table: LearnedTable, parent_index: int, state: object, entries: np.ndarray) -> float:
    rows = np.exp(table.get_rows(entries)[[key[parent_index] == state for key in table.keys]])
    return float((rows @ np.arange(len(table.states))).sum() / max(len(rows), 1))
