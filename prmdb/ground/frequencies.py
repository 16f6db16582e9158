"""Row frequencies in a ground network.

A row of frequency w contributes L^w, where L is the likelihood of its stored observations with its own hidden variables
summed out. L is a function of the hidden variables of other rows. The row's variables stay in the network and stand for
one of the w alike rows, so they contribute L. An observed variable with the factor L^(w - 1) stands for the others.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from prmdb.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    compute_offsets,
    concat_ints,
    expand_segments,
    factorize_keys,
    find_reachable,
    label_components,
    sum_by_index,
)
from prmdb.budget import require_memory
from prmdb.errors import RefusedError
from prmdb.ground.network import FUNCTION, TABLE, GroundNetwork
from prmdb.ground.row_tables import RowTables, format_variable_name
from prmdb.ir.graph import TemplateGraph
from prmdb.ir.templates import UNNORMALIZED, FactorTemplate, StochasticCpd
from prmdb.skeleton.rows import Relation
from prmdb_sql import build

_BYTES_PER_LOOKUP = 80
_REPEAT_FIX = "remove `frequency` and repeat the rows, or put it on the class that has the observations"


class FrequencyFactors(NamedTuple):
    """The factors L^(w - 1), as a function of the other tables. Their cells are the last in the network's tables.

    A configuration is a joint state of the hidden variables that one factor depends on or sums out.

    Attributes:
        cell_indices: The table cells whose log probabilities are summed, each into one of `configuration_ids`.
        is_consistent: Whether each configuration agrees with the deterministic variables.
        configuration_starts: For each cell of the factors, the first of the configurations that it sums over.
        exponents: w - 1, for each cell of the factors.
        cell_frequencies: For each of the other cells, the frequency of the rows that use it.
    """

    cell_indices: IntArray
    configuration_ids: IntArray
    is_consistent: BoolArray
    configuration_starts: IntArray
    exponents: FloatArray
    cell_frequencies: FloatArray

    def update_tables(self, tables: FloatArray) -> None:
        """Compute the factors' cells in `tables` from its other cells."""
        logs = np.bincount(self.configuration_ids, tables[self.cell_indices], len(self.is_consistent))
        log_likelihoods = np.logaddexp.reduceat(np.where(self.is_consistent, logs, -np.inf), self.configuration_starts)
        # Where L is 0 the row's own variables already say so, and a negative exponent would make that infinite.
        tables[len(self.cell_frequencies) :] = self.exponents * np.nan_to_num(log_likelihoods, neginf=0)

    def weight_counts(self, counts: FloatArray) -> FloatArray:
        """Convert the expected `counts` of the table cells from one row for each frequency to all alike rows."""
        return counts * np.pad(self.cell_frequencies, (0, len(self.exponents)))


def fetch_frequencies(graph: TemplateGraph, row_tables: RowTables) -> dict[Relation, FloatArray]:
    """Return the frequency of each row of the relations of `graph` that have one."""
    expressions = {template.relation: template.frequency for template in graph.templates if template.frequency}
    return {
        relation: np.ma.filled(row_tables[relation].fetch_values(row_tables[relation].get_column(expression)), 1)
        for relation, expression in expressions.items()
    }


def add_frequency_factors(
    network: GroundNetwork,
    row_tables: RowTables,
    frequencies: dict[Relation, FloatArray],
    cell_frequencies: FloatArray,
) -> tuple[GroundNetwork, FrequencyFactors | None]:
    """Return `network` with a factor for the other rows that each row of `frequencies` stands for.

    Raises:
        RefusedError: The likelihood of a row is not a function of its own observations and its parents alone.
    """
    children, parents, variable_count = network.children, network.parents, len(network.cardinalities)

    def refuse(variable: int, problem: str) -> RefusedError:
        template = network.templates[network.template_ids[variable]]
        name = format_variable_name(row_tables, template, network.rows[variable])
        return RefusedError(template.location, f"{name} is on a row with a frequency, and {problem}", _REPEAT_FIX)

    row_ids, weights = _locate_weighted_variables(network, frequencies)
    is_query_evidence = np.array([template.is_query_evidence for template in network.templates], bool)
    is_stored = (network.observed >= 0) & ~is_query_evidence[network.evidence_sources[0]]
    # The query's evidence is about the one row in the network, so in the alike rows those variables are hidden.
    is_hidden = np.where(row_ids >= 0, ~is_stored, network.observed < 0)
    is_inner_edge = (row_ids[children] == row_ids[parents]) & (row_ids[parents] >= 0) & is_hidden[parents]
    inner_children, inner_parents = children[is_inner_edge], parents[is_inner_edge]

    is_random = (row_ids >= 0) & is_hidden & (network.cpd_types == TABLE)
    is_random = find_reachable(inner_parents, inner_children, is_random) & is_hidden
    is_escaping = is_random[parents] & ~is_inner_edge & network.find_ancestors(is_stored)[children]
    if is_escaping.any():
        raise refuse(int(parents[is_escaping][0]), "is hidden, but an observation outside that row depends on it")
    is_factor = find_reachable(inner_children, inner_parents, is_stored & (row_ids >= 0))
    if not is_factor.any():
        return network, None
    is_pruned = is_inner_edge & is_factor[children] & (network.strides == 0) & (network.observed[parents] >= 0)
    if is_pruned.any():
        raise refuse(int(parents[is_pruned][0]), "is given, but an observed `value` is computed from it")

    is_linking = is_factor[inner_children]
    factors = np.flatnonzero(is_factor)
    labels = label_components(inner_children[is_linking], inner_parents[is_linking], variable_count)
    representatives, group_ids = factorize_keys(labels[factors])
    group_of = np.full(variable_count, -1)
    group_of[factors] = group_ids
    return _build_factors(network, factors[representatives], group_of, is_hidden, weights, cell_frequencies, refuse)


def _locate_weighted_variables(
    network: GroundNetwork, frequencies: dict[Relation, FloatArray]
) -> tuple[IntArray, FloatArray]:
    """Return an id of each variable's row, or -1 if the alike rows have no copy of it, and that row's frequency.

    An aggregate is over other rows, so the alike rows share it.
    """
    relations = list(frequencies)
    all_frequencies = np.concatenate([*frequencies.values(), [1.0]])
    offsets = compute_offsets(concat_ints(list(map(len, frequencies.values()))))
    template_offsets = concat_ints(
        [
            offsets[relations.index(template.relation)] if template.relation in frequencies else -1
            for template in network.templates
        ]
    )[network.template_ids]
    is_copied = (template_offsets >= 0) & np.isin(network.cpd_types, (TABLE, FUNCTION))
    row_ids = np.where(is_copied, template_offsets + network.rows, -1)
    weights = all_frequencies[row_ids]
    return np.where(weights == 1, -1, row_ids), weights


def _build_factors(
    network: GroundNetwork,
    representatives: IntArray,
    group_of: IntArray,
    is_hidden: BoolArray,
    weights: FloatArray,
    cell_frequencies: FloatArray,
    refuse: Callable[[int, str], RefusedError],
) -> tuple[GroundNetwork, FrequencyFactors]:
    """Add one factor for each group of a row's variables that hidden ones link.

    Args:
        representatives: One variable of each group.
        group_of: The group of each variable, or -1.
    """
    variable_count, group_count = len(group_of), len(representatives)
    members = np.flatnonzero(group_of >= 0)
    is_table = network.cpd_types[members] == TABLE
    edges = np.flatnonzero(group_of[network.children] >= 0)
    # A lookup is a variable whose state a member's CPD needs: first each member itself, and then their parents.
    owners = concat_ints(np.arange(len(members)), np.searchsorted(members, network.children[edges]))
    variables = concat_ints(members, network.parents[edges])
    strides, groups = concat_ints(is_table, network.strides[edges]), group_of[members][owners]

    # A group's axes are its hidden members, which vary fastest, and then its hidden parents on other rows.
    is_free = np.where(group_of[variables] == groups, is_hidden[variables], network.observed[variables] < 0)
    free_lookups = np.flatnonzero(is_free)
    is_outer = (group_of[variables] != groups)[is_free]
    axis_lookups, axis_ids = factorize_keys((groups[is_free] * 2 + is_outer) * variable_count + variables[is_free])
    axis_groups, axis_variables = groups[free_lookups[axis_lookups]], variables[free_lookups[axis_lookups]]
    is_outer_axis, axis_sizes = is_outer[axis_lookups], network.cardinalities[axis_variables]
    log_sizes = np.bincount(axis_groups, np.log2(axis_sizes), group_count)
    if log_sizes.max() > 40:
        raise refuse(int(representatives[log_sizes.argmax()]), "its likelihood has too many hidden variables")
    require_memory(
        int(_BYTES_PER_LOOKUP * np.exp2(log_sizes[groups]).sum()),
        "frequency",
        "the likelihoods of the rows that have one",
        _REPEAT_FIX,
    )
    sizes, inner_sizes, axis_strides = np.ones(group_count, np.int64), np.ones(group_count, np.int64), axis_sizes * 0
    axis_ranks = expand_segments(np.bincount(axis_groups, minlength=group_count))[1]
    for rank in range(axis_ranks.max(initial=-1) + 1):
        axes = np.flatnonzero(axis_ranks == rank)
        axis_strides[axes] = sizes[axis_groups[axes]]
        sizes[axis_groups[axes]] *= axis_sizes[axes]
        inner_sizes[axis_groups[axes]] *= np.where(is_outer_axis[axes], 1, axis_sizes[axes])

    lookup_strides = np.ones(len(variables), np.int64)
    lookup_strides[free_lookups] = axis_strides[axis_ids]
    lookups, configurations = expand_segments(sizes[groups])
    states = np.where(
        is_free[lookups],
        configurations // lookup_strides[lookups] % network.cardinalities[variables[lookups]],
        network.observed[variables[lookups]],
    )
    # An entry is a member in one configuration of its group. The first lookups are those of the entries.
    entry_starts = compute_offsets(sizes[group_of[members]])
    entries = slice(entry_starts[-1])
    cells = network.offsets[members][lookups[entries]] + sum_by_index(
        entry_starts[owners[lookups]] + configurations, strides[lookups] * states, entry_starts[-1]
    )
    configuration_offsets = compute_offsets(sizes)
    configuration_ids = configuration_offsets[groups[lookups[entries]]] + configurations[entries]
    is_table_entry = is_table[lookups[entries]]
    is_consistent = np.ones(configuration_offsets[-1], bool)
    is_consistent[configuration_ids[~is_table_entry & (network.tables[cells] != states[entries])]] = False

    outer_sizes = sizes // inner_sizes
    cell_groups, outer_configurations = expand_segments(outer_sizes)
    factors = FrequencyFactors(
        cells[is_table_entry],
        configuration_ids[is_table_entry],
        is_consistent,
        configuration_offsets[cell_groups] + outer_configurations * inner_sizes[cell_groups],
        weights[representatives][cell_groups] - 1,
        cell_frequencies,
    )
    tables = np.pad(network.tables, (0, len(cell_groups)))
    factors.update_tables(tables)
    outer_groups = axis_groups[is_outer_axis]
    network = _append_observed_variables(network, representatives)._replace(
        offsets=concat_ints(network.offsets, len(network.tables) + compute_offsets(outer_sizes)[:-1]),
        children=concat_ints(network.children, variable_count + outer_groups),
        parents=concat_ints(network.parents, axis_variables[is_outer_axis]),
        strides=concat_ints(network.strides, axis_strides[is_outer_axis] // inner_sizes[outer_groups]),
        tables=tables,
    )
    return network, factors


def _append_observed_variables(network: GroundNetwork, neighbors: IntArray) -> GroundNetwork:
    """Append a variable with one state on the row of each of `neighbors`. The caller adds their CPDs."""
    indices, template_codes = factorize_keys(network.template_ids[neighbors])
    templates = []
    for template_id in network.template_ids[neighbors[indices]].tolist():
        source = network.templates[template_id]
        template = FactorTemplate("frequency", source.relation, source.location, (True,))
        template.cpd = StochasticCpd(build.literal(1.0), build.literal(UNNORMALIZED))
        templates.append(template.freeze())
    template_ids, rows = len(network.templates) + template_codes, network.rows[neighbors]
    return network._replace(
        cpd_types=concat_ints(network.cpd_types, np.full(len(rows), TABLE)),
        cardinalities=concat_ints(network.cardinalities, np.ones(len(rows))),
        observed=concat_ints(network.observed, np.zeros(len(rows))),
        template_ids=concat_ints(network.template_ids, template_ids),
        rows=concat_ints(network.rows, rows),
        templates=(*network.templates, *templates),
        evidence_sources=np.hstack([network.evidence_sources, [template_ids, rows]]),
    )
