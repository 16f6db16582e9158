"""Exact marginals that are stored in temporary tables, a batch of rows at a time, and are read as one query."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import FloatArray, IntArray
from prmdb.budget import require_memory
from prmdb.engines.results import GroundResult, make_dense_columns
from prmdb.ground.row_tables import RowTables
from prmdb.ir.domains import format_state
from prmdb.ir.graph import QueryTarget
from prmdb.ir.state_fetching import sort_texts
from prmdb.ir.templates import UNKNOWN_DOMAIN, DiscreteDomain, FactorTemplate
from prmdb.skeleton.rows import Relation
from prmdb_sql import build
from prmdb_sql.build import SqlExpr, column
from prmdb_sql.row_ids import ROW_ID_COLUMN, ROW_TABLE_ALIAS, join_on_row_id

# For each target, its states in one batch, and a matrix with a row for each state and a column for each of its rows.
type BatchMarginals = dict[FactorTemplate, tuple[DiscreteDomain, FloatArray]]


class _StoredBatch(NamedTuple):
    """A table with the row ids of a batch, and the `columns` of each template by the label of a state."""

    table: SqlExpr
    columns: Mapping[FactorTemplate, Mapping[str | None, str]]


def _format_label(value: Any) -> str | None:
    return None if value is None else format_state(value)


def collect_batch_marginals(result: GroundResult, targets: Sequence[QueryTarget]) -> BatchMarginals:
    """Return the marginals of `targets`. A row that no target selects has zeros."""
    marginals: BatchMarginals = {}
    for target in targets:
        template, row_table = target.template, result.grounding.row_tables[target.template.relation]
        if template not in marginals:
            states = result.grounding.variable_blocks[template].states
            shape = len(states.values), row_table.row_count
            require_memory(8 * shape[0] * shape[1], "the result", f"the probabilities of {template}")
            marginals[template] = states, np.zeros(shape)
        rows = np.flatnonzero(row_table.evaluate_predicate(target.row_filter))
        entries = result.get_row_marginals(template, rows)
        marginals[template][1][entries.state_indices, rows[entries.instance_indices]] = entries.probabilities
    return marginals


class StoredMarginals:
    """The marginals of the rows of `row_tables`. `states` has the union of each template's states in all batches."""

    def __init__(self, row_tables: RowTables) -> None:
        self.database, self._row_tables = row_tables.database, row_tables
        self.states: dict[FactorTemplate, DiscreteDomain] = {}
        self._batches: dict[Relation, list[_StoredBatch]] = defaultdict(list)

    def store_batch(self, rows: Mapping[Relation, IntArray], marginals: BatchMarginals) -> None:
        """Store `marginals`, which are of the row ids `rows`, in ascending order."""
        for relation in dict.fromkeys(template.relation for template in marginals):
            arrays: dict[str, np.ndarray] = {ROW_ID_COLUMN: rows[relation]}
            columns = {}
            for index, (template, (states, matrix)) in enumerate(marginals.items()):
                if template.relation is relation:
                    names = make_dense_columns(index, states, False).probabilities
                    arrays |= zip(names, matrix, strict=True)
                    columns[template] = dict(zip(map(_format_label, states.values), names, strict=True))
                    if len(rows[relation]) or template not in self.states:
                        self._add_states(template, states)
            with self.database.load_arrays(arrays) as batch:
                table = self.database.materialize_query(build.select({}, batch, star=True))
            self._batches[relation].append(_StoredBatch(table, columns))

    def _add_states(self, template: FactorTemplate, states: DiscreteDomain) -> None:
        """Merge `states` into those of `template`. A computed attribute has only the states that a batch can take."""
        known = self.states.setdefault(template, states)
        if known == states:
            return
        values = {_format_label(value): value for value in (*states.values, *known.values)}
        sql_type = (states if known.values in ((), UNKNOWN_DOMAIN.values) else known).sql_type
        ascending = [value for value in values.values() if value is not None]
        if any(isinstance(value, str) for value in ascending):
            ascending = sort_texts(self.database, ascending, sql_type, template.state_order)
        else:
            ascending.sort()
        self.states[template] = DiscreteDomain((*ascending, *[None] * (None in values)), sql_type)

    def build_marginals_query(
        self, relation: Relation, templates: Sequence[FactorTemplate], row_filter: SqlExpr | None
    ) -> SqlExpr:
        """Build the query that `MarginalSource` describes."""
        cells = [
            (name, template, _format_label(value))
            for index, template in enumerate(templates)
            for name, value in zip(
                make_dense_columns(index, self.states[template], False).probabilities,
                self.states[template].values,
                strict=True,
            )
        ]
        selects = []
        for table, columns in self._batches[relation]:
            probabilities = {
                name: column(columns[template][label]) if label in columns[template] else build.literal(0.0)
                for name, template, label in cells
            }
            selects.append(build.select({ROW_ID_COLUMN: column(ROW_ID_COLUMN), **probabilities}, table))
        row_table = self._row_tables[relation]
        return build.select(
            {f"k{index}": key for index, key in enumerate(row_table.keys)} | {name: column(name) for name, *_ in cells},
            row_table.table,
            ROW_TABLE_ALIAS,
            joins=[join_on_row_id(build.union_all(selects), "numbers")],
            where=row_filter and build.is_true(row_table.get_column(row_filter)),
        )
