"""Conversion of a model's ground network to a flat network for export: one CPT per variable, and separate evidence."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from prmdb.arrays import (
    FloatArray,
    IntArray,
    IntColumnsBuilder,
    compute_offsets,
    concat_ints,
    factorize_keys,
    factorize_rows,
    iter_group_indices,
)
from prmdb.engines.elimination.cpd_reachability import raise_reachable_cpd_errors
from prmdb.errors import ImpossibleEvidenceError
from prmdb.exchange.limits import MAX_GROUND_CELLS
from prmdb.exchange.network import CellBudget, FactorBatch, FlatNetwork
from prmdb.ground.aggregates.decomposition import build_factor_graph
from prmdb.ground.aggregates.monoids import compute_order_statistic
from prmdb.ground.factor_graph import FactorGraph
from prmdb.ground.grounder import Grounding, ground_templates
from prmdb.ground.network import LOWER_MEDIAN, MEDIAN, GroundNetwork
from prmdb.ground.row_tables import RowTables
from prmdb.ir import graph as templates
from prmdb.ir.domains import UNOBSERVED, build_state_index, format_state
from prmdb.ir.edits import retract_all_evidence
from prmdb.ir.templates import FactorTemplate
from prmdb.skeleton.rows import build_composite_key_text
from prmdb_sql.build import SqlExpr

EXPORT_SIZE_FIX = "export a smaller model, or fewer rows"

StateIndices = tuple[int, ...]


def flatten_graph(graph: templates.TemplateGraph) -> FlatNetwork:
    """Ground `graph` and return it as a directed flat network.

    It is grounded without its observations, because grounding would otherwise absorb them into the tables.
    """
    all_templates = (*graph.templates, *graph.inputs)
    observations = {template: template.observed_value for template in all_templates if template.observed_value}
    exported_templates = [template for template in all_templates if template.is_attribute or template in observations]
    grounding = ground_templates(
        graph._replace(templates=all_templates, inputs=(), fully_observed=frozenset()).replace_templates(
            map(retract_all_evidence, observations)
        ),
        check_cpd_errors=raise_reachable_cpd_errors,
    )
    row_tables = RowTables(
        grounding.row_tables.database,
        [],
        [(template.relation, expression) for template, expression in observations.items()],
    )
    builder = _FlatNetworkBuilder(grounding, exported_templates)
    for template in exported_templates:
        builder.add_template(
            template,
            _fetch_observed_states(graph, grounding, row_tables, template, observations[template])
            if template in observations
            else None,
        )
    return builder.build_network()


def _fetch_observed_states(
    graph: templates.TemplateGraph,
    grounding: Grounding,
    row_tables: RowTables,
    template: FactorTemplate,
    observed: SqlExpr,
) -> IntArray:
    """Return, for each row of `template`, the state index that the expression `observed` gives, or UNOBSERVED."""
    row_table, sql_type = row_tables[template.relation], graph.skeleton.infer_type(template.relation, observed)
    return row_table.fetch_values(
        build_state_index(row_table.get_column(observed), sql_type, grounding.variable_blocks[template].states)
    )


def _build_cpts(network: GroundNetwork, budget: CellBudget) -> tuple[IntArray, list[FactorBatch]]:
    """Return the cardinality of every variable, and batches of CPTs whose indices are their variables, in any order.

    Variables with indices beyond those of `network` are partial results of aggregates.
    """
    is_median = (network.cpd_types == MEDIAN) | (network.cpd_types == LOWER_MEDIAN)
    factor_graph = build_factor_graph(network, ~is_median)
    batches = [_build_median_cpt(network, variable, budget) for variable in np.flatnonzero(is_median).tolist()]
    for factors, variables, strides in _group_factors_by_layout(factor_graph):
        # A variable may have several edges. The last edge of a factor leads to its child variable.
        first_variables = variables[0].tolist()
        scope = list(dict.fromkeys(first_variables))
        shape, solved_variable = factor_graph.cardinalities[scope].tolist(), factor_graph.solved_variables[factors[0]]
        template = network.templates[network.template_ids[factor_graph.owners[factors[0]]]]
        budget.reserve_cells(shape, template.location, len(factors))
        axes, offsets = dict(zip(scope, np.indices(shape, sparse=True), strict=True)), factor_graph.offsets[factors]
        representatives, table_ids = factorize_keys(offsets)
        cell_offsets = sum(axes[variable] * stride for variable, stride in zip(first_variables, strides, strict=True))
        cells = factor_graph.tables[np.add.outer(offsets[representatives], cell_offsets)]
        weights = np.exp(cells) if solved_variable < 0 else cells == axes[solved_variable]
        scopes = variables[:, list(map(first_variables.index, scope))]
        batches.append(
            FactorBatch(scopes[:, -1], scopes, table_ids, _normalize_weights(weights, (len(representatives), *shape)))
        )
    return factor_graph.cardinalities, batches


def _group_factors_by_layout(factor_graph: FactorGraph) -> Iterator[tuple[IntArray, IntArray, IntArray]]:
    """Yield groups of factors that differ only in their table offsets and their variables.

    Each group has its factors, a row with the variables of each one's edges, and the strides of those edges.
    """
    arities = np.bincount(factor_graph.factors, minlength=len(factor_graph.offsets))
    edge_offsets = compute_offsets(arities)
    for factors in iter_group_indices(arities):
        edges = edge_offsets[factors, None] + np.arange(arities[factors[0]])
        variables, strides = factor_graph.variables[edges], factor_graph.strides[edges]
        first_edges = [(variables == column[:, None]).argmax(axis=1) for column in variables.T]
        is_solved = variables == factor_graph.solved_variables[factors, None]
        keys = [*factor_graph.cardinalities[variables.T], *strides.T, *first_edges, *is_solved.T.astype(np.int64)]
        for group in iter_group_indices(factorize_rows(keys, len(factors))[1]):
            yield factors[group], variables[group], strides[group[0]]


def _normalize_weights(weights: np.ndarray, shape: Sequence[int]) -> FloatArray:
    weights = np.broadcast_to(weights, shape)
    return weights / weights.sum(axis=-1, keepdims=True)


def _build_median_cpt(network: GroundNetwork, variable: int, budget: CellBudget) -> FactorBatch:
    """Build the full CPT of the median `variable` over all of its terms.

    The chain decomposition that the engines use for a median is not a product of CPTs, so it cannot be exported.
    """
    edges = slice(*np.searchsorted(network.children, [variable, variable + 1]))
    terms, template = network.parents[edges].tolist(), network.templates[network.template_ids[variable]]
    scope = tuple(dict.fromkeys([*terms, variable]))
    *shape, cardinality = network.cardinalities[list(scope)].tolist()
    budget.reserve_cells([*shape, cardinality], template.location)
    axes = dict(zip(scope, np.indices([*shape, cardinality], sparse=True), strict=True))
    parameters = network.tables[network.offsets[variable] :]
    rank_count = int(parameters[cardinality])
    budget.reserve_cells([math.prod(shape), rank_count], template.location)
    counts = np.broadcast_to(parameters[cardinality + 1 :][:rank_count], [*shape, rank_count]).astype(np.int64)
    for term, stride in zip(terms, network.strides[edges], strict=True):
        counts += network.tables[stride + axes[term]] == np.arange(rank_count)
    codes = compute_order_statistic(counts.reshape(-1, rank_count), False, network.cpd_types[variable] == LOWER_MEDIAN)
    return FactorBatch.from_cpt(
        scope, _normalize_weights(codes.reshape(*shape, 1) == parameters[:cardinality], [*shape, cardinality])
    )


class _FlatDomain(NamedTuple):
    """The labels `states` of a flat variable, and the index among them of each state of its ground variable."""

    states: tuple[str, ...]
    state_indices: StateIndices


class _FlatNetworkBuilder:
    """Builds the flat network. Attributes come first, in model order and with all declared states; helper variables
    follow.
    """

    def __init__(self, grounding: Grounding, exported_templates: Sequence[FactorTemplate]) -> None:
        self.grounding, self.budget = grounding, CellBudget(EXPORT_SIZE_FIX, MAX_GROUND_CELLS)
        self.cardinalities, self.cpts = _build_cpts(grounding.network, CellBudget(EXPORT_SIZE_FIX, MAX_GROUND_CELLS))
        row_tables = {
            template.relation: grounding.row_tables[template.relation]
            for template in exported_templates
            if template.is_attribute
        }
        self.row_keys = {
            relation: row_table.fetch_values(build_composite_key_text(row_table.keys))
            for relation, row_table in row_tables.items()
        }
        self.is_single_row = sum(map(len, self.row_keys.values())) == 1
        self.names: list[str] = []
        self.domains: dict[_FlatDomain, int] = {}
        # For each flat variable: the ground variable that determines it or -1, and the id of its domain.
        self.columns = IntColumnsBuilder()
        self.evidence: dict[int, int] = {}

    def add_template(self, template: FactorTemplate, observed_states: IntArray | None) -> None:
        """Add a variable for each row of `template`, with the evidence in `observed_states`, if any."""
        rows = self.grounding.row_tables.get_template_rows(template)
        block, names = self.grounding.variable_blocks[template].select_rows(rows), self._format_names(template, rows)
        labels = (*map(format_state, block.states.values), "NULL")
        row_states = np.full(len(rows), UNOBSERVED) if observed_states is None else observed_states[rows]
        domain_ids, state_indices = np.zeros((2, len(rows)), np.int64)
        is_possible = np.ones(len(rows), bool)
        for group in iter_group_indices(factorize_rows([block.starts, block.sizes], len(rows))[1]):
            ground_codes = block.domains[block.starts[group[0]] :][: block.sizes[group[0]]]
            codes = np.union1d(ground_codes, np.arange(len(template.declared_states or ())))
            domain_ids[group] = self._intern_domain(
                tuple(labels[code] for code in codes.tolist()), tuple(codes.searchsorted(ground_codes).tolist())
            )
            state_indices[group] = codes.searchsorted(row_states[group])
            is_possible[group] = codes.take(state_indices[group], mode="clip") == row_states[group]
        observed_rows = np.flatnonzero(row_states != UNOBSERVED)
        if len(impossible_rows := observed_rows[~is_possible[observed_rows]]):
            problem = f"{names[impossible_rows[0]]} is observed to have a value that it cannot have"
            raise ImpossibleEvidenceError(template.location, problem, "correct the observation")
        self.evidence.update(
            zip((len(self.names) + observed_rows).tolist(), state_indices[observed_rows].tolist(), strict=True)
        )
        self.names += names
        self.columns.append_batch(origin=block.variables, domain=domain_ids)

    def _format_names(self, template: FactorTemplate, rows: IntArray) -> list[str]:
        if not template.is_attribute:
            return self._format_numbered_names("evidence", len(rows))
        if self.is_single_row:
            return [template.name] * len(rows)
        prefix, suffix = f"{template.relation.name}.", f".{template.name}"
        return [f"{prefix}{key}{suffix}" for key in self.row_keys[template.relation][rows].tolist()]

    def _format_numbered_names(self, prefix: str, count: int) -> list[str]:
        return [f"{prefix}.{index}" for index in range(len(self.names), len(self.names) + count)]

    def _intern_domain(self, states: tuple[str, ...], state_indices: StateIndices) -> int:
        if len(states) == 1:
            # Some readers reject a variable with one state.
            states = (*states, "never" if states != ("never",) else "other")
        return self.domains.setdefault(_FlatDomain(states, state_indices), len(self.domains))

    def _add_helpers(self) -> None:
        """Add a variable for each ground variable that has a CPT and determines no attribute."""
        origins = np.sort(concat_ints(*(batch.indices for batch in self.cpts)))
        origins = origins[~np.isin(origins, self.columns["origin"], kind="table")]
        cardinalities, size_ids = np.unique(self.cardinalities[origins], return_inverse=True)
        domain_ids = [self._intern_domain(tuple(map(str, range(size))), tuple(range(size))) for size in cardinalities]
        self.names += self._format_numbered_names("helper", len(origins))
        self.columns.append_batch(origin=origins, domain=concat_ints(domain_ids)[size_ids])

    def build_network(self) -> FlatNetwork:
        self._add_helpers()
        domains, domain_ids, batches = list(self.domains), self.columns["domain"], []
        for batch in self._iter_unpadded_batches(domains):
            for group in iter_group_indices(factorize_rows(list(domain_ids[batch.scopes.T]), len(batch.indices))[1]):
                scope_domains = [domains[domain_id] for domain_id in domain_ids[batch.scopes[group[0]]]]
                shape = [len(domain.states) for domain in scope_domains]
                self.budget.reserve_cells(shape, self.names[batch.indices[group[0]]], len(group))
                selected = batch.select_factors(group[np.argsort(batch.indices[group])])
                state_maps = [domain.state_indices for domain in scope_domains]
                batches.append(selected._replace(tables=_pad_tables(selected.tables, shape, state_maps)))
        states = [domains[domain_id].states for domain_id in domain_ids.tolist()]
        return FlatNetwork(self.names, states, batches, True, self.evidence)

    def _iter_unpadded_batches(self, domains: Sequence[_FlatDomain]) -> Iterator[FactorBatch]:
        """Yield the CPTs of the flat variables, over the ground states, in any order.

        The first flat variable of a ground variable gets its CPT, and the others copy the first.
        """
        origins, domain_ids = self.columns["origin"], self.columns["domain"]
        # The last element is that of the certain values, whose origin is -1.
        first_indices = np.full(len(self.cardinalities) + 1, len(origins))
        np.minimum.at(first_indices, origins, np.arange(len(origins)))
        for batch in self.cpts:
            yield batch._replace(indices=first_indices[batch.indices], scopes=first_indices[batch.scopes])
        constants = np.flatnonzero(origins < 0)
        yield FactorBatch(constants, constants[:, None], np.zeros_like(constants), np.ones((1, 1)))
        copies = np.flatnonzero((origins >= 0) & (first_indices[origins] != np.arange(len(origins))))
        for group in iter_group_indices(domain_ids[copies]):
            scopes = np.column_stack([first_indices[origins[copies[group]]], copies[group]])
            identity = np.eye(len(domains[domain_ids[copies[group[0]]]].state_indices))
            yield FactorBatch(copies[group], scopes, np.zeros_like(group), identity[None])


def _pad_tables(tables: FloatArray, shape: Sequence[int], state_maps: Sequence[StateIndices]) -> FloatArray:
    """Embed each of `tables` in an array of `shape`, at the indices that `state_maps` gives for each axis.

    The distribution given an impossible parent state is arbitrary, so it is set to a point mass.
    """
    if list(state_maps) == [tuple(range(size)) for size in shape]:
        return tables
    padded = np.zeros((len(tables), *shape))
    padded[np.ix_(np.arange(len(tables)), *map(concat_ints, state_maps))] = tables
    padded[..., state_maps[-1][0]] += ~padded.any(axis=-1)
    return padded
