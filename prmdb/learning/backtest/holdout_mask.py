"""Holdout masks: retracting the observations of held-out rows, and those of their descendants, from the evidence."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, compute_offsets, concat_ints, find_reachable
from prmdb.compiler.query import CompiledQuery
from prmdb.ground.dependency_graph import iter_row_edges
from prmdb.ground.row_tables import RowTables
from prmdb.ir.domains import build_state_lookup, make_domain
from prmdb.ir.edits import apply_intervention, retract_evidence
from prmdb.ir.graph import QueryTarget, build_observed_state_index
from prmdb.ir.templates import FactorTemplate
from prmdb.skeleton.rows import ColumnRef, LazyPredicate, ManyToOneJoin, Relation, make_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.row_ids import ROW_ID_COLUMN, ROW_TABLE_ALIAS, join_on_row_id


class HoldoutMask(NamedTuple):
    """The evidence to change for one fold.

    Attributes:
        hidden: By template, the rows whose observations are retracted.
        intervened: By template, the rows that keep their values as interventions, which are no evidence about their
            parents.
        leaking_constraints: The constraints that read hidden values. They depend on which rows exist, so they remain.
    """

    hidden: Mapping[FactorTemplate, BoolArray]
    intervened: Mapping[FactorTemplate, BoolArray]
    leaking_constraints: list[FactorTemplate]


class LeakageAnalyzer:
    """The row-level dependency graph of a model. Unlike the ground network, it keeps the edges from known values."""

    def __init__(
        self,
        query: CompiledQuery,
        target: QueryTarget,
        row_tables: RowTables,
        templates: list[FactorTemplate],
        kept: set[FactorTemplate],
    ) -> None:
        self.query, self.target, self.row_tables = query, target, row_tables
        starts = compute_offsets(concat_ints([self.row_tables[template.relation].row_count for template in templates]))
        self._vertices = {
            template: np.arange(start, end) for template, start, end in zip(templates, starts, starts[1:], strict=False)
        }
        parents, children = [], []
        for template, vertices in self._vertices.items():
            for edges in iter_row_edges(self.row_tables, template, self._vertices):
                parents.append(self._vertices[edges.parent][edges.parent_rows])
                children.append(vertices[edges.child_rows])
        self._parents, self._children, self._vertex_count = (
            concat_ints(*parents),
            concat_ints(*children),
            int(starts[-1]),
        )
        self._is_observed = {
            template: ~self.row_tables[template.relation].fetch_values(
                build.is_null(self.row_tables[template.relation].get_column(template.observed_value))
            )
            for template in templates
            if template.observed_value and template.is_attribute and template not in kept
        }

    def build_mask(self, is_hidden: BoolArray) -> HoldoutMask:
        """Return the mask for the target's rows `is_hidden`.

        A training row of the same class that depends on a hidden one becomes an intervention, so it remains training
        data for its children.
        """
        relation = self.target.template.relation
        is_outcome, is_kept = np.zeros(self._vertex_count, bool), np.zeros(self._vertex_count, bool)
        is_outcome[self._vertices[self.target.template]] = is_hidden
        for template, is_observed in self._is_observed.items():
            if template.relation is relation:
                is_outcome[self._vertices[template]] = is_hidden
                is_kept[self._vertices[template]] = is_observed & ~is_hidden & template.cpd.is_random
        is_followed = ~is_kept[self._parents]
        is_reached = find_reachable(self._parents[is_followed], self._children[is_followed], is_outcome)
        hidden, intervened = (
            {
                template: rows
                for template, is_observed in self._is_observed.items()
                if (rows := flags[self._vertices[template]] & is_observed).any()
            }
            for flags in (is_reached & ~is_kept, is_reached & is_kept)
        )
        constraints = (
            template for template in self.query.compiled_model.compiler.constraints if template in self._vertices
        )
        return HoldoutMask(
            hidden, intervened, [template for template in constraints if is_reached[self._vertices[template]].any()]
        )

    def apply_mask(self, mask: HoldoutMask, query: CompiledQuery) -> CompiledQuery:
        """Return `query` with `mask` applied. It may be compiled from the same model over a masked source."""
        templates = dict(zip(self.query.get_attributes().values(), query.get_attributes().values(), strict=True))
        for original, rows in mask.intervened.items():
            condition = self.build_row_condition(original, rows, templates[original].relation)
            templates[original] = _intervene_at_observed_values(query, templates[original], condition)
        for original, rows in mask.hidden.items():
            condition = self.build_row_condition(original, rows, templates[original].relation)
            templates[original] = retract_evidence(templates[original], condition)
        return query.replace_templates(templates.values())

    def build_row_condition(self, template: FactorTemplate, rows: BoolArray, relation: Relation) -> SqlExpr:
        """Return a predicate on `relation`, which may belong to another query, that holds on the `rows` of
        `template`.
        """
        row_table = self.row_tables[template.relation]
        keys = dict(zip(relation.key, row_table.keys, strict=True))
        selection_join = join_on_row_id(
            row_table.database.register_arrays({ROW_ID_COLUMN: np.flatnonzero(rows)}), "chosen"
        )
        table, _ = row_table.database.create_temp_table(
            build.select(keys, row_table.table, ROW_TABLE_ALIAS, joins=[selection_join])
        )
        selected_relation = Relation(
            "the held-out rows", table, {name: relation.columns[name] for name in keys}, relation.key
        )
        join = ManyToOneJoin(
            "held out",
            relation,
            selected_relation,
            relation.build_key_columns(),
            selected_relation.build_key_columns(),
            is_partial=True,
        )
        return build.not_(build.is_null(make_symbol(ColumnRef((join,), relation.key[0]))))


def _intervene_at_observed_values(query: CompiledQuery, template: FactorTemplate, rows: SqlExpr) -> FactorTemplate:
    # As one input that is NULL elsewhere, so that the hidden rows' values do not even decide which rows share a table.
    states = template.declared_states
    observation = build_observed_state_index(query.skeleton, template) if states else template.observed_value
    assert observation
    value = make_symbol(LazyPredicate((), lambda: build.case([(rows, observation)])))
    value = build_state_lookup(make_domain(states), value) if states else value
    return apply_intervention(template, rows, value).replace(observed_value=template.observed_value)
