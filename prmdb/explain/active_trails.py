"""Active trails to one target variable: Bayes-ball over rows, run as a shortest-path search.

The ground network folds known values into constants and shares one variable among several attributes, so it cannot tell
which observations matter. This graph has a vertex for every row of every template, whether or not its value is known.
"""

from collections.abc import Mapping

import numpy as np
lazy from scipy.sparse import csr_array
lazy from scipy.sparse.csgraph import dijkstra

from prmdb.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    IntColumnsBuilder,
    compute_offsets,
    concat_ints,
    expand_segments,
)
from prmdb.ground.dependency_graph import iter_row_edges
from prmdb.ground.grounder import Grounding
from prmdb.ground.network import TABLE
from prmdb.ir.graph import TemplateGraph
from prmdb.ir.templates import FactorTemplate
from prmdb_sql import build
lazy from prmdb.ground.continuous.network import ContinuousNetwork

_MIN_INFORMATION_BITS = 1e-15


class ActiveTrails:
    """The shortest d-connecting paths from the variable of `template` on `row` to all other variables.

    The vertex of row r of `templates[i]` is `starts[i] + r`.
    """

    def __init__(
        self, graph: TemplateGraph, grounding: Grounding | ContinuousNetwork, template: FactorTemplate, row: int
    ) -> None:
        self.graph, self.grounding, self.templates = graph, grounding, [*graph.templates, *graph.inputs]
        # All other relations are derived, such as the one with a row per (owner, candidate) pair.
        self.user_relations = {
            graph.skeleton.root_relation,
            *(model_class.relation for model_class in graph.skeleton.classes.values()),
        }
        self.starts = compute_offsets(
            concat_ints([grounding.row_tables[other_template.relation].row_count for other_template in self.templates])
        )
        self._offset_by_template = dict(zip(self.templates, self.starts.tolist(), strict=False))
        self.is_observed = np.concatenate(
            [self._fetch_observed_mask(other_template) for other_template in self.templates]
        )
        self._references: list[str] = []
        self._children, self._parents, self._reference_ids = self._build_edges(graph)
        self.target = self._offset_by_template[template] + row
        self.distances, self._predecessors = self._run_bayes_ball(np.zeros(len(self.is_observed)))

    def weight_by_information(self, information_bits: Mapping[FactorTemplate, FloatArray]) -> None:
        """Recompute the trails to prefer the variables that are most informative about the target.

        `information_bits` has a value for each row of a template, which is NaN where unknown.
        """
        vertex_costs = np.zeros(len(self.is_observed))
        for template in information_bits.keys() & self._offset_by_template.keys():
            vertices = self.get_vertices(template, np.arange(len(information_bits[template])))
            vertex_costs[vertices] = np.nan_to_num(
                -np.log(np.clip(information_bits[template], _MIN_INFORMATION_BITS, 1))
            )
        self.distances, self._predecessors = self._run_bayes_ball(vertex_costs)

    def find_connected_rows(self, template: FactorTemplate, observed: bool) -> IntArray:
        """Return the observed or unobserved rows of `template` that are d-connected to the target given the other
        evidence.
        """
        vertices = self.get_vertices(template, np.arange(self.grounding.row_tables[template.relation].row_count))
        return np.flatnonzero(
            np.isfinite(self.distances[:, vertices]).any(axis=0) & (self.is_observed[vertices] == observed)
        )

    def get_vertices(self, template: FactorTemplate, rows: IntArray) -> IntArray:
        return self._offset_by_template[template] + rows

    def locate_vertices(self, vertices: IntArray) -> tuple[IntArray, IntArray]:
        """Return the template index and the row id of each of `vertices`."""
        template_ids = np.searchsorted(self.starts, vertices, "right") - 1
        return template_ids, vertices - self.starts[template_ids]

    def get_trail(self, vertex: int) -> tuple[IntArray, BoolArray]:
        """Return the vertices from the target to `vertex`, and whether each was reached from a parent."""
        vertex_count = len(self.is_observed)
        states = [vertex + vertex_count * int(self.distances[:, vertex].argmin())]
        while (state := int(self._predecessors[states[-1]])) >= 0:
            states.append(state)
        return concat_ints(states[::-1]) % vertex_count, concat_ints(states[::-1]) >= vertex_count

    def get_reference_path(self, child: int, parent: int) -> str:
        """Return the dotted slot chain through which the vertex `child` reads the vertex `parent`."""
        child_edges = slice(*np.searchsorted(self._children, (child, child + 1)))
        reference_ids = self._reference_ids[child_edges][self._parents[child_edges] == parent]
        return self._references[reference_ids[0]] if len(reference_ids) else ""

    def _fetch_observed_mask(self, template: FactorTemplate) -> BoolArray:
        row_table = self.grounding.row_tables[template.relation]
        if template.observed_value is None:
            return np.zeros(row_table.row_count, bool)
        return ~row_table.fetch_values(
            build.is_null(row_table.get_column(template.observed_value))
        ) & row_table.evaluate_predicate(template.row_filter)

    def _build_edges(self, graph: TemplateGraph) -> tuple[IntArray, IntArray, IntArray]:
        """Return the child, the parent and the reference id of each edge, sorted by child."""
        row_tables, offsets, edges = self.grounding.row_tables, self._offset_by_template, IntColumnsBuilder()

        class_relations = self.user_relations - {graph.skeleton.root_relation}

        def add_edges(children: IntArray, parents: IntArray, references: str) -> None:
            edges.append_batch(child=children, parent=parents, label=len(self._references))
            self._references.append(references)

        for template in graph.templates:
            for parent, parent_rows, rows, chain in iter_row_edges(row_tables, template, offsets):
                if chain is not None:
                    is_present = row_tables[template.relation].evaluate_predicate(template.row_filter)[rows]
                    parent_rows, rows = parent_rows[is_present], rows[is_present]
                # Joins from the root relation (keys in brackets) and joins of derived relations are not references.
                joins = (join for join in chain or () if {join.source, join.target} <= class_relations)
                add_edges(offsets[template] + rows, offsets[parent] + parent_rows, ".".join(map(str, joins)))
        is_constant = np.concatenate(
            [self._get_certain_mask(template) & (template in graph.templates) for template in self.templates]
        )
        is_constant[edges["child"]] = False
        kept_edges = np.flatnonzero(~is_constant[edges["parent"]])
        kept_edges = kept_edges[np.argsort(edges["child"][kept_edges], kind="stable")]
        return edges["child"][kept_edges], edges["parent"][kept_edges], edges["label"][kept_edges]

    def _get_certain_mask(self, template: FactorTemplate) -> BoolArray:
        """Return a mask of the rows with only one possible state. It is valid only for parentless rows, as after a
        `do`.
        """
        assert isinstance(self.grounding, Grounding)
        network, block = self.grounding.network, self.grounding.variable_blocks[template]
        variables, is_certain = block.variables[:-1], block.sizes[:-1] == 1
        rows = np.flatnonzero(~is_certain)
        rows = rows[network.cpd_types[variables[rows]] == TABLE]
        row_indices, states = expand_segments(network.cardinalities[variables[rows]])
        log_probabilities = network.tables.take(network.offsets[variables[rows]][row_indices] + states, mode="clip")
        is_certain[rows] = np.bincount(row_indices, log_probabilities > -np.inf, len(rows)) == 1
        return is_certain

    def _run_bayes_ball(self, vertex_costs: FloatArray) -> tuple[np.ndarray, IntArray]:
        """Run Dijkstra's algorithm over the Bayes-ball transitions, and return the distances and the predecessors.

        State v is vertex v entered from a child, and state vertex_count + v is vertex v entered from a parent. A
        transition costs more the higher the out-degree of its source, so that trails avoid causes that many rows share.
        """

        children, parents, vertex_count = self._children, self._parents, len(self.is_observed)
        is_child_observed, is_parent_unobserved = self.is_observed[children], ~self.is_observed[parents]
        sources = concat_ints(
            children + vertex_count * is_child_observed,
            parents[is_parent_unobserved],
            vertex_count + parents[is_parent_unobserved],
        )
        destinations = concat_ints(
            parents, vertex_count + children[is_parent_unobserved], vertex_count + children[is_parent_unobserved]
        )
        transitions = csr_array(
            (np.ones(len(sources), bool), (sources, destinations)), shape=(2 * vertex_count, 2 * vertex_count)
        ).astype(float)
        out_degrees = np.diff(transitions.indptr)
        transitions.data = (
            np.repeat(1 + np.log(np.maximum(out_degrees, 1)), out_degrees)
            + vertex_costs[transitions.indices % vertex_count]
        )
        distances, predecessors = dijkstra(transitions, indices=self.target, return_predecessors=True)
        return distances.reshape(2, vertex_count), predecessors
