"""The observed rows of one attribute, the queries that retract some of them, and which of them are independent."""

from functools import cached_property

import numpy as np

from prmdb.arrays import BoolArray, IntArray, compute_offsets, concat_ints, find_reachable, label_components
from prmdb.compiler.pruning import build_template_graph
from prmdb.compiler.query import CompiledQuery
from prmdb.explain.context import select_rows
from prmdb.ground.dependency_graph import iter_row_edges
from prmdb.ground.row_tables import RowTable, RowTables
from prmdb.ir.domains import build_state_index
from prmdb.ir.edits import retract_evidence
from prmdb.ir.graph import QueryTarget, TemplateGraph
from prmdb.ir.templates import DiscreteDomain
from prmdb.planner.problem import check_data
from prmdb.scenarios.evidence import build_key_filter
from prmdb.skeleton.rows import build_composite_key_text
from prmdb_sql import build
from prmdb_sql.build import SqlExpr


class ObservedRows:
    """The rows of `target`, all of which are observed. An observation's index is its rank in key order.

    Args:
        expressions: Further expressions for `row_table` to hold.

    Attributes:
        graph: The templates that the target depends on once it is retracted, with all their observations.
        row_ids: The id in `row_table` of each observation.
    """

    def __init__(self, query: CompiledQuery, target: QueryTarget, expressions: list[SqlExpr]) -> None:
        assert target.template.observed_value and target.row_filter
        self.query, self.target, self.template = query, target, target.template
        self.observed_value, self._row_filter = target.template.observed_value, target.row_filter
        retracted = query.replace_templates([retract_evidence(self.template, self._row_filter)])
        graph = build_template_graph(retracted, [target], use_all_evidence=False)
        self.graph = graph.replace_templates([self.template])
        check_data(self.graph)
        expressions = [self.observed_value, self._row_filter, *expressions]
        self.row_table = RowTable(query.skeleton.database, self.template.relation, expressions, None)
        self.row_ids = np.flatnonzero(self.row_table.evaluate_predicate(self._row_filter))
        self.count = len(self.row_ids)
        self._state_indices: dict[str, IntArray] = {}

    def select_target(self, batch: IntArray) -> QueryTarget:
        """Return the target on the observations `batch`. It may read a new temporary table."""
        if len(batch) == self.count:
            return self.target
        row_table = self.row_table
        keys = select_rows(row_table, self.row_ids[batch], {"key": build_composite_key_text(row_table.keys)})
        row_filter = build_key_filter(self.template.relation, row_table.database.materialize_query(keys))
        return self.target._replace(row_filter=row_filter)

    def build_retracted_graph(self, target: QueryTarget, *other_targets: QueryTarget) -> TemplateGraph:
        """Return the graph of the targets without the observations on the rows of `target`."""
        assert target.row_filter
        query = self.query.replace_templates([retract_evidence(self.template, target.row_filter)])
        return build_template_graph(query, [target, *other_targets], use_all_evidence=False)

    def get_state_indices(self, states: DiscreteDomain) -> IntArray:
        """Return the index in `states` of each observation, or a negative number if it is not among them."""
        if (key := repr(states)) not in self._state_indices:
            sql_type = self.query.skeleton.infer_type(self.template.relation, self.observed_value)
            index = build_state_index(self.row_table.get_column(self.observed_value), sql_type, states)
            self._state_indices[key] = concat_ints(self.row_table.fetch_values(index))[self.row_ids]
        return self._state_indices[key]

    @cached_property
    def component_labels(self) -> IntArray:
        """A label for each observation. Retracting one does not affect the predictive of one with another label."""
        row_tables, templates = RowTables.from_graph(self.graph), (*self.graph.templates, *self.graph.inputs)
        row_counts = concat_ints([row_tables[template.relation].row_count for template in templates])
        offsets = dict(zip(templates, compute_offsets(row_counts).tolist(), strict=False))
        parent_lists, child_lists = list[IntArray](), list[IntArray]()
        for template in self.graph.templates:
            for edges in iter_row_edges(row_tables, template, offsets):
                parent_lists.append(offsets[edges.parent] + edges.parent_rows)
                child_lists.append(offsets[template] + edges.child_rows)
        parents, children = concat_ints(*parent_lists), concat_ints(*child_lists)

        is_observed: BoolArray = np.zeros(row_counts.sum(), bool)
        for template in (template for template in templates if template.observed_value):
            row_table, rows = row_tables[template.relation], row_tables.get_template_rows(template)
            assert template.observed_value
            is_null = row_table.fetch_values(build.is_null(row_table.get_column(template.observed_value)))
            is_observed[offsets[template] + rows] = ~is_null[rows]
        vertices = offsets[self.template] + self.row_ids
        is_needed = find_reachable(children, parents, is_observed)
        is_observed[vertices] = False
        is_random = np.repeat([template.cpd.is_random for template in templates], row_counts)
        is_open = ~is_observed[children]
        is_unknown = find_reachable(parents[is_open], children[is_open], is_random & ~is_observed)
        is_active = is_unknown[parents] & is_needed[children]
        return label_components(parents[is_active], children[is_active], len(is_observed))[vertices]

    def split_independent(self, batch: IntArray) -> list[IntArray]:
        """Split `batch` into the fewest parts of which none has two observations of one component."""
        labels = self.component_labels[batch]
        order = np.argsort(labels, kind="stable")
        ranks = np.empty(len(batch), np.int64)
        ranks[order] = np.arange(len(batch)) - np.searchsorted(labels[order], labels[order])
        return np.split(batch[np.argsort(ranks, kind="stable")], np.cumsum(np.bincount(ranks)))[:-1]
