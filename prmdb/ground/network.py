"""The ground Bayesian network, stored as flat arrays.

A variable's CPD is an offset into one array of tables, plus a stride for each parent. Rows with equal inputs therefore
share a table, conditioning on evidence only shifts an offset, and the strides of two slot chains that reach the same
variable add up.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import (
    BoolArray,
    FlatTableBuilder,
    FloatArray,
    IntArray,
    IntColumnsBuilder,
    concat_ints,
    find_reachable,
)
from prmdb.budget import require_memory
from prmdb.ir.templates import DiscreteDomain, FactorTemplate

# CPD types.
# TABLE: tables[offset + sum of stride × parent state + child state] is a log probability.
# FUNCTION: tables[offset + sum of stride × parent state] is the child state.
# The others are aggregates, for which tables[stride + term state] is the term's code. The codes of the aggregate's
# states start at the offset, in ascending order. For SUM they are followed by the cap; for MEDIAN, LOWER_MEDIAN and
# MODE, by the number of ranks and the count of known terms at each rank.
TABLE, FUNCTION, SUM, MAX, MEDIAN, LOWER_MEDIAN, MODE = range(7)
# The finished network's arrays, and the temporaries of sorting and pruning it.
_BYTES_PER_VARIABLE, _BYTES_PER_EDGE = 120, 70


class GroundNetwork(NamedTuple):
    """A ground Bayesian network.

    Attributes:
        cpd_types: For each variable, TABLE, FUNCTION or an aggregate type.
        cardinalities: The number of states of each variable.
        offsets: The offset of each variable's CPD in `tables`.
        observed: The observed state of each variable, or -1.
        children: The child of each edge, in ascending order.
        parents: The parent of each edge.
        strides: The stride of each edge's parent in its child's CPD.
        tables: All CPD tables, concatenated.
        template_ids: For each variable, the index in `templates` of the template that created it.
        rows: The row id of each variable in its template's relation.
        templates: The factor templates that `template_ids` and `evidence_sources` refer to.
        evidence_sources: The template id and row id of each variable's observation, with shape (2, variables). They may
            differ from the variable's own, because several attributes can share one variable.
        contradictions: The variables that represent impossible observations.
    """

    cpd_types: IntArray
    cardinalities: IntArray
    offsets: IntArray
    observed: IntArray
    children: IntArray
    parents: IntArray
    strides: IntArray
    tables: FloatArray
    template_ids: IntArray
    rows: IntArray
    templates: tuple[FactorTemplate, ...]
    evidence_sources: IntArray
    contradictions: IntArray

    def find_ancestors(self, is_start: BoolArray) -> BoolArray:
        """Return a mask of the variables in `is_start` and all their ancestors."""
        return find_reachable(self.children, self.parents, is_start)

    def make_mask(self, variables: IntArray) -> BoolArray:
        """Return a mask over all variables that is true at the ids in `variables`."""
        mask = np.zeros(len(self.cardinalities), bool)
        mask[variables] = True
        return mask


class VariableBlock(NamedTuple):
    """The ground variables of one template, indexed by row id.

    Each per-row array has one extra entry for row -1, whose value is NULL.

    Attributes:
        states: All values that any row can take.
        domains: The concatenated row domains, as indices into `states` (-1 is NULL). A row's domain is `domains[start :
            start + size]`.
        starts: The offset of each row's domain.
        sizes: The size of each row's domain, which is 1 if its value is certain.
        variables: The variable id of each row. A row with a certain value may have none (-1). A row that only relabels
            the states of another variable shares that variable.
        observed: The index of each row's observed state in its domain, or -1.
        refinement: The same values indexed by the states of the underlying variables, so with duplicates. Children that
            read a median through it add no second variable to the median's chain.
    """

    states: DiscreteDomain
    domains: IntArray
    starts: IntArray
    sizes: IntArray
    variables: IntArray
    observed: IntArray
    refinement: VariableBlock | None = None

    def select_rows(self, rows: IntArray) -> VariableBlock:
        return self._replace(
            **{name: getattr(self, name)[rows] for name in ("starts", "sizes", "variables", "observed")}
        )

    def restrict_to_evidence(self) -> VariableBlock:
        """Return a copy in which each observed row's domain contains only its observed state."""
        is_observed = self.observed >= 0
        return self._replace(
            starts=self.starts + is_observed * self.observed, sizes=np.where(is_observed, 1, self.sizes)
        )

    def get_domain_keys(self) -> IntArray:
        """Return an integer key for each row, such that rows with equal keys have equal domains."""
        return np.where(self.sizes > 1, self.starts + len(self.states.values), self.domains[self.starts])


def make_variable_block(
    states: DiscreteDomain,
    domains: IntArray,
    row_count: int,
    rows: IntArray,
    starts: Any,
    sizes: Any,
    variable_ids: Any,
) -> VariableBlock:
    """Build a block of `row_count` rows in which `rows` have the given `starts`, `sizes` and `variable_ids`.

    All other rows are NULL.
    """
    row_arrays = [np.full(row_count + 1, default) for default in (len(domains), 1, -1, -1)]
    for array, values in zip(row_arrays, (starts, sizes, variable_ids), strict=False):
        array[rows] = values
    return VariableBlock(states, np.append(domains, -1), row_arrays[0], row_arrays[1], row_arrays[2], row_arrays[3])


class GroundNetworkBuilder:
    """Accumulates variables, CPDs, edges and evidence in batches, and builds a `GroundNetwork`."""

    def __init__(self) -> None:
        self.tables, self._columns = FlatTableBuilder(), IntColumnsBuilder()
        self._template_ids: dict[FactorTemplate, int] = {}
        # Observed state by variable, over-allocated. The last entry is always -1.
        self._observed = np.full(1, -1)
        self._log_one_offset, self._log_zero_offset = self.tables.append_table(0.0), self.tables.append_table(-np.inf)

    def add_variables(self, template: FactorTemplate, rows: IntArray, cardinalities: Any) -> IntArray:
        """Add one variable for each of the `rows` of `template`, and return the new ids."""
        return self._append_variables(self._get_template_id(template), rows, cardinalities)

    def add_variable_matrix(
        self, templates: Sequence[FactorTemplate], row_count: int, cardinalities: IntArray
    ) -> IntArray:
        """Add a variable for each of `templates` on each row, and return the new ids by template and row."""
        template_ids = np.array(list(map(self._get_template_id, templates)))
        variables = self._append_variables(template_ids[:, None], np.arange(row_count), cardinalities[:, None])
        return variables.reshape(len(templates), row_count)

    def _append_variables(self, template_ids: Any, rows: IntArray, cardinalities: Any) -> IntArray:
        variables = self._columns.append_and_index(row=rows, origin=template_ids, card=cardinalities)
        if (variable_count := self._columns.get_length("row")) >= len(self._observed):
            self._observed = concat_ints(self._observed, np.full(variable_count, -1))
        return variables

    def set_cpds(self, variables: IntArray, cpd_type: int, offsets: Any) -> None:
        """Assign CPDs to `variables`. A variable that is never assigned a CPD has no factor, and must be observed."""
        self._columns.append_batch(defined=variables, kind=cpd_type, offset=offsets)

    def add_edges(self, children: IntArray, parents: IntArray, strides: Any) -> None:
        """Add an edge from each of `parents` to the corresponding child, skipping parents that are -1."""
        has_parent = parents >= 0
        strides = np.broadcast_to(strides, len(parents))
        self._columns.append_batch(child=children[has_parent], parent=parents[has_parent], stride=strides[has_parent])

    def _get_template_id(self, template: FactorTemplate) -> int:
        return self._template_ids.setdefault(template, len(self._template_ids))

    def set_evidence(self, variables: IntArray, states: Any, template: FactorTemplate, rows: IntArray) -> None:
        """Record that `variables` are observed in `states`, with the `rows` of `template` as the evidence source."""
        self._observed[variables] = states
        self._columns.append_batch(seen=variables, witness=self._get_template_id(template), witness_row=rows)

    def set_own_evidence(self, variables: IntArray, states: IntArray) -> None:
        """Record that `variables` are observed in `states`, each by the template and row that created it."""
        self._observed[variables] = states
        template_ids, rows = self._columns["origin"][variables], self._columns["row"][variables]
        self._columns.append_batch(seen=variables, witness=template_ids, witness_row=rows)

    def add_contradictions(
        self, template: FactorTemplate, rows: IntArray, parent_variables: list[IntArray]
    ) -> IntArray:
        """Record impossible observations as observed variables whose only state has probability zero, and return their
        ids.
        """
        variables = self.add_variables(template, rows, 1)
        self.set_cpds(variables, TABLE, self._log_zero_offset)
        self.set_evidence(variables, 0, template, rows)
        self._columns.append_batch(contradiction=variables)
        for parents in parent_variables:
            self.add_edges(variables, parents, 0)
        return variables

    def get_observed_states(self, variables: IntArray) -> IntArray:
        """Return the observed states of `variables`, with -1 for unobserved ones.

        Ids beyond this builder's variables are allowed: the trial builder of a recursive domain does not hold the
        variables that were created before it.
        """
        return self._observed[np.minimum(variables, len(self._observed) - 1)]

    def build_network(self) -> GroundNetwork:
        variable_count, edge_count = self._columns.get_length("row"), self._columns.get_length("child")
        byte_count = _BYTES_PER_VARIABLE * variable_count + _BYTES_PER_EDGE * edge_count + 8 * self.tables.size
        require_memory(byte_count, "the plan", f"its {variable_count:,} variables", "ask about fewer rows")
        columns, observed = self._columns, self._observed[: self._columns.get_length("row")].copy()
        cpd_types, offsets = np.full(len(observed), TABLE), self._log_one_offset - observed
        cpd_types[columns["defined"]], offsets[columns["defined"]] = columns["kind"], columns["offset"]
        order = np.argsort(columns["child"], kind="stable")
        edges = (columns["child"][order], columns["parent"][order], columns["stride"][order])
        provenance = (columns["origin"], columns["row"], tuple(self._template_ids))
        evidence_sources = np.zeros((2, len(observed)), np.int64)
        evidence_sources[:, columns["seen"]] = columns["witness"], columns["witness_row"]
        return GroundNetwork(
            cpd_types,
            columns["card"],
            offsets,
            observed,
            *edges,
            self.tables.to_array(),
            *provenance,
            evidence_sources,
            columns["contradiction"],
        )
