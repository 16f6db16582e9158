"""CPT layout and variable creation with per-row domains.

A row's table ranges over the domains of its own parents, and rows with equal inputs share one table.
"""

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from prmdb.arrays import (
    FloatArray,
    IntArray,
    compute_offsets,
    concat_ranges,
    expand_segments,
    factorize_keys,
    factorize_rows,
    hash_splitmix64,
    mark_run_starts,
)
from prmdb.errors import RefusedError, format_list
from prmdb.ground.network import FUNCTION, TABLE, GroundNetworkBuilder, VariableBlock, make_variable_block
from prmdb.ir.templates import DiscreteDomain, FactorTemplate

MAX_TABLE_CELLS = 2**26


class CptLayout(NamedTuple):
    """The assignment of a template's rows to shared tables, and the shape of each table.

    Attributes:
        representative_rows: For each table, the index of one row that uses it.
        table_ids: The table of each row.
        sizes: The number of parent configurations in each table.
        strides: For each parent, its stride in each table.
    """

    representative_rows: IntArray
    table_ids: IntArray
    sizes: IntArray
    strides: list[IntArray]

    def enumerate_configurations(self, parents: Sequence[VariableBlock]) -> tuple[IntArray, list[IntArray]]:
        """Return the representative row of each parent configuration, and each parent's state index in it."""
        table_ids, local_indices = expand_segments(self.sizes)
        rows = self.representative_rows[table_ids]
        return rows, [
            parent.domains[parent.starts[rows] + local_indices // strides[table_ids] % parent.sizes[rows]]
            for parent, strides in zip(parents, self.strides, strict=True)
        ]

    def add_edges(
        self,
        builder: GroundNetworkBuilder,
        children: IntArray,
        parents: Sequence[VariableBlock],
        stride_scale: IntArray | int = 1,
    ) -> None:
        """Add the edges from `parents` to `children`, with the strides multiplied by `stride_scale`.

        A parent that was restricted to its observed state keeps its edge, with stride 0, so that a conflict report can
        name it.
        """
        has_variable = children >= 0
        for parent, strides in zip(parents, self.strides, strict=True):
            edge_strides = strides[self.table_ids] * (parent.sizes > 1) * stride_scale
            builder.add_edges(children[has_variable], parent.variables[has_variable], edge_strides[has_variable])


def compute_cpt_layout(
    template: FactorTemplate,
    parents: Sequence[VariableBlock],
    grouping_keys: Sequence[IntArray],
    row_count: int,
    state_count: int = 1,
) -> CptLayout:
    """Assign one table to each group of rows with equal `grouping_keys` and equal parent domains.

    Raises:
        RefusedError: If the tables, with `state_count` cells per parent configuration, would be too large.
    """
    if row_count == 1:
        # An imported network has thousands of attributes on one row, and few distinct shapes.
        parent_sizes = tuple(parent.sizes.item(0) for parent in parents)
        if math.prod(parent_sizes) * state_count <= MAX_TABLE_CELLS:
            return _compute_single_row_layout(parent_sizes)
    representatives, table_ids = factorize_rows(
        [*grouping_keys, *(parent.get_domain_keys() for parent in parents)], row_count
    )
    configuration_counts = np.prod(
        [parent.sizes[representatives].astype(float) for parent in parents] or [np.ones(len(representatives))], axis=0
    )
    if configuration_counts.sum() * state_count > MAX_TABLE_CELLS + 16 * row_count:
        parent_names = format_list(dict.fromkeys(map(str, template.get_parent_templates())))
        problem = (
            f"the tables of {template} would have {configuration_counts.sum() * state_count:,.0f} "
            f"cells, over its parents {parent_names}"
        )
        fix = "split it into attributes with fewer parents or states, or round the column values that it reads"
        raise RefusedError(template.location, problem, fix)
    sizes, strides = np.ones(len(representatives), np.int64), []
    for parent in parents:
        strides.append(sizes)
        sizes = sizes * parent.sizes[representatives]
    return CptLayout(representatives, table_ids, sizes, strides)


@lru_cache(1024)
def _compute_single_row_layout(parent_sizes: tuple[int, ...]) -> CptLayout:
    """Return the layout of one table over parents with `parent_sizes`. Templates share it."""
    *strides, sizes = (np.array([size]) for size in accumulate(parent_sizes, operator.mul, initial=1))
    return CptLayout(np.array([0]), np.array([0]), sizes, strides)


def add_function_variables(
    builder: GroundNetworkBuilder,
    template: FactorTemplate,
    rows: IntArray,
    row_count: int,
    parents: Sequence[VariableBlock],
    layout: CptLayout,
    states: DiscreteDomain,
    results: IntArray,
) -> VariableBlock:
    """Add deterministic variables for `rows`, given the state index `results` of each parent configuration.

    Each row's domain is the range of its table. A one-to-one function of a single variable reuses that variable.
    """
    table_ids, local_indices = expand_segments(layout.sizes)
    representatives, domain_indices = factorize_keys(table_ids * len(states.values) + results)
    sizes = np.bincount(table_ids[representatives], minlength=len(layout.sizes))
    starts, domains = compute_offsets(sizes)[:-1], results[representatives]
    domain_indices -= starts[table_ids]

    uncertain_parent_counts = sum(
        (parent.sizes[layout.representative_rows] > 1 for parent in parents), np.zeros(len(sizes), np.int64)
    )
    is_bijection = (uncertain_parent_counts == 1) & (sizes == layout.sizes)
    domains[(starts[table_ids] + local_indices)[is_bijection[table_ids]]] = results[is_bijection[table_ids]]

    variables = np.full(len(rows), -1)
    for parent in parents:
        is_alias = is_bijection[layout.table_ids] & (parent.sizes > 1)
        variables[is_alias] = parent.variables[is_alias]
    is_new = ((sizes > 1) & ~is_bijection)[layout.table_ids]
    new_variables = np.full(len(rows), -1)
    variables[is_new] = new_variables[is_new] = builder.add_variables(
        template, rows[is_new], sizes[layout.table_ids[is_new]]
    )
    if is_new.any():
        offsets = builder.tables.append_table(domain_indices) + compute_offsets(layout.sizes)[layout.table_ids[is_new]]
        builder.set_cpds(new_variables[is_new], FUNCTION, offsets)
        layout.add_edges(builder, new_variables, parents)

    domains, starts = _deduplicate_domains(domains, sizes)
    return make_variable_block(
        states, domains, row_count, rows, starts[layout.table_ids], sizes[layout.table_ids], variables
    )


def add_table_variables(
    builder: GroundNetworkBuilder,
    template: FactorTemplate,
    rows: IntArray,
    row_count: int,
    parents: Sequence[VariableBlock],
    layout: CptLayout,
    states: DiscreteDomain,
    log_probabilities: FloatArray,
) -> VariableBlock:
    """Add stochastic variables for `rows`, given one row of `log_probabilities` per parent configuration.

    Each row's domain is the support of its table.
    """
    is_possible = (
        np.logical_or.reduceat(log_probabilities > -np.inf, compute_offsets(layout.sizes)[:-1])
        if len(log_probabilities)
        else log_probabilities > 0
    )
    sizes = is_possible.sum(axis=1)
    cardinalities, variables = sizes[layout.table_ids], np.full(len(rows), -1)
    is_uncertain = cardinalities > 1
    variables[is_uncertain] = builder.add_variables(template, rows[is_uncertain], cardinalities[is_uncertain])
    table_offset = builder.tables.append_table(log_probabilities[np.repeat(is_possible, layout.sizes, axis=0)])
    builder.set_cpds(
        variables[is_uncertain],
        TABLE,
        table_offset + compute_offsets(layout.sizes * sizes)[layout.table_ids[is_uncertain]],
    )
    layout.add_edges(builder, variables, parents, cardinalities)
    domains, starts = _deduplicate_domains(np.nonzero(is_possible)[1], sizes)
    return make_variable_block(states, domains, row_count, rows, starts[layout.table_ids], cardinalities, variables)


def _deduplicate_domains(domains: IntArray, sizes: IntArray) -> tuple[IntArray, IntArray]:
    """Store equal domains once, so that child variables share tables too. Return the domains and each one's new
    offset.
    """
    domain_ids, local_indices = expand_segments(sizes)
    hashes = np.add.reduceat(
        hash_splitmix64(domains * 2**32 + local_indices), np.flatnonzero(mark_run_starts(domain_ids))
    )
    representatives, distinct_ids = factorize_keys(hashes)
    return domains[concat_ranges(compute_offsets(sizes)[representatives], sizes[representatives])], compute_offsets(
        sizes[representatives]
    )[distinct_ids]


def find_domain_indices(block: VariableBlock, states: IntArray) -> IntArray:
    """Return the index of each row's entry of `states` within that row's domain, or -1 if it is absent."""
    if not len(states):
        return states
    representatives, _ = factorize_keys(block.starts)
    starts, sizes = block.starts[representatives], block.sizes[representatives]
    key_radix = len(block.states.values) + 3
    domain_ids, local_indices = expand_segments(sizes)
    keys = starts[domain_ids] * key_radix + block.domains[starts[domain_ids] + local_indices]
    order = np.argsort(keys)
    search_keys = block.starts * key_radix + states
    matches = order[np.minimum(np.searchsorted(keys[order], search_keys), len(keys) - 1)]
    return np.where(keys[matches] == search_keys, local_indices[matches], -1)
