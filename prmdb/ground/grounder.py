"""Grounding of a template graph into a ground Bayesian network, one template at a time."""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, assert_never

import numpy as np

from prmdb.arrays import FloatArray, IntArray, compute_offsets, concat_ints
from prmdb.budget import check_deadline, require_memory
from prmdb.errors import ErrorCollector
from prmdb.ground.aggregates.encoding import add_aggregate
from prmdb.ground.constant_tables import add_constant_cpds, allocate_variable_blocks
from prmdb.ground.cpd_batching import evaluate_batched_cpds
from prmdb.ground.cpd_errors import DeferredCpdError
from prmdb.ground.dependency_graph import check_acyclic
from prmdb.ground.evidence import EvidenceRecorder
from prmdb.ground.frequencies import FrequencyFactors, add_frequency_factors, fetch_frequencies
from prmdb.ground.network import (
    FUNCTION,
    TABLE,
    GroundNetwork,
    GroundNetworkBuilder,
    VariableBlock,
    make_variable_block,
)
from prmdb.ground.recursive_domains import DomainsByTemplate, find_recursive_domains
from prmdb.ground.row_tables import MAX_SMALL_TABLE_ROWS, RowTables, format_variable_name
from prmdb.ground.tables import (
    CptLayout,
    add_function_variables,
    add_table_variables,
    compute_cpt_layout,
    find_domain_indices,
)
from prmdb.ir import cpd_evaluation
from prmdb.ir.cpd_evaluation import InvalidCpdError, ParentConfigurations
from prmdb.ir.domains import format_state, make_domain
from prmdb.ir.graph import TemplateGraph, reject_reals
from prmdb.ir.templates import (
    AggregateCpd,
    DeterministicCpd,
    DiscreteDomain,
    FactorErrorBound,
    FactorTemplate,
    InterfaceCpd,
    ParametricCpd,
    ParentRef,
    StochasticCpd,
    StoppingCriteria,
    find_cycles,
    sort_topologically,
)
from prmdb.skeleton.rows import Relation, get_symbol, make_symbol

# Temporary memory for evaluating a CPD: per parent configuration, and per child state of each configuration.
_BYTES_PER_CONFIGURATION, _BYTES_PER_STATE = 40, 100
# Per row of a template, and again per parent of that row.
_BYTES_PER_ROW = 80


class Grounding(NamedTuple):
    """A ground network, with the mapping from its variables to templates and rows.

    Attributes:
        network: The ground network.
        variable_blocks: The variables of each template, by row id.
        row_tables: The rows of each relation.
        query_evidence: The variables that the query's own evidence observes.
        error_bounds: The error bound of each template whose table is recursively approximated.
        frequency_factors: If rows have a `frequency`, how the factors that apply it follow from the other tables.
    """

    network: GroundNetwork
    variable_blocks: Mapping[FactorTemplate, VariableBlock]
    row_tables: RowTables
    query_evidence: IntArray
    error_bounds: Mapping[FactorTemplate, FactorErrorBound] = {}
    frequency_factors: FrequencyFactors | None = None

    def format_variable_name(self, variable: int) -> str:
        return format_variable_name(
            self.row_tables, self.network.templates[self.network.template_ids[variable]], self.network.rows[variable]
        )


def ground_templates(
    graph: TemplateGraph,
    cpt_layouts: dict[FactorTemplate, tuple[int, ParentConfigurations]] | None = None,
    input_variables: Mapping[FactorTemplate, VariableBlock] | None = None,
    stopping_criteria: StoppingCriteria | None = None,
    check_cpd_errors: Callable[[GroundNetwork, Sequence[DeferredCpdError]], None] | None = None,
) -> Grounding:
    """Ground the templates of `graph` over the rows of their relations.

    Args:
        graph: The pruned template graph.
        cpt_layouts: An output parameter. It receives the table offset and the parent configurations of each stochastic
            template, so that the caller can re-evaluate the tables.
        input_variables: The variables of parent templates that are not in `graph`.
        stopping_criteria: The tolerance and deadline for solving recursive generic instances.
        check_cpd_errors: In an open-world model, is called with the deferred CPD errors and raises the reachable ones.
            Without it, no CPD error is deferred.
    """
    reject_reals(graph, "this operation")
    row_tables = RowTables.from_graph(graph)
    for templates in find_cycles(list(graph.templates)):
        check_acyclic(row_tables, templates)
    grounder = _Grounder(graph, row_tables, dict(input_variables or {}), stopping_criteria or StoppingCriteria())
    grounder.deferred_errors = [] if check_cpd_errors and graph.skeleton.is_open_world() else None
    stochastic_templates = [template for template in graph.templates if template.is_stochastic]
    grounder.allocate_declared([*stochastic_templates, *graph.inputs])
    for templates, is_cycle in sort_topologically(
        [template for template in graph.templates if not template.is_stochastic]
    ):
        if is_cycle:
            grounder.add_recursive(templates)
        else:
            grounder.add_derived(templates[0])
    if cpt_layouts is None and not grounder.frequencies:
        stochastic_templates = grounder.add_constant_tables(stochastic_templates)
    errors = ErrorCollector()
    grounder.precompute_tables(
        [
            template
            for template in stochastic_templates
            if row_tables[template.relation].row_count <= MAX_SMALL_TABLE_ROWS
        ]
    )
    for template in stochastic_templates:
        with errors.collect_errors():
            table_offset, configurations = grounder.add_stochastic(template)
            if cpt_layouts is not None:
                cpt_layouts[template] = table_offset, configurations
    errors.raise_if_any()
    network = grounder.builder.build_network()
    if check_cpd_errors and grounder.deferred_errors:
        check_cpd_errors(network, grounder.deferred_errors)
    frequency_factors = None
    if grounder.frequencies:
        cell_frequencies = np.ones(len(network.tables))
        for offset, frequencies in grounder.table_frequencies.items():
            cell_frequencies[offset : offset + len(frequencies)] = frequencies
        network, frequency_factors = add_frequency_factors(network, row_tables, grounder.frequencies, cell_frequencies)
    return Grounding(
        network,
        grounder.variable_blocks,
        row_tables,
        concat_ints(*grounder.evidence.query_evidence),
        grounder.error_bounds,
        frequency_factors,
    )


def _require_table_memory(
    template: FactorTemplate, configuration_count: int, parent_count: int, state_count: int
) -> None:
    """Raise unless there is memory to evaluate `template` on `configuration_count` × `state_count` table entries."""
    byte_count = configuration_count * (
        _BYTES_PER_CONFIGURATION + 16 * parent_count + state_count * (_BYTES_PER_STATE + 8 * parent_count)
    )
    fix = "reduce its number of parents or states, or round the column values that it reads"
    require_memory(
        byte_count,
        template.location,
        f"the {configuration_count * state_count:,} cells in the tables of {template}",
        fix,
    )


def enumerate_configurations(
    row_tables: RowTables,
    variable_blocks: Mapping[FactorTemplate, VariableBlock],
    fully_observed: Container[FactorTemplate],
    template: FactorTemplate,
    rows: IntArray,
    state_count: int = 1,
    grouping_keys: Sequence[IntArray] = (),
    excluded_parents: Sequence[ParentRef] = (),
) -> tuple[list[VariableBlock], CptLayout, ParentConfigurations]:
    """Return the parents' blocks, the table layout and the parent configurations of `template` on `rows`.

    A stochastic CPD is evaluated, and so validated, for every declared state of a parent that is not fully
    observed. Other CPDs use only the observed state of an observed parent. Rows with different `grouping_keys` do
    not share a table.
    """
    row_table, inputs = row_tables[template.relation], template.get_column_inputs()
    byte_count = _BYTES_PER_ROW * len(rows) * (1 + len(template.parent_filters))
    require_memory(byte_count, template.location, f"the {len(rows):,} rows of {template}", "ask about fewer rows")
    parent_refs, parents = [parent for parent in template.parent_filters if parent not in excluded_parents], []
    for parent in parent_refs:
        block = variable_blocks[parent.template]
        is_alias = not template.get_expressions() or get_symbol(template.get_expressions()[0]) == parent
        variables = (block if is_alias else block.refinement or block).select_rows(
            row_tables.resolve_parent_rows(template, parent)[rows]
        )
        use_full_domain = (
            isinstance(template.cpd, StochasticCpd)
            and parent.template.declared_states
            and parent.template not in fully_observed
        )
        parents.append(variables if use_full_domain else variables.restrict_to_evidence())
    grouping_keys = (
        [*grouping_keys, row_table.find_representative_rows(list(map(make_symbol, inputs)))[rows]]
        if inputs
        else grouping_keys
    )
    layout = compute_cpt_layout(template, parents, grouping_keys, len(rows), state_count)
    _require_table_memory(template, int(layout.sizes.sum()), len(parents), state_count)
    representative_rows, state_indices = layout.enumerate_configurations(parents)
    parent_states = {
        parent_ref: (parent_block.states, indices)
        for parent_ref, parent_block, indices in zip(parent_refs, parents, state_indices, strict=True)
    }
    configurations = ParentConfigurations(
        len(representative_rows),
        parent_states,
        {column_ref: row_table.get_column(make_symbol(column_ref)) for column_ref in inputs},
    )
    if inputs:
        configurations = configurations._replace(
            get_table=lambda: row_table.table, row_ids=rows[representative_rows], load_column=row_table.load_column
        )
    return parents, layout, configurations


class _Grounder:
    """Adds the variables, CPDs and evidence of each template to a `GroundNetworkBuilder`."""

    def __init__(
        self,
        graph: TemplateGraph,
        row_tables: RowTables,
        variable_blocks: dict[FactorTemplate, VariableBlock],
        stopping_criteria: StoppingCriteria,
    ) -> None:
        self.stopping_criteria = stopping_criteria
        self.graph = graph
        self.row_tables = row_tables
        self.database = row_tables.database
        self.builder = GroundNetworkBuilder()
        self.variable_blocks = variable_blocks
        self.evidence = EvidenceRecorder(graph, row_tables, self.builder, variable_blocks)
        # None if an invalid CPD entry must raise immediately.
        self.deferred_errors: list[DeferredCpdError] | None = None
        self.error_bounds: dict[FactorTemplate, FactorErrorBound] = {}
        self.frequencies = fetch_frequencies(graph, row_tables)
        # The frequency of the rows that use each cell of a stochastic template's tables, by the offset of those.
        self.table_frequencies: dict[int, FloatArray] = {}
        self._cached_layouts: dict[FactorTemplate, tuple[list[VariableBlock], CptLayout, ParentConfigurations]] = {}
        self._tables: dict[FactorTemplate, FloatArray] = {}
        # The templates that have a variable over their declared states on every row.
        self._unfiltered_templates: set[FactorTemplate] = set()
        self._enumerate_configurations = partial(
            enumerate_configurations, row_tables, variable_blocks, graph.fully_observed
        )

    def _get_batch_relation(self, template: FactorTemplate) -> Relation | None:
        """Return the relation of `template` if it can be grounded together with others there, and otherwise None."""
        is_batched = template.constant_table and self.row_tables[template.relation].row_count <= MAX_SMALL_TABLE_ROWS
        return template.relation if is_batched else None

    def allocate_declared(self, templates: list[FactorTemplate]) -> None:
        """Allocate the variables of `templates` over their declared states, in order."""
        self._unfiltered_templates.update(template for template in templates if not template.row_filter)
        for relation, members in groupby(templates, self._get_batch_relation):
            if relation is None:
                for template in members:
                    self._allocate_template(template)
                continue
            blocks = allocate_variable_blocks(self.builder, batch := list(members), self.row_tables[relation].row_count)
            self.variable_blocks.update(zip(batch, blocks, strict=True))
            self.evidence.apply_observation_batch(batch)

    def add_constant_tables(self, templates: list[FactorTemplate]) -> list[FactorTemplate]:
        """Add the CPTs of those of `templates` that have constant tables, and return the others in order."""
        batches: dict[Relation | None, list[FactorTemplate]] = {}
        for template in templates:
            batches.setdefault(self._get_batch_relation(template), []).append(template)
        remaining = set(batches.pop(None, ()))
        for batch in batches.values():
            remaining.update(add_constant_cpds(self.builder, self.variable_blocks, batch, self._unfiltered_templates))
        return list(filter(remaining.__contains__, templates))

    def _allocate_template(self, template: FactorTemplate) -> None:
        states, row_count = make_domain(template.declared_states or ()), self.row_tables[template.relation].row_count
        state_count = len(states.values)
        self._allocate_variables(
            template,
            make_variable_block(
                states,
                np.arange(state_count),
                row_count,
                self.row_tables.get_template_rows(template),
                0,
                state_count,
                -1,
            ),
        )

    def _allocate_variables(self, template: FactorTemplate, block: VariableBlock) -> None:
        """Allocate a variable per row with the domains in `block`, regardless of the CPD, and apply the evidence."""
        rows = self.row_tables.get_template_rows(template)
        block.variables[rows] = self.builder.add_variables(template, rows, block.sizes[rows])
        self.variable_blocks[template] = block
        self.evidence.apply_observations(template, owns_variables=True)

    def precompute_tables(self, templates: list[FactorTemplate]) -> None:
        """Lay out the tables of `templates`, and evaluate in batches those whose CPDs differ only in numeric
        literals.
        """
        self._cached_layouts = {template: self._enumerate_stochastic(template) for template in templates}
        self._tables = evaluate_batched_cpds(
            self.database, {template: cached_layout[2] for template, cached_layout in self._cached_layouts.items()}
        )

    def _enumerate_stochastic(
        self, template: FactorTemplate
    ) -> tuple[list[VariableBlock], CptLayout, ParentConfigurations]:
        """Enumerate the configurations of a stochastic `template`. Rows share a table only at equal frequencies."""
        rows, frequencies = self.row_tables.get_template_rows(template), self.frequencies.get(template.relation)
        grouping_keys = [] if frequencies is None else [np.unique(frequencies, return_inverse=True)[1][rows]]
        return self._enumerate_configurations(template, rows, len(template.declared_states or ()), grouping_keys)

    def add_stochastic(self, template: FactorTemplate) -> tuple[int, ParentConfigurations]:
        """Add the CPTs and edges of a stochastic `template`, and return its table offset and parent configurations."""
        rows, state_count = self.row_tables.get_template_rows(template), len(template.declared_states or ())
        parents, layout, configurations = (
            self._cached_layouts.pop(template)
            if template in self._cached_layouts
            else self._enumerate_stochastic(template)
        )
        if template not in self._tables:
            try:
                self._tables[template] = cpd_evaluation.compute_log_probabilities(
                    self.database, template, configurations
                )
            except InvalidCpdError as cpd_error:
                self._tables[template] = self._defer_cpd_error(
                    DeferredCpdError(self.row_tables, template, rows, parents, layout, configurations, cpd_error)
                )
        table_offset = self.builder.tables.append_table(self._tables.pop(template))
        variables = self.variable_blocks[template].variables[rows]
        self.builder.set_cpds(
            variables, TABLE, table_offset + state_count * compute_offsets(layout.sizes)[layout.table_ids]
        )
        layout.add_edges(self.builder, variables, parents, state_count)
        if template.relation in self.frequencies:
            frequencies = self.frequencies[template.relation][rows[layout.representative_rows]]
            self.table_frequencies[table_offset] = np.repeat(frequencies, layout.sizes * state_count)
        return table_offset, configurations

    def add_derived(self, template: FactorTemplate) -> None:
        """Add the variables of an aggregate, interface or deterministic `template` whose parents are already
        grounded.
        """
        check_deadline("grounding the model")
        row_count = self.row_tables[template.relation].row_count
        match cpd := template.cpd:
            case AggregateCpd():
                terms = self.variable_blocks[cpd.term].restrict_to_evidence()
                owner_rows = self.row_tables.resolve_target_rows(cpd.join.source, (cpd.join,))
                self.variable_blocks[template] = add_aggregate(self.builder, template, terms, owner_rows, row_count)
            case InterfaceCpd():
                self.variable_blocks[template] = self._add_interface_output(template, cpd)
            case DeterministicCpd():
                self._add_observed_function(template)
            case StochasticCpd() | ParametricCpd():
                raise TypeError(f"{template} is stochastic, so its domain is declared and not derived")
            case _:
                assert_never(cpd)

    def _add_observed_function(self, template: FactorTemplate) -> None:
        """Add the variables of the deterministic `template`, and apply its observations."""
        self.variable_blocks[template], parents, results = self._add_deterministic(template)
        self.evidence.apply_observations(template, owns_variables=False)
        if template.is_query_evidence:
            self.evidence.propagate_to_parent(template, parents, results == 1)
        copied_parent = get_symbol(template.get_expressions()[0])
        if isinstance(copied_parent, ParentRef) and not (
            template.observed_value or template.row_filter or template.get_expressions()[1:]
        ):
            refinement, rows = (
                self.variable_blocks[copied_parent.template].refinement,
                np.append(self.row_tables.resolve_parent_rows(template, copied_parent), -1),
            )
            self.variable_blocks[template] = self.variable_blocks[template]._replace(
                refinement=refinement and refinement.select_rows(rows)
            )

    def _add_interface_output(self, template: FactorTemplate, cpd: InterfaceCpd) -> VariableBlock:
        """Add one output of a generic instance, as a deterministic function where possible and otherwise as a CPT.

        An output that the inputs determine, as the number of fillers determines the count in an `avg`, does not depend
        on the earlier outputs.
        """
        rows, row_count = self.row_tables.get_template_rows(template), self.row_tables[template.relation].row_count
        for excluded_parents in dict.fromkeys([tuple(cpd.previous_outputs.values()), ()]):
            parents, layout, configurations = self._enumerate_configurations(
                template, rows, excluded_parents=excluded_parents
            )
            states, log_probabilities, error_bound = cpd_evaluation.evaluate_interface_cpd(
                self.database, template, configurations, self.stopping_criteria.split_tolerance(len(rows))
            )
            if error_bound.description:
                self.error_bounds[template] = error_bound
            elif len(log_probabilities) and np.count_nonzero(log_probabilities > -np.inf) == len(log_probabilities):
                return add_function_variables(
                    self.builder, template, rows, row_count, parents, layout, states, log_probabilities.argmax(axis=1)
                )
        return add_table_variables(self.builder, template, rows, row_count, parents, layout, states, log_probabilities)

    def _add_deterministic(self, template: FactorTemplate) -> tuple[VariableBlock, list[VariableBlock], IntArray]:
        """Add a deterministic `template`. Return its block, its parents' blocks and the state index of each
        configuration.
        """
        rows, row_count = self.row_tables.get_template_rows(template), self.row_tables[template.relation].row_count
        parents, layout, states, results = self._evaluate_values(template, rows)
        return (
            add_function_variables(self.builder, template, rows, row_count, parents, layout, states, results),
            parents,
            results,
        )

    def add_recursive(self, templates: list[FactorTemplate]) -> None:
        """Add a cycle of deterministic `templates`: first find their domains by fixed-point iteration, then add their
        CPDs.
        """
        attributes = [template for template in templates if template.is_attribute or template.is_generic]
        auxiliary_templates = [
            component[0]
            for component, _ in sort_topologically(
                [template for template in templates if not (template.is_attribute or template.is_generic)]
            )
        ]

        def propagate_domains(domains: DomainsByTemplate) -> DomainsByTemplate:
            trial_grounder = _Grounder(
                self.graph, self.row_tables, self.variable_blocks | domains, self.stopping_criteria
            )
            for template in auxiliary_templates:
                trial_grounder.add_derived(template)
            blocks = {template: trial_grounder._add_deterministic(template)[0] for template in attributes}
            return {
                template: block._replace(variables=np.full_like(block.variables, -1))
                for template, block in blocks.items()
            }

        row_counts = {template: self.row_tables[template.relation].row_count for template in attributes}
        for template, domains in find_recursive_domains(
            self.database,
            {template: self.row_tables.get_template_rows(template) for template in attributes},
            row_counts,
            propagate_domains,
        ).items():
            self._allocate_variables(template, domains)
        for template in auxiliary_templates:
            self.add_derived(template)
        for template in attributes:
            rows, block = self.row_tables.get_template_rows(template), self.variable_blocks[template]
            parents, layout, result_states, results = self._evaluate_values(
                template, rows, [block.get_domain_keys()[rows]]
            )
            index_by_label = {format_state(value): index for index, value in enumerate(block.states.values)}
            states = concat_ints([index_by_label.get(format_state(value), -1) for value in result_states.values])[
                results
            ]
            table_offset = self.builder.tables.append_table(
                find_domain_indices(
                    block.select_rows(np.repeat(rows[layout.representative_rows], layout.sizes)), states
                )
            )
            self.builder.set_cpds(
                block.variables[rows], FUNCTION, table_offset + compute_offsets(layout.sizes)[layout.table_ids]
            )
            layout.add_edges(self.builder, block.variables[rows], parents)

    def _evaluate_values(
        self, template: FactorTemplate, rows: IntArray, grouping_keys: Sequence[IntArray] = ()
    ) -> tuple[list[VariableBlock], CptLayout, DiscreteDomain, IntArray]:
        """Evaluate a deterministic CPD. Return the parents' blocks, the layout, the domain and each configuration's
        state.
        """
        parents, layout, configurations = self._enumerate_configurations(template, rows, grouping_keys=grouping_keys)
        try:
            return parents, layout, *cpd_evaluation.evaluate_deterministic_cpd(self.database, template, configurations)
        except InvalidCpdError as cpd_error:
            # A recursive template's domain is fixed in advance and cannot hold a placeholder, so it cannot defer.
            states, results = self._defer_cpd_error(
                DeferredCpdError(self.row_tables, template, rows, parents, layout, configurations, cpd_error),
                not grouping_keys,
            )
            return parents, layout, states, results

    def _defer_cpd_error(self, deferred_error: DeferredCpdError, can_defer: bool = True) -> Any:
        """Record `deferred_error` and return its placeholder table, or raise it if it cannot be deferred."""
        if self.deferred_errors is None or not can_defer:
            raise deferred_error.build_error() from None
        self.deferred_errors.append(deferred_error)
        return deferred_error.cause.placeholder_table
