"""Application of stored observations and query evidence to ground variables."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property

import numpy as np

from prmdb.arrays import BoolArray, IntArray
from prmdb.ground.network import GroundNetworkBuilder, VariableBlock
from prmdb.ground.row_tables import MAX_SMALL_TABLE_ROWS, RowTables
from prmdb.ground.tables import find_domain_indices
from prmdb.ir.domains import INVALID_STATE, UNOBSERVED, build_state_index, find_literal_observation
from prmdb.ir.graph import TemplateGraph
from prmdb.ir.templates import DeterministicCpd, FactorTemplate
from prmdb.skeleton.rows import get_structural_key
from prmdb_sql.build import SqlExpr


class EvidenceRecorder:
    """Records each template's observations in a `GroundNetworkBuilder`.

    `query_evidence` collects the variables whose evidence must be checked even if it cannot affect the result.
    """

    def __init__(
        self,
        graph: TemplateGraph,
        row_tables: RowTables,
        builder: GroundNetworkBuilder,
        variable_blocks: Mapping[FactorTemplate, VariableBlock],
    ) -> None:
        self.graph, self.row_tables, self.builder, self.variable_blocks = graph, row_tables, builder, variable_blocks
        self.query_evidence: list[IntArray] = []
        self._state_cache: dict[Hashable, IntArray] = {}

    def apply_observations(self, template: FactorTemplate, owns_variables: bool) -> None:
        """Set the observed states of the variables of `template`, and record the observations that are impossible.

        Unless `owns_variables` is true, the variables may be shared with other templates and be observed already.
        """
        block = self.variable_blocks[template]
        if not owns_variables:
            block.observed[:] = np.where(block.sizes > 1, self.builder.get_observed_states(block.variables), -1)
        if template.observed_value is None:
            return
        states = self._fetch_observed_states(template, template.observed_value)
        rows = np.flatnonzero(
            (states != UNOBSERVED) & self.row_tables[template.relation].evaluate_predicate(template.row_filter)
        )
        observed_block = block.select_rows(rows)
        has_full_domain = owns_variables and not isinstance(template.cpd, DeterministicCpd) and template.declared_states
        domain_indices = states[rows] if has_full_domain else find_domain_indices(observed_block, states[rows])
        is_observable = (domain_indices >= 0) & (observed_block.variables >= 0)
        is_new = is_observable & (observed_block.observed < 0)
        self.builder.set_evidence(observed_block.variables[is_new], domain_indices[is_new], template, rows[is_new])
        block.observed[rows[is_observable]] = domain_indices[is_observable]
        # Two rows may share a variable and disagree.
        is_contradicted = (domain_indices < 0) | (
            is_observable & (self.builder.get_observed_states(observed_block.variables) != domain_indices)
        )
        is_contradicted |= (observed_block.observed >= 0) & (observed_block.observed != domain_indices)
        if is_contradicted.any():
            self._add_contradictions(template, rows[is_contradicted])
        if template.is_query_evidence:
            self.query_evidence.append(observed_block.variables[is_observable])

    def apply_observation_batch(self, templates: Sequence[FactorTemplate]) -> None:
        """Apply the observations of stochastic `templates` of one relation, which own a variable on every row."""
        states_by_identity: dict[tuple[int, int], IntArray | None] = {}
        variable_rows, state_rows = [], []
        for template in templates:
            if template.observed_value is None:
                continue
            block = self.variable_blocks[template]
            if (key := (id(template.observed_value), id(block.states))) not in states_by_identity:
                fetched = self._fetch_observed_states(template, template.observed_value)
                states_by_identity[key] = None if INVALID_STATE in fetched else fetched
            if (row_states := states_by_identity[key]) is None or template.is_query_evidence:
                self.apply_observations(template, owns_variables=True)
            else:
                block.observed[:-1] = row_states
                variable_rows.append(block.variables)
                state_rows.append(block.observed)
        if variable_rows:
            states = np.concatenate(state_rows)
            self.builder.set_own_evidence(np.concatenate(variable_rows)[states >= 0], states[states >= 0])

    def propagate_to_parent(
        self, template: FactorTemplate, parents: Sequence[VariableBlock], is_allowed: BoolArray
    ) -> None:
        """Turn a query condition into an observation of its only uncertain parent, if `is_allowed` leaves that one
        state.

        `--given X = v` thus observes X, which blocks the paths through X. Parents that are observed already are added
        to `query_evidence`, to be checked.
        """
        self.query_evidence += [parent.variables[parent.observed >= 0] for parent in parents]
        uncertain_parents = [parent.variables for parent in parents if (parent.sizes > 1).any()]
        if (
            len(uncertain_parents) == 1 == len(uncertain_parents[0]) == is_allowed.sum()
            and self.builder.get_observed_states(uncertain_parents[0])[0] < 0
        ):
            self.builder.set_evidence(
                uncertain_parents[0], np.flatnonzero(is_allowed), template, self.row_tables.get_template_rows(template)
            )
            self.query_evidence.append(uncertain_parents[0])

    def _fetch_observed_states(self, template: FactorTemplate, observed: SqlExpr) -> IntArray:
        """Return each row's value of `observed` as an index into the states of `template`."""
        row_table, states = self.row_tables[template.relation], self.variable_blocks[template].states
        if template.constant_table and (state_index := find_literal_observation(template)) is not None:
            return np.full(row_table.row_count, state_index)
        if (key := (template.relation, get_structural_key(observed), repr(states))) not in self._state_cache:
            sql_type = self.graph.skeleton.infer_type(template.relation, observed)
            self._state_cache[key] = row_table.fetch_values(
                build_state_index(row_table.get_column(observed), sql_type, states)
            ).astype(np.int64)
        return self._state_cache[key] if row_table.row_count <= MAX_SMALL_TABLE_ROWS else self._state_cache.pop(key)

    def _add_contradictions(self, template: FactorTemplate, rows: IntArray) -> None:
        parent_variables = [
            self.variable_blocks[parent.template].variables[self.row_tables.resolve_parent_rows(template, parent)[rows]]
            for parent in template.parent_filters
        ]
        contradictions, variables = (
            self.builder.add_contradictions(template, rows, parent_variables),
            self.variable_blocks[template].variables,
        )
        # A row with a certain value has no variable, so its children would not be connected to the contradiction.
        is_certain = variables[rows] < 0
        variables[rows[is_certain]] = contradictions[is_certain]
        if not template.is_attribute:
            self.query_evidence.append(contradictions)
        elif template in self._parent_templates:
            self.query_evidence.append(contradictions[is_certain])

    @cached_property
    def _parent_templates(self) -> set[FactorTemplate]:
        return {parent for template in self.graph.templates for parent in template.get_parent_templates()}
