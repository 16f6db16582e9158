"""The learned `parents` tables as one flat array of entries, and the ground CPT cells that are tied to each entry."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, FloatArray, IntArray, compute_offsets, compute_unique, concat_ints, factorize_rows
from prmdb.ir import cpd_evaluation
from prmdb.ir.cpd_evaluation import ParentConfigurations, select_configurations
from prmdb.ir.templates import ChildState, DeterministicCpd, DiscreteDomain, FactorTemplate
from prmdb.learning.parameters.marking import (
    ParentMark,
    TableName,
    build_negated_table_number,
    find_marked_parents,
    get_table_attributes,
)
from prmdb.model import spec
from prmdb.skeleton.rows import get_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database

# The value of each parent.
RowKey = tuple[Any, ...]
# For each stochastic template, the offset of its ground tables and their parent configurations.
CptLayouts = Mapping[FactorTemplate, tuple[int, ParentConfigurations]]


class LearnedTable(NamedTuple):
    """A table with a row for each of `keys`, the parent values that the data allows.

    Its entries begin at index `start` of the flat array, and its rows at index `first_row`.
    """

    name: TableName
    attribute: spec.AttributeSpec
    keys: list[RowKey]
    start: int
    first_row: int

    @property
    def states(self) -> tuple[spec.State, ...]:
        return self.attribute.states or ()

    def get_rows(self, entries: Any) -> Any:
        """Return a view of this table's part of `entries`, with a row per key."""
        return entries[self.start : self.start + len(self.keys) * len(self.states)].reshape(-1, len(self.states))


class _TiedRows(NamedTuple):
    """Rows of a ground table: the offset of each, and the index of its key in `keys`."""

    starts: IntArray
    keys: list[RowKey]
    key_indices: IntArray


class LearnedTables:
    """All the learned tables of a model.

    Cell `cell_indices[i]` of the ground tables is tied to entry `entries[i]`. `is_table_row` has, by template, which
    parent configurations a learned table covers.
    """

    def __init__(self, database: Database, model: spec.ModelSpec, cpt_layouts: CptLayouts) -> None:
        attributes = get_table_attributes(model)
        uses: list[list[_TiedRows]] = [[] for _ in attributes]
        self.is_table_row: dict[FactorTemplate, BoolArray] = {}
        for template, (start, cells) in cpt_layouts.items():
            parents, weight = find_marked_parents(template.get_expressions()[0]), template.get_expressions()[0]
            if not parents or not cells.size:
                continue
            is_only_table = build.get_annotation(weight.args["ifs"][0].this, ParentMark) is not None
            table_numbers = (
                np.full(cells.size, next(iter(parents)).table)
                if is_only_table
                else _compute_table_numbers(database, template, cells)
            )
            self.is_table_row[template] = table_numbers > 0
            for table_number in compute_unique(table_numbers[table_numbers > 0]).tolist():
                rows, table_parents = (
                    np.flatnonzero(table_numbers == table_number),
                    [expression for mark, expression in parents.items() if mark.table == table_number],
                )
                keys = _factorize_keys(database, template, select_configurations(cells, rows), table_parents)
                uses[table_number - 1].append(_TiedRows(start + rows * len(template.declared_states or ()), *keys))

        self.all: list[LearnedTable] = []
        cell_indices, entries, widths, size = [], [], list[int](), 0
        for (name, attribute), table_uses in zip(attributes.items(), uses, strict=True):
            width = len(attribute.states or ())
            row_indices = {
                key: index for index, key in enumerate(dict.fromkeys(key for use in table_uses for key in use.keys))
            }
            self.all.append(LearnedTable(name, attribute, list(row_indices), size, len(widths)))
            for use in table_uses:
                rows = concat_ints([row_indices[key] for key in use.keys])[use.key_indices]
                cell_indices.append(use.starts[:, None] + np.arange(width))
                entries.append(size + width * rows[:, None] + np.arange(width))
            size += width * len(row_indices)
            widths += [width] * len(row_indices)
        self.cell_indices, self.entries, self.size = concat_ints(*cell_indices), concat_ints(*entries), size
        self.entry_rows = np.repeat(np.arange(len(widths)), widths)
        self.row_starts = compute_offsets(concat_ints(widths))[:-1]
        # The prior: one more observation for each row, spread evenly over the states.
        self.prior = 1 / np.repeat(concat_ints(widths), widths)

    def sum_cells(self, cells: FloatArray) -> FloatArray:
        """Return, for each entry, the sum of its tied `cells`."""
        return np.bincount(self.entries, cells[self.cell_indices], self.size).astype(float)

    def pool_rows(self, counts: FloatArray) -> list[FloatArray]:
        """Return each table's distribution over all its rows, with the prior of one row. `counts` are by cell."""
        entry_counts = self.sum_cells(counts)
        totals = (table.get_rows(entry_counts).sum(axis=0) + 1 / len(table.states) for table in self.all)
        return [total / total.sum() for total in totals]

    def sum_rows(self, entries: FloatArray) -> FloatArray:
        """Return, for each entry, the sum of `entries` over its row."""
        return np.bincount(self.entry_rows, entries).astype(float)[self.entry_rows]

    def compute_log_probabilities(self, weights: FloatArray) -> FloatArray:
        return np.log(weights / self.sum_rows(weights))

    def normalize_logs(self, logs: FloatArray) -> FloatArray:
        return logs - np.logaddexp.reduceat(logs, self.row_starts)[self.entry_rows] if self.size else logs


def _evaluate_expression(
    database: Database, template: FactorTemplate, cells: ParentConfigurations, expression: SqlExpr
) -> tuple[DiscreteDomain, IntArray]:
    probe = FactorTemplate(template.name, template.relation, template.location)
    probe.cpd = DeterministicCpd((expression,))
    with database.temp_table_scope():
        return cpd_evaluation.evaluate_deterministic_cpd(database, probe, cells)


def _compute_table_numbers(database: Database, template: FactorTemplate, cells: ParentConfigurations) -> IntArray:
    """Return the number of the table that applies in each configuration of an attribute with overrides, or 0."""
    first_state_weight = cpd_evaluation.substitute_symbols(
        template.get_expressions()[0], {ChildState(): build.literal((template.declared_states or (0,))[0])}
    )
    table_number = build.template("greatest(-$weight, 0)", weight=build_negated_table_number(first_state_weight))
    states, state_indices = _evaluate_expression(database, template, cells, table_number)
    return concat_ints([round(value) for value in states.values])[state_indices]


def _factorize_keys(
    database: Database, template: FactorTemplate, cells: ParentConfigurations, parents: list[SqlExpr]
) -> tuple[list[RowKey], IntArray]:
    """Return the distinct tuples of values of `parents`, and the index of each configuration's tuple."""
    columns = [
        cells.parents.get(get_symbol(expression)) or _evaluate_expression(database, template, cells, expression)
        for expression in parents
    ]
    representatives, codes = factorize_rows([state_indices for _, state_indices in columns], cells.size)
    values = [
        np.array([*states.values, None], object)[state_indices[representatives]] for states, state_indices in columns
    ]
    keys = [tuple(map(_round_value, key)) for key in zip(*values, strict=True)]
    return keys, codes


def _round_value(value: Any) -> Any:
    return round(value, spec.KEY_DECIMALS) if isinstance(value, float) else value
