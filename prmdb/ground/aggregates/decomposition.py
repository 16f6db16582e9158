"""Conversion of a ground network's CPDs to factors.

An aggregate is decomposed into a binary tree of partial results (parent divorcing), so that no table ranges over all
its terms.
"""

import numpy as np

from prmdb.arrays import (
    BoolArray,
    IntArray,
    compute_offsets,
    compute_unique,
    concat_ints,
    concat_ranges,
    expand_segments,
    factorize_keys,
    factorize_rows,
    iter_group_indices,
    mark_run_starts,
    sum_by_index,
)
from prmdb.budget import require_memory
from prmdb.ground.aggregates.encoding import build_domain_size_error
from prmdb.ground.aggregates.medians import MedianChainBuilder
from prmdb.ground.aggregates.monoids import NO_CAP, ValueSets, combine_codes, compute_order_statistic
from prmdb.ground.factor_graph import FactorGraph, FactorGraphBuilder
from prmdb.ground.network import FUNCTION, LOWER_MEDIAN, MAX, MEDIAN, SUM, TABLE, GroundNetwork
from prmdb.ground.tables import MAX_TABLE_CELLS

# Above these sizes, a sum or other deterministic function is eliminated by substitution, not tabulated.
_MAX_TABULATED_MERGE_CELLS, _MAX_TABULATED_FUNCTION_CELLS, _MAX_TABULATED_STATES = 600, 2**14, 16
# The builder's columns and their temporaries, for each variable and each edge.
_BYTES_PER_ELEMENT = 80


def build_factor_graph(network: GroundNetwork, is_included: BoolArray) -> FactorGraph:
    """Build the factors of the variables in `is_included`, not yet reduced by the evidence."""
    variable_count, edge_count = np.count_nonzero(is_included), np.count_nonzero(is_included[network.children])
    byte_count = _BYTES_PER_ELEMENT * int(variable_count + edge_count)
    require_memory(byte_count, "the plan", f"the factors of its {variable_count:,} variables", "ask about fewer rows")
    builder = FactorGraphBuilder(network.cardinalities, network.tables)
    table_variables = np.flatnonzero(is_included & (network.cpd_types == TABLE))
    _add_family_edges(
        builder, network, table_variables, builder.add_factors(table_variables, network.offsets[table_variables]), 1, 1
    )
    _add_function_factors(builder, network, np.flatnonzero(is_included & (network.cpd_types == FUNCTION)))
    aggregates = np.flatnonzero(is_included & (network.cpd_types > FUNCTION))
    shared_ancestors = _find_shared_ancestors(network) if len(aggregates) else network.cardinalities
    for group in iter_group_indices(network.template_ids[aggregates]):
        roots = aggregates[group]
        edges = np.flatnonzero(network.make_mask(roots)[network.children])
        terms = network.parents[edges]
        # Terms that share a parent are merged first, so that few parents are shared between subtrees.
        edges = edges[
            np.lexsort(
                (
                    network.strides[edges],
                    shared_ancestors[terms],
                    shared_ancestors[shared_ancestors[terms]],
                    network.children[edges],
                )
            )
        ]
        (MedianChainBuilder if network.cpd_types[roots[0]] in (MEDIAN, LOWER_MEDIAN) else _AggregateTreeBuilder)(
            builder, network, roots, edges
        ).build_factors()
    return builder.build_factor_graph()


def _add_family_edges(
    builder: FactorGraphBuilder,
    network: GroundNetwork,
    variables: IntArray,
    factors: IntArray,
    parent_stride_scales: IntArray | int,
    child_strides: IntArray | int,
) -> None:
    """Connect each of `factors` to the corresponding variable and to that variable's parents."""
    factor_by_variable, scale_by_variable = (
        np.full(len(network.cardinalities), -1),
        np.ones(len(network.cardinalities), np.int64),
    )
    factor_by_variable[variables], scale_by_variable[variables] = factors, parent_stride_scales
    edges = np.flatnonzero(factor_by_variable[network.children] >= 0)
    children = network.children[edges]
    builder.add_edges(
        factor_by_variable[children], network.parents[edges], network.strides[edges] * scale_by_variable[children]
    )
    builder.add_edges(factors, variables, child_strides)


def compute_table_lengths(network: GroundNetwork) -> IntArray:
    """Return, for each FUNCTION variable, the number of parent configurations in its table."""
    return 1 + sum_by_index(
        network.children, (network.cardinalities[network.parents] - 1) * network.strides, len(network.cardinalities)
    )


def _add_function_factors(builder: FactorGraphBuilder, network: GroundNetwork, variables: IntArray) -> None:
    """Add the factors of deterministic `variables`: substitutions for large ones, and indicator tables for the rest."""
    lengths, observed_states = compute_table_lengths(network)[variables], network.observed[variables]
    widths = np.where(observed_states < 0, network.cardinalities[variables], 1)
    is_large = (
        (observed_states < 0) & (widths > _MAX_TABULATED_STATES) & (lengths * widths > _MAX_TABULATED_FUNCTION_CELLS)
    )
    large_variables = variables[is_large]
    _add_family_edges(
        builder,
        network,
        large_variables,
        builder.add_factors(large_variables, network.offsets[large_variables], large_variables),
        1,
        0,
    )

    variables, lengths, observed_states, widths = (
        array[~is_large] for array in (variables, lengths, observed_states, widths)
    )
    representatives, table_ids = factorize_rows([network.offsets[variables], observed_states, lengths], len(variables))
    if len(representatives):
        cell_counts = (lengths * widths)[representatives]
        builder.require_cells(
            int(cell_counts.sum()),
            network.templates[network.template_ids[variables[representatives[cell_counts.argmax()]]]],
        )
    cell_table_ids, cell_indices = expand_segments((lengths * widths)[representatives])
    configuration_indices, states = np.divmod(cell_indices, widths[representatives][cell_table_ids])
    results = network.tables[network.offsets[variables[representatives]][cell_table_ids] + configuration_indices]
    table_offset = builder.tables.append_table(
        np.where(results == np.maximum(states, observed_states[representatives][cell_table_ids]), 0, -np.inf)
    )
    factors = builder.add_factors(
        variables, table_offset + compute_offsets((lengths * widths)[representatives])[table_ids]
    )
    _add_family_edges(builder, network, variables, factors, widths, (observed_states < 0).astype(np.int64))


def _find_shared_ancestors(network: GroundNetwork) -> IntArray:
    """Return, for each variable, a nearest unobserved ancestor with several children, preferring the fewest children.

    The search goes up three levels. A variable with no such ancestor gets the variable count.
    """
    has_unobserved_parent = network.observed[network.parents] < 0
    children, parents = network.children[has_unobserved_parent], network.parents[has_unobserved_parent]
    variable_count = len(network.cardinalities)
    child_counts = np.bincount(parents, minlength=variable_count)
    scores = np.append(np.full(variable_count, NO_CAP), NO_CAP)
    for _ in range(3):
        np.minimum.at(
            scores,
            children,
            np.where(child_counts[parents] > 1, child_counts[parents] * variable_count + parents, scores[parents]),
        )
    return np.where(scores == NO_CAP, variable_count, scores % variable_count)


class _AggregateTreeBuilder:
    """Decomposes the aggregates of one template into binary trees.

    Each operand is a variable together with a coding, which maps its states to integer codes.
    """

    def __init__(self, builder: FactorGraphBuilder, network: GroundNetwork, roots: IntArray, edges: IntArray) -> None:
        self.builder, self.network, self.roots = builder, network, roots
        self.template, self.cpd_type = network.templates[network.template_ids[roots[0]]], network.cpd_types[roots[0]]
        self.value_sets = ValueSets(lambda: build_domain_size_error(self.template))
        cap_or_rank_count = (
            int(network.tables[network.offsets[roots[0]] + network.cardinalities[roots[0]]])
            if self.cpd_type != MAX
            else 0
        )
        self.cap, self.rank_count = (cap_or_rank_count, 0) if self.cpd_type == SUM else (NO_CAP, cap_or_rank_count)

        self.owners, self.operands = network.children[edges], network.parents[edges]
        representatives, self.coding_ids = factorize_keys(network.strides[edges])
        starts, sizes = network.strides[edges[representatives]], network.cardinalities[self.operands[representatives]]
        self.codes = [
            network.tables[start : start + size].astype(np.int64) for start, size in zip(starts, sizes, strict=True)
        ]
        if self.rank_count:
            self._encode_rank_counts()
        self.is_partial = np.zeros(len(edges), bool)

    def _encode_rank_counts(self) -> None:
        """Recode the terms of a mode so that a sum of codes holds the count of each rank as a mixed-radix digit."""
        has_rank = np.array([np.isin(np.arange(self.rank_count), codes) for codes in self.codes], np.int64)
        self.radixes = (
            np.add.reduceat(has_rank[self.coding_ids], np.flatnonzero(mark_run_starts(self.owners))).max(axis=0) + 1
        )
        if np.log2(self.radixes).sum() > 61:
            raise build_domain_size_error(self.template)
        self.digit_weights = np.cumprod(self.radixes) // self.radixes
        self.codes = [np.where(codes < 0, 0, self.digit_weights[codes]) for codes in self.codes]

    def build_factors(self) -> None:
        leaf_set_ids = concat_ints([self.value_sets.intern_set(compute_unique(codes)) for codes in self.codes])[
            self.coding_ids
        ]
        self.operand_counts = np.bincount(self.owners)
        self.value_sets.reduce_terms(self.owners, leaf_set_ids, self.cpd_type == MAX, self.cap, self._merge_operands)
        first_operands = np.flatnonzero(mark_run_starts(self.owners))
        first_operands = first_operands[self.operands[first_operands] != self.roots]
        for group in iter_group_indices(
            factorize_rows(
                [self.coding_ids[first_operands], self.network.offsets[self.owners[first_operands]]],
                len(first_operands),
            )[1]
        ):
            self._add_root_factors(first_operands[group])

    def _merge_operands(self, left: IntArray, right: IntArray, result_set_ids: IntArray) -> None:
        """Merge each operand in `left` with the one in `right`. The partial result replaces the left operand."""
        owners = self.owners[left]
        np.subtract.at(self.operand_counts, owners, 1)
        is_root = (self.operand_counts[owners] == 1) & (not self.rank_count)
        merged_variables = owners.copy()
        merged_variables[~is_root] = self.builder.add_variables(
            owners[~is_root], self.value_sets.get_sizes(result_set_ids[~is_root])
        )
        columns = [self.coding_ids[left], self.coding_ids[right], self.is_partial[left].astype(np.int64)]
        for group in iter_group_indices(factorize_rows(columns, len(left))[1]):
            self._add_merge_factors(
                left[group], right[group], merged_variables[group], self.value_sets.sets[result_set_ids[group[0]]]
            )
        representatives, coding_ids = factorize_keys(result_set_ids)
        self.operands[left], self.coding_ids[left], self.is_partial[left] = (
            merged_variables,
            len(self.codes) + coding_ids,
            True,
        )
        self.codes += [self.value_sets.sets[set_id] for set_id in result_set_ids[representatives]]

    def _add_merge_factors(
        self, left: IntArray, right: IntArray, merged_variables: IntArray, result_codes: IntArray
    ) -> None:
        """Add the factors merged = left ⊕ right for operand pairs with equal codings.

        A large uncapped sum solves for its left operand, instead of tabulating all three variables.
        """
        left_codes, right_codes = self.codes[self.coding_ids[left[0]]], self.codes[self.coding_ids[right[0]]]
        can_solve = self.cpd_type != MAX and self.cap == NO_CAP and self.is_partial[left[0]]
        is_solved = can_solve and len(left_codes) * len(right_codes) * len(result_codes) > _MAX_TABULATED_MERGE_CELLS
        is_shift = is_solved and all(
            np.array_equal(codes, np.arange(len(codes))) for codes in (left_codes, right_codes, result_codes)
        )
        cell_count = len(result_codes) * (1 if is_shift else len(right_codes) * (1 if is_solved else len(left_codes)))
        if self.builder.tables.size + cell_count > len(self.network.tables) + MAX_TABLE_CELLS:
            raise build_domain_size_error(self.template)
        self.builder.require_cells(cell_count, self.template)
        if is_shift:
            padding = np.full(len(right_codes) - 1, -1)
            table_offset, strides = (
                self.builder.tables.append_table(concat_ints(padding, left_codes, padding)) + len(padding),
                (0, -1, 1),
            )
        elif is_solved:
            required_codes = result_codes - right_codes[:, None]
            left_indices = np.minimum(np.searchsorted(left_codes, required_codes), len(left_codes) - 1)
            table_offset, strides = (
                self.builder.tables.append_table(
                    np.where(left_codes[left_indices] == required_codes, left_indices, -1)
                ),
                (0, len(result_codes), 1),
            )
        else:
            is_result = (
                combine_codes(left_codes, right_codes, self.cpd_type == MAX, self.cap)[:, :, None] == result_codes
            )
            table_offset = self.builder.tables.append_table(np.where(is_result, 0, -np.inf))
            strides = (len(right_codes) * len(result_codes), len(result_codes), 1)
        factors = self.builder.add_factors(self.owners[left], table_offset, self.operands[left] if is_solved else -1)
        for variables, stride in zip(
            (self.operands[left], self.operands[right], merged_variables), strides, strict=True
        ):
            self.builder.add_edges(factors, variables, stride)

    def _add_root_factors(self, operand_indices: IntArray) -> None:
        """Connect each aggregate to its last operand, where that is a single term or the packed counts of a mode."""
        roots, codes = self.owners[operand_indices], self.codes[self.coding_ids[operand_indices[0]]]
        offset, cardinality = self.network.offsets[roots[0]], self.network.cardinalities[roots[0]]
        if (
            self.builder.tables.size + len(codes) * max(cardinality, self.rank_count)
            > len(self.network.tables) + MAX_TABLE_CELLS
        ):
            raise build_domain_size_error(self.template)
        self.builder.require_cells(len(codes) * max(cardinality, self.rank_count), self.template)
        if self.rank_count:
            known_counts = self.network.tables[
                concat_ranges(concat_ints(offset + cardinality + 1), concat_ints(self.rank_count))
            ].astype(np.int64)
            counts = codes[:, None] // self.digit_weights % self.radixes + known_counts
            codes = compute_order_statistic(counts, is_mode=True, is_lower=True)
        table_offset = self.builder.tables.append_table(
            np.where(codes[:, None] == self.network.tables[offset : offset + cardinality], 0, -np.inf)
        )
        factors = self.builder.add_factors(roots, table_offset)
        self.builder.add_edges(factors, self.operands[operand_indices], cardinality)
        self.builder.add_edges(factors, roots, 1)
